// The backward pass for any width. One kernel writes g[t] = dy[t] * act'(pre[t]) in fp32, and the
// others correlate it, eight results to a thread (see any_width.cuh):
//   dx[t] = dfinal[t's slot] + sum over k of weight[W - 1 - k] * g[t + k]
//   dweight[W - 1 - k] = sum over t of g[t] * x[t - k]        dbias = sum over t of g[t]
#include "conv/any_width.cuh"

namespace conv {

constexpr int MAX_PARTS = 256, TOKENS_PER_PART = 64, FEWEST_TOKENS = 8, BUSY_THREADS = 256;

struct AnyWidthBackward {
  ConvBackward conv;
  Tensor g;
  // Part (i, j) sums segment j of every `groups`-th sequence from i on.
  float *partials;
  int64_t groups, segments;
};

static __global__ void __launch_bounds__(THREADS, 3)
    conv_bwd_activation(const __grid_constant__ AnyWidthBackward params) {
  const ConvBackward *p = &params.conv;
  const ChannelOctet w = locate_octet(&p->in.x, thread_index());
  if (w.rows == 0) return;
  float pre[OCTET];
  const uint32_t live = filter_octet(&p->in, &w, pre);
#pragma unroll
  for (int i = 0; i < OCTET; i++) {
    if (i >= w.rows) break;
    const bool counts = live >> i & 1;
    const float dy = counts ? load_float(&p->dy, octet_offset(&p->dy, &w, i)) : 0;
    ((float *)params.g.data)[octet_offset(&params.g, &w, i)] =
        counts && p->in.silu ? dy * silu_slope(pre[i]) : dy;
    if (given(&p->dresidual)) store_float(&p->dresidual, octet_offset(&p->dresidual, &w, i), dy);
  }
}

// The gradient of position t: a token, or a slot of the initial state.
DEVICE float input_gradient(const AnyWidthBackward *params, const Sequence *s, int64_t t,
                            int64_t d) {
  const ConvInputs *in = &params->conv.in;
  const Line g = sequence_line(&params->g, s, d);
  float sum = final_gradient(&params->conv, s, t, d);
#pragma unroll 1
  for (int64_t k = max64(-t, 0); k < min64(in->weight.shape[1], s->length - t); k++) {
    if (tap_counts(in, s, t + k, k)) sum += tap_weight(&in->weight, k, d) * line_at(&g, t + k);
  }
  return sum;
}

static __global__ void __launch_bounds__(THREADS, 3)
    conv_bwd_tokens(const __grid_constant__ AnyWidthBackward params) {
  const ConvBackward *p = &params.conv;
  const ChannelOctet w = locate_octet(&p->in.x, thread_index());
  if (w.rows == 0) return;
  const Token first = locate_token(&p->in, &w, 0);
  const int64_t after = first.sequence.length - first.t - OCTET;
  if (is_interior(&p->in, &w, &first)) {
    float dx[OCTET] = {};  // last token first
    correlate(weight_line(&p->in.weight, w.d),
              reversed(sequence_line(&params.g, &first.sequence, w.d)), after, dx);
#pragma unroll
    for (int i = 0; i < OCTET; i++) {
      if (i >= w.rows) break;
      store_float(&p->dx, octet_offset(&p->dx, &w, i),
                  dx[OCTET - 1 - i] + final_gradient(p, &first.sequence, first.t + i, w.d));
    }
    return;
  }
#pragma unroll 1
  for (int i = 0; i < w.rows; i++) {
    const Token token = locate_token(&p->in, &w, i);
    store_float(&p->dx, octet_offset(&p->dx, &w, i),
                token.live ? input_gradient(&params, &token.sequence, token.t, w.d) : 0);
  }
}

static __global__ void __launch_bounds__(THREADS, 3)
    conv_bwd_state(const __grid_constant__ AnyWidthBackward params) {
  const Tensor *dinitial = &params.conv.dinitial;
  int64_t n = thread_index();
  const int64_t slots = dinitial->shape[2];
  const int64_t d = split_off(&n, dinitial->shape[1]), slot = split_off(&n, slots);
  if (n >= dinitial->shape[0]) return;
  const Sequence s = conv_sequence(&params.conv.in, n);
  store_float(dinitial, offset_of(dinitial, n, d, slot),
              input_gradient(&params, &s, slot - slots, d));
}

// Adds the tokens in [begin, end) to the sums of eight taps: sums[i] is tap `last` - i.
DEVICE void add_tap_sums(const AnyWidthBackward *params, const Sequence *s, int64_t begin,
                         int64_t end, int64_t last, int64_t d, float *sums) {
  const ConvInputs *in = &params->conv.in;
  const int64_t width = in->weight.shape[1];
  const Line g = sequence_line(&params->g, s, d);
  const int64_t reads_state = given(&in->initial_state) ? width - 1 : 0;
  const int64_t interior = given(&in->seq_idx) ? end : clamp64(reads_state, begin, end);
#pragma unroll 1
  for (int64_t k = last - (OCTET - 1); k <= min64(last, width - 1) && begin < interior; k++) {
    float sum = 0;
#pragma unroll 1
    for (int64_t t = begin; t < interior; t++) {
      if (tap_counts(in, s, t, k)) sum += line_at(&g, t) * input_at(in, s, t - k, d);
    }
#pragma unroll
    for (int i = 0; i < OCTET; i++) sums[i] += last - i == k ? sum : 0;
  }
  const Line rest = {g.tensor, g.offset + interior * g.step, g.step, end - interior};
  correlate(reversed(rest), sequence_line(&in->x, s, d), end - 1 - last, sums);
}

HOST_DEVICE int64_t tap_octets(const ConvInputs *in) {
  return ceil_div(in->weight.shape[1], OCTET);
}

// A thread sums eight taps of one part and channel. One more "octet" stands for the bias.
static __global__ void __launch_bounds__(THREADS, 3)
    conv_bwd_filter(const __grid_constant__ AnyWidthBackward params) {
  const ConvInputs *in = &params.conv.in;
  const int64_t width = in->weight.shape[1], channels = in->x.shape[2];
  int64_t part = thread_index();
  const bool along_time = runs_along_time(&in->x);
  const int64_t inner = split_off(&part, along_time ? tap_octets(in) + 1 : channels);
  const int64_t outer = split_off(&part, along_time ? channels : tap_octets(in) + 1);
  const int64_t d = along_time ? outer : inner, octet = along_time ? inner : outer;
  if (part >= params.groups * params.segments) return;
  const int64_t last = octet * OCTET + OCTET - 1;
  const bool is_bias = octet == tap_octets(in);
  float sums[OCTET] = {};
  for (int64_t n = part / params.segments; n < conv_sequence_count(in); n += params.groups) {
    const Sequence s = conv_sequence(in, n);
    const int64_t each = round_up(ceil_div(s.length, params.segments), OCTET);
    const int64_t begin = min64(part % params.segments * each, s.length);
    const int64_t end = min64(begin + each, s.length);
    if (is_bias) {
      const Line g = sequence_line(&params.g, &s, d);
      const Line part = {g.tensor, g.offset, g.step, end};
      for (int64_t t = begin; t < end; t += OCTET) {
        float values[OCTET];
        load_elements<float>(&part, t, values);
#pragma unroll
        for (float value : values) sums[0] += value;
      }
    } else if (begin < end) {
      add_tap_sums(&params, &s, begin, end, last, d, sums);
    }
  }
  float *out = params.partials + part * (width + 1) * channels + d;
  if (is_bias) out[width * channels] = sums[0];
#pragma unroll
  for (int i = 0; i < OCTET; i++) {
    if (last - i < width) out[(last - i) * channels] = sums[i];
  }
}

static Grid grid_of(int64_t threads) { return {ceil_div(threads, THREADS), THREADS}; }

Status any_width_bwd(const ConvBackward *p, const Call *call) {
  const Tensor *x = &p->in.x;
  AnyWidthBackward params = {*p};
  const Tensor model = runs_along_time(x) ? transposed(*x, 1, 2) : *x;
  TRY(scratch_tensor(call, F32, 3, model.shape, &params.g));
  if (runs_along_time(x)) params.g = transposed(params.g, 1, 2);
  TRY(launch<conv_bwd_activation>(call, grid_of(octet_count(x)), params));
  TRY(launch<conv_bwd_tokens>(call, grid_of(octet_count(&p->dx)), params));
  TRY(launch<conv_bwd_state>(call, grid_of(element_count(&p->dinitial)), params));

  params.groups = clamp64(conv_sequence_count(&p->in), 1, 16);
  const int64_t threads = max64(params.groups * (tap_octets(&p->in) + 1) * x->shape[2], 1);
  const int64_t filling =
      min64(BUSY_THREADS * call->multiprocessors / threads, x->shape[1] / FEWEST_TOKENS);
  params.segments =
      clamp64(max64(x->shape[1] / TOKENS_PER_PART, filling), 1, MAX_PARTS / params.groups);
  const int64_t parts = params.groups * params.segments;
  TRY(take_partials(p, call, parts, &params.partials));
  if (!params.partials) return OK;
  TRY(launch<conv_bwd_filter>(call, grid_of(parts * (tap_octets(&p->in) + 1) * x->shape[2]),
                              params));
  return weight_bwd(p, call, parts, params.partials);
}

}  // namespace conv
