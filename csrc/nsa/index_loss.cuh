// The indexer's loss (index_loss.h) on tensor cores.
//
// A block of four warps keeps KEYS keys of k and of k_index in shared memory, and goes through the
// tokens that attend to them, 64 at a step. Those come from the sorted lists of workspace.cuh, or
// in the warm-up are all that follow. The tokens are the rows of each product and the group's heads
// come in turn, so the mean over any group is a sum of fragments. q_index comes last, as one more
// head. Each warp gathers its own 16 rows, and waits for no other until the product for dk. On mma
// a block may have a second warpgroup, which shares the keys and takes every other step.
//
// With lists, index_lse_kernel first writes each selection's part of the indexer's lse.
//
// Results are added by atomics. Where they must repeat, they are first rounded to a grid on which
// sums in fp64 are exact, and so do not depend on their order.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/online_softmax.cuh"
#include "nsa/index_loss.h"
#include "nsa/tiles.cuh"
#include "nsa/workspace.cuh"

namespace nsa {

struct LossPlan {
  Plan lists;  // one chunk; the warm-up has only `p`, `group` and `kv_tiles`
  Indexer x;
  int slices, index_slices;      // of a head
  int64_t to_next_head;          // in bytes, from the last slice of a head of q
  int second_stages;             // the offset in shared memory of a second warpgroup's
  int splits;                    // in the warm-up, the parts of each sequence's queries
  float *lse_parts;              // [B, TQ, H, token_selections], for index_lse_kernel alone
  double *divergence, *dq, *dk;  // exact sums; without them, gradients go straight to x's
  float *largest;                // with those: the largest finite magnitude in x.q and in x.k
};

// Heads are cut into *slices* of this many bytes, so that their sizes need no instantiations.
constexpr int SLICE_BYTES = 256, TOKENS = 64, STAGE_BYTES = TOKENS * SLICE_BYTES;

template <typename T, int ROWS>
using Slice = SharedTile<ROWS, SLICE_BYTES / sizeof(T), sizeof(T)>;

HOST_DEVICE int row_bytes(const Tensor &t) { return (int)t.shape[3] * dtype_size(t.dtype); }

// Rows of exact sums are padded to 8 columns, and each 8 are in the order 0 2 4 6 1 3 5 7, so that
// a quad's atomics fall in one sector.
HOST_DEVICE int exact_width(const Tensor &t) { return ((int)t.shape[3] + 7) / 8 * 8; }
DEVICE int exact_place(int column) { return column / 8 * 8 + column % 2 * 4 + column % 8 / 2; }

// A block's keys, and the tokens that it takes.
struct KeyTile {
  int batch, head;
  int first_key, keys;
  int shift;              // as in WorkItem
  const int *selections;  // or NULL: entry e is then token `origin` - e
  int origin, entries;
};

DEVICE int last_row(Span span) { return (int)(span.start + span.length) - 1; }

// Neighbouring blocks take the same part of a sequence's queries, which therefore stay in L2.
template <int KEYS>
DEVICE KeyTile dense_key_tile(const LossPlan &plan) {
  const SelectParams &p = plan.lists.p;
  const int rest = blockIdx.x / plan.lists.kv_tiles, batch_head = rest / plan.splits;
  const RowTile keys = find_rows(&p.cu_k, p.k.shape[1], KEYS, blockIdx.x % plan.lists.kv_tiles);
  if (keys.count == 0) return {};
  const Span q = sequence_span(&p.cu_q, keys.sequence, p.q.shape[1]);
  const int last_key = last_row(sequence_span(&p.cu_k, keys.sequence, p.k.shape[1]));
  const int heads = (int)p.k.shape[2], tokens = min((int)q.length, last_key + 1 - keys.first);
  const int part = ((int)q.length - 1) / (plan.splits * TOKENS) * TOKENS + TOKENS;
  const int later = rest % plan.splits * part;
  KeyTile tile = {batch_head / heads, batch_head % heads, keys.first, keys.count};
  tile.shift = last_key - last_row(q), tile.origin = last_row(q) - later;
  tile.entries = min(tokens - later, part);
  return tile;
}

DEVICE KeyTile listed_key_tile(const Plan &lists) {
  if ((int)blockIdx.x >= lists.queues->items) return {};
  const WorkItem item = lists.items[blockIdx.x];
  const QuerySlab slab = slab_of(&lists, item.slab);
  KeyTile tile = {slab.batch, slab.head, item.first_key, item.keys, item.shift};
  tile.selections = lists.entries + (int64_t)item.slab * lists.slab_selections + item.first_entry;
  tile.origin = slab.first_token, tile.entries = item.entries;
  return tile;
}

// The vote tells the compiler that the warp stays together.
DEVICE bool has_entry(const KeyTile &tile, int first) {
  return __all_sync(ALL_LANES, first < tile.entries);
}

DEVICE int key_head(const Tensor &t, const KeyTile &tile) { return t.shape[2] > 1 ? tile.head : 0; }

template <int KEYS>
DEVICE void copy_keys(uint32_t to, const Tensor &t, const KeyTile &tile) {
  for (int done = 0; done < row_bytes(t); done += SLICE_BYTES, to += KEYS * SLICE_BYTES) {
#pragma unroll 2
    for (int row = threadIdx.x / 8; row < KEYS; row += TILE_THREADS / 8) {
      const int key = tile.first_key + min(row, tile.keys - 1);
      const int64_t offset = offset_of(&t, tile.batch, key, key_head(t, tile));
      copy_row_async(Slice<float, KEYS>{to}, row,
                     (const char *)t.data + offset * dtype_size(t.dtype) + done,
                     row < tile.keys ? row_bytes(t) - done : 0);
    }
  }
}

// A warp's 16 rows of a step. Lane n stands for row n % 16.
struct Entry {
  int token;  // rows past the last entry repeat it
  int index;  // among the token's selections, or -1 in such a row
};

DEVICE Entry read_entry(const Plan &lists, const KeyTile &tile, int first) {
  const int wanted = first + warp_row() + lane_index() % 16;
  const int number = min(wanted, tile.entries - 1);
  Entry entry = {tile.origin - number, 0};
  if (tile.selections) {
    const int selection = tile.selections[number];
    const int token = divide(selection, lists.by_token_selections);
    entry = {tile.origin + token, selection - token * lists.token_selections};
  }
  return {entry.token, wanted == number ? entry.index : -1};
}

// What the lanes hold for each of a lane's two rows of a fragment.
DEVICE int of_fragment_row(int value, int half) {
  return __shfl_sync(ALL_LANES, value, lane_index() / 4 + 8 * half);
}

// Those two rows.
struct TokenRows {
  int numbers[2];  // in [B, TQ, H], or -1
  int last[2];     // the last key seen, less the lane's first column
};

DEVICE TokenRows token_rows(const SelectParams &p, const KeyTile &tile, Entry entry) {
  const int token = entry.token;
  const int number = (tile.batch * (int)p.q.shape[1] + token) * (int)p.k.shape[2] + tile.head;
  const int last = min(token + tile.shift - tile.first_key, tile.keys - 1);
  TokenRows rows;
#pragma unroll
  for (int h = 0; h < 2; h++) {
    rows.numbers[h] = of_fragment_row(entry.index < 0 ? -1 : number, h);
    rows.last[h] = of_fragment_row(entry.index < 0 ? -1 : last, h) - lane_index() % 4 * 2;
  }
  return rows;
}

DEVICE bool is_hidden(const TokenRows &rows, int i) {
  return i / 4 * 8 + i % 2 > rows.last[fragment_half(i)];
}

// A lane copies a vector from each panel of its warp's rows lane / 8 + 4i. These are the first.
struct Sources {
  const char *rows[4];
};

DEVICE Sources find_sources(const Tensor &t, int batch, int token, int head, int done = 0) {
  const char *row = (const char *)t.data + offset_of(&t, batch, token, head) * dtype_size(t.dtype);
  Sources sources;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const int64_t own = __shfl_sync(ALL_LANES, (int64_t)(row + done), 4 * i + lane_index() / 8);
    sources.rows[i] = (const char *)own + lane_index() % 8 * 16;
  }
  return sources;
}

