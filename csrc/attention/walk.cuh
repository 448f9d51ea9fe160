// Which parts of the streamed side a tile must visit.
//
// The streamed side is cut into granules: a step's width, or the pattern's block if that is less.
// A warp inspects 32 granules at a time, drops those that the window, the pattern or the mask hides
// from the whole tile, and gathers the rest into steps.
#pragma once

#include "attention/problem.cuh"

constexpr int CELL = 16;  // columns

// Step.flags. The low bits are the MaskKinds of the step's tiles of the mask.
enum {
  EDGE = 8,   // the window or the sequence ends within the step
  GAPS = 16,  // the pattern hides some of its cells from some rows
  PARTIAL = EDGE | GAPS | SOME_HIDDEN,
  FIRST_HALF_LIVE = 32,  // rows 0..63 see something
  SECOND_HALF_LIVE = 64,
  LAST_STEP = 128,
};

// Held across a warp: lanes 4c to 4c + 3 describe cell c of the step's columns.
struct Step {
  int start;  // the cell's first position in its sequence; at or past the end for padding
  int warps;  // a bit for each 16 rows of the tile to which the pattern shows the cell
  int flags;  // the same in every lane, like `head`
  int head;   // the query head
};

// visible_keys or visible_queries, without branches. Rows past the end repeat the last one.
template <Pass PASS>
DEVICE Range visible_range(const Problem &p, const Tile &t, int row) {
  const int left = (int)p.a.left, right = (int)p.a.right, shift = t.s.shift;
  row = min(row, side_length(t, KEYS_OWN) - 1);
  if (KEYS_OWN)
    return clipped_range((int)((row + 1) * p.pool.value - 1 - shift - right),
                         row - shift + left + 1, t.s.q_length);
  return clipped_range(row + shift - left, divide(max(row + shift + right + 1, 0), p.pool),
                       t.s.k_length);
}

template <Pass PASS>
DEVICE unsigned mask_tile(const Problem &p, const Tile &t, int head, unsigned row,
                          unsigned column) {
  const int *stride = p.mask.stride;
  return t.s.batch * stride[0] + head * stride[1] + row / MASK_TILE * stride[KEYS_OWN ? 3 : 2] +
         column / MASK_TILE * stride[KEYS_OWN ? 2 : 3];
}

// Step.warps for the cell at `column`. Rows past the end repeat the last one.
template <Pass PASS, int ROWS>
DEVICE int pattern_warps(const Problem &p, const Tile &t, int head, int column) {
  const Tensor *pattern = &p.a.pattern;
  if (!RARELY(given(pattern))) return (1 << ROWS / 16) - 1;
  const int shift = p.block_shift, last = side_length(t, KEYS_OWN) - 1;
  const bool *line = (const bool *)pattern->data + head * pattern->stride[0] +
                     (column >> shift) * pattern->stride[KEYS_OWN ? 1 : 2];
  int warps = 0;
#pragma unroll
  for (int w = 0; w < ROWS / 16; w++) {
    warps |= line[(int64_t)(min(t.row + 16 * w, last) >> shift) *
                  (KEYS_OWN ? 1 : (int)pattern->stride[1])]
             << w;
  }
  return warps;
}

