// The steps of linear.h that any GPU can run. A thread takes one target, or eight neighbouring fp32
// logits.
#include "cuda/launch.cuh"
#include "loss/linear_formula.h"
#include "loss/rows.cuh"

namespace loss {

constexpr int THREADS = 256;

struct TargetsParams {
  Linear linear;
  TargetStep step;
};

static __global__ void __launch_bounds__(THREADS)
    targets_kernel(const __grid_constant__ TargetsParams p) {
  const int64_t at = (int64_t)blockIdx.x * THREADS + threadIdx.x, count = p.linear.targets.shape[1];
  if (at < p.linear.rows * count) visit_target(&p.linear, p.step, at / count, at % count);
}

extern "C" Status linear_targets_cuda(const Linear *p, TargetStep step, const Call *call) {
  const Grid grid = {ceil_div(element_count(&p->targets), THREADS), THREADS};
  return launch<targets_kernel>(call, grid, TargetsParams{*p, step});
}

struct LinearBwdParams {
  Octets logits, dlogits;
  const Coefficients *coefficients;
  Formula formula;
  unsigned parts;  // blocks per row
};

static __global__ void __launch_bounds__(THREADS)
    linear_bwd_kernel(const __grid_constant__ LinearBwdParams p) {
  const int64_t row = blockIdx.x / p.parts;
  const int column = (int)(blockIdx.x % p.parts * THREADS + threadIdx.x) * OCTET;
  if (column >= p.logits.tensor.shape[1]) return;
  float z[OCTET];
  load_octet(p.logits, row, column, z);
  const Coefficients c = p.coefficients[row];
  transform<OCTET>(&p.formula, z);
#pragma unroll
  for (int i = 0; i < OCTET; i++) z[i] = vanishes(c) ? 0 : logit_gradient(&p.formula, c, z[i], 0);
  store_octet(p.dlogits, row, column, z);
}

extern "C" Status linear_gradient_cuda(const Linear *p, const Call *call) {
  const LinearBwdParams params = {octets_of(&p->loss.logits), octets_of(&p->loss.dlogits),
                                  (const Coefficients *)p->coefficients.data, p->loss.formula,
                                  (unsigned)ceil_div(p->width, THREADS * OCTET)};
  return launch<linear_bwd_kernel>(call, {p->rows * params.parts, THREADS}, params);
}

}  // namespace loss
