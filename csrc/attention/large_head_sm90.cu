// All three passes on Hopper for heads too wide for an output tile to fit in registers.
//
// A block sweeps over its steps once to form their weights, P and dS, with both sides streaming
// through a ring of slots. Each thread stashes its own fragments of the weights in global memory.
// The block then sweeps again for every 256 columns of output, reading the weights back, so no
// score is computed twice. The stash holds a batch of 32 steps; between batches the unfinished
// outputs are parked there too.
#include "attention/producer_sm90.cuh"
#include "attention/softmax_fwd.cuh"

namespace attention {

constexpr int ROWS = 128, COLUMNS = 128, PANEL = 64, PANEL_BYTES = 128 * PANEL * 2;
constexpr int SLOTS = 6, BATCH = 32, HALF = 128, SLICE = 2 * HALF;
constexpr int THREADS = 384, CONSUMERS = 256;
constexpr int LAST_OF_BATCH = 2 * MODIFIED;  // a further bit of Step.flags
using Panel = SharedTile<ROWS, PANEL>;
using Half = SharedTile<COLUMNS, HALF>;

// A slot holds a panel of each side in the first sweep, and two streamed panels in the others.
struct Shared {
  char slots[SLOTS][2][PANEL_BYTES];
  char staging[ROWS / 16][16 * PANEL * 2];
  float statistics[SLOTS][2 * COLUMNS];
  SharedStep steps[SLOTS];
  WorkTile tiles[2];
  Pipeline<2> tile_pipeline;
  Pipeline<SLOTS> ring;
};

// A step's part of the stash: its weights and, in FWD, the softmax's rescaling factors.
constexpr int WEIGHT_VECTORS = COLUMNS / 16;
template <Pass PASS>
constexpr int STEP_VECTORS = KEYS_RESIDENT ? 2 * WEIGHT_VECTORS : WEIGHT_VECTORS + (PASS == FWD);

// Several steps of stash, and the backward's two resident operands, do not fit in L2 beside the
// streamed side, which other blocks share. So they are marked to be evicted first.
template <Pass PASS>
DEVICE bool outgrows_cache(const Params &p) {
  return p.stash_vectors > STEP_VECTORS<PASS>;
}

HOST_DEVICE int operand_width(const Params &p, int operand) {
  return (int)side_operand(p, true, operand)->shape[3];
}

// How many panels make up S (operand 0) or dP, and how many columns an output has; 0 if unused.
template <Pass PASS>
DEVICE int score_panels(const Params &p, int operand) {
  return operand == 0 || writes_output(p, PASS, 0) ? (operand_width(p, operand) + PANEL - 1) / PANEL
                                                   : 0;
}

template <Pass PASS>
HOST_DEVICE int output_width(const Params &p, int output) {
  return writes_output(p, PASS, output) ? operand_width(p, output) : 0;
}

struct Counts {
  unsigned slots, steps;
};

// Steps and their statistics ride with a step's first slot. Since every step takes a slot, and
// consumers keep the last one until they are done with the step, SLOTS of them are enough.
template <Pass PASS>
DEVICE void load_scores(const HopperParams &params, Shared &shared, const WorkTile &tile,
                        const Step &step, Corner corner, int head, Counts *counts) {
  const Params &p = params.problem;
#pragma unroll 1
  for (int operand = 0; operand < 2; operand++) {
#pragma unroll 1
    for (int panel = 0; panel < score_panels<PASS>(p, operand); panel++, counts->slots++) {
      const uint32_t full = acquire(shared.ring, counts->slots);
      if (operand == 0 && panel == 0) {
        write_step(&shared.steps[counts->steps % SLOTS], step);
        if (KEYS_RESIDENT)
          fetch_statistics<COLUMNS>(p, tile, step, shared.statistics[counts->steps % SLOTS]);
        counts->steps++;
      }
      if (KEYS_RESIDENT) mbarrier_arrive_after_copies(full);
      publish(full, PANEL_BYTES + loaded_rows(p) * Panel::ROW_BYTES);
      const uint32_t slot = shared_address(shared.slots[counts->slots % SLOTS]);
      load_resident<PASS>(params, tile, operand, panel * PANEL, Panel{slot}, full, PASS != FWD);
      load_streamed<PASS>(params, corner, head, operand, panel * PANEL, Panel{slot + PANEL_BYTES},
                          full);
    }
  }
}

template <Pass PASS>
DEVICE void produce_tile(const HopperParams &params, Shared &shared, const WorkTile &tile,
                         Counts *counts) {
  const Params &p = params.problem;
  BlockIterator batch_start = begin_blocks<PASS, ROWS, COLUMNS>(p, tile);
  // Sweep -1 forms the weights. Sweep n serves slice n / 2 of output n % 2.
  for (int sweep = -1;;) {
    BlockIterator blocks = batch_start;
    const int output = sweep & 1, first = sweep / 2 * SLICE;
    const int end = min(first + SLICE, output_width<PASS>(p, output));
    for (int n = 1; sweep < 0 || first < end; n++) {
      Step step = next_step<PASS, ROWS, COLUMNS>(p, tile, &blocks);
      if (n == BATCH || (step.flags & LAST_STEP)) step.flags |= LAST_OF_BATCH;
      const Corner corner = streamed_corner<PASS>(params, tile, step);
      const int head = streamed_head<PASS>(p, step);
      if (sweep < 0) load_scores<PASS>(params, shared, tile, step, corner, head, counts);
#pragma unroll 1
      for (int column = first; sweep >= 0 && column < end; column += HALF, counts->slots++) {
        const uint32_t full = acquire(shared.ring, counts->slots);
        if (KEYS_RESIDENT) mbarrier_arrive_after_copies(full);
        publish(full, 2 * PANEL_BYTES);
        const Half to = {shared_address(shared.slots[counts->slots % SLOTS])};
        load_streamed<PASS>(params, corner, head, output, column, to, full);
      }
      if (step.flags & LAST_OF_BATCH) break;
    }
    sweep++;
    const int widest = max(output_width<PASS>(p, 0), output_width<PASS>(p, 1));
    const bool more =
        sweep / 2 * SLICE < output_width<PASS>(p, sweep & 1) || (sweep + 1) / 2 * SLICE < widest;
    if (more) continue;
    if (blocks.live == 0) return;
    batch_start = blocks, sweep = -1;
  }
}

template <Pass PASS>
DEVICE void produce(const HopperParams &params, Shared &shared) {
  Counts counts = {};
  int round = 0;
  for (unsigned tiles = 0;; tiles++) {
    const WorkTile claimed = claim_tile<PASS>(params.problem, &round);
    const uint32_t full = acquire(shared.tile_pipeline, tiles);
    if (lane_index() == 0) shared.tiles[tiles % 2] = claimed;
    publish(full, 0);
    if (claimed.row == NO_TILE) return;
    produce_tile<PASS>(params, shared, shared.tiles[tiles % 2], &counts);
  }
}

// x = resident streamed'. The caller releases the last slot.
template <typename T>
DEVICE void multiply_panels(float (&x)[COLUMNS / 2], Shared &shared, int warp, int panels,
                            Counts *counts) {
#pragma unroll 1
  for (int panel = 0; panel < panels; panel++, counts->slots++) {
    await(shared.ring, counts->slots);
    const uint32_t slot = shared_address(shared.slots[counts->slots % SLOTS]);
    wgmma_fence();
    start_gemm_nt<T>(x, from_row(Panel{slot}, warp / 4 * 64), Panel{slot + PANEL_BYTES}, true);
    wgmma_commit();
    wgmma_wait<1>();
    if (panel > 0) release(shared.ring, counts->slots - 1);
  }
  wgmma_wait<0>();
  hold_registers(x);
}

// A step's weights for one output, and in FWD its factors.
template <Pass PASS>
struct Weights {
  static constexpr int COUNT = WEIGHT_VECTORS + (PASS == FWD);
  uint4 vectors[COUNT];
};

template <typename T, Pass PASS>
DEVICE void pack_weights(Weights<PASS> *to, const float *x) {
#pragma unroll
  for (int i = 0; i < WEIGHT_VECTORS; i++) to->vectors[i] = pack_vector<T>(x + 8 * i);
}

template <Pass PASS>
DEVICE void stash_weights(uint4 *to, const Weights<PASS> &from, bool streaming) {
#pragma unroll
  for (int i = 0; i < from.COUNT; i++, to += CONSUMERS)
    streaming ? __stcs(to, from.vectors[i]) : __stcg(to, from.vectors[i]);
}

template <Pass PASS>
DEVICE void load_weights(Weights<PASS> *to, const uint4 *from, bool streaming) {
#pragma unroll
  for (int i = 0; i < to->COUNT; i++, from += CONSUMERS)
    to->vectors[i] = streaming ? __ldcs(from) : __ldcg(from);
}

// The first sweep's work on one step. Leaves the weights of the pass's first output in `weights`,
// and returns the step's flags.
template <typename T, Pass PASS>
DEVICE int weigh_step(const Params &p, Shared &shared, const WorkTile &tile, int warp,
                      OnlineSoftmax *softmax, Statistics *stats, uint4 *stash,
                      Weights<PASS> *weights, Counts *counts) {
  float s[COLUMNS / 2] = {}, dp[COLUMNS / 2] = {};
  multiply_panels<T>(s, shared, warp, score_panels<PASS>(p, 0), counts);
  if (PASS != FWD && score_panels<PASS>(p, 1) > 0) {
    release(shared.ring, counts->slots - 1);
    multiply_panels<T>(dp, shared, warp, score_panels<PASS>(p, 1), counts);
  }
  const Step step = read_step(shared.steps[counts->steps % SLOTS]);
  stats->columns = shared.statistics[counts->steps++ % SLOTS];
  const ScoreTile at = {tile, step, warp};
  const Visible visible = find_visible<PASS, COLUMNS>(p, at);
  if constexpr (PASS == FWD) {
    release(shared.ring, counts->slots - 1);
    weigh_scores<T>(p, at, prepare_scores<T>(p, at, visible, s), softmax, s);
    pack_weights<T>(weights, s);
    const float *factors = softmax->rescale;
    weights->vectors[WEIGHT_VECTORS] =
        make_uint4(__float_as_uint(factors[0]), __float_as_uint(factors[1]), 0, 0);
  } else {
    differentiate_step<T, PASS>(p, at, visible, *stats, s, dp);
    release(shared.ring, counts->slots - 1);
    if (KEYS_RESIDENT) {
      pack_weights<T>(weights, s);
      stash_weights(stash + WEIGHT_VECTORS * CONSUMERS, *weights, outgrows_cache<PASS>(p));
    }
    pack_weights<T>(weights, dp);
  }
  return step.flags;
}

// out += the stashed weights times one or two halves of a slice of a streamed operand.
template <typename T, Pass PASS>
DEVICE void replay_batch(float (&out)[2][HALF / 2], Shared &shared, const uint4 *stash, int steps,
                         Weights<PASS> *ahead, bool both_halves, Counts *counts, bool streaming) {
  if (KEYS_RESIDENT || steps > 1) load_weights(ahead, stash, streaming);
#pragma unroll 1
  for (int n = 1; n <= steps; n++) {
    Operand<T, COLUMNS> weights;
    memcpy(weights.words, ahead->vectors, sizeof weights);
    if constexpr (PASS == FWD) {
      const uint4 bits = ahead->vectors[WEIGHT_VECTORS];
      const float factors[2] = {__uint_as_float(bits.x), __uint_as_float(bits.y)};
      scale_rows(out[0], factors);
      scale_rows(out[1], factors);
    }
    if (n < steps) load_weights(ahead, stash += STEP_VECTORS<PASS> * CONSUMERS, streaming);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      if (half == 1 && !both_halves) break;
      await(shared.ring, counts->slots);
      const Half b = {shared_address(shared.slots[counts->slots % SLOTS])};
      hold_registers(out[half]);
      wgmma_fence();
      start_gemm_nn(out[half], weights, b);
      wgmma_commit();
      wgmma_wait<0>();
      hold_registers(out[half]);
      release(shared.ring, counts->slots++);
    }
  }
}

