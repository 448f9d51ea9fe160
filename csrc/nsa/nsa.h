// Native Sparse Attention: selection, the gated sum of the branches, and pooling.
// The compression and window branches are calls to attention.h.
//
// Within a sequence, query row t has position p = t + (key tokens) - (query rows). A slot of value
// j stands for the keys [j * block, (j + 1) * block) up to p, and one softmax spans a row's slots.
// A row with no usable slot has o = 0, a row sum of 0 and no gradients.
#pragma once

#include <float.h>

#include "core/call.h"
#include "core/sequences.h"

BEGIN_C

#define NSA_MAX_HEAD_SIZE 256
#define NSA_MAX_LENGTH (1 << 29)  // so that positions and block numbers fit in an int

enum { SELECTION, COMPRESSION, WINDOW, BRANCHES };

typedef struct {
  Tensor o;        // [B, TQ, HQ, V]
  Tensor gate;     // [B, TQ, HQ], of any floating dtype; absent means 1
  Tensor d_o;      // gate * dout: backward only, optional, and never for selection
  union {          // fp32 [B, TQ, HQ]
    Tensor delta;  // optional: the sum over each row of d_o * o, or without d_o of dout * o
    Tensor dlse;   // selection alone, optional, and not with a gate: the gradient of its lse
  };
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
  // fp32 [B, TQ, HQ, 2], for backward alone: the row max and the row sum of the softmax. One
  // float would lose the sum beside a large max.
  Tensor lse;

  // Backward only. `dout` is given; the others may be absent. All outputs are contiguous.
  Tensor dout, dq, dk, dv;
  bool deterministic;
} SelectParams;

// Compression or the window, as attention.h ran it.
typedef struct {
  Tensor k, v;  // absent for a window over selection's, whose dk and dv it then adds to
  Tensor lse, correction;
  Tensor dk, dv;  // optional
} DenseBranch;

enum { DENSE_COMPRESSION, DENSE_WINDOW, DENSE_BRANCHES };

// Where it is faster, the backward of selection also takes that of each other branch that has a
// delta. Otherwise it leaves their dk and dv unwritten, and the caller goes on to attention_bwd.
typedef struct {
  SelectParams selection;
  DenseBranch dense[DENSE_BRANCHES];
  Tensor cu_cmp;
  int64_t size, stride, window;  // of compression's entries; the keys in the window
  bool took_branches;            // the answer
} SelectBwdParams;

// The offsets of packed sequences after pooling: running sums of entry_count().
typedef struct {
  Tensor cu_k;    // [N + 1]
  Tensor cu_cmp;  // contiguous int32 [N + 1]
  int64_t tokens, block, stride;
} OffsetParams;

// Row c of a sequence's part of `pooled` is the mean of its tokens [c * block, (c + 1) * block),
// or with a stride, which divides `block`, of [c * stride, c * stride + block). Packed parts follow
// one another, and the rows after the last are zero.
typedef struct {
  Tensor tokens;        // [B, T, H, D]
  Tensor pooled;        // [B, entry_count(T), H, D], or [1, T / pool_step() + N, H, D] when packed
  Tensor cu_k, cu_cmp;  // both or neither; cu_cmp is what nsa_pool_offsets writes
  int64_t block;
  int64_t stride;  // 0 for none
  bool backward;   // writes the gradient of `tokens`, given that of `pooled`
} PoolParams;

// nsa.c: the checks. Every element of each output is written.
Status nsa_select_fwd(SelectParams *p, const Call *call);
Status nsa_select_bwd(SelectBwdParams *all, const Call *call);
Status nsa_pool_offsets(OffsetParams *p, const Call *call);
Status nsa_pool(PoolParams *p, const Call *call);

// These get checked parameters.
Status select_fwd_cpu(const SelectParams *p);
Status select_bwd_cpu(const SelectParams *p, const Call *call);
Status select_fwd_cuda(SelectParams *p, const Call *call);
Status select_bwd_cuda(SelectBwdParams *all, const Call *call);
Status pool_offsets_cpu(const OffsetParams *p);
Status pool_offsets_cuda(const OffsetParams *p, const Call *call);
Status pool_cpu(const PoolParams *p);
Status pool_cuda(const PoolParams *p, const Call *call);

