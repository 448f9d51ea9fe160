// Descriptors for Hopper's tensor memory accelerator (TMA).
#pragma once

#include "core/call.h"

BEGIN_C

// Kernels take it inside their __grid_constant__ parameter struct.
typedef struct __attribute__((aligned(64))) {
  uint64_t opaque[16];
} TensorMap;

// A matrix as [1, 1, rows, columns].
static inline Tensor as_four_dimensions(const Tensor *t) {
  const Tensor view = {
      t->data,  t->name, {1, 1, t->shape[0], t->shape[1]}, {0, 0, t->stride[0], t->stride[1]},
      t->dtype, 4};
  return view;
}

// Whether TMA can address this four-dimensional tensor, once its lines start on 16 bytes.
static inline bool tma_can_address(const Tensor *t) {
  for (int d = 0; d < t->ndim; d++) {
    const int64_t step = t->stride[d] * dtype_size(t->dtype);
    if (t->shape[d] == 0 || t->shape[d] > 1 << 30 || step >= 1LL << 40) return false;
  }
  return t->ndim == 4;
}

// Describes `t`, moved in boxes of shape `box`; both have the innermost dimension last, and so do
// the coordinates of tma_load and tma_store. Elements outside the tensor load as zero and are not
// stored. `swizzle` is 0, 32, 64 or 128 bytes, and no less than a row of the box.
Status make_tensor_map(TensorMap *map, const Tensor *t, const int box[4], int swizzle);

// The same for a packed tensor [1, T, heads, D], such that the rows past a sequence's end lie
// outside. Row r of a sequence has the five coordinates
//
//   (PACKED_ROWS, end, PACKED_ROWS - length + r, head, column).
//
// The second and third dimensions both step by a row, and the first takes PACKED_ROWS rows off
// again by overflowing the address. An early base address would do that with four dimensions, but
// loads fault on a base that is not mapped.
#define PACKED_ROWS (1 << 30)
#define MAX_PACKED_ROW_BYTES (1LL << 34)  // 2^64 / PACKED_ROWS, exclusive
Status make_packed_tensor_map(TensorMap *map, const Tensor *t, const int box[4], int swizzle);

END_C
