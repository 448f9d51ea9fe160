#include "attention/attention.h"

#include <inttypes.h>
#include <math.h>

#include "attention/cpu.h"
#include "core/check.h"
#include "cuda/fill.h"

static Status check_size(const char *what, int64_t size, int64_t least, int64_t most) {
  REQUIRE(size >= least && size <= most, "%s must be from %" PRId64 " to %" PRId64 ", got %" PRId64,
          what, least, most, size);
  return OK;
}

static Status check_operands(const AttentionParams *p) {
  const int64_t *q = p->q.shape, *k = p->k.shape;
  TRY(check_dtype(&p->q, FLOAT_DTYPES));
  TRY(check_same_dtype(&p->k, &p->q));
  TRY(check_same_dtype(&p->v, &p->q));
  TRY(CHECK_SHAPE(&p->q, "[B, TQ, HQ, K]", ANY_SIZE, ANY_SIZE, ANY_SIZE, ANY_SIZE));
  const bool paged = given(&p->page_table);
  TRY(CHECK_SHAPE(&p->k, paged ? "[N, page, H, K]" : "[B, TK, H, K]", paged ? ANY_SIZE : q[0],
                  ANY_SIZE, ANY_SIZE, q[3]));
  TRY(CHECK_SHAPE(&p->v, paged ? "[N, page, H, V]" : "[B, TK, H, V]", k[0], k[1], k[2], ANY_SIZE));
  REQUIRE(k[2] > 0 ? q[2] % k[2] == 0 : q[2] == 0,
          "the heads of q must be a multiple of the heads of k, got %" PRId64 " and %" PRId64, q[2],
          k[2]);
  TRY(check_size("the head size of q and k", q[3], 1, MAX_HEAD_SIZE));
  TRY(check_size("the head size of v", p->v.shape[3], 1, MAX_HEAD_SIZE));
  TRY(check_size("the batch size of q", q[0], 0, MAX_LENGTH));
  TRY(check_size("the number of heads of q", q[2], 0, MAX_LENGTH));
  TRY(check_size("the length of q", q[1], 0, MAX_LENGTH));
  return check_size("the length of k", k[1], 0, MAX_LENGTH);
}

static Status check_numbers(AttentionParams *p) {
  TRY(check_scale(p->scale));
  REQUIRE(p->softcap == 0 || (p->softcap > 0 && isnormal((float)p->softcap)),
          "softcap must be positive and finite in float32, got %g", p->softcap);
  REQUIRE(p->dropout_p >= 0 && (float)p->dropout_p < 1,
          "dropout_p must be at least 0 and less than 1, got %g", p->dropout_p);
  REQUIRE(given(&p->seed) == (p->dropout_p > 0), "seed must be given exactly when dropout_p > 0");
  TRY(check_dtype(&p->seed, DTYPE_BIT(I64)));
  TRY(CHECK_SHAPE(&p->seed, "[1]", 1));
  if (p->left < 0 || p->left > UNBOUNDED) p->left = UNBOUNDED;
  if (p->right < 0 || p->right > UNBOUNDED) p->right = UNBOUNDED;
  return OK;
}

static Status check_packing(AttentionParams *p, const Call *call) {
  REQUIRE(given(&p->cu_q) == given(&p->cu_k),
          "cu_seqlens must be given for both the queries and the keys");
  if (p->pool == 1) p->cu_cmp = p->cu_k;
  REQUIRE(given(&p->cu_cmp) == given(&p->cu_q),
          "pooled keys need cu_cmp exactly when cu_seqlens is given");
  if (!given(&p->cu_q)) return OK;
  if (given(&p->pattern)) return fail(NOT_BUILT, "cu_seqlens cannot be combined with a layout");
  TRY(check_offsets(call, &p->cu_q, p->q.shape[0], p->q.shape[1]));
  TRY(CHECK_SHAPE(&p->cu_cmp, "[N + 1]", p->cu_q.shape[0]));
  TRY(check_dtype(&p->cu_cmp, INDEX_DTYPES));
  if (!given(&p->page_table)) TRY(check_offsets(call, &p->cu_cmp, p->k.shape[0], p->k.shape[1]));
  return check_size("the number of sequences in cu_seqlens", sequence_count(&p->cu_q), 0,
                    MAX_LENGTH);
}

