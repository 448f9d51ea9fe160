// Attention: o = dropout(softmax(logits)) v, over the keys that each query may see.
//
//   logit = cap(scale * q.k) - slope * |p - j| + mask,   cap(s) = softcap * tanh(s / softcap)
//
// Within a sequence, query row t has position p = t + (key tokens) - (query rows), and key j is
// visible if it is in visible_keys(), the pattern holds its block, and a bool mask is true there.
// A head's sink is one more logit in the softmax, with no value. A row that sees no key, or only
// logits of -inf, has o = 0, no gradients of q, k and v, and its sink or -inf as lse.
#pragma once

#include "core/call.h"
#include "core/sequences.h"

BEGIN_C

#define MAX_HEAD_SIZE 1024
#define MAX_LENGTH (1 << 29)  // of TQ, TK and `tokens`, so that positions fit in an int
#define UNBOUNDED (1 << 30)   // the checks turn a negative or larger window side into this

typedef struct {
  Tensor q, k, v;  // [B, TQ, HQ, K], [B, TK, H, K], [B, TK, H, V]
  // Bool or floating, [B or 1, HQ or 1, TQ or 1, TK or 1]. When packed, it counts rows from the
  // start of q and k, not of the sequence.
  Tensor mask;
  // Contiguous bool [HQ or 1, ceil(TQ / block), ceil(TK / block)]. Not with cu_q.
  Tensor pattern;
  Tensor slopes;       // fp32 [sequences or 1, HQ]
  Tensor cu_q, cu_k;   // both or neither; in tokens
  Tensor sinks;        // floating [HQ]
  Tensor key_lengths;  // integers [sequences]: each has only its first so many keys
  // Integers [sequences, pages], forward only, and needs key_lengths. k and v are then
  // [N, page, H, D], and key j of sequence n is row j % page of their entry page_table[n, j /
  // page].
  Tensor page_table;
  int64_t keys;  // TK, or pages * page; set by the checks
  Tensor seed;   // int64 [1], given exactly when dropout_p > 0
  int64_t block;
  int64_t pattern_keys;  // how many keys the pattern shows a row, on average; only a hint
  int64_t left, right;   // keys on each side of the position; causal is right = 0
  double scale;
  double softcap;  // 0 for none
  double dropout_p;

  // With pool > 1, each key stands for `pool` tokens, and a query sees the complete keys up to its
  // position. `tokens`, or cu_k when packed, counts the keys' tokens. No other masking
  // applies.
  int64_t pool, tokens;
  Tensor cu_cmp;  // the offsets of the rows of k and v; without pooling the checks set it to cu_k

  Tensor o;    // [B, TQ, HQ, V], with contiguous rows
  Tensor lse;  // fp32 [B, TQ, HQ], natural log, any strides; forward may leave it out
  // Optional, [B, TQ, HQ] in q's dtype: a row's weights are this times exp(logit - lse). It is 1
  // but for the rounding of lse, which beside large logits loses the whole log of the row sum.
  Tensor lse_correction;

  // Backward only. `dout` is given; the others may be absent. The gradients have contiguous rows.
  Tensor dout, dlse;
  Tensor delta;  // fp32 [B, TQ, HQ]: the sum of dout * o over each row, if the caller has it
  // Floating [B, TQ, HQ], and not with dlse or dsinks: dout is the gradient of gate * o.
  Tensor gate;
  Tensor dq, dk, dv;
  Tensor dmask;   // floating, in the mask's shape, summed over its broadcast dimensions
  Tensor dsinks;  // floating [HQ]
  bool deterministic;
  bool accumulate;  // adds to dq, dk and dv instead of overwriting them
} AttentionParams;

// attention.c: the checks and the choice of kernel. Every element of each output is written.
Status attention_fwd(AttentionParams *p, const Call *call);
Status attention_bwd(AttentionParams *p, const Call *call);

