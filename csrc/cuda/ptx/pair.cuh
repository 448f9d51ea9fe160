// Arithmetic on two fp16 or bf16 values in a word.
#pragma once

#include "cuda/ptx/math.cuh"

template <typename T>
DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  if constexpr (is_f16<T>) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {  // Ampere has no plain product for bf16, so this adds -0.
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000U));
  }
  return a;
}

template <typename T>
DEVICE uint32_t add_pairs(uint32_t a, uint32_t b) {
  const float2 x = unpack_pair<T>(a), y = unpack_pair<T>(b);
  return pack_pair<T>(x.x + y.x, x.y + y.y);
}

// Adds four pairs to those in global memory. Hopper leaves it to L2, so nothing waits for a load.
template <typename T>
DEVICE void add_to_vector(uint4 *to, uint4 x) {
#if __CUDA_ARCH__ >= 900
  if constexpr (is_f16<T>) {
    asm volatile("red.global.add.noftz.v4.f16x2 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(x.x),
                 "r"(x.y), "r"(x.z), "r"(x.w)
                 : "memory");
  } else {
    asm volatile("red.global.add.noftz.v4.bf16x2 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(x.x),
                 "r"(x.y), "r"(x.z), "r"(x.w)
                 : "memory");
  }
#else
  const uint4 old = *to;
  *to = make_uint4(add_pairs<T>(old.x, x.x), add_pairs<T>(old.y, x.y), add_pairs<T>(old.z, x.z),
                   add_pairs<T>(old.w, x.w));
#endif
}
