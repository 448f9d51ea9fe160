// The whole backward in one pass on Hopper, for head sizes from 65 to 128: five products, where
// the two passes take seven, but sums whose order varies.
//
// It is BWD_DKDV with one query head to a tile, so that the blocks in flight share that head's
// q, dout and dq in L2. In each step both warpgroups also leave their dS' in shared memory. Each
// then forms half the columns of dS k over all 128 keys, and adds them to fp32 sums of dq by bulk
// reductions. A last kernel rounds the sums. The heads of a group add up dk and dv by atomics.
#include "attention/mainloop_sm90.cuh"
#include "cuda/ptx/mma.cuh"

namespace attention {

using Fused = Shape<BWD_DKDV, MAX_FUSED_BWD, 128, 64, 1, 3, 1>;

// A warp's 16 x 64 sums of dq, in the order in which its lanes hold them.
struct WarpSums {
  float4 fours[8][32];
};

// Those of 64 queries. Each sequence has tiles of its own, numbered as in sequences.h.
struct TileSums {
  WarpSums warps[Fused::PANELS * 4];
};

struct FusedParams {
  HopperParams hopper;
  TileSums *sums;  // [B, HQ, tiles]
  int tiles;
};

struct Exchange {
  Shared<Fused> pipeline;
  uint64_t written[2];
  // A warpgroup is never two steps ahead of the other, whose dS' it needs, so two buffers do.
  __align__(1024) char ds[2][Fused::ROWS * Fused::COLUMNS * 2];
  TileSums staging;
};

DEVICE Exchange &exchange() { return *(Exchange *)dynamic_shared(); }

DEVICE int64_t first_sums(const Params &p, const WorkTile &t, int tiles) {
  const int first = given(&p.a.cu_q) ? t.s.q_start / Fused::COLUMNS + t.sequence : 0;
  return (t.s.batch * p.a.q.shape[2] + t.head) * tiles + first;
}

// The keys past the end are zeros, but their weights can be infinite and would spoil dq.
DEVICE void hide_missing_keys(const WorkTile &tile, int warp, Step *step, Visible *visible) {
  if (tile.row + Fused::ROWS <= tile.s.k_length) return;
  step->flags |= EDGE;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    if (tile.row + 16 * warp + lane_index() / 4 + 8 * half >= tile.s.k_length)
      visible->halves[half] = 0;
  }
}

template <typename T>
DEVICE void share_gradients(const Operand<T, Fused::COLUMNS> &ds, const Consumer &c) {
  const uint32_t rows = shared_address(exchange().ds[c.steps % 2]) + c.warp * 16 * Fused::ROW_BYTES;
#pragma unroll
  for (int cell = 0; cell < Fused::COLUMNS / CELL; cell++) {
    store_matrices(rows + swizzled(lane_index() % 16, 2 * cell + lane_index() / 16),
                   ds.words + 4 * cell);
  }
  fence_async_proxy();
  mbarrier_arrive(shared_address(&exchange().written[c.steps % 2]));
}

// Starts dq = dS k for the warpgroup's panel of k.
template <typename T>
DEVICE void start_query_gradient(float *dq, const Consumer &c) {
  using Panel = SharedTile<Fused::ROWS, Fused::PANEL>;
  const Panel k = {shared_address(exchange().pipeline.resident[0][0]) + c.warp / 4 * Panel::BYTES};
  start_gemm_tn<T>(dq, Panel{shared_address(exchange().ds[c.steps % 2])}, k);
}

// The warp's staging memory, once the last reduction has read it.
DEVICE WarpSums &free_staging(int warp) {
  bulk_wait_read<0>();
  __syncwarp();
  return exchange().staging.warps[warp];
}

// `to` is NULL for a step that is all padding.
DEVICE void add_to_sums(TileSums *to, int warp, const float *dq) {
  WarpSums &staging = free_staging(warp);
#pragma unroll
  for (int i = 0; i < 8; i++)
    staging.fours[i][lane_index()] =
        make_float4(dq[4 * i], dq[4 * i + 1], dq[4 * i + 2], dq[4 * i + 3]);
  fence_async_proxy();
  __syncwarp();
  if (to && lane_index() == 0) {
    bulk_add_floats(&to->warps[warp], shared_address(&staging), sizeof staging);
    bulk_commit();
  }
  __syncwarp();
}

