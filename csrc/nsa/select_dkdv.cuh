// Backward, first pass. With keys along the rows of each product:
//
//   P = gate * exp(scale * k q^T - row max) / row sum,   dS = P * (v dout^T - delta),
//   dv += P dout,   dk += dS q
//
// dS, transposed, goes to scratch memory, and select_pv.cuh forms dq from it. A block of four warps
// takes work items from the queue, holds the KV tile's dk and dv in registers, and adds them to
// fp32 sums at the end. The widest heads take two sweeps over an item, of half the columns each.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/online_softmax.cuh"
#include "nsa/work_queue.cuh"

namespace nsa {

template <int K, int V, int ROWS>
struct GradientMemory {
  uint16_t k[64][K], v[64][V], q[2][ROWS][K], dout[2][ROWS][V];
  RowStatistics statistics[2][ROWS];
  uint32_t places[2][ROWS];  // of the rows' weights
  int mailbox;
};

DEVICE bool is_large(const RowStatistics &row) {
  return fabsf(row.scaled_max) > 2 * MAX_FAST_LOGIT;
}

template <int ROWS>
DEVICE bool has_large_row(const RowStatistics *statistics) {
  const int row = threadIdx.x % min(ROWS, 32);
  return __any_sync(ALL_LANES, is_large(statistics[row]) | is_large(statistics[ROWS - 1 - row]));
}

// P and dS of a KV tile and ROWS query rows.
template <typename T, int ROWS>
struct SoftmaxGradient {
  Operand<T, ROWS> p, ds;
};

// `key` is the first of this lane's two. With LARGE, large rows round their logits as forward did.
// The bound keeps P finite even if the two passes' products should differ in the last bit.
template <bool MASKED, bool LARGE, typename T, int ROWS>
DEVICE void differentiate_softmax(const float *s, const float *dp, const RowStatistics *statistics,
                                  int key, float scale, SoftmaxGradient<T, ROWS> &out) {
#pragma unroll
  for (int n = 0; n < ROWS / 8; n++) {
    float p[4], ds[4];
#pragma unroll
    for (int column = 0; column < 2; column++) {
      const RowStatistics row = statistics[8 * n + threadIdx.x % 4 * 2 + column];
#pragma unroll
      for (int i = column; i < 4; i += 2) {
        float exponent = fmaf(s[4 * n + i], scale * LOG2_E, -row.scaled_max);
        if (LARGE && is_large(row))
          exponent = fminf(__fmul_rn(s[4 * n + i], scale) - row.scaled_max / 2, MAX_LAG) * LOG2_E;
        p[i] = row.factor * fast_exp2(exponent);
        ds[i] = p[i] * (dp[4 * n + i] - row.delta);
        if (MASKED && key + i / 2 * 8 > row.last_key) p[i] = ds[i] = 0;
      }
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
      out.p.words[2 * n + half] = pack_pair<T>(p[2 * half], p[2 * half + 1]);
      out.ds.words[2 * n + half] = pack_pair<T>(ds[2 * half], ds[2 * half + 1]);
    }
  }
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

// Adds columns from `first_column` on to `sums`, the gradient of `model`.
template <int COUNT>
DEVICE void add_to_sums(float *sums, const Tensor &model, QuerySlab slab, const WorkItem &item,
                        int first_column, const float (&d)[COUNT], float factor) {
  const int width = (int)model.shape[3], column = first_column + threadIdx.x % 4 * 2;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int key = product_row() + 8 * half;
    if (!sums || key >= item.keys) continue;
    const int64_t row = slab.batch * model.shape[1] + item.first_key + key;
    float *to = sums + (row * model.shape[2] + slab.head) * summed_width(width) + column;
#pragma unroll
    for (int n = 0; n < COUNT / 4; n++) {
      if (8 * n >= width - first_column) break;
      atomic_add_pair(to + 8 * n, d[4 * n + 2 * half] * factor, d[4 * n + 2 * half + 1] * factor);
    }
  }
}

template <typename T, bool HOPPER, int K, int V, int ROWS, int SWEEPS>
DEVICE void sweep_item(const Plan &plan, const WorkItem &item, QuerySlab slab, int sweep) {
  auto &memory = *(GradientMemory<K, V, ROWS> *)dynamic_shared();
  const SelectParams &p = plan.p;
  const uint4 *queries = slab_start(plan, p.q, slab);
  const uint4 *incoming = slab_start(plan, p.dout, slab);
  const RowStatistics *statistics =
      statistics_of(&plan, {slab.batch, slab.first_token, slab.head * plan.group});
  RowCursor cursor = start_rows(plan, item, own_row<ROWS>());
  const int tiles = (cursor.rows + ROWS - 1) / ROWS;
  const auto gather = [&](int tile) {
    if (tile == tiles) return;
    const GatheredRow row = next_row<ROWS>(plan, cursor);
    const int stage = tile % 2, own = own_row<ROWS>();
    gather_rows(as_tile(memory.q[stage]), p.q, queries, row);
    gather_rows(as_tile(memory.dout[stage]), p.dout, incoming, row);
    if (threadIdx.x % 32 < ROWS / 4) {
      copy_async(shared_address(&memory.statistics[stage][own]),
                 statistics + row.token * p.q.shape[2] + row.head, row.selection < 0 ? 0 : 16);
      memory.places[stage][own] = weight_place(plan, selection_in_chunk(plan, item, row), row.head);
    }
    copy_async_commit();
  };

  constexpr int K_PART = K / SWEEPS, V_PART = V / SWEEPS;
  const int key = item.first_key + product_row();
  const bool stores = plan.weights && sweep == 0 && product_row() < plan.tile_keys;
  const float scale = (float)p.scale;
  float dk[K_PART / 2] = {}, dv[V_PART / 2] = {};
  gather(0);
  for (int tile = 0; tile < tiles; tile++) {
    const auto q = as_tile(memory.q[tile % 2]);
    const auto dout = as_tile(memory.dout[tile % 2]);
    const RowStatistics *rows = memory.statistics[tile % 2];
    float s[ROWS / 2], dp[ROWS / 2];
    await_tiles<HOPPER>();
    if constexpr (!HOPPER) gather(tile + 1);
    begin_products<HOPPER>();
    multiply_nt<T, HOPPER>(s, as_tile(memory.k), q);
    multiply_nt<T, HOPPER>(dp, as_tile(memory.v), dout);
    commit_products<HOPPER>();
    if constexpr (HOPPER) gather(tile + 1);
    const bool large = has_large_row<ROWS>(rows);
    await_products<HOPPER>(s, dp);

    SoftmaxGradient<T, ROWS> d;
    RARELY(large) ? differentiate_softmax<true, true>(s, dp, rows, key, scale, d)
                  : differentiate_softmax<true, false>(s, dp, rows, key, scale, d);
    begin_products<HOPPER>();
    multiply_nn<HOPPER>(dv, d.p,
                        SharedTile<ROWS, V_PART>{dout.address + sweep * ROWS * V_PART * 2});
    multiply_nn<HOPPER>(dk, d.ds, SharedTile<ROWS, K_PART>{q.address + sweep * ROWS * K_PART * 2});
    commit_products<HOPPER>();
    uint32_t places[ROWS / 8];
#pragma unroll
    for (int n = 0; n < ROWS / 8; n++)
      places[n] = memory.places[tile % 2][8 * n + threadIdx.x % 32 / 4];
    if (stores) store_score_gradients<ROWS>(plan, d.ds.words, places, 0);
    await_products<HOPPER>(dk, dv);
  }
  add_to_sums(plan.dk_sums, p.k, slab, item, sweep * K_PART, dk, scale);
  add_to_sums(plan.dv_sums, p.v, slab, item, sweep * V_PART, dv, 1.0F);
}

template <typename T, bool HOPPER, int K, int V, int ROWS, int SWEEPS>
static __global__ void __launch_bounds__(TILE_THREADS)
    select_dkdv_kernel(const __grid_constant__ Plan plan) {
  auto &memory = *(GradientMemory<K, V, ROWS> *)dynamic_shared();
  for (WorkItem item; take_item(plan, &memory.mailbox, &item);) {
    const QuerySlab slab = slab_of(&plan, item.slab);
    copy_tile_async<TILE_THREADS>(as_tile(memory.k), plan.p.k, slab.batch, item.first_key,
                                  slab.head, item.keys);
    copy_tile_async<TILE_THREADS>(as_tile(memory.v), plan.p.v, slab.batch, item.first_key,
                                  slab.head, item.keys);
#pragma unroll 1
    for (int sweep = 0; sweep < SWEEPS; sweep++) {
      if (sweep > 0) __syncthreads();
      sweep_item<T, HOPPER, K, V, ROWS, SWEEPS>(plan, item, slab, sweep);
    }
  }
}

template <bool HOPPER, int K, int V, int ROWS, int SWEEPS = 1>
static Status launch_dkdv(const Plan *plan, const Call *call) {
  const Grid grid = queue_grid(plan, call, sizeof(GradientMemory<K, V, ROWS>));
  return WITH_HALF_TYPE(plan->p.q.dtype, launch<select_dkdv_kernel<T, HOPPER, K, V, ROWS, SWEEPS>>(
                                             call, grid, *plan));
}

template <bool HOPPER>
Status select_dkdv(const Plan *plan, const Call *call) {
  const int64_t k = plan->p.k.shape[3], v = plan->p.v.shape[3];
  if (k <= 64 && v <= 64) return launch_dkdv<HOPPER, 64, 64, 64>(plan, call);
  if (k <= 128 && v <= 128) return launch_dkdv<HOPPER, 128, 128, (HOPPER ? 64 : 32)>(plan, call);
  if (k <= 192 && v <= 128) return launch_dkdv<HOPPER, 192, 128, 32>(plan, call);
  return launch_dkdv<HOPPER, 256, 256, 16, 2>(plan, call);
}

}  // namespace nsa
