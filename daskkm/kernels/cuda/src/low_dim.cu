// Few FEATURES: each thread keeps rows in registers and takes direct differences to all centres.
#include "ranking.cuh"

constexpr int THREADS = 128;
constexpr int THREAD_ROWS = 2;
constexpr int GROUP = 8;
constexpr int STAGED_CENTERS = 256;

KERNEL(THREADS, 3) label_low_dim(const Stored* __restrict__ rows, i64 n_rows, const Real* __restrict__ centers,
                                 i64 n_centers, double relative_error, double absolute_error, int* labels,
                                 int* for_scan, int* counters) {
  __shared__ Packet<Real, GROUP> staged[STAGED_CENTERS / GROUP][FEATURES];
  const i64 first_row = (i64)blockIdx.x * THREADS * THREAD_ROWS + threadIdx.x;

  Real values[THREAD_ROWS][FEATURES];
  bool finite[THREAD_ROWS];
#pragma unroll
  for (int r = 0; r < THREAD_ROWS; ++r) {
    const Stored* row = rows + min(first_row + r * THREADS, n_rows - 1) * FEATURES;
    finite[r] = true;
#pragma unroll
    for (int feature = 0; feature < FEATURES; ++feature) {
      values[r][feature] = (Real)row[feature];
      finite[r] &= isfinite(values[r][feature]);
    }
  }

  Ranking<Real, GROUP> rankings[THREAD_ROWS];
  for (i64 first = 0; first < n_centers; first += STAGED_CENTERS) {
    const int count = (int)min(n_centers - first, (i64)STAGED_CENTERS);
    const int n_groups = (count + GROUP - 1) / GROUP;
    __syncthreads();
    for (int i = threadIdx.x; i < n_groups * GROUP * FEATURES; i += THREADS) {
      const int center = i / FEATURES;
      staged[center / GROUP][i % FEATURES].values[center % GROUP] =
          center < count ? centers[first * FEATURES + i] : infinity<Real>();
    }
    __syncthreads();

    for (int group = 0; group < n_groups; ++group) {
      Real distances[THREAD_ROWS][GROUP];
#pragma unroll
      for (int feature = 0; feature < FEATURES; ++feature) {
        const Packet<Real, GROUP> coordinates = staged[group][feature];
#pragma unroll
        for (int r = 0; r < THREAD_ROWS; ++r)
#pragma unroll
          for (int i = 0; i < GROUP; ++i) {
            const Real difference = values[r][feature] - coordinates.values[i];
            distances[r][i] = feature ? fma(difference, difference, distances[r][i]) : difference * difference;
          }
      }
#pragma unroll
      for (int r = 0; r < THREAD_ROWS; ++r) rankings[r].add(distances[r], (int)(first / GROUP) + group);
    }
  }

#pragma unroll
  for (int r = 0; r < THREAD_ROWS; ++r) {
    const i64 row = first_row + r * THREADS;
    if (row >= n_rows) continue;
    const BestTwo<Real> ranked = rankings[r].result();
    labels[row] = finite[r] ? ranked.index : OMITTED;
    if (finite[r] && !ranked.is_certain(relative_error, absolute_error)) {
      append(for_scan, counters + FOR_SCAN, (int)row);
      atomicAdd(counters + RECHECKED, 1);
    }
  }
}
