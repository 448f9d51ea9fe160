// The pass by token: o = sum over slots of weights x values, or dq = scale * sum of weights x keys.
//
// A block of threads takes *tiles* in turn: 15 warps' rows, and up to 128 columns. A warp's 16 rows
// are heads of one token, or of two when a group has at most 8, and its lanes stand for their
// slots. A 16th warp streams the pieces that any of them chose, in rising order, through ring.cuh.
// More slots than lanes take further rounds. Weights go from global memory to registers, a pair
// ahead.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/ptx/pair.cuh"
#include "nsa/items.cuh"
#include "nsa/ring.cuh"
#include "nsa/runs.cuh"

constexpr int BLEND_THREADS = 32 * (CONSUMERS + 1), COLUMNS = 2 * PANEL;

struct BlendParams {
  TensorMap map;
  Plan plan;
  RingShape ring;
  int token_warps;  // or 0 for two tokens per warp
  Divisor by_token_warps;
  int slices, window_tiles, tiles;
  bool vectors;
};

struct Tile {
  int number;  // of its window
  Window window;
  int first_warp;  // among the window's
  Slice slice;
};

template <bool FORWARD>
DEVICE Tile tile_of(const BlendParams &params, int turn) {
  const Plan &plan = params.plan;
  const int tile = (params.tiles - 1 - turn) / params.slices;  // late tokens have more pieces
  const int number = plan.chunk * plan.chunk_windows + tile / params.window_tiles;
  const int column = turn % params.slices * COLUMNS;
  const Window window = window_of(&plan, number);
  const int width = (int)(FORWARD ? plan.p.v : plan.p.k).shape[3] - column;
  return {number, window, tile % params.window_tiles * CONSUMERS,
          Slice{window.batch, window.head, column, width}};
}

// The token, within the window, of a warp's upper or lower 8 rows.
DEVICE int token_of(const BlendParams &params, int warp, int half) {
  return params.token_warps ? divide(warp, params.by_token_warps) : 2 * warp + half;
}

// The head, within the group, of this lane's row in that half.
DEVICE int head_of(const BlendParams &params, int warp, int half) {
  const int g = threadIdx.x % 32 / 4;
  if (params.token_warps == 0) return g;
  return (warp - token_of(params, warp, 0) * params.token_warps) * 16 + 8 * half + g;
}

DEVICE int round_slots(const BlendParams &params) { return params.token_warps ? 32 : 16; }

// The first row of the piece in this lane's slot.
DEVICE uint32_t lane_piece(const BlendParams &params, const Tile &tile, int warp, int first_slot) {
  const Plan &plan = params.plan;
  const int token = token_of(params, warp, threadIdx.x % 32 / 16);
  const int slot = first_slot + (threadIdx.x & (round_slots(params) - 1));
  if (token >= tile.window.tokens || slot >= plan.slots) return NO_PIECE;
  const int *rows = plan.first_keys + (int64_t)tile.number * plan.window_pairs;
  return min((uint32_t)rows[token * plan.slots + slot], NO_PIECE);
}

// The warp's least piece from `floor` on.
DEVICE uint32_t least_from(const uint32_t (&pieces)[CONSUMERS], uint32_t floor) {
  uint32_t least = NO_PIECE - floor;
#pragma unroll
  for (int i = 0; i < CONSUMERS; i++) least = min(least, pieces[i] - floor);
  return floor + __reduce_min_sync(ALL_LANES, least);
}

template <bool FORWARD, bool TMA>
DEVICE void send_round(const BlendParams &params, const Tile &tile, int first_slot,
                       RingCursor &at) {
  uint32_t pieces[CONSUMERS];
#pragma unroll
  for (int i = 0; i < CONSUMERS; i++)
    pieces[i] = lane_piece(params, tile, tile.first_warp + i, first_slot);
  uint32_t next = least_from(pieces, 0);
  do {
    const uint32_t piece = next;
    if (piece != NO_PIECE) next = least_from(pieces, piece + 1);
    send_piece<TMA>(params.ring, at, FORWARD ? params.plan.p.v : params.plan.p.k, &params.map,
                    tile.slice, piece, next == NO_PIECE);
  } while (next != NO_PIECE);
}

