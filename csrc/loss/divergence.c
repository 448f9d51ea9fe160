// The checks of the divergence.
#include "loss/divergence.h"

#include "core/check.h"

static Status check_distribution(Distribution *d, const Tensor *model) {
  TRY(check_dtype(&d->logits, DTYPE_BIT(F32)));
  TRY(CHECK_SHAPE(&d->logits, "[N, V]", model->shape[0], model->shape[1]));
  Loss loss = {.statistics = d->statistics,
               .classes = model->shape[1],
               .logit_scale = d->logit_scale,
               .logit_softcapping = d->logit_softcapping};
  TRY(loss_check_rows(&loss, model->shape[0], model->shape[1]));
  d->formula = loss.formula;
  return OK;
}

static Status sums_then_gradient(const Divergence *p, const Call *call) {
  bool served = false;
  if (has_feature(call, FEATURE_CLUSTERS)) TRY(ON_SM90(divergence_sm90(p, call, &served)));
  if (served || p->sums.shape[0] == 0) return OK;
  Divergence first = *p, second = *p;
  first.dlogits = second.sums = (Tensor){0};
  second.pulls = p->sums;
  second.pulls.ndim = 1, second.pulls.data = (float *)p->sums.data + 1;
  TRY(ON_PATH(divergence, &first, call));
  return ON_PATH(divergence, &second, call);
}

Status divergence_rows(Divergence *p, const Call *call) {
  const Tensor *logits = &p->student.logits;
  const int64_t rows = logits->shape[0];
  REQUIRE(p->beta >= 0 && p->beta <= 1, "beta must be between 0 and 1, got %g", p->beta);
  TRY(check_distribution(&p->student, logits));
  TRY(check_distribution(&p->teacher, logits));
  TRY(check_dtype(&p->sums, DTYPE_BIT(F32)));
  TRY(CHECK_SHAPE(&p->sums, "[N, 2]", rows, 2));
  TRY(check_contiguous(&p->sums));
  TRY(check_dtype(&p->dlogits, FLOAT_DTYPES));
  TRY(CHECK_SHAPE(&p->dlogits, "[N, V]", rows, logits->shape[1]));
  TRY(check_writable(&p->dlogits));
  TRY(check_dtype(&p->pulls, DTYPE_BIT(F32)));
  TRY(CHECK_SHAPE(&p->pulls, "[N]", rows));
  TRY(check_dtype(&p->incoming, DTYPE_BIT(F32)));
  TRY(CHECK_SHAPE(&p->incoming, "[N]", rows));
  if (p->beta == 0 || !given(&p->dlogits) || given(&p->pulls)) return ON_PATH(divergence, p, call);
  TRY(check_given(&p->sums));
  return sums_then_gradient(p, call);
}
