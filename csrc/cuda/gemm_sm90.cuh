// Products of tiles by one warpgroup, on wgmma. Warp w gets rows 16w.. of the 64 x N result as a
// fragment (fragment.cuh).
//
// These only start a product: they go between wgmma_fence and wgmma_commit, and the result is there
// after wgmma_wait and hold_registers.
#pragma once

#include "cuda/fragment.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/tile.cuh"

// An operand whose rows run along M or N, at columns 16 * step and on.
template <typename Tile>
DEVICE uint64_t k_major_descriptor(Tile tile, int step) {
  return advance_descriptor(
      matrix_descriptor<Tile::ROW_BYTES>(tile.address),
      step * 16 / Tile::PANEL * Tile::PANEL_BYTES + step * 32 % Tile::ROW_BYTES);
}

// An operand whose columns run along M or N, at rows 16 * step and on.
template <typename Tile>
DEVICE uint64_t mn_major_descriptor(Tile tile, int step) {
  return advance_descriptor(matrix_descriptor<Tile::ROW_BYTES>(tile.address, Tile::PANEL_BYTES),
                            step * 16 * Tile::ROW_BYTES);
}

// d = a b^T, as in q k^T, for the first 64 rows of a and the first N of b.
template <typename T, typename A, typename B, int N = B::ROWS>
DEVICE void start_gemm_nt(float *d, A a, B b, bool accumulate = false) {
  static_assert(A::WIDTH == B::WIDTH, "the tiles must be equally deep");
#pragma unroll
  for (int step = 0; step < A::WIDTH / 16; step++) {
    wgmma_shared<T, N>(d, k_major_descriptor(a, step), k_major_descriptor(b, step),
                       accumulate || step > 0);
  }
}

// d += a b, as in P v. `a` must keep its values until the product has been waited for.
template <typename T, int DEPTH, typename B>
DEVICE void start_gemm_nn(float *d, const Operand<T, DEPTH> &a, B b) {
#pragma unroll
  for (int step = 0; step < DEPTH / 16; step++)
    wgmma_registers<T, B::WIDTH, true>(d, a.words + 4 * step, mn_major_descriptor(b, step));
}

// d = a^T b, as in dS k when dS^T is what shared memory holds, for the first 64 columns of a.
template <typename T, typename A, typename B>
DEVICE void start_gemm_tn(float *d, A a, B b) {
  static_assert(A::ROWS == B::ROWS, "the tiles must be equally deep");
#pragma unroll
  for (int step = 0; step < A::ROWS / 16; step++) {
    wgmma_shared<T, B::WIDTH, true, true>(d, mn_major_descriptor(a, step),
                                          mn_major_descriptor(b, step), step > 0);
  }
}
