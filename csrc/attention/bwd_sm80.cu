// The backward on any GPU, in fp16 or bf16, for head sizes up to 256: BWD_DKDV, which in a single
// pass also adds each step's dS k to fp32 sums of dq. A last kernel rounds those.
//
// A step has two halves. In the first, each of eight warps forms a part of S' and dP' for some
// keys, and leaves P' and dS' in shared memory. So the second can cut its products into the parts
// that take the fewest loads: four warps hold dk, four hold dv, and all share dq.
#include "attention/dispatch_sm80.cuh"
#include "attention/softmax_bwd.cuh"
#include "attention/tiles_sm80.cuh"
#include "cuda/launch.cuh"

namespace attention {

constexpr Pass PASS = BWD_DKDV;
constexpr int WARPS = 8;

template <int K_, int V_, int ROWS_, int COLUMNS_, int STAGES_>
struct BackwardShape {
  static constexpr int K = K_, V = V_, ROWS = ROWS_, COLUMNS = COLUMNS_, STAGES = STAGES_;
  // The columns of a step that a warp differentiates.
  static constexpr int PART = ROWS * COLUMNS < WARPS * 16 * 32 ? 16 : 32;
  static constexpr int PARTS = COLUMNS / PART, SCORE_FRAGMENTS = ROWS / 16 * PARTS / WARPS;
  // How many warps stand side by side: of the four that hold dk or dv, and of all in dq.
  static constexpr int STRIPS = K < 128 ? 1 : K < 256 ? 2 : 4, KEY_FRAGMENTS = ROWS / 64 * STRIPS;
  static constexpr int DQ_STRIPS = COLUMNS > 64 ? 2 : 4, DQ_FRAGMENTS = COLUMNS * DQ_STRIPS / 128;
  static constexpr int DQ_WIDTH = (K + 63) / 64 * 64 / DQ_STRIPS;
  // A lane's elements of dq, and how many of them cannot wait in registers for the next step.
  static constexpr int DQ_COUNT = DQ_FRAGMENTS * DQ_WIDTH / 2;
  static constexpr int AT_ONCE = K == 256 ? DQ_COUNT - 16 : 0;
  // To fit in 99 KB, the last columns of v move to registers and leave their place to the scores.
  static constexpr int HELD = V == 256 && COLUMNS == 32 ? 64 : 0;
  using Scores = SharedTile<ROWS, COLUMNS>;
  struct Shared {
    char resident[ROWS * (K + V - HELD) * 2];
    char scores[2][Scores::BYTES];  // dS' and P'
    char streamed[STAGES][COLUMNS * (K + V) * 2];
    float statistics[STAGES][PARTS][2 * PART];
    Source sources[4];  // q, do, lse and delta, of head 0
    int64_t head_strides[4];
    unsigned first_cell;
    WorkTile tile;
  };
  static_assert(ROWS * HELD * 2 <= 2 * Scores::BYTES, "v must end before the streamed tiles");
};

// 16 x 16 sums of dq, in the order in which a warp's lanes hold them.
struct SumBlock {
  float elements[8][32];
};

// [B, HQ, cells, blocks]. Each sequence has cells of its own, numbered as tiles are in sequences.h.
struct QuerySums {
  SumBlock *data;  // NULL for BWD_DKDV alone
  int cells, blocks;
};

struct BackwardParams {
  Params problem;
  QuerySums dq;
};

// The number of the sequence's first cell in head 0.
DEVICE unsigned first_cell(const BackwardParams &params, const WorkTile &t) {
  const AttentionParams &a = params.problem.a;
  if (given(&a.cu_q)) return t.s.q_start / CELL + t.sequence;
  return t.s.batch * (int)a.q.shape[2] * params.dq.cells;
}

DEVICE SumBlock *sums_of(QuerySums dq, unsigned first_cell, int head, unsigned query) {
  return dq.data + (uint64_t)(first_cell + head * dq.cells + query / CELL) * (unsigned)dq.blocks;
}

// Operand 0 or 1 of a side, whose two tiles lie one after the other.
template <typename S, int ROWS, int WIDTH>
DEVICE SharedTile<ROWS, WIDTH> operand_tile(const char *side, int operand) {
  return {shared_address(side) + operand * ROWS * S::K * 2};
}

// The same from a row on.
template <typename S, int ROWS, int WIDTH>
DEVICE Factor<SharedTile<ROWS, WIDTH>> factor_of(const char *side, int operand, int row) {
  return {operand_tile<S, ROWS, WIDTH>(side, operand), row};
}

// Runs the statement with WIDTH as that of the operand.
#define WITH_OPERAND_WIDTH(operand, ...) \
  WITH_CONSTANT(WIDTH, S::K == S::V || (operand) == 0, S::K, S::V, __VA_ARGS__)

// The PART columns of a step from part * PART on, as a step of their own.
template <typename S>
DEVICE Step part_of(Step step, int part) {
  if (S::PARTS == 1) return step;
  const int lane = part * S::PART / 4 + lane_index() % (S::PART / 4);
  step.start = __shfl_sync(ALL_LANES, step.start, lane);
  step.warps = __shfl_sync(ALL_LANES, step.warps, lane);
  return step;
}

template <typename S>
DEVICE void describe_tile(const BackwardParams &params, const WorkTile &t,
                          typename S::Shared *shared) {
  const Params &p = params.problem;
  shared->tile = t;
#pragma unroll
  for (int operand = 0; operand < 2; operand++) {
    const Tensor &x = *side_operand(p, false, operand);
    shared->sources[operand] = source_of(x, t.s.batch, t.s.q_start, 0);
    shared->head_strides[operand] = 2 * x.stride[2];
  }
  shared->sources[2 + LSE] = {(const char *)lse_of(p, t, 0, 0), 4 * (uint32_t)p.a.lse.stride[1]};
  shared->head_strides[2 + LSE] = 4 * p.a.lse.stride[2];
  shared->sources[2 + DELTA] = {(const char *)(p.delta + query_index(p, t, 0, 0)), 4};
  shared->head_strides[2 + DELTA] = 4 * p.a.q.shape[1];
  shared->first_cell = first_cell(params, t);
}

// Four warps copy each operand, here and in fetch_step.
template <typename S, int WIDTH>
DEVICE void fetch_keys(const Params &p, const WorkTile &t, char *to, int warp) {
  const int operand = warp / 4, first = warp % 4 * (S::ROWS / 4);
  const Source source =
      source_of(*side_operand(p, true, operand), t.s.batch, t.s.k_start, resident_head<PASS>(p, t));
  copy_rows<S::ROWS / 4>(operand_tile<S, S::ROWS, WIDTH>(to, operand), first,
                         tile_rows<PASS>(p, t) - first, source.width, [&](int i) {
                           return source.first +
                                  (uint64_t)row_token<PASS>(p, t, first + i) * source.stride;
                         });
}

template <typename S>
DEVICE void fetch_step(typename S::Shared &shared, const Step &step, int stage, int warp) {
  constexpr int PART = S::PART, SHARE = S::COLUMNS / 4, RUN = SHARE < CELL ? SHARE : CELL;
  const auto of_head = [&](int index) {
    Source source = shared.sources[index];
    source.first += (unsigned)step.head * shared.head_strides[index];
    return source;
  };
  const int length = shared.tile.s.q_length;
  const unsigned operand = warp / 4U, first = warp % 4U * SHARE;
  const Source rows = of_head(operand), words = of_head(2 + operand);
  const unsigned column = first + lane_index() % SHARE;
  const unsigned position = cell_start(step, column / CELL) + column % CELL;
  if (lane_index() < SHARE) {
    const bool exists = (int)position < length;
    float *to = shared.statistics[stage][column / PART] + operand * PART + column % PART;
    copy_async_word(shared_address(to),
                    words.first + (uint64_t)(exists ? position : 0) * words.stride, exists);
  }
#pragma unroll
  for (unsigned n = 0; n < SHARE; n += RUN) {
    const unsigned row = first + n;
    const int start = cell_start(step, row / CELL) + (int)(row % CELL);
    WITH_OPERAND_WIDTH(
        operand, copy_run<RUN>(operand_tile<S, S::COLUMNS, WIDTH>(shared.streamed[stage], operand),
                               row, length - start, rows, start));
  }
  copy_async_commit();
}

// Rounds fragments into a tile, from (row, column) on.
template <typename T, typename Tile, int M, int COUNT>
DEVICE void store_scores(char *tile, int row, int column, const float (&x)[M][COUNT]) {
  const unsigned lane = lane_index();
  const uint32_t first = vector_offset<Tile>(row + lane / 4, column / 8U) + lane % 4 * 4;
#pragma unroll
  for (int m = 0; m < M; m++) {
#pragma unroll
    for (int i = 0; i < COUNT; i += 2) {
      char *rows = tile + (16 * m + 8 * fragment_half(i)) * Tile::ROW_BYTES;
      *(uint32_t *)(rows + (first ^ i / 4 * 16)) = pack_pair<T>(x[m][i], x[m][i + 1]);
    }
  }
}

template <typename S>
DEVICE int first_score_fragment(int warp) {
  return warp / (unsigned)S::PARTS * S::SCORE_FRAGMENTS;
}

// The HELD columns of v for a warp's scores.
template <typename S>
struct HeldValues {
  uint32_t slices[S::HELD ? S::HELD / 16 : 1][S::SCORE_FRAGMENTS][4];
};

template <typename S>
DEVICE void hold_values(typename S::Shared &shared, int warp, HeldValues<S> *held) {
  const auto v =
      factor_of<S, S::ROWS, S::V>(shared.resident, 1, 16 * first_score_fragment<S>(warp));
  copy_async_wait<0>();
  __syncthreads();
#pragma unroll
  for (int n = 0; n < S::HELD / 16; n++)
    load_slice<ALONG>(held->slices[n], v, S::V - S::HELD + 16 * n);
}

// The first half of a step.
template <typename T, typename S>
DEVICE void share_scores(const Params &p, typename S::Shared &shared, const HeldValues<S> &held,
                         const Step &step, int stage, int warp) {
  constexpr int M = S::SCORE_FRAGMENTS, PART = S::PART, COUNT = PART / 2;
  const int part = warp % (unsigned)S::PARTS, fragment = first_score_fragment<S>(warp);
  const Statistics stats = {{}, shared.statistics[stage][part]};
  const bool special = (step.flags & SPECIAL) | has_large_lse<PASS, COUNT>(p, stats);
  float s[M][COUNT], dp[M][COUNT];
  const auto form_dp = [&] {
    const auto v = factor_of<S, S::ROWS, S::V>(shared.resident, 1, 16 * fragment);
    const auto dout = factor_of<S, S::COLUMNS, S::V>(shared.streamed[stage], 1, PART * part);
    multiply<T, ALONG, S::V - S::HELD>(dp, v, dout);
#pragma unroll
    for (int n = 0; n < S::HELD / 16; n++)
      multiply_slice<T, ALONG>(dp, held.slices[n], dout, S::V - S::HELD + 16 * n);
  };
  const auto store = [&](int which, const auto &x) {
    store_scores<T, typename S::Scores>(shared.scores[which], 16 * fragment, PART * part, x);
  };
  multiply<T, ALONG, S::K>(s, factor_of<S, S::ROWS, S::K>(shared.resident, 0, 16 * fragment),
                           factor_of<S, S::COLUMNS, S::K>(shared.streamed[stage], 0, PART * part));

  if (RARELY(special)) {
    form_dp();
    const Step own = part_of<S>(step, part);
#pragma unroll 1
    for (int m = 0; m < M; m++) {
      const ScoreTile at = {shared.tile, own, fragment + m};
      Visible visible = find_visible<PASS, PART>(p, at);
#pragma unroll
      for (int half = 0; half < 2; half++) {
        if (lane_row(at.warp, half) >= tile_rows<PASS>(p, at.tile)) visible.halves[half] = 0;
      }
      differentiate_step<T, PASS>(p, at, visible, stats, s[0], dp[0]);
      rotate_fragments(s), rotate_fragments(dp);
    }
    store(1, s), store(0, dp);
    return;
  }
  // Without a branch between them, the exponentials fall under the products of dP.
#pragma unroll
  for (int m = 0; m < M; m++) weigh_by_one_fma<PASS>(p, stats, s[m]);
  form_dp();
#pragma unroll
  for (int m = 0; m < M; m++) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      dp[m][i] = s[m][i] * (dp[m][i] - statistic<PASS, COUNT>(stats, DELTA, i));
  }
  store(1, s), store(0, dp);
}