static Status check_pooling(const AttentionParams *p, const Call *call) {
  TRY(check_size("pool", p->pool, 1, MAX_LENGTH));
  TRY(check_size("tokens", p->tokens, 0, MAX_LENGTH));
  if (p->pool == 1) return OK;
  REQUIRE(!given(&p->mask) && !given(&p->pattern) && !given(&p->slopes),
          "pooled keys cannot be combined with a mask, a layout or alibi_slopes");
  REQUIRE(!given(&p->page_table), "pooled keys cannot be combined with a page_table");
  TRY(CHECK_SHAPE(&p->cu_k, "[N + 1]", p->cu_q.shape[0]));
  return check_offsets(call, &p->cu_k, p->k.shape[0], p->tokens);
}

// Sets p->keys.
static Status check_cache(AttentionParams *p) {
  const int64_t sequences = attention_sequences(p), page = p->k.shape[1];
  TRY(check_dtype(&p->key_lengths, INDEX_DTYPES));
  TRY(CHECK_SHAPE(&p->key_lengths, "[sequences]", sequences));
  p->keys = p->k.shape[1];
  if (!given(&p->page_table)) return OK;
  REQUIRE(given(&p->key_lengths), "page_table needs key_lengths");
  TRY(check_dtype(&p->page_table, INDEX_DTYPES));
  TRY(CHECK_SHAPE(&p->page_table, "[sequences, pages]", sequences, ANY_SIZE));
  REQUIRE(page > 0 && page % 16 == 0,
          "with a page_table, the page size k.shape[1] must be a multiple of 16, got %" PRId64,
          page);
  TRY(check_size("the number of pages in k", p->k.shape[0], 0, MAX_LENGTH));
  TRY(check_size("the number of pages a sequence in page_table", p->page_table.shape[1], 0,
                 MAX_LENGTH / page));
  p->keys = p->k.shape[0] > 0 ? p->page_table.shape[1] * page : 0;
  return OK;
}

// The values of key_lengths are judged by the keys' offsets, and those of page_table by
// key_lengths. So each inspector asks for the next, with the host's copies so far.
typedef struct {
  const AttentionParams *p;
  const Call *call;
  Tensor offsets, lengths;
} CacheValues;

static Status inspect_pages(const Tensor *table, const void *context) {
  const CacheValues *host = context;
  const int64_t *k = host->p->k.shape;
  for (int64_t n = 0; n < table->shape[0]; n++) {
    const int64_t length = load_index(&host->lengths, n * host->lengths.stride[0]);
    for (int64_t i = 0; i < ceil_div(length, k[1]); i++) {
      const int64_t page = load_index(table, offset_of(table, n, i, 0));
      REQUIRE(page >= 0 && page < k[0],
              "page_table[%" PRId64 ", %" PRId64 "] must be from 0 to %" PRId64 ", got %" PRId64, n,
              i, k[0] - 1, page);
    }
  }
  return OK;
}

static Status inspect_lengths(const Tensor *lengths, const void *context) {
  CacheValues host = *(const CacheValues *)context;
  host.lengths = *lengths;
  for (int64_t n = 0; n < lengths->shape[0]; n++) {
    const int64_t length = load_index(lengths, n * lengths->stride[0]);
    const int64_t room = sequence_span(&host.offsets, n, host.p->keys).length;
    REQUIRE(length >= 0 && length <= room,
            "key_lengths[%" PRId64 "] must be from 0 to %" PRId64 ", got %" PRId64, n, room,
            length);
  }
  return check_values(host.call, &host.p->page_table, inspect_pages, &host);
}

