// Tensor-core products of one warp.
//
// With g = lane / 4 and c = 2 * (lane % 4), a lane holds
//   of A (16 x 16): a[0] = (g, c..c+1), a[1] = (g+8, c..), a[2] = (g, c+8..), a[3] = (g+8, c+8..)
//   of B (16 x 8):  b0 = (c..c+1, g), b1 = (c+8..c+9, g)
//   of D (16 x 8):  d[0..1] = (g, c..c+1), d[2..3] = (g+8, c..c+1)
#pragma once

#include "cuda/types.cuh"

#define MMA_M16N8K16(type)                                              \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// D += A B
template <typename T>
DEVICE void mma(float *d, const uint32_t *a, uint32_t b0, uint32_t b1) {
  if constexpr (is_f16<T>) {
    MMA_M16N8K16("f16");
  } else {
    MMA_M16N8K16("bf16");
  }
}

// Four 8 x 8 matrices of 16-bit elements. Lane 8i + r gives the address of row r of matrix i, and
// out[i] receives its elements (g, c..c+1), or (c..c+1, g) if TRANSPOSE.
template <bool TRANSPOSE = false>
DEVICE void load_matrices(uint32_t *out, uint32_t address) {
  if constexpr (TRANSPOSE) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(address)
                 : "memory");
  }
}

// The reverse of load_matrices. Hopper only.
template <bool TRANSPOSE = false>
DEVICE void store_matrices(uint32_t address, const uint32_t *in) {
  if constexpr (TRANSPOSE) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
        "r"(in[0]), "r"(in[1]), "r"(in[2]), "r"(in[3])
        : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(in[0]), "r"(in[1]), "r"(in[2]), "r"(in[3])
                 : "memory");
  }
}

// Transposes an 8 x 8 matrix of 16-bit elements held as (g, c..c+1).
DEVICE uint32_t transpose_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}
