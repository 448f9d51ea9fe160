// The *prefix* of a sequence: its first W - 1 tokens, which read the initial state. The kernels
// that stream tokens leave them to a thread for each sequence and channel, which holds them in
// registers.
#pragma once

#include "conv/kernels.cuh"

namespace conv {

// W bounds the width.
template <int W>
struct Prefix {
  float weights[W];           // by tap
  float inputs[2 * (W - 1)];  // position t is at W - 1 + t
  float pre[W - 1];
  int width, tokens;
};

// Without an initial state the prefix has no tokens.
template <int W>
DEVICE Prefix<W> load_prefix(const ConvInputs *in, const Sequence *s, int64_t d) {
  Prefix<W> prefix = {};
  prefix.width = (int)in->weight.shape[1];
  prefix.tokens = given(&in->initial_state) ? (int)min64(prefix.width - 1, s->length) : 0;
  if (prefix.tokens == 0) return prefix;
  const float bias = bias_at(&in->bias, d);
#pragma unroll
  for (int k = 0; k < W; k++)
    prefix.weights[k] = k < prefix.width ? tap_weight(&in->weight, k, d) : 0;
#pragma unroll
  for (int t = 1 - W; t < W - 1; t++) {
    if (t > -prefix.width && t < prefix.tokens) prefix.inputs[W - 1 + t] = input_at(in, s, t, d);
  }
#pragma unroll
  for (int t = 0; t < W - 1; t++) {
    prefix.pre[t] = bias;
#pragma unroll
    for (int k = 0; k < W; k++) {
      if (k < prefix.width) prefix.pre[t] += prefix.weights[k] * prefix.inputs[W - 1 + t - k];
    }
  }
  return prefix;
}

}  // namespace conv
