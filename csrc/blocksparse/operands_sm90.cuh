// How the Hopper products fetch their operands by TMA, and describe them to wgmma.
#pragma once

#include "blocksparse/kernels.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/swizzle.cuh"

namespace blocksparse {

constexpr int DEPTH = 64;  // of a stage, along K

// How an operand's tile lies in a stage. It is made of boxes that are 64 long on one axis and the
// plan's gather width on the other.
struct Tiling {
  bool mn_major;  // rows run along M or N, not K
  int row_bytes, box_extent, box_depth, extent;
  uint32_t cell_offsets[STEP_CELLS];  // of each 16 along K
};

// The offset of the box or cell that starts at `e` along M or N and `k` along K.
HOST_DEVICE uint32_t box_offset(const Tiling &t, int e, int k) {
  const int within = k & (t.box_depth - 1);
  return t.mn_major ? e * DEPTH * 2 + k * t.row_bytes
                    : (k - within) * t.extent * 2 + e * t.row_bytes + within * 2;
}

static inline Tiling tiling_of(bool mn_major, int extent, int box_extent, int box_depth) {
  Tiling t = {mn_major, 2 * (mn_major ? box_extent : box_depth), box_extent, box_depth, extent, {}};
  for (int k = 0; k < STEP_CELLS; k++) t.cell_offsets[k] = box_offset(t, 0, k * CELL);
  return t;
}

// Maps a dense matrix whose aligned lines are its rows or its columns.
static inline Status map_matrix(TensorMap *map, const Tensor *t, int box_rows, int box_columns) {
  const bool flip = is_column_major(t);
  const Tensor view = flipped_if(t, flip);
  const int box[4] = {1, 1, flip ? box_columns : box_rows, flip ? box_rows : box_columns};
  return make_tensor_map(map, &view, box, 2 * box[3]);
}

// Maps a packed tensor as [Z, 1, nnz * block, block].
static inline Status map_packed(TensorMap *map, const Tensor *t, int box_rows, int box_columns) {
  Tensor rows = *t;
  rows.shape[1] = 1, rows.stride[1] = 0;
  rows.shape[2] = t->shape[1] * t->shape[2];
  return map_matrix(map, &rows, box_rows, box_columns);
}

// Fetches the box that starts at (e, k) of a matrix.
DEVICE void load_box(uint32_t to, const TensorMap *map, bool mn_major, uint32_t barrier, int z,
                     int head, int e, int k) {
  tma_load(to, map, barrier, z, head, mn_major ? k : e, mn_major ? e : k);
}

DEVICE uint64_t descriptor_of(const Tiling &t, uint32_t address) {
  const uint32_t next_tile = t.mn_major ? t.row_bytes * DEPTH : 16;
  return t.row_bytes == 128  ? matrix_descriptor<128>(address, next_tile)
         : t.row_bytes == 64 ? matrix_descriptor<64>(address, next_tile)
                             : matrix_descriptor<32>(address, next_tile);
}

}  // namespace blocksparse
