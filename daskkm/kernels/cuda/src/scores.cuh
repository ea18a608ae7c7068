// What both tensor-core kernels share: the work items, and what becomes of the scores in registers.
// By MODE they find each row's best two, collect all centres under each row's threshold, or store all scores.
#pragma once
#include "layout.cuh"
#include "ranking.cuh"

constexpr bool RANK = MODE == 0, COLLECT = MODE == 1, STORE = MODE == 2;

#define SCORE_PARAMETERS                                                                              \
  const u8 *__restrict__ rows, i64 n_given, const int *n_listed, const u8 *__restrict__ centers,      \
      const float *__restrict__ biases, i64 slabs, i64 center_tiles, i64 split_tiles, float *scores, \
      int *indices

// A work item is one tile of rows against one split of the centres. Items that run together share rows.
struct Items {
  int n_rows, n_slabs, n_center_tiles, tiles_per_split, n_splits, count;

  __device__ Items(i64 n_given, const int* n_listed, i64 slabs, i64 center_tiles, i64 split_tiles)
      : n_rows(COLLECT ? *n_listed : (int)n_given),
        n_slabs((int)slabs),
        n_center_tiles((int)center_tiles),
        tiles_per_split((int)split_tiles),
        n_splits((n_center_tiles + tiles_per_split - 1) / tiles_per_split),
        count((n_rows + TILE_ROWS - 1) / TILE_ROWS * n_splits) {}

  __device__ int row_tile(int item) const { return item / n_splits; }
  __device__ int split(int item) const { return item % n_splits; }
  __device__ int first_tile(int item) const { return split(item) * tiles_per_split; }
  __device__ int end_tile(int item) const { return min(first_tile(item) + tiles_per_split, n_center_tiles); }

  // If the slabs divide the ring, a stage always holds the same slab of the rows: it is loaded once an item.
  __device__ bool loads_rows(int step_in_item, int n_stages) const {
    return step_in_item < n_stages || n_stages % n_slabs;
  }
};

// One row, as seen by one of the four lanes that hold its scores: of every eight centres, a lane has two.
// Ranking writes `scores` (part, row, 2) and `indices` (part, row). Collecting reads thresholds from `scores`,
// and `indices` (row, 1 + MAX_CANDIDATES) holds a count and then the candidates. Storing writes `scores` (row,
// centre), with both padded to whole tiles.
template <int COLUMNS>
struct RowScores {
  Ranking<float, COLUMNS> ranking;
  float threshold, *stored;
  int row;

  __device__ void begin(int own_row, const Items& items, float* scores) {
    row = own_row;
    if (STORE) stored = scores + (i64)row * items.n_center_tiles * TILE_CENTERS + center_of(0);
    if (COLLECT) threshold = row < items.n_rows ? scores[row] : -infinity<float>();
  }

  __device__ static int center_of(int column) { return column / 2 * 8 + lane_index() % 4 * 2 + column % 2; }

  // `sums` points at this row's first accumulator for the 4 * COLUMNS centres of a group.
  __device__ void add(const float* sums, int group, int* indices) {
    float values[COLUMNS];
#pragma unroll
    for (int i = 0; i < COLUMNS; ++i) values[i] = sums[i / 2 * 4 + i % 2];
    if (RANK) return ranking.add(values, group);
    if (STORE) {
#pragma unroll
      for (int i = 0; i < COLUMNS; i += 2)
        *(Packet<float, 2>*)(stored + 4 * (group * COLUMNS + i)) = {{values[i], values[i + 1]}};
      return;
    }
    u32 hits = 0;
#pragma unroll
    for (int i = 0; i < COLUMNS; ++i) hits |= values[i] <= threshold ? 1u << i : 0;
    for (; hits; hits &= hits - 1) {
      int* candidates = indices + (i64)row * (1 + MAX_CANDIDATES);
      const int place = atomicAdd(candidates, 1);
      if (place < MAX_CANDIDATES) candidates[1 + place] = center_of(group * COLUMNS + __ffs(hits) - 1);
    }
  }

  __device__ void finish(int part, const Items& items, float* scores, int* indices) {
    if (!RANK) return;
    BestTwo<float> ranked = ranking.result();
    ranked.index = center_of(ranked.index);
    ranked.merge_lanes(1, 2);
    if (lane_index() % 4 || row >= items.n_rows) return;
    const i64 place = (i64)part * items.n_rows + row;
    *(Packet<float, 2>*)(scores + 2 * place) = {{ranked.best, ranked.second}};
    indices[place] = ranked.index;
  }
};
