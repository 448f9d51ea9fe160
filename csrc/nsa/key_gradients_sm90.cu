// Backward by piece on Hopper, for groups that are multiples of 8. key_gradients.cuh has the maths.
//
// A block of threads runs two independent streams of items, so that one's softmax overlaps the
// other's products. In each, a warp takes items from the queue and gathers their rows by TMA, in
// boxes of 8 or 16 heads, and a warpgroup computes.
#include "nsa/key_gradients.cuh"

constexpr int STREAMS = 2, THREADS = (STREAMS + 1) * TILE_THREADS;

template <int K, int V, int ROWS>
struct __align__(1024) Stream {
  static constexpr int STAGES = ROWS == 64 ? 2 : 3;
  uint16_t k[64 * K], v[64 * V], q[STAGES][ROWS * K], dout[STAGES][ROWS * V];
  RowFacts facts[STAGES][ROWS];
  __align__(16) uint32_t places[STAGES][ROWS / 8];  // of the weights of every 8th row
  int masked[STAGES];                               // whether some row sees only part of the piece
  Item items[2];                                    // one with no entries ends the stream
  uint64_t piece_full, piece_empty, full[STAGES], empty[STAGES];
};

// Lane n stands for rows 8n to 8n + 7. Missing rows read zeros, from outside the tensors.
template <int K, int V, int ROWS>
DEVICE void send_rows(const Plan &plan, Stream<K, V, ROWS> &stream, const Item &item, Window window,
                      GatheredRow row, unsigned step) {
  constexpr int STAGES = Stream<K, V, ROWS>::STAGES;
  const int lane = threadIdx.x % 32, stage = step % STAGES;
  const uint32_t full = shared_address(&stream.full[stage]);
  const int token = row.pair < 0 ? -1 : window.first_token + row.token;
  const bool masked = __any_sync(ALL_LANES, token + item.shift < item.first_key + plan.piece - 1);
  const uint32_t pair = pair_in_chunk(plan, item, row);
  mbarrier_wait(shared_address(&stream.empty[stage]), step / STAGES % 2 ^ 1);
  fence_async_proxy();  // the consumers read the facts with ordinary loads
  if (lane == 0) stream.masked[stage] = masked;
  if (lane < ROWS / 8) {
    stream.places[stage][lane] = weight_place(plan, pair, row.head);
    mbarrier_arrive(full);
  }
  __syncwarp();
  if (elect_one()) mbarrier_arrive_expect(full, ROWS * (2 * K + 2 * V + sizeof(RowFacts)));
  for (int first = 0; first < ROWS; first += plan.box_heads) {
    const HeadRow at = {window.batch, __shfl_sync(ALL_LANES, token, first / 8),
                        window.head * plan.group + __shfl_sync(ALL_LANES, row.head, first / 8)};
    const RowFacts *facts = at.token < 0 ? plan.no_facts : facts_of(&plan, at);
    if (elect_one()) {
      load_box<ROWS, K>(stream.q[stage], first, &plan.q_map, full, at);
      load_box<ROWS, V>(stream.dout[stage], first, &plan.dout_map, full, at);
      bulk_load(shared_address(&stream.facts[stage][first]), facts,
                plan.box_heads * sizeof(RowFacts), full);
    }
  }
}

template <int K, int V, int ROWS>
DEVICE void produce(const Plan &plan, Stream<K, V, ROWS> &stream) {
  Queue *queue = &plan.queues[plan.chunk];
  const uint32_t piece_full = shared_address(&stream.piece_full);
  const uint32_t piece_empty = shared_address(&stream.piece_empty);
  unsigned count = 0;
  for (unsigned step = 0;; count++) {
    int number = threadIdx.x % 32 == 0 ? atomicAdd(&queue->taken, 1) : 0;
    number = __shfl_sync(ALL_LANES, number, 0);
    if (__all_sync(ALL_LANES, number >= queue->items)) break;
    const Item item = plan.items[plan.chunk * plan.chunk_items + number];
    const Window window = window_of(&plan, item.window);
    const HeadRow at = {window.batch, item.first_key, window.head};
    RowCursor cursor = start_rows(plan, item, threadIdx.x % (ROWS / 8) * 8);
    mbarrier_wait(piece_empty, count % 2 ^ 1);
    if (elect_one()) {
      stream.items[count % 2] = item;
      mbarrier_arrive_expect(piece_full, 64 * (2 * K + 2 * V));
      load_box<64, K>(stream.k, 0, &plan.k_map, piece_full, at);
      load_box<64, V>(stream.v, 0, &plan.v_map, piece_full, at);
    }
    __syncwarp();
    for (int left = __shfl_sync(ALL_LANES, cursor.rows, 0); left > 0; left -= ROWS)
      send_rows(plan, stream, item, window, next_row<ROWS>(plan, cursor), step++);
  }
  mbarrier_wait(piece_empty, count % 2 ^ 1);
  if (threadIdx.x % 32 == 0) {
    stream.items[count % 2].entries = 0;
    mbarrier_arrive(piece_full);
  }
}