template <typename S>
DEVICE unsigned dq_column(unsigned warp) {
  return warp / (WARPS / S::DQ_STRIPS) * S::DQ_WIDTH;
}

// A warp's part of a step's dS k, and where each fragment of it goes.
template <typename S>
struct QueryGradient {
  float x[S::DQ_FRAGMENTS][S::DQ_WIDTH / 2];
  float *sums[S::DQ_FRAGMENTS];
};

template <typename T, typename S>
DEVICE void form_query_gradient(const BackwardParams &params, typename S::Shared &shared,
                                const Step &step, unsigned warp, QueryGradient<S> *dq) {
  constexpr int M = S::DQ_FRAGMENTS;
  const unsigned cell = warp % (WARPS / S::DQ_STRIPS) * M, column = dq_column<S>(warp);
#pragma unroll
  for (int m = 0; m < M; m++) {  // padding adds zeros to the last cell
    const unsigned query = min(cell_start(step, cell + m), shared.tile.s.q_length - 1);
    SumBlock *blocks = sums_of(params.dq, shared.first_cell, step.head, query) + column / 16;
    dq->sums[m] = (float *)blocks + lane_index();
  }
  const Factor<typename S::Scores, 16 *M> ds = {
      {shared_address(shared.scores[0])}, 0, (int)(CELL * cell)};
  const Factor<SharedTile<S::ROWS, S::K>, S::DQ_WIDTH> k = {
      {shared_address(shared.resident)}, 0, (int)column};
  multiply<T, DOWN, S::ROWS>(dq->x, ds, k);
}

