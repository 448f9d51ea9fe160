// out = factor * x: applies the incoming gradient to a stored one and rounds it to its dtype.
// A thread takes RUN neighbours of a row, as 16-byte vectors where both tensors allow it.
#include "cuda/launch.cuh"
#include "loss/formula.h"

constexpr int THREADS = 256, RUN = 8;

struct ScaleParams {
  ScaleRows scale;
  int64_t runs_per_row;
  bool vectors;
};

template <typename T>
DEVICE void load_run(const Tensor *t, int64_t offset, float *values) {
  const uint4 *from = (const uint4 *)((const T *)t->data + offset);
#pragma unroll
  for (int i = 0; i < RUN; i += VECTOR_LENGTH<T>) unpack_vector<T>(*from++, values + i);
}

template <typename T>
DEVICE void store_run(const Tensor *t, int64_t offset, const float *values) {
  uint4 *to = (uint4 *)((T *)t->data + offset);
#pragma unroll
  for (int i = 0; i < RUN; i += VECTOR_LENGTH<T>) *to++ = pack_vector<T>(values + i);
}

static __global__ void __launch_bounds__(THREADS) scale(const __grid_constant__ ScaleParams p) {
  const Tensor *x = &p.scale.x, *out = &p.scale.out;
  const int64_t run = (int64_t)blockIdx.x * THREADS + threadIdx.x;
  const int64_t row = run / p.runs_per_row, column = (run - row * p.runs_per_row) * RUN;
  if (row >= x->shape[0]) return;
  const float factor = per_row(&p.scale.factor, row);
  const int64_t from = offset_of(x, row, column, 0), to = offset_of(out, row, column, 0);
  const int count = (int)min64(RUN, x->shape[1] - column);
  if (p.vectors && count == RUN) {
    float values[RUN];
    WITH_FLOAT_TYPE(x->dtype, load_run<T>(x, from, values));
#pragma unroll
    for (int i = 0; i < RUN; i++) values[i] *= factor;
    WITH_FLOAT_TYPE(out->dtype, store_run<T>(out, to, values));
  } else {
    for (int i = 0; i < count; i++) {
      store_float(out, to + i * out->stride[1], factor * load_float(x, from + i * x->stride[1]));
    }
  }
}

Status loss_scale_rows_cuda(const ScaleRows *p, const Call *call) {
  const ScaleParams params = {*p, ceil_div(p->x.shape[1], RUN),
                              lines_aligned(&p->x, 1) && lines_aligned(&p->out, 1)};
  const int64_t runs = p->x.shape[0] * params.runs_per_row;
  return launch<scale>(call, {ceil_div(runs, THREADS), THREADS}, params);
}
