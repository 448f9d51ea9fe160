// Descriptors for Hopper's tensor memory accelerator (TMA).
#pragma once

#include "core/call.h"

BEGIN_C

// Kernels take it inside their __grid_constant__ parameter struct.
typedef struct __attribute__((aligned(64))) {
  uint64_t opaque[16];
} TensorMap;

// Whether a map can describe this four-dimensional tensor.
bool can_map(const Tensor *t);

// Describes `t`, moved in boxes of shape `box`; both have the innermost dimension last, and so do
// the coordinates of tma_load and tma_store. Elements outside the tensor load as zero and are not
// stored. `swizzle` is 0, 32, 64 or 128 bytes, and no less than a row of the box.
Status make_tensor_map(TensorMap *map, const Tensor *t, const int box[4], int swizzle);

END_C
