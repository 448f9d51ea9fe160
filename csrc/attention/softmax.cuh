// The softmax of a warp's 16 rows, one step at a time, and its derivative.
#pragma once

#include "attention/score_mod.cuh"
#include "cuda/online_softmax.cuh"
#include "cuda/ptx/memory.cuh"

namespace attention {

// Takes a step's products into the row max.
template <typename T, int COUNT>
DEVICE void update_max(const Params &p, ScoreTile at, Visible visible, OnlineSoftmax *state,
                       float (&s)[COUNT]) {
  const bool plain = is_plain(p, at.step);
  if (RARELY(!plain)) make_logits<T, FWD>(p, at, s, nullptr);
  hide(s, at.step, visible, -INFINITY);
  update_row_max<is_f32<T>>(state, s, plain ? p.scale : 1);
}

// Gives the factors that normalise the output, and writes lse if `store`.
DEVICE void finish_rows(const Params &p, const WorkTile &t, int warp, const OnlineSoftmax &state,
                        bool store, float *factors) {
#pragma unroll
  for (int h = 0; h < 2; h++) {
    const SoftmaxResult result = finish_softmax(state, h);
    factors[h] = result.inverse_sum;
    const int row = t.row + 16 * warp + lane_index() / 4 + 8 * h;
    if (!store || lane_index() % 4 != 0 || row >= t.s.q_length) continue;
    if (given(&p.a.lse)) *lse_of(p, t, t.head, row) = result.lse;
    const Tensor &correction = p.a.lse_correction;
    if (given(&correction)) {
      store_float(&correction, query_offset(correction, t, t.head, row),
                  fast_exp2(result.residual * -LOG2_E));
    }
  }
}

// lse and delta of the queries in a fragment: its rows, or in BWD_DKDV its columns.
enum Statistic { LSE, DELTA };

struct Statistics {
  float rows[2][2];      // [Statistic][half]
  bool exact;            // whether the step in hand cannot take the one-FMA route to P
  const float *columns;  // [Statistic][N], in shared memory
};

template <Pass PASS>
DEVICE Statistics begin_statistics(const Params &p, const WorkTile &t, int warp) {
  Statistics stats = {};
#pragma unroll
  for (int h = 0; PASS == BWD_DQ && h < 2; h++) {
    const int row = lane_row<PASS>(t, warp, h);
    stats.rows[LSE][h] = *lse_of(p, t, t.head, row);
    stats.rows[DELTA][h] = p.delta[query_index(p, t, t.head, row)];
  }
  return stats;
}

// One warp starts the copies that fill Statistics.columns.
template <int N>
DEVICE void fetch_statistics(const Params &p, const WorkTile &t, const Step &step, float *columns) {
  const float *lse = lse_of(p, t, step.head, 0), *delta = p.delta + query_index(p, t, step.head, 0);
#pragma unroll
  for (int first = 0; first < N; first += 32) {
    const unsigned column = first + lane_index();
    const int position = cell_start(step, column / CELL) + (int)(column % CELL);
    const bool exists = position < t.s.q_length;
    const int row = exists ? position : 0;
    copy_async_word(shared_address(columns + LSE * N + column), lse + row * p.a.lse.stride[1],
                    exists);
    copy_async_word(shared_address(columns + DELTA * N + column), delta + row, exists);
  }
}

template <Pass PASS, int COUNT>
DEVICE float statistic(const Statistics &stats, Statistic which, int i) {
  if (!KEYS_RESIDENT) return stats.rows[which][fragment_half(i)];
  const float2 pair =
      *(const float2 *)(stats.columns + which * 2 * COUNT + fragment_column(i & ~1));
  return i % 2 ? pair.y : pair.x;
}

DEVICE bool is_large(float lse) { return fabsf(lse) > MAX_FAST_LOGIT && lse != -INFINITY; }

template <Pass PASS, int COUNT>
DEVICE bool has_large_lse(const Statistics &stats) {
  bool large = !KEYS_RESIDENT && (is_large(stats.rows[LSE][0]) | is_large(stats.rows[LSE][1]));
#pragma unroll
  for (int column = 0; KEYS_RESIDENT && column < 2 * COUNT; column += 32)
    large |= is_large(stats.columns[column + lane_index()]);
  return __any_sync(ALL_LANES, large);
}

// Multiplies each query's weights by its lse_correction.
template <Pass PASS, int COUNT>
DEVICE void correct_weights(const Params &p, ScoreTile at, float (&s)[COUNT]) {
  const Tensor &t = p.a.lse_correction;
  float factors[4];
#pragma unroll
  for (int j = 0; j < (KEYS_RESIDENT ? 4 : 2); j++) {
    const int query =
        KEYS_RESIDENT ? lane_column<PASS>(at, j) : lane_row<PASS>(at.tile, at.warp, j);
    factors[j] = load_float(&t, query_offset(t, at.tile, at.step.head, query));
  }
#pragma unroll
  for (int i = 0; i < COUNT; i++)
    s[i] *=
        KEYS_RESIDENT ? from_column(factors[column_in_cell(i)], i / 8) : factors[fragment_half(i)];
}

// The part of the backward that needs only S, so that it can overlap the product for dP.
template <Pass PASS, int COUNT>
DEVICE void begin_gradient(const Params &p, ScoreTile at, Visible visible, Statistics *stats,
                           float (&s)[COUNT]) {
  stats->exact = !is_plain(p, at.step) || has_large_lse<PASS, COUNT>(*stats);
  if (RARELY(stats->exact)) return;
#pragma unroll
  for (int i = 0; i < COUNT; i++)
    s[i] =
        fast_exp2(fmaf(s[i], p.scale * LOG2_E, statistic<PASS, COUNT>(*stats, LSE, i) * -LOG2_E));
  hide(s, at.step, visible, 0);
}

// Leaves P in `s` and dS, still without the scale, in `dp`. Without `through_cap` it leaves the
// gradient of the logits.
template <typename T, Pass PASS, int COUNT>
DEVICE void finish_gradient(const Params &p, ScoreTile at, Visible visible, const Statistics &stats,
                            float (&s)[COUNT], float (&dp)[COUNT], bool through_cap = true) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) dp[i] -= statistic<PASS, COUNT>(stats, DELTA, i);
  if (RARELY(stats.exact)) {
    make_logits<T, PASS>(p, at, s, through_cap ? dp : nullptr);
#pragma unroll
    for (int i = 0; i < COUNT; i++) s[i] -= statistic<PASS, COUNT>(stats, LSE, i);
#pragma unroll
    for (int i = 0; i < COUNT; i++) s[i] = fast_exp2(s[i] * LOG2_E);
    if (given(&p.a.lse_correction) && (is_f32<T> || has_large_lse<PASS, COUNT>(stats)))
      correct_weights<PASS>(p, at, s);
    hide(s, at.step, visible, 0);
  }
#pragma unroll
  for (int i = 0; i < COUNT; i++) dp[i] *= s[i];
}

}  // namespace attention