// Every lane arrives. One could speak for its warp, but racecheck would not follow that.
DEVICE void leave(const uint64_t *barrier) { mbarrier_arrive(shared_address(barrier)); }

template <typename T, int K, int V, int ROWS>
DEVICE void consume_item(const Plan &plan, Stream<K, V, ROWS> &stream, const Item &item,
                         unsigned &step) {
  constexpr int STAGES = Stream<K, V, ROWS>::STAGES;
  const int g = threadIdx.x % 32 / 4, key = item.first_key + own_key();
  const bool stores = plan.weights && own_key() < plan.piece;
  const float scale = (float)plan.p.scale;
  float dk[K / 2] = {}, dv[V / 2] = {};
  for (int left = item.entries * plan.group; left > 0; left -= ROWS, step++) {
    const int stage = step % STAGES;
    const uint32_t q = shared_address(stream.q[stage]), dout = shared_address(stream.dout[stage]);
    float s[ROWS / 2], dp[ROWS / 2];
    mbarrier_wait(shared_address(&stream.full[stage]), step / STAGES % 2);
    wgmma_fence();
    multiply_rows<T, true, ROWS, K>(s, shared_address(stream.k), q);
    multiply_rows<T, true, ROWS, V>(dp, shared_address(stream.v), dout);
    wgmma_commit();
    const bool masked = __any_sync(ALL_LANES, stream.masked[stage]);
    const RowFacts *facts = stream.facts[stage];
    const bool large = has_large_scores<ROWS>(facts);
    await_products<true>(s, dp);
    if (left <= ROWS) leave(&stream.piece_empty);

    uint32_t weights[ROWS / 4], ds[ROWS / 4], places[ROWS / 8];
    if (large) {
      differentiate_softmax<T, ROWS, true, true>(s, dp, facts, key, scale * LOG2_E, weights, ds);
    } else if (masked) {
      differentiate_softmax<T, ROWS, true>(s, dp, facts, key, scale * LOG2_E, weights, ds);
    } else {
      differentiate_softmax<T, ROWS, false>(s, dp, facts, key, scale * LOG2_E, weights, ds);
    }
    wgmma_fence();
    add_product<T, true, ROWS, V>(dv, weights, dout);
    add_product<T, true, ROWS, K>(dk, ds, q);
    wgmma_commit();
#pragma unroll
    for (int n = 0; n < ROWS / 8; n++) places[n] = stream.places[stage][n];
    if (stores) store_score_gradients<ROWS>(plan, ds, places, g);
    await_products<true>(dk, dv);
    leave(&stream.empty[stage]);
  }
  const Window window = window_of(&plan, item.window);
  add_to_sums(plan.dk_sums, plan.p.k, window, item, 0, dk, scale);
  add_to_sums(plan.dv_sums, plan.p.v, window, item, 0, dv, 1.0F);
}

template <typename T, int K, int V, int ROWS>
static __global__ void __launch_bounds__(THREADS, 1)
    stream_key_gradients(const __grid_constant__ Plan plan) {
  using Memory = Stream<K, V, ROWS>;
  Memory *streams = (Memory *)dynamic_shared();
  if (threadIdx.x < STREAMS) {
    Memory &stream = streams[threadIdx.x];
    mbarrier_init(shared_address(&stream.piece_full), 1);
    mbarrier_init(shared_address(&stream.piece_empty), TILE_THREADS);
    for (int stage = 0; stage < Memory::STAGES; stage++) {
      mbarrier_init(shared_address(&stream.full[stage]), 1 + ROWS / 8);
      mbarrier_init(shared_address(&stream.empty[stage]), TILE_THREADS);
    }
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
    mbarrier_wait(shared_address(&stream.piece_full), count % 2);
    const Item &item = stream.items[count % 2];
    if (__all_sync(ALL_LANES, item.entries == 0)) return;
    consume_item<T>(plan, stream, item, step);
  }
}

template <typename T, int K, int V, int ROWS>
static Status launch_streams(const Plan *plan, const Call *call) {
  const Grid grid = {min64(call->multiprocessors, plan->chunk_items), THREADS,
                     STREAMS * sizeof(Stream<K, V, ROWS>)};
  return launch<stream_key_gradients<T, K, V, ROWS>>(call, grid, *plan);
}

Status select_streamed_key_gradients_sm90(const Plan *plan, const Call *call) {
  const int64_t k = plan->p.k.shape[3], v = plan->p.v.shape[3];
  return WITH_HALF_TYPE(plan->p.q.dtype, k > 128 ? launch_streams<T, 192, 128, 32>(plan, call)
                                         : k > 64 || v > 64
                                             ? launch_streams<T, 128, 128, 64>(plan, call)
                                             : launch_streams<T, 64, 64, 64>(plan, call));
}
