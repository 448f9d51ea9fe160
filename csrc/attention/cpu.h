// What the CPU's forward and backward share. They work on tiles of up to TILE queries of one head
// by TILE keys of one sequence, held in fp32. Each output tile is summed by one thread in a fixed
// order, so results do not depend on the number of threads.
#pragma once

#include "attention/attention.h"
#include "core/floats.h"

#define TILE ((int64_t)64)
#define TILE_AREA (TILE * TILE)

typedef struct {
  Sequence s;
  int64_t sequence, head;  // the head of q
  Range rows, keys;        // within the sequence
} Tile;

static inline int64_t range_length(Range range) { return range.end - range.begin; }

// The tile that starts at `first`, cut at `end`.
static inline Range tile_from(int64_t first, int end) {
  return clipped_range((int)first, (int)(first + TILE), end);
}

// The pitch of a tile of rows of `t`.
static inline int64_t row_pitch(const Tensor *t) { return round_up(t->shape[3], 16); }

// Hands out the next `count` floats of a thread's buffer.
static inline float *take(float **buffer, int64_t count) {
  *buffer += count;
  return *buffer - count;
}

// Work items: one for each head and each tile of q's rows, or of k's. An unused item gets an empty
// range. A key item's `head` is the first of its group.
int64_t query_items(const AttentionParams *p);
int64_t key_items(const AttentionParams *p);
Tile query_item(const AttentionParams *p, int64_t item);
Tile key_item(const AttentionParams *p, int64_t item);
// These walk tile->keys over the keys that any of its rows may see, and leave it empty at the end.
void start_keys(const AttentionParams *p, Tile *tile);
void next_keys(const AttentionParams *p, Tile *tile);
float sink_of(const AttentionParams *p, int64_t head);  // -inf without sinks
// Rough operations for a tile of rows or keys against `others` of the other kind.
int64_t item_work(const AttentionParams *p, int64_t others);

// Where a tile's rows lie in a tensor shaped like q (or like lse), and its keys in one like k.
typedef struct {
  const Tensor *t;
  int64_t offset, count;
  // Set for keys in pages. `offset` then holds the head's alone.
  const AttentionParams *paged;
  const Tile *tile;
} Rows;

Rows query_rows(const Tensor *t, const Tile *tile);
Rows key_rows(const AttentionParams *p, const Tensor *t, const Tile *tile);
void load_rows(Rows rows, float *to);     // [TILE, row_pitch], padded with zeros
void load_columns(Rows rows, float *to);  // [head size, TILE], padded with zeros
void store_rows(Rows rows, const float *from);
void fill_tensor(const Tensor *t, float value);

// c[rows, columns] += a[rows, inner] b[inner, columns]. b and c have the same pitch. Rows are
// rounded up to a multiple of 4 and columns to one of 16, which the padding of tiles allows.
typedef struct {
  const float *data;
  int64_t row_step, inner_step;
} Factor;

void add_product(float *c, Factor a, const float *b, int64_t pitch, int64_t rows, int64_t columns,
                 int64_t inner);

// scores[TILE, TILE] = rows columns, for tiles from load_rows and load_columns of tensors like `t`.
void multiply_rows(const Tile *tile, const Tensor *t, const float *rows, const float *columns,
                   float *scores);

// Fills bias[TILE, TILE] with what is added to the capped scores: -inf where a key is hidden.
// Returns false if all are.
bool load_bias(const AttentionParams *p, const Tile *tile, float *bias);
// Turns q.k in `scores` into logits. With a soft cap, `bias` is left holding the cap's derivative.
void finish_logits(const AttentionParams *p, const Tile *tile, float *scores, float *bias);
// Zeroes the entries that dropout removes, and scales the others.
void apply_dropout(const AttentionParams *p, const Tile *tile, float *scores);
