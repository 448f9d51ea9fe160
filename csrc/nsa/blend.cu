// The pass by token: o = sum over slots of weights x values, or dq = scale * sum of weights x keys.
//
// A block has 16 warps and up to 128 columns. A warp's 16 rows are heads of one token, or of two
// when a group has at most 8. The block lists the pieces that any of its tokens chose, in order,
// and streams them through a ring of three phases; in each phase a warp multiplies only its own
// pieces. Weights go straight from global memory to registers, a pair ahead.
#include "cuda/launch.cuh"
#include "cuda/ptx/pair.cuh"
#include "nsa/items.cuh"
#include "nsa/runs.cuh"
#include "nsa/scan.cuh"

constexpr int WARPS = 16, THREADS = 32 * WARPS, PHASES = 3, COLUMNS = 2 * PANEL;
constexpr int SLAB_ROWS = 64, PANEL_BYTES = SLAB_ROWS * PANEL_ROW_BYTES;
constexpr int MARKED_PIECES = 32 * THREADS;  // a word of marks per thread
constexpr int SM80_SHARED_BYTES = 99 * 1024;
constexpr unsigned NO_PAIR = ~0U;

struct BlendParams {
  Plan plan;
  int head_tiles;  // warps per token, or 0 for two tokens per warp
  int window_blocks, slices;
  int slabs, slab_bytes;  // of a phase
  bool vectors;
};

// The ring follows it.
struct __align__(1024) Listing {
  uint32_t marks[THREADS];
  int ranks[THREADS];    // of each word's first mark
  int2 pieces[THREADS];  // first key and count
  int sums[WARPS];
};

// What a lane knows of its rows g and g + 8.
struct Rows {
  int token[2], head[2];  // within the window and the group; the token is -1 for an unused row
  float sums[COLUMNS / 2], peak[2], total[2];
};

// One pair's weights as four fragments, with their peaks and sums.
struct Weights {
  uint32_t place[2];
  uint32_t a[4][4];
  float2 peak[2];
};

// The token and head of one of the 16 rows of a warp.
DEVICE int2 row_of_warp(const BlendParams &params, int unit, int row) {
  if (params.head_tiles == 0) return make_int2(2 * unit + row / 8, row % 8);
  if (params.head_tiles == 1) return make_int2(unit, row);
  return make_int2(unit / params.head_tiles, unit % params.head_tiles * 16 + row);
}

// Lists the marked pieces and returns their number. `mark` is this thread's piece less `base`, or
// negative, and `rank` receives its place in the list.
DEVICE int list_pieces(const Plan &plan, Listing &listing, int base, int mark, int *rank) {
  listing.marks[threadIdx.x] = 0;
  __syncthreads();
  const uint32_t bit = 1U << (mark & 31);
  const bool first = mark >= 0 && !(atomicOr(&listing.marks[mark / 32], bit) & bit);
  __syncthreads();
  int count;
  listing.ranks[threadIdx.x] =
      block_exclusive_sum((int)__popc(listing.marks[threadIdx.x]), listing.sums, &count);
  __syncthreads();
  if (mark >= 0) *rank = listing.ranks[mark / 32] + __popc(listing.marks[mark / 32] & (bit - 1));
  if (first) {
    const KeyTile keys = key_tile(&plan.p, plan.piece, base + mark);
    listing.pieces[*rank] = make_int2(keys.first, keys.count);
  }
  __syncthreads();
  return count;
}

struct Source {
  const uint16_t *start;  // of this head's slice of columns
  int64_t stride;
  int width;
};