// Whatever lies past the rows' first `bytes` becomes zero.
DEVICE void copy_rows(uint32_t stage, const Sources &sources, int bytes) {
  const int row = warp_row() + lane_index() / 8, vector = lane_index() % 8;
  const auto copy = [&](int left) {
#pragma unroll
    for (int i = 0; i < 8; i++) {
      copy_async(stage + vector_offset<Slice<float, TOKENS>>(row + i / 2 * 4, i % 2 * 8 + vector),
                 sources.rows[i / 2] + i % 2 * 128, max(min(left - i % 2 * 128, 16), 0));
    }
  };
  bytes >= SLICE_BYTES ? copy(SLICE_BYTES) : copy(bytes - 16 * vector);  // the first is far cheaper
}

// Fetches a slice of q_index, and waits for it.
DEVICE void fetch_index_queries(uint32_t stage, const Tensor &q, const KeyTile &tile, int token,
                                int slice) {
  const int done = slice * SLICE_BYTES;
  __syncwarp();
  copy_rows(stage, find_sources(q, tile.batch, token, tile.head, done), row_bytes(q) - done);
  copy_async_commit();
  copy_async_wait<0>();
  __syncwarp();
}

// The warp's rows of a stage, as wgmma's left operand.
template <typename T>
DEVICE Operand<T, SLICE_BYTES / 2> load_operand(Slice<T, TOKENS> rows) {
  const int row = warp_row() + lane_index() % 16;
  Operand<T, SLICE_BYTES / 2> a;
#pragma unroll
  for (int step = 0; step < SLICE_BYTES / 32; step++)
    load_matrices(a.words + 4 * step, rows.address + vector_offset<Slice<T, TOKENS>>(
                                                         row, 2 * step + lane_index() / 16));
  return a;
}

