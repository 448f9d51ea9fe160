// The decoding step for one channel of one sequence, on the CPU and in CUDA. It reads the state for
// all the new tokens before it writes any of it.
#pragma once

#include "conv/activation.h"
#include "conv/element.h"

typedef struct {
  int64_t sequence, channel;
  int64_t state;  // the offset of slot 0
  int64_t next;   // the slot after the newest token, modulo S
} Step;

DEVICE float new_token(const ConvUpdate *p, const Step *step, int64_t t) {
  return load_float(&p->x, offset_of(&p->x, step->sequence, t, step->channel));
}

DEVICE int64_t slot_offset(const ConvUpdate *p, const Step *step, int64_t slot) {
  return step->state + slot * p->state.stride[2];
}

DEVICE float step_output(const ConvUpdate *p, const Step *step, int64_t t) {
  float sum = bias_at(&p->bias, step->channel);
  for (int64_t k = 0; k < p->weight.shape[1]; k++) {
    int64_t slot = step->next + t - k;
    if (slot < 0) slot += p->state.shape[2];
    const float x =
        t >= k ? new_token(p, step, t - k) : load_float(&p->state, slot_offset(p, step, slot));
    sum += tap_weight(&p->weight, k, step->channel) * x;
  }
  if (p->silu) sum = silu(sum);
  if (!given(&p->residual)) return sum;
  return sum + load_float(&p->residual, offset_of(&p->residual, step->sequence, t, step->channel));
}

DEVICE void append_to_ring(const ConvUpdate *p, const Step *step) {
  int64_t slot = step->next;
  for (int64_t t = 0; t < p->x.shape[1]; t++) {
    store_float(&p->state, slot_offset(p, step, slot), new_token(p, step, t));
    if (++slot == p->state.shape[2]) slot = 0;
  }
}

DEVICE void shift_state(const ConvUpdate *p, const Step *step) {
  const int64_t slots = p->state.shape[2];
  for (int64_t slot = 0, from = p->x.shape[1]; slot < slots; slot++, from++) {
    const float x = from < slots ? load_float(&p->state, slot_offset(p, step, from))
                                 : new_token(p, step, from - slots);
    store_float(&p->state, slot_offset(p, step, slot), x);
  }
}

// The pool's row for sequence n, or -1 if it has none.
DEVICE int64_t state_row(const ConvUpdate *p, int64_t n) {
  const Tensor *indices = &p->state_indices;
  const int64_t row = given(indices) ? load_index(indices, n * indices->stride[0]) : n;
  return row >= 0 && row < p->state.shape[0] ? row : -1;
}

DEVICE void step_channel(const ConvUpdate *p, int64_t n, int64_t d) {
  const int64_t row = state_row(p, n);
  const uint64_t slots = (uint64_t)p->state.shape[2];
  const bool ring = given(&p->positions) && slots > 0;
  Step step = {n, d, offset_of(&p->state, row, d, 0), 0};
  if (ring)
    step.next = (int64_t)((uint64_t)load_index(&p->positions, n * p->positions.stride[0]) % slots);
  for (int64_t t = 0; t < p->x.shape[1]; t++)
    store_float(&p->y, offset_of(&p->y, n, t, d), row < 0 ? 0 : step_output(p, &step, t));
  if (row < 0) return;
  if (ring) {
    append_to_ring(p, &step);
  } else {
    shift_state(p, &step);
  }
}
