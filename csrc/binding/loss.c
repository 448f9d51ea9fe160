#include "loss/loss.h"

#include "binding/binding.h"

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

PyMethodDef loss_methods[] = {METHOD(loss_scan),       METHOD(loss_merge),
                              METHOD(loss_reduce),     METHOD(loss_factors),
                              METHOD(loss_gradient),   METHOD(loss_scan_gradient),
                              METHOD(loss_scale_rows), METHOD(loss_counted_rows),
                              METHOD(loss_sum_rows),   {0}};