// Adds a query head's share to dk or dv, which are fp32 with padded rows.
DEVICE void add_to_group(const Params &p, const WorkTile &t, int warp, int output, const float *x) {
  const Tensor *out = pass_output(p, BWD_DKDV, output);
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int row = t.row + 16 * warp + lane_index() / 4 + 8 * half;
    if (!given(out) || row >= t.s.k_length) continue;
    float *to = (float *)out->data + fragment_column(0) +
                offset_of(out, t.s.batch, t.s.k_start + row, resident_head<BWD_DKDV>(p, t));
#pragma unroll
    for (int i = 2 * half; i < Fused::WIDTH / 2; i += 4) {
      if (fragment_column(i) < (int)out->shape[3]) atomic_add_pair(to + i / 4 * 8, x[i], x[i + 1]);
    }
  }
}

template <typename T>
DEVICE void fused_tile(const FusedParams &params, Shared<Fused> &shared, const WorkTile &tile,
                       Consumer *c) {
  constexpr Pass PASS = BWD_DKDV;
  constexpr int COLUMNS = Fused::COLUMNS;
  const Params &p = params.hopper.problem;
  float out[2][Fused::WIDTH / 2] = {};

  for (bool last = false; !last; c->steps++) {
    float s[COLUMNS / 2], dp[COLUMNS / 2];
    await(shared.step_pipeline, c->steps);
    await(shared.second_pipeline, c->steps);
    wgmma_fence();
    start_products<T>(s, shared, *c, 0);
    wgmma_commit();
    start_products<T>(dp, shared, *c, 1);
    wgmma_commit();
    Step step = read_step(shared.steps[c->steps % Fused::STAGES]);
    last = step.flags & LAST_STEP;
    const ScoreTile at = {tile, step, c->warp};
    Visible visible = find_visible<PASS, COLUMNS>(p, at);
    hide_missing_keys(tile, c->warp, &step, &visible);
    Statistics stats = {{}, {}, shared.statistics[c->steps % Fused::STAGES]};
    wgmma_wait<1>();
    hold_registers(s);
    begin_gradient<PASS>(p, at, visible, &stats, s);
    wgmma_wait<0>();
    hold_registers(dp);
    finish_gradient<T, PASS>(p, at, visible, stats, s, dp);
    // Keys that no query sees may be spare memory, and hold anything.
    if (RARELY(!(step.flags & FIRST_HALF_LIVE << c->warp / 4))) clear_fragment(dp);

    Operand<T, COLUMNS> weights[2];
    round_fragment(&weights[0], dp);
    round_fragment(&weights[1], s);
    share_gradients(weights[0], *c);
    hold_registers(out[0]), hold_registers(out[1]);
    wgmma_fence();
    start_gemm_nn(out[1], weights[1], streamed_tile(shared, c->steps, 1));
    wgmma_commit();
    float dq[Fused::PANEL / 2];
    mbarrier_wait(shared_address(&exchange().written[c->steps % 2]), c->steps / 2 % 2);
    wgmma_fence();
    start_query_gradient<T>(dq, *c);
    wgmma_commit();
    start_gemm_nn(out[0], weights[0],
                  streamed_tile(shared, c->steps, 0));  // runs while dq is sent off
    wgmma_commit();
    const int query = cell_start(step, 0);
    TileSums *sums = params.sums + first_sums(p, tile, params.tiles) + (unsigned)query / COLUMNS;
    wgmma_wait<1>();
    hold_registers(dq);
    add_to_sums(query < tile.s.q_length ? sums : nullptr, c->warp, dq);
    wgmma_wait<0>();
    hold_registers(out[0]), hold_registers(out[1]);
    release(shared.step_pipeline, c->steps);
    release_second(shared, c->steps);
  }

  const float factors[2] = {p.scale, p.scale};
  scale_rows(out[0], factors);
  // The other warpgroup may still be reading k, so the outputs cannot be staged there.
  char *staging = (char *)&free_staging(c->warp);
#pragma unroll
  for (int output = 0; output < 2; output++) {
    if (p.splits.value > 1) {
      add_to_group(p, tile, c->warp, output, out[output]);
    } else {
      store_output<T, PASS, Fused::WIDTH>(p, tile, c->warp, output, 0, out[output], staging);
    }
  }
}

