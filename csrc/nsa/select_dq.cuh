// Backward, second pass: dq = scale * the sum over a token's selections of dS k.
//
// A block of threads takes *token tiles* in turn: 15 warps' rows, and up to 128 columns. A warp's
// 16 rows are heads of one token, or of two in an unpacked batch with groups of at most 8, and each
// lane keeps one of their selections. A 16th warp streams the KV tiles that any warp chose, in
// rising order, through select_dq_pipeline.cuh. More selections than lanes take further rounds. dS
// goes straight from global memory to registers, one selection ahead.
#pragma once

#include "core/specialists.h"
#include "cuda/epilogue.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/pair.cuh"
#include "nsa/head_rows.cuh"
#include "nsa/select_dq_pipeline.cuh"
#include "nsa/work_queue.cuh"

namespace nsa {

constexpr int DQ_THREADS = 32 * (CONSUMERS + 1), COLUMNS = 2 * PANEL;

struct DqParams {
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

template <int RANKS>
DEVICE TokenTile tile_of(const DqParams &params, int turn) {
  const Plan &plan = params.plan;
  const int tile = (params.tiles - 1 - turn) / params.slices;  // late tokens have more KV tiles
  const int number = plan.chunk * plan.chunk_slabs + tile / params.slab_tiles;
  const int column = turn % params.slices * COLUMNS;
  const QuerySlab slab = slab_of(&plan, number);
  const int width = (int)plan.p.k.shape[3] - column;
  return {number, slab, tile % params.slab_tiles * CONSUMERS * RANKS,
          Slice{slab.batch, slab.head, column, width}};
}

// The token, within the slab, of a warp's upper or lower 8 rows.
DEVICE int token_of(const DqParams &params, int warp, int half) {
  return params.token_warps ? divide(warp, params.by_token_warps) : 2 * warp + half;
}

// The head, within the group, of this lane's row in that half.
DEVICE int head_of(const DqParams &params, int warp, int half) {
  const int g = threadIdx.x % 32 / 4;
  if (params.token_warps == 0) return g;
  return (warp - token_of(params, warp, 0) * params.token_warps) * 16 + 8 * half + g;
}

DEVICE int round_selections(const DqParams &params) { return params.token_warps ? 32 : 16; }

// In a round, a warp's lanes keep 32 selections of its token, or 16 of each of its two. This
// gives the number within the slab of a lane's selection, and how many from it on exist.
DEVICE int2 selection_at(const DqParams &params, const TokenTile &tile, int warp, int first_index,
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

// Calls send(kv_tile, wanting) once for each KV tile of a round. Lanes c and c + 16 hold the
// selections of consumer c, or in a pair those of each block's.
template <int RANKS, typename Send>
DEVICE void send_round(const DqParams &params, const TokenTile &tile, int first_index, Send send) {
  const int consumer = threadIdx.x % 16, upper = threadIdx.x % 32 / 16;
  const int warp = tile.first_warp + consumer + (RANKS - 1) * upper * CONSUMERS;
  const int2 selections = selection_at(params, tile, warp, first_index, RANKS > 1 ? 0 : 16 * upper);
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
    const uint32_t wanting = __ballot_sync(ALL_LANES, own == kv_tile);
    send((int)kv_tile, RANKS > 1 ? wanting : wanting | wanting >> 16);
    floor = kv_tile + 1;
  }
}

// A lane's part of its rows g and g + 8.
struct OutputRows {
  float sums[COLUMNS / 2];
  int head[2];  // negative for an unused row
};

struct Selection {
  uint32_t first_key;  // of its KV tile
  // Its number in the chunk * 128 + whether it belongs to the second token * 64 + its last key
  uint32_t details;
};

struct Weights {
  uint32_t a[4][4];
};

DEVICE Selection lane_selection(const DqParams &params, const TokenTile &tile, int warp,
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
DEVICE void load_weights(const DqParams &params, const OutputRows &rows, Selection selection,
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

template <typename T, bool TMA, int RANKS>
DEVICE void receive_round(const DqParams &params, const TokenTile &tile, int consumer,
                          int first_index, uint32_t &posts, OutputRows &rows) {
  Selection own = lane_selection(params, tile, tile.first_warp + consumer, first_index),
            next = take_selection(own);
  Weights weights;
  load_weights(params, rows, next, weights);
  while (next.first_key != NO_KV_TILE) {
    const uint32_t kv_tile = next.first_key;
    int stage = -1;
    do {
      const int last_key = next.details % 64;
      next = take_selection(own);
      // Multiplying by 1 puts the words into operand order once, not for each mma.
      uint32_t a[4][4];
#pragma unroll
      for (int i = 0; i < 16; i++)
        a[i / 4][i % 4] = multiply_pairs<T>(weights.a[i / 4][i % 4], pack_pair<T>(1, 1));
      load_weights(params, rows, next, weights);
      if (stage < 0) stage = receive_kv_tile<TMA>(consumer, posts);
      const uint32_t address = stage_address(params.ring, stage);
      if (tile.slice.width > PANEL) {
        add_kv_tile<T, 2>(rows.sums, a, address, params.ring.tile_keys, last_key);
      } else {
        add_kv_tile<T, 1>(rows.sums, a, address, params.ring.tile_keys, last_key);
      }
    } while (next.first_key == kv_tile);
    release_stage<TMA, RANKS>(stage);
  }
}

template <typename T>
DEVICE void write_rows(const DqParams &params, const TokenTile &tile, int warp,
                       const OutputRows &rows) {
  constexpr int COUNT = COLUMNS / QUAD_COLUMNS;
  const SelectParams &p = params.plan.p;
  uint4 out[2][COUNT];
#pragma unroll
  for (int r = 0; r < 2; r++) round_quad_row<T, COUNT>(rows.sums + 2 * r, (float)p.scale, out[r]);
#pragma unroll
  for (int r = 0; r < 2; r++) {
    if (rows.head[r] < 0) continue;
    const HeadRow row = {tile.slab.batch, tile.slab.first_token + token_of(params, warp, r),
                         tile.slab.head * params.plan.group + rows.head[r]};
    store_quad_row<COUNT>(p.dq, offset_of(p.dq, row), tile.slice.first_column, params.vectors,
                          out[r]);
  }
}

DEVICE OutputRows begin_rows(const DqParams &params, const TokenTile &tile, int warp) {
  const Plan &plan = params.plan;
  OutputRows rows = {};
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const int token = token_of(params, warp, r);
    rows.head[r] = head_of(params, warp, r);
    const bool used = token < tile.slab.tokens && rows.head[r] < plan.group;
    if (!used) rows.head[r] = -1;
  }
  return rows;
}

template <typename T, bool TMA, int RANKS>
static __global__ void __launch_bounds__(DQ_THREADS)
    select_dq_kernel(const __grid_constant__ DqParams params) {
  const Plan &plan = params.plan;
  open_ring<TMA, RANKS>();
  const int warp = uniform_warp_index();
  Producer at = {};
  for (int turn = blockIdx.x / RANKS; turn < params.tiles; turn += gridDim.x / RANKS) {
    TokenTile tile = tile_of<RANKS>(params, turn);
    if (warp < CONSUMERS) {
      tile.first_warp += blockIdx.x % RANKS * CONSUMERS;
      OutputRows rows = begin_rows(params, tile, tile.first_warp + warp);
      for (int index = 0; index < plan.token_selections; index += round_selections(params))
        receive_round<T, TMA, RANKS>(params, tile, warp, index, at.posts, rows);
      write_rows<T>(params, tile, tile.first_warp + warp, rows);
      continue;
    }
    for (int index = 0; index < plan.token_selections; index += round_selections(params)) {
      send_round<RANKS>(params, tile, index, [&](int kv_tile, uint32_t wanting) {
        send_kv_tile<TMA, RANKS>(params.ring, at, plan.p.k, &params.map, tile.slice, kv_tile,
                                 wanting);
      });
    }
  }
  if (!TMA) copy_async_commit(), copy_async_wait<0>();
  if constexpr (RANKS > 1) cluster_sync();
}

// Two tokens of a warp meet each other's KV tiles with weights of zero, and 0 * NaN must not carry
// one packed sequence into the next.
static inline int warps_per_token(const Plan *plan) {
  return plan->group <= 8 && !given(&plan->p.cu_q) ? 0 : (int)ceil_div(plan->group, 16);
}

static inline void divide_tokens(DqParams *params, int64_t width, int ranks) {
  const Plan *plan = &params->plan;
  params->token_warps = warps_per_token(plan);
  params->by_token_warps = make_divisor(max64(params->token_warps, 1));
  const int64_t warps = params->token_warps ? (int64_t)plan->slab_tokens * params->token_warps
                                            : ceil_div(plan->slab_tokens, 2);
  const int64_t slabs = min64(plan->chunk_slabs, plan->slabs - plan->chunk * plan->chunk_slabs);
  params->slices = (int)ceil_div(width, COLUMNS);
  params->slab_tiles = (int)ceil_div(warps, CONSUMERS * ranks);
  params->tiles = (int)slabs * params->slab_tiles * params->slices;
}

template <bool TMA, int RANKS>
static Status launch_dq(const Plan *plan, const Call *call) {
  const SelectParams &p = plan->p;
  const Tensor *matrix = &p.k;
  DqParams params = {{}, *plan};
  const int box[4] = {1, plan->tile_keys / RANKS, 1, PANEL};
  if (TMA) TRY(make_tensor_map(&params.map, matrix, box, PANEL_ROW_BYTES));
  const int room = (TMA ? call->shared_bytes : 99 * 1024) - (int)sizeof(RingHeader);
  const int stage_bytes = (matrix->shape[3] > PANEL ? 2 : 1) * plan->tile_keys * PANEL_ROW_BYTES;
  params.ring = {(int)min64(room / stage_bytes, MAX_STAGES), stage_bytes, plan->tile_keys};
  divide_tokens(&params, matrix->shape[3], RANKS);
  params.vectors = rows_are_vectors(&p.dq);
  // With an odd number of clusters, each alternates between the wide and the narrow slice.
  const int most = call->multiprocessors / RANKS,
            clusters = most - (params.slices > 1 && most % 2 == 0);
  const Grid grid = {min64(params.tiles, clusters) * RANKS, DQ_THREADS,
                     (int)sizeof(RingHeader) + params.ring.stages * stage_bytes, RANKS};
  return WITH_HALF_TYPE(p.q.dtype, launch<select_dq_kernel<T, TMA, RANKS>>(call, grid, params));
}

// A pair halves the loads only if its tokens choose among few KV tiles.
constexpr int MAX_PAIRED_KV_TILES = 512;

template <bool TMA>
Status select_dq(const Plan *plan, const Call *call) {
  if constexpr (TMA) {
    if (has_feature(call, FEATURE_CLUSTERS) && call->multiprocessors > 1 &&
        warps_per_token(plan) > 0 && plan->token_selections <= 16 &&
        use_specialist(PAIRED_SELECTION, plan->kv_tiles <= MAX_PAIRED_KV_TILES))
      return launch_dq<TMA, 2>(plan, call);
  }
  return launch_dq<TMA, 1>(plan, call);
}

}  // namespace nsa
