// The second pass: o = the sum over a token's selections of P v, or dq = scale * the sum of dS k.
//
// A block of threads takes *token tiles* in turn: 15 warps' rows, and up to 128 columns. A warp's
// 16 rows are heads of one token, or of two in an unpacked batch with groups of at most 8, and each
// lane keeps one of their selections. A 16th warp streams the KV tiles that any warp chose, in
// rising order, through select_pv_pipeline.cuh. More selections than lanes take further rounds. P
// or dS goes straight from global memory to registers, one selection ahead.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/online_softmax.cuh"
#include "cuda/ptx/pair.cuh"
#include "nsa/gated_sum.cuh"
#include "nsa/select_pv_pipeline.cuh"
#include "nsa/work_queue.cuh"

namespace nsa {

constexpr int PV_THREADS = 32 * (CONSUMERS + 1), COLUMNS = 2 * PANEL;

struct PvParams {
  TensorMap map;
  Plan plan;
  RingShape ring;
  int token_warps;  // or 0 for two tokens per warp
  Divisor by_token_warps;
  int slices, slab_tiles, tiles;
  bool vectors;
};

struct TokenTile {
  int number;  // of its slab
  QuerySlab slab;
  int first_warp;  // among the slab's
  Slice slice;
};

template <bool FORWARD>
DEVICE TokenTile tile_of(const PvParams &params, int turn) {
  const Plan &plan = params.plan;
  const int tile = (params.tiles - 1 - turn) / params.slices;  // late tokens have more KV tiles
  const int number = plan.chunk * plan.chunk_slabs + tile / params.slab_tiles;
  const int column = turn % params.slices * COLUMNS;
  const QuerySlab slab = slab_of(&plan, number);
  const int width = (int)(FORWARD ? plan.p.v : plan.p.k).shape[3] - column;
  return {number, slab, tile % params.slab_tiles * CONSUMERS,
          Slice{slab.batch, slab.head, column, width}};
}

// The token, within the slab, of a warp's upper or lower 8 rows.
DEVICE int token_of(const PvParams &params, int warp, int half) {
  return params.token_warps ? divide(warp, params.by_token_warps) : 2 * warp + half;
}

// The head, within the group, of this lane's row in that half.
DEVICE int head_of(const PvParams &params, int warp, int half) {
  const int g = threadIdx.x % 32 / 4;
  if (params.token_warps == 0) return g;
  return (warp - token_of(params, warp, 0) * params.token_warps) * 16 + 8 * half + g;
}

DEVICE int round_selections(const PvParams &params) { return params.token_warps ? 32 : 16; }

// In a round, a warp's lanes keep 32 selections of its token, or 16 of each of its two. This
// gives the number within the slab of a lane's selection, and how many from it on exist.
DEVICE int2 selection_at(const PvParams &params, const TokenTile &tile, int warp, int first_index,
                         int lane) {
  const int token = token_of(params, warp, lane / 16);
  const int index = first_index + (lane & (round_selections(params) - 1));
  return make_int2(token * params.plan.token_selections + index,
                   token < tile.slab.tokens ? params.plan.token_selections - index : 0);
}

DEVICE uint32_t kv_tile_of(const Plan &plan, const TokenTile &tile, int selection) {
  return min((uint32_t)plan.first_keys[(int64_t)tile.number * plan.slab_selections + selection],
             NO_KV_TILE);
}

// Sends each KV tile of a round once. Lanes c and c + 16 hold the selections of consumer c.
template <bool FORWARD, bool TMA>
DEVICE void send_round(const PvParams &params, const TokenTile &tile, int first_index,
                       Producer &at) {
  const int consumer = threadIdx.x % 16;
  const int2 selections =
      selection_at(params, tile, tile.first_warp + consumer, first_index, threadIdx.x & 16);
  uint32_t kv_tiles[16];
#pragma unroll
  for (int i = 0; i < 16; i++)
    kv_tiles[i] = consumer < CONSUMERS && i < selections.y
                      ? kv_tile_of(params.plan, tile, selections.x + i)
                      : NO_KV_TILE;
  for (uint32_t floor = 0;;) {
    uint32_t least[2] = {NO_KV_TILE - floor, NO_KV_TILE - floor};  // those already sent wrap round
#pragma unroll
    for (int i = 0; i < 16; i++) least[i % 2] = min(least[i % 2], kv_tiles[i] - floor);
    const uint32_t own = min(least[0], least[1]) + floor,
                   kv_tile = __reduce_min_sync(ALL_LANES, own);
    if (kv_tile == NO_KV_TILE) return;
    const bool wants = __ballot_sync(ALL_LANES, own == kv_tile) & 0x10001U << consumer;
    send_kv_tile<TMA>(params.ring, at, FORWARD ? params.plan.p.v : params.plan.p.k, &params.map,
                      tile.slice, (int)kv_tile, wants);
    floor = kv_tile + 1;
  }
}

// A lane's part of its rows g and g + 8.
struct OutputRows {
  float sums[COLUMNS / 2];
  OnlineSoftmax softmax;
  int head[2];  // negative for an unused row
};

struct Selection {
  uint32_t first_key;  // of its KV tile
  // Its number in the chunk * 128 + whether it belongs to the second token * 64 + its last key
  uint32_t details;
};

struct Weights {
  uint32_t a[4][4];
  float2 max_and_sum[2];
};

DEVICE Selection lane_selection(const PvParams &params, const TokenTile &tile, int warp,
                                int first_index) {
  const Plan &plan = params.plan;
  const int lane = threadIdx.x % 32, second = params.token_warps == 0 && lane >= 16;
  const int2 selection = selection_at(params, tile, warp, first_index, lane);
  const uint32_t kv_tile = selection.y > 0 ? kv_tile_of(plan, tile, selection.x) : NO_KV_TILE;
  if (kv_tile == NO_KV_TILE) return {NO_KV_TILE, 0};
  const QueryPosition place =
      query_position(&plan.p, tile.slab.first_token + token_of(params, warp, second));
  const int last_key = min(place.first_key + place.position - (int)kv_tile, MAX_TILE_KEYS - 1);
  return {kv_tile,
          (first_selection(plan, tile.number) + selection.x) * 128 + second * 64 + last_key};
}

// Removes and returns the lanes' selection with the lowest KV tile.
DEVICE Selection take_selection(Selection &own) {
  const uint32_t kv_tile = __reduce_min_sync(ALL_LANES, own.first_key);
  const uint32_t details =
      __reduce_min_sync(ALL_LANES, own.first_key == kv_tile ? own.details : ~0U);
  if (own.details == details) own.first_key = NO_KV_TILE;
  return {kv_tile, details};
}

// The rows of the warp's other token get weights of zero.
template <bool FORWARD>
DEVICE void load_weights(const PvParams &params, const OutputRows &rows, Selection selection,
                         Weights &weights) {
  const Plan &plan = params.plan;
  const uint32_t number = selection.details / 128;
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const bool owned = (params.token_warps != 0) | ((int)(selection.details / 64 % 2) == r);
    const bool used = (selection.first_key != NO_KV_TILE) & owned & (rows.head[r] >= 0);
    const uint2 *from = lane_weights(plan, weight_place(plan, number, rows.head[r]));
#pragma unroll
    for (int step = 0; step < 4; step++, from += 4 * plan.group) {
      uint2 two = make_uint2(0, 0);
      if (used & (16 * step < plan.tile_keys)) two = __ldcs(from);
      weights.a[step][r] = two.x, weights.a[step][r + 2] = two.y;
    }
    weights.max_and_sum[r] = make_float2(-FLT_MAX, 0);
    if (FORWARD && used)
      weights.max_and_sum[r] =
          __ldcs(plan.partials.max_and_sum + (number * plan.group + rows.head[r]));
  }
}