// These get checked parameters in which q has elements and there is a sequence.
Status attention_fwd_cpu(const AttentionParams *p);
Status attention_bwd_cpu(const AttentionParams *p);
Status attention_fwd_cuda(const AttentionParams *p, const Call *call);
Status attention_bwd_cuda(const AttentionParams *p, const Call *call);

// One batch entry or packed sequence.
typedef struct {
  int batch;
  int q_start, q_length, k_start, k_length;
  int shift;  // p = t + shift
} Sequence;

HOST_DEVICE int64_t attention_sequences(const AttentionParams *p) {
  return given(&p->cu_q) ? sequence_count(&p->cu_q) : p->q.shape[0];
}

HOST_DEVICE Sequence attention_sequence(const AttentionParams *p, int64_t n) {
  const Span q = sequence_span(&p->cu_q, n, p->q.shape[1]);
  Span k = {0, p->keys};
  if (!given(&p->page_table)) k = sequence_span(&p->cu_cmp, n, p->keys);
  if (given(&p->key_lengths))
    k.length = clamp64(load_index(&p->key_lengths, n * p->key_lengths.stride[0]), 0, k.length);
  const int64_t tokens = p->pool > 1 ? sequence_span(&p->cu_k, n, p->tokens).length : k.length;
  const Sequence s = {
      given(&p->cu_q) ? 0 : (int)n, (int)q.start, (int)q.length, (int)k.start, (int)k.length,
      (int)(tokens - q.length)};
  return s;
}

// The entry of k and v that is page number `page` of sequence n. A bad one is clamped.
HOST_DEVICE int page_of(const AttentionParams *p, int64_t n, int64_t page) {
  const Tensor *table = &p->page_table;
  return (int)clamp64(load_index(table, offset_of(table, n, page, 0)), 0, p->k.shape[0] - 1);
}

typedef struct {
  int begin, end;  // empty if end <= begin
} Range;

HOST_DEVICE Range clipped_range(int begin, int end, int length) {
  const Range range = {begin > 0 ? begin : 0, end < length ? end : length};
  return range;
}

HOST_DEVICE Range visible_keys(const AttentionParams *p, const Sequence *s, int row) {
  const int position = row + s->shift;
  if (p->pool > 1) return clipped_range(0, (position + 1) / (int)p->pool, s->k_length);
  return clipped_range(position - (int)p->left, position + (int)p->right + 1, s->k_length);
}

// The query rows that see a key: the same relation, read the other way.
HOST_DEVICE Range visible_queries(const AttentionParams *p, const Sequence *s, int key) {
  if (p->pool > 1) {
    const int last_token = (int)min64((key + 1) * p->pool - 1, UNBOUNDED);
    return clipped_range(last_token - s->shift, s->q_length, s->q_length);
  }
  const int row = key - s->shift;
  return clipped_range(row - (int)p->right, row + (int)p->left + 1, s->q_length);
}

// MurmurHash3's finaliser.
HOST_DEVICE uint32_t scramble(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6bU;
  x = (x ^ x >> 13) * 0xc2b2ae35U;
  return x ^ x >> 16;
}

// Dropout gives each query and each key of a head an odd factor, by a hash of the seed and its
// place in q or k. It keeps an entry if the two factors' product, modulo 2^32, reaches the
// threshold. That is multiply-shift hashing: the entries of any row or column are independent, each
// costs one multiplication, and every kernel sees the same mask whatever its tiles.
HOST_DEVICE uint32_t dropout_stream(const AttentionParams *p, int batch, int head, bool keys) {
  const uint64_t seed = *(const uint64_t *)p->seed.data;
  const uint32_t stream = ((uint32_t)batch * (uint32_t)p->q.shape[2] + head) * 2 + keys;
  return scramble(scramble((uint32_t)seed + stream) ^ (uint32_t)(seed >> 32));
}

HOST_DEVICE uint32_t dropout_factor(uint32_t stream, int row) {
  return scramble(stream + (uint32_t)row * 0x9e3779b9U) | 1;
}

static inline uint32_t dropout_threshold(const AttentionParams *p) {
  return (uint32_t)(p->dropout_p * 0x1p32);
}

END_C
