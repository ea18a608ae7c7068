// Partial results of a Lloyd step. A slot holds part of one cluster: its sums, its weight and its count.
// A tally is an inertia and a largest distance. A partial is one array of 64-bit words:
// inertia, rechecked rows (int64), counts (int64), weights, squared shifts, sums.
#include "common.cuh"

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / 32;

struct Layout {
  i64 n_centers;
  __device__ bool is_integer(i64 word) const { return word >= 1 && word < weights(); }
  __device__ i64 counts() const { return 2; }
  __device__ i64 weights() const { return 2 + n_centers; }
  __device__ i64 shifts() const { return 2 + 2 * n_centers; }
  __device__ i64 sums() const { return 2 + 3 * n_centers; }
};

// A thread block adds up 32 columns of one cluster, in a fixed order; the last one adds up the tallies.
// With `spans` the slots lie as sums.cu leaves them, otherwise as (tally, cluster).
KERNEL(THREADS) combine_slots(const double* __restrict__ slots, const int* __restrict__ spans, i64 n_centers,
                              i64 n_features, const double* __restrict__ tallies, i64 n_tallies,
                              const int* counters, double* partial, double* peak) {
  __shared__ double shares[WARPS][32];
  const Layout layout{n_centers};
  const int warp = threadIdx.x / 32, width = (int)n_features + 2, n_panels = (width + 31) / 32;
  const bool tallying = blockIdx.x == gridDim.x - 1;
  const i64 center = blockIdx.x / n_panels, column = blockIdx.x % n_panels * 32 + lane_index();
  double sum = 0;
  if (tallying) {
    double largest = 0;
#pragma unroll 8
    for (i64 i = threadIdx.x; tallies && i < n_tallies; i += THREADS) {
      sum += tallies[2 * i];
      largest = fmax(largest, tallies[2 * i + 1]);
    }
    sum = team_sum(sum);
    largest = warp_max(largest);
    if (lane_index()) sum = largest;
  } else if (column < width) {
    const i64 count = spans ? spans[2 * center] : n_tallies, stride = spans ? 1 : n_centers;
    const i64 first = center + (spans ? spans[2 * center + 1] - count : 0);
#pragma unroll 8
    for (i64 i = warp; i < count; i += WARPS) sum += slots[(first + i * stride) * width + column];
  }
  shares[warp][lane_index()] = sum;
  __syncthreads();
  if (warp) return;
  for (int other = 1; other < WARPS; ++other) {
    const double share = shares[other][lane_index()];
    sum = tallying && lane_index() ? fmax(sum, share) : sum + share;
  }

  if (tallying) {
    if (threadIdx.x == 0) partial[0] = sum;
    if (threadIdx.x == 1) *peak = sum;
    if (threadIdx.x == 2) ((i64*)partial)[1] = counters[RECHECKED];
  } else if (column < n_features) {
    partial[layout.sums() + center * n_features + column] = sum;
  } else if (column == n_features) {
    partial[layout.weights() + center] = sum;
    partial[layout.shifts() + center] = 0;
  } else if (column < width) {
    ((i64*)partial)[layout.counts() + center] = (i64)sum;
  }
}

// left += right, and their blocks' peaks are joined.
KERNEL(THREADS) merge_partials(double* left, const double* __restrict__ right, i64 n_words, i64 n_centers,
                               const double* left_peaks, i64 n_left, const double* right_peaks, i64 n_right,
                               double* peaks) {
  const i64 i = thread_index();
  if (i < n_left + n_right) peaks[i] = i < n_left ? left_peaks[i] : right_peaks[i - n_left];
  if (i >= n_words) return;
  if (Layout{n_centers}.is_integer(i))
    ((i64*)left)[i] += ((const i64*)right)[i];
  else
    left[i] += right[i];
}

// A warp for each cluster. The centres lie in the 32-bit or the 64-bit pair of arrays; float32 centres lie in
// the wider one if the rows need it. `header` gets the partial's words before the sums, with the shifts.
KERNEL(THREADS) update_centers(const double* partial, i64 n_centers, i64 n_features, i64 unit_norm, i64 narrow,
                               const float* previous32, float* centers32, const double* previous64,
                               double* centers64, double* header) {
  const Layout layout{n_centers};
  const i64 center = thread_index() / 32;
  if (center >= n_centers) return;
  const double* sums = partial + layout.sums() + center * n_features;
  double divisor = partial[layout.weights() + center], shift = 0;
  if (unit_norm) {
    double squares = 0;
    for (i64 feature = lane_index(); feature < n_features; feature += 32) squares += sums[feature] * sums[feature];
    divisor = sqrt(team_sum(squares));
  }
  for (i64 feature = lane_index(); feature < n_features; feature += 32) {
    const i64 place = center * n_features + feature;
    const double before = previous32 ? previous32[place] : previous64[place];
    const double mean = divisor > 0 ? sums[feature] / divisor : before;
    const double after = narrow ? (float)mean : mean;
    if (centers32)
      centers32[place] = (float)after;
    else
      centers64[place] = after;
    shift += (after - before) * (after - before);
  }
  shift = team_sum(shift);
  if (lane_index()) return;
  const auto copy = [&](i64 word) { ((i64*)header)[word] = ((const i64*)partial)[word]; };
  for (i64 word = 0; center == 0 && word < layout.counts(); ++word) copy(word);
  copy(layout.counts() + center);
  copy(layout.weights() + center);
  header[layout.shifts() + center] = shift;
}
