// For CUDA code that gives a thread a few elements, found by its index in the grid.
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
