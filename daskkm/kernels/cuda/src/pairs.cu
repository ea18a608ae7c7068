// Each row's nearest earlier row, among the pairs of given tiles.
#include "tiles.cuh"

// Rows are numbered through `left` and then `right`. An item (4) is the first and the end of up to 64 entries of
// `listed` that name rows of `left`, and the same for any number of rows of `right`. A pair belongs to its row of
// later rank. It is near if its squared distance is within the errors of that row's entry in `least`, which holds
// the bits of a float, and is negative for a row that wants none.
// Without `pairs`, near pairs lower `least` and mark their item in `hits`. With it, they are listed.
KERNEL(THREADS, 2) compare_tiles(const Stored* __restrict__ left, const Real* __restrict__ right, i64 n_left,
                                 i64 n_features, const int* __restrict__ ranks, const int* __restrict__ listed,
                                 const int* __restrict__ items, double relative_error, double absolute_error,
                                 int* least, int* hits, i64 capacity, int* pairs, int* n_pairs) {
  if (pairs && !hits[blockIdx.x]) return;
  const int* item = items + 4 * (i64)blockIdx.x;
  const int loaded = threadIdx.x / 4, first_row = item[0], end_row = item[1], end_column = item[3];
  const Stored* values = left + listed[min(first_row + loaded, end_row - 1)] * n_features;
  for (int first = item[2]; first < end_column; first += SIDE) {
    Real sums[4][4];
    const Real* other = first + loaded < end_column ? right + (listed[first + loaded] - n_left) * n_features : nullptr;
    tile_distances(sums, values, other, n_features);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int down = first_row + threadIdx.x / 16 * 4 + i / 4, across = first + threadIdx.x % 16 * 4 + i % 4;
      if (down >= end_row || across >= end_column) continue;
      const int row = listed[down], column = listed[across], later = ranks[row] > ranks[column] ? row : column;
      const float square = (float)sums[i / 4][i % 4];
      const float limit = __int_as_float(least[later]) * (float)(1 + relative_error) + (float)absolute_error;
      if (square > limit || ranks[row] == ranks[column]) continue;
      if (!pairs) {
        atomicMin(least + later, __float_as_int(square));
        hits[blockIdx.x] = 1;
      } else if (const int place = atomicAdd(n_pairs, 1); place < capacity) {
        pairs[2 * place] = later;
        pairs[2 * place + 1] = later == row ? column : row;
      }
    }
  }
}
