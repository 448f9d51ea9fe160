// Forward for channel-last tensors and widths up to 8 (see channel_last.cuh). The first blocks of
// the same launch take the sequences' prefixes (see initial_state.cuh) and final states, so the
// other blocks know nothing of states.
#include "conv/channel_last.cuh"
#include "conv/initial_state.cuh"

namespace conv {

constexpr int DEPTH = 3;
// Short spans keep the blocks in flight close together in memory, which repays the W - 1 extra
// rows.
template <int W>
constexpr int MAX_STAGES = W == 4 ? 4 : 12;
// A block of threads is one warp, and a multiprocessor of sm_86 or sm_87 holds at most 16 blocks.
template <int W>
constexpr int RESIDENT_WARPS = W == 4 ? 20 : 12;
#if __CUDA_ARCH__ == 860 || __CUDA_ARCH__ == 870
constexpr int MAX_RESIDENT_BLOCKS = 16;
#else
constexpr int MAX_RESIDENT_BLOCKS = 24;
#endif

struct StripForward {
  ConvForward conv;
  StripPlan plan;
  unsigned state_blocks;
  bool x_vectors, residual_vectors, y_vectors, final_taps;
};

// For COUNT channels that are 32 apart. It is bound by latency, so it loads for all of them before
// it stores for any.
template <typename T, int W, int COUNT>
DEVICE void forward_ends(const StripForward *params, const Sequence &s, int64_t first) {
  const ConvForward *p = &params->conv;
  const Tensor *x = &p->in.x, *final_state = &p->final_state;
  const int64_t slots = p->in.state_length;
  const bool from_x_alone = given(final_state) && slots <= W && slots <= s.length;
  Prefix<W> prefixes[COUNT];
  Taps<T, W> last[COUNT] = {};
#pragma unroll
  for (int c = 0; c < COUNT; c++) {
    const int64_t d = min64(first + 32 * c, x->shape[2] - 1);
    const T *tail = (const T *)x->data + token_offset(x, &s, s.length - slots, d);
#pragma unroll
    for (int slot = 0; slot < W; slot++) {
      if (from_x_alone && slot < slots) last[c].at[slot] = tail[slot * x->stride[1]];
    }
  }
  load_prefixes<W, COUNT>(&p->in, &s, first, prefixes);
#pragma unroll
  for (int c = 0; c < COUNT; c++) {
    const int64_t d = first + 32 * c, state = offset_of(final_state, s.number, d, 0);
    if (d >= x->shape[2]) break;
#pragma unroll
    for (int t = 0; t < W - 1; t++) {
      if (t < prefixes[c].tokens) write_output(p, s.batch, s.start + t, d, prefixes[c].pre[t]);
    }
    if (from_x_alone && params->final_taps) {
      *(Taps<T, W> *)((T *)final_state->data + state) = last[c];
    } else if (from_x_alone) {
#pragma unroll
      for (int slot = 0; slot < W; slot++) {
        if (slot < slots)
          store_float(final_state, state + slot * final_state->stride[2],
                      to_float(last[c].at[slot]));
      }
    }
  }
  if (!given(final_state) || from_x_alone) return;
#pragma unroll 1
  for (int64_t d = first; d < min64(first + 32 * COUNT, x->shape[2]); d += 32)
    write_final_state(p, &s, d);
}

// A warp takes a strip of one sequence.
template <typename T, int W>
DEVICE void forward_ends(const StripForward *params) {
  constexpr int COUNT = 8 / W;  // more would spill
  const Sequence s = conv_sequence(&params->conv.in, blockIdx.x / params->plan.strips);
  const int64_t first = (int64_t)(blockIdx.x % params->plan.strips) * STRIP + lane_index();
#pragma unroll 1
  for (int c = 0; c < QUAD; c += COUNT) forward_ends<T, W, COUNT>(params, s, first + 32 * c);
}

// A slot of the ring holds a stage of x and, when INPUTS is 2, one of the residual.
template <typename T, int W, int INPUTS>
DEVICE void forward_stage(Filter<W> *filter, Stage<T> *slot, int stage, uint32_t scanned,
                          bool activate) {
#pragma unroll
  for (int row = 0; row < STAGE; row++) {
    float y[QUAD], residual[QUAD];
    filter_row(filter, slot, row, taps_of_row(scanned, stage, row), y);
    if constexpr (INPUTS == 2) read_quad(slot + 1, row, residual);
#pragma unroll
    for (int c = 0; c < QUAD; c++) {
      if (activate) y[c] = silu(y[c]);
      if constexpr (INPUTS == 2) y[c] += residual[c];
    }
    write_quad(slot, row, y);
  }
}

template <typename T, int W, int INPUTS>
static __global__ void __launch_bounds__(32, RESIDENT_WARPS<W> < MAX_RESIDENT_BLOCKS
                                                 ? RESIDENT_WARPS<W>
                                                 : MAX_RESIDENT_BLOCKS)
    channel_last_fwd_kernel(const __grid_constant__ StripForward params) {
  const ConvForward *p = &params.conv;
  if (blockIdx.x < params.state_blocks) return forward_ends<T, W>(&params);
  const TokenSpan span = open_span<W>(&p->in.x, &params.plan, blockIdx.x - params.state_blocks, 0);
  Stage<T> *ring = (Stage<T> *)dynamic_shared();
  const Lines<T> inputs[] = {open_lines<T>(&p->in.x, params.x_vectors, &span),
                             open_lines<T>(&p->residual, params.residual_vectors, &span)};
#pragma unroll 1
  for (int stage = 0; stage < DEPTH; stage++)
    fetch_slot<T, INPUTS>(inputs, &span, stage, ring + stage * INPUTS);

  const Lines<T> y = open_lines<T>(&p->y, params.y_vectors, &span);
  Filter<W> filter = open_filter<W>(&p->in, &span);
  TapScanner scanner = open_scanner(&p->in, span.first);
  uint32_t scanned = 0;
  for (int stage = 0, at = 0; stage * STAGE < span.end;
       stage++, at = at + 1 == DEPTH ? 0 : at + 1) {
    Stage<T> *slot = ring + at * INPUTS;
    if (stage % STAGES_PER_SCAN == 0)
      scanned = scan_taps<W>(&p->in, &scanner, span.batch, span.first + stage * STAGE);
    copy_async_wait<DEPTH - 1>();
    __syncwarp();
    // One branch for the whole stage lets the compiler interleave its rows.
    if (p->in.silu) {
      forward_stage<T, W, INPUTS>(&filter, slot, stage, scanned, true);
    } else {
      forward_stage<T, W, INPUTS>(&filter, slot, stage, scanned, false);
    }
    const uint32_t rows = rows_between(stage, W - 1, span.own_end) &
                          ~rows_of_vote(stage, reads_state(&p->in, scanned));
    clear_rows(slot, rows & rows_of_vote(stage, scanned == 0));
    flush_stage(&y, &span, stage, rows, slot);
    fetch_slot<T, INPUTS>(inputs, &span, stage + DEPTH, slot);
  }
}

template <typename T, int W, int INPUTS>
static Status launch_strips(const ConvForward *p, const Call *call) {
  StripForward params = {*p};
  const Tensor *x = &p->in.x;
  const int64_t spans = spans_to_fill(x, RESIDENT_WARPS<W> * call->multiprocessors);
  params.plan = plan_strips(x, W - 1, spans, MAX_STAGES<W>);
  const bool states = given(&p->in.initial_state) || given(&p->final_state);
  const int64_t state_blocks = states ? conv_sequence_count(&p->in) * params.plan.strips : 0;
  params.state_blocks = (unsigned)state_blocks;
  params.x_vectors = rows_are_vectors(&p->in.x);
  params.residual_vectors = rows_are_vectors(&p->residual);
  params.y_vectors = rows_are_vectors(&p->y);
  params.final_taps = holds_taps(&p->final_state, W) && p->final_state.dtype == x->dtype;
  const Grid grid = {state_blocks + params.plan.warps, 32, DEPTH * INPUTS * (int)sizeof(Stage<T>)};
  return launch<channel_last_fwd_kernel<T, W, INPUTS>>(call, grid, params);
}

Status channel_last_fwd(const ConvForward *p, const Call *call) {
  return WITH_FILTER(
      p->in, (given(&p->residual) ? launch_strips<T, W, 2> : launch_strips<T, W, 1>)(p, call));
}

}  // namespace conv
