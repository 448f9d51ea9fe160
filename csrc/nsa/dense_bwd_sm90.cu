// The backward of compression and the window on Hopper, in one pass of five products (see
// select_dkdv.cuh's formulas).
//
// A *token tile* is neighbouring tokens of one sequence and KV head, with their query heads as 256
// rows. Its q and dout stay in shared memory and its dq in registers, while the KV tiles that it
// sees in either branch pass by, one *step* each. Two warpgroups take 128 rows each, in two halves,
// and leave P and dS in shared memory. Then one forms the step's dk over all rows and the other its
// dv, and they add those to fp32 sums, which unlike dq are small enough to stay in L2.
//
// If the window has selection's keys, the selections that lie inside it have the same S and dP.
// They are *merged*: they only change a row's factors, and selection's two passes leave them out.
#include "cuda/epilogue.cuh"
#include "cuda/launch.cuh"
#include "nsa/head_rows.cuh"
#include "nsa/select_dkdv.cuh"

namespace nsa {

constexpr int ROWS = DENSE_TILE_ROWS, KEYS = MAX_TILE_KEYS, THREADS = 2 * TILE_THREADS;
constexpr int BLOCK_TILES = 32;                    // at most
enum { OWN_ROWS_WRITTEN = 1, OWN_ROWS_FREE = 3 };  // named barriers; each warpgroup adds its number

struct BranchParams {
  TensorMap maps[2];  // of k and v
  Tensor cu_k, lse, correction, gate;
  const float *delta;
  float *sums[2];  // of dk and dv
  int keys;        // rows of k, or 0 if the branch needs no gradients
  // A row at position p sees the keys from p - left on that end by token p - overlap.
  int left, overlap;
  Divisor stride;
};

struct DenseParams {
  TensorMap maps[2];  // of q and dout
  BranchParams branches[DENSE_BRANCHES];
  Tensor cu_q, cu_k, dq, selection_lse;
  const RowStatistics *statistics;
  const uint32_t *merged;
  Divisor group;
  int rows, keys, heads, widths[2];
  int tile_tokens, head_tiles, tiles;
  float scale;
};

// The steps of one tile in one branch.
struct Run {
  int first_key, end_key;  // the rows of k that its sequence has
  int begin, end;          // keys within the sequence; `begin` starts a KV tile
};

struct TokenTile {
  int batch, head, first_token, end_token;  // the latter is its sequence's
  int position;                             // of its first token
  Run runs[DENSE_BRANCHES];
};

template <int WIDTH>
struct DenseMemory {
  uint16_t queries[2][ROWS][WIDTH], keys[2][KEYS][WIDTH];  // q and dout; k and v
  uint16_t scores[2][ROWS][KEYS];                          // dS and P
  TokenTile tiles[BLOCK_TILES];
  int tile_count;
  uint64_t queries_full, keys_full;
};

// Addresses that pass through a shuffle in each step, or all their descriptors are hoisted out of
// the loop and spilled.
template <int WIDTH>
struct Tiles {
  uint32_t start;
  int warpgroup;
};

template <int WIDTH>
DEVICE Tiles<WIDTH> tiles_of(DenseMemory<WIDTH> &memory) {
  return {__shfl_sync(ALL_LANES, shared_address(&memory) + lane_index(), 0),
          uniform_warp_index() / 4};
}

template <int WIDTH>
DEVICE SharedTile<ROWS, WIDTH> queries_of(Tiles<WIDTH> tiles, int operand) {
  return {tiles.start + operand * ROWS * WIDTH * 2};
}

template <int WIDTH>
DEVICE SharedTile<KEYS, WIDTH> keys_of(Tiles<WIDTH> tiles, int operand) {
  return {tiles.start + (2 * ROWS + operand * KEYS) * WIDTH * 2};
}

template <int WIDTH>
DEVICE SharedTile<ROWS, KEYS> scores_of(Tiles<WIDTH> tiles, int operand) {
  return {tiles.start + (ROWS + KEYS) * WIDTH * 4 + operand * ROWS * KEYS * 2};
}

// The keys that a position sees, from x up to y.
DEVICE int2 visible_keys(const BranchParams &branch, int position, int keys) {
  return make_int2(max(position - branch.left, 0),
                   min(divide(max(position - branch.overlap + 1, 0), branch.stride), keys));
}

// Whether the tile has any step.
DEVICE bool find_tile(const DenseParams &p, int number, TokenTile *tile) {
  const int batch_head = number / p.head_tiles;
  const RowTile rows =
      find_rows(&p.cu_q, p.rows, p.tile_tokens, p.head_tiles - 1 - number % p.head_tiles);
  const Span q = sequence_span(&p.cu_q, rows.sequence, p.rows);
  const int end_token = (int)(q.start + q.length);
  const int tokens = (int)sequence_span(&p.cu_k, rows.sequence, p.keys).length;
  const int position = rows.first + tokens - end_token;
  *tile = {batch_head / p.heads, batch_head % p.heads, rows.first, end_token, position};
  bool any = false;
#pragma unroll
  for (int b = 0; b < DENSE_BRANCHES; b++) {
    const BranchParams &branch = p.branches[b];
    const Span k = sequence_span(&branch.cu_k, rows.sequence, branch.keys);
    tile->runs[b] = {(int)k.start, (int)(k.start + k.length),
                     visible_keys(branch, position, (int)k.length).x / KEYS * KEYS,
                     visible_keys(branch, position + rows.count - 1, (int)k.length).y};
    any |= tile->runs[b].begin < tile->runs[b].end;
  }
  return any && rows.count > 0;
}

// One warp lists the block's tiles.
template <int WIDTH>
DEVICE void list_tiles(const DenseParams &p, DenseMemory<WIDTH> &memory) {
  const int64_t number = blockIdx.x + (int64_t)threadIdx.x * gridDim.x;
  TokenTile tile;
  const bool used = number < p.tiles && find_tile(p, (int)number, &tile);
  const unsigned all = __ballot_sync(ALL_LANES, used);
  if (used) memory.tiles[__popc(all & ((1U << threadIdx.x) - 1))] = tile;
  if (threadIdx.x == 0) memory.tile_count = __popc(all);
}

// Rows from `end` on belong to another sequence, and read as zeros.
template <int HEIGHT, int WIDTH>
DEVICE void load_pair(const DenseParams &p, uint16_t (&to)[2][HEIGHT][WIDTH], const TensorMap *maps,
                      uint64_t *barrier, HeadRow first, int end, int rows) {
  const uint32_t full = shared_address(barrier);
  mbarrier_arrive_expect(full, 4 * rows * WIDTH);
#pragma unroll
  for (int i = 0; i < 2 * WIDTH / PANEL; i++) {
    const int operand = i / (WIDTH / PANEL), column = i % (WIDTH / PANEL) * PANEL;
    const uint32_t panel = shared_address(to) + i * HEIGHT * PANEL_ROW_BYTES;
    if (given(&p.cu_q)) {
      tma_load_packed(panel, maps + operand, full, end, PACKED_ROWS - end + first.token, first.head,
                      column);
    } else {
      tma_load(panel, maps + operand, full, first.batch, first.token, first.head, column);
    }
  }
}

template <int WIDTH>
DEVICE void load_queries(const DenseParams &p, DenseMemory<WIDTH> &memory, int index) {
  if (index >= memory.tile_count) return;
  const TokenTile &tile = memory.tiles[index];
  const int group = (int)p.group.value;
  load_pair(p, memory.queries, p.maps, &memory.queries_full,
            {tile.batch, tile.first_token, tile.head * group}, tile.end_token,
            p.tile_tokens * group);
}

// Brings the next tile's queries to L2.
template <int WIDTH>
DEVICE void prefetch_queries(const DenseParams &p, DenseMemory<WIDTH> &memory, int index) {
  if (index >= memory.tile_count || given(&p.cu_q)) return;
  const TokenTile &tile = memory.tiles[index];
#pragma unroll
  for (int i = 0; i < 2 * WIDTH / PANEL; i++) {
    tma_prefetch(&p.maps[i % 2], tile.batch, tile.first_token, tile.head * (int)p.group.value,
                 i / 2 * PANEL);
  }
}

// Loads the first step there is, from `key` of a tile's run on.
template <int WIDTH>
DEVICE void load_keys(const DenseParams &p, DenseMemory<WIDTH> &memory, int index, int b, int key) {
  while (key >= memory.tiles[index].runs[b].end) {
    if (++b == DENSE_BRANCHES) b = 0, index++;
    if (index == memory.tile_count) return;
    key = memory.tiles[index].runs[b].begin;
  }
  const TokenTile &tile = memory.tiles[index];
  load_pair(p, memory.keys, p.branches[b].maps, &memory.keys_full,
            {tile.batch, tile.runs[b].first_key + key, tile.head}, tile.runs[b].end_key, KEYS);
}

// A quad of lanes has four rows, two in each half. Its lane 2 * half + r looks after row r of that
// half, and tells the others.
DEVICE int row_in_tile(int half, int r) {
  return threadIdx.x / TILE_THREADS * 128 + half * 64 + product_row() + 8 * r;
}

// Its token is negative if the row is spare.
DEVICE HeadRow query_at(const DenseParams &p, const TokenTile &tile, int row) {
  const int token = divide(row, p.group), group = (int)p.group.value;
  const bool used = token < min(p.tile_tokens, tile.end_token - tile.first_token);
  return {tile.batch, used ? tile.first_token + token : -1, (tile.head - token) * group + row};
}

// With e = exp(logit - max), P = factor * e and dS = (factor * dP - offset) * e.
struct Factors {
  float max, factor, offset;
};

struct OwnRow {
  int2 keys;  // that it sees
  Factors alone, with_selection;
  uint32_t merged;  // see Plan
};

DEVICE OwnRow load_own_row(const DenseParams &p, const TokenTile &tile, int b) {
  const BranchParams &branch = p.branches[b];
  const HeadRow at = query_at(p, tile, row_in_tile(threadIdx.x % 4 / 2, threadIdx.x % 2));
  OwnRow row = {};
  if (at.token < 0) return row;
  const int64_t token = (int64_t)at.batch * p.rows + at.token;
  const int64_t number = token * p.heads * p.group.value + at.head;
  const float lse = ((const float *)branch.lse.data)[offset_of(branch.lse, at)];
  const float delta = branch.delta[number];
  float factor = to_float(((const bf16 *)branch.correction.data)[offset_of(branch.correction, at)]);
  RowStatistics selection = {};
  float selection_max = 0;
  if (b == DENSE_WINDOW && p.merged) {
    row.merged = p.merged[token * p.heads + tile.head], selection = p.statistics[number];
    selection_max = ((const float *)p.selection_lse.data)[offset_of(p.selection_lse, at)];
  }
  if (given(&branch.gate)) factor *= load_float(&branch.gate, offset_of(branch.gate, at));
  row.keys = visible_keys(branch, tile.position + at.token - tile.first_token,
                          tile.runs[b].end_key - tile.runs[b].first_key);
  row.alone = {lse, factor, factor * delta};
  const float max = fminf(lse, selection_max), own = factor * fast_exp2((max - lse) * LOG2_E);
  const float other = selection.factor * fast_exp2((max - selection_max) * LOG2_E);
  row.with_selection = {max, own + other, own * delta + other * selection.delta};
  return row;
}

// What a lane knows of its own row in one step.
struct StepRow {
  Factors factors;
  int keys;    // it sees those from keys % 256 up to keys / 256
  bool plain;  // in the whole warp, each row sees all keys and has an ordinary max
};

DEVICE StepRow step_row(const OwnRow &row, int key) {
  const unsigned back = (row.keys.y - 1 - key) >> 6;
  const bool merged = (back < 32) & (row.merged >> back % 32);
  const Factors factors = merged ? row.with_selection : row.alone;
  const int keys = min(max(row.keys.x - key, 0), KEYS) + 256 * min(max(row.keys.y - key, 0), KEYS);
  return {factors, keys,
          (bool)__all_sync(ALL_LANES, keys == 256 * KEYS && fabsf(factors.max) <= MAX_FAST_LOGIT)};
}

template <typename Value>
DEVICE void ask_quad(Value own, int half, Value *values) {
#pragma unroll
  for (int r = 0; r < 2; r++) values[r] = __shfl_sync(ALL_LANES, own, 2 * half + r, 4);
}

// Turns S into e. Beside a large max the logits are rounded as in forward.
DEVICE void exponentiate(float (&s)[KEYS / 2], const StepRow &row, int half, float scale) {
  float max[2];
  ask_quad(row.factors.max, half, max);
  if (row.plain) {
#pragma unroll
    for (int i = 0; i < KEYS / 2; i++)
      s[i] = fast_exp2(fmaf(s[i], scale * LOG2_E, max[fragment_half(i)] * -LOG2_E));
    return;
  }
  int keys[2];
  ask_quad(row.keys, half, keys);
  uint32_t seen[2][2];  // from this lane's first column on, in halves of 32 keys
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const auto below = [](int count) { return count < KEYS ? (1ULL << count) - 1 : ~0ULL; };
    const uint64_t bits = (below(keys[r] >> 8) & ~below(keys[r] & 255)) >> fragment_column(0);
    seen[r][0] = (uint32_t)bits, seen[r][1] = (uint32_t)(bits >> 32);
  }
#pragma unroll
  for (int i = 0; i < KEYS / 2; i++) {
    const float exponent = fminf(__fmul_rn(s[i], scale) - max[fragment_half(i)], MAX_LAG);
    const bool shown = seen[fragment_half(i)][i / 16] >> (i / 4 % 4 * 8 + i % 2) & 1;
    s[i] = fast_exp2(shown ? exponent * LOG2_E : -INFINITY);
  }
}

