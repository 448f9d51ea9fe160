// Forward, by piece: each pair's weights are 2^(s - peak), where s is the scaled score in base 2.
//
// `peak` is the pair's largest s, and is stored with the weights' sum. Blocks of four warps take
// items from the queue, keep the piece in shared memory, and gather 64 query rows at a time.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/reduce.cuh"
#include "nsa/items.cuh"

struct __align__(16) ScoreRow {
  uint32_t weights, peak;  // their places
  int last_key;            // within the piece
};

template <int WIDTH>
struct ScoreMemory {
  static constexpr int STAGES = WIDTH <= 128 ? 3 : 2;
  uint16_t k[64 * WIDTH], q[STAGES][64 * WIDTH];
  ScoreRow rows[STAGES][64];
  uint64_t full[STAGES];
  int mailbox;
};

// As gather_rows, by TMA. Missing rows read zeros, from outside the tensor.
template <int WIDTH>
DEVICE void gather_boxes(const Plan &plan, ScoreMemory<WIDTH> &memory, int stage, Window window,
                         GatheredRow row) {
  const uint32_t full = shared_address(&memory.full[stage]);
  const int warp = uniform_warp_index();
  const int token = row.pair < 0 ? -1 : window.first_token + row.token;
  if (elect_one()) mbarrier_arrive_expect(full, 16 * WIDTH * 2);
#pragma unroll 1
  for (int first = 0; first < 16; first += plan.box_heads) {
    const HeadRow at = {window.batch, __shfl_sync(ALL_LANES, token, first),
                        window.head * plan.group + __shfl_sync(ALL_LANES, row.head, first)};
    if (elect_one()) load_box<64, WIDTH>(memory.q[stage], 16 * warp + first, &plan.q_map, full, at);
  }
}

// Waits for a tile's rows, and for every warp to finish the tile before. The fence that wgmma needs
// after cp.async also waits for stores, so tiles that come by TMA do without it.
template <bool HOPPER, int WIDTH>
DEVICE void await_rows(const Plan &plan, ScoreMemory<WIDTH> &memory, unsigned step,
                       bool new_piece) {
  constexpr int STAGES = ScoreMemory<WIDTH>::STAGES;
  copy_async_wait<STAGES - 2>();
  if constexpr (HOPPER) {
    if (new_piece || plan.box_heads == 0) fence_async_proxy();
    if (plan.box_heads > 0)
      mbarrier_wait(shared_address(&memory.full[step % STAGES]), step / STAGES % 2);
  }
  __syncthreads();
}

// Turns a lane's part of rows g and g + 8 into weights, and gives each row's peak and sum.
DEVICE void weigh(float (&s)[32], float scale, const ScoreRow *rows, float2 *peaks) {
#pragma unroll
  for (int i = 0; i < 32; i++) s[i] = __fmul_rn(s[i], scale);
  if (__any_sync(ALL_LANES, min(rows[0].last_key, rows[1].last_key) < 63)) {
#pragma unroll
    for (int i = 0; i < 32; i++) {
      if (i / 4 * 8 + i % 2 > rows[fragment_half(i)].last_key - (int)threadIdx.x % 4 * 2)
        s[i] = -INFINITY;
    }
  }
  peaks[0] = peaks[1] = make_float2(LOWEST_PEAK, 0);
#pragma unroll
  for (int i = 0; i < 32; i++) peaks[fragment_half(i)].x = fmaxf(peaks[fragment_half(i)].x, s[i]);
#pragma unroll
  for (int r = 0; r < 2; r++) peaks[r].x = warp_max<4>(peaks[r].x);
#pragma unroll
  for (int i = 0; i < 32; i++)
    peaks[fragment_half(i)].y += s[i] = fast_exp2(s[i] - peaks[fragment_half(i)].x);
#pragma unroll
  for (int r = 0; r < 2; r++) peaks[r].y = warp_sum<4>(peaks[r].y);
}

