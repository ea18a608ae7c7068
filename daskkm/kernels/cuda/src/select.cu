// The nearest few centres of each row.
#include "layout.cuh"
#include "ranking.cuh"

constexpr int THREADS = 256;
constexpr double TAKEN = -1;

// Exactly, from the distances that `pairwise` in tiles.cu stored.
// A warp takes a row, and finds one more centre in each round. The stored distances are rounded in another way
// than the defining sum, which decides among those within the errors of the least. A lane reads and writes only
// its own columns of `distances`, so no barrier is needed.
KERNEL(THREADS, 2) select_nearest(const Stored* __restrict__ rows, i64 n_rows, i64 n_features,
                                  const Real* __restrict__ centers, i64 n_centers, double* distances,
                                  double relative_error, double absolute_error, i64 count, int* labels,
                                  double* squares) {
  const i64 row = thread_index() / 32;
  if (row >= n_rows) return;
  double* own = distances + row * n_centers;
  for (i64 place = row * count; place < (row + 1) * count; ++place) {
    double least = infinity<double>();
    for (i64 center = lane_index(); center < n_centers; center += 32)
      if (own[center] >= 0) least = fmin(least, own[center]);
    least = -warp_max(-least);
    const double limit = least * least * (1 + relative_error) + absolute_error;

    Nearest nearest;
    for (i64 center = lane_index(); center < n_centers; center += 32)
      if (own[center] >= 0 && own[center] * own[center] <= limit)
        nearest.add(exact_distance(rows + row * n_features, centers + center * n_features, (int)n_features),
                    (int)center);
    nearest.merge_lanes(32);
    const bool omitted = nearest.index >= n_centers;  // all of such a row's distances are NaN
    if (!omitted && nearest.index % 32 == lane_index()) own[nearest.index] = TAKEN;
    if (lane_index() == 0) {
      labels[place] = omitted ? OMITTED : nearest.index;
      squares[place] = omitted ? not_a_number() : nearest.distance;
    }
  }
}

// For a start: the best score's centre with its distance, and the runner-up's distance as the scores estimate it.
// A warp takes a row. The scores and terms are as judge.cu takes them.
KERNEL(THREADS, 2) estimate_two(const Stored* __restrict__ rows, i64 n_rows, i64 n_features,
                                const Real* __restrict__ centers, i64 n_centers, const Real* __restrict__ scaling,
                                const float* __restrict__ scores, const int* __restrict__ indices, i64 n_parts,
                                const float* __restrict__ terms, int* labels, double* squares) {
  const i64 row = thread_index() / 32;
  if (row >= n_rows) return;
  const bool omitted = !isfinite(terms[2 * row]);
  BestTwo<float> ranked;
  for (i64 place = row; place < n_parts * n_rows && !omitted; place += n_rows)
    ranked.merge({scores[2 * place], scores[2 * place + 1], indices[place]});
  const int label = min(ranked.index, (int)n_centers - 1);  // clamped operands can let padding win
  const double nearest = team_sum(distance_share(rows + row * n_features, centers + label * n_features, n_features, 32));
  if (lane_index()) return;
  const double scale = scaling[SCALE], gap = (double)ranked.second - (double)ranked.best;
  labels[2 * row] = omitted ? OMITTED : label;
  labels[2 * row + 1] = OMITTED;
  squares[2 * row] = omitted ? not_a_number() : nearest;
  squares[2 * row + 1] = omitted ? not_a_number() : nearest + (isfinite(gap) ? 2 * gap / scale / scale : 0);
}
