// Few centres: labels, recheck and sums from one read of the rows, through shared memory.
// A warp labels WARP_ROWS rows against GROUP centres at a time; then each thread sums the features it owns.
#include "ranking.cuh"

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / 32;
constexpr int TILE_ROWS = WARPS * WARP_ROWS;
constexpr int ROW_LANES = 32 / WARP_ROWS;  // the lanes that end up with one row's distances
constexpr int GROUP_SLOTS = GROUP <= 4 ? 4 : 8;
constexpr int CENTER_LANES = ROW_LANES / GROUP_SLOTS;

__device__ inline void stage(Stored* tile, const Stored* source, int count) {
  constexpr int PACKET = 16 / sizeof(Stored);
  const int in_packets = (u64)source % 16 ? 0 : count / PACKET * PACKET;
  for (int i = threadIdx.x * PACKET; i < in_packets; i += THREADS * PACKET) copy_async(tile + i, source + i);
  commit_copies();
  for (int i = in_packets + threadIdx.x; i < count; i += THREADS) tile[i] = source[i];
  wait_for_copies<0>();
}

// Lane l gets the best two of the warp's row l / ROW_LANES.
__device__ inline BestTwo<Real> rank_centers(const Stored* rows, const Real* centers, int n_centers,
                                             int n_features) {
  BestTwo<Real> ranked;
  const int slot = lane_index() % ROW_LANES / CENTER_LANES;
  for (int first = 0; first < n_centers; first += GROUP) {
    Real sums[WARP_ROWS * GROUP_SLOTS] = {};
#pragma unroll 2
    for (int feature = lane_index(); feature < n_features; feature += 32) {
      Real values[WARP_ROWS];
#pragma unroll
      for (int r = 0; r < WARP_ROWS; ++r) values[r] = (Real)rows[r * n_features + feature];
#pragma unroll
      for (int i = 0; i < GROUP; ++i) {
        const Real coordinate = centers[(first + i) * n_features + feature];
#pragma unroll
        for (int r = 0; r < WARP_ROWS; ++r) {
          const Real difference = values[r] - coordinate;
          sums[r * GROUP_SLOTS + i] = fma(difference, difference, sums[r * GROUP_SLOTS + i]);
        }
      }
    }
    const Real distance = warp_sums<WARP_ROWS * GROUP_SLOTS>(sums);
    if (slot < GROUP && first + slot < n_centers) ranked.add(distance, first + slot);
  }
  ranked.merge_lanes(CENTER_LANES, ROW_LANES / 2);
  return ranked;
}

__device__ inline Nearest settle(const Stored* row, const Real* centers, int n_centers, int n_features) {
  bool finite = true;
  for (int feature = lane_index(); feature < n_features; feature += 32) finite &= isfinite((Real)row[feature]);
  Nearest nearest;
  if (__any_sync(ALL_LANES, !finite)) {
    nearest.index = OMITTED;
    return nearest;
  }
  if (lane_index() < n_centers)
    nearest.add(exact_distance(row, centers + lane_index() * n_features, n_features), lane_index());
  nearest.merge_lanes(32);
  return nearest;
}

// Writes `labels`, or else this thread block's slots and tallies (see partials.cu).
KERNEL(THREADS, 2) label_and_sum(const Stored* __restrict__ rows, const double* __restrict__ weights, i64 n_rows,
                                 i64 features, const Real* __restrict__ all_centers, i64 centers_given,
                                 double relative_error, double absolute_error, int* labels, double* slots,
                                 double* tallies, int* counters) {
  const int n_features = (int)features, n_centers = (int)centers_given, width = n_features + 2;
  const int padded_centers = (n_centers + GROUP - 1) / GROUP * GROUP;
  __shared__ int tile_labels[TILE_ROWS];
  __shared__ double tile_weights[TILE_ROWS], tile_distances[TILE_ROWS];
  Stored* tile = (Stored*)dynamic_shared();
  double* sums = (double*)(tile + TILE_ROWS * n_features);
  Real* centers = (Real*)(sums + n_centers * width);

  for (int i = threadIdx.x; i < n_centers * width; i += THREADS) sums[i] = 0;
  for (int i = threadIdx.x; i < padded_centers * n_features; i += THREADS)
    centers[i] = i < n_centers * n_features ? all_centers[i] : 0;
  const int warp = threadIdx.x / 32, own = warp * WARP_ROWS + lane_index() / ROW_LANES;
  const bool leads_row = lane_index() % ROW_LANES == 0;
  double inertia = 0, peak = 0;

  for (i64 first = (i64)blockIdx.x * TILE_ROWS; first < n_rows; first += (i64)gridDim.x * TILE_ROWS) {
    const int count = (int)min(n_rows - first, (i64)TILE_ROWS);
    const double weight = weights && own < count ? weights[first + own] : 1.0;
    stage(tile, rows + first * n_features, count * n_features);
    __syncthreads();

    const BestTwo<Real> ranked = rank_centers(tile + warp * WARP_ROWS * n_features, centers, n_centers, n_features);
    int label = own < count ? ranked.index : OMITTED;
    double distance = ranked.best;
    // The inertia needs float64 too where the distance may have underflowed.
    const bool certain = ranked.is_certain(relative_error, absolute_error) &&
                         (n_centers > 1 || ranked.best > (Real)absolute_error);
    for (u32 open = __ballot_sync(ALL_LANES, leads_row && own < count && !certain); open; open &= open - 1) {
      const int leader = __ffs(open) - 1;
      const Stored* row = tile + (warp * WARP_ROWS + leader / ROW_LANES) * n_features;
      const Nearest nearest = settle(row, centers, n_centers, n_features);
      if (lane_index() == leader) {
        label = nearest.index;
        distance = nearest.distance;
        if (label != OMITTED) atomicAdd(counters + RECHECKED, 1);
      }
    }
    if (leads_row) {
      if (labels && own < count) labels[first + own] = label;
      tile_labels[own] = label;
      tile_weights[own] = weight;
      tile_distances[own] = distance;
    }
    __syncthreads();
    if (labels) continue;

    for (int column = threadIdx.x; column < width; column += THREADS) {
#pragma unroll 1
      for (int batch = 0; batch < TILE_ROWS; batch += 8) {
        // Loaded ahead, since the compiler must assume that the sums overlap them.
        int targets[8];
        double values[8], factors[8];
#pragma unroll
        for (int r = 0; r < 8; ++r) {
          targets[r] = tile_labels[batch + r];
          values[r] = column < n_features ? (double)tile[(batch + r) * n_features + column] : 1.0;
          factors[r] = weights && column <= n_features ? tile_weights[batch + r] : 1.0;
        }
#pragma unroll
        for (int r = 0; r < 8; ++r)
          if (targets[r] != OMITTED) sums[targets[r] * width + column] += values[r] * factors[r];
      }
    }
    const int r = THREADS - 1 - threadIdx.x;  // the last warp has the fewest columns
    if (r < TILE_ROWS && tile_labels[r] != OMITTED && tile_weights[r] > 0) {
      inertia += tile_weights[r] * tile_distances[r];
      peak = fmax(peak, tile_distances[r]);
    }
    __syncthreads();
  }

  if (labels) return;
  for (int i = threadIdx.x; i < n_centers * width; i += THREADS)
    slots[(i64)blockIdx.x * n_centers * width + i] = sums[i];
  inertia = team_sum(inertia);
  peak = warp_max(peak);
  if (threadIdx.x == THREADS - 1) {
    tallies[2 * blockIdx.x] = inertia;
    tallies[2 * blockIdx.x + 1] = peak;
  }
}
