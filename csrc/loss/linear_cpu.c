// The steps of linear.h on the CPU, from fp32 logits.
#include "loss/linear_formula.h"
#include "loss/segments.h"

Status linear_targets_cpu(const Linear *p, TargetStep step) {
  for (int64_t row = 0; row < p->rows; row++) {
    for (int64_t index = 0; index < p->targets.shape[1]; index++) visit_target(p, step, row, index);
  }
  return OK;
}

VECTORISED static void gradient_rows(const void *context, int64_t begin, int64_t end, float *z) {
  const Linear *p = context;
  const Formula f = p->loss.formula;
  for (int64_t row = begin; row < end; row++) {
    const Coefficients c = *coefficients_of(p, row);
    for (int64_t column = 0; column < p->width; column += SEGMENT) {
      const Segment at = segment_at(&p->loss.logits, row, column);
      load_segment(&p->loss.logits, at, z);
      transform(&f, z, at.count);
#pragma omp simd
      for (int64_t i = 0; i < at.count; i++) z[i] = logit_gradient(&f, c, z[i], 0);
      if (vanishes(c)) fill_floats(z, at.count, 0);
      store_segment(&p->loss.dlogits, at, z);
    }
  }
}

Status linear_gradient_cpu(const Linear *p) { return over_rows(&p->loss.logits, gradient_rows, p); }
