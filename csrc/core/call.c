#include "core/call.h"

int64_t plan_tensor(Dtype dtype, int ndim, const int64_t *shape, Tensor *out) {
  const int size = dtype_size(dtype);
  *out = (Tensor){.name = "scratch", .dtype = dtype, .ndim = ndim};
  int64_t count = 1;
  for (int d = ndim - 1; d >= 0; d--) {
    const bool last = d == ndim - 1;
    out->shape[d] = shape[d];
    out->stride[d] = shape[d] == 1 && !last ? 0 : count;
    count *= last ? round_up(shape[d], 16 / size) : shape[d];
  }
  return count * size;
}

Status scratch_tensor(const Call *call, Dtype dtype, int ndim, const int64_t *shape, Tensor *out) {
  const int64_t bytes = plan_tensor(dtype, ndim, shape, out);
  return scratch(call, bytes, &out->data);
}
