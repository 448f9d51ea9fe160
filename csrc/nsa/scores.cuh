// Forward, by piece: each pair's weights are 2^(s - peak), where s is the scaled score in base 2.
//
// `peak` is the pair's largest s, rounded up to an integer, so that blend.cuh can bring pairs to a
// common scale without rounding again. It is stored with the weights' sum. Blocks of four warps
// take items from the queue, keep the piece in shared memory, and gather 64 query rows at a time.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/reduce.cuh"
#include "nsa/items.cuh"

template <int WIDTH>
struct ScoreMemory {
  static constexpr int STAGES = WIDTH <= 128 ? 3 : 2;
  uint16_t k[64 * WIDTH], q[STAGES][64 * WIDTH];
  struct Row {
    int pair, head, last_key;
  } rows[STAGES][64];
  int mailbox;
};

// `s` holds this lane's part of two rows, and `half` chooses one.
template <typename T, typename Row>
DEVICE void store_weights(const Plan &plan, const float *s, int half, Row row) {
  const float scale = (float)plan.p.scale * LOG2_E;
  const int last = row.last_key - threadIdx.x % 4 * 2;
  float x[16], peak = LOWEST_PEAK, total = 0;
#pragma unroll
  for (int i = 0; i < 16; i++) {
    x[i] = i / 2 * 8 + i % 2 <= last ? s[i / 2 * 4 + half * 2 + i % 2] * scale : -INFINITY;
    peak = fmaxf(peak, x[i]);
  }
  peak = ceilf(warp_max<4>(peak));
#pragma unroll
  for (int i = 0; i < 16; i++) total += x[i] = fast_exp2(x[i] - peak);
  total = warp_sum<4>(total);
  if (row.pair < 0) return;
  const uint32_t place = weight_place(plan, row.pair, row.head);
#pragma unroll
  for (int step = 0; step < 4; step++) {
    const float *four = x + 4 * step;
    if (16 * step >= plan.piece) break;
    __stcs(lane_weights(plan, place + step * plan.group),
           make_uint2(pack_pair<T>(four[0], four[1]), pack_pair<T>(four[2], four[3])));
  }
  if (threadIdx.x % 4 == 0)
    ((float2 *)plan.peaks)[row.pair * plan.group + row.head] = make_float2(peak, total);
}

template <typename T, bool HOPPER, int WIDTH>
static __global__ void __launch_bounds__(TILE_THREADS)
    score_pairs(const __grid_constant__ Plan plan) {
  using Memory = ScoreMemory<WIDTH>;
  constexpr int STAGES = Memory::STAGES;
  Memory &memory = *(Memory *)dynamic_shared();
  const SelectParams &p = plan.p;
  for (Item item; take_item(plan, &memory.mailbox, &item);) {
    const Window window = window_of(&plan, item.window);
    const uint4 *queries = window_start(plan, p.q, window);
    const int first = (int)first_pair(plan, item.window);
    const int reach = window.first_token + item.shift - item.first_key;
    RowCursor cursor = start_rows<64>(plan, item);
    const int tiles = (cursor.rows + 63) / 64;
    const auto gather = [&](int tile) {
      if (tile < tiles) {
        const GatheredRow row = next_row<64>(plan, cursor);
        gather_rows<64, WIDTH>(shared_address(memory.q[tile % STAGES]), p.q, queries, row);
        if (threadIdx.x % 32 < 16) {
          memory.rows[tile % STAGES][own_row<64>()] = {row.pair < 0 ? -1 : first + row.pair,
                                                       row.head,
                                                       min(row.token + reach, item.keys - 1)};
        }
      }
      copy_async_commit();
    };

    copy_keys<WIDTH>(shared_address(memory.k), p.k, window.batch, window.head, item.first_key,
                     item.keys);
    for (int tile = 0; tile < STAGES - 1; tile++) gather(tile);
    for (int tile = 0; tile < tiles; tile++) {
      await_tiles<HOPPER, STAGES - 2>();
      float s[32];
      if constexpr (!HOPPER) gather(tile + STAGES - 1);
      begin_products<HOPPER>();
      multiply_rows<T, HOPPER, 64, WIDTH>(s, shared_address(memory.q[tile % STAGES]),
                                          shared_address(memory.k));
      commit_products<HOPPER>();
      if constexpr (HOPPER) gather(tile + STAGES - 1);
      await_products<HOPPER>(s);
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const int row = threadIdx.x / 32 * 16 + half * 8 + threadIdx.x % 32 / 4;
        store_weights<T>(plan, s, half, memory.rows[tile % STAGES][row]);
      }
    }
  }
}

template <typename T, bool HOPPER, int WIDTH>
static Status launch_scores_of_width(const Plan *plan, const Call *call) {
  constexpr int BYTES = sizeof(ScoreMemory<WIDTH>);
  return launch<score_pairs<T, HOPPER, WIDTH>>(call, queue_grid(plan, call, BYTES), *plan);
}

template <typename T, bool HOPPER>
static Status launch_scores(const Plan *plan, const Call *call) {
  const int64_t width = plan->p.k.shape[3];
  if (width <= 64) return launch_scores_of_width<T, HOPPER, 64>(plan, call);
  if (width <= 128) return launch_scores_of_width<T, HOPPER, 128>(plan, call);
  if (width <= 192) return launch_scores_of_width<T, HOPPER, 192>(plan, call);
  return launch_scores_of_width<T, HOPPER, 256>(plan, call);
}
