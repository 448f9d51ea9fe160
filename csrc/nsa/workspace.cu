// Sizes the query slabs, chunks and work items of workspace.cuh, and takes their scratch memory.
#include "cuda/device.h"
#include "nsa/gradient_sums.cuh"

namespace nsa {

constexpr int64_t SCRATCH_BYTES = 1 << 30;  // of weights, or of dq_sums
constexpr int64_t SLAB_BYTES = 12 << 20;    // of queries, and in backward of dout too
constexpr int MIN_ITEM_ROWS = 256, MAX_ITEM_ROWS = 4096, ITEMS_PER_MULTIPROCESSOR = 8;
constexpr int MIN_FORWARD_SLABS = 64;
constexpr int MIN_LIST_ROWS = 2048;  // on average, in backward

// The most tokens of a chunk: so it has under 2^25 selections.
static int64_t chunk_room(const Plan *plan) {
  const int64_t weights =
      plan->token_selections * max64(2 * plan->tile_keys, 64 * plan->partials.vectors);
  const int64_t sums = plan->dq_parts * bytes_of_sums(2, plan->p.k.shape[3]) / 2;
  return max64(SCRATCH_BYTES / (max64(weights, sums) * plan->group), 1);
}

// The tokens of a slab, if there is room.
static int64_t best_slab(const Plan *plan) {
  const SelectParams *p = &plan->p;
  const int64_t head_bytes = dtype_size(p->q.dtype) * (p->q.shape[3] + p->dout.shape[3]) +
                             (plan->dq_parts ? 4 * p->q.shape[3] : 0);
  // The second term keeps a slab's counters from outnumbering its selections.
  const int64_t cached =
      max64(SLAB_BYTES / (head_bytes * plan->group), plan->kv_tiles / plan->token_selections);
  if (plan->stragglers) {  // each slab is sorted by one block of threads, so there should be many
    const int64_t share = head_row_count(p) / plan->group / MIN_FORWARD_SLABS;
    const int64_t filled =
        MIN_ITEM_ROWS * (int64_t)plan->kv_tiles / plan->token_selections / plan->group;
    return min64(cached, max64(share, filled)) + 1;
  }
  if (!plan->sums_keys) return cached + 1;
  // In long sequences such a slab has so few rows for each KV tile that adding up dk and dv would
  // cost more than fetching the queries from memory.
  const int64_t seen_tiles = plan->kv_tiles / (given(&p->cu_k) ? sequence_count(&p->cu_k) + 1 : 2);
  return max64(cached + 1,
               MIN_LIST_ROWS * seen_tiles / ((int64_t)plan->token_selections * plan->group));
}

// Results repeat if a chunk never holds two slabs of one head, and a list is either one item or
// several that take turns.
static void size_slabs(Plan *plan, const Call *call) {
  const SelectParams *p = &plan->p;
  const int64_t rows = p->q.shape[1], batch_heads = p->k.shape[0] * p->k.shape[2];
  const int64_t room = chunk_room(plan), step = max64(max64(p->q.stride[1], p->dout.stride[1]), 1);
  const int64_t most = min64(p->deterministic ? rows : round_up(best_slab(plan), 32),
                             min64(room, ceil_div(GATHER_REACH, step)));
  plan->slab_tokens = (int)min64(round_up(ceil_div(rows, ceil_div(rows, most)), 32), most);
  plan->slab_tokens = (int)min64(plan->slab_tokens, rows);
  plan->slab_selections = plan->slab_tokens * plan->token_selections;
  plan->slabs_per_head = (int)ceil_div(rows, plan->slab_tokens);
  plan->slabs = (int)(batch_heads * plan->slabs_per_head);
  const int64_t slab_bytes =
      2LL * plan->slab_tokens * plan->group * (p->q.shape[3] + p->dout.shape[3]);
  plan->keeps_pace = !p->deterministic && slab_bytes > 2 * SLAB_BYTES;
  const bool alone = p->deterministic && plan->slabs_per_head > 1;
  const int64_t chunks = ceil_div(plan->slabs, alone ? 1 : room / plan->slab_tokens);
  plan->chunk_slabs = (int)ceil_div(plan->slabs, chunks);

  const int64_t chunk_rows = (int64_t)plan->chunk_slabs * plan->slab_selections * plan->group;
  const int64_t share = chunk_rows / call->multiprocessors / ITEMS_PER_MULTIPROCESSOR;
  const int64_t item_rows =
      clamp64(share, MIN_ITEM_ROWS, plan->stragglers ? MAX_ITEM_ROWS / 4 : MAX_ITEM_ROWS);
  plan->item_entries = p->deterministic && !plan->sums_keys ? plan->slab_selections
                                                            : (int)ceil_div(item_rows, plan->group);
  plan->chunk_items = plan->chunk_slabs * (min64(plan->kv_tiles, plan->slab_selections) +
                                           plan->slab_selections / plan->item_entries);
}

// One allocation, since each costs a call into torch.
Status allocate_workspace(Plan *plan, const Call *call, bool weights, bool max_and_sum) {
  const int64_t counters = (int64_t)plan->kv_tiles * plan->lists, chunks = chunk_count(plan);
  const int64_t rows = ((int64_t)plan->chunk_slabs * plan->slab_selections + 1) * plan->group;
  const int64_t selection_bytes = 4LL * plan->slabs * plan->slab_selections;
  const bool turns = plan->sums_keys && plan->p.deterministic;
  const auto lay_out = [&](uintptr_t next) {
    const auto take = [&](int64_t bytes) {
      const uintptr_t part = next;
      next += round_up(bytes, 256);
      return bytes ? (void *)part : nullptr;
    };
    plan->weights = take(weights ? 2 * rows * plan->tile_keys : 0);
    plan->partials.outputs = (uint4 *)take(64 * rows * plan->partials.vectors);
    plan->partials.max_and_sum = (float2 *)take(max_and_sum ? 8 * rows : 0);
    plan->chosen = (int *)take(selection_bytes);
    plan->first_keys = (int *)take(selection_bytes);
    plan->entries = (int *)take(selection_bytes);
    plan->counters = (int *)take(counters > SHARED_COUNTERS ? 4 * counters * plan->slabs : 0);
    plan->items = (WorkItem *)take(chunks * plan->chunk_items * sizeof(WorkItem));
    plan->queues = (Queue *)take(chunks * sizeof(Queue));
    plan->merged =
        (uint32_t *)take(plan->merging_window ? 4 * head_row_count(&plan->p) / plan->group : 0);
    plan->finished = (uint32_t *)take(turns ? 4 * chunks * plan->chunk_items : 0);
    return next;
  };
  void *memory;
  TRY(scratch(call, (int64_t)lay_out(0), &memory));
  const uintptr_t end = lay_out((uintptr_t)memory);
  return cuda_zero(call, plan->queues, (int64_t)(end - (uintptr_t)plan->queues));
}

Status plan_workspace(Plan *plan, const Call *call, bool weights, bool max_and_sum) {
  const SelectParams *p = &plan->p;
  plan->tile_keys = (int)(plan->stragglers ? p->block : min64(p->block, MAX_TILE_KEYS));
  plan->tile_keys_log2 = __builtin_ctz((unsigned)plan->tile_keys);
  plan->kv_tiles = (int)tile_count(&p->cu_k, p->k.shape[1], plan->tile_keys);
  plan->group = group_size(&p->q, &p->k);
  plan->token_selections = (int)(p->indices.shape[3] * (p->block / plan->tile_keys));
  plan->by_group = make_divisor(plan->group);
  plan->by_token_selections = make_divisor(plan->token_selections);
  plan->lists = p->deterministic ? INDEX_WARPS : 1;
  size_slabs(plan, call);
  return allocate_workspace(plan, call, weights, max_and_sum);
}

}  // namespace nsa