// sums += a x the stage. Unlike gemm_nn, it reads `last_key` again in place of the keys past it:
// those have no weight, but may hold another sequence's NaN.
template <typename T, int PANELS, int STEPS>
DEVICE void add_steps(float *sums, const uint32_t (*a)[4], uint32_t stage, int tile_keys,
                      int first_key, int last_key) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int step = 0; step < STEPS; step++) {
    const uint32_t row =
        stage + swizzled(min(first_key + 16 * step + lane % 16, last_key), lane / 16);
#pragma unroll
    for (int n = 0; n < 4 * PANELS; n++) {
      uint32_t b[4];
      load_matrices<true>(b, (row ^ n % 4 * 32) + n / 4 * tile_keys * PANEL_ROW_BYTES);
      mma<T>(sums + 8 * n, a[step], b[0], b[1]);
      mma<T>(sums + 8 * n + 4, a[step], b[2], b[3]);
    }
  }
}

// The common shapes run without a branch, so that loads from shared memory can lead the products.
template <typename T, int PANELS>
DEVICE void add_kv_tile(float *sums, const uint32_t (*a)[4], uint32_t stage, int tile_keys,
                        int last_key) {
  if (tile_keys == MAX_TILE_KEYS)
    return add_steps<T, PANELS, 4>(sums, a, stage, MAX_TILE_KEYS, 0, last_key);
  add_steps<T, PANELS, 1>(sums, a, stage, tile_keys, 0, last_key);
  if (tile_keys == 32) add_steps<T, PANELS, 1>(sums, a + 1, stage, 32, 16, last_key);
}

