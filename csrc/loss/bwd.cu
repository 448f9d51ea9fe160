// Backward: writes the gradient of the logits from their rows' statistics, in one pass. A row, cut
// as in rows.cuh, is shared by blocks that each take BATCHES batches of it.
#include "cuda/launch.cuh"
#include "loss/rows.cuh"

namespace loss {

constexpr int MAX_THREADS = 256, BATCHES = 2;

struct GradientParams {
  Loss loss;
  int parts;  // blocks per row
};

// The gradient `d` for the raw logits of COUNT neighbouring columns.
template <int COUNT>
DEVICE void differentiate(const Loss *p, const RowGradient *g, float *z, int column, float *d) {
  transform<COUNT>(&p->formula, z);
  if (p->formula.smoothing != 0 && given(&p->class_weight)) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const float weight = class_weight_of(p, p->first_class + column + i);
      d[i] = g->softmax * exp_below(z[i], g->max) - g->smooth * weight;
    }
  } else {
#pragma unroll
    for (int i = 0; i < COUNT; i++) d[i] = g->softmax * exp_below(z[i], g->max) - g->smooth;
  }
  add_at<COUNT>(d, column, g->target, -g->hit);
  if (p->formula.cap != 0) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) d[i] *= cap_slope(&p->formula, z[i]);
  }
}

// VECTOR_LENGTH<T> elements that are misaligned or `step` apart.
template <typename T>
DEVICE uint4 gather_vector(const T *from, int64_t step) {
  float values[VECTOR_LENGTH<T>];
#pragma unroll
  for (int i = 0; i < VECTOR_LENGTH<T>; i++) values[i] = to_float(from[i * step]);
  return pack_vector<T>(values);
}

// Part `part` of `parts` of a row. The cut follows the output's alignment.
template <typename T>
DEVICE void write_gradient(const Loss *p, int64_t row, const RowGradient *g, int part, int parts) {
  constexpr int LENGTH = VECTOR_LENGTH<T>;
  const T *logits = row_of<T>(&p->logits, row);
  T *dlogits = row_of<T>(&p->dlogits, row);
  const Cut cut = cut_row<T>(&p->dlogits, row);
  const int64_t step = p->logits.stride[1];
  const bool aligned = step == 1 && (uintptr_t)(logits + cut.prefix) % 16 == 0;
  const int threads = blockDim.x, batch = LOADS * threads;

  for (int first = part * batch + threadIdx.x; first < cut.vectors; first += parts * batch) {
    uint4 loaded[LOADS];
#pragma unroll
    for (int i = 0, at = first; i < LOADS; i++, at += threads) {
      if (at >= cut.vectors || g->ignored) continue;
      if (aligned) {
        loaded[i] = ((const uint4 *)(logits + cut.prefix))[at];
      } else {
        loaded[i] = gather_vector(logits + (cut.prefix + at * LENGTH) * step, step);
      }
    }
#pragma unroll
    for (int i = 0, at = first; i < LOADS; i++, at += threads) {
      if (at >= cut.vectors) break;
      const int column = cut.prefix + at * LENGTH;
      float z[LENGTH], d[LENGTH] = {};
      if (!g->ignored) {
        unpack_vector<T>(loaded[i], z);
        differentiate<LENGTH>(p, g, z, column, d);
      }
      add_at<LENGTH>(d, column, g->top, g->pull);
      ((uint4 *)(dlogits + cut.prefix))[at] = pack_vector<T>(d);
    }
  }
  for (int edge = part * threads + threadIdx.x; edge < cut.edges; edge += parts * threads) {
    const int column = edge_column<T>(cut, edge);
    float z = to_float(logits[column * step]), d = 0;
    if (!g->ignored) differentiate<1>(p, g, &z, column, &d);
    add_at<1>(&d, column, g->top, g->pull);
    dlogits[column * p->dlogits.stride[1]] = from_float<T>(d);
  }
}

template <typename T>
static __global__ void __launch_bounds__(MAX_THREADS, 4)
    bwd_kernel(const __grid_constant__ GradientParams p) {
  const int64_t row = blockIdx.x / p.parts;
  const RowGradient g = row_gradient(&p.loss, row);
  write_gradient<T>(&p.loss, row, &g, blockIdx.x % p.parts, p.parts);
}

extern "C" Status loss_gradient_cuda(const Loss *p, const Call *call) {
  const int threads = threads_for(p, LOADS, MAX_THREADS);
  const GradientParams params = {*p, (int)ceil_div(vectors_per_row(p), threads * LOADS * BATCHES)};
  const Grid grid = {p->logits.shape[0] * params.parts, threads};
  return WITH_FLOAT_TYPE(p->logits.dtype, launch<bwd_kernel<T>>(call, grid, params));
}

}  // namespace loss
