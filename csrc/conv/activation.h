// SiLU and its derivative, in a form that vectorises on the CPU and takes two special-function
// operations in CUDA.
#pragma once

#ifdef __cplusplus
#include "cuda/ptx/math.cuh"
DEVICE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-LOG2_E * x)); }
#else
#include "core/floats.h"
DEVICE float sigmoid(float x) { return 1 / (1 + vector_exp(-x)); }
#endif

DEVICE float silu(float x) { return x * sigmoid(x); }

DEVICE float silu_slope(float x) {
  const float s = sigmoid(x);
  return s + s * (x - x * s);
}
