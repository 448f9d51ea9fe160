// Forward, first pass: attention for each straggler (see unions.cuh) on its own.
//
// Its *partial* output goes to scratch memory with its row max and row sum, for the second pass to
// merge. A block takes work items from the queue, keeps the item's keys and values in shared
// memory, and gathers its query rows into two stages of 64. On Hopper one warpgroup goes back and
// forth between those. On mma each of eight warps has 16 rows to itself, and waits for no other.
// Writing the partials takes most of the time.
#pragma once

#include "cuda/epilogue.cuh"
#include "cuda/launch.cuh"
#include "cuda/online_softmax.cuh"
#include "nsa/unions.cuh"
#include "nsa/work_queue.cuh"

namespace nsa {

template <bool HOPPER>
constexpr int PARTIAL_WARPGROUPS = HOPPER ? 1 : 2;
template <bool HOPPER>
constexpr int PARTIAL_THREADS = (TILE_THREADS * PARTIAL_WARPGROUPS<HOPPER>);
template <bool HOPPER, int K>
constexpr int PARTIAL_BLOCKS = K > 128 ? 1 : 2 + HOPPER;  // on a multiprocessor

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
template <typename Memory>
DEVICE void await_rows(const Plan &plan, Memory &memory, unsigned step, bool new_item) {
  copy_async_wait<0>();
  if (new_item || plan.box_heads == 0) fence_async_proxy();
  if (plan.box_heads > 0) consumer_wait(memory.pipeline, state_after<2>(step));
  __syncthreads();
}

// The subtraction of the row max is always exact, so that a row's result does not depend on which
// rows were gathered with it.
template <typename T, bool HOPPER, typename Memory>
DEVICE Operand<T, MAX_TILE_KEYS> weigh_keys(const Plan &plan, Memory &memory, int stage,
                                            int kv_tile, OnlineSoftmax *softmax) {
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
  Operand<T, MAX_TILE_KEYS> weights;
  round_fragment(&weights, s);
  return weights;
}

// Stores the row max and row sum of the lane's two rows, and gives the sums' reciprocals.
DEVICE void store_statistics(const Plan &plan, const PartialRow *rows, const OnlineSoftmax &softmax,
                             float *inverses) {
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const float row_sum = warp_sum<4>(softmax.sum[r]);
    inverses[r] = fast_reciprocal(row_sum);
    if (lane_index() % 4 == 0)
      __stcs(plan.partials.max_and_sum + rows[product_row() + 8 * r].max_and_sum,
             make_float2(softmax.max[r], row_sum));
  }
}

// `sums` has the columns from the partial's vector `first` on.
template <typename T, int COUNT>
DEVICE void store_partials(const Plan &plan, const PartialRow *rows, const float *inverses,
                           int first, const float (&sums)[COUNT]) {
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const uint32_t partial = rows[product_row() + 8 * r].partial;
#pragma unroll
    for (int n = 0; n < COUNT / 16; n++) {
      float x[8];
#pragma unroll
      for (int i = 0; i < 8; i++) x[i] = sums[partial_element(n, r, i)] * inverses[r];
      if (first + n < plan.partials.vectors)
        __stcs(lane_vector(plan.partials, partial + (first + n) * plan.group), pack_vector<T>(x));
    }
  }
}

template <typename T, typename Memory>
DEVICE void attend_on_wgmma(const Plan &plan, Memory &memory, int stage, int kv_tiles) {
  OnlineSoftmax softmax = begin_softmax();
  float sums[Memory::V / 2] = {}, inverses[2];
#pragma unroll 1
  for (int i = 0; i < kv_tiles; i++) {
    const auto weights = weigh_keys<T, true>(plan, memory, stage, i, &softmax);
    if (i > 0) scale_rows(sums, softmax.rescale);
    hold_registers(sums);
    begin_products<true>();
    multiply_nn<true>(sums, weights, as_tile(memory.kv_tiles[i].v));
    commit_products<true>();
    await_products<true>(sums);
  }
  store_statistics(plan, memory.rows[stage], softmax, inverses);
  store_partials<T>(plan, memory.rows[stage], inverses, 0, sums);
}

