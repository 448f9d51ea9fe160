// A block of threads' tile of the result, and the copies of its operands along the inner axis.
//
// The tile is a panel by N columns for dsd, and by N / 64 steps for sdd. S is a Shape.
#pragma once

#include "blocksparse/warp_gemm_sm80.cuh"
#include "cuda/divisor.cuh"
#include "cuda/swizzle.cuh"

namespace blocksparse {

struct ProductParams {
  Matrix a, b;
  Tensor c;  // if the inner axis is split, fp32 with `batch` entries for each part
  Plan plan;
  const int32_t *tiles;  // sdd's, or NULL
  // Blocks count through the strips of N columns, the panels or tiles, the batch and the parts.
  Divisor strips, items, batch, panels_per_head;
  uint32_t step_fields;
  int part_steps;   // the most steps of a part, or 0 if there is only one
  int stages;       // in the ring
  int lines_along;  // the axis along which c has aligned lines, or 0
};

struct OutputTile {
  int entry, z, head, panel;  // `entry` is c's
  int64_t first_column;
  Range steps;
  Range inner;  // of the steps, or for sdd of the inner axis in their depth
};

DEVICE OutputTile find_output(const ProductParams &p, int width) {
  const int row = divide(blockIdx.x, p.strips), entry = divide(row, p.items);
  const int item = row - entry * p.items.value, part = divide(entry, p.batch);
  const int32_t *tile = p.tiles ? p.tiles + (int64_t)item * TILE_FIELDS : nullptr;
  const int panel = tile ? tile_panel(&p.plan, tile) : item;
  const Range steps = tile ? tile_steps(&p.plan, tile) : panel_steps(&p.plan, panel);
  const int depth = tile ? (p.a.cells + (p.a.tail > 0) + STEP_CELLS - 1) / STEP_CELLS : steps.count;
  return {entry,
          entry - part * (int)p.batch.value,
          divide(panel, p.panels_per_head),
          panel,
          (int64_t)(blockIdx.x - row * p.strips.value) * width,
          steps,
          range_within(part * p.part_steps, p.part_steps ? p.part_steps : depth, depth)};
}

// A wide B is copied as several tiles.
template <typename S>
constexpr int B_EXTENT = S::N % PANEL_ROWS == 0 ? PANEL_ROWS
                         : S::N < 64            ? S::N
                                                : 64;
template <typename S>
constexpr int OPERAND_TILES = 1 + S::N / B_EXTENT<S>;
template <typename S>
constexpr int STAGE_CELLS = DEPTH<typename S::T> / CELL;
template <typename S>
constexpr int STEP_STAGES = STEP_CELLS / STAGE_CELLS<S>;

// What stays the same in a thread's copies. The pairs are for A and B.
template <typename S>
struct Gather {
  Source sources[OPERAND_TILES<S>];
  uint32_t places[2];  // in a stage
  int cells[2], k[2];  // which of a stage's cells it copies, and from where in that cell
  // For dsd, by the stage of a step: which field has its square, and where in that its cell lies.
  uint32_t fields[STEP_STAGES<S>], within[STEP_STAGES<S>];
};

template <typename S>
DEVICE Gather<S> begin_gather(const ProductParams &p, const OutputTile &output) {
  using T = typename S::T;
  const Coordinates a = own_coordinates<T, PANEL_ROWS, S::A_MN_MAJOR>(p.a);
  const Coordinates b = own_coordinates<T, B_EXTENT<S>, S::B_MN_MAJOR>(p.b);
  Gather<S> g = {
      {},
      {settled(regrouped<T>(p.a, tile_offset<T, S::A_MN_MAJOR>(a.e, a.k))),
       settled(S::WGMMA ? swizzled(b.e, b.k / 4) : tile_offset<T, S::B_MN_MAJOR>(b.e, b.k))},
      {(int)settled(a.k / CELL), (int)settled(b.k / CELL)},
      {(int)settled(a.k % CELL), (int)settled(b.k % CELL)}};
#pragma unroll
  for (int i = 0; i < STEP_STAGES<S>; i++) {
    const int m = a.e / CELL, k = i * STAGE_CELLS<S> + a.k / CELL;
    g.fields[i] = settled(square_field(&p.plan, m, k));
    g.within[i] = settled(place_in_square(&p.plan, m, k));
  }
  const int row = (p.tiles ? panel_row(&p.plan, output.panel, a.e / CELL) : 0) + a.e % CELL;
  g.sources[0] = source_at<T, S::A_MN_MAJOR>(p.a, output.z, output.head, row, a.k);
#pragma unroll
  for (int i = 1; i < OPERAND_TILES<S>; i++) {
    int64_t column = output.first_column + (i - 1) * B_EXTENT<S> + b.e;
    if (p.tiles) {
      const uint32_t n = column, step = n / STEP_COLUMNS;
      column =
          (int)step < output.steps.count
              ? step_column(&p.plan, output.steps.first + step, n / CELL % STEP_CELLS) + n % CELL
              : p.b.extent;
    }
    g.sources[i] = source_at<T, S::B_MN_MAJOR>(p.b, output.z, output.head, column, b.k);
  }
  return g;
}

// A tile's way along the inner axis, in stages.
//
// For dsd, each stage's step of the plan is copied to shared memory too, twice as far ahead as its
// operands. An ordinary load would return only after all the copies that were started before it.
struct Sweep {
  const int32_t *own_field;  // of the first step; NULL for a thread that copies none
  int first, end;
  int ahead;  // how far the operands' copies run ahead
};

constexpr int STEP_BYTES = (STEP_SQUARES + PANEL_CELLS * STEP_CELLS) * sizeof(int32_t);

// They follow the ring.
HOST_DEVICE int step_slots(int stages) { return stages > 2 ? 8 : 4; }
HOST_DEVICE int shared_bytes(int width, int stages) {
  return stages * (A_BYTES + width * LINE_BYTES) + step_slots(stages) * STEP_BYTES;
}

template <typename S>
DEVICE uint32_t step_address(const ProductParams &p, int stage) {
  return shared_address(dynamic_shared()) + p.stages * S::STAGE_BYTES +
         (stage & (step_slots(p.stages) - 1)) * STEP_BYTES;
}

template <typename S>
DEVICE int read_field(const ProductParams &p, int stage, uint32_t field) {
  return load_shared_word(step_address<S>(p, stage) + field * sizeof(int32_t));
}

template <typename S>
DEVICE void copy_step(const ProductParams &p, const Sweep &sweep, int stage) {
  if (!sweep.own_field) return;
  copy_async_word(step_address<S>(p, stage) + threadIdx.x * sizeof(int32_t),
                  sweep.own_field + (uint64_t)((uint32_t)stage / STEP_STAGES<S>)*p.step_fields,
                  stage < sweep.end);
}

template <typename S>
DEVICE Sweep begin_sweep(const ProductParams &p, const OutputTile &output, int ahead) {
  const int first = __shfl_sync(ALL_LANES, output.inner.first * STEP_STAGES<S>, 0);
  const int end = __shfl_sync(ALL_LANES, first + output.inner.count * STEP_STAGES<S>, 0);
  const bool copies = !p.tiles && threadIdx.x < p.step_fields;
  const Sweep sweep = {copies ? step_at(&p.plan, output.steps.first) + threadIdx.x : nullptr, first,
                       end, ahead};
#pragma unroll 1
  for (int i = 0; i < 2 * ahead; i++) copy_step<S>(p, sweep, first + i);
  copy_async_commit();
  return sweep;
}

// What dsd's plan says about a thread's copies for one stage.
struct Reading {
  int square, line;
};

template <typename S>
DEVICE Reading read_plan(const ProductParams &p, const Gather<S> &g, int stage) {
  const bool second = (uint32_t)stage % STEP_STAGES<S>;
  return {read_field<S>(p, stage, second ? g.fields[STEP_STAGES<S> - 1] : g.fields[0]),
          read_field<S>(p, stage, STEP_LINES + second * STAGE_CELLS<S> + g.cells[1])};
}

// Starts the copies of one of a stage's tiles. Past the last stage they write zeros.
template <typename S>
DEVICE void copy_tile(const ProductParams &p, const Sweep &sweep, const Gather<S> &g, Reading read,
                      int stage, uint32_t to, int tile) {
  const uint32_t counted = stage * STAGE_CELLS<S> + g.cells[tile > 0];
  const bool past = stage >= sweep.end;
  if (tile == 0) {
    const uint32_t within =
        (uint32_t)stage % STEP_STAGES<S> ? g.within[STEP_STAGES<S> - 1] : g.within[0];
    const uint32_t cell =
        min(min((uint32_t)read.square, (uint32_t)p.a.cells) + within, (uint32_t)p.a.cells);
    copy_lines<PANEL_ROWS, S::A_MN_MAJOR>(to + g.places[0], g.k[0], p.a, g.sources[0],
                                          past      ? p.a.cells + 1
                                          : p.tiles ? counted
                                                    : cell);
  } else {
    const uint32_t line = min((uint32_t)read.line, (uint32_t)p.b.cells);
    copy_lines<B_EXTENT<S>, S::B_MN_MAJOR, S::WGMMA>(
        to + g.places[1] + A_BYTES + (tile - 1) * B_EXTENT<S> * LINE_BYTES, g.k[1], p.b,
        g.sources[tile],
        past      ? p.b.cells + 1
        : p.tiles ? counted
                  : line);
  }
}

template <typename S>
DEVICE void fill_ring(const ProductParams &p, const Sweep &sweep, const Gather<S> &g) {
  copy_async_wait<0>();
  __syncthreads();
#pragma unroll 1
  for (int i = 0, stage = sweep.first; i < sweep.ahead; i++, stage++) {
    const Reading read = read_plan(p, g, stage);
#pragma unroll
    for (int tile = 0; tile < OPERAND_TILES<S>; tile++) {
      if (stage < sweep.end)
        copy_tile(p, sweep, g, read, stage, shared_address(dynamic_shared()) + i * S::STAGE_BYTES,
                  tile);
    }
    copy_async_commit();
  }
}

static inline int64_t count_strips(const Product *p, int width) {
  return ceil_div(p->sampled ? STEP_COLUMNS : p->c.shape[3], width);
}

static inline int count_items(const Product *p, int width) {
  return p->sampled ? p->tile_counts[(width - 1) / STEP_COLUMNS] : p->plan.panel_count;
}

static inline int64_t count_tiles(const Product *p, int width) {
  return p->c.shape[0] * count_strips(p, width) * count_items(p, width);
}

// In steps.
static inline int64_t longest_sweep(const Product *p) {
  return p->sampled ? ceil_div(p->a.shape[3], STEP_COLUMNS)
                    : clamp64(p->outline.longest, 0, p->plan.step_count);
}

static inline double mean_sweep(const Product *p) {
  return p->sampled ? (double)longest_sweep(p) : (double)p->plan.step_count / p->plan.panel_count;
}

// In products of a step by one column. A tile costs `overhead` steps to start and to end.
static inline double tiled_time(const Product *p, const Call *call, int width, double overhead) {
  const double longest = (double)longest_sweep(p), tiles = (double)count_tiles(p, width);
  const double rounds = ceil(tiles / call->multiprocessors);
  return width * fmax(rounds * (mean_sweep(p) + overhead), longest + overhead);
}

static inline bool is_left_mn_major(const Product *p) {
  return p->sampled ? is_column_major(&p->a) : p->plan.transposed;
}

static inline int axis_of_lines(const Tensor *c) {
  return lines_aligned(c, 3) ? 3 : lines_aligned(c, 2) ? 2 : 0;
}

// For tiles of that width, of which there are some, and one part.
static inline Status plan_tiles(const Product *product, int width, ProductParams *p) {
  const bool sampled = product->sampled;
  REQUIRE(count_tiles(product, width) <= INT32_MAX && product->b.shape[2] / CELL < INT32_MAX / 2,
          "the product is too large: it has %lld tiles, and K is %lld",
          (long long)count_tiles(product, width), (long long)product->b.shape[2]);
  *p = {sampled ? dense_matrix(product->a, is_left_mn_major(product))
                : packed_matrix(product->a, product->plan),
        dense_matrix(transposed(product->b, 2, 3), !is_column_major(&product->b)),
        product->c,
        product->plan,
        sampled ? product->tiles[(width - 1) / STEP_COLUMNS] : nullptr,
        make_divisor(count_strips(product, width)),
        make_divisor(count_items(product, width)),
        make_divisor(product->c.shape[0]),
        make_divisor(product->plan.panels_per_head),
        (uint32_t)step_fields(product->plan.block)};
  p->lines_along = axis_of_lines(&p->c);
  return OK;
}

}  // namespace blocksparse
