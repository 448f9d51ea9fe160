#include "nsa/nsa.h"

#include <inttypes.h>
#include <math.h>

#include "core/check.h"
#include "nsa/decode.h"
#include "nsa/index_loss.h"
#include "nsa/topk.h"

// The weights of one token, 2 bytes for each key and head, must be numbered by 32 bits.
#define MAX_TOKEN_WEIGHTS (1LL << 29)

static Status check_head_size(const Tensor *t) {
  REQUIRE(t->shape[3] >= 1 && t->shape[3] <= NSA_MAX_HEAD_SIZE,
          "%s must have a head size from 1 to %d, got %" PRId64, t->name, NSA_MAX_HEAD_SIZE,
          t->shape[3]);
  return OK;
}

static Status check_token_count(const Tensor *t) {
  REQUIRE(element_count(t) == 0 || t->shape[0] * t->shape[1] * t->shape[2] <= INT32_MAX,
          "%s must have fewer than 2^31 heads in all", t->name);
  REQUIRE(t->shape[1] <= NSA_MAX_LENGTH, "%s must have at most %d tokens, got %" PRId64, t->name,
          NSA_MAX_LENGTH, t->shape[1]);
  return OK;
}

static Status check_queries_and_keys(const Tensor *q, const Tensor *k) {
  TRY(check_dtype(q, FLOAT_DTYPES));
  TRY(CHECK_SHAPE(q, "[B, TQ, HQ, K]", ANY_SIZE, ANY_SIZE, ANY_SIZE, ANY_SIZE));
  TRY(check_same_dtype(k, q));
  TRY(CHECK_SHAPE(k, "[B, TK, H, K]", q->shape[0], ANY_SIZE, ANY_SIZE, q->shape[3]));
  TRY(check_head_size(q));
  TRY(check_token_count(q));
  TRY(check_token_count(k));
  REQUIRE(k->shape[2] > 0 && q->shape[2] > 0 && q->shape[2] % k->shape[2] == 0,
          "the heads of q must be a positive multiple of those of k, got %" PRId64 " and %" PRId64,
          q->shape[2], k->shape[2]);
  return OK;
}

// Both or neither are given, for the same number of sequences.
static Status check_same_sequences(const Tensor *a, const Tensor *b) {
  REQUIRE(given(a) == given(b), "%s and %s must be given together", a->name, b->name);
  REQUIRE(a->shape[0] == b->shape[0],
          "%s and %s must have the same length, got %" PRId64 " and %" PRId64, a->name, b->name,
          a->shape[0], b->shape[0]);
  REQUIRE(a->shape[0] <= NSA_MAX_LENGTH, "%s must have at most %d offsets", a->name,
          NSA_MAX_LENGTH);
  return OK;
}

static Status check_per_head(const Tensor *t, const Tensor *q, unsigned dtypes) {
  TRY(check_dtype(t, dtypes));
  return CHECK_SHAPE(t, "[B, TQ, HQ]", q->shape[0], q->shape[1], q->shape[2]);
}

static Status check_like_output(const Tensor *t, const SelectParams *p) {
  TRY(check_same_dtype(t, &p->q));
  return CHECK_SHAPE(t, "[B, TQ, HQ, V]", p->q.shape[0], p->q.shape[1], p->q.shape[2],
                     p->v.shape[3]);
}

static Status check_gradient(const Tensor *gradient, const Tensor *of) {
  REQUIRE(!given(gradient) || given(of), "%s needs %s", gradient->name, of->name);
  TRY(check_like(gradient, of));
  return check_contiguous(gradient);
}

