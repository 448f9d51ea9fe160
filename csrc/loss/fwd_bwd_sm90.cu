// Overwrites half-precision logits with their gradient in one read and one write, and sums the
// gradient's columns on the way.
//
// A cluster of blocks holds one row in registers, VECTORS 16-byte vectors per thread, and works
// through neighbouring rows. A thread has the same columns in every row, so it keeps their sums in
// registers too. Per row:
//   1. each warp turns its logits into exp(z - m), m being its own maximum;
//   2. it sends m and its sum to every block of the cluster, and merges what all warps sent;
//   3. it rescales the exponentials into the gradient, so each logit costs one exponential.
// Later rows arrive meanwhile in shared memory. A thread reads only its own copies, so that ring
// needs no barriers.
#include "cuda/launch.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/memory.cuh"
#include "loss/rows.cuh"

namespace loss {

constexpr int LENGTH = 8, STAGES = 3;
// A warp has VECTORS * STEP neighbouring columns, so a thread's vectors lie STEP apart.
constexpr int STEP = 32 * LENGTH;
constexpr int MAX_MESSAGES = MAX_RANKS * MAX_RANK_THREADS / 32;

struct ClusterParams {
  Loss loss;
  Tensor partial_sums;  // fp32 [clusters, V]
  int ranks, clusters;
};

// Rows alternate between two mailboxes. No warp gets two rows ahead, as each waits for all others.
struct ClusterMemory {
  float4 messages[2][MAX_MESSAGES];  // max, sum, weighted and target of RowStatistics
  uint64_t delivered[2];
  uint4 ring[];  // [warps, STAGES, VECTORS, 32]
};

// Below, columns count from the thread's first, and so do `width`, `target` and the rows' pointers.

// Commits a group of copies even with no row left, so that the count in flight stays the same.
template <typename T, int VECTORS>
DEVICE void fetch(uint32_t slots, const T *row, int width, bool exists) {
  if (exists && width >= VECTORS * STEP) {
#pragma unroll
    for (int i = 0; i < VECTORS; i++) copy_async(slots + i * STEP * sizeof(T), row + i * STEP);
  } else if (exists) {
#pragma unroll 1
    for (int column = 0; column < VECTORS * STEP && column < width; column += STEP) {
      copy_async(slots + column * sizeof(T), row + column, min(width - column, LENGTH) * sizeof(T));
    }
  }
  copy_async_commit();
}

template <int VECTORS>
DEVICE void fill_past_end(float *z, int width, float value) {
  if (width >= VECTORS * STEP) return;
#pragma unroll
  for (int i = 0; i < VECTORS * LENGTH; i++) {
    if (i / LENGTH * STEP + i % LENGTH >= width) z[i] = value;
  }
}

template <int VECTORS>
DEVICE float sum_in_warp(const float *z) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < VECTORS; i++) {
    float part = z[i * LENGTH];
#pragma unroll
    for (int e = 1; e < LENGTH; e++) part += z[i * LENGTH + e];
    sum += part;
  }
  return warp_sum(sum);
}

template <int VECTORS>
DEVICE bool owns(int column) {
  return holds<VECTORS * STEP>(0, column) && column % STEP < LENGTH;
}

// Step 1: leaves the exponentials in `z` and returns the warp's message.
template <typename T, int VECTORS>
DEVICE float4 exponentiate(const Formula *f, const T *slots, int width, int target, float *z) {
#pragma unroll
  for (int i = 0; i < VECTORS; i++)
    unpack_vector<T>(*(const uint4 *)(slots + i * STEP), z + i * LENGTH);
  const float at_target = owns<VECTORS>(target) ? f->scale * to_float(slots[target]) : 0;
  apply_scale<VECTORS * LENGTH>(f, z);
  float max = -FLT_MAX, weighted = 0;
  if (f->smoothing != 0) {
    fill_past_end<VECTORS>(z, width, 0);
    weighted = sum_in_warp<VECTORS>(z);
  }
  fill_past_end<VECTORS>(z, width, -INFINITY);
#pragma unroll
  for (int i = 0; i < VECTORS * LENGTH; i++) max = fmaxf(max, z[i]);
  max = warp_max(max);
#pragma unroll
  for (int i = 0; i < VECTORS * LENGTH; i++) z[i] = exp_below(z[i], max);
  return make_float4(max, sum_in_warp<VECTORS>(z), weighted, warp_sum(at_target));
}

