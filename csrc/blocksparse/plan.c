// Writes the tables that plan.h describes.
#include "blocksparse/plan.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "blocksparse/grouping.h"

// Tiles go through this many panels side by side, so that those in flight share operands in L2.
#define BAND_PANELS 16
#define MAX_SIDE (1 << 30)

typedef struct {
  Grouping grouping;
  int32_t *numbers;  // of the current head's blocks in the packed tensor, -1 if absent
  int32_t blocks;    // numbered so far
  int32_t *panels, *steps;
  int32_t panel_count, step_count;  // written so far
} Planner;

static int64_t count_stored(const Pattern *p) {
  int64_t count = 0;
  for (int64_t i = 0; i < p->heads * p->rows * p->columns; i++) count += p->stored[i];
  return count;
}

static Status check_pattern(const Pattern *p) {
  TRY(check_block("block", p->block));
  const int64_t side = max64(p->rows, p->columns);
  REQUIRE(side < MAX_SIDE / p->block && p->heads < MAX_SIDE / max64(side, 1) &&
              count_stored(p) <= INT32_MAX / (p->block * p->block / CELL),
          "the layout is too large: it may have 2^30 rows or columns and store 2^35 elements");
  return OK;
}

static void number_blocks(Planner *planner, int64_t head) {
  const Pattern *p = planner->grouping.pattern;
  const int64_t count = p->rows * p->columns;
  for (int64_t i = 0; i < count; i++) {
    planner->numbers[i] = p->stored[head * count + i] ? planner->blocks++ : -1;
  }
}

// The entry for the square whose first cell is in that row and column of cells.
static int32_t square_at(const Planner *planner, int32_t row, int32_t column) {
  const Pattern *p = planner->grouping.pattern;
  const bool transposed = planner->grouping.transposed;
  const int32_t block = (int32_t)p->block, cells = block / CELL;
  const int shift = __builtin_ctz((unsigned)cells);
  const int32_t r = transposed ? column : row, c = transposed ? row : column;
  if (r >> shift >= p->rows || c >> shift >= p->columns) return -1;
  const int32_t number = planner->numbers[(r >> shift) * p->columns + (c >> shift)];
  return number < 0 ? -1 : (number * cells + (r & (cells - 1))) * block + (c & (cells - 1));
}

// Fills in the squares and the mask of a step whose columns are set.
static void write_squares(const Planner *planner, const int32_t *panel, int32_t *step) {
  const int side = 1 << square_shift(planner->grouping.pattern->block);
  int32_t *square = step + STEP_SQUARES, mask = 0;
  for (int m = 0; m < PANEL_CELLS; m += side) {
    for (int k = 0; k < STEP_CELLS; k += side, square++) {
      *square = square_at(planner, panel[PANEL_LINES + m], step[STEP_LINES + k]);
      if (*square >= 0) mask |= ((1 << side) - 1) << (m / 4 * 4 + k);
    }
  }
  step[STEP_MASK] = mask;
}

// The first set bit from `column` on, or the end.
static int64_t next_column(const Grouping *g, const uint64_t *bits, int64_t column) {
  while (column < g->columns && !(bits[column / 64] >> column % 64 & 1)) column++;
  return min64(column, g->columns);
}

static void write_panel(Planner *planner, Ranked group) {
  const Grouping *g = &planner->grouping;
  const int32_t *members = g->members + group.index * g->panel_rows;
  const int cells = g->arrangement.gather_width / CELL;
  int32_t *panel = planner->panels + (int64_t)planner->panel_count++ * PANEL_FIELDS;
  panel[PANEL_FIRST_STEP] = planner->step_count;
  panel[PANEL_STEP_COUNT] = group.size;
  panel[PANEL_FULL_STEPS] = 0;
  for (int m = 0; m < PANEL_CELLS; m++) {
    panel[PANEL_LINES + m] = members[m / cells] * cells + m % cells;
  }
  int64_t column = -1;
  for (int s = 0; s < group.size; s++) {
    int32_t *step =
        planner->steps + (int64_t)planner->step_count++ * step_fields(g->pattern->block);
    for (int k = 0; k < STEP_CELLS; k += cells) {
      column = next_column(g, g->unions + group.index * g->words, column + 1);
      for (int i = 0; i < cells; i++) step[STEP_LINES + k + i] = (int32_t)column * cells + i;
    }
    write_squares(planner, panel, step);
    panel[PANEL_FULL_STEPS] +=
        panel[PANEL_FULL_STEPS] == s && step[STEP_MASK] == (1 << 2 * STEP_CELLS) - 1;
  }
}

static void write_head(Planner *planner, int64_t head) {
  Grouping *g = &planner->grouping;
  number_blocks(planner, head);
  group_head(g, head);
  for (int64_t i = 0; i < g->panels; i++) write_panel(planner, g->ranking[i]);
}

static int32_t steps_of(const Planner *planner, int64_t panel) {
  return planner->panels[panel * PANEL_FIELDS + PANEL_STEP_COUNT];
}

// Writes the tiles of panels [first, end), of which the first is longest. Returns the next tile.
static int32_t *write_band(const Planner *planner, int64_t first, int64_t end, int width,
                           int32_t *tile) {
  for (int32_t done = 0; done < steps_of(planner, first); done += width) {
    for (int64_t panel = first; panel < end && done < steps_of(planner, panel); panel++) {
      tile[TILE_PANEL] = (int32_t)panel;
      tile[TILE_FIRST_STEP] = planner->panels[panel * PANEL_FIELDS + PANEL_FIRST_STEP] + done;
      tile[TILE_STEP_COUNT] = (int32_t)min64(width, steps_of(planner, panel) - done);
      tile += TILE_FIELDS;
    }
  }
  return tile;
}

