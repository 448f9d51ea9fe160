// From a warp's fragment of products to logits: the scale, the soft cap, ALiBi and the mask's bias.
#pragma once

#include "attention/visibility.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile.cuh"

namespace attention {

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

template <Pass PASS, int COUNT>
DEVICE void add_alibi(const Params &p, ScoreTile at, float (&s)[COUNT]) {
  const Tensor *slopes = &p.a.slopes;
  float slope[2];
  int position[2];  // of the row, among the columns' positions, less the lane's first column
#pragma unroll
  for (int h = 0; h < 2; h++) {
    const int head = PASS == FWD ? row_head(p, at.tile, lane_row(at.warp, h)) : at.step.head;
    slope[h] = ((const float *)slopes->data)[offset_of(slopes, at.tile.sequence, head, 0)];
    position[h] = lane_token<PASS>(p, at, h) - fragment_column(0) +
                  (KEYS_RESIDENT ? -at.tile.s.shift : at.tile.s.shift);
  }
#pragma unroll
  for (int first = 0; first < COUNT; first += 8) {
    const int start = cell_start(at.step, first / 8);
    const float ahead[2] = {(float)(position[0] - start), (float)(position[1] - start)};
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int h = fragment_half(i);
      s[first + i] = fmaf(-slope[h], fabsf(ahead[h] - (float)(i / 4 * 8 + i % 2)), s[first + i]);
    }
  }
}

// The mask's entries for a warp, as they lie in the mask: queries by keys.
template <Pass PASS, int N>
using BiasTile = SharedTile<KEYS_RESIDENT ? N : CELL, KEYS_RESIDENT ? CELL : N>;

DEVICE bool is_staged(const Params &p, ScoreTile at) {
  return at.stages_bias && RARELY(at.step.flags & SOME_BIASED) && p.stages_bias;
}

// The forward's bias comes by TMA, in panels of this many keys. Gathered cells come one by one.
HOST_DEVICE int bias_panel(const Params &p, int columns) {
  return p.mask_block < columns ? CELL : 64;
}

// Starts the copy of a backward step's bias, if it can be staged. This goes before make_logits,
// best while the step's products run.
template <Pass PASS, int N>
DEVICE void fetch_bias(const Params &p, ScoreTile at) {
  using Tile = BiasTile<PASS, N>;
  constexpr int VECTORS = Tile::WIDTH / 8, ROWS_AT_ONCE = 32 / VECTORS;
  if (!is_staged(p, at)) return;
  const Tensor *mask = &p.a.mask;
  const int vector = lane_index() % VECTORS, first_row = lane_index() / VECTORS;
  const int key = (KEYS_RESIDENT ? at.tile.row + 16 * at.warp : cell_start(at.step, vector / 2)) +
                  vector % 2 * 8;
  const int bytes = 2 * min(max(at.tile.s.k_length - key, 0), 8);
  const uint16_t *from = (const uint16_t *)mask->data + (bytes ? key : 0) +
                         offset_of(mask, at.tile.s.batch, at.step.head, 0);
  const WorkTile tile = at.tile;  // or each copy would read it from shared memory again
  __syncwarp();
#pragma unroll 4
  for (int row = first_row; row < Tile::ROWS; row += ROWS_AT_ONCE) {
    const int query = KEYS_RESIDENT
                          ? min(cell_start(at.step, row / CELL) + first_row, tile.s.q_length - 1)
                          : row_token<PASS>(p, tile, 16 * at.warp + row);
    copy_async(shared_address(at.staging) + vector_offset<Tile>(row, vector),
               from + (int64_t)query * (int)mask->stride[2], bytes);
  }
  copy_async_commit();
}

template <typename T, Pass PASS, int COUNT>
DEVICE void add_staged_bias(const Params &p, ScoreTile at, float (&s)[COUNT], float scale) {
  using Tile = BiasTile<PASS, 2 * COUNT>;
  const int lane = lane_index();
  const bool narrow = PASS == FWD && bias_panel(p, 2 * COUNT) == CELL;
  int row = lane % 16;
  if (PASS == FWD) {  // a row for each token, or one for all
    row = divide(16 * at.warp + row, p.pack) - divide(16 * at.warp, p.pack);
    if (p.a.mask.stride[2] == 0) row = 0;
  } else {
    copy_async_wait<0>();
    __syncwarp();
  }
  const uint32_t first = narrow ? swizzled<2 * CELL>(row, lane / 16) : swizzled(row, lane / 16);
  const uint32_t cell_bytes = narrow ? 2 * CELL * CELL : 2 * CELL;
#pragma unroll
  for (int cell = 0; cell < COUNT / 8; cell++) {
    const uint32_t offset =
        KEYS_RESIDENT ? vector_offset<Tile>(CELL * cell + lane / 16 * 8 + lane % 8, lane / 8 % 2)
                      : cell / 4 * Tile::PANEL_BYTES + (first ^ cell % 4 * cell_bytes);
    uint32_t pairs[4];
    load_matrices<KEYS_RESIDENT>(pairs, shared_address(at.staging) + offset);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float2 bias = unpack_pair<T>(pairs[i]);
      float *pair = s + 8 * cell + 2 * i;
      pair[0] = fmaf(pair[0], scale, bias.x), pair[1] = fmaf(pair[1], scale, bias.y);
    }
  }
}

