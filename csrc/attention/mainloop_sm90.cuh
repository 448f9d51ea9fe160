// The pipeline of the Hopper kernels whose resident operands stay in shared memory.
#pragma once

#include "attention/producer_sm90.cuh"

namespace attention {

// WIDTH is the padded head size, and BLOCKS blocks share a multiprocessor.
template <Pass PASS_, int WIDTH_, int ROWS_, int COLUMNS_, int OWNERS_, int STAGES_, int BLOCKS_>
struct Shape {
  static constexpr Pass PASS = PASS_;
  static constexpr int WIDTH = WIDTH_, ROWS = ROWS_, COLUMNS = COLUMNS_, BLOCKS = BLOCKS_;
  static constexpr int TILE_STAGES = OWNERS_, STAGES = STAGES_;  // buffers for tiles and for steps
  using Resident = SharedTile<ROWS, WIDTH>;
  using Streamed = SharedTile<COLUMNS, WIDTH>;
  static constexpr int PANEL = Resident::PANEL, PANELS = Resident::PANELS, ROW_BYTES = 2 * PANEL;
  static constexpr int RESIDENT_OPERANDS = PASS == FWD ? 1 : 2;
  // Two consumer warpgroups on a multiprocessor take registers from a whole producer warpgroup.
  // More of them share the registers evenly with a lone producer warp.
  static constexpr bool TRADES_REGISTERS = ROWS * BLOCKS == 128;
  static constexpr int THREADS = 2 * ROWS + (TRADES_REGISTERS ? 128 : 32);
  static constexpr bool TIGHT = PASS == BWD_DKDV && WIDTH >= 128;
  static constexpr int PRODUCER_REGISTERS = TIGHT ? (ROWS == 128 ? 40 : 32) : 56;
  static constexpr int CONSUMER_REGISTERS =
      ROWS == 128 ? (504 - PRODUCER_REGISTERS) / 2 : 256 - PRODUCER_REGISTERS;
};

template <typename S>
struct Shared {
  char resident[S::TILE_STAGES][S::RESIDENT_OPERANDS][S::ROWS * S::WIDTH * 2];
  char streamed[S::STAGES][2][S::COLUMNS * S::WIDTH * 2];
  float statistics[S::STAGES][S::PASS == BWD_DKDV ? 2 * S::COLUMNS : 2];
  SharedStep steps[S::STAGES];
  WorkTile tiles[S::TILE_STAGES];
  Pipeline<S::TILE_STAGES> tile_pipeline;
  Pipeline<S::STAGES> step_pipeline;    // the step and the first streamed operand
  Pipeline<S::STAGES> second_pipeline;  // the second
};

template <typename S>
DEVICE void produce(const HopperParams &params, Shared<S> &shared) {
  constexpr Pass PASS = S::PASS;
  const Params &p = params.problem;
  int round = 0;
  for (unsigned tiles = 0, steps = 0;; tiles++) {
    const WorkTile claimed = claim_tile<PASS, S::ROWS>(p, &round);
    const uint32_t tile_full = acquire(shared.tile_pipeline, tiles);
    const WorkTile &tile = S::TIGHT ? shared.tiles[tiles % S::TILE_STAGES] : claimed;
    if (lane_index() == 0) shared.tiles[tiles % S::TILE_STAGES] = claimed;
    publish(tile_full, claimed.row == NO_TILE ? 0 : sizeof shared.resident[0]);
    if (claimed.row == NO_TILE) return;
#pragma unroll
    for (int operand = 0; operand < S::RESIDENT_OPERANDS; operand++) {
      load_resident<PASS, S::ROWS, S::PANEL, S::PANELS>(
          params, tile, operand, 0, shared.resident[tiles % S::TILE_STAGES][operand], tile_full);
    }

    BlockIterator blocks = begin_blocks<PASS, S::ROWS>(p, tile);
    for (bool last = false; !last; steps++) {
      const Step step = next_step<PASS, S::ROWS, S::COLUMNS>(p, tile, &blocks);
      const unsigned stage = steps % S::STAGES;
#pragma unroll
      for (int operand = 0; operand < 2; operand++) {
        const uint32_t full = operand == 0 ? acquire(shared.step_pipeline, steps)
                                           : acquire(shared.second_pipeline, steps);
        if (operand == 0) write_step(&shared.steps[stage], step);
        publish(full, sizeof shared.streamed[0][0], operand == 0);
        load_streamed<PASS, S::COLUMNS, S::PANEL, S::PANELS>(params, tile, step, operand, 0,
                                                             shared.streamed[stage][operand], full);
        if (KEYS_RESIDENT && operand == 0) {
          fetch_statistics<S::COLUMNS>(p, tile, step, shared.statistics[stage]);
          mbarrier_arrive_after_copies(full);
        }
      }
      last = step.flags & LAST_STEP;
    }
  }
}

// What a consumer warp has in hand.
struct Consumer {
  int warp;  // within the tile
  unsigned tiles, steps;
};

// The body of a kernel. consume(shared, tile, &consumer) handles a tile and counts its steps.
template <typename S, typename Consume>
DEVICE void run_pipeline(const HopperParams &params, Consume consume) {
  Shared<S> &shared = *(Shared<S> *)dynamic_shared();
  if (threadIdx.x == 0) {
    init_pipeline(shared.tile_pipeline, 1 + STEP_WRITERS, 2 * S::ROWS);
    init_pipeline(shared.step_pipeline, 1 + STEP_WRITERS + 32 * (S::PASS == BWD_DKDV), 2 * S::ROWS);
    init_pipeline(shared.second_pipeline, 1, S::ROWS / 16);
    fence_mbarrier_init();
    for (int i = 0; i < S::RESIDENT_OPERANDS; i++) prefetch_tensor_map(&params.resident[i]);
    for (int i = 0; i < 2; i++) prefetch_tensor_map(&params.streamed[i]);
  }
  __syncthreads();
  begin_kernel(params.problem);
  const int warp = uniform_warp_index();
  if (warp >= S::ROWS / 16) {
    if constexpr (S::TRADES_REGISTERS) give_up_registers<S::PRODUCER_REGISTERS>();
    if (warp == S::ROWS / 16) produce(params, shared);
    end_kernel(params.problem);
  } else {
    if constexpr (S::TRADES_REGISTERS) claim_registers<S::CONSUMER_REGISTERS>();
    for (Consumer consumer = {warp, 0, 0};; consumer.tiles++) {
      await(shared.tile_pipeline, consumer.tiles);
      const WorkTile &tile = shared.tiles[consumer.tiles % S::TILE_STAGES];
      if (__shfl_sync(ALL_LANES, tile.row, 0) == NO_TILE) break;
      consume(shared, tile, &consumer);
      fence_async_proxy();  // the outputs were staged where TMA will put another tile
      release(shared.tile_pipeline, consumer.tiles);
    }
  }
}

// The consumer warp's 16 rows of a resident operand's first panel.
template <typename S>
DEVICE char *resident_rows(Shared<S> &shared, const Consumer &c, int operand, int warp) {
  return shared.resident[c.tiles % S::TILE_STAGES][operand] + warp * 16 * S::ROW_BYTES;
}

template <typename S>
DEVICE typename S::Streamed streamed_tile(Shared<S> &shared, unsigned step, int operand) {
  return {shared_address(shared.streamed[step % S::STAGES][operand])};
}

// Starts x = resident streamed' for the warpgroup's 64 rows.
template <typename T, typename S>
DEVICE void start_products(float *x, Shared<S> &shared, const Consumer &c, int operand) {
  const typename S::Resident rows = {shared_address(resident_rows(shared, c, operand, c.warp & 4))};
  start_gemm_nt<T>(x, rows, streamed_tile(shared, c.steps, operand));
}

template <typename S>
DEVICE void release_second(Shared<S> &shared, unsigned step) {
  consumer_release_warp(shared.second_pipeline, state_after<S::STAGES>(step));
}

// Scattered small blocks fill far fewer columns of a 64-row tile than of a 128-row one.
static inline bool wants_short_tiles(const Params &p) {
  return given(&p.a.pattern) && p.a.block < 128;
}

template <auto kernel, typename S>
static Status launch_resident(const Params &p, const Call *call) {
  static_assert(sizeof(Shared<S>) <= 228 * 1024 / S::BLOCKS - 1024, "too much shared memory");
  HopperParams params = {{}, {}, p};
  Grid grid = {0, S::THREADS, sizeof(Shared<S>), 0, true};
  TRY(plan_hopper(&params, S::PASS, S::ROWS, S::COLUMNS, S::PANEL, S::BLOCKS, call, &grid.blocks));
  return launch<kernel>(call, grid, params);
}

}  // namespace attention
