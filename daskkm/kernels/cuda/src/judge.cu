// From the scores of a matrix product to certain labels and lists of doubtful rows.
#include "margin.cuh"
#include "ranking.cuh"

constexpr int THREADS = 256;

// The portable path's ranking: a warp for each row of a stored product.
KERNEL(THREADS) rank_products(const float* __restrict__ products, i64 n_rows, const float* __restrict__ biases,
                              i64 n_centers, float* scores, int* indices) {
  const i64 row = thread_index() / 32;
  if (row >= n_rows) return;
  BestTwo<float> ranked;
#pragma unroll 4
  for (int center = lane_index(); center < n_centers; center += 32)
    ranked.add(biases[center] + products[row * n_centers + center], center);
  ranked.merge_lanes(1, 16);
  if (lane_index()) return;
  scores[2 * row] = ranked.best;
  scores[2 * row + 1] = ranked.second;
  indices[row] = ranked.index;
}

// Rows in doubt go to `doubtful`, with a threshold and an empty list of candidates, if that is given and their
// margin is finite. Otherwise they go to `for_tiles`. `first_row` is where these rows begin in the block.
KERNEL(THREADS) judge(const float* __restrict__ scores, const int* __restrict__ indices, i64 n_parts,
                      const float* __restrict__ terms, i64 n_rows, i64 first_row, const int* extremes,
                      double sum_error, double underflow, int* labels, int* doubtful, int* n_doubtful,
                      float* thresholds, int* candidates, int* for_tiles, int* counters) {
  const i64 offset = thread_index();
  if (offset >= n_rows) return;
  const int row = (int)(first_row + offset);
  if (!isfinite(terms[2 * offset])) {
    labels[row] = OMITTED;
    return;
  }
  BestTwo<float> ranked;
  for (i64 place = offset; place < n_parts * n_rows; place += n_rows)
    ranked.merge({scores[2 * place], scores[2 * place + 1], indices[place]});
  labels[row] = ranked.index;
  const float threshold = ranked.best + margin(ranked.best, terms[2 * offset], terms[2 * offset + 1], extremes,
                                               (float)sum_error, (float)underflow);
  if (ranked.second > threshold) return;

  if (!doubtful || !isfinite(threshold)) return leave_to_tiles(row, for_tiles, counters);
  const int place = atomicAdd(n_doubtful, 1);
  doubtful[place] = row;
  thresholds[place] = threshold;
  candidates[(i64)place * (1 + MAX_CANDIDATES)] = 0;
}
