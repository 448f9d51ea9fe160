// Tensor-core products of fp32 values rounded to TF32.
//
// With g = lane / 4 and c = lane % 4, a lane holds
//   of A (16 x 8): a[0] = (g, c), a[1] = (g+8, c), a[2] = (g, c+4), a[3] = (g+8, c+4)
//   of B (8 x 8):  b0 = (c, g), b1 = (c+4, g)
// and D as in mma.cuh.
#pragma once

#include "cuda/types.cuh"

DEVICE uint32_t to_tf32(float x) {
  uint32_t rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
  return rounded;
}

// D += A B
DEVICE void mma_tf32(float *d, const uint32_t *a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
