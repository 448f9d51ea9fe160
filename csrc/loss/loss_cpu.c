// The losses on the CPU. A thread takes whole rows.
#include "loss/segments.h"

#define ROWS_PER_SUM 64

static bool holds(Segment at, int64_t column) {
  return column >= at.column && column < at.column + at.count;
}

static void load_class_weights(const Loss *p, Segment at, float *to) {
  const Tensor *weight = &p->class_weight;
  if (given(weight)) {
    const int64_t step = weight->stride[0];
    load_floats(weight, (p->first_class + at.column) * step, step, at.count, to);
  } else {
    fill_floats(to, at.count, 1);
  }
}

VECTORISED static void sum_exponentials(const float *z, int64_t count, RowStatistics *s) {
  float max = s->max;
  double sum = 0;  // in fp32 the error would depend on the width of the compiler's vectors
#pragma omp simd reduction(max : max)
  for (int64_t i = 0; i < count; i++) max = z[i] > max ? z[i] : max;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; i++) sum += vector_exp(z[i] - max);
  s->max = max;
  s->sum = (float)sum;
}

VECTORISED static float moment_about(const float *z, int64_t count, float max) {
  double moment = 0;
#pragma omp simd reduction(+ : moment)
  for (int64_t i = 0; i < count; i++) moment += vector_exp(z[i] - max) * finite_gap(z[i] - max);
  return (float)moment;
}

static void find_top(const Loss *p, Segment at, const float *z, RowStatistics *s) {
  for (int64_t i = 0; i < at.count; i++) {
    if (z[i] > s->top) {
      s->top = z[i];
      s->top_class = (int32_t)(p->first_class + at.column + i);
    }
  }
}

static RowStatistics scan_segment(const Loss *p, Segment at, int target, float *buffer) {
  float *z = buffer, *weights = buffer + SEGMENT;
  RowStatistics s = no_statistics();
  load_segment(&p->logits, at, z);
  if (p->formula.l2warp != 0) find_top(p, at, z, &s);
  transform(&p->formula, z, at.count);
  sum_exponentials(z, at.count, &s);
  if (p->entropy) {
    find_top(p, at, z, &s);
    s.moment = moment_about(z, at.count, s.max);
  }
  if (holds(at, target)) s.target = z[target - at.column];
  if (p->formula.smoothing != 0) {
    load_class_weights(p, at, weights);
    s.weighted = dot(weights, z, at.count);
    fill_floats(z, at.count, 1);
    s.weights = dot(weights, z, at.count);
  }
  return s;
}

// By halves, so that rounding errors grow with the logarithm of the row's length.
// NOLINTNEXTLINE(misc-no-recursion)
static RowStatistics scan_segments(const Loss *p, int64_t row, int64_t first, int64_t count,
                                   float *buffer) {
  if (count == 0) return no_statistics();
  if (count == 1) {
    const int target = column_of(p, target_of(p, row));
    return scan_segment(p, segment_at(&p->logits, row, first * SEGMENT), target, buffer);
  }
  const RowStatistics left = scan_segments(p, row, first, count / 2, buffer);
  return merged(left, scan_segments(p, row, first + count / 2, count - count / 2, buffer));
}

static void scan_rows(const void *context, int64_t begin, int64_t end, float *buffer) {
  const Loss *p = context;
  const int64_t width = p->logits.shape[1];
  for (int64_t row = begin; row < end; row++) {
    const int64_t segments = is_live(p, target_of(p, row)) ? ceil_div(width, SEGMENT) : 0;
    RowStatistics s = scan_segments(p, row, 0, segments, buffer);
    s.shard_size = (int32_t)width;
    *statistics_of(p, row) = s;
  }
}