// Step 2, for the cluster's row number `turn`. `weighted` and `target` only go into the loss, and
// are merged only by the warp that `records` the statistics.
DEVICE RowStatistics exchange(const ClusterParams *p, ClusterMemory *shared, int turn,
                              float4 message, bool records) {
  const int lane = threadIdx.x % 32, warps = blockDim.x / 32, count = p->ranks * warps;
  const float4 *mailbox = shared->messages[turn & 1];
  const uint32_t delivered = shared_address(&shared->delivered[turn & 1]);
  if (lane < p->ranks) {
    const uint32_t place = shared_address(mailbox + cluster_rank() * warps + threadIdx.x / 32);
    send_to_cluster(cluster_address(place, lane), message, cluster_address(delivered, lane));
  }
  if (threadIdx.x == 0) mbarrier_arrive_expect(delivered, count * sizeof(float4));
  mbarrier_wait(delivered, turn >> 1 & 1);

  float4 got[MAX_MESSAGES / 32];
  RowStatistics s = no_statistics();
#pragma unroll
  for (int i = 0; i < MAX_MESSAGES / 32; i++) {
    got[i] = lane + 32 * i < count ? mailbox[lane + 32 * i] : make_float4(s.max, 0, 0, 0);
    s.max = fmaxf(s.max, got[i].x);
    s.weighted += got[i].z, s.target += got[i].w;
  }
  s.max = warp_max(s.max);
#pragma unroll
  for (int i = 0; i < MAX_MESSAGES / 32; i++) s.sum += got[i].y * exp_below(got[i].x, s.max);
  s.sum = warp_sum(s.sum);
  if (records) s.weighted = warp_sum(s.weighted), s.target = warp_sum(s.target);
  s.shard_size = (int)p->loss.logits.shape[1];
  s.weights = (float)s.shard_size;
  return s;
}

// Step 3: turns the exponentials into the gradient.
template <int VECTORS>
DEVICE void differentiate(const RowGradient *g, float own_max, int target, float *d) {
  const float factor = g->softmax * exp_below(own_max, g->max);
#pragma unroll
  for (int i = 0; i < VECTORS * LENGTH; i++) d[i] = factor * d[i] - g->smooth;
  if (!owns<VECTORS>(target)) return;
#pragma unroll
  for (int i = 0; i < VECTORS; i++) add_at<LENGTH>(d + i * LENGTH, i * STEP, target, -g->hit);
}

template <typename T, int VECTORS>
DEVICE void store_row(T *row, int width, const float *values) {
#pragma unroll
  for (int i = 0; i < VECTORS; i++) {
    const float *vector = values + i * LENGTH;
    if (i * STEP + LENGTH <= width) {
      store_vectors<LENGTH>(row + i * STEP, vector);
    } else if (i * STEP < width) {
#pragma unroll
      for (int e = 0; e < LENGTH - 1; e++) {
        if (i * STEP + e < width) row[i * STEP + e] = from_float<T>(vector[e]);
      }
    }
  }
}

