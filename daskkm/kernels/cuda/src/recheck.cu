// Float64 decisions. The lists' lengths are known only on the device, so the grids are fixed and stride.
#include "layout.cuh"
#include "ranking.cuh"

constexpr int THREADS = 256;

// Each doubtful row among its candidates, by a team of `lanes`. Its sums are in another order than the defining
// one, which decides only if they lie within the errors. A row with too many candidates goes on to `for_tiles`.
KERNEL(THREADS, 3) settle_candidates(const Stored* __restrict__ rows, i64 n_features,
                                     const Real* __restrict__ centers, i64 team_lanes, double relative_error,
                                     double absolute_error, const int* __restrict__ doubtful, const int* n_doubtful,
                                     i64 capacity, const int* __restrict__ candidates, int* labels, int* for_tiles,
                                     int* counters) {
  const int count = min(*n_doubtful, (int)capacity), lanes = (int)team_lanes, member = threadIdx.x % lanes;
  if (thread_index() == 0) atomicAdd(counters + RECHECKED, count);
  for (int first = blockIdx.x * (THREADS / lanes); first < count; first += gridDim.x * (THREADS / lanes)) {
    const int place = first + threadIdx.x / lanes;
    const int* own = candidates + (i64)place * (1 + MAX_CANDIDATES);
    const int position = place < count ? doubtful[place] : 0;
    const int found = place < count && own[0] <= MAX_CANDIDATES ? own[0] : 0;
    const Stored* row = rows + position * n_features;

    BestTwo<double> ranked;
    for (int i = 0; __any_sync(ALL_LANES, i < found); ++i) {
      const int center = i < found ? own[1 + i] : 0;
      const double share = i < found ? distance_share(row, centers + center * n_features, n_features, lanes) : 0;
      const double distance = team_sum(share, lanes);
      if (i < found) ranked.add(distance, center);
    }
    const bool certain = ranked.is_certain(relative_error, absolute_error);
    Nearest nearest;
    for (int i = member; i < found && !certain; i += lanes)
      nearest.add(exact_distance(row, centers + own[1 + i] * n_features, (int)n_features), own[1 + i]);
    nearest.merge_lanes(lanes);
    if (place >= count || member) continue;
    if (found)
      labels[position] = certain ? ranked.index : nearest.index;
    else
      append(for_tiles, counters + FOR_TILES, position);
  }
}

// The last tier: a thread block takes a row through all centres.
KERNEL(THREADS, 3) scan_centers(const Stored* __restrict__ rows, i64 n_features, const Real* __restrict__ centers,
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
