// Sparse = dense x dense on Hopper. A tile is N / 64 steps of a panel, and a stage is 64 of K.
//
// TMA gathers the panel's rows of a and the steps' columns of b, one gather width to a box and one
// box to a producer thread. The whole tile is multiplied, and only its stored cells are written.
#include "blocksparse/mainloop_sm90.cuh"
#include "blocksparse/scheduler_sm90.cuh"

namespace blocksparse {

struct SddParams {
  TensorMap a, b, c;  // c as [Z, 1, nnz * block, block]
  Gemm gemm;
  Plan plan;
  const int32_t *tiles;
  uint32_t tile_count;
  int stages;
};

struct SddTile {
  int z, head, panel;  // z is negative past the last tile
  Range steps;
};

DEVICE SddTile find_tile(const SddParams &p, uint32_t round) {
  const uint32_t item = item_in_round(round);
  if (item >= p.gemm.items) return {-1, 0, 0, {0, 0}};
  const int32_t *tile = p.tiles + (int64_t)(item % p.tile_count) * TILE_FIELDS;
  const int panel = tile_panel(&p.plan, tile);
  return {(int)(item / p.tile_count), panel / p.plan.panels_per_head, panel,
          tile_steps(&p.plan, tile)};
}

// The line of cells that a box starts at: a row of the panel, or a column of one of the steps.
DEVICE int read_line(const Plan &plan, const SddTile &tile, bool of_a, int e) {
  if (of_a) return __ldg(panel_at(&plan, tile.panel) + PANEL_LINES + e / CELL);
  if (e / STEP_COLUMNS >= tile.steps.count) return -1;
  return __ldg(step_at(&plan, tile.steps.first + e / STEP_COLUMNS) + STEP_LINES +
               e / CELL % STEP_CELLS);
}

template <int N>
DEVICE void produce(const SddParams &p, int warp, Schedule<SddTile> schedule) {
  const int index = (threadIdx.x % 32 * PRODUCER_WARPS + warp) * p.gemm.a.box_extent;
  const bool of_a = index < PANEL_ROWS, mn_major = of_a ? p.gemm.a.mn_major : p.gemm.b.mn_major;
  const int e = of_a ? index : index - PANEL_ROWS;
  const uint32_t place = shared_address(gemm_memory().ring) +
                         (of_a ? box_offset(p.gemm.a, e, 0) : A_BYTES + box_offset(p.gemm.b, e, 0));
  // A warp that fetched nothing could fall a whole turn of the ring behind.
  if (warp * p.gemm.a.box_extent >= PANEL_ROWS + N) return;

  SddTile tile = next_tile(p, schedule);
  PipelineState at = {};
  int line = read_line(p.plan, tile, of_a, e);
  while (tile.z >= 0) {
    const int start = line_start(line, of_a ? p.plan.row_cells : p.plan.column_cells);
    const SddTile next = next_tile(p, schedule);
    line = read_line(p.plan, next, of_a, e);
#pragma unroll 1
    for (int s = 0; s < p.stages; s++, advance(at, STAGES<N>)) {
      const uint32_t full = producer_acquire(gemm_memory().pipeline, at);
      __syncwarp();
      if (threadIdx.x == 0) mbarrier_arrive_expect(full, STAGE_BYTES<N>);
      if (index >= PANEL_ROWS + N) continue;
      load_box(place + at.stage * STAGE_BYTES<N>, of_a ? &p.a : &p.b, mn_major, full, tile.z,
               tile.head, start, s * DEPTH);
    }
    tile = next;
  }
}

// Lane n looks after column n of the warp's row of cells, if a box of the result starts there.
DEVICE int read_square(const SddParams &p, const SddTile &tile, int warp) {
  const int step = threadIdx.x % 32 / STEP_CELLS, k = threadIdx.x % STEP_CELLS;
  if (step >= tile.steps.count || k * CELL * 2 & (p.gemm.c_row_bytes - 1)) return -1;
  return __ldg(step_at(&p.plan, tile.steps.first + step) + square_field(&p.plan, warp, k));
}

template <typename T, int N>
DEVICE void consume(const SddParams &p, int warp, Schedule<SddTile> schedule) {
  const int step = threadIdx.x % 32 / STEP_CELLS, k = threadIdx.x % STEP_CELLS;
  uint32_t chunk = shared_address(gemm_memory().chunks[0][warp]);
  PipelineState at = {};
  SddTile tile = next_tile(p, schedule);
  int square = read_square(p, tile, warp);
  while (tile.z >= 0) {
    float sums[N / 2];
    multiply<T, N, false>(p.gemm, at, warp / 4, p.stages, p.stages, sums);
    const int cell = cell_in_square(&p.plan, square, warp, k), z = tile.z;
    tile = next_tile(p, schedule);
    square = read_square(p, tile, warp);
    const int row = packed_row(p.plan, cell), column = packed_column(p.plan, cell);
#pragma unroll
    for (int j = 0; j < N / 64; j++) {
      const bool mine = cell >= 0 && step == j;
      if (!__any_sync(ALL_LANES, mine)) continue;
      write_chunk<T>(p.gemm, chunk, sums + 32 * j);
      if (mine) tma_store(&p.c, chunk + k * (CHUNK_BYTES / STEP_CELLS), z, 0, row, column);
      bulk_commit();
    }
  }
}

template <typename T, int N>
static __global__ void __launch_bounds__(THREADS, 1)
    sdd_kernel(const __grid_constant__ SddParams p) {
  const int warp = uniform_warp_index();
  if (threadIdx.x == THREADS - 64)
    prefetch_tensor_map(&p.a), prefetch_tensor_map(&p.b), prefetch_tensor_map(&p.c);
  prefetch_steps(p.plan);
  Schedule<SddTile> schedule = {};
  if (warp < PRODUCER_WARPS) schedule.own = find_tile(p, lane_index());
  open_pipeline(1);
  if (warp >= PRODUCER_WARPS) schedule.own = find_tile(p, lane_index());
  if (warp < PRODUCER_WARPS) {
    if constexpr (N > 256) give_up_registers<40>();
    produce<N>(p, warp, schedule);
  } else {
    if constexpr (N > 256) claim_registers<232>();
    consume<T, N>(p, warp - PRODUCER_WARPS, schedule);
    bulk_wait_read<0>();
  }
}

static double estimated_time(const Product *p, int width, int multiprocessors) {
  const int64_t rounds = ceil_div(p->c.shape[0] * p->tile_counts[width - 1], multiprocessors);
  // Narrow tiles wait for L2, the more so if their gather width is small.
  const double stage = stage_time(width) * (p->outline.gather_width < 64 && width <= 3 ? 1.15 : 1);
  return rounds * (ceil_div(p->a.shape[3], DEPTH) * stage + store_time(width));
}

Status sdd_sm90(const Product *product, const Call *call) {
  const int width = choose_width(product, call, TILE_WIDTHS, estimated_time);
  const int gather_width = (int)product->outline.gather_width,
            box_columns = min(product->plan.block, 64);
  SddParams p = {};
  p.gemm.a = tiling_of(is_column_major(&product->a), PANEL_ROWS, gather_width, DEPTH);
  p.gemm.b = tiling_of(!is_column_major(&product->b), 64 * width, gather_width, DEPTH);
  p.gemm.c_row_bytes = 2 * box_columns;
  p.plan = product->plan;
  p.tiles = product->tiles[width - 1];
  p.tile_count = product->tile_counts[width - 1];
  p.stages = (int)ceil_div(product->a.shape[3], DEPTH);
  TRY(map_matrix(&p.a, &product->a, gather_width, DEPTH));
  TRY(map_matrix(&p.b, &product->b, DEPTH, gather_width));
  TRY(map_packed(&p.c, &product->c, CELL, box_columns));
  Grid grid = {};
  TRY(plan_grid(call, product->c.shape[0] * p.tile_count, &p.gemm, &grid));
  return WITH_HALF_TYPE(product->c.dtype,
                        width == 6 ? launch<sdd_kernel<T, 384>>(call, grid, p)
                        : width == 5
                            ? launch<sdd_kernel<T, 320>>(call, grid, p)
                            : WITH_WIDTH(N, 64 * width, launch<sdd_kernel<T, N>>(call, grid, p)));
}

}  // namespace blocksparse
