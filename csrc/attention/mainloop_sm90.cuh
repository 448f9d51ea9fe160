// The pipeline of the Hopper kernels whose resident operands stay in shared memory.
#pragma once

#include "attention/producer_sm90.cuh"

namespace attention {

// K and V are the padded head sizes. A block of threads has RESIDENT_STAGES buffers for tiles and
// STAGES for steps, and BLOCKS blocks share a multiprocessor. Each warp has STAGING bytes for its
// bias and outputs; with 0, outputs pass through the resident tile, whose next load then waits.
// OUTPUTS has a bit for each output that the kernel computes.
template <Pass PASS_, int K_, int V_, int ROWS_, int COLUMNS_, int RESIDENT_STAGES_, int STAGES_,
          int BLOCKS_, int STAGING_,
          int OUTPUTS_ = PASS_ == FWD      ? 2
                         : PASS_ == BWD_DQ ? 1
                                           : 3>
struct Shape {
  static constexpr Pass PASS = PASS_;
  static constexpr int K = K_, V = V_, ROWS = ROWS_, COLUMNS = COLUMNS_, BLOCKS = BLOCKS_;
  static constexpr int RESIDENT_STAGES = RESIDENT_STAGES_, STAGES = STAGES_, STAGING = STAGING_;
  static constexpr bool NEEDS_DP = OUTPUTS_ & 1, NEEDS_P = OUTPUTS_ & 2;
  static constexpr bool STAGES_BIAS = STAGING >= 2 * CELL * COLUMNS && COLUMNS % 64 == 0;
  static constexpr bool PING_PONG = PASS == FWD && ROWS > 64 && K <= 128;
  // The forward needs a step's v only with the next step's k. In a short ring that k goes first,
  // and a long one can afford to pass a step's k and v through one pipeline.
  static constexpr bool LAGS = PASS == FWD && STAGES < 4, JOINT = PASS == FWD && !LAGS;
  static constexpr bool BASIC = false, SHARES_LOADS = false;
  template <int OPERAND>
  using Resident = SharedTile<ROWS, OPERAND ? V : K>;
  template <int OPERAND>
  using Streamed = SharedTile<COLUMNS, OPERAND ? V : K>;
  static constexpr int PANEL = Resident<0>::PANEL, RESIDENT_WIDTH = K + NEEDS_DP * V;
  static_assert(PANEL == Resident<1>::PANEL, "the maps share a swizzle");