// Leaves the result in `z`.
VECTORISED static void differentiate(const Loss *p, const RowGradient *g, Segment at, float *z,
                                     float *subtracted) {
  load_segment(&p->logits, at, z);
  transform(&p->formula, z, at.count);
  if (p->formula.smoothing != 0) {
    load_class_weights(p, at, subtracted);
    scale_floats(subtracted, at.count, g->smooth);
  } else {
    fill_floats(subtracted, at.count, 0);
  }
  if (holds(at, g->target)) subtracted[g->target - at.column] += g->hit;
  const Formula f = p->formula;
  const float softmax = g->softmax, max = g->max;
  const bool has_cap = f.cap != 0;
#pragma omp simd
  for (int64_t i = 0; i < at.count; i++) {
    const float slope = cap_slope(&f, z[i]);
    z[i] = (softmax * vector_exp(z[i] - max) - subtracted[i]) * (has_cap ? slope : 1);
  }
}

static void gradient_rows(const void *context, int64_t begin, int64_t end, float *buffer) {
  const Loss *p = context;
  for (int64_t row = begin; row < end; row++) {
    const RowGradient g = row_gradient(p, row);
    for (int64_t column = 0; column < p->logits.shape[1]; column += SEGMENT) {
      const Segment at = segment_at(&p->logits, row, column);
      if (g.ignored) {
        fill_floats(buffer, at.count, 0);
      } else {
        differentiate(p, &g, at, buffer, buffer + SEGMENT);
      }
      if (holds(at, g.top)) buffer[g.top - column] += g.pull;
      store_segment(&p->dlogits, at, buffer);
    }
  }
}

VECTORISED static void scale_rows(const void *context, int64_t begin, int64_t end, float *buffer) {
  const ScaleRows *p = context;
  for (int64_t row = begin; row < end; row++) {
    for (int64_t column = 0; column < p->x.shape[1]; column += SEGMENT) {
      const Segment at = segment_at(&p->x, row, column);
      load_segment(&p->x, at, buffer);
      scale_floats(buffer, at.count, per_row_or_one(&p->factor, row));
      if (is_ignored_row(p, row)) fill_floats(buffer, at.count, 0);
      store_segment(&p->out, at, buffer);
    }
  }
}

// Rows are summed in groups first, which keeps the rounding errors of a long sum small.
VECTORISED static void sum_segments(const void *context, int64_t begin, int64_t end,
                                    float *buffer) {
  const ScaleRows *p = context;
  const int64_t rows = p->x.shape[0];
  float *sums = buffer + SEGMENT;
  for (int64_t segment = begin; segment < end; segment++) {
    Segment at = segment_at(&p->x, 0, segment * SEGMENT);
    for (int64_t group = 0; group < rows; group += ROWS_PER_SUM) {
      fill_floats(sums, at.count, 0);
      for (at.row = group; at.row < min64(group + ROWS_PER_SUM, rows); at.row++) {
        load_segment(&p->x, at, buffer);
        add_scaled(sums, per_row_or_one(&p->factor, at.row), buffer, at.count);
      }
      add_scaled((float *)p->out.data + at.column, 1, sums, at.count);
    }
  }
}

Status loss_scan_cpu(const Loss *p) { return over_rows(&p->logits, scan_rows, p); }

Status loss_gradient_cpu(const Loss *p) { return over_rows(&p->logits, gradient_rows, p); }

Status loss_scale_rows_cpu(const ScaleRows *p) {
  return parallel_for(p->x.shape[0], p->x.shape[1], SEGMENT, scale_rows, p);
}

Status loss_sum_rows_cpu(const ScaleRows *p) {
  const int64_t *shape = p->x.shape;
  return parallel_for(ceil_div(shape[1], SEGMENT), shape[0] * SEGMENT, BUFFER_FLOATS, sum_segments,
                      p);
}

Status loss_merge_cpu(const Loss *p) {
  for (int64_t row = 0; row < p->statistics.shape[0]; row++) merge_shards(p, row);
  return OK;
}

Status loss_totals_cpu(const Loss *p) {
  double loss = 0, z_loss = 0, weight = 0;
  for (int64_t row = 0; row < p->target.shape[0]; row++) {
    const Totals totals = row_totals(p, row);
    if (has_loss_per_row(p)) store_losses(p, row, totals);
    loss += totals.loss;
    z_loss += totals.z_loss;
    weight += totals.weight;
  }
  if (!has_loss_per_row(p)) store_totals(p, (Totals){(float)loss, (float)z_loss, (float)weight});
  return OK;
}