static Status check_slots(const SelectParams *p) {
  const int64_t batch = p->q.shape[0], rows = p->q.shape[1], heads = p->k.shape[2];
  TRY(check_dtype(&p->indices, INDEX_DTYPES));
  TRY(CHECK_SHAPE(&p->indices, "[B, TQ, H, S]", batch, rows, heads, ANY_SIZE));
  TRY(check_dtype(&p->counts, INDEX_DTYPES));
  TRY(CHECK_SHAPE(&p->counts, "[B, TQ, H]", batch, rows, heads));
  TRY(check_block("block_size", p->block));
  const int64_t most = MAX_TOKEN_WEIGHTS / p->block / (p->q.shape[2] / heads);
  REQUIRE(p->indices.shape[3] <= most, "%s must have at most %" PRId64 " slots, got %" PRId64,
          p->indices.name, most, p->indices.shape[3]);
  return OK;
}

static Status check_selection(const SelectParams *p, const Call *call) {
  const Tensor *q = &p->q, *k = &p->k;
  TRY(check_queries_and_keys(q, k));
  TRY(check_same_dtype(&p->v, q));
  TRY(CHECK_SHAPE(&p->v, "[B, TK, H, V]", k->shape[0], k->shape[1], k->shape[2], ANY_SIZE));
  TRY(check_head_size(&p->v));
  TRY(check_slots(p));
  TRY(check_scale(p->scale));
  for (const Branch *branch = p->branches; branch < p->branches + BRANCHES; branch++) {
    TRY(check_like_output(&branch->o, p));
    TRY(check_per_head(&branch->gate, q, FLOAT_DTYPES));
  }
  TRY(check_dtype(&p->lse, DTYPE_BIT(F32)));
  TRY(CHECK_SHAPE(&p->lse, "[B, TQ, HQ, 2]", q->shape[0], q->shape[1], q->shape[2], 2));
  TRY(check_offsets(call, &p->cu_q, q->shape[0], q->shape[1]));
  TRY(check_offsets(call, &p->cu_k, k->shape[0], k->shape[1]));
  return check_same_sequences(&p->cu_q, &p->cu_k);
}

Status nsa_select_fwd(SelectParams *p, const Call *call) {
  TRY(check_selection(p, call));
  TRY(check_like_output(&p->out, p));
  TRY(check_contiguous(&p->out));
  TRY(check_contiguous(&p->branches[0].o));
  TRY(check_contiguous(&p->lse));
  if (element_count(&p->q) == 0) return OK;
  return call->path == PATH_CPU ? select_fwd_cpu(p) : ON_CUDA(select_fwd_cuda(p, call));
}

static Status check_dense_branch(SelectBwdParams *all, int b, const Call *call) {
  const SelectParams *p = &all->selection;
  const DenseBranch *branch = &all->dense[b];
  const int64_t *k = p->k.shape;
  if (b == DENSE_COMPRESSION) TRY(check_given(&branch->k));
  REQUIRE(given(&branch->k) == given(&branch->v), "%s and %s must be given together",
          branch->k.name, branch->v.name);
  TRY(check_same_dtype(&branch->k, &p->q));
  TRY(check_same_dtype(&branch->v, &p->q));
  TRY(CHECK_SHAPE(&branch->k, "[B, rows, H, K]", k[0], b == DENSE_WINDOW ? k[1] : ANY_SIZE, k[2],
                  k[3]));
  TRY(CHECK_SHAPE(&branch->v, "[B, rows, H, V]", k[0], branch->k.shape[1], k[2], p->v.shape[3]));
  TRY(check_token_count(&branch->k));
  TRY(check_gradient(&branch->dk, &branch->k));
  TRY(check_gradient(&branch->dv, &branch->v));
  TRY(check_given(&branch->lse));
  TRY(check_given(&branch->correction));
  TRY(check_per_head(&branch->lse, &p->q, DTYPE_BIT(F32)));
  TRY(check_per_head(&branch->correction, &p->q, DTYPE_BIT(p->q.dtype)));
  if (b == DENSE_WINDOW) {
    REQUIRE(all->window >= 1, "window_size must be at least 1, got %" PRId64, all->window);
    all->window = min64(all->window, NSA_MAX_LENGTH);
    return OK;
  }
  REQUIRE(all->stride >= 1 && all->stride <= all->size && all->size <= NSA_MAX_LENGTH,
          "compression must have 1 <= stride <= size <= %d, got a size of %" PRId64
          " and a stride of %" PRId64,
          NSA_MAX_LENGTH, all->size, all->stride);
  TRY(check_offsets(call, &all->cu_cmp, k[0], branch->k.shape[1]));
  return check_same_sequences(&p->cu_q, &all->cu_cmp);
}

