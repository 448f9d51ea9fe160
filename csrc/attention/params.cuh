// The parameters that attention's CUDA kernels share.
//
// There are three passes. In each, a block of threads keeps a tile of one side's rows *resident*
// and *streams* the other side past it, one *step* at a time. No two blocks write the same output,
// so results repeat bit for bit.
//
//   pass      resident  streamed  computes
//   FWD       q         k, v      S = q k',  o += P v
//   BWD_DQ    q, do     k, v      S, dP = do v',  dq += dS k
//   BWD_DKDV  k, v      q, do     S', dP',  dk += dS' q,  dv += P' do
//
// So operand 0 of both sides gives S and operand 1 gives dP. Output 0 is dS times streamed operand
// 0, and output 1 is P times streamed operand 1.
#pragma once

#include "attention/attention.h"
#include "cuda/divisor.cuh"
#include "cuda/epilogue.cuh"

namespace attention {

enum Pass { FWD, BWD_DQ, BWD_DKDV };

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

// An item is one tile of one batch-head. Items are numbered section by section, a section being as
// many batch-heads as L2 holds, and within a section the tiles with the most causal work come
// first. The last section may be larger than the others.
struct Schedule {
  int tiles, items, sections;
  Divisor heads, section_items, section_batch_heads, last_batch_heads;
  int *claimed;  // counts the items handed out after the first round; NULL for a fixed order
};

struct Params {
  AttentionParams a;
  MaskTiles mask;
  Schedule schedule;
  float *delta;   // fp32 [B, HQ, TQ]: sum(do o) - dlse
  int *counters;  // in the backward, a zeroed Schedule.claimed for each of the two passes
  // The previous kernel is a BWD_DQ whose results are not needed, so this one may run
  // beside it.
  bool independent;
  uint4 *stash;  // large_head_sm90's: [blocks][stash_vectors][consumer threads]
  int stash_vectors;
  float scale, softcap;
  Divisor pool, group;  // the latter is HQ / H
  Divisor splits;       // BWD_DKDV cuts each group into this many parts, each a head of dk and dv
  int split_heads;      // group / splits
  int block_shift;      // log2(block)
  int mask_block;       // see block_iterator.cuh
  bool plain;           // 16-bit operands, no soft cap, no ALiBi and a positive scale
  bool output_vectors[2];
};

struct WorkTile {
  Sequence s;
  int sequence;
  int head;  // of the output
  int row;   // the first, within the sequence
};

#define KEYS_RESIDENT (PASS == BWD_DKDV)

HOST_DEVICE const Tensor *side_operand(const Params &p, bool keys, int operand) {
  return keys ? (operand ? &p.a.v : &p.a.k) : (operand ? &p.a.dout : &p.a.q);
}

HOST_DEVICE const Tensor *pass_output(const Params &p, Pass pass, int output) {
  if (pass == BWD_DKDV) return output ? &p.a.dv : &p.a.dk;
  return pass == FWD ? &p.a.o : &p.a.dq;
}

HOST_DEVICE bool writes_output(const Params &p, Pass pass, int output) {
  return (pass == BWD_DKDV || output == (pass == FWD)) && given(pass_output(p, pass, output));
}

HOST_DEVICE bool adds_output(const Params &p, Pass pass) {
  return pass != FWD && p.a.accumulate && (pass == BWD_DQ || p.splits.value == 1);
}

DEVICE int side_start(const WorkTile &t, bool keys) { return keys ? t.s.k_start : t.s.q_start; }
DEVICE int side_length(const WorkTile &t, bool keys) { return keys ? t.s.k_length : t.s.q_length; }

// The index of a query in `delta`.
DEVICE int64_t query_index(const Params &p, const WorkTile &t, int head, int row) {
  return (t.s.batch * p.a.q.shape[2] + head) * p.a.q.shape[1] + t.s.q_start + row;
}

// The offset of a query in lse, or in a tensor like it.
DEVICE int64_t query_offset(const Tensor &x, const WorkTile &t, int head, int row) {
  return offset_of(&x, t.s.batch, t.s.q_start + row, head);
}

DEVICE float *lse_of(const Params &p, const WorkTile &t, int head, int row) {
  return (float *)p.a.lse.data + query_offset(p.a.lse, t, head, row);
}

// Writes N columns, from `column` on, of the 16 rows of a tile that `warp` holds.
template <typename T, Pass PASS, int N>
DEVICE void store_output(const Params &p, const WorkTile &t, int warp, int output, int column,
                         const float *x, char *staging) {
  if (!writes_output(p, PASS, output)) return;
  const Tensor *out = pass_output(p, PASS, output);
  const int row = t.row + 16 * warp;
  const int64_t offset =
      offset_of(out, t.s.batch, side_start(t, KEYS_RESIDENT) + row, t.head) + column;
  Destination to = {
      (T *)out->data + offset,     out->stride[1],           side_length(t, KEYS_RESIDENT) - row,
      (int)out->shape[3] - column, p.output_vectors[output], adds_output(p, PASS)};
  if (is_f32<T> || (KEYS_RESIDENT && p.splits.value > 1)) {
    to.data = (float *)out->data + offset;
    to.add = is_f32<T> && to.add;  // as adds_output says, but known at compile time
    store_fragment_f32<N>(to, x);
  } else if constexpr (!is_f32<T>) {
    store_fragment<T, N>(to, x, staging);
  }
}

// mask_tiles.cu
Status summarise_mask(Params *p, const Call *call);
// bwd_preprocess.cu
Status compute_delta(const Params &p, const Call *call);
// combine.cu
Status fill_unpacked_rows(const Tensor *t, const Tensor *offsets, float value, const Call *call);
Status sum_splits(const Tensor *to, const Tensor *parts, bool accumulate, const Call *call);

Status generic_sm80(Params p, Pass pass, const Call *call);
Status bias_bwd_sm80(const Params &p, const Call *call);
Status fwd_sm90(const Params &p, const Call *call);
Status bwd_two_pass_sm90(const Params &p, Pass pass, const Call *call);
Status bwd_sm90(const Params &queries, const Params &keys, const Call *call);
Status reserve_stash_sm90(Params *p, Pass pass, const Call *call);
Status large_head_sm90(const Params &p, Pass pass, const Call *call);

// Head sizes past these take large_head_sm90.
constexpr int MAX_RESIDENT_FWD = 256, MAX_RESIDENT_BWD = 160;
constexpr int MAX_FUSED_BWD = 128;

HOST_DEVICE int64_t widest_head(const Params &p) { return max64(p.a.k.shape[3], p.a.v.shape[3]); }
HOST_DEVICE bool has_large_head(const Params &p, Pass pass) {
  return widest_head(p) > (pass == FWD ? MAX_RESIDENT_FWD : MAX_RESIDENT_BWD);
}

}  // namespace attention
