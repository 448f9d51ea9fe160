// Block-sparse softmax on the CPU. Each row is gathered into fp32, worked on and scattered.
#include "blocksparse/softmax.h"
#include "core/floats.h"
#include "core/threads.h"

typedef struct {
  int64_t z, head, m, length;
  Range blocks;
} Row;

static Row row_of(const SoftmaxParams *p, int64_t item) {
  const int64_t block = p->layout.block, height = p->layout.rows * block;
  const int64_t plane = item / height, head = plane % p->layout.heads, m = item % height;
  Range blocks = row_blocks(p, head * p->layout.rows + m / block);
  blocks.count = (int)min64(blocks.count, p->longest);
  return (Row){plane / p->layout.heads, head, m, blocks.count * block, blocks};
}

static void load_row(const Tensor *t, const Row *row, float *to) {
  const int64_t block = t->shape[3];
  for (int64_t i = 0; i < row->blocks.count; i++) {
    load_floats(t, offset_of(t, row->z, row->blocks.first + i, row->m % block), t->stride[3], block,
                to + i * block);
  }
}

static void store_row(const Tensor *t, const Row *row, const float *from) {
  const int64_t block = t->shape[3];
  for (int64_t i = 0; i < row->blocks.count; i++) {
    store_floats(t, offset_of(t, row->z, row->blocks.first + i, row->m % block), t->stride[3],
                 block, from + i * block);
  }
}

static int64_t column_of(const SoftmaxParams *p, const Row *row, int64_t i) {
  const int shift = __builtin_ctzll((uint64_t)p->layout.block);
  return first_column(p, row->blocks.first + (i >> shift)) + (i & (p->layout.block - 1));
}

static void add_bias(const SoftmaxParams *p, const Row *row, float *logits) {
  for (int64_t i = 0; i < row->length; i++) {
    const int64_t n = column_of(p, row, i);
    const int64_t at = given(&p->relative) ? relative_offset(p, row->z, row->head, row->m, n) : -1;
    if (at >= 0) logits[i] += load_float(&p->relative, at);
    if (p->causal && n > row->m) logits[i] = -INFINITY;
  }
}

VECTORISED static void normalise(float *x, int64_t count) {
  float max = -INFINITY;
  double sum = 0;
#pragma omp simd reduction(max : max)
  for (int64_t i = 0; i < count; i++) max = x[i] > max ? x[i] : max;
  for (int64_t i = 0; i < count; i++) x[i] = vector_exp(x[i] - max);
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; i++) sum += x[i];
  scale_floats(x, count, (float)(1 / sum));
}

// Turns dy into the gradient of the logits.
VECTORISED static void differentiate(float *dy, const float *y, int64_t count) {
  const float mean = dot(y, dy, count);
  for (int64_t i = 0; i < count; i++) dy[i] = y[i] * (dy[i] - mean);
}

VECTORISED static void forward_rows(const void *context, int64_t begin, int64_t end, float *x) {
  const SoftmaxParams *p = context;
  for (int64_t item = begin; item < end; item++) {
    const Row row = row_of(p, item);
    load_row(&p->in, &row, x);
    scale_floats(x, row.length, (float)p->scale);
    if (p->causal || given(&p->relative)) add_bias(p, &row, x);
    normalise(x, row.length);
    store_row(&p->out, &row, x);
  }
}

VECTORISED static void backward_rows(const void *context, int64_t begin, int64_t end, float *x) {
  const SoftmaxParams *p = context;
  for (int64_t item = begin; item < end; item++) {
    const Row row = row_of(p, item);
    load_row(&p->in, &row, x);
    load_row(&p->y, &row, x + row.length);
    differentiate(x, x + row.length, row.length);
    for (int64_t i = 0; given(&p->relative) && i < row.length; i++) {
      const int64_t at = relative_offset(p, row.z, row.head, row.m, column_of(p, &row, i));
      if (at >= 0) store_float(&p->relative, at, x[i]);
    }
    scale_floats(x, row.length, (float)p->scale);
    if (given(&p->out)) store_row(&p->out, &row, x);
  }
}

static Status for_each_row(const SoftmaxParams *p, RangeBody body) {
  const int64_t rows = p->in.shape[0] * p->layout.heads * p->layout.rows * p->layout.block;
  const int64_t length = p->longest * p->layout.block;
  return parallel_for(rows, 16 * length, 2 * length, body, p);
}

Status softmax_fwd_cpu(const SoftmaxParams *p) { return for_each_row(p, forward_rows); }
Status softmax_bwd_cpu(const SoftmaxParams *p) { return for_each_row(p, backward_rows); }