static Status inspect_packed_lengths(const Tensor *offsets, const void *context) {
  CacheValues host = *(const CacheValues *)context;
  host.offsets = *offsets;
  return check_values(host.call, &host.p->key_lengths, inspect_lengths, &host);
}

static Status check_cache_values(const AttentionParams *p, const Call *call) {
  if (!given(&p->key_lengths)) return OK;
  const CacheValues host = {.p = p, .call = call};
  return given(&p->cu_cmp) && !given(&p->page_table)
             ? check_values(call, &p->cu_cmp, inspect_packed_lengths, &host)
             : check_values(call, &p->key_lengths, inspect_lengths, &host);
}

// Checks that `t` broadcasts to `sizes`, and gives it `ndim` dimensions. Those of size 1 get stride
// 0, the last too, so that kernels can index it as if it had the full shape.
static Status broadcast(Tensor *t, const char *axes, int ndim, const int64_t *sizes) {
  if (!given(t)) return OK;
  const int added = ndim - t->ndim;
  if (added < 0) return check_shape(t, axes, ndim, sizes);
  Tensor wide = *t;
  wide.ndim = ndim;
  for (int d = 0; d < ndim; d++) {
    wide.shape[d] = d < added ? 1 : t->shape[d - added];
    wide.stride[d] = wide.shape[d] == 1 ? 0 : t->stride[d - added];
    if (wide.shape[d] != 1 && wide.shape[d] != sizes[d]) return check_shape(t, axes, ndim, sizes);
  }
  *t = wide;
  return OK;
}

static Status broadcast_to_scores(const AttentionParams *p, Tensor *t) {
  const int64_t sizes[] = {p->q.shape[0], p->q.shape[2], p->q.shape[1], p->keys};
  return broadcast(t, "(or one that broadcasts to) [B, HQ, TQ, TK]", COUNT_OF(sizes), sizes);
}

static Status check_pattern(const AttentionParams *p) {
  if (!given(&p->pattern)) return OK;
  TRY(check_block("the layout's block", p->block));
  TRY(check_dtype(&p->pattern, DTYPE_BIT(BOOL)));
  TRY(CHECK_SHAPE(&p->pattern, "[HQ or 1, ceil(TQ / block), ceil(TK / block)]",
                  p->pattern.shape[0] == 1 ? 1 : p->q.shape[2], ceil_div(p->q.shape[1], p->block),
                  ceil_div(p->keys, p->block)));
  return check_contiguous(&p->pattern);
}

static Status check_inputs(AttentionParams *p, const Call *call) {
  TRY(check_operands(p));
  TRY(check_numbers(p));
  TRY(check_packing(p, call));
  TRY(check_pooling(p, call));
  TRY(check_cache(p));
  TRY(check_cache_values(p, call));
  TRY(check_pattern(p));
  TRY(check_dtype(&p->mask, FLOAT_DTYPES | DTYPE_BIT(BOOL)));
  TRY(broadcast_to_scores(p, &p->mask));
  const int64_t *q = p->q.shape, slopes[] = {attention_sequences(p), q[2]};
  TRY(check_dtype(&p->slopes, DTYPE_BIT(F32)));
  TRY(broadcast(&p->slopes, "[HQ] or [sequences, HQ]", COUNT_OF(slopes), slopes));
  TRY(check_dtype(&p->sinks, FLOAT_DTYPES));
  TRY(CHECK_SHAPE(&p->sinks, "[HQ]", q[2]));
  TRY(check_same_dtype(&p->o, &p->q));
  TRY(CHECK_SHAPE(&p->o, "[B, TQ, HQ, V]", q[0], q[1], q[2], p->v.shape[3]));
  TRY(check_dtype(&p->lse, DTYPE_BIT(F32)));
  TRY(check_same_dtype(&p->lse_correction, &p->q));
  TRY(CHECK_SHAPE(&p->lse_correction, "[B, TQ, HQ]", q[0], q[1], q[2]));
  return CHECK_SHAPE(&p->lse, "[B, TQ, HQ]", q[0], q[1], q[2]);
}

