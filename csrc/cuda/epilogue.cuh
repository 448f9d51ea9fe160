// Stores of a warp's fragment (fragment.cuh) to global memory.
#pragma once

#include "cuda/divisor.cuh"
#include "cuda/fragment.cuh"
#include "cuda/ptx/pair.cuh"
#include "cuda/swizzle.cuh"

// Where a fragment goes: the rows of a matrix from `first_row` on, of which only a corner may
// exist. Row r lies at r / pack * stride + r % pack * inner_stride; `pack` above 1 needs `vectors`.
struct Destination {
  void *data;
  int64_t stride;
  int rows, columns;
  bool vectors;  // rows are whole, aligned 16-byte vectors
  bool add;      // to what is there; no other thread may be writing it
  int first_row;
  Divisor pack;
  int64_t inner_stride;
};

DEVICE int64_t row_offset(const Destination &to, int row) {
  const int outer = divide(to.first_row + row, to.pack);
  return outer * to.stride + (to.first_row + row - outer * (int)to.pack.value) * to.inner_stride;
}

template <int N>
DEVICE void store_fragment_f32(Destination to, const float *x) {
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int row = lane_index() / 4 + 8 * half;
    if (row >= to.rows) continue;
    float *first = (float *)to.data + row_offset(to, row) + fragment_column(0);
#pragma unroll
    for (int i = 2 * half; i < N / 2; i += 4) {
      float *target = first + i / 4 * 8;
      if (fragment_column(i) >= to.columns) continue;
      if (to.vectors && !to.add) {
        *(float2 *)target = make_float2(x[i], x[i + 1]);
        continue;
      }
      target[0] = to.add ? target[0] + x[i] : x[i];
      if (fragment_column(i + 1) < to.columns) target[1] = to.add ? target[1] + x[i + 1] : x[i + 1];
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
  int64_t offsets[CHUNKS / 2];  // of the rows whose vectors this lane writes
#pragma unroll
  for (int pass = 0; pass < CHUNKS / 2; pass++)
    offsets[pass] = (to.first_row + lane / CHUNKS) * to.stride + pass * (32 / CHUNKS) * to.stride;
  if (to.pack.value > 1) {
#pragma unroll
    for (int pass = 0; pass < CHUNKS / 2; pass++)
      offsets[pass] = row_offset(to, pass * (32 / CHUNKS) + lane / CHUNKS);
  }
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
          uint4 *target = (uint4 *)(corner + offsets[pass] + chunk * 8);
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
        T *target = corner + (to.first_row + row) * to.stride + column;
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
        T *target = corner + to.first_row * to.stride + column;
#pragma unroll
        for (int row = 0; row < 16; row++, target += to.stride) {
          if (row < to.rows) *target = values[row];
        }
      }
    }
  }
}

// The rest serves rows that are scattered over a tensor, and needs no shared memory. The *quad* of
// lanes that shares a row of a fragment holds it as vectors of eight 16-bit elements, in turn.
constexpr int QUAD_COLUMNS = 32;

// Word j of lane i changes places with word i of lane j.
DEVICE uint4 transpose_in_quad(uint32_t (&w)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = threadIdx.x & bit;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if (i & bit) continue;
      const uint32_t got = __shfl_xor_sync(ALL_LANES, upper ? w[i] : w[i + bit], bit);
      w[i] = upper ? got : w[i], w[i + bit] = upper ? w[i + bit] : got;
    }
  }
  return make_uint4(w[0], w[1], w[2], w[3]);
}

// `sums` starts at this lane's first element of the row.
template <typename T, int COUNT>
DEVICE void round_quad_row(const float *sums, float factor, uint4 *row) {
#pragma unroll
  for (int n = 0; n < COUNT; n++, sums += 16) {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
      words[i] = pack_pair<T>(sums[4 * i] * factor, sums[4 * i + 1] * factor);
    row[n] = transpose_in_quad(words);
  }
}

// The columns from `column` on of the row at `offset`. Those past its end read as zero.
template <int COUNT>
DEVICE void load_quad_row(const Tensor &t, int64_t offset, int column, bool vectors, uint4 *row) {
  const uint16_t *from = (const uint16_t *)t.data + offset;
  column += threadIdx.x % 4 * 8;
#pragma unroll
  for (int i = 0; i < COUNT; i++, column += QUAD_COLUMNS) {
    row[i] = make_uint4(0, 0, 0, 0);
    if (vectors && column < t.shape[3]) row[i] = __ldcs((const uint4 *)(from + column));
#pragma unroll 1
    for (int c = column + 7; !vectors && c >= column; c--) {
      const uint4 old = row[i];
      const uint32_t bits = c < t.shape[3] ? from[c * t.stride[3]] : 0;
      row[i] = make_uint4(old.x << 16 | bits, old.y << 16 | old.x >> 16, old.z << 16 | old.y >> 16,
                          old.w << 16 | old.z >> 16);
    }
  }
}

// The rows of `t` are contiguous.
template <int COUNT>
DEVICE void store_quad_row(const Tensor &t, int64_t offset, int column, bool vectors,
                           const uint4 *row) {
  uint16_t *to = (uint16_t *)t.data + offset;
  column += threadIdx.x % 4 * 8;
#pragma unroll
  for (int i = 0; i < COUNT; i++, column += QUAD_COLUMNS) {
    uint4 rest = row[i];
    if (vectors && column < t.shape[3]) __stcs((uint4 *)(to + column), rest);
#pragma unroll 1
    for (int c = column; !vectors && c < min(column + 8, (int)t.shape[3]); c++) {
      to[c] = (uint16_t)rest.x;
      rest = make_uint4(rest.x >> 16 | rest.y << 16, rest.y >> 16 | rest.z << 16,
                        rest.z >> 16 | rest.w << 16, rest.w >> 16);
    }
  }
}