template <typename T, bool FORWARD, bool TMA>
DEVICE void receive_round(const PvParams &params, const TokenTile &tile, int consumer,
                          int first_index, uint32_t &posts, OutputRows &rows) {
  Selection own = lane_selection(params, tile, tile.first_warp + consumer, first_index),
            next = take_selection(own);
  Weights weights;
  load_weights<FORWARD>(params, rows, next, weights);
  while (next.first_key != NO_KV_TILE) {
    const uint32_t kv_tile = next.first_key;
    int stage = -1;
    do {
      const int last_key = next.details % 64;
      next = take_selection(own);
      // Backward multiplies by 1: that puts the words into operand order once, not for each mma.
      uint32_t a[4][4];
      float factors[2] = {1, 1};
      if (FORWARD) merge_softmax(&rows.softmax, weights.max_and_sum, rows.sums, factors);
#pragma unroll
      for (int i = 0; i < 16; i++)
        a[i / 4][i % 4] = multiply_pairs<T>(weights.a[i / 4][i % 4],
                                            pack_pair<T>(factors[i % 2], factors[i % 2]));
      load_weights<FORWARD>(params, rows, next, weights);
      if (stage < 0) stage = receive_kv_tile<TMA>(consumer, posts);
      const uint32_t address = stage_address(params.ring, stage);
      if (tile.slice.width > PANEL) {
        add_kv_tile<T, 2>(rows.sums, a, address, params.ring.tile_keys, last_key);
      } else {
        add_kv_tile<T, 1>(rows.sums, a, address, params.ring.tile_keys, last_key);
      }
    } while (next.first_key == kv_tile);
    release_stage<TMA>(stage);
  }
}

template <typename T, bool FORWARD>
DEVICE void write_rows(const PvParams &params, const TokenTile &tile, int warp,
                       const OutputRows &rows) {
  constexpr int COUNT = COLUMNS / QUAD_COLUMNS;
  const SelectParams &p = params.plan.p;
  uint4 out[2][COUNT];
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const float factor = !FORWARD                   ? (float)p.scale
                         : rows.softmax.sum[r] == 0 ? 0
                                                    : 1 / rows.softmax.sum[r];
    round_quad_row<T, COUNT>(rows.sums + 2 * r, factor, out[r]);
  }
#pragma unroll
  for (int r = 0; r < 2; r++) {
    if (rows.head[r] < 0) continue;
    const HeadRow row = {tile.slab.batch, tile.slab.first_token + token_of(params, warp, r),
                         tile.slab.head * params.plan.group + rows.head[r]};
    const int column = tile.slice.first_column;
    if constexpr (FORWARD) {
      write_output<T, COUNT>(p, row, column, params.vectors, rows.softmax.max[r],
                             rows.softmax.sum[r], out[r]);
    } else {
      store_quad_row<COUNT>(p.dq, offset_of(p.dq, row), column, params.vectors, out[r]);
    }
  }
}

