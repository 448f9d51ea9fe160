// The pass by token: o = sum over slots of weights x values, or dq = scale * sum of weights x keys.
//
// A block of threads takes *tiles* in turn: 15 warps' rows, and up to 128 columns. A warp's 16 rows
// are heads of one token, or of two in an unpacked batch with groups of at most 8, and its lanes
// stand for their slots. A 16th warp streams the pieces that any of them chose, in rising order,
// through ring.cuh. More slots than lanes take further rounds. Weights go from global memory to
// registers, a pair ahead.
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

// A warp has 32 *places* in each round: slots of its token, or 16 of each of its two.
// This gives the number within the window of a place's pair, and how many places from it on exist.
DEVICE int2 pair_at(const BlendParams &params, const Tile &tile, int warp, int first_slot,
                    int place) {
  const int token = token_of(params, warp, place / 16);
  const int slot = first_slot + (place & (round_slots(params) - 1));
  return make_int2(token * params.plan.slots + slot,
                   token < tile.window.tokens ? params.plan.slots - slot : 0);
}

DEVICE uint32_t piece_of(const Plan &plan, const Tile &tile, int pair) {
  return min((uint32_t)plan.first_keys[(int64_t)tile.number * plan.window_pairs + pair], NO_PIECE);
}

// Lanes c and c + 16 hold the places of consumer c.
template <bool FORWARD, bool TMA>
DEVICE void send_round(const BlendParams &params, const Tile &tile, int first_slot, Producer &at) {
  const int consumer = threadIdx.x % 16;
  const int2 pairs =
      pair_at(params, tile, tile.first_warp + consumer, first_slot, threadIdx.x & 16);
  uint32_t pieces[16];
#pragma unroll
  for (int i = 0; i < 16; i++)
    pieces[i] =
        consumer < CONSUMERS && i < pairs.y ? piece_of(params.plan, tile, pairs.x + i) : NO_PIECE;
  for (uint32_t floor = 0;;) {
    uint32_t least[2] = {NO_PIECE - floor, NO_PIECE - floor};  // those under the floor wrap round
#pragma unroll
    for (int i = 0; i < 16; i++) least[i % 2] = min(least[i % 2], pieces[i] - floor);
    const uint32_t own = min(least[0], least[1]) + floor, piece = __reduce_min_sync(ALL_LANES, own);
    if (piece == NO_PIECE) return;
    const bool wants = __ballot_sync(ALL_LANES, own == piece) & 0x10001U << consumer;
    send_piece<TMA>(params.ring, at, FORWARD ? params.plan.p.v : params.plan.p.k, &params.map,
                    tile.slice, (int)piece, wants);
    floor = piece + 1;
  }
}

// A lane's part of its rows g and g + 8.
struct Rows {
  float sums[COLUMNS / 2], peak[2], total[2];
  int head[2];  // negative for an unused row
};

struct Pair {
  uint32_t piece;
  // Its number in the chunk * 128 + whether it belongs to the second token * 64 + its last key
  uint32_t details;
};

struct Weights {
  uint32_t a[4][4];
  float2 peak[2];
};

DEVICE Pair lane_pair(const BlendParams &params, const Tile &tile, int warp, int first_slot) {
  const Plan &plan = params.plan;
  const int lane = threadIdx.x % 32, second = params.token_warps == 0 && lane >= 16;
  const int2 pair = pair_at(params, tile, warp, first_slot, lane);
  const uint32_t piece = pair.y > 0 ? piece_of(plan, tile, pair.x) : NO_PIECE;
  if (piece == NO_PIECE) return {NO_PIECE, 0};
  const Place place =
      query_place(&plan.p, tile.window.first_token + token_of(params, warp, second));
  const int last_key = min(place.first_key + place.position - (int)piece, MAX_PIECE - 1);
  return {piece, (first_pair(plan, tile.number) + pair.x) * 128 + second * 64 + last_key};
}

// Takes the least of the lanes' pairs.
DEVICE Pair take_pair(Pair &own) {
  const uint32_t piece = __reduce_min_sync(ALL_LANES, own.piece);
  const uint32_t details = __reduce_min_sync(ALL_LANES, own.piece == piece ? own.details : ~0U);
  if (own.details == details) own.piece = NO_PIECE;
  return {piece, details};
}