// A lane's part of its rows g and g + 8.
struct Rows {
  float sums[COLUMNS / 2], peak[2], total[2];
  uint32_t pair[2];  // the first of the token's round, in the chunk; NO_ROW for an unused row
  int head[2];
};

// A warp's next pair.
struct Pair {
  uint32_t piece;
  int lane;  // that stands for its slot
};

struct Weights {
  uint32_t a[4][4];
  float2 peak[2];
};

// Takes the least of the lanes' pieces.
DEVICE Pair take_pair(uint32_t &own_piece) {
  const uint32_t piece = __reduce_min_sync(ALL_LANES, own_piece);
  const int lane = (int)__reduce_min_sync(ALL_LANES, own_piece == piece ? threadIdx.x % 32 : 32);
  if ((int)threadIdx.x % 32 == lane) own_piece = NO_PIECE;
  return {piece, lane};
}

// The number of the pair for half r of the rows, or NO_ROW if it belongs to the warp's other token.
DEVICE uint32_t pair_number(const BlendParams &params, const Rows &rows, Pair pair, int r) {
  const bool used = (pair.piece != NO_PIECE) & (rows.pair[r] != NO_ROW) &
                    ((params.token_warps != 0) | (pair.lane / 16 == r));
  return used ? rows.pair[r] + (pair.lane & (round_slots(params) - 1)) : NO_ROW;
}

// The four lanes of a row take its four steps.
template <bool FORWARD>
DEVICE void prefetch_weights(const BlendParams &params, const Rows &rows, Pair pair) {
  const Plan &plan = params.plan;
  const int step = threadIdx.x % 4;
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const uint32_t number = pair_number(params, rows, pair, r);
    if (number == NO_ROW) continue;
    if (16 * step < plan.piece)
      prefetch_l2(lane_weights(plan, weight_place(plan, number, rows.head[r]) + step * plan.group));
    if (FORWARD) prefetch_l2((const float2 *)plan.peaks + (number * plan.group + rows.head[r]));
  }
}

template <bool FORWARD>
DEVICE void load_weights(const BlendParams &params, const Rows &rows, Pair pair, Weights &weights) {
  const Plan &plan = params.plan;
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const uint32_t number = pair_number(params, rows, pair, r);
    const uint2 *from = lane_weights(plan, weight_place(plan, number, rows.head[r]));
#pragma unroll
    for (int step = 0; step < 4; step++, from += 4 * plan.group) {
      uint2 two = make_uint2(0, 0);
      if ((number != NO_ROW) & (16 * step < plan.piece)) two = __ldcs(from);
      weights.a[step][r] = two.x, weights.a[step][r + 2] = two.y;
    }
    weights.peak[r] = make_float2(LOWEST_PEAK, 0);
    if (FORWARD && number != NO_ROW)
      weights.peak[r] = __ldcs((const float2 *)plan.peaks + (number * plan.group + rows.head[r]));
  }
}

// Raises the rows' peaks to cover a pair, and gives the powers of two that scale its weights.
template <typename T>
DEVICE void join_softmax(Rows &rows, const float2 *pair, uint32_t *factors) {
  if (__any_sync(ALL_LANES, pair[0].x > rows.peak[0] || pair[1].x > rows.peak[1])) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const float peak = fmaxf(rows.peak[r], pair[r].x), decay = fast_exp2(rows.peak[r] - peak);
      rows.peak[r] = peak, rows.total[r] *= decay;
#pragma unroll
      for (int i = 0; i < COLUMNS / 4; i++) rows.sums[i / 2 * 4 + 2 * r + i % 2] *= decay;
    }
  }
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const float factor = fast_exp2(pair[r].x - rows.peak[r]);
    rows.total[r] += factor * pair[r].y;
    factors[r] = pack_pair<T>(factor, factor);
  }
}

// sums += a x the stage. Keys past `last_key` have no weight, and read that key's row instead.
template <typename T, int PANELS, int STEPS>
DEVICE void add_steps(float *sums, const uint32_t (*a)[4], uint32_t stage, int piece, int first_key,
                      int last_key) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int step = 0; step < STEPS; step++) {
    const uint32_t row =
        stage + swizzled(min(first_key + 16 * step + lane % 16, last_key), lane / 16);
#pragma unroll
    for (int n = 0; n < 4 * PANELS; n++) {
      uint32_t b[4];
      load_matrices<true>(b, (row ^ n % 4 * 32) + n / 4 * piece * PANEL_ROW_BYTES);
      mma<T>(sums + 8 * n, a[step], b[0], b[1]);
      mma<T>(sums + 8 * n + 4, a[step], b[2], b[3]);
    }
  }
}