DEVICE float as_bias(Dtype dtype, uint32_t bits) {
  const float half = unpack_pair<f16>(bits).x, flag = bits ? 0 : -INFINITY;
  const float wide = __uint_as_float(bits << (dtype == BF16 ? 16 : 0));
  return dtype == F16 ? half : dtype == BOOL ? flag : wide;
}

// For any dtype and strides. Unrolled, this would be most of a kernel's code and decide its
// register count, so the terms go through local memory. Padding reads entries that exist.
template <Pass PASS, int COUNT>
DEVICE void gather_bias(const Params &p, ScoreTile at, float4 (&terms)[COUNT]) {
  const Tensor *mask = &p.a.mask;
  const WorkTile &t = at.tile;
  const int size = dtype_size(mask->dtype), last = side_length(t, !KEYS_RESIDENT) - 1;
  const int64_t row_step = mask->stride[KEYS_RESIDENT ? 3 : 2] * size,
                column_step = mask->stride[KEYS_RESIDENT ? 2 : 3] * size;
  const int64_t corner =
      offset_of(mask, t.s.batch, at.step.head, t.s.q_start) + t.s.k_start * mask->stride[3];
  const char *first_row = (const char *)mask->data + corner * size;
  const char *rows[2] = {first_row + lane_token<PASS>(p, at, 0) * row_step,
                         first_row + lane_token<PASS>(p, at, 1) * row_step};
#pragma unroll 1
  for (int n = 0; n < COUNT; n++) {
    const unsigned first = cell_start(at.step, n / 2) + fragment_column(n % 2 * 4);
    uint32_t bits[4];  // all four are asked for before one is used
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const char *entry = rows[i / 2] + min(first + i % 2, (unsigned)last) * column_step;
      bits[i] = size == 4   ? *(const uint32_t *)entry
                : size == 2 ? *(const uint16_t *)entry
                            : *(const uint8_t *)entry;
    }
    terms[n] = make_float4(as_bias(mask->dtype, bits[0]), as_bias(mask->dtype, bits[1]),
                           as_bias(mask->dtype, bits[2]), as_bias(mask->dtype, bits[3]));
  }
}

// Turns products into logits, rounded alike in every pass. `gradient`, if given, is multiplied by
// the cap's derivative. `gathered` is for a caller that has already run gather_bias.
template <typename T, Pass PASS, int COUNT>
DEVICE void make_logits(const Params &p, ScoreTile at, float (&s)[COUNT], float *gradient,
                        const float4 *gathered = nullptr) {
  const bool biased = at.step.flags & SOME_BIASED, staged = !is_f32<T> && is_staged(p, at);
  float4 own[COUNT / 4];
  if (!gathered && RARELY(biased && !staged)) gather_bias<PASS>(p, at, own);
  const float4 *terms = gathered ? gathered : own;
  float scale = 1;  // what is left of it for the bias's FMA
  if (p.softcap > 0) {
    const float inner = __fdividef(p.scale, p.softcap);
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const float t = precise_tanh<T>(s[i] * inner);
      s[i] = __fmul_rn(p.softcap, t);
      if (gradient) gradient[i] *= 1 - t * t;
    }
  } else if (biased && !given(&p.a.slopes)) {
    scale = p.scale;
  } else {
#pragma unroll
    for (int i = 0; i < COUNT; i++) s[i] = __fmul_rn(s[i], p.scale);
  }
  if (given(&p.a.slopes)) add_alibi<PASS>(p, at, s);
  if constexpr (!is_f32<T>) {
    if (staged) return add_staged_bias<T, PASS>(p, at, s, scale);
  }
  if (!biased) return;
#pragma unroll
  for (int i = 0; i < COUNT; i += 4) {
    const float4 four = terms[i / 4];
    s[i] = fmaf(s[i], scale, four.x), s[i + 1] = fmaf(s[i + 1], scale, four.y);
    s[i + 2] = fmaf(s[i + 2], scale, four.z), s[i + 3] = fmaf(s[i + 3], scale, four.w);
  }
}

}  // namespace attention