Status nsa_select_bwd(SelectBwdParams *all, const Call *call) {
  const SelectParams *p = &all->selection;
  TRY(check_selection(p, call));
  TRY(check_like_output(&p->dout, p));
  TRY(check_gradient(&p->dq, &p->q));
  TRY(check_gradient(&p->dk, &p->k));
  TRY(check_gradient(&p->dv, &p->v));
  for (const Branch *branch = p->branches; branch < p->branches + BRANCHES; branch++) {
    TRY(check_gradient(&branch->d_o, &branch->o));
    TRY(check_per_head(&branch->delta, &p->q, DTYPE_BIT(F32)));
    if (branch == p->branches) {
      REQUIRE(!given(&branch->dlse) || !given(&branch->gate), "dlse cannot be combined with g_slc");
    } else {
      REQUIRE(given(&branch->delta) || !given(&branch->d_o), "%s needs %s", branch->d_o.name,
              branch->delta.name);
      if (given(&branch->delta)) TRY(check_given(&branch->o));
      TRY(check_contiguous(&branch->delta));
    }
    TRY(check_gradient(&branch->d_gate, &branch->gate));
    if (given(&branch->d_gate)) TRY(check_given(&branch->o));
  }
  for (int b = 0; b < DENSE_BRANCHES; b++) {
    if (given(&p->branches[1 + b].delta)) {
      TRY(check_dense_branch(all, b, call));
    } else {
      all->dense[b] = (DenseBranch){0};
    }
  }
  return call->path == PATH_CPU ? select_bwd_cpu(p, call) : ON_CUDA(select_bwd_cuda(all, call));
}

static Status check_indexer(const Indexer *x, const SelectParams *p) {
  const int64_t batch = p->q.shape[0], rows = p->q.shape[1], heads = p->k.shape[2];
  TRY(check_same_dtype(&x->q, &p->q));
  TRY(CHECK_SHAPE(&x->q, "[B, TQ, H, DI]", batch, rows, heads, ANY_SIZE));
  TRY(check_head_size(&x->q));
  TRY(check_same_dtype(&x->k, &p->q));
  TRY(CHECK_SHAPE(&x->k, "[B, TK, 1 or H, DI]", batch, p->k.shape[1],
                  x->k.shape[2] == 1 ? 1 : heads, x->q.shape[3]));
  REQUIRE(isfinite((float)x->scale), "index_scale must be finite in float32, got %g", x->scale);
  TRY(check_per_head(&x->target_lse, &p->q, DTYPE_BIT(F32)));
  REQUIRE(given(&x->lse) != given(&p->indices), "one of %s and %s must be given", x->lse.name,
          p->indices.name);
  return check_per_head(&x->lse, &x->q, DTYPE_BIT(F32));
}

// A contiguous fp32 output with the first `ndim` sizes of `model`.
static Status check_sums(const Tensor *t, const Tensor *model, int ndim) {
  TRY(check_dtype(t, DTYPE_BIT(F32)));
  TRY(check_shape(t, model->name, ndim, model->shape));
  return check_contiguous(t);
}

