// One warp's share of the portable kernel: sums [64, W] += A [64, 16] B [16, W].
//
// An operand's tile in shared memory is 128 wide along M or N and 128 bytes deep along K. It has
// swizzled rows of 128 bytes, which run along K or, if MN-major, along M or N. The sums are 4 x W /
// 8 accumulators of mma.cuh, whichever instruction makes them. Unlike gemm_sm80.cuh, which gives a
// warp 16 rows, this uses each fragment of B four times, and so reads far less shared memory.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/tf32.cuh"
#include "cuda/swizzle.cuh"
#include "cuda/vector.cuh"

namespace blocksparse {

template <typename T>
constexpr int DEPTH = 128 / sizeof(T);

// W. Wide tiles read less shared memory, but fp32 needs registers for its partial sums.
template <typename T>
constexpr int WARP_COLUMNS = is_f32<T> ? 32 : 64;

template <typename T>
using Sums = float[4][WARP_COLUMNS<T> / 8][4];

// The byte offset in a tile of the element at `e` along M or N and `k` along K.
template <typename T, bool MN_MAJOR>
DEVICE uint32_t tile_offset(uint32_t e, uint32_t k) {
  const uint32_t row = MN_MAJOR ? e / DEPTH<T> * DEPTH<T> + k : e;
  const uint32_t column = MN_MAJOR ? e % DEPTH<T> : k;
  return swizzled(row, column / VECTOR_LENGTH<T>) + column % VECTOR_LENGTH<T> * sizeof(T);
}

struct Corner {
  const char *a, *b;  // the tiles
  uint32_t m, n, k;
};

// The address that this lane gives for 16 x 16 elements from (e, 0) on, to get them in the order of
// mma's A fragment, or of two B fragments.
template <typename T, bool MN_MAJOR, bool OF_A>
DEVICE uint32_t fragment_address(const char *tile, uint32_t e) {
  const uint32_t lane = threadIdx.x % 32, row = lane % 8, first = lane / 8 % 2 * 8,
                 second = lane / 16 * 8;
  e += (OF_A ? first : second) + (MN_MAJOR ? 0 : row);
  return shared_address(tile) +
         tile_offset<T, MN_MAJOR>(e, (OF_A ? second : first) + (MN_MAJOR ? row : 0));
}

// The fragment (e, k) further on. The swizzle makes a step within a row an exclusive or.
template <typename T, bool MN_MAJOR>
DEVICE void load_fragment(uint32_t *out, uint32_t address, uint32_t e, uint32_t k) {
  const uint32_t offset = tile_offset<T, MN_MAJOR>(e, k);
  load_matrices<MN_MAJOR>(out, (address ^ offset % 128) + offset / 128 * 128);
}

template <typename T, bool A_MN_MAJOR, bool B_MN_MAJOR>
DEVICE void multiply_halves(Sums<T> &sums, Corner at) {
  uint32_t b[4][4];
#pragma unroll
  for (int j = 0; j < 4; j++) {
    load_fragment<T, B_MN_MAJOR>(b[j], fragment_address<T, B_MN_MAJOR, false>(at.b, at.n), 16 * j,
                                 at.k);
  }
#pragma unroll
  for (int i = 0; i < 4; i++) {
    uint32_t a[4];
    load_fragment<T, A_MN_MAJOR>(a, fragment_address<T, A_MN_MAJOR, true>(at.a, at.m), 16 * i,
                                 at.k);
#pragma unroll
    for (int j = 0; j < 8; j++) mma<T>(sums[i][j], a, b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
  }
}

template <bool MN_MAJOR>
DEVICE float tile_float(const char *tile, uint32_t e, uint32_t k) {
  return *(const float *)(tile + tile_offset<float, MN_MAJOR>(e, k));
}

template <bool A_MN_MAJOR, bool B_MN_MAJOR>
DEVICE void multiply_tf32(Sums<float> &sums, Corner at) {
  const uint32_t g = threadIdx.x % 32 / 4;
#pragma unroll 1
  for (uint32_t k = at.k + threadIdx.x % 4; k < at.k + 16; k += 8) {
    uint32_t b[8];
#pragma unroll
    for (int j = 0; j < 8; j++) {
      b[j] = to_tf32(tile_float<B_MN_MAJOR>(at.b, at.n + j / 2 * 8 + g, k + j % 2 * 4));
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
      uint32_t a[4];
#pragma unroll
      for (int r = 0; r < 4; r++) {
        a[r] = to_tf32(tile_float<A_MN_MAJOR>(at.a, at.m + 16 * i + r % 2 * 8 + g, k + r / 2 * 4));
      }
#pragma unroll
      for (int j = 0; j < 4; j++) mma_tf32(sums[i][j], a, b[2 * j], b[2 * j + 1]);
    }
  }
}

// Sums 16 terms apart from the total, which keeps long sums as accurate as cuBLAS's.
template <bool A_MN_MAJOR, bool B_MN_MAJOR>
DEVICE void multiply_floats(Sums<float> &sums, Corner at) {
  const uint32_t g = threadIdx.x % 32 / 4, c = threadIdx.x % 4 * 2;
  float part[8][8] = {};
#pragma unroll 4
  for (uint32_t k = 0; k < 16; k++) {
    float a[8], b[8];
#pragma unroll
    for (int i = 0; i < 8; i++) {
      a[i] = tile_float<A_MN_MAJOR>(at.a, at.m + 8 * i + g, at.k + k);
      b[i] = tile_float<B_MN_MAJOR>(at.b, at.n + i / 2 * 8 + c + i % 2, at.k + k);
    }
#pragma unroll
    for (int i = 0; i < 64; i++) part[i / 8][i % 8] += a[i / 8] * b[i % 8];
  }
#pragma unroll
  for (int i = 0; i < 8; i++) {
#pragma unroll
    for (int j = 0; j < 8; j++) sums[i / 2][j / 2][i % 2 * 2 + j % 2] += part[i][j];
  }
}

}  // namespace blocksparse