constexpr int PARKED_VECTORS = SLICE / 8;  // per thread, for one slice

template <typename T, Pass PASS>
DEVICE void consume_tile(const HopperParams &params, Shared &shared, const WorkTile &tile, int warp,
                         Counts *counts) {
  const Params &p = params.problem;
  uint4 *stash = p.stash + ((int64_t)blockIdx.x * p.stash_vectors * CONSUMERS + threadIdx.x);
  OnlineSoftmax softmax = begin_softmax();
  Statistics stats = begin_statistics<PASS>(p, tile, warp);
  for (bool first_batch = true, last_batch = false; !last_batch; first_batch = false) {
    int steps = 0, flags = 0;
    Weights<PASS> weights;  // a lone step's stay here, if they serve a single output
    do {
      uint4 *to = stash + steps++ * STEP_VECTORS<PASS> * CONSUMERS;
      flags = weigh_step<T, PASS>(p, shared, tile, warp, &softmax, &stats, to, &weights, counts);
      if (KEYS_RESIDENT || steps > 1 || !(flags & LAST_OF_BATCH))
        stash_weights(to, weights, outgrows_cache<PASS>(p));
    } while (!(flags & LAST_OF_BATCH));
    last_batch = flags & LAST_STEP;
    float factors[2];
    if constexpr (PASS == FWD) finish_rows(p, tile, warp, softmax, last_batch, factors);

    uint4 *parked = stash + BATCH * STEP_VECTORS<PASS> * CONSUMERS;
#pragma unroll 1
    for (int sweep = 0; sweep < 2 * MAX_HEAD_SIZE / SLICE; sweep++) {
      const int output = sweep % 2, first = sweep / 2 * SLICE,
                width = output_width<PASS>(p, output);
      if (first >= width) continue;
      float out[2][HALF / 2] = {};
#pragma unroll
      for (int i = 0; !first_batch && i < PARKED_VECTORS; i++) {
        unpack_vector<float>(__ldcg(parked + i * CONSUMERS), &out[i / 16][i % 16 * 4]);
      }
      replay_batch<T, PASS>(out, shared,
                            stash + (KEYS_RESIDENT ? output * WEIGHT_VECTORS * CONSUMERS : 0),
                            steps, &weights, first + HALF < width, counts, outgrows_cache<PASS>(p));
#pragma unroll
      for (int i = 0; !last_batch && i < PARKED_VECTORS; i++) {
        __stcg(parked + i * CONSUMERS, pack_vector<float>(&out[i / 16][i % 16 * 4]));
      }
      parked += PARKED_VECTORS * CONSUMERS;
      // Short problems run this code once, and wait for its instructions, so there is one copy.
#pragma unroll 1
      for (int column = first; last_batch && column < min(first + SLICE, width); column += HALF) {
        PASS == FWD ? scale_rows(out[0], factors) : finish_output(p, output, out[0]);
        store_output<T, PASS, HALF>(p, tile, warp, output, column, out[0], shared.staging[warp]);
        memcpy(out[0], out[1], sizeof out[0]);
      }
    }
  }
}

