// Arithmetic on two fp16 or bf16 values in a word.
#pragma once

#include "cuda/types.cuh"

template <typename T>
DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  if constexpr (is_f16<T>) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {  // Ampere has no plain product for bf16, so this adds -0.
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000U));
  }
  return a;
}
