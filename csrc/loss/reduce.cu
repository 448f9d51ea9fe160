// The kernels that work on statistics: merging shards, and turning rows into losses and their sum.
//
// A block sums ROWS_PER_BLOCK rows. If there are several blocks, a second launch adds their sums in
// order, so the result repeats bit for bit.
#include "cuda/launch.cuh"
#include "cuda/reduce.cuh"
#include "loss/formula.h"

namespace loss {

constexpr int THREADS = 1024, ROWS_PER_BLOCK = 2 * THREADS;

struct TotalsParams {
  Loss loss;
  Totals *partial;  // one per block of sum_losses, or NULL if there is a single block
  int blocks;
};

static __global__ void __launch_bounds__(THREADS) merge(const __grid_constant__ Loss p) {
  const int64_t row = (int64_t)blockIdx.x * THREADS + threadIdx.x;
  if (row < p.statistics.shape[0]) merge_shards(&p, row);
}

static __global__ void __launch_bounds__(THREADS) losses_per_row(const __grid_constant__ Loss p) {
  const int64_t row = (int64_t)blockIdx.x * THREADS + threadIdx.x;
  if (row < p.target.shape[0]) store_losses(&p, row, row_totals(&p, row));
}

DEVICE Totals add(Totals a, Totals b) {
  return {a.loss + b.loss, a.z_loss + b.z_loss, a.weight + b.weight};
}

DEVICE Totals sum_over_block(Totals own) {
  __shared__ float shared[3][32];
  return {block_sum(own.loss, shared[0]), block_sum(own.z_loss, shared[1]),
          block_sum(own.weight, shared[2])};
}

static __global__ void __launch_bounds__(THREADS)
    sum_losses(const __grid_constant__ TotalsParams p) {
  const int64_t begin = (int64_t)blockIdx.x * ROWS_PER_BLOCK;
  const int64_t end = min64(begin + ROWS_PER_BLOCK, p.loss.target.shape[0]);
  Totals totals = {};
  for (int64_t row = begin + threadIdx.x; row < end; row += blockDim.x) {
    totals = add(totals, row_totals(&p.loss, row));
  }
  totals = sum_over_block(totals);
  if (threadIdx.x != 0) return;
  if (p.partial) {
    p.partial[blockIdx.x] = totals;
  } else {
    store_totals(&p.loss, totals);
  }
}

static __global__ void __launch_bounds__(THREADS)
    sum_blocks(const __grid_constant__ TotalsParams p) {
  Totals totals = {};
  for (int block = threadIdx.x; block < p.blocks; block += blockDim.x) {
    totals = add(totals, p.partial[block]);
  }
  totals = sum_over_block(totals);
  if (threadIdx.x == 0) store_totals(&p.loss, totals);
}

static int whole_warps(int64_t items) { return (int)clamp64(round_up(items, 32), 32, THREADS); }

extern "C" Status loss_merge_cuda(const Loss *p, const Call *call) {
  return launch<merge>(call, {ceil_div(p->statistics.shape[0], THREADS), THREADS}, *p);
}

extern "C" Status loss_totals_cuda(const Loss *p, const Call *call) {
  const int64_t rows = p->target.shape[0], blocks = max64(ceil_div(rows, ROWS_PER_BLOCK), 1);
  if (p->loss.ndim == 1) {
    return launch<losses_per_row>(call, {ceil_div(rows, THREADS), THREADS}, *p);
  }
  TotalsParams params = {*p, NULL, (int)blocks};
  if (blocks > 1) TRY(scratch(call, blocks * sizeof(Totals), (void **)&params.partial));
  TRY(launch<sum_losses>(call, {blocks, whole_warps(rows)}, params));
  return blocks > 1 ? launch<sum_blocks>(call, {1, whole_warps(blocks)}, params) : OK;
}

}  // namespace loss
