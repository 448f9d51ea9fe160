// One warp's share of the portable kernel: sums [ROWS, COLUMNS] += A [ROWS, K] B [K, COLUMNS].
//
// The sums are accumulators of mma.cuh, whichever instruction makes them. Unlike gemm_sm80.cuh,
// which gives a warp 16 rows, this uses each fragment of B several times, and so reads far less
// shared memory.
#pragma once

#include "blocksparse/operands_sm80.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/tf32.cuh"

namespace blocksparse {

constexpr int A_BYTES = PANEL_ROWS * LINE_BYTES;  // of a stage; B follows

// With fp32 operands, both kinds of tensor-core instruction multiply in TF32.
enum Instruction { BY_FMA, BY_MMA, BY_WGMMA };

// A block of threads makes 128 x N of the result.
template <typename T_, Instruction BY, int N_, bool A_MN_MAJOR_, bool B_MN_MAJOR_>
struct Shape {
  using T = T_;
  static constexpr bool FMA = BY == BY_FMA, WGMMA = BY == BY_WGMMA;
  static constexpr bool A_MN_MAJOR = A_MN_MAJOR_, B_MN_MAJOR = B_MN_MAJOR_;
  static constexpr int N = N_, STAGE_BYTES = A_BYTES + N * LINE_BYTES;
  static constexpr int ROWS = WGMMA ? 16 : N < 128 ? 32 : 64;
  static constexpr int WARPS_ACROSS = WARPS * ROWS / PANEL_ROWS, COLUMNS = N / WARPS_ACROSS;
  using Sums = float[ROWS / CELL][COLUMNS / CELL][8];
};

template <typename S>
DEVICE uint32_t warp_row() {
  return threadIdx.x / 32 / S::WARPS_ACROSS * S::ROWS;
}

template <typename S>
DEVICE uint32_t warp_column() {
  return threadIdx.x / 32 % S::WARPS_ACROSS * S::COLUMNS;
}

// Tensor cores take a stage in four *slices* of 32 bytes along K.
constexpr int SLICES = 4;

template <typename S>
struct Fragments {
  uint32_t a[S::ROWS / CELL][4], b[S::COLUMNS / CELL][4];
};

// The offset that this lane reads for the 16 elements at `e` in a tile's first slice, to get them
// in the order of mma's A fragment, or of two B fragments. ldmatrix cannot transpose floats.
template <typename T, bool MN_MAJOR, bool OF_A>
DEVICE uint32_t fragment_offset(uint32_t e) {
  const uint32_t lane = lane_index(), row = lane % 8;
  if (is_f32<T> && MN_MAJOR) return tile_offset<T, true>(e + lane / 4, lane % 4);
  const uint32_t across = OF_A ? lane / 8 % 2 : lane / 16, deep = OF_A ? lane / 16 : lane / 8 % 2;
  return tile_offset<T, MN_MAJOR>(e + across * 8 + !MN_MAJOR * row,
                                  deep * VECTOR_LENGTH<T> + MN_MAJOR * row);
}

template <typename T, bool MN_MAJOR, bool OF_A, int COUNT>
DEVICE void load_fragments(uint32_t (&out)[COUNT][4], const Matrix &a, uint32_t first, int slice) {
  constexpr int HALF = VECTOR_LENGTH<T>;
#pragma unroll
  for (int n = 0; n < COUNT; n++) {
    if constexpr (is_f32<T> && MN_MAJOR) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int across = OF_A ? i % 2 : i / 2, deep = OF_A ? i / 2 : i % 2;
        out[n][i] = load_shared_word(
            advanced<T, true>(first, CELL * n + 8 * across, (2 * slice + deep) * HALF));
      }
    } else if constexpr (OF_A && !is_f32<T>) {
      load_matrices<MN_MAJOR>(out[n], advanced<T, MN_MAJOR>(a, first, CELL * n, CELL * slice));
    } else {
      load_matrices<MN_MAJOR>(out[n], advanced<T, MN_MAJOR>(first, CELL * n, 2 * slice * HALF));
    }
  }
}

// Where the lane's reads of a stage start.
struct Offsets {
  uint32_t a, b;
};

