// Mean pooling. Four lanes share a 16-byte run of one pooled row, and take every fourth token.
#include "cuda/launch.cuh"
#include "cuda/scan.cuh"
#include "nsa/runs.cuh"

constexpr int THREADS = 256, RUNS_PER_WARP = 8, SHARERS = 32 / RUNS_PER_WARP;

static __global__ void __launch_bounds__(THREADS)
    sum_offsets(const __grid_constant__ OffsetParams p) {
  __shared__ int64_t sums[THREADS / 32];
  const int64_t count = sequence_count(&p.cu_k);
  int64_t before = 0, total;
  for (int64_t first = 0; first <= count; first += THREADS, before += total) {
    const int64_t n = first + threadIdx.x;
    const int64_t length = n < count ? sequence_span(&p.cu_k, n, p.tokens).length : 0;
    const int64_t offset = before + block_exclusive_sum(ceil_div(length, p.block), sums, &total);
    if (n <= count) ((int *)p.cu_cmp.data)[n] = (int)min64(offset, INT32_MAX);
    __syncthreads();
  }
}

Status pool_offsets_cuda(const OffsetParams *p, const Call *call) {
  return launch<sum_offsets>(call, {1, THREADS}, *p);
}

struct Pooling {
  PoolParams p;
  int64_t runs_per_head, runs;
  bool vectors;
};

template <typename T>
static __global__ void __launch_bounds__(THREADS)
    pool_runs(const __grid_constant__ Pooling params) {
  constexpr int RUN = VECTOR_LENGTH<T>;
  const PoolParams &p = params.p;
  const int lane = threadIdx.x % 32, sharer = lane / RUNS_PER_WARP;
  const int64_t run =
      ((int64_t)blockIdx.x * THREADS + threadIdx.x) / 32 * RUNS_PER_WARP + lane % RUNS_PER_WARP;
  const bool present = run < params.runs;
  const HeadRow row = head_row(p.pooled, present ? run / params.runs_per_head : 0);
  const int column = (int)(run % params.runs_per_head) * RUN;
  const Span span = pooled_span(&p, row.token);
  const int length = present ? (int)span.length : 0;
  const auto token = [&](int t) {
    return offset_of(&p.tokens, row.batch, span.start + t, row.head);
  };

  float mean[RUN] = {};
  if (p.backward) {
    load_run<T>(p.pooled, offset_of(p.pooled, row), column, params.vectors, mean);
#pragma unroll
    for (int i = 0; i < RUN; i++) mean[i] /= max(length, 1);
    for (int t = sharer; t < length; t += SHARERS)
      store_run<T>(p.tokens, token(t), column, params.vectors, mean);
    return;
  }
#pragma unroll 4
  for (int t = sharer; t < length; t += SHARERS) {
    float x[RUN];
    load_run<T>(p.tokens, token(t), column, params.vectors, x);
#pragma unroll
    for (int i = 0; i < RUN; i++) mean[i] += x[i];
  }
#pragma unroll
  for (int i = 0; i < RUN; i++) {
#pragma unroll
    for (int step = RUNS_PER_WARP; step < 32; step *= 2)
      mean[i] += __shfl_xor_sync(ALL_LANES, mean[i], step);
    mean[i] /= max(length, 1);
  }
  if (present && sharer == 0)
    store_run<T>(p.pooled, offset_of(p.pooled, row), column, params.vectors, mean);
}

Status pool_cuda(const PoolParams *p, const Call *call) {
  const Tensor &x = p->tokens;
  const int size = dtype_size(x.dtype);
  if (p->backward && given(&p->cu_k))  // for the rows past the last offset
    TRY(cuda_zero(call, x.data, element_count(&x) * size));
  Pooling params = {*p, ceil_div(x.shape[3] * size, 16)};
  params.runs = x.shape[0] * p->pooled.shape[1] * x.shape[2] * params.runs_per_head;
  params.vectors = rows_are_vectors(&x) && rows_are_vectors(&p->pooled);
  const Grid grid = {ceil_div(params.runs * SHARERS, THREADS), THREADS};
  return WITH_FLOAT_TYPE(x.dtype, launch<pool_runs<T>>(call, grid, params));
}
