// How selection's CUDA kernels divide their work, and the scratch memory that they share.
//
// Keys are cut into *KV tiles* of min(block, 64). A *selection* is one token and KV head with one
// chosen KV tile, so a slot of 128 keys makes two. Neighbouring tokens choose different tiles, and
// no single order of work shares both queries and keys. The backward therefore makes two passes,
// and so does the forward for the tiles that unions.cuh leaves out:
//
//   by KV tile (select_qk.cuh, select_dkdv.cuh): one tile meets the gathered queries that chose it,
//   and each
//     selection's weights (P or dS) go to scratch memory;
//   by token (select_pv.cuh): neighbouring tokens multiply their weights by the values or keys, and
//   share one
//     load of each tile that any of them chose.
//
// Where the selections are the forward's stragglers instead, a KV tile is a whole block.
//
// A *query slab* is as many tokens of one KV head as have queries that fit in L2, or more in the
// backward of long sequences. invert_indices.cu sorts each slab's selections by KV tile, and cuts
// the lists into *work items*. A *chunk* is as many slabs as the scratch holds.
#pragma once

#include "cuda/divisor.cuh"
#include "cuda/tensor_map.h"
#include "nsa/nsa.h"
#include "nsa/partials.cuh"

namespace nsa {

constexpr int MAX_TILE_KEYS = 64;
constexpr int UNION_ROW = -2;  // in first_keys: a tile of unions.cuh serves this token

// Some of one slab's selections with one KV tile.
struct __align__(16) WorkItem {
  int slab;
  int first_entry, entries;  // within the slab's list
  int first_key, keys;       // rows of k
  int shift;                 // query row t sees the rows of k up to t + shift
  int number, previous;      // in the queue: its own, and that of the item before in its list or -1
};

struct Queue {
  int items, taken;
  int has_sparse_rows;  // whether any token of the chunk is not a UNION_ROW
  uint32_t progress;    // how far through their items the streams are on average, modulo 1 = 2^32
};

// What backward needs to know about a query head. `scaled_max` is its row max times LOG2_E, less
// log2 |factor|, ready for one FMA. Past MAX_FAST_LOGIT it is the row max times 2, which is exact
// and tells the two apart.
struct __align__(16) RowStatistics {
  float scaled_max;
  float delta;   // dout.o
  float factor;  // gate / row sum
  int last_key;  // the last row of k that it sees
};

// See gradient_sums.cuh. The rows are [B, H, TK], and either may be NULL.
struct KeySums {
  float *dk, *dv;
};

struct Plan {
  // On Hopper, queries are gathered in boxes of this many heads. With 0 they go by cp.async.
  TensorMap q_map, dout_map, k_map, v_map;
  int box_heads;

  SelectParams p;
  const int *union_steps;  // in forward, Unions.steps if only the tiles left out make selections
  const uint32_t *stragglers;  // in forward, those of Unions: no other slot makes a selection
  int group, token_selections;
  int tile_keys, tile_keys_log2, kv_tiles;
  Divisor by_group, by_token_selections;
  int slab_tokens, slab_selections, slabs_per_head, slabs, chunk_slabs;
  int item_entries;     // at most
  int64_t chunk_items;  // at most
  int lists;            // per KV tile: 1, or one per warp when the order must repeat

  int *chosen;      // [slabs, slab_selections]: the KV tile's number, or -1
  int *first_keys;  // [slabs, slab_selections]: its first row in k, -1 or UNION_ROW
  int *entries;     // [slabs, slab_selections]: their numbers, sorted by KV tile
  int *counters;    // [slabs, kv_tiles, lists], or NULL if they fit in shared memory
  WorkItem *items;  // [chunks, chunk_items]
  Queue *queues;    // [chunks]

  // The chunk in hand. A selection's weights are [tile_keys / 16, group, 16], in q's dtype; each 16
  // keys are in the order 0 1 8 9 2 3 10 11 ..., so that a lane reads its part of a fragment at
  // once.
  int chunk;
  void *weights;  // of [chunk_slabs, slab_selections] and a spare; NULL in a backward without dq
  Partials partials;  // forward's, likewise with a spare

  RowStatistics *statistics;  // backward: [B, TQ, HQ]

