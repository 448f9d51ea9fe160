// Backward's first pass (see select_dkdv.cuh) on Hopper, for groups that are multiples of 8.
//
// A block of threads runs two independent streams of items, so that one's softmax overlaps the
// other's products. In each, a warp takes items from the queue and gathers their rows by TMA, in
// boxes of 8 or 16 heads, and a warpgroup computes.
//
// A slab's lists all have their tokens in nearly the same order. Where its queries outgrow L2, the
// streams *keep pace*: each starts its item as far in as the others are in theirs, and wraps round.
// They then want the same queries at the same time.
#include "nsa/select_dkdv.cuh"

namespace nsa {

constexpr int STREAMS = 2, THREADS = (STREAMS + 1) * TILE_THREADS;

template <int K, int V, int ROWS>
struct __align__(1024) Stream {
  static constexpr int STAGES = ROWS == 64 ? 2 : 3;
  uint16_t k[64][K], v[64][V], q[STAGES][ROWS][K], dout[STAGES][ROWS][V];
  RowStatistics statistics[STAGES][ROWS];
  __align__(16) uint32_t places[STAGES][ROWS / 8];  // of the weights of every 8th row
  int masked[STAGES];  // whether some row sees only part of the KV tile
  WorkItem items[2];   // one with no entries ends the stream
  Pipeline<1> keys;
  Pipeline<STAGES> queries;
};

// Lane n stands for rows 8n to 8n + 7. Missing rows read zeros, from outside the tensors.
template <int K, int V, int ROWS>
DEVICE void send_rows(const Plan &plan, Stream<K, V, ROWS> &stream, const WorkItem &item,
                      QuerySlab slab, GatheredRow row, unsigned step) {
  constexpr int STAGES = Stream<K, V, ROWS>::STAGES;
  const int lane = threadIdx.x % 32, stage = step % STAGES;
  const int token = row.selection < 0 ? -1 : slab.first_token + row.token;
  const bool masked =
      __any_sync(ALL_LANES, token + item.shift < item.first_key + plan.tile_keys - 1);
  const uint32_t selection = selection_in_chunk(plan, item, row);
  const uint32_t full = producer_acquire(stream.queries, state_after<STAGES>(step));
  if (lane == 0) stream.masked[stage] = masked;
  if (lane < ROWS / 8) {
    stream.places[stage][lane] = weight_place(plan, selection, row.head);
    mbarrier_arrive(full);
  }
  __syncwarp();
  if (elect_one()) mbarrier_arrive_expect(full, ROWS * (2 * K + 2 * V));
  for (int first = 0; first < ROWS; first += plan.box_heads) {
    const HeadRow at = {slab.batch, __shfl_sync(ALL_LANES, token, first / 8),
                        slab.head * plan.group + __shfl_sync(ALL_LANES, row.head, first / 8)};
    if (elect_one()) {
      load_rows(from_row(as_tile(stream.q[stage]), first), &plan.q_map, full, at);
      load_rows(from_row(as_tile(stream.dout[stage]), first), &plan.dout_map, full, at);
    }
  }
  // Not by TMA: the consumers read these with ordinary loads, so that would need a proxy fence.
#pragma unroll
  for (int own = lane, i = 0; i < ROWS / 32; own += 32, i++) {
    const int own_token = __shfl_sync(ALL_LANES, token, own / 8);
    const int head = slab.head * plan.group + __shfl_sync(ALL_LANES, row.head, own / 8) + own % 8;
    copy_async(
        shared_address(&stream.statistics[stage][own]),
        own_token < 0 ? plan.statistics : statistics_of(&plan, {slab.batch, own_token, head}),
        own_token < 0 ? 0 : sizeof(RowStatistics));
  }
  mbarrier_arrive_after_copies(full);
}

template <int K, int V, int ROWS>
DEVICE void produce(const Plan &plan, Stream<K, V, ROWS> &stream) {
  Queue *queue = &plan.queues[plan.chunk];
  unsigned count = 0;
  for (unsigned step = 0;; count++) {
    int number = threadIdx.x % 32 == 0 ? atomicAdd(&queue->taken, 1) : 0;
    uint32_t progress =
        threadIdx.x % 32 == 0 && plan.keeps_pace ? atomicAdd(&queue->progress, 0) : 0;
    number = __shfl_sync(ALL_LANES, number, 0), progress = __shfl_sync(ALL_LANES, progress, 0);
    if (__all_sync(ALL_LANES, number >= queue->items)) break;
    const WorkItem item = plan.items[plan.chunk * plan.chunk_items + number];
    const QuerySlab slab = slab_of(&plan, item.slab);
    const HeadRow at = {slab.batch, item.first_key, slab.head};
    RowCursor cursor =
        start_rows(plan, item, threadIdx.x % (ROWS / 8) * 8, (int)__umulhi(progress, item.entries));
    const uint32_t full = producer_acquire(stream.keys, state_after<1>(count));
    if (elect_one()) {
      stream.items[count % 2] = item;
      mbarrier_arrive_expect(full, 64 * (2 * K + 2 * V));
      load_rows(as_tile(stream.k), &plan.k_map, full, at);
      load_rows(as_tile(stream.v), &plan.v_map, full, at);
    }
    __syncwarp();
    const uint32_t pace = UINT32_MAX / (STREAMS * gridDim.x * ((cursor.rows + ROWS - 1) / ROWS));
    for (int left = __shfl_sync(ALL_LANES, cursor.rows, 0); left > 0; left -= ROWS) {
      send_rows(plan, stream, item, slab, next_row<ROWS>(plan, cursor), step++);
      if (plan.keeps_pace && threadIdx.x % 32 == 0) atomicAdd(&queue->progress, pace);
    }
  }
  const uint32_t full = producer_acquire(stream.keys, state_after<1>(count));
  if (threadIdx.x % 32 == 0) {
    stream.items[count % 2].entries = 0;
    mbarrier_arrive(full);
  }
}

template <typename T, int K, int V, int ROWS>
DEVICE void consume_item(const Plan &plan, Stream<K, V, ROWS> &stream, const WorkItem &item,
                         unsigned &step) {
  constexpr int STAGES = Stream<K, V, ROWS>::STAGES;
  const int g = threadIdx.x % 32 / 4, key = item.first_key + product_row();
  const bool stores = plan.weights && product_row() < plan.tile_keys;
  const float scale = (float)plan.p.scale;
  float dk[K / 2] = {}, dv[V / 2] = {};
  for (int left = item.entries * plan.group; left > 0; left -= ROWS, step++) {
    const int stage = step % STAGES;
    float s[ROWS / 2], dp[ROWS / 2];
    consumer_wait(stream.queries, state_after<STAGES>(step));
    wgmma_fence();
    start_gemm_nt<T>(s, as_tile(stream.k), as_tile(stream.q[stage]));
    wgmma_commit();
    start_gemm_nt<T>(dp, as_tile(stream.v), as_tile(stream.dout[stage]));
    wgmma_commit();
    const bool masked = __any_sync(ALL_LANES, stream.masked[stage]);
    const RowStatistics *statistics = stream.statistics[stage];
    const bool rare = has_rare_row<ROWS>(statistics);
    wgmma_wait<1>();
    hold_registers(s);

    RARELY(rare) ? find_weights<true, true>(s, statistics, key, scale)
    : masked     ? find_weights<true, false>(s, statistics, key, scale)
                 : find_weights<false, false>(s, statistics, key, scale);
    Operand<T, ROWS> weights, ds;
    wgmma_wait<0>();
    hold_registers(dp);
    if (left <= ROWS) consumer_release(stream.keys, {});

    masked ? find_score_gradients<true>(dp, s, statistics)
           : find_score_gradients<false>(dp, s, statistics);
    round_fragment(&ds, dp);
    round_fragment(&weights, s);
    wgmma_fence();
    start_gemm_nn(dv, weights, as_tile(stream.dout[stage]));
    start_gemm_nn(dk, ds, as_tile(stream.q[stage]));
    wgmma_commit();
    uint32_t places[ROWS / 8];
#pragma unroll
    for (int n = 0; n < ROWS / 8; n++) places[n] = stream.places[stage][n];
    if (stores) store_score_gradients<ROWS>(plan, ds.words, places, g);
    await_products<true>(dk, dv);
    consumer_release(stream.queries, state_after<STAGES>(step));
  }
  add_key_gradients<true>(plan, item, product_row(), 0, dk, dv);
  end_turn(plan, item);
}

template <typename T, int K, int V, int ROWS>
static __global__ void __launch_bounds__(THREADS, 1)
    select_dkdv_sm90_kernel(const __grid_constant__ Plan plan) {
  using Memory = Stream<K, V, ROWS>;
  Memory *streams = (Memory *)dynamic_shared();
  if (threadIdx.x < STREAMS) {
    init_pipeline(streams[threadIdx.x].keys, 1, TILE_THREADS);
    init_pipeline(streams[threadIdx.x].queries, 1 + ROWS / 8 + 32, TILE_THREADS);
    fence_mbarrier_init();
  }
  __syncthreads();
  const int warp = uniform_warp_index();
  if (warp >= 4 * STREAMS) {
    give_up_registers<40>();
    if (warp % 4 < STREAMS) produce(plan, streams[warp % 4]);
    return;
  }
  claim_registers<232>();
  Memory &stream = streams[warp / 4];
  for (unsigned count = 0, step = 0;; count++) {
    consumer_wait(stream.keys, state_after<1>(count));
    const WorkItem &item = stream.items[count % 2];
    if (__all_sync(ALL_LANES, item.entries == 0)) return;
    consume_item<T>(plan, stream, item, step);
  }
}

template <int K, int V, int ROWS>
static Status launch_streams(const Plan *plan, const Call *call) {
  const Grid grid = {min64(call->multiprocessors, plan->chunk_items), THREADS,
                     STREAMS * sizeof(Stream<K, V, ROWS>)};
  return WITH_HALF_TYPE(plan->p.q.dtype,
                        launch<select_dkdv_sm90_kernel<T, K, V, ROWS>>(call, grid, *plan));
}

Status select_dkdv_sm90(const Plan *plan, const Call *call) {
  const int64_t k = plan->p.k.shape[3], v = plan->p.v.shape[3];
  if (k <= 64 && v <= 64) return launch_streams<64, 64, 64>(plan, call);
  return (k <= 128 ? launch_streams<128, 128, 64> : launch_streams<192, 128, 32>)(plan, call);
}

}  // namespace nsa
