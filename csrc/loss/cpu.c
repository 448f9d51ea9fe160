// The losses on the CPU. A thread takes whole rows, in pieces that stay in its first-level cache.
#include "core/threads.h"
#include "loss/formula.h"

#define PIECE 1024
#define BUFFER_FLOATS (INT64_C(2) * PIECE)
#define WORK_PER_LOGIT 16
#define ROWS_PER_SUM 64

typedef struct {
  int64_t row, column, count;
} Piece;

static Piece piece_at(const Tensor *t, int64_t row, int64_t column) {
  return (Piece){row, column, min64(PIECE, t->shape[1] - column)};
}

static void load_piece(const Tensor *t, Piece at, float *to) {
  load_floats(t, offset_of(t, at.row, at.column, 0), t->stride[1], at.count, to);
}

static void store_piece(const Tensor *t, Piece at, const float *from) {
  store_floats(t, offset_of(t, at.row, at.column, 0), t->stride[1], at.count, from);
}

static bool holds(Piece at, int64_t column) {
  return column >= at.column && column < at.column + at.count;
}

static void load_class_weights(const Loss *p, Piece at, float *to) {
  const Tensor *weight = &p->class_weight;
  if (given(weight)) {
    const int64_t step = weight->stride[0];
    load_floats(weight, (p->first_class + at.column) * step, step, at.count, to);
  } else {
    fill_floats(to, at.count, 1);
  }
}

VECTORISED static void multiply(float *x, int64_t count, float factor) {
  for (int64_t i = 0; i < count; i++) x[i] *= factor;
}

static void transform(const Formula *f, float *z, int64_t count) {
  if (f->scale != 1) multiply(z, count, f->scale);
  if (f->cap == 0) return;
  for (int64_t i = 0; i < count; i++) z[i] = capped(f, z[i]);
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

static RowStatistics scan_piece(const Loss *p, Piece at, int target, float *buffer) {
  float *z = buffer, *weights = buffer + PIECE;
  RowStatistics s = no_statistics();
  load_piece(&p->logits, at, z);
  for (int64_t i = 0; p->formula.l2warp != 0 && i < at.count; i++) {
    if (z[i] > s.top) {
      s.top = z[i];
      s.top_class = (int32_t)(p->first_class + at.column + i);
    }
  }
  transform(&p->formula, z, at.count);
  sum_exponentials(z, at.count, &s);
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
static RowStatistics scan_pieces(const Loss *p, int64_t row, int64_t first, int64_t count,
                                 float *buffer) {
  if (count == 0) return no_statistics();
  if (count == 1) {
    const int target = column_of(p, target_of(p, row));
    return scan_piece(p, piece_at(&p->logits, row, first * PIECE), target, buffer);
  }
  const RowStatistics left = scan_pieces(p, row, first, count / 2, buffer);
  return merged(left, scan_pieces(p, row, first + count / 2, count - count / 2, buffer));
}

static void scan_rows(const void *context, int64_t begin, int64_t end, float *buffer) {
  const Loss *p = context;
  const int64_t width = p->logits.shape[1];
  for (int64_t row = begin; row < end; row++) {
    const int64_t pieces = is_live(p, target_of(p, row)) ? ceil_div(width, PIECE) : 0;
    RowStatistics s = scan_pieces(p, row, 0, pieces, buffer);
    s.shard_size = (int32_t)width;
    *statistics_of(p, row) = s;
  }
}

// Leaves the result in `z`.
VECTORISED static void differentiate(const Loss *p, const RowGradient *g, Piece at, float *z,
                                     float *subtracted) {
  load_piece(&p->logits, at, z);
  transform(&p->formula, z, at.count);
  if (p->formula.smoothing != 0) {
    load_class_weights(p, at, subtracted);
    multiply(subtracted, at.count, g->smooth);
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
    for (int64_t column = 0; column < p->logits.shape[1]; column += PIECE) {
      const Piece at = piece_at(&p->logits, row, column);
      if (g.ignored) {
        fill_floats(buffer, at.count, 0);
      } else {
        differentiate(p, &g, at, buffer, buffer + PIECE);
      }
      if (holds(at, g.top)) buffer[g.top - column] += g.pull;
      store_piece(&p->dlogits, at, buffer);
    }
  }
}

static void scale_rows(const void *context, int64_t begin, int64_t end, float *buffer) {
  const ScaleRows *p = context;
  for (int64_t row = begin; row < end; row++) {
    for (int64_t column = 0; column < p->x.shape[1]; column += PIECE) {
      const Piece at = piece_at(&p->x, row, column);
      load_piece(&p->x, at, buffer);
      multiply(buffer, at.count, per_row_or_one(&p->factor, row));
      if (is_ignored_row(p, row)) fill_floats(buffer, at.count, 0);
      store_piece(&p->out, at, buffer);
    }
  }
}

// Rows are summed in groups first, which keeps the rounding errors of a long sum small.
VECTORISED static void sum_pieces(const void *context, int64_t begin, int64_t end, float *buffer) {
  const ScaleRows *p = context;
  const int64_t rows = p->x.shape[0];
  float *sums = buffer + PIECE;
  for (int64_t piece = begin; piece < end; piece++) {
    Piece at = piece_at(&p->x, 0, piece * PIECE);
    for (int64_t group = 0; group < rows; group += ROWS_PER_SUM) {
      fill_floats(sums, at.count, 0);
      for (at.row = group; at.row < min64(group + ROWS_PER_SUM, rows); at.row++) {
        load_piece(&p->x, at, buffer);
        add_scaled(sums, per_row_or_one(&p->factor, at.row), buffer, at.count);
      }
      add_scaled((float *)p->out.data + at.column, 1, sums, at.count);
    }
  }
}

static Status over_rows(const Loss *p, RangeBody body) {
  const int64_t *shape = p->logits.shape;
  return parallel_for(shape[0], shape[1] * WORK_PER_LOGIT, BUFFER_FLOATS, body, p);
}

Status loss_scan_cpu(const Loss *p) { return over_rows(p, scan_rows); }

Status loss_gradient_cpu(const Loss *p) { return over_rows(p, gradient_rows); }

Status loss_scale_rows_cpu(const ScaleRows *p) {
  return parallel_for(p->x.shape[0], p->x.shape[1], PIECE, scale_rows, p);
}

Status loss_sum_rows_cpu(const ScaleRows *p) {
  const int64_t *shape = p->x.shape;
  return parallel_for(ceil_div(shape[1], PIECE), shape[0] * PIECE, BUFFER_FLOATS, sum_pieces, p);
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