  // Backward's sums (see gradient_sums.cuh). Any may be NULL.
  bool sums_keys;  // set before plan_workspace: each item ends by adding to key_sums
  bool wide_sums;
  int dq_parts;  // likewise: 0, 1 for each token, or in deterministic mode one for each selection
  KeySums key_sums;
  float *dq_sums;      // rows [chunk_slabs, slab_tokens, dq_parts, group]
  uint32_t *finished;  // in deterministic mode, for each item: the warps that have added theirs
  bool keeps_pace;     // see select_dkdv_sm90.cu

  // Backward leaves the selections inside a window of this many keys, if not 0, to dense_bwd_sm90.
  int merging_window;
  uint32_t *merged;  // [B, TQ, H]: bit n is set for the KV tile n before the token's own
};

struct QuerySlab {
  int batch, head, first_token, tokens;
};

HOST_DEVICE QuerySlab slab_of(const Plan *plan, int number) {
  const int batch_head = number / plan->slabs_per_head, heads = (int)plan->p.k.shape[2];
  const int first = (number - batch_head * plan->slabs_per_head) * plan->slab_tokens;
  const QuerySlab slab = {batch_head / heads, batch_head % heads, first,
                          (int)min64(plan->slab_tokens, plan->p.q.shape[1] - first)};
  return slab;
}

HOST_DEVICE const RowStatistics *statistics_of(const Plan *plan, HeadRow row) {
  const int64_t *shape = plan->p.q.shape;
  return plan->statistics + (row.batch * shape[1] + row.token) * shape[2] + row.head;
}

// Gathers address a slab's rows by 32-bit counts of 16 bytes. Its tokens, and a group's heads, may
// each span this many elements.
constexpr int64_t GATHER_REACH = 1LL << 34;
constexpr int DENSE_TILE_ROWS = 256;
constexpr int MAX_BOX_HEADS = 16;
constexpr int INDEX_WARPS = 32;
constexpr int SHARED_COUNTERS = 8192;

// The length of a row of decoding's partial sums.
HOST_DEVICE int summed_width(int64_t width) { return ((int)width + 7) / 8 * 8; }

HOST_DEVICE int chunk_count(const Plan *plan) {
  return (int)ceil_div(plan->slabs, plan->chunk_slabs);
}

// A slot of 128 keys makes two selections.
HOST_DEVICE int selections_per_token(const SelectParams *p) {
  return (int)(p->indices.shape[3] * ceil_div(p->block, MAX_TILE_KEYS));
}

// The first key of a token's selection, counted within its sequence, or -1 if it sees none.
DEVICE int selection_start(const SelectParams &p, HeadRow token, int index, int position,
                           int tile_keys = MAX_TILE_KEYS) {
  const int cuts = max(__ffs((int)p.block) - __ffs(tile_keys), 0), slot = index >> cuts;
  const int start = slot_start(&p, token.batch, token.token, token.head, slot, position);
  const int first = start + (index - (slot << cuts)) * tile_keys;
  return start < 0 || first > position ? -1 : first;
}

// For a plan whose sizes are set. plan_workspace sets them for selection, and then calls this.
Status allocate_workspace(Plan *plan, const Call *call, bool weights, bool max_and_sum);
Status plan_workspace(Plan *plan, const Call *call, bool weights, bool max_and_sum);
Status invert_indices(const Plan *plan, const Call *call);
template <bool HOPPER>
Status select_partials(const Plan *plan, const Call *call);
template <bool TMA>
Status select_pv(const Plan *plan, const Call *call, bool forward);
Status select_qk_sm90(const Plan *plan, const Call *call);

Status bwd_preprocess(const Plan *plan, const Call *call);
template <bool HOPPER>
Status select_dkdv(const Plan *plan, const Call *call);
Status select_dkdv_sm90(const Plan *plan, const Call *call);
Status select_bwd_fp32(const Plan *plan, const Call *call);
Status dense_bwd_sm90(const Plan *plan, const SelectBwdParams *all, const KeySums *sums,
                      const Call *call);
Status round_key_sums(const Plan *plan, const Call *call, KeySums sums, const Tensor *dk,
                      const Tensor *dv);
Status round_query_sums(const Plan *plan, const Call *call);

}  // namespace nsa