Status nsa_index_loss(IndexLossParams *params, const Call *call) {
  const SelectParams *p = &params->attention;
  const Indexer *x = &params->indexer;
  TRY(check_queries_and_keys(&p->q, &p->k));
  TRY(check_slots(p));
  TRY(check_scale(p->scale));
  TRY(check_offsets(call, &p->cu_q, p->q.shape[0], p->q.shape[1]));
  TRY(check_offsets(call, &p->cu_k, p->k.shape[0], p->k.shape[1]));
  TRY(check_same_sequences(&p->cu_q, &p->cu_k));
  TRY(check_indexer(x, p));
  TRY(check_sums(&x->divergence, &x->q, 3));
  TRY(check_sums(&x->dq, &x->q, 4));
  TRY(check_sums(&x->dk, &x->k, 4));
  return call->path == PATH_CPU ? index_loss_cpu(params, call)
                                : ON_CUDA(index_loss_cuda(params, call));
}

static Status check_tokens(int64_t tokens) {
  REQUIRE(tokens >= 0 && tokens <= NSA_MAX_LENGTH, "tokens must be from 0 to %d, got %" PRId64,
          NSA_MAX_LENGTH, tokens);
  return OK;
}

static Status check_pool_size(int64_t block, int64_t stride) {
  REQUIRE(block >= 1 && block <= NSA_MAX_LENGTH, "block_size must be from 1 to %d, got %" PRId64,
          NSA_MAX_LENGTH, block);
  REQUIRE(stride == 0 || (stride > 0 && block % stride == 0),
          "stride must divide the size %" PRId64 ", got %" PRId64, block, stride);
  return OK;
}

Status nsa_pool_offsets(OffsetParams *p, const Call *call) {
  TRY(check_pool_size(p->block, p->stride));
  TRY(check_tokens(p->tokens));
  TRY(check_offsets(call, &p->cu_k, 1, p->tokens));
  TRY(check_dtype(&p->cu_cmp, DTYPE_BIT(I32)));
  TRY(CHECK_SHAPE(&p->cu_cmp, "[N + 1]", p->cu_k.shape[0]));
  TRY(check_contiguous(&p->cu_cmp));
  return call->path == PATH_CPU ? pool_offsets_cpu(p) : ON_CUDA(pool_offsets_cuda(p, call));
}

static int64_t pooled_rows(const PoolParams *p) {
  const int64_t tokens = p->tokens.shape[1];
  if (!given(&p->cu_k)) return entry_count(tokens, p->block, p->stride);
  return tokens / pool_step(p) + sequence_count(&p->cu_k);
}

Status nsa_pool(PoolParams *p, const Call *call) {
  const Tensor *x = &p->tokens;
  TRY(check_pool_size(p->block, p->stride));
  TRY(CHECK_SHAPE(x, "[B, T, H, D]", ANY_SIZE, ANY_SIZE, ANY_SIZE, ANY_SIZE));
  TRY(check_token_count(x));
  TRY(check_offsets(call, &p->cu_k, x->shape[0], x->shape[1]));
  TRY(check_dtype(x, FLOAT_DTYPES));
  TRY(check_same_dtype(&p->pooled, x));
  TRY(CHECK_SHAPE(&p->pooled, "[B, blocks, H, D]", x->shape[0], pooled_rows(p), x->shape[2],
                  x->shape[3]));
  TRY(check_contiguous(p->backward ? x : &p->pooled));
  TRY(check_offsets(call, &p->cu_cmp, x->shape[0], pooled_rows(p)));
  TRY(check_same_sequences(&p->cu_k, &p->cu_cmp));
  if (element_count(p->backward ? x : &p->pooled) == 0) return OK;
  return call->path == PATH_CPU ? pool_cpu(p) : ON_CUDA(pool_cuda(p, call));
}

