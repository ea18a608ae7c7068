// Work on single rows. Where a kernel takes `lanes`, so many share a row.
#include "common.cuh"

constexpr int THREADS = 256;
constexpr int PREPARED_ROWS = 32;
constexpr int PANEL = 128;

// Calls `use` with this thread's values in one panel of `count` rows, which are all loaded first.
template <class Use>
__device__ inline void visit_panel(const Stored* rows, int count, i64 n_features, i64 panel, Use use) {
  constexpr int WARPS = THREADS / 32, WARP_ROWS = PREPARED_ROWS / WARPS, COUNT = WARP_ROWS * PANEL / 32;
  const auto row_of = [](int i) { return (int)threadIdx.x / 32 + i % WARP_ROWS * WARPS; };
  const auto feature_of = [&](int i) { return panel + lane_index() + i / WARP_ROWS * 32; };
  Stored values[COUNT] = {};
#pragma unroll
  for (int i = 0; i < COUNT; ++i)
    if (row_of(i) < count && feature_of(i) < n_features) values[i] = rows[row_of(i) * n_features + feature_of(i)];
#pragma unroll
  for (int i = 0; i < COUNT; ++i)
    if (row_of(i) < count && feature_of(i) < n_features) use(row_of(i), feature_of(i), (double)values[i]);
}

// Applies a Preparation. `nodata` is NaN if there is none. A thread sums its row's squares in feature order.
KERNEL(THREADS, 2) prepare_rows(const Stored* __restrict__ rows, i64 n_rows, i64 n_features, double nodata,
                                const double* __restrict__ offset, const double* __restrict__ scale,
                                i64 unit_norm, Real* __restrict__ prepared) {
  __shared__ double staged[PREPARED_ROWS][PANEL + 1], divisors[PREPARED_ROWS];
  const i64 first = (i64)blockIdx.x * PREPARED_ROWS;
  const int count = (int)min(n_rows - first, (i64)PREPARED_ROWS);
  const auto standardized = [&](double value, i64 feature) {
    return value == nodata ? not_a_number() : offset ? (value - offset[feature]) / scale[feature] : value;
  };

  double squares = 0;
  for (i64 panel = 0; panel < n_features; panel += PANEL) {
    __syncthreads();
    visit_panel(rows + first * n_features, count, n_features, panel, [&](int row, i64 feature, double stored) {
      const double value = standardized(stored, feature);
      staged[row][feature - panel] = __dmul_rn(value, value);
    });
    __syncthreads();
    const int width = threadIdx.x < count ? (int)min(n_features - panel, (i64)PANEL) : 0;
#pragma unroll 8
    for (int i = 0; i < width; ++i) squares = __dadd_rn(squares, staged[threadIdx.x][i]);
  }
  if (threadIdx.x < count) divisors[threadIdx.x] = unit_norm || squares != squares ? sqrt(squares) : 1.0;
  __syncthreads();
  for (i64 panel = 0; panel < n_features; panel += PANEL)
    visit_panel(rows + first * n_features, count, n_features, panel, [&](int row, i64 feature, double stored) {
      prepared[(first + row) * n_features + feature] = (Real)(standardized(stored, feature) / divisors[row]);
    });
}

KERNEL(THREADS) gather_rows(const Stored* __restrict__ rows, i64 n_features, const i64* __restrict__ offsets,
                            i64 count, Stored* gathered) {
  const i64 i = thread_index();
  if (i < count * n_features) gathered[i] = rows[offsets[i / n_features] * n_features + i % n_features];
}

// Each row's squared distance to its label's centre, lowered to `previous` if that is given.
KERNEL(THREADS, 2) measure_rows(const Stored* __restrict__ rows, i64 n_rows, i64 n_features, i64 lanes,
                                const Real* __restrict__ centers, const int* __restrict__ labels,
                                const double* __restrict__ previous, double* distances) {
  const i64 row = thread_index() / lanes;
  const int label = row < n_rows ? labels[row] : OMITTED;
  const double share =
      label == OMITTED ? 0 : distance_share(rows + row * n_features, centers + label * n_features, n_features, (int)lanes);
  const double sum = team_sum(share, (int)lanes);
  if (row < n_rows && threadIdx.x % lanes == 0)
    distances[row] = label == OMITTED ? not_a_number() : previous ? fmin(sum, previous[row]) : sum;
}

// One for a finite row and NaN for another. `last` gets the largest n_rows - offset of those others.
KERNEL(THREADS) mark_finite_rows(const Stored* __restrict__ rows, i64 n_rows, i64 n_features, i64 lanes,
                                 double* marks, int* last) {
  const i64 row = thread_index() / lanes;
  int n_bad = 0;
  if (row < n_rows)
#pragma unroll 8
    for (i64 feature = threadIdx.x % lanes; feature < n_features; feature += lanes)
      n_bad += !isfinite((Real)rows[row * n_features + feature]);
  n_bad = team_sum(n_bad, (int)lanes);
  if (row >= n_rows || threadIdx.x % lanes) return;
  marks[row] = n_bad ? not_a_number() : 1.0;
  if (n_bad) atomicMax(last, (int)(n_rows - row));
}

// Part p gets a slot (see partials.cu) for rows p, p + n_parts, ...: the weighted sums of the values or, given
// their mean, of the squared deviations.
KERNEL(THREADS) sum_columns(const Stored* __restrict__ rows, const double* __restrict__ weights,
                            const double* __restrict__ marks, i64 n_rows, i64 n_features,
                            const double* __restrict__ mean, i64 n_parts, double* slots) {
  const i64 part = thread_index() / n_features, feature = thread_index() % n_features;
  if (part >= n_parts) return;
  const double origin = mean ? mean[feature] : 0;
  double sum = 0, total_weight = 0, count = 0;
#pragma unroll 8
  for (i64 row = part; row < n_rows; row += n_parts) {
    const double value = (double)rows[row * n_features + feature] - origin, weight = weights ? weights[row] : 1.0;
    if (marks[row] != 1) continue;
    if (weight > 0) sum += weight * (mean ? value * value : value);
    total_weight += weight;
    ++count;
  }
  double* slot = slots + part * (n_features + 2);
  slot[feature] = sum;
  if (feature) return;
  slot[n_features] = total_weight;
  slot[n_features + 1] = count;
}
