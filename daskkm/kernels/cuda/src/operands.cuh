// A piece of eight features becomes an operand of a matrix product: shifted, scaled, clamped and perhaps
// rounded to float16.
#pragma once
#include "layout.cuh"

typedef Packet<Stored, 8> StoredPiece;
typedef Packet<u32, 4> HalfPiece;

// How many values one load may take from any piece of these rows.
__device__ inline int load_width(const Stored* rows, int n_features) {
  for (int width = 8; width >= 4; width /= 2)
    if (n_features % width == 0 && (u64)rows % min(16, width * (int)sizeof(Stored)) == 0) return width;
  return 1;
}

template <int WIDTH>
__device__ inline void load_in(StoredPiece& piece, const Stored* source, int count) {
#pragma unroll
  for (int first = 0; first < 8; first += WIDTH) {
    Packet<Stored, WIDTH> part = {};
    if (first < count) part = *(const Packet<Stored, WIDTH>*)(source + first);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) piece.values[first + i] = part.values[i];
  }
}

// `count` is how many values the row has from `source` on.
__device__ inline StoredPiece load_piece(const Stored* source, int count, int width) {
  StoredPiece piece;
  if (width == 8 && sizeof(Stored) < 4)
    load_in<8>(piece, source, count);
  else if (width > 1)
    load_in<4>(piece, source, count);
  else
    load_in<1>(piece, source, count);
  return piece;
}

// Converts the pieces of one row, and sums the squares of the operands and of their rounding residuals.
// A value that is not finite makes the norm NaN. Past the row's end, values and shifts are zero.
struct Converter {
  float norm = 0, residual = 0;

  __device__ float to_float(Stored stored, Real shift, Real scale) {
    const Real value = (Real)stored;
    if (!isfinite(value)) norm = (float)not_a_number();
    return fmin(fmax((float)((value - shift) * scale), -LARGEST_OPERAND), LARGEST_OPERAND);
  }

  __device__ HalfPiece to_halves(const StoredPiece& piece, const Packet<Real, 8>& shifts, Real scale) {
    HalfPiece halves = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float operand = to_float(piece.values[i], shifts.values[i], scale);
      const u16 bits = float_to_half(operand);
      const float rounded = half_to_float(bits);
      residual = fma(operand - rounded, operand - rounded, residual);
      norm = fma(rounded, rounded, norm);
      halves.values[i / 2] |= (u32)bits << i % 2 * 16;
    }
    return halves;
  }

  __device__ void merge_lanes(int lanes) {
    norm = team_sum(norm, lanes);
    residual = team_sum(residual, lanes);
  }
};

__device__ inline Packet<Real, 8> load_shifts(const Real* scaling, int first_feature, int count) {
  Packet<Real, 8> shifts = {};
  if (count > 0) shifts = *(const Packet<Real, 8>*)(scaling + FIRST_SHIFT + first_feature);
  return shifts;
}
