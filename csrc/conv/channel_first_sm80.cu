// Forward and backward for long channel-first rows (see channel_first.cuh). A warp takes a segment
// of one channel's row, an octet to a lane in each pass. The two outer lanes only supply their
// neighbours, so passes are independent and their loads are issued together.
// Lanes are laid on the 16-byte grid of the output row, so any T keeps vector accesses.
#include "conv/channel_first.cuh"
#include "cuda/reduce.cuh"

namespace conv {

constexpr int PASS = 30 * OCTET;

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

template <typename T, typename Conv>
DEVICE Segment open_segment(const RowParams<Conv> *params, const Tensor *model, unsigned warp) {
  const unsigned row = warp / params->segments, number = warp % params->segments;
  const unsigned channels = (unsigned)model->shape[2];
  Segment s = {row / channels, row % channels};
  s.part = s.batch * params->segments + number;
  const int shift = misalignment<T>(model, s.batch, s.channel), tokens = params->passes * PASS;
  s.first = (int64_t)number * tokens - OCTET - shift;
  s.begin = (int)max64(-s.first, 0);
  s.end = (int)min64(model->shape[1] - s.first, tokens + 2 * OCTET);
  s.passes = min(params->passes, (s.end - OCTET + PASS - 1) / PASS);
  return s;
}

template <typename T>
DEVICE Row<T> row_of(const Tensor *tensor, const Segment *s) {
  return {(T *)tensor->data + offset_of(tensor, s->batch, s->first, s->channel), tensor->stride[1],
          s->begin, s->end};
}

DEVICE int octet_start(int pass) { return pass * PASS + lane_index() * OCTET; }
DEVICE bool is_inner_lane() { return lane_index() >= 1 && lane_index() <= 30; }

// open_row_filter for a whole warp, in one load.
template <int W>
DEVICE RowFilter<W> share_row_filter(const ConvInputs *in, int64_t channel) {
  RowFilter<W> filter;
  filter.width = (int)in->weight.shape[1];
  const float own = tap_weight(&in->weight, min(lane_index(), filter.width - 1), channel);
  filter.bias = bias_at(&in->bias, channel);
#pragma unroll
  for (int k = 0; k < W; k++) filter.weights[k] = __shfl_sync(ALL_LANES, own, k);
  return filter;
}

// How many passes load together.
constexpr int FORWARD_GROUP = 4, BACKWARD_GROUP = 2;

template <typename T, int W>
static __global__ void __launch_bounds__(32 * WARPS, is_f32<T> ? 8 : 12)
    channel_first_fwd_kernel(const __grid_constant__ RowParams<ConvForward> params) {
  const ConvForward *p = &params.conv;
  const unsigned warp = blockIdx.x * WARPS + uniform_warp_index();
  if (warp >= params.warps) return;
  const Segment s = open_segment<T>(&params, &p->y, warp);
  const RowFilter<W> filter = share_row_filter<W>(&p->in, s.channel);
  for (int pass = 0; pass < s.passes; pass += FORWARD_GROUP) {
    Octet<T> inputs[FORWARD_GROUP];
#pragma unroll
    for (int j = 0; j < FORWARD_GROUP; j++)
      inputs[j] = load_octet(row_of<T>(&p->in.x, &s), octet_start(pass + j));
#pragma unroll
    for (int j = 0; j < FORWARD_GROUP; j++) {
      if (pass + j >= s.passes) break;
      float x[W - 1 + OCTET], y[OCTET];
      filter_octet(&filter, &inputs[j], {}, x, y);
      activate_octet(&p->in, y);
      if (is_inner_lane()) store_octet(row_of<T>(&p->y, &s), octet_start(pass + j), y);
    }
  }
}

template <typename T, int W>
static __global__ void __launch_bounds__(32 * WARPS, is_f32<T> ? 7 : 9)
    channel_first_bwd_kernel(const __grid_constant__ RowParams<ConvBackward> params) {
  const ConvBackward *p = &params.conv;
  const unsigned warp = blockIdx.x * WARPS + uniform_warp_index();
  if (warp >= params.warps) return;
  const Segment s = open_segment<T>(&params, given(&p->dx) ? &p->dx : &p->in.x, warp);
  const RowFilter<W> filter = share_row_filter<W>(&p->in, s.channel);
  float sums[W + 1] = {};
  for (int pass = 0; pass < s.passes; pass += BACKWARD_GROUP) {
    Octet<T> inputs[BACKWARD_GROUP], dy[BACKWARD_GROUP];
#pragma unroll
    for (int j = 0; j < BACKWARD_GROUP; j++) {
      inputs[j] = load_octet(row_of<T>(&p->in.x, &s), octet_start(pass + j));
      dy[j] = load_octet(row_of<T>(&p->dy, &s), octet_start(pass + j));
    }
#pragma unroll
    for (int j = 0; j < BACKWARD_GROUP; j++) {
      if (pass + j >= s.passes) break;
      float dx[OCTET];
      backward_octet(&filter, &inputs[j], &dy[j], {}, p->in.silu, sums, dx);
      if (given(&p->dx) && is_inner_lane())
        store_octet(row_of<T>(&p->dx, &s), octet_start(pass + j), dx);
    }
  }
  if (!params.partials) return;
#pragma unroll
  for (int k = 0; k <= W; k++) {
    const float sum = warp_sum(is_inner_lane() ? sums[k] : 0);
    if (lane_index() == 0) store_partial<W>(&p->in, params.partials, s.part, s.channel, k, sum);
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
