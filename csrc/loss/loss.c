// The checks of each step.
#include "loss/loss.h"

#include <inttypes.h>
#include <math.h>

#include "core/check.h"

static Status check_finite(const char *name, double value) {
  REQUIRE(isfinite((float)value), "%s must be finite in float32, got %g", name, value);
  return OK;
}

static Status set_formula(Loss *p) {
  REQUIRE(p->label_smoothing >= 0 && p->label_smoothing <= 1,
          "label_smoothing must be between 0 and 1, got %g", p->label_smoothing);
  TRY(check_finite("logit_scale", p->logit_scale));
  TRY(check_finite("lse_square_scale", p->lse_square_scale));
  TRY(check_finite("l2warp", p->l2warp));
  const float cap = (float)p->logit_softcapping;
  REQUIRE(p->logit_softcapping == 0 || (cap > 0 && isnormal(cap)),
          "logit_softcapping must be positive and finite in float32, got %g", p->logit_softcapping);
  p->formula =
      (Formula){.smoothing = (float)p->label_smoothing,
                .smoothing_per_class = (float)(p->label_smoothing / (double)max64(p->classes, 1)),
                .scale = (float)p->logit_scale,
                .cap = cap,
                .inverse_cap = cap == 0 ? 0 : 1 / cap,
                .lse_square_scale = (float)p->lse_square_scale,
                .l2warp = (float)p->l2warp};
  return OK;
}

static Status inspect_targets(const Tensor *target, const void *context) {
  const Loss *p = context;
  const int64_t per_row = target->ndim == 2 ? target->shape[1] : 1;
  for (int64_t i = 0; i < element_count(target); i++) {
    const int64_t value = load_index(target, offset_of(target, i / per_row, i % per_row, 0));
    REQUIRE(value == p->ignore_index || (value >= 0 && value < p->classes),
            "target must be a class in [0, %" PRId64 ") or ignore_index (%" PRId64
            "), got %" PRId64,
            p->classes, p->ignore_index, value);
  }
  return OK;
}

Status loss_check_targets(const Loss *p, const Tensor *targets, const Call *call) {
  return check_values(call, targets, inspect_targets, p);
}

static Status check_options(Loss *p) {
  TRY(check_dtype(&p->target, INDEX_DTYPES));
  TRY(CHECK_SHAPE(&p->target, "[N]", ANY_SIZE));
  REQUIRE(p->classes >= 0 && p->classes <= MAX_CLASSES,
          "the number of classes must be at most %d, got %" PRId64, MAX_CLASSES, p->classes);
  TRY(check_dtype(&p->class_weight, FLOAT_DTYPES));
  TRY(CHECK_SHAPE(&p->class_weight, "[classes]", p->classes));
  return set_formula(p);
}

static Status check_dense_floats(const Tensor *t) {
  TRY(check_dtype(t, DTYPE_BIT(F32)));
  return check_contiguous(t);
}

static Status check_scalar_or_per_row(const Tensor *t, int64_t rows) {
  TRY(check_dtype(t, DTYPE_BIT(F32)));
  return t->ndim == 0 ? OK : CHECK_SHAPE(t, "[N]", rows);
}

static Status check_statistics(const Loss *p, int64_t rows) {
  TRY(check_dense_floats(&p->statistics));
  return CHECK_SHAPE(&p->statistics, "[N, 9]", rows, STATISTICS_FLOATS);
}

static Status check_factors(const Loss *p) {
  TRY(check_dense_floats(&p->factors));
  return CHECK_SHAPE(&p->factors, "[2]", 2);
}

Status loss_check_rows(Loss *p, int64_t rows, int64_t width) {
  TRY(check_options(p));
  TRY(CHECK_SHAPE(&p->target, "[N]", rows));
  REQUIRE(p->first_class >= 0 && p->first_class <= p->classes - width,
          "logits must lie within the %" PRId64 " classes, got %" PRId64 " from class %" PRId64,
          p->classes, width, p->first_class);
  TRY(check_scalar_or_per_row(&p->incoming, rows));
  TRY(check_factors(p));
  return check_statistics(p, rows);
}

static Status check_rows(Loss *p) {
  TRY(check_dtype(&p->logits, FLOAT_DTYPES));
  TRY(CHECK_SHAPE(&p->logits, "[N, V]", ANY_SIZE, ANY_SIZE));
  return loss_check_rows(p, p->logits.shape[0], p->logits.shape[1]);
}

static Status check_gradient(Loss *p) {
  TRY(check_rows(p));
  TRY(check_like(&p->dlogits, &p->logits));
  TRY(check_writable(&p->dlogits));
  TRY(check_dense_floats(&p->column_sums));
  return CHECK_SHAPE(&p->column_sums, "[V]", p->logits.shape[1]);
}

