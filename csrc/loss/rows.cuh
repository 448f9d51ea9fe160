// What the kernels that read logits share.
//
// The portable ones cut a row into a prefix, a body of aligned 16-byte vectors and a suffix, so
// that any vocabulary size gets wide accesses. Thread t takes the vectors t, t + blockDim, ...,
// LOADS of them at a time.
#pragma once

#include "cuda/reduce.cuh"
#include "loss/formula.h"

namespace loss {

constexpr int LOADS = 4;

// fwd_bwd_sm90.cu holds a row in a cluster's registers. Column sums take half of those.
constexpr int MAX_RANKS = 8, MAX_RANK_THREADS = 512, VECTORS_WITH_SUMS = 4, VECTORS_ALONE = 8;
Status fwd_bwd_sm90(const Loss *p, const Call *call, bool sums, bool *served);

struct Cut {
  int prefix, vectors, edges;  // edges counts the elements of prefix and suffix together
};

template <typename T>
DEVICE T *row_of(const Tensor *t, int64_t row) {
  return (T *)t->data + row * t->stride[0];
}

// A row whose elements are not neighbours is all prefix.
template <typename T>
DEVICE Cut cut_row(const Tensor *t, int64_t row) {
  const int width = (int)t->shape[1];
  const int to_boundary = (int)(-(uintptr_t)row_of<T>(t, row) % 16 / sizeof(T));
  const int prefix = t->stride[1] == 1 ? min(width, to_boundary) : width;
  const int vectors = (width - prefix) / VECTOR_LENGTH<T>;
  return {prefix, vectors, width - vectors * VECTOR_LENGTH<T>};
}

template <typename T>
DEVICE int edge_column(Cut cut, int edge) {
  return edge < cut.prefix ? edge : edge + cut.vectors * VECTOR_LENGTH<T>;
}

static inline int64_t vectors_per_row(const Loss *p) {
  return ceil_div(p->logits.shape[1] * dtype_size(p->logits.dtype), 16);
}

// Whole warps, at most `limit` threads, that each take `share` vectors of a row.
static inline int threads_for(const Loss *p, int share, int limit) {
  return (int)clamp64(round_up(ceil_div(vectors_per_row(p), share), 32), 32, limit);
}

template <int COUNT>
DEVICE void apply_scale(const Formula *f, float *z) {
  if (f->scale == 1) return;
#pragma unroll
  for (int i = 0; i < COUNT; i++) z[i] *= f->scale;
}

template <int COUNT>
DEVICE void transform(const Formula *f, float *z) {
  apply_scale<COUNT>(f, z);
  if (f->cap == 0) return;
#pragma unroll
  for (int i = 0; i < COUNT; i++) z[i] = capped(f, z[i]);
}

// Subtracting first keeps the error proportional to z - max, not to z.
DEVICE float exp_below(float z, float max) { return exponential(z - max); }

// A matrix of any dtype and strides, of which a thread takes eight neighbours in a row at a time.
constexpr int OCTET = 8;

struct Octets {
  Tensor tensor;
  bool aligned;
};

static inline Octets octets_of(const Tensor *t) {
  return {*t, t->ndim == 2 && lines_aligned(t, 1)};
}

DEVICE void load_octet(const Octets &m, int64_t row, int64_t column, float *values) {
  const Tensor *t = &m.tensor;
  load_eight(t, offset_of(t, row, column, 0), t->stride[1], t->shape[1] - column, m.aligned,
             values);
}

DEVICE void store_octet(const Octets &m, int64_t row, int64_t column, const float *values) {
  const Tensor *t = &m.tensor;
  store_eight(t, offset_of(t, row, column, 0), t->stride[1], t->shape[1] - column, m.aligned,
              values);
}

// Whether column `at` is among the COUNT from `column` on.
template <int COUNT>
DEVICE bool holds(int column, int at) {
  return (unsigned)(at - column) < COUNT;
}

// Adds `amount` to the element for column `at`, if `d` has it.
template <int COUNT>
DEVICE void add_at(float *d, int column, int at, float amount) {
  if (!holds<COUNT>(column, at)) return;
#pragma unroll
  for (int i = 0; i < COUNT; i++) d[i] += column + i == at ? amount : 0;
}

}  // namespace loss
