// The decoding step, with a thread for each channel of each sequence.
#include "conv/kernels.cuh"
#include "conv/update.h"
#include "cuda/ptx/memory.cuh"

namespace conv {

constexpr int THREADS = 128;

static __global__ void __launch_bounds__(THREADS)
    conv_update_general(const __grid_constant__ ConvUpdate p) {
  int64_t n = thread_index();
  const int64_t d = split_off(&n, p.x.shape[2]);
  if (n < p.x.shape[0]) step_channel(&p, n, d);
}

constexpr int USUAL_WIDTH = 4, SEQUENCES = 8;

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

// The same for many sequences whose states are dense. A thread takes its channel of SEQUENCES of
// them, which share its weights, and the states pass through shared memory as whole vectors.
template <typename T, typename Weight>
static __global__ void __launch_bounds__(THREADS)
    conv_update_batch(const __grid_constant__ ConvUpdate p) {
  constexpr int W = USUAL_WIDTH;
  const unsigned blocks_per_row = ((unsigned)p.x.shape[2] + THREADS - 1) / THREADS;
  const int64_t first = (int64_t)(blockIdx.x / blocks_per_row) * SEQUENCES;
  const unsigned first_channel = blockIdx.x % blocks_per_row * THREADS;
  const int slots = (int)p.state.shape[2], first_tap = W - (int)p.weight.shape[1];
  const int channels = (int)min64(p.x.shape[2] - first_channel, THREADS);
  const int count = (int)min64(p.x.shape[0] - first, SEQUENCES);
  const bool moves = (int)threadIdx.x * VECTOR_LENGTH<T> < channels * slots;
  const bool computes = (int)threadIdx.x < channels;
  const int64_t d = first_channel + (computes ? threadIdx.x : 0);
  const auto staged = [&](int i) { return (T *)dynamic_shared() + i * W * THREADS; };
  const auto own_vector = [&](int64_t row) {
    return (uint4 *)((T *)p.state.data + offset_of(&p.state, row, first_channel, 0)) + threadIdx.x;
  };

  int64_t rows[SEQUENCES];
  T x[SEQUENCES] = {};
#pragma unroll
  for (int i = 0; i < SEQUENCES; i++) {
    rows[i] = i < count ? state_row(&p, first + i) : -1;
    if (i < count) x[i] = ((const T *)p.x.data)[offset_of(&p.x, first + i, 0, d)];
  }
#pragma unroll
  for (int i = 0; i < SEQUENCES; i++) {
    if (moves && rows[i] >= 0)
      copy_async(shared_address((uint4 *)staged(i) + threadIdx.x), own_vector(rows[i]));
  }
  copy_async_commit();
  const Weight *taps = (const Weight *)p.weight.data + d * p.weight.stride[0];
  Weight weights[W] = {};
#pragma unroll
  for (int k = 0; k < W; k++) {
    if (k >= first_tap) weights[k] = taps[(k - first_tap) * p.weight.stride[1]];
  }
  const float bias = bias_at(&p.bias, d);
  copy_async_wait<0>();
  __syncthreads();

#pragma unroll
  for (int i = 0; i < SEQUENCES; i++) {
    if (!computes || i >= count) break;
    float y = 0;
    if (rows[i] >= 0) {
      T *state = staged(i) + (int)(threadIdx.x + 1) * slots - W, inputs[W] = {};
#pragma unroll
      for (int k = 0; k < W; k++) {
        if (k + 1 >= W - slots) inputs[k] = k + 1 < W ? state[k + 1] : x[i];
      }
      y = bias;
#pragma unroll
      for (int k = 0; k < W; k++) {
        if (k >= first_tap) y += to_float(weights[k]) * to_float(inputs[k]);
        if (k >= W - slots) state[k] = inputs[k];
      }
      if (p.silu) y = silu(y);
      if (given(&p.residual)) y += load_float(&p.residual, offset_of(&p.residual, first + i, 0, d));
    }
    ((T *)p.y.data)[offset_of(&p.y, first + i, 0, d)] = from_float<T>(y);
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < SEQUENCES; i++) {
    if (moves && rows[i] >= 0) *own_vector(rows[i]) = ((const uint4 *)staged(i))[threadIdx.x];
  }
}

// Whether each sequence's [D, S] is a run of aligned vectors.
static bool is_run_of_vectors(const Tensor *state) {
  const int64_t size = dtype_size(state->dtype), slots = state->shape[2];
  return slots > 0 && state->stride[2] == 1 && state->stride[1] == slots &&
         ((uintptr_t)state->data | state->stride[0] * size | state->shape[1] * slots * size) % 16 ==
             0;
}

template <typename T, typename Weight>
static Status update_token(const ConvUpdate *p, const Call *call) {
  const int64_t sequences = p->x.shape[0], row_blocks = ceil_div(p->x.shape[2], THREADS);
  const bool whole = holds_taps(&p->state, USUAL_WIDTH) && holds_taps(&p->weight, USUAL_WIDTH);
  if (sequences * row_blocks > (whole ? 32 : 14) * call->multiprocessors &&
      is_run_of_vectors(&p->state)) {
    const Grid grid = {ceil_div(sequences, SEQUENCES) * row_blocks, THREADS,
                       SEQUENCES * USUAL_WIDTH * THREADS * sizeof(T)};
    return launch<conv_update_batch<T, Weight>>(call, grid, *p);
  }
  const Grid grid = {sequences * row_blocks, THREADS};
  return WITH_BOOL(WHOLE, whole, launch<conv_update_token<T, Weight, WHOLE>>(call, grid, *p));
}

extern "C" Status conv_update_cuda(const ConvUpdate *p, const Call *call) {
  const Dtype dtype = p->x.dtype;
  if (p->x.shape[1] == 1 && p->x.shape[2] <= INT32_MAX && !given(&p->positions) &&
      p->state.dtype == dtype && (p->weight.dtype == dtype || p->weight.dtype == F32) &&
      p->state.shape[2] <= USUAL_WIDTH && p->weight.shape[1] <= USUAL_WIDTH) {
    return WITH_FLOAT_TYPE(dtype, p->weight.dtype == F32 ? update_token<T, float>(p, call)
                                                         : update_token<T, T>(p, call));
  }
  const Grid grid = {ceil_div(p->x.shape[0] * p->x.shape[2], THREADS), THREADS};
  return launch<conv_update_general>(call, grid, *p);
}

}  // namespace conv
