// Mean pooling. Four lanes share a 16-byte vector of one pooled row, and take every fourth token.
#include "cuda/launch.cuh"
#include "cuda/scan.cuh"
#include "nsa/head_rows.cuh"

namespace nsa {

constexpr int THREADS = 256, VECTORS_PER_WARP = 8, SHARERS = 32 / VECTORS_PER_WARP;

static __global__ void __launch_bounds__(THREADS)
    sum_offsets(const __grid_constant__ OffsetParams p) {
  __shared__ int64_t sums[THREADS / 32];
  const int64_t count = sequence_count(&p.cu_k);
  int64_t before = 0, total;
  for (int64_t first = 0; first <= count; first += THREADS, before += total) {
    const int64_t n = first + threadIdx.x;
    const int64_t length = n < count ? sequence_span(&p.cu_k, n, p.tokens).length : 0;
    const int64_t offset =
        before + block_exclusive_sum(entry_count(length, p.block, p.stride), sums, &total);
    if (n <= count) ((int *)p.cu_cmp.data)[n] = (int)min64(offset, INT32_MAX);
    __syncthreads();
  }
}

extern "C" Status pool_offsets_cuda(const OffsetParams *p, const Call *call) {
  return launch<sum_offsets>(call, {1, THREADS}, *p);
}

struct PoolKernelParams {
  PoolParams p;
  int64_t vectors_per_head, vector_count;
  bool vectors;
};

template <typename T, bool BACKWARD>
static __global__ void __launch_bounds__(THREADS)
    pool_kernel(const __grid_constant__ PoolKernelParams params) {
  constexpr int LENGTH = VECTOR_LENGTH<T>;
  const PoolParams &p = params.p;
  const int lane = threadIdx.x % 32, sharer = lane / VECTORS_PER_WARP;
  const int64_t vector = ((int64_t)blockIdx.x * THREADS + threadIdx.x) / 32 * VECTORS_PER_WARP +
                         lane % VECTORS_PER_WARP;
  const bool present = vector < params.vector_count;
  const HeadRow row = head_row(p.pooled, present ? vector / params.vectors_per_head : 0);
  const int column = (int)(vector % params.vectors_per_head) * LENGTH;
  const Entry entry = pooled_entry(&p, row.token);
  const int length = present ? entry.length : 0;
  const auto token = [&](int t) {
    return offset_of(&p.tokens, row.batch, entry.start + t, row.head);
  };

  if constexpr (BACKWARD) {
    for (int first = 0; present && first < entry.owned; first += pool_step(&p)) {
      float sum[LENGTH] = {}, x[LENGTH];
      for (int back = earlier_holders(&p, entry, first); back >= 0; back--) {
        load_vector<T>(p.pooled, offset_of(&p.pooled, row.batch, row.token - back, row.head),
                       column, params.vectors, x);
#pragma unroll
        for (int i = 0; i < LENGTH; i++) sum[i] += x[i];
      }
#pragma unroll
      for (int i = 0; i < LENGTH; i++) sum[i] /= length;
      for (int t = first + sharer; t < min(first + pool_step(&p), length); t += SHARERS)
        store_vector<T>(p.tokens, token(t), column, params.vectors, sum);
    }
  } else {
    float mean[LENGTH] = {};
#pragma unroll 4
    for (int t = sharer; t < length; t += SHARERS) {
      float x[LENGTH];
      load_vector<T>(p.tokens, token(t), column, params.vectors, x);
#pragma unroll
      for (int i = 0; i < LENGTH; i++) mean[i] += x[i];
    }
#pragma unroll
    for (int i = 0; i < LENGTH; i++) {
#pragma unroll
      for (int step = VECTORS_PER_WARP; step < 32; step *= 2)
        mean[i] += __shfl_xor_sync(ALL_LANES, mean[i], step);
      mean[i] /= max(length, 1);
    }
    if (present && sharer == 0)
      store_vector<T>(p.pooled, offset_of(p.pooled, row), column, params.vectors, mean);
  }
}

extern "C" Status pool_cuda(const PoolParams *p, const Call *call) {
  const Tensor &x = p->tokens;
  const int size = dtype_size(x.dtype);
  if (p->backward && leaves_tokens(p)) TRY(cuda_zero(call, x.data, element_count(&x) * size));
  if (p->pooled.shape[1] == 0) return OK;
  PoolKernelParams params = {*p, ceil_div(x.shape[3] * size, 16)};
  params.vector_count = x.shape[0] * p->pooled.shape[1] * x.shape[2] * params.vectors_per_head;
  params.vectors = rows_are_vectors(&x) && rows_are_vectors(&p->pooled);
  const Grid grid = {ceil_div(params.vector_count * SHARERS, THREADS), THREADS};
  return WITH_FLOAT_TYPE(x.dtype, WITH_BOOL(BACKWARD, p->backward,
                                            launch<pool_kernel<T, BACKWARD>>(call, grid, params)));
}

}  // namespace nsa
