// How the channel-last kernels move data. A block is one warp, which takes a strip of 128 channels,
// four to a lane, and goes over a *token span* in stages of eight. Each tensor that it reads has a
// ring of stages in shared memory, filled ahead by asynchronous copies. Results overwrite their
// stage and leave from there, so only the two copy functions know about strides and alignment.
//
// A "step" counts the tokens that the warp reads, from W - 1 before its span.
#pragma once

#include "conv/taps.cuh"
#include "cuda/ptx/memory.cuh"

namespace conv {

constexpr int QUAD = 4, STRIP = 32 * QUAD, STAGE = 8;
constexpr int STAGES_PER_SCAN = 32 / STAGE;

template <typename T>
struct __align__(sizeof(T) * QUAD) Quad {
  T at[QUAD];
};

template <typename T>
struct Stage {
  Quad<T> rows[STAGE][32];
};

struct StripPlan {
  int64_t warps;
  unsigned strips, spans_per_row;
  int span_tokens;
};

// How many spans of each row fill `warps` warps once.
static inline int64_t spans_to_fill(const Tensor *x, int64_t warps) {
  return max64(warps / max64(x->shape[0] * ceil_div(x->shape[2], STRIP), 1), 1);
}

// Cuts each row into about `spans` spans, or more if they would exceed `max_stages`. A warp takes
// `halo` more steps than its span has tokens.
static inline StripPlan plan_strips(const Tensor *x, int halo, int64_t spans, int max_stages) {
  const int64_t stages = ceil_div(ceil_div(x->shape[1], spans) + halo, STAGE);
  const int64_t tokens = clamp64(stages, ceil_div(2 * halo, STAGE), max_stages) * STAGE - halo;
  const int64_t strips = ceil_div(x->shape[2], STRIP),
                spans_per_row = ceil_div(x->shape[1], tokens);
  return {x->shape[0] * spans_per_row * strips, (unsigned)strips, (unsigned)spans_per_row,
          (int)tokens};
}

struct TokenSpan {
  int64_t batch, channel;
  int64_t first;   // the token of step 0, which may be negative
  unsigned part;   // the span's number among all spans
  int channels;    // at most STRIP
  int begin, end;  // the steps that have a token
  int own_end;     // the step after the span's last token
};

template <int W>
DEVICE TokenSpan open_span(const Tensor *x, const StripPlan *plan, unsigned warp, int lookahead) {
  TokenSpan span;
  span.part = warp / plan->strips;
  span.channel = (int64_t)(warp % plan->strips) * STRIP;
  span.channels = (int)min64(STRIP, x->shape[2] - span.channel);
  span.batch = span.part / plan->spans_per_row;
  span.first = (int64_t)(span.part % plan->spans_per_row) * plan->span_tokens - (W - 1);
  span.begin = (int)max64(-span.first, 0);
  span.end = (int)min64(W - 1 + plan->span_tokens + lookahead, x->shape[1] - span.first);
  span.own_end = min(W - 1 + plan->span_tokens, span.end);
  return span;
}

// A bit for each row of the stage whose step lies in [begin, end).
DEVICE uint32_t rows_between(int stage, int begin, int end) {
  const int low = min(max(begin - stage * STAGE, 0), STAGE);
  const int high = min(max(end - stage * STAGE, 0), STAGE);
  return ((1U << high) - 1) >> low << low;
}

// The stage's eight bits of a vote by the lanes of a scan.
DEVICE uint32_t rows_of_vote(int stage, bool vote) {
  return __ballot_sync(ALL_LANES, vote) >> stage % STAGES_PER_SCAN * STAGE & 0xff;
}

DEVICE uint32_t taps_of_row(uint32_t scanned, int stage, int row) {
  return __shfl_sync(ALL_LANES, scanned, stage % STAGES_PER_SCAN * STAGE + row);
}

// A warp's view of a [B, T, D] tensor.
template <typename T>
struct Lines {
  T *origin;  // step 0; with vectors, this lane's first one
  const Tensor *tensor;
  bool vectors;
};

template <typename T>
constexpr int LANES_PER_ROW = STRIP / VECTOR_LENGTH<T>;
template <typename T>
constexpr int ROWS_PER_COPY = 32 / LANES_PER_ROW<T>;

template <typename T>
DEVICE int lane_channel() {
  return lane_index() % LANES_PER_ROW<T> * VECTOR_LENGTH<T>;
}

// `delay` moves the tensor's tokens to later steps.
template <typename T>
DEVICE Lines<T> open_lines(const Tensor *tensor, bool vectors, const TokenSpan *span,
                           int delay = 0) {
  const int row = vectors ? lane_index() / LANES_PER_ROW<T> : 0;
  const int channel = vectors ? lane_channel<T>() : 0;
  return {(T *)tensor->data +
              offset_of(tensor, span->batch, span->first - delay + row, span->channel + channel),
          tensor, vectors};
}

// Bit i * ROWS_PER_COPY says whether this lane takes part in a stage's i-th copy of vectors.
template <typename T>
DEVICE uint32_t lane_rows(const TokenSpan *span, uint32_t rows) {
  return lane_channel<T>() < span->channels ? rows >> lane_index() / LANES_PER_ROW<T> : 0;
}

// Eight lanes take a channel's tokens, so that a load touches four lines of memory and not 32.
template <typename T>
DEVICE void fetch_columns(const T *from, const Tensor *tensor, const TokenSpan *span, uint32_t rows,
                          Stage<T> *to) {
  constexpr int AT_ONCE = 4, CHANNELS = 32 / STAGE * QUAD;
  const int row = lane_index() % STAGE;
  if (!(rows >> row & 1)) return;
#pragma unroll 1
  for (int first = lane_index() / STAGE * QUAD; first < span->channels;
       first += AT_ONCE * CHANNELS) {
    Quad<T> quads[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE * QUAD; i++) {
      const int c = min(first + i / QUAD * CHANNELS + i % QUAD, span->channels - 1);
      quads[i / QUAD].at[i % QUAD] = from[c * tensor->stride[2] + row];
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) to->rows[row][(first + i * CHANNELS) / QUAD] = quads[i];
  }
}

// Rows without a token keep whatever they held: no tap reads them.
template <typename T>
DEVICE void fetch_stage(const Lines<T> *lines, const TokenSpan *span, int stage, Stage<T> *to) {
  const int64_t stride = lines->tensor->stride[1];
  const T *from = lines->origin + stage * STAGE * stride;
  const uint32_t rows = rows_between(stage, span->begin, span->end);
  if (lines->vectors) {
    const uint32_t own = lane_rows<T>(span, rows);
#pragma unroll
    for (int row = 0; row < STAGE; row += ROWS_PER_COPY<T>, from += ROWS_PER_COPY<T> * stride) {
      if (own >> row & 1) copy_async(shared_address(to->rows[row]) + 16 * lane_index(), from);
    }
    return;
  }
  if (runs_along_time(lines->tensor)) return fetch_columns(from, lines->tensor, span, rows, to);
  // These loads stall the warp, so the next stage is at least brought to L2.
  const int ahead = STAGE + lane_index() % STAGE, channel = lane_index() / STAGE * 32;
  if (stage * STAGE + ahead < span->end && channel < span->channels)
    prefetch_l2(from + ahead * stride + channel * lines->tensor->stride[2]);
#pragma unroll 2
  for (int c = lane_index(); c < span->channels; c += 32) {
    const T *source = from + c * lines->tensor->stride[2];
    T column[STAGE];
#pragma unroll
    for (int row = 0; row < STAGE; row++, source += stride)
      column[row] = rows >> row & 1 ? *source : T{};
#pragma unroll
    for (int row = 0; row < STAGE; row++) ((T *)to->rows[row])[c] = column[row];
  }
}

// A slot of the ring holds a stage of each input.
template <typename T, int INPUTS>
DEVICE void fetch_slot(const Lines<T> *inputs, const TokenSpan *span, int stage, Stage<T> *slot) {
#pragma unroll
  for (int i = 0; i < INPUTS; i++) {
    if (stage * STAGE < span->end) fetch_stage(&inputs[i], span, stage, slot + i);
  }
  copy_async_commit();
}

template <typename T>
DEVICE void flush_stage(const Lines<T> *lines, const TokenSpan *span, int stage, uint32_t rows,
                        const Stage<T> *from) {
  const int64_t stride = lines->tensor->stride[1];
  T *to = lines->origin + stage * STAGE * stride;
  __syncwarp();
  if (lines->vectors) {
    const uint32_t own = lane_rows<T>(span, rows);
#pragma unroll
    for (int row = 0; row < STAGE; row += ROWS_PER_COPY<T>, to += ROWS_PER_COPY<T> * stride) {
      const uint4 vector = load_shared(shared_address(from->rows[row]) + 16 * lane_index());
      if (own >> row & 1) *(uint4 *)to = vector;
    }
  } else {
#pragma unroll 1
    for (int c = lane_index(); c < span->channels; c += 32) {
      T *target = to + c * lines->tensor->stride[2];
#pragma unroll
      for (int row = 0; row < STAGE; row++, target += stride) {
        if (rows >> row & 1) *target = ((const T *)from->rows[row])[c];
      }
    }
  }
  __syncwarp();
}

template <typename T>
DEVICE void clear_rows(Stage<T> *stage, uint32_t rows) {
#pragma unroll 1
  for (; rows; rows &= rows - 1) stage->rows[__ffs(rows) - 1][lane_index()] = {};
}

template <typename T>
DEVICE void read_quad(const Stage<T> *stage, int row, float *out) {
  const Quad<T> *quad = &stage->rows[row][lane_index()];
  if constexpr (is_f32<T>) {
    unpack_vector<T>(*(const uint4 *)quad, out);
  } else {
    const uint2 words = *(const uint2 *)quad;
    const float2 low = unpack_pair<T>(words.x), high = unpack_pair<T>(words.y);
    out[0] = low.x, out[1] = low.y, out[2] = high.x, out[3] = high.y;
  }
}

template <typename T>
DEVICE void write_quad(Stage<T> *stage, int row, const float *in) {
  Quad<T> *quad = &stage->rows[row][lane_index()];
  if constexpr (is_f32<T>) {
    *(uint4 *)quad = pack_vector<T>(in);
  } else {
    *(uint2 *)quad = make_uint2(pack_pair<T>(in[0], in[1]), pack_pair<T>(in[2], in[3]));
  }
}

// A lane's weights by tap, its biases, and its last W inputs by step modulo W.
template <int W>
struct Filter {
  float weights[W][QUAD], bias[QUAD], inputs[W][QUAD];
};

// Channels and taps that do not exist repeat ones that do, and are never used.
template <typename Weight, int TAPS>
DEVICE void load_taps(const Tensor *tensor, int64_t width, const TokenSpan *span,
                      float (*out)[QUAD]) {
  const int first = min(lane_index() * QUAD, span->channels - 1);
  const Weight *line =
      (const Weight *)tensor->data + offset_of(tensor, span->channel + first, width - 1, 0);
#pragma unroll
  for (int c = 0; c < QUAD; c++) {
    const Weight *tap = line;
#pragma unroll
    for (int k = 0; k < TAPS; k++) {
      out[k][c] = to_float(*tap);
      tap -= k + 1 < width ? tensor->stride[1] : 0;
    }
    line += first + c + 1 < span->channels ? tensor->stride[0] : 0;
  }
}

// The dtype is tested outside the loads, so that they are all in flight together.
template <int TAPS>
DEVICE void load_any_taps(const Tensor *tensor, int64_t width, const TokenSpan *span,
                          float (*out)[QUAD]) {
  if (tensor->dtype == F32)
    load_taps<float, TAPS>(tensor, width, span, out);
  else if (tensor->dtype == BF16)
    load_taps<bf16, TAPS>(tensor, width, span, out);
  else if (tensor->dtype == F16)
    load_taps<f16, TAPS>(tensor, width, span, out);
}

template <int W>
DEVICE Filter<W> open_filter(const ConvInputs *in, const TokenSpan *span) {
  Filter<W> filter = {};
  load_any_taps<W>(&in->weight, in->weight.shape[1], span, filter.weights);
  load_any_taps<1>(&in->bias, 1, span, &filter.bias);
  return filter;
}

// Takes in a row of x and gives its pre-activation, which is garbage for a token without taps.
template <typename T, int W>
DEVICE void filter_row(Filter<W> *filter, const Stage<T> *x, int row, uint32_t taps, float *pre) {
  read_quad(x, row, filter->inputs[row % W]);
#pragma unroll
  for (int c = 0; c < QUAD; c++) {
    pre[c] = filter->bias[c];
#pragma unroll
    for (int k = 0; k < W; k++) {
      if (k == 0 || taps >> k & 1)
        pre[c] = fmaf(filter->weights[k][c], filter->inputs[(row + W - k) % W][c], pre[c]);
    }
  }
}

}  // namespace conv
