// Swizzled tiles in shared memory, and how wgmma is told about them.
//
// A tile has rows of 32, 64 or 128 bytes and starts on a multiple of eight rows' bytes. The 16-byte
// chunks of each 128 bytes are permuted as TMA and wgmma expect, which also frees ldmatrix from
// bank conflicts.
#pragma once

#include "cuda/types.cuh"

// The byte offset of a row's 16-byte chunk.
template <int ROW_BYTES = 128>
HOST_DEVICE uint32_t swizzled(uint32_t row, uint32_t chunk) {
  return row * ROW_BYTES + ((chunk ^ (row * ROW_BYTES / 128 % (ROW_BYTES / 16))) << 4);
}

// An operand of wgmma at shared address `address`.
// - Rows along M or N (not transposed): the next 16 of K lie 32 bytes on.
// - Rows along K (transposed): the next 16 of K lie 16 rows on. If M or N is longer than a row, it
//   goes on in another tile `next_tile` bytes on.
template <int ROW_BYTES = 128>
DEVICE uint64_t matrix_descriptor(uint32_t address, uint32_t next_tile = 16) {
  constexpr uint64_t mode = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : 3;
  const uint32_t low = (address & 0x3ffff) >> 4 | (next_tile >> 4) << 16;
  return low | (uint64_t)(8 * ROW_BYTES >> 4) << 32 | mode << 62;
}

// The same operand, `bytes` further on.
DEVICE uint64_t advance_descriptor(uint64_t descriptor, uint32_t bytes) {
  return (descriptor & 0xffffffff00000000ULL) | (uint32_t)((uint32_t)descriptor + (bytes >> 4));
}
