// The arithmetic of linear.h, which the CPU and CUDA kernels share.
#pragma once

#include "loss/formula.h"
#include "loss/linear.h"

DEVICE Coefficients *coefficients_of(const Linear *p, int64_t row) {
  return (Coefficients *)p->coefficients.data + row;
}

// Such a row's gradient is zero even if its logits are NaN.
DEVICE bool vanishes(Coefficients c) { return c.softmax == 0 && c.entropy == 0 && c.smooth == 0; }

// dlogits_j, where `hit` is the sum over the targets that are j.
DEVICE float logit_gradient(const Formula *f, Coefficients c, float z, float hit) {
  const float gap = z - c.max;
  const float d = exponential(gap) * (c.softmax + c.entropy * finite_gap(gap)) - (c.smooth + hit);
  const float slope = cap_slope(f, z);  // NaN for a class that is masked with -inf
  return d * (slope > 0 ? slope : 0);
}

// The column of a row's target among this call's classes, or -1.
DEVICE int target_column(const Linear *p, int64_t row, int64_t index) {
  const int64_t target = load_index(&p->targets, offset_of(&p->targets, row, index, 0));
  const int64_t first = p->loss.first_class;
  const bool here = target != p->loss.ignore_index && target >= first && target - first < p->width;
  return here ? (int)(target - first) : -1;
}

DEVICE float *float_at(const Tensor *t, int64_t row, int64_t column) {
  return (float *)t->data + offset_of(t, row, column, 0);
}

DEVICE Coefficients loss_coefficients(RowGradient g) {
  const Coefficients c = {g.max, g.softmax, 0, g.smooth};
  return c;
}

// A target's entry is written anew, because its two terms must cancel before they are rounded.
DEVICE void store_hit(const Linear *p, int64_t row, int64_t index, int column) {
  float hit = 0;
  for (int64_t other = 0; other < p->targets.shape[1]; other++) {
    if (target_column(p, row, other) != column) continue;
    if (other < index) return;
    hit += *float_at(&p->hits, row, other);
  }
  const float z = *float_at(&p->picked, row, index);
  const float d = logit_gradient(&p->loss.formula, *coefficients_of(p, row), z, hit);
  store_float(&p->loss.dlogits, offset_of(&p->loss.dlogits, row, column, 0), d);
}

// Turns a row's shift into the factor that makes a gradient of its exponentials.
DEVICE void scale_exponentials(const Linear *p, int64_t row, int column) {
  const RowGradient g = row_gradient(&p->loss, row);
  float *place = float_at(&p->row_scales, row, 0);
  // The z-loss can cancel the softmax's term, but the target's needs a factor all the same.
  const float softmax = g.softmax == 0 ? g.hit * 0x1p-40F : g.softmax;
  const float scale = g.ignored ? 0 : softmax * expf(*place - g.max);
  *place = scale;
  if (column < 0 || scale == 0) return;
  const float z = *float_at(&p->picked, row, 0);
  const float d = logit_gradient(&p->loss.formula, loss_coefficients(g), z, g.hit);
  store_float(&p->loss.dlogits, offset_of(&p->loss.dlogits, row, column, 0), d / scale);
}

DEVICE void visit_target(const Linear *p, TargetStep step, int64_t row, int64_t index) {
  const int column = target_column(p, row, index);
  if (step == COEFFICIENTS) {
    const RowGradient g = row_gradient(&p->loss, row);
    *coefficients_of(p, row) = loss_coefficients(g);
    *float_at(&p->hits, row, 0) = g.hit;
  } else if (step == HIT_EXPONENTIALS) {
    scale_exponentials(p, row, column);
  } else if (step == HIT && column >= 0) {
    store_hit(p, row, index, column);
  } else if (step == PICK && column >= 0) {
    *float_at(&p->picked, row, index) =
        transformed(&p->loss.formula, *float_at(&p->loss.logits, row, column));
  }
}