// Starts s = (or +=) a keys^T, for as many keys as s has room for.
template <typename T, int COUNT, int DEPTH, typename Keys>
DEVICE void start_scores(float (&s)[COUNT], const Operand<T, DEPTH> &a, Keys keys,
                         bool accumulate) {
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < DEPTH / 16; step++)
    wgmma_registers<T, 2 * COUNT>(s, a.words + 4 * step, k_major_descriptor(keys, step),
                                  accumulate || step > 0);
  wgmma_commit();
}

// s = (or +=) rows keys^T. Calls refill() as soon as the warp has read its rows.
template <typename T, bool HOPPER, int KEYS, typename Refill>
DEVICE void multiply_rows(float (&s)[KEYS / 2], Slice<T, TOKENS> rows, Slice<T, KEYS> keys,
                          bool accumulate, Refill refill) {
  [[maybe_unused]] Operand<T, SLICE_BYTES / 2> a;  // wgmma reads it until it is waited for
  if constexpr (HOPPER) {
    a = load_operand<T>(rows);
    start_scores(s, a, keys, accumulate);
  } else {
    if (!accumulate) clear_fragment(s);
    gemm_nt<T>(s, rows, warp_row(), keys);
  }
  __syncwarp();
  refill();
  await_products<HOPPER>(s);
}