// Calls refill() when the warp has read its queries. All the weights come first and then v a panel
// at a time, which leaves registers for sixteen warps.
template <typename T, typename Memory, typename Refill>
DEVICE void attend_on_mma(const Plan &plan, Memory &memory, int stage, int kv_tiles,
                          Refill refill) {
  using Panel = SharedTile<MAX_TILE_KEYS, PANEL>;
  OnlineSoftmax softmax = begin_softmax();
  Operand<T, MAX_TILE_KEYS> weights[2] = {weigh_keys<T, false>(plan, memory, stage, 0, &softmax)};
  if (kv_tiles > 1) weights[1] = weigh_keys<T, false>(plan, memory, stage, 1, &softmax);
  __syncwarp();
  refill();
  float inverses[2];
  store_statistics(plan, memory.rows[stage], softmax, inverses);
#pragma unroll 1
  for (int column = 0; column < Memory::V; column += PANEL) {
    float sums[PANEL / 2] = {};
    gemm_nn(sums, weights[0],
            Panel{shared_address(memory.kv_tiles[0].v[0]) + column / PANEL * Panel::BYTES});
    if (kv_tiles > 1) {
      scale_rows(sums, softmax.rescale);
      gemm_nn(sums, weights[1],
              Panel{shared_address(memory.kv_tiles[1].v[0]) + column / PANEL * Panel::BYTES});
    }
    store_partials<T>(plan, memory.rows[stage], inverses, column / QUAD_COLUMNS, sums);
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
  const int warpgroup = HOPPER ? 0 : own_warpgroup();
  RowCursor cursor = start_rows(plan, item, 64 * warpgroup + own_row<64>());
  GatheredRow row;
  const auto gather = [&](int stage) {
    row = next_row<64>(plan, cursor, PARTIAL_WARPGROUPS<HOPPER>);
    if (!HOPPER || plan.box_heads == 0) {
      gather_rows(as_tile(memory.q[stage]), p.q, queries, row);
    } else if constexpr (HOPPER) {
      gather_boxes(plan, as_tile(memory.q[stage]), &memory.pipeline.full[stage], slab, row);
    }
    copy_async_commit();
  };
  const auto describe = [&](int stage) {  // the rows last gathered
    const uint32_t first_row = selection_in_chunk(plan, item, row) * plan.group;
    if (lane_index() < 16) {
      memory.rows[stage][own_row<64>()] = {first_row * plan.partials.vectors + row.head,
                                           first_row + row.head,
                                           min(row.token + reach, item.keys - 1)};
    }
  };
  const int kv_tiles = item.keys > MAX_TILE_KEYS ? 2 : 1;
  constexpr int THREADS = PARTIAL_THREADS<HOPPER>;
#pragma unroll 1
  for (int i = 0; i < kv_tiles; i++) {
    const int first = item.first_key + i * MAX_TILE_KEYS, keys = item.keys - i * MAX_TILE_KEYS;
    auto &to = memory.kv_tiles[i];
    copy_tile_async<THREADS>(as_tile(to.k), p.k, slab.batch, first, slab.head, keys);
    copy_tile_async<THREADS>(as_tile(to.v), p.v, slab.batch, first, slab.head, keys);
  }
  if constexpr (HOPPER) {
    const unsigned begin = step, end = step + (cursor.rows + 63) / 64;
    for (gather(step % 2), describe(step % 2); step < end; step++) {
      await_rows(plan, memory, step, step == begin);
      if (step + 1 < end) gather((step + 1) % 2), describe((step + 1) % 2);
      attend_on_wgmma<T>(plan, memory, step % 2, kv_tiles);
    }
  } else {
    gather(warpgroup);
    await_tiles<false>();
    for (int left = cursor.rows - 16 * uniform_warp_index(); left > 0; left -= 128) {
      describe(warpgroup);
      __syncwarp();
      attend_on_mma<T>(plan, memory, warpgroup, kv_tiles, [&] {
        if (left > 128) gather(warpgroup);
      });
      copy_async_wait<0>();
      __syncwarp();
    }
  }
}

template <typename T, bool HOPPER, typename Memory>
static __global__ void __launch_bounds__(PARTIAL_THREADS<HOPPER>, PARTIAL_BLOCKS<HOPPER, Memory::K>)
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
  const Grid grid =
      queue_grid(plan, call, partials_shared_bytes(&plan->p), PARTIAL_WARPGROUPS<HOPPER>);
  return WITH_HALF_TYPE(
      plan->p.q.dtype,
      WITH_HEAD_SIZES(plan->p, launch<select_partials_kernel<T, HOPPER, PartialMemory<K, V>>>(
                                   call, grid, *plan)));
}

}  // namespace nsa
