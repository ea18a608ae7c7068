// How float16 operands lie in memory: in tiles of rows, each a series of slabs of 64 features. A slab's rows
// take 128 bytes, with their 16-byte pieces permuted as the tensor cores' 128-byte swizzle expects. So a
// plain copy brings a slab to shared memory, free of bank conflicts.
#pragma once
#include "common.cuh"

constexpr int SLAB_FEATURES = 64;
constexpr int SLAB_ROW_BYTES = 128;
constexpr int TILE_ROWS = 128;
constexpr int TILE_CENTERS = 256;
constexpr int ROW_SLAB_BYTES = TILE_ROWS * SLAB_ROW_BYTES;
constexpr int CENTER_SLAB_BYTES = TILE_CENTERS * SLAB_ROW_BYTES;
constexpr int MAX_CANDIDATES = 16;
constexpr float LARGEST_OPERAND = 65504;

// The scaling holds the scale and then, aligned and padded with zeros for loads of eight, the shift of each feature.
enum ScalingEntry { SCALE, FIRST_SHIFT = 8 };
// Over all centres, squared, as the bits of floats.
enum Extreme { LARGEST_NORM, LARGEST_RESIDUAL };

__device__ inline int swizzled(int row, int piece) { return row * SLAB_ROW_BYTES + (piece ^ (row & 7)) * 16; }