// Shared memory holds one stage of gathered rows, and the slices of k_index.
template <typename T, bool HOPPER, int KEYS>
static __global__ void __launch_bounds__(TILE_THREADS, 3)
    index_lse_kernel(const __grid_constant__ LossPlan plan) {
  const Plan &lists = plan.lists;
  const KeyTile tile = listed_key_tile(lists);
  if (!has_entry(tile, 0)) return;
  const uint32_t stage = shared_address(dynamic_shared()), keys = stage + STAGE_BYTES;
  copy_keys<KEYS>(keys, plan.x.k, tile);
  copy_async_commit();
  Entry next = read_entry(lists, tile, 0);
  await_tiles<HOPPER>();
  for (int first = 0; has_entry(tile, first); first += TOKENS) {
    const Entry entry = next;
    next = read_entry(lists, tile, first + TOKENS);
    float s[KEYS / 2] = {};
#pragma unroll 1
    for (int slice = 0; slice < plan.index_slices; slice++) {
      fetch_index_queries(stage, plan.x.q, tile, entry.token, slice);
      multiply_rows<T, HOPPER, KEYS>(s, {stage}, {keys + slice * KEYS * SLICE_BYTES}, true, [] {});
    }
    const TokenRows rows = token_rows(lists.p, tile, entry);
#pragma unroll
    for (int i = 0; i < KEYS / 2; i++)
      s[i] = is_hidden(rows, i) ? -INFINITY : __fmul_rn(s[i], (float)plan.x.scale);
    OnlineSoftmax softmax = begin_softmax();
    update_row_max<true>(&softmax, s, 1);
    exponentiate(&softmax, s);
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const int64_t place =
          (int64_t)rows.numbers[h] * lists.token_selections + of_fragment_row(entry.index, h);
      const float lse = finish_softmax(softmax, h).lse;
      if (rows.numbers[h] >= 0 && lane_index() % 4 == 0) plan.lse_parts[place] = lse;
    }
  }
}

// The loss's shared memory holds two stages of gathered rows, their lse, and the slices of k and of
// k_index. A second warpgroup's stages and lse follow.
constexpr int LSE_OFFSET = 2 * STAGE_BYTES, KEYS_OFFSET = LSE_OFFSET + 1024;

template <bool HOPPER>
DEVICE char *own_stages(const LossPlan &plan) {
  return dynamic_shared() + (HOPPER ? 0 : own_warpgroup() * plan.second_stages);
}

// Where a warp stands in gathering a step's rows.
struct Gather {
  Sources sources;
  const float *lse;
  int bytes, heads;  // that are left: of this head, and after it
};

DEVICE Gather aim_at(const Tensor &t, const Tensor &lse, HeadRow row, int later_heads) {
  return {find_sources(t, row.batch, row.token, row.head),
          (const float *)lse.data + offset_of(&lse, row.batch, row.token, row.head), row_bytes(t),
          later_heads};
}

// Starts the copy of the next slice, if there is one, and of its rows' lse.
template <typename T, bool HOPPER>
DEVICE void gather_next(const LossPlan &plan, const KeyTile &tile, int token, Gather &gather,
                        int stage) {
  if (gather.heads >= 0) {
    const uint32_t memory = shared_address(own_stages<HOPPER>(plan));
    const int row = stage * TOKENS + warp_row() + lane_index();
    copy_rows(memory + stage * STAGE_BYTES, gather.sources, gather.bytes);
    if (lane_index() < 16) copy_async_word(memory + LSE_OFFSET + 4 * row, gather.lse, true);
    const bool ends = gather.bytes <= SLICE_BYTES;
#pragma unroll
    for (int i = 0; i < 4; i++) gather.sources.rows[i] += ends ? plan.to_next_head : SLICE_BYTES;
    gather.lse += ends ? plan.x.target_lse.stride[2] : 0;
    gather.bytes = ends ? (int)(plan.lists.p.q.shape[3] * sizeof(T)) : gather.bytes - SLICE_BYTES;
    gather.heads -= ends;
    if (RARELY(ends && gather.heads == 0))
      gather = aim_at(plan.x.q, plan.x.lse, {tile.batch, token, tile.head}, 0);
  }
  copy_async_commit();
}