DEVICE void copy_phase(const BlendParams &params, const Listing &listing, Source source, int count,
                       int phase, uint32_t ring) {
  const Plan &plan = params.plan;
  const int row = threadIdx.x / 8;
  uint32_t slab = ring + phase % PHASES * params.slabs * params.slab_bytes;
  for (int i = 0; i < params.slabs; i++, slab += params.slab_bytes) {
    const int rank = ((phase * params.slabs + i) * SLAB_ROWS + row) >> plan.piece_log2;
    if (rank >= count) break;
    const int2 piece = listing.pieces[rank];
    const int key = row & (plan.piece - 1), width = key < piece.y ? source.width : 0;
    const uint16_t *from = source.start + (key < piece.y ? piece.x + key : 0) * source.stride;
    if (source.width > PANEL) {
      copy_row<SLAB_ROWS, COLUMNS>(slab, row, from, width);
    } else {
      copy_row<SLAB_ROWS, PANEL>(slab, row, from, width);
    }
  }
  copy_async_commit();
}

// Lanes hold `turn` = rank * 32 + lane for their pairs. Takes the warp's next.
DEVICE unsigned take_turn(unsigned &turn) {
  const unsigned next = __reduce_min_sync(ALL_LANES, turn);
  if (turn == next) turn = NO_PAIR;
  return next;
}

// Points `weights` at the pair of `turn`. The rows of a warp's other token get zeros.
template <bool FORWARD>
DEVICE void aim_at_pair(const BlendParams &params, const Rows &rows, uint32_t first_pair,
                        unsigned turn, Weights &weights) {
  const Plan &plan = params.plan;
  const int lane = turn % 32, slot = params.head_tiles ? lane : lane % 16;
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const bool used =
        turn != NO_PAIR && rows.token[r] >= 0 && (params.head_tiles || lane / 16 == r);
    const uint32_t pair = first_pair + rows.token[r] * plan.slots + slot;
    weights.place[r] = used ? weight_place(plan, pair, rows.head[r]) : NO_ROW;
    if (!FORWARD) continue;
    weights.peak[r] = used ? __ldcs((const float2 *)plan.peaks + (pair * plan.group + rows.head[r]))
                           : make_float2(LOWEST_PEAK, 0);
  }
}

DEVICE void load_step(const Plan &plan, Weights &weights, int step) {
#pragma unroll
  for (int r = 0; r < 2; r++) {
    uint2 two = make_uint2(0, 0);
    if (weights.place[r] != NO_ROW)
      two = __ldcs(lane_weights(plan, weights.place[r] + step * plan.group));
    weights.a[step][r] = two.x, weights.a[step][r + 2] = two.y;
  }
}

