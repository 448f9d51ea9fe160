// Forward: condenses each row of logits into its statistics, in one read. A block takes a
// row, cut as in rows.cuh, and each thread keeps a running maximum and sum.
#include "cuda/launch.cuh"
#include "loss/rows.cuh"

namespace loss {

constexpr int MAX_THREADS = 512, VECTORS_PER_THREAD = 24;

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

template <int COUNT>
DEVICE void absorb_top(const float *z, int first, RowStatistics *s) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    if (z[i] > s->top || (COUNT == 1 && z[i] == s->top && first < s->top_class)) {
      s->top = z[i], s->top_class = first + i;
    }
  }
}

template <int COUNT, bool ENTROPY>
DEVICE void absorb_exponentials(const float *z, RowStatistics *s) {
  float max = s->max, sum = 0, moment = 0;
#pragma unroll
  for (int i = 0; i < COUNT; i++) max = fmaxf(max, z[i]);
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    const float weight = exp_below(z[i], max);
    sum += weight, moment += weight * finite_gap(z[i] - max);
  }
  if (ENTROPY) s->moment = rebased(*s, max).moment + moment;
  s->sum = s->sum * exp_below(s->max, max) + sum;
  s->max = max;
}

// Adds the raw logits of COUNT neighbouring columns to a thread's statistics.
template <int COUNT, bool ENTROPY>
DEVICE void absorb(const Loss *p, float *z, int column, RowStatistics *s) {
  const int first = (int)p->first_class + column;
  if (p->formula.l2warp != 0) absorb_top<COUNT>(z, first, s);
  transform<COUNT>(&p->formula, z);
  if (p->formula.smoothing != 0) absorb_weighted<COUNT>(p, z, first, s);
  if (ENTROPY) absorb_top<COUNT>(z, first, s);
  absorb_exponentials<COUNT, ENTROPY>(z, s);
}

// Without the rarer options, LOADS vectors take no branch and one rescaling of the sum between
// them. Returns the thread's first vector that is left.
template <typename T>
DEVICE int absorb_batches(const Formula *f, const uint4 *body, int vectors, RowStatistics *s) {
  constexpr int LENGTH = VECTOR_LENGTH<T>;
  const int threads = blockDim.x;
  int first = threadIdx.x;
  if (f->l2warp != 0 || f->smoothing != 0 || f->cap != 0) return first;
  for (; first + (LOADS - 1) * threads < vectors; first += LOADS * threads) {
    uint4 loaded[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; i++) loaded[i] = body[first + i * threads];
    float z[LOADS * LENGTH];
#pragma unroll
    for (int i = 0; i < LOADS; i++) unpack_vector<T>(loaded[i], z + i * LENGTH);
    apply_scale<LOADS * LENGTH>(f, z);
    absorb_exponentials<LOADS * LENGTH, false>(z, s);
  }
  return first;
}

// Every thread gets the statistics of all.
template <bool ENTROPY>
DEVICE RowStatistics merge_block(const Loss *p, RowStatistics s) {
  __shared__ float shared[6][32];
  __shared__ int top_class;
  if (threadIdx.x == 0) top_class = MAX_CLASSES;
  s = rebased(s, block_max(s.max, shared[0]));
  s.sum = block_sum(s.sum, shared[1]);
  s.moment = ENTROPY ? block_sum(s.moment, shared[5]) : 0;
  if (p->formula.smoothing != 0) {
    s.weighted = block_sum(s.weighted, shared[2]);
    s.weights = block_sum(s.weights, shared[3]);
  }
  if (ENTROPY || p->formula.l2warp != 0) {
    const float top = block_max(s.top, shared[4]);
    if (s.top == top) atomicMin(&top_class, s.top_class);
    __syncthreads();
    s.top = top, s.top_class = top_class;
  }
  return s;
}

template <typename T, bool ENTROPY>
DEVICE RowStatistics scan_live_row(const Loss *p, int64_t row, int target) {
  constexpr int LENGTH = VECTOR_LENGTH<T>;
  const T *logits = row_of<T>(&p->logits, row);
  const Cut cut = cut_row<T>(&p->logits, row);
  const uint4 *body = (const uint4 *)(logits + cut.prefix);
  const int threads = blockDim.x;
  const T target_logit = target < 0 ? T{} : logits[target * p->logits.stride[1]];

  RowStatistics s = no_statistics();
  int first = ENTROPY ? threadIdx.x : absorb_batches<T>(&p->formula, body, cut.vectors, &s);
  for (; first < cut.vectors; first += LOADS * threads) {
    uint4 loaded[LOADS];
#pragma unroll
    for (int i = 0, at = first; i < LOADS; i++, at += threads) {
      if (at < cut.vectors) loaded[i] = body[at];
    }
#pragma unroll
    for (int i = 0, at = first; i < LOADS; i++, at += threads) {
      if (at >= cut.vectors) break;
      float z[LENGTH];
      unpack_vector<T>(loaded[i], z);
      absorb<LENGTH, ENTROPY>(p, z, cut.prefix + at * LENGTH, &s);
    }
  }
  for (int edge = threadIdx.x; edge < cut.edges; edge += threads) {
    const int column = edge_column<T>(cut, edge);
    float z = to_float(logits[column * p->logits.stride[1]]);
    absorb<1, ENTROPY>(p, &z, column, &s);
  }
  s.target = to_float(target_logit);
  transform<1>(&p->formula, &s.target);
  return merge_block<ENTROPY>(p, s);
}

template <typename T, bool ENTROPY = false>
static __global__ void __launch_bounds__(MAX_THREADS, 2)
    fwd_kernel(const __grid_constant__ Loss p) {
  const int64_t row = blockIdx.x, target = target_of(&p, row);
  RowStatistics s = no_statistics();
  if (is_live(&p, target)) s = scan_live_row<T, ENTROPY>(&p, row, column_of(&p, target));
  s.shard_size = (int)p.logits.shape[1];
  if (threadIdx.x == 0) *statistics_of(&p, row) = s;
}

extern "C" Status loss_scan_cuda(const Loss *p, const Call *call) {
  const Grid grid = {p->logits.shape[0], threads_for(p, VECTORS_PER_THREAD, MAX_THREADS)};
  if (p->entropy) return launch<fwd_kernel<float, true>>(call, grid, *p);
  return WITH_FLOAT_TYPE(p->logits.dtype, launch<fwd_kernel<T>>(call, grid, *p));
}

}  // namespace loss
