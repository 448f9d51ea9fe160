// The two passes over a row of logits, by one block of threads.
//
// A row is cut into a head, a body of aligned 16-byte vectors and a tail, so that any vocabulary
// size gets wide accesses. Thread t takes the vectors t, t + blockDim, ..., LOADS of them at a
// time. The first pass can leave the leading vectors in shared memory for the second; each thread
// reads back only what it wrote there.
#pragma once

#include "cuda/reduce.cuh"
#include "loss/formula.h"

constexpr int LOADS = 4;

struct Cut {
  int head, vectors, edges;  // edges counts the elements of head and tail together
};

struct Stash {
  uint4 *data;
  int vectors;
};

template <typename T>
DEVICE T *row_of(const Tensor *t, int64_t row) {
  return (T *)t->data + row * t->stride[0];
}

// A row whose elements are not neighbours is all head.
template <typename T>
DEVICE Cut cut_row(const Tensor *t, int64_t row) {
  const int width = (int)t->shape[1];
  const int to_boundary = (int)(-(uintptr_t)row_of<T>(t, row) % 16 / sizeof(T));
  const int head = t->stride[1] == 1 ? min(width, to_boundary) : width;
  const int vectors = (width - head) / VECTOR_LENGTH<T>;
  return {head, vectors, width - vectors * VECTOR_LENGTH<T>};
}

template <typename T>
DEVICE int edge_column(Cut cut, int edge) {
  return edge < cut.head ? edge : edge + cut.vectors * VECTOR_LENGTH<T>;
}

template <int COUNT>
DEVICE void transform(const Formula *f, float *z) {
  if (f->scale != 1) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) z[i] *= f->scale;
  }
  if (f->cap != 0) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) z[i] = capped(f, z[i]);
  }
}

// Subtracting first keeps the error proportional to z - max, not to z.
DEVICE float exp_below(float z, float max) { return fast_exp2((z - max) * LOG2_E); }

template <int COUNT>
DEVICE void absorb_weighted(const Loss *p, const float *z, int first, RowStatistics *s) {
  float weighted = 0, weights = 0;
  if (given(&p->class_weight)) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const float weight = class_weight_of(p, first + i);
      weighted += weight * z[i], weights += weight;
    }
  } else {
#pragma unroll
    for (int i = 0; i < COUNT; i++) weighted += z[i];
    weights = COUNT;
  }
  s->weighted += weighted, s->weights += weights;
}

// Adds the raw logits of COUNT neighbouring columns to a thread's statistics.
template <int COUNT>
DEVICE void absorb(const Loss *p, float *z, int column, RowStatistics *s) {
  const int first = (int)p->first_class + column;
  if (p->formula.l2warp != 0) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      if (z[i] > s->top || (COUNT == 1 && z[i] == s->top && first < s->top_class)) {
        s->top = z[i], s->top_class = first + i;
      }
    }
  }
  transform<COUNT>(&p->formula, z);
  if (p->formula.smoothing != 0) absorb_weighted<COUNT>(p, z, first, s);
  float max = s->max, sum = 0;
#pragma unroll
  for (int i = 0; i < COUNT; i++) max = fmaxf(max, z[i]);
#pragma unroll
  for (int i = 0; i < COUNT; i++) sum += exp_below(z[i], max);
  s->sum = s->sum * exp_below(s->max, max) + sum;
  s->max = max;
}

// Every thread gets the statistics of all.
DEVICE RowStatistics merge_block(const Loss *p, RowStatistics s) {
  __shared__ float shared[5][32];
  __shared__ int top_class;
  if (threadIdx.x == 0) top_class = MAX_CLASSES;
  const float max = block_max(s.max, shared[0]);
  s.sum = block_sum(s.sum * exp_below(s.max, max), shared[1]);
  s.max = max;
  if (p->formula.smoothing != 0) {
    s.weighted = block_sum(s.weighted, shared[2]);
    s.weights = block_sum(s.weights, shared[3]);
  }
  if (p->formula.l2warp != 0) {
    const float top = block_max(s.top, shared[4]);
    if (s.top == top) atomicMin(&top_class, s.top_class);
    __syncthreads();
    s.top = top, s.top_class = top_class;
  }
  return s;
}

template <typename T>
DEVICE RowStatistics scan_live_row(const Loss *p, int64_t row, int target, Stash stash) {
  constexpr int LENGTH = VECTOR_LENGTH<T>;
  const T *logits = row_of<T>(&p->logits, row);
  const Cut cut = cut_row<T>(&p->logits, row);
  const uint4 *body = (const uint4 *)(logits + cut.head);
  const int threads = blockDim.x;
  const T target_logit = target < 0 ? T{} : logits[target * p->logits.stride[1]];

  RowStatistics s = no_statistics();
  for (int first = threadIdx.x; first < cut.vectors; first += LOADS * threads) {
    uint4 loaded[LOADS];
#pragma unroll
    for (int i = 0, at = first; i < LOADS; i++, at += threads) {
      if (at < cut.vectors) loaded[i] = body[at];
    }
#pragma unroll
    for (int i = 0, at = first; i < LOADS; i++, at += threads) {
      if (at >= cut.vectors) break;
      if (at < stash.vectors) stash.data[at] = loaded[i];
      float z[LENGTH];
      unpack_vector<T>(loaded[i], z);
      absorb<LENGTH>(p, z, cut.head + at * LENGTH, &s);
    }
  }
  for (int edge = threadIdx.x; edge < cut.edges; edge += threads) {
    const int column = edge_column<T>(cut, edge);
    float z = to_float(logits[column * p->logits.stride[1]]);
    absorb<1>(p, &z, column, &s);
  }
  s.target = to_float(target_logit);
  transform<1>(&p->formula, &s.target);
  return merge_block(p, s);
}

