// The CUDA runtime as the C host code sees it.
#pragma once

#include "core/call.h"

BEGIN_C

#define MAX_DEVICES 64

// Fills in the call's path and the device's properties.
Status cuda_describe(int device, Call *call);
// Also makes the device's primary context current, unless another of its contexts is, until
// cuda_leave(previous).
Status cuda_enter(int device, Call *call, void **previous);
void cuda_leave(void *previous);

// Turns a cudaError_t into a Status whose message names the fix, where there is one.
Status cuda_status(int error);
// A function of the driver, which is not linked.
Status cuda_driver_function(const char *name, void **function);

Status cuda_zero(const Call *call, void *data, int64_t bytes);
Status cuda_copy_to_host(const Call *call, void *to, const void *from, int64_t bytes);

// Copies between floating tensors of one shape, with any strides and dtypes.
Status cuda_copy(const Call *call, const Tensor *to, const Tensor *from);
// The same for the sum of `parts` tensors, which follow each other on the first axis of `from`.
// If there are several, that is an fp32 scratch_tensor.
Status cuda_sum_parts(const Call *call, const Tensor *to, const Tensor *from, int parts);
// Copies a 16-bit matrix with aligned rows, a multiple of 16 long, into one whose aligned rows are
// its columns. Those are written up to a multiple of 8.
Status cuda_transpose(const Call *call, const Tensor *to, const Tensor *from);
// Replaces `t` by a scratch copy unless lines_aligned(t, t->ndim - 1) holds already.
Status cuda_align_rows(const Call *call, Tensor *t);
// The same for up to MAX_COPIES tensors, in one launch. Aliases share a copy.
#define MAX_COPIES 4
Status cuda_align_all_rows(const Call *call, Tensor *const *tensors, int count);

END_C
