// The CPU's backward. With P = exp(logit - lse) and delta = dout.o - dlse for each row,
//
//   dlogit = P * (dropout(dout v^T) - delta),   dS = scale * cap' * dlogit,
//   dq = dS k,   dk = dS^T q,   dv = dropout(P)^T dout,   dmask = dlogit,
//
// and a sink is a logit whose v is 0. There is a pass for the rows' statistics, one for dq, one for
// dk and dv, one for dmask and one for dsinks. Each recomputes its tiles, so that no two threads
// add to one output.
#include <stdlib.h>

#include "attention/cpu.h"
#include "core/threads.h"

typedef struct {
  float lse, correction, delta;
} RowStatistics;

typedef struct {
  const AttentionParams *p;
  RowStatistics *statistics;  // [B, HQ, TQ]
} Backward;

typedef struct {
  float *q, *k, *dout, *v;  // k and v hold columns
  float *k_rows, *dq_or_dk, *o_or_dv;
  float *weights, *dscores, *bias;
} Buffers;

static int64_t buffer_floats(const AttentionParams *p) {
  return TILE * (4 * row_pitch(&p->q) + 3 * row_pitch(&p->v) + 3 * TILE);
}

static Buffers divide_buffer(const AttentionParams *p, float *buffer) {
  const int64_t like_q = TILE * row_pitch(&p->q), like_v = TILE * row_pitch(&p->v);
  Buffers b;
  b.q = take(&buffer, like_q), b.k = take(&buffer, like_q);
  b.k_rows = take(&buffer, like_q), b.dq_or_dk = take(&buffer, like_q);
  b.dout = take(&buffer, like_v), b.v = take(&buffer, like_v), b.o_or_dv = take(&buffer, like_v);
  b.weights = take(&buffer, TILE_AREA), b.dscores = take(&buffer, TILE_AREA);
  b.bias = take(&buffer, TILE_AREA);
  return b;
}

static RowStatistics *row_statistics(const Backward *job, const Tile *tile) {
  const int64_t *q = job->p->q.shape;
  return job->statistics + (tile->s.batch * q[2] + tile->head) * q[1] + tile->s.q_start +
         tile->rows.begin;
}

VECTORISED static void exponentiate(const RowStatistics *statistics, int64_t rows, float *logits) {
  for (int64_t i = 0; i < rows; i++) {
    const RowStatistics row = statistics[i];
    float *line = logits + i * TILE;
    for (int64_t j = 0; j < TILE; j++) line[j] = row.correction * vector_exp(line[j] - row.lse);
  }
}

// Leaves P in b->weights. Returns false instead if the tile is hidden.
static bool find_weights(const Backward *job, const Tile *tile, const Buffers *b) {
  const AttentionParams *p = job->p;
  if (!load_bias(p, tile, b->bias)) return false;
  load_rows(query_rows(&p->q, tile), b->q);
  load_columns(key_rows(p, &p->k, tile), b->k);
  multiply_rows(tile, &p->q, b->q, b->k, b->weights);
  finish_logits(p, tile, b->weights, b->bias);
  exponentiate(row_statistics(job, tile), range_length(tile->rows), b->weights);
  return true;
}

// Follows find_weights. Leaves dlogit in b->dscores and the rows of dout in b->dout.
static void find_dlogits(const Backward *job, const Tile *tile, const Buffers *b) {
  const AttentionParams *p = job->p;
  const RowStatistics *statistics = row_statistics(job, tile);
  load_rows(query_rows(&p->dout, tile), b->dout);
  load_columns(key_rows(p, &p->v, tile), b->v);
  multiply_rows(tile, &p->v, b->dout, b->v, b->dscores);
  apply_dropout(p, tile, b->dscores);
  for (int64_t i = 0; i < range_length(tile->rows); i++) {
    const float delta = statistics[i].delta, *weights = b->weights + i * TILE;
    float *line = b->dscores + i * TILE;
    for (int64_t j = 0; j < TILE; j++) line[j] = weights[j] * (line[j] - delta);
  }
}