// One head of one token.
typedef struct {
  int batch, token, head;
} HeadRow;

// Where a query row stands among the keys.
typedef struct {
  int sequence;
  int first_key;  // of its sequence
  int position;   // negative if it sees no key
} QueryPosition;

HOST_DEVICE bool is_padding(const Tensor *cu_q, int64_t row, int64_t rows) {
  return given(cu_q) && row >= sequence_start(cu_q, sequence_count(cu_q), rows);
}

HOST_DEVICE QueryPosition position_of(const Tensor *cu_q, const Tensor *cu_k, int64_t row,
                                      int64_t rows, int64_t keys) {
  QueryPosition place = {0, 0, -1};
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

HOST_DEVICE QueryPosition query_position(const SelectParams *p, int64_t row) {
  return position_of(&p->cu_q, &p->cu_k, row, p->q.shape[1], p->k.shape[1]);
}

HOST_DEVICE int64_t head_row_count(const SelectParams *p) { return element_count(&p->lse) / 2; }

// A token's place in an array [B, H, TQ].
HOST_DEVICE int64_t token_index(const SelectParams *p, int batch, int head, int token) {
  return (batch * p->k.shape[2] + head) * p->q.shape[1] + token;
}

// How many 32-bit words hold a bit for each of a token's slots.
HOST_DEVICE int slot_words(const SelectParams *p) { return ((int)p->indices.shape[3] + 31) / 32; }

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

// `rows` cut into tiles that restart in each sequence, numbered as in sequences.h.
HOST_DEVICE int64_t tile_count(const Tensor *offsets, int64_t rows, int64_t tile) {
  return given(offsets) ? packed_tile_count(offsets, rows, tile) : ceil_div(rows, tile);
}

typedef struct {
  int sequence;
  int first, count;  // an unused number has no rows
} RowTile;

HOST_DEVICE RowTile find_rows(const Tensor *offsets, int64_t rows, int64_t tile, int64_t number) {
  PackedTile found = {0, number * tile};
  if (given(offsets)) found = packed_tile(offsets, rows, tile, number);
  const Span span = sequence_span(offsets, found.sequence, rows);
  const RowTile result = {(int)found.sequence, (int)(span.start + found.row),
                          (int)clamp64(span.length - found.row, 0, tile)};
  return result;
}

// The pooled rows of a sequence. Without a stride, a short last block has one too.
HOST_DEVICE int64_t entry_count(int64_t length, int64_t block, int64_t stride) {
  return stride == 0 ? ceil_div(length, block) : max64(length - block + stride, 0) / stride;
}

HOST_DEVICE int pool_step(const PoolParams *p) {
  return (int)(p->stride > 0 ? p->stride : p->block);
}

// What a pooled row stands for. A row of the unused tail has no tokens.
typedef struct {
  int64_t start;
  int length;
  int owned;   // its first so many tokens lie in no later entry, so it writes their gradients
  int number;  // within its sequence
} Entry;

HOST_DEVICE Entry pooled_entry(const PoolParams *p, int64_t row) {
  Entry entry = {0, 0, 0, 0};
  int64_t n = 0;
  if (given(&p->cu_cmp)) {
    n = sequence_of_row(&p->cu_cmp, row, p->pooled.shape[1]);
    if (n == sequence_count(&p->cu_cmp)) return entry;
    row = max64(row - sequence_start(&p->cu_cmp, n, p->pooled.shape[1]), 0);
  }
  const Span all = sequence_span(&p->cu_k, n, p->tokens.shape[1]);
  const int64_t step = pool_step(p), rest = all.length - row * step;
  entry.start = all.start + row * step;
  entry.length = (int)clamp64(rest, 0, p->block);
  entry.owned = rest - step < p->block ? entry.length : (int)step;
  entry.number = (int)row;
  return entry;
}

// How many entries before this one hold its token t too.
HOST_DEVICE int earlier_holders(const PoolParams *p, Entry entry, int t) {
  return (int)min64(entry.number, ((int)p->block - 1 - t) / pool_step(p));
}

// Whether some tokens may lie in no entry.
HOST_DEVICE bool leaves_tokens(const PoolParams *p) { return given(&p->cu_k) || p->stride > 0; }

END_C
