// Backward, by piece. With keys along the rows of each product:
//
//   P = gate * exp(scale * k q^T - row max) / row sum,   dS = P * (v dout^T - delta),
//   dv += P dout,   dk += dS q
//
// and dS, transposed, becomes the pair's weights, from which blend.cuh forms dq. Blocks of four
// warps take items from the queue, hold the piece's dk and dv in registers, and add them to fp32
// sums at the end. The widest heads take two sweeps over an item, each for half of the columns.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/ptx/math.cuh"
#include "nsa/items.cuh"

template <int K, int V, int ROWS>
struct GradientMemory {
  uint16_t k[64 * K], v[64 * V], q[2][ROWS * K], dout[2][ROWS * V];
  RowFacts facts[2][ROWS];
  uint32_t places[2][ROWS];  // of the rows' weights
  int mailbox;
};

// The first of this lane's two keys, within the piece.
DEVICE int own_key() { return threadIdx.x % TILE_THREADS / 32 * 16 + threadIdx.x % 32 / 4; }

// Whether some row of a tile has scores too large for a fused multiply-add.
template <int ROWS>
DEVICE bool has_large_scores(const RowFacts *facts) {
  const float size = fmaxf(fabsf(facts[threadIdx.x % min(ROWS, 32)].row_max),
                           fabsf(facts[ROWS - 1 - threadIdx.x % min(ROWS, 32)].row_max));
  return __any_sync(ALL_LANES, size > MAX_FUSED_SCORE);
}

// Turns scores and dP into fragments of P and dS. `key` is the first of this lane's two.
template <typename T, int ROWS, bool MASKED, bool LARGE = false>
DEVICE void differentiate_softmax(const float *s, const float *dp, const RowFacts *facts, int key,
                                  float scale, uint32_t *p_out, uint32_t *ds_out) {
#pragma unroll
  for (int n = 0; n < ROWS / 8; n++) {
    float p[4], ds[4];
#pragma unroll
    for (int column = 0; column < 2; column++) {
      const RowFacts row = facts[8 * n + threadIdx.x % 4 * 2 + column];
#pragma unroll
      for (int i = column; i < 4; i += 2) {
        float exponent = fmaf(s[4 * n + i], scale, -row.row_max);
        if (LARGE && fabsf(row.row_max) > MAX_FUSED_SCORE)
          exponent = fminf(__fmul_rn(s[4 * n + i], scale) - row.row_max, MAX_LAG);
        p[i] = row.factor * fast_exp2(exponent);
        ds[i] = p[i] * (dp[4 * n + i] - row.delta);
        if (MASKED && key + i / 2 * 8 > row.last_key) p[i] = ds[i] = 0;
      }
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
      p_out[2 * n + half] = pack_pair<T>(p[2 * half], p[2 * half + 1]);
      ds_out[2 * n + half] = pack_pair<T>(ds[2 * half], ds[2 * half + 1]);
    }
  }
}

// Row 8n + g goes to places[n] + `shift`.
template <int ROWS>
DEVICE void store_score_gradients(const Plan &plan, const uint32_t *ds, const uint32_t *places,
                                  int shift) {
  uint2 *start = lane_weights(plan, own_key() / 16 * plan.group + shift);
#pragma unroll
  for (int n = 0; n < ROWS / 8; n++) {
    const uint2 weights = make_uint2(transpose_matrix(ds[2 * n]), transpose_matrix(ds[2 * n + 1]));
    __stcs(start + 4 * places[n], weights);
  }
}

// Adds columns from `first_column` on to `sums`, the gradient of `model`.
template <int COUNT>
DEVICE void add_to_sums(float *sums, const Tensor &model, Window window, const Item &item,
                        int first_column, const float (&d)[COUNT], float factor) {
  const int width = (int)model.shape[3], column = first_column + threadIdx.x % 4 * 2;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int key = own_key() + 8 * half;
    if (!sums || key >= item.keys) continue;
    const int64_t row = window.batch * model.shape[1] + item.first_key + key;
    float *to = sums + (row * model.shape[2] + window.head) * summed_width(width) + column;
#pragma unroll
    for (int n = 0; n < COUNT / 4; n++) {
      if (8 * n >= width - first_column) break;
      atomic_add_pair(to + 8 * n, d[4 * n + 2 * half] * factor, d[4 * n + 2 * half + 1] * factor);
    }
  }
}

