// Forward and backward for short channel-first rows (see channel_first.cuh). A few neighbouring
// lanes hold a whole row, and take the same channel of several batch entries in turn.
#include "conv/channel_first.cuh"
#include "cuda/divisor.cuh"

namespace conv {

// Batch entries for each thread, and how many of the backward's load together.
constexpr int FORWARD_ENTRIES = 4, BACKWARD_ENTRIES = 8, BACKWARD_GROUP = 2;

template <typename Conv>
struct ShortRowParams {
  Conv conv;
  int lanes;                // of a row: a power of two
  Divisor blocks_per_part;  // a part is a thread's batch entries
  float *partials;
};

struct RowShare {
  int64_t part, channel;  // a thread past the last channel repeats it, and stores nothing
  int t;
  bool live;
  RowEnds ends;
};

template <typename Conv>
DEVICE RowShare find_row_share(const ShortRowParams<Conv> *params) {
  const int part = divide(blockIdx.x, params->blocks_per_part), lanes = params->lanes;
  const int64_t channels = params->conv.in.x.shape[2];
  const int64_t channel = thread_index(part * params->blocks_per_part.value) >> (__ffs(lanes) - 1);
  const int lane = threadIdx.x & (lanes - 1);
  return {part,
          min64(channel, channels - 1),
          lane * OCTET,
          channel < channels,
          {lane == 0, lane == lanes - 1}};
}

// Laid on the 16-byte grid of the model's row.
template <typename T>
DEVICE Row<T> row_of(const Tensor *tensor, const Tensor *model, const RowShare *s, int64_t batch) {
  const int shift = misalignment<T>(model, batch, s->channel);
  const int end = s->live && batch < model->shape[0] ? shift + (int)model->shape[1] : 0;
  return {(T *)tensor->data + offset_of(tensor, batch, -shift, s->channel), tensor->stride[1],
          shift, end};
}

template <typename T, int W>
static __global__ void __launch_bounds__(32 * WARPS)
    short_rows_fwd_kernel(const __grid_constant__ ShortRowParams<ConvForward> params) {
  const ConvForward *p = &params.conv;
  const RowShare s = find_row_share(&params);
  const int64_t first = s.part * FORWARD_ENTRIES;
  Octet<T> inputs[FORWARD_ENTRIES];
#pragma unroll
  for (int j = 0; j < FORWARD_ENTRIES; j++)
    inputs[j] = load_octet(row_of<T>(&p->in.x, &p->y, &s, first + j), s.t);
  const RowFilter<W> filter = open_row_filter<W>(&p->in, s.channel);
#pragma unroll
  for (int j = 0; j < FORWARD_ENTRIES; j++) {
    if (first + j >= p->y.shape[0]) break;
    float x[W - 1 + OCTET], y[OCTET];
    filter_octet(&filter, &inputs[j], s.ends, x, y);
    activate_octet(&p->in, y);
    store_octet(row_of<T>(&p->y, &p->y, &s, first + j), s.t, y);
  }
}

template <typename T, int W>
static __global__ void __launch_bounds__(32 * WARPS)
    short_rows_bwd_kernel(const __grid_constant__ ShortRowParams<ConvBackward> params) {
  const ConvBackward *p = &params.conv;
  const Tensor *model = given(&p->dx) ? &p->dx : &p->in.x;
  const RowShare s = find_row_share(&params);
  const RowFilter<W> filter = open_row_filter<W>(&p->in, s.channel);
  const int64_t end = min64((s.part + 1) * BACKWARD_ENTRIES, model->shape[0]);
  float sums[W + 1] = {};
  for (int64_t batch = s.part * BACKWARD_ENTRIES; batch < end; batch += BACKWARD_GROUP) {
    Octet<T> inputs[BACKWARD_GROUP], dy[BACKWARD_GROUP];
#pragma unroll
    for (int j = 0; j < BACKWARD_GROUP; j++) {
      inputs[j] = load_octet(row_of<T>(&p->in.x, model, &s, batch + j), s.t);
      dy[j] = load_octet(row_of<T>(&p->dy, model, &s, batch + j), s.t);
    }
#pragma unroll
    for (int j = 0; j < BACKWARD_GROUP; j++) {
      if (batch + j >= end) break;
      float dx[OCTET];
      backward_octet(&filter, &inputs[j], &dy[j], s.ends, p->in.silu, sums, dx);
      if (given(&p->dx)) store_octet(row_of<T>(&p->dx, model, &s, batch + j), s.t, dx);
    }
  }
  if (!params.partials) return;
#pragma unroll
  for (int k = 0; k <= W; k++) {
    for (int step = params.lanes / 2; step > 0; step /= 2)
      sums[k] += __shfl_xor_sync(ALL_LANES, sums[k], step);
    if (s.live && s.ends.first)
      store_partial<W>(&p->in, params.partials, s.part, s.channel, k, sums[k]);
  }
}

template <typename Conv>
static Status plan_short_rows(ShortRowParams<Conv> *params, const Tensor *model, int64_t parts,
                              Grid *grid) {
  const int64_t places = model->shape[1] + (lines_aligned(model, 1) ? 0 : OCTET - 1);
  params->lanes = 1;
  while (params->lanes * OCTET < places) params->lanes *= 2;
  const int64_t blocks = ceil_div(model->shape[2] * params->lanes, 32 * WARPS);
  REQUIRE(blocks <= INT32_MAX, "x is too large: it needs %lld blocks", (long long)blocks);
  params->blocks_per_part = make_divisor(max64(blocks, 1));
  *grid = {parts * blocks, 32 * WARPS};
  return OK;
}

Status short_rows_fwd(const ConvForward *p, const Call *call) {
  ShortRowParams<ConvForward> params = {*p};
  Grid grid = {};
  TRY(plan_short_rows(&params, &p->y, ceil_div(p->y.shape[0], FORWARD_ENTRIES), &grid));
  return WITH_FILTER(p->in, launch<short_rows_fwd_kernel<T, W>>(call, grid, params));
}

Status short_rows_bwd(const ConvBackward *p, const Call *call) {
  ShortRowParams<ConvBackward> params = {*p};
  const int64_t parts = ceil_div(p->in.x.shape[0], BACKWARD_ENTRIES);
  Grid grid = {};
  TRY(plan_short_rows(&params, given(&p->dx) ? &p->dx : &p->in.x, parts, &grid));
  TRY(take_partials(p, call, parts, &params.partials));
  TRY(WITH_FILTER(p->in, launch<short_rows_bwd_kernel<T, W>>(call, grid, params)));
  return weight_bwd(p, call, parts, params.partials);
}

}  // namespace conv
