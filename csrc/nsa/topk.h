// Top-k: the choice of each row's blocks. With C = p / block, a row chooses among blocks 0..C. The
// forced ones come first, and the others follow by falling score. Ties go to the lower block, and
// spare slots hold -1. Row i of k is the *entry* for the tokens [i * stride, i * stride + size).
//
// NSA forces blocks 0, C - 1 and C, in that order. An entry's probability is the sum over the group
// of exp(scale * q.k - lse), or 0 if it ends after p. A block's score sums the entries'
// probabilities, each times the number of strides that it shares with the block.
//
// The *indexer* forces block C. Its entries are single tokens, each head of q chooses for itself,
// and a block's score is the largest scale * q.k among its entries.
#pragma once

#include "nsa/nsa.h"

BEGIN_C

typedef struct {
  Tensor q, k;                // [B, TQ, HQ, K] and [B, rows, heads, K]
  Tensor lse;                 // fp32 [B, TQ, HQ], of the compression branch; NSA only
  Tensor cu_q, cu_k, cu_cmp;  // all or none; cu_cmp counts the rows of k
  int64_t tokens, block;
  int64_t size, stride;  // `stride` divides `size` and `block`
  double scale;
  Tensor indices;  // contiguous int32 [B, TQ, H, S]

  // The checks set these, and for the indexer also cu_cmp, tokens, size and stride.
  bool indexer;
  int block_bits, stride_bits;       // the logarithms of `block` and `stride`
  int block_strides, entry_strides;  // block / stride and size / stride
  int group, sharers;                // HQ / H, and H / the heads of k
} TopkParams;

// nsa.c: the checks.
Status nsa_topk(TopkParams *p, const Call *call);
Status nsa_index_topk(TopkParams *p, const Call *call);

// These get checked parameters.
Status topk_cpu(const TopkParams *p);
Status topk_cuda(TopkParams *p, const Call *call);

// A row's choice: `forced` blocks, then the best of the `scored` from first_scored() on.
typedef struct {
  int own;  // the block C of its position
  int forced, scored;
  int visible;               // the entries that end at or before its position
  int first_entry, entries;  // those of them that overlap the scored blocks
  int first_key;             // the row of k that is its entry 0
} Candidates;

HOST_DEVICE int first_scored(const TopkParams *p) { return p->indexer ? 0 : 1; }

HOST_DEVICE Candidates candidates_at(const TopkParams *p, int sequence, int position) {
  Candidates c = {0, 0, 0, 0, 0, 0, 0};
  if (position < 0) return c;
  const Span keys = sequence_span(&p->cu_cmp, sequence, p->k.shape[1]);
  const int overhang = p->entry_strides - 1, most_forced = p->indexer ? 1 : 3;
  c.own = position >> p->block_bits;
  c.forced = c.own < most_forced ? c.own + 1 : most_forced;
  c.scored = c.own + 1 - c.forced;
  c.visible = (int)clamp64(((position + 1) >> p->stride_bits) - overhang, 0, keys.length);
  c.first_entry = (int)max64(first_scored(p) * p->block_strides - overhang, 0);
  const int end = c.scored > 0 ? (first_scored(p) + c.scored) * p->block_strides : 0;
  c.entries = (int)max64(min64(end, c.visible) - c.first_entry, 0);
  c.first_key = (int)keys.start;
  return c;
}

HOST_DEVICE Candidates candidates_of(const TopkParams *p, int64_t row) {
  const QueryPosition place = position_of(&p->cu_q, &p->cu_k, row, p->q.shape[1], p->tokens);
  return candidates_at(p, place.sequence, place.position);
}

// The entries that count toward a block, and how often each does.
HOST_DEVICE int first_overlapping(const TopkParams *p, int block) {
  return (int)max64(block * p->block_strides - p->entry_strides + 1, 0);
}

HOST_DEVICE int overlapping_end(const TopkParams *p, Candidates c, int block) {
  return (int)min64((block + 1) * p->block_strides, c.first_entry + c.entries);
}

HOST_DEVICE float shared_strides(const TopkParams *p, int block, int entry) {
  const int begin = block * p->block_strides, end = begin + p->block_strides;
  return (float)(int)(min64(entry + p->entry_strides, end) - max64(entry, begin));
}

// NSA's. `probabilities` are those of the `c.entries` entries from `c.first_entry` on.
HOST_DEVICE float block_score(const TopkParams *p, Candidates c, const float *probabilities,
                              int block) {
  float score = 0;
  for (int i = first_overlapping(p, block); i < overlapping_end(p, c, block); i++)
    score += shared_strides(p, block, i) * probabilities[i - c.first_entry];
  return score;
}

// The rounding of a larger lse would distort the probabilities by more than 1 in 2000, and in the
// end overflow them. Top-k finds the row max and row sum of such rows again.
HOST_DEVICE bool is_coarse(float lse) { return lse > 4096 || lse < -4096; }

HOST_DEVICE int forced_block(const TopkParams *p, Candidates c, int slot) {
  return slot < first_scored(p) ? slot : c.own - (c.forced - 1 - slot);
}

// An integer that compares as the float with these bits does. Both zeros give 0, and every NaN
// gives the largest. Other floats that are not negative keep their bits.
HOST_DEVICE int32_t ordinal(uint32_t bits) {
  const int32_t magnitude = (int32_t)(bits & INT32_MAX);
  if (magnitude > 0x7f800000) return INT32_MAX;
  return bits >> 31 ? -magnitude : magnitude;
}

// A key that orders blocks by the ordinal of their score, then by falling number. It is above 0.
HOST_DEVICE uint64_t sort_key(int32_t score, int block) {
  return (uint64_t)((uint32_t)score ^ 0x80000000U) << 32 | (uint32_t)~block;
}

// A sort key of 0 gives -1.
HOST_DEVICE int block_of_sort_key(uint64_t value) { return (int)~(uint32_t)value; }

END_C
