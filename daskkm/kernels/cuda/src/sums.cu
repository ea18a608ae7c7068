// Float64 sums of rows sorted by label. A TEAM of lanes takes a fixed run of them, whatever the clusters' sizes,
// and a lane takes PACKET adjacent features. The part of cluster c in run r goes to slot r + c (see
// partials.cu): both only grow along the sorted rows, so no two parts share a slot.
#include "common.cuh"

constexpr int THREADS = 128;
constexpr int BATCH = 8;

// `spans` (cluster, 2) starts at zero and gets the number of a cluster's runs and the end of them.
// `tallies` has an entry for each warp. `carried` holds a row's distance from one panel of features to the next.
KERNEL(THREADS, 3) sum_runs(const Stored* __restrict__ rows, const double* __restrict__ weights, i64 n_rows,
                            i64 n_features, const Real* __restrict__ centers, i64 n_centers,
                            const int* __restrict__ sorted, i64 run_rows,
                            double* carried, double* __restrict__ slots, int* spans, double* tallies) {
  const int run = (int)(thread_index() / TEAM), lane = threadIdx.x % TEAM, none = (int)n_centers;
  const i64 first = run * run_rows, end = min(n_rows, first + run_rows);
  if (!__any_sync(ALL_LANES, first < n_rows)) return;
  double inertia = 0, peak = 0;

  for (i64 panel = 0; panel < n_features; panel += TEAM * PACKET) {
    const bool active = panel + lane * PACKET < n_features, last_panel = panel + TEAM * PACKET >= n_features;
    const i64 feature = active ? panel + lane * PACKET : 0;
    int current = none, count = 0;
    double sums[PACKET] = {}, center[PACKET] = {}, total_weight = 0;

    const auto change_cluster = [&](int label) {
      if (current != none) {
        double* slot = slots + ((i64)run + current) * (n_features + 2);
#pragma unroll
        for (int i = 0; i < PACKET; ++i)
          if (active) slot[feature + i] = sums[i];
        if (last_panel && lane == 0) {
          slot[n_features] = weights ? total_weight : count;
          slot[n_features + 1] = count;
          atomicAdd(spans + 2 * (i64)current, 1);
          atomicMax(spans + 2 * (i64)current + 1, run + 1);
        }
      }
      current = label;
      total_weight = count = 0;
#pragma unroll
      for (int i = 0; i < PACKET; ++i) {
        sums[i] = 0;
        center[i] = label == none ? 0.0 : (double)centers[label * n_features + feature + i];
      }
    };

    const auto entry_at = [&](i64 position) {
      return position < end ? ((const LabelledRow*)sorted)[position] : LabelledRow{none, 0};
    };
    LabelledRow next = entry_at(first + lane);
    for (i64 position = first + lane; position - lane < first + run_rows; position += TEAM) {
      const bool present = position < end;
      const int own_row = next.row, own_label = next.label;
      next = entry_at(position + TEAM);
      const double own_weight = weights ? weights[own_row] : 1.0;
      double own_distance = panel && present ? carried[position] : 0;

#pragma unroll 1
      for (int batch = 0; batch < TEAM; batch += BATCH) {
        Packet<Stored, PACKET> packets[BATCH];
#pragma unroll
        for (int r = 0; r < BATCH; ++r) {
          const i64 row = __shfl_sync(ALL_LANES, own_row, batch + r, TEAM);
          const Stored* source = rows + row * n_features + feature;
          if (ALIGNED)
            packets[r] = *(const Packet<Stored, PACKET>*)source;
          else
#pragma unroll
            for (int i = 0; i < PACKET; ++i) packets[r].values[i] = source[i];
        }
        double squares[BATCH];
#pragma unroll
        for (int r = 0; r < BATCH; ++r) {
          const int label = __shfl_sync(ALL_LANES, own_label, batch + r, TEAM);
          const double weight = weights ? __shfl_sync(ALL_LANES, own_weight, batch + r, TEAM) : 1.0;
          if (label != current) change_cluster(label);
          double square = 0;
#pragma unroll
          for (int i = 0; i < PACKET; ++i) {
            const double value = (double)packets[r].values[i];
            sums[i] = fma(weight, value, sums[i]);
            square = fma(value - center[i], value - center[i], square);
          }
          squares[r] = active ? square : 0;
          total_weight += weight;
          ++count;
        }
        const double distance =
            __shfl_sync(ALL_LANES, warp_sums<BATCH, TEAM / 2>(squares), lane % BATCH * (TEAM / BATCH), TEAM);
        if (lane / BATCH == batch / BATCH) own_distance += distance;
      }

      if (!last_panel) {
        if (present) carried[position] = own_distance;
      } else if (own_label != none && own_weight > 0) {
        inertia += own_weight * own_distance;
        peak = fmax(peak, own_distance);
      }
    }
    change_cluster(none);
  }

  inertia = team_sum(inertia);
  peak = warp_max(peak);
  if (lane_index() == 0) {
    tallies[thread_index() / 32 * 2] = inertia;
    tallies[thread_index() / 32 * 2 + 1] = peak;
  }
}
