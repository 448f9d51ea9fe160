// Native Sparse Attention: selection, the gated sum of the branches, pooling and top-k.
// The compression and window branches are calls to attention.h.
//
// Within a sequence, query row t has position p = t + (key tokens) - (query rows). A slot of value j
// stands for the keys [j * block, (j + 1) * block) up to p, and one softmax spans a row's slots.
// A row with no usable slot has o = 0, lse = -inf and no gradients.
#pragma once

#include "core/call.h"
#include "core/sequences.h"

BEGIN_C

#define NSA_MAX_HEAD_SIZE 256
#define NSA_MAX_LENGTH (1 << 29)  // so that positions and block numbers fit in an int
#define BRANCHES 3                // selection first
#define LOWEST_PEAK (-3e38F)      // starts a running maximum: unlike -inf, it can be subtracted

typedef struct {
  Tensor o;       // [B, TQ, HQ, V]
  Tensor gate;    // [B, TQ, HQ], of any floating dtype; absent means 1
  Tensor d_o;     // backward only, optional, and never for selection
  Tensor d_gate;  // backward only, optional
} Branch;

typedef struct {
  Tensor q, k, v;     // [B, TQ, HQ, K], [B, TK, H, K], [B, TK, H, V]
  Tensor indices;     // [B, TQ, H, S]
  Tensor counts;      // [B, TQ, H], optional: the leading slots that count
  Tensor cu_q, cu_k;  // both or neither
  int64_t block;
  double scale;
  // Forward writes selection's own o if it is given, and backward needs it. The others are inputs.
  Branch branches[BRANCHES];
  Tensor out;  // forward only: the sum of gate * o
  Tensor lse;  // fp32 [B, TQ, HQ], natural log

  // Backward only. `dout` is given; the others may be absent. All outputs are contiguous.
  Tensor dout, dq, dk, dv;
  bool deterministic;
} SelectParams;

// Row c of a sequence's part of `pooled` is the mean of its tokens [c * block, (c + 1) * block).
// Packed parts follow one another, and the rows after the last are zero.
typedef struct {
  Tensor tokens;             // [B, T, H, D]
  Tensor pooled;             // [B, ceil(T / block), H, D], or [1, T / block + N, H, D] when packed
  Tensor cu_tokens, cu_out;  // both or neither; cu_out is what nsa_pool_offsets writes
  int64_t block;
  bool backward;  // writes the gradient of `tokens`, given that of `pooled`
} PoolParams;

// With C = p / block, a row chooses among blocks 0..C. Blocks 0, C - 1 and C come first, in that
// order; the others follow by falling score, the sum over the group of exp(scale * q.k - lse).
// Ties go to the lower block, and spare slots hold -1.
typedef struct {
  Tensor q, k;                   // [B, TQ, HQ, K], and pooled keys [B, rows, H, K]
  Tensor lse;                    // fp32 [B, TQ, HQ], of the compression branch
  Tensor cu_q, cu_k, cu_tokens;  // all or none; cu_k counts pooled rows
  int64_t tokens, block;
  double scale;
  Tensor indices;  // contiguous int32 [B, TQ, H, S]
} TopkParams;

// nsa.c: the checks and the choice of kernel. Every element of each output is written.
Status nsa_select_fwd(SelectParams *p, const Call *call);
Status nsa_select_bwd(SelectParams *p, const Call *call);
Status nsa_pool_offsets(PoolParams *p, const Call *call);
Status nsa_pool(PoolParams *p, const Call *call);
Status nsa_topk(TopkParams *p, const Call *call);

// These get checked parameters.
Status select_fwd_cpu(const SelectParams *p);
Status select_bwd_cpu(const SelectParams *p);
Status select_fwd_cuda(SelectParams *p, const Call *call);
Status select_bwd_cuda(SelectParams *p, const Call *call);
void pool_offsets_cpu(const PoolParams *p);
Status pool_offsets_cuda(const PoolParams *p, const Call *call);
Status pool_cpu(const PoolParams *p);
Status pool_cuda(const PoolParams *p, const Call *call);
Status topk_cpu(const TopkParams *p);
Status topk_cuda(TopkParams *p, const Call *call);

// Where a query row stands among the keys.
typedef struct {
  int sequence;
  int first_key;  // of its sequence
  int position;   // negative if it sees no key
} Place;

HOST_DEVICE bool is_padding(const Tensor *cu_q, int64_t row, int64_t rows) {
  return given(cu_q) && row >= sequence_start(cu_q, sequence_count(cu_q), rows);
}

HOST_DEVICE Place place_of(const Tensor *cu_q, const Tensor *cu_k, int64_t row, int64_t rows,
                           int64_t keys) {
  Place place = {0, 0, -1};
  if (given(cu_q)) {
    place.sequence = (int)sequence_of_row(cu_q, row, rows);
    if (place.sequence == sequence_count(cu_q)) return place;
  }
  const Span q = sequence_span(cu_q, place.sequence, rows);
  const Span k = sequence_span(cu_k, place.sequence, keys);
  place.first_key = (int)k.start;
  place.position = (int)(k.length - max64(q.start + q.length - row, 1));
  return place;
}

HOST_DEVICE Place query_place(const SelectParams *p, int64_t row) {
  return place_of(&p->cu_q, &p->cu_k, row, p->q.shape[1], p->k.shape[1]);
}

HOST_DEVICE int group_size(const Tensor *q, const Tensor *k) {
  return (int)q->shape[2] / (int)k->shape[2];
}

// The position of a slot's first key, or -1 if the slot is to be skipped.
HOST_DEVICE int slot_start(const SelectParams *p, int64_t batch, int64_t row, int64_t head,
                           int64_t slot, int position) {
  const Tensor *indices = &p->indices, *counts = &p->counts;
  const int64_t j =
      load_index(indices, offset_of(indices, batch, row, head) + slot * indices->stride[3]);
  if (given(counts) && slot >= load_index(counts, offset_of(counts, batch, row, head))) return -1;
  return j < 0 || j > position || j * p->block > position ? -1 : (int)(j * p->block);
}

// The keys cut into tiles that restart in each sequence, numbered as in sequences.h.
HOST_DEVICE int64_t key_tile_count(const SelectParams *p, int64_t tile) {
  const int64_t keys = p->k.shape[1];
  return given(&p->cu_k) ? packed_tile_count(&p->cu_k, keys, tile) : ceil_div(keys, tile);
}

typedef struct {
  int sequence;
  int first, count;  // rows of k; an unused number has none
} KeyTile;

HOST_DEVICE KeyTile key_tile(const SelectParams *p, int64_t tile, int64_t number) {
  PackedTile found = {0, number * tile};
  if (given(&p->cu_k)) found = packed_tile(&p->cu_k, p->k.shape[1], tile, number);
  const Span span = sequence_span(&p->cu_k, found.sequence, p->k.shape[1]);
  const KeyTile keys = {(int)found.sequence, (int)(span.start + found.row),
                        (int)clamp64(span.length - found.row, 0, tile)};
  return keys;
}

END_C
