// Strided copies, for the operands whose layout a kernel cannot read or write directly.
// A thread moves eight neighbours of a row, as one vector on whichever side allows it.
#include "cuda/launch.cuh"
#include "cuda/vector.cuh"

constexpr int THREADS = 256, RUN = 8;

struct CopyParams {
  Tensor to, from;  // four dimensions
  int64_t runs_per_row, runs;
  bool to_aligned, from_aligned;
};

static __global__ void __launch_bounds__(THREADS) copy_runs(const __grid_constant__ CopyParams p) {
  const int64_t run = (int64_t)blockIdx.x * THREADS + threadIdx.x;
  if (run >= p.runs) return;
  const int64_t row = run / p.runs_per_row, column = (run - row * p.runs_per_row) * RUN;
  const int64_t plane = row / p.to.shape[2], k = row - plane * p.to.shape[2];
  const int64_t i = plane / p.to.shape[1], j = plane - i * p.to.shape[1];
  const int64_t from = offset_of(&p.from, i, j, k) + column * p.from.stride[3];
  const int64_t to = offset_of(&p.to, i, j, k) + column * p.to.stride[3];
  const int count = (int)min64(RUN, p.to.shape[3] - column);

  float values[RUN];
  if (p.from_aligned && count == RUN) {
    const uint4 *source =
        (const uint4 *)((const char *)p.from.data + from * dtype_size(p.from.dtype));
    if (p.from.dtype == F16) unpack_vector<f16>(source[0], values);
    if (p.from.dtype == BF16) unpack_vector<bf16>(source[0], values);
    if (p.from.dtype == F32)
      unpack_vector<float>(source[0], values), unpack_vector<float>(source[1], values + 4);
  } else {
#pragma unroll
    for (int e = 0; e < RUN; e++)
      values[e] = e < count ? load_float(&p.from, from + e * p.from.stride[3]) : 0;
  }
  if (p.to_aligned && count == RUN) {
    uint4 *target = (uint4 *)((char *)p.to.data + to * dtype_size(p.to.dtype));
    if (p.to.dtype == F16) target[0] = pack_vector<f16>(values);
    if (p.to.dtype == BF16) target[0] = pack_vector<bf16>(values);
    if (p.to.dtype == F32)
      target[0] = pack_vector<float>(values), target[1] = pack_vector<float>(values + 4);
  } else {
#pragma unroll
    for (int e = 0; e < RUN; e++) {
      if (e < count) store_float(&p.to, to + e * p.to.stride[3], values[e]);
    }
  }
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

Status cuda_copy(const Call *call, const Tensor *to, const Tensor *from) {
  if (element_count(to) == 0) return OK;
  CopyParams p = {with_four_dimensions(to), with_four_dimensions(from)};
  p.runs_per_row = ceil_div(p.to.shape[3], RUN);
  p.runs = element_count(to) / p.to.shape[3] * p.runs_per_row;
  p.to_aligned = lines_aligned(&p.to, 3);
  p.from_aligned = lines_aligned(&p.from, 3);
  return launch<copy_runs>(call, {ceil_div(p.runs, THREADS), THREADS}, p);
}
