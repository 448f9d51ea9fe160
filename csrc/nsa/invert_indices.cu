// Inverts the indices: a block of threads sorts one query slab's selections by KV tile, with a
// counting sort, and queues the lists as work items.
//
// Each warp takes neighbouring selections. With a list per warp the result is sorted by token too,
// and so is the same in every call.
#include "cuda/launch.cuh"
#include "cuda/scan.cuh"
#include "nsa/workspace.cuh"

namespace nsa {

constexpr int THREADS = 32 * INDEX_WARPS;

// Hands the selection to the window's backward, unless a duplicate has gone there already.
DEVICE bool merges(const Plan &plan, HeadRow token, int first, int position) {
  const int back = (position - first) / MAX_TILE_KEYS;
  if (position - first >= plan.merging_window || back >= 32) return false;
  const int64_t row = token.batch * plan.p.q.shape[1] + token.token;
  return !(atomicOr(&plan.merged[row * plan.p.k.shape[2] + token.head], 1U << back) >> back & 1);
}

// The KV tile's number and first row, or -1.
DEVICE int2 kv_tile_of(const Plan &plan, QuerySlab slab, int selection) {
  const int token = divide(selection, plan.by_token_selections),
            index = selection - token * plan.token_selections;
  const int row = slab.first_token + token;
  if (plan.union_steps && plan.union_steps[token_index(&plan.p, slab.batch, slab.head, row)] >= 0)
    return make_int2(-1, UNION_ROW);
  if (plan.stragglers) {
    const int64_t words = token_index(&plan.p, slab.batch, slab.head, row) * slot_words(&plan.p);
    if (!(plan.stragglers[words + index / 32] >> index % 32 & 1)) return make_int2(-1, -1);
  }
  const QueryPosition place = query_position(&plan.p, row);
  const int first =
      selection_start(plan.p, {slab.batch, row, slab.head}, index, place.position, plan.tile_keys);
  if (first < 0 || merges(plan, {slab.batch, row, slab.head}, first, place.position))
    return make_int2(-1, -1);
  const int first_kv_tile = (place.first_key >> plan.tile_keys_log2) + place.sequence;
  return make_int2(first_kv_tile + (first >> plan.tile_keys_log2), place.first_key + first);
}

DEVICE int selections_of_kv_tile(const Plan &plan, const int *counters, int kv_tile) {
  int count = 0;
  for (int list = 0; list < plan.lists; list++)
    count += counters[kv_tile * (int64_t)plan.lists + list];
  return count;
}

DEVICE int items_for(const Plan &plan, int selections) {
  return (selections + plan.item_entries - 1) / plan.item_entries;
}

DEVICE void write_items(const Plan &plan, int kv_tile, int first_entry, int selections,
                        WorkItem *items, int number) {
  const SelectParams &p = plan.p;
  const RowTile keys = find_rows(&p.cu_k, p.k.shape[1], plan.tile_keys, kv_tile);
  const Span q = sequence_span(&p.cu_q, keys.sequence, p.q.shape[1]);
  const Span k = sequence_span(&p.cu_k, keys.sequence, p.k.shape[1]);
  const int shift = (int)(k.start + k.length - q.start - q.length);
  for (int left = items_for(plan, selections), previous = -1; left > 0;
       left--, previous = number++) {
    const int share = selections / left;
    items[number] = {(int)blockIdx.x, first_entry, share,  keys.first,
                     keys.count,      shift,       number, previous};
    first_entry += share, selections -= share;
  }
}

// Queues the slab's items, and turns each count into the start of its list.
DEVICE void lay_out_lists(const Plan &plan, int *counters) {
  __shared__ int entry_sums[INDEX_WARPS], item_sums[INDEX_WARPS], first_item;
  const int share = (plan.kv_tiles + THREADS - 1) / THREADS;
  const int begin = threadIdx.x * share, end = min(begin + share, plan.kv_tiles);
  int entry = 0, item = 0, entries, items;
  for (int kv_tile = begin; kv_tile < end; kv_tile++) {
    const int selections = selections_of_kv_tile(plan, counters, kv_tile);
    entry += selections, item += items_for(plan, selections);
  }
  entry = block_exclusive_sum(entry, entry_sums, &entries);
  item = block_exclusive_sum(item, item_sums, &items);
  const int chunk = blockIdx.x / plan.chunk_slabs;
  if (threadIdx.x == 0) first_item = atomicAdd(&plan.queues[chunk].items, items);
  __syncthreads();
  for (int kv_tile = begin; kv_tile < end; kv_tile++) {
    const int first_entry = entry;
    for (int list = 0; list < plan.lists; list++) {
      int *counter = &counters[kv_tile * (int64_t)plan.lists + list];
      const int count = *counter;
      *counter = entry, entry += count;
    }
    if (entry == first_entry) continue;
    write_items(plan, kv_tile, first_entry, entry - first_entry,
                plan.items + chunk * plan.chunk_items, first_item + item);
    item += items_for(plan, entry - first_entry);
  }
}

// The next free place in a list. Lanes that meet in one list get their places in order.
DEVICE int claim_in_order(int *counter, int kv_tile) {
  const unsigned lane = threadIdx.x % 32, peers = __match_any_sync(ALL_LANES, kv_tile);
  const int rank = __popc(peers & ((1U << lane) - 1));
  const int first = kv_tile >= 0 && rank == 0 ? atomicAdd(counter, __popc(peers)) : 0;
  return __shfl_sync(ALL_LANES, first, __ffs(peers) - 1) + rank;
}

static __global__ void __launch_bounds__(THREADS)
    sort_selections(const __grid_constant__ Plan plan) {
  __shared__ int shared_counters[SHARED_COUNTERS];
  const int64_t counter_count = (int64_t)plan.kv_tiles * plan.lists;
  int *counters = plan.counters ? plan.counters + blockIdx.x * counter_count : shared_counters;
  for (int64_t i = threadIdx.x; i < counter_count; i += THREADS) counters[i] = 0;
  __syncthreads();

  const QuerySlab slab = slab_of(&plan, blockIdx.x);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32,
            selections = slab.tokens * plan.token_selections;
  const int share = (selections + THREADS - 1) / THREADS * 32;
  const int begin = warp * share, end = min(begin + share, selections);
  int *chosen = plan.chosen + (int64_t)blockIdx.x * plan.slab_selections;
  int *first_keys = plan.first_keys + (int64_t)blockIdx.x * plan.slab_selections;
  int *own_counters = counters + warp % plan.lists;
  bool sparse = false;
  for (int selection = begin + lane; selection < end; selection += 32) {
    const int2 kv_tile = kv_tile_of(plan, slab, selection);
    chosen[selection] = kv_tile.x, first_keys[selection] = kv_tile.y;
    sparse |= kv_tile.y != UNION_ROW;
    if (kv_tile.x >= 0) atomicAdd(own_counters + (int64_t)kv_tile.x * plan.lists, 1);
  }
  if (!__syncthreads_or(sparse)) return;
  if (threadIdx.x == 0) plan.queues[blockIdx.x / plan.chunk_slabs].has_sparse_rows = 1;
  lay_out_lists(plan, counters);
  __syncthreads();

  int *entries = plan.entries + (int64_t)blockIdx.x * plan.slab_selections;
  for (int selection = begin + lane; selection - lane < end; selection += 32) {
    const int kv_tile = selection < end ? chosen[selection] : -1;
    int *counter = own_counters + (int64_t)kv_tile * plan.lists;
    const int place = plan.lists > 1 ? claim_in_order(counter, kv_tile)
                      : kv_tile >= 0 ? atomicAdd(counter, 1)
                                     : 0;
    if (kv_tile >= 0) entries[place] = selection;
  }
}

Status invert_indices(const Plan *plan, const Call *call) {
  return launch<sort_selections>(call, {plan->slabs, THREADS}, *plan);
}

}  // namespace nsa