// The same, with dS in b->dscores.
static void find_dscores(const Backward *job, const Tile *tile, const Buffers *b) {
  const float scale = (float)job->p->scale;
  const bool capped = job->p->softcap > 0;
  find_dlogits(job, tile, b);
  for (int64_t i = 0; i < range_length(tile->rows) * TILE; i++) {
    b->dscores[i] *= capped ? scale * b->bias[i] : scale;
  }
}

// Leaves `to` as it is if `t` is absent.
static void load_per_row(const Tensor *t, const Tile *tile, float *to) {
  if (!given(t)) return;
  load_floats(t, query_rows(t, tile).offset, t->stride[1], range_length(tile->rows), to);
}

static void find_row_statistics(const Backward *job, int64_t item, const Buffers *b) {
  const AttentionParams *p = job->p;
  const Tile tile = query_item(p, item);
  const int64_t rows = range_length(tile.rows), pitch = row_pitch(&p->v);
  if (rows <= 0) return;
  float lse[TILE] = {0}, correction[TILE], gate[TILE], dlse[TILE] = {0}, dots[TILE] = {0};
  fill_floats(correction, TILE, 1);
  fill_floats(gate, TILE, 1);
  load_per_row(&p->gate, &tile, gate);
  load_per_row(&p->lse, &tile, lse);
  load_per_row(&p->lse_correction, &tile, correction);
  load_per_row(&p->dlse, &tile, dlse);
  load_per_row(&p->delta, &tile, dots);
  if (!given(&p->delta)) {
    load_rows(query_rows(&p->dout, &tile), b->dout);
    load_rows(query_rows(&p->o, &tile), b->o_or_dv);
    for (int64_t i = 0; i < rows; i++)
      dots[i] = dot(b->dout + i * pitch, b->o_or_dv + i * pitch, pitch);
  }
  RowStatistics *statistics = row_statistics(job, &tile);
  for (int64_t i = 0; i < rows; i++) {
    const RowStatistics row = {lse[i], gate[i] * correction[i], dots[i] - dlse[i]};
    statistics[i] = lse[i] == -INFINITY ? (RowStatistics){0} : row;
  }
}

static void find_dq(const Backward *job, int64_t item, const Buffers *b) {
  const AttentionParams *p = job->p;
  Tile tile = query_item(p, item);
  const int64_t rows = range_length(tile.rows), pitch = row_pitch(&p->q);
  if (rows <= 0) return;
  fill_floats(b->dq_or_dk, TILE * pitch, 0);
  if (p->accumulate) load_rows(query_rows(&p->dq, &tile), b->dq_or_dk);
  for (start_keys(p, &tile); range_length(tile.keys) > 0; next_keys(p, &tile)) {
    if (!find_weights(job, &tile, b)) continue;
    find_dscores(job, &tile, b);
    load_rows(key_rows(p, &p->k, &tile), b->k_rows);
    add_product(b->dq_or_dk, (Factor){b->dscores, TILE, 1}, b->k_rows, pitch, rows, pitch,
                range_length(tile.keys));
  }
  store_rows(query_rows(&p->dq, &tile), b->dq_or_dk);
}

static void add_queries(const Backward *job, const Tile *tile, const Buffers *b) {
  const AttentionParams *p = job->p;
  const int64_t rows = range_length(tile->rows), keys = range_length(tile->keys);
  const int64_t k_pitch = row_pitch(&p->k), v_pitch = row_pitch(&p->v);
  if (!find_weights(job, tile, b)) return;
  if (given(&p->dk)) {
    find_dscores(job, tile, b);
    add_product(b->dq_or_dk, (Factor){b->dscores, 1, TILE}, b->q, k_pitch, keys, k_pitch, rows);
  } else {
    load_rows(query_rows(&p->dout, tile), b->dout);
  }
  if (given(&p->dv)) {
    apply_dropout(p, tile, b->weights);
    add_product(b->o_or_dv, (Factor){b->weights, 1, TILE}, b->dout, v_pitch, keys, v_pitch, rows);
  }
}

