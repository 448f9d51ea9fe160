// Selection on the CPU. Forward and dq take one (token, KV head) at a time. dk and dv take one
// block of keys at a time and visit its queries in order, so no result depends on the thread count.
#include "core/floats.h"
#include "core/threads.h"
#include "nsa/nsa.h"

// A thread's working memory.
typedef struct {
  int64_t group, k_width, v_width;
  float *k, *v, *dk, *dv;    // of one block
  float *q, *dout, *sums;    // of one group; `sums` holds o or dq
  float *row_max, *row_sum;  // of each head of the group; backward keeps delta in `row_sum`
  float *scores, *row_buffer;
} Work;

typedef struct {
  int64_t batch, row, head;  // a KV head
} Query;

static int64_t work_floats(const SelectParams *p) {
  return (4 * p->block + 4 * (int64_t)group_size(&p->q, &p->k) + 2) * NSA_MAX_HEAD_SIZE;
}

static Work lay_out(const SelectParams *p, float *buffer) {
  Work w = {.group = group_size(&p->q, &p->k), .k_width = p->k.shape[3], .v_width = p->v.shape[3]};
  const int64_t block = p->block * NSA_MAX_HEAD_SIZE, group = w.group * NSA_MAX_HEAD_SIZE;
  w.k = buffer, w.v = w.k + block, w.dk = w.v + block, w.dv = w.dk + block;
  w.q = w.dv + block, w.dout = w.q + group, w.sums = w.dout + group;
  w.row_max = w.sums + group, w.row_sum = w.row_max + w.group;
  w.scores = w.row_max + group, w.row_buffer = w.scores + NSA_MAX_HEAD_SIZE;
  return w;
}

static Query query_number(const SelectParams *p, int64_t number) {
  const int64_t heads = p->k.shape[2], rows = p->q.shape[1];
  return (Query){number / heads / rows, number / heads % rows, number % heads};
}

static int64_t head_offset(const Tensor *t, Query query, const Work *w, int64_t g) {
  return offset_of(t, query.batch, query.row, query.head * w->group + g);
}

static void load_row(const Tensor *t, int64_t offset, float *to) {
  load_floats(t, offset, t->stride[3], t->shape[3], to);
}

static void store_row(const Tensor *t, int64_t offset, const float *from) {
  if (given(t)) store_floats(t, offset, t->stride[3], t->shape[3], from);
}

static float gate_of(const Branch *branch, Query query, const Work *w, int64_t g) {
  const Tensor *gate = &branch->gate;
  return given(gate) ? load_float(gate, head_offset(gate, query, w, g)) : 1;
}

static void load_group(const Tensor *t, Query query, const Work *w, float *to) {
  for (int64_t g = 0; g < w->group; g++)
    load_row(t, head_offset(t, query, w, g), to + g * t->shape[3]);
}

static void load_keys(const SelectParams *p, Query query, int64_t first, int64_t count, Work *w) {
  for (int64_t j = 0; j < count; j++) {
    load_row(&p->k, offset_of(&p->k, query.batch, first + j, query.head), w->k + j * w->k_width);
    load_row(&p->v, offset_of(&p->v, query.batch, first + j, query.head), w->v + j * w->v_width);
  }
}

// Loads a slot's visible keys and values, and returns their number.
static int64_t load_slot(const SelectParams *p, Query query, QueryPosition place, int64_t slot,
                         Work *w) {
  const int start = slot_start(p, query.batch, query.row, query.head, slot, place.position);
  const int64_t count = start < 0 ? 0 : min64(p->block, place.position + 1 - start);
  load_keys(p, query, place.first_key + start, count, w);
  return count;
}

