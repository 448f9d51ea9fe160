// Sparse = dense x dense on Hopper. A tile is N / 64 steps of a panel, and a stage is 64 of K.
//
// TMA gathers the panel's rows of a and the steps' columns of b, one run to a box and one box to a
// producer thread. The whole tile is multiplied, and only its stored cells are written.
#include "blocksparse/pipeline_sm90.cuh"

struct SddParams {
  TensorMap a, b, c;  // c as [Z, 1, nnz * block, block]
  Pipeline pipeline;
  Plan plan;
  const int32_t *tiles;
  uint32_t tile_count;
  int stages;
};

struct Tile {
  int z, head, panel;  // z is negative past the last tile
  Span steps;
};

DEVICE Tile find_tile(const SddParams &p, uint32_t round) {
  const uint32_t item = item_in_round(round);
  if (item >= p.pipeline.items) return {-1, 0, 0, {0, 0}};
  const int32_t *tile = p.tiles + (int64_t)(item % p.tile_count) * TILE_FIELDS;
  const int panel = tile_panel(&p.plan, tile);
  return {(int)(item / p.tile_count), panel / p.plan.panels_per_head, panel,
          tile_steps(&p.plan, tile)};
}

// The line of cells that a box starts at: a row of the panel, or a column of one of the steps.
DEVICE int read_line(const Plan &plan, const Tile &tile, bool of_a, int e) {
  if (of_a) return __ldg(panel_at(&plan, tile.panel) + PANEL_LINES + e / CELL);
  if (e / STEP_COLUMNS >= tile.steps.count) return -1;
  return __ldg(step_at(&plan, tile.steps.first + e / STEP_COLUMNS) + STEP_LINES +
               e / CELL % STEP_CELLS);
}

template <int N>
DEVICE void produce(const SddParams &p, Ring<N> ring, int warp, Schedule<Tile> schedule) {
  const int index = (threadIdx.x % 32 * PRODUCER_WARPS + warp) * p.pipeline.a.box_extent;
  const bool of_a = index < PANEL_ROWS, across = of_a ? p.pipeline.a.across : p.pipeline.b.across;
  const int e = of_a ? index : index - PANEL_ROWS;
  const uint32_t place =
      of_a ? box_offset(p.pipeline.a, e, 0) : A_BYTES + box_offset(p.pipeline.b, e, 0);
  // A warp that fetched nothing could fall a whole turn of the ring behind.
  if (warp * p.pipeline.a.box_extent >= PANEL_ROWS + N) return;

  Tile tile = next_tile(p, schedule);
  int line = read_line(p.plan, tile, of_a, e);
  while (tile.z >= 0) {
    const int start = line_start(line, of_a ? p.plan.row_cells : p.plan.column_cells);
    const Tile next = next_tile(p, schedule);
    line = read_line(p.plan, next, of_a, e);
#pragma unroll 1
    for (int s = 0; s < p.stages; s++, advance(ring)) {
      mbarrier_wait(empty_barrier(ring), ring.parity ^ 1);
      __syncwarp();
      if (threadIdx.x == 0) mbarrier_arrive_expect(full_barrier(ring), Ring<N>::STAGE_BYTES);
      if (index >= PANEL_ROWS + N) continue;
      load_box(stage_of(ring) + place, of_a ? &p.a : &p.b, across, full_barrier(ring), tile.z,
               tile.head, start, s * DEPTH);
    }
    tile = next;
  }
}

// Lane n looks after column n of the warp's row of cells, if a box of the result starts there.
DEVICE int read_square(const SddParams &p, const Tile &tile, int warp) {
  const int step = threadIdx.x % 32 / STEP_CELLS, k = threadIdx.x % STEP_CELLS;
  if (step >= tile.steps.count || k * CELL * 2 & (p.pipeline.c_row_bytes - 1)) return -1;
  return __ldg(step_at(&p.plan, tile.steps.first + step) + square_field(&p.plan, warp, k));
}

