// Forward, first pass: attention for each straggler (see unions.cuh) on its own.
//
// Its *partial* output goes to scratch memory with its row max and row sum, for the second pass to
// merge. A block of four warps takes work items from the queue, keeps the item's keys and values in
// shared memory, and gathers 64 query rows at a time. Writing the partials takes most of the time.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/online_softmax.cuh"
#include "nsa/unions.cuh"
#include "nsa/work_queue.cuh"

namespace nsa {

struct __align__(16) PartialRow {
  uint32_t partial, max_and_sum;  // where they go
  int last_key;                   // within the block
};

template <int K_, int V_>
struct PartialMemory {
  static constexpr int K = K_, V = V_;
  uint16_t q[2][64][K];
  PartialRow rows[2][64];
  Pipeline<2> pipeline;  // each step has a __syncthreads, so `empty` is not needed
  int mailbox;
  struct __align__(1024) {
    uint16_t k[MAX_TILE_KEYS][K], v[MAX_TILE_KEYS][V];
  }
  kv_tiles[2];  // the second exists only for blocks of 128
};

// Waits for a tile's rows, and for every warp to finish the tile before. The fence that wgmma needs
// after cp.async also waits for stores, so tiles that come by TMA do without it.
template <bool HOPPER, typename Memory>
DEVICE void await_rows(const Plan &plan, Memory &memory, unsigned step, bool new_item) {
  copy_async_wait<0>();
  if constexpr (HOPPER) {
    if (new_item || plan.box_heads == 0) fence_async_proxy();
    if (plan.box_heads > 0) consumer_wait(memory.pipeline, state_after<2>(step));
  }
  __syncthreads();
}

// The subtraction of the row max is always exact, so that a row's result does not depend on which
// rows were gathered with it.
template <typename T, bool HOPPER, typename Memory>
DEVICE void attend(const Plan &plan, Memory &memory, int stage, int kv_tile, OnlineSoftmax *softmax,
                   float (&sums)[Memory::V / 2]) {
  float s[MAX_TILE_KEYS / 2];
  begin_products<HOPPER>();
  multiply_nt<T, HOPPER>(s, as_tile(memory.q[stage]), as_tile(memory.kv_tiles[kv_tile].k));
  commit_products<HOPPER>();
  int last_keys[2];
#pragma unroll
  for (int r = 0; r < 2; r++)
    last_keys[r] = memory.rows[stage][product_row() + 8 * r].last_key - kv_tile * MAX_TILE_KEYS;
  await_products<HOPPER>(s);
#pragma unroll
  for (float &x : s) x = __fmul_rn(x, (float)plan.p.scale);  // first, as it may be negative
  if (__any_sync(ALL_LANES, min(last_keys[0], last_keys[1]) < MAX_TILE_KEYS - 1))
    hide_later_keys(s, last_keys);
  update_row_max<true>(softmax, s, 1);
  exponentiate(softmax, s);
  if (kv_tile > 0) scale_rows(sums, softmax->rescale);
  Operand<T, MAX_TILE_KEYS> weights;
  round_fragment(&weights, s);
  if constexpr (HOPPER) hold_registers(sums);
  begin_products<HOPPER>();
  multiply_nn<HOPPER>(sums, weights, as_tile(memory.kv_tiles[kv_tile].v));
  commit_products<HOPPER>();
  await_products<HOPPER>(sums);
}

template <typename T, int COUNT>
DEVICE void store_partials(const Plan &plan, const PartialRow *rows, const OnlineSoftmax &softmax,
                           const float (&sums)[COUNT]) {
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const PartialRow row = rows[product_row() + 8 * r];
    const float row_sum = warp_sum<4>(softmax.sum[r]), inverse = fast_reciprocal(row_sum);
    if (lane_index() % 4 == 0)
      __stcs(plan.partials.max_and_sum + row.max_and_sum, make_float2(softmax.max[r], row_sum));
#pragma unroll
    for (int n = 0; n < COUNT / 16; n++) {
      float x[8];
#pragma unroll
      for (int i = 0; i < 8; i++) x[i] = sums[partial_element(n, r, i)] * inverse;
      if (n < plan.partials.vectors)
        __stcs(lane_vector(plan.partials, row.partial + n * plan.group), pack_vector<T>(x));
    }
  }
}