// One step of the running softmax of head g.
VECTORISED static void attend(Work *w, int64_t g, int64_t count, float scale) {
  float max = w->row_max[g], *sum = w->sums + g * w->v_width;
  for (int64_t j = 0; j < count; j++) {
    w->scores[j] = scale * dot(w->q + g * w->k_width, w->k + j * w->k_width, w->k_width);
    max = w->scores[j] > max ? w->scores[j] : max;
  }
  const float decay = vector_exp(w->row_max[g] - max);
  for (int64_t j = 0; j < count; j++) w->scores[j] = vector_exp(w->scores[j] - max);
  float total = 0;
  fill_floats(w->row_buffer, w->v_width, 0);
  for (int64_t j = 0; j < count; j++) {
    total += w->scores[j];
    add_scaled(w->row_buffer, w->scores[j], w->v + j * w->v_width, w->v_width);
  }
  for (int64_t i = 0; i < w->v_width; i++) sum[i] = sum[i] * decay + w->row_buffer[i];
  w->row_max[g] = max;
  w->row_sum[g] = w->row_sum[g] * decay + total;
}

static void write_head(const SelectParams *p, Query query, Work *w, int64_t g) {
  float *o = w->sums + g * w->v_width;
  const float total = w->row_sum[g];
  store_row(&p->lse, head_offset(&p->lse, query, w, g), (float[]){w->row_max[g], total});
  scale_floats(o, w->v_width, total == 0 ? 0 : 1 / total);
  store_row(&p->branches[0].o, head_offset(&p->branches[0].o, query, w, g), o);
  if (!is_padding(&p->cu_q, query.row, p->q.shape[1])) {
    scale_floats(o, w->v_width, gate_of(&p->branches[0], query, w, g));
    for (const Branch *branch = p->branches + 1; branch < p->branches + BRANCHES; branch++) {
      if (!given(&branch->o)) continue;
      load_row(&branch->o, head_offset(&branch->o, query, w, g), w->row_buffer);
      add_scaled(o, gate_of(branch, query, w, g), w->row_buffer, w->v_width);
    }
  }
  store_row(&p->out, head_offset(&p->out, query, w, g), o);
}

static void forward_range(const void *context, int64_t begin, int64_t end, float *buffer) {
  const SelectParams *p = context;
  Work w = lay_out(p, buffer);
  for (int64_t number = begin; number < end; number++) {
    const Query query = query_number(p, number);
    const QueryPosition place = query_position(p, query.row);
    load_group(&p->q, query, &w, w.q);
    fill_floats(w.sums, w.group * w.v_width, 0);
    fill_floats(w.row_max, w.group, -FLT_MAX);
    fill_floats(w.row_sum, w.group, 0);
    for (int64_t slot = 0; slot < p->indices.shape[3]; slot++) {
      const int64_t count = load_slot(p, query, place, slot, &w);
      for (int64_t g = 0; g < w.group && count > 0; g++) attend(&w, g, count, (float)p->scale);
    }
    for (int64_t g = 0; g < w.group; g++) write_head(p, query, &w, g);
  }
}

// Loads q, dout * gate / row sum, the row max, and delta: that dout times o, less dlse / row sum.
static void load_for_backward(const SelectParams *p, Query query, Work *w) {
  const Branch *own = &p->branches[0];
  load_group(&p->q, query, w, w->q);
  load_group(&p->dout, query, w, w->dout);
  for (int64_t g = 0; g < w->group; g++) {
    float *dout = w->dout + g * w->v_width;
    float lse[2];
    load_row(&p->lse, head_offset(&p->lse, query, w, g), lse);
    scale_floats(dout, w->v_width, gate_of(own, query, w, g) / lse[1]);
    load_row(&own->o, head_offset(&own->o, query, w, g), w->row_buffer);
    w->row_sum[g] = dot(dout, w->row_buffer, w->v_width);
    if (given(&own->dlse))
      w->row_sum[g] -= load_float(&own->dlse, head_offset(&own->dlse, query, w, g)) / lse[1];
    w->row_max[g] = lse[0];
  }
}