static Status check_topk(TopkParams *p, const Call *call) {
  const Tensor *q = &p->q, *k = &p->k;
  TRY(check_queries_and_keys(q, k));
  TRY(check_block("block_size", p->block));
  TRY(check_pool_size(p->size, p->stride));
  REQUIRE(p->stride > 0 && p->block % p->stride == 0,
          "stride must divide block_size = %" PRId64 ", got %" PRId64, p->block, p->stride);
  p->block_strides = (int)(p->block / p->stride), p->entry_strides = (int)(p->size / p->stride);
  p->block_bits = __builtin_ctzll(p->block), p->stride_bits = __builtin_ctzll(p->stride);
  TRY(check_tokens(p->tokens));
  TRY(check_scale(p->scale));
  TRY(check_per_head(&p->lse, q, DTYPE_BIT(F32)));
  TRY(check_offsets(call, &p->cu_q, q->shape[0], q->shape[1]));
  TRY(check_offsets(call, &p->cu_k, k->shape[0], p->tokens));
  TRY(check_offsets(call, &p->cu_cmp, k->shape[0], k->shape[1]));
  TRY(check_same_sequences(&p->cu_q, &p->cu_k));
  TRY(check_same_sequences(&p->cu_q, &p->cu_cmp));
  const int64_t heads = p->indexer ? q->shape[2] : k->shape[2];
  p->group = (int)(q->shape[2] / heads), p->sharers = (int)(heads / k->shape[2]);
  TRY(check_dtype(&p->indices, DTYPE_BIT(I32)));
  TRY(CHECK_SHAPE(&p->indices, "[B, TQ, H, S]", q->shape[0], q->shape[1], heads, ANY_SIZE));
  return check_contiguous(&p->indices);
}

Status nsa_topk(TopkParams *p, const Call *call) {
  TRY(check_topk(p, call));
  if (element_count(&p->indices) == 0) return OK;
  return call->path == PATH_CPU ? topk_cpu(p) : ON_CUDA(topk_cuda(p, call));
}

Status nsa_index_topk(TopkParams *p, const Call *call) {
  p->indexer = true;
  p->cu_cmp = p->cu_k, p->tokens = p->k.shape[1], p->size = p->stride = 1;
  return nsa_topk(p, call);
}

static Status check_compression(DecodeParams *p, const Call *call) {
  const SelectParams *s = &p->selection;
  const Tensor *k = &p->k[COMPRESSION], *v = &p->v[COMPRESSION];
  TopkParams *topk = &p->topk;
  TRY(check_given(k));
  TRY(check_given(v));
  topk->q = s->q, topk->k = *k, topk->cu_q = s->cu_q, topk->cu_k = s->cu_k;
  topk->tokens = s->k.shape[1], topk->block = s->block, topk->scale = s->scale;
  if (p->chooses) topk->indices = s->indices;
  TRY(check_topk(topk, call));
  TRY(CHECK_SHAPE(k, "[B, rows, H, K]", ANY_SIZE, ANY_SIZE, s->k.shape[2], ANY_SIZE));
  TRY(check_same_dtype(v, &s->q));
  return CHECK_SHAPE(v, "[B, rows, H, V]", k->shape[0], k->shape[1], k->shape[2], s->v.shape[3]);
}

Status nsa_decode(DecodeParams *p, const Call *call) {
  const SelectParams *s = &p->selection;
  TRY(check_selection(s, call));
  TRY(check_like_output(&s->out, s));
  TRY(check_contiguous(&s->out));
  if (p->chooses || given(&p->k[COMPRESSION])) TRY(check_compression(p, call));
  TRY(check_like(&p->k[WINDOW], &s->k));
  TRY(check_like(&p->v[WINDOW], &s->v));
  p->k[SELECTION] = s->k, p->v[SELECTION] = s->v;
  if (!given(&p->k[WINDOW])) p->k[WINDOW] = s->k;
  if (!given(&p->v[WINDOW])) p->v[WINDOW] = s->v;
  REQUIRE(p->window >= 0, "window_size must not be negative, got %" PRId64, p->window);
  p->served = call->path != PATH_CPU && s->q.dtype != F32 && element_count(&s->q) > 0 &&
              group_size(&s->q, &s->k) <= MAX_DECODE_GROUP && suits_decoding(s);
  return p->served ? ON_CUDA(decode_cuda(p, call)) : OK;
}
