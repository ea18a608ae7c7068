// Steps of greedy k-means++ on a pool, two launches each and no word to the host. At most TRIALS candidates.
// `trials` (trial, row) holds the nearest distances that each candidate would leave, and `potentials`
// (trial, chunk) their weighted sums over chunks of THREADS rows.
#include "common.cuh"

constexpr int THREADS = 128;
constexpr int PANEL = 64;
enum State { WINNER, N_CHOSEN, STOPPED, CANDIDATES };

// The pool by feature, times a power of two that keeps squares inside the range of REAL.
KERNEL(THREADS, 2) transpose_pool(const Real* __restrict__ pool, i64 n_rows, i64 n_features, double scale,
                               Real* columns) {
  const i64 i = thread_index();
  if (i < n_rows * n_features) columns[i] = (Real)(pool[i % n_rows * n_features + i / n_rows] * scale);
}

// `earlier` is the last step's trials or, to begin with and with no trials, the nearest distances.
KERNEL(THREADS, 2) try_candidates(const Real* __restrict__ pool, const Real* __restrict__ columns,
                               const double* __restrict__ weights, i64 n_rows, i64 n_features, double scale,
                               i64 n_trials, const int* state, const double* earlier, double* trials,
                               double* potentials) {
  __shared__ Packet<Real, TRIALS> staged[PANEL];
  __shared__ double shares[TRIALS][THREADS / 32];
  if (state[STOPPED]) return;
  const bool present = thread_index() < n_rows;
  const i64 row = present ? thread_index() : 0;
  const double nearest = present ? earlier[state[WINNER] * n_rows + row] : 0, weight = weights[row];

  Real sums[TRIALS] = {};
  for (i64 first = 0; first < n_features && n_trials; first += PANEL) {
    const int width = (int)min(n_features - first, (i64)PANEL);
    __syncthreads();
    for (int i = threadIdx.x; i < width * TRIALS; i += THREADS)
      staged[i % width].values[i / width] =
          (Real)(pool[state[CANDIDATES + i / width] * n_features + first + i % width] * scale);
    __syncthreads();
#pragma unroll 8
    for (int feature = 0; feature < width; ++feature) {
      const Real value = columns[(first + feature) * n_rows + row];
#pragma unroll
      for (int trial = 0; trial < TRIALS; ++trial) {
        const Real difference = value - staged[feature].values[trial];
        sums[trial] = fma(difference, difference, sums[trial]);
      }
    }
  }

  const double unscale = 1 / scale;
#pragma unroll
  for (int trial = 0; trial < TRIALS; ++trial) {
    const double lowered = trial < n_trials ? fmin(nearest, sums[trial] * unscale * unscale) : nearest;
    if (present) trials[trial * n_rows + row] = lowered;
    const double share = team_sum(weight * lowered);
    if (lane_index() == 0) shares[trial][threadIdx.x / 32] = share;
  }
  __syncthreads();
  if (threadIdx.x >= TRIALS) return;
  double potential = 0;
  for (int warp = 0; warp < THREADS / 32; ++warp) potential += shares[threadIdx.x][warp];
  potentials[(i64)threadIdx.x * gridDim.x + blockIdx.x] = potential;
}

// Where the running sum of the masses passes `target`, which becomes the remainder. Rounding cannot lead it
// to an entry without mass.
template <class Mass>
__device__ inline i64 locate(Mass mass_at, i64 first, i64 end, double& target) {
  i64 found = first;
  double earlier = 0, before_found = 0;
  for (; first < end; first += 32) {
    const double mass = first + lane_index() < end ? mass_at(first + lane_index()) : 0;
    const double running = earlier + warp_running_sum(mass);
    const u32 passed = __ballot_sync(ALL_LANES, mass > 0 && running > target);
    const u32 massive = __ballot_sync(ALL_LANES, mass > 0);
    if (massive) {
      const int lane = passed ? __ffs(passed) - 1 : 31 - __clz(massive);
      found = first + lane;
      before_found = __shfl_sync(ALL_LANES, running - mass, lane);
    }
    if (passed) break;
    earlier = __shfl_sync(ALL_LANES, running, 31);
  }
  target -= before_found;
  return found;
}

// Keeps the best candidate of the step before `step`, if there was one, and draws this step's: a warp for each.
KERNEL(32 * TRIALS, 1) choose_candidates(const double* __restrict__ weights, i64 n_rows, i64 n_chunks,
                                      const double* __restrict__ trials, const double* __restrict__ potentials,
                                      const double* __restrict__ uniforms, i64 n_trials, i64 step, i64 n_steps,
                                      double floor, int* state, i64* chosen) {
  __shared__ double totals[TRIALS];
  __shared__ int candidates[TRIALS];
  if (state[STOPPED]) return;
  const int trial = threadIdx.x / 32;
  double total = 0;
  for (i64 chunk = lane_index(); chunk < n_chunks; chunk += 32) total += potentials[trial * n_chunks + chunk];
  total = team_sum(total);
  if (lane_index() == 0) {
    totals[trial] = total;
    candidates[trial] = state[CANDIDATES + trial];
  }
  __syncthreads();

  int winner = 0;
  for (int other = 1; other < n_trials; ++other)
    if (totals[other] < totals[winner]) winner = other;
  const bool stops = step == n_steps || !(totals[winner] > floor);
  if (threadIdx.x == 0) {
    if (step) chosen[step - 1] = candidates[winner];
    state[WINNER] = winner;
    state[N_CHOSEN] = (int)step;
    state[STOPPED] = stops;
  }
  if (stops || trial >= n_trials) return;

  double target = uniforms[step * n_trials + trial] * totals[winner];
  const i64 chunk = locate([&](i64 i) { return potentials[winner * n_chunks + i]; }, 0, n_chunks, target);
  const i64 row = locate([&](i64 i) { return weights[i] * trials[winner * n_rows + i]; }, chunk * THREADS,
                         min(n_rows, (chunk + 1) * THREADS), target);
  if (lane_index() == 0) state[CANDIDATES + trial] = (int)row;
}