template <typename S>
DEVICE Offsets first_offsets(const Matrix &a) {
  using T = typename S::T;
  const uint32_t m = warp_row<S>(), n = warp_column<S>(), lane = lane_index();
  if (S::FMA) {
    return {settled(tile_offset<T, S::A_MN_MAJOR>(m + lane / 4, 0)),
            settled(A_BYTES + tile_offset<T, S::B_MN_MAJOR>(n + lane % 4 * 2, 0))};
  }
  return {settled(regrouped<T>(a, fragment_offset<T, S::A_MN_MAJOR, true>(m))),
          settled(A_BYTES + fragment_offset<T, S::B_MN_MAJOR, false>(n))};
}

template <typename S>
DEVICE void load_slice(Fragments<S> &f, const Matrix &a, uint32_t stage, Offsets at, int slice) {
  load_fragments<typename S::T, S::A_MN_MAJOR, true>(f.a, a, stage + at.a, slice);
  load_fragments<typename S::T, S::B_MN_MAJOR, false>(f.b, a, stage + at.b, slice);
}

template <int COUNT>
DEVICE void round_to_tf32(uint32_t (&words)[COUNT][4]) {
#pragma unroll
  for (int i = 0; i < 4 * COUNT; i++)
    words[i / 4][i % 4] = to_tf32(__uint_as_float(words[i / 4][i % 4]));
}

template <typename S>
DEVICE void multiply_slice(typename S::Sums &sums, Fragments<S> &f) {
  using T = typename S::T;
  if constexpr (is_f32<T>) round_to_tf32(f.a), round_to_tf32(f.b);
#pragma unroll
  for (int i = 0; i < S::ROWS / CELL; i++) {
#pragma unroll
    for (int n = 0; n < S::COLUMNS / 8; n++) {
      const int j = i % 2 ? S::COLUMNS / 8 - 1 - n : n;  // to and fro, which reuses an operand
      const uint32_t *b = f.b[j / 2] + j % 2 * 2;
      if constexpr (is_f32<T>) {
        mma_tf32(sums[i][j / 2] + j % 2 * 4, f.a[i], b[0], b[1]);
      } else {
        mma<T>(sums[i][j / 2] + j % 2 * 4, f.a[i], b[0], b[1]);
      }
    }
  }
}

// Four floats from `k` on, for the element `e` past the one at `first`.
template <bool MN_MAJOR>
DEVICE void load_four(float *out, uint32_t first, int e, int k) {
  if constexpr (MN_MAJOR) {
#pragma unroll
    for (int i = 0; i < 4; i++)
      out[i] = *(const float *)(dynamic_shared() + advanced<float, true>(first, e, k + i));
  } else {
    load_vectors<4>((const float *)(dynamic_shared() + advanced<float, false>(first, e, k)), out);
  }
}

// Adds the products of the cells at `k` by FMA. `stage` counts from the start of shared memory. The
// 16 terms are summed apart from the total, which keeps long sums as accurate as cuBLAS's.
template <typename S>
DEVICE void multiply_floats(typename S::Sums &sums, uint32_t stage, Offsets at, uint32_t k) {
  constexpr int M = S::ROWS / 8, N = S::COLUMNS / 4;
  float part[M][N] = {};
#pragma unroll(M *N > 16 ? 1 : 2)
  for (uint32_t half = 0; half < CELL; half += 8) {
    const uint32_t first_a = advanced<float, S::A_MN_MAJOR>(stage + at.a, 0, k + half);
    const uint32_t first_b = advanced<float, S::B_MN_MAJOR>(stage + at.b, 0, k + half);
#pragma unroll
    for (int done = 0; done < 8; done += 4) {
      float a[M][4], b[N][4];
#pragma unroll
      for (int i = 0; i < M; i++) load_four<S::A_MN_MAJOR>(a[i], first_a, 8 * i, done);
#pragma unroll
      for (int j = 0; j < N; j++) load_four<S::B_MN_MAJOR>(b[j], first_b, j / 2 * 8 + j % 2, done);
#pragma unroll
      for (int t = 0; t < 4; t++) {
#pragma unroll
        for (int i = 0; i < M * N; i++) part[i / N][i % N] += a[i / N][t] * b[i % N][t];
      }
    }
  }
#pragma unroll
  for (int i = 0; i < M; i++) {
#pragma unroll
    for (int j = 0; j < N; j++) sums[i / 2][j / 4][j / 2 % 2 * 4 + i % 2 * 2 + j % 2] += part[i][j];
  }
}

}  // namespace blocksparse
