// Mean pooling on the CPU, one head of one pooled row at a time.
#include "core/floats.h"
#include "core/threads.h"
#include "nsa/nsa.h"

Status pool_offsets_cpu(const OffsetParams *p) {
  int32_t *out = p->cu_cmp.data;
  out[0] = 0;
  for (int64_t n = 0; n < sequence_count(&p->cu_k); n++)
    out[n + 1] = out[n] + (int)entry_count(sequence_span(&p->cu_k, n, p->tokens).length, p->block,
                                           p->stride);
  return OK;
}

// Writes to `mean` the sum of `count` rows of t, from `first` on, over `divisor`. It has room for
// two.
static void average(const Tensor *t, HeadRow first, int count, int divisor, float *mean) {
  const int64_t width = t->shape[3];
  fill_floats(mean, width, 0);
  for (int i = 0; i < count; i++) {
    load_floats(t, offset_of(t, first.batch, first.token + i, first.head), t->stride[3], width,
                mean + width);
    add_scaled(mean, 1, mean + width, width);
  }
  for (int64_t i = 0; i < width; i++) mean[i] /= (float)max64(divisor, 1);
}

static void pool_range(const void *context, int64_t begin, int64_t end, float *mean) {
  const PoolParams *p = context;
  const Tensor *x = &p->tokens, *pooled = &p->pooled;
  const int64_t rows = pooled->shape[1], heads = x->shape[2], width = x->shape[3];
  for (int64_t number = begin; number < end; number++) {
    const int batch = (int)(number / heads / rows), row = (int)(number / heads % rows),
              head = (int)(number % heads);
    const Entry entry = pooled_entry(p, row);
    if (!p->backward) {
      average(x, (HeadRow){batch, (int)entry.start, head}, entry.length, entry.length, mean);
      store_floats(pooled, offset_of(pooled, batch, row, head), 1, width, mean);
      continue;
    }
    for (int t = 0; t < entry.owned; t++) {
      if (t % pool_step(p) == 0) {
        const int earlier = earlier_holders(p, entry, t);
        average(pooled, (HeadRow){batch, row - earlier, head}, earlier + 1, entry.length, mean);
      }
      store_floats(x, offset_of(x, batch, entry.start + t, head), 1, width, mean);
    }
  }
}

Status pool_cpu(const PoolParams *p) {
  const Tensor *x = &p->tokens;
  if (p->backward && leaves_tokens(p))
    memset(x->data, 0, (size_t)(element_count(x) * dtype_size(x->dtype)));
  return parallel_for(x->shape[0] * p->pooled.shape[1] * x->shape[2], p->block * x->shape[3],
                      2 * x->shape[3], pool_range, p);
}
