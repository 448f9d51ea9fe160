// The plan that turns a block-sparse matrix into a series of small dense ones.
//
// Whatever the block size, the matrix is cut into cells of 16 x 16. A panel is eight rows of cells
// from one head, not always neighbours. The columns of cells that any of those rows uses are dealt
// into steps of four, so a step is a 128 x 64 matrix in which absent cells are zeros. Rows and
// columns are gathered 16, 32 or 64 aligned elements at a time, the *gather width*; a gather past
// the matrix's edge is padding. Every head has the same number of panels, longest first.
#pragma once

#include "core/check.h"

BEGIN_C

enum { CELL = 16, PANEL_CELLS = 8, STEP_CELLS = 4, PANEL_ROWS = 128, STEP_COLUMNS = 64 };

// A row of the table of panels. So many of its first steps have a full mask.
enum {
  PANEL_FIRST_STEP,
  PANEL_STEP_COUNT,
  PANEL_FULL_STEPS,
  PANEL_LINES,
  PANEL_FIELDS = PANEL_LINES + PANEL_CELLS
};

// A row of the table of steps. Bit 4 * half + k of the mask says that column k of cells is not
// empty in that half of the panel. Then come the step's squares of min(block, 64) elements a side,
// row by row: each is -1, or its offset in the packed tensor divided by 16.
enum { STEP_LINES, STEP_MASK = STEP_CELLS, STEP_SQUARES };

// A row of a table of tiles, which cuts each panel into parts of at most 1 to 6 steps. Only
// Hopper's sdd goes beyond the usual width.
enum {
  TILE_PANEL,
  TILE_FIRST_STEP,
  TILE_STEP_COUNT,
  TILE_FIELDS,
  USUAL_WIDTH = 4,
  TILE_WIDTHS = 6
};

// A row of softmax's table: a block row's stored blocks, and the first that is not left of the
// diagonal.
enum { ROW_FIRST_BLOCK, ROW_BLOCK_COUNT, ROW_DIAGONAL, ROW_FIELDS };

// A row of its table for layouts of short rows, in which one warp takes a few rows of a block row.
// It has the same fields, and the number of the first of those rows in its head.
enum { WARP_FIRST_ROW = ROW_FIELDS, WARP_FIELDS };
enum { OCTETS_PER_LANE = 4, WARP_ELEMENTS = 32 * 8 * OCTETS_PER_LANE };

// log2 of the lanes that share a row of that many octets, of eight elements each.
HOST_DEVICE int row_lanes_shift(int octets) {
  return 1 + (octets > 2 * OCTETS_PER_LANE) + (octets > 4 * OCTETS_PER_LANE) +
         (octets > 8 * OCTETS_PER_LANE) + (octets > 16 * OCTETS_PER_LANE);
}

// What the host needs to know of a plan.
typedef struct {
  int64_t gather_width;
  int64_t shortest, longest;  // steps in a panel
} Outline;

// log2 of the cells along a square's side.
HOST_DEVICE int square_shift(int64_t block) { return block == 16 ? 0 : block == 32 ? 1 : 2; }
HOST_DEVICE int step_fields(int64_t block) {
  return STEP_SQUARES + (PANEL_CELLS * STEP_CELLS >> 2 * square_shift(block));
}

// Planning, on the host.
typedef struct {
  const bool *stored;  // [heads, rows, columns], contiguous
  int64_t heads, rows, columns, block;
} Pattern;

// Gives memory for the plan's next table, or NULL with an exception set.
typedef int32_t *(*NewTable)(void *owner, int64_t rows, int64_t fields);

// Makes the tables of panels, steps and tiles, for the matrix or its transpose.
Status plan_product(const Pattern *pattern, bool transposed, NewTable new_table, void *owner,
                    Outline *outline);
// Makes a table of block rows, one that holds the column of each stored block, and one of warps,
// which is empty unless the rows are short.
Status plan_rows(const Pattern *pattern, NewTable new_table, void *owner, int64_t *longest);

// A plan as kernels read it. The accessors keep a damaged table from leading out of bounds.
typedef struct {
  const int32_t *panels, *steps;
  int panel_count, panels_per_head, step_count;
  int row_cells, column_cells;
  int block, last_cell;
  bool transposed;  // the packed tensor holds the transpose of the planned matrix
} Plan;

typedef struct {
  int first, count;
} Range;

HOST_DEVICE Range range_within(int first, int count, int limit) {
  first = first < 0 ? 0 : first > limit ? limit : first;
  const Range range = {first, count < 0 ? 0 : count > limit - first ? limit - first : count};
  return range;
}

HOST_DEVICE const int32_t *panel_at(const Plan *plan, int panel) {
  return plan->panels + (int64_t)panel * PANEL_FIELDS;
}

HOST_DEVICE const int32_t *step_at(const Plan *plan, int step) {
  return plan->steps + (int64_t)step * step_fields(plan->block);
}

HOST_DEVICE Range panel_steps(const Plan *plan, int panel) {
  const int32_t *fields = panel_at(plan, panel);
  return range_within(fields[PANEL_FIRST_STEP], fields[PANEL_STEP_COUNT], plan->step_count);
}

HOST_DEVICE Range tile_steps(const Plan *plan, const int32_t *tile) {
  return range_within(tile[TILE_FIRST_STEP], tile[TILE_STEP_COUNT], plan->step_count);
}

// Where a line of cells starts, in elements. Padding starts at the matrix's edge.
HOST_DEVICE int line_start(int line, int lines) {
  return ((unsigned)line < (unsigned)lines ? line : lines) * CELL;
}

HOST_DEVICE int panel_row(const Plan *plan, int panel, int m) {
  return line_start(panel_at(plan, panel)[PANEL_LINES + m], plan->row_cells);
}

HOST_DEVICE int step_column(const Plan *plan, int step, int k) {
  return line_start(step_at(plan, step)[STEP_LINES + k], plan->column_cells);
}

HOST_DEVICE int tile_panel(const Plan *plan, const int32_t *tile) {
  return (unsigned)tile[TILE_PANEL] < (unsigned)plan->panel_count ? tile[TILE_PANEL] : 0;
}

// Which field of a step holds the square of cell (m, k).
HOST_DEVICE int square_field(const Plan *plan, int m, int k) {
  const int shift = square_shift(plan->block);
  return STEP_SQUARES + (m >> shift) * (STEP_CELLS >> shift) + (k >> shift);
}

// How far cell (m, k) lies from the start of its square in the packed tensor, divided by 16.
HOST_DEVICE int place_in_square(const Plan *plan, int m, int k) {
  const int within = (1 << square_shift(plan->block)) - 1;
  const int row = (plan->transposed ? k : m) & within, column = (plan->transposed ? m : k) & within;
  return row * plan->block + column;
}

// The offset of cell (m, k) of that square in the packed tensor, divided by 16, or -1.
HOST_DEVICE int cell_in_square(const Plan *plan, int square, int m, int k) {
  const int inner = place_in_square(plan, m, k);
  return square >= 0 && square <= plan->last_cell - inner ? square + inner : -1;
}

HOST_DEVICE int step_cell(const Plan *plan, int step, int m, int k) {
  return cell_in_square(plan, step_at(plan, step)[square_field(plan, m, k)], m, k);
}

END_C
