// Strided copies, for the operands whose layout a kernel cannot read or write directly.
// A thread moves eight neighbours of a row, as one vector on whichever side allows it.
#include "cuda/launch.cuh"
#include "cuda/vector.cuh"

constexpr int THREADS = 256, OCTET = 8;

struct CopyParams {
  Tensor to, from;  // four dimensions
  int64_t octets_per_row, octets, part_stride;
  int parts;
  bool to_aligned, from_aligned;
};

static __global__ void __launch_bounds__(THREADS)
    copy_kernel(const __grid_constant__ CopyParams p) {
  const int64_t octet = (int64_t)blockIdx.x * THREADS + threadIdx.x;
  if (octet >= p.octets) return;
  const int64_t row = octet / p.octets_per_row, column = (octet - row * p.octets_per_row) * OCTET;
  const int64_t plane = row / p.to.shape[2], k = row - plane * p.to.shape[2];
  const int64_t i = plane / p.to.shape[1], j = plane - i * p.to.shape[1];
  const int64_t from = offset_of(&p.from, i, j, k) + column * p.from.stride[3];
  const int64_t to = offset_of(&p.to, i, j, k) + column * p.to.stride[3];
  const int count = (int)min64(OCTET, p.to.shape[3] - column);

  float values[OCTET];
  load_eight(&p.from, from, p.from.stride[3], count, p.from_aligned, values);
  const float *parts = (const float *)p.from.data + from;
#pragma unroll 8
  for (int part = 1; part < p.parts; part++) {
    float more[OCTET];
    load_vectors<4>(parts + part * p.part_stride, more);
    load_vectors<4>(parts + part * p.part_stride + (count > 4 ? 4 : 0), more + 4);
#pragma unroll
    for (int e = 0; e < OCTET; e++) values[e] += more[e];
  }
  store_eight(&p.to, to, p.to.stride[3], count, p.to_aligned, values);
}

static Tensor with_four_dimensions(const Tensor *t) {
  Tensor out = *t;
  const int added = MAX_DIMS - t->ndim;
  out.ndim = MAX_DIMS;
  for (int d = 0; d < MAX_DIMS; d++) {
    out.shape[d] = d < added ? 1 : t->shape[d - added];
    out.stride[d] = d < added ? 0 : t->stride[d - added];
  }
  return out;
}

Status cuda_sum_parts(const Call *call, const Tensor *to, const Tensor *from, int parts) {
  if (element_count(to) == 0) return OK;
  CopyParams p = {with_four_dimensions(to), with_four_dimensions(from)};
  p.octets_per_row = ceil_div(p.to.shape[3], OCTET);
  p.octets = element_count(to) / p.to.shape[3] * p.octets_per_row;
  p.part_stride = to->shape[0] * from->stride[0], p.parts = parts;
  p.to_aligned = lines_aligned(&p.to, 3);
  p.from_aligned = lines_aligned(&p.from, 3);
  return launch<copy_kernel>(call, {ceil_div(p.octets, THREADS), THREADS}, p);
}

Status cuda_copy(const Call *call, const Tensor *to, const Tensor *from) {
  return cuda_sum_parts(call, to, from, 1);
}
