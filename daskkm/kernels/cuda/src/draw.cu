// The rows with the smallest random keys. A histogram of the keys' leading bits tells the host where to cut.
#include "common.cuh"

constexpr int THREADS = 256;
constexpr int BIN_SHIFT = 49;

__device__ inline double uniform(u64 seed, u64 position) {
  u64 z = seed + (position + 1) * 0x9e3779b97f4a7c15ull;  // SplitMix64
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
  z = (z ^ z >> 27) * 0x94d049bb133111ebull;
  return ((double)((z ^ z >> 31) >> 11) + 0.5) * 0x1p-53;
}

__device__ inline i64 bin_of(double key) { return __double_as_longlong(key) >> BIN_SHIFT; }

// A row that is left out gets a negative key.
KERNEL(THREADS) draw_keys(const double* __restrict__ distances, const double* __restrict__ weights, i64 n_rows,
                          i64 seed, i64 first_row, double ceiling, double* keys, int* histogram) {
  const i64 row = thread_index();
  if (row >= n_rows) return;
  const double mass = distances[row] * (weights ? weights[row] : 1.0);
  const double key = mass > 0 ? fabs(log(uniform(seed, first_row + row))) / mass : -1.0;
  const bool drawn = key >= 0 && key <= ceiling;
  keys[row] = drawn ? key : -1.0;
  if (drawn) atomicAdd(histogram + bin_of(key), 1);
}

// Writes offset, key, weight and distance of the rows up to `last_bin`, in any order.
KERNEL(THREADS) list_drawn(const double* __restrict__ keys, const double* __restrict__ distances,
                           const double* __restrict__ weights, i64 n_rows, i64 last_bin, int* count,
                           double* drawn) {
  const i64 row = thread_index();
  if (row >= n_rows || keys[row] < 0 || bin_of(keys[row]) > last_bin) return;
  double* record = drawn + 4 * (i64)atomicAdd(count, 1);
  record[0] = (double)row;
  record[1] = keys[row];
  record[2] = weights ? weights[row] : 1.0;
  record[3] = distances[row];
}