// Asks L2 for the weights of this lane's pair once it is among the warp's next two.
DEVICE void prefetch_pair(const BlendParams &params, int unit, uint32_t first_pair, unsigned turn) {
  const Plan &plan = params.plan;
  const unsigned next = __reduce_min_sync(ALL_LANES, turn);
  if (next == NO_PAIR) return;
  const int lane = next % 32, line = threadIdx.x % 32;
  const int2 row =
      row_of_warp(params, unit, (params.head_tiles ? 0 : lane / 16 * 8) + line % 4 * 4);
  const uint32_t pair = first_pair + row.x * plan.slots + (params.head_tiles ? lane : lane % 16);
  if (row.y < plan.group && line / 4 * 16 < plan.piece)
    prefetch_l2(lane_weights(plan, weight_place(plan, pair, row.y) + line / 4 * plan.group));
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

// Adds the listed pieces. `turn` is as for take_turn.
template <typename T, bool FORWARD>
DEVICE void add_pieces(const BlendParams &params, const Listing &listing, Source source, int count,
                       int unit, uint32_t first_pair, unsigned turn, Rows &rows) {
  const Plan &plan = params.plan;
  const uint32_t ring = shared_address(&listing + 1);
  for (int phase = 0; phase < PHASES - 1; phase++)
    copy_phase(params, listing, source, count, phase, ring);
  Weights weights;
  unsigned current = take_turn(turn);
  aim_at_pair<FORWARD>(params, rows, first_pair, current, weights);
#pragma unroll
  for (int step = 0; step < 4; step++) {
    if (16 * step < plan.piece) load_step(plan, weights, step);
  }
  prefetch_pair(params, unit, first_pair, turn);

  const int phase_pieces = params.slabs * SLAB_ROWS >> plan.piece_log2;
  for (int phase = 0, first = 0; first < count; phase++, first += phase_pieces) {
    await_tiles<false, PHASES - 2>();
    copy_phase(params, listing, source, count, phase + PHASES - 1, ring);
    while (current / 32 < (unsigned)(first + phase_pieces)) {
      const int row = ((int)current / 32 - first) << plan.piece_log2;
      const uint32_t tile = ring + row % SLAB_ROWS * PANEL_ROW_BYTES +
                            (phase % PHASES * params.slabs + row / SLAB_ROWS) * params.slab_bytes;
      uint32_t factors[2];
      if (FORWARD) join_softmax<T>(rows, weights.peak, factors);
      current = take_turn(turn);
      aim_at_pair<FORWARD>(params, rows, first_pair, current, weights);
      prefetch_pair(params, unit, first_pair, turn);
#pragma unroll
      for (int step = 0; step < 4; step++) {
        if (16 * step >= plan.piece) break;
        uint32_t a[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
          a[i] =
              FORWARD ? multiply_pairs<T>(weights.a[step][i], factors[i % 2]) : weights.a[step][i];
        const uint32_t keys = tile + 16 * step * PANEL_ROW_BYTES;
        add_panel_product<T>(rows.sums, a, keys);
        if (source.width > PANEL)
          add_panel_product<T>(rows.sums + PANEL / 2, a, keys + PANEL_BYTES);
        load_step(plan, weights, step);
      }
    }
  }
}

// Passes a warp's rows through shared memory, so that lanes write whole vectors.
template <typename T, bool FORWARD>
DEVICE void write_rows(const BlendParams &params, Window window, int unit, int first_column,
                       const Rows &rows, char *staging) {
  const Plan &plan = params.plan;
  const SelectParams &p = plan.p;
  const int lane = threadIdx.x % 32;
  const auto head_row = [&](int token, int head) -> HeadRow {
    return {window.batch, window.first_token + token, window.head * plan.group + head};
  };
  const auto chunk_at = [&](int row, int chunk) {
    return staging + chunk / 8 * 16 * PANEL_ROW_BYTES + swizzled(row, chunk % 8);
  };
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const float total = rows.total[r];
    const float factor = !FORWARD ? (float)p.scale : total == 0 ? 0 : 1 / total;
#pragma unroll
    for (int n = 0; n < COLUMNS / 8; n++) {
      ((uint32_t *)chunk_at(8 * r + lane / 4, n))[lane % 4] =
          pack_pair<T>(rows.sums[4 * n + 2 * r] * factor, rows.sums[4 * n + 2 * r + 1] * factor);
    }
    if (FORWARD && rows.token[r] >= 0 && lane % 4 == 0 && first_column == 0) {
      ((float *)p.lse.data)[offset_of(p.lse, head_row(rows.token[r], rows.head[r]))] =
          (rows.peak[r] + log2f(total)) * LN_2;
    }
  }
  __syncwarp();
  const int column = first_column + lane % 16 * 8;
  if (column >= (FORWARD ? p.out : p.dq).shape[3]) return;
#pragma unroll 2
  for (int i = lane / 16; i < 16; i += 2) {
    const int2 place = row_of_warp(params, unit, i);
    if (place.x >= window.tokens || place.y >= plan.group) continue;
    const HeadRow row = head_row(place.x, place.y);
    float x[8];
    unpack_vector<T>(*(const uint4 *)chunk_at(i, lane % 16), x);
    if (FORWARD) {
      write_gated_sum<T>(p, row, column, is_padding(&p.cu_q, row.token, p.q.shape[1]),
                         params.vectors, x);
    } else {
      store_run<T>(p.dq, offset_of(p.dq, row), column, params.vectors, x);
    }
  }
}

template <typename T, bool FORWARD>
static __global__ void __launch_bounds__(THREADS)
    blend(const __grid_constant__ BlendParams params) {
  const Plan &plan = params.plan;
  Listing &listing = *(Listing *)dynamic_shared();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int first_column = blockIdx.x % params.slices * COLUMNS;
  // Late tokens have the most pieces, so they start first.
  const int block = (gridDim.x - 1 - blockIdx.x) / params.slices;
  const int number = plan.chunk * plan.chunk_windows + block / params.window_blocks;
  const int unit = block % params.window_blocks * WARPS + warp;
  const Window window = window_of(&plan, number);
  const Tensor &matrix = FORWARD ? plan.p.v : plan.p.k;
  const Source source = {(const uint16_t *)matrix.data +
                             offset_of(&matrix, window.batch, 0, window.head) + first_column,
                         matrix.stride[1], (int)matrix.shape[3] - first_column};

  Rows rows = {};
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const int2 row = row_of_warp(params, unit, 8 * r + lane / 4);
    rows.token[r] = row.x < window.tokens && row.y < plan.group ? row.x : -1;
    rows.head[r] = row.y, rows.peak[r] = LOWEST_PEAK;
  }

  // Lanes stand for slots. More slots, or more pieces than there are marks, take further rounds.
  const int round_slots = params.head_tiles ? 32 : 16;
  for (int first_slot = 0; first_slot < plan.slots; first_slot += round_slots) {
    for (int base = 0; base < plan.pieces; base += MARKED_PIECES) {
      const int token = row_of_warp(params, unit, lane / 2).x;
      const int slot = first_slot + lane % round_slots;
      int mark = -1, rank = 0;
      if (token < window.tokens && slot < plan.slots)
        mark = plan.chosen[(int64_t)number * plan.window_pairs + token * plan.slots + slot] - base;
      if (mark >= MARKED_PIECES) mark = -1;
      const int count = list_pieces(plan, listing, base, mark, &rank);
      add_pieces<T, FORWARD>(params, listing, source, count, unit,
                             first_pair(plan, number) + first_slot,
                             mark < 0 ? NO_PAIR : rank * 32 + lane, rows);
      __syncthreads();
    }
  }
  write_rows<T, FORWARD>(params, window, unit, first_column, rows,
                         (char *)(&listing + 1) + warp * 16 * COLUMNS * 2);
}

