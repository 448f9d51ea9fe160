// Block-sparse products on the CPU. Parts of the operands are widened to fp32 and multiplied 16
// rows by 16 columns at a time, skipping absent cells. An item of work is a panel by STRIP columns
// for dsd, and a tile of four steps for sdd.
#include "blocksparse/matmul.h"
#include "core/floats.h"
#include "core/threads.h"

enum { STRIP = 256, DEPTH = 64, ROWS_AT_ONCE = 4 };
enum { SUMS = PANEL_ROWS * STRIP, RIGHT = DEPTH * STRIP, LEFT = PANEL_ROWS * DEPTH };

// sums [16, 16] += left [16, depth] right [depth, 16], whose rows are STRIP, DEPTH and STRIP apart.
VECTORISED static void multiply_cell(float *sums, const float *left, const float *right,
                                     int64_t depth) {
  for (int64_t m = 0; m < CELL; m += ROWS_AT_ONCE) {
    float held[ROWS_AT_ONCE][CELL] = {0};
    for (int64_t k = 0; k < depth; k++) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < ROWS_AT_ONCE; i++) {
        add_scaled(held[i], left[(m + i) * DEPTH + k], right + k * STRIP, CELL);
      }
    }
    for (int64_t i = 0; i < ROWS_AT_ONCE; i++) add_scaled(sums + (m + i) * STRIP, 1, held[i], CELL);
  }
}

// Part of a matrix in a tensor.
typedef struct {
  const Tensor *tensor;
  int64_t offset, row_stride, column_stride;
} Submatrix;

static Submatrix dense_submatrix(const Tensor *t, int64_t z, int64_t head, int64_t row,
                                 int64_t column) {
  return (Submatrix){t, offset_of(t, z, head, row) + column * t->stride[3], t->stride[2],
                     t->stride[3]};
}

static Submatrix cell_submatrix(const Plan *plan, const Tensor *packed, int64_t z, int cell) {
  const int64_t first = (int64_t)cell * CELL, row = first / plan->block;
  const int64_t offset = offset_of(packed, z, row / plan->block, row % plan->block) +
                         first % plan->block * packed->stride[3];
  return (Submatrix){packed, offset, packed->stride[2 + plan->transposed],
                     packed->stride[3 - plan->transposed]};
}

static void load_submatrix(Submatrix w, int64_t rows, int64_t columns, float *to, int64_t pitch) {
  for (int64_t r = 0; r < rows; r++) {
    load_floats(w.tensor, w.offset + r * w.row_stride, w.column_stride, columns, to + r * pitch);
  }
}

static void store_submatrix(Submatrix w, int64_t columns, const float *from) {
  for (int64_t r = 0; r < CELL; r++) {
    store_floats(w.tensor, w.offset + r * w.row_stride, w.column_stride, columns, from + r * STRIP);
  }
}

// Adds one column of cells of a step times `right`, the 16 rows of b that it meets.
static void add_column(const Product *p, int64_t z, int step, int k, int64_t width, float *buffer) {
  float *right = buffer + SUMS, *left = right + RIGHT;
  for (int m = 0; m < PANEL_CELLS; m++) {
    const int cell = step_cell(&p->plan, step, m, k);
    if (cell < 0) continue;
    load_submatrix(cell_submatrix(&p->plan, &p->a, z, cell), CELL, CELL, left, DEPTH);
    for (int64_t n = 0; n < width; n += CELL) {
      multiply_cell(buffer + (int64_t)m * CELL * STRIP + n, left, right + n, CELL);
    }
  }
}