  // Two or three consumer warpgroups of a multiprocessor take registers from a whole producer
  // warpgroup. Several small blocks share the registers evenly with a lone producer warp.
  static constexpr bool TRADES_REGISTERS = ROWS * BLOCKS == 128 || ROWS == 192;
  static constexpr int THREADS = 2 * ROWS + (TRADES_REGISTERS ? 128 : 32);
  static constexpr int ACCUMULATORS =
      (NEEDS_DP * (K + COLUMNS) + NEEDS_P * V + COLUMNS + (PASS == FWD) * COLUMNS / 2) / 2;
  static constexpr int PRODUCER_REGISTERS = ROWS == 192          ? 32
                                            : ACCUMULATORS > 192 ? 24
                                            : ACCUMULATORS < 180 ? 56
                                            : ROWS == 128        ? 40
                                                                 : 32;
  static constexpr int CONSUMER_REGISTERS = ROWS == 192   ? 160
                                            : ROWS == 128 ? (504 - PRODUCER_REGISTERS) / 2
                                                          : 256 - PRODUCER_REGISTERS;
};

template <typename S>
struct Shared {
  static constexpr int TILE_STAGES = S::RESIDENT_STAGES == 4 ? 4 : S::RESIDENT_STAGES + 1;
  char resident[S::RESIDENT_STAGES][S::ROWS * S::RESIDENT_WIDTH * 2];
  char streamed[S::STAGES][S::COLUMNS * (S::K + S::V) * 2];
  char staging[S::ROWS / 16][S::STAGING ? S::STAGING : 4];
  float statistics[S::STAGES][S::PASS == BWD_DKDV ? 2 * S::COLUMNS : 2];
  SharedStep steps[S::STAGES];
  WorkTile tiles[TILE_STAGES];
  Pipeline<TILE_STAGES> tile_pipeline;
  Pipeline<S::RESIDENT_STAGES> resident_pipeline;
  Pipeline<S::STAGES> step_pipeline;     // the step and the first streamed operand
  Pipeline<S::STAGES> second_pipeline;   // the second, unless JOINT
  uint64_t bias_barriers[S::ROWS / 16];  // FWD: a warp's bias has reached its staging memory
};

// Small heads are bound by issuing instructions, so calls that are is_basic get kernels without the
// other options.
template <typename S>
struct Basic : S {
  static constexpr bool BASIC = true;
};

// Small pages need more loads than one warp can start, so the producer's neighbours share them.
template <typename S>
struct Paged : S {
  static constexpr bool SHARES_LOADS = true;
  static constexpr int PRODUCER_REGISTERS = S::ROWS == 128 ? 40 : S::PRODUCER_REGISTERS;
  static constexpr int CONSUMER_REGISTERS = S::ROWS == 128 ? 232 : S::CONSUMER_REGISTERS;
};

static inline bool is_basic(const Params &p) {
  return p.plain && !p.ragged && !given(&p.a.seed) && !given(&p.a.sinks) && !given(&p.a.pattern) &&
         p.pack.value == 1 && p.splits.value == 1 && p.pool.value == 1;
}

// The parameters, with what a Basic shape knows of them as constants.
template <typename S>
DEVICE decltype(auto) problem_of(const HopperParams &params) {
  if constexpr (S::BASIC) {
    Params p = params.problem;
    p.plain = true, p.ragged = false, p.softcap = 0, p.keep_factor = 1;
    p.a.seed.dtype = p.a.sinks.dtype = p.a.slopes.dtype = ABSENT;
    p.a.cu_q.dtype = p.a.pattern.dtype = ABSENT;
    p.pack = p.splits = p.pool = BY_ONE;
    p.schedule.tile_tokens.value = S::ROWS, p.mask_block = S::COLUMNS;
    return p;
  } else {
    return (params.problem);
  }
}

// `tiles` and `steps` count those that came before.
template <int OPERAND, typename S>
DEVICE typename S::template Resident<OPERAND> resident_tile(Shared<S> &shared, unsigned tiles) {
  return {shared_address(shared.resident[tiles % S::RESIDENT_STAGES]) +
          OPERAND * S::ROWS * S::K * 2};
}

template <int OPERAND, typename S>
DEVICE typename S::template Streamed<OPERAND> streamed_tile(Shared<S> &shared, unsigned steps) {
  return {shared_address(shared.streamed[steps % S::STAGES]) + OPERAND * S::COLUMNS * S::K * 2};
}

template <typename S>
DEVICE void produce_resident(const HopperParams &params, Shared<S> &shared, const WorkTile &tile,
                             unsigned tiles) {
  const uint32_t full = acquire(shared.resident_pipeline, tiles);
  publish(full, loaded_rows(params.problem) * S::RESIDENT_WIDTH * 2, false);
  load_resident<S::PASS>(params, tile, 0, 0, resident_tile<0>(shared, tiles), full);
  if (S::NEEDS_DP)
    load_resident<S::PASS>(params, tile, 1, 0, resident_tile<1>(shared, tiles), full);
}

template <typename S>
DEVICE void produce_first(const HopperParams &params, Shared<S> &shared, const WorkTile &tile,
                          const Step &step, Corner corner, int head, unsigned steps, int loader) {
  constexpr Pass PASS = S::PASS;
  const uint32_t full = acquire(shared.step_pipeline, steps);
  if (loader == 0) {
    write_step(&shared.steps[steps % S::STAGES], step);
    publish(full, S::template Streamed<0>::BYTES + S::JOINT * S::template Streamed<1>::BYTES);
  }
  if (S::BASIC) {
    if (!elect_one()) return;
    const int batch = corner.outer[0];
    tma_load_tile(streamed_tile<0>(shared, steps), &params.streamed[0], full, batch, corner.row,
                  head);
    tma_load_tile(streamed_tile<1>(shared, steps), &params.streamed[1], full, batch, corner.row,
                  head);
    return;
  }
  load_streamed<PASS>(params, corner, head, 0, 0, streamed_tile<0>(shared, steps), full, loader);
  if (S::JOINT)
    load_streamed<PASS>(params, corner, head, 1, 0, streamed_tile<1>(shared, steps), full, loader);
  if (KEYS_RESIDENT) {
    fetch_statistics<S::COLUMNS>(params.problem, tile, step, shared.statistics[steps % S::STAGES]);
    mbarrier_arrive_after_copies(full);
  }
}

template <typename S>
DEVICE void produce_second(const HopperParams &params, Shared<S> &shared, Corner corner, int head,
                           unsigned steps, int loader) {
  const uint32_t full = acquire(shared.second_pipeline, steps);
  if (loader == 0) publish(full, S::template Streamed<1>::BYTES, false);
  load_streamed<S::PASS>(params, corner, head, 1, 0, streamed_tile<1>(shared, steps), full, loader);
}

// Loader 0 is the producer proper. The others walk the same steps, and only start loads.
template <typename S>
DEVICE void produce(const HopperParams &params, Shared<S> &shared, int loader) {
  constexpr Pass PASS = S::PASS;
  const Params &p = problem_of<S>(params);
  int round = 0;
  for (unsigned tiles = 0, steps = 0;; tiles++) {
    WorkTile claimed, &published = shared.tiles[tiles % shared.TILE_STAGES];
    if (loader == 0) {
      claimed = claim_tile<PASS>(p, &round);
      const uint32_t full = acquire(shared.tile_pipeline, tiles);
      if (lane_index() == 0) published = claimed;
      publish(full, 0);
    } else {
      await(shared.tile_pipeline, tiles);
      claimed = published;
    }
    if ((S::SHARES_LOADS ? __shfl_sync(ALL_LANES, claimed.row, 0) : claimed.row) == NO_TILE) break;
    const WorkTile &tile = S::TRADES_REGISTERS && S::PRODUCER_REGISTERS < 56 ? published : claimed;

    // A lone resident buffer is free only when the tile before ends, so a step goes ahead of it.
    bool resident_waits = loader == 0 && S::RESIDENT_STAGES == 1 && tiles > 0;
    if (loader == 0 && !resident_waits) produce_resident(params, shared, tile, tiles);
    BlockIterator blocks = begin_blocks<PASS, S::ROWS, S::COLUMNS>(p, tile);
    int head = divide(tile.head, p.group);
    Corner before = {};
    for (bool first = true, last = false; !last; steps++, first = resident_waits = false) {
      const Step step = next_step<PASS, S::ROWS, S::COLUMNS>(p, tile, &blocks);
      const Corner corner = S::BASIC ? Corner{{tile.s.batch}, cell_start(step, 0)}
                                     : streamed_corner<PASS>(params, tile, step);
      if (KEYS_RESIDENT) head = step.head;
      last = step.flags & LAST_STEP;
      produce_first(params, shared, tile, step, corner, head, steps, loader);
      if (S::STAGES_BIAS && PASS != FWD) prefetch_bias<PASS>(params, tile, step);
      if (S::LAGS && !first) produce_second(params, shared, before, head, steps - 1, loader);
      if (resident_waits) produce_resident(params, shared, tile, tiles);
      if (PASS != FWD) produce_second(params, shared, corner, head, steps, loader);
      before = corner;
    }
    if (S::LAGS) produce_second(params, shared, before, head, steps - 1, loader);
    if (loader > 0) release(shared.tile_pipeline, tiles);
  }
}

// What a consumer warp has in hand.
struct Consumer {
  int warp;  // within the tile
  unsigned tiles, steps;
  unsigned biases;  // FWD: counts the starts and the ends of its loads, so is odd during one
};

// The body of a kernel. consume(shared, tile, &consumer) handles a tile, counts its steps and, if
// the shape has staging memory, releases the resident operands.
template <typename S, typename Consume>
DEVICE void run_pipeline(const HopperParams &params, Consume consume) {
  constexpr int WARPS = S::ROWS / 16;
  const int extra_loaders = S::SHARES_LOADS ? params.extra_loaders : 0;
  Shared<S> &shared = *(Shared<S> *)dynamic_shared();
  if (threadIdx.x == 0) {
    init_pipeline(shared.tile_pipeline, 1 + STEP_WRITERS, 32 * (WARPS + extra_loaders));
    init_pipeline(shared.resident_pipeline, 1, WARPS);
    init_pipeline(shared.step_pipeline, 1 + STEP_WRITERS + 32 * (S::PASS == BWD_DKDV), 32 * WARPS);
    init_pipeline(shared.second_pipeline, 1, WARPS);
    for (int i = 0; S::PASS == FWD && params.problem.stages_bias && i < WARPS; i++)
      mbarrier_init(shared_address(&shared.bias_barriers[i]), 1);
    fence_mbarrier_init();
    for (int i = 0; i <= S::NEEDS_DP; i++) prefetch_tensor_map(&params.resident[i]);
    for (int i = 0; i < 2; i++) prefetch_tensor_map(&params.streamed[i]);
  }
  __syncthreads();
  begin_kernel(params.problem);
  const int warp = uniform_warp_index();
  if (warp >= WARPS) {
    if constexpr (S::TRADES_REGISTERS) give_up_registers<S::PRODUCER_REGISTERS>();
    if (warp <= WARPS + extra_loaders) produce(params, shared, S::SHARES_LOADS ? warp - WARPS : 0);
    end_kernel(params.problem);
  } else {
    if constexpr (S::TRADES_REGISTERS) claim_registers<S::CONSUMER_REGISTERS>();
    for (Consumer consumer = {warp, 0, 0, 0};; consumer.tiles++) {
      await(shared.tile_pipeline, consumer.tiles);
      const WorkTile &tile = shared.tiles[consumer.tiles % shared.TILE_STAGES];
      if (__shfl_sync(ALL_LANES, tile.row, 0) == NO_TILE) break;
      consume(shared, tile, &consumer);
      if constexpr (S::STAGING == 0) {
        fence_async_proxy();  // the outputs were staged where TMA will put another tile
        release_operand(shared.resident_pipeline, consumer.tiles);
      }
      release(shared.tile_pipeline, consumer.tiles);
    }
  }
}

// Follows the tile's last product with a resident operand.
template <typename S>
DEVICE void leave_resident(Shared<S> &shared, const Consumer &c) {
  if constexpr (S::STAGING > 0) release_operand(shared.resident_pipeline, c.tiles);
}

// Without memory of its own, a warp uses its 16 rows of the first resident panel.
template <typename S>
DEVICE char *output_staging(Shared<S> &shared, const Consumer &c) {
  if constexpr (S::STAGING > 0) return shared.staging[c.warp];
  return shared.resident[c.tiles % S::RESIDENT_STAGES] + c.warp * 16 * S::PANEL * 2;
}

template <typename S>
DEVICE ScoreTile score_tile(Shared<S> &shared, const WorkTile &tile, const Step &step, int warp) {
  return {tile, step, warp, shared.staging[warp], S::STAGES_BIAS};
}

// Starts x = resident streamed' for the warpgroup's 64 rows.
template <typename T, int OPERAND, typename S>
DEVICE void start_scores(float *x, Shared<S> &shared, const Consumer &c) {
  start_gemm_nt<T>(x, from_row(resident_tile<OPERAND>(shared, c.tiles), c.warp / 4 * 64),
                   streamed_tile<OPERAND>(shared, c.steps));
  wgmma_commit();
}

// The backward of a step with no biases, no dropout and ordinary lse, while S and dP are still in
// flight: the exponentials fall under the product for dP. show() gives the Visible of a partial
// step.
template <typename S, typename Show>
DEVICE void differentiate_in_flight(const Params &p, const Step &step, const Statistics &stats,
                                    float (&s)[S::COLUMNS / 2], float (&dp)[S::COLUMNS / 2],
                                    Show show) {
  Visible visible = {};
  if (step.flags & PARTIAL) visible = show();
  // Where registers allow, the columns' lse and delta are read before the products end.
  if constexpr (S::PASS == BWD_DKDV && S::K == 128 && S::ROWS == 128 && S::COLUMNS == 64 &&
                S::STAGING > 0) {
    float2 own[S::COLUMNS / 8];
#pragma unroll
    for (int n = 0; n < COUNT_OF(own); n++)
      own[n] = *(const float2 *)(stats.columns + fragment_column(4 * n));
    wgmma_wait<1>();
    hold_registers(s);
#pragma unroll
    for (int i = 0; i < COUNT_OF(s); i++)
      s[i] = fmaf(s[i], p.scale * LOG2_E, (i % 2 ? own[i / 4].y : own[i / 4].x) * -LOG2_E);
    hold_registers(s);
#pragma unroll
    for (int n = 0; n < COUNT_OF(own); n++)
      own[n] = *(const float2 *)(stats.columns + S::COLUMNS + fragment_column(4 * n));
#pragma unroll
    for (int i = 0; i < COUNT_OF(s); i++) s[i] = fast_exp2(s[i]);
    hide(s, step, visible, 0);
    wgmma_wait<0>();
    hold_registers(dp);
#pragma unroll
    for (int i = 0; i < COUNT_OF(s); i++)
      dp[i] = s[i] * (dp[i] - (i % 2 ? own[i / 4].y : own[i / 4].x));
    return;
  }
  wgmma_wait<S::NEEDS_DP>();
  hold_registers(s);
  weigh_by_one_fma<S::PASS>(p, stats, s);
  hide(s, step, visible, 0);
  if (!S::NEEDS_DP) return;
  wgmma_wait<0>();
  hold_registers(dp);
#pragma unroll
  for (int i = 0; i < COUNT_OF(s); i++)
    dp[i] = s[i] * (dp[i] - statistic<S::PASS, COUNT_OF(s)>(stats, DELTA, i));
}

// Waits for S and dP, and turns them into P and dS.
template <typename T, typename S>
DEVICE void differentiate_scores(const Params &p, ScoreTile at, const Statistics &stats,
                                 float (&s)[S::COLUMNS / 2], float (&dp)[S::COLUMNS / 2],
                                 bool hides_missing_rows = false) {
  constexpr Pass PASS = S::PASS;
  const auto show = [&] {
    Visible visible = find_visible<PASS, S::COLUMNS>(p, at);
#pragma unroll
    for (int half = 0; hides_missing_rows && half < 2; half++) {
      if (lane_row(at.warp, half) >= tile_rows<PASS>(p, at.tile)) visible.halves[half] = 0;
    }
    return visible;
  };
  if (!has_large_lse<PASS, COUNT_OF(s)>(p, stats) && !(at.step.flags & (SOME_BIASED | MODIFIED)))
    return differentiate_in_flight<S>(p, at.step, stats, s, dp, show);
  fetch_bias<PASS, S::COLUMNS>(p, at);
  const Visible visible = show();
  wgmma_wait<0>();
  hold_registers(s);
  S::NEEDS_DP ? hold_registers(dp) : clear_fragment(dp);
  differentiate_step<T, PASS>(p, at, visible, stats, s, dp);
}

// Scattered small blocks, and short sequences, fill a 64-row tile far better than a larger one.
static inline bool wants_short_tiles(const Params &p, Pass pass) {
  if (given(&p.a.pattern)) return p.a.block < 128;
  const int64_t rows = mean_length(p, pass == BWD_DKDV) * (pass == FWD ? packable_heads(p, 64) : 1);
  return rows <= 64 || mean_length(p, true) <= (widest_head(p) <= 64 ? 256 : pass == FWD ? 128 : 0);
}

// Long rows repay larger tiles and steps, which waste more at the ends.
static inline bool has_long_rows(const Params &p) {
  return !given(&p.a.pattern) && min64(mean_length(p, false), mean_visible_keys(p)) >= 768;
}

// BYTES is the kernel's shared memory, if it has more than Shared<S>.
template <typename S, int BYTES = sizeof(Shared<S>)>
static Status plan_mainloop(HopperParams *params, const Call *call, Grid *grid) {
  static_assert(BYTES <= 228 * 1024 / S::BLOCKS - 1024, "too much shared memory");
  *grid = {0, S::THREADS, BYTES, 0, true};
  TRY(plan_hopper(params, S::PASS, S::ROWS, S::COLUMNS, S::PANEL, S::BLOCKS, call, &grid->blocks));
  // Each loader needs a part in every step, or it could fall a phase behind the ring.
  const int parts = S::COLUMNS / (boxes_at_once(S::COLUMNS) * params->problem.box_rows);
  if (S::SHARES_LOADS) params->extra_loaders = (int)clamp64(parts, 1, 4) - 1;
  params->problem.stages_bias &= S::STAGES_BIAS;
  return plan_bias(params, S::PASS, S::COLUMNS);
}

}  // namespace attention