// Adds one of so many shares of a lane's elements [FIRST, END) to the sums.
template <int FIRST, int END, typename S>
DEVICE void add_query_gradient(const QueryGradient<S> &dq, int share, int shares) {
  constexpr int COUNT = S::DQ_WIDTH / 2;
#pragma unroll
  for (int n = FIRST; n < END; n++) {
    if ((n - FIRST) * shares / max(END - FIRST, 1) == share)
      atomicAdd(dq.sums[n / COUNT] + n % COUNT * 32, dq.x[n / COUNT][n % COUNT]);
  }
}

// dk += dS' q, or dv += P' do. after(cell) follows the products of each cell.
template <typename T, typename S, int WIDTH, int M, int COUNT, typename After>
DEVICE void add_key_gradient(float (&out)[M][COUNT], typename S::Shared &shared, int stage,
                             int warp, After after) {
  constexpr int STRIP = WIDTH / S::STRIPS;
  const int output = warp / 4U, row = warp % 4U / S::STRIPS * 16 * M;
  const Factor<typename S::Scores> scores = {{shared_address(shared.scores[output])}, row};
  const Factor<SharedTile<S::COLUMNS, WIDTH>, STRIP> queries = {
      operand_tile<S, S::COLUMNS, WIDTH>(shared.streamed[stage], output), 0,
      (int)(warp % (unsigned)S::STRIPS * STRIP)};
#pragma unroll
  for (int depth = 0; depth < S::COLUMNS; depth += 16) {
    uint32_t words[M][4];
    load_slice<ALONG>(words, scores, depth);
    multiply_slice<T, DOWN>(out, words, queries, depth, STRIP);
    after(depth / CELL);
  }
}

