#include "blocksparse/packed.h"

#include "cuda/device.h"

static bool in_range(int64_t x, int64_t limit) { return x >= 0 && x <= limit; }

Status check_layout_sizes(const LayoutSizes *layout) {
  TRY(check_block("block", layout->block));
  const int64_t side = (1 << 30) / layout->block;
  REQUIRE(in_range(layout->heads, 1 << 30) && in_range(layout->rows, side) &&
              in_range(layout->columns, side) &&
              in_range(layout->nnz, INT32_MAX / (layout->block * layout->block / CELL)),
          "the layout's sizes are out of range");
  return OK;
}

Status check_packed(const Tensor *t, int64_t batch, const LayoutSizes *layout) {
  return CHECK_SHAPE(t, "[Z, nnz, block, block]", batch, layout->nnz, layout->block, layout->block);
}

Status check_table(const Tensor *t, int64_t rows, int64_t fields) {
  TRY(check_dtype(t, DTYPE_BIT(I32)));
  TRY(CHECK_SHAPE(t, "[rows, fields]", rows, fields));
  REQUIRE(t->shape[0] <= INT32_MAX, "%s has too many rows", t->name);
  return check_contiguous(t);
}

bool is_compact(const Tensor *packed) {
  Tensor entry = *packed;
  entry.shape[0] = 1;
  return is_contiguous(&entry) && lines_aligned(packed, 3);
}

Status make_compact(const Call *call, Tensor *packed) {
  if (!given(packed) || is_compact(packed)) return OK;
  const Tensor original = *packed;
  TRY(scratch_tensor(call, original.dtype, original.ndim, original.shape, packed));
  return ON_CUDA(cuda_copy(call, packed, &original));
}
