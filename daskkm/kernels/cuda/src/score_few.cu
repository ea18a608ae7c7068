// At most CENTERS centres, all in shared memory. A warp converts 16 rows on their way from memory to the tensor
// cores, and holds all their scores at once: so it can list a doubtful row's candidates without scoring again.
#include "margin.cuh"
#include "operands.cuh"
#include "ranking.cuh"

constexpr int THREADS = 128;
constexpr int WARP_ROWS = 16;
constexpr int STEP_FEATURES = 32;  // a piece for each of a row's four lanes
constexpr int TILES = CENTERS / 8;
constexpr int GROUPS = CENTERS / 32;

// Of every eight centres, a lane has the scores of two: those are its columns.
__device__ inline int center_of(int column) { return column / 2 * 8 + lane_index() % 4 * 2 + column % 2; }
__device__ inline float score_of(const float (&sums)[4 * TILES], int r, int column) {
  return sums[column / 2 * 4 + 2 * r + column % 2];
}

__device__ inline BestTwo<float> rank_row(const float (&sums)[4 * TILES], int r) {
  Ranking<float, 8> ranking;
#pragma unroll
  for (int group = 0; group < GROUPS; ++group) {
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = score_of(sums, r, 8 * group + i);
    ranking.add(values, group);
  }
  BestTwo<float> ranked = ranking.result();
  ranked.index = center_of(ranked.index);
  ranked.merge_lanes(1, 2);
  return ranked;
}

// `list` gets a count and then the centres under the threshold. The whole warp calls this.
__device__ inline void collect(const float (&sums)[4 * TILES], int r, float threshold, int* list) {
  u64 hits = 0;
#pragma unroll
  for (int column = 0; column < 2 * TILES; ++column) hits |= score_of(sums, r, column) <= threshold ? 1ull << column : 0;
  const int found = __popcll(hits), running = warp_running_sum(found, 4);
  if (!list) return;
  if (lane_index() % 4 == 3) list[0] = running;
  for (int place = running - found; hits && place < MAX_CANDIDATES; hits &= hits - 1)
    list[1 + place++] = center_of(__ffsll(hits) - 1);
}

// Rows in doubt go to `doubtful` with their `candidates`; past its `capacity`, or with no margin, to `for_tiles`.
KERNEL(THREADS, CENTERS * sizeof(Real) <= 512 ? 3 : 2)
score_few(const Stored* __restrict__ rows, i64 n_rows, i64 features, const Real* __restrict__ scaling,
          const u8* __restrict__ centers, i64 n_centers, const float* __restrict__ biases,
          const int* __restrict__ extremes, double sum_error, double underflow, int* labels, i64 capacity,
          int* doubtful, int* candidates, int* for_tiles, int* counters) {
  const int n_features = (int)features, n_steps = (n_features + STEP_FEATURES - 1) / STEP_FEATURES;
  // Rows and centres both give a lane eight adjacent features: the order within a product does not matter.
  HalfPiece* staged = (HalfPiece*)dynamic_shared();  // (step, centre, piece)
  __shared__ Packet<float, 2> staged_biases[CENTERS / 2];
  for (int i = threadIdx.x; i < n_steps * CENTERS * 4; i += THREADS) {
    const int piece = i / (CENTERS * 4) * 4 + i % 4;
    staged[i] = *(const HalfPiece*)(centers + piece / 8 * CENTER_SLAB_BYTES + swizzled(i / 4 % CENTERS, piece % 8));
  }
  for (int i = threadIdx.x; i < CENTERS; i += THREADS) staged_biases[i / 2].values[i % 2] = biases[i];
  __syncthreads();

  const int lane = lane_index(), first_feature = lane % 4 * 8, width = load_width(rows, n_features);
  const int stride = gridDim.x * (THREADS / 32) * WARP_ROWS;
  const Real scale = scaling[SCALE];
  StoredPiece next[2];
  const auto fetch = [&](int first_row, int step) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = first_row + lane / 4 + 8 * r, feature = step * STEP_FEATURES + first_feature;
      next[r] = load_piece(rows + (i64)row * n_features + feature, row < n_rows ? n_features - feature : 0, width);
    }
  };

  int first_row = (int)(thread_index() / 32) * WARP_ROWS;
  for (fetch(first_row, 0); first_row < n_rows; first_row += stride) {
    float sums[4 * TILES];
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      const Packet<float, 2> pair = staged_biases[4 * tile + lane % 4];
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[4 * tile + i] = pair.values[i % 2];
    }
    Converter converters[2];
#pragma unroll 1
    for (int step = 0; step < n_steps; ++step) {
      const int feature = step * STEP_FEATURES + first_feature;
      const Packet<Real, 8> shifts = load_shifts(scaling, feature, n_features - feature);
      const HalfPiece upper = converters[0].to_halves(next[0], shifts, scale);
      const HalfPiece lower = converters[1].to_halves(next[1], shifts, scale);
      const bool last = step + 1 == n_steps;
      fetch(last ? first_row + stride : first_row, last ? 0 : step + 1);
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        if (tile % 4 == 0 && 8 * tile >= n_centers) break;  // also stops the compiler loading all tiles ahead
        const HalfPiece b = staged[(step * TILES + tile) * 32 + lane];
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          const u32 a[4] = {upper.values[i], lower.values[i], upper.values[i + 1], lower.values[i + 1]};
          warp_mma(sums + 4 * tile, a, b.values[i], b.values[i + 1]);
        }
      }
    }

    // A row's first lane judges the upper row, and its second the lower.
    converters[0].merge_lanes(4);
    converters[1].merge_lanes(4);
    const BestTwo<float> upper = rank_row(sums, 0), lower = rank_row(sums, 1);
    const BestTwo<float> ranked = lane % 2 ? lower : upper;
    const Converter terms = lane % 2 ? converters[1] : converters[0];
    const int row = first_row + lane / 4 + lane % 2 * 8;
    const float threshold =
        ranked.best + margin(ranked.best, terms.norm, terms.residual, extremes, (float)sum_error, (float)underflow);
    int place = -1;
    if (lane % 4 < 2 && row < n_rows) {
      labels[row] = isfinite(terms.norm) ? ranked.index : OMITTED;
      if (isfinite(terms.norm) && !(ranked.second > threshold)) {
        if (isfinite(threshold)) place = atomicAdd(counters + FOR_CANDIDATES, 1);
        if (place >= capacity) place = -1;
        if (place >= 0)
          doubtful[place] = row;
        else
          leave_to_tiles(row, for_tiles, counters);
      }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int judge = lane / 4 * 4 + r, own_place = __shfl_sync(ALL_LANES, place, judge);
      if (!__any_sync(ALL_LANES, own_place >= 0)) continue;
      collect(sums, r, __shfl_sync(ALL_LANES, threshold, judge),
              own_place < 0 ? nullptr : candidates + (i64)own_place * (1 + MAX_CANDIDATES));
    }
  }
}
