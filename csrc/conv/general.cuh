// What the CUDA kernels need to give a thread one element, found by its index in the grid.
#pragma once

#include "conv/activation.h"
#include "conv/element.h"
#include "cuda/launch.cuh"

DEVICE int64_t thread_index(int64_t first_block = 0) {
  return (blockIdx.x - first_block) * blockDim.x + threadIdx.x;
}

// Takes the fastest-moving coordinate off `index`.
DEVICE int64_t split_off(int64_t *index, int64_t size) {
  const int64_t rest = *index / size, coordinate = *index - rest * size;
  *index = rest;
  return coordinate;
}

struct Element {
  Sequence sequence;
  int64_t t, d;
  bool live;  // neither padding nor past the last offset
};

// Element `index` of [B, T, D].
DEVICE Element locate_element(const ConvInputs *in, int64_t index) {
  const int64_t rows = in->x.shape[1];
  const int64_t d = split_off(&index, in->x.shape[2]), row = split_off(&index, rows);
  const int64_t n = given(&in->cu_seqlens) ? sequence_of_row(&in->cu_seqlens, row, rows) : index;
  if (n == conv_sequence_count(in)) return {{}, row, d, false};
  const Sequence s = conv_sequence(in, n);
  if (row < s.start) return {{}, row, d, false};
  return {s, row - s.start, d, tap_counts(in, &s, row - s.start, 0)};
}

DEVICE float pre_activation(const ConvInputs *in, const Sequence *s, int64_t t, int64_t d) {
  float sum = bias_at(&in->bias, d);
#pragma unroll 1
  for (int64_t k = 0; k < in->weight.shape[1]; k++) {
    if (tap_counts(in, s, t, k)) sum += tap_weight(&in->weight, k, d) * input_at(in, s, t - k, d);
  }
  return sum;
}

DEVICE float output_at(const ConvForward *p, const Sequence *s, int64_t t, int64_t d) {
  const float pre = pre_activation(&p->in, s, t, d), y = p->in.silu ? silu(pre) : pre;
  return given(&p->residual) ? y + load_float(&p->residual, token_offset(&p->residual, s, t, d))
                             : y;
}

// The threads that write_sequence_ends needs.
static inline int64_t sequence_end_count(const ConvForward *p, int64_t head) {
  return conv_sequence_count(&p->in) * (head + given(&p->final_state)) * p->in.x.shape[2];
}

// For each sequence and channel: an output for each of the first `head` tokens, and the final
// state.
DEVICE void write_sequence_ends(const ConvForward *p, int64_t head, int64_t index) {
  const int64_t d = split_off(&index, p->in.x.shape[2]);
  const int64_t t = split_off(&index, head + given(&p->final_state));
  if (index >= conv_sequence_count(&p->in)) return;
  const Sequence s = conv_sequence(&p->in, index);
  if (t == head) {
    write_final_state(p, &s, d);
  } else if (t < s.length) {
    store_float(&p->y, token_offset(&p->y, &s, t, d), output_at(p, &s, t, d));
  }
}
