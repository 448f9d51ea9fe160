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

constexpr int USUAL_WIDTH = 4;

// One token, and at most USUAL_WIDTH taps and slots, so that every load is in flight at once. Both
// are held oldest first and aligned to the end. WHOLE moves each in one access.
template <typename T, typename Weight, bool WHOLE>
static __global__ void __launch_bounds__(THREADS)
    conv_update_token(const __grid_constant__ ConvUpdate p) {
  constexpr int W = USUAL_WIDTH;
  const unsigned blocks_per_row = ((unsigned)p.x.shape[2] + THREADS - 1) / THREADS;
  const int64_t n = blockIdx.x / blocks_per_row;
  const int64_t d = blockIdx.x % blocks_per_row * THREADS + threadIdx.x;
  if (d >= p.x.shape[2]) return;
  const int first_tap = WHOLE ? 0 : W - (int)p.weight.shape[1];
  const int first_slot = W - (int)p.state.shape[2];
  const T x = ((const T *)p.x.data)[offset_of(&p.x, n, 0, d)];
  const Weight *taps = (const Weight *)p.weight.data + d * p.weight.stride[0];
  Taps<Weight, W> weights = {};
  if (WHOLE) weights = *(const Taps<Weight, W> *)taps;
#pragma unroll
  for (int k = 0; !WHOLE && k < W; k++) {
    if (k >= first_tap) weights.at[k] = taps[(k - first_tap) * p.weight.stride[1]];
  }
  const int64_t row = state_row(&p, n);
  float y = 0;
  if (row >= 0) {
    T *state = (T *)p.state.data + offset_of(&p.state, row, d, 0);
    const auto slot_at = [&](int k) { return state + (k - first_slot) * p.state.stride[2]; };
    Taps<T, W> inputs = {};
    if (WHOLE) inputs = *(Taps<T, W> *)state;
#pragma unroll
    for (int k = 1; !WHOLE && k < W; k++) {
      if (k >= first_slot) inputs.at[k] = *slot_at(k);
    }
    y = bias_at(&p.bias, d);
#pragma unroll
    for (int k = 0; k < W; k++) {
      inputs.at[k] = k + 1 < W ? inputs.at[(k + 1) % W] : x;
      if (k >= first_tap) y += to_float(weights.at[k]) * to_float(inputs.at[k]);
    }
    if (p.silu) y = silu(y);
    if (given(&p.residual)) y += load_float(&p.residual, offset_of(&p.residual, n, 0, d));
    if (WHOLE) *(Taps<T, W> *)state = inputs;
#pragma unroll
    for (int k = 0; !WHOLE && k < W; k++) {
      if (k >= first_slot) *slot_at(k) = inputs.at[k];
    }
  }
  ((T *)p.y.data)[offset_of(&p.y, n, 0, d)] = from_float<T>(y);
}

template <typename T>
static Status update_token(const ConvUpdate *p, const Call *call) {
  const Grid grid = {p->x.shape[0] * ceil_div(p->x.shape[2], THREADS), THREADS};
  return WITH_BOOL(WHOLE, holds_taps(&p->state, USUAL_WIDTH) && holds_taps(&p->weight, USUAL_WIDTH),
                   p->weight.dtype == F32
                       ? launch<conv_update_token<T, float, WHOLE>>(call, grid, *p)
                       : launch<conv_update_token<T, T, WHOLE>>(call, grid, *p));
}

extern "C" Status conv_update_cuda(const ConvUpdate *p, const Call *call) {
  const Dtype dtype = p->x.dtype;
  if (p->x.shape[1] == 1 && p->x.shape[2] <= INT32_MAX && !given(&p->positions) &&
      p->state.dtype == dtype && (p->weight.dtype == dtype || p->weight.dtype == F32) &&
      p->state.shape[2] <= USUAL_WIDTH && p->weight.shape[1] <= USUAL_WIDTH) {
    return WITH_FLOAT_TYPE(dtype, update_token<T>(p, call));
  }
  const Grid grid = {ceil_div(p->x.shape[0] * p->x.shape[2], THREADS), THREADS};
  return launch<conv_update_general>(call, grid, *p);
}

}  // namespace conv