Status select_blend(const Plan *plan, const Call *call, bool forward) {
  const SelectParams &p = plan->p;
  const int64_t width = (forward ? p.v : p.k).shape[3];
  BlendParams params = {*plan};
  params.head_tiles = plan->group <= 8 ? 0 : (int)ceil_div(plan->group, 16);
  const int64_t units = params.head_tiles ? (int64_t)plan->window_tokens * params.head_tiles
                                          : ceil_div(plan->window_tokens, 2);
  params.window_blocks = (int)ceil_div(units, WARPS);
  params.slices = (int)ceil_div(width, COLUMNS);
  params.slab_bytes = (width > PANEL ? 2 : 1) * PANEL_BYTES;
  const int shared_bytes = call->path == PATH_SM90 ? call->shared_bytes : SM80_SHARED_BYTES;
  params.slabs = (shared_bytes - (int)sizeof(Listing)) / PHASES / params.slab_bytes;
  params.vectors = forward ? outputs_are_vectors(&p) : rows_are_vectors(&p.dq);

  const int64_t windows =
      min64(plan->chunk_windows, plan->windows - plan->chunk * plan->chunk_windows);
  const int ring_bytes =
      (int)max64(PHASES * params.slabs * params.slab_bytes, WARPS * 16 * COLUMNS * 2);
  const Grid grid = {windows * params.window_blocks * params.slices, THREADS,
                     (int)sizeof(Listing) + ring_bytes};
  return WITH_HALF_TYPE(p.q.dtype, forward ? launch<blend<T, true>>(call, grid, params)
                                           : launch<blend<T, false>>(call, grid, params));
}
