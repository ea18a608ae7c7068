// Direct differences for any shape. They need no shift, so they decide the rows that no single shift suits.
#include "tiles.cuh"

constexpr int FEW_ROWS = 256;  // so few would leave most of the GPU idle here

__device__ inline const Real* center_to_load(const Real* centers, i64 first_center, i64 n_centers, i64 n_features) {
  const i64 center = first_center + threadIdx.x / 4;
  return center < n_centers ? centers + center * n_features : nullptr;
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
      tile_distances(sums, row, center_to_load(centers, first_center, n_centers, n_features), n_features);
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
  tile_distances(sums, rows + min(first_row + threadIdx.x / 4, n_rows - 1) * n_features,
                 center_to_load(centers, first_center, n_centers, n_features), n_features);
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
