// What the kernels for any width share. Outputs, dx and dweight are all correlations of two lines,
// and a thread takes eight neighbouring results at once so that each load serves eight products.
#pragma once

#include "conv/kernels.cuh"

namespace conv {

constexpr int OCTET = 8, THREADS = 256;

// `length` elements of a tensor, with zeros on both sides.
struct Line {
  const Tensor *tensor;
  int64_t offset, step, length;
};

DEVICE float line_at(const Line *line, int64_t i) {
  return (uint64_t)i < (uint64_t)line->length
             ? load_float(line->tensor, line->offset + i * line->step)
             : 0;
}

DEVICE Line sequence_line(const Tensor *tensor, const Sequence *s, int64_t d) {
  return {tensor, token_offset(tensor, s, 0, d), tensor->stride[1], s->length};
}

DEVICE Line reversed(Line line) {
  return {line.tensor, line.offset + (line.length - 1) * line.step, -line.step, line.length};
}

// By tap.
DEVICE Line weight_line(const Tensor *weight, int64_t d) {
  return reversed({weight, offset_of(weight, d, 0, 0), weight->stride[1], weight->shape[1]});
}

template <typename T>
DEVICE void load_elements(const Line *line, int64_t first, float *out) {
  const T *from = (const T *)line->tensor->data + line->offset + first * line->step;
  if (line->step == 1 && first >= 0 && first + OCTET <= line->length && (uintptr_t)from % 16 == 0)
    return load_vectors<OCTET>(from, out);
  const int begin = (int)clamp64(-first, 0, OCTET);
  const int end = (int)clamp64(line->length - first, 0, OCTET);
#pragma unroll
  for (int i = 0; i < OCTET; i++, from += line->step)
    out[i] = to_float(i >= begin && i < end ? *from : T{});
}

// The dtype is tested outside the loads, so that they are all in flight together.
DEVICE void load_line_octet(const Line *line, int64_t first, float *out) {
  WITH_FLOAT_TYPE(line->tensor->dtype, load_elements<T>(line, first, out));
}

// sums[i] += the sum over j of factors[j] * values[first + i - j].
DEVICE void correlate(Line factors, Line values, int64_t first, float *sums) {
  float recent[2 * OCTET], factor[OCTET];
  load_line_octet(&values, first, recent);
#pragma unroll 1
  for (int64_t base = 0; base < factors.length; base += OCTET) {
#pragma unroll
    for (int i = 0; i < OCTET; i++) recent[OCTET + i] = recent[i];
    load_line_octet(&values, first - base - OCTET, recent);
    load_line_octet(&factors, base, factor);
    const int count = (int)min64(factors.length - base, OCTET);
#pragma unroll
    for (int j = 0; j < OCTET; j++) {
      if (j >= count) break;
#pragma unroll
      for (int i = 0; i < OCTET; i++) sums[i] += factor[j] * recent[OCTET + i - j];
    }
  }
}

// An *octet*: eight rows of [B, T, D], fewer at the end, in one channel.
struct ChannelOctet {
  int64_t batch, row, d;
  int rows;
};

static inline int64_t octet_count(const Tensor *x) {
  return x->shape[0] * ceil_div(x->shape[1], OCTET) * x->shape[2];
}

// An octet past the last has no rows.
DEVICE ChannelOctet locate_octet(const Tensor *x, int64_t index) {
  const int64_t octets = ceil_div(x->shape[1], OCTET);
  const bool along_time = runs_along_time(x);
  const int64_t inner = split_off(&index, along_time ? octets : x->shape[2]);
  const int64_t outer = split_off(&index, along_time ? x->shape[2] : octets);
  const int64_t row = (along_time ? inner : outer) * OCTET, d = along_time ? outer : inner;
  return {index, row, d, index < x->shape[0] ? (int)min64(OCTET, x->shape[1] - row) : 0};
}

struct Token {
  Sequence sequence;
  int64_t t;
  bool live;  // neither padding nor past the last offset
};

DEVICE Token locate_token(const ConvInputs *in, const ChannelOctet *w, int i) {
  const Tensor *offsets = &in->cu_seqlens;
  const int64_t row = w->row + i;
  const int64_t n = given(offsets) ? sequence_of_row(offsets, row, in->x.shape[1]) : w->batch;
  if (n == conv_sequence_count(in)) return {};
  const Sequence s = conv_sequence(in, n);
  return {s, row - s.start, row >= s.start && tap_counts(in, &s, row - s.start, 0)};
}

// Whether an octet's tokens lie in one sequence and take all their taps from it, or as zeros.
DEVICE bool is_interior(const ConvInputs *in, const ChannelOctet *w, const Token *first) {
  return first->live && !given(&in->seq_idx) && first->t + w->rows <= first->sequence.length &&
         (!given(&in->initial_state) || first->t >= in->weight.shape[1] - 1);
}

DEVICE float pre_activation(const ConvInputs *in, const Token *token, int64_t d) {
  float sum = bias_at(&in->bias, d);
#pragma unroll 1
  for (int64_t k = 0; k < in->weight.shape[1]; k++) {
    if (tap_counts(in, &token->sequence, token->t, k))
      sum += tap_weight(&in->weight, k, d) * input_at(in, &token->sequence, token->t - k, d);
  }
  return sum;
}

// Fills `pre`, and gives a bit for each live row.
DEVICE uint32_t filter_octet(const ConvInputs *in, const ChannelOctet *w, float *pre) {
  const Token first = locate_token(in, w, 0);
  const float bias = bias_at(&in->bias, w->d);
#pragma unroll
  for (int i = 0; i < OCTET; i++) pre[i] = bias;
  if (is_interior(in, w, &first)) {
    correlate(weight_line(&in->weight, w->d), sequence_line(&in->x, &first.sequence, w->d), first.t,
              pre);
    return (1U << w->rows) - 1;
  }
  uint32_t live = 0;
#pragma unroll 1
  for (int i = 0; i < w->rows; i++) {
    const Token token = locate_token(in, w, i);
    if (!token.live) continue;
    live |= 1U << i;
    const float sum = pre_activation(in, &token, w->d);
#pragma unroll
    for (int j = 0; j < OCTET; j++) pre[j] = j == i ? sum : pre[j];
  }
  return live;
}

DEVICE int64_t octet_offset(const Tensor *tensor, const ChannelOctet *w, int i) {
  return offset_of(tensor, w->batch, w->row + i, w->d);
}

}  // namespace conv
