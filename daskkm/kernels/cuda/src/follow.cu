// One step of the start's moving averages, as kernels/cpu/averages.py takes it on the host.
#include "common.cuh"

constexpr int THREADS = 256;

template <class Term>
__device__ inline double total_of(i64 n_features, Term term) {
  double total = 0;
  for (i64 feature = lane_index(); feature < n_features; feature += 32) total += term(feature);
  return team_sum(total);
}

// A warp takes a cluster's rows in their order, and a lane every 32nd feature. A lane keeps to its own entries of
// the warp's `scratch` (3, feature), so no barrier is needed. `averages` (3, cluster) are masses, spreads and pulls.
KERNEL(THREADS, 2) follow(const Real* __restrict__ rows, i64 n_features, const i64* __restrict__ order,
                          const double* __restrict__ weights, const i64* __restrict__ edges, i64 n_centers,
                          const Real* __restrict__ centers, const Real* __restrict__ axes,
                          const double* __restrict__ averages, double rate, i64 unit_norm, double* scratch,
                          Real* new_centers, Real* new_axes, double* new_averages) {
  double *axis = scratch + thread_index() / 32 * 3 * n_features, *sum = axis + n_features, *pull = sum + n_features;

  for (i64 cluster = thread_index() / 32; cluster < n_centers; cluster += gridDim.x * (THREADS / 32)) {
    const i64 own = cluster * n_features;
    const double kept_pull = (1 - rate) * averages[2 * n_centers + cluster];
    double mass = (1 - rate) * averages[cluster], spread = (1 - rate) * averages[n_centers + cluster];
    bool has_axis = kept_pull > 0;
    for (i64 feature = lane_index(); feature < n_features; feature += 32) {
      axis[feature] = axes[own + feature];
      sum[feature] = 0;
      pull[feature] = axis[feature] * kept_pull;
    }

    for (i64 place = edges[cluster]; place < edges[cluster + 1]; ++place) {
      const Real* row = rows + order[place] * n_features;
      const auto offset = [&](i64 feature) { return (double)row[feature] - (double)centers[own + feature]; };
      // The first row that is off the centre gives an axis, and is no sign of a spread.
      const double along = total_of(n_features, [&](i64 at) { return offset(at) * (has_axis ? axis[at] : offset(at)); });
      const double weight = rate * weights[order[place]], length = has_axis ? along : sqrt(along);
      mass += weight;
      if (has_axis) spread += weight * length * length;
      for (i64 feature = lane_index(); feature < n_features; feature += 32) {
        if (!has_axis && length > 0) axis[feature] = offset(feature) / length;
        sum[feature] += offset(feature) * weight;
        pull[feature] += offset(feature) * (weight * length);
      }
      has_axis |= length > 0;
    }

    const double share = mass > 1e-300 ? 1 / mass : 0;
    const auto moved = [&](i64 feature) { return sum[feature] * share + (double)centers[own + feature]; };
    const double length = unit_norm ? sqrt(total_of(n_features, [&](i64 at) { return moved(at) * moved(at); })) : 1;
    double pulled = sqrt(total_of(n_features, [&](i64 at) { return pull[at] * pull[at]; }));
    if (!(pulled > 1e-300 && isfinite(pulled))) pulled = 0;
    const double scale = length > 0 ? 1 / length : 1, turn = pulled ? 1 / pulled : 0;
    for (i64 feature = lane_index(); feature < n_features; feature += 32) {
      new_centers[own + feature] = (Real)(moved(feature) * scale);
      new_axes[own + feature] = pulled ? (Real)(pull[feature] * turn) : 0;
    }
    if (lane_index()) continue;
    new_averages[cluster] = mass;
    new_averages[n_centers + cluster] = spread;
    new_averages[2 * n_centers + cluster] = pulled;
  }
}
