// Backward for channel-last tensors and widths up to 8 (see channel_last.cuh).
//
// Each token recomputes its pre-activation, forms g = dy * act'(pre), and spreads it over its taps:
// into dx of the last W tokens, the oldest of which is then complete, and into the span's partial
// sums of dweight and dbias. So a warp reads W - 1 tokens past its span, and dx leaves W - 1 steps
// late. Tokens that read an initial state are left to states_bwd_sm80.cu.
#include "conv/channel_last.cuh"

namespace conv {

// Every span writes partial sums, so spans are long. The limit keeps those sums accurate.
constexpr int MAX_STAGES = 512, DEPTH = 2, MAX_STATE_PARTS = 64;
// Two warps for each scheduler keep memory busy; more only add partial sums and scatter the reads.
constexpr int WARPS_PER_MULTIPROCESSOR = 8;

struct StripBackward {
  ConvBackward conv;
  StripPlan plan;
  float *partials;
  bool x_vectors, dy_vectors, dx_vectors, dresidual_vectors;
};

// A token in the warp's own span has a copy of its mask of taps, this many bits higher.
constexpr int OWNED = 8;

template <int W>
struct Gradients {
  float dx[W][QUAD];  // by step modulo W
  float dweight[W][QUAD], dbias[QUAD];
};

template <typename T, int W>
DEVICE void backward_stage(Filter<W> *filter, Gradients<W> *sums, Stage<T> *slot, int stage,
                           uint32_t masks, bool activate) {
#pragma unroll
  for (int row = 0; row < STAGE; row++) {
    const uint32_t taps = taps_of_row(masks, stage, row);
    float pre[QUAD], g[QUAD];
    filter_row(filter, slot, row, taps, pre);
    read_quad(slot + 1, row, g);
#pragma unroll
    for (int c = 0; c < QUAD; c++) {
      if (activate) g[c] *= silu_slope(pre[c]);
      sums->dx[row % W][c] = taps & 1 ? filter->weights[0][c] * g[c] : 0;
      if (taps >> OWNED & 1) sums->dbias[c] += g[c];
#pragma unroll
      for (int k = 0; k < W; k++) {
        const int source = (row + W - k) % W;
        if (k > 0 && taps >> k & 1)
          sums->dx[source][c] = fmaf(filter->weights[k][c], g[c], sums->dx[source][c]);
        if (taps >> (OWNED + k) & 1)
          sums->dweight[k][c] = fmaf(filter->inputs[source][c], g[c], sums->dweight[k][c]);
      }
    }
    write_quad(slot, row, sums->dx[(row + 1) % W]);
  }
}

DEVICE void write_partial(float *line, const TokenSpan *span, const float *quad) {
  const int first = lane_index() * QUAD;
  if (span->channels == STRIP && (uintptr_t)line % 16 == 0)
    return store_vectors<QUAD>(line + first, quad);
#pragma unroll
  for (int c = 0; c < QUAD; c++) {
    if (first + c < span->channels) line[first + c] = quad[c];
  }
}

template <int W>
DEVICE void write_partials(const StripBackward *params, const TokenSpan *span,
                           const Gradients<W> *sums) {
  const int64_t width = params->conv.in.weight.shape[1], channels = params->conv.in.x.shape[2];
  float *part = params->partials + span->part * (width + 1) * channels + span->channel;
#pragma unroll
  for (int k = 0; k < W; k++) {
    if (k < width) write_partial(part + k * channels, span, sums->dweight[k]);
  }
  write_partial(part + width * channels, span, sums->dbias);
}

template <typename T, int W>
static __global__ void __launch_bounds__(32, W == 4 ? 12 : 8)
    channel_last_bwd_kernel(const __grid_constant__ StripBackward params) {
  const ConvBackward *p = &params.conv;
  const TokenSpan span = open_span<W>(&p->in.x, &params.plan, blockIdx.x, W - 1);
  Stage<T> *ring = (Stage<T> *)dynamic_shared();
  const Lines<T> inputs[] = {open_lines<T>(&p->in.x, params.x_vectors, &span),
                             open_lines<T>(&p->dy, params.dy_vectors, &span)};
#pragma unroll 1
  for (int stage = 0; stage < DEPTH; stage++)
    fetch_slot<T, 2>(inputs, &span, stage, ring + stage * 2);

  const Lines<T> dx = open_lines<T>(&p->dx, params.dx_vectors, &span, W - 1);
  Filter<W> filter = open_filter<W>(&p->in, &span);
  TapScanner scanner = open_scanner(&p->in, span.first);
  Gradients<W> sums = {};
  uint32_t scanned = 0, masks = 0;
  const int steps = span.own_end + W - 1;
  for (int stage = 0, at = 0; stage * STAGE < steps; stage++, at = at + 1 == DEPTH ? 0 : at + 1) {
    Stage<T> *slot = ring + at * 2;
    if (stage % STAGES_PER_SCAN == 0) {
      const int step = stage * STAGE + lane_index();
      scanned = scan_taps<W>(&p->in, &scanner, span.batch, span.first + stage * STAGE);
      masks = reads_state(&p->in, scanned) ? 0 : scanned;
      if (step >= W - 1 && step < span.own_end) masks |= masks << OWNED;
    }
    copy_async_wait<DEPTH - 1>();
    __syncwarp();
    // One branch for the whole stage lets the compiler interleave its rows.
    if (p->in.silu) {
      backward_stage<T, W>(&filter, &sums, slot, stage, masks, true);
    } else {
      backward_stage<T, W>(&filter, &sums, slot, stage, masks, false);
    }
    flush_stage(&dx, &span, stage, given(&p->dx) ? rows_between(stage, 2 * (W - 1), steps) : 0,
                slot);
    if (given(&p->dresidual)) {
      const Lines<T> dresidual = open_lines<T>(&p->dresidual, params.dresidual_vectors, &span);
      clear_rows(slot + 1, rows_of_vote(stage, scanned == 0));
      flush_stage(&dresidual, &span, stage, rows_between(stage, W - 1, span.own_end), slot + 1);
    }
    fetch_slot<T, 2>(inputs, &span, stage + DEPTH, slot);
  }
  if (params.partials) write_partials(&params, &span, &sums);
}

// Long spans must fill the GPU exactly once: a few more would have it to themselves at the end.
// Where the rows do not divide that way, shorter spans come in enough waves to hide the last.
static StripPlan plan_backward(const Tensor *x, int halo, int64_t warps) {
  constexpr int WAVES = 8, MIN_TOKENS = 64;
  const int64_t spans = spans_to_fill(x, warps);
  const StripPlan plan = plan_strips(x, halo, spans, MAX_STAGES);
  if (plan.warps <= warps && plan.warps >= warps * 7 / 8) return plan;
  const int64_t many = min64(spans_to_fill(x, WAVES * warps), x->shape[1] / MIN_TOKENS);
  return plan_strips(x, halo, max64(spans, many), MAX_STAGES);
}

template <typename T, int W>
static Status launch_strips(const ConvBackward *p, const Call *call) {
  StripBackward params = {*p};
  params.plan =
      plan_backward(&p->in.x, 2 * (W - 1), WARPS_PER_MULTIPROCESSOR * call->multiprocessors);
  params.x_vectors = rows_are_vectors(&p->in.x);
  params.dy_vectors = rows_are_vectors(&p->dy);
  params.dx_vectors = rows_are_vectors(&p->dx);
  params.dresidual_vectors = rows_are_vectors(&p->dresidual);
  const int64_t parts = p->in.x.shape[0] * params.plan.spans_per_row;
  const bool states = given(&p->in.initial_state) || given(&p->dfinal);
  const int64_t state_parts = states ? min64(conv_sequence_count(&p->in), MAX_STATE_PARTS) : 0;
  float *partials;
  TRY(take_partials(p, call, state_parts + parts, &partials));
  if (partials)
    params.partials = partials + state_parts * (p->in.weight.shape[1] + 1) * p->in.x.shape[2];
  const Grid grid = {params.plan.warps, 32, DEPTH * 2 * (int)sizeof(Stage<T>)};
  TRY((launch<channel_last_bwd_kernel<T, W>>(call, grid, params)));
  TRY(states_bwd(p, call, state_parts, partials));
  return weight_bwd(p, call, state_parts + parts, partials);
}

Status channel_last_bwd(const ConvBackward *p, const Call *call) {
  return WITH_FILTER(p->in, launch_strips<T, W>(p, call));
}

}  // namespace conv