// Adds one selection to dq, or else to dk and dv.
VECTORISED static void differentiate(Work *w, int64_t count, float scale, bool for_queries) {
  for (int64_t g = 0; g < w->group; g++) {
    const float *q = w->q + g * w->k_width, *dout = w->dout + g * w->v_width;
    for (int64_t j = 0; j < count; j++)
      w->scores[j] = scale * dot(q, w->k + j * w->k_width, w->k_width) - w->row_max[g];
    for (int64_t j = 0; j < count; j++) w->scores[j] = vector_exp(w->scores[j]);
    for (int64_t j = 0; j < count; j++) {
      const float dp = dot(dout, w->v + j * w->v_width, w->v_width);
      const float ds = scale * w->scores[j] * (dp - w->row_sum[g]);
      if (for_queries) {
        add_scaled(w->sums + g * w->k_width, ds, w->k + j * w->k_width, w->k_width);
      } else {
        add_scaled(w->dk + j * w->k_width, ds, q, w->k_width);
        add_scaled(w->dv + j * w->v_width, w->scores[j], dout, w->v_width);
      }
    }
  }
}

static void write_branch_gradients(const SelectParams *p, Query query, Work *w, int64_t g) {
  const bool padding = is_padding(&p->cu_q, query.row, p->q.shape[1]);
  for (const Branch *branch = p->branches; branch < p->branches + BRANCHES; branch++) {
    load_row(&p->dout, head_offset(&p->dout, query, w, g), w->dout);
    if (given(&branch->o))
      load_row(&branch->o, head_offset(&branch->o, query, w, g), w->row_buffer);
    if (given(&branch->d_gate)) {
      store_float(&branch->d_gate, head_offset(&branch->d_gate, query, w, g),
                  padding ? 0 : dot(w->dout, w->row_buffer, w->v_width));
    }
    if (branch == p->branches || !given(&branch->delta)) continue;
    if (given(&branch->d_o)) {
      const int64_t row = head_offset(&branch->d_o, query, w, g);
      scale_floats(w->dout, w->v_width, gate_of(branch, query, w, g));
      if (padding) fill_floats(w->dout, w->v_width, 0);
      store_row(&branch->d_o, row, w->dout);
      load_row(&branch->d_o, row, w->dout);  // as rounded
    }
    store_float(&branch->delta, head_offset(&branch->delta, query, w, g),
                dot(w->dout, w->row_buffer, w->v_width));
  }
}

static void query_gradient_range(const void *context, int64_t begin, int64_t end, float *buffer) {
  const SelectParams *p = context;
  Work w = lay_out(p, buffer);
  for (int64_t number = begin; number < end; number++) {
    const Query query = query_number(p, number);
    for (int64_t g = 0; g < w.group; g++) write_branch_gradients(p, query, &w, g);
    if (!given(&p->dq)) continue;
    const QueryPosition place = query_position(p, query.row);
    load_for_backward(p, query, &w);
    fill_floats(w.sums, w.group * w.k_width, 0);
    for (int64_t slot = 0; slot < p->indices.shape[3]; slot++)
      differentiate(&w, load_slot(p, query, place, slot, &w), (float)p->scale, true);
    for (int64_t g = 0; g < w.group; g++)
      store_row(&p->dq, head_offset(&p->dq, query, &w, g), w.sums + g * w.k_width);
  }
}

// The indices inverted: for each block of keys, the query rows that chose it, in rising order.
typedef struct {
  const SelectParams *p;
  int64_t blocks;   // of each KV head
  int64_t *starts;  // of each block's list in `rows`, and the end of the last
  int32_t *rows;
} Lists;

// Counts each block's selections in `starts`, or else prepends each to its list.
static void visit_selections(const Lists *lists, bool place_them) {
  const SelectParams *p = lists->p;
  for (int64_t number = p->q.shape[0] * p->q.shape[1] * p->k.shape[2] - 1; number >= 0; number--) {
    const Query query = query_number(p, number);
    const QueryPosition place = query_position(p, query.row);
    int64_t *starts = lists->starts + (query.batch * p->k.shape[2] + query.head) * lists->blocks +
                      place.first_key / p->block + place.sequence;
    for (int64_t slot = 0; slot < p->indices.shape[3]; slot++) {
      const int start = slot_start(p, query.batch, query.row, query.head, slot, place.position);
      if (start < 0) continue;
      if (place_them) {
        lists->rows[--starts[start / p->block]] = (int32_t)query.row;
      } else {
        starts[start / p->block]++;
      }
    }
  }
}