static Status check_output(const Tensor *t) {
  REQUIRE(element_count(t) == 0 || t->stride[3] == 1,
          "%s must have contiguous rows, got a stride of %" PRId64, t->name, t->stride[3]);
  return check_writable(t);
}

static Status check_gradient(const Tensor *gradient, const Tensor *input) {
  TRY(check_like(gradient, input));
  return check_output(gradient);
}

static Status check_mask_gradient(AttentionParams *p) {
  if (!given(&p->dmask)) return OK;
  REQUIRE(given(&p->mask) && p->mask.dtype != BOOL, "dmask needs an additive mask");
  TRY(broadcast_to_scores(p, &p->dmask));
  TRY(check_dtype(&p->dmask, FLOAT_DTYPES));
  Tensor model = p->mask;
  model.dtype = p->dmask.dtype;
  TRY(check_like(&p->dmask, &model));
  return check_contiguous(&p->dmask);
}

static Status check_sink_gradient(const AttentionParams *p) {
  REQUIRE(!given(&p->dsinks) || given(&p->sinks), "dsinks needs sinks");
  TRY(check_dtype(&p->dsinks, FLOAT_DTYPES));
  TRY(CHECK_SHAPE(&p->dsinks, "[HQ]", p->q.shape[2]));
  return check_writable(&p->dsinks);
}

static bool has_no_queries(const AttentionParams *p) {
  return element_count(&p->q) == 0 || attention_sequences(p) == 0;
}

static Status fill(const Call *call, const Tensor *t, float value) {
  if (call->path != PATH_CPU) return ON_CUDA(cuda_fill(call, t, value));
  fill_tensor(t, value);
  return OK;
}

Status attention_fwd(AttentionParams *p, const Call *call) {
  TRY(check_inputs(p, call));
  TRY(check_output(&p->o));
  TRY(check_writable(&p->lse));
  TRY(check_writable(&p->lse_correction));
  if (has_no_queries(p)) {
    TRY(fill(call, &p->o, 0));
    TRY(fill(call, &p->lse_correction, 1));
    return fill(call, &p->lse, -INFINITY);
  }
  return call->path == PATH_CPU ? attention_fwd_cpu(p) : ON_CUDA(attention_fwd_cuda(p, call));
}

Status attention_bwd(AttentionParams *p, const Call *call) {
  if (given(&p->page_table)) return fail(NOT_BUILT, "attention with a page_table has no backward");
  TRY(check_inputs(p, call));
  TRY(check_like(&p->dout, &p->o));
  TRY(check_like(&p->dlse, &p->lse));
  TRY(check_like(&p->delta, &p->lse));
  TRY(check_dtype(&p->gate, FLOAT_DTYPES));
  TRY(CHECK_SHAPE(&p->gate, "[B, TQ, HQ]", p->q.shape[0], p->q.shape[1], p->q.shape[2]));
  REQUIRE(!given(&p->gate) || !(given(&p->dlse) || given(&p->dsinks)),
          "gate cannot be combined with dlse or dsinks");
  TRY(check_gradient(&p->dq, &p->q));
  TRY(check_gradient(&p->dk, &p->k));
  TRY(check_gradient(&p->dv, &p->v));
  TRY(check_mask_gradient(p));
  TRY(check_sink_gradient(p));
  if (has_no_queries(p)) {
    const Tensor *const gradients[] = {&p->dq, &p->dk, &p->dv};
    for (int i = 0; i < 3 && !p->accumulate; i++) TRY(fill(call, gradients[i], 0));
    TRY(fill(call, &p->dsinks, 0));
    return fill(call, &p->dmask, 0);
  }
  return call->path == PATH_CPU ? attention_bwd_cpu(p) : ON_CUDA(attention_bwd_cuda(p, call));
}