template <typename T, typename S>
static __global__ void __launch_bounds__(32 * WARPS, 1)
    portable_backward(const __grid_constant__ BackwardParams params) {
  constexpr int M = S::KEY_FRAGMENTS;
  const Params &p = params.problem;
  auto &shared = *(typename S::Shared *)dynamic_shared();
  const int warp = uniform(threadIdx.x / 32), output = warp / 4;
  WorkTile found;
  if (!find_tile<PASS>(p, blockIdx.x, &found)) return;
  WITH_OPERAND_WIDTH(output, fetch_keys<S, WIDTH>(p, found, shared.resident, warp));
  if (threadIdx.x == 0) describe_tile<S>(params, found, &shared);
  __syncthreads();
  const WorkTile &tile = shared.tile;
  // The keys past the end are zeros, but their weights can be infinite and would spoil dq.
  const int tile_flags = tile_rows<PASS>(p, tile) < S::ROWS ? EDGE : 0;
  const bool has_dq = params.dq.data && dq_column<S>(warp) < S::K;

  float out[M][S::K / S::STRIPS / 2] = {};
  BlockIterator blocks = begin_blocks<PASS, S::ROWS, S::COLUMNS>(p, tile);
  Step step = take_step<PASS, S::ROWS, S::COLUMNS>(p, tile, &blocks);
  fetch_step<S>(shared, step, 0, warp);
  HeldValues<S> held;
  if constexpr (S::HELD > 0) hold_values(shared, warp, &held);

  QueryGradient<S> dq = {};
  bool pending = false;  // whether dq has yet to be added
  // Keys that no query sees may hold anything, so a step of padding is not run.
  for (int stage = 0;; stage ^= S::STAGES - 1) {
    copy_async_wait<0>();
    __syncthreads();
    if (!(step.flags & ANY_LIVE)) break;
    step.flags |= tile_flags;
    share_scores<T, S>(p, shared, held, step, stage, warp);
    const Step following = take_step<PASS, S::ROWS, S::COLUMNS>(p, tile, &blocks);
    const auto fetch_following = [&] {
      if (following.flags & ANY_LIVE)
        fetch_step<S>(shared, following, stage ^ (S::STAGES - 1), warp);
    };
    if (S::STAGES == 2) fetch_following();
    __syncthreads();
    // dq's atomic sums are spread among the products for dk and dv. With one stage, the next q and
    // do arrive under the product for dq, which needs neither, and so its sums wait for a step.
    if (S::STAGES == 2) {
      dq = {}, pending = has_dq;
      if (has_dq) form_query_gradient<T>(params, shared, step, warp, &dq);
    }
    const auto add_share = [&](int cell) {
      if (pending) add_query_gradient<S::AT_ONCE, S::DQ_COUNT>(dq, cell, S::COLUMNS / CELL);
    };
    WITH_OPERAND_WIDTH(output, add_key_gradient<T, S, WIDTH>(out, shared, stage, warp, add_share));
    if (S::STAGES == 1) {
      __syncthreads();
      fetch_following();
      dq = {}, pending = has_dq;
      if (has_dq) {
        form_query_gradient<T>(params, shared, step, warp, &dq);
        add_query_gradient<0, S::AT_ONCE>(dq, 0, 1);
      }
    }
    step = following;
  }
  if (S::STAGES == 1 && pending) add_query_gradient<S::AT_ONCE, S::DQ_COUNT>(dq, 0, 1);

#pragma unroll 1
  for (int m = 0; m < M; m++) {
    finish_output(p, output, out[0]);
    WITH_OPERAND_WIDTH(output, store_output<T, PASS, WIDTH / S::STRIPS>(
                                   p, tile, warp % 4 / S::STRIPS * M + m, output,
                                   warp % S::STRIPS * (WIDTH / S::STRIPS), out[0],
                                   shared.resident + warp * 16 * 128));
    rotate_fragments(out);
  }
}

