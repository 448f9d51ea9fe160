// The divergence of a student's softmax p from a teacher's t, over rows of fp32 logits.
//
// With m = beta t + (1 - beta) p, class j adds `loss` to its row, and `pull` is the derivative of
// that by log p_j, less any multiple of p_j:
//
//              loss                                             pull
//   beta = 0   t log(t / p)                                     -t
//   beta = 1   p log(p / t)                                     p log(p / t)
//   between    beta t log(t / m) + (1 - beta) p log(p / m)      (1 - beta) p log(p / m)
//
// The gradient of the student's z_j is pull_j - p_j sum(pull). That sum is -1 for beta = 0.
// Otherwise it takes a pass of its own, unless a kernel can hold the row meanwhile. The logits may
// be one shard of the classes: then a first call finds `sums`, and a second is given `pulls`.
#pragma once

#include "loss/loss.h"

BEGIN_C

typedef struct {
  Tensor logits;      // fp32 [N, V]
  Tensor statistics;  // of the whole rows
  double logit_scale, logit_softcapping;
  Formula formula;  // set by the checks
} Distribution;

typedef struct {
  Distribution student, teacher;
  Tensor sums;      // fp32 [N, 2], optional: gets the sums of loss and of pull
  Tensor dlogits;   // [N, V], optional
  Tensor pulls;     // fp32 [N]: the sum of pull over the whole row; if absent, `sums` gives it
  Tensor incoming;  // fp32 [N]: where it is 0 so is dlogits, even if the logits are NaN
  double beta;
} Divergence;

Status divergence_rows(Divergence *p, const Call *call);

Status divergence_cpu(const Divergence *p);
Status divergence_cuda(const Divergence *p, const Call *call);
// Fills sums and dlogits of whole rows, or does nothing and leaves `served` false.
Status divergence_sm90(const Divergence *p, const Call *call, bool *served);

END_C
