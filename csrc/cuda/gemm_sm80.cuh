// Products of tiles by one warp, on mma. The 16 x N result is a fragment (fragment.cuh).
#pragma once

#include "cuda/fragment.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile.cuh"

// d += a b^T, as in q k^T, for the 16 rows of a from `first_row` on.
template <typename T, typename A, typename B>
DEVICE void gemm_nt(float *d, A a, int first_row, B b) {
  static_assert(A::WIDTH == B::WIDTH, "the tiles must be equally deep");
  const int lane = lane_index();
#pragma unroll
  for (int step = 0; step < A::WIDTH / 16; step++) {
    uint32_t left[4], right[4];
    load_matrices(left, a.address + vector_offset<A>(first_row + lane % 16, 2 * step + lane / 16));
#pragma unroll
    for (int n = 0; n < B::ROWS; n += 16) {
      load_matrices(right, from_row(b, n).address +
                               vector_offset<B>(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
      mma<T>(d + n / 2, left, right[0], right[1]);
      mma<T>(d + n / 2 + 4, left, right[2], right[3]);
    }
  }
}

// d += a b, as in P v.
template <typename T, int DEPTH, typename B>
DEVICE void gemm_nn(float *d, const Operand<T, DEPTH> &a, B b) {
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
