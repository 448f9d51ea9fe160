// The kernels that read logits, all bound by memory bandwidth. rows.cuh has their two passes.
//
// A scan gives each row to a block. A gradient from known statistics gives a block part of a row.
// When one block does both, the row waits in shared memory in between, and what does not fit there
// is still in L2, so that each logit is read from device memory once.
#include "cuda/launch.cuh"
#include "cuda/ptx/memory.cuh"
#include "loss/rows.cuh"

constexpr int MAX_THREADS = 1024;
constexpr int PORTABLE_SHARED_BYTES = 99 * 1024;
constexpr int RESERVED_SHARED_BYTES = 1024;  // for merge_block

struct RowParams {
  Loss loss;
  int parts;          // blocks per row
  int stash_vectors;  // in dynamic shared memory
};

template <typename T>
static __global__ void __launch_bounds__(MAX_THREADS) scan(const __grid_constant__ Loss p) {
  scan_row<T>(&p, blockIdx.x, Stash{});
}

template <typename T>
static __global__ void __launch_bounds__(MAX_THREADS)
    gradient(const __grid_constant__ RowParams p) {
  const int64_t row = blockIdx.x / p.parts;
  const RowGradient g = row_gradient(&p.loss, row, *statistics_of(&p.loss, row));
  write_gradient<T>(&p.loss, row, &g, blockIdx.x % p.parts, p.parts, Stash{});
}

template <typename T>
static __global__ void __launch_bounds__(MAX_THREADS)
    scan_gradient(const __grid_constant__ RowParams p) {
  const Stash stash = {(uint4 *)dynamic_shared(), p.stash_vectors};
  const RowGradient g = row_gradient(&p.loss, blockIdx.x, scan_row<T>(&p.loss, blockIdx.x, stash));
  write_gradient<T>(&p.loss, blockIdx.x, &g, 0, 1, stash);
}

static int64_t vectors_per_row(const Loss *p) {
  return ceil_div(p->logits.shape[1] * dtype_size(p->logits.dtype), 16);
}

// Whole warps, at most `limit` threads, that each take `share` vectors of a row.
static int threads_for(const Loss *p, int share, int limit) {
  return (int)clamp64(round_up(ceil_div(vectors_per_row(p), share), 32), 32, limit);
}

Status loss_scan_cuda(const Loss *p, const Call *call) {
  const Grid grid = {p->logits.shape[0], threads_for(p, LOADS, 256)};
  return WITH_FLOAT_TYPE(p->logits.dtype, launch<scan<T>>(call, grid, *p));
}

Status loss_gradient_cuda(const Loss *p, const Call *call) {
  const int threads = threads_for(p, LOADS, 256);
  const int share = threads * LOADS * 2;
  const RowParams params = {*p, (int)ceil_div(vectors_per_row(p), share)};
  const Grid grid = {p->logits.shape[0] * params.parts, threads};
  return WITH_FLOAT_TYPE(p->logits.dtype, launch<gradient<T>>(call, grid, params));
}

Status loss_scan_gradient_cuda(const Loss *p, const Call *call) {
  const int shared_bytes = call->path == PATH_SM90 ? call->shared_bytes : PORTABLE_SHARED_BYTES;
  const int room = (shared_bytes - RESERVED_SHARED_BYTES) / 16;
  const RowParams params = {*p, 1, (int)min64(vectors_per_row(p), room)};
  const Grid grid = {p->logits.shape[0], threads_for(p, 3 * LOADS, MAX_THREADS),
                     params.stash_vectors * 16};
  return WITH_FLOAT_TYPE(p->logits.dtype, launch<scan_gradient<T>>(call, grid, params));
}
