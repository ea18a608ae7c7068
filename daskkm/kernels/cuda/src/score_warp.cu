// Scores by warp-level mma, from Turing on. Eight warps each multiply 32 rows by 128 centres, out of a ring
// of STAGES stages. The two halves of the centre tiles are reported as separate parts.
#include "scores.cuh"

constexpr int THREADS = 256;
constexpr int STAGE_BYTES = ROW_SLAB_BYTES + CENTER_SLAB_BYTES;

template <int BYTES>
__device__ inline void copy_slab(u8* target, const u8* source) {
#pragma unroll 4
  for (int i = 0; i < BYTES; i += THREADS * 16)
    copy_async(target + i + threadIdx.x * 16, source + i + threadIdx.x * 16);
}

__device__ inline void multiply_slab(float (&sums)[2][64], const u8* rows, const u8* centers) {
  const int lane = lane_index();
#pragma unroll 1
  for (int piece = 0; piece < 8; piece += 2) {
    u32 a[2][4];
#pragma unroll
    for (int m = 0; m < 2; ++m) load_matrices(a[m], rows + swizzled(16 * m + lane % 16, piece + lane / 16));
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      u32 b[4];
      load_matrices(b, centers + swizzled(16 * n + lane / 16 * 8 + lane % 8, piece + lane / 8 % 2));
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        warp_mma(sums[m] + 8 * n, a[m], b[0], b[1]);
        warp_mma(sums[m] + 8 * n + 4, a[m], b[2], b[3]);
      }
    }
  }
}

KERNEL(THREADS, 1) score(SCORE_PARAMETERS) {
  const Items items(n_given, n_listed, slabs, center_tiles, split_tiles);
  u8* stages = dynamic_shared();
  const int warp_row = threadIdx.x / 32 % 4 * 32, half = threadIdx.x / 128;

  for (int item = blockIdx.x; item < items.count; item += gridDim.x) {
    const u8* row_tile = rows + (i64)items.row_tile(item) * items.n_slabs * ROW_SLAB_BYTES;
    const u8* split = centers + (i64)items.first_tile(item) * items.n_slabs * CENTER_SLAB_BYTES;
    const int n_steps = (items.end_tile(item) - items.first_tile(item)) * items.n_slabs;
    const auto load = [&](int step) {
      u8* stage = stages + step % STAGES * STAGE_BYTES;
      if (step < n_steps) {
        if (items.loads_rows(step, STAGES))
          copy_slab<ROW_SLAB_BYTES>(stage, row_tile + (i64)(step % items.n_slabs) * ROW_SLAB_BYTES);
        copy_slab<CENTER_SLAB_BYTES>(stage + ROW_SLAB_BYTES, split + (i64)step * CENTER_SLAB_BYTES);
      }
      commit_copies();
    };

    RowScores<8> own[4];
#pragma unroll
    for (int r = 0; r < 4; ++r)
      own[r].begin(items.row_tile(item) * TILE_ROWS + warp_row + 8 * r + lane_index() / 4, items, scores);
    __syncthreads();
    for (int step = 0; step < STAGES - 1; ++step) load(step);

    for (int tile = items.first_tile(item), step = 0; step < n_steps; ++tile) {
      float sums[2][64];
      const float* own_biases = biases + (i64)tile * TILE_CENTERS + half * 128 + lane_index() % 4 * 2;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const Packet<float, 2> pair = *(const Packet<float, 2>*)(own_biases + 8 * i);
#pragma unroll
        for (int j = 0; j < 8; ++j) sums[j / 4][4 * i + j % 4] = pair.values[j % 2];
      }
      for (int slab = 0; slab < items.n_slabs; ++slab, ++step) {
        if (STAGES == 1) {
          __syncthreads();
          load(step);
        }
        wait_for_copies<(STAGES > 1 ? STAGES - 2 : 0)>();
        __syncthreads();
        if (STAGES > 1) load(step + STAGES - 1);
        const u8* stage = stages + step % STAGES * STAGE_BYTES;
        multiply_slab(sums, stage + warp_row * SLAB_ROW_BYTES, stage + ROW_SLAB_BYTES + half * 128 * SLAB_ROW_BYTES);
      }
#pragma unroll
      for (int group = 0; group < 4; ++group)
#pragma unroll
        for (int r = 0; r < 4; ++r) own[r].add(sums[r / 2] + 16 * group + r % 2 * 2, 8 * tile + 4 * half + group, indices);
    }
#pragma unroll
    for (int r = 0; r < 4; ++r) own[r].finish(2 * items.split(item) + half, items, scores, indices);
  }
}
