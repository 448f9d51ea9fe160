// A borrowed, strided view of a tensor: plain data, so that kernels take it by value.
#pragma once

#include "core/language.h"

#define MAX_DIMS 4

// ABSENT is zero, so a zeroed Tensor stands for an argument that was None.
typedef enum { ABSENT = 0, F16, BF16, F32, I32, I64, BOOL, U8, OTHER_DTYPE } Dtype;

// Strides count elements. A dimension of size 1 has stride 0, or 1 if it is the last.
typedef struct {
  void *data;  // may be NULL when there are no elements
  const char *name;
  int64_t shape[MAX_DIMS];
  int64_t stride[MAX_DIMS];
  Dtype dtype;
  int ndim;
} Tensor;

HOST_DEVICE bool given(const Tensor *t) { return t->dtype != ABSENT; }

HOST_DEVICE int dtype_size(Dtype dtype) {
  if (dtype == F16 || dtype == BF16) return 2;
  if (dtype == F32 || dtype == I32) return 4;
  return dtype == I64 ? 8 : 1;
}

HOST_DEVICE int64_t element_count(const Tensor *t) {
  int64_t count = given(t);
  for (int d = 0; d < t->ndim; d++) count *= t->shape[d];
  return count;
}

// The offset of t[i, j, k, 0]; pass 0 for indices that the tensor lacks.
HOST_DEVICE int64_t offset_of(const Tensor *t, int64_t i, int64_t j, int64_t k) {
  return i * t->stride[0] + j * t->stride[1] + k * t->stride[2];
}

// One element of an int32 or int64 tensor.
HOST_DEVICE int64_t load_index(const Tensor *t, int64_t offset) {
  return t->dtype == I32 ? ((const int32_t *)t->data)[offset] : ((const int64_t *)t->data)[offset];
}

static inline bool is_contiguous(const Tensor *t) {
  int64_t expected = 1;
  for (int d = t->ndim - 1; d >= 0; d--) {
    if (t->shape[d] != 1 && t->stride[d] != expected) return element_count(t) == 0;
    expected *= t->shape[d];
  }
  return true;
}

// Whether dimension `inner` is contiguous and every line along it starts on a 16-byte boundary.
static inline bool lines_aligned(const Tensor *t, int inner) {
  if ((uintptr_t)t->data % 16 != 0 || (t->stride[inner] != 1 && t->shape[inner] > 1)) return false;
  for (int d = 0; d < t->ndim; d++) {
    if (d != inner && t->shape[d] > 1 && t->stride[d] * dtype_size(t->dtype) % 16 != 0)
      return false;
  }
  return true;
}

// Whether the last dimension consists of whole, aligned 16-byte vectors. True of an absent tensor.
static inline bool rows_are_vectors(const Tensor *t) {
  const int last = t->ndim - 1;
  return !given(t) || (lines_aligned(t, last) && t->shape[last] * dtype_size(t->dtype) % 16 == 0);
}

static inline Tensor transposed(Tensor t, int a, int b) {
  const int64_t size = t.shape[a], stride = t.stride[a];
  t.shape[a] = t.shape[b], t.stride[a] = t.stride[b];
  t.shape[b] = size, t.stride[b] = stride;
  return t;
}
