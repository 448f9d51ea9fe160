// Sizes the query slabs, chunks and work items of workspace.cuh, and takes their scratch memory.
#include "cuda/device.h"
#include "nsa/workspace.cuh"

namespace nsa {

constexpr int64_t SCRATCH_BYTES = 1 << 30;  // of weights
constexpr int64_t SLAB_BYTES = 12 << 20;    // of queries, and in backward of dout too
constexpr int MIN_ITEM_ROWS = 256, MAX_ITEM_ROWS = 4096, ITEMS_PER_MULTIPROCESSOR = 8;

// Results repeat if each element of dk and dv has one writer per launch: that is, if lists are not
// cut, and a chunk never holds two slabs of one head.
static void size_slabs(Plan *plan, const Call *call) {
  const SelectParams *p = &plan->p;
  const int64_t rows = p->q.shape[1], batch_heads = p->k.shape[0] * p->k.shape[2];
  const int64_t token_weights = 2LL * plan->token_selections * plan->group * plan->tile_keys;
  const int64_t room = max64(SCRATCH_BYTES / token_weights, 1);  // so under 2^25 selections
  const int64_t token_bytes = 2LL * plan->group * (p->q.shape[3] + p->dout.shape[3]);
  // The second term keeps a slab's counters from outnumbering its selections.
  const int64_t cached = max64(SLAB_BYTES / token_bytes, plan->kv_tiles / plan->token_selections);
  const int64_t most = min64(p->deterministic ? rows : round_up(cached + 1, 32), room);
  plan->slab_tokens = (int)min64(round_up(ceil_div(rows, ceil_div(rows, most)), 32), most);
  plan->slab_tokens = (int)min64(plan->slab_tokens, rows);
  plan->slab_selections = plan->slab_tokens * plan->token_selections;
  plan->slabs_per_head = (int)ceil_div(rows, plan->slab_tokens);
  plan->slabs = (int)(batch_heads * plan->slabs_per_head);
  const bool alone = p->deterministic && plan->slabs_per_head > 1;
  const int64_t chunks = ceil_div(plan->slabs, alone ? 1 : room / plan->slab_tokens);
  plan->chunk_slabs = (int)ceil_div(plan->slabs, chunks);

  const int64_t chunk_rows = (int64_t)plan->chunk_slabs * plan->slab_selections * plan->group;
  const int64_t share = chunk_rows / call->multiprocessors / ITEMS_PER_MULTIPROCESSOR;
  const int64_t item_rows = clamp64(share, MIN_ITEM_ROWS, MAX_ITEM_ROWS);
  plan->item_entries =
      p->deterministic ? plan->slab_selections : (int)ceil_div(item_rows, plan->group);
  plan->chunk_items = plan->chunk_slabs * (min64(plan->kv_tiles, plan->slab_selections) +
                                           plan->slab_selections / plan->item_entries);
}

// One allocation, since each costs a call into torch.
static Status allocate(Plan *plan, const Call *call, bool weights, bool max_and_sum) {
  const int64_t counters = (int64_t)plan->kv_tiles * plan->lists, chunks = chunk_count(plan);
  const int64_t rows = ((int64_t)plan->chunk_slabs * plan->slab_selections + 1) * plan->group;
  const int64_t selection_bytes = 4LL * plan->slabs * plan->slab_selections;
  const auto lay_out = [&](uintptr_t next) {
    const auto take = [&](int64_t bytes) {
      const uintptr_t part = next;
      next += round_up(bytes, 256);
      return bytes ? (void *)part : nullptr;
    };
    plan->weights = take(weights ? 2 * rows * plan->tile_keys : 0);
    plan->max_and_sum = (float2 *)take(max_and_sum ? 8 * rows : 0);
    plan->chosen = (int *)take(selection_bytes);
    plan->first_keys = (int *)take(selection_bytes);
    plan->entries = (int *)take(selection_bytes);
    plan->counters = (int *)take(counters > SHARED_COUNTERS ? 4 * counters * plan->slabs : 0);
    plan->items = (WorkItem *)take(chunks * plan->chunk_items * sizeof(WorkItem));
    plan->queues = (Queue *)take(chunks * sizeof(Queue));
    return next;
  };
  void *memory;
  TRY(scratch(call, (int64_t)lay_out(0), &memory));
  lay_out((uintptr_t)memory);
  return cuda_zero(call, plan->queues, chunks * sizeof(Queue));
}

Status plan_workspace(Plan *plan, const Call *call, bool weights, bool max_and_sum) {
  const SelectParams *p = &plan->p;
  plan->tile_keys = (int)min64(p->block, MAX_TILE_KEYS);
  plan->tile_keys_log2 = __builtin_ctz((unsigned)plan->tile_keys);
  plan->kv_tiles = (int)tile_count(&p->cu_k, p->k.shape[1], plan->tile_keys);
  plan->group = group_size(&p->q, &p->k);
  plan->token_selections = selections_per_token(p);
  plan->by_group = make_divisor(plan->group);
  plan->by_token_selections = make_divisor(plan->token_selections);
  plan->lists = p->deterministic ? INDEX_WARPS : 1;
  size_slabs(plan, call);
  return allocate(plan, call, weights, max_and_sum);
}

}  // namespace nsa
