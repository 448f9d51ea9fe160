// Inverts the selection: a counting sort of each window's pairs by piece, one block per window.
//
// A warp takes a contiguous run of pairs. With a list per warp the result is sorted by token too,
// and so the same on every run.
#include "cuda/launch.cuh"
#include "cuda/scan.cuh"
#include "nsa/plan.cuh"

constexpr int THREADS = 32 * INDEX_WARPS;

DEVICE bool is_dense(const Plan &plan, int row, Place place) {
  const SelectParams &p = plan.p;
  if (plan.dense_limit == 0 || is_padding(&p.cu_q, row, p.q.shape[1])) return false;
  const Span keys = sequence_span(&p.cu_k, place.sequence, p.k.shape[1]);
  return place.position < dense_positions(plan.dense_limit, keys.length);
}

// The piece's number and first row, or -1.
DEVICE int2 piece_of_pair(const Plan &plan, Window window, int pair) {
  const int token = divide(pair, plan.by_slots), slot = pair - token * plan.slots;
  const int row = window.first_token + token, halved = plan.p.block > MAX_PIECE;
  const Place place = query_place(&plan.p, row);
  if (is_dense(plan, row, place)) return make_int2(-1, DENSE_ROW);
  const int start =
      slot_start(&plan.p, window.batch, row, window.head, slot >> halved, place.position);
  const int first = start + (slot & halved) * MAX_PIECE;
  if (start < 0 || first > place.position) return make_int2(-1, -1);
  const int first_piece = (place.first_key >> plan.piece_log2) + place.sequence;
  return make_int2(first_piece + (first >> plan.piece_log2), place.first_key + first);
}

DEVICE int pairs_of_piece(const Plan &plan, const int *counters, int piece) {
  int count = 0;
  for (int list = 0; list < plan.lists; list++)
    count += counters[piece * (int64_t)plan.lists + list];
  return count;
}

DEVICE int items_for(const Plan &plan, int pairs) {
  return (pairs + plan.item_entries - 1) / plan.item_entries;
}

DEVICE void write_items(const Plan &plan, int piece, int first_entry, int pairs, Item *items) {
  const SelectParams &p = plan.p;
  const KeyTile keys = key_tile(&p, plan.piece, piece);
  const Span q = sequence_span(&p.cu_q, keys.sequence, p.q.shape[1]);
  const Span k = sequence_span(&p.cu_k, keys.sequence, p.k.shape[1]);
  const int shift = (int)(k.start + k.length - q.start - q.length);
  for (int left = items_for(plan, pairs); left > 0; left--) {
    const int share = pairs / left;
    *items++ = {(int)blockIdx.x, first_entry, share, keys.first, keys.count, shift};
    first_entry += share, pairs -= share;
  }
}

// Queues the window's items, and turns each count into the start of its list.
DEVICE void lay_out_lists(const Plan &plan, int *counters) {
  __shared__ int entry_sums[INDEX_WARPS], item_sums[INDEX_WARPS], first_item;
  const int share = (plan.pieces + THREADS - 1) / THREADS;
  const int begin = threadIdx.x * share, end = min(begin + share, plan.pieces);
  int entry = 0, item = 0, entries, items;
  for (int piece = begin; piece < end; piece++) {
    const int pairs = pairs_of_piece(plan, counters, piece);
    entry += pairs, item += items_for(plan, pairs);
  }
  entry = block_exclusive_sum(entry, entry_sums, &entries);
  item = block_exclusive_sum(item, item_sums, &items);
  const int chunk = blockIdx.x / plan.chunk_windows;
  if (threadIdx.x == 0) first_item = atomicAdd(&plan.queues[chunk].items, items);
  __syncthreads();
  for (int piece = begin; piece < end; piece++) {
    const int first_entry = entry;
    for (int list = 0; list < plan.lists; list++) {
      int *counter = &counters[piece * (int64_t)plan.lists + list];
      const int count = *counter;
      *counter = entry, entry += count;
    }
    if (entry == first_entry) continue;
    write_items(plan, piece, first_entry, entry - first_entry,
                plan.items + chunk * plan.chunk_items + first_item + item);
    item += items_for(plan, entry - first_entry);
  }
}

// The next free place in a list. Lanes that meet in one list get their places in order.
DEVICE int claim_in_order(int *counter, int piece) {
  const unsigned lane = threadIdx.x % 32, peers = __match_any_sync(ALL_LANES, piece);
  const int rank = __popc(peers & ((1U << lane) - 1));
  const int first = piece >= 0 && rank == 0 ? atomicAdd(counter, __popc(peers)) : 0;
  return __shfl_sync(ALL_LANES, first, __ffs(peers) - 1) + rank;
}

static __global__ void __launch_bounds__(THREADS) sort_pairs(const __grid_constant__ Plan plan) {
  __shared__ int shared_counters[SHARED_COUNTERS];
  const int64_t counter_count = (int64_t)plan.pieces * plan.lists;
  int *counters = plan.counters ? plan.counters + blockIdx.x * counter_count : shared_counters;
  for (int64_t i = threadIdx.x; i < counter_count; i += THREADS) counters[i] = 0;
  __syncthreads();

  const Window window = window_of(&plan, blockIdx.x);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, pairs = window.tokens * plan.slots;
  const int share = (pairs + THREADS - 1) / THREADS * 32;
  const int begin = warp * share, end = min(begin + share, pairs);
  int *chosen = plan.chosen + (int64_t)blockIdx.x * plan.window_pairs;
  int *first_keys = plan.first_keys + (int64_t)blockIdx.x * plan.window_pairs;
  int *own_counters = counters + warp % plan.lists;
  bool sparse = false;
  for (int pair = begin + lane; pair < end; pair += 32) {
    const int2 piece = piece_of_pair(plan, window, pair);
    chosen[pair] = piece.x, first_keys[pair] = piece.y;
    sparse |= piece.y != DENSE_ROW;
    if (piece.x >= 0) atomicAdd(own_counters + (int64_t)piece.x * plan.lists, 1);
  }
  if (!__syncthreads_or(sparse)) return;
  if (threadIdx.x == 0) plan.queues[blockIdx.x / plan.chunk_windows].has_sparse_rows = 1;
  lay_out_lists(plan, counters);
  __syncthreads();

  int *entries = plan.entries + (int64_t)blockIdx.x * plan.window_pairs;
  for (int pair = begin + lane; pair - lane < end; pair += 32) {
    const int piece = pair < end ? chosen[pair] : -1;
    int *counter = own_counters + (int64_t)piece * plan.lists;
    const int place = plan.lists > 1 ? claim_in_order(counter, piece)
                      : piece >= 0   ? atomicAdd(counter, 1)
                                     : 0;
    if (piece >= 0) entries[place] = pair;
  }
}

Status select_index(const Plan *plan, const Call *call) {
  return launch<sort_pairs>(call, {plan->windows, THREADS}, *plan);
}
