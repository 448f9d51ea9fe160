// Stands in for csrc/cuda/ptx/math.cuh.
#pragma once

#include "cuda/types.cuh"

template <typename T>
DEVICE uint32_t pack_pair(float first, float second) {
  const auto narrow = is_f16<T> ? float_to_f16 : float_to_bf16;
  return narrow(first) | (uint32_t)narrow(second) << 16;
}

template <typename T>
DEVICE float2 unpack_pair(uint32_t pair) {
  const auto widen = is_f16<T> ? f16_to_float : bf16_to_float;
  return {widen(pair & 0xffff), widen(pair >> 16)};
}

DEVICE float flushed(float x) { return fabsf(x) < 0x1p-126F ? copysignf(0, x) : x; }
DEVICE float fast_exp2(float x) { return flushed(exp2f(x)); }
DEVICE float fast_log2(float x) { return log2f(flushed(x)); }
DEVICE float fast_reciprocal(float x) { return flushed(1 / flushed(x)); }
