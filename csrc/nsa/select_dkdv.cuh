// Backward, first pass. With keys along the rows of each product:
//
//   P = gate * exp(scale * k q^T - row max) / row sum,   dS = P * (v dout^T - delta),
//   dv += P dout,   dk += dS q
//
// dS, transposed, goes to scratch memory, and select_pv.cuh forms dq from it. A warpgroup takes
// work items from the queue, holds the KV tile's dk and dv in registers, and adds them to fp32 sums
// at the end. The widest heads take two sweeps over an item, of half the columns each.
//
// On mma a block may have a second warpgroup. It takes the second sweep, or else every other tile
// of rows.
//
// With ONE_PASS, which small groups take on Hopper, dS goes to shared memory instead, and each step
// adds its rows' dS k to fp32 sums of dq.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/online_softmax.cuh"
#include "cuda/reduce.cuh"
#include "nsa/gradient_sums.cuh"
#include "nsa/work_queue.cuh"

namespace nsa {

template <int K_, int V_, int ROWS_, int WARPGROUPS_, bool ONE_PASS_>
struct GradientMemory {
  static constexpr int K = K_, V = V_, ROWS = ROWS_, WARPGROUPS = WARPGROUPS_;
  static constexpr bool ONE_PASS = ONE_PASS_;
  static constexpr int THREADS = WARPGROUPS * TILE_THREADS, SWEEPS = V > 128 ? 2 : 1;
  static constexpr int STREAMS = SWEEPS > 1 ? 1 : WARPGROUPS;  // of rows, with two stages each
  uint16_t k[64][K], v[64][V], q[2 * STREAMS][ROWS][K], dout[2 * STREAMS][ROWS][V];
  uint16_t ds[ONE_PASS ? 64 : 1][64];
  RowStatistics statistics[2 * STREAMS][ROWS];
  uint32_t places[2 * STREAMS][ROWS];  // of the rows' weights, or with ONE_PASS in dq_sums
  int mailbox;
};

DEVICE bool is_large(const RowStatistics &row) {
  return fabsf(row.scaled_max) > 2 * MAX_FAST_LOGIT;
}

template <int ROWS>
DEVICE bool has_rare_row(const RowStatistics *statistics) {
  const int row = threadIdx.x % min(ROWS, 32);
  const RowStatistics &first = statistics[row], &second = statistics[ROWS - 1 - row];
  return __any_sync(ALL_LANES,
                    is_large(first) | is_large(second) | (fminf(first.factor, second.factor) < 0));
}

// Turns S into P. `key` is the first of this lane's two. RARE allows for negative gates, and
// for large rows, which round their logits as forward did. The bound keeps P finite even if the two
// passes' products should differ in the last bit.
template <bool MASKED, bool RARE, int COUNT>
DEVICE void find_weights(float (&s)[COUNT], const RowStatistics *statistics, int key, float scale) {
#pragma unroll
  for (int j = 0; j < COUNT / 2; j++) {
    const int first = j / 2 * 4 + j % 2;
    const RowStatistics row = statistics[fragment_column(first)];
#pragma unroll
    for (int i = first; i < first + 4; i += 2) {
      const bool large = RARE && is_large(row);
      s[i] = fast_exp2(large ? fminf(__fmul_rn(s[i], scale) - row.scaled_max / 2, MAX_LAG) * LOG2_E
                             : fmaf(s[i], scale * LOG2_E, -row.scaled_max));
      if (RARE) s[i] *= large ? row.factor : copysignf(1, row.factor);
      if (MASKED && key + 8 * fragment_half(i) > row.last_key) s[i] = 0;
    }
  }
}

// Turns dP into dS. The dP of a hidden key may be another sequence's NaN.
template <bool MASKED, int COUNT>
DEVICE void find_score_gradients(float (&dp)[COUNT], const float (&p)[COUNT],
                                 const RowStatistics *statistics) {
#pragma unroll
  for (int i = 0; i < COUNT; i++)
    dp[i] = MASKED && p[i] == 0 ? 0 : p[i] * (dp[i] - statistics[fragment_column(i)].delta);
}

// Query row 8n + lane / 4 goes to places[n] + `shift` (see weight_place).
template <int ROWS>
DEVICE void store_score_gradients(const Plan &plan, const uint32_t *ds, const uint32_t *places,
                                  int shift) {
  uint2 *start = lane_weights(plan, product_row() / 16 * plan.group + shift);
#pragma unroll
  for (int n = 0; n < ROWS / 8; n++) {
    const uint2 weights = make_uint2(transpose_matrix(ds[2 * n]), transpose_matrix(ds[2 * n + 1]));
    __stcs(start + 4 * places[n], weights);
  }
}

// Leaves a warpgroup's P or dS where wgmma can read it, after a fence_async_proxy.
template <typename T, int ROWS>
DEVICE void share_operand(SharedTile<ROWS, 64> to, const Operand<T, 64> &x) {
  const uint32_t rows = from_row(to, threadIdx.x / 32 % 4 * 16).address;
#pragma unroll
  for (int n = 0; n < 4; n++)
    store_matrices((rows + swizzled(lane_index() % 16, lane_index() / 16)) ^ 32 * n,
                   x.words + 4 * n);
}

template <typename T, bool HOPPER, typename Memory>
DEVICE void sweep_item(const Plan &plan, const WorkItem &item, QuerySlab slab, int sweep) {
  constexpr int K = Memory::K, V = Memory::V, ROWS = Memory::ROWS, STREAMS = Memory::STREAMS;
  constexpr bool ONE_PASS = Memory::ONE_PASS;
  Memory &memory = *(Memory *)dynamic_shared();
  const SelectParams &p = plan.p;
  const uint4 *queries = slab_start(plan, p.q, slab);
  const uint4 *incoming = slab_start(plan, p.dout, slab);
  const RowStatistics *statistics =
      statistics_of(&plan, {slab.batch, slab.first_token, slab.head * plan.group});
  const int stream = STREAMS > 1 ? uniform_warp_index() / 4 : 0;
  const bool gathers = STREAMS == Memory::WARPGROUPS || sweep == 0;
  RowCursor cursor = start_rows(plan, item, stream * ROWS + own_row<ROWS>());
  // Both streams take as many tiles. racecheck reports races where warps pass unequal numbers of
  // barriers.
  const int tiles = (cursor.rows + STREAMS * ROWS - 1) / (STREAMS * ROWS);
  const auto gather = [&](int tile) {
    if (tile == tiles || !gathers) return;
    const GatheredRow row = next_row<ROWS>(plan, cursor, STREAMS);
    const int stage = 2 * stream + tile % 2, own = own_row<ROWS>();
    gather_rows(as_tile(memory.q[stage]), p.q, queries, row);
    gather_rows(as_tile(memory.dout[stage]), p.dout, incoming, row);
    if (threadIdx.x % 32 < ROWS / 4) {
      copy_async(shared_address(&memory.statistics[stage][own]),
                 statistics + row.token * p.q.shape[2] + row.head, row.selection < 0 ? 0 : 16);
      const uint32_t selection = selection_in_chunk(plan, item, row);
      memory.places[stage][own] = !ONE_PASS           ? weight_place(plan, selection, row.head)
                                  : row.selection < 0 ? NO_ROW
                                                      : query_row(plan, selection, row.head);
    }
    copy_async_commit();
  };

  constexpr int K_PART = K / Memory::SWEEPS, V_PART = V / Memory::SWEEPS;
  // Past a small block's keys the tile has zeros, whose weights can be infinite.
  const bool has_keys = product_row() < plan.tile_keys;
  const int key = has_keys ? item.first_key + product_row() : 2 * NSA_MAX_LENGTH;
  const float scale = (float)p.scale;
  float dk[K_PART / 2] = {}, dv[V_PART / 2] = {};
  gather(0);
  await_tiles<HOPPER>();
  for (int tile = 0; tile < tiles; tile++) {
    const int stage = 2 * stream + tile % 2;
    const auto q = as_tile(memory.q[stage]);
    const auto dout = as_tile(memory.dout[stage]);
    const RowStatistics *rows = memory.statistics[stage];
    float s[ROWS / 2], dp[ROWS / 2];
    begin_products<HOPPER>();
    multiply_nt<T, HOPPER>(s, as_tile(memory.k), q);
    if constexpr (!HOPPER) gather(tile + 1);
    multiply_nt<T, HOPPER>(dp, as_tile(memory.v), dout);
    commit_products<HOPPER>();
    if constexpr (HOPPER) gather(tile + 1);
    const bool rare = has_rare_row<ROWS>(rows);
    await_products<HOPPER>(s, dp);

    RARELY(rare) ? find_weights<true, true>(s, rows, key, scale)
                 : find_weights<true, false>(s, rows, key, scale);
    find_score_gradients<true>(dp, s, rows);
    Operand<T, ROWS> weights, ds;
    round_fragment(&weights, s);
    round_fragment(&ds, dp);
    begin_products<HOPPER>();
    multiply_nn<HOPPER>(dv, weights,
                        SharedTile<ROWS, V_PART>{dout.address + sweep * ROWS * V_PART * 2});
    multiply_nn<HOPPER>(dk, ds, SharedTile<ROWS, K_PART>{q.address + sweep * ROWS * K_PART * 2});
    commit_products<HOPPER>();
    if constexpr (ONE_PASS) {
      share_operand(as_tile(memory.ds), ds);
      fence_async_proxy();
      const uint32_t *places = memory.places[stage] + product_row(),
                     own[2] = {places[0], places[8]};
      __syncthreads();
      await_products<true>(dk, dv);
      float dq[K / 2];
      wgmma_fence();
      start_gemm_tn<T>(dq, as_tile(memory.ds), as_tile(memory.k));
      wgmma_commit();
      await_products<true>(dq);
      await_tiles<true>();  // ahead of the sums, which its fence would wait for
#pragma unroll
      for (int half = 0; half < 2; half++) {
        if (own[half] != NO_ROW)
          add_row<true>(plan.dq_sums, own[half], p.k.shape[3], 0, dq, half, plan.dq_parts > 1);
      }
    } else {
      uint32_t places[ROWS / 8];
#pragma unroll
      for (int n = 0; n < ROWS / 8; n++)
        places[n] = memory.places[stage][8 * n + threadIdx.x % 32 / 4];
      if (plan.weights && sweep == 0 && has_keys)
        store_score_gradients<ROWS>(plan, ds.words, places, 0);
      await_products<HOPPER>(dk, dv);
      STREAMS > 1 ? (copy_async_wait<0>(), sync_warpgroup<HOPPER>()) : await_tiles<HOPPER>();
    }
  }
  float *spent_tiles = (float *)dynamic_shared();
  if constexpr (STREAMS > 1) join_warpgroups(dk, spent_tiles), join_warpgroups(dv, spent_tiles);
  constexpr int WARPS = ITEM_WARPS * Memory::WARPGROUPS;
  if (stream == 0) add_key_gradients<HOPPER, WARPS>(plan, item, product_row(), sweep, dk, dv);
}

template <typename T, bool HOPPER, typename Memory>
static __global__ void __launch_bounds__(Memory::THREADS)
    select_dkdv_kernel(const __grid_constant__ Plan plan) {
  constexpr int THREADS = Memory::THREADS;
  constexpr int AT_ONCE = Memory::WARPGROUPS / Memory::STREAMS;  // sweeps
  Memory &memory = *(Memory *)dynamic_shared();
  for (WorkItem item; take_item(plan, &memory.mailbox, &item);) {
    const QuerySlab slab = slab_of(&plan, item.slab);
    copy_tile_async<THREADS>(as_tile(memory.k), plan.p.k, slab.batch, item.first_key, slab.head,
                             item.keys);
    copy_tile_async<THREADS>(as_tile(memory.v), plan.p.v, slab.batch, item.first_key, slab.head,
                             item.keys);
    if (Memory::WARPGROUPS > 1) copy_async_commit();  // the second may gather nothing
#pragma unroll 1
    for (int sweep = 0; sweep < Memory::SWEEPS; sweep += AT_ONCE)
      sweep_item<T, HOPPER, Memory>(plan, item, slab, AT_ONCE > 1 ? own_warpgroup() : sweep);
    end_turn(plan, item);
  }
}

template <bool HOPPER, int K, int V, int ROWS, int WARPGROUPS = 1, bool ONE_PASS = false>
static Status launch_dkdv(const Plan *plan, const Call *call) {
  using Memory = GradientMemory<K, V, ROWS, WARPGROUPS, ONE_PASS>;
  const Grid grid = queue_grid(plan, call, sizeof(Memory), WARPGROUPS);
  return WITH_HALF_TYPE(plan->p.q.dtype,
                        launch<select_dkdv_kernel<T, HOPPER, Memory>>(call, grid, *plan));
}

template <int K, int V, int ROWS, int WARPGROUPS>
static bool has_eight_warps(const Call *call) {
  using Memory = GradientMemory<K, V, ROWS, WARPGROUPS, false>;
  return resident_blocks(call, sizeof(Memory)) * WARPGROUPS >= 2;
}

// On mma, each size takes the fastest shape that leaves a multiprocessor eight warps. More rows
// read k and v less often, and two blocks hide each other's starts and ends.
template <bool HOPPER>
Status select_dkdv(const Plan *plan, const Call *call) {
  const int64_t k = plan->p.k.shape[3], v = plan->p.v.shape[3];
  const int64_t width = v > 128 ? 256 : max64(k, v);
  if constexpr (HOPPER) {
    if (plan->dq_sums && width <= 64) return launch_dkdv<true, 64, 64, 64, 1, true>(plan, call);
    if (plan->dq_sums) return launch_dkdv<true, 128, 128, 64, 1, true>(plan, call);
    if (width <= 64) return launch_dkdv<true, 64, 64, 64>(plan, call);
    if (width <= 128) return launch_dkdv<true, 128, 128, 64>(plan, call);
    if (width <= 192) return launch_dkdv<true, 192, 128, 32>(plan, call);
    return launch_dkdv<true, 256, 256, 16>(plan, call);
  } else {
    if (width <= 64 && has_eight_warps<64, 64, 64, 1>(call))
      return launch_dkdv<false, 64, 64, 64>(plan, call);
    if (width <= 64) return launch_dkdv<false, 64, 64, 64, 2>(plan, call);
    if (width <= 128 && has_eight_warps<128, 128, 64, 1>(call))
      return launch_dkdv<false, 128, 128, 64>(plan, call);
    if (width <= 128 && has_eight_warps<128, 128, 32, 1>(call))
      return launch_dkdv<false, 128, 128, 32>(plan, call);
    if (width <= 128) return launch_dkdv<false, 128, 128, 32, 2>(plan, call);
    if (width <= 192 && has_eight_warps<192, 128, 32, 1>(call))
      return launch_dkdv<false, 192, 128, 32>(plan, call);
    if (width <= 192 && has_eight_warps<192, 128, 32, 2>(call))
      return launch_dkdv<false, 192, 128, 32, 2>(plan, call);
    if (width <= 192) return launch_dkdv<false, 192, 128, 16, 2>(plan, call);
    return launch_dkdv<false, 256, 256, 16, 2>(plan, call);
  }
}

}  // namespace nsa
