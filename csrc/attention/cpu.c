// The CPU's tiles: where they lie, their products and their logits.
#include "attention/cpu.h"

#include "cuda/fill.h"

static int64_t tiles_per_head(const Tensor *t, const Tensor *offsets) {
  if (given(offsets)) return packed_tile_count(offsets, t->shape[1], TILE);
  return t->shape[0] * ceil_div(t->shape[1], TILE);
}

int64_t query_items(const AttentionParams *p) {
  return p->q.shape[2] * tiles_per_head(&p->q, &p->cu_q);
}

int64_t key_items(const AttentionParams *p) {
  return p->k.shape[2] * tiles_per_head(&p->k, &p->cu_cmp);
}

// Only the range that belongs to `t` has a meaning.
static Tile find_item(const AttentionParams *p, const Tensor *t, const Tensor *offsets,
                      int64_t item) {
  const int64_t tiles = max64(tiles_per_head(t, offsets), 1),
                per_entry = ceil_div(t->shape[1], TILE);
  // Alternating between the two ends evens out the threads' shares of a causal triangle.
  const int64_t turn = item % tiles, number = turn % 2 ? tiles - 1 - turn / 2 : turn / 2;
  const PackedTile found = given(offsets)
                               ? packed_tile(offsets, t->shape[1], TILE, number)
                               : (PackedTile){number / per_entry, number % per_entry * TILE};
  const Sequence s = attention_sequence(p, found.sequence);
  return (Tile){s, found.sequence, item / tiles, tile_from(found.row, s.q_length),
                tile_from(found.row, s.k_length)};
}

Tile query_item(const AttentionParams *p, int64_t item) {
  return find_item(p, &p->q, &p->cu_q, item);
}

Tile key_item(const AttentionParams *p, int64_t item) {
  Tile tile = find_item(p, &p->k, &p->cu_cmp, item);
  tile.head *= p->q.shape[2] / p->k.shape[2];
  return tile;
}

void start_keys(const AttentionParams *p, Tile *tile) {
  tile->keys.end = visible_keys(p, &tile->s, tile->rows.begin).begin;
  next_keys(p, tile);
}

void next_keys(const AttentionParams *p, Tile *tile) {
  tile->keys = tile_from(tile->keys.end, visible_keys(p, &tile->s, tile->rows.end - 1).end);
}

float sink_of(const AttentionParams *p, int64_t head) {
  return given(&p->sinks) ? load_float(&p->sinks, head * p->sinks.stride[0]) : -INFINITY;
}

int64_t item_work(const AttentionParams *p, int64_t others) {
  return TILE * others * (p->q.shape[3] + p->v.shape[3]);
}

Rows query_rows(const Tensor *t, const Tile *tile) {
  const int64_t offset =
      offset_of(t, tile->s.batch, tile->s.q_start + tile->rows.begin, tile->head);
  return (Rows){.t = t, .offset = offset, .count = range_length(tile->rows)};
}

Rows key_rows(const AttentionParams *p, const Tensor *t, const Tile *tile) {
  const int64_t head = tile->head / (p->q.shape[2] / p->k.shape[2]);
  const int64_t count = range_length(tile->keys);
  if (given(&p->page_table)) return (Rows){t, offset_of(t, 0, 0, head), count, p, tile};
  const int64_t offset = offset_of(t, tile->s.batch, tile->s.k_start + tile->keys.begin, head);
  return (Rows){.t = t, .offset = offset, .count = count};
}

static int64_t row_offset(const Rows *rows, int64_t i) {
  const Tensor *t = rows->t;
  if (!rows->paged) return rows->offset + i * t->stride[1];
  const int64_t key = rows->tile->keys.begin + i;
  const int page = page_of(rows->paged, rows->tile->sequence, key / t->shape[1]);
  return rows->offset + offset_of(t, page, key % t->shape[1], 0);
}

void load_rows(Rows rows, float *to) {
  const Tensor *t = rows.t;
  fill_floats(to, TILE * row_pitch(t), 0);
  for (int64_t i = 0; i < rows.count; i++) {
    load_floats(t, row_offset(&rows, i), t->stride[3], t->shape[3], to + i * row_pitch(t));
  }
}

void load_columns(Rows rows, float *to) {
  const Tensor *t = rows.t;
  float line[MAX_HEAD_SIZE];
  if (rows.count < TILE) fill_floats(to, t->shape[3] * TILE, 0);
  for (int64_t i = 0; i < rows.count; i++) {
    load_floats(t, row_offset(&rows, i), t->stride[3], t->shape[3], line);
    for (int64_t d = 0; d < t->shape[3]; d++) to[d * TILE + i] = line[d];
  }
}

void store_rows(Rows rows, const float *from) {
  const Tensor *t = rows.t;
  for (int64_t i = 0; i < rows.count; i++) {
    store_floats(t, row_offset(&rows, i), t->stride[3], t->shape[3], from + i * row_pitch(t));
  }
}

void fill_tensor(const Tensor *t, float value) {
  const int64_t count = element_count(t);
  if (count > 0 && value == 0 && is_contiguous(t)) {
    memset(t->data, 0, (size_t)count * dtype_size(t->dtype));
    return;
  }
  for (int64_t i = 0; i < count; i++) store_float(t, element_offset(t, i), value);
}

// Four rows by 16 columns, summed in registers.
VECTORISED static void add_patch(float *c, Factor a, const float *b, int64_t pitch, int64_t inner) {
  float sums[4][16] = {{0}};
  for (int64_t l = 0; l < inner; l++) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
      add_scaled(sums[i], a.data[i * a.row_step + l * a.inner_step], b + l * pitch, 16);
    }
  }
  for (int i = 0; i < 4; i++) add_scaled(c + i * pitch, 1, sums[i], 16);
}

