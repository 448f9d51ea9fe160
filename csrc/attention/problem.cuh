// What attention's CUDA kernels share: their parameters and their division of work.
//
// There are three passes. In each, a block of threads owns a tile of rows of one side and streams
// the other side past it, so no two blocks write the same output and results repeat bit for bit.
//
//   pass            owns    streams   computes
//   FORWARD         q       k, v      S = q k',  o += P v
//   QUERY_GRADIENT  q, do   k, v      S, dP = do v',  dq += dS k
//   KEY_GRADIENT    k, v    q, do     S', dP',  dk += dS' q,  dv += P' do
//
// So operand 0 of both sides gives S and operand 1 gives dP; output 0 weighs streamed operand 0 by
// dS, and output 1 weighs streamed operand 1 by P.
#pragma once

#include "attention/attention.h"
#include "cuda/divisor.cuh"
#include "cuda/epilogue.cuh"

enum Pass { FORWARD, QUERY_GRADIENT, KEY_GRADIENT };

// The mask tensor, summarised in square tiles.
constexpr int MASK_TILE = 64;
enum MaskKind : uint8_t { SOME_SHOWN = 1, SOME_HIDDEN = 2, SOME_BIASED = 4 };

// The bits of a word are ordered so that each lane of a fragment finds its 16 entries together.
HOST_DEVICE int mask_position(int bit) { return bit % 16 / 2 * 8 + bit / 16 * 2 + bit % 2; }

struct MaskTiles {
  uint8_t *kinds;               // MaskKind bits; NULL without a mask
  uint64_t *by_query, *by_key;  // per tile, a word of shown entries for each query, and each key
  int stride[4];                // in tiles: batch, head, query, key; 0 where the mask broadcasts
};

// An item is one tile of one lane, a lane being a head of a batch entry. Items are numbered section
// by section, and within a section of lanes the tiles with the most causal work come first. The
// last section may have more lanes than the others.
struct Schedule {
  int tiles, items, sections;
  Divisor heads, section_items, section_lanes, last_lanes;
  int *claimed;  // counts the items handed out after the first round; NULL for a fixed order
};

struct Problem {
  AttentionParams a;
  MaskTiles mask;
  Schedule schedule;
  // fp32 [B, HQ, TQ]. delta = sum(do o) - dlse. With an additive mask, -log(sum(exp(logit - lse))):
  // that is not 0 where huge biases leave no room in lse for the log of the sum.
  float *delta, *correction;
  int *counters;  // in the backward, a zeroed Schedule.claimed for each of the two passes
  // The previous kernel is a QUERY_GRADIENT whose results are not needed, so this one may run
  // beside it.
  bool independent;
  uint4 *stash;  // attention_wide_sm90's: [blocks][stash_vectors][consumer threads]
  int stash_vectors;
  float scale, softcap;
  Divisor pool, group;  // the latter is HQ / H
  Divisor splits;   // KEY_GRADIENT cuts each group into this many parts, each a head of dk and dv
  int split_heads;  // group / splits
  int block_shift;  // log2(block)

  int granule;  // see walk.cuh

  bool plain;  // no soft cap, no ALiBi and a positive scale
  bool output_vectors[2];
};

struct Tile {
  Sequence s;
  int sequence;
  int head;  // of the output
  int row;   // the first, within the sequence
};

#define KEYS_OWN (PASS == KEY_GRADIENT)

HOST_DEVICE const Tensor *side_operand(const Problem &p, bool keys, int operand) {
  return keys ? (operand ? &p.a.v : &p.a.k) : (operand ? &p.a.dout : &p.a.q);
}

HOST_DEVICE const Tensor *pass_output(const Problem &p, Pass pass, int output) {
  if (pass == KEY_GRADIENT) return output ? &p.a.dv : &p.a.dk;
  return pass == FORWARD ? &p.a.o : &p.a.dq;
}

HOST_DEVICE bool writes_output(const Problem &p, Pass pass, int output) {
  return (pass == KEY_GRADIENT || output == (pass == FORWARD)) &&
         given(pass_output(p, pass, output));
}

HOST_DEVICE bool adds_output(const Problem &p, Pass pass) {
  return pass != FORWARD && p.a.accumulate && (pass == QUERY_GRADIENT || p.splits.value == 1);
}

DEVICE int side_start(const Tile &t, bool keys) { return keys ? t.s.k_start : t.s.q_start; }
DEVICE int side_length(const Tile &t, bool keys) { return keys ? t.s.k_length : t.s.q_length; }

