// The convolution one element at a time, for any width, strides and dtypes, on the CPU and in CUDA.
#pragma once

#include "conv/conv.h"
#include "core/sequences.h"
#ifdef __cplusplus
#include "cuda/vector.cuh"
#else
#include "core/floats.h"
#endif

// Positions within a sequence count from its start; -S to -1 are the slots of its initial state.
typedef struct {
  int64_t number, batch, start, length;
} Sequence;

DEVICE Sequence conv_sequence(const ConvInputs *in, int64_t number) {
  const Span span = sequence_span(&in->cu_seqlens, number, in->x.shape[1]);
  const Sequence s = {number, given(&in->cu_seqlens) ? 0 : number, span.start, span.length};
  return s;
}

// Where a [B, T, D] tensor keeps position t.
DEVICE int64_t token_offset(const Tensor *tensor, const Sequence *s, int64_t t, int64_t d) {
  return offset_of(tensor, s->batch, s->start + t, d);
}

DEVICE int64_t id_at(const ConvInputs *in, int64_t batch, int64_t t) {
  return load_index(&in->seq_idx, offset_of(&in->seq_idx, batch, t, 0));
}

// Whether tap k of position t counts. Tap 0 fails only for padding.
DEVICE bool tap_counts(const ConvInputs *in, const Sequence *s, int64_t t, int64_t k) {
  if (t < k) return given(&in->initial_state);
  if (!given(&in->seq_idx)) return true;
  const int64_t id = id_at(in, s->batch, t);
  return id >= 0 && id == id_at(in, s->batch, t - k);
}

DEVICE float input_at(const ConvInputs *in, const Sequence *s, int64_t t, int64_t d) {
  const Tensor *state = &in->initial_state;
  if (t >= 0) return load_float(&in->x, token_offset(&in->x, s, t, d));
  return given(state) ? load_float(state, offset_of(state, s->number, d, in->state_length + t)) : 0;
}

DEVICE float tap_weight(const Tensor *weight, int64_t k, int64_t d) {
  return load_float(weight, offset_of(weight, d, weight->shape[1] - 1 - k, 0));
}

DEVICE float bias_at(const Tensor *bias, int64_t d) {
  return given(bias) ? load_float(bias, d * bias->stride[0]) : 0;
}

DEVICE void write_final_state(const ConvForward *p, const Sequence *s, int64_t d) {
  const int64_t slots = p->in.state_length;
  for (int64_t slot = 0; slot < slots; slot++) {
    store_float(&p->final_state, offset_of(&p->final_state, s->number, d, slot),
                input_at(&p->in, s, s->length - slots + slot, d));
  }
}

// The slot of the final state that holds position t, or a negative number.
DEVICE int64_t final_slot(const ConvInputs *in, const Sequence *s, int64_t t) {
  return t - s->length + in->state_length;
}