// The rows of the warp's other token get weights of zero.
template <bool FORWARD>
DEVICE void load_weights(const BlendParams &params, const Rows &rows, Pair pair, Weights &weights) {
  const Plan &plan = params.plan;
  const uint32_t number = pair.details / 128;
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const bool owned = (params.token_warps != 0) | ((int)(pair.details / 64 % 2) == r);
    const bool used = (pair.piece != NO_PIECE) & owned & (rows.head[r] >= 0);
    const uint2 *from = lane_weights(plan, weight_place(plan, number, rows.head[r]));
#pragma unroll
    for (int step = 0; step < 4; step++, from += 4 * plan.group) {
      uint2 two = make_uint2(0, 0);
      if (used & (16 * step < plan.piece)) two = __ldcs(from);
      weights.a[step][r] = two.x, weights.a[step][r + 2] = two.y;
    }
    weights.peak[r] = make_float2(LOWEST_PEAK, 0);
    if (FORWARD && used)
      weights.peak[r] = __ldcs((const float2 *)plan.peaks + (number * plan.group + rows.head[r]));
  }
}

// Raises the rows' peaks to cover a pair, and gives the factors that scale its weights.
template <typename T>
DEVICE void join_softmax(Rows &rows, const float2 *pair, uint32_t *factors) {
  if (__any_sync(ALL_LANES, fmaxf(pair[0].x - rows.peak[0], pair[1].x - rows.peak[1]) > MAX_LAG)) {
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

template <typename T, bool FORWARD, bool TMA>
DEVICE void receive_round(const BlendParams &params, const Tile &tile, int consumer, int first_slot,
                          uint32_t &posts, Rows &rows) {
  Pair own = lane_pair(params, tile, tile.first_warp + consumer, first_slot), next = take_pair(own);
  Weights weights;
  load_weights<FORWARD>(params, rows, next, weights);
  while (next.piece != NO_PIECE) {
    const uint32_t piece = next.piece;
    int stage = -1;
    do {
      const int last_key = next.details % 64;
      next = take_pair(own);
      // Multiplying by 1 puts the words in operand order once, where moves would be repeated.
      uint32_t a[4][4], factors[2] = {pack_pair<T>(1, 1), pack_pair<T>(1, 1)};
      if (FORWARD) join_softmax<T>(rows, weights.peak, factors);
#pragma unroll
      for (int i = 0; i < 16; i++)
        a[i / 4][i % 4] = multiply_pairs<T>(weights.a[i / 4][i % 4], factors[i % 2]);
      load_weights<FORWARD>(params, rows, next, weights);
      if (stage < 0) stage = receive_piece<TMA>(consumer, posts);
      const uint32_t address = stage_address(params.ring, stage);
      if (tile.slice.width > PANEL) {
        add_piece<T, 2>(rows.sums, a, address, params.ring.piece, last_key);
      } else {
        add_piece<T, 1>(rows.sums, a, address, params.ring.piece, last_key);
      }
    } while (next.piece == piece);
    release_stage<TMA>(stage);
  }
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
    if (rows.head[r] < 0) continue;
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

template <typename T, bool FORWARD, bool TMA>
DEVICE void consume_tile(const BlendParams &params, const Tile &tile, int consumer,
                         uint32_t &posts) {
  const Plan &plan = params.plan;
  const int warp = tile.first_warp + consumer;
  Rows rows = {};
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const int token = token_of(params, warp, r);
    rows.head[r] = head_of(params, warp, r), rows.peak[r] = LOWEST_PEAK;
    const int *first_keys = plan.first_keys + (int64_t)tile.number * plan.window_pairs;
    const bool used = token < tile.window.tokens && rows.head[r] < plan.group &&
                      (!FORWARD || first_keys[token * plan.slots] != DENSE_ROW);
    if (!used) rows.head[r] = -1;
  }
  for (int slot = 0; slot < plan.slots; slot += round_slots(params))
    receive_round<T, FORWARD, TMA>(params, tile, consumer, slot, posts, rows);
  write_rows<T, FORWARD>(params, tile, warp, rows);
}

template <typename T, bool FORWARD, bool TMA>
static __global__ void __launch_bounds__(BLEND_THREADS)
    blend(const __grid_constant__ BlendParams params) {
  if (!params.plan.queues[params.plan.chunk].has_sparse_rows) return;
  open_ring<TMA>();
  const int warp = uniform_warp_index();
  Producer at = {};
  for (int turn = blockIdx.x; turn < params.tiles; turn += gridDim.x) {
    const Tile tile = tile_of<FORWARD>(params, turn);
    if (warp < CONSUMERS) {
      consume_tile<T, FORWARD, TMA>(params, tile, warp, at.posts);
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
  // Two tokens of a warp meet each other's pieces with weights of zero, and 0 * NaN must not carry
  // one packed sequence into the next.
  params.token_warps = plan->group <= 8 && !given(&p.cu_q) ? 0 : (int)ceil_div(plan->group, 16);
  params.by_token_warps = make_divisor(max64(params.token_warps, 1));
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
  return WITH_HALF_TYPE(p.q.dtype, forward ? launch<blend<T, true, TMA>>(call, grid, params)
                                           : launch<blend<T, false, TMA>>(call, grid, params));
}
