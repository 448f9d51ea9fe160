// How the kernels for small products see their operands.
#pragma once

#include "blocksparse/kernels.cuh"

namespace blocksparse {

// A matrix as [E, K], with E along M or N. Its contiguous axis is K or, if MN-major, E.
struct Matrix {
  const uint16_t *data;
  int64_t batch_stride, head_stride, pitch;
  int extent;
  bool mn_major;
};

struct SmallParams {
  Matrix a, b;
  uint16_t *c;
  int64_t c_strides[4];
  const int32_t *numbers;
  uint32_t heads, row_cells, column_cells;     // of the result
  int depth, rows, columns, nnz, block_shift;  // rows and columns of the layout
  bool sampled;
};

// The offset in a packed tensor of the cell at (row, column), in elements, or -1.
DEVICE int find_cell(const SmallParams &p, int head, int row, int column) {
  const int shift = p.block_shift, within = (1 << shift) - 1;
  const int number =
      __ldg(p.numbers + (head * p.rows + (row >> shift)) * p.columns + (column >> shift));
  if ((unsigned)number >= (unsigned)p.nnz) return -1;
  return (((number << shift) + (row & within)) << shift) + (column & within);
}

// As find_cell, for a place that may lie outside the layout.
DEVICE int cell_or_none(const SmallParams &p, int head, int row, int column) {
  const bool inside = row >> p.block_shift < p.rows && column >> p.block_shift < p.columns;
  return inside ? find_cell(p, head, row, column) : -1;
}

// `t` is [Z, H, E, K].
static Matrix matrix_of(const Tensor *t, bool mn_major) {
  return {(const uint16_t *)t->data,        t->stride[0],     t->stride[1],
          t->stride[mn_major ? 3 : 2] & -8, (int)t->shape[2], mn_major};
}

static SmallParams small_params(const Product *product) {
  const Plan &plan = product->plan;
  const Tensor b = transposed(product->b, 2, 3);
  const Tensor &c = product->c, &packed = product->sampled ? c : product->a;
  const int cells = plan.block / CELL;
  SmallParams p = {matrix_of(&product->a, product->sampled && is_column_major(&product->a)),
                   matrix_of(&b, !is_column_major(&product->b)),
                   (uint16_t *)c.data,
                   {c.stride[0], c.stride[1], c.stride[2], c.stride[3]},
                   product->numbers};
  p.a.mn_major |= plan.transposed;
  p.heads = (uint32_t)b.shape[1];
  p.row_cells = plan.row_cells, p.column_cells = (uint32_t)ceil_div(b.shape[2], CELL);
  p.depth = (int)b.shape[3];
  p.rows = (plan.transposed ? plan.column_cells : plan.row_cells) / cells;
  p.columns = (plan.transposed ? plan.row_cells : plan.column_cells) / cells;
  p.nnz = (int)packed.shape[1], p.block_shift = __builtin_ctz(plan.block);
  p.sampled = product->sampled;
  return p;
}

}  // namespace blocksparse
