// What softmax's two CUDA kernels share.
#pragma once

#include "blocksparse/softmax.h"
#include "cuda/ptx/math.cuh"

namespace blocksparse {

DEVICE float exp_of(float x) { return fast_exp2(x * LOG2_E); }

// What to subtract from logits: their largest, unless all are -inf.
DEVICE float finite_max(float max) { return max == -INFINITY ? 0 : max; }

// For a plan that has warps, and no relative logits.
Status softmax_short_rows(const SoftmaxParams *p, const Call *call, bool backward);

}  // namespace blocksparse
