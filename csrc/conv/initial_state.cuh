// The *prefix* of a sequence: its first W - 1 tokens, which read the initial state. The kernels
// that stream tokens leave them to other threads, which hold them in registers.
#pragma once

#include "conv/kernels.cuh"

namespace conv {

// W bounds the width. Taps and tokens that do not exist repeat ones that do.
template <int W>
struct Prefix {
  float weights[W];           // by tap
  float inputs[2 * (W - 1)];  // position t is at W - 1 + t
  float pre[W - 1];
  int width, tokens;
};

// Of COUNT channels that are 32 apart; those past the last repeat it. Without an initial state a
// prefix has no tokens. No load is behind a branch of its own, so all are in flight together.
template <int W, int COUNT>
DEVICE void load_prefixes(const ConvInputs *in, const Sequence *s, int64_t first,
                          Prefix<W> *prefixes) {
  const Tensor *state = &in->initial_state;
  const int width = (int)in->weight.shape[1];
  const int tokens = given(state) ? (int)min64(width - 1, s->length) : 0;
#pragma unroll
  for (int c = 0; c < COUNT; c++) prefixes[c] = {{}, {}, {}, width, tokens};
  if (tokens == 0) return;
#pragma unroll
  for (int c = 0; c < COUNT; c++) {
    Prefix<W> &prefix = prefixes[c];
    const int64_t d = min64(first + 32 * c, in->x.shape[2] - 1);
    const int64_t newest = offset_of(state, s->number, d, in->state_length - 1);
    const int64_t start = token_offset(&in->x, s, 0, d);
    const float bias = bias_at(&in->bias, d);
#pragma unroll
    for (int k = 0; k < W; k++) prefix.weights[k] = tap_weight(&in->weight, min(k, width - 1), d);
#pragma unroll
    for (int i = 0; i < W - 1; i++) {
      prefix.inputs[W - 2 - i] = load_float(state, newest - min(i, width - 2) * state->stride[2]);
      prefix.inputs[W - 1 + i] = load_float(&in->x, start + min(i, tokens - 1) * in->x.stride[1]);
    }
#pragma unroll
    for (int t = 0; t < W - 1; t++) {
      prefix.pre[t] = bias;
#pragma unroll
      for (int k = 0; k < W; k++) {
        if (k < width) prefix.pre[t] += prefix.weights[k] * prefix.inputs[W - 1 + t - k];
      }
    }
  }
}

}  // namespace conv