// The common shapes run without a branch, so that loads from shared memory can lead the products.
template <typename T, int PANELS>
DEVICE void add_piece(float *sums, const uint32_t (*a)[4], uint32_t stage, int piece,
                      int last_key) {
  if (piece == MAX_PIECE) return add_steps<T, PANELS, 4>(sums, a, stage, MAX_PIECE, 0, last_key);
  add_steps<T, PANELS, 1>(sums, a, stage, piece, 0, last_key);
  if (piece == 32) add_steps<T, PANELS, 1>(sums, a + 1, stage, 32, 16, last_key);
}

template <typename T, bool FORWARD, bool TMA, bool EARLY = false>
DEVICE void receive_round(const BlendParams &params, const Tile &tile, int warp, int first_slot,
                          RingCursor &at, Rows &rows) {
  const int token = tile.window.first_token + token_of(params, warp, threadIdx.x % 32 / 16);
  uint32_t own_piece = lane_piece(params, tile, warp, first_slot), tag;
  const Place place = own_piece == NO_PIECE ? Place{} : query_place(&params.plan.p, token);
 const int last_key = place.first_key + place.position;
  const bool wide = tile.slice.width > PANEL;
  Pair pair = take_pair(own_piece);
  Weights weights;
  load_weights<FORWARD>(params, rows, pair, weights);
  do {
    tag = receive_tag<TMA>(at);
    while (pair.piece == (tag & NO_PIECE) && pair.piece != NO_PIECE) {
      const int last = __shfl_sync(ALL_LANES, last_key, pair.lane) - (int)pair.piece;
      pair = take_pair(own_piece);
      if (params.plan.tune & 4) prefetch_weights<FORWARD>(params, rows, pair);
      // Multiplying by 1 puts the words in operand order once, where moves would be repeated.
 uint32_t a[4][4], factors[2] = {pack_pair<T>(1, 1), pack_pair<T>(1, 1)};
      if (FORWARD) join_softmax<T>(rows, weights.peak, factors);
#pragma unroll
      for (int i = 0; i < 16; i++) a[i / 4][i % 4] = multiply_pairs<T>(weights.a[i / 4][i % 4], factors[i % 2]);
      if (EARLY) load_weights<FORWARD>(params, rows, pair, weights);
      const uint32_t stage = stage_address(params.ring, at);
      if (wide) {
        add_piece<T, 2>(rows.sums, a, stage, params.ring.piece, last);
      } else {
        add_piece<T, 1>(rows.sums, a, stage, params.ring.piece, last);
      }
      if (!EARLY) load_weights<FORWARD>(params, rows, pair, weights);
    }
    release_stage(params.ring, at);
  } while (!(tag & LAST_TAG));
#pragma unroll
  for (int r = 0; r < 2; r++) rows.pair[r] += rows.pair[r] == NO_ROW ? 0 : round_slots(params);
}

template <typename T, bool FORWARD>
DEVICE void write_rows(const BlendParams &params, const Tile &tile, int warp, const Rows &rows) {
  constexpr int RUNS = COLUMNS / RUN_STEP;
  const SelectParams &p = params.plan.p;
  uint4 runs[2][RUNS];
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const float factor = !FORWARD ? (float)p.scale : rows.total[r] == 0 ? 0 : 1 / rows.total[r];
    gather_runs<T, RUNS>(rows.sums + 2 * r, factor, runs[r]);
  }
#pragma unroll
  for (int r = 0; r < 2; r++) {
    if (rows.pair[r] == NO_ROW) continue;
    const HeadRow row = {tile.window.batch, tile.window.first_token + token_of(params, warp, r),
                         tile.window.head * params.plan.group + rows.head[r]};
    const int column = tile.slice.first_column;
    if constexpr (FORWARD) {
      write_output<T, RUNS>(p, row, column, params.vectors, rows.peak[r], rows.total[r], runs[r]);
    } else {
      store_runs<RUNS>(p.dq, row, column, params.vectors, runs[r]);
    }
  }
}

