// The head of a sequence: its first W - 1 tokens, which read the initial state. The kernels that
// stream tokens leave them to a thread for each sequence and channel, which holds them in
// registers.
#pragma once

#include "conv/general.cuh"

// W bounds the width.
template <int W>
struct Head {
  float weights[W];           // by tap
  float inputs[2 * (W - 1)];  // position t is at W - 1 + t
  float pre[W - 1];
  int width, tokens;
};

// Without an initial state the head has no tokens.
template <int W>
DEVICE Head<W> load_head(const ConvInputs *in, const Sequence *s, int64_t d) {
  Head<W> head = {};
  head.width = (int)in->weight.shape[1];
  head.tokens = given(&in->initial_state) ? (int)min64(head.width - 1, s->length) : 0;
  if (head.tokens == 0) return head;
  const float bias = bias_at(&in->bias, d);
#pragma unroll
  for (int k = 0; k < W; k++) head.weights[k] = k < head.width ? tap_weight(&in->weight, k, d) : 0;
#pragma unroll
  for (int t = 1 - W; t < W - 1; t++) {
    if (t > -head.width && t < head.tokens) head.inputs[W - 1 + t] = input_at(in, s, t, d);
  }
#pragma unroll
  for (int t = 0; t < W - 1; t++) {
    head.pre[t] = bias;
#pragma unroll
    for (int k = 0; k < W; k++) {
      if (k < head.width) head.pre[t] += head.weights[k] * head.inputs[W - 1 + t - k];
    }
  }
  return head;
}
