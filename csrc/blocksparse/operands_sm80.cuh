// How the portable products gather their operands into shared memory.
//
// An operand's tile is 128 bytes deep along K, and is made of *lines* of 128 bytes. They run along
// K or, if MN-major, along M or N. Each of eight warps copies up to 16 neighbouring lines, four at
// a time, and each thread keeps to one vector of them. So all of a thread's copies come from one
// cell, and it follows the plan with a single lookup.
#pragma once

#include "blocksparse/kernels.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/vector.cuh"

namespace blocksparse {

constexpr int WARPS = 8, LINE_BYTES = 128;

template <typename T>
constexpr int DEPTH = LINE_BYTES / sizeof(T);

// The swizzle reverses the bits of the line's number. Unlike that of swizzle.cuh, it also spares
// conflicts where eight lanes write two vectors of four lines, or four vectors of two.
DEVICE uint32_t swizzle_of(uint32_t line) { return line % 2 * 4 + (line & 2) + line / 4 % 2; }

DEVICE uint32_t vector_offset(uint32_t line, uint32_t vector) {
  return line * LINE_BYTES + (vector ^ swizzle_of(line)) * 16;
}

// The byte offset in a tile of the element at `e` along M or N and `k` along K.
template <typename T, bool MN_MAJOR>
DEVICE uint32_t tile_offset(uint32_t e, uint32_t k) {
  const uint32_t line = MN_MAJOR ? e / DEPTH<T> * DEPTH<T> + k : e;
  const uint32_t column = MN_MAJOR ? e % DEPTH<T> : k;
  return vector_offset(line, column / VECTOR_LENGTH<T>) + column % VECTOR_LENGTH<T> * sizeof(T);
}

// The offset of the element that lies (e, k) past the one at `offset`. The two places must have no
// bit of a coordinate in common.
template <typename T, bool MN_MAJOR>
DEVICE uint32_t advanced(uint32_t offset, uint32_t e, uint32_t k) {
  const uint32_t step = tile_offset<T, MN_MAJOR>(e, k);
  return (offset ^ step % LINE_BYTES) + step / LINE_BYTES * LINE_BYTES;
}

// An operand in global memory, with strides in bytes. Its cells along K have an *index*, which in a
// packed tensor is that of plan.h. A line that ends within a vector goes on with zeros.
struct Matrix {
  const char *data;
  int64_t batch_stride, head_stride, index_stride, pitch;
  int64_t extent;   // along M or N
  int cells, tail;  // whole cells along K, and the elements after them
  int run_shift;    // log2 of the vectors that a line has side by side in memory
};

// `t` is [Z, H, E, K].
static inline Matrix dense_matrix(const Tensor &t, bool mn_major) {
  const int64_t size = dtype_size(t.dtype);
  // A single line may have an odd stride, and even copies of no bytes must be aligned.
  const int64_t pitch = t.stride[mn_major ? 3 : 2] * size & -16;
  return {(const char *)t.data,
          t.stride[0] * size,
          t.stride[1] * size,
          CELL * (mn_major ? pitch : size),
          pitch,
          t.shape[2],
          (int)(t.shape[3] / CELL),
          (int)(t.shape[3] % CELL),
          3};
}

static inline Matrix packed_matrix(const Tensor &t, const Plan &plan) {
  const int64_t size = dtype_size(t.dtype), pitch = t.shape[3] * size;
  return {(const char *)t.data,
          t.stride[0] * size,
          0,
          CELL * size,
          pitch,
          CELL,
          (int)max64(plan.last_cell + 1, 0),
          0,
          __builtin_ctzll(min64(pitch, LINE_BYTES) / 16)};
}

// A copy takes a cycle for each line that 128 contiguous bytes end up in. So the vectors of small
// 16-bit blocks change lines, within each four, until those bytes share one. They keep their banks.
template <typename T>
DEVICE uint32_t regrouped(const Matrix &x, uint32_t offset) {
  const uint32_t line = offset / LINE_BYTES, vector = offset / 16 % 8 ^ swizzle_of(line);
  return is_f32<T> ? offset
                   : offset ^ ((line & 7 >> x.run_shift) ^ vector >> x.run_shift) * LINE_BYTES;
}

// `advanced`, for a regrouped offset and multiples of 16.
template <typename T, bool MN_MAJOR>
DEVICE uint32_t advanced(const Matrix &x, uint32_t offset, uint32_t e, uint32_t k) {
  const uint32_t vectors = tile_offset<T, MN_MAJOR>(e, k) / 16 % 8;
  return advanced<T, MN_MAJOR>(offset ^ (vectors >> x.run_shift) * LINE_BYTES, e, k);
}

// Where a thread's first vector lies in a tile.
struct Coordinates {
  int e, k;
};

// Eight neighbouring lanes take 128 bytes that are contiguous in memory.
template <typename T, int EXTENT, bool MN_MAJOR>
DEVICE Coordinates own_coordinates(const Matrix &x) {
  const uint32_t lane = lane_index(), within = (1 << x.run_shift) - 1;
  const int line = threadIdx.x / 32 * (EXTENT / WARPS) + (lane >> x.run_shift) % 4;
  const int along = ((lane & within) + (lane >> 2 & ~within)) * VECTOR_LENGTH<T>;
  return MN_MAJOR ? Coordinates{line / DEPTH<T> * DEPTH<T> + along, line % DEPTH<T>}
                  : Coordinates{line, along};
}

struct Source {
  const char *first;  // the thread's first vector, in the cell whose index is 0
  int room;           // from there to the matrix's edge along M or N
};

template <typename T, bool MN_MAJOR>
DEVICE Source source_at(const Matrix &x, int64_t z, int64_t head, int64_t e, int k) {
  const int64_t offset =
      MN_MAJOR ? k % CELL * x.pitch + e * (int)sizeof(T) : e * x.pitch + k % CELL * (int)sizeof(T);
  return {x.data + z * x.batch_stride + head * x.head_stride + offset,
          (int)min64(x.extent - e, CELL)};
}

// Starts the thread's copies from the cell at `index`, with zeros for what lies outside the matrix.
// `k` is the thread's first place in a cell, and `to` that in shared memory. wgmma needs the
// swizzle of swizzle.cuh.
template <int EXTENT, bool MN_MAJOR, bool FOR_WGMMA = false>
DEVICE void copy_lines(uint32_t to, int k, const Matrix &x, Source source, uint32_t index) {
  const int depth = min(x.cells - (int)index, 1) * CELL + x.tail - k;
  const int lines = MN_MAJOR ? depth : source.room, length = MN_MAJOR ? source.room : depth;
  const char *from = source.first + index * x.index_stride;
#pragma unroll
  for (uint32_t line = 0; line < EXTENT / WARPS; line += 4) {
    copy_async_vector((to ^ line % 8 * (FOR_WGMMA ? 16 : 4)) + line * LINE_BYTES,
                      from + (uint64_t)line * (uint32_t)x.pitch,
                      ((int)line < lines) & (length > 0));
  }
}

// Hides where a value comes from. The compiler would else work it out again in every stage.
DEVICE uint32_t settled(uint32_t x) { return __shfl_sync(ALL_LANES, x, lane_index()); }

}  // namespace blocksparse
