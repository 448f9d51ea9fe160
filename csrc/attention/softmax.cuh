// The softmax of a warp's 16 rows, one step at a time, and its derivative.
#pragma once

#include <float.h>

#include "attention/logits.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/reduce.cuh"

struct Softmax {
  float max[2];           // of the logits so far; finite, so that differences are never NaN
  float sum[2];           // over this lane's columns
  float rescale[2];       // what the last step did to earlier weights
  float unit, offset[2];  // the step's weights are exp2(s * unit + offset)
};

DEVICE Softmax begin_softmax() { return {{-FLT_MAX, -FLT_MAX}, {0, 0}, {1, 1}}; }

// Takes a step's products into the running maximum.
template <typename T, int COUNT>
DEVICE void update_maximum(const Problem &p, Place at, Visible visible, Softmax *state,
                           float (&s)[COUNT]) {
  const bool plain = is_plain(p, at.step);
  if (RARELY(!plain)) make_logits<T, FORWARD>(p, at, s, nullptr);
  hide(s, at.step, visible, -INFINITY);
  const float unit = plain ? p.scale : 1;

  float largest[4] = {s[0], s[1], s[2], s[3]};
  state->unit = unit * LOG2_E;
#pragma unroll
  for (int i = 4; i < COUNT; i++) largest[i % 4] = fmaxf(largest[i % 4], s[i]);
#pragma unroll
  for (int h = 0; h < 2; h++) {
    const float max =
        fmaxf(state->max[h], warp_max<4>(fmaxf(largest[2 * h], largest[2 * h + 1])) * unit);
    state->rescale[h] = fast_exp2((state->max[h] - max) * LOG2_E);
    state->max[h] = max;
    state->offset[h] = plain ? fminf(max * -LOG2_E, FLT_MAX) : 0;
  }
  if (RARELY(!plain)) {  // a bias can be so large that only an exact subtraction will do
#pragma unroll
    for (int i = 0; i < COUNT; i++) s[i] -= state->max[fragment_half(i)];
  }
}

// Then turns them into weights relative to it.
template <int COUNT>
DEVICE void exponentiate(Softmax *state, float (&s)[COUNT]) {
  float sums[2] = {state->sum[0] * state->rescale[0], state->sum[1] * state->rescale[1]};
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    s[i] = fast_exp2(fmaf(s[i], state->unit, state->offset[fragment_half(i)]));
    sums[fragment_half(i)] += s[i];
  }
  state->sum[0] = sums[0], state->sum[1] = sums[1];
}

// Gives the factors that normalise the output, and writes lse if `store`.
DEVICE void finish_softmax(const Problem &p, const Tile &t, int warp, const Softmax &state,
                           bool store, float *factors) {
#pragma unroll
  for (int h = 0; h < 2; h++) {
    const float sum = warp_sum<4>(state.sum[h]);
    factors[h] = sum == 0 ? 0 : fast_reciprocal(sum);
    const int row = t.row + 16 * warp + lane_index() / 4 + 8 * h;
    if (store && given(&p.a.lse) && lane_index() % 4 == 0 && row < t.s.q_length) {
      *lse_of(p, t, t.head, row) = fmaf(fast_log2(sum), LN_2, state.max[h]);
    }
  }
}

// lse and delta of the queries in a fragment: its rows, or in KEY_GRADIENT its columns.
enum Statistic { LSE, DELTA };

struct Statistics {
  float rows[2][2];      // [Statistic][half]
  float sum[2];          // of the lane's probabilities, for Problem.correction
  const float *columns;  // [Statistic][N], in shared memory
};

template <Pass PASS>
DEVICE Statistics begin_statistics(const Problem &p, const Tile &t, int warp) {
  Statistics stats = {};
#pragma unroll
  for (int h = 0; PASS == QUERY_GRADIENT && h < 2; h++) {
    const int row = own_row<PASS>(t, warp, h);
    stats.rows[LSE][h] = *lse_of(p, t, t.head, row);
    stats.rows[DELTA][h] = p.delta[query_index(p, t, t.head, row)];
  }
  return stats;
}

// One warp starts the copies that fill Statistics.columns.
template <int N>
DEVICE void fetch_statistics(const Problem &p, const Tile &t, const Step &step, float *columns) {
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
  if (!KEYS_OWN) return stats.rows[which][fragment_half(i)];
  const float2 pair =
      *(const float2 *)(stats.columns + which * 2 * COUNT + fragment_column(i & ~1));
  return i % 2 ? pair.y : pair.x;
}

// The part of the backward that needs only S, so that it can overlap the product for dP.
template <Pass PASS, int COUNT>
DEVICE void begin_gradient(const Problem &p, Place at, Visible visible, const Statistics &stats,
                           float (&s)[COUNT]) {
  if (RARELY(!is_plain(p, at.step))) return;
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    s[i] = fast_exp2(fmaf(s[i], p.scale * LOG2_E, statistic<PASS, COUNT>(stats, LSE, i) * -LOG2_E));
  }
  hide(s, at.step, visible, 0);
}

// Leaves P in `s` and dS, still without the scale, in `dp`. Without `through_cap` it leaves the
// gradient of the logits.
template <typename T, Pass PASS, int COUNT>
DEVICE void finish_gradient(const Problem &p, Place at, Visible visible, Statistics *stats,
                            float (&s)[COUNT], float (&dp)[COUNT], bool through_cap = true) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) dp[i] -= statistic<PASS, COUNT>(*stats, DELTA, i);
  if (RARELY(!is_plain(p, at.step))) {
    const bool biased = at.step.flags & SOME_BIASED;
    make_logits<T, PASS>(p, at, s, through_cap ? dp : nullptr);
#pragma unroll
    for (int i = 0; i < COUNT; i++) s[i] -= statistic<PASS, COUNT>(*stats, LSE, i);
    if (KEYS_OWN && biased) {
      add_terms<PASS>(s, at, [&](Entry e) {
        return p.correction[query_index(p, at.tile, at.step.head, e.query)];
      });
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++) s[i] = fast_exp2(s[i] * LOG2_E);
    hide(s, at.step, visible, 0);
  }
  if (!KEYS_OWN && RARELY(p.correction)) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) stats->sum[fragment_half(i)] += s[i];
  }
#pragma unroll
  for (int i = 0; i < COUNT; i++) dp[i] *= s[i];
}

// Gives the factors that finish dq or dk, and writes Problem.correction if `store`.
template <Pass PASS>
DEVICE void finish_statistics(const Problem &p, const Tile &t, int warp, const Statistics &stats,
                              bool store, float *factors) {
#pragma unroll
  for (int h = 0; h < 2; h++) {
    factors[h] = p.scale;
    if (KEYS_OWN || !p.correction) continue;
    const float total = warp_sum<4>(stats.sum[h]), sum = total > 0 ? total : 1;
    factors[h] *= fast_reciprocal(sum);
    const int row = t.row + 16 * warp + lane_index() / 4 + 8 * h;
    if (store && lane_index() % 4 == 0 && row < t.s.q_length)
      p.correction[query_index(p, t, t.head, row)] = -LN_2 * fast_log2(sum);
  }
}