// Starts the copies into both stages.
template <typename T, bool HOPPER>
DEVICE Gather start_gather(const LossPlan &plan, const KeyTile &tile, int token) {
  const int group = plan.lists.group;
  Gather gather =
      aim_at(plan.lists.p.q, plan.x.target_lse, {tile.batch, token, tile.head * group}, group);
#pragma unroll 1
  for (int stage = 0; stage < 2; stage++) gather_next<T, HOPPER>(plan, tile, token, gather, stage);
  return gather;
}

// Adds one head's weights to `sums`. Only fp32 needs the subtraction to come first.
template <typename T, int COUNT>
DEVICE void add_weights(float (&sums)[COUNT], const float (&s)[COUNT], float scale,
                        const float *lse) {
  const float unit = scale * LOG2_E, offset[2] = {lse[0] * -LOG2_E, lse[1] * -LOG2_E};
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    sums[i] += fast_exp2(is_f32<T> ? (__fmul_rn(s[i], scale) - lse[fragment_half(i)]) * LOG2_E
                                   : fmaf(s[i], unit, offset[fragment_half(i)]));
  }
}

// Rounds x to the last place of `anchor`. Sums of such values are exact while they are smaller.
DEVICE void add_exactly(double *sum, float x, double anchor) {
  atomicAdd(sum, (x + anchor) - anchor);
}

constexpr double DIVERGENCE_ANCHOR = 0x1.8p16;
// dz is at most 1 and usually tiny. This keeps it among the normal numbers of fp16.
constexpr float DZ_FACTOR = 0x1p15F;

// Turns the indexer's scores into DZ_FACTOR * dz, and adds to the rows' divergence.
template <int COUNT>
DEVICE void compare_with_target(const LossPlan &plan, float (&s)[COUNT],
                                const float (&weights)[COUNT], const float *lse,
                                const TokenRows &rows) {
  const float scale = (float)plan.x.scale, share = 1.0F / (float)plan.lists.group;
  float sums[2] = {};
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    const float mean = weights[i] * share, a = mean > 1 ? 1 : mean;
    const float log_r = (__fmul_rn(s[i], scale) - lse[fragment_half(i)]) * LOG2_E;
    const float dz = fast_exp2(log_r > 0 ? 0 : log_r) - a;
    const float term = fmaf(a * LN_2, fast_log2(fmaxf(a, FLT_MIN)) - log_r, dz);
    sums[fragment_half(i)] += is_hidden(rows, i) ? 0 : term;
    s[i] = is_hidden(rows, i) ? 0 : dz * DZ_FACTOR;
  }
#pragma unroll
  for (int h = 0; h < 2; h++) {
    const float sum = warp_sum<4>(sums[h]);
    if (rows.numbers[h] >= 0 && lane_index() % 4 == 0)
      add_exactly(plan.divergence + rows.numbers[h], sum, DIVERGENCE_ANCHOR);
  }
}

