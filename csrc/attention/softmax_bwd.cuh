// The derivative of the softmax, for a warp's 16 rows of one step:
//
//   P = exp(logit - lse),   dS = P * (dropout(dP) - delta) * the soft cap's derivative
//
// P is usually exp2 of one FMA. Modified logits, and any beside a large lse, take the *exact*
// route: they are rounded as in the forward before lse is subtracted (see cuda/online_softmax.cuh).
#pragma once

#include "attention/score_mod.cuh"
#include "cuda/online_softmax.cuh"

namespace attention {

// lse and delta of the queries in a fragment: its rows, or in BWD_DKDV its columns.
enum Statistic { LSE, DELTA };

struct Statistics {
  float rows[2][2];      // [Statistic][half]
  const float *columns;  // [Statistic][N], in shared memory
};

template <Pass PASS>
DEVICE Statistics begin_statistics(const Params &p, const WorkTile &t, int warp) {
  Statistics stats = {};
#pragma unroll
  for (int h = 0; PASS == BWD_DQ && h < 2; h++) {
    const int token = row_token<PASS>(p, t, lane_row(warp, h));
    stats.rows[LSE][h] = *lse_of(p, t, t.head, token);
    stats.rows[DELTA][h] = p.delta[query_index(p, t, t.head, token)];
  }
  return stats;
}

// One warp starts the copies that fill Statistics.columns.
template <int N>
DEVICE void fetch_statistics(const Params &p, const WorkTile &t, const Step &step, float *columns) {
  const float *lse = lse_of(p, t, step.head, 0), *delta = p.delta + query_index(p, t, step.head, 0);
#pragma unroll
  for (int first = 0; first < N; first += 32) {
    const unsigned column = min(first + lane_index(), N - 1);
    const int position = cell_start(step, column / CELL) + (int)(column % CELL);
    const bool exists = position < t.s.q_length;
    const int row = exists ? position : 0;
    if (first + lane_index() >= N) break;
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

// A row that fold_gates has marked counts as large too.
DEVICE bool is_large(const Params &p, float lse) {
  return ((fabsf(lse) > MAX_FAST_LOGIT) & (lse != -INFINITY)) | (__float_as_uint(lse) & p.lse_mark);
}

template <Pass PASS, int COUNT>
DEVICE bool has_large_lse(const Params &p, const Statistics &stats) {
  bool large =
      !KEYS_RESIDENT && (is_large(p, stats.rows[LSE][0]) | is_large(p, stats.rows[LSE][1]));
#pragma unroll
  for (int first = 0; KEYS_RESIDENT && first < 2 * COUNT; first += 32)
    large |= is_large(p, stats.columns[min(first + lane_index(), 2 * COUNT - 1)]);
  return __any_sync(ALL_LANES, large);
}

// Multiplies each query's weights by its lse_correction.
template <Pass PASS, int COUNT>
DEVICE void correct_weights(const Params &p, ScoreTile at, float (&s)[COUNT]) {
  const Tensor &t = p.a.lse_correction;
  float factors[4];
#pragma unroll
  for (int j = 0; j < (KEYS_RESIDENT ? 4 : 2); j++) {
    const int query = KEYS_RESIDENT ? min(lane_column(at.step, j), at.tile.s.q_length - 1)
                                    : lane_token<PASS>(p, at, j);
    factors[j] = query < 0 ? 0 : load_float(&t, query_offset(t, at.tile, at.step.head, query));
  }
#pragma unroll
  for (int i = 0; i < COUNT; i += 4) {
#pragma unroll
    for (int j = 0; j < 2; j++) {
      const float factor =
          KEYS_RESIDENT ? from_column(factors[column_in_cell(i + j)], i / 8) : factors[j];
      s[i + (KEYS_RESIDENT ? j : 2 * j)] *= factor,
          s[i + (KEYS_RESIDENT ? j + 2 : 2 * j + 1)] *= factor;
    }
  }
}

template <Pass PASS, int COUNT>
DEVICE void weigh_by_one_fma(const Params &p, const Statistics &stats, float (&s)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    s[i] = fast_exp2(fmaf(s[i], p.scale * LOG2_E, statistic<PASS, COUNT>(stats, LSE, i) * -LOG2_E));
  }
}

// Turns S and dP into the kept P and dS, both still without output_factor. Without `through_cap` it
// leaves the gradient of the logits in place of dS.
template <typename T, Pass PASS, int COUNT>
DEVICE void differentiate_step(const Params &p, ScoreTile at, Visible visible,
                               const Statistics &stats, float (&s)[COUNT], float (&dp)[COUNT],
                               bool through_cap = true) {
  const bool large = is_f32<T> || has_large_lse<PASS, COUNT>(p, stats);
  Visible kept;
  if (RARELY(given(&p.a.seed))) fill_hidden(dp, kept = find_kept<PASS, 2 * COUNT>(p, at), 0);
#pragma unroll
  for (int i = 0; i < COUNT; i++)
    dp[i] = fmaf(dp[i], p.keep_factor, -statistic<PASS, COUNT>(stats, DELTA, i));
  if (!large && is_plain(p, at.step)) {
    weigh_by_one_fma<PASS>(p, stats, s);
  } else {
    make_logits<T, PASS>(p, at, s, through_cap ? dp : nullptr);
#pragma unroll
    for (int i = 0; i < COUNT; i++) {  // a row of -inf must not become NaN
      s[i] = fast_exp2((s[i] - fmaxf(statistic<PASS, COUNT>(stats, LSE, i), -FLT_MAX)) * LOG2_E);
    }
    if (large && given(&p.a.lse_correction)) correct_weights<PASS>(p, at, s);
  }
  hide(s, at.step, visible, 0);
#pragma unroll
  for (int i = 0; i < COUNT; i++) dp[i] *= s[i];
  if (KEYS_RESIDENT && RARELY(given(&p.a.seed))) fill_hidden(s, kept, 0);
}

// What an output of a backward pass is multiplied by at its end.
HOST_DEVICE float output_factor(const Params &p, int output) {
  return output == 0 ? p.scale : p.keep_factor;
}

template <int COUNT>
DEVICE void finish_output(const Params &p, int output, float (&x)[COUNT]) {
  const float factors[2] = {output_factor(p, output), output_factor(p, output)};
  if (output == 0 || RARELY(given(&p.a.seed))) scale_rows(x, factors);
}

}  // namespace attention
