// The portable kernels' operands in shared memory, and their products.
//
// A chunk is BYTES of each of its rows, kept as swizzled panels of 128 bytes. Eight warps share the
// streamed chunk, and each has 16 rows of the resident one. fp32 products are exact FMAs in the
// tensor cores' fragment layout.
#pragma once

#include "attention/softmax.cuh"
#include "cuda/gemm_sm80.cuh"

namespace attention {

constexpr int THREADS = 256, ROWS = 128, COLUMNS = 64;

template <int CHUNK_ROWS>
DEVICE uint32_t chunk_offset(uint32_t row, uint32_t vector) {
  return vector / 8 * (CHUNK_ROWS * 128) + swizzled(row, vector % 8);
}

// A thread's 16-byte vector of every row of a chunk. Working this out takes a long chain of
// instructions, so kernels do it ahead of the barrier that frees the chunk's buffer.
struct Source {
  const char *first;  // in row 0 of the sequence
  int64_t stride;     // in bytes
  int rows, bytes;    // that exist
};

template <typename T, int BYTES>
DEVICE Source find_source(const Params &p, const WorkTile &tile, bool keys, int operand, int head,
                          int index) {
  const Tensor *t = side_operand(p, keys, operand);
  const int column = (index * (BYTES / 16) + threadIdx.x % (BYTES / 16)) * VECTOR_LENGTH<T>;
  const int bytes = min(((int)t->shape[3] - column) * (int)sizeof(T), 16);
  const int rows = bytes > 0 ? side_length(tile, keys) : 0;
  const int64_t offset =
      rows ? offset_of(t, tile.s.batch, side_start(tile, keys), head) + column : 0;
  return {(const char *)((const T *)t->data + offset), t->stride[1] * (int64_t)sizeof(T), rows,
          bytes};
}

// Starts the copies. position(row) says which row of the sequence goes where; whatever lies outside
// the sequence or the head is zero.
template <int BYTES, int CHUNK_ROWS, typename Position>
DEVICE void fetch_chunk(char *chunk, const Source &source, Position position) {
  constexpr int VECTORS = BYTES / 16, ROWS_AT_ONCE = THREADS / VECTORS;
  const uint32_t to = shared_address(chunk) +
                      chunk_offset<CHUNK_ROWS>(threadIdx.x / VECTORS, threadIdx.x % VECTORS);
#pragma unroll
  for (int first = 0; first < CHUNK_ROWS; first += ROWS_AT_ONCE) {
    const unsigned row = position(first + threadIdx.x / VECTORS);
    const bool exists = row < (unsigned)source.rows;
    copy_async(to + first * 128, source.first + (exists ? row : 0) * source.stride,
               exists ? source.bytes : 0);
  }
}

template <typename T, Pass PASS, int BYTES>
DEVICE void fetch_resident(char *chunk, const Params &p, const WorkTile &tile, int operand,
                           int index) {
  const Source source =
      find_source<T, BYTES>(p, tile, KEYS_RESIDENT, operand, resident_head<PASS>(p, tile), index);
  fetch_chunk<BYTES, ROWS>(chunk, source, [first = tile.row](unsigned row) { return first + row; });
}

template <typename T, Pass PASS, int BYTES>
DEVICE Source find_streamed(const Params &p, const WorkTile &tile, const Step &step, int operand,
                            int index) {
  return find_source<T, BYTES>(p, tile, !KEYS_RESIDENT, operand, streamed_head<PASS>(p, step),
                               index);
}

template <int BYTES>
DEVICE void fetch_streamed(char *chunk, const Source &source, const Step &step) {
  fetch_chunk<BYTES, COLUMNS>(
      chunk, source, [&](unsigned row) { return cell_start(step, row / CELL) + row % CELL; });
}

template <typename T, int BYTES>
HOST_DEVICE int chunk_count(const Tensor *t) {
  return ((int)(t->shape[3] * sizeof(T)) + BYTES - 1) / BYTES;
}

// s += resident streamed'
template <typename T, int BYTES>
DEVICE void add_products(float (&s)[COLUMNS / 2], const char *resident, const char *streamed) {
  const int lane = lane_index(), first_row = threadIdx.x / 32 * 16;
  if constexpr (is_f32<T>) {
#pragma unroll 1
    for (int vector = 0; vector < BYTES / 16; vector++) {
#pragma unroll
      for (int i = 0; i < COLUMNS / 2; i++) {
        const float4 a =
            *(const float4 *)(resident + chunk_offset<ROWS>(
                                             first_row + lane / 4 + 8 * fragment_half(i), vector));
        const float4 b =
            *(const float4 *)(streamed + chunk_offset<COLUMNS>(fragment_column(i), vector));
        s[i] += fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, a.w * b.w)));
      }
    }
  } else {
    gemm_nt<T>(s, SharedTile<ROWS, BYTES / 2>{shared_address(resident)}, first_row,
               SharedTile<COLUMNS, BYTES / 2>{shared_address(streamed)});
  }
}

// out += weights streamed
template <typename T, int COUNT>
DEVICE void add_weighted(float (&out)[COUNT], const Operand<T, COLUMNS> &weights,
                         const char *streamed) {
  const int lane = lane_index();
  if constexpr (is_f32<T>) {
#pragma unroll 1
    for (int source = 0; source < 4; source++) {
#pragma unroll
      for (int j = 0; j < COLUMNS / 4; j++) {
        const int first = j / 2 * 4 + j % 2, row = j / 2 * 8 + source * 2 + j % 2;
        const float top = __uint_as_float(__shfl_sync(ALL_LANES, weights.words[first], source, 4));
        const float bottom =
            __uint_as_float(__shfl_sync(ALL_LANES, weights.words[first + 2], source, 4));
#pragma unroll
        for (int i = 0; i < COUNT; i += 4) {
          const float2 v =
              *(const float2 *)(streamed + chunk_offset<COLUMNS>(row, i / 2 + lane % 4 / 2) +
                                lane % 2 * 8);
          out[i] += top * v.x, out[i + 1] += top * v.y;
          out[i + 2] += bottom * v.x, out[i + 3] += bottom * v.y;
        }
      }
    }
  } else {
    gemm_nn(out, weights, SharedTile<COLUMNS, 2 * COUNT>{shared_address(streamed)});
  }
}

}  // namespace attention