// Starts x += scores^T queries over one warpgroup's rows.
template <typename Scores, typename Queries>
DEVICE void start_key_gradient(float *x, Scores scores, Queries queries, int warpgroup, bool add) {
#pragma unroll
  for (int step = 0; step < ROWS / 2 / 16; step++) {
    wgmma_shared<bf16, Queries::WIDTH, true, true>(
        x, mn_major_descriptor(from_row(scores, warpgroup * ROWS / 2), step),
        mn_major_descriptor(from_row(queries, warpgroup * ROWS / 2), step), add || step > 0);
  }
}

// Adds the step to dq, and leaves P and dS in shared memory. The last product is still running.
template <int WIDTH>
DEVICE void differentiate_rows(Tiles<WIDTH> tiles, const StepRow &row, float scale,
                               float (&dq)[2][WIDTH / 2], Operand<bf16, KEYS> &ds) {
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int first = tiles.warpgroup * ROWS / 2 + half * 64;
    float s[KEYS / 2], dp[KEYS / 2], factor[2], offset[2];
    wgmma_fence();
    start_gemm_nt<bf16>(s, from_row(queries_of(tiles, 0), first), keys_of(tiles, 0));
    wgmma_commit();
    start_gemm_nt<bf16>(dp, from_row(queries_of(tiles, 1), first), keys_of(tiles, 1));
    wgmma_commit();
    ask_quad(row.factors.factor, half, factor);
    ask_quad(row.factors.offset, half, offset);
    wgmma_wait<1>();
    hold_registers(s);
    exponentiate(s, row, half, scale);

    if (half == 0) named_barrier_sync(OWN_ROWS_FREE + tiles.warpgroup, THREADS);
    Operand<bf16, KEYS> weights;
#pragma unroll
    for (int i = 0; i < KEYS / 2; i += 2) {
      const float f = factor[fragment_half(i)];
      weights.words[i / 2] = pack_pair<bf16>(s[i] * f, s[i + 1] * f);
    }
    share_operand(from_row(scores_of(tiles, 1), first), weights);
    await_products<true>(dp);
#pragma unroll
    for (int i = 0; i < KEYS / 2; i++)
      dp[i] = s[i] * fmaf(dp[i], factor[fragment_half(i)], -offset[fragment_half(i)]);
    round_fragment(&ds, dp);
    share_operand(from_row(scores_of(tiles, 0), first), ds);
    hold_registers(dq[half]);
    wgmma_fence();
    start_gemm_nn(dq[half], ds, keys_of(tiles, 0));
    wgmma_commit();
  }
}