template <typename T, int N>
DEVICE void consume(const SddParams &p, Ring<N> ring, int warp, Schedule<Tile> schedule) {
  const int step = threadIdx.x % 32 / STEP_CELLS, k = threadIdx.x % STEP_CELLS;
  uint32_t chunk = first_chunk(ring.base, warp);
  Tile tile = next_tile(p, schedule);
  int square = read_square(p, tile, warp);
  while (tile.z >= 0) {
    float sums[N / 2];
    multiply<T, N, false>(p.pipeline, ring, warp / 4, p.stages, sums);
    const int cell = cell_in_square(&p.plan, square, warp, k), z = tile.z;
    tile = next_tile(p, schedule);
    square = read_square(p, tile, warp);
    const int row = packed_row(p.plan, cell), column = packed_column(p.plan, cell);
#pragma unroll
    for (int j = 0; j < N / 64; j++) {
      const bool mine = cell >= 0 && step == j;
      if (!__any_sync(ALL_LANES, mine)) continue;
      write_chunk<T>(p.pipeline, chunk, sums + 32 * j);
      if (mine) tma_store(&p.c, chunk + k * (CHUNK_BYTES / STEP_CELLS), z, 0, row, column);
      bulk_commit();
    }
  }
}

template <typename T, int N>
static __global__ void __launch_bounds__(THREADS, 1)
    sdd_kernel(const __grid_constant__ SddParams p) {
  const int warp = uniform_warp_index();
  if (threadIdx.x == 32)
    prefetch_tensor_map(&p.a), prefetch_tensor_map(&p.b), prefetch_tensor_map(&p.c);
  prefetch_steps(p.plan);
  const Schedule<Tile> schedule = {find_tile(p, threadIdx.x % 32), 0};
  const Ring<N> ring = open_ring<N>(1);
  if (warp < PRODUCER_WARPS) {
    if constexpr (N > 256) give_up_registers<40>();
    produce<N>(p, ring, warp, schedule);
  } else {
    if constexpr (N > 256) claim_registers<232>();
    consume<T, N>(p, ring, warp - PRODUCER_WARPS, schedule);
    bulk_wait_read<0>();
  }
}

static double estimated_time(const Product *p, int width, int multiprocessors) {
  const int64_t rounds = ceil_div(p->c.shape[0] * p->tile_counts[width - 1], multiprocessors);
  // Narrow tiles wait for L2, the more so if they gather short runs.
  const double stage = stage_time(width) * (p->outline.run < 64 && width <= 3 ? 1.15 : 1);
  return rounds * (ceil_div(p->a.shape[3], DEPTH) * stage + store_time(width));
}

Status sdd_sm90(const Product *product, const Call *call) {
  const int width = choose_width(product, call, TILE_WIDTHS, estimated_time);
  const int run = (int)product->outline.run, box_columns = min(product->plan.block, 64);
  SddParams p = {};
  p.pipeline.a = tiling_of(is_column_major(&product->a), PANEL_ROWS, run, DEPTH);
  p.pipeline.b = tiling_of(!is_column_major(&product->b), 64 * width, run, DEPTH);
  p.pipeline.c_row_bytes = 2 * box_columns;
  p.plan = product->plan;
  p.tiles = product->tiles[width - 1];
  p.tile_count = product->tile_counts[width - 1];
  p.stages = (int)ceil_div(product->a.shape[3], DEPTH);
  TRY(map_matrix(&p.a, &product->a, run, DEPTH));
  TRY(map_matrix(&p.b, &product->b, DEPTH, run));
  TRY(map_packed(&p.c, &product->c, CELL, box_columns));
  Grid grid = {};
  TRY(plan_grid(call, product->c.shape[0] * p.tile_count, &p.pipeline, &grid));
  return WITH_HALF_TYPE(product->c.dtype,
                        width == 6 ? launch<sdd_kernel<T, 384>>(call, grid, p)
                        : width == 5
                            ? launch<sdd_kernel<T, 320>>(call, grid, p)
                            : WITH_WIDTH(N, 64 * width, launch<sdd_kernel<T, N>>(call, grid, p)));
}
