// A ROWS x WIDTH tile of a matrix in shared memory, and its loads.
//
// The tile is a sequence of *panels*. Each holds PANEL columns of every row, swizzled as in
// swizzle.cuh: rows of 128 bytes if the width is a multiple of that, and otherwise of 64 or 32.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/swizzle.cuh"

template <int ROWS_, int WIDTH_, int ELEMENT_BYTES = 2>
struct SharedTile {
  static constexpr int ROWS = ROWS_, WIDTH = WIDTH_, BYTES = ROWS * WIDTH * ELEMENT_BYTES;
  static constexpr int ROW_BYTES = WIDTH * ELEMENT_BYTES % 64    ? 32
                                   : WIDTH * ELEMENT_BYTES % 128 ? 64
                                                                 : 128;  // of a panel
  static constexpr int PANEL = ROW_BYTES / ELEMENT_BYTES, PANELS = WIDTH / PANEL;
  static constexpr int PANEL_BYTES = ROWS * ROW_BYTES;
  uint32_t address;  // a multiple of 8 * ROW_BYTES
};

// The tile from `row` on, a multiple of 8. Its panels stay PANEL_BYTES apart.
template <typename Tile>
DEVICE Tile from_row(Tile tile, uint32_t row) {
  return {tile.address + row * Tile::ROW_BYTES};
}

// The byte offset of a row's 16-byte vector.
template <typename Tile>
DEVICE uint32_t vector_offset(uint32_t row, uint32_t vector) {
  constexpr int PER_PANEL = Tile::ROW_BYTES / 16;
  return vector / PER_PANEL * Tile::PANEL_BYTES +
         swizzled<Tile::ROW_BYTES>(row, vector % PER_PANEL);
}

// Eight neighbouring lanes start the cp.async of one row, each a vector of every panel. Whatever
// lies past the first `bytes` becomes zero.
template <typename Tile>
DEVICE void copy_row_async(Tile tile, int row, const void *from, int bytes) {
  static_assert(Tile::ROW_BYTES == 128, "eight lanes cover 128 bytes");
  const int vector = threadIdx.x % 8;
#pragma unroll
  for (int panel = 0; panel < Tile::PANELS; panel++) {
    const int first = panel * 128 + vector * 16;
    copy_async(tile.address + panel * Tile::PANEL_BYTES + swizzled(row, vector),
               (const char *)from + first, max(min(bytes - first, 16), 0));
  }
}

// The same for a row that is as wide as the tile, or all zeros. This takes far fewer instructions.
template <typename Tile>
DEVICE void copy_whole_row_async(Tile tile, int row, const void *from, bool valid) {
  const int vector = threadIdx.x % 8;
#pragma unroll
  for (int panel = 0; panel < Tile::PANELS; panel++) {
    copy_async_vector(tile.address + panel * Tile::PANEL_BYTES + swizzled(row, vector),
                      (const uint4 *)from + panel * 8 + vector, valid);
  }
}

// THREADS threads start the cp.async of `count` rows of a 16-bit tensor, from t[i, first, k] on.
// The tile's other rows become zero.
template <int THREADS, typename Tile>
DEVICE void copy_tile_async(Tile tile, const Tensor &t, int i, int first, int k, int count) {
#pragma unroll
  for (int row = threadIdx.x / 8; row < Tile::ROWS; row += THREADS / 8) {
    const bool present = row < count;
    const int64_t offset = offset_of(&t, i, present ? first + row : 0, k);
    copy_row_async(tile, row, (const uint16_t *)t.data + offset, present ? 2 * (int)t.shape[3] : 0);
  }
}

// One thread starts the TMA load of the box at (i, j, k, column) into each panel. The map's box is
// PANEL wide, and its swizzle is ROW_BYTES.
template <typename Tile>
DEVICE void tma_load_tile(Tile tile, const TensorMap *map, uint32_t barrier, int i, int j, int k,
                          int column = 0) {
#pragma unroll
  for (int panel = 0; panel < Tile::PANELS; panel++) {
    tma_load(tile.address + panel * Tile::PANEL_BYTES, map, barrier, i, j, k,
             column + panel * Tile::PANEL);
  }
}