template <int WIDTH>
DEVICE void add_query_gradients(const DenseParams &p, const TokenTile &tile,
                                const float (&dq)[2][WIDTH / 2]) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    uint4 vectors[WIDTH / QUAD_COLUMNS];
    round_quad_row<bf16, COUNT_OF(vectors)>(dq[i / 2] + i % 2 * 2, p.scale, vectors);
    const HeadRow at = query_at(p, tile, row_in_tile(i / 2, i % 2));
#pragma unroll
    for (int n = 0; n < COUNT_OF(vectors); n++) {
      const int column = n * QUAD_COLUMNS + threadIdx.x % 4 * 8;
      if (at.token >= 0 && column < p.widths[0])
        add_to_vector<bf16>((uint4 *)((bf16 *)p.dq.data + offset_of(p.dq, at) + column),
                            vectors[n]);
    }
  }
}

template <int WIDTH>
DEVICE void run_tile(const DenseParams &p, DenseMemory<WIDTH> &memory, int index, unsigned &steps) {
  const TokenTile &tile = memory.tiles[index];

  const int last = tile.runs[DENSE_WINDOW].begin < tile.runs[DENSE_WINDOW].end ? DENSE_WINDOW
                                                                               : DENSE_COMPRESSION;
  float dq[2][WIDTH / 2] = {};
#pragma unroll 1
  for (int b = 0; b <= last; b++) {
    const Run &run = tile.runs[b];
    if (run.begin >= run.end) continue;
    const OwnRow own = load_own_row(p, tile, b);
    mbarrier_wait(shared_address(&memory.queries_full), index % 2);
#pragma unroll 1
    for (int key = run.begin; key < run.end; key += KEYS, steps++) {
      const Tiles<WIDTH> tiles = tiles_of(memory);
      const int warpgroup = tiles.warpgroup;
      Operand<bf16, KEYS> ds;
      mbarrier_wait(shared_address(&memory.keys_full), steps % 2);
      differentiate_rows(tiles, step_row(own, key), p.scale, dq, ds);

      const auto scores = scores_of(tiles, warpgroup);
      const auto queries = queries_of(tiles, warpgroup);
      float x[WIDTH / 2];
      fence_async_proxy();
      named_barrier_sync(OWN_ROWS_WRITTEN + warpgroup, TILE_THREADS);
      wgmma_fence();
      start_key_gradient(x, scores, queries, warpgroup, false);
      wgmma_commit();
      wgmma_wait<1>();
      __syncthreads();
      start_key_gradient(x, scores, queries, 1 - warpgroup, true);
      wgmma_commit();
      const int left = b == last ? run.end - key : INT32_MAX;
      if (uniform_warp_index() == 0 && elect_one()) {
        load_keys(p, memory, index, b, key + KEYS);
        if (left <= KEYS) prefetch_queries(p, memory, index + 1);
      }
      __syncwarp();
      await_products<true>(x, dq[0], dq[1]);
      named_barrier_arrive(OWN_ROWS_FREE + 1 - warpgroup, THREADS);
      if (left <= KEYS) {
        __syncthreads();
        if (uniform_warp_index() == 0 && elect_one()) load_queries(p, memory, index + 1);
        __syncwarp();
      }

      const BranchParams &branch = p.branches[b];
      const int first = run.first_key + key + product_row();
      const int64_t row = (int64_t)(tile.batch * p.heads + tile.head) * branch.keys + first;
#pragma unroll
      for (int r = 0; r < 2; r++) {
        if (branch.sums[warpgroup] && key + product_row() + 8 * r < run.end)
          add_row<true>(branch.sums[warpgroup], row + 8 * r, p.widths[warpgroup], 0, x, r);
      }
    }
  }
  if (given(&p.dq)) add_query_gradients<WIDTH>(p, tile, dq);
}

