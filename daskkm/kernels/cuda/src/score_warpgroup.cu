// Scores on Hopper. One thread feeds a ring of stages by bulk copies; two warpgroups each multiply 64 rows by
// 256 centres, and one ranks its scores while the other has the tensor cores.
#include "scores.cuh"

constexpr int CONSUMERS = 2;
constexpr int BIAS_BYTES = TILE_CENTERS * sizeof(float);
constexpr int STAGE_BYTES = ROW_SLAB_BYTES + CENTER_SLAB_BYTES + BIAS_BYTES;
constexpr int STAGES = 4;

struct Ring {
  u8* stages;
  u64 *filled, *emptied;
  u32 step = 0;

  __device__ int stage() const { return step % STAGES; }
  __device__ u32 parity() const { return step / STAGES % 2; }
  __device__ u8* rows() const { return stages + stage() * STAGE_BYTES; }
  __device__ u8* centers() const { return rows() + ROW_SLAB_BYTES; }
  __device__ u8* biases() const { return centers() + CENTER_SLAB_BYTES; }
};

// The 128-byte swizzle, with 1,024 bytes from one group of eight rows to the next.
__device__ inline u64 descriptor(const u8* slab) {
  return (u64)(shared_address(slab) % (1 << 18) / 16) | 1ull << 16 | 64ull << 32 | 1ull << 62;
}

__device__ inline void produce(Ring ring, const Items& items, const u8* rows, const u8* centers,
                               const float* biases) {
  for (int item = blockIdx.x; item < items.count; item += gridDim.x) {
    const u8* row_tile = rows + (i64)items.row_tile(item) * items.n_slabs * ROW_SLAB_BYTES;
    int step_in_item = 0;
    for (int tile = items.first_tile(item); tile < items.end_tile(item); ++tile)
      for (int slab = 0; slab < items.n_slabs; ++slab, ++ring.step) {
        const bool loads_rows = items.loads_rows(step_in_item++, STAGES);
        u64* filled = ring.filled + ring.stage();
        barrier_wait(ring.emptied + ring.stage(), ring.parity() ^ 1);
        barrier_expect(filled, CENTER_SLAB_BYTES + (loads_rows ? ROW_SLAB_BYTES : 0) + (slab ? 0 : BIAS_BYTES));
        if (loads_rows) bulk_copy(ring.rows(), row_tile + (i64)slab * ROW_SLAB_BYTES, ROW_SLAB_BYTES, filled);
        bulk_copy(ring.centers(), centers + ((i64)tile * items.n_slabs + slab) * CENTER_SLAB_BYTES,
                  CENTER_SLAB_BYTES, filled);
        if (!slab) bulk_copy(ring.biases(), biases + (i64)tile * TILE_CENTERS, BIAS_BYTES, filled);
      }
  }
}

__device__ inline void multiply_slab(float (&sums)[128], const Ring& ring, int warpgroup) {
  const u64 rows = descriptor(ring.rows() + warpgroup * 64 * SLAB_ROW_BYTES);
  const u64 centers = descriptor(ring.centers());
  warpgroup_fence();
#pragma unroll
  for (int i = 0; i < SLAB_FEATURES / 16; ++i) warpgroup_mma(sums, rows + 2 * i, centers + 2 * i);
  warpgroup_commit();
}

__device__ inline void hand_back(const Ring& ring, u32 step) {
  __syncwarp();
  if (lane_index() == 0) barrier_arrive(ring.emptied + step % STAGES);
}

__device__ inline void consume(Ring ring, const Items& items, int warpgroup, float* scores, int* indices) {
  for (int item = blockIdx.x; item < items.count; item += gridDim.x) {
    const int first_row = items.row_tile(item) * TILE_ROWS + threadIdx.x / 32 * 16 + lane_index() / 4;
    RowScores<16> own[2];
    own[0].begin(first_row, items, scores);
    own[1].begin(first_row + 8, items, scores);

    for (int tile = items.first_tile(item); tile < items.end_tile(item); ++tile) {
      float sums[128];
      barrier_wait(ring.filled + ring.stage(), ring.parity());
      const Packet<float, 2>* biases = (const Packet<float, 2>*)ring.biases() + lane_index() % 4;
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const Packet<float, 2> pair = biases[4 * i];
        sums[4 * i] = sums[4 * i + 2] = pair.values[0];
        sums[4 * i + 1] = sums[4 * i + 3] = pair.values[1];
      }
      pin_sums(sums);
      multiply_slab(sums, ring, warpgroup);
      for (int slab = 1; slab < items.n_slabs; ++slab) {
        ++ring.step;
        barrier_wait(ring.filled + ring.stage(), ring.parity());
        multiply_slab(sums, ring, warpgroup);
        warpgroup_wait<1>();
        hand_back(ring, ring.step - 1);
      }
      warpgroup_wait<0>();
      pin_sums(sums);
      hand_back(ring, ring.step++);
#pragma unroll
      for (int group = 0; group < 4; ++group) {
        own[0].add(sums + 32 * group, 4 * tile + group, indices);
        own[1].add(sums + 32 * group + 2, 4 * tile + group, indices);
      }
    }
    own[0].finish(items.split(item), items, scores, indices);
    own[1].finish(items.split(item), items, scores, indices);
  }
}

KERNEL(128 * (CONSUMERS + 1), 1) score(SCORE_PARAMETERS) {
  const Items items(n_given, n_listed, slabs, center_tiles, split_tiles);
  Ring ring;
  ring.stages = dynamic_shared();
  ring.filled = (u64*)(ring.stages + STAGES * STAGE_BYTES);
  ring.emptied = ring.filled + STAGES;
  if (threadIdx.x < STAGES) {
    barrier_init(ring.filled + threadIdx.x, 1);
    barrier_init(ring.emptied + threadIdx.x, 4 * CONSUMERS);
  }
  __syncthreads();

  // Through a shuffle, the compiler knows that the whole warp takes the same branch.
  const int warpgroup = __shfl_sync(ALL_LANES, (int)threadIdx.x / 128, 0);
  if (warpgroup == CONSUMERS) {
    shrink_registers<40>();
    if (threadIdx.x == 128 * CONSUMERS) produce(ring, items, rows, centers, biases);
  } else {
    grow_registers<232>();
    consume(ring, items, warpgroup, scores, indices);
  }
}
