#include "blocksparse/grouping.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "core/floats.h"

// How many of the waiting rows are considered for each place, which bounds the planning time.
#define CANDIDATES 256

Status grouping_init(Grouping *g, const Pattern *pattern, bool transposed,
                     Arrangement arrangement) {
  *g = (Grouping){.pattern = pattern, .transposed = transposed, .arrangement = arrangement};
  const int width = arrangement.gather_width;
  g->rows = ceil_div((transposed ? pattern->columns : pattern->rows) * pattern->block, width);
  g->columns = ceil_div((transposed ? pattern->rows : pattern->columns) * pattern->block, width);
  g->words = ceil_div(g->columns, 64);
  g->panel_rows = PANEL_ROWS / width;
  g->panels = ceil_div(g->rows, g->panel_rows);
  g->bits = calloc((size_t)(g->rows * g->words + 1), sizeof *g->bits);
  g->unions = calloc((size_t)(g->panels * g->words + 1), sizeof *g->unions);
  g->members = calloc((size_t)(g->panels * g->panel_rows + 1), sizeof *g->members);
  g->ranking = calloc((size_t)g->panels + 1, sizeof *g->ranking);
  g->waiting = calloc((size_t)g->rows + 1, sizeof *g->waiting);
  if (g->bits && g->unions && g->members && g->ranking && g->waiting) return OK;
  grouping_free(g);
  (void)fail(NO_MEMORY, "no memory to plan the layout");
  return NO_MEMORY;
}

void grouping_free(Grouping *g) {
  free(g->bits), free(g->unions), free(g->members), free(g->ranking), free(g->waiting);
}

static void mark_block(Grouping *g, int64_t row, int64_t column) {
  const int64_t block = g->pattern->block;
  const int shift = __builtin_ctz((unsigned)g->arrangement.gather_width);
  const int64_t first = column * block >> shift;
  const uint64_t bits = (uint64_t)(block > g->arrangement.gather_width ? 3 : 1) << first % 64;
  for (int64_t i = row * block >> shift; i << shift < (row + 1) * block; i++) {
    g->bits[i * g->words + first / 64] |= bits;
  }
}

static void mark_head(Grouping *g, int64_t head) {
  const Pattern *p = g->pattern;
  const bool *stored = p->stored + head * p->rows * p->columns;
  memset(g->bits, 0, (size_t)(g->rows * g->words) * sizeof *g->bits);
  for (int64_t r = 0; r < p->rows; r++) {
    for (int64_t c = 0; c < p->columns; c++) {
      if (*stored++) mark_block(g, g->transposed ? c : r, g->transposed ? r : c);
    }
  }
}

VECTORISED static int32_t common_bits(const uint64_t *a, const uint64_t *b, int64_t words) {
  int32_t count = 0;
  for (int64_t w = 0; w < words; w++) count += __builtin_popcountll(a[w] & b[w]);
  return count;
}

static int largest_first(const void *left, const void *right) {
  const Ranked *a = left, *b = right;
  return a->size != b->size ? b->size - a->size : a->index - b->index;
}

// The candidate that adds the fewest zeros to a panel that has `members` rows so far.
static int64_t best_fit(const Grouping *g, const uint64_t *columns, int64_t members,
                        const Ranked *candidates, int64_t count) {
  const int32_t size = common_bits(columns, columns, g->words);
  int64_t best = 0, fewest = INT64_MAX;
  for (int64_t i = 0; i < min64(count, CANDIDATES) && fewest > 0; i++) {
    const int32_t shared = common_bits(columns, g->bits + candidates[i].index * g->words, g->words);
    const int64_t zeros = (candidates[i].size - shared) * members + size - shared;
    if (zeros < fewest) best = i, fewest = zeros;
  }
  return best;
}

// Fills the panel with the next waiting rows or, if sorted, with those that fit it best.
static void fill_panel(Grouping *g, int64_t panel) {
  uint64_t *columns = memset(g->unions + panel * g->words, 0, (size_t)g->words * sizeof *columns);
  for (int64_t i = 0, at = panel * g->panel_rows; i < g->panel_rows; i++, at++) {
    g->members[at] = (int32_t)g->rows;
    if (at >= g->rows) continue;
    Ranked *next = g->waiting + at;
    const int64_t choice = g->arrangement.sorted ? best_fit(g, columns, i, next, g->rows - at) : 0;
    const int32_t row = g->members[at] = next[choice].index;
    memmove(next + 1, next, (size_t)choice * sizeof *next);
    for (int64_t w = 0; w < g->words; w++) columns[w] |= g->bits[row * g->words + w];
  }
  const int64_t width =
      (int64_t)common_bits(columns, columns, g->words) * g->arrangement.gather_width;
  g->ranking[panel] = (Ranked){(int32_t)panel, (int32_t)ceil_div(width, STEP_COLUMNS)};
}

void group_head(Grouping *g, int64_t head) {
  mark_head(g, head);
  for (int32_t row = 0; row < g->rows; row++) {
    const uint64_t *bits = g->bits + row * g->words;
    g->waiting[row] = (Ranked){row, common_bits(bits, bits, g->words)};
  }
  if (g->arrangement.sorted) qsort(g->waiting, (size_t)g->rows, sizeof(Ranked), largest_first);
  for (int64_t panel = 0; panel < g->panels; panel++) fill_panel(g, panel);
  qsort(g->ranking, (size_t)g->panels, sizeof(Ranked), largest_first);
}

int64_t count_steps(Grouping *g) {
  int64_t steps = 0;
  for (int64_t head = 0; head < g->pattern->heads; head++) {
    group_head(g, head);
    for (int64_t panel = 0; panel < g->panels; panel++) steps += g->ranking[panel].size;
  }
  return steps;
}

// The time of a step, relative to the plainest kind: narrow gathers need more copies, and scattered
// rows write scattered memory.
static double step_cost(Arrangement a) {
  return (a.gather_width == STEP_COLUMNS ? 1 : 1.08) * (a.sorted ? 1.03 : 1);
}

Status choose_arrangement(const Pattern *pattern, bool transposed, Arrangement *best) {
  const int finest = (int)min64(pattern->block, STEP_COLUMNS);
  const Arrangement choices[] = {
      {STEP_COLUMNS, false}, {STEP_COLUMNS, true}, {finest, false}, {finest, true}};
  double lowest = INFINITY;
  for (int i = 0; i < (finest < STEP_COLUMNS ? 4 : 2); i++) {
    Grouping g;
    TRY(grouping_init(&g, pattern, transposed, choices[i]));
    const double cost = (double)count_steps(&g) * step_cost(choices[i]);
    grouping_free(&g);
    if (cost < lowest) *best = choices[i], lowest = cost;
  }
  return OK;
}
