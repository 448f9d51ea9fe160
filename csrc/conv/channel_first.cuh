// What the kernels for a channel-first (time-contiguous) x share, for widths up to 8. A lane holds
// an *octet*: eight consecutive tokens of one channel. It gets the W - 1 before them (for dx, after
// them) from its neighbour.
#pragma once

#include "conv/kernels.cuh"

namespace conv {

constexpr int OCTET = 8, WARPS = 4;

template <typename T>
struct Octet {
  uint4 vectors[OCTET / VECTOR_LENGTH<T>];
};

// Part of one channel's tokens. Those in [begin, end), counted from `origin`, exist.
template <typename T>
struct Row {
  T *origin;
  int64_t stride;
  int begin, end;
};

// How many elements lie between the start of a row and the 16-byte boundary before it.
template <typename T>
DEVICE int misalignment(const Tensor *tensor, int64_t batch, int64_t channel) {
  return (uintptr_t)((const T *)tensor->data + offset_of(tensor, batch, 0, channel)) % 16 /
         sizeof(T);
}

// Tokens that do not exist read as zero.
template <typename T>
DEVICE Octet<T> load_octet(Row<T> row, int t) {
  Octet<T> octet = {};
  if (t >= row.end || t + OCTET <= row.begin) return octet;
  if (row.stride == 1 && (uintptr_t)row.origin % 16 == 0 && t >= row.begin && t + OCTET <= row.end)
    return *(const Octet<T> *)(row.origin + t);
  const T *from = row.origin + t * row.stride;
  T elements[OCTET];
#pragma unroll
  for (int i = 0; i < OCTET; i++, from += row.stride)
    elements[i] = t + i >= row.begin && t + i < row.end ? *from : T{};
  memcpy(&octet, elements, sizeof octet);
  return octet;
}

// The row is contiguous, and its origin aligned.
template <typename T>
DEVICE void store_octet(Row<T> row, int t, const float *values) {
  T *to = row.origin + t;
  if (t >= row.end) return;
  if (t >= row.begin && t + OCTET <= row.end) return store_vectors<OCTET>(to, values);
#pragma unroll
  for (int i = 0; i < OCTET; i++) {
    if (t + i >= row.begin && t + i < row.end) to[i] = from_float<T>(values[i]);
  }
}

template <int W>
struct RowFilter {
  float weights[W], bias;
  int width;
};

template <int W>
DEVICE RowFilter<W> open_row_filter(const ConvInputs *in, int64_t channel) {
  RowFilter<W> filter;
  filter.width = (int)in->weight.shape[1];
  filter.bias = bias_at(&in->bias, channel);
#pragma unroll
  for (int k = 0; k < W; k++)
    filter.weights[k] = tap_weight(&in->weight, min(k, filter.width - 1), channel);
  return filter;
}

// x holds the W - 1 tokens before an octet, then the octet.
template <int W>
DEVICE void filter_tokens(const RowFilter<W> *filter, const float *x, float *pre) {
#pragma unroll
  for (int i = 0; i < OCTET; i++) {
    pre[i] = filter->bias;
#pragma unroll
    for (int k = 0; k < W; k++) {
      if (k == 0 || k < filter->width) pre[i] = fmaf(filter->weights[k], x[W - 1 + i - k], pre[i]);
    }
  }
}

DEVICE void activate_octet(const ConvInputs *in, float *y) {
#pragma unroll
  for (int i = 0; i < OCTET; i++) y[i] = in->silu ? silu(y[i]) : y[i];
}

// Whether a lane's neighbours belong to other rows.
struct RowEnds {
  bool first, last;
};

// Fills x as filter_tokens takes it.
template <typename T, int W>
DEVICE void filter_octet(const RowFilter<W> *filter, const Octet<T> *octet, RowEnds ends, float *x,
                         float *pre) {
  load_vectors<OCTET>((const T *)octet, x + W - 1);
#pragma unroll
  for (int i = 0; i < W - 1; i++) {
    const float before = __shfl_up_sync(ALL_LANES, x[OCTET + i], 1);
    x[i] = ends.first ? 0 : before;
  }
  filter_tokens(filter, x, pre);
}

// Gives dx, and adds to `sums`: dweight by tap, then dbias.
template <typename T, int W>
DEVICE void backward_octet(const RowFilter<W> *filter, const Octet<T> *input, const Octet<T> *dy,
                           RowEnds ends, bool activate, float *sums, float *dx) {
  float x[W - 1 + OCTET], pre[OCTET], g[OCTET + W - 1];
  filter_octet(filter, input, ends, x, pre);
  load_vectors<OCTET>((const T *)dy, g);
#pragma unroll
  for (int i = 0; i < OCTET; i++) g[i] = activate ? g[i] * silu_slope(pre[i]) : g[i];
#pragma unroll
  for (int i = 0; i < W - 1; i++) {
    const float after = __shfl_down_sync(ALL_LANES, g[i], 1);
    g[OCTET + i] = ends.last ? 0 : after;
  }
#pragma unroll
  for (int i = 0; i < OCTET; i++) {
    dx[i] = 0;
    sums[W] += g[i];
#pragma unroll
    for (int k = 0; k < W; k++) {
      if (k == 0 || k < filter->width) dx[i] = fmaf(filter->weights[k], g[i + k], dx[i]);
      sums[k] = fmaf(g[i], x[W - 1 + i - k], sums[k]);
    }
  }
}

// Stores entry k of backward_octet's `sums` in a part of the partial sums.
template <int W>
DEVICE void store_partial(const ConvInputs *in, float *partials, int64_t part, int64_t channel,
                          int k, float sum) {
  const int64_t width = in->weight.shape[1];
  if (k < width || k == W)
    partials[(part * (width + 1) + min64(k, width)) * in->x.shape[2] + channel] = sum;
}

}  // namespace conv