template <typename T, bool FORWARD, bool TMA>
DEVICE void consume_tile(const PvParams &params, const TokenTile &tile, int consumer,
                         uint32_t &posts) {
  const Plan &plan = params.plan;
  const int warp = tile.first_warp + consumer;
  OutputRows rows = {{}, begin_softmax()};
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const int token = token_of(params, warp, r);
    rows.head[r] = head_of(params, warp, r);
    const int *first_keys = plan.first_keys + (int64_t)tile.number * plan.slab_selections;
    const bool used = token < tile.slab.tokens && rows.head[r] < plan.group &&
                      (!FORWARD || first_keys[token * plan.token_selections] != UNION_ROW);
    if (!used) rows.head[r] = -1;
  }
  for (int index = 0; index < plan.token_selections; index += round_selections(params))
    receive_round<T, FORWARD, TMA>(params, tile, consumer, index, posts, rows);
  write_rows<T, FORWARD>(params, tile, warp, rows);
}

template <typename T, bool FORWARD, bool TMA>
static __global__ void __launch_bounds__(PV_THREADS)
    select_pv_kernel(const __grid_constant__ PvParams params) {
  if (!params.plan.queues[params.plan.chunk].has_sparse_rows) return;
  open_ring<TMA>();
  const int warp = uniform_warp_index();
  Producer at = {};
  for (int turn = blockIdx.x; turn < params.tiles; turn += gridDim.x) {
    const TokenTile tile = tile_of<FORWARD>(params, turn);
    if (warp < CONSUMERS) {
      consume_tile<T, FORWARD, TMA>(params, tile, warp, at.posts);
    } else {
      for (int index = 0; index < params.plan.token_selections; index += round_selections(params))
        send_round<FORWARD, TMA>(params, tile, index, at);
    }
  }
  if (!TMA) copy_async_commit(), copy_async_wait<0>();
}

template <bool TMA>
Status select_pv(const Plan *plan, const Call *call, bool forward) {
  const SelectParams &p = plan->p;
  const Tensor *matrix = forward ? &p.v : &p.k;
  PvParams params = {{}, *plan};
  const int box[4] = {1, plan->tile_keys, 1, PANEL};
  if (TMA) TRY(make_tensor_map(&params.map, matrix, box, PANEL_ROW_BYTES));
  const int room = call->shared_bytes - (int)sizeof(RingHeader);
  const int stage_bytes = (matrix->shape[3] > PANEL ? 2 : 1) * plan->tile_keys * PANEL_ROW_BYTES;
  params.ring = {(int)min64(room / stage_bytes, MAX_STAGES), stage_bytes, plan->tile_keys};
  // Two tokens of a warp meet each other's KV tiles with weights of zero, and 0 * NaN must not
  // carry one packed sequence into the next.
  params.token_warps = plan->group <= 8 && !given(&p.cu_q) ? 0 : (int)ceil_div(plan->group, 16);
  params.by_token_warps = make_divisor(max64(params.token_warps, 1));
  const int64_t warps = params.token_warps ? (int64_t)plan->slab_tokens * params.token_warps
                                           : ceil_div(plan->slab_tokens, 2);
  const int64_t slabs = min64(plan->chunk_slabs, plan->slabs - plan->chunk * plan->chunk_slabs);
  params.slices = (int)ceil_div(matrix->shape[3], COLUMNS);
  params.slab_tiles = (int)ceil_div(warps, CONSUMERS);
  params.tiles = (int)slabs * params.slab_tiles * params.slices;
  params.vectors = forward ? outputs_are_vectors(&p) : rows_are_vectors(&p.dq);
  // With an odd number of blocks, each alternates between the wide and the narrow slice.
  const int blocks = call->multiprocessors - (params.slices > 1 && call->multiprocessors % 2 == 0);
  const Grid grid = {min64(params.tiles, blocks), PV_THREADS,
                     (int)sizeof(RingHeader) + params.ring.stages * stage_bytes};
  return WITH_HALF_TYPE(
      p.q.dtype,
      WITH_BOOL(FORWARD, forward, launch<select_pv_kernel<T, FORWARD, TMA>>(call, grid, params)));
}

}  // namespace nsa
