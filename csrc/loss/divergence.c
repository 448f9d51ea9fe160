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
  return ON_PATH(divergence, p, call);
}
