// The decoding step, with a thread for each channel of each sequence.
#include "conv/kernels.cuh"
#include "conv/update.h"

namespace conv {

constexpr int THREADS = 128;

static __global__ void __launch_bounds__(THREADS)
    conv_update_general(const __grid_constant__ ConvUpdate p) {
  int64_t n = thread_index();
  const int64_t d = split_off(&n, p.x.shape[2]);
  if (n < p.x.shape[0]) step_channel(&p, n, d);
}

// One token and a state of exactly W slots, all contiguous, so that a channel's state and its
// weights are one access each and every load is in flight at once.
template <typename T, int W>
struct __align__(sizeof(T) * W) Taps {
  T at[W];
};

template <typename T, typename Weight, int W>
static __global__ void __launch_bounds__(THREADS)
    conv_update_token(const __grid_constant__ ConvUpdate p) {
  const unsigned blocks_per_row = ((unsigned)p.x.shape[2] + THREADS - 1) / THREADS;
  const int64_t n = blockIdx.x / blocks_per_row;
  const int64_t d = blockIdx.x % blocks_per_row * THREADS + threadIdx.x;
  if (d >= p.x.shape[2]) return;
  const T x = ((const T *)p.x.data)[offset_of(&p.x, n, 0, d)];
  const Taps<Weight, W> weights = ((const Taps<Weight, W> *)p.weight.data)[d];
  const int64_t row = state_row(&p, n);
  float y = 0;
  if (row >= 0) {
    Taps<T, W> *state = (Taps<T, W> *)((T *)p.state.data + row * p.state.stride[0]) + d;
    Taps<T, W> inputs = *state;
    y = bias_at(&p.bias, d);
#pragma unroll
    for (int slot = 0; slot < W; slot++) {
      inputs.at[slot] = slot + 1 < W ? inputs.at[(slot + 1) % W] : x;
      y += to_float(weights.at[slot]) * to_float(inputs.at[slot]);
    }
    if (p.silu) y = silu(y);
    if (given(&p.residual)) y += load_float(&p.residual, offset_of(&p.residual, n, 0, d));
    *state = inputs;
  }
  ((T *)p.y.data)[offset_of(&p.y, n, 0, d)] = from_float<T>(y);
}

// Whether the last two dimensions are [D, width], contiguous and aligned to whole channels.
static bool holds_taps(const Tensor *t, int width) {
  const int last = t->ndim - 1;
  return t->shape[last] == width && t->stride[last] == 1 && t->stride[last - 1] == width &&
         t->stride[0] % width == 0 && (uintptr_t)t->data % (width * dtype_size(t->dtype)) == 0;
}

template <typename T, int W>
static Status update_token(const ConvUpdate *p, const Call *call) {
  const Grid grid = {p->x.shape[0] * ceil_div(p->x.shape[2], THREADS), THREADS};
  return p->weight.dtype == F32 ? launch<conv_update_token<T, float, W>>(call, grid, *p)
                                : launch<conv_update_token<T, T, W>>(call, grid, *p);
}

extern "C" Status conv_update_cuda(const ConvUpdate *p, const Call *call) {
  constexpr int USUAL_WIDTH = 4;
  const Dtype dtype = p->x.dtype;
  if (p->x.shape[1] == 1 && p->x.shape[2] <= INT32_MAX && !given(&p->positions) &&
      p->state.dtype == dtype && (p->weight.dtype == dtype || p->weight.dtype == F32) &&
      holds_taps(&p->state, USUAL_WIDTH) && holds_taps(&p->weight, USUAL_WIDTH)) {
    return WITH_FLOAT_TYPE(dtype, update_token<T, USUAL_WIDTH>(p, call));
  }
  const Grid grid = {ceil_div(p->x.shape[0] * p->x.shape[2], THREADS), THREADS};
  return launch<conv_update_general>(call, grid, *p);
}

}  // namespace conv
