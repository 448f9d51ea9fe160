// Top-k on CUDA. For each chunk of tokens, as many as have scores that fit in a bounded scratch,
// one kernel scores (topk_scores.cuh) and one chooses, with a warp for each row (topk_choose.cuh).
#include "cuda/launch.cuh"
#include "cuda/ptx/memory.cuh"
#include "nsa/dispatch.cuh"
#include "nsa/topk_choose.cuh"
#include "nsa/topk_scores.cuh"

namespace nsa {
namespace {

constexpr int64_t SCRATCH_BYTES_PER_MULTIPROCESSOR = 4 << 20;
constexpr int WARPS = 4;

struct Choice {
  Scoring s;
  int rows;
  int block_columns;    // 0 unless mixes_entries
  float *block_scores;  // [rows, block_columns]
};

// NSA's blocks have the probabilities of single entries, or block_score() of several.
HOST_DEVICE bool mixes_entries(const TopkParams *p) {
  return !p->indexer && (p->block_strides > 1 || p->entry_strides > 1);
}

// Writes every `step`-th of those block scores, from `first` on. With the paper's sizes a block's
// entries are one vector and the element after it.
DEVICE void mix_entries(const TopkParams &p, Candidates c, const float *probabilities,
                        float *scores, int first, int step) {
  const bool papers = p.block_strides == 4 && p.entry_strides == 2;
  const int whole = papers ? min(c.scored, (c.entries - 1) / 4) : 0;
  int j = first;
#pragma unroll 4
  for (; j < whole; j += step) {
    const float4 x = ((const float4 *)probabilities)[j];
    scores[j] = x.x + 2 * x.y + 2 * x.z + 2 * x.w + probabilities[4 * j + 4];
  }
  for (; j < c.scored; j += step) scores[j] = block_score(&p, c, probabilities, 1 + j);
}

// How many scores a row has.
DEVICE int score_count(const TopkParams &p, Candidates c) {
  return p.indexer ? c.entries >> p.block_bits : mixes_entries(&p) ? c.scored : c.entries;
}

DEVICE float score_of(const TopkParams &p, HeadRow query, HeadRow key) {
  const int64_t q = offset_of(&p.q, query.batch, query.token, query.head),
                k = offset_of(&p.k, key.batch, key.token, key.head);
  float dot = 0;
#pragma unroll 1
  for (int c = 0; c < p.k.shape[3]; c++)
    dot =
        fmaf(load_float(&p.q, q + c * p.q.stride[3]), load_float(&p.k, k + c * p.k.stride[3]), dot);
  return __fmul_rn(dot, (float)p.scale);
}

// If a token has a coarse lse, its warp scores its entries again. `token.head` is its KV head.
DEVICE void rescore_if_coarse(const TopkParams &p, HeadRow token, Candidates c, float *scores) {
  const int lane = lane_index(), group = p.group;
  bool coarse = false;
#pragma unroll 1
  for (int g = lane; g < group; g += 32)
    coarse |= is_coarse(*lse_of(p, token.batch, token.token, token.head * group + g));
  if (!RARELY(__any_sync(ALL_LANES, coarse))) return;
  for (int g = 0; g < group; g++) {
    const auto score = [&](int entry) {
      return score_of(p, {token.batch, token.token, token.head * group + g},
                      {token.batch, c.first_key + entry, token.head});
    };
    float own_max = -FLT_MAX, own_sum = 0;
    for (int entry = lane; entry < c.visible; entry += 32) {
      const float s = score(entry), next = fmaxf(own_max, s);
      own_sum = own_sum * expf(own_max - next) + expf(s - next), own_max = next;
    }
    const float row_max = warp_max(own_max), row_sum = warp_sum(own_sum * expf(own_max - row_max));
    for (int j = lane; j < c.entries; j += 32)
      scores[j] = (g > 0 ? scores[j] : 0) + expf(score(c.first_entry + j) - row_max) / row_sum;
  }
  __syncwarp();  // a block's score reads what other lanes wrote
}

__global__ void __launch_bounds__(32 * WARPS, 8)
    choose_blocks(const __grid_constant__ Choice choice) {
  const Scoring &s = choice.s;
  const TopkParams &p = s.p;
  const int warp = uniform_warp_index(), row = blockIdx.x * WARPS + warp;
  if (row >= choice.rows) return;
  if (row == 0 && lane_index() == 0) *s.taken = 0;
  int batch = row;
  const int head = take_digit(batch, s.heads), token = s.first_token + take_digit(batch, s.tokens);
  const Candidates c = candidates_of(&p, token);
  float *scores = s.scores + (int64_t)row * s.columns;
  if (!p.indexer && c.entries > 0) rescore_if_coarse(p, {batch, token, head}, c, scores);
  if (choice.block_columns > 0) {
    float *mixed = choice.block_scores + (int64_t)row * choice.block_columns;
    mix_entries(p, c, scores, mixed, lane_index(), 32);
    __syncwarp();
    scores = mixed;
  }
  choose_row(p, c, (const int *)scores, score_count(p, c), (Shortlist *)dynamic_shared() + warp,
             (int *)p.indices.data + offset_of(&p.indices, batch, token, head));
}

Status score(const Scoring &s, const Call *call) {
  const TopkParams &p = s.p;
  const bool packed_decoding = !p.indexer && given(&p.cu_q) && has_few_rows(p);
  if (!has_feature(call, HOPPER_FEATURES) || p.q.dtype == F32 || packed_decoding ||
      !suits_tma(&p.q) || !suits_tma(&p.k))
    return score_sm80(s, call);
  return ON_SM90(score_sm90(s, call));
}

// Sizes the chunk that ends before token `end`, and returns the bytes of its scores.
int64_t plan_chunk(Choice *choice, int64_t end, int64_t budget) {
  Scoring &s = choice->s;
  const TopkParams &p = s.p;
  const int64_t keys = given(&p.cu_q) ? p.tokens : max64(p.tokens - (p.q.shape[1] - end), 0);
  const int64_t entries = clamp64(keys / p.stride, 1, max64(p.k.shape[1], 1));
  const int64_t blocks = round_up(max64(keys / p.block, 1), 4);
  s.columns = (int)(p.indexer ? blocks : round_up(entries, STEP_ENTRIES));
  choice->block_columns = mixes_entries(&p) ? (int)blocks : 0;
  const int64_t token_rows = p.q.shape[0] * s.heads.value;
  const int64_t token_bytes = 4 * token_rows * (s.columns + choice->block_columns);
  const int64_t fitting = max64(budget / token_bytes, 1);
  const int64_t tokens =
      min64(end, fitting > STEP_TOKENS ? fitting / STEP_TOKENS * STEP_TOKENS : fitting);
  s.first_token = (int)(end - tokens), s.tokens = make_divisor(tokens);
  choice->rows = (int)(tokens * token_rows);
  return tokens * token_bytes;
}

}  // namespace

extern "C" Status topk_cuda(TopkParams *p, const Call *call) {
  Tensor *inputs[] = {&p->q, &p->k};
  TRY(cuda_align_all_rows(call, inputs, COUNT_OF(inputs)));
  Choice choice = {{*p}};
  Scoring &s = choice.s;
  s.heads = make_divisor(p->indices.shape[2]);
  const int64_t budget = SCRATCH_BYTES_PER_MULTIPROCESSOR * call->multiprocessors;
  int64_t bytes = plan_chunk(&choice, p->q.shape[1], budget);  // the last has the longest rows
  if (s.first_token > 0) bytes = max64(bytes, budget);
  TRY(scratch(call, bytes + sizeof *s.taken, (void **)&s.scores));
  s.taken = (int *)s.scores + bytes / 4;
  TRY(cuda_zero(call, s.taken, sizeof *s.taken));
  for (int64_t end = p->q.shape[1]; end > 0; end = s.first_token) {
    plan_chunk(&choice, end, budget);
    choice.block_scores = s.scores + (int64_t)choice.rows * s.columns;
    TRY(score(s, call));
    TRY(launch<choose_blocks>(
        call, {ceil_div(choice.rows, WARPS), 32 * WARPS, WARPS * sizeof(Shortlist)}, choice));
  }
  return OK;
}

}  // namespace nsa
