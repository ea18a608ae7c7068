// Rows or centres become operands of a matrix product: shifted, scaled, clamped and, if HALVES, rounded to
// float16 and laid out as layout.cuh says. Otherwise they are a plain float32 matrix. Eight lanes share a row.
#include "layout.cuh"

constexpr int THREADS = 256;
constexpr int LANES = 8;

// With `listed`, only those rows. `terms` gets each row's squared norm (NaN for an omitted row) and squared
// rounding residual. Centres give `biases` and `extremes` instead, and are negated: a score is bias + product.
KERNEL(THREADS) make_operands(const Stored* __restrict__ rows, i64 n_given, i64 features,
                              const int* __restrict__ listed, const int* n_listed,
                              const Real* __restrict__ frame, i64 tile_height, void* operands, float* terms,
                              float* biases, int* extremes) {
  const int n_features = (int)features, n_slabs = (n_features + SLAB_FEATURES - 1) / SLAB_FEATURES;
  const int n_rows = listed ? *n_listed : (int)n_given, height = (int)tile_height;
  const int padded_rows = (n_rows + height - 1) / height * height;
  const int piece = threadIdx.x % LANES;
  const bool in_packets = n_features % 8 == 0 && (u64)rows % 16 == 0;
  const Real scale = biases ? -frame[SCALE] : frame[SCALE];
  const Real* shift = frame + FIRST_SHIFT;

  for (int row = (int)(thread_index() / LANES); row < padded_rows; row += gridDim.x * (THREADS / LANES)) {
    const bool present = row < n_rows;
    const Stored* source = rows + (i64)(!present ? 0 : listed ? listed[row] : row) * n_features;
    float norm = 0, residual = 0;
#pragma unroll 2
    for (int slab = 0; slab < n_slabs; ++slab) {
      const int first = slab * SLAB_FEATURES + piece * 8, count = present ? n_features - first : 0;
      Packet<Stored, 8> stored = {};
      if (in_packets) {
        if (count > 0) stored = *(const Packet<Stored, 8>*)(source + first);
      } else {
#pragma unroll
        for (int i = 0; i < 8; ++i)
          if (i < count) stored.values[i] = source[first + i];
      }
      Packet<Real, 8> origin = {};
      if (count > 0) origin = *(const Packet<Real, 8>*)(shift + first);

      Packet<u16, 8> halves;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const Real value = (Real)stored.values[i];
        float operand = i < count ? (float)((value - origin.values[i]) * scale) : 0.0f;
        operand = fmin(fmax(operand, -LARGEST_OPERAND), LARGEST_OPERAND);
        if (HALVES) {
          halves.values[i] = float_to_half(operand);
          const float rounded = half_to_float(halves.values[i]);
          residual = fma(operand - rounded, operand - rounded, residual);
          operand = rounded;
        } else if (i < count) {
          ((float*)operands)[(i64)row * n_features + first + i] = operand;
        }
        norm = fma(operand, operand, norm);
        if (!isfinite(value)) norm = (float)not_a_number();
      }
      if (HALVES) {
        u8* target = (u8*)operands + ((i64)(row / height) * n_slabs + slab) * height * SLAB_ROW_BYTES;
        *(Packet<u16, 8>*)(target + swizzled(row % height, piece)) = halves;
      }
    }

    norm = team_sum(norm, LANES);
    residual = team_sum(residual, LANES);
    if (piece) continue;
    if (terms && present) {
      terms[2 * (i64)row] = norm;
      terms[2 * (i64)row + 1] = residual;
    }
    if (biases) {
      biases[row] = present ? norm / 2 : infinity<float>();
      atomicMax(extremes + LARGEST_NORM, __float_as_int(norm));
      atomicMax(extremes + LARGEST_RESIDUAL, __float_as_int(residual));
    }
  }
}
