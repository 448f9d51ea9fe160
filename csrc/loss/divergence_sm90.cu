// The divergence and its gradient in one read of the logits, although the gradient needs the sum
// of pull over the whole row.
//
// A cluster of blocks holds one row in shared memory, and works through neighbouring rows. Per row:
//   1. each thread replaces its logits by the two terms of their gradient;
//   2. each block sends its sums to every block of the cluster;
//   3. each thread stores its gradients, and fetches the next row into the slots that it has read.
// A thread takes four neighbouring classes a step and touches only its own slots, so those need no
// barriers.
#include "cuda/launch.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/memory.cuh"
#include "loss/divergence_formula.h"
#include "loss/rows.cuh"

namespace loss {

constexpr int THREADS = 1024, STEPS = 7, QUAD = 4;
constexpr int MIN_WIDTH = 16384;  // shorter rows do not repay the exchange

struct HeldRowParams {
  Divergence divergence;
  int ranks, clusters;
};

// Rows alternate between two mailboxes. No block gets two rows ahead, as each waits for all others.
struct HeldRow {
  uint4 slots[STEPS][2][THREADS];
  float4 messages[2][MAX_RANKS];  // the sums of loss and of pull
  float warp_sums[2][32];
  uint64_t delivered[2];
};

DEVICE int quad_column(const HeldRowParams &p, int step) {
  return ((step * p.ranks + blockIdx.x % p.ranks) * THREADS + threadIdx.x) * QUAD;
}

// How many classes there are from that column on.
DEVICE int classes_left(const HeldRowParams &p, int step) {
  return (int)p.divergence.student.logits.shape[1] - quad_column(p, step);
}

DEVICE uint32_t slot(HeldRow *held, int step, int side) {
  return shared_address(&held->slots[step][side][threadIdx.x]);
}

DEVICE void fetch_quad(const HeldRowParams &p, HeldRow *held, int64_t row, int step) {
  const int column = quad_column(p, step), bytes = min(classes_left(p, step), QUAD) * sizeof(float);
  const Divergence *d = &p.divergence;
  copy_async(slot(held, step, 0), row_of<float>(&d->student.logits, row) + column, bytes);
  copy_async(slot(held, step, 1), row_of<float>(&d->teacher.logits, row) + column, bytes);
}

// Step 1, which returns the thread's sums. Like step 3 it commits STEPS groups of copies, so that
// the number in flight stays the same.
DEVICE float2 form_terms(const HeldRowParams &p, HeldRow *held, const DivergenceRow *r) {
  const Divergence *d = &p.divergence;
  float2 sums = make_float2(0, 0);
#pragma unroll 1
  for (int step = 0; step < STEPS; step++) {
    copy_async_wait<STEPS - 1>();
    copy_async_commit();
    const int count = classes_left(p, step);
    if (count <= 0) continue;
    float student[QUAD], teacher[QUAD], pulls[QUAD], softmaxes[QUAD];
    unpack_vector<float>(load_shared(slot(held, step, 0)), student);
    unpack_vector<float>(load_shared(slot(held, step, 1)), teacher);
    transform<QUAD>(&d->student.formula, student);
    transform<QUAD>(&d->teacher.formula, teacher);
#pragma unroll
    for (int i = 0; i < QUAD; i++) {
      const DivergenceTerms terms = divergence_terms(r, student[i], teacher[i]);
      if (i < count) sums.x += terms.loss, sums.y += terms.pull;
      pulls[i] = terms.pull, softmaxes[i] = terms.softmax;
    }
    if (d->student.formula.cap != 0) {
#pragma unroll
      for (int i = 0; i < QUAD; i++) {
        const float slope = cap_slope(&d->student.formula, student[i]);
        pulls[i] *= slope, softmaxes[i] *= slope;
      }
    }
    store_shared(slot(held, step, 0), pack_vector<float>(pulls));
    store_shared(slot(held, step, 1), pack_vector<float>(softmaxes));
  }
  return sums;
}

// Step 2, for the cluster's row number `turn`.
DEVICE float2 sum_over_cluster(HeldRow *held, int ranks, int turn, float2 own) {
  const float loss = block_sum(own.x, held->warp_sums[0]);
  const float pull = block_sum(own.y, held->warp_sums[1]);
  const float4 *mailbox = held->messages[turn & 1];
  const uint32_t delivered = shared_address(&held->delivered[turn & 1]);
  if ((int)threadIdx.x < ranks) {
    send_to_cluster(cluster_address(shared_address(mailbox + cluster_rank()), threadIdx.x),
                    make_float4(loss, pull, 0, 0), cluster_address(delivered, threadIdx.x));
  }
  if (threadIdx.x == 0) mbarrier_arrive_expect(delivered, ranks * sizeof(float4));
  mbarrier_wait(delivered, turn >> 1 & 1);
  const float4 got = lane_index() % MAX_RANKS < ranks ? mailbox[lane_index() % MAX_RANKS]
                                                      : make_float4(0, 0, 0, 0);
  return make_float2(warp_sum<MAX_RANKS>(got.x), warp_sum<MAX_RANKS>(got.y));
}

template <typename T>
DEVICE void store_gradients(const HeldRowParams &p, HeldRow *held, const DivergenceRow *r,
                            int64_t row, bool last) {
#pragma unroll 1
  for (int step = 0; step < STEPS; step++, copy_async_commit()) {
    const int count = classes_left(p, step);
    if (count <= 0) continue;
    float d[QUAD], softmaxes[QUAD];
    unpack_vector<float>(load_shared(slot(held, step, 0)), d);
    unpack_vector<float>(load_shared(slot(held, step, 1)), softmaxes);
#pragma unroll
    for (int i = 0; i < QUAD; i++) d[i] = divergence_gradient(r, d[i], softmaxes[i]);
    T *to = row_of<T>(&p.divergence.dlogits, row) + quad_column(p, step);
    if (count >= QUAD) {
      *(uint2 *)to = make_uint2(pack_pair<T>(d[0], d[1]), pack_pair<T>(d[2], d[3]));
    } else {
#pragma unroll
      for (int i = 0; i < QUAD - 1; i++) {
        if (i < count) to[i] = from_float<T>(d[i]);
      }
    }
    if (!last) fetch_quad(p, held, row + 1, step);
  }
}

template <typename T>
static __global__ void __launch_bounds__(THREADS, 1)
    held_divergence_kernel(const __grid_constant__ HeldRowParams p) {
  HeldRow *held = (HeldRow *)dynamic_shared();
  const int64_t rows = p.divergence.dlogits.shape[0], cluster = blockIdx.x / p.ranks;
  const int64_t begin = rows * cluster / p.clusters, end = rows * (cluster + 1) / p.clusters;
  if (threadIdx.x < 2) mbarrier_init(shared_address(&held->delivered[threadIdx.x]), 1);
  fence_mbarrier_init();
  cluster_sync();
#pragma unroll 1
  for (int step = 0; step < STEPS; step++, copy_async_commit()) {
    if (classes_left(p, step) > 0) fetch_quad(p, held, begin, step);
  }
  for (int64_t row = begin; row < end; row++) {
    DivergenceRow r = divergence_row(&p.divergence, row);
    const float2 sums =
        sum_over_cluster(held, p.ranks, (int)(row - begin), form_terms(p, held, &r));
    if (quad_column(p, 0) < 2 * QUAD)
      ((float *)p.divergence.sums.data)[2 * row + threadIdx.x] = threadIdx.x ? sums.y : sums.x;
    r.pulls = sums.y;
    store_gradients<T>(p, held, &r, row, row + 1 == end);
  }
  cluster_sync();
}

template <typename T>
static Status launch_held_rows(const Divergence *p, const Call *call, bool *served) {
  HeldRowParams params = {*p, 2};
  while (params.ranks * THREADS * STEPS * QUAD < p->dlogits.shape[1]) params.ranks *= 2;
  Grid grid = {0, THREADS, sizeof(HeldRow), params.ranks};
  TRY((resident_clusters<held_divergence_kernel<T>>(call, grid, &params.clusters)));
  *served = params.clusters > 0;  // a share of a GPU may have too few multiprocessors for one
  const int64_t most = min64(ceil_div(call->multiprocessors, params.ranks), p->dlogits.shape[0]);
  params.clusters = (int)min64(params.clusters, most);
  grid.blocks = params.clusters * params.ranks;
  return launch<held_divergence_kernel<T>>(call, grid, params);
}

extern "C" Status divergence_sm90(const Divergence *p, const Call *call, bool *served) {
  const int64_t width = p->dlogits.shape[1];
  if (p->dlogits.dtype == F32 || width < MIN_WIDTH || width > MAX_RANKS * THREADS * STEPS * QUAD ||
      !lines_aligned(&p->student.logits, 1) || !lines_aligned(&p->teacher.logits, 1) ||
      !lines_aligned(&p->dlogits, 1))
    return OK;
  return WITH_HALF_TYPE(p->dlogits.dtype, launch_held_rows<T>(p, call, served));
}

}  // namespace loss
