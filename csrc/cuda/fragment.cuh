// A warp's 16 x N fp32 tile in the tensor cores' accumulator layout: N / 2 floats a lane.
// Element i lies in row lane / 4 + 8 * fragment_half(i) and in column fragment_column(i).
#pragma once

#include "cuda/ptx/pair.cuh"
#include "cuda/swizzle.cuh"
#include "cuda/vector.cuh"

DEVICE int fragment_half(int i) { return i / 2 % 2; }
DEVICE int fragment_column(int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }

template <int COUNT>
DEVICE void clear_fragment(float (&x)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) x[i] = 0;
}

template <int COUNT>
DEVICE void scale_rows(float (&x)[COUNT], const float *factors) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) x[i] *= factors[fragment_half(i)];
}

// A fragment rounded to T, as the left operand of the next product: four words per 16 columns.
template <typename T, int N>
struct Operand {
  uint32_t words[N * sizeof(T) / 8];
};

template <typename T, int N>
DEVICE void round_fragment(Operand<T, N> *to, const float *x) {
#pragma unroll
  for (int i = 0; i < COUNT_OF(to->words); i++) {
    if constexpr (is_f32<T>) {
      to->words[i] = __float_as_uint(x[i]);
    } else {
      to->words[i] = pack_pair<T>(x[2 * i], x[2 * i + 1]);
    }
  }
}
