// Fills a strided tensor, one element to a thread.
#include "cuda/fill.h"

#include "cuda/launch.cuh"
#include "cuda/vector.cuh"

constexpr int THREADS = 256;

struct FillParams {
  Tensor t;
  int64_t count;
  float value;
};

static __global__ void __launch_bounds__(THREADS) fill(const __grid_constant__ FillParams p) {
  const int64_t index = (int64_t)blockIdx.x * THREADS + threadIdx.x;
  if (index < p.count) store_float(&p.t, element_offset(&p.t, index), p.value);
}

Status cuda_fill(const Call *call, const Tensor *t, float value) {
  const FillParams p = {*t, element_count(t), value};
  return p.count ? launch<fill>(call, {ceil_div(p.count, THREADS), THREADS}, p) : OK;
}