template <typename T>
static __global__ void __launch_bounds__(Fused::THREADS, 1)
    fused_backward(const __grid_constant__ FusedParams params) {
  if (threadIdx.x < 2)
    mbarrier_init(shared_address(&exchange().written[threadIdx.x]), 2 * Fused::ROWS);
  run_pipeline<Fused>(params.hopper, [&](Shared<Fused> &shared, const WorkTile &tile, Consumer *c) {
    fused_tile<T>(params, shared, tile, c);
  });
}

struct RoundingParams {
  Params problem;
  const TileSums *sums;
};

template <typename T>
static __global__ void __launch_bounds__(32 * COUNT_OF(TileSums().warps))
    round_sums(const __grid_constant__ RoundingParams params) {
  const Params &p = params.problem;
  WorkTile tile;
  if (!find_tile<BWD_DQ, Fused::COLUMNS>(p, blockIdx.x, &tile)) return;
  const int warp = threadIdx.x / 32;
  const WarpSums &sums =
      params.sums[first_sums(p, tile, p.schedule.tiles) + tile.row / Fused::COLUMNS].warps[warp];
  float dq[Fused::PANEL / 2];
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const float4 four = __ldcs(&sums.fours[i][lane_index()]);
    dq[4 * i] = four.x, dq[4 * i + 1] = four.y, dq[4 * i + 2] = four.z, dq[4 * i + 3] = four.w;
  }
  const float factors[2] = {p.scale, p.scale};
  scale_rows(dq, factors);
  store_output<T, BWD_DQ, Fused::PANEL>(p, tile, warp % 4, 0, warp / 4 * Fused::PANEL, dq,
                                        dynamic_shared() + warp * 16 * Fused::ROW_BYTES);
}

// Replaces a gradient by zeroed fp32 scratch of its shape.
static Status start_group_sums(Tensor *gradient, const Call *call) {
  if (!given(gradient)) return OK;
  const Tensor model = *gradient;
  const int64_t bytes = plan_tensor(F32, 4, model.shape, gradient);
  TRY(scratch(call, bytes, &gradient->data));
  return cuda_zero(call, gradient->data, bytes);
}

Status bwd_sm90(const Params &queries, const Params &keys, const Call *call) {
  static_assert(sizeof(Exchange) <= 227 * 1024, "too much shared memory");
  RoundingParams rounding = {queries};
  TRY(plan_schedule(&rounding.problem, BWD_DQ, Fused::COLUMNS, Fused::COLUMNS, call));
  const Schedule &order = rounding.problem.schedule;
  FusedParams params = {{{}, {}, keys}, nullptr, order.tiles};
  const int64_t bytes = order.items * (int64_t)sizeof(TileSums);
  TRY(scratch(call, bytes, (void **)&params.sums));
  TRY(cuda_zero(call, params.sums, bytes));
  rounding.sums = params.sums;

  Params *p = &params.hopper.problem;
  const bool grouped = p->group.value > 1;
  p->splits = p->group, p->split_heads = 1;
  if (grouped) TRY(start_group_sums(&p->a.dk, call));
  if (grouped) TRY(start_group_sums(&p->a.dv, call));
  Grid grid = {0, Fused::THREADS, sizeof(Exchange)};
  TRY(plan_hopper(&params.hopper, BWD_DKDV, Fused::ROWS, Fused::COLUMNS, Fused::PANEL, 1, call,
                  &grid.blocks));
  TRY(WITH_HALF_TYPE(p->a.q.dtype, launch<fused_backward<T>>(call, grid, params)));

  grid = {order.items, 32 * COUNT_OF(params.sums->warps), sizeof(TileSums) / 2};
  TRY(WITH_HALF_TYPE(p->a.q.dtype, launch<round_sums<T>>(call, grid, rounding)));
  if (grouped && given(&p->a.dk)) TRY(cuda_copy(call, &keys.a.dk, &p->a.dk));
  return grouped && given(&p->a.dv) ? cuda_copy(call, &keys.a.dv, &p->a.dv) : OK;
}

}  // namespace attention
