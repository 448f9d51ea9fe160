#include "loss/loss.h"

#include "binding/binding.h"

#define OPTIONS                                                                                \
  FIELD(Loss, target), OPTIONAL(Loss, class_weight), FIELD(Loss, first_class),                 \
      FIELD(Loss, classes), FIELD(Loss, ignore_index), FIELD(Loss, label_smoothing),           \
      FIELD(Loss, logit_scale), FIELD(Loss, logit_softcapping), FIELD(Loss, lse_square_scale), \
      FIELD(Loss, l2warp)

ENTRY_POINT(loss_scan, Loss, FIELD(Loss, logits), FIELD(Loss, statistics), OPTIONS)

ENTRY_POINT(loss_merge, Loss, FIELD(Loss, shards), FIELD(Loss, statistics))

ENTRY_POINT(loss_reduce, Loss, FIELD(Loss, statistics), FIELD(Loss, loss), OPTIONAL(Loss, z_loss),
            OPTIONAL(Loss, divisor), FIELD(Loss, mean), FIELD(Loss, empty_mean_is_zero), OPTIONS)

ENTRY_POINT(loss_factors, Loss, FIELD(Loss, factors), OPTIONAL(Loss, divisor), FIELD(Loss, mean),
            OPTIONS)

ENTRY_POINT(loss_gradient, Loss, FIELD(Loss, logits), FIELD(Loss, statistics),
            OPTIONAL(Loss, incoming), FIELD(Loss, factors), FIELD(Loss, dlogits), OPTIONS)

ENTRY_POINT(loss_scan_gradient, Loss, FIELD(Loss, logits), FIELD(Loss, statistics),
            OPTIONAL(Loss, incoming), FIELD(Loss, factors), OPTIONS)

ENTRY_POINT(loss_scale_rows, ScaleRows, FIELD(ScaleRows, x), FIELD(ScaleRows, factor),
            FIELD(ScaleRows, out))

PyMethodDef loss_methods[] = {METHOD(loss_scan),       METHOD(loss_merge),
                              METHOD(loss_reduce),     METHOD(loss_factors),
                              METHOD(loss_gradient),   METHOD(loss_scan_gradient),
                              METHOD(loss_scale_rows), {0}};
