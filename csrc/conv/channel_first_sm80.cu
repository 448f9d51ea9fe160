// Forward and backward for channel-first (time-contiguous) tensors and widths up to 8.
// A warp takes a segment of one channel's row. In each pass a lane holds eight consecutive tokens
// and gets the W - 1 before them (for dx, after them) from its neighbour. The two outer lanes only
// supply their neighbours, so passes are independent and their loads are issued together.
// Lanes are laid on the 16-byte grid of the output row, so any T keeps vector accesses.
#include "conv/kernels.cuh"
#include "cuda/reduce.cuh"

namespace conv {

constexpr int OCTET = 8, PASS = 30 * OCTET, WARPS = 4;

template <typename Conv>
struct RowParams {
  Conv conv;
  unsigned segments, warps;  // per row; in all
  int passes;                // per segment
  float *partials;
};

struct Segment {
  int64_t batch, channel, part;
  int64_t first;   // the token of lane 0 in pass 0, which may be negative
  int begin, end;  // the tokens that exist, counted from `first`
  int passes;
};

template <typename T>
struct Octet {
  uint4 vectors[OCTET / VECTOR_LENGTH<T>];
};

template <typename T, typename Conv>
DEVICE Segment open_segment(const RowParams<Conv> *params, const Tensor *model, unsigned warp) {
  const unsigned row = warp / params->segments, number = warp % params->segments;
  const unsigned channels = (unsigned)model->shape[2];
  Segment s = {row / channels, row % channels};
  s.part = s.batch * params->segments + number;
  const T *start = (const T *)model->data + offset_of(model, s.batch, 0, s.channel);
  const int shift = (uintptr_t)start % 16 / sizeof(T), tokens = params->passes * PASS;
  s.first = (int64_t)number * tokens - OCTET - shift;
  s.begin = (int)max64(-s.first, 0);
  s.end = (int)min64(model->shape[1] - s.first, tokens + 2 * OCTET);
  s.passes = min(params->passes, (s.end - OCTET + PASS - 1) / PASS);
  return s;
}

template <typename T>
DEVICE T *segment_origin(const Tensor *tensor, const Segment *s) {
  return (T *)tensor->data + offset_of(tensor, s->batch, s->first, s->channel);
}

DEVICE int octet_start(int pass) { return pass * PASS + lane_index() * OCTET; }
DEVICE bool is_inner_lane() { return lane_index() >= 1 && lane_index() <= 30; }

// Tokens that do not exist read as zero.
template <typename T>
DEVICE Octet<T> load_octet(const Tensor *tensor, const Segment *s, int pass) {
  const T *origin = segment_origin<T>(tensor, s);
  const int t = octet_start(pass);
  Octet<T> octet = {};
  if (t >= s->end || t + OCTET <= s->begin) return octet;
  if (tensor->stride[1] == 1 && (uintptr_t)origin % 16 == 0 && t >= s->begin && t + OCTET <= s->end)
    return *(const Octet<T> *)(origin + t);
  const T *from = origin + t * tensor->stride[1];
  T elements[OCTET];
#pragma unroll
  for (int i = 0; i < OCTET; i++, from += tensor->stride[1])
    elements[i] = t + i >= s->begin && t + i < s->end ? *from : T{};
  memcpy(&octet, elements, sizeof octet);
  return octet;
}

template <typename T>
DEVICE void store_octet(const Tensor *tensor, const Segment *s, int pass, const float *values) {
  const int t = octet_start(pass);
  T *to = segment_origin<T>(tensor, s) + t;
  if (!is_inner_lane() || t >= s->end) return;
  if (t >= s->begin && t + OCTET <= s->end) return store_vectors<OCTET>(to, values);
#pragma unroll
  for (int i = 0; i < OCTET; i++) {
    if (t + i >= s->begin && t + i < s->end) to[i] = from_float<T>(values[i]);
  }
}

template <int W>
struct RowFilter {
  float weights[W], bias;
  int width;
};

template <int W>
DEVICE RowFilter<W> open_row_filter(const ConvInputs *in, const Segment *s) {
  RowFilter<W> filter;
  filter.width = (int)in->weight.shape[1];
  const float own = tap_weight(&in->weight, min(lane_index(), filter.width - 1), s->channel);
  filter.bias = bias_at(&in->bias, s->channel);
#pragma unroll
  for (int k = 0; k < W; k++) filter.weights[k] = __shfl_sync(ALL_LANES, own, k);
  return filter;
}

// x receives the W - 1 tokens before the octet, then the octet.
template <typename T, int W>
DEVICE void filter_octet(const RowFilter<W> *filter, const Octet<T> *octet, float *x, float *pre) {
  load_vectors<OCTET>((const T *)octet, x + W - 1);
#pragma unroll
  for (int i = 0; i < W - 1; i++) x[i] = __shfl_up_sync(ALL_LANES, x[OCTET + i], 1);
#pragma unroll
  for (int i = 0; i < OCTET; i++) {
    pre[i] = filter->bias;
#pragma unroll
    for (int k = 0; k < W; k++) {
      if (k == 0 || k < filter->width) pre[i] = fmaf(filter->weights[k], x[W - 1 + i - k], pre[i]);
    }
  }
}

// How many passes load together.
constexpr int FORWARD_GROUP = 4, BACKWARD_GROUP = 2;

template <typename T, int W>
static __global__ void __launch_bounds__(32 * WARPS)
    channel_first_fwd_kernel(const __grid_constant__ RowParams<ConvForward> params) {
  const ConvForward *p = &params.conv;
  const unsigned warp = blockIdx.x * WARPS + uniform_warp_index();
  if (warp >= params.warps) return;
  const Segment s = open_segment<T>(&params, &p->y, warp);
  const RowFilter<W> filter = open_row_filter<W>(&p->in, &s);
  for (int pass = 0; pass < s.passes; pass += FORWARD_GROUP) {
    Octet<T> inputs[FORWARD_GROUP];
#pragma unroll
    for (int j = 0; j < FORWARD_GROUP; j++) inputs[j] = load_octet<T>(&p->in.x, &s, pass + j);
#pragma unroll
    for (int j = 0; j < FORWARD_GROUP; j++) {
      if (pass + j >= s.passes) break;
      float x[W - 1 + OCTET], y[OCTET];
      filter_octet(&filter, &inputs[j], x, y);
#pragma unroll
      for (int i = 0; i < OCTET; i++) y[i] = p->in.silu ? silu(y[i]) : y[i];
      store_octet<T>(&p->y, &s, pass + j, y);
    }
  }
}

// Gives dx, and adds to `sums`: dweight by tap, then dbias.
template <typename T, int W>
DEVICE void backward_octet(const RowFilter<W> *filter, const Octet<T> *input, const Octet<T> *dy,
                           bool activate, float *sums, float *dx) {
  float x[W - 1 + OCTET], pre[OCTET], g[OCTET + W - 1];
  filter_octet(filter, input, x, pre);
  load_vectors<OCTET>((const T *)dy, g);
#pragma unroll
  for (int i = 0; i < OCTET; i++) g[i] = activate ? g[i] * silu_slope(pre[i]) : g[i];
#pragma unroll
  for (int i = 0; i < W - 1; i++) g[OCTET + i] = __shfl_down_sync(ALL_LANES, g[i], 1);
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

template <typename T, int W>
static __global__ void __launch_bounds__(32 * WARPS)
    channel_first_bwd_kernel(const __grid_constant__ RowParams<ConvBackward> params) {
  const ConvBackward *p = &params.conv;
  const unsigned warp = blockIdx.x * WARPS + uniform_warp_index();
  if (warp >= params.warps) return;
  const Segment s = open_segment<T>(&params, given(&p->dx) ? &p->dx : &p->in.x, warp);
  const RowFilter<W> filter = open_row_filter<W>(&p->in, &s);
  float sums[W + 1] = {};
  for (int pass = 0; pass < s.passes; pass += BACKWARD_GROUP) {
    Octet<T> inputs[BACKWARD_GROUP], dy[BACKWARD_GROUP];
#pragma unroll
    for (int j = 0; j < BACKWARD_GROUP; j++) {
      inputs[j] = load_octet<T>(&p->in.x, &s, pass + j);
      dy[j] = load_octet<T>(&p->dy, &s, pass + j);
    }
#pragma unroll
    for (int j = 0; j < BACKWARD_GROUP; j++) {
      if (pass + j >= s.passes) break;
      float dx[OCTET];
      backward_octet(&filter, &inputs[j], &dy[j], p->in.silu, sums, dx);
      if (given(&p->dx)) store_octet<T>(&p->dx, &s, pass + j, dx);
    }
  }
  if (!params.partials) return;
  const int64_t channels = p->in.x.shape[2];
  float *part = params.partials + s.part * (filter.width + 1) * channels + s.channel;
#pragma unroll
  for (int k = 0; k <= W; k++) {
    const float sum = warp_sum(is_inner_lane() ? sums[k] : 0);
    if (lane_index() == 0 && (k < filter.width || k == W))
      part[min(k, filter.width) * channels] = sum;
  }
}

// Cuts rows into equal segments of at most `max_passes`, a multiple of `group`.
template <typename Conv>
static Status plan_rows(RowParams<Conv> *params, int group, int max_passes) {
  const int64_t *shape = params->conv.in.x.shape;
  const int64_t passes = ceil_div(shape[1] + OCTET - 1, PASS);
  const int64_t each = round_up(ceil_div(passes, ceil_div(passes, max_passes)), group);
  const int64_t segments = ceil_div(passes, each), warps = shape[0] * shape[2] * segments;
  REQUIRE(warps <= INT32_MAX, "x is too large: it needs %lld warps", (long long)warps);
  params->passes = (int)each, params->segments = (unsigned)segments,
  params->warps = (unsigned)warps;
  return OK;
}

Status channel_first_fwd(const ConvForward *p, const Call *call) {
  RowParams<ConvForward> params = {*p};
  TRY(plan_rows(&params, FORWARD_GROUP, FORWARD_GROUP));
  const Grid grid = {ceil_div(params.warps, WARPS), 32 * WARPS};
  return WITH_FILTER(p->in, launch<channel_first_fwd_kernel<T, W>>(call, grid, params));
}

Status channel_first_bwd(const ConvBackward *p, const Call *call) {
  RowParams<ConvBackward> params = {*p};
  TRY(plan_rows(&params, BACKWARD_GROUP, 10));
  const int64_t parts = p->in.x.shape[0] * params.segments;
  TRY(take_partials(p, call, parts, &params.partials));
  const Grid grid = {ceil_div(params.warps, WARPS), 32 * WARPS};
  TRY(WITH_FILTER(p->in, launch<channel_first_bwd_kernel<T, W>>(call, grid, params)));
  return weight_bwd(p, call, parts, params.partials);
}

}  // namespace conv
