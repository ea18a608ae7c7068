// Finding the nearest centre, and how close the runner-up came.
#pragma once
#include "common.cuh"

// With equal best and second the index is arbitrary: such a row is always rechecked.
template <class T>
struct BestTwo {
  T best = infinity<T>(), second = infinity<T>();
  int index = 0;

  __device__ void add(T value, int value_index) {
    second = fmin(second, fmax(best, value));
    index = value < best ? value_index : index;
    best = fmin(best, value);
  }

  __device__ void merge(const BestTwo& other) {
    second = fmin(second, other.second);
    add(other.best, other.index);
  }

  // Merges the lanes whose numbers differ only in the bits from `nearest` to `farthest`.
  __device__ void merge_lanes(int nearest, int farthest) {
    for (int offset = nearest; offset <= farthest; offset *= 2) {
      BestTwo other;
      other.best = __shfl_xor_sync(ALL_LANES, best, offset);
      other.second = __shfl_xor_sync(ALL_LANES, second, offset);
      other.index = __shfl_xor_sync(ALL_LANES, index, offset);
      merge(other);
    }
  }

  // For distances from direct differences. Overflow and NaN make it false.
  __device__ bool is_certain(double relative_error, double absolute_error) const {
    return second > best * (T)(1 + relative_error) + (T)absolute_error;
  }
};

// The best two of a stream of values at little over two comparisons each, instead of five. Values come in
// groups; the runner-up lies in another group than the best, or else in another column.
template <class T, int COLUMNS>
struct Ranking {
  T columns[COLUMNS];
  BestTwo<T> groups;

  __device__ Ranking() {
#pragma unroll
    for (int i = 0; i < COLUMNS; ++i) columns[i] = infinity<T>();
  }

  __device__ void add(T (&values)[COLUMNS], int group) {
#pragma unroll
    for (int i = 0; i < COLUMNS; ++i) columns[i] = fmin(columns[i], values[i]);
    T even = values[0], odd = values[1];
#pragma unroll
    for (int i = 2; i < COLUMNS; i += 2) {
      even = fmin(even, values[i]);
      odd = fmin(odd, values[i + 1]);
    }
    groups.add(fmin(even, odd), group);
  }

  // The index is group * COLUMNS + column.
  __device__ BestTwo<T> result() const {
    BestTwo<T> ranked;
#pragma unroll
    for (int i = 0; i < COLUMNS; ++i) ranked.add(columns[i], i);
    ranked.second = fmin(ranked.second, groups.second);
    ranked.index += groups.index * COLUMNS;
    return ranked;
  }
};

// The definition of an exact label: float64, in feature order, with no fused multiply-add.
template <class Row, class Center>
__device__ inline double exact_distance(const Row* row, const Center* center, int n_features) {
  double total = 0;
#pragma unroll 8
  for (int feature = 0; feature < n_features; ++feature) {
    const double difference = (double)row[feature] - (double)center[feature];
    total = __dadd_rn(total, __dmul_rn(difference, difference));
  }
  return total;
}

// The least exact distance; the lowest index wins a tie.
struct Nearest {
  double distance = infinity<double>();
  int index = 0x7fffffff;

  __device__ void add(double other_distance, int other_index) {
    if (other_distance < distance || (other_distance == distance && other_index < index)) {
      distance = other_distance;
      index = other_index;
    }
  }

  __device__ void merge_lanes(int lanes) {
    for (int offset = 1; offset < lanes; offset *= 2) {
      const double other_distance = __shfl_xor_sync(ALL_LANES, distance, offset);
      add(other_distance, __shfl_xor_sync(ALL_LANES, index, offset));
    }
  }
};