// A warp takes a cell of queries.
template <typename T>
static __global__ void __launch_bounds__(32 * WARPS)
    round_query_sums(const __grid_constant__ BackwardParams params) {
  const Params &p = params.problem;
  const int warp = uniform(threadIdx.x / 32), item = blockIdx.x * WARPS + warp;
  WorkTile tile;
  if (item >= p.schedule.items || !find_tile<BWD_DQ>(p, item, &tile)) return;
  const SumBlock *sums = sums_of(params.dq, first_cell(params, tile), tile.head, tile.row);
  for (int column = 0; column < p.a.q.shape[3]; column += 64, sums += 4) {
    float x[32];
#pragma unroll
    for (int i = 0; i < 32; i++)
      x[i] = column + i / 16 * 32 < p.a.q.shape[3] ? sums[i / 8].elements[i % 8][lane_index()] : 0;
    finish_output(p, 0, x);
    store_output<T, BWD_DQ, 64>(p, tile, 0, 0, column, x, dynamic_shared() + warp * 16 * 128);
  }
}

template <Room ROOM, int... SHAPE>
static Status launch_shape(const Params &keys, const Params *queries, const Call *call) {
  using S = BackwardShape<SHAPE...>;
  static_assert(sizeof(typename S::Shared) + 1024 <= ROOM, "too much shared memory");
  BackwardParams pass = {keys}, rounding = {};
  TRY(plan_schedule(&pass.problem, PASS, S::ROWS, S::COLUMNS, call));
  const Schedule &cells = rounding.problem.schedule;
  if (queries) {
    rounding.problem = *queries;
    TRY(plan_schedule(&rounding.problem, BWD_DQ, CELL, CELL, call));
    const int64_t bytes = (int64_t)cells.items * (S::K / 16) * (int64_t)sizeof(SumBlock);
    pass.dq = {nullptr, cells.tiles, S::K / 16};
    TRY(scratch(call, bytes, (void **)&pass.dq.data));
    TRY(cuda_zero(call, pass.dq.data, bytes));
    rounding.dq = pass.dq;
  }
  const Dtype dtype = keys.a.q.dtype;
  const Grid grid = {pass.problem.schedule.items, 32 * WARPS, sizeof(typename S::Shared)};
  TRY(WITH_HALF_TYPE(dtype, launch<portable_backward<T, S>>(call, grid, pass)));
  const Grid cell_grid = {ceil_div(cells.items, WARPS), 32 * WARPS, WARPS * 16 * 128};
  return WITH_HALF_TYPE(dtype, launch<round_query_sums<T>>(call, cell_grid, rounding));
}

