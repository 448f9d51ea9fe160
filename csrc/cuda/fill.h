#pragma once

#include "core/call.h"

BEGIN_C

// The offset of the element that comes `index`th in row-major order.
HOST_DEVICE int64_t element_offset(const Tensor *t, int64_t index) {
  int64_t offset = 0;
  for (int d = t->ndim - 1; d >= 0; index /= t->shape[d--])
    offset += index % t->shape[d] * t->stride[d];
  return offset;
}

// Sets every element of a floating tensor, with any strides. It is not tuned for large tensors.
Status cuda_fill(const Call *call, const Tensor *t, float value);

END_C
