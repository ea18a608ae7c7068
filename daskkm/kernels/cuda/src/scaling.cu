// The shift and scale that bring the data near the origin and into float16's range. Medians over a few
// centres, so that a far one cannot spoil them. Any choice is correct; a good one leaves fewer rows in doubt.
#include "layout.cuh"

constexpr int THREADS = 256;
constexpr int SAMPLES = 15;
constexpr int TYPICAL_NORM_EXPONENT = 4;
// Even at the smallest scale, a difference that overflows REAL would have been clamped anyway.
constexpr int LARGEST_EXPONENT = sizeof(Real) == 4 ? 110 : 400;

template <class T>
__device__ inline T median(const T (&values)[SAMPLES]) {
  T middle = values[0];
#pragma unroll
  for (int i = 0; i < SAMPLES; ++i) {
    int rank = 0;
#pragma unroll
    for (int j = 0; j < SAMPLES; ++j) rank += j < i ? values[j] <= values[i] : values[j] < values[i];
    if (rank == SAMPLES / 2) middle = values[i];
  }
  return middle;
}

KERNEL(THREADS) find_scaling(const Real* __restrict__ centers, i64 n_centers, i64 n_features, Real* scaling,
                           int* extremes) {
  __shared__ double warp_squares[THREADS / 32][SAMPLES + 1];
  double squares[SAMPLES + 1] = {};  // of each sample about the shift, and of the shift itself
  for (i64 feature = threadIdx.x; feature < n_features; feature += THREADS) {
    Real values[SAMPLES];
#pragma unroll
    for (int i = 0; i < SAMPLES; ++i) values[i] = centers[i * n_centers / SAMPLES * n_features + feature];
    const double shift = median(values);
    scaling[FIRST_SHIFT + feature] = (Real)shift;
#pragma unroll
    for (int i = 0; i < SAMPLES; ++i) squares[i] += (values[i] - shift) * (values[i] - shift);
    squares[SAMPLES] += shift * shift;
  }
  warp_squares[threadIdx.x / 32][lane_index() / 2] = warp_sums<SAMPLES + 1>(squares);
  __syncthreads();

  double norms[SAMPLES] = {}, shift_norm = 0, largest = 0;
#pragma unroll 1
  for (int warp = 0; warp < THREADS / 32; ++warp) {
#pragma unroll
    for (int i = 0; i < SAMPLES; ++i) norms[i] += warp_squares[warp][i];
    shift_norm += warp_squares[warp][SAMPLES];
  }
#pragma unroll
  for (int i = 0; i < SAMPLES; ++i) largest = fmax(largest, norms[i]);
  double typical = median(norms);
  if (typical == 0) typical = largest;
  // Unshifted, float16 and 8-bit rows become operands with no rounding at all.
  if (shift_norm < typical / 2)
    for (i64 feature = threadIdx.x; feature < n_features; feature += THREADS) scaling[FIRST_SHIFT + feature] = 0;
  if (threadIdx.x < (8 - n_features % 8) % 8) scaling[FIRST_SHIFT + n_features + threadIdx.x] = 0;
  if (threadIdx.x == 0) {
    const int exponent = typical > 0 && isfinite(typical) ? TYPICAL_NORM_EXPONENT - ilogb(typical) / 2 : 0;
    scaling[SCALE] = (Real)ldexp(1.0, max(-LARGEST_EXPONENT, min(exponent, LARGEST_EXPONENT)));
    extremes[LARGEST_NORM] = extremes[LARGEST_RESIDUAL] = 0;
  }
}
