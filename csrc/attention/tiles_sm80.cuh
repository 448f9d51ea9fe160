// Copies and products of the tiles of fwd_sm80.cu and bwd_sm80.cu.
//
// Shared memory delivers one ldmatrix in the time of two mma, so a warp holds several fragments,
// one below the other, and uses each load for all of them.
#pragma once

#include "attention/score_mod.cuh"

namespace attention {

// A value that all lanes hold. Before Hopper, the compiler knows that of a reduction's result but
// not of a shuffle's, and guards every branch that depends on the latter.
DEVICE int uniform(int x) { return (int)__reduce_or_sync(ALL_LANES, x); }

// next_step, with a short way for a step that is one mask block and leaves others inspected.
template <Pass PASS, int ROWS, int COLUMNS>
DEVICE Step take_step(const Params &p, const WorkTile &t, BlockIterator *blocks) {
  const unsigned others = blocks->live & (blocks->live - 1);
  if (RARELY(others == 0 || p.mask_block != COLUMNS)) {
    Step step = next_step<PASS, ROWS, COLUMNS>(p, t, blocks);
    step.flags = uniform(step.flags);
    return step;
  }
  const int index = __ffs(blocks->live) - 1;
  int flags = uniform(lane_index() == index ? blocks->inspected : 0);
  const int warps = flags >> 8;
  flags &= flags & SOME_BIASED ? 0xff & ~SOME_HIDDEN : 0xff;
  blocks->live = others;
  return {blocks->base + index * COLUMNS + (int)(lane_index() / 4U * CELL % COLUMNS), warps,
          p.plain && !given(&p.a.seed) ? flags : flags | MODIFIED, blocks->head};
}

// Where a tile's streamed operand or statistic lies. Kernels keep this in shared memory.
struct __align__(16) Source {
  const char *first;  // position 0 of the sequence, or of page 0
  uint32_t stride;    // in bytes, from one position to the next
  int width;
};

DEVICE Source source_of(const Tensor &t, int batch, int first, int head) {
  return {(const char *)t.data + 2 * offset_of(&t, batch, first, head), 2 * (uint32_t)t.stride[1],
          (int)t.shape[3]};
}

// The lanes that copy one row, each a vector of every panel.
template <typename Tile>
constexpr int ROW_LANES = Tile::ROW_BYTES / 16;

// A warp starts the copies of COUNT rows of a tile, from `first` on. find(i) is the address of the
// i-th. Only `present` of them exist, each with `width` elements, and the rest becomes zero.
template <int COUNT, typename Tile, typename Find>
DEVICE void copy_rows(Tile tile, int first, int present, int width, Find find) {
  const int vector = lane_index() % ROW_LANES<Tile>;
#pragma unroll 1
  for (int i = lane_index() / ROW_LANES<Tile>; i < COUNT; i += 32 / ROW_LANES<Tile>) {
    const char *from = find(i) + 16 * vector;
    const int left = i < present ? width - 8 * vector : 0;
#pragma unroll
    for (int panel = 0; panel < Tile::PANELS; panel++) {
      copy_async(tile.address + panel * Tile::PANEL_BYTES + vector_offset<Tile>(first + i, vector),
                 from + panel * Tile::ROW_BYTES, 2 * min(max(left - panel * Tile::PANEL, 0), 8));
    }
  }
}

// The same for the positions from `start` on, with a short way where all exist as whole vectors.
template <int COUNT, typename Tile>
DEVICE void copy_run(Tile tile, int first, int present, Source source, unsigned start) {
  constexpr int AT_ONCE = 32 / ROW_LANES<Tile>;
  static_assert(COUNT % AT_ONCE == 0, "every lane takes as many vectors");
  if (RARELY((present < COUNT) | (source.width % 8 != 0))) {
    return copy_rows<COUNT>(tile, first, present, source.width, [&](int i) {
      return source.first + (uint64_t)(i < present ? start + i : 0) * source.stride;
    });
  }
  const unsigned row = lane_index() / ROW_LANES<Tile>, vector = lane_index() % ROW_LANES<Tile>;
  const uint32_t to = tile.address + vector_offset<Tile>(first + row, vector);
#pragma unroll
  for (int i = 0; i < COUNT; i += AT_ONCE) {
    const char *from = source.first + 16 * vector + (uint64_t)(start + row + i) * source.stride;
#pragma unroll
    for (int panel = 0; panel < Tile::PANELS; panel++) {
      const bool exists = (int)(8 * vector) + panel * Tile::PANEL < source.width;
      copy_async((to ^ i % 8 * 16) + i * Tile::ROW_BYTES + panel * Tile::PANEL_BYTES,
                 from + panel * Tile::ROW_BYTES, exists ? 16 : 0);
    }
  }
}

// The part of a tile from (row, column) on that is WIDTH wide, as a factor of a product. `column`
// is a multiple of WIDTH.
template <typename Tile, int WIDTH = Tile::WIDTH>
struct Factor {
  Tile tile;
  int row, column;
};

// Loads the 16 x 16 block at (row, column) of a factor. Its quarters come column by column, or with
// ACROSS row by row.
template <bool TRANSPOSE, bool ACROSS, typename Tile, int WIDTH>
DEVICE void load_block(uint32_t *words, Factor<Tile, WIDTH> x, int row, int column) {
  const unsigned lane = lane_index(), own_row = ACROSS ? lane / 16 * 8 + lane % 8 : lane % 16;
  const unsigned vector = x.column / 8U + (ACROSS ? lane / 8 % 2 : lane / 16);
  const unsigned in_panel = column % Tile::PANEL / 8;
  const uint32_t rows = from_row(x.tile, x.row).address;
  const uint32_t address = WIDTH == Tile::WIDTH || (WIDTH & (WIDTH - 1)) == 0
                               ? (rows + vector_offset<Tile>(own_row, vector)) ^ 16 * in_panel
                               : rows + vector_offset<Tile>(own_row, vector + in_panel);
  load_matrices<TRANSPOSE>(
      words, address + row * Tile::ROW_BYTES + column / Tile::PANEL * Tile::PANEL_BYTES);
}

// How a factor lies in its tile: with the depth of the product along its rows, or down its columns.
enum Depth { ALONG, DOWN };

// d += a b over the 16 of depth from `depth` on, with `a` in registers.
template <typename T, Depth OF_B, int M, int COUNT, typename B>
DEVICE void multiply_slice(float (&d)[M][COUNT], const uint32_t (&a)[M][4], B b, int depth,
                           int columns = 2 * COUNT) {
#pragma unroll
  for (int n = 0; n < 2 * COUNT; n += 16) {
    if (n >= columns) break;
    uint32_t words[4];
    OF_B == DOWN ? load_block<true, false>(words, b, depth, n)
                 : load_block<false, true>(words, b, n, depth);
#pragma unroll
    for (int m = 0; m < M; m++) {
      mma<T>(d[m] + n / 2, a[m], words[0], words[1]);
      mma<T>(d[m] + n / 2 + 4, a[m], words[2], words[3]);
    }
  }
}

template <Depth OF_A, int M, typename A>
DEVICE void load_slice(uint32_t (&words)[M][4], A a, int depth) {
#pragma unroll
  for (int m = 0; m < M; m++) {
    OF_A == DOWN ? load_block<true, true>(words[m], a, depth, 16 * m)
                 : load_block<false, false>(words[m], a, 16 * m, depth);
  }
}

// d = a b
template <typename T, Depth OF_BOTH, int DEPTH, int M, int COUNT, typename A, typename B>
DEVICE void multiply(float (&d)[M][COUNT], A a, B b) {
#pragma unroll
  for (auto &fragment : d) clear_fragment(fragment);
#pragma unroll
  for (int depth = 0; depth < DEPTH; depth += 16) {
    uint32_t words[M][4];
    load_slice<OF_BOTH>(words, a, depth);
    multiply_slice<T, OF_BOTH>(d, words, b, depth);
  }
}

// Moves each fragment up by one, and the first to the end. So a loop over them can stay rolled,
// which keeps long and seldom used code out of the instruction cache and the build.
template <int M, int COUNT>
DEVICE void rotate_fragments(float (&x)[M][COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    const float first = x[0][i];
#pragma unroll
    for (int m = 1; m < M; m++) x[m - 1][i] = x[m][i];
    x[M - 1][i] = first;
  }
}

}  // namespace attention
