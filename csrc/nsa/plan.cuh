// How selection's CUDA kernels divide their work.
//
// Keys are cut into *pieces* of min(block, 64), so a slot of 128 keys counts as two. A *pair* is
// one (token, KV head, slot). Neighbouring tokens choose different pieces, so no single order of
// work shares both queries and keys. The kernels therefore make two passes:
//
//   by piece (scores.cuh, key_gradients.cuh): one piece meets the gathered queries that chose it,
//     and each pair's weights (probabilities, or score gradients) go to scratch memory;
//   by token (blend.cuh): neighbouring tokens multiply their weights by the values (or keys), and
//     share one load of each piece that any of them chose.
//
// A *window* is a run of one KV head's tokens whose queries stay in L2. index.cu sorts each
// window's pairs by piece and cuts the lists into *items*. A *chunk* is as many windows as the
// scratch holds.
#pragma once

#include "cuda/divisor.cuh"
#include "cuda/tensor_map.h"
#include "nsa/nsa.h"

constexpr int MAX_PIECE = 64;
constexpr int DENSE_ROW = -2;
// What the dense kernel's table of choices has room for.
constexpr int FEWEST_DENSE_HEADS = 4;
constexpr int MOST_DENSE_KEYS = 8192;
constexpr int MOST_DENSE_SLOTS = 255;

// A running row max may stay this far under the true one, which spares most rescalings. A key that
// outweighs the rest still sets it, and so has a weight of exactly 1, which rounding keeps.
constexpr float MAX_LAG = 1;
// Forward's row max is a rounded product of score and scale. Past this size, a fused multiply-add
// no longer cancels it well enough, and the product is rounded in the same way first.
constexpr float MAX_FUSED_SCORE = 256;

// The positions of a sequence that the dense kernel takes. A short remainder is not worth
// gathering.
HOST_DEVICE int dense_positions(int limit, int64_t keys) {
  return keys <= min64(limit + limit / 2, MOST_DENSE_KEYS) ? (int)keys : limit;
}

// Some of one window's pairs with one piece.
struct __align__(16) Item {
  int window;
  int first_entry, entries;  // within the window's list
  int first_key, keys;       // rows of k
  int shift;                 // query row t sees the rows of k up to t + shift
};

struct Queue {
  int items, taken;
  int has_sparse_rows;  // that the dense kernel leaves
};

// What backward needs to know about a query head.
struct __align__(16) RowFacts {
  float row_max;  // in base 2
  float delta;    // dout.o
  float factor;   // gate / row sum
  int last_key;   // the last row of k that it sees
};

struct Plan {
  // On Hopper, queries are gathered in boxes of this many heads. With 0 they go by cp.async.
  TensorMap q_map, dout_map, k_map, v_map;
  int box_heads;

  SelectParams p;
  int dense_limit;  // for dense_positions, or 0 if dense_sm90.cu does not run
  int group, slots, piece, piece_log2, pieces;
  Divisor by_group, by_slots;
  int window_tokens, window_pairs, windows_per_head, windows, chunk_windows;
  int item_entries;     // at most
  int64_t chunk_items;  // at most
  int lists;            // per piece: 1, or one per warp when the order must repeat

  int *chosen;      // [windows, window_pairs]: each pair's piece, or -1
  int *first_keys;  // [windows, window_pairs]: the first row of that piece in k, -1 or DENSE_ROW
  int *entries;     // [windows, window_pairs]: the numbers of the window's pairs, sorted by piece
  int *counters;    // [windows, pieces, lists], or NULL if they fit in shared memory
  Item *items;      // [chunks, chunk_items]
  Queue *queues;    // [chunks]

  // The chunk in hand. A pair's weights are [piece / 16, group, 16], in q's dtype; each 16 keys are
  // in the order 0 1 8 9 2 3 10 11 ..., so that a lane reads its part of a fragment at once.
  int chunk;
  void *weights;  // [chunk_windows, window_pairs] pairs and a spare; NULL in a backward without dq
  float *peaks;   // forward: [chunk_windows, window_pairs, group, 2], see scores.cuh

  RowFacts *facts;           // backward: [B, TQ, HQ]
  RowFacts *no_facts;        // MOST_BOX_HEADS of zeros
  float *dk_sums, *dv_sums;  // backward: [B, TK, H, summed_width], or NULL
};

struct Window {
  int batch, head, first_token, tokens;
};

HOST_DEVICE Window window_of(const Plan *plan, int number) {
  const int line = number / plan->windows_per_head, heads = (int)plan->p.k.shape[2];
  const int first = (number - line * plan->windows_per_head) * plan->window_tokens;
  const Window window = {line / heads, line % heads, first,
                         (int)min64(plan->window_tokens, plan->p.q.shape[1] - first)};
  return window;
}

HOST_DEVICE const RowFacts *facts_of(const Plan *plan, HeadRow row) {
  const int64_t *shape = plan->p.q.shape;
  return plan->facts + (row.batch * shape[1] + row.token) * shape[2] + row.head;
}

// The length of a row of dk_sums or dv_sums.
HOST_DEVICE int summed_width(int64_t width) { return ((int)width + 7) / 8 * 8; }

constexpr int MOST_BOX_HEADS = 16;
constexpr int INDEX_WARPS = 32;
constexpr int SHARED_COUNTERS = 8192;

Status select_index(const Plan *plan, const Call *call);
Status select_row_facts(const Plan *plan, const Call *call);
Status select_dense_sm90(const SelectParams *p, const Call *call, int limit);
Status select_scores_sm80(const Plan *plan, const Call *call);
Status select_scores_sm90(const Plan *plan, const Call *call);
Status select_key_gradients_sm80(const Plan *plan, const Call *call);
Status select_key_gradients_sm90(const Plan *plan, const Call *call);
Status select_streamed_key_gradients_sm90(const Plan *plan, const Call *call);
Status select_blend_sm80(const Plan *plan, const Call *call, bool forward);
Status select_blend_sm90(const Plan *plan, const Call *call, bool forward);
// Without a plan, for few rows.
double split_scratch_bytes(const SelectParams *p);
Status select_split(const SelectParams *p, const Call *call);
// Without tensor cores, for fp32.
Status select_plain_fwd(const SelectParams *p, const Call *call);
Status select_plain_bwd(const Plan *plan, const Call *call);