template <int WIDTH>
static __global__ void __launch_bounds__(THREADS, 1)
    dense_bwd_kernel(const __grid_constant__ DenseParams p) {
  auto &memory = *(DenseMemory<WIDTH> *)dynamic_shared();
  const int warpgroup = uniform_warp_index() / 4;
  if (threadIdx.x < 32) list_tiles(p, memory);
  if (threadIdx.x == 0) {
    mbarrier_init(shared_address(&memory.queries_full), 1);
    mbarrier_init(shared_address(&memory.keys_full), 1);
    fence_mbarrier_init();
  }
  if (threadIdx.x >= p.tile_tokens * p.group.value) {  // a spare row, which no load reaches
    for (int i = 0; i < 2 * WIDTH / 8; i++) {
      store_shared(shared_address(memory.queries) + (i / 8 * ROWS + threadIdx.x) * 128 + i % 8 * 16,
                   make_uint4(0, 0, 0, 0));
    }
    fence_async_proxy();
  }
  __syncthreads();
  const int tiles = __shfl_sync(ALL_LANES, memory.tile_count, 0);
  if (threadIdx.x == 0 && tiles > 0) {
    load_queries(p, memory, 0);
    load_keys(p, memory, 0, 0, memory.tiles[0].runs[0].begin);
  }
  __syncwarp();
  named_barrier_arrive(OWN_ROWS_FREE + 1 - warpgroup, THREADS);
  unsigned steps = 0;
#pragma unroll 1
  for (int index = 0; index < tiles; index++) run_tile(p, memory, index, steps);
  __syncwarp();
  named_barrier_sync(OWN_ROWS_FREE + warpgroup, THREADS);
}

