// The arithmetic per row, which the CPU and CUDA kernels share. loss.h has the formula.
#pragma once

#include <float.h>
#include <math.h>

#include "loss/loss.h"

#if defined(__cplusplus)
#include "cuda/vector.cuh"
#else
#include "core/floats.h"
#endif

// For the work on each logit.
#if defined(__cplusplus)
DEVICE float exponential(float x) { return fast_exp2(x * LOG2_E); }
DEVICE float logarithm(float x) { return fast_log2(x) * LN_2; }
#else
DEVICE float exponential(float x) { return vector_exp(x); }
DEVICE float logarithm(float x) { return logf(x); }
#endif

// For z - max as a factor of its own exponential, which is 0 long before it is -inf.
DEVICE float finite_gap(float gap) { return gap > -256 ? gap : -256; }

// A finite starting maximum keeps -inf logits from producing inf - inf.
DEVICE RowStatistics no_statistics(void) {
  const RowStatistics none = {-FLT_MAX, 0, 0, 0, 0, 0, -INFINITY, MAX_CLASSES, 0};
  return none;
}

DEVICE RowStatistics *statistics_of(const Loss *p, int64_t row) {
  return (RowStatistics *)p->statistics.data + row;
}

// An element of an fp32 [N] tensor, or the value of a 0-dimensional one.
DEVICE float per_row(const Tensor *t, int64_t row) {
  return ((const float *)t->data)[row * t->stride[0]];
}

DEVICE float per_row_or_one(const Tensor *t, int64_t row) { return given(t) ? per_row(t, row) : 1; }

// Without targets, it is no class and is not ignored.
DEVICE int64_t target_of(const Loss *p, int64_t row) {
  if (!given(&p->target)) return p->ignore_index == -1 ? -2 : -1;
  return load_index(&p->target, row * p->target.stride[0]);
}

DEVICE bool is_ignored_row(const ScaleRows *p, int64_t row) {
  return given(&p->target) && load_index(&p->target, row * p->target.stride[0]) == p->ignore_index;
}

DEVICE bool is_class(const Loss *p, int64_t target) { return target >= 0 && target < p->classes; }

// The target's column in this shard, or -1.
DEVICE int column_of(const Loss *p, int64_t target) {
  const bool here = target >= p->first_class && target - p->first_class < p->logits.shape[1];
  return here ? (int)(target - p->first_class) : -1;
}

// Whether the row's logits matter at all. l2warp acts on ignored rows too.
DEVICE bool is_live(const Loss *p, int64_t target) {
  return target != p->ignore_index || p->formula.l2warp != 0;
}

DEVICE float class_weight_of(const Loss *p, int64_t index) {
  const Tensor *weight = &p->class_weight;
  return given(weight) ? load_float(weight, index * weight->stride[0]) : 1.0F;
}

// NaN for a target that is no class, which then spreads to the row's loss and gradient.
DEVICE float target_weight(const Loss *p, int64_t target) {
  return is_class(p, target) ? class_weight_of(p, target) : NAN;
}

DEVICE float capped(const Formula *f, float scaled) {
  return f->cap * tanhf(scaled * f->inverse_cap);
}

DEVICE float transformed(const Formula *f, float logit) {
  return f->cap == 0 ? logit * f->scale : capped(f, logit * f->scale);
}

// The derivative of the cap, from its result.
DEVICE float cap_slope(const Formula *f, float z) {
  const float ratio = z * f->inverse_cap;
  return 1 - ratio * ratio;
}

// The same statistics relative to a maximum that is no lower.
DEVICE RowStatistics rebased(RowStatistics s, float max) {
  const float gap = s.max - max, factor = exponential(gap);
  s.moment = factor * (s.moment + finite_gap(gap) * s.sum);
  s.sum *= factor;
  s.max = max;
  return s;
}

// Of two parts of a row. Ties for the top go to the lower class.
DEVICE RowStatistics merged(RowStatistics a, RowStatistics b) {
  const float max = fmaxf(a.max, b.max);
  a = rebased(a, max), b = rebased(b, max);
  a.sum += b.sum;
  a.moment += b.moment;
  a.target += b.target;
  a.weighted += b.weighted;
  a.weights += b.weights;
  if (b.top > a.top || (b.top == a.top && b.top_class < a.top_class)) {
    a.top = b.top;
    a.top_class = b.top_class;
  }
  return a;
}

