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
// The gradient of the student's z_j is pull_j - p_j sum(pull). That sum is -1 for beta = 0, and
// otherwise takes a pass of its own. The logits may be one shard of the classes.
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
  Tensor pulls;     // fp32 [N]: the sum of pull over the whole row, or -1 if absent
  Tensor incoming;  // fp32 [N]: where it is 0 so is dlogits, even if the logits are NaN
  double beta;
} Divergence;

Status divergence_rows(Divergence *p, const Call *call);

Status divergence_cpu(const Divergence *p);
Status divergence_cuda(const Divergence *p, const Call *call);

END_C