template <typename T, bool HOPPER, int K, int V, int ROWS, int SWEEPS>
DEVICE void sweep_item(const Plan &plan, const Item &item, Window window, int sweep) {
  auto &memory = *(GradientMemory<K, V, ROWS> *)dynamic_shared();
  const SelectParams &p = plan.p;
  const uint4 *queries = window_start(plan, p.q, window);
  const uint4 *incoming = window_start(plan, p.dout, window);
  const RowFacts *facts =
      facts_of(&plan, {window.batch, window.first_token, window.head * plan.group});
  RowCursor cursor = start_rows(plan, item, own_row<ROWS>());
  const int tiles = (cursor.rows + ROWS - 1) / ROWS;
  const auto gather = [&](int tile) {
    if (tile == tiles) return;
    const GatheredRow row = next_row<ROWS>(plan, cursor);
    const int stage = tile % 2, own = own_row<ROWS>();
    gather_rows<ROWS, K>(shared_address(memory.q[stage]), p.q, queries, row);
    gather_rows<ROWS, V>(shared_address(memory.dout[stage]), p.dout, incoming, row);
    if (threadIdx.x % 32 < ROWS / 4) {
      copy_async(shared_address(&memory.facts[stage][own]),
                 facts + row.token * p.q.shape[2] + row.head, row.pair < 0 ? 0 : 16);
      memory.places[stage][own] = weight_place(plan, pair_in_chunk(plan, item, row), row.head);
    }
    copy_async_commit();
  };

  constexpr int K_PART = K / SWEEPS, V_PART = V / SWEEPS;
  const int key = item.first_key + own_key();
  const bool stores = plan.weights && sweep == 0 && own_key() < plan.piece;
  const float scale = (float)p.scale;
  float dk[K_PART / 2] = {}, dv[V_PART / 2] = {};
  gather(0);
  for (int tile = 0; tile < tiles; tile++) {
    const uint32_t q = shared_address(memory.q[tile % 2]);
    const uint32_t dout = shared_address(memory.dout[tile % 2]);
    float s[ROWS / 2], dp[ROWS / 2];
    await_tiles<HOPPER, 0>();
    if constexpr (!HOPPER) gather(tile + 1);
    begin_products<HOPPER>();
    multiply_rows<T, HOPPER, ROWS, K>(s, shared_address(memory.k), q);
    multiply_rows<T, HOPPER, ROWS, V>(dp, shared_address(memory.v), dout);
    commit_products<HOPPER>();
    if constexpr (HOPPER) gather(tile + 1);
    const RowFacts *rows = memory.facts[tile % 2];
    const bool large = has_large_scores<ROWS>(rows);
    await_products<HOPPER>(s, dp);

    uint32_t weights[ROWS / 4], ds[ROWS / 4];
    if (large) {
      differentiate_softmax<T, ROWS, true, true>(s, dp, rows, key, scale * LOG2_E, weights, ds);
    } else {
      differentiate_softmax<T, ROWS, true>(s, dp, rows, key, scale * LOG2_E, weights, ds);
    }
    begin_products<HOPPER>();
    add_product<T, HOPPER, ROWS, V_PART>(dv, weights, dout + sweep * ROWS * V_PART * 2);
    add_product<T, HOPPER, ROWS, K_PART>(dk, ds, q + sweep * ROWS * K_PART * 2);
    commit_products<HOPPER>();
    uint32_t places[ROWS / 8];
#pragma unroll
    for (int n = 0; n < ROWS / 8; n++)
      places[n] = memory.places[tile % 2][8 * n + threadIdx.x % 32 / 4];
    if (stores) store_score_gradients<ROWS>(plan, ds, places, 0);
    await_products<HOPPER>(dk, dv);
  }
  add_to_sums(plan.dk_sums, p.k, window, item, sweep * K_PART, dk, scale);
  add_to_sums(plan.dv_sums, p.v, window, item, sweep * V_PART, dv, 1.0F);
}

template <typename T, bool HOPPER, int K, int V, int ROWS, int SWEEPS>
static __global__ void __launch_bounds__(TILE_THREADS)
    sum_key_gradients(const __grid_constant__ Plan plan) {
  auto &memory = *(GradientMemory<K, V, ROWS> *)dynamic_shared();
  for (Item item; take_item(plan, &memory.mailbox, &item);) {
    const Window window = window_of(&plan, item.window);
    copy_keys<K>(shared_address(memory.k), plan.p.k, window.batch, window.head, item.first_key,
                 item.keys);
    copy_keys<V>(shared_address(memory.v), plan.p.v, window.batch, window.head, item.first_key,
                 item.keys);
#pragma unroll 1
    for (int sweep = 0; sweep < SWEEPS; sweep++) {
      if (sweep > 0) __syncthreads();
      sweep_item<T, HOPPER, K, V, ROWS, SWEEPS>(plan, item, window, sweep);
    }
  }
}

template <typename T, bool HOPPER, int K, int V, int ROWS, int SWEEPS = 1>
static Status launch_key_gradients_as(const Plan *plan, const Call *call) {
  return launch<sum_key_gradients<T, HOPPER, K, V, ROWS, SWEEPS>>(
      call, queue_grid(plan, call, sizeof(GradientMemory<K, V, ROWS>)), *plan);
}

template <typename T, bool HOPPER>
static Status launch_key_gradients(const Plan *plan, const Call *call) {
  const int64_t k = plan->p.k.shape[3], v = plan->p.v.shape[3];
  if (k <= 64 && v <= 64) return launch_key_gradients_as<T, HOPPER, 64, 64, 64>(plan, call);
  if (k <= 128 && v <= 128)
    return launch_key_gradients_as < T, HOPPER, 128, 128, HOPPER ? 64 : 32 > (plan, call);
  if (k <= 192 && v <= 128) return launch_key_gradients_as<T, HOPPER, 192, 128, 32>(plan, call);
  return launch_key_gradients_as<T, HOPPER, 256, 256, 16, 2>(plan, call);
}
