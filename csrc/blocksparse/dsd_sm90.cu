// Dense = sparse x dense on Hopper. A tile is a panel by N columns, and a stage is one of its
// steps.
//
// The producers gather the step's squares of a, with zeros for absent ones, and the rows of b that
// the step meets. A warpgroup skips the columns of cells in which its 64 rows are empty, so those
// are not even zeroed.
#include "blocksparse/mainloop_sm90.cuh"
#include "blocksparse/scheduler_sm90.cuh"
#include "cuda/divisor.cuh"

namespace blocksparse {

// A band of b should stay in L2, but be wide enough for its tiles to share their reads of a.
constexpr int64_t BAND_BYTES = 20 << 20, NARROWEST_BAND = 8;

struct DsdParams {
  TensorMap a, b, c;
  Gemm gemm;
  Plan plan;
  const uint4 *packed;
  int64_t batch_stride;  // in vectors
  // A strip is N columns of one head of one batch entry, and a band is the strips done together.
  Divisor heads, strips_per_head, band_items, band, last_band;
  int bands;
};

struct DsdTile {
  int z, head, strip;
  int row;      // of this consumer warp
  Range steps;  // their count is negative past the last tile
  int full_steps;
};

// Items go band by band, so that a band of b stays in L2 for all its panels. Every other band takes
// them shortest first, so that lengths never jump and neighbouring rounds make up for each other.
DEVICE DsdTile find_tile(const DsdParams &p, uint32_t round) {
  const uint32_t item = item_in_round(round), panels = p.plan.panels_per_head;
  if (item >= p.gemm.items) return {0, 0, 0, 0, {0, -1}};
  const int band = divide(item, p.band_items), in_band = item - band * p.band_items.value;
  const Divisor width = band == p.bands - 1 ? p.last_band : p.band;
  const int rank = divide(in_band, width),
            strip = band * p.band.value + in_band - rank * width.value;
  const int plane = divide(strip, p.strips_per_head), z = divide(plane, p.heads);
  const int head = plane - z * p.heads.value;
  const int panel = head * panels + (band % 2 ? panels - 1 - rank : rank);
  const int row = panel_row(&p.plan, panel, (threadIdx.x / 32 - PRODUCER_WARPS) % CONSUMER_WARPS);
  return {z,
          head,
          strip - plane * (int)p.strips_per_head.value,
          row,
          panel_steps(&p.plan, panel),
          panel_at(&p.plan, panel)[PANEL_FULL_STEPS]};
}

// A producer warp fetches every fourth square of a step. Its lanes read the plan four steps at a
// time, eight lanes to a step and a square to a lane.
constexpr int STEPS_AT_ONCE = 4;

struct Reader {
  int m, k;        // the first cell of the lane's square; m may be past the panel
  int line_field;  // the column that the warp's boxes start at
};

struct Reading {
  int square, line, mask;
};

DEVICE Reading read_steps(const Plan &plan, const Reader &reader, Range steps, int done) {
  const int index = done + threadIdx.x % 32 / 8;
  if (index >= steps.count) return {};
  const int32_t *step = step_at(&plan, steps.first + index);
  return {__ldg(step + square_field(&plan, reader.m % PANEL_CELLS, reader.k)),
          __ldg(step + reader.line_field), __ldg(step + STEP_MASK)};
}

// TMA asks L2 for one row of a box at a time, which for small blocks costs more than the product.
// copy_async asks for 128 bytes. Eight lanes copy 512 bytes, and a warp has eight such parts a
// step.
constexpr int ABSENT_CELL = -1, SKIPPED_CELL = -2;

struct Copier {
  int reader[2];  // the lane, of a step's eight, that knows the part's square
  uint32_t place[2], swizzle;
  int vector;  // in the square
};

DEVICE Copier make_copier(int shift, uint32_t square_place) {
  const int lane = threadIdx.x % 32;
  Copier copier = {{}, {}, shift ? 3U : 1U, (shift ? lane / 8 * 32 : 0) + lane % 8};
#pragma unroll
  for (int i = 0; i < 2; i++) {
    copier.reader[i] = shift ? i : 4 * i + lane / 8;
    copier.place[i] = __shfl_sync(ALL_LANES, square_place, copier.reader[i]) + 16 * copier.vector;
  }
  return copier;
}

DEVICE void copy_squares(const Copier &copier, uint32_t stage, const uint4 *packed, int cells,
                         int first) {
#pragma unroll
  for (int i = 0; i < 2; i++) {
    const int cell = __shfl_sync(ALL_LANES, cells, first + copier.reader[i]);
    const uint4 *from = packed + copier.vector + 2LL * cell;
    if (cell == SKIPPED_CELL) continue;
#pragma unroll
    for (uint32_t line = 0; line < 4; line++) {
      copy_async(stage + (copier.place[i] ^ (line & copier.swizzle) << 4) + 128 * line,
                 from + 8 * line, cell == ABSENT_CELL ? 0 : 16);
    }
  }
}

// What stays the same for a producer thread.
struct Producer {
  Reader reader;
  Copier copier;
  uint32_t mask_bit, square_place, square_bytes, box_place;
  int box_n;
};

// The warps share out the boxes of B, so that each warp keeps to one gather of a step. They start
// from the last warp, and with the squares from the first.
DEVICE Producer make_producer(const DsdParams &p, int warp) {
  const Tiling &b = p.gemm.b;
  const int lane = threadIdx.x % 32, shift = square_shift(p.plan.block);
  const int box = (lane + 1) * PRODUCER_WARPS - 1 - warp;
  const int box_k = box * b.box_depth % DEPTH, box_n = box * b.box_depth - box_k;
  const int square = lane % 8 * PRODUCER_WARPS + warp;
  const int m = square >> (2 - shift) << shift, k = (square << shift) % STEP_CELLS;
  const uint32_t place = box_offset(p.gemm.a, m * CELL, k * CELL);
  return {{m, k, STEP_LINES + box_k / CELL},
          make_copier(shift, place),
          m < PANEL_CELLS ? 1U << (m / 4 * STEP_CELLS + k) : 0,
          place,
          p.gemm.copied ? 0U : CELL * CELL * 2 << 2 * shift,
          A_BYTES + box_offset(b, box_n, box_k),
          box_n};
}

// Fills the stages of `count` steps, which the lanes have read.
template <int N>
DEVICE void fill_stages(const DsdParams &p, const Producer &own, PipelineState &at,
                        const DsdTile &tile, Reading read, int count) {
  const int lane = threadIdx.x % 32;
  const bool needed = read.mask & own.mask_bit;
  const int cell =
      needed ? cell_in_square(&p.plan, read.square, own.reader.m, own.reader.k) : SKIPPED_CELL;
  const int squares = __popc(__ballot_sync(ALL_LANES, needed) >> lane / 8 * 8 & 255);
  const uint32_t bytes = squares * own.square_bytes + N * DEPTH * 2 / PRODUCER_WARPS;
  const int starts = line_start(read.line, p.plan.column_cells);
  const uint4 *packed = p.packed + tile.z * p.batch_stride;
#pragma unroll 1
  for (int first = 0; first < 8 * count; first += 8, advance(at, STAGES<N>)) {
    const int k = __shfl_sync(ALL_LANES, starts, first);
    const uint32_t stage = shared_address(gemm_memory().ring) + at.stage * STAGE_BYTES<N>;
    const uint32_t full = producer_acquire(gemm_memory().pipeline, at);
    if ((int)threadIdx.x == 64 + first) gemm_memory().masks[at.stage] = read.mask;
    if (lane == first) mbarrier_arrive_expect(full, bytes);
    if (own.box_n < N) {
      load_box(stage + own.box_place, &p.b, p.gemm.b.mn_major, full, tile.z, tile.head,
               tile.strip * N + own.box_n, k);
    }
    if (p.gemm.copied) {
      copy_squares(own.copier, stage, packed, cell, first);
      mbarrier_arrive_after_copies(full);
    } else if (needed && lane / 8 * 8 == first) {
      // A box outside the tensor is zeros.
      tma_load(stage + own.square_place, &p.a, full, tile.z, 0,
               cell < 0 ? -DEPTH : packed_row(p.plan, cell), packed_column(p.plan, cell));
    }
  }
}

template <int N>
DEVICE void produce(const DsdParams &p, int warp, Schedule<DsdTile> schedule) {
  const Producer own = make_producer(p, warp);
  PipelineState at = {};
  DsdTile tile = next_tile(p, schedule);
  Reading ahead = read_steps(p.plan, own.reader, tile.steps, 0);
  while (tile.steps.count >= 0) {
    const DsdTile next = next_tile(p, schedule);
    int done = 0;
    do {
      const Reading read = ahead;
      const int count = min(STEPS_AT_ONCE, tile.steps.count - done);
      done += STEPS_AT_ONCE;
      const bool more = done < tile.steps.count;
      ahead = read_steps(p.plan, own.reader, more ? tile.steps : next.steps, more ? done : 0);
      fill_stages<N>(p, own, at, tile, read, count);
    } while (done < tile.steps.count);
    tile = next;
  }
}

template <typename T, int N>
DEVICE void consume(const DsdParams &p, int warp, Schedule<DsdTile> schedule) {
  uint32_t chunk = shared_address(gemm_memory().chunks[0][warp]);
  PipelineState at = {};
  for (DsdTile tile; (tile = next_tile(p, schedule)).steps.count >= 0;) {
    float sums[N / 2];
    multiply<T, N, true>(p.gemm, at, warp / 4, tile.steps.count, tile.full_steps, sums);
#pragma unroll
    for (int j = 0; j < N / 64; j++) {
      write_chunk<T>(p.gemm, chunk, sums + 32 * j);
      const int m = tile.row, n = tile.strip * N + 64 * j;
      const bool mn_major = p.gemm.c_mn_major;
      if ((threadIdx.x & (32 * warps_per_box(p.gemm) - 1)) == 0)
        tma_store(&p.c, chunk, tile.z, tile.head, mn_major ? n : m, mn_major ? m : n);
      bulk_commit();
    }
  }
}

template <typename T, int N>
static __global__ void __launch_bounds__(THREADS, 1)
    dsd_kernel(const __grid_constant__ DsdParams p) {
  const int warp = uniform_warp_index();
  if (threadIdx.x == THREADS - 64)
    prefetch_tensor_map(&p.a), prefetch_tensor_map(&p.b), prefetch_tensor_map(&p.c);
  prefetch_steps(p.plan);
  Schedule<DsdTile> schedule = {};
  if (warp < PRODUCER_WARPS) schedule.own = find_tile(p, lane_index());
  open_pipeline(PRODUCER_WARPS * (p.gemm.copied ? 33 : 1));
  if (warp >= PRODUCER_WARPS) schedule.own = find_tile(p, lane_index());
  if (warp < PRODUCER_WARPS) {
    produce<N>(p, warp, schedule);
  } else {
    consume<T, N>(p, warp - PRODUCER_WARPS, schedule);
    bulk_wait_read<0>();
  }
}

// The multiprocessors share the steps, but those without a tile in the last round lose at least
// the time of a shortest one.
static double estimated_time(const Product *p, int width, int multiprocessors) {
  const int64_t copies = p->c.shape[0] * ceil_div(p->c.shape[3], 64 * width);
  const int64_t tiles = copies * p->plan.panel_count, rounds = ceil_div(tiles, multiprocessors);
  const double idle = (double)(rounds * multiprocessors - tiles) * p->outline.shortest;
  const double steps = ((double)copies * p->plan.step_count + idle) / multiprocessors;
  return fmax(steps, p->outline.longest) * stage_time(width) + rounds * store_time(width);
}

Status dsd_sm90(const Product *product, const Call *call) {
  const int width = choose_width(product, call, USUAL_WIDTH, estimated_time);
  const int gather_width = (int)product->outline.gather_width, side = min(product->plan.block, 64);
  DsdParams p = {};
  p.gemm.a = tiling_of(product->plan.transposed, PANEL_ROWS, side, side);
  p.gemm.b = tiling_of(!is_column_major(&product->b), 64 * width, 64, gather_width);
  p.gemm.copied = side < 64;
  p.gemm.c_mn_major = is_column_major(&product->c);
  const int box_rows = p.gemm.c_mn_major ? gather_width : CELL;
  p.gemm.c_row_bytes = p.gemm.c_mn_major ? 2 * box_rows : 128;
  p.plan = product->plan;
  p.packed = (const uint4 *)product->a.data;
  p.batch_stride = product->a.stride[0] / 8;
  const int64_t strips_per_head = ceil_div(product->c.shape[3], 64 * width);
  const int64_t strips = product->c.shape[0] * product->c.shape[1] * strips_per_head;
  const int64_t widest = max64(NARROWEST_BAND, BAND_BYTES / (product->b.shape[2] * 128 * width));
  Grid grid = {};
  TRY(plan_grid(call, strips * p.plan.panels_per_head, &p.gemm, &grid));
  const int64_t band = ceil_div(strips, ceil_div(strips, widest));
  p.bands = (int)ceil_div(strips, band);
  p.heads = make_divisor(product->c.shape[1]), p.strips_per_head = make_divisor(strips_per_head);
  p.band = make_divisor(band), p.last_band = make_divisor(strips - (p.bands - 1) * band);
  p.band_items = make_divisor(band * p.plan.panels_per_head);
  TRY(map_packed(&p.a, &product->a, side, side));
  TRY(map_matrix(&p.b, &product->b, gather_width, 64));
  TRY(map_matrix(&p.c, &product->c, box_rows, 64));
  return WITH_HALF_TYPE(product->c.dtype,
                        WITH_WIDTH(N, 64 * width, launch<dsd_kernel<T, N>>(call, grid, p)));
}

}  // namespace blocksparse
