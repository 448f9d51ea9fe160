// Products of tiles by one warp, on mma. The 16 x N result is a fragment (fragment.cuh).
//
// fp32 takes three TF32 products: each factor is split into a high and a low part, and only low x
// low is left out. Tensor cores truncate their sums, so each 16 of depth is summed apart, small
// terms first, and then added in fp32. That keeps fp32's accuracy.
#pragma once

#include "cuda/fragment.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/tf32.cuh"
#include "cuda/tile.cuh"

struct SplitFloats {
  uint32_t high[4], low[4];
};

DEVICE SplitFloats split_floats(const uint32_t *x) {
  SplitFloats parts;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    parts.high[i] = (x[i] + 0x1000) & 0xffffe000;  // to the nearest TF32
    parts.low[i] = __float_as_uint(__uint_as_float(x[i]) - __uint_as_float(parts.high[i]));
  }
  return parts;
}

// What tensor cores drop from an fp32 operand.
DEVICE uint32_t cut_off(uint32_t x) {
  return __float_as_uint(__uint_as_float(x) - __uint_as_float(x & 0xffffe000));
}

// d (16 x 16) += a b over a depth of 16: two A fragments, and two B fragments in each of `b`. The
// four chains of products are independent, so that their latencies overlap. The low part of b may
// have one bit too many for TF32. With WHOLE_B a fourth product adds it, so that 1 x b is exactly
// b.
template <bool WHOLE_B = false>
DEVICE void mma_3xtf32(float *d, const SplitFloats *a, const uint32_t (*words)[4]) {
  const SplitFloats b[2] = {split_floats(words[0]), split_floats(words[1])};
  float small[8] = {}, large[8] = {};
#pragma unroll
  for (int k = 0; k < 2; k++) {
#pragma unroll
    for (int n = 0; n < 2; n++) {
      mma_tf32(small + 4 * n, a[k].low, b[n].high[2 * k], b[n].high[2 * k + 1]);
      mma_tf32(large + 4 * n, a[k].high, b[n].high[2 * k], b[n].high[2 * k + 1]);
    }
#pragma unroll
    for (int n = 0; n < 2; n++)
      mma_tf32(small + 4 * n, a[k].high, b[n].low[2 * k], b[n].low[2 * k + 1]);
#pragma unroll
    for (int n = 0; WHOLE_B && n < 2; n++)
      mma_tf32(small + 4 * n, a[k].high, cut_off(b[n].low[2 * k]), cut_off(b[n].low[2 * k + 1]));
  }
#pragma unroll
  for (int i = 0; i < 8; i++) d[i] += large[i] + small[i];
}

template <typename A, typename B>
DEVICE void gemm_nt_f32(float *d, A a, int first_row, B b) {
  const int lane = lane_index();
#pragma unroll 1
  for (int vector = 0; vector < A::WIDTH / 4; vector += 4) {
    uint32_t words[2][4];
    SplitFloats left[2];
#pragma unroll
    for (int k = 0; k < 2; k++) {
      load_matrices(words[k], a.address + vector_offset<A>(first_row + lane % 16,
                                                           vector + 2 * k + lane / 16));
      left[k] = split_floats(words[k]);
    }
#pragma unroll
    for (int n = 0; n < B::ROWS; n += 16) {
#pragma unroll
      for (int half = 0; half < 2; half++)
        load_matrices(words[half], from_row(b, n + 8 * half).address +
                                       vector_offset<B>(lane % 8, vector + lane / 8));
      mma_3xtf32(d + n / 2, left, words);
    }
  }
}

// A lane has columns 2c and 2c + 1 of each 8 of `a` where mma wants c and c + 4, so it reads the
// rows of b in that order too.
template <bool WHOLE_B, int DEPTH, typename B>
DEVICE void gemm_nn_f32(float *d, Operand<float, DEPTH> a, B b) {
  const int g = lane_index() / 4, c = lane_index() % 4 * 2;
#pragma unroll 1  // or the kernels outgrow the instruction cache; `a` moves up instead
  for (int step = 0; step < DEPTH / 16; step++, b = from_row(b, 16)) {
    SplitFloats left[2];
#pragma unroll
    for (int k = 0; k < 2; k++) {
      const uint32_t *x = a.words + 4 * k, ordered[4] = {x[0], x[2], x[1], x[3]};
      left[k] = split_floats(ordered);
    }
#pragma unroll
    for (int i = 8; i < COUNT_OF(a.words); i++) a.words[i - 8] = a.words[i];
#pragma unroll
    for (int n = 0; n < B::WIDTH; n += 16) {
      uint32_t words[2][4];
#pragma unroll
      for (int i = 0; i < 8; i++) {
        words[i / 4][i % 4] =
            load_shared_word(from_row(b, i / 2 % 2 * 8).address +
                             vector_offset<B>(c + i % 2, n / 4 + i / 4 * 2 + g / 4) + g % 4 * 4);
      }
      mma_3xtf32<WHOLE_B>(d + n / 2, left, words);
    }
  }
}

// d += a b^T, as in q k^T, for the 16 rows of a from `first_row` on.
template <typename T, typename A, typename B>
DEVICE void gemm_nt(float *d, A a, int first_row, B b) {
  static_assert(A::WIDTH == B::WIDTH, "the tiles must be equally deep");
  if constexpr (is_f32<T>) {
    gemm_nt_f32(d, a, first_row, b);
  } else {
    const int lane = lane_index();
#pragma unroll
    for (int step = 0; step < A::WIDTH / 16; step++) {
      uint32_t left[4], right[4];
      load_matrices(left,
                    a.address + vector_offset<A>(first_row + lane % 16, 2 * step + lane / 16));
#pragma unroll
      for (int n = 0; n < B::ROWS; n += 16) {
        load_matrices(right, from_row(b, n).address + vector_offset<B>(lane / 16 * 8 + lane % 8,
                                                                       2 * step + lane / 8 % 2));
        mma<T>(d + n / 2, left, right[0], right[1]);
        mma<T>(d + n / 2 + 4, left, right[2], right[3]);
      }
    }
  }
}

// d += a b, as in P v.
template <bool WHOLE_B = false, typename T, int DEPTH, typename B>
DEVICE void gemm_nn(float *d, const Operand<T, DEPTH> &a, B b) {
  if constexpr (is_f32<T>) {
    gemm_nn_f32<WHOLE_B>(d, a, b);
  } else {
    const int lane = lane_index();
#pragma unroll
    for (int step = 0; step < DEPTH / 16; step++) {
#pragma unroll
      for (int n = 0; n < B::WIDTH; n += 16) {
        uint32_t right[4];
        load_matrices<true>(
            right, from_row(b, 16 * step).address + vector_offset<B>(lane % 16, n / 8 + lane / 16));
        mma<T>(d + n / 2, a.words + 4 * step, right[0], right[1]);
        mma<T>(d + n / 2 + 4, a.words + 4 * step, right[2], right[3]);
      }
    }
  }
}
