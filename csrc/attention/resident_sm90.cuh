// The pipeline of the Hopper kernels whose owned operands stay in shared memory.
#pragma once

#include "attention/producer_sm90.cuh"

// WIDTH is the padded head size, and BLOCKS blocks share a multiprocessor.
template <Pass PASS_, int WIDTH_, int ROWS_, int COLUMNS_, int OWNERS_, int STAGES_, int BLOCKS_>
struct Shape {
  static constexpr Pass PASS = PASS_;
  static constexpr int WIDTH = WIDTH_, ROWS = ROWS_, COLUMNS = COLUMNS_, BLOCKS = BLOCKS_;
  static constexpr int OWNERS = OWNERS_, STAGES = STAGES_;  // buffers for tiles and for steps
  static constexpr int PANEL = WIDTH % 32   ? 16
                               : WIDTH % 64 ? 32
                                            : 64,
                       PANELS = WIDTH / PANEL, ROW_BYTES = 2 * PANEL;
  static constexpr int OWNED_OPERANDS = PASS == FORWARD ? 1 : 2;
  // Two consumer warpgroups on a multiprocessor take registers from a whole producer warpgroup.
  // More of them share the registers evenly with a lone producer warp.
  static constexpr bool TRADES_REGISTERS = ROWS * BLOCKS == 128;
  static constexpr int THREADS = 2 * ROWS + (TRADES_REGISTERS ? 128 : 32);
  static constexpr bool TIGHT = PASS == KEY_GRADIENT && WIDTH >= 128;
  static constexpr int PRODUCER_REGISTERS = TIGHT ? (ROWS == 128 ? 40 : 32) : 56;
  static constexpr int CONSUMER_REGISTERS =
      ROWS == 128 ? (504 - PRODUCER_REGISTERS) / 2 : 256 - PRODUCER_REGISTERS;
};

template <typename S>
struct Shared {
  char owned[S::OWNERS][S::OWNED_OPERANDS][S::ROWS * S::WIDTH * 2];
  char streamed[S::STAGES][2][S::COLUMNS * S::WIDTH * 2];
  float statistics[S::STAGES][S::PASS == KEY_GRADIENT ? 2 * S::COLUMNS : 2];
  SharedStep steps[S::STAGES];
  Tile tiles[S::OWNERS];
  Ring<S::OWNERS, true> tile_ring;
  Ring<S::STAGES, true> step_ring;     // the step and the first streamed operand
  Ring<S::STAGES, false> second_ring;  // the second
};