// `step` counts the block's tiles over all its items.
template <typename T, bool HOPPER, typename Memory>
DEVICE void run_item(const Plan &plan, const WorkItem &item, unsigned &step) {
  Memory &memory = *(Memory *)dynamic_shared();
  const SelectParams &p = plan.p;
  const QuerySlab slab = slab_of(&plan, item.slab);
  const uint4 *queries = slab_start(plan, p.q, slab);
  const int reach = slab.first_token + item.shift - item.first_key;
  RowCursor cursor = start_rows(plan, item, own_row<64>());
  const unsigned begin = step, end = step + (cursor.rows + 63) / 64;
  const auto gather = [&](unsigned later) {
    const GatheredRow row = next_row<64>(plan, cursor);
    const uint32_t first_row = selection_in_chunk(plan, item, row) * plan.group;
    if (!HOPPER || plan.box_heads == 0) {
      gather_rows(as_tile(memory.q[later % 2]), p.q, queries, row);
    } else if constexpr (HOPPER) {
      gather_boxes(plan, as_tile(memory.q[later % 2]), &memory.pipeline.full[later % 2], slab, row);
    }
    if (lane_index() < 16) {
      memory.rows[later % 2][own_row<64>()] = {first_row * plan.partials.vectors + row.head,
                                               first_row + row.head,
                                               min(row.token + reach, item.keys - 1)};
    }
    copy_async_commit();
  };

  const int kv_tiles = item.keys > MAX_TILE_KEYS ? 2 : 1;
#pragma unroll 1
  for (int i = 0; i < kv_tiles; i++) {
    const int first = item.first_key + i * MAX_TILE_KEYS, keys = item.keys - i * MAX_TILE_KEYS;
    auto &to = memory.kv_tiles[i];
    copy_tile_async<TILE_THREADS>(as_tile(to.k), p.k, slab.batch, first, slab.head, keys);
    copy_tile_async<TILE_THREADS>(as_tile(to.v), p.v, slab.batch, first, slab.head, keys);
  }
  for (gather(step); step < end; step++) {
    await_rows<HOPPER>(plan, memory, step, step == begin);
    if (step + 1 < end) gather(step + 1);
    OnlineSoftmax softmax = begin_softmax();
    float sums[Memory::V / 2] = {};
#pragma unroll 1
    for (int i = 0; i < kv_tiles; i++) attend<T, HOPPER>(plan, memory, step % 2, i, &softmax, sums);
    store_partials<T>(plan, memory.rows[step % 2], softmax, sums);
  }
}

template <typename T, bool HOPPER, typename Memory>
static __global__ void __launch_bounds__(TILE_THREADS, Memory::K > 128 ? 1 : 3)
    select_partials_kernel(const __grid_constant__ Plan plan) {
  Memory &memory = *(Memory *)dynamic_shared();
  if constexpr (HOPPER) {
    if (threadIdx.x == 0) init_pipeline(memory.pipeline, TILE_THREADS / 32, 1);
    fence_mbarrier_init();
  }
  unsigned step = 0;
  for (WorkItem item; take_item(plan, &memory.mailbox, &item);)
    run_item<T, HOPPER, Memory>(plan, item, step);
}

static inline int partials_shared_bytes(const SelectParams *p) {
  return WITH_HEAD_SIZES(*p, (int)(sizeof(PartialMemory<K, V>) -
                                   (p->block <= MAX_TILE_KEYS) * 2 * MAX_TILE_KEYS * (K + V)));
}

template <bool HOPPER>
Status select_partials(const Plan *plan, const Call *call) {
  const Grid grid = queue_grid(plan, call, partials_shared_bytes(&plan->p));
  return WITH_HALF_TYPE(
      plan->p.q.dtype,
      WITH_HEAD_SIZES(plan->p, launch<select_partials_kernel<T, HOPPER, PartialMemory<K, V>>>(
                                   call, grid, *plan)));
}

}  // namespace nsa
