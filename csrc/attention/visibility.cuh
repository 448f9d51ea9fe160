// Which elements of a warp's fragment of scores count: those that the window, the pattern and the
// mask's bits show, and those that dropout keeps.
#pragma once

#include "attention/block_iterator.cuh"

namespace attention {

// A warp's 16 rows of one step.
struct ScoreTile {
  const WorkTile &tile;
  const Step &step;
  int warp;
  char *staging;     // the warp's own shared memory
  bool stages_bias;  // whether that has room for as many 16-bit elements
};

// The row of the tile that the lane has in `half` of the fragment.
DEVICE int lane_row(int warp, int half) { return 16 * warp + lane_index() / 4 + 8 * half; }

template <Pass PASS>
DEVICE int lane_token(const Params &p, ScoreTile at, int half) {
  return row_token<PASS>(p, at.tile, lane_row(at.warp, half));
}

// A lane's elements lie in four columns of each cell. So that a warp works out a value for each
// column only once, a lane takes those four, j = 0..3, of the cell that it describes in the Step.
DEVICE int lane_column(const Step &step, int j) {
  return step.start + fragment_column(j / 2 * 4 + j % 2);
}

DEVICE int column_in_cell(int i) { return i / 4 % 2 * 2 + i % 2; }

template <typename Value>
DEVICE Value from_column(Value own, int cell) {
  return __shfl_sync(ALL_LANES, own, 4 * cell + lane_index() % 4);
}

// For each of the lane's two rows, a bit for each of its elements in that row.
struct Visible {
  uint32_t halves[2];
};

// The bits of the lane's elements that lie in the first `columns` columns.
DEVICE uint32_t bits_before(int columns) {
  const int past_first = max(columns - fragment_column(0), 0);
  return __funnelshift_lc(~0U, 0, (past_first >> 3) * 2 + min(past_first & 7, 2));
}

template <Pass PASS, int N>
DEVICE uint32_t bits_in_window(const Params &p, ScoreTile at, int half) {
  const Range range = visible_range<PASS>(p, at.tile, lane_row(at.warp, half));
  const int start = cell_start(at.step, 0);
  Range columns = {range.begin - start, range.end - start};
  if (RARELY(p.mask_block < N)) {  // gathered cells are in order, so a range stays a range
    columns = {0, 0};
#pragma unroll 1
    for (int cell = 0; cell < N / CELL; cell++) {
      const int first = cell_start(at.step, cell);
      columns.begin += min(max(range.begin - first, 0), CELL);
      columns.end += min(max(range.end - first, 0), CELL);
    }
  }
  return bits_before(columns.end) & ~bits_before(columns.begin);
}

// The mask's bits for the lane's elements from the start of `cell` to the end of its tile.
template <Pass PASS>
DEVICE uint32_t bits_from_cell(const Params &p, ScoreTile at, int half, int cell) {
  const unsigned token = lane_token<PASS>(p, at, half);
  const unsigned column = min(cell_start(at.step, cell), side_length(at.tile, !KEYS_RESIDENT) - 1);
  const uint64_t *words =
      (KEYS_RESIDENT ? p.mask.by_key : p.mask.by_query) +
      (uint64_t)mask_tile<PASS>(p, at.tile, at.step.head, token, column) * MASK_TILE;
  return __ldg((const uint16_t *)words + token % MASK_TILE * 4 + lane_index() % 4U) >>
         column % MASK_TILE / CELL * 4;
}

template <Pass PASS, int N>
DEVICE uint32_t bits_in_mask(const Params &p, ScoreTile at, int half) {
  uint32_t bits = 0;
  if ((N & (N - 1)) || RARELY(p.mask_block < N)) {
#pragma unroll 1
    for (int cell = 0; cell < N / CELL; cell++)
      bits |= (bits_from_cell<PASS>(p, at, half, cell) & 15) << 4 * cell;
  } else {
#pragma unroll
    for (int cell = 0; cell < N / CELL; cell += MASK_TILE / CELL)
      bits |= bits_from_cell<PASS>(p, at, half, cell) << 4 * cell;
  }
  return bits;
}

template <Pass PASS, int N>
DEVICE Visible find_visible(const Params &p, ScoreTile at) {
  Visible visible = {{~0U, ~0U}};
  if (at.step.flags & GAPS) {
    visible.halves[0] = visible.halves[1] = __ballot_sync(ALL_LANES, at.step.warps >> at.warp & 1);
  }
  if (PASS == FWD && (at.step.flags & EDGE) && p.right_edge_only) {
    const int start = cell_start(at.step, 0), keys = at.tile.s.k_length - start;
    const int end = at.tile.row + at.tile.s.shift + (int)p.a.right + 1 - start;
#pragma unroll
    for (int h = 0; h < 2; h++)
      visible.halves[h] &= bits_before(min(end + divide(lane_row(at.warp, h), p.pack), keys));
  } else if (at.step.flags & EDGE) {
#pragma unroll
    for (int h = 0; h < 2; h++) visible.halves[h] &= bits_in_window<PASS, N>(p, at, h);
  }
  if (at.step.flags & SOME_HIDDEN) {
    const uint32_t shown[2] = {bits_in_mask<PASS, N>(p, at, 0), bits_in_mask<PASS, N>(p, at, 1)};
    visible.halves[0] &= shown[0], visible.halves[1] &= shown[1];
  }
  return visible;
}

// attention.h has the rule.
template <Pass PASS, int N>
DEVICE Visible find_kept(const Params &p, ScoreTile at) {
  const int batch = at.tile.s.batch, head = at.step.head;
  const uint32_t resident = dropout_stream(&p.a, batch, head, KEYS_RESIDENT);
  const uint32_t streamed = dropout_stream(&p.a, batch, head, !KEYS_RESIDENT);
  uint32_t rows[2], columns[4];
#pragma unroll
  for (int h = 0; h < 2; h++) {
    rows[h] = dropout_factor(
        resident, side_start(at.tile, KEYS_RESIDENT) + at.tile.row + lane_row(at.warp, h));
  }
#pragma unroll
  for (int j = 0; j < 4; j++) {
    columns[j] =
        dropout_factor(streamed, side_start(at.tile, !KEYS_RESIDENT) + lane_column(at.step, j));
  }
  Visible kept = {};
#pragma unroll 2
  for (int cell = N / CELL - 1; cell >= 0; cell--) {
    kept.halves[0] <<= 4, kept.halves[1] <<= 4;
#pragma unroll
    for (int j = 0; j < 4; j++) {
      const uint32_t column = from_column(columns[j], cell);
#pragma unroll
      for (int h = 0; h < 2; h++) {
        if (rows[h] * column >= p.drop_below) kept.halves[h] |= 1U << j;
      }
    }
  }
  return kept;
}

// Sets the elements whose bits are clear to `value`.
template <int COUNT>
DEVICE void fill_hidden(float (&x)[COUNT], Visible visible, float value) {
#pragma unroll
  for (int half = 0; half < 2; half++) {
#pragma unroll
    for (int bit = 0; bit < COUNT / 2; bit++) {
      if (!(visible.halves[half] >> bit & 1)) x[bit / 2 * 4 + 2 * half + bit % 2] = value;
    }
  }
}

template <int COUNT>
DEVICE void hide(float (&x)[COUNT], const Step &step, Visible visible, float value) {
  if (step.flags & PARTIAL) fill_hidden(x, visible, value);
}

}  // namespace attention