static void find_dk_and_dv(const Backward *job, int64_t item, const Buffers *b) {
  const AttentionParams *p = job->p;
  const Tile keys = key_item(p, item);
  if (range_length(keys.keys) <= 0) return;
  const int first = visible_queries(p, &keys.s, keys.keys.begin).begin;
  const int end = visible_queries(p, &keys.s, keys.keys.end - 1).end;
  fill_floats(b->dq_or_dk, TILE * row_pitch(&p->k), 0);
  fill_floats(b->o_or_dv, TILE * row_pitch(&p->v), 0);
  if (p->accumulate && given(&p->dk)) load_rows(key_rows(p, &p->dk, &keys), b->dq_or_dk);
  if (p->accumulate && given(&p->dv)) load_rows(key_rows(p, &p->dv, &keys), b->o_or_dv);
  for (Tile tile = keys; tile.head < keys.head + p->q.shape[2] / p->k.shape[2]; tile.head++) {
    for (int64_t row = first; row < end; row += TILE) {
      tile.rows = tile_from(row, end);
      add_queries(job, &tile, b);
    }
  }
  if (given(&p->dk)) store_rows(key_rows(p, &p->dk, &keys), b->dq_or_dk);
  if (given(&p->dv)) store_rows(key_rows(p, &p->dv, &keys), b->o_or_dv);
}

// The number of tiles along dimension `d` of a [B, HQ, TQ, TK] shape.
static int64_t tiles_along(const int64_t *shape, int d) {
  return d < 2 ? shape[d] : ceil_div(shape[d], TILE);
}

static int64_t mask_items(const AttentionParams *p) {
  int64_t count = 1;
  for (int d = 0; d < 4; d++) count *= tiles_along(p->mask.shape, d);
  return count;
}

// Adds dlogit for the scores that start at at[] = {batch entry, head, row of q, row of k}, which
// may lie in several sequences, to the sums of a tile of the mask.
static void add_dlogits(const Backward *job, const int64_t *at, const Buffers *b, double *sums) {
  const AttentionParams *p = job->p;
  const int64_t row_step = p->dmask.shape[2] == 1 ? 0 : TILE, key_step = p->dmask.shape[3] != 1;
  const bool packed = given(&p->cu_q);
  const int64_t first = packed ? sequence_of_row(&p->cu_q, at[2], p->q.shape[1]) : at[0];
  for (int64_t n = first; n < (packed ? attention_sequences(p) : first + 1); n++) {
    const Sequence s = attention_sequence(p, n);
    const int64_t row = at[2] - s.q_start, key = at[3] - s.k_start;
    if (row <= -TILE) break;
    const Tile tile = {s, n, at[1], tile_from(row, s.q_length), tile_from(key, s.k_length)};
    if (range_length(tile.rows) <= 0 || range_length(tile.keys) <= 0) continue;
    if (!find_weights(job, &tile, b)) continue;
    find_dlogits(job, &tile, b);
    double *to = sums + (tile.rows.begin - row) * row_step + (tile.keys.begin - key) * key_step;
    for (int64_t i = 0; i < range_length(tile.rows); i++) {
      for (int64_t j = 0; j < range_length(tile.keys); j++) {
        to[i * row_step + j * key_step] += b->dscores[i * TILE + j];
      }
    }
  }
}

