// The softmax of a warp's 16 rows, one step at a time.
#pragma once

#include "attention/score_mod.cuh"
#include "cuda/online_softmax.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace attention {

// Readies a step's products for the softmax, and returns what they must still be multiplied by.
template <typename T, int COUNT>
DEVICE float prepare_scores(const Params &p, ScoreTile at, Visible visible, float (&s)[COUNT]) {
  float scale = p.scale;
  if (RARELY(!is_plain(p, at.step))) make_logits<T, FWD>(p, at, s, nullptr), scale = 1;
  hide(s, at.step, visible, -INFINITY);
  return scale;
}

// Then turns them into weights, relative to the row max that they update.
template <typename T, int COUNT>
DEVICE void weigh_scores(const Params &p, ScoreTile at, float scale, OnlineSoftmax *state,
                         float (&s)[COUNT]) {
  update_row_max<is_f32<T>>(state, s, scale);
  exponentiate(state, s);
  hold_registers(state->sum);  // or the sums sink below dropout, which then needs two copies of s
  if (RARELY(given(&p.a.seed))) fill_hidden(s, find_kept<FWD, 2 * COUNT>(p, at), 0);
}

// Ends the softmax of the query (batch, token, head): adds its sink, and writes lse if `store`.
// Returns the factor for an output that is relative to `max`.
DEVICE float finish_row(const Params &p, int batch, int token, int head, float max, float sum,
                        bool store) {
  const AttentionParams &a = p.a;
  float shrink = 1;
  if (RARELY(given(&a.sinks))) {
    const float sink = load_float(&a.sinks, head * a.sinks.stride[0]), joint = fmaxf(max, sink);
    shrink = fast_exp2((max - joint) * LOG2_E);
    sum = sum * shrink + fast_exp2((sink - joint) * LOG2_E), max = joint;
  }
  const SoftmaxResult result = softmax_result(max, sum);
  if (store && given(&a.lse)) ((float *)a.lse.data)[row_of(a.lse, batch, token, head)] = result.lse;
  if (store && given(&a.lse_correction)) {
    store_float(&a.lse_correction, row_of(a.lse_correction, batch, token, head),
                fast_exp2(result.residual * -LOG2_E));
  }
  return result.inverse_sum * shrink * p.keep_factor;
}

HOST_DEVICE int64_t partial_row(const Params &p, int64_t batch, int split, int token, int head) {
  const int64_t *q = p.a.q.shape;
  return ((batch * q[1] + token) * q[2] + head) * p.splits.value + split;
}

// The bits of the sink of one of the lane's rows.
DEVICE uint32_t load_sink(const Params &p, const WorkTile &t, int warp, int half) {
  const unsigned head = row_head(p, t, lane_row(warp, half));
  return load_bits(&p.a.sinks, head * p.a.sinks.stride[0]);
}

// Gives the factors that normalise the output, and writes the rows' statistics if `store`. The
// parts of split-KV are left as they are, for combine_key_splits.
DEVICE void finish_rows(const Params &p, const WorkTile &t, int warp, const OnlineSoftmax &state,
                        bool store, float *factors, const uint32_t *early_sinks = nullptr) {
  const float sums[2] = {warp_sum<4>(state.sum[0]), warp_sum<4>(state.sum[1])};
  if (p.bare_rows) {
#pragma unroll
    for (int h = 0; h < 2; h++) {
      float sum = sums[h];
      if (given(&p.a.sinks)) {  // one that overflows leaves a factor of 0
        const uint32_t sink = early_sinks ? early_sinks[h] : load_sink(p, t, warp, h);
        sum += fast_exp2((float_of(&p.a.sinks, sink) - state.max[h]) * LOG2_E);
      }
      factors[h] = softmax_result(0, sum).inverse_sum;
    }
    return;
  }
  const int half = lane_index() % 2;  // the four lanes that share two rows finish one each
  const float max = half ? state.max[1] : state.max[0], sum = half ? sums[1] : sums[0];
  const int row = lane_row(warp, half), head = row_head(p, t, row);
  const int token = t.s.q_start + row_token<FWD>(p, t, row);
  const bool writes = store & (lane_index() % 4 < 2) & (row < tile_rows<FWD>(p, t));
  float factor = 1;
  if (!RARELY(p.splits.value > 1)) {
    factor = finish_row(p, t.s.batch, token, head, max, sum, writes);
  } else if (writes) {
    p.partial_rows[partial_row(p, t.s.batch, t.split, token, head)] = make_float2(max, sum);
  }
#pragma unroll
  for (int h = 0; h < 2; h++) factors[h] = __shfl_sync(ALL_LANES, factor, h, 4);
}

}  // namespace attention
