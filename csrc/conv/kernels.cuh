// The convolution's CUDA launchers, and what their kernels share.
#pragma once

#include "conv/activation.h"
#include "conv/element.h"
#include "cuda/launch.cuh"

namespace conv {

// The channel-last and channel-first kernels are built for widths up to 4 and up to 8. This
// evaluates the expression with W as that bound, and T as the dtype.
constexpr int MAX_FAST_WIDTH = 8;
#define WITH_FILTER(in, ...)    \
  WITH_FLOAT_TYPE((in).x.dtype, \
                  WITH_CONSTANT(W, (in).weight.shape[1] <= 4, 4, MAX_FAST_WIDTH, __VA_ARGS__))

Status channel_last_fwd(const ConvForward *p, const Call *call);
Status channel_last_bwd(const ConvBackward *p, const Call *call);
Status channel_first_fwd(const ConvForward *p, const Call *call);
Status channel_first_bwd(const ConvBackward *p, const Call *call);
// For rows that a warp can hold whole, wherever they start.
constexpr int MAX_SHORT_ROW = 248;
Status short_rows_fwd(const ConvForward *p, const Call *call);
Status short_rows_bwd(const ConvBackward *p, const Call *call);
// From a channel-first x to a y whose rows are vectors.
Status transposing_fwd(const ConvForward *p, const Call *call);
Status any_width_fwd(const ConvForward *p, const Call *call);
Status any_width_bwd(const ConvBackward *p, const Call *call);

// Backward kernels leave dweight and dbias as fp32 partial sums, [parts, W + 1, D], by tap with the
// bias last. `partials` is NULL if neither is wanted.
Status take_partials(const ConvBackward *p, const Call *call, int64_t parts, float **partials);
Status states_bwd(const ConvBackward *p, const Call *call, int64_t parts, float *partials);
Status weight_bwd(const ConvBackward *p, const Call *call, int64_t parts, const float *partials);

DEVICE int64_t thread_index(int64_t first_block = 0) {
  return (blockIdx.x - first_block) * blockDim.x + threadIdx.x;
}

// Takes the fastest-moving coordinate off `index`.
DEVICE int64_t split_off(int64_t *index, int64_t size) {
  const int64_t rest = *index / size, coordinate = *index - rest * size;
  *index = rest;
  return coordinate;
}

// Slots of one channel's state or weights, as one access.
template <typename T, int W>
struct __align__(sizeof(T) * W) Taps {
  T at[W];
};

// Whether the last two dimensions are [D, width], contiguous and aligned to whole channels.
static inline bool holds_taps(const Tensor *t, int width) {
  const int last = t->ndim - 1;
  return given(t) && t->shape[last] == width && t->stride[last] == 1 &&
         t->stride[last - 1] == width && t->stride[0] % width == 0 &&
         (uintptr_t)t->data % (width * dtype_size(t->dtype)) == 0;
}

// Whether neighbouring threads should take neighbouring tokens of a [B, T, D] tensor.
HOST_DEVICE bool runs_along_time(const Tensor *t) { return t->stride[1] == 1 && t->stride[2] != 1; }

// Activates `pre`, adds the residual and stores the result.
DEVICE void write_output(const ConvForward *p, int64_t batch, int64_t row, int64_t d, float pre) {
  float y = p->in.silu ? silu(pre) : pre;
  if (given(&p->residual)) y += load_float(&p->residual, offset_of(&p->residual, batch, row, d));
  store_float(&p->y, offset_of(&p->y, batch, row, d), y);
}

// What position t, a token or a slot of the initial state, receives through the final state.
DEVICE float final_gradient(const ConvBackward *p, const Sequence *s, int64_t t, int64_t d) {
  const int64_t slot = final_slot(&p->in, s, t);
  if (!given(&p->dfinal) || slot < 0) return 0;
  return load_float(&p->dfinal, offset_of(&p->dfinal, s->number, d, slot));
}

}  // namespace conv
