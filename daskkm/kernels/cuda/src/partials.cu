// Partial results of a Lloyd step. A slot holds part of one cluster: its sums, its weight and its count.
// A tally is an inertia and a largest distance. A partial is one array of 64-bit words:
// inertia, rechecked rows (int64), counts (int64), weights, squared shifts, sums.
#include "common.cuh"

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / 32;

struct Layout {
  i64 n_centers;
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

// An accumulator holds binned sums, with the very bits of kernels/accumulators.py. Its words are: rechecked rows,
// counts, three limbs for the inertia and for each weight, the limbs of the sums, and a top bin for each of those.
constexpr int LIMB_BITS = 40, NOT_FINITE = 63, WIDE_LIMBS = 3;

// Binned sum number `at`, and the word of a partial that belongs to it.
struct BinnedSum {
  i64 *limbs, word;
  i8* top;
  int n_limbs;

  __device__ BinnedSum(i64* accumulator, i64 n_centers, i64 n_features, i64 sum_limbs, i64 at) {
    const Layout layout{n_centers};
    const i64 n_wide = 1 + n_centers, in_sums = at - n_wide;
    i64* sums = accumulator + n_wide * (1 + WIDE_LIMBS);
    limbs = in_sums < 0 ? accumulator + n_wide + at * WIDE_LIMBS : sums + in_sums * sum_limbs;
    word = at == 0 ? 0 : in_sums < 0 ? layout.weights() + at - 1 : layout.sums() + in_sums;
    top = (i8*)(sums + n_centers * n_features * sum_limbs) + at;
    n_limbs = in_sums < 0 ? WIDE_LIMBS : (int)sum_limbs;
  }

  __device__ void add(i64 bits) const {
    const int exponent = (int)(bits >> 52) & 2047;
    const int rise = (exponent == 2047 ? NOT_FINITE : (exponent + 37) / LIMB_BITS) - *top;
    if (rise > 0) {
      for (int place = n_limbs - 1; place >= 0; --place) limbs[place] = place >= rise ? limbs[place - rise] : 0;
      *top += rise;
    }
    const u64 mantissa = (bits & ((1ll << 52) - 1)) | (i64)(exponent > 0) << 52;
    for (int place = 0; place < n_limbs; ++place) {
      const int left = (exponent ? exponent : 1) - 15 - LIMB_BITS * (*top - place);
      const u64 moved = left <= -64 || left >= 64 ? 0 : left < 0 ? mantissa >> -left : mantissa << left;
      const i64 slice = moved & ((1ll << LIMB_BITS) - 1);
      limbs[place] += bits < 0 ? -slice : slice;
    }
  }

  // Products with powers of two are exact, so it does not matter which of them the compiler fuses.
  __device__ double rounded() const {
    double total = 0;
    for (int place = n_limbs - 1; place >= 0; --place) total = total / (1ll << LIMB_BITS) + (double)limbs[place];
    const double root = __longlong_as_double((i64)(LIMB_BITS / 2 * *top - 530 + 1023) << 52);
    return *top == NOT_FINITE ? not_a_number() : total * root * root;
  }
};

// Adds a block's partial, and appends its peak to those of the earlier blocks. With `clusters`, the partial has
// entries for those, of which the ones with rows are distinct.
KERNEL(THREADS) accumulate(i64* accumulator, i64 n_centers, i64 n_features, i64 n_limbs, const double* words,
                           i64 n_entries, const i64* clusters, const double* earlier_peaks, i64 n_earlier,
                           const double* peak, double* peaks) {
  const Layout layout{n_entries};
  const i64 at = thread_index(), in_sums = at - 1 - n_entries, *partial = (const i64*)words;
  if (at <= n_earlier) peaks[at] = at < n_earlier ? earlier_peaks[at] : *peak;
  if (in_sums >= n_entries * n_features) return;
  i64 target = 0, word = 0;
  if (at) {
    const i64 entry = in_sums < 0 ? at - 1 : in_sums / n_features, cluster = clusters ? clusters[entry] : entry;
    if (!partial[layout.counts() + entry]) return;  // a block leaves most of many clusters alone
    target = in_sums < 0 ? 1 + cluster : 1 + n_centers + cluster * n_features + in_sums % n_features;
    word = in_sums < 0 ? layout.weights() + entry : layout.sums() + in_sums;
  }
  if (in_sums < 0) accumulator[target] += partial[1 + at];
  if (partial[word]) BinnedSum(accumulator, n_centers, n_features, n_limbs, target).add(partial[word]);
}

KERNEL(THREADS) round_sums(i64* accumulator, i64 n_centers, i64 n_features, i64 n_limbs, double* partial) {
  const i64 at = thread_index();
  if (at > n_centers * (1 + n_features)) return;
  if (at <= n_centers) ((i64*)partial)[1 + at] = accumulator[at];
  if (at < n_centers) partial[Layout{n_centers}.shifts() + at] = 0;
  const BinnedSum sum(accumulator, n_centers, n_features, n_limbs, at);
  partial[sum.word] = sum.rounded();
}

// A warp for each cluster. The centres lie in the 32-bit or the 64-bit pair of arrays; float32 centres lie in
// the wider one if the rows need it. `header` gets the partial's words before the sums, with the shifts.
KERNEL(THREADS) update_centers(const double* partial, i64 n_centers, i64 n_features, i64 unit_norm, i64 narrow,
                               const float* previous32, float* centers32, const double* previous64,
                               double* centers64, double* header, const double* peaks, i64 n_peaks,
                               double* highest) {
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
  double peak = 0;
  for (i64 block = lane_index(); center == 0 && block < n_peaks; block += 32) peak = fmax(peak, peaks[block]);
  peak = warp_max(peak);
  if (lane_index()) return;
  if (center == 0) *highest = peak;
  const auto copy = [&](i64 word) { ((i64*)header)[word] = ((const i64*)partial)[word]; };
  for (i64 word = 0; center == 0 && word < layout.counts(); ++word) copy(word);
  copy(layout.counts() + center);
  copy(layout.weights() + center);
  header[layout.shifts() + center] = shift;
}