template <typename T, int VECTORS>
static __global__ void __launch_bounds__(MAX_RANK_THREADS, 1)
    fwd_bwd_kernel(const __grid_constant__ ClusterParams params) {
  constexpr bool SUMS = VECTORS == VECTORS_WITH_SUMS;
  constexpr int SPAN = VECTORS * STEP;
  const Loss *p = &params.loss;
  ClusterMemory *shared = (ClusterMemory *)dynamic_shared();
  const int cluster = blockIdx.x / params.ranks, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int first = (cluster_rank() * (blockDim.x / 32) + warp) * SPAN + lane * LENGTH;
  const int width = (int)p->logits.shape[1] - first;
  const int64_t begin = p->logits.shape[0] * cluster / params.clusters;
  const int turns = (int)(p->logits.shape[0] * (cluster + 1) / params.clusters - begin);
  const T *ring = (const T *)shared->ring + warp * STAGES * SPAN + lane * LENGTH;

  if (threadIdx.x < 2) mbarrier_init(shared_address(&shared->delivered[threadIdx.x]), 1);
  fence_mbarrier_init();
  cluster_sync();
  for (int turn = 0; turn < STAGES; turn++) {
    const T *logits = row_of<T>(&p->logits, begin + turn) + first;
    fetch<T, VECTORS>(shared_address(ring + turn * SPAN), logits, width, turn < turns);
  }

  float sums[VECTORS * LENGTH] = {};
  for (int turn = 0; turn < turns; turn++) {
    const int64_t row = begin + turn;
    RowGradient g = begin_gradient(p, row);
    // An ignored row counts as empty, so that a NaN in it stays out of its gradient.
    const int target = g.target - first, live = g.ignored ? 0 : width;
    const T *slots = ring + turn % STAGES * SPAN;
    T *logits = row_of<T>(&p->logits, row) + first;
    float z[VECTORS * LENGTH];
    copy_async_wait<STAGES - 1>();
    const float4 message = exponentiate<T, VECTORS>(&p->formula, slots, live, target, z);
    const T *later = logits + STAGES * p->logits.stride[0];
    fetch<T, VECTORS>(shared_address(slots), later, width, turn + STAGES < turns);

    const RowStatistics s = exchange(&params, shared, turn, message, first < SPAN);
    if (first == 0) *statistics_of(p, row) = s;
    g = finish_gradient(p, g, s);
    differentiate<VECTORS>(&g, message.x, target, z);
    store_row<T, VECTORS>(logits, width, z);
#pragma unroll
    for (int i = 0; SUMS && i < VECTORS * LENGTH; i++) sums[i] += z[i];
  }
  if (SUMS)
    store_row<float, VECTORS>(row_of<float>(&params.partial_sums, cluster) + first, width, sums);
  cluster_sync();
}

template <typename T, int VECTORS>
static Status launch_clusters(const Loss *p, const Call *call, bool *served) {
  const int64_t threads_per_row = ceil_div(p->logits.shape[1], VECTORS * LENGTH);
  ClusterParams params = {*p, {}, 2};
  while (params.ranks * MAX_RANK_THREADS < threads_per_row) params.ranks *= 2;
  Grid grid = {0, (int)round_up(ceil_div(threads_per_row, params.ranks), 32), 0, params.ranks};
  grid.shared_bytes =
      (int)(sizeof(ClusterMemory) + STAGES * VECTORS * grid.threads * sizeof(uint4));
  TRY((resident_clusters<fwd_bwd_kernel<T, VECTORS>>(call, grid, &params.clusters)));
  *served = params.clusters > 0;  // a share of a GPU may have too few multiprocessors for one
  if (!*served) return OK;
  params.clusters = (int)min64(params.clusters, p->logits.shape[0]);
  grid.blocks = params.clusters * params.ranks;
  if (VECTORS != VECTORS_WITH_SUMS) return launch<fwd_bwd_kernel<T, VECTORS>>(call, grid, params);

  const int64_t shape[] = {params.clusters, p->logits.shape[1]};
  TRY(scratch_tensor(call, F32, 2, shape, &params.partial_sums));
  TRY((launch<fwd_bwd_kernel<T, VECTORS>>(call, grid, params)));
  const ScaleRows sum = {p->column_sums, params.partial_sums};
  return loss_sum_rows_cuda(&sum, call);
}

Status fwd_bwd_sm90(const Loss *p, const Call *call, bool sums, bool *served) {
  return WITH_HALF_TYPE(p->logits.dtype,
                        WITH_CONSTANT(VECTORS, sums, VECTORS_WITH_SUMS, VECTORS_ALONE,
                                      launch_clusters<T, VECTORS>(p, call, served)));
}

}  // namespace loss