// Adds a b to a slice of dk or dq. `rows` are the numbers of the lane's two rows, or negative.
template <bool HOPPER, typename A, typename B>
DEVICE void add_product(const LossPlan &plan, bool to_keys, int slice, const int *rows, const A &a,
                        B b) {
  float d[B::WIDTH / 2] = {};
  begin_products<HOPPER>();
  multiply_nn<HOPPER>(d, a, b);
  commit_products<HOPPER>();
  await_products<HOPPER>(d);

  const Tensor &q = plan.x.q;
  const float factor = (float)plan.x.scale / DZ_FACTOR;
  const int first = slice * B::WIDTH, quad_lane = lane_index() % 4;
  if (double *exact = to_keys ? plan.dk : plan.dq; RARELY(exact)) {
    // A row's dz sums to at most 2 in magnitude, which bounds the gradients.
    const double terms = to_keys ? (double)(q.shape[1] * q.shape[2]) : 1;
    const double anchor = 16 * terms * fabs(plan.x.scale) * plan.largest[!to_keys];
#pragma unroll
    for (int h = 0; h < 2; h++) {
      double *to = exact + (int64_t)rows[h] * exact_width(q) + first + quad_lane;
      const int columns = rows[h] < 0 ? 0 : exact_width(q) - first;
#pragma unroll
      for (int column = 0; column < B::WIDTH; column += 8) {
        if (column >= columns) break;
        add_exactly(to + column, d[column / 2 + 2 * h] * factor, anchor);
        add_exactly(to + column + 4, d[column / 2 + 2 * h + 1] * factor, anchor);
      }
    }
    return;
  }
  // On Hopper neighbours trade pairs, which halves the requests to L2.
  const bool odd = HOPPER && quad_lane % 2;
  const int own = first + 2 * quad_lane + (odd ? 6 : 0);
#pragma unroll
  for (int h = 0; h < 2; h++) {
    float *to = (float *)(to_keys ? plan.x.dk.data : plan.x.dq.data) + rows[h] * q.shape[3] + own;
    const int columns = rows[h] < 0 ? 0 : (int)q.shape[3] - own;
#pragma unroll
    for (int column = 0; column < B::WIDTH; column += 16) {
      const float *y = d + column / 2 + 2 * h;
      const float x[4] = {y[0] * factor, y[1] * factor, y[4] * factor, y[5] * factor};
      if constexpr (HOPPER) {
        const float left = __shfl_xor_sync(ALL_LANES, odd ? x[0] : x[2], 1);
        const float right = __shfl_xor_sync(ALL_LANES, odd ? x[1] : x[3], 1);
        const float four[4] = {odd ? left : x[0], odd ? right : x[1], odd ? x[2] : left,
                               odd ? x[3] : right};
        if (column < columns) atomic_add_four((float4 *)(to + column), four);
      } else {
        if (column < columns) atomic_add_pair(to + column, x[0], x[1]);
        if (column + 8 < columns) atomic_add_pair(to + column + 8, x[2], x[3]);
      }
    }
  }
}

// Writes the warp's rows of dz to a stage.
template <typename T, int KEYS>
DEVICE void store_dz(char *stage, const Operand<T, KEYS> &dz) {
#pragma unroll
  for (int i = 0; i < COUNT_OF(dz.words); i++) {
    const int element = i * 4 / sizeof(T), byte = fragment_column(element) * sizeof(T);
    const int row = product_row() + 8 * fragment_half(element);
    *(uint32_t *)(stage + byte % 16 + vector_offset<Slice<T, TOKENS>>(row, byte / 16)) =
        dz.words[i];
  }
}

// Reads the 16 rows of dz^T from `key` on.
template <typename T>
DEVICE Operand<T, TOKENS> load_transposed(Slice<T, TOKENS> dz, int key) {
  using Tile = Slice<T, TOKENS>;
  const int lane = lane_index();
  Operand<T, TOKENS> a;
  if constexpr (is_f32<T>) {
#pragma unroll
    for (int i = 0; i < TOKENS / 2; i++) {
      const int own = key + lane / 4 + 8 * fragment_half(i);
      a.words[i] = load_shared_word(dz.address + vector_offset<Tile>(fragment_column(i), own / 4) +
                                    own % 4 * 4);
    }
  } else {
    const uint32_t offset = vector_offset<Tile>(lane / 16 * 8 + lane % 8, key / 8 + lane / 8 % 2);
#pragma unroll
    for (int step = 0; step < TOKENS / 16; step++)
      load_matrices<true>(a.words + 4 * step, from_row(dz, 16 * step).address + offset);
  }
  return a;
}

