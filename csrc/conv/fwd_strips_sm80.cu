// The forward pass for channel-last tensors and widths up to 8, in strips (see strips.cuh).
// Tokens that read an initial state are left to further blocks of the same launch, which also write
// the final states, so the walk itself knows nothing of states.
#include "conv/strips.cuh"

struct StripForward {
  ConvForward conv;
  StripPlan plan;
  unsigned strip_blocks;
  int head;
  bool x_vectors, residual_vectors, y_vectors;
};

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
static __global__ void __launch_bounds__(32 * STRIP_WARPS, W == 4 ? 5 : 3)
    conv_fwd_strips(const __grid_constant__ StripForward params) {
  const ConvForward *p = &params.conv;
  if (blockIdx.x >= params.strip_blocks)
    return write_sequence_ends(p, params.head, thread_index(params.strip_blocks));
  const unsigned warp = blockIdx.x * STRIP_WARPS + warp_in_block();
  if (warp >= params.plan.warps) return;
  const Walk walk = open_walk<W>(&p->in.x, &params.plan, warp, 0);
  Stage<T> *ring = (Stage<T> *)dynamic_shared() + warp_in_block() * DEPTH<T> * INPUTS;
  const Lines<T> inputs[] = {open_lines<T>(&p->in.x, params.x_vectors, &walk),
                             open_lines<T>(&p->residual, params.residual_vectors, &walk)};
#pragma unroll 1
  for (int stage = 0; stage < DEPTH<T>; stage++)
    fetch_slot<T, INPUTS>(inputs, &walk, stage, ring + stage * INPUTS);

  const Lines<T> y = open_lines<T>(&p->y, params.y_vectors, &walk);
  Filter<W> filter = open_filter<W>(&p->in, &walk);
  TapScanner scanner = open_scanner(&p->in, walk.first);
  uint32_t scanned = 0;
  for (int stage = 0, at = 0; stage * STAGE < walk.end;
       stage++, at = at + 1 == DEPTH<T> ? 0 : at + 1) {
    Stage<T> *slot = ring + at * INPUTS;
    if (stage % STAGES_PER_SCAN == 0)
      scanned = scan_taps<W>(&p->in, &scanner, walk.batch, walk.first + stage * STAGE);
    copy_async_wait<DEPTH<T> - 1>();
    __syncwarp();
    // A branch for the whole stage lets its rows overlap.
    if (p->in.silu) {
      forward_stage<T, W, INPUTS>(&filter, slot, stage, scanned, true);
    } else {
      forward_stage<T, W, INPUTS>(&filter, slot, stage, scanned, false);
    }
    const uint32_t rows = rows_between(stage, W - 1, walk.run_end) &
                          ~rows_of_vote(stage, reads_state(&p->in, scanned));
    clear_rows(slot, rows & rows_of_vote(stage, scanned == 0));
    flush_stage(&y, &walk, stage, rows, slot);
    fetch_slot<T, INPUTS>(inputs, &walk, stage + DEPTH<T>, slot);
  }
}

template <typename T, int W, int INPUTS>
static Status launch_strips(const ConvForward *p, const Call *call) {
  StripForward params = {*p};
  TRY(plan_strips(&p->in.x, W - 1, 16 * call->multiprocessors, 8, &params.plan));
  params.strip_blocks = (unsigned)ceil_div(params.plan.warps, STRIP_WARPS);
  params.head = given(&p->in.initial_state) ? (int)p->in.weight.shape[1] - 1 : 0;
  params.x_vectors = rows_are_vectors(&p->in.x);
  params.residual_vectors = rows_are_vectors(&p->residual);
  params.y_vectors = rows_are_vectors(&p->y);
  const int threads = 32 * STRIP_WARPS;
  const Grid grid = {params.strip_blocks + ceil_div(sequence_end_count(p, params.head), threads),
                     threads, STRIP_WARPS * DEPTH<T> * INPUTS * (int)sizeof(Stage<T>)};
  return launch<conv_fwd_strips<T, W, INPUTS>>(call, grid, params);
}

template <typename T, int W>
static Status launch_width(const ConvForward *p, const Call *call) {
  return given(&p->residual) ? launch_strips<T, W, 2>(p, call) : launch_strips<T, W, 1>(p, call);
}

Status conv_fwd_strips_sm80(const ConvForward *p, const Call *call) {
  return WITH_FLOAT_TYPE(p->in.x.dtype, p->in.weight.shape[1] <= 4 ? launch_width<T, 4>(p, call)
                                                                   : launch_width<T, 8>(p, call));
}
