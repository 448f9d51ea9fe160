// The whole backward in one pass on Hopper, for head sizes up to 128: five products, where the two
// passes take seven, but sums whose order varies.
//
// It is BWD_DKDV with few query heads to a tile, so that the blocks in flight share those heads' q,
// dout and dq in L2. In each step both warpgroups also leave their dS' in shared memory. One step
// later, so that neither waits for the other, each forms a 64 x 64 *unit* of dS k over all 128 keys
// and adds it to fp32 sums of dq. Tiles that share a group add up dk and dv in the same way. A last
// kernel rounds the sums.
#include "attention/mainloop_sm90.cuh"

namespace attention {

constexpr int UNIT = 64, KEYS = 128;
constexpr int64_t SHARED_HEAD_BYTES = 10 << 20;

// A warp's 16 x 64 sums, in the order in which its lanes hold them.
struct WarpSums {
  float4 fours[8][32];
};

// A gradient's sums: [B, heads, tiles of 64 rows, panels of 64 columns, 4]. Each sequence has tiles
// of its own, numbered as in sequences.h.
struct Sums {
  WarpSums *warps;
  int tiles;
};

struct SinglePassParams {
  HopperParams hopper;
  Sums dq, dkdv[2];  // the latter only where a group is split
};

template <typename S>
struct Exchange {
  Shared<S> mainloop;
  Pipeline<2> pipeline;
  __align__(1024) char ds[2][KEYS * S::COLUMNS * 2];
};

template <typename S>
DEVICE Exchange<S> &exchange() {
  return *(Exchange<S> *)dynamic_shared();
}

// Those of the 16 rows from `row` on, in the first panel. The next panel's lie 4 further on.
template <int PANELS>
DEVICE WarpSums *sums_of(const Params &p, Sums sums, const WorkTile &t, bool keys, int head,
                         unsigned row) {
  const int first = given(&p.a.cu_q) ? side_start(t, keys) / UNIT + t.sequence : 0;
  const int64_t plane = t.s.batch * side_operand(p, keys, 0)->shape[2] + head;
  return sums.warps + ((plane * sums.tiles + first + row / UNIT) * PANELS * 4 + row % UNIT / 16);
}

DEVICE void add_from_registers(WarpSums *to, const float *x) {
#pragma unroll
  for (int i = 0; i < 8; i++) atomic_add_four(&to->fours[i][lane_index()], x + 4 * i);
}

// The warp's staging memory, once the last reduction has read it.
template <typename S>
DEVICE char *free_staging(int warp) {
  bulk_wait_read<0>();
  __syncwarp();
  return exchange<S>().mainloop.staging[warp];
}

template <typename S>
DEVICE void add_through_staging(WarpSums *to, int warp, const float *x) {
  WarpSums &staging = *(WarpSums *)free_staging<S>(warp);
#pragma unroll
  for (int i = 0; i < 8; i++)
    staging.fours[i][lane_index()] =
        make_float4(x[4 * i], x[4 * i + 1], x[4 * i + 2], x[4 * i + 3]);
  fence_async_proxy();
  __syncwarp();
  if (elect_one()) {
    bulk_add_floats(to, shared_address(&staging), sizeof staging);
    bulk_commit();
  }
  __syncwarp();
}

template <typename T, typename S>
DEVICE void share_gradients(const Operand<T, S::COLUMNS> &ds, const Consumer &c) {
  using Tile = SharedTile<KEYS, S::COLUMNS>;
  const uint32_t full = acquire(exchange<S>().pipeline, c.steps);
  const Tile rows = from_row(Tile{shared_address(exchange<S>().ds[c.steps % 2])}, 16 * c.warp);
#pragma unroll
  for (int cell = 0; cell < S::COLUMNS / CELL; cell++) {
    store_matrices(
        rows.address + vector_offset<Tile>(lane_index() % 16, 2 * cell + lane_index() / 16),
        ds.words + 4 * cell);
  }
  fence_async_proxy();
  mbarrier_arrive(full);
}

// With 128 queries in a step, the warpgroups' units are its halves. With 64, they are those of k.
template <typename S>
DEVICE int query_half(int warp) {
  return S::COLUMNS > UNIT ? warp / 4 : 0;
}

template <typename S>
DEVICE int key_panel(int warp) {
  return S::COLUMNS > UNIT ? 0 : warp / 4;
}

// Where the warp's part of a step's unit goes, or NULL if its queries are past the end.
template <typename S>
DEVICE WarpSums *dq_sums(const SinglePassParams &params, ScoreTile at) {
  const int query = cell_start(at.step, query_half<S>(at.warp) * 4 + at.warp % 4);
  WarpSums *sums =
      sums_of<S::K / UNIT>(params.hopper.problem, params.dq, at.tile, false, at.step.head, query);
  return query < at.tile.s.q_length ? sums + 4 * key_panel<S>(at.warp) : nullptr;
}

// Starts the warpgroup's unit of dS k for the step before the one that `c` counts.
template <typename T, typename S>
DEVICE void start_query_gradient(float *dq, const Consumer &c) {
  using Panel = SharedTile<KEYS, UNIT>;
  Exchange<S> &memory = exchange<S>();
  await(memory.pipeline, c.steps - 1);
  const Panel ds = {shared_address(memory.ds[(c.steps - 1) % 2]) +
                    query_half<S>(c.warp) * Panel::BYTES};
  const Panel k = {resident_tile<0>(memory.mainloop, c.tiles).address +
                   key_panel<S>(c.warp) * Panel::BYTES};
  wgmma_fence();
  start_gemm_tn<T>(dq, ds, k);
  wgmma_commit();
}

// Once that product is done.
template <typename S>
DEVICE void finish_query_gradient(WarpSums *sums, float (&dq)[UNIT / 2], const Consumer &c) {
  hold_registers(dq);
  release_operand(exchange<S>().pipeline, c.steps - 1);
  if (__any_sync(ALL_LANES, sums != nullptr)) add_through_staging<S>(sums, c.warp, dq);
}

template <typename T, typename S>
DEVICE void store_key_gradient(const SinglePassParams &params, const WorkTile &tile, int warp,
                               int output, float (&x)[S::K / 2]) {
  const Params &p = params.hopper.problem;
  const int row = tile.row + 16 * warp;
  if (p.splits.value == 1) {
    finish_output(p, output, x);
    store_output<T, BWD_DKDV, S::K>(p, tile, warp, output, 0, x, free_staging<S>(warp));
  } else if (writes_output(p, BWD_DKDV, output) && row < tile.s.k_length) {
    WarpSums *sums = sums_of<S::K / UNIT>(p, params.dkdv[output], tile, true,
                                          resident_head<BWD_DKDV>(p, tile), row);
#pragma unroll
    for (int panel = 0; panel < S::K / UNIT; panel++)
      add_from_registers(sums + 4 * panel, x + panel * UNIT / 2);
  }
}

template <typename T, typename S>
DEVICE void single_pass_tile(const SinglePassParams &params, Shared<S> &shared,
                             const WorkTile &tile, Consumer *c) {
  constexpr Pass PASS = BWD_DKDV;
  const Params &p = params.hopper.problem;
  float dk[S::K / 2] = {}, dv[S::V / 2] = {};
  // The keys past the end are zeros, but their weights can be infinite and would spoil dq.
  const int tile_flags = __any_sync(ALL_LANES, tile_rows<PASS>(p, tile) < KEYS) ? EDGE : 0;
  const unsigned first_step = c->steps;
  WarpSums *pending = nullptr;  // for the unit that the step before left
  int flags = 0;

  await(shared.resident_pipeline, c->tiles);
  for (; !(flags & LAST_STEP); c->steps++) {
    float s[S::COLUMNS / 2], dp[S::COLUMNS / 2];
    await(shared.step_pipeline, c->steps);
    wgmma_fence();
    start_scores<T, 0>(s, shared, *c);
    await(shared.second_pipeline, c->steps);
    start_scores<T, 1>(dp, shared, *c);
    Step step = read_step(shared.steps[c->steps % S::STAGES]);
    flags = step.flags |= tile_flags;
    const ScoreTile at = score_tile(shared, tile, step, c->warp);
    if (is_staged(p, at)) free_staging<S>(c->warp);
    differentiate_scores<T, S>(p, at, {{}, shared.statistics[c->steps % S::STAGES]}, s, dp, true);

    Operand<T, S::COLUMNS> ds, weights;
    round_fragment(&ds, dp);
    round_fragment(&weights, s);
    const auto start_key_gradients = [&] {
      hold_registers(dk), hold_registers(dv);
      wgmma_fence();
      start_gemm_nn(dv, weights, streamed_tile<1>(shared, c->steps));
      start_gemm_nn(dk, ds, streamed_tile<0>(shared, c->steps));
      wgmma_commit();
    };
    share_gradients<T, S>(ds, *c);
    if (RARELY(c->steps == first_step)) {
      start_key_gradients();
      pending = dq_sums<S>(params, at);
      wgmma_wait<0>();
    } else {
      float dq[UNIT / 2];
      start_query_gradient<T, S>(dq, *c);
      start_key_gradients();
      wgmma_wait<1>();
      finish_query_gradient<S>(pending, dq, *c);
      pending = dq_sums<S>(params, at);
      wgmma_wait<0>();
    }
    hold_registers(dk), hold_registers(dv);
    release(shared.step_pipeline, c->steps);
    release_operand(shared.second_pipeline, c->steps);
  }

  float dq[UNIT / 2];
  start_query_gradient<T, S>(dq, *c);
  wgmma_wait<0>();
  leave_resident(shared, *c);
  finish_query_gradient<S>(pending, dq, *c);
  // Keys that no query sees may be spare memory, and hold anything.
  if (RARELY(!(flags & ANY_LIVE))) clear_fragment(dk);
  store_key_gradient<T, S>(params, tile, c->warp, 0, dk);
  store_key_gradient<T, S>(params, tile, c->warp, 1, dv);
  free_staging<S>(c->warp);
}

template <typename T, typename S>
static __global__ void __launch_bounds__(S::THREADS, 1)
    single_pass_backward(const __grid_constant__ SinglePassParams params) {
  if (threadIdx.x == 0) init_pipeline(exchange<S>().pipeline, 2 * KEYS, KEYS / 16);
  run_pipeline<S>(params.hopper, [&](Shared<S> &shared, const WorkTile &tile, Consumer *c) {
    single_pass_tile<T>(params, shared, tile, c);
  });
}

struct RoundingParams {
  Params problem;
  Sums sums[2];  // by output
};

// A block of threads takes 64 rows, and a warp 16 of them in one panel.
template <typename T, Pass PASS, int PANELS>
static __global__ void __launch_bounds__(128 * PANELS)
    round_sums(const __grid_constant__ RoundingParams params) {
  const Params &p = params.problem;
  WorkTile tile;
  if (!find_tile<PASS>(p, blockIdx.x, &tile)) return;
  const int warp = threadIdx.x / 32 % 4, panel = threadIdx.x / 128;
#pragma unroll
  for (int output = 0; output <= KEYS_RESIDENT; output++) {
    if (!writes_output(p, PASS, output)) continue;
    const WarpSums &sums = sums_of<PANELS>(p, params.sums[output], tile, KEYS_RESIDENT, tile.head,
                                           tile.row + 16 * warp)[4 * panel];
    float x[UNIT / 2];
#pragma unroll
    for (int i = 0; i < 8; i++)
      unpack_vector<float>(__ldcs((const uint4 *)&sums.fours[i][lane_index()]), x + 4 * i);
    finish_output(p, output, x);
    store_output<T, PASS, UNIT>(p, tile, warp, output, panel * UNIT, x,
                                dynamic_shared() + threadIdx.x / 32 * 16 * UNIT * 2);
  }
}

template <Pass PASS, int PANELS>
static Status launch_rounding(const RoundingParams &params, const Call *call) {
  const Grid grid = {params.problem.schedule.items, 128 * PANELS, PANELS * UNIT * UNIT * 2};
  return WITH_HALF_TYPE(params.problem.a.q.dtype,
                        launch<round_sums<T, PASS, PANELS>>(call, grid, params));
}

// How many query heads a tile takes in turn. More of them spare sums of dk and dv, so long as their
// q, dout and dq stay in L2 and there are tiles enough to even out the multiprocessors' shares.
static int heads_of_a_tile(const Params &p, int width, const Call *call) {
  const int64_t head_bytes = mean_length(p, false) * width * 8;
  const int64_t tiles = p.a.q.shape[0] * p.a.q.shape[2] * ceil_div(p.a.keys, KEYS);
  int heads = (int)clamp64(
      min64(SHARED_HEAD_BYTES / head_bytes, tiles / (4 * call->multiprocessors)), 1, p.group.value);
  while (p.group.value % heads) heads--;
  return heads;
}

template <int WIDTH, int RESIDENT_STAGES, int STAGES>
static Status launch_shape(const Params &queries, const Params &keys, const Call *call) {
  using S = Shape<BWD_DKDV, WIDTH, WIDTH, KEYS, 2 * UNIT * UNIT / WIDTH, RESIDENT_STAGES, STAGES, 1,
                  sizeof(WarpSums)>;
  constexpr int PANELS = WIDTH / UNIT;
  const int splits = (int)keys.group.value / heads_of_a_tile(keys, WIDTH, call);
  const bool grouped = splits > 1;
  RoundingParams dq = {queries}, dkdv = {keys};
  TRY(plan_schedule(&dq.problem, BWD_DQ, UNIT, UNIT, call));
  TRY(plan_schedule(&dkdv.problem, BWD_DKDV, UNIT, UNIT, call));
  const int64_t dq_warps = dq.problem.schedule.items * 4LL * PANELS;
  const int64_t dk_warps = grouped ? dkdv.problem.schedule.items * 4LL * PANELS : 0;
  const int64_t bytes = (dq_warps + 2 * dk_warps) * (int64_t)sizeof(WarpSums);
  WarpSums *memory;
  TRY(scratch(call, bytes, (void **)&memory));
  TRY(cuda_zero(call, memory, bytes));
  dq.sums[0] = {memory, dq.problem.schedule.tiles};
  for (int output = 0; output < 2; output++)
    dkdv.sums[output] = {memory + dq_warps + output * dk_warps, dkdv.problem.schedule.tiles};
  TRY(compute_delta(queries, call));

  SinglePassParams params = {{{}, {}, {}, keys}, dq.sums[0], {dkdv.sums[0], dkdv.sums[1]}};
  params.hopper.problem.splits = make_divisor(splits),
  params.hopper.problem.split_heads = keys.group.value / splits;
  Grid grid;
  TRY((plan_mainloop<S, sizeof(Exchange<S>)>(&params.hopper, call, &grid)));
  TRY(WITH_HALF_TYPE(keys.a.q.dtype, launch<single_pass_backward<T, S>>(call, grid, params)));
  TRY((launch_rounding<BWD_DQ, PANELS>(dq, call)));
  return grouped ? launch_rounding<BWD_DKDV, PANELS>(dkdv, call) : OK;
}

Status bwd_sm90(const Params &queries, const Params &keys, const Call *call) {
  if (widest_head(keys) <= 64) return launch_shape<64, 2, 2>(queries, keys, call);
  return launch_shape<128, 1, 3>(queries, keys, call);
}

}  // namespace attention