// Shards of unequal sizes have misnumbered their classes, so they give NaN.
DEVICE void merge_shards(const Loss *p, int64_t row) {
  const RowStatistics *first = (const RowStatistics *)p->shards.data + row;
  RowStatistics whole = *first;
  for (int64_t rank = 1; rank < p->shards.shape[0]; rank++) {
    const RowStatistics shard = first[rank * p->shards.shape[1]];
    whole = merged(whole, shard);
    if (shard.shard_size != whole.shard_size) whole.sum = NAN;
  }
  *statistics_of(p, row) = whole;
}

// What one row, or a set of rows, adds to a reduction.
typedef struct {
  float loss, z_loss, weight;
} Totals;

DEVICE Totals row_totals(const Loss *p, int64_t row) {
  Totals totals = {0, 0, 0};
  const int64_t target = target_of(p, row);
  if (target == p->ignore_index) return totals;
  const float weight = target_weight(p, target);
  totals.weight = is_class(p, target) ? weight : 1;
  if (!given(&p->statistics)) return totals;

  const Formula *f = &p->formula;
  const RowStatistics s = *statistics_of(p, row);
  const float log_sum = logf(s.sum), lse = s.max + log_sum;
  totals.loss = (1 - f->smoothing) * weight * ((s.max - s.target) + log_sum);
  if (f->smoothing != 0) {
    totals.loss += f->smoothing_per_class * (s.weights * lse - s.weighted);
  }
  if (f->lse_square_scale != 0) totals.z_loss = weight * f->lse_square_scale * lse * lse;
  totals.loss += totals.z_loss;
  return totals;
}

DEVICE bool has_loss_per_row(const Loss *p) { return p->loss.ndim == 1; }

DEVICE void store_losses(const Loss *p, int64_t row, Totals totals) {
  ((float *)p->loss.data)[row] = totals.loss;
  if (given(&p->z_loss)) ((float *)p->z_loss.data)[row] = totals.z_loss;
}

// Ends a reduction, given the sums over all rows.
DEVICE void store_totals(const Loss *p, Totals totals) {
  float count = p->mean ? totals.weight : 1, rows = (float)p->target.shape[0];
  if (given(&p->divisor)) count = rows = per_row(&p->divisor, 0);
  if (given(&p->factors)) {
    float *factors = (float *)p->factors.data;
    factors[0] = count == 0 ? 1 : 1 / count;
    factors[1] = rows == 0 ? 0 : p->formula.l2warp / rows;
    return;
  }
  if (p->empty_mean_is_zero && count == 0 && totals.loss == 0) count = 1;
  totals.loss /= count;
  totals.z_loss /= count;
  store_losses(p, 0, totals);
}

// dlogits_j = slope_j (softmax exp(z_j - max) - smooth w_j - hit [j = target]) + pull [j = top],
// where slope is the derivative of the cap.
typedef struct {
  float max, softmax, smooth, hit, pull;
  int target, top;  // columns, or -1
  bool ignored;     // only the last term remains, and the logits need not be read
} RowGradient;

// The part that needs no statistics. `softmax` and `pull` are left as factors for what follows.
DEVICE RowGradient begin_gradient(const Loss *p, int64_t row) {
  const Formula *f = &p->formula;
  const float *factors = (const float *)p->factors.data;
  const float incoming = per_row_or_one(&p->incoming, row);
  const int64_t target = target_of(p, row);
  RowGradient g = {0, 0, 0, 0, incoming * factors[1], -1, -1, target == p->ignore_index};
  const float outer = incoming * factors[0] * f->scale;
  if (g.ignored) return g;
  const float weighted = outer * target_weight(p, target);
  g.target = column_of(p, target);
  g.hit = weighted * (1 - f->smoothing);
  g.smooth = outer * f->smoothing_per_class;
  g.softmax = weighted * 2 * f->lse_square_scale;
  return g;
}

DEVICE RowGradient finish_gradient(const Loss *p, RowGradient g, RowStatistics s) {
  if (p->formula.l2warp != 0) {
    g.top = column_of(p, s.top_class);
    g.pull *= s.top;
  }
  if (g.ignored) return g;
  float mass = g.hit + g.smooth * s.weights;
  if (p->formula.lse_square_scale != 0) mass += g.softmax * (s.max + logf(s.sum));
  g.softmax = mass / s.sum;
  g.max = s.max;
  return g;
}

DEVICE RowGradient row_gradient(const Loss *p, int64_t row) {
  return finish_gradient(p, begin_gradient(p, row), *statistics_of(p, row));
}
