// The clusters that unit rows visit in a search for duplicates. kernels/pairs.py has the rule.
#include "ranking.cuh"

constexpr int THREADS = 256;

// A warp finds the largest of a row's stored products, and the first centre that has it.
KERNEL(THREADS) find_homes(const float* __restrict__ scores, i64 n_rows, i64 n_centers, i64* homes, float* best) {
  const i64 row = thread_index() / 32;
  if (row >= n_rows) return;
  Nearest nearest;
#pragma unroll 4
  for (int center = lane_index(); center < n_centers; center += 32) nearest.add(-scores[row * n_centers + center], center);
  nearest.merge_lanes(32);
  if (lane_index()) return;
  homes[row] = nearest.index;
  best[row] = (float)-nearest.distance;
}

// `closeness` has the products of each row's home with the same centres as `scores`. A visit is listed, in no
// order, as its cell of those tables above the bits of its score.
KERNEL(THREADS) list_visits(const float* __restrict__ scores, const float* __restrict__ closeness, i64 n_rows,
                            i64 n_centers, const float* __restrict__ best, double margin, double half_radius,
                            i64* visits, int* n_visits) {
  const i64 cell = thread_index();
  if (cell >= n_rows * n_centers) return;
  const float reach = sqrt((float)(2 + 4 * margin) - 2 * closeness[cell]) * (float)half_radius;
  if (reach + scores[cell] >= best[cell / n_centers] - (float)(5 * margin))
    visits[atomicAdd(n_visits, 1)] = cell << 32 | (u32)__float_as_int(scores[cell]);
}