// The index of a query in `delta` and `correction`.
DEVICE int64_t query_index(const Problem &p, const Tile &t, int head, int row) {
  return (t.s.batch * p.a.q.shape[2] + head) * p.a.q.shape[1] + t.s.q_start + row;
}

DEVICE float *lse_of(const Problem &p, const Tile &t, int head, int row) {
  return (float *)p.a.lse.data + offset_of(&p.a.lse, t.s.batch, t.s.q_start + row, head);
}

// False for the unused numbers of a packed batch.
template <Pass PASS, int ROWS>
DEVICE bool find_tile(const Problem &p, int item, Tile *tile) {
  const Schedule &order = p.schedule;
  const int section = min(divide(item, order.section_items), order.sections - 1);
  const Divisor lanes = section == order.sections - 1 ? order.last_lanes : order.section_lanes;
  const int rest = item - section * order.section_items.value, rank = divide(rest, lanes);
  const int lane = section * order.section_lanes.value + rest - rank * lanes.value;
  const int number = KEYS_OWN ? rank : order.tiles - 1 - rank, batch = divide(lane, order.heads);
  const int queries = (int)p.a.q.shape[1];
  *tile = {{batch, 0, queries, 0, (int)p.a.k.shape[1], (int)p.a.tokens - queries},
           batch,
           lane - batch * (int)order.heads.value,
           number * ROWS};
  if (RARELY(given(&p.a.cu_q))) {
    const PackedTile found = packed_tile(KEYS_OWN ? &p.a.cu_cmp : &p.a.cu_q,
                                         side_operand(p, KEYS_OWN, 0)->shape[1], ROWS, number);
    *tile = {attention_sequence(&p.a, found.sequence), (int)found.sequence, tile->head,
             (int)found.row};
  }

  return tile->row < side_length(*tile, KEYS_OWN);
}

// Writes N columns, from `column` on, of the 16 rows of a tile that `warp` holds.
template <typename T, Pass PASS, int N>
DEVICE void store_output(const Problem &p, const Tile &t, int warp, int output, int column,
                         const float *x, char *staging) {
  if (!writes_output(p, PASS, output)) return;
  const Tensor *out = pass_output(p, PASS, output);
  const int row = t.row + 16 * warp;
  const int64_t offset = offset_of(out, t.s.batch, side_start(t, KEYS_OWN) + row, t.head) + column;
  Destination to = {(T *)out->data + offset,        out->stride[1],
                    side_length(t, KEYS_OWN) - row, (int)out->shape[3] - column,
                    p.output_vectors[output],       adds_output(p, PASS)};
  if (is_f32<T> || (KEYS_OWN && p.splits.value > 1)) {
    to.data = (float *)out->data + offset;
    to.add = is_f32<T> && to.add;  // as adds_output says, but known at compile time
    store_fragment_f32<N>(to, x);
  } else if constexpr (!is_f32<T>) {
    store_fragment<T, N>(to, x, staging);
  }
}

// cuda.cu: fills in the schedule and the granule for tiles of `rows` and steps of `columns`.
Status plan_schedule(Problem *p, Pass pass, int rows, int columns, const Call *call);

// mask.cu
Status summarise_mask(Problem *p, const Call *call);
// rows.cu
Status compute_delta(const Problem &p, const Call *call);
Status fill_unpacked_rows(const Tensor *t, const Tensor *offsets, float value, const Call *call);
Status sum_splits(const Tensor *to, const Tensor *parts, bool accumulate, const Call *call);

Status attention_sm80(Problem p, Pass pass, const Call *call);
Status mask_gradient_sm80(const Problem &p, const Call *call);
Status attention_fwd_sm90(const Problem &p, const Call *call);
Status attention_bwd_sm90(const Problem &p, Pass pass, const Call *call);
Status attention_fused_sm90(const Problem &queries, const Problem &keys, const Call *call);
Status reserve_stash_sm90(Problem *p, Pass pass, const Call *call);
Status attention_wide_sm90(const Problem &p, Pass pass, const Call *call);

// Head sizes past these take attention_wide_sm90.
constexpr int MAX_RESIDENT_FWD = 256, MAX_RESIDENT_BWD = 160;
constexpr int MAX_FUSED_BWD = 128;

HOST_DEVICE int64_t widest_head(const Problem &p) { return max64(p.a.k.shape[3], p.a.v.shape[3]); }
HOST_DEVICE bool is_wide(const Problem &p, Pass pass) {
  return widest_head(p) > (pass == FORWARD ? MAX_RESIDENT_FWD : MAX_RESIDENT_BWD);
}
