// When the scores of a matrix product make a label certain.
#pragma once
#include "layout.cuh"

// How far above the best score the exact label's score can lie; infinite if an operand may have been clamped.
// docs/gpu.md derives it. Every factor 1.01 pays for the rounding of these lines.
__device__ inline float margin(float best, float squared_norm, float squared_residual, const int* extremes,
                               float sum_error, float underflow) {
  const float SHIFT_ERROR = 0x1p-23f, HALF_ERROR = 0x1p-11f;
  const float norm = 1.01f * quick_sqrt(squared_norm);
  const float distance =
      1.01f * quick_sqrt(fmax(squared_norm * (1 + 11 * sum_error) + 2 * best, 0.0f) * (1 + 3 * sum_error));
  const float row_error = 1.01f * quick_sqrt(squared_residual) + SHIFT_ERROR * norm + underflow;
  // No centre farther from the origin than this can win, so a far centre widens no other row's margin.
  const float reach = 1.01f * (norm + distance + 2 * row_error + 3 * underflow);
  if (!(reach < 0.9f * LARGEST_OPERAND)) return infinity<float>();
  const float radius = fmin(reach, 1.01f * quick_sqrt(__int_as_float(extremes[LARGEST_NORM])));
  const float residual =
      fmin(quick_sqrt(__int_as_float(extremes[LARGEST_RESIDUAL])), HALF_ERROR * radius + underflow);
  const float error = row_error + 1.01f * residual + SHIFT_ERROR * radius + underflow;
  return 2.02f * (error * (distance + error) + sum_error * radius * (norm + radius / 2));
}

// For a doubtful row that gets no list of candidates. Those that do are counted as they are settled.
__device__ inline void leave_to_tiles(int row, int* for_tiles, int* counters) {
  atomicAdd(counters + RECHECKED, 1);
  append(for_tiles, counters + FOR_TILES, row);
}
