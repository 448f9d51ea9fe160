// The checks of each step.
#include "loss/linear.h"

#include "core/check.h"
#include "core/specialists.h"
#include "cuda/tensor_map.h"

// The fused tanh is off by about 2^-22 of the cap.
#define MAX_FUSED_CAP 256
// Fewer classes leave most multiprocessors without a tile, and fewer rows half of each cluster.
#define MIN_FUSED_CLASSES 2048
#define MIN_FUSED_ROWS 129

static bool suits_tma(const Tensor *t) {
  const Tensor box = as_four_dimensions(t);
  return t->ndim == 2 && lines_aligned(t, 1) && tma_can_address(&box) &&
         (t->shape[0] == 1 || t->stride[0] >= t->shape[1]);
}

static bool can_fuse(const Linear *p, const Call *call) {
  return has_feature(call, FEATURE_TMA | FEATURE_WGMMA | FEATURE_CLUSTERS) &&
         call->multiprocessors > 1 && (p->x.dtype == F16 || p->x.dtype == BF16) &&
         suits_tma(&p->x) && suits_tma(&p->weight) && p->loss.logit_softcapping <= MAX_FUSED_CAP;
}

Status linear_is_fused(Linear *p, const Call *call) {
  const bool faster = p->weight.shape[0] >= MIN_FUSED_CLASSES && p->x.shape[0] >= MIN_FUSED_ROWS;
  p->fused = can_fuse(p, call) && use_specialist(FUSED_LOGITS, faster);
  return OK;
}

static Status check_layer(Linear *p, const Call *call) {
  TRY(CHECK_SHAPE(&p->x, "[N, H]", ANY_SIZE, ANY_SIZE));
  TRY(check_given(&p->weight));
  TRY(CHECK_SHAPE(&p->weight, "[V, H]", ANY_SIZE, p->x.shape[1]));
  TRY(CHECK_SHAPE(&p->bias, "[V]", p->weight.shape[0]));
  TRY(check_same_dtype(&p->weight, &p->x));
  TRY(check_same_dtype(&p->bias, &p->x));
  REQUIRE(can_fuse(p, call), "x and weight must suit the fused kernel, or logits be given instead");
  p->rows = p->x.shape[0], p->width = p->weight.shape[0];
  return OK;
}

// An [N, V] tensor. The fused kernel writes it in vectors.
static Status check_logits(const Linear *p, const Tensor *t, unsigned dtypes) {
  TRY(check_dtype(t, dtypes));
  TRY(CHECK_SHAPE(t, "[N, V]", p->rows, p->width));
  REQUIRE(!given(t) || !given(&p->x) || suits_tma(t),
          "the rows of %s must be contiguous and start on 16 bytes", t->name);
  return check_writable(t);
}

static Status check_source(Linear *p, const Call *call) {
  const Tensor *logits = &p->loss.logits;
  if (given(&p->x)) {
    TRY(check_layer(p, call));
  } else {
    TRY(check_given(logits));
    TRY(CHECK_SHAPE(logits, "[N, V]", ANY_SIZE, ANY_SIZE));
    p->rows = logits->shape[0], p->width = logits->shape[1];
  }
  TRY(check_logits(p, logits, DTYPE_BIT(F32)));
  return loss_check_rows(&p->loss, p->rows, p->width);
}

static Status check_per_target(const Linear *p, const Tensor *t) {
  TRY(check_given(t));
  TRY(check_dtype(t, DTYPE_BIT(F32)));
  TRY(CHECK_SHAPE(t, "[N, n]", p->rows, p->targets.shape[1]));
  return check_writable(t);
}

