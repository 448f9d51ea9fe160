#include "loss/loss.h"

#include "binding/binding.h"
#include "loss/divergence.h"
#include "loss/linear.h"

#define OPTIONS                                                                                \
  FIELD(Loss, target), OPTIONAL(Loss, class_weight), FIELD(Loss, first_class),                 \
      FIELD(Loss, classes), FIELD(Loss, ignore_index), FIELD(Loss, label_smoothing),           \
      FIELD(Loss, logit_scale), FIELD(Loss, logit_softcapping), FIELD(Loss, lse_square_scale), \
      FIELD(Loss, l2warp)

#define REDUCTION OPTIONAL(Loss, divisor), FIELD(Loss, mean), FIELD(Loss, empty_mean_is_zero)
#define GRADIENT OPTIONAL(Loss, incoming), FIELD(Loss, factors), OPTIONAL(Loss, column_sums)
#define SCALED_ROWS FIELD(ScaleRows, x), OPTIONAL(ScaleRows, factor), FIELD(ScaleRows, out)

ENTRY_POINT(loss_scan, Loss, FIELD(Loss, logits), FIELD(Loss, statistics), OPTIONAL(Loss, loss),
            OPTIONAL(Loss, z_loss), REDUCTION, OPTIONS)
ENTRY_POINT(loss_merge, Loss, FIELD(Loss, shards), FIELD(Loss, statistics))
ENTRY_POINT(loss_reduce, Loss, FIELD(Loss, statistics), FIELD(Loss, loss), OPTIONAL(Loss, z_loss),
            REDUCTION, OPTIONS)
ENTRY_POINT(loss_factors, Loss, FIELD(Loss, factors), REDUCTION, OPTIONS)
ENTRY_POINT(loss_gradient, Loss, FIELD(Loss, logits), FIELD(Loss, statistics), FIELD(Loss, dlogits),
            GRADIENT, OPTIONS)
ENTRY_POINT(loss_scan_gradient, Loss, FIELD(Loss, logits), FIELD(Loss, statistics), GRADIENT,
            OPTIONS)
ENTRY_POINT(loss_scale_rows, ScaleRows, SCALED_ROWS)
ENTRY_POINT(loss_counted_rows, ScaleRows, SCALED_ROWS, OPTIONAL(ScaleRows, target),
            FIELD(ScaleRows, ignore_index))
ENTRY_POINT(loss_sum_rows, ScaleRows, SCALED_ROWS)

#define OF_LOSS(member) NAMED_FIELD(Linear, loss.member, #member, false)
#define OPTIONAL_OF_LOSS(member) NAMED_FIELD(Linear, loss.member, #member, true)
#define LINEAR_OPTIONS                                                                           \
  OPTIONAL_OF_LOSS(class_weight), OF_LOSS(first_class), OF_LOSS(classes), OF_LOSS(ignore_index), \
      OF_LOSS(label_smoothing), OF_LOSS(logit_scale), OF_LOSS(logit_softcapping),                \
      OF_LOSS(lse_square_scale), OF_LOSS(l2warp)
#define LAYER_OR_LOGITS \
  OPTIONAL(Linear, x), OPTIONAL(Linear, weight), OPTIONAL(Linear, bias), OPTIONAL_OF_LOSS(logits)
#define TARGETS \
  OPTIONAL_OF_LOSS(target), LABELLED(Linear, targets, "target", true), OPTIONAL(Linear, picked)
#define LOSS_GRADIENT \
  OF_LOSS(statistics), OF_LOSS(target), OPTIONAL_OF_LOSS(incoming), OF_LOSS(factors)

QUESTION(linear_is_fused, Linear, fused, FIELD(Linear, x), FIELD(Linear, weight),
         OF_LOSS(logit_softcapping))
ENTRY_POINT(linear_scan, Linear, LAYER_OR_LOGITS, OF_LOSS(statistics), OF_LOSS(entropy), TARGETS,
            LINEAR_OPTIONS)
ENTRY_POINT(linear_coefficients, Linear, LOSS_GRADIENT, FIELD(Linear, coefficients),
            FIELD(Linear, hits), LINEAR_OPTIONS)
ENTRY_POINT(linear_gradient, Linear, LAYER_OR_LOGITS, OF_LOSS(dlogits),
            LABELLED(Linear, targets, "target", false), FIELD(Linear, picked),
            FIELD(Linear, coefficients), FIELD(Linear, hits), LINEAR_OPTIONS)
ENTRY_POINT(linear_scan_gradient, Linear, FIELD(Linear, x), FIELD(Linear, weight),
            OPTIONAL(Linear, bias), LOSS_GRADIENT, OF_LOSS(dlogits), FIELD(Linear, row_scales),
            LINEAR_OPTIONS)

#define OF_SIDE(side, member) NAMED_FIELD(Divergence, side.member, #side "_" #member, false)
#define SIDE(side)                                                              \
  OF_SIDE(side, logits), OF_SIDE(side, statistics), OF_SIDE(side, logit_scale), \
      OF_SIDE(side, logit_softcapping)

ENTRY_POINT(divergence_rows, Divergence, SIDE(student), SIDE(teacher), FIELD(Divergence, beta),
            OPTIONAL(Divergence, sums), OPTIONAL(Divergence, dlogits), OPTIONAL(Divergence, pulls),
            OPTIONAL(Divergence, incoming))

PyMethodDef loss_methods[] = {METHOD(loss_scan),       METHOD(loss_merge),
                              METHOD(loss_reduce),     METHOD(loss_factors),
                              METHOD(loss_gradient),   METHOD(loss_scan_gradient),
                              METHOD(loss_scale_rows), METHOD(loss_counted_rows),
                              METHOD(loss_sum_rows),   METHOD(linear_is_fused),
                              METHOD(linear_scan),     METHOD(linear_coefficients),
                              METHOD(linear_gradient), METHOD(linear_scan_gradient),
                              METHOD(divergence_rows), {0}};