// An item is a tile of the mask. It sums the tiles of scores that it is broadcast to.
static void find_dmask(const Backward *job, int64_t item, const Buffers *b) {
  const AttentionParams *p = job->p;
  const int64_t scores[] = {p->q.shape[0], p->q.shape[2], p->q.shape[1], p->k.shape[1]};
  const int64_t *shape = p->dmask.shape, *stride = p->dmask.stride;
  int64_t own[4], copies[4], count = 1;
  for (int d = 3; d >= 0; d--) {
    own[d] = item % tiles_along(shape, d);
    item /= tiles_along(shape, d);
    copies[d] = shape[d] == 1 ? tiles_along(scores, d) : 1;
    count *= copies[d];
  }
  // One entry may collect every score's gradient, which is too long a sum for fp32.
  double sums[TILE_AREA] = {0};
  for (int64_t copy = 0; copy < count; copy++) {
    int64_t at[4], rest = copy;
    for (int d = 3; d >= 0; rest /= copies[d--]) at[d] = own[d] + rest % copies[d];
    at[2] *= TILE, at[3] *= TILE;
    add_dlogits(job, at, b, sums);
  }
  const int64_t corner =
      offset_of(&p->dmask, own[0], own[1], own[2] * TILE) + own[3] * TILE * stride[3];
  const int64_t keys = min64(TILE, shape[3] - own[3] * TILE);
  for (int64_t i = 0; i < min64(TILE, shape[2] - own[2] * TILE); i++) {
    float line[TILE];
    for (int64_t j = 0; j < keys; j++) line[j] = (float)sums[i * TILE + j];
    store_floats(&p->dmask, corner + i * stride[2], stride[3], keys, line);
  }
}

static void find_dsink(const Backward *job, int64_t head, const Buffers *b) {
  (void)b;
  const AttentionParams *p = job->p;
  const float sink = sink_of(p, head);
  double sum = 0;
  for (int64_t n = 0; n < attention_sequences(p); n++) {
    const Tile sequence = {.s = attention_sequence(p, n), .head = head};
    const RowStatistics *rows = row_statistics(job, &sequence);
    for (int i = 0; i < sequence.s.q_length; i++) {
      sum -= rows[i].correction * expf(sink - rows[i].lse) * rows[i].delta;
    }
  }
  store_float(&p->dsinks, head * p->dsinks.stride[0], (float)sum);
}

typedef struct {
  const Backward *job;
  void (*handle)(const Backward *job, int64_t item, const Buffers *b);
} Pass;

static void handle_items(const void *context, int64_t begin, int64_t end, float *buffer) {
  const Pass *pass = context;
  const Buffers b = divide_buffer(pass->job->p, buffer);
  for (int64_t item = begin; item < end; item++) pass->handle(pass->job, item, &b);
}

static Status run_pass(Pass pass, int64_t items, int64_t others) {
  const AttentionParams *p = pass.job->p;
  return parallel_for(items, item_work(p, others), buffer_floats(p), handle_items, &pass);
}

static Status run_passes(const Backward *job) {
  const AttentionParams *p = job->p;
  TRY(run_pass((Pass){job, find_row_statistics}, query_items(p), 1));
  if (given(&p->dq)) TRY(run_pass((Pass){job, find_dq}, query_items(p), p->k.shape[1]));
  if (given(&p->dk) || given(&p->dv)) {
    TRY(run_pass((Pass){job, find_dk_and_dv}, key_items(p), p->q.shape[1]));
  }
  if (given(&p->dsinks)) TRY(run_pass((Pass){job, find_dsink}, p->q.shape[2], 1));
  return given(&p->dmask) ? run_pass((Pass){job, find_dmask}, mask_items(p), TILE) : OK;
}

Status attention_bwd_cpu(const AttentionParams *p) {
  // For the rows past the last offset, and the keys past their sequence's length.
  if (given(&p->cu_q) && !p->accumulate) fill_tensor(&p->dq, 0);
  if ((given(&p->cu_q) || given(&p->key_lengths)) && !p->accumulate) {
    fill_tensor(&p->dk, 0);
    fill_tensor(&p->dv, 0);
  }
  const int64_t rows = p->q.shape[0] * p->q.shape[1] * p->q.shape[2];
  const Backward job = {p, malloc((size_t)rows * sizeof(RowStatistics))};
  if (!job.statistics) return fail(NO_MEMORY, "no memory for attention's row statistics");
  const Status status = run_passes(&job);
  free(job.statistics);
  return status;
}
