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

// The mask tensor, summarised in square tiles. A tile with SOME_BIASED is read from the mask
// itself, and the others from their bits.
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
  Divisor tile_tokens, inner, section_items, section_batch_heads, last_batch_heads;
  bool batch_is_inner;  // batch-heads count through the batch first, and not through the heads
  int *claimed;         // counts the items handed out after the first round; NULL for a fixed order
};

constexpr int BWD_COUNTERS = 3;

struct Params {
  AttentionParams a;
  MaskTiles mask;
  Schedule schedule;
  float *delta;   // fp32 [B, HQ, TQ]: sum(do o) - dlse
  int *counters;  // in the backward, a zeroed Schedule.claimed for each kernel
  // The previous kernel is another pass, whose results are not needed, so this one may run beside
  // it.
  bool independent;
  uint4 *stash;  // large_head_sm90's: [blocks][stash_vectors][consumer threads]
  int stash_vectors;
  float scale, softcap;
  uint32_t lse_mark;          // the bit of lse that asks for lse_correction, or 0: see fold_gates
  uint32_t drop_below;        // dropout_threshold
  float keep_factor;          // 1 / (1 - dropout_p)
  Divisor pool, group, page;  // `group` is HQ / H

  // Packed GQA, in FWD: row r of a tile is head r % pack of token r / pack, so that the heads of a
  // group share each load of k and v. Elsewhere it is 1.
  Divisor pack;
  // FWD cuts each tile's keys into this many parts (split-KV). BWD_DKDV cuts each group into this
  // many, each a head of dk and dv.
  Divisor splits;
  int split_heads;  // BWD_DKDV: group / splits
  // Split-KV's results: fp32 [B * splits, TQ, HQ, V], and the row max and row sum beside each row.
  Tensor partial_o;
  float2 *partial_rows;

  int block_shift;            // log2(block)
  int mask_block, alignment;  // see block_iterator.cuh
  int box_rows;               // of a streamed TMA load: a mask block, or its part within a page
  bool right_edge_only;       // a row sees each step from its first column on
  bool ragged;                // with cu_seqlens or key_lengths
  bool plain;                 // 16-bit operands, no soft cap, no ALiBi and a positive scale
  bool bare_rows;             // the forward has no lse, dropout or split to end a row with
  bool stages_bias;           // the mask's rows are aligned vectors of q's dtype
  bool output_vectors[2];
};

struct WorkTile {
  Sequence s;
  int sequence;
  int head;  // of the output; the first, with packed GQA
  int row;   // the first token, within the sequence
  int split;
};

#define KEYS_RESIDENT (PASS == BWD_DKDV)

HOST_DEVICE const Tensor *side_operand(const Params &p, bool keys, int operand) {
  return keys ? (operand ? &p.a.v : &p.a.k) : (operand ? &p.a.dout : &p.a.q);
}

HOST_DEVICE int side_rows(const Params &p, bool keys) {
  return (int)(keys ? p.a.keys : p.a.q.shape[1]);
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

// The token, within the sequence, of a tile's row. Rows outside it repeat its ends.
template <Pass PASS>
DEVICE int row_token(const Params &p, const WorkTile &t, int row) {
  const int token = t.row + (PASS == FWD ? divide(row, p.pack) : row);
  return min(PASS == BWD_DQ ? max(token, 0) : token, side_length(t, KEYS_RESIDENT) - 1);
}

// The query head of a row of a forward tile.
DEVICE int row_head(const Params &p, const WorkTile &t, int row) {
  return t.head + row - divide(row, p.pack) * (int)p.pack.value;
}

// How many of a tile's rows exist.
template <Pass PASS>
DEVICE int tile_rows(const Params &p, const WorkTile &t) {
  const int tokens = side_length(t, KEYS_RESIDENT) - t.row;
  return PASS == FWD ? min(tokens, (int)p.schedule.tile_tokens.value) * (int)p.pack.value : tokens;
}

// offset_of, which takes fewer instructions for indices that have no sign.
DEVICE int64_t row_of(const Tensor &x, unsigned batch, unsigned token, unsigned head) {
  return offset_of(&x, batch, token, head);
}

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
  const auto destination = [&](const Tensor &out, int batch, int element_bytes) {
    const int64_t offset = row_of(out, batch, side_start(t, KEYS_RESIDENT) + t.row, t.head);
    return Destination{(char *)out.data + (offset + column) * element_bytes,
                       out.stride[1],
                       tile_rows<PASS>(p, t) - 16 * warp,
                       (int)out.shape[3] - column,
                       p.output_vectors[output],
                       adds_output(p, PASS),
                       16 * warp,
                       PASS == FWD ? p.pack : BY_ONE,
                       out.stride[2]};
  };
  const Tensor &out = *pass_output(p, PASS, output);
  const bool split = PASS != BWD_DQ && p.splits.value > 1;
  if (is_f32<T> || RARELY(split)) {
    const int batch = PASS == FWD ? t.s.batch * (int)p.splits.value + t.split : t.s.batch;
    Destination to = destination(PASS == FWD && split ? p.partial_o : out, batch, sizeof(float));
    if (!is_f32<T>) to.add = false, to.vectors = true;  // scratch, whose rows are padded
    store_fragment_f32<N>(to, x);
  } else if constexpr (!is_f32<T>) {
    store_fragment<T, N>(destination(out, t.s.batch, sizeof(T)), x, staging);
  }
}

// mask_tiles.cu
Status summarise_mask(Params *p, const Call *call);
// bwd_preprocess.cu
Status fold_gates(Params *p, const Call *call);
Status compute_delta(const Params &p, const Call *call);
Status compute_sink_gradients(const Params &p, const Call *call);
// combine.cu
struct Fill {
  Tensor tensor;
  float value;
};
Status fill_unpacked_rows(const Tensor *offsets, const Fill (&fills)[3], const Call *call);
Status combine_key_splits(const Params &p, const Call *call);
Status sum_splits(const Tensor *to, const Tensor *parts, bool accumulate, const Call *call);

Status generic_sm80(Params p, Pass pass, const Call *call);
Status bias_bwd_sm80(const Params &p, const Call *call);
Status fwd_sm90(const Params &p, const Call *call);
Status bwd_dq_sm90(const Params &p, const Call *call);
Status bwd_dkdv_sm90(const Params &p, const Call *call);
Status bwd_sm90(const Params &queries, const Params &keys, const Call *call);
Status reserve_stash_sm90(Params *p, Pass pass, const Call *call);
Status large_head_sm90(const Params &p, Pass pass, const Call *call);

constexpr int MAX_RESIDENT_HEAD = 256;     // larger heads take large_head_sm90
constexpr int MAX_SINGLE_PASS_HEAD = 128;  // of bwd_sm90

HOST_DEVICE int64_t widest_head(const Params &p) { return max64(p.a.k.shape[3], p.a.v.shape[3]); }
// An additive mask for each head is most likely a bias. Others mostly hide keys.
HOST_DEVICE bool is_likely_biased(const Params &p) {
  return p.a.mask.dtype != BOOL && p.a.mask.stride[1] != 0;
}
HOST_DEVICE bool has_large_head(const Params &p) { return widest_head(p) > MAX_RESIDENT_HEAD; }

}  // namespace attention
