// Packed sequences. Kernels cannot reject bad offsets, so every read clamps them to the rows that
// exist.
#pragma once

#include "core/tensor.h"

typedef struct {
  int64_t start, length;
} Span;

HOST_DEVICE int64_t sequence_count(const Tensor *offsets) { return offsets->shape[0] - 1; }

HOST_DEVICE int64_t sequence_start(const Tensor *offsets, int64_t n, int64_t rows) {
  return clamp64(load_index(offsets, n * offsets->stride[0]), 0, rows);
}

// The rows of sequence n; all `rows` of them when there are no offsets.
HOST_DEVICE Span sequence_span(const Tensor *offsets, int64_t n, int64_t rows) {
  Span span = {0, rows};
  if (given(offsets)) {
    span.start = sequence_start(offsets, n, rows);
    span.length = max64(sequence_start(offsets, n + 1, rows) - span.start, 0);
  }
  return span;
}

// The sequence that holds `row`, or sequence_count() if the row is past the last offset.
HOST_DEVICE int64_t sequence_of_row(const Tensor *offsets, int64_t row, int64_t rows) {
  int64_t low = 0, high = sequence_count(offsets);
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (sequence_start(offsets, middle + 1, rows) > row) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// Tiles that restart in each sequence, numbered without a prefix sum: sequence n owns the numbers
// from start / tile + n on. That leaves at most one unused number after each sequence.
HOST_DEVICE int64_t packed_tile_count(const Tensor *offsets, int64_t rows, int64_t tile) {
  return sequence_count(offsets) > 0 ? rows / tile + sequence_count(offsets) : 0;
}

typedef struct {
  int64_t sequence;
  int64_t row;  // within the sequence; an unused number gives a row at or past its end
} PackedTile;

HOST_DEVICE PackedTile packed_tile(const Tensor *offsets, int64_t rows, int64_t tile,
                                   int64_t number) {
  int64_t low = 0, high = sequence_count(offsets) - 1;
  while (low < high) {
    const int64_t middle = (low + high + 1) / 2;
    if (sequence_start(offsets, middle, rows) / tile + middle <= number) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  const int64_t index = number - (sequence_start(offsets, low, rows) / tile + low);
  const PackedTile found = {low, index < 0 ? rows : index * tile};
  return found;
}
