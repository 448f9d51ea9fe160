// How a head's rows are dealt into panels, and which columns each panel then needs.
#pragma once

#include "blocksparse/plan.h"

typedef struct {
  int gather_width;  // rows and columns are taken this many at a time
  bool sorted;       // rows that share columns go together, wherever they lie
} Arrangement;

typedef struct {
  int32_t index, size;
} Ranked;

// One head, with a bit for each `gather_width` x `gather_width` square that holds anything.
typedef struct {
  const Pattern *pattern;
  bool transposed;
  Arrangement arrangement;
  int64_t rows, columns, words;  // in gathers; 64-bit words in a row of bits
  int64_t panels, panel_rows;
  uint64_t *bits;    // [rows, words]
  uint64_t *unions;  // [panels, words]
  int32_t *members;  // [panels, panel_rows], padded with `rows`
  Ranked *ranking;   // the panels and their steps, longest first
  Ranked *waiting;   // rows not yet in a panel
} Grouping;

Status grouping_init(Grouping *g, const Pattern *pattern, bool transposed, Arrangement arrangement);
void grouping_free(Grouping *g);
void group_head(Grouping *g, int64_t head);
// Groups every head in turn, and counts the steps of all panels.
int64_t count_steps(Grouping *g);

// The arrangement that should multiply fastest.
Status choose_arrangement(const Pattern *pattern, bool transposed, Arrangement *best);