template <typename T, Pass PASS>
static __global__ void __launch_bounds__(THREADS, 1)
    large_head_pass(const __grid_constant__ HopperParams params) {
  Shared &shared = *(Shared *)dynamic_shared();
  if (threadIdx.x == 0) {
    init_pipeline(shared.tile_pipeline, 1 + STEP_WRITERS, CONSUMERS);
    init_pipeline(shared.ring, 1 + STEP_WRITERS + 32 * KEYS_RESIDENT, CONSUMERS);
    fence_mbarrier_init();
  }
  __syncthreads();
  begin_kernel(params.problem);
  const int warp = uniform_warp_index();
  if (warp >= ROWS / 16) {
    give_up_registers<56>();
    if (warp == ROWS / 16) produce<PASS>(params, shared);
    end_kernel(params.problem);
  } else {
    claim_registers<224>();
    Counts counts = {};
    for (unsigned tiles = 0;; tiles++) {
      await(shared.tile_pipeline, tiles);
      const WorkTile &tile = shared.tiles[tiles % 2];
      if (__shfl_sync(ALL_LANES, tile.row, 0) == NO_TILE) break;
      consume_tile<T, PASS>(params, shared, tile, warp, &counts);
      release(shared.tile_pipeline, tiles);
    }
  }
}

