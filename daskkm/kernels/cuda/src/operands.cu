// Rows or centres become operands in memory: if HALVES, float16 laid out as layout.cuh says, and otherwise a
// plain float32 matrix. Eight lanes share a row.
#include "operands.cuh"

constexpr int THREADS = 256;
constexpr int LANES = 8;

// With `listed`, only those rows. `terms` gets each row's squared norm (NaN for an omitted row) and squared
// rounding residual. Centres give `biases` and `extremes` instead, and are negated: a score is bias + product.
KERNEL(THREADS, 3) make_operands(const Stored* __restrict__ rows, i64 n_given, i64 features,
                                 const int* __restrict__ listed, const int* n_listed,
                                 const Real* __restrict__ scaling, i64 tile_height, void* operands, float* terms,
                                 float* biases, int* extremes) {
  const int n_features = (int)features, n_slabs = (n_features + SLAB_FEATURES - 1) / SLAB_FEATURES;
  const int n_rows = listed ? *n_listed : (int)n_given, height = (int)tile_height;
  const int padded_rows = (n_rows + height - 1) / height * height;
  const int piece = threadIdx.x % LANES, width = load_width(rows, n_features);
  const Real scale = biases ? -scaling[SCALE] : scaling[SCALE];

  for (int row = (int)(thread_index() / LANES); row < padded_rows; row += gridDim.x * (THREADS / LANES)) {
    const bool present = row < n_rows;
    const Stored* source = rows + (i64)(!present ? 0 : listed ? listed[row] : row) * n_features + piece * 8;
    const int length = present ? n_features - piece * 8 : 0;
    u8* target = (u8*)operands + (i64)(row / height) * n_slabs * height * SLAB_ROW_BYTES + swizzled(row % height, piece);
    Converter converter;
    StoredPiece next = load_piece(source, length, width);
    for (int slab = 0; slab < n_slabs; ++slab) {
      const int offset = slab * SLAB_FEATURES, first = offset + piece * 8, count = length - offset;
      const StoredPiece stored = next;
      next = load_piece(source + offset + SLAB_FEATURES, count - SLAB_FEATURES, width);
      const Packet<Real, 8> shifts = load_shifts(scaling, first, count);
      if constexpr (HALVES) {
        *(HalfPiece*)(target + (i64)slab * height * SLAB_ROW_BYTES) = converter.to_halves(stored, shifts, scale);
      } else {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float operand = converter.to_float(stored.values[i], shifts.values[i], scale);
          converter.norm = fma(operand, operand, converter.norm);
          if (i < count) ((float*)operands)[(i64)row * n_features + first + i] = operand;
        }
      }
    }

    converter.merge_lanes(LANES);
    if (piece) continue;
    if (terms && present) *(Packet<float, 2>*)(terms + 2 * (i64)row) = {{converter.norm, converter.residual}};
    if (biases) {
      biases[row] = present ? converter.norm / 2 : infinity<float>();
      atomicMax(extremes + LARGEST_NORM, __float_as_int(converter.norm));
      atomicMax(extremes + LARGEST_RESIDUAL, __float_as_int(converter.residual));
    }
  }
}
