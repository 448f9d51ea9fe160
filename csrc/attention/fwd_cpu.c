// The CPU's forward. A work item is a tile of queries, which walks its keys with an online softmax:
// each row keeps its largest logit so far, and sums that are relative to it.
#include "attention/cpu.h"
#include "core/threads.h"

typedef struct {
  float *q, *k, *v, *o, *scores, *bias;
  float row_max[TILE], sum[TILE];
} Buffers;

static int64_t buffer_floats(const AttentionParams *p) {
  return 2 * TILE * (row_pitch(&p->q) + row_pitch(&p->v) + TILE);
}

static Buffers divide_buffer(const AttentionParams *p, float *buffer) {
  Buffers b = {0};
  b.q = take(&buffer, TILE * row_pitch(&p->q));
  b.k = take(&buffer, TILE * row_pitch(&p->q));
  b.v = take(&buffer, TILE * row_pitch(&p->v));
  b.o = take(&buffer, TILE * row_pitch(&p->v));
  b.scores = take(&buffer, TILE_AREA);
  b.bias = take(&buffer, TILE_AREA);
  return b;
}

// Turns the logits into weights, and rescales the earlier sums to each row's new max.
VECTORISED static void update_softmax(Buffers *b, int64_t rows, int64_t pitch) {
  for (int64_t i = 0; i < rows; i++) {
    float *line = b->scores + i * TILE, max = b->row_max[i], sum = 0;
#pragma omp simd reduction(max : max)
    for (int64_t j = 0; j < TILE; j++) max = line[j] > max ? line[j] : max;
    const float origin = max == -INFINITY ? 0 : max, decay = vector_exp(b->row_max[i] - origin);
#pragma omp simd reduction(+ : sum)
    for (int64_t j = 0; j < TILE; j++) {
      line[j] = vector_exp(line[j] - origin);
      sum += line[j];
    }
    for (int64_t d = 0; d < pitch; d++) b->o[i * pitch + d] *= decay;
    b->sum[i] = b->sum[i] * decay + sum;
    b->row_max[i] = max;
  }
}

static void add_keys(const AttentionParams *p, const Tile *tile, Buffers *b) {
  const int64_t rows = range_length(tile->rows), pitch = row_pitch(&p->v);
  if (!load_bias(p, tile, b->bias)) return;
  load_columns(key_rows(p, &p->k, tile), b->k);
  multiply_rows(tile, &p->q, b->q, b->k, b->scores);
  finish_logits(p, tile, b->scores, b->bias);
  update_softmax(b, rows, pitch);
  apply_dropout(p, tile, b->scores);
  load_rows(key_rows(p, &p->v, tile), b->v);
  add_product(b->o, (Factor){b->scores, TILE, 1}, b->v, pitch, rows, pitch,
              range_length(tile->keys));
}

static void store_per_row(const Tensor *t, const Tile *tile, const float *from) {
  if (!given(t)) return;
  store_floats(t, query_rows(t, tile).offset, t->stride[1], range_length(tile->rows), from);
}

static void store_results(const AttentionParams *p, const Tile *tile, Buffers *b) {
  const int64_t rows = range_length(tile->rows), pitch = row_pitch(&p->v);
  float lse[TILE], correction[TILE];
  for (int64_t i = 0; i < rows; i++) {
    float *line = b->o + i * pitch;
    for (int64_t d = 0; d < pitch; d++) line[d] = b->sum[i] == 0 ? 0 : line[d] / b->sum[i];
    lse[i] = b->row_max[i] + logf(b->sum[i]);
    correction[i] = b->sum[i] == 0 ? 1 : expf(lse[i] - b->row_max[i]) / b->sum[i];
  }
  store_rows(query_rows(&p->o, tile), b->o);
  store_per_row(&p->lse, tile, lse);
  store_per_row(&p->lse_correction, tile, correction);
}

static void forward_items(const void *context, int64_t begin, int64_t end, float *buffer) {
  const AttentionParams *p = context;
  Buffers b = divide_buffer(p, buffer);
  for (int64_t item = begin; item < end; item++) {
    Tile tile = query_item(p, item);
    if (range_length(tile.rows) <= 0) continue;
    load_rows(query_rows(&p->q, &tile), b.q);
    fill_floats(b.o, TILE * row_pitch(&p->v), 0);
    const float sink = sink_of(p, tile.head);  // each row's first logit
    fill_floats(b.row_max, TILE, sink);
    fill_floats(b.sum, TILE, sink == -INFINITY ? 0 : 1);
    for (start_keys(p, &tile); range_length(tile.keys) > 0; next_keys(p, &tile)) {
      add_keys(p, &tile, &b);
    }
    store_results(p, &tile, &b);
  }
}

Status attention_fwd_cpu(const AttentionParams *p) {
  if (given(&p->cu_q)) {  // for the rows past the last offset
    fill_tensor(&p->o, 0);
    fill_tensor(&p->lse_correction, 1);
    fill_tensor(&p->lse, -INFINITY);
  }
  return parallel_for(query_items(p), item_work(p, p->keys), buffer_floats(p), forward_items, p);
}