// The first pass. It stores the row's statistics, and returns them to every thread.
template <typename T>
DEVICE RowStatistics scan_row(const Loss *p, int64_t row, Stash stash) {
  const int64_t target = target_of(p, row);
  RowStatistics s = no_statistics();
  if (is_live(p, target)) s = scan_live_row<T>(p, row, column_of(p, target), stash);
  s.shard_size = (int)p->logits.shape[1];
  if (threadIdx.x == 0) *statistics_of(p, row) = s;
  return s;
}

// Adds `amount` to the element for column `at`, if `d` has it.
template <int COUNT>
DEVICE void add_at(float *d, int column, int at, float amount) {
  if ((unsigned)(at - column) >= COUNT) return;
#pragma unroll
  for (int i = 0; i < COUNT; i++) d[i] += column + i == at ? amount : 0;
}

// The gradient `d` for the raw logits of COUNT neighbouring columns.
template <int COUNT>
DEVICE void differentiate(const Loss *p, const RowGradient *g, float *z, int column, float *d) {
  transform<COUNT>(&p->formula, z);
  if (p->formula.smoothing != 0 && given(&p->class_weight)) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const float weight = class_weight_of(p, p->first_class + column + i);
      d[i] = g->softmax * exp_below(z[i], g->max) - g->smooth * weight;
    }
  } else {
#pragma unroll
    for (int i = 0; i < COUNT; i++) d[i] = g->softmax * exp_below(z[i], g->max) - g->smooth;
  }
  add_at<COUNT>(d, column, g->target, -g->hit);
  if (p->formula.cap != 0) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) d[i] *= cap_slope(&p->formula, z[i]);
  }
}

// VECTOR_LENGTH<T> elements that are misaligned or `step` apart.
template <typename T>
DEVICE uint4 gather_vector(const T *from, int64_t step) {
  float values[VECTOR_LENGTH<T>];
#pragma unroll
  for (int i = 0; i < VECTOR_LENGTH<T>; i++) values[i] = to_float(from[i * step]);
  return pack_vector<T>(values);
}

// The second pass, for part `part` of `parts` of a row. The cut follows the output's alignment.
template <typename T>
DEVICE void write_gradient(const Loss *p, int64_t row, const RowGradient *g, int part, int parts,
                           Stash stash) {
  constexpr int LENGTH = VECTOR_LENGTH<T>;
  const T *logits = row_of<T>(&p->logits, row);
  T *dlogits = row_of<T>(&p->dlogits, row);
  const Cut cut = cut_row<T>(&p->dlogits, row);
  const int64_t step = p->logits.stride[1];
  const bool aligned = step == 1 && (uintptr_t)(logits + cut.head) % 16 == 0;
  const int threads = blockDim.x, batch = LOADS * threads;

  for (int first = part * batch + threadIdx.x; first < cut.vectors; first += parts * batch) {
    uint4 loaded[LOADS];
#pragma unroll
    for (int i = 0, at = first; i < LOADS; i++, at += threads) {
      if (at >= cut.vectors || g->ignored) continue;
      if (at < stash.vectors) {
        loaded[i] = stash.data[at];
      } else if (aligned) {
        loaded[i] = ((const uint4 *)(logits + cut.head))[at];
      } else {
        loaded[i] = gather_vector(logits + (cut.head + at * LENGTH) * step, step);
      }
    }
#pragma unroll
    for (int i = 0, at = first; i < LOADS; i++, at += threads) {
      if (at >= cut.vectors) break;
      const int column = cut.head + at * LENGTH;
      float z[LENGTH], d[LENGTH] = {};
      if (!g->ignored) {
        unpack_vector<T>(loaded[i], z);
        differentiate<LENGTH>(p, g, z, column, d);
      }
      add_at<LENGTH>(d, column, g->top, g->pull);
      ((uint4 *)(dlogits + cut.head))[at] = pack_vector<T>(d);
    }
  }
  for (int edge = part * threads + threadIdx.x; edge < cut.edges; edge += parts * threads) {
    const int column = edge_column<T>(cut, edge);
    float z = to_float(logits[column * step]), d = 0;
    if (!g->ignored) differentiate<1>(p, g, &z, column, &d);
    add_at<1>(&d, column, g->top, g->pull);
    dlogits[column * p->dlogits.stride[1]] = from_float<T>(d);
  }
}
