// The generic kernels' operands in shared memory.
//
// A *chunk* is a tile of BYTES of each of its rows. Eight warps share the streamed chunk, and each
// has 16 rows of the resident one.
#pragma once

#include "attention/softmax_bwd.cuh"
#include "cuda/gemm_sm80.cuh"

namespace attention {

constexpr int THREADS = 256, ROWS = 128, COLUMNS = 64;

template <typename T, int CHUNK_ROWS, int BYTES>
using Chunk = SharedTile<CHUNK_ROWS, BYTES / sizeof(T), sizeof(T)>;

// A thread's 16-byte vector of every row of a chunk. Working this out takes a long chain of
// instructions, so kernels do it ahead of the barrier that frees the chunk's buffer.
struct Source {
  const char *first;  // in row 0 of the sequence, or of page 0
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
  const int batch = keys && given(&p.a.page_table) ? 0 : tile.s.batch;
  const int64_t offset = rows ? offset_of(t, batch, side_start(tile, keys), head) + column : 0;
  return {(const char *)((const T *)t->data + offset), t->stride[1] * (int64_t)sizeof(T), rows,
          bytes};
}

// Where a row of a chunk comes from.
struct SourceRow {
  unsigned position;  // in the sequence; whatever lies outside it, or outside the head, is zero
  int64_t offset;     // from Source.first
};

// Starts the copies. find(row) gives a SourceRow.
template <int BYTES, int CHUNK_ROWS, typename Find>
DEVICE void fetch_chunk(char *chunk, const Source &source, Find find) {
  constexpr int VECTORS = BYTES / 16, ROWS_AT_ONCE = THREADS / VECTORS;
  const uint32_t to = shared_address(chunk) + vector_offset<Chunk<char, CHUNK_ROWS, BYTES>>(
                                                  threadIdx.x / VECTORS, threadIdx.x % VECTORS);
#pragma unroll
  for (int first = 0; first < CHUNK_ROWS; first += ROWS_AT_ONCE) {
    const SourceRow row = find(first + threadIdx.x / VECTORS);
    const bool exists = row.position < (unsigned)source.rows;
    copy_async(to + first * 128, source.first + (exists ? row.offset : 0),
               exists ? source.bytes : 0);
  }
}

template <typename T, Pass PASS, int BYTES>
DEVICE void fetch_resident(char *chunk, const Params &p, const WorkTile &tile, int operand,
                           int index) {
  const Source source =
      find_source<T, BYTES>(p, tile, KEYS_RESIDENT, operand, resident_head<PASS>(p, tile), index);
  fetch_chunk<BYTES, ROWS>(chunk, source, [&, first = tile.row](unsigned row) {
    const unsigned token = PASS == FWD ? divide(row, p.pack) : row;
    const int64_t head = PASS == FWD ? (row - token * p.pack.value) * p.a.q.stride[2] : 0;
    return SourceRow{first + token, (first + token) * source.stride + head * (int)sizeof(T)};
  });
}

template <typename T, Pass PASS, int BYTES>
DEVICE Source find_streamed(const Params &p, const WorkTile &tile, const Step &step, int operand,
                            int index) {
  return find_source<T, BYTES>(p, tile, !KEYS_RESIDENT, operand, streamed_head<PASS>(p, step),
                               index);
}

template <typename T, Pass PASS, int BYTES>
DEVICE void fetch_streamed(char *chunk, const Params &p, const WorkTile &tile, const Source &source,
                           const Step &step, int operand) {
  if (PASS == FWD && RARELY(given(&p.a.page_table))) {
    const PagedRow own = find_page(p, tile, step);
    const int64_t cell =
        offset_of(side_operand(p, true, operand), own.page, own.row, 0) * sizeof(T);
    return fetch_chunk<BYTES, COLUMNS>(chunk, source, [&](unsigned row) {
      return SourceRow{cell_start(step, row / CELL) + row % CELL,
                       __shfl_sync(ALL_LANES, cell, row / CELL * 4) + row % CELL * source.stride};
    });
  }
  fetch_chunk<BYTES, COLUMNS>(chunk, source, [&](unsigned row) {
    const unsigned position = cell_start(step, row / CELL) + row % CELL;
    return SourceRow{position, position * source.stride};
  });
}

template <typename T, int BYTES>
HOST_DEVICE int chunk_count(const Tensor *t) {
  return ((int)(t->shape[3] * sizeof(T)) + BYTES - 1) / BYTES;
}

// s += resident streamed'
template <typename T, int BYTES>
DEVICE void add_scores(float *s, const char *resident, const char *streamed) {
  gemm_nt<T>(s, Chunk<T, ROWS, BYTES>{shared_address(resident)}, threadIdx.x / 32 * 16,
             Chunk<T, COLUMNS, BYTES>{shared_address(streamed)});
}

}  // namespace attention