// A loss's targets become `targets`, and the statistics hold what is picked for them.
static Status check_targets(Linear *p) {
  const Tensor *target = &p->loss.target, *statistics = &p->loss.statistics;
  if (given(target)) {
    REQUIRE(!given(&p->targets), "target and targets exclude each other");
    TRY(check_given(statistics));
    p->targets = *target, p->picked = *statistics;
    p->targets.ndim = 2, p->targets.shape[1] = p->picked.shape[1] = 1;
    if (p->rows > 0) p->picked.data = &((RowStatistics *)statistics->data)->target;
  }
  TRY(check_dtype(&p->targets, INDEX_DTYPES));
  TRY(CHECK_SHAPE(&p->targets, "[N, n]", p->rows, ANY_SIZE));
  return given(&p->targets) ? check_per_target(p, &p->picked) : OK;
}

static Status check_coefficients(const Linear *p) {
  TRY(check_given(&p->targets));
  TRY(check_per_target(p, &p->hits));
  TRY(check_dtype(&p->coefficients, DTYPE_BIT(F32)));
  TRY(CHECK_SHAPE(&p->coefficients, "[N, 4]", p->rows, 4));
  REQUIRE(lines_aligned(&p->coefficients, 1), "coefficients must start on 16 bytes");
  return check_contiguous(&p->coefficients);
}

static Status check_plain_loss(const Loss *loss) {
  const bool weighted = loss->label_smoothing != 0 && given(&loss->class_weight);
  REQUIRE(loss->l2warp == 0 && !weighted,
          "l2warp, and label_smoothing with class_weight, need the kernels of loss.h");
  return OK;
}

static Status visit_targets(const Linear *p, TargetStep step, const Call *call) {
  return call->path == PATH_CPU ? linear_targets_cpu(p, step)
                                : ON_CUDA(linear_targets_cuda(p, step, call));
}

Status linear_scan(Linear *p, const Call *call) {
  TRY(check_source(p, call));
  TRY(check_targets(p));
  TRY(check_plain_loss(&p->loss));
  if (given(&p->targets)) TRY(loss_check_targets(&p->loss, &p->targets, call));
  if (given(&p->x)) return ON_SM90(linear_scan_sm90(p, call));
  TRY(ON_PATH(loss_scan, &p->loss, call));
  return given(&p->loss.target) ? OK : visit_targets(p, PICK, call);
}

Status linear_coefficients(Linear *p, const Call *call) {
  p->rows = p->loss.target.shape[0];
  TRY(loss_check_rows(&p->loss, p->rows, 0));
  TRY(check_targets(p));
  TRY(check_plain_loss(&p->loss));
  TRY(check_coefficients(p));
  return visit_targets(p, COEFFICIENTS, call);
}

Status linear_gradient(Linear *p, const Call *call) {
  TRY(check_source(p, call));
  TRY(check_targets(p));
  TRY(check_coefficients(p));
  TRY(check_logits(p, &p->loss.dlogits, given(&p->x) ? DTYPE_BIT(p->x.dtype) : FLOAT_DTYPES));
  TRY(given(&p->x) ? ON_SM90(linear_gradient_sm90(p, call)) : ON_PATH(linear_gradient, p, call));
  return visit_targets(p, HIT, call);
}

Status linear_scan_gradient(Linear *p, const Call *call) {
  const Loss *loss = &p->loss;
  TRY(check_dtype(&p->x, DTYPE_BIT(BF16)));
  TRY(check_source(p, call));
  TRY(check_targets(p));
  TRY(check_logits(p, &loss->dlogits, DTYPE_BIT(BF16)));
  TRY(check_dtype(&p->row_scales, DTYPE_BIT(F32)));
  TRY(CHECK_SHAPE(&p->row_scales, "[N]", p->rows));
  TRY(check_contiguous(&p->row_scales));
  REQUIRE(loss->l2warp == 0 && loss->label_smoothing == 0 && loss->classes == p->width,
          "l2warp, label_smoothing and shards need the kernels of loss.h");
  TRY(loss_check_targets(loss, &p->targets, call));
  TRY(ON_SM90(linear_exponentials_sm90(p, call)));
  return visit_targets(p, HIT_EXPONENTIALS, call);
}