// dk += dz^T q_index. The last slice of q_index lies in `stage`, and dz goes through the other.
template <typename T, bool HOPPER, int KEYS>
DEVICE void add_dk(const LossPlan &plan, const KeyTile &tile, int token, const Operand<T, KEYS> &dz,
                   int stage) {
  const Tensor &k = plan.x.k;
  const uint32_t memory = shared_address(own_stages<HOPPER>(plan));
  const Slice<T, TOKENS> q = {memory + stage * STAGE_BYTES};
  store_dz(own_stages<HOPPER>(plan) + (1 - stage) * STAGE_BYTES, dz);
#pragma unroll 1
  for (int slice = plan.index_slices - 1; slice >= 0; slice--) {
    if (slice < plan.index_slices - 1) fetch_index_queries(q.address, plan.x.q, tile, token, slice);
    if constexpr (HOPPER) fence_async_proxy();
    sync_warpgroup<HOPPER>();
#pragma unroll 1
    for (int first = 0; first < KEYS; first += 64) {
      const int key = first + warp_row();
      if (!HOPPER && key >= KEYS) break;
      int rows[2];
#pragma unroll
      for (int h = 0; h < 2; h++) {
        const int own = key + lane_index() / 4 + 8 * h;
        const int row = tile.batch * (int)k.shape[1] + tile.first_key + own;
        rows[h] = own < tile.keys ? row * (int)k.shape[2] + key_head(k, tile) : -1;
      }
      add_product<HOPPER>(plan, true, slice, rows,
                          load_transposed<T>({memory + (1 - stage) * STAGE_BYTES}, key), q);
    }
    sync_warpgroup<HOPPER>();
  }
}

DEVICE void read_lse(uint32_t stages, int stage, float *lse) {
  const uint32_t first = stages + LSE_OFFSET + 4 * stage * TOKENS;
#pragma unroll
  for (int h = 0; h < 2; h++)
    lse[h] = __uint_as_float(load_shared_word(first + 4 * (product_row() + 8 * h)));
}

// Sums the group's weights, and leaves the indexer's scores in `s` and their lse in `lse`. Returns
// the stage that holds the last slice of q_index.
//
// On wgmma each half of the keys is multiplied while the other's scores become weights. The second
// half waits for the next head in `exponents`, since ptxas would not let that read `s`.
template <typename T, bool HOPPER, int KEYS>
DEVICE int score_heads(const LossPlan &plan, const KeyTile &tile, int token, Gather &gather,
                       uint32_t index_keys, float (&weights)[KEYS / 2], float (&s)[KEYS / 2],
                       float *lse) {
  const float scale = (float)plan.lists.p.scale;
  const uint32_t memory = shared_address(own_stages<HOPPER>(plan));
  [[maybe_unused]] float exponents[KEYS / 4] = {};
  for (int head = 0, stage = 1;; head++) {
    const bool indexer = head == plan.lists.group;
    const int slices = indexer ? plan.index_slices : plan.slices;
    const uint32_t first_keys =
        indexer ? index_keys : shared_address(dynamic_shared()) + KEYS_OFFSET;
    int slice = 0;
#pragma unroll 1
    do {
      stage ^= 1;
      const Slice<T, TOKENS> rows = {memory + stage * STAGE_BYTES};
      const Slice<T, KEYS> keys = {first_keys + slice * KEYS * SLICE_BYTES};
      const auto refill = [&] { gather_next<T, HOPPER>(plan, tile, token, gather, stage); };
      copy_async_wait<1>();
      __syncwarp();
      if constexpr (HOPPER) {
        auto &halves = (float(&)[2][KEYS / 4]) s, &sums = (float(&)[2][KEYS / 4]) weights;
        const auto a = load_operand<T>(rows);
        start_scores(halves[0], a, keys, slice > 0);
        if (head > 0 && slice == 0) {
#pragma unroll
          for (int i = 0; i < KEYS / 4; i++) sums[1][i] += fast_exp2(exponents[i]);
        }
        read_lse(memory, stage, lse);
        hold_registers(sums[1]);
        start_scores(halves[1], a, from_row(keys, KEYS / 2), slice > 0);
        __syncwarp();
        refill();
        wgmma_wait<1>();
        hold_registers(halves[0]);
        if (!indexer && slice == slices - 1) add_weights<T>(sums[0], halves[0], scale, lse);
        await_products<HOPPER>(halves[1]);
#pragma unroll
        for (int i = 0; i < KEYS / 4; i++)
          exponents[i] = fmaf(halves[1][i], scale * LOG2_E, lse[fragment_half(i)] * -LOG2_E);
      } else {
        read_lse(memory, stage, lse);
        multiply_rows<T, HOPPER, KEYS>(s, rows, keys, slice > 0, refill);
      }
    } while (++slice < slices);
    if (indexer) return stage;
    if constexpr (!HOPPER) add_weights<T>(weights, s, scale, lse);
  }
}

