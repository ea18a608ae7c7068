// From the scores of a matrix product to certain labels and lists of doubtful rows.
#include "layout.cuh"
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

// How far above the best score the exact label's score can lie; infinite if an operand may have been clamped.
// docs/gpu.md derives it. Every factor 1.01 pays for the rounding of these lines.
__device__ inline float margin(float best, float squared_norm, float squared_residual, const int* extremes,
                               float sum_error, float underflow) {
  const float SHIFT_ERROR = 0x1p-23f, HALF_ERROR = 0x1p-11f;
  const float norm = 1.01f * sqrt(squared_norm);
  const float distance = 1.01f * sqrt(fmax(squared_norm * (1 + 11 * sum_error) + 2 * best, 0.0f) / (1 - 2 * sum_error));
  const float row_error = 1.01f * sqrt(squared_residual) + SHIFT_ERROR * norm + underflow;
  // No centre farther from the origin than this can win, so a far centre widens no other row's margin.
  const float reach = 1.01f * (norm + distance + 2 * row_error + 3 * underflow);
  if (!(reach < 0.9f * LARGEST_OPERAND)) return infinity<float>();
  const float radius = fmin(reach, 1.01f * sqrt(__int_as_float(extremes[LARGEST_NORM])));
  const float residual = fmin(sqrt(__int_as_float(extremes[LARGEST_RESIDUAL])), HALF_ERROR * radius + underflow);
  const float error = row_error + 1.01f * residual + SHIFT_ERROR * radius + underflow;
  return 2.02f * (error * (distance + error) + sum_error * radius * (norm + radius / 2));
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

  atomicAdd(counters + RECHECKED, 1);
  if (!doubtful || !isfinite(threshold)) return append(for_tiles, counters + FOR_TILES, row);
  const int place = atomicAdd(n_doubtful, 1);
  doubtful[place] = row;
  thresholds[place] = threshold;
  candidates[(i64)place * (1 + MAX_CANDIDATES)] = 0;
}
