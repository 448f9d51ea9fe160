// Packed tensors: [Z, nnz, block, block].
#pragma once

#include "blocksparse/plan.h"

BEGIN_C

// The sizes of a layout, in blocks.
typedef struct {
  int64_t heads, rows, columns, block, nnz;
} LayoutSizes;

Status check_layout_sizes(const LayoutSizes *layout);
Status check_packed(const Tensor *t, int64_t batch, const LayoutSizes *layout);
// A contiguous int32 table of a plan.
Status check_table(const Tensor *t, int64_t rows, int64_t fields);

// Whether each batch entry is contiguous and aligned, as the CUDA kernels need.
bool is_compact(const Tensor *packed);
// Replaces `packed` by a scratch copy unless it is compact.
Status make_compact(const Call *call, Tensor *packed);

END_C
