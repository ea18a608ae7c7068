// Squared distances by direct differences, 64 rows by 64 centres at a time.
#pragma once
#include "ranking.cuh"

constexpr int THREADS = 256;
constexpr int SIDE = 64;
constexpr int DEPTH = 16;

// Thread t gets rows t / 16 * 4 + (0..3) against centres t % 16 * 4 + (0..3). It loads row and centre t / 4, which
// its arguments point at. A null centre is at infinity; a value that is not finite gives NaN.
template <class Sum>
__device__ inline void tile_distances(Sum (&sums)[4][4], const Stored* row, const Real* center, i64 n_features) {
  __shared__ Packet<Sum, 4> staged_rows[DEPTH][SIDE / 4 + 1], staged_centers[DEPTH][SIDE / 4 + 1];
  const int loaded = threadIdx.x / 4;
#pragma unroll
  for (int i = 0; i < 16; ++i) sums[i / 4][i % 4] = 0;

  for (i64 first = 0; first < n_features; first += DEPTH) {
    __syncthreads();
#pragma unroll
    for (int i = threadIdx.x % 4; i < DEPTH; i += 4) {
      const bool inside = first + i < n_features;
      const Sum value = inside ? (Sum)row[first + i] : 0;
      staged_rows[i][loaded / 4].values[loaded % 4] = isfinite(value) ? value : (Sum)not_a_number();
      staged_centers[i][loaded / 4].values[loaded % 4] = !center ? infinity<Sum>() : inside ? (Sum)center[first + i] : 0;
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
