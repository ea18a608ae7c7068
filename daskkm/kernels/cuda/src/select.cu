// The nearest few centres of each row.
#include "margin.cuh"
#include "ranking.cuh"

constexpr int THREADS = 256;
constexpr int AHEAD = 8;  // loads in flight for each lane

// Calls `use` with this lane's scores of a row, in order. It may overwrite those that it has been given.
template <class Use>
__device__ inline void visit_scores(const float* own, const float* biases, int n_centers, Use use) {
  for (int first = lane_index(); first < n_centers; first += 32 * AHEAD) {
    float values[AHEAD];
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) {
      const int center = first + 32 * i;
      values[i] = center >= n_centers ? 0 : biases ? biases[center] + own[center] : own[center];
    }
#pragma unroll
    for (int i = 0; i < AHEAD; ++i)
      if (first + 32 * i < n_centers) use(values[i], first + 32 * i);
  }
}

// A score that at least `count` centres reach: that which enough lanes reach `depth` times each.
__device__ inline float reached_by(int count, const float* own, const float* biases, int n_centers) {
  const int depth = (count + 15) / 16, n_lanes = (count + depth - 1) / depth;
  float reached = -infinity<float>();
  for (int round = 0; round < depth; ++round) {
    float next = infinity<float>();
    visit_scores(own, biases, n_centers, [&](float score, int) { next = score > reached ? fmin(next, score) : next; });
    reached = next;
  }
  int n_reaching = 0;
  for (int lane = 0; lane < 32; ++lane) n_reaching += __shfl_sync(ALL_LANES, reached, lane) <= reached;
  return (float)-warp_max(-(double)(n_reaching >= n_lanes ? reached : infinity<float>()));
}

// Exactly. A warp takes a row, and a lane every 32nd centre. The stored `scores` (row, stride), plus `biases` if
// those are given, shortlist the centres; without scores all are on the list. The defining sum then decides.
// A lane keeps its shortlist in its own scores, and its best few in its own column of `kept_squares` and
// `kept_labels` (row, capacity, 32). So no barrier is needed.
KERNEL(THREADS, 2) select_nearest(const Stored* __restrict__ rows, i64 n_rows, i64 n_features,
                                  const Real* __restrict__ centers, i64 n_centers, float* scores, i64 stride,
                                  const float* biases, const float* terms, const int* extremes, double sum_error,
                                  double underflow, i64 capacity, double* kept_squares, int* kept_labels, i64 count,
                                  int* labels, double* squares) {
  const i64 row = thread_index() / 32;
  if (row >= n_rows) return;
  const Stored* values = rows + row * n_features;
  bool finite = true;
  for (i64 feature = lane_index(); feature < n_features; feature += 32) finite &= isfinite((Real)values[feature]);
  const bool omitted = __any_sync(ALL_LANES, !finite);

  float* own = scores ? scores + row * stride : nullptr;
  int n_listed = own || omitted ? 0 : ((int)n_centers - lane_index() + 31) / 32, n_kept = 0;
  if (own && !omitted) {
    const float reached = reached_by((int)count, own, biases, (int)n_centers);
    const float threshold =
        reached + margin(reached, terms[2 * row], terms[2 * row + 1], extremes, (float)sum_error, (float)underflow);
    visit_scores(own, biases, (int)n_centers, [&](float score, int center) {
      if (!(score > threshold)) own[32 * n_listed++ + lane_index()] = __int_as_float(center);
    });
  }

  double* best = kept_squares + row * capacity * 32 + lane_index();
  int* best_labels = kept_labels + row * capacity * 32 + lane_index();
  for (int listed = lane_index(); listed < 32 * n_listed; listed += 32) {
    const int center = own ? __float_as_int(own[listed]) : listed;
    const double square = exact_distance(values, centers + center * n_features, (int)n_features);
    if (n_kept == capacity && square >= best[32 * (n_kept - 1)]) continue;
    int place = n_kept < capacity ? n_kept++ : n_kept - 1;
    for (; place && square < best[32 * (place - 1)]; --place) {
      best[32 * place] = best[32 * (place - 1)];
      best_labels[32 * place] = best_labels[32 * (place - 1)];
    }
    best[32 * place] = square;
    best_labels[32 * place] = center;
  }

  for (i64 place = row * count, n_taken = 0; place < (row + 1) * count; ++place) {
    Nearest nearest;
    if (n_taken < n_kept) nearest.add(best[32 * n_taken], best_labels[32 * n_taken]);
    nearest.merge_lanes(32);
    n_taken += nearest.index % 32 == lane_index();
    if (lane_index()) continue;
    labels[place] = omitted ? OMITTED : nearest.index;
    squares[place] = omitted ? not_a_number() : nearest.distance;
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