static void dsd_item(const Product *p, int64_t item, float *buffer) {
  const Plan *plan = &p->plan;
  const int64_t strips = ceil_div(p->c.shape[3], STRIP), first = item % strips * STRIP;
  const int panel = (int)(item / strips % plan->panel_count);
  const int64_t z = item / strips / plan->panel_count, head = panel / plan->panels_per_head;
  const int64_t width = min64(STRIP, p->c.shape[3] - first);
  const Range steps = panel_steps(plan, panel);
  fill_floats(buffer, SUMS + CELL * STRIP, 0);
  for (int step = steps.first; step < steps.first + steps.count; step++) {
    for (int k = 0; k < STEP_CELLS; k++) {
      const int row = step_column(plan, step, k);
      if (row == p->b.shape[2]) continue;
      load_submatrix(dense_submatrix(&p->b, z, head, row, first), CELL, width, buffer + SUMS,
                     STRIP);
      add_column(p, z, step, k, width, buffer);
    }
  }
  for (int m = 0; m < PANEL_CELLS; m++) {
    const int row = panel_row(plan, panel, m);
    if (row == p->c.shape[2]) continue;
    store_submatrix(dense_submatrix(&p->c, z, head, row, first), width,
                    buffer + (int64_t)m * CELL * STRIP);
  }
}

typedef struct {
  int64_t z, head;
  int panel, first_step, columns;  // of cells
} Tile;

static int tile_cell(const Product *p, const Tile *t, int64_t m, int64_t n) {
  return step_cell(&p->plan, t->first_step + (int)n / STEP_CELLS, (int)m, (int)n % STEP_CELLS);
}

// Adds the part of the tile's products that starts at `k` on the inner axis.
static void add_slice(const Product *p, const Tile *t, int64_t k, float *sums) {
  float *right = sums + SUMS, *left = right + RIGHT;
  const int64_t depth = min64(DEPTH, p->a.shape[3] - k);
  for (int m = 0; m < PANEL_CELLS; m++) {
    const int row = panel_row(&p->plan, t->panel, m);
    load_submatrix(dense_submatrix(&p->a, t->z, t->head, row, k), row < p->a.shape[2] ? CELL : 0,
                   depth, left + (int64_t)m * CELL * DEPTH, DEPTH);
  }
  for (int64_t n = 0; n < t->columns; n++) {
    const int column =
        step_column(&p->plan, t->first_step + (int)n / STEP_CELLS, (int)n % STEP_CELLS);
    if (column == p->b.shape[3]) continue;
    load_submatrix(dense_submatrix(&p->b, t->z, t->head, k, column), depth, CELL, right, STRIP);
    for (int64_t m = 0; m < PANEL_CELLS; m++) {
      if (tile_cell(p, t, m, n) < 0) continue;
      multiply_cell(sums + (m * STRIP + n) * CELL, left + m * CELL * DEPTH, right, depth);
    }
  }
}

static void sdd_item(const Product *p, int64_t item, float *sums) {
  const int count = p->tile_counts[USUAL_WIDTH - 1];
  const int32_t *fields = p->tiles[USUAL_WIDTH - 1] + item % count * TILE_FIELDS;
  const int panel = tile_panel(&p->plan, fields);
  const Range steps = tile_steps(&p->plan, fields);
  const Tile tile = {item / count, panel / p->plan.panels_per_head, panel, steps.first,
                     (int)min64(steps.count, USUAL_WIDTH) * STEP_CELLS};
  fill_floats(sums, SUMS, 0);
  for (int64_t k = 0; k < p->a.shape[3]; k += DEPTH) add_slice(p, &tile, k, sums);
  for (int64_t m = 0; m < PANEL_CELLS; m++) {
    for (int64_t n = 0; n < tile.columns; n++) {
      const int cell = tile_cell(p, &tile, m, n);
      if (cell < 0) continue;
      store_submatrix(cell_submatrix(&p->plan, &p->c, tile.z, cell), CELL,
                      sums + (m * STRIP + n) * CELL);
    }
  }
}

static void run_items(const void *context, int64_t begin, int64_t end, float *buffer) {
  const Product *p = context;
  for (int64_t item = begin; item < end; item++)
    (p->sampled ? sdd_item : dsd_item)(p, item, buffer);
}

Status product_cpu(const Product *p) {
  const int64_t items = p->sampled ? p->tile_counts[USUAL_WIDTH - 1]
                                   : p->plan.panel_count * ceil_div(p->c.shape[3], STRIP);
  return parallel_for(p->c.shape[0] * items, SUMS, SUMS + RIGHT + LEFT, run_items, p);
}
