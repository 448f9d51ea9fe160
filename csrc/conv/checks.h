// The checks that the convolution and its decoding step share.
#pragma once

#include <inttypes.h>

#include "core/check.h"

static inline Status check_filter(const Tensor *weight, const Tensor *bias, int64_t channels,
                                  int64_t state_length) {
  TRY(check_dtype(weight, FLOAT_DTYPES));
  TRY(CHECK_SHAPE(weight, "[D, W]", channels, ANY_SIZE));
  const int64_t width = weight->shape[1];
  REQUIRE(width >= 1, "weight must have a width W of at least 1, got 0");
  REQUIRE(state_length >= width - 1,
          "state must hold at least W - 1 = %" PRId64 " tokens, got %" PRId64, width - 1,
          state_length);
  TRY(check_dtype(bias, FLOAT_DTYPES));
  return CHECK_SHAPE(bias, "[D]", channels);
}

static inline Status check_residual(const Tensor *residual, const Tensor *x) {
  TRY(check_dtype(residual, FLOAT_DTYPES));
  return check_shape(residual, "x.shape", x->ndim, x->shape);
}

static inline Status check_output(const Tensor *output, const Tensor *model) {
  TRY(check_like(output, model));
  return check_writable(output);
}
