// Float64 decisions. The lists' lengths are known only on the device, so the grids are fixed and stride.
#include "layout.cuh"
#include "ranking.cuh"

constexpr int THREADS = 256;
constexpr int LANES = 4;

// Each doubtful row among its candidates. A row with too many to list goes on to `for_tiles`.
KERNEL(THREADS) settle_candidates(const Stored* __restrict__ rows, i64 n_features, const Real* __restrict__ centers,
                                  const int* __restrict__ doubtful, const int* n_doubtful,
                                  const int* __restrict__ candidates, int* labels, int* for_tiles, int* counters) {
  const int count = *n_doubtful, stride = gridDim.x * (THREADS / LANES);
  for (int first = blockIdx.x * (THREADS / LANES); first < count; first += stride) {
    const int place = first + threadIdx.x / LANES;
    const int* own = candidates + (i64)place * (1 + MAX_CANDIDATES);
    const int row = place < count ? doubtful[place] : 0, found = place < count ? own[0] : 0;
    Nearest nearest;
    if (found <= MAX_CANDIDATES)
      for (int i = threadIdx.x % LANES; i < found; i += LANES)
        nearest.add(exact_distance(rows + row * n_features, centers + own[1 + i] * n_features, (int)n_features),
                    own[1 + i]);
    nearest.merge_lanes(LANES);
    if (place >= count || threadIdx.x % LANES) continue;
    if (found && found <= MAX_CANDIDATES)
      labels[row] = nearest.index;
    else
      append(for_tiles, counters + FOR_TILES, row);
  }
}

// The last tier: a thread block takes a row through all centres.
KERNEL(THREADS) scan_centers(const Stored* __restrict__ rows, i64 n_features, const Real* __restrict__ centers,
                             i64 n_centers, const int* __restrict__ for_scan, const int* counters, int* labels) {
  __shared__ double distances[THREADS / 32];
  __shared__ int indices[THREADS / 32];
  for (int place = blockIdx.x; place < counters[FOR_SCAN]; place += gridDim.x) {
    const Stored* row = rows + for_scan[place] * n_features;
    bool finite = true;
    for (i64 feature = threadIdx.x; feature < n_features; feature += THREADS) finite &= isfinite((Real)row[feature]);
    const bool omitted = __syncthreads_or(!finite);

    Nearest nearest;
    for (int center = threadIdx.x; center < n_centers && !omitted; center += THREADS)
      nearest.add(exact_distance(row, centers + center * n_features, (int)n_features), center);
    nearest.merge_lanes(32);
    if (lane_index() == 0) {
      distances[threadIdx.x / 32] = nearest.distance;
      indices[threadIdx.x / 32] = nearest.index;
    }
    __syncthreads();
    if (threadIdx.x) continue;
    for (int warp = 1; warp < THREADS / 32; ++warp) nearest.add(distances[warp], indices[warp]);
    labels[for_scan[place]] = omitted ? OMITTED : nearest.index;
  }
}
