// The online softmax of a warp's 16 rows, whose scores come one fragment at a time. A lane has the
// state of its two rows. For each fragment:
//
//   update_row_max, exponentiate, scale_rows(output, state.rescale), output += weights v
//
// A weight is usually exp2 of one FMA. That FMA rounds in proportion to the row max, so beyond
// MAX_FAST_LOGIT the logits are rounded first and the max is subtracted from them exactly. A
// backward pass that rounds its logits in the same way gets the same weights at any magnitude.
#pragma once

#include <float.h>

#include "cuda/fragment.cuh"
#include "cuda/reduce.cuh"

// Here the FMA's error is 2^-15 of a weight, far below the rounding to fp16 that follows.
constexpr float MAX_FAST_LOGIT = 256;
// A lazy row max may stay this far under the true one, which spares most rescalings. A key that
// outweighs the rest still sets it, and so has a weight of exactly 1, which rounding keeps.
constexpr float MAX_LAG = 0.75F;

struct OnlineSoftmax {
  float max[2];           // of the logits so far; finite, so that differences are never NaN
  float sum[2];           // of the weights, over this lane's columns
  float rescale[2];       // what the last fragment did to earlier weights
  float unit, offset[2];  // that fragment's weights are exp2(s * unit + offset)
};

DEVICE OnlineSoftmax begin_softmax() { return {{-FLT_MAX, -FLT_MAX}, {0, 0}, {1, 1}}; }

// The logits are scale * s, plus row_bias[half] if that is given. `scale` is positive, and hidden
// entries are -inf. With EXACT, as fp32 results need, the subtraction is always exact. With LAZY,
// the max rises only by more than MAX_LAG.
template <bool EXACT = false, bool LAZY = false, int COUNT>
DEVICE void update_row_max(OnlineSoftmax *state, float (&s)[COUNT], float scale,
                           const float *row_bias = nullptr) {
  float largest[4] = {s[0], s[1], s[2], s[3]};
#pragma unroll
  for (int i = 4; i < COUNT; i++) largest[i % 4] = fmaxf(largest[i % 4], s[i]);
  bool large = false;
  state->unit = scale * LOG2_E;
#pragma unroll
  for (int h = 0; h < 2; h++) {
    float own = __fmul_rn(warp_max<4>(fmaxf(largest[2 * h], largest[2 * h + 1])), scale);
    if (row_bias) own += row_bias[h];
    const float max =
        LAZY && own - state->max[h] <= MAX_LAG ? state->max[h] : fmaxf(state->max[h], own);
    state->rescale[h] = fast_exp2((state->max[h] - max) * LOG2_E);
    state->max[h] = max;
    state->offset[h] = fminf((row_bias ? max - row_bias[h] : max) * -LOG2_E, FLT_MAX);
    large |= (fabsf(max) > MAX_FAST_LOGIT) & (own > -INFINITY);
  }
  if (EXACT || RARELY(__any_sync(ALL_LANES, large))) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const bool hidden = row_bias && row_bias[fragment_half(i)] == -INFINITY;  // avoids inf - inf
      s[i] = __fmul_rn(s[i], scale) - (hidden ? INFINITY : state->max[fragment_half(i)]);
    }
    state->unit = LOG2_E;
#pragma unroll
    for (int h = 0; h < 2; h++) state->offset[h] = row_bias ? row_bias[h] * LOG2_E : 0;
  }
}

// Turns the fragment into weights relative to the row max, and adds them to the row sum.
template <int COUNT>
DEVICE void exponentiate(OnlineSoftmax *state, float (&s)[COUNT]) {
  float sums[2] = {state->sum[0] * state->rescale[0], state->sum[1] * state->rescale[1]};
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    s[i] = fast_exp2(fmaf(s[i], state->unit, state->offset[fragment_half(i)]));
    sums[fragment_half(i)] += s[i];
  }
  state->sum[0] = sums[0], state->sum[1] = sums[1];
}

// Takes in a part of each row that has had a softmax of its own, with (max, sum) in `parts`, and
// gives the factors of that part's weights. The max is lazy, and every lane gets the whole sum.
template <int COUNT>
DEVICE void merge_softmax(OnlineSoftmax *state, const float2 *parts, float (&output)[COUNT],
                          float *factors) {
  const float rise = fmaxf(parts[0].x - state->max[0], parts[1].x - state->max[1]);
  if (__any_sync(ALL_LANES, rise > MAX_LAG)) {
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const float max = fmaxf(state->max[h], parts[h].x);
      state->rescale[h] = fast_exp2((state->max[h] - max) * LOG2_E);
      state->max[h] = max, state->sum[h] *= state->rescale[h];
    }
    scale_rows(output, state->rescale);
  }
#pragma unroll
  for (int h = 0; h < 2; h++) {
    factors[h] = fast_exp2((parts[h].x - state->max[h]) * LOG2_E);
    state->sum[h] += factors[h] * parts[h].y;
  }
}

// Most fragments need no new row max. This turns one into weights, rounded to T, relative to the
// max as it stands, and spares the search for a new one and the rescaling. It fails, and changes
// nothing but `weights`, if some row of the warp has outgrown its max. So a key that outweighs the
// rest by far still sets the max. It may be tried where is_steady holds.
template <typename T, int N>
DEVICE bool try_same_max(OnlineSoftmax *state, const float (&s)[N / 2], float scale,
                         Operand<T, N> *weights) {
  constexpr float MAX_SUM = N / 2;  // twice that of a lane's weights if all equal the max
  const float unit = scale * LOG2_E;
  float sums[2] = {};
#pragma unroll
  for (int i = 0; i < N / 2; i += 2) {
    const int h = fragment_half(i);
    const float first = fast_exp2(fmaf(s[i], unit, state->offset[h]));
    const float second = fast_exp2(fmaf(s[i + 1], unit, state->offset[h]));
    sums[h] = i < 4 ? first + second : sums[h] + (first + second);
    weights->words[i / 2] = pack_pair<T>(first, second);
  }
  if (RARELY(!__all_sync(ALL_LANES, sums[0] <= MAX_SUM && sums[1] <= MAX_SUM))) return false;
  state->sum[0] += sums[0], state->sum[1] += sums[1];
  return true;
}

// After exponentiate: whether each row's max is of ordinary size, and is its first or rose little.
DEVICE bool is_steady(const OnlineSoftmax &state) {
  bool steady = true;
#pragma unroll
  for (int h = 0; h < 2; h++) {
    steady &= (fabsf(state.max[h]) <= MAX_FAST_LOGIT) &
              ((state.rescale[h] == 0) | (state.rescale[h] > 0x1p-5F));
  }
  return __all_sync(ALL_LANES, steady);
}

// A row's log-sum-exp is lse + residual. The residual is what rounding took from lse, which beside
// a large row max is the whole log of the row sum. An empty row has 0, -inf and 0.
struct SoftmaxResult {
  float inverse_sum, lse, residual;
};

DEVICE SoftmaxResult softmax_result(float max, float sum) {
  const float log_sum = fast_log2(sum) * LN_2, lse = max + log_sum;
  return {sum == 0 ? 0 : fast_reciprocal(sum), lse, sum == 0 ? 0 : max - lse + log_sum};
}

DEVICE SoftmaxResult finish_softmax(const OnlineSoftmax &state, int half) {
  return softmax_result(state.max[half], warp_sum<4>(state.sum[half]));
}
