// The indexer's loss on the CPU, for a batch of queries (one token and KV head each) at a time.
// A pass by query keeps their dz. A pass by key then visits them in order, so dk does not depend on
// the thread count.
#include "core/floats.h"
#include "core/threads.h"
#include "nsa/index_loss.h"

#define BATCH_FLOATS (1 << 22)  // of dz

typedef struct {
  const SelectParams *attention;
  const Indexer *indexer;
  int64_t slots;
  int64_t first, count;  // of the queries in hand
  float *dz;             // [count, slots, block]
} Batch;

typedef struct {
  int64_t batch, row, head;
  QueryPosition place;
  float *dz;
} Query;

static Query query_of(const Batch *b, int64_t index) {
  const SelectParams *p = b->attention;
  const int64_t heads = p->k.shape[2], rows = p->q.shape[1], number = b->first + index;
  const int64_t row = number / heads % rows;
  return (Query){number / heads / rows, row, number % heads, query_position(p, row),
                 b->dz + index * b->slots * p->block};
}

// The rows of k that a query sees in a slot.
static Span keys_of(const Batch *b, const Query *query, int64_t slot) {
  const SelectParams *p = b->attention;
  const int position = query->place.position;
  const int64_t start = given(&p->indices)
                            ? slot_start(p, query->batch, query->row, query->head, slot, position)
                            : slot * p->block;
  return (Span){query->place.first_key + start,
                start < 0 ? 0 : clamp64(position + 1 - start, 0, p->block)};
}

// A single head has a stride of 0, and so serves every KV head.
static void load_row(const Tensor *t, int64_t batch, int64_t row, int64_t head, float *to) {
  load_floats(t, offset_of(t, batch, row, head), t->stride[3], t->shape[3], to);
}

// Leaves ln r in the query's dz.
VECTORISED static void find_log_probabilities(const Batch *b, const Query *query, float *buffer) {
  const Indexer *x = b->indexer;
  const int64_t block = b->attention->block;
  float *q = buffer, *k = q + NSA_MAX_HEAD_SIZE, max = -FLT_MAX;
  load_row(&x->q, query->batch, query->row, query->head, q);
  fill_floats(query->dz, b->slots * block, -INFINITY);
  for (int64_t slot = 0; slot < b->slots; slot++) {
    const Span keys = keys_of(b, query, slot);
    for (int64_t j = 0; j < keys.length; j++) {
      load_row(&x->k, query->batch, keys.start + j, query->head, k);
      const float z = query->dz[slot * block + j] = (float)x->scale * dot(q, k, x->k.shape[3]);
      max = z > max ? z : max;
    }
  }
  double sum = 0;
  for (int64_t i = 0; i < b->slots * block; i++) sum += vector_exp(query->dz[i] - max);
  const float log_sum = (float)log(sum);
  for (int64_t i = 0; i < b->slots * block; i++) query->dz[i] = query->dz[i] - max - log_sum;
}

// Turns ln r into dz, and writes the query's divergence and dq.
VECTORISED static void compare_with_target(const Batch *b, const Query *query, int64_t number,
                                           float *buffer) {
  const SelectParams *p = b->attention;
  const Indexer *x = b->indexer;
  const int64_t group = group_size(&p->q, &p->k), width = p->k.shape[3];
  float *k = buffer, *dq = k + NSA_MAX_HEAD_SIZE, *lse = dq + NSA_MAX_HEAD_SIZE, *q = lse + group;
  for (int64_t g = 0, head = query->head * group; g < group; g++, head++) {
    load_row(&p->q, query->batch, query->row, head, q + g * width);
    lse[g] = load_float(&x->target_lse, offset_of(&x->target_lse, query->batch, query->row, head));
  }
  fill_floats(dq, x->q.shape[3], 0);
  double divergence = 0;
  for (int64_t slot = 0; slot < b->slots; slot++) {
    const Span keys = keys_of(b, query, slot);
    float *dz = query->dz + slot * p->block;
    for (int64_t j = 0; j < keys.length; j++) {
      load_row(&p->k, query->batch, keys.start + j, query->head, k);
      float a = 0;
      for (int64_t g = 0; g < group; g++)
        a += vector_exp((float)p->scale * dot(q + g * width, k, width) - lse[g]);
      a = a > (float)group ? 1 : a / (float)group;
      const float r = vector_exp(dz[j]);
      divergence += (a == 0 ? 0 : a * (logf(a) - dz[j])) + (r - a);
      dz[j] = (float)x->scale * (r - a);
      if (!given(&x->dq)) continue;
      load_row(&x->k, query->batch, keys.start + j, query->head, k);
      add_scaled(dq, dz[j], k, x->k.shape[3]);
    }
  }
  store_float(&x->divergence, number, (float)divergence);
  if (given(&x->dq)) store_floats(&x->dq, number * x->q.shape[3], 1, x->q.shape[3], dq);
}

static void query_range(const void *context, int64_t begin, int64_t end, float *buffer) {
  const Batch *b = context;
  for (int64_t index = begin; index < end; index++) {
    const Query query = query_of(b, index);
    find_log_probabilities(b, &query, buffer);
    compare_with_target(b, &query, b->first + index, buffer);
  }
}

// Adds the batch's part to rows [begin, end) of dk.
VECTORISED static void key_range(const void *context, int64_t begin, int64_t end, float *q) {
  const Batch *b = context;
  const Indexer *x = b->indexer;
  for (int64_t index = 0; index < b->count; index++) {
    const Query query = query_of(b, index);
    load_row(&x->q, query.batch, query.row, query.head, q);
    for (int64_t slot = 0; slot < b->slots; slot++) {
      const Span keys = keys_of(b, &query, slot);
      const float *dz = query.dz + slot * b->attention->block;
      for (int64_t j = max64(keys.start, begin); j < min64(keys.start + keys.length, end); j++) {
        add_scaled((float *)x->dk.data + offset_of(&x->dk, query.batch, j, query.head),
                   dz[j - keys.start], q, x->q.shape[3]);
      }
    }
  }
}

Status index_loss_cpu(const IndexLossParams *params, const Call *call) {
  const SelectParams *p = &params->attention;
  const Indexer *x = &params->indexer;
  const int64_t queries = element_count(&x->divergence), group = group_size(&p->q, &p->k);
  Batch b = {p, x, given(&p->indices) ? p->indices.shape[3] : ceil_div(p->k.shape[1], p->block)};
  const int64_t keys = max64(b.slots * p->block, 1);
  const int64_t most = min64(ceil_div(BATCH_FLOATS, keys), queries);
  TRY(scratch(call, 4 * most * keys, (void **)&b.dz));
  fill_floats(x->dk.data, element_count(&x->dk), 0);
  for (; b.first < queries; b.first += b.count) {
    b.count = min64(most, queries - b.first);
    TRY(parallel_for(b.count, keys * (group * p->k.shape[3] + 2 * x->k.shape[3]),
                     (group + 2) * (NSA_MAX_HEAD_SIZE + 1), query_range, &b));
    if (given(&x->dk))
      TRY(parallel_for(p->k.shape[1], b.count * x->k.shape[3], NSA_MAX_HEAD_SIZE, key_range, &b));
  }
  return OK;
}
