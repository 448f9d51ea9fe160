// Argument checks. Each message names the argument, what was given and what is needed.
// Every check but check_given passes for an absent tensor.
#pragma once

#include "core/call.h"

BEGIN_C

#define ANY_SIZE (-1)
#define DTYPE_BIT(dtype) (1U << (dtype))
#define FLOAT_DTYPES (DTYPE_BIT(F16) | DTYPE_BIT(BF16) | DTYPE_BIT(F32))
#define INDEX_DTYPES (DTYPE_BIT(I32) | DTYPE_BIT(I64))

const char *dtype_name(Dtype dtype);

Status check_given(const Tensor *t);
Status check_dtype(const Tensor *t, unsigned allowed);
Status check_same_dtype(const Tensor *t, const Tensor *model);
Status check_contiguous(const Tensor *t);
// Refuses an output in which several elements share an address through a stride of 0.
Status check_writable(const Tensor *t);
// The same dtype and shape as `model`.
Status check_like(const Tensor *t, const Tensor *model);

Status check_shape(const Tensor *t, const char *axes, int ndim, const int64_t *sizes);
// CHECK_SHAPE(&k, "[B, TK, H, D]", batch, ANY_SIZE, ANY_SIZE, width)
#define CHECK_SHAPE(t, axes, ...) \
  check_shape(t, axes, COUNT_OF(((int64_t[]){__VA_ARGS__})), (int64_t[]){__VA_ARGS__})

// Calls `inspect` on a copy of `t` that the host can read: always on the CPU, and on CUDA only
// under THINOPS_CHECK=1, where it synchronises.
typedef Status (*Inspector)(const Tensor *host, const void *context);
Status check_values(const Call *call, const Tensor *t, Inspector inspect, const void *context);

// Packed sequences: [N + 1] integers and a batch of 1. As check_values allows, the offsets must
// also start at 0, never fall and end at or before `rows`.
Status check_offsets(const Call *call, const Tensor *offsets, int64_t batch, int64_t rows);

// Of attention's scores.
Status check_scale(double scale);
// The side of a layout's blocks, or the keys in one of NSA's.
Status check_block(const char *name, int64_t block);

END_C