static Status write_tiles(const Planner *planner, int width, NewTable new_table, void *owner) {
  // Only sdd has tiles, and it never transposes its result.
  const int64_t panels = planner->grouping.transposed ? 0 : planner->panel_count;
  int64_t count = 0;
  for (int64_t panel = 0; panel < panels; panel++)
    count += ceil_div(steps_of(planner, panel), width);
  int32_t *tile = new_table(owner, count, TILE_FIELDS);
  if (!tile) return ALREADY_RAISED;
  for (int64_t first = 0, end = 0; first < panels; first = end) {
    end = min64(first + BAND_PANELS, round_up(first + 1, planner->grouping.panels));
    tile = write_band(planner, first, end, width, tile);
  }
  return OK;
}

static Status write_tables(Planner *planner, NewTable new_table, void *owner, Outline *outline) {
  Grouping *g = &planner->grouping;
  const Pattern *p = g->pattern;
  const int64_t panels = p->heads * g->panels;
  const int64_t steps = count_steps(g);
  REQUIRE(steps < MAX_SIDE, "the layout is too large: its plan has %" PRId64 " steps", steps);
  planner->panels = new_table(owner, panels, PANEL_FIELDS);
  planner->steps = planner->panels ? new_table(owner, steps, step_fields(p->block)) : NULL;
  if (!planner->steps) return ALREADY_RAISED;
  for (int64_t head = 0; head < p->heads; head++) write_head(planner, head);
  for (int width = 1; width <= TILE_WIDTHS; width++) {
    TRY(write_tiles(planner, width, new_table, owner));
  }
  *outline = (Outline){g->arrangement.gather_width, steps, 0};
  for (int64_t panel = 0; panel < panels; panel++) {
    outline->shortest = min64(outline->shortest, steps_of(planner, panel));
    outline->longest = max64(outline->longest, steps_of(planner, panel));
  }
  return OK;
}

Status plan_product(const Pattern *pattern, bool transposed, NewTable new_table, void *owner,
                    Outline *outline) {
  TRY(check_pattern(pattern));
  Arrangement arrangement;
  TRY(choose_arrangement(pattern, transposed, &arrangement));
  Planner planner = {0};
  TRY(grouping_init(&planner.grouping, pattern, transposed, arrangement));
  planner.numbers = calloc((size_t)(pattern->rows * pattern->columns + 1), sizeof(int32_t));
  const Status status = planner.numbers ? write_tables(&planner, new_table, owner, outline)
                                        : fail(NO_MEMORY, "no memory to plan the layout");
  free(planner.numbers);
  grouping_free(&planner.grouping);
  return status;
}

static int rows_per_warp(const Pattern *p, const int32_t *row) {
  return 32 >> row_lanes_shift(row[ROW_BLOCK_COUNT] * (int)(p->block / 8));
}

// Writes the warps of those block rows that take several rounds, or of the others. Returns the
// next.
static int32_t *write_warps(const Pattern *p, const int32_t *row, bool long_rows, int32_t *warp) {
  for (int64_t i = 0; i < p->heads * p->rows; i++, row += ROW_FIELDS) {
    const int64_t length = row[ROW_BLOCK_COUNT] * p->block;
    if (length == 0 || (length > WARP_ELEMENTS) != long_rows) continue;
    for (int first = 0; first < p->block; first += rows_per_warp(p, row), warp += WARP_FIELDS) {
      memcpy(warp, row, ROW_FIELDS * sizeof *row);
      warp[WARP_FIRST_ROW] = (int32_t)(i % p->rows * p->block + first);
    }
  }
  return warp;
}

static Status plan_warps(const Pattern *p, const int32_t *rows, NewTable new_table, void *owner) {
  int64_t warps = 0, balance = 0;  // of the blocks in short rows over those in long ones
  for (const int32_t *row = rows; row < rows + p->heads * p->rows * ROW_FIELDS; row += ROW_FIELDS) {
    const int32_t count = row[ROW_BLOCK_COUNT];
    warps += count ? p->block / rows_per_warp(p, row) : 0;
    balance += count * p->block <= WARP_ELEMENTS ? count : -count;
  }
  const bool suits = balance >= 0 && warps < MAX_SIDE;
  int32_t *table = new_table(owner, suits ? warps : 0, WARP_FIELDS);
  if (!table) return ALREADY_RAISED;
  if (suits) write_warps(p, rows, false, write_warps(p, rows, true, table));
  return OK;
}

Status plan_rows(const Pattern *pattern, NewTable new_table, void *owner, int64_t *longest) {
  TRY(check_pattern(pattern));
  const int64_t rows = pattern->heads * pattern->rows;
  int32_t *fields = new_table(owner, rows, ROW_FIELDS);
  int32_t *columns = fields ? new_table(owner, count_stored(pattern), 1) : NULL;
  if (!columns) return ALREADY_RAISED;
  int32_t count = 0;
  *longest = 0;
  for (int64_t row = 0; row < rows; row++, fields += ROW_FIELDS) {
    fields[ROW_FIRST_BLOCK] = fields[ROW_DIAGONAL] = count;
    for (int32_t column = 0; column < pattern->columns; column++) {
      if (!pattern->stored[row * pattern->columns + column]) continue;
      columns[count++] = column;
      fields[ROW_DIAGONAL] += column < row % pattern->rows;
    }
    fields[ROW_BLOCK_COUNT] = count - fields[ROW_FIRST_BLOCK];
    *longest = max64(*longest, fields[ROW_BLOCK_COUNT]);
  }
  return plan_warps(pattern, fields - rows * ROW_FIELDS, new_table, owner);
}