template <typename T, bool HOPPER, int KEYS>
static __global__ void __launch_bounds__((HOPPER ? 1 : 2) * TILE_THREADS, HOPPER ? 2 : 1)
    index_loss_kernel(const __grid_constant__ LossPlan plan) {
  const Plan &lists = plan.lists;
  const SelectParams &p = lists.p;
  const KeyTile tile = given(&p.indices) ? listed_key_tile(lists) : dense_key_tile<KEYS>(plan);
  if (!has_entry(tile, 0)) return;
  const uint32_t keys = shared_address(dynamic_shared()) + KEYS_OFFSET;
  const uint32_t index_keys = keys + plan.slices * KEYS * SLICE_BYTES;
  const int first = HOPPER ? 0 : own_warpgroup() * TOKENS;
  const int stride = HOPPER ? TOKENS : blockDim.x / TILE_THREADS * TOKENS;
  if (first == 0) copy_keys<KEYS>(keys, p.k, tile), copy_keys<KEYS>(index_keys, plan.x.k, tile);
  copy_async_commit();
  Entry entry = read_entry(lists, tile, first);
  Gather gather = start_gather<T, HOPPER>(plan, tile, entry.token);
  await_tiles<HOPPER>();
  if (!HOPPER && !has_entry(tile, first)) return;

  for (int next = first + stride;; next += stride) {
    const Entry next_entry = read_entry(lists, tile, next);
    float weights[KEYS / 2] = {}, s[KEYS / 2] = {}, lse[2];
    const int stage =
        score_heads<T, HOPPER, KEYS>(plan, tile, entry.token, gather, index_keys, weights, s, lse);
    const TokenRows rows = token_rows(p, tile, entry);
    compare_with_target(plan, s, weights, lse, rows);
    Operand<T, KEYS> dz;
    round_fragment(&dz, s);
    if (given(&plan.x.dk)) add_dk<T, HOPPER>(plan, tile, entry.token, dz, stage);
    const bool more = has_entry(tile, next);
    entry = next_entry;
    if (more) gather = start_gather<T, HOPPER>(plan, tile, entry.token);
#pragma unroll 1
    for (int slice = 0; given(&plan.x.dq) && slice < plan.index_slices; slice++) {
      add_product<HOPPER>(plan, false, slice, rows.numbers, dz,
                          Slice<T, KEYS>{index_keys + slice * KEYS * SLICE_BYTES});
    }
    if (!more) return;
  }
}

template <typename T, bool HOPPER, int KEYS>
static Status launch_index_loss(const LossPlan *plan, const Call *call, int64_t blocks) {
  const int index_bytes = plan->index_slices * KEYS * SLICE_BYTES;
  if (plan->lse_parts) {
    return launch<index_lse_kernel<T, HOPPER, KEYS>>(
        call, {blocks, TILE_THREADS, STAGE_BYTES + index_bytes}, *plan);
  }
  const int common = plan->slices * KEYS * SLICE_BYTES + index_bytes;
  const int warpgroups = HOPPER ? 1 : count_warpgroups(call, common, KEYS_OFFSET);
  const Grid grid = {blocks, warpgroups * TILE_THREADS, common + warpgroups * KEYS_OFFSET};
  LossPlan placed = *plan;
  placed.second_stages = KEYS_OFFSET + common;
  return launch<index_loss_kernel<T, HOPPER, KEYS>>(call, grid, placed);
}

// Tiles of 64 or 128 keys, in fp16 or bf16.
Status index_loss_sm90(const LossPlan *plan, const Call *call, int64_t blocks, int keys);

}  // namespace nsa
