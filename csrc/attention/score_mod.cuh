// From a warp's fragment of products to logits: hiding, the soft cap and the biases.
#pragma once

#include "attention/block_iterator.cuh"

namespace attention {

// A warp's 16 rows of one step.
struct ScoreTile {
  const WorkTile &tile;
  const Step &step;
  int warp;
};

// The lane's row in `half` of the fragment. Rows past the end repeat the last one.
template <Pass PASS>
DEVICE int lane_row(const WorkTile &t, int warp, int half) {
  return min(t.row + 16 * warp + lane_index() / 4 + 8 * half, side_length(t, KEYS_RESIDENT) - 1);
}

// A lane's elements lie in four columns of each cell. So that a warp works out a value for each
// column only once, a lane takes those four, j = 0..3, of the cell that it describes in the Step.
template <Pass PASS>
DEVICE int lane_column(ScoreTile at, int j) {
  return min(at.step.start + fragment_column(j / 2 * 4 + j % 2),
             side_length(at.tile, !KEYS_RESIDENT) - 1);
}

DEVICE int column_in_cell(int i) { return i / 4 % 2 * 2 + i % 2; }

template <typename Value>
DEVICE Value from_column(Value own, int cell) {
  return __shfl_sync(ALL_LANES, own, 4 * cell + lane_index() % 4);
}

struct Entry {
  int query, key;
};

// Where element first + i lies in its sequence, `first` being a multiple of 4 and i below 4.
// Padding maps to entries that exist.
template <Pass PASS>
DEVICE Entry entry_of(ScoreTile at, unsigned first, int i) {
  const int row = lane_row<PASS>(at.tile, at.warp, fragment_half(i));
  const int wanted = cell_start(at.step, first / 8) + (int)(first % 8 * 2) + fragment_column(i);
  const int column = min(wanted, side_length(at.tile, !KEYS_RESIDENT) - 1);
  return KEYS_RESIDENT ? Entry{column, row} : Entry{row, column};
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
  const Range range = visible_range<PASS>(p, at.tile, lane_row<PASS>(at.tile, at.warp, half));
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
  const unsigned row = lane_row<PASS>(at.tile, at.warp, half);
  const unsigned column = min(cell_start(at.step, cell), side_length(at.tile, !KEYS_RESIDENT) - 1);
  const uint64_t *words =
      (KEYS_RESIDENT ? p.mask.by_key : p.mask.by_query) +
      (uint64_t)mask_tile<PASS>(p, at.tile, at.step.head, row, column) * MASK_TILE;
  return __ldg((const uint16_t *)words + row % MASK_TILE * 4 + lane_index() % 4U) >>
         column % MASK_TILE / CELL * 4;
}

template <Pass PASS, int N>
DEVICE uint32_t bits_in_mask(const Params &p, ScoreTile at, int half) {
  uint32_t bits = 0;
  if (RARELY(p.mask_block < N)) {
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
  if (at.step.flags & EDGE) {
#pragma unroll
    for (int h = 0; h < 2; h++) visible.halves[h] &= bits_in_window<PASS, N>(p, at, h);
  }
  if (at.step.flags & SOME_HIDDEN) {
    const uint32_t shown[2] = {bits_in_mask<PASS, N>(p, at, 0), bits_in_mask<PASS, N>(p, at, 1)};
    visible.halves[0] &= shown[0], visible.halves[1] &= shown[1];
  }
  return visible;
}

template <int COUNT>
DEVICE void hide(float (&x)[COUNT], const Step &step, Visible visible, float value) {
  if (!(step.flags & PARTIAL)) return;
#pragma unroll
  for (int half = 0; half < 2; half++) {
#pragma unroll
    for (int bit = 0; bit < COUNT / 2; bit++) {
      if (!(visible.halves[half] >> bit & 1)) x[bit / 2 * 4 + 2 * half + bit % 2] = value;
    }
  }
}

// Whether a step's logits are just its products times a positive scale.
DEVICE bool is_plain(const Params &p, const Step &step) {
  return p.plain && !(step.flags & SOME_BIASED);
}

template <typename T>
DEVICE float precise_tanh(float x) {
  if (is_f32<T>) return tanhf(x);
  // The quotient's error is absolute, and a large cap would magnify it.
  const float series = x - x * x * x * (1.0F / 3);
  return fabsf(x) < 0.04F ? series : 1 - 2 * fast_reciprocal(fast_exp2(x * (2 * LOG2_E)) + 1);
}

// Adds term(entry) to each element. Unrolled, this rare work would be most of a kernel's code and
// decide its register count, so the terms go through local memory.
template <Pass PASS, int COUNT, typename Term>
DEVICE void add_terms(float (&x)[COUNT], ScoreTile at, Term term) {
  float4 terms[COUNT / 4];
#pragma unroll 1
  for (int i = 0; i < COUNT; i += 4) {
    terms[i / 4] = make_float4(term(entry_of<PASS>(at, i, 0)), term(entry_of<PASS>(at, i, 1)),
                               term(entry_of<PASS>(at, i, 2)), term(entry_of<PASS>(at, i, 3)));
  }
#pragma unroll
  for (int i = 0; i < COUNT; i += 4) {
    const float4 four = terms[i / 4];
    x[i] += four.x, x[i + 1] += four.y, x[i + 2] += four.z, x[i + 3] += four.w;
  }
}

// Turns products into logits, rounded alike in every pass. `gradient`, if given, is multiplied by
// the cap's derivative.
template <typename T, Pass PASS, int COUNT>
DEVICE void make_logits(const Params &p, ScoreTile at, float (&s)[COUNT], float *gradient) {
  if (p.softcap > 0) {
    const float inner = __fdividef(p.scale, p.softcap);
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const float t = precise_tanh<T>(s[i] * inner);
      s[i] = __fmul_rn(p.softcap, t);
      if (gradient) gradient[i] *= 1 - t * t;
    }
  } else {
#pragma unroll
    for (int i = 0; i < COUNT; i++) s[i] = __fmul_rn(s[i], p.scale);
  }
  const Tensor *slopes = &p.a.slopes, *mask = &p.a.mask;
  const bool biased = at.step.flags & SOME_BIASED;
  if (!biased && !given(slopes)) return;
  const float slope =
      given(slopes)
          ? ((const float *)slopes->data)[offset_of(slopes, at.tile.sequence, at.step.head, 0)]
          : 0;
  const int64_t plane = offset_of(mask, at.tile.s.batch, at.step.head, 0);
  add_terms<PASS>(s, at, [&](Entry e) {
    const float bias =
        biased ? load_float(mask, plane + e.query * mask->stride[2] + e.key * mask->stride[3]) : 0;
    return fmaf(-slope, fabsf((float)(e.query + at.tile.s.shift - e.key)), bias);
  });
}

// A bit for each of the lane's 32 elements that dropout keeps.
template <Pass PASS>
DEVICE uint32_t find_kept(const Params &p, ScoreTile at) {
  uint32_t kept = 0;
#pragma unroll 1
  for (int i = 0; given(&p.a.seed) && i < 32; i++) {
    const Entry e = entry_of<PASS>(at, i & ~3, i & 3);
    const Sequence &s = at.tile.s;
    kept |=
        (uint32_t)dropout_keeps(&p.a, s.batch, at.step.head, s.q_start + e.query, s.k_start + e.key)
        << i;
  }
  return kept;
}

DEVICE void apply_dropout(const Params &p, float (&x)[32], uint32_t kept) {
  if (!given(&p.a.seed)) return;
  const float boost = fast_reciprocal((float)(1 - p.a.dropout_p));
#pragma unroll
  for (int i = 0; i < 32; i++) x[i] = kept >> i & 1 ? x[i] * boost : 0;
}

}  // namespace attention