template <typename T, bool FORWARD, bool TMA, bool EARLY = false>
DEVICE void consume_tile(const BlendParams &params, const Tile &tile, int warp, RingCursor &at) {
 const Plan &plan = params.plan;
  Rows rows = {};
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const int token = token_of(params, warp, r);
    rows.head[r] = head_of(params, warp, r), rows.peak[r] = LOWEST_PEAK;
    const int *first_keys = plan.first_keys + (int64_t)tile.number * plan.window_pairs;
    const bool used = token < tile.window.tokens && rows.head[r] < plan.group &&
                      (!FORWARD || first_keys[token * plan.slots] != DENSE_ROW);
    rows.pair[r] = used ? first_pair(plan, tile.number) + token * plan.slots : NO_ROW;
  }
  for (int slot = 0; slot < plan.slots; slot += round_slots(params))
    receive_round<T, FORWARD, TMA, EARLY>(params, tile, warp, slot, at, rows);
  write_rows<T, FORWARD>(params, tile, warp, rows);
}

template <typename T, bool FORWARD, bool TMA, bool EARLY = false>
static __global__ void __launch_bounds__(BLEND_THREADS)
    blend(const __grid_constant__ BlendParams params) {
  open_ring<TMA>();
  const int warp = __shfl_sync(ALL_LANES, (int)threadIdx.x / 32, 0);  // known to be uniform
 RingCursor at = {};
  for (int turn = blockIdx.x; turn < params.tiles; turn += gridDim.x) {
    const Tile tile = tile_of<FORWARD>(params, turn);
    if (warp < CONSUMERS) {
      consume_tile<T, FORWARD, TMA, EARLY>(params, tile, tile.first_warp + warp, at);
    } else {
      for (int slot = 0; slot < params.plan.slots; slot += round_slots(params))
        send_round<FORWARD, TMA>(params, tile, slot, at);
    }
  }
  if (!TMA) copy_async_commit(), copy_async_wait<0>();
}

template <bool TMA>
static Status launch_blend(const Plan *plan, const Call *call, bool forward) {
  const SelectParams &p = plan->p;
  const Tensor *matrix = forward ? &p.v : &p.k;
  BlendParams params = {{}, *plan};
  const int box[4] = {1, plan->piece, 1, PANEL};
  if (TMA) TRY(make_tensor_map(&params.map, matrix, box, PANEL_ROW_BYTES));
  const int room = (TMA ? call->shared_bytes : 99 * 1024) - (int)sizeof(RingHeader);
  const int stage_bytes = (matrix->shape[3] > PANEL ? 2 : 1) * plan->piece * PANEL_ROW_BYTES;
  params.ring = {(int)min64(room / stage_bytes, MOST_STAGES), stage_bytes, plan->piece};
  params.token_warps = plan->group <= 8 ? 0 : (int)ceil_div(plan->group, 16);
  params.by_token_warps = divisor((int)max64(params.token_warps, 1));
  const int64_t warps = params.token_warps ? (int64_t)plan->window_tokens * params.token_warps
                                           : ceil_div(plan->window_tokens, 2);
  const int64_t windows =
      min64(plan->chunk_windows, plan->windows - plan->chunk * plan->chunk_windows);
  params.slices = (int)ceil_div(matrix->shape[3], COLUMNS);
  params.window_tiles = (int)ceil_div(warps, CONSUMERS);
  params.tiles = (int)windows * params.window_tiles * params.slices;
  params.vectors = forward ? outputs_are_vectors(&p) : rows_are_vectors(&p.dq);
  // A block alternates between wide and narrow slices only if the blocks' number is odd.
  const int blocks = call->multiprocessors - (params.slices > 1 && call->multiprocessors % 2 == 0);
  const Grid grid = {min64(params.tiles, blocks), BLEND_THREADS,
                     (int)sizeof(RingHeader) + params.ring.stages * stage_bytes};
  if (TMA && plan->tune & 1)
    return forward ? launch<blend<bf16, true, TMA, TMA>>(call, grid, params)
                   : launch<blend<bf16, false, TMA, TMA>>(call, grid, params);
  return WITH_HALF_TYPE(p.q.dtype, forward ? launch<blend<T, true, TMA>>(call, grid, params)
                                           : launch<blend<T, false, TMA>>(call, grid, params));
}
