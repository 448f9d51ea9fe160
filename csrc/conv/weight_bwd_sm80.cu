// The second stage of dweight and dbias: partial sums are added in a fixed order. A block takes 32
// columns, and each of its warps a slice of the parts.
#include "conv/kernels.cuh"
#include "cuda/ptx/memory.cuh"

namespace conv {

constexpr int SLICES = 16;

struct SumParams {
  Tensor dweight, dbias;
  const float *partials;
  int64_t parts, width, channels;
};

static __global__ void __launch_bounds__(32 * SLICES)
    weight_bwd_kernel(const __grid_constant__ SumParams p) {
  __shared__ float slices[SLICES][32];
  const int lane = threadIdx.x % 32, slice = threadIdx.x / 32;
  const int64_t columns = (p.width + 1) * p.channels, column = (int64_t)blockIdx.x * 32 + lane;
  await_previous_kernel();
  float sum = 0;
  if (column < columns) {
#pragma unroll 8
    for (int64_t part = slice; part < p.parts; part += SLICES)
      sum += p.partials[part * columns + column];
  }
  slices[slice][lane] = sum;
  __syncthreads();
  if (slice > 0 || column >= columns) return;
  for (int other = 1; other < SLICES; other++) sum += slices[other][lane];
  int64_t k = column;
  const int64_t d = split_off(&k, p.channels);
  if (k < p.width && given(&p.dweight))
    store_float(&p.dweight, offset_of(&p.dweight, d, p.width - 1 - k, 0), sum);
  if (k == p.width && given(&p.dbias)) store_float(&p.dbias, d * p.dbias.stride[0], sum);
}

static int64_t column_count(const ConvBackward *p) {
  return (p->in.weight.shape[1] + 1) * p->in.x.shape[2];
}

Status take_partials(const ConvBackward *p, const Call *call, int64_t parts, float **partials) {
  *partials = NULL;
  if (!given(&p->dweight) && !given(&p->dbias)) return OK;
  return scratch(call, parts * column_count(p) * sizeof(float), (void **)partials);
}

Status weight_bwd(const ConvBackward *p, const Call *call, int64_t parts, const float *partials) {
  if (!given(&p->dweight) && !given(&p->dbias)) return OK;
  const SumParams params = {p->dweight,      p->dbias, partials, parts, p->in.weight.shape[1],
                            p->in.x.shape[2]};
  Grid grid = {ceil_div(column_count(p), 32), 32 * SLICES};
  grid.overlap = true;
  return launch<weight_bwd_kernel>(call, grid, params);
}

}  // namespace conv
