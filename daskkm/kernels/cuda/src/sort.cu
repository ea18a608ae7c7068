// One digit of a stable counting sort of rows by label; omitted rows count as label n_centers.
// A thread block is one warp and owns a fixed chunk of rows, so the order never depends on timing.
#include "common.cuh"

constexpr int AHEAD = 8;  // loads in flight for each lane

// The first digit is sorted from `labels`, and later ones from the `earlier` digit's result.
__device__ inline LabelledRow entry_at(const int* labels, const LabelledRow* earlier, i64 position, i64 n_centers) {
  if (earlier) return earlier[position];
  const int label = labels[position];
  return {label == OMITTED ? (int)n_centers : label, (int)position};
}

// The lanes with the same bin. match.any is slower, as it takes a turn for each distinct value.
__device__ inline u32 peers_of(int bin, bool present, int n_bins) {
  u32 peers = __ballot_sync(ALL_LANES, present);
  for (int bit = 1; bit < n_bins; bit *= 2) {
    const u32 set = __ballot_sync(ALL_LANES, bin & bit);
    peers &= bin & bit ? set : ~set;
  }
  return peers;
}

// Fills `table` (chunk, bin) with counts.
KERNEL(32) count_digits(const int* __restrict__ labels, const int* __restrict__ earlier, i64 n_rows, i64 chunk_rows,
                        i64 n_centers, i64 shift, i64 mask, i64 n_bins, int* table) {
  int* counts = (int*)dynamic_shared();
  for (int bin = threadIdx.x; bin < n_bins; bin += 32) counts[bin] = 0;
  __syncwarp();
  const i64 end = min(n_rows, (blockIdx.x + 1) * chunk_rows);
#pragma unroll 8
  for (i64 row = blockIdx.x * chunk_rows + threadIdx.x; row < end; row += 32)
    atomicAdd(counts + (entry_at(labels, (const LabelledRow*)earlier, row, n_centers).label >> shift & mask), 1);
  __syncwarp();
  for (int bin = threadIdx.x; bin < n_bins; bin += 32) table[blockIdx.x * n_bins + bin] = counts[bin];
}

// Each count becomes the sum of its bin's earlier chunks. A thread block takes 32 bins.
KERNEL(1024) accumulate_chunks(int* table, i64 n_chunks, i64 n_bins, int* totals) {
  __shared__ int shares[32][32];
  const int warp = threadIdx.x / 32, bin = blockIdx.x * 32 + lane_index();
  const i64 first = n_chunks * warp / 32, end = bin < n_bins ? n_chunks * (warp + 1) / 32 : 0;
  int sum = 0;
#pragma unroll 8
  for (i64 chunk = first; chunk < end; ++chunk) sum += table[chunk * n_bins + bin];
  shares[warp][lane_index()] = sum;
  __syncthreads();
  sum = 0;
  for (int earlier = 0; earlier < warp; ++earlier) sum += shares[earlier][lane_index()];
  for (i64 chunk = first; chunk < end; chunk += 8) {
    int counts[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) counts[i] = chunk + i < end ? table[(chunk + i) * n_bins + bin] : 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (chunk + i < end) table[(chunk + i) * n_bins + bin] = sum;
      sum += counts[i];
    }
  }
  if (warp == 31 && bin < n_bins) totals[bin] = sum;
}

// For fewer rows than centres: a cluster's number becomes the place of its first sorted row, and that of the
// omitted rows becomes n_rows. `clusters` gets a centre for every such number, whether it is used or not.
KERNEL(256) renumber(const int* __restrict__ sorted, i64 n_rows, i64 n_centers, int* renumbered, i64* clusters) {
  const i64 place = thread_index();
  if (place >= n_rows) return;
  const int label = sorted[2 * place];
  i64 first = 0;
  for (i64 last = place; first < last;) {
    const i64 middle = (first + last) / 2;
    if (sorted[2 * middle] < label)
      first = middle + 1;
    else
      last = middle;
  }
  renumbered[2 * place] = (int)(label == n_centers ? n_rows : first);
  renumbered[2 * place + 1] = sorted[2 * place + 1];
  clusters[place] = label == n_centers ? 0 : label;
}

KERNEL(32) place_rows(const int* __restrict__ labels, const int* __restrict__ earlier, i64 n_rows, i64 chunk_rows,
                      i64 n_centers, i64 shift, i64 mask, i64 n_bins, const int* __restrict__ table,
                      const int* __restrict__ totals, int* __restrict__ sorted) {
  int* places = (int*)dynamic_shared();
  int earlier_bins = 0;
  for (int first = 0; first < n_bins; first += 32 * AHEAD) {
    int total[AHEAD], earlier_chunks[AHEAD];
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) {
      const int bin = first + 32 * i + threadIdx.x;
      total[i] = bin < n_bins ? totals[bin] : 0;
      earlier_chunks[i] = bin < n_bins ? table[blockIdx.x * n_bins + bin] : 0;
    }
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) {
      const int bin = first + 32 * i + threadIdx.x, running = earlier_bins + warp_running_sum(total[i]);
      if (bin < n_bins) places[bin] = running - total[i] + earlier_chunks[i];
      earlier_bins = __shfl_sync(ALL_LANES, running, 31);
    }
  }
  __syncwarp();

  const i64 end = min(n_rows, (blockIdx.x + 1) * chunk_rows);
  for (i64 first = blockIdx.x * chunk_rows; first < end; first += 32 * AHEAD) {
    LabelledRow entries[AHEAD];
#pragma unroll
    for (int i = 0; i < AHEAD; ++i)
      entries[i] = entry_at(labels, (const LabelledRow*)earlier, min(first + 32 * i + threadIdx.x, end - 1), n_centers);
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) {
      const bool present = first + 32 * i + threadIdx.x < end;
      const int bin = entries[i].label >> shift & (int)mask;
      const u32 peers = peers_of(bin, present, (int)n_bins);
      const int rank = __popc(peers & ((1u << threadIdx.x) - 1)), place = places[bin] + rank;
      __syncwarp();
      if (present) {
        if (rank == 0) places[bin] = place + __popc(peers);
        ((LabelledRow*)sorted)[place] = entries[i];
      }
      __syncwarp();
    }
  }
}
