// Direct differences for any shape, 64 rows by 64 centres at a time. They need no shift, so they decide the
// rows that no single shift suits.
#include "ranking.cuh"

constexpr int THREADS = 256;
constexpr int SIDE = 64;
constexpr int DEPTH = 16;
constexpr int FEW_ROWS = 256;  // so few would leave most of the GPU idle here

// Thread t gets rows t / 16 * 4 + (0..3) against centres first_center + t % 16 * 4 + (0..3). It loads row t / 4,
// which `row` points at. A centre past the last is at infinity; a value that is not finite gives NaN.
template <class Sum>
__device__ inline void tile_distances(Sum (&sums)[4][4], const Stored* row, const Real* centers, i64 first_center,
                                      i64 n_centers, i64 n_features) {
  __shared__ Packet<Sum, 4> staged_rows[DEPTH][SIDE / 4 + 1], staged_centers[DEPTH][SIDE / 4 + 1];
  const int loaded = threadIdx.x / 4;
  const bool has_center = first_center + loaded < n_centers;
#pragma unroll
  for (int i = 0; i < 16; ++i) sums[i / 4][i % 4] = 0;

  for (i64 first = 0; first < n_features; first += DEPTH) {
    __syncthreads();
#pragma unroll
    for (int i = threadIdx.x % 4; i < DEPTH; i += 4) {
      const bool inside = first + i < n_features;
      const Sum value = inside ? (Sum)row[first + i] : 0;
      staged_rows[i][loaded / 4].values[loaded % 4] = isfinite(value) ? value : (Sum)not_a_number();
      staged_centers[i][loaded / 4].values[loaded % 4] =
          !has_center ? infinity<Sum>() : inside ? (Sum)centers[(first_center + loaded) * n_features + first + i] : 0;
    }
    __syncthreads();
#pragma unroll 4
    for (int depth = 0; depth < DEPTH; ++depth) {
      const Packet<Sum, 4> values = staged_rows[depth][threadIdx.x / 16];
      const Packet<Sum, 4> coordinates = staged_centers[depth][threadIdx.x % 16];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const Sum difference = values.values[i / 4] - coordinates.values[i % 4];
        sums[i / 4][i % 4] = fma(difference, difference, sums[i / 4][i % 4]);
      }
    }
  }
}

// The rows of `for_tiles`, or without it all `n_given`. What stays in doubt goes to `for_scan`.
KERNEL(THREADS, 2) label_by_tiles(const Stored* __restrict__ rows, i64 n_given, i64 n_features,
                               const Real* __restrict__ centers, i64 n_centers, const int* __restrict__ for_tiles,
                               double relative_error, double absolute_error, int* labels, int* for_scan,
                               int* counters) {
  const int count = for_tiles ? counters[FOR_TILES] : (int)n_given;
  if (for_tiles && count <= FEW_ROWS) {
    if (thread_index() < count) append(for_scan, counters + FOR_SCAN, for_tiles[thread_index()]);
    return;
  }
  const auto row_at = [&](int place) { return for_tiles ? for_tiles[place] : place; };
  for (int first = blockIdx.x * SIDE; first < count; first += gridDim.x * SIDE) {
    const Stored* row = rows + row_at(min(first + (int)threadIdx.x / 4, count - 1)) * n_features;
    BestTwo<Real> ranked[4];
    for (i64 first_center = 0; first_center < n_centers; first_center += SIDE) {
      Real sums[4][4];
      tile_distances(sums, row, centers, first_center, n_centers, n_features);
#pragma unroll
      for (int i = 0; i < 16; ++i)
        ranked[i / 4].add(sums[i / 4][i % 4], (int)first_center + threadIdx.x % 16 * 4 + i % 4);
    }
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      ranked[r].merge_lanes(1, 8);
      const int place = first + threadIdx.x / 16 * 4 + r;
      if (threadIdx.x % 16 || place >= count) continue;
      labels[row_at(place)] = ranked[r].index;
      if (ranked[r].is_certain(relative_error, absolute_error)) continue;
      append(for_scan, counters + FOR_SCAN, row_at(place));
      if (!for_tiles) atomicAdd(counters + RECHECKED, 1);
    }
  }
}

// All distances, summed in float64. Exactly one of the two outputs is given.
KERNEL(THREADS, 2) pairwise(const Stored* __restrict__ rows, i64 n_rows, i64 n_features,
                         const Real* __restrict__ centers, i64 n_centers, float* narrow, double* wide) {
  const i64 center_tiles = (n_centers + SIDE - 1) / SIDE;
  const i64 first_row = blockIdx.x / center_tiles * SIDE, first_center = blockIdx.x % center_tiles * SIDE;
  double sums[4][4];
  tile_distances(sums, rows + min(first_row + threadIdx.x / 4, n_rows - 1) * n_features, centers, first_center,
                 n_centers, n_features);
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const i64 row = first_row + threadIdx.x / 16 * 4 + i / 4, center = first_center + threadIdx.x % 16 * 4 + i % 4;
    if (row >= n_rows || center >= n_centers) continue;
    if (narrow)
      narrow[row * n_centers + center] = (float)sqrt(sums[i / 4][i % 4]);
    else
      wide[row * n_centers + center] = sqrt(sums[i / 4][i % 4]);
  }
}
