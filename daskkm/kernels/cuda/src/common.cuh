// Types and warp-level helpers. STORED is the rows' type; REAL holds both rows and centres exactly.
#pragma once
#include <ptx.cuh>

typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

struct f16 {
  u16 bits;
  __device__ operator float() const { return half_to_float(bits); }
};

#ifdef STORED
typedef STORED Stored;
#endif
#ifdef REAL
typedef REAL Real;
#endif

#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)

constexpr u32 ALL_LANES = 0xffffffffu;
constexpr int OMITTED = -1;

// The counters of one block: rows that the first tier left open, and the lengths of the later tiers' lists.
enum Counter { RECHECKED, FOR_TILES, FOR_SCAN, FOR_CANDIDATES };

template <class T>
__device__ inline T infinity() {
  return (T)__int_as_float(0x7f800000);
}

__device__ inline double not_a_number() { return __longlong_as_double(0x7ff8000000000000ll); }

__device__ inline int lane_index() { return threadIdx.x % 32; }

__device__ inline i64 thread_index() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }

__device__ inline void append(int* list, int* length, int row) { list[atomicAdd(length, 1)] = row; }

// Adjacent values that move in one instruction.
template <class T, int COUNT>
struct alignas(sizeof(T) * COUNT < 16 ? sizeof(T) * COUNT : 16) Packet {
  T values[COUNT];
};

struct alignas(8) LabelledRow {
  int label, row;
};

// The sum over each aligned team of lanes, in all of them.
template <class T>
__device__ inline T team_sum(T value, int lanes = 32) {
  for (int offset = lanes / 2; offset; offset /= 2) value += __shfl_xor_sync(ALL_LANES, value, offset);
  return value;
}

// Sums COUNT values over each team of 2 * OFFSET lanes with about COUNT shuffles. Its lane l gets sum number
// l / (2 * OFFSET / COUNT).
template <int COUNT, int OFFSET = 16, class T>
__device__ inline T warp_sums(T* values) {
  if constexpr (COUNT == 1) {
    return team_sum(values[0], 2 * OFFSET);
  } else {
    const bool upper = lane_index() & OFFSET;
#pragma unroll
    for (int i = 0; i < COUNT / 2; ++i) {
      const T low = values[i], high = values[i + COUNT / 2];
      values[i] = (upper ? high : low) + __shfl_xor_sync(ALL_LANES, upper ? low : high, OFFSET);
    }
    return warp_sums<COUNT / 2, OFFSET / 2>(values);
  }
}

template <class T>
__device__ inline T warp_running_sum(T value, int lanes = 32) {
  for (int offset = 1; offset < lanes; offset *= 2) {
    const T earlier = __shfl_up_sync(ALL_LANES, value, offset);
    if (lane_index() % lanes >= offset) value += earlier;
  }
  return value;
}

// This lane's part of a float64 squared distance that a team of lanes shares.
template <class Row, class Center>
__device__ inline double distance_share(const Row* row, const Center* center, i64 n_features, int lanes) {
  double sum = 0;
#pragma unroll 8
  for (i64 feature = threadIdx.x % lanes; feature < n_features; feature += lanes) {
    const double difference = (double)row[feature] - (double)center[feature];
    sum = fma(difference, difference, sum);
  }
  return sum;
}

__device__ inline double warp_max(double value) {
  for (int offset = 16; offset; offset /= 2) value = fmax(value, __shfl_xor_sync(ALL_LANES, value, offset));
  return value;
}