// Flags for a granule, with its Step.warps in the next byte; 0 if the tile sees none of it.
template <Pass PASS, int ROWS>
DEVICE int inspect_granule(const Problem &p, const Tile &t, int head, int start) {
  const int warps = pattern_warps<PASS, ROWS>(p, t, head, start), end = start + p.granule;
  int kinds[2] = {SOME_SHOWN, SOME_SHOWN}, flags = 0;
#pragma unroll
  for (int half = 0; p.mask.kinds && half < ROWS / 64; half++) {
    const int row = min(t.row + 64 * half, side_length(t, KEYS_OWN) - 1);
    kinds[half] =
        p.mask.kinds[mask_tile<PASS>(p, t, head, row, start)] |
        p.mask.kinds[mask_tile<PASS>(p, t, head, row, min(end, side_length(t, !KEYS_OWN)) - 1)];
  }
#pragma unroll
  for (int half = 0; half < ROWS / 64; half++) {
    const int row = t.row + 64 * half, shown = warps >> 4 * half & 15;
    const Range top = visible_range<PASS>(p, t, row), bottom = visible_range<PASS>(p, t, row + 63);
    const bool live = row < side_length(t, KEYS_OWN) && shown && (kinds[half] & SOME_SHOWN) &&
                      start < bottom.end && end > top.begin;
    flags |= kinds[half] | (live ? FIRST_HALF_LIVE << half : 0) | (shown != 15 ? GAPS : 0) |
             (start < bottom.begin || end > top.end ? EDGE : 0);
  }
  return flags & (FIRST_HALF_LIVE | SECOND_HALF_LIVE) ? flags | warps << 8 : 0;
}

struct Walk {
  int head, heads_left;
  int first, end;  // the positions that the window allows
  int base;        // where the 32 inspected granules start
  unsigned live;   // those of them still to visit
  int inspected;   // this lane's result of inspect_granule
};

// Moves on until there is a live granule, or nothing left.
template <Pass PASS, int ROWS>
DEVICE void refill(const Problem &p, const Tile &t, Walk *walk) {
  while (walk->live == 0) {
    walk->base += 32 * p.granule;
    if (walk->base >= walk->end) {
      if (!KEYS_OWN || walk->heads_left == 0) return;
      walk->head++, walk->heads_left--, walk->base = walk->first;
    }
    const int start = walk->base + lane_index() * p.granule;
    walk->inspected = start < walk->end ? inspect_granule<PASS, ROWS>(p, t, walk->head, start) : 0;
    walk->live = __ballot_sync(ALL_LANES, walk->inspected != 0);
  }
}

template <Pass PASS, int ROWS>
DEVICE Walk begin_walk(const Problem &p, const Tile &t) {
  const int heads = KEYS_OWN ? p.split_heads : 1;
  const int first = visible_range<PASS>(p, t, t.row).begin & -p.granule;
  const int end = visible_range<PASS>(p, t, t.row + ROWS - 1).end;
  return {t.head * heads, heads - 1, first, end, first - 32 * p.granule, 0, 0};
}

// A tile that sees nothing still gets one step, all padding.
template <Pass PASS, int ROWS, int COLUMNS>
DEVICE Step next_step(const Problem &p, const Tile &t, Walk *walk) {
  const unsigned column = lane_index() / 4U * CELL % COLUMNS;
  Step step = {side_length(t, !KEYS_OWN), 0, 0, 0};
#pragma unroll 1
  for (unsigned filled = 0;; filled += p.granule) {
    refill<PASS, ROWS>(p, t, walk);
    if (filled == 0) step.head = walk->head;
    if (filled == COLUMNS || walk->live == 0 || walk->head != step.head) {
      step.flags |= (filled < COLUMNS ? GAPS : 0) | (walk->live == 0 ? LAST_STEP : 0);
      return step;
    }
    const int index = __ffs(walk->live) - 1;
    const int inspected = __shfl_sync(ALL_LANES, walk->inspected, index);
    if (column - filled < (unsigned)p.granule) {
      step.start = walk->base + index * p.granule + (int)(column - filled);
      step.warps = inspected >> 8;
    }
    step.flags |= inspected & 0xff;
    walk->live &= walk->live - 1;
  }
}

DEVICE int cell_start(const Step &step, int cell) {
  return __shfl_sync(ALL_LANES, step.start, 4 * cell);
}

template <Pass PASS>
DEVICE int own_head(const Problem &p, const Tile &t) {
  return KEYS_OWN ? divide(t.head, p.splits) : t.head;
}

template <Pass PASS>
DEVICE int streamed_head(const Problem &p, const Step &step) {
  return KEYS_OWN ? step.head : divide(step.head, p.group);
}
