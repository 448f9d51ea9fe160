// What top-k's scoring kernels share. They write a row of scratch for each row of the indices:
// NSA's the probability of each entry, and the indexer's the ordinal of each block's score.
//
// A *step* multiplies 64 tokens of one head with 128 entries. A group's heads follow one another,
// so the sum over them stays in registers, for any size of group. A *piece* is the steps that share
// their entries, which stay in shared memory: those of one sequence's tokens within a *slab*. A
// work item is every n-th piece of a slab. A slab's items run side by side, so that its
// queries come from memory once and otherwise from L2.
#pragma once

#include "cuda/divisor.cuh"
#include "cuda/fragment.cuh"
#include "cuda/reduce.cuh"
#include "nsa/topk_choose.cuh"

namespace nsa {

constexpr int STEP_TOKENS = 64, STEP_ENTRIES = 128;

// For a chunk of tokens, whose scores are alive together.
struct Scoring {
  TopkParams p;
  int first_token;
  Divisor tokens, heads;
  int columns;    // a multiple of STEP_ENTRIES for NSA, and of 4 for the indexer
  float *scores;  // [B, tokens, H, columns]
  int *taken;     // a count of work items, which is 0 between chunks

  int slab_tokens, slabs, items;  // set by divide_scoring
  Divisor splits, batches;        // `splits` is the items of a slab
};

Status score_sm80(Scoring s, const Call *call);
Status score_sm90(Scoring s, const Call *call);

// Decoding has so few tokens in a packed sequence that a slab is a single one.
static inline bool has_few_rows(const TopkParams &p) {
  return p.q.shape[1] < 8 * (given(&p.cu_q) ? sequence_count(&p.cu_q) : 1);
}

// `blocks` of threads run at once. Pieces have `piece_entries`, and should have `piece_steps`.
static inline void divide_scoring(Scoring *s, int blocks, int piece_entries, int piece_steps) {
  constexpr int64_t L2_BYTES = 10 << 20, ITEMS_PER_BLOCK = 16;
  const TopkParams &p = s->p;
  const int64_t batch_heads = p.q.shape[0] * s->heads.value;
  const int64_t pieces =
      ceil_div((int64_t)s->columns << (p.indexer ? p.block_bits : 0), piece_entries);
  int64_t slab = STEP_TOKENS * max64(piece_steps / p.group, 1);
  while (slab > STEP_TOKENS && batch_heads * ceil_div(s->tokens.value, slab) * pieces < 8 * blocks)
    slab = round_up(slab / 2, STEP_TOKENS);
  s->slab_tokens = given(&p.cu_q) && has_few_rows(p) ? 1 : (int)slab;
  s->slabs = (int)ceil_div(s->tokens.value, s->slab_tokens);
  const int64_t slabs = batch_heads * s->slabs;
  const int64_t slab_bytes =
      (int64_t)s->slab_tokens * p.group * p.q.shape[3] * dtype_size(p.q.dtype);
  const int64_t splits =
      max64(ceil_div(ITEMS_PER_BLOCK * blocks, slabs), ceil_div(blocks * slab_bytes, L2_BYTES));
  s->splits = make_divisor(min64(splits, pieces)), s->batches = make_divisor(p.q.shape[0]);
  s->items = (int)(slabs * s->splits.value);
}

struct __align__(16) Piece {
  int batch, head, first_token, tokens;
  int first_key;  // a row of k
  int column;     // the number of its first entry among those that are scored
  int entries;    // from there to the last that any of its tokens needs
};

// Later slabs have more pieces, and so come first.
template <int PIECE_ENTRIES, typename Visit>
DEVICE void for_pieces(const Scoring &s, int item, Visit visit) {
  const TopkParams &p = s.p;
  const int split = take_digit(item, s.splits), head = take_digit(item, s.heads);
  const int batch = take_digit(item, s.batches), rows = (int)p.q.shape[1];
  int begin = s.first_token + (s.slabs - 1 - item) * s.slab_tokens;
  const int end = min(begin + s.slab_tokens, s.first_token + (int)s.tokens.value);
  const int sequences = given(&p.cu_q) ? (int)sequence_count(&p.cu_q) : 1;
  int n = given(&p.cu_q) ? (int)sequence_of_row(&p.cu_q, begin, rows) : 0;
  for (; n < sequences && begin < end; n++) {
    const int last = given(&p.cu_q) ? (int)sequence_start(&p.cu_q, n + 1, rows) : rows;
    const int stop = min(end, last);
    if (stop <= begin) continue;
    const int lead = (int)sequence_span(&p.cu_k, n, p.tokens).length - last;  // of the positions
    const Candidates c = candidates_at(&p, n, stop - 1 + lead);
    for (int e = split * PIECE_ENTRIES; e < c.entries; e += s.splits.value * PIECE_ENTRIES) {
      const int first = max(begin, (e << p.stride_bits) - lead);
      visit(Piece{batch, head, first, stop - first, c.first_key + c.first_entry + e, e,
                  c.entries - e});
    }
    begin = stop;
  }
}

DEVICE const float *lse_of(const TopkParams &p, int batch, int token, int head) {
  return (const float *)p.lse.data + offset_of(&p.lse, batch, token, head);
}

// Where a lane stands in a piece, and what it has summed for the current tokens.
struct Tally {
  float *out;  // for the first of its two rows
  int rows;    // from that one to the piece's end
  int entries, heads_left;
  float sums[STEP_ENTRIES / 2];
};

// The first of this lane's two rows of a step. The other lies 8 further on.
DEVICE int step_row() { return threadIdx.x % 128 / 32 * 16 + lane_index() / 4; }

// For the step's worth of entries that starts `skipped` into the piece.
template <bool INDEXER>
DEVICE Tally begin_tally(const Scoring &s, const Piece &piece, int skipped) {
  const int64_t token =
      (int64_t)piece.batch * s.tokens.value + piece.first_token - s.first_token + step_row();
  const int column = piece.column + skipped;
  return {s.scores + (token * s.heads.value + piece.head) * s.columns +
              (INDEXER ? column >> s.p.block_bits : column + fragment_column(0)),
          piece.tokens - step_row(), piece.entries - skipped, s.p.group};
}

DEVICE int64_t token_pitch(const Scoring &s) { return (int64_t)s.heads.value * s.columns; }

DEVICE void add_probabilities(const Scoring &s, Tally *tally, const float *products, float2 lse) {
  const float unit = (float)s.p.scale * LOG2_E, offsets[2] = {lse.x * -LOG2_E, lse.y * -LOG2_E};
#pragma unroll
  for (int i = 0; i < STEP_ENTRIES / 2; i++)
    tally->sums[i] += fast_exp2(fmaf(products[i], unit, offsets[fragment_half(i)]));
}

DEVICE void store_sums(const Scoring &s, Tally *tally) {
#pragma unroll
  for (int half = 0; half < 2; half++) {
    float *out = tally->out + 8 * half * token_pitch(s);
#pragma unroll
    for (int i = 2 * half; i < STEP_ENTRIES / 2; i += 4) {
      if (8 * half < tally->rows && i / 16 * 32 < tally->entries)
        *(float2 *)(out + i / 4 * 8) = make_float2(tally->sums[i], tally->sums[i + 1]);
    }
  }
  clear_fragment(tally->sums);
}

// The blocks that are scored lie wholly before the token, so nothing needs a mask.
DEVICE void store_maxima(const Scoring &s, const Tally &tally, const float *products) {
  constexpr int PARTS = STEP_ENTRIES / 16;  // the smallest blocks
  const float scale = (float)s.p.scale;
  const bool odd = lane_index() % 2;
  float largest[PARTS][2];
  const auto find_largest = [&](float sign) {
#pragma unroll
    for (int i = 0; i < 2 * PARTS; i++) {
      const float *x = products + i / 2 * 8 + i % 2 * 2;
      largest[i / 2][i % 2] =
          fmaxf(fmaxf(sign * x[0], sign * x[1]), fmaxf(sign * x[4], sign * x[5]));
    }
  };
  if (RARELY(scale < 0)) {
    find_largest(-1);
  } else {
    find_largest(1);
  }
  const int parts = s.p.block_strides / 16;
#pragma unroll
  for (int span = 1; span < PARTS; span *= 2) {
    if (span >= parts) break;
#pragma unroll
    for (int j = 0; j < PARTS; j += 2 * span) {
      for (int half = 0; half < 2; half++)
        largest[j][half] = fmaxf(largest[j][half], largest[j + span][half]);
    }
  }
  int *out = (int *)tally.out + (odd ? 8 * token_pitch(s) : 0);
  const bool stores = lane_index() % 4 < 2 && (odd ? 8 : 0) < tally.rows;
#pragma unroll
  for (int j = 0; j < PARTS; j++) {
    if (j > 0 && parts == PARTS) break;
    if (j & (parts - 1)) continue;
    // A quad's even lanes finish its first row, and the odd ones its second.
    const float own = odd ? largest[j][1] : largest[j][0],
                other = odd ? largest[j][0] : largest[j][1];
    float best = fmaxf(own, __shfl_xor_sync(ALL_LANES, other, 1));
    best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, 2));
    if (stores && 16 * j < tally.entries) *out = ordinal(__float_as_uint(best * fabsf(scale)));
    out++;
  }
}

// Follows add_probabilities, for NSA.
template <bool INDEXER>
DEVICE void end_step(const Scoring &s, Tally *tally, const float *products) {
  if constexpr (INDEXER) {
    store_maxima(s, *tally, products);
  } else {
    if (--tally->heads_left > 0) return;
    store_sums(s, tally);
    tally->heads_left = s.p.group;
  }
  tally->out += STEP_TOKENS * token_pitch(s), tally->rows -= STEP_TOKENS;
}

}  // namespace nsa
