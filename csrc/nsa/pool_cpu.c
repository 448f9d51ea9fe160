// Mean pooling on the CPU, one head of one pooled row at a time.
#include "core/floats.h"
#include "core/threads.h"
#include "nsa/nsa.h"

Status pool_offsets_cpu(const OffsetParams *p) {
  int32_t *out = p->cu_cmp.data;
  out[0] = 0;
  for (int64_t n = 0; n < sequence_count(&p->cu_k); n++)
    out[n + 1] = out[n] + (int)ceil_div(sequence_span(&p->cu_k, n, p->tokens).length, p->block);
  return OK;
}

static void pool_range(const void *context, int64_t begin, int64_t end, float *buffer) {
  const PoolParams *p = context;
  const Tensor *x = &p->tokens, *pooled = &p->pooled;
  const int64_t rows = pooled->shape[1], heads = x->shape[2], width = x->shape[3];
  float *mean = buffer, *token = buffer + width;
  for (int64_t number = begin; number < end; number++) {
    const int64_t batch = number / heads / rows, row = number / heads % rows, head = number % heads;
    const int64_t offset = offset_of(pooled, batch, row, head);
    const Span span = pooled_span(p, row);
    fill_floats(mean, width, 0);
    if (p->backward) load_floats(pooled, offset, pooled->stride[3], width, mean);
    for (int64_t t = span.start; t < span.start + span.length && !p->backward; t++) {
      load_floats(x, offset_of(x, batch, t, head), x->stride[3], width, token);
      add_scaled(mean, 1, token, width);
    }
    for (int64_t i = 0; i < width; i++) mean[i] /= (float)max64(span.length, 1);
    if (!p->backward) store_floats(pooled, offset, 1, width, mean);
    for (int64_t t = span.start; t < span.start + span.length && p->backward; t++)
      store_floats(x, offset_of(x, batch, t, head), 1, width, mean);
  }
}

Status pool_cpu(const PoolParams *p) {
  const Tensor *x = &p->tokens;
  if (p->backward && given(&p->cu_k))  // for the rows past the last offset
    memset(x->data, 0, (size_t)(element_count(x) * dtype_size(x->dtype)));
  return parallel_for(x->shape[0] * p->pooled.shape[1] * x->shape[2], p->block * x->shape[3],
                      2 * x->shape[3], pool_range, p);
}