void add_product(float *c, Factor a, const float *b, int64_t pitch, int64_t rows, int64_t columns,
                 int64_t inner) {
  for (int64_t j = 0; j < columns; j += 16) {
    for (int64_t i = 0; i < rows; i += 4) {
      const Factor part = {a.data + i * a.row_step, a.row_step, a.inner_step};
      add_patch(c + i * pitch + j, part, b + j, pitch, inner);
    }
  }
}

void multiply_rows(const Tile *tile, const Tensor *t, const float *rows, const float *columns,
                   float *scores) {
  fill_floats(scores, TILE_AREA, 0);
  for (int64_t d = 0; d < t->shape[3]; d += TILE) {  // short sums round less
    add_product(scores, (Factor){rows + d, row_pitch(t), 1}, columns + d * TILE, TILE,
                range_length(tile->rows), range_length(tile->keys), min64(TILE, t->shape[3] - d));
  }
}

// In the next three, bias[0] belongs to keys.begin.
static void load_mask(const Tensor *mask, const Tile *tile, int row, Range keys, float *bias) {
  const int64_t step = mask->stride[3];
  const int64_t offset = offset_of(mask, tile->s.batch, tile->head, tile->s.q_start + row) +
                         (tile->s.k_start + keys.begin) * step;
  if (mask->dtype == BOOL) {
    const uint8_t *attends = (const uint8_t *)mask->data + offset;
    for (int64_t j = 0; j < range_length(keys); j++) bias[j] = attends[j * step] ? 0 : -INFINITY;
  } else if (given(mask)) {
    load_floats(mask, offset, step, range_length(keys), bias);
  } else {
    fill_floats(bias, range_length(keys), 0);
  }
}

static void add_alibi(const Tensor *slopes, const Tile *tile, int row, Range keys, float *bias) {
  const float slope = load_float(slopes, offset_of(slopes, tile->sequence, tile->head, 0));
  for (int key = keys.begin; key < keys.end; key++) {
    bias[key - keys.begin] -= slope * fabsf((float)(row + tile->s.shift - key));
  }
}

static void hide_absent_blocks(const AttentionParams *p, const Tile *tile, int row, Range keys,
                               float *bias) {
  const uint8_t *present =
      (const uint8_t *)p->pattern.data + offset_of(&p->pattern, tile->head, row / p->block, 0);
  for (int64_t column = keys.begin / p->block; column * p->block < keys.end; column++) {
    const int64_t begin = max64(column * p->block, keys.begin);
    const int64_t end = min64((column + 1) * p->block, keys.end);
    if (!present[column]) fill_floats(bias + (begin - keys.begin), end - begin, -INFINITY);
  }
}

bool load_bias(const AttentionParams *p, const Tile *tile, float *bias) {
  fill_floats(bias, TILE_AREA, -INFINITY);
  for (int row = tile->rows.begin; row < tile->rows.end; row++) {
    const Range visible = visible_keys(p, &tile->s, row);
    const Range keys = {(int)max64(visible.begin, tile->keys.begin),
                        (int)min64(visible.end, tile->keys.end)};
    if (range_length(keys) <= 0) continue;
    float *line = bias + (row - tile->rows.begin) * TILE + (keys.begin - tile->keys.begin);
    load_mask(&p->mask, tile, row, keys, line);
    if (given(&p->slopes)) add_alibi(&p->slopes, tile, row, keys, line);
    if (given(&p->pattern)) hide_absent_blocks(p, tile, row, keys, line);
  }
  for (int64_t i = 0; i < range_length(tile->rows) * TILE; i++) {
    if (bias[i] != -INFINITY) return true;
  }
  return false;
}

void finish_logits(const AttentionParams *p, const Tile *tile, float *scores, float *bias) {
  const float scale = (float)p->scale, cap = (float)p->softcap;
  const int64_t count = range_length(tile->rows) * TILE;
  if (cap == 0) {
    for (int64_t i = 0; i < count; i++) {
      scores[i] = bias[i] == -INFINITY ? -INFINITY : scale * scores[i] + bias[i];
    }
    return;
  }
  for (int64_t i = 0; i < count; i++) {
    const float ratio = bias[i] == -INFINITY ? 0 : tanhf(scale * scores[i] / cap);
    scores[i] = cap * ratio + bias[i];
    bias[i] = 1 - ratio * ratio;
  }
}

void apply_dropout(const AttentionParams *p, const Tile *tile, float *scores) {
  if (p->dropout_p == 0) return;
  const float gain = (float)(1 / (1 - p->dropout_p));
  const uint32_t threshold = dropout_threshold(p);
  const uint32_t of_rows = dropout_stream(p, tile->s.batch, (int)tile->head, false);
  const uint32_t of_keys = dropout_stream(p, tile->s.batch, (int)tile->head, true);
  const int row = tile->s.q_start + tile->rows.begin, key = tile->s.k_start + tile->keys.begin;
  uint32_t key_factors[TILE];
  for (int j = 0; j < TILE; j++) key_factors[j] = dropout_factor(of_keys, key + j);
  for (int i = 0; i < range_length(tile->rows); i++) {
    const uint32_t row_factor = dropout_factor(of_rows, row + i);
    for (int j = 0; j < TILE; j++) {
      scores[i * TILE + j] *= row_factor * key_factors[j] >= threshold ? gain : 0;
    }
  }
}