Status bwd_sm80(const Params &keys, const Params *queries, const Call *call) {
  const int64_t width = widest_head(keys);
  const bool roomy = is_roomy(call);
  // K, V, rows, columns, stages
  if (width <= 64 && roomy) return launch_shape<ROOMY, 64, 64, 128, 128, 2>(keys, queries, call);
  if (width <= 64) return launch_shape<ANY_GPU, 64, 64, 128, 64, 2>(keys, queries, call);
  if (width <= 96 && roomy) return launch_shape<ROOMY, 96, 96, 128, 64, 2>(keys, queries, call);
  if (width <= 96) return launch_shape<ANY_GPU, 96, 96, 128, 32, 2>(keys, queries, call);
  if (width <= 128 && roomy) return launch_shape<ROOMY, 128, 128, 128, 64, 2>(keys, queries, call);
  if (width <= 128) return launch_shape<ANY_GPU, 128, 128, 128, 32, 1>(keys, queries, call);
  if (width <= 192 && keys.a.v.shape[3] <= 128)
    return launch_shape<ANY_GPU, 192, 128, 64, 64, 1>(keys, queries, call);
  if (roomy) return launch_shape<ROOMY, 256, 256, 64, 64, 1>(keys, queries, call);
  return launch_shape<ANY_GPU, 256, 256, 64, 32, 1>(keys, queries, call);
}

}  // namespace attention
