// The block iterator: which parts of the streamed side a tile must visit.
//
// The streamed side is cut into *mask blocks*: a step's width, or less where the pattern's blocks
// are smaller. They start at a multiple of Params.alignment. A warp inspects
// 32 of them at a time, drops those that the window, the pattern or the mask hides from the whole
// tile, and gathers the rest into steps. A *cell* is 16 columns of a step.
#pragma once

#include "attention/scheduler.cuh"

namespace attention {

// Step.flags. The low bits are the MaskKinds of the step's tiles of the mask.
enum {
  EDGE = 8,   // the window or the sequence ends within the step
  GAPS = 16,  // the pattern hides some of its cells from some rows
  PARTIAL = EDGE | GAPS | SOME_HIDDEN,
  LIVE = 32,  // rows 0..63 see something; the next two bits stand for the next warpgroups' rows
  ANY_LIVE = 7 * LIVE,
  LAST_STEP = 256,
  MODIFIED = 512,  // the call is not plain, or has dropout
  // A step with none of these is *ordinary*, and kernels run it without a further branch.
  SPECIAL = PARTIAL | SOME_BIASED | MODIFIED,
};

// Held across a warp: lanes 4c to 4c + 3 describe cell c of the step's columns.
struct Step {
  int start;  // the cell's first position in its sequence; at or past the end for padding
  int warps;  // a bit for each 16 rows of the tile to which the pattern shows the cell
  int flags;  // the same in every lane, like `head`
  int head;   // the query head
};

// visible_keys or visible_queries of a tile's row, without branches.
template <Pass PASS>
DEVICE Range visible_range(const Params &p, const WorkTile &t, int row) {
  const int left = (int)p.a.left, right = (int)p.a.right, shift = t.s.shift;
  const int token = row_token<PASS>(p, t, row);
  if (KEYS_RESIDENT)
    return clipped_range((int)((token + 1) * p.pool.value - 1 - shift - right),
                         token - shift + left + 1, t.s.q_length);
  return clipped_range(token + shift - left, divide(max(token + shift + right + 1, 0), p.pool),
                       t.s.k_length);
}

// The tile of the mask for a resident token and a streamed one, counted from the start of q and k.
template <Pass PASS>
DEVICE unsigned mask_tile(const Params &p, const WorkTile &t, int head, unsigned token,
                          unsigned column) {
  const int *stride = p.mask.stride;
  return t.s.batch * stride[0] + head * stride[1] +
         token / MASK_TILE * stride[KEYS_RESIDENT ? 3 : 2] +
         column / MASK_TILE * stride[KEYS_RESIDENT ? 2 : 3];
}

// The MaskKinds that 64 rows from `row` on meet in the mask block at `start`. Packed sequences do
// not line up with the mask's tiles, so they read hidden entries from the mask, as they do biases.
template <Pass PASS>
DEVICE int mask_kinds(const Params &p, const WorkTile &t, int head, int row, int start) {
  if (PASS == FWD && p.mask_block == MASK_TILE && p.pack.value == 1 && !given(&p.a.cu_q))
    return p.mask.kinds[mask_tile<PASS>(p, t, head, row_token<PASS>(p, t, row), start)];
  const int last = min(start + p.mask_block, side_length(t, !KEYS_RESIDENT)) - 1;
  const int columns[3] = {start, min(start + MASK_TILE, last), last};
  int kinds = 0;
#pragma unroll
  for (int i = 0; i < 6; i++) {
    const int token = side_start(t, KEYS_RESIDENT) + row_token<PASS>(p, t, row + i % 2 * 63);
    kinds |= p.mask.kinds[mask_tile<PASS>(p, t, head, token,
                                          side_start(t, !KEYS_RESIDENT) + columns[i / 2])];
  }
  return given(&p.a.cu_q) && (kinds & SOME_HIDDEN) ? kinds | SOME_BIASED : kinds;
}

// Step.warps for the cell at `column`. Rows past the end repeat the last one.
template <Pass PASS, int ROWS>
DEVICE int pattern_warps(const Params &p, const WorkTile &t, int head, int column) {
  const Tensor *pattern = &p.a.pattern;
  if (!RARELY(given(pattern))) return (1 << ROWS / 16) - 1;
  const int shift = p.block_shift, last = side_length(t, KEYS_RESIDENT) - 1;
  const bool *line = (const bool *)pattern->data + head * pattern->stride[0] +
                     (column >> shift) * pattern->stride[KEYS_RESIDENT ? 1 : 2];
  int warps = 0;
#pragma unroll
  for (int w = 0; w < ROWS / 16; w++) {
    warps |= line[(int64_t)(min(t.row + 16 * w, last) >> shift) *
                  (KEYS_RESIDENT ? 1 : (int)pattern->stride[1])]
             << w;
  }
  return warps;
}

// Flags for a mask block, with its Step.warps above the low byte; 0 if the tile sees none of it.
template <Pass PASS, int ROWS>
DEVICE int inspect_mask_block(const Params &p, const WorkTile &t, int head, int start) {
  const int warps = pattern_warps<PASS, ROWS>(p, t, head, start), end = start + p.mask_block;
  int flags = 0;
#pragma unroll 1
  for (int row = 0; row < ROWS; row += 64) {
    const int kinds = p.mask.kinds ? mask_kinds<PASS>(p, t, head, row, start) : SOME_SHOWN;
    const int shown = warps >> row / 16 & 15;
    const Range top = visible_range<PASS>(p, t, row), bottom = visible_range<PASS>(p, t, row + 63);
    const bool live = row < tile_rows<PASS>(p, t) && shown && (kinds & SOME_SHOWN) &&
                      start < bottom.end && end > top.begin;
    flags |= kinds | (live ? LIVE << row / 64 : 0) | (shown != 15 ? GAPS : 0) |
             (start < bottom.begin || end > top.end ? EDGE : 0);
  }
  return flags & ANY_LIVE ? flags | warps << 8 : 0;
}

struct BlockIterator {
  int head, heads_left;
  int first, end;  // the positions that the window and the split allow
  int base;        // where the 32 inspected mask blocks start
  unsigned live;   // those of them still to visit
  int inspected;   // this lane's result of inspect_mask_block
};

// Moves on until there is a live mask block, or nothing left.
template <Pass PASS, int ROWS>
DEVICE void refill(const Params &p, const WorkTile &t, BlockIterator *blocks) {
  if (!KEYS_RESIDENT && blocks->base + 32 * p.mask_block >= blocks->end) return;
  do {
    blocks->base += 32 * p.mask_block;
    if (blocks->base >= blocks->end) {
      if (!KEYS_RESIDENT || blocks->heads_left == 0) return;
      blocks->head++, blocks->heads_left--, blocks->base = blocks->first;
    }
    const int start = blocks->base + lane_index() * p.mask_block;
    blocks->inspected =
        start < blocks->end
            ? inspect_mask_block<PASS, ROWS>(p, t, KEYS_RESIDENT ? blocks->head : t.head, start)
            : 0;
    blocks->live = __ballot_sync(ALL_LANES, blocks->inspected != 0);
  } while (blocks->live == 0);
}

template <Pass PASS, int ROWS, int COLUMNS>
DEVICE BlockIterator begin_blocks(const Params &p, const WorkTile &t) {
  const int heads = KEYS_RESIDENT ? p.split_heads : 1;
  int first = visible_range<PASS>(p, t, 0).begin & -p.alignment;
  int end = visible_range<PASS>(p, t, min(tile_rows<PASS>(p, t), ROWS) - 1).end;
  if (PASS == FWD && RARELY(p.splits.value > 1)) {
    const int steps = (max(end - first, 0) + COLUMNS - 1) / COLUMNS;
    const int share = divide(steps + (int)p.splits.value - 1, p.splits) * COLUMNS;
    first += t.split * share, end = min(end, first + share);
  }
  return {t.head * heads, heads - 1, first, end, first - 32 * p.mask_block, 0, 0};
}

// A tile that sees nothing still gets one step, all padding.
template <Pass PASS, int ROWS, int COLUMNS>
DEVICE Step next_step(const Params &p, const WorkTile &t, BlockIterator *blocks) {
  const unsigned column = lane_index() / 4U * CELL % COLUMNS;
  Step step = {side_length(t, !KEYS_RESIDENT), 0, p.plain && !given(&p.a.seed) ? 0 : MODIFIED, 0};
  step.head = KEYS_RESIDENT ? blocks->head : t.head;
  unsigned filled = 0;
#pragma unroll 1
  do {
    if (blocks->live != 0) {  // all but the tile's first time round
      const int index = __ffs(blocks->live) - 1;
      const int inspected = __shfl_sync(ALL_LANES, blocks->inspected, index);
      if (column - filled < (unsigned)p.mask_block) {
        step.start = blocks->base + index * p.mask_block + (int)(column - filled);
        step.warps = inspected >> 8;
      }
      step.flags |= inspected & 0xff;
      blocks->live &= blocks->live - 1, filled += p.mask_block;
    }
    if (RARELY(blocks->live == 0)) {
      refill<PASS, ROWS>(p, t, blocks);
      if (KEYS_RESIDENT && filled == 0) step.head = blocks->head;
      if (blocks->live == 0) step.flags |= LAST_STEP;
      if (blocks->live == 0 || (KEYS_RESIDENT && blocks->head != step.head)) break;
    }
  } while (filled < COLUMNS);
  if (filled < COLUMNS) step.flags |= GAPS;
  if (step.flags & SOME_BIASED) step.flags &= ~SOME_HIDDEN;  // the mask itself is read
  return step;
}

DEVICE int cell_start(const Step &step, int cell) {
  return __shfl_sync(ALL_LANES, step.start, 4 * cell);
}

// Where the lane's cell starts in a paged cache.
struct PagedRow {
  int page, row;
};

DEVICE PagedRow find_page(const Params &p, const WorkTile &t, const Step &step) {
  if (step.start >= t.s.k_length) return {0, 0};
  const int page = divide(step.start, p.page);
  return {page_of(&p.a, t.sequence, page), step.start - page * (int)p.page.value};
}

template <Pass PASS>
DEVICE int resident_head(const Params &p, const WorkTile &t) {
  return KEYS_RESIDENT ? divide(t.head, p.splits) : t.head;
}

template <Pass PASS>
DEVICE int streamed_head(const Params &p, const Step &step) {
  return KEYS_RESIDENT ? step.head : divide(step.head, p.group);
}

}  // namespace attention