template <typename S>
DEVICE void produce(const HopperParams &params, Shared<S> &shared) {
  constexpr Pass PASS = S::PASS;
  const Problem &p = params.problem;
  int round = 0;
  for (unsigned tiles = 0, steps = 0;; tiles++) {
    const Tile claimed = claim_tile<PASS, S::ROWS>(p, &round);
    const uint32_t tile_full = acquire(shared.tile_ring, tiles);
    const Tile &tile = S::TIGHT ? shared.tiles[tiles % S::OWNERS] : claimed;
    if (lane_index() == 0) shared.tiles[tiles % S::OWNERS] = claimed;
    publish(tile_full, claimed.row == NO_TILE ? 0 : sizeof shared.owned[0]);
    if (claimed.row == NO_TILE) return;
#pragma unroll
    for (int operand = 0; operand < S::OWNED_OPERANDS; operand++) {
      load_owned<PASS, S::ROWS, S::PANEL, S::PANELS>(
          params, tile, operand, 0, shared.owned[tiles % S::OWNERS][operand], tile_full);
    }

    Walk walk = begin_walk<PASS, S::ROWS>(p, tile);
    for (bool last = false; !last; steps++) {
      const Step step = next_step<PASS, S::ROWS, S::COLUMNS>(p, tile, &walk);
      const unsigned stage = steps % S::STAGES;
#pragma unroll
      for (int operand = 0; operand < 2; operand++) {
        const uint32_t full =
            operand == 0 ? acquire(shared.step_ring, steps) : acquire(shared.second_ring, steps);
        if (operand == 0) write_step(&shared.steps[stage], step);
        publish(full, sizeof shared.streamed[0][0], operand == 0);
        load_streamed<PASS, S::COLUMNS, S::PANEL, S::PANELS>(params, tile, step, operand, 0,
                                                             shared.streamed[stage][operand], full);
        if (KEYS_OWN && operand == 0) {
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
    init_ring(shared.tile_ring, 2 * S::ROWS);
    init_ring(shared.step_ring, 2 * S::ROWS, S::PASS == KEY_GRADIENT);
    init_ring(shared.second_ring, 2 * S::ROWS);
    fence_mbarrier_init();
    for (int i = 0; i < S::OWNED_OPERANDS; i++) prefetch_tensor_map(&params.owned[i]);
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
      await(shared.tile_ring, consumer.tiles);
      const Tile &tile = shared.tiles[consumer.tiles % S::OWNERS];
      if (__shfl_sync(ALL_LANES, tile.row, 0) == NO_TILE) break;
      consume(shared, tile, &consumer);
      fence_async_proxy();  // the outputs were staged where TMA will put another tile
      release(shared.tile_ring, consumer.tiles);
    }
  }
}

// The consumer warp's 16 rows of an owned operand's first panel.
template <typename S>
DEVICE char *owned_rows(Shared<S> &shared, const Consumer &c, int operand, int warp) {
  return shared.owned[c.tiles % S::OWNERS][operand] + warp * 16 * S::ROW_BYTES;
}

// Where the k-th 16 elements of a row start in an operand of `rows` rows.
template <typename S>
DEVICE uint32_t depth_offset(int rows, int k) {
  return k * 16 / S::PANEL * rows * S::ROW_BYTES + k * 32 % S::ROW_BYTES;
}

// Starts x = owned streamed' for the warpgroup's 64 rows.
template <typename T, typename S>
DEVICE void start_products(float *x, Shared<S> &shared, const Consumer &c, int operand) {
  const uint64_t a =
      matrix_descriptor<S::ROW_BYTES>(shared_address(owned_rows(shared, c, operand, c.warp & 4)));
  const uint64_t b = matrix_descriptor<S::ROW_BYTES>(
      shared_address(shared.streamed[c.steps % S::STAGES][operand]));
#pragma unroll
  for (int k = 0; k < S::WIDTH / 16; k++) {
    wgmma_shared<T, S::COLUMNS>(x, advance_descriptor(a, depth_offset<S>(S::ROWS, k)),
                                advance_descriptor(b, depth_offset<S>(S::COLUMNS, k)), k > 0);
  }
}

// Starts out += weights streamed.
template <typename T, typename S>
DEVICE void start_weighted(float *out, const Operand<T, S::COLUMNS> &weights, Shared<S> &shared,
                           unsigned step, int operand) {
  const uint64_t b = matrix_descriptor<S::ROW_BYTES>(
      shared_address(shared.streamed[step % S::STAGES][operand]), S::COLUMNS * S::ROW_BYTES);
#pragma unroll
  for (int cell = 0; cell < S::COLUMNS / CELL; cell++) {
    wgmma_registers<T, S::WIDTH, true>(out, weights.words + 4 * cell,
                                       advance_descriptor(b, cell * CELL * S::ROW_BYTES));
  }
}

// Scattered small blocks fill far fewer columns of a 64-row tile than of a 128-row one.
static inline bool wants_short_tiles(const Problem &p) {
  return given(&p.a.pattern) && p.a.block < 128;
}

template <auto kernel, typename S>
static Status launch_resident(const Problem &p, const Call *call) {
  static_assert(sizeof(Shared<S>) <= 228 * 1024 / S::BLOCKS - 1024, "too much shared memory");
  HopperParams params = {{}, {}, p};
  Grid grid = {0, S::THREADS, sizeof(Shared<S>), 0, true};
  TRY(plan_hopper(&params, S::PASS, S::ROWS, S::COLUMNS, S::PANEL, S::BLOCKS, call, &grid.blocks));
  return launch<kernel>(call, grid, params);
}
