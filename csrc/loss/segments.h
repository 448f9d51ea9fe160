// How the CPU kernels read rows: in segments that stay in a thread's first-level cache.
#pragma once

#include "core/threads.h"
#include "loss/formula.h"

#define SEGMENT 1024
#define BUFFER_FLOATS (INT64_C(2) * SEGMENT)
#define WORK_PER_LOGIT 16

typedef struct {
  int64_t row, column, count;
} Segment;

static inline Segment segment_at(const Tensor *t, int64_t row, int64_t column) {
  return (Segment){row, column, min64(SEGMENT, t->shape[1] - column)};
}

static inline void load_segment(const Tensor *t, Segment at, float *to) {
  load_floats(t, offset_of(t, at.row, at.column, 0), t->stride[1], at.count, to);
}

static inline void store_segment(const Tensor *t, Segment at, const float *from) {
  store_floats(t, offset_of(t, at.row, at.column, 0), t->stride[1], at.count, from);
}

static inline void transform(const Formula *f, float *z, int64_t count) {
  if (f->scale != 1) scale_floats(z, count, f->scale);
  if (f->cap == 0) return;
  for (int64_t i = 0; i < count; i++) z[i] = capped(f, z[i]);
}

static inline Status over_rows(const Tensor *logits, RangeBody body, const void *context) {
  return parallel_for(logits->shape[0], logits->shape[1] * WORK_PER_LOGIT, BUFFER_FLOATS, body,
                      context);
}
