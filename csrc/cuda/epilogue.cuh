// Stores of a warp's fragment (fragment.cuh) to global memory.
#pragma once

#include "cuda/fragment.cuh"
#include "cuda/ptx/pair.cuh"
#include "cuda/swizzle.cuh"

// Where a fragment goes: rows `stride` elements apart, of which only a corner may exist.
struct Destination {
  void *data;
  int64_t stride;
  int rows, columns;
  bool vectors;  // rows are whole, aligned 16-byte vectors
  bool add;      // to what is there; no other thread may be writing it
};

template <int N>
DEVICE void store_fragment_f32(Destination to, const float *x) {
  float *first = (float *)to.data + lane_index() / 4 * to.stride + fragment_column(0);
#pragma unroll
  for (int i = 0; i < N / 2; i++) {
    if (lane_index() / 4 + 8 * fragment_half(i) < to.rows && fragment_column(i) < to.columns) {
      float *target = first + 8 * fragment_half(i) * to.stride + i / 4 * 8 + i % 2;
      *target = to.add ? *target + x[i] : x[i];
    }
  }
}

// Rounds to fp16 or bf16 and writes whole rows, up to 64 columns at a time. `staging` is shared
// memory for 16 such rows, which belongs to this warp.
template <typename T, int N>
DEVICE void store_fragment(Destination to, const float *x, char *staging) {
  constexpr int PANEL = N % 32 ? 16 : N % 64 ? 32 : 64, CHUNKS = PANEL / 8, ROW_BYTES = 2 * PANEL;
  // Through a shuffle, or the addresses below are hoisted out of persistent loops and spilled.
  const int lane = __shfl_sync(ALL_LANES, lane_index(), lane_index()) & 31;
#pragma unroll
  for (int first = 0; first < N; first += PANEL) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < PANEL / 2; i += 2) {
      const uint32_t at =
          swizzled<ROW_BYTES>(lane / 4 + 8 * fragment_half(i), i / 4) + lane % 4 * 4;
      *(uint32_t *)(staging + at) = pack_pair<T>(x[first / 2 + i], x[first / 2 + i + 1]);
    }
    __syncwarp();
    T *corner = (T *)to.data + first;
    const int columns = min(to.columns - first, PANEL);
    if (to.vectors) {
#pragma unroll
      for (int pass = 0; pass < CHUNKS / 2; pass++) {
        const int row = pass * (32 / CHUNKS) + lane / CHUNKS, chunk = lane % CHUNKS;
        const uint4 vector = *(const uint4 *)(staging + swizzled<ROW_BYTES>(row, chunk));
        if (row < to.rows && chunk * 8 < columns) {
          uint4 *target = (uint4 *)(corner + row * to.stride + chunk * 8);
          if (to.add) {
            add_to_vector<T>(target, vector);
          } else {
            *target = vector;
          }
        }
      }
    } else if (to.add) {
#pragma unroll 1
      for (int i = lane; i < min(to.rows, 16) * PANEL; i += 32) {
        const int row = i / PANEL, column = i % PANEL;
        if (column >= columns) continue;
        const T value = ((const T *)(staging + swizzled<ROW_BYTES>(row, column / 8)))[column % 8];
        T *target = corner + row * to.stride + column;
        *target = from_float<T>(to_float(*target) + to_float(value));
      }
    } else {
#pragma unroll 1
      for (int column = lane; column < columns; column += 32) {
        T values[16];
#pragma unroll
        for (int row = 0; row < 16; row++) {
          values[row] = ((const T *)(staging + swizzled<ROW_BYTES>(row, column / 8U)))[column % 8U];
        }
        T *target = corner + column;
#pragma unroll
        for (int row = 0; row < 16; row++, target += to.stride) {
          if (row < to.rows) *target = values[row];
        }
      }
    }
  }
}
