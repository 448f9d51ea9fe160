// Softmax over the stored entries of each row of a packed matrix.
//
//   logit(m, n) = scale * a(m, n) + rel_logits[m, E - 1 - m + n], or -inf if causal and n > m
//   backward: dlogit = y * (dy - sum(y * dy))
#pragma once

#include "blocksparse/packed.h"

BEGIN_C

// Forward reads `in` (a) and `relative`, and writes `out` (y). Backward reads `in` (dy) and `y`,
// and writes `out` (da) and `relative` (its gradient, which arrives zeroed); either may be absent.
typedef struct {
  Tensor in, y, out, relative;
  double scale;
  bool causal;
  LayoutSizes layout;
  Tensor rows, columns, warps;  // from plan_rows
  int64_t longest;
} SoftmaxParams;

Status blocksparse_softmax_fwd(SoftmaxParams *p, const Call *call);
Status blocksparse_softmax_bwd(SoftmaxParams *p, const Call *call);

Status softmax_fwd_cpu(const SoftmaxParams *p);
Status softmax_bwd_cpu(const SoftmaxParams *p);
// This needs compact packed tensors.
Status softmax_cuda(const SoftmaxParams *p, const Call *call, bool backward);

// Block rows are counted over all heads.
HOST_DEVICE const int32_t *row_at(const SoftmaxParams *p, int64_t block_row) {
  return (const int32_t *)p->rows.data + block_row * ROW_FIELDS;
}

HOST_DEVICE Range row_blocks(const SoftmaxParams *p, int64_t block_row) {
  const int32_t *row = row_at(p, block_row);
  return range_within(row[ROW_FIRST_BLOCK], row[ROW_BLOCK_COUNT], (int)p->layout.nnz);
}

HOST_DEVICE int64_t first_column(const SoftmaxParams *p, int64_t stored_block) {
  return ((const int32_t *)p->columns.data)[stored_block] * p->layout.block;
}

// Where `relative` holds the bias of entry (m, n), or -1.
HOST_DEVICE int64_t relative_offset(const SoftmaxParams *p, int64_t z, int64_t head, int64_t m,
                                    int64_t n) {
  const int64_t index = p->relative.shape[3] - 1 - m + n;
  if (index < 0 || n > m) return -1;
  return offset_of(&p->relative, z, head, m) + index * p->relative.stride[3];
}

END_C
