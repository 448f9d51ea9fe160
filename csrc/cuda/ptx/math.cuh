// Conversions and the special-function unit.
#pragma once

#include "cuda/types.cuh"

// Two fp16 or bf16 values in a word, the first in the low half.
template <typename T>
DEVICE uint32_t pack_pair(float first, float second) {
  uint32_t pair;
  if constexpr (is_f16<T>) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  }
  return pair;
}

template <typename T>
DEVICE float2 unpack_pair(uint32_t pair) {
  float2 out;
  if constexpr (is_f16<T>) {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
        : "=f"(out.x), "=f"(out.y)
        : "r"(pair));
  } else {
    out = make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U));
  }
  return out;
}

// These three are good to about 2^-22 and flush subnormals to zero.
DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