static Status invert_indices(Lists *lists, int64_t count, const Call *call) {
  TRY(scratch(call, (count + 1) * 8, (void **)&lists->starts));
  memset(lists->starts, 0, (size_t)(count + 1) * 8);
  visit_selections(lists, false);
  for (int64_t i = 0; i < count; i++) lists->starts[i + 1] += lists->starts[i];
  TRY(scratch(call, lists->starts[count] * 4, (void **)&lists->rows));
  visit_selections(lists, true);
  return OK;
}

static void write_key_gradients(const Lists *lists, int64_t list, Work *w) {
  const SelectParams *p = lists->p;
  const int64_t heads = p->k.shape[2], batch_head = list / lists->blocks;
  const RowTile keys = find_rows(&p->cu_k, p->k.shape[1], p->block, list % lists->blocks);
  Query query = {batch_head / heads, 0, batch_head % heads};
  load_keys(p, query, keys.first, keys.count, w);
  fill_floats(w->dk, keys.count * w->k_width, 0);
  fill_floats(w->dv, keys.count * w->v_width, 0);
  for (int64_t entry = lists->starts[list]; entry < lists->starts[list + 1]; entry++) {
    query.row = lists->rows[entry];
    const QueryPosition place = query_position(p, query.row);
    load_for_backward(p, query, w);
    differentiate(w, min64(keys.count, place.first_key + place.position + 1 - keys.first),
                  (float)p->scale, false);
  }
  for (int64_t j = 0; j < keys.count; j++) {
    const int64_t key = keys.first + j;
    store_row(&p->dk, offset_of(&p->dk, query.batch, key, query.head), w->dk + j * w->k_width);
    store_row(&p->dv, offset_of(&p->dv, query.batch, key, query.head), w->dv + j * w->v_width);
  }
}

static void key_gradient_range(const void *context, int64_t begin, int64_t end, float *buffer) {
  const Lists *lists = context;
  const int64_t blocks = lists->blocks;
  Work w = lay_out(lists->p, buffer);
  for (int64_t number = begin; number < end; number++) {
    // Early blocks have the most queries, so they alternate with late ones.
    const int64_t turn = number % blocks, block = turn % 2 ? blocks - 1 - turn / 2 : turn / 2;
    write_key_gradients(lists, number - turn + block, &w);
  }
}

static int64_t work_per_query(const SelectParams *p) {
  return (p->indices.shape[3] * p->block + 1) * group_size(&p->q, &p->k) *
         (p->k.shape[3] + p->v.shape[3]);
}

static Status for_each_query(const SelectParams *p, RangeBody body) {
  return parallel_for(p->q.shape[0] * p->q.shape[1] * p->k.shape[2], work_per_query(p),
                      work_floats(p), body, p);
}

Status select_fwd_cpu(const SelectParams *p) { return for_each_query(p, forward_range); }

static void zero(const Tensor *t) {
  if (element_count(t) > 0) memset(t->data, 0, (size_t)(element_count(t) * dtype_size(t->dtype)));
}

Status select_bwd_cpu(const SelectParams *p, const Call *call) {
  TRY(for_each_query(p, query_gradient_range));
  if (!given(&p->dk) && !given(&p->dv)) return OK;
  if (given(&p->cu_k)) zero(&p->dk), zero(&p->dv);  // for the rows past the last offset
  Lists lists = {p, tile_count(&p->cu_k, p->k.shape[1], p->block)};
  const int64_t count = p->k.shape[0] * p->k.shape[2] * lists.blocks;
  TRY(invert_indices(&lists, count, call));
  return parallel_for(count, work_per_query(p) * p->block, work_floats(p), key_gradient_range,
                      &lists);
}