static Status check_totals(Loss *p) {
  TRY(check_options(p));
  TRY(check_dtype(&p->divisor, DTYPE_BIT(F32)));
  return check_shape(&p->divisor, "[]", 0, NULL);
}

Status loss_scan(Loss *p, const Call *call) {
  TRY(check_rows(p));
  TRY(loss_check_targets(p, &p->target, call));
  TRY(ON_PATH(loss_scan, p, call));
  return given(&p->loss) ? loss_reduce(p, call) : OK;
}

static Status write_gradient(const Loss *p, const Call *call) {
  TRY(ON_PATH(loss_gradient, p, call));
  const ScaleRows sum = {.out = p->column_sums, .x = p->dlogits};
  return given(&p->column_sums) ? ON_PATH(loss_sum_rows, &sum, call) : OK;
}

Status loss_gradient(Loss *p, const Call *call) {
  TRY(check_gradient(p));
  return write_gradient(p, call);
}

Status loss_scan_gradient(Loss *p, const Call *call) {
  p->dlogits = p->logits;
  TRY(check_gradient(p));
  TRY(loss_check_targets(p, &p->target, call));
  bool served = false;
  if (call->path != PATH_CPU) TRY(ON_CUDA(loss_scan_gradient_cuda(p, call, &served)));
  if (served) return OK;
  TRY(ON_PATH(loss_scan, p, call));
  return write_gradient(p, call);
}

static Status inspect_shards(const Tensor *shards, const void *context) {
  (void)context;
  const RowStatistics *rows = shards->data;
  for (int64_t rank = 1; rank < shards->shape[0]; rank++) {
    const int size = rows[rank * shards->shape[1]].shard_size;
    REQUIRE(size == rows->shard_size,
            "the ranks of process_group must hold equally many classes, got %d on rank 0 and %d "
            "on rank %" PRId64,
            rows->shard_size, size, rank);
  }
  return OK;
}

Status loss_merge(Loss *p, const Call *call) {
  TRY(check_dense_floats(&p->shards));
  TRY(CHECK_SHAPE(&p->shards, "[ranks, N, 9]", ANY_SIZE, ANY_SIZE, STATISTICS_FLOATS));
  REQUIRE(p->shards.shape[0] > 0, "shards must hold at least one rank, got none");
  TRY(check_statistics(p, p->shards.shape[1]));
  TRY(check_values(call, &p->shards, inspect_shards, NULL));
  return ON_PATH(loss_merge, p, call);
}

Status loss_reduce(Loss *p, const Call *call) {
  TRY(check_totals(p));
  TRY(check_statistics(p, p->target.shape[0]));
  TRY(check_scalar_or_per_row(&p->loss, p->target.shape[0]));
  TRY(check_contiguous(&p->loss));
  TRY(check_like(&p->z_loss, &p->loss));
  TRY(check_contiguous(&p->z_loss));
  return ON_PATH(loss_totals, p, call);
}

Status loss_factors(Loss *p, const Call *call) {
  TRY(check_totals(p));
  TRY(check_factors(p));
  return ON_PATH(loss_totals, p, call);
}

static Status check_scaled_rows(const ScaleRows *p) {
  TRY(check_dtype(&p->x, FLOAT_DTYPES));
  TRY(CHECK_SHAPE(&p->x, "[N, D]", ANY_SIZE, ANY_SIZE));
  return check_scalar_or_per_row(&p->factor, p->x.shape[0]);
}

Status loss_scale_rows(ScaleRows *p, const Call *call) {
  TRY(check_scaled_rows(p));
  TRY(check_dtype(&p->out, FLOAT_DTYPES));
  TRY(CHECK_SHAPE(&p->out, "[N, D]", p->x.shape[0], p->x.shape[1]));
  TRY(check_writable(&p->out));
  return ON_PATH(loss_scale_rows, p, call);
}

Status loss_counted_rows(ScaleRows *p, const Call *call) {
  TRY(check_scaled_rows(p));
  TRY(check_dtype(&p->target, INDEX_DTYPES));
  TRY(CHECK_SHAPE(&p->target, "[N]", p->x.shape[0]));
  return loss_scale_rows(p, call);
}

Status loss_sum_rows(ScaleRows *p, const Call *call) {
  TRY(check_scaled_rows(p));
  TRY(check_dense_floats(&p->out));
  TRY(CHECK_SHAPE(&p->out, "[D]", p->x.shape[1]));
  return ON_PATH(loss_sum_rows, p, call);
}