// Each thread has a batch of steps, and then the parked outputs.
template <Pass PASS>
static Status reserve_stash(Params *p, const Call *call) {
  if (PASS == FWD) TRY(divide_forward(p, ROWS, COLUMNS, call->multiprocessors, call));
  TRY(plan_schedule(p, PASS, ROWS, COLUMNS, call));
  const int64_t blocks = min64(p->schedule.items, call->multiprocessors);
  const int64_t steps =
      ceil_div(side_rows(*p, !KEYS_RESIDENT), COLUMNS) * (KEYS_RESIDENT ? p->split_heads : 1);
  const int64_t slices =
      ceil_div(output_width<PASS>(*p, 0), SLICE) + ceil_div(output_width<PASS>(*p, 1), SLICE);
  p->stash_vectors = (int)(min64(steps, BATCH) * STEP_VECTORS<PASS> +
                           (steps > BATCH ? slices * PARKED_VECTORS : 0));
  return scratch(call, blocks * p->stash_vectors * CONSUMERS * sizeof(uint4), (void **)&p->stash);
}

Status reserve_stash_sm90(Params *p, Pass pass, const Call *call) {
  if (pass == FWD) return reserve_stash<FWD>(p, call);
  return pass == BWD_DQ ? reserve_stash<BWD_DQ>(p, call) : reserve_stash<BWD_DKDV>(p, call);
}

template <Pass PASS>
static Status launch_large_head(const Params &p, const Call *call) {
  HopperParams params = {{}, {}, {}, p};
  Grid grid = {0, THREADS, sizeof(Shared), 0, true};
  TRY(plan_hopper(&params, PASS, ROWS, COLUMNS, PANEL, 1, call, &grid.blocks));
  TRY(WITH_HALF_TYPE(p.a.q.dtype, launch<large_head_pass<T, PASS>>(call, grid, params)));
  return PASS == FWD ? combine_key_splits(p, call) : OK;
}

Status large_head_sm90(const Params &p, Pass pass, const Call *call) {
  if (pass == FWD) return launch_large_head<FWD>(p, call);
  return pass == BWD_DQ ? launch_large_head<BWD_DQ>(p, call) : launch_large_head<BWD_DKDV>(p, call);
}

}  // namespace attention