static Status map_pair(const SelectParams *p, TensorMap *maps, const Tensor *first,
                       const Tensor *second, int tokens, int heads) {
  const auto make = given(&p->cu_q) ? make_packed_tensor_map : make_tensor_map;
  const int box[4] = {1, tokens, heads, PANEL};
  TRY(make(&maps[0], first, box, PANEL_ROW_BYTES));
  return make(&maps[1], second, box, PANEL_ROW_BYTES);
}

Status dense_bwd_sm90(const Plan *plan, const SelectBwdParams *all, const KeySums *sums,
                      const Call *call) {
  const SelectParams *p = &plan->p;
  DenseParams params = {{}, {}, p->cu_q, p->cu_k, p->dq, p->lse, plan->statistics, plan->merged};
  params.group = plan->by_group, params.scale = (float)p->scale;
  params.rows = (int)p->q.shape[1], params.keys = (int)p->k.shape[1];
  params.heads = (int)p->k.shape[2];
  params.widths[0] = (int)p->k.shape[3], params.widths[1] = (int)p->v.shape[3];
  params.tile_tokens = ROWS / plan->group;
  params.head_tiles = (int)tile_count(&p->cu_q, params.rows, params.tile_tokens);
  params.tiles = (int)p->q.shape[0] * params.heads * params.head_tiles;
  TRY(map_pair(p, params.maps, &p->q, &p->dout, params.tile_tokens, plan->group));
  for (int b = 0; b < DENSE_BRANCHES; b++) {
    const DenseBranch &from = all->dense[b];
    const Branch &mixed = p->branches[1 + b];
    BranchParams &to = params.branches[b];
    to.stride = BY_ONE;
    if (!given(&mixed.delta) || element_count(&from.k) == 0) continue;
    TRY(map_pair(p, to.maps, &from.k, &from.v, KEYS, 1));
    to.lse = from.lse, to.correction = from.correction, to.gate = mixed.gate;
    to.delta = (const float *)mixed.delta.data, to.keys = (int)from.k.shape[1];
    to.sums[0] = sums[b].dk, to.sums[1] = sums[b].dv;
    to.cu_k = b == DENSE_WINDOW ? p->cu_k : all->cu_cmp;
    to.left = b == DENSE_WINDOW ? (int)all->window - 1 : NSA_MAX_LENGTH;
    if (b == DENSE_COMPRESSION)
      to.overlap = (int)(all->size - all->stride), to.stride = make_divisor(all->stride);
  }
  const int64_t blocks =
      min64(round_up(ceil_div(params.tiles, BLOCK_TILES), call->multiprocessors), params.tiles);
  if (max64(p->k.shape[3], p->v.shape[3]) <= 64)
    return launch<dense_bwd_kernel<64>>(call, {blocks, THREADS, sizeof(DenseMemory<64>)}, params);
  return launch<dense_bwd_kernel<128>>(call, {blocks, THREADS, sizeof(DenseMemory<128>)}, params);
}

}  // namespace nsa