template <typename T>
DEVICE void store_weights(const Plan &plan, float (&s)[32], const ScoreRow *tile_rows) {
  const int g = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  const ScoreRow rows[2] = {tile_rows[g], tile_rows[g + 8]};
  float2 peaks[2];
  weigh(s, (float)plan.p.scale * LOG2_E, rows, peaks);
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const int step = i / 2, r = i % 2;
    const float *x = s + 8 * step + 2 * r;
    const uint2 weights = make_uint2(pack_pair<T>(x[0], x[1]), pack_pair<T>(x[4], x[5]));
    uint2 *to = lane_weights(plan, rows[r].weights + step * plan.group);
    if (16 * step < plan.piece) __stcs(to, weights);
  }
  const bool lower = threadIdx.x % 2;
  if (threadIdx.x % 4 < 2)
    __stcs((float2 *)plan.peaks + (lower ? rows[1].peak : rows[0].peak),
           lower ? peaks[1] : peaks[0]);
}

// `step` counts the block's tiles over all its items.
template <typename T, bool HOPPER, int WIDTH>
DEVICE void score_item(const Plan &plan, const Item &item, unsigned &step) {
  using Memory = ScoreMemory<WIDTH>;
  constexpr int STAGES = Memory::STAGES;
  Memory &memory = *(Memory *)dynamic_shared();
  const SelectParams &p = plan.p;
  const Window window = window_of(&plan, item.window);
  const uint4 *queries = window_start(plan, p.q, window);
  const int reach = window.first_token + item.shift - item.first_key;
  RowCursor cursor = start_rows(plan, item, own_row<64>());
  const unsigned begin = step, end = step + (cursor.rows + 63) / 64;
  const auto gather = [&](unsigned later) {
    if (later < end) {
      const GatheredRow row = next_row<64>(plan, cursor);
      const uint32_t pair = pair_in_chunk(plan, item, row);
      if (!HOPPER || plan.box_heads == 0) {
        gather_rows<64, WIDTH>(shared_address(memory.q[later % STAGES]), p.q, queries, row);
      } else if constexpr (HOPPER) {
        gather_boxes(plan, memory, later % STAGES, window, row);
      }
      if (threadIdx.x % 32 < 16) {
        memory.rows[later % STAGES][own_row<64>()] = {weight_place(plan, pair, row.head),
                                                      pair * plan.group + row.head,
                                                      min(row.token + reach, item.keys - 1)};
      }
    }
    copy_async_commit();
  };

  copy_keys<WIDTH>(shared_address(memory.k), p.k, window.batch, window.head, item.first_key,
                   item.keys);
  for (int ahead = 0; ahead < STAGES - 1; ahead++) gather(step + ahead);
  for (; step < end; step++) {
    await_rows<HOPPER>(plan, memory, step, step == begin);
    float s[32];
    if constexpr (!HOPPER) gather(step + STAGES - 1);
    begin_products<HOPPER>();
    multiply_rows<T, HOPPER, 64, WIDTH>(s, shared_address(memory.q[step % STAGES]),
                                        shared_address(memory.k));
    commit_products<HOPPER>();
    if constexpr (HOPPER) gather(step + STAGES - 1);
    await_products<HOPPER>(s);
    store_weights<T>(plan, s, memory.rows[step % STAGES]);
  }
}

template <typename T, bool HOPPER, int WIDTH>
static __global__ void __launch_bounds__(TILE_THREADS)
    score_pairs(const __grid_constant__ Plan plan) {
  auto &memory = *(ScoreMemory<WIDTH> *)dynamic_shared();
  if constexpr (HOPPER) {
    if (threadIdx.x < memory.STAGES)
      mbarrier_init(shared_address(&memory.full[threadIdx.x]), TILE_THREADS / 32);
    fence_mbarrier_init();
  }
  unsigned step = 0;
  for (Item item; take_item(plan, &memory.mailbox, &item);)
    score_item<T, HOPPER, WIDTH>(plan, item, step);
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
