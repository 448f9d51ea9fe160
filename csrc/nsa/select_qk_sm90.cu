// Forward for the tiles left out (see unions.cuh), first pass: P = exp(scale * q k^T - row max) for
// each selection on its own.
//
// P goes to scratch memory with that row max and row sum, for select_pv.cuh to merge. A block of
// four warps takes work items from the queue, keeps the item's KV tile in shared memory, and
// gathers 64 query rows at a time.
#include "cuda/launch.cuh"
#include "cuda/online_softmax.cuh"
#include "nsa/work_queue.cuh"

namespace nsa {

struct __align__(16) ScoreRow {
  uint32_t weights, max_and_sum;  // where they go
  int last_key;                   // within the KV tile
};

template <int WIDTH>
struct ScoreMemory {
  static constexpr int STAGES = WIDTH <= 128 ? 3 : 2;
  uint16_t k[64][WIDTH], q[STAGES][64][WIDTH];
  ScoreRow rows[STAGES][64];
  Pipeline<STAGES> pipeline;  // each step has a __syncthreads, so `empty` is not needed
  int mailbox;
};

// Waits for a tile's rows, and for every warp to finish the tile before. The fence that wgmma needs
// after cp.async also waits for stores, so tiles that come by TMA do without it.
template <int WIDTH>
DEVICE void await_rows(const Plan &plan, ScoreMemory<WIDTH> &memory, unsigned step,
                       bool new_kv_tile) {
  constexpr int STAGES = ScoreMemory<WIDTH>::STAGES;
  copy_async_wait<STAGES - 2>();
  if (new_kv_tile || plan.box_heads == 0) fence_async_proxy();
  if (plan.box_heads > 0) consumer_wait(memory.pipeline, state_after<STAGES>(step));
  __syncthreads();
}

// Turns one KV tile's scores into weights, and gives each row's max and sum. The subtraction is
// always exact, so that a row's result does not depend on which rows were gathered with it.
DEVICE void tile_softmax(float (&s)[32], float scale, const int *last_keys, float2 *max_and_sum) {
#pragma unroll
  for (int i = 0; i < 32; i++) s[i] = __fmul_rn(s[i], scale);  // first, as it may be negative
  if (__any_sync(ALL_LANES, min(last_keys[0], last_keys[1]) < 63)) hide_later_keys(s, last_keys);
  OnlineSoftmax softmax = begin_softmax();
  update_row_max<true>(&softmax, s, 1);
  exponentiate(&softmax, s);
#pragma unroll
  for (int r = 0; r < 2; r++)
    max_and_sum[r] = make_float2(softmax.max[r], warp_sum<4>(softmax.sum[r]));
}

template <typename T>
DEVICE void store_weights(const Plan &plan, float (&s)[32], const ScoreRow *tile_rows) {
  const ScoreRow rows[2] = {tile_rows[product_row()], tile_rows[product_row() + 8]};
  const int last_keys[2] = {rows[0].last_key, rows[1].last_key};
  float2 max_and_sum[2];
  tile_softmax(s, (float)plan.p.scale, last_keys, max_and_sum);
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const int step = i / 2, r = i % 2;
    const float *x = s + 8 * step + 2 * r;
    const uint2 weights = make_uint2(pack_pair<T>(x[0], x[1]), pack_pair<T>(x[4], x[5]));
    uint2 *to = lane_weights(plan, rows[r].weights + step * plan.group);
    if (16 * step < plan.tile_keys) __stcs(to, weights);
  }
  const bool lower = threadIdx.x % 2;
  if (threadIdx.x % 4 < 2)
    __stcs(plan.partials.max_and_sum + (lower ? rows[1].max_and_sum : rows[0].max_and_sum),
           lower ? max_and_sum[1] : max_and_sum[0]);
}

// `step` counts the block's tiles over all its items.
template <typename T, int WIDTH>
DEVICE void score_item(const Plan &plan, const WorkItem &item, unsigned &step) {
  using Memory = ScoreMemory<WIDTH>;
  constexpr int STAGES = Memory::STAGES;
  Memory &memory = *(Memory *)dynamic_shared();
  const SelectParams &p = plan.p;
  const QuerySlab slab = slab_of(&plan, item.slab);
  const uint4 *queries = slab_start(plan, p.q, slab);
  const int reach = slab.first_token + item.shift - item.first_key;
  RowCursor cursor = start_rows(plan, item, own_row<64>());
  const unsigned begin = step, end = step + (cursor.rows + 63) / 64;
  const auto gather = [&](unsigned later) {
    if (later < end) {
      const GatheredRow row = next_row<64>(plan, cursor);
      const uint32_t selection = selection_in_chunk(plan, item, row);
      if (plan.box_heads == 0) {
        gather_rows(as_tile(memory.q[later % STAGES]), p.q, queries, row);
      } else {
        gather_boxes(plan, as_tile(memory.q[later % STAGES]), &memory.pipeline.full[later % STAGES],
                     slab, row);
      }
      if (threadIdx.x % 32 < 16) {
        memory.rows[later % STAGES][own_row<64>()] = {weight_place(plan, selection, row.head),
                                                      selection * plan.group + row.head,
                                                      min(row.token + reach, item.keys - 1)};
      }
    }
    copy_async_commit();
  };

  copy_tile_async<TILE_THREADS>(as_tile(memory.k), p.k, slab.batch, item.first_key, slab.head,
                                item.keys);
  for (int ahead = 0; ahead < STAGES - 1; ahead++) gather(step + ahead);
  for (; step < end; step++) {
    await_rows(plan, memory, step, step == begin);
    float s[32];
    wgmma_fence();
    start_gemm_nt<T>(s, as_tile(memory.q[step % STAGES]), as_tile(memory.k));
    wgmma_commit();
    gather(step + STAGES - 1);
    await_products<true>(s);
    store_weights<T>(plan, s, memory.rows[step % STAGES]);
  }
}

template <typename T, int WIDTH>
static __global__ void __launch_bounds__(TILE_THREADS)
    select_qk_kernel(const __grid_constant__ Plan plan) {
  auto &memory = *(ScoreMemory<WIDTH> *)dynamic_shared();
  if (threadIdx.x == 0) init_pipeline(memory.pipeline, TILE_THREADS / 32, 1);
  fence_mbarrier_init();
  unsigned step = 0;
  for (WorkItem item; take_item(plan, &memory.mailbox, &item);)
    score_item<T, WIDTH>(plan, item, step);
}

template <typename T, int WIDTH>
static Status launch_qk(const Plan *plan, const Call *call) {
  const Grid grid = queue_grid(plan, call, sizeof(ScoreMemory<WIDTH>));
  return launch<select_qk_kernel<T, WIDTH>>(call, grid, *plan);
}

Status select_qk_sm90(const Plan *plan, const Call *call) {
  const Tensor &k = plan->p.k;
  return WITH_HALF_TYPE(k.dtype, WITH_WIDTH(K, k.shape[3], launch_qk<T, K>(plan, call)));
}

}  // namespace nsa
