// Selection's forward. Neighbouring tokens choose some of the same blocks, and some of their own.
//
// A *token tile* is a few neighbouring tokens of one sequence and KV head, with their query heads
// as 64 rows for each warpgroup. A warpgroup runs dense attention over the *union* of the blocks
// that enough of its tokens chose, one *step* for each KV tile, and weighs a key by how often a
// row's token chose it. Its tokens' other slots are *stragglers*. So the forward is:
//
//   find_unions.cu       lists each tile's steps, and marks the stragglers;
//   invert_indices.cu    sorts the stragglers by block;
//   select_partials.cuh  lets each block meet the gathered queries of its stragglers;
//   select_union_*.cu    takes each tile through its steps, and merges its tokens' partials.
//
// The last two take turns, one chunk (workspace.cuh) at a time.
//
// Where a group's partial is so large that the two passes of workspace.cuh move less, there are no
// stragglers. A tile then takes all its tokens' blocks, or if those are too many is *left out*.
#pragma once

#include "cuda/online_softmax.cuh"
#include "nsa/partials.cuh"
#include "nsa/tiles.cuh"

namespace nsa {

constexpr int WARPGROUP_ROWS = 64, CELL_KEYS = 16;
// An element of a list is a KV tile's number, followed by a bit for each warpgroup that wants it.
constexpr int WARPGROUP_BITS = 4;
constexpr int LEFT_OUT = -1;         // as a list's length
constexpr float MIN_SCALE = 1e-30F;  // below it, scores are scaled before their row max is found

struct Unions {
  SelectParams p;
  int group, heads;        // a group of more than 64 is cut into parts of `heads`
  int warpgroups, tokens;  // of a tile, and of a warpgroup
  int tiles;               // per KV head
  int step_keys, step_keys_log2;
  int token_steps;  // the most that one token adds to a union
  // Without these, every tile visits all the keys that it sees. A tile's list starts at that of its
  // first token.
  int *steps;       // [B, H, TQ]: the length of the list of the token's tile
  uint32_t *lists;  // [B, H, TQ, token_steps], in rising order
  bool vectors;

  int quorum;            // how often a warpgroup's tokens must choose a block for it to take steps
  uint32_t *stragglers;  // [B, H, TQ, slot_words]: a bit for each slot; NULL if the quorum is 1
  Partials partials;
  // A tile of a sequence with over `short_keys` keys is left out if its warpgroups have more than
  // `most_work` steps between them.
  int short_keys, most_work;
  // The chunk in hand: its tiles, and its tokens' places in [B, H, padded_tokens].
  int64_t first_tile, end_tile, first_place;
  int padded_tokens, places;
};

// Evaluates the expression with the constants K and V as the padded head sizes.
#define WITH_HEAD_SIZES(p, ...)                                      \
  with_head_sizes((p).k.shape[3], (p).v.shape[3], [&](auto sizes_) { \
    constexpr int K = decltype(sizes_)::K, V = decltype(sizes_)::V;  \
    return __VA_ARGS__;                                              \
  })

template <int K_, int V_>
struct HeadSizes {
  static constexpr int K = K_, V = V_;
};

template <typename Use>
static auto with_head_sizes(int64_t k, int64_t v, Use use) {
  if (k <= 64 && v <= 64) return use(HeadSizes<64, 64>{});
  if (k <= 128 && v <= 128) return use(HeadSizes<128, 128>{});
  return k <= 192 && v <= 128 ? use(HeadSizes<192, 128>{}) : use(HeadSizes<256, 256>{});
}

// A value that all lanes share, in a uniform register. Loops and addresses that come from such
// values take no ordinary registers, of which select_union_sm90.cu has none to spare.
DEVICE int uniform(int value) { return (int)__reduce_or_sync(ALL_LANES, value); }

struct UnionTile {
  int batch, head, first_token, tokens;
  int first_key, keys;  // of its sequence
  int position;         // of its first token
};

DEVICE UnionTile find_union_tile(const Unions &u, unsigned number) {
  const SelectParams &p = u.p;
  const int heads = (int)p.k.shape[2], batch_head = (int)(number / u.tiles);
  const int size = u.warpgroups * u.tokens, index = (int)(number % u.tiles);
  if (given(&p.cu_q)) {  // the rows after the last offset are one more sequence, without keys
    const int count = (int)sequence_count(&p.cu_q), rows = (int)p.q.shape[1];
    const int end = (int)sequence_start(&p.cu_q, count, rows), past = index - end / size - count;
    const int first = end + max(past, 0) * size;
    if (past >= 0 || count == 0)
      return {batch_head / heads, batch_head % heads, first, min(rows - first, size), 0, 0, -size};
  }
  const RowTile rows = find_rows(&p.cu_q, p.q.shape[1], size, index);
  const Span q = sequence_span(&p.cu_q, rows.sequence, p.q.shape[1]);
  const Span k = sequence_span(&p.cu_k, rows.sequence, p.k.shape[1]);
  return {batch_head / heads,
          batch_head % heads,
          rows.first,
          rows.count,
          (int)k.start,
          (int)k.length,
          (int)(rows.first - q.start + k.length - q.length)};
}

// The place of one of the tile's tokens within the chunk, or -1.
DEVICE int place_in_chunk(const Unions &u, const UnionTile &tile, int token) {
  const int64_t place = (tile.batch * u.p.k.shape[2] + tile.head) * u.padded_tokens +
                        tile.first_token + token - u.first_place;
  return place >= 0 && place < u.places ? (int)place : -1;
}

// The chunk's tiles run from last to first, since late ones see the most keys. A tile that lies in
// two chunks runs in both, and each time writes the rows of one.
DEVICE UnionTile chunk_tile(const Unions &u, unsigned turn) {
  UnionTile tile = find_union_tile(u, (unsigned)(u.end_tile - 1 - turn));
  const int64_t first = (tile.batch * u.p.k.shape[2] + tile.head) * u.padded_tokens +
                        tile.first_token - u.first_place;
  if (first >= u.places || first + tile.tokens <= 0) tile.tokens = 0;
  return tile;
}

DEVICE int visible_kv_tiles(const Unions &u, const UnionTile &tile) {
  return max(tile.position + tile.tokens + u.step_keys - 1, 0) >> u.step_keys_log2;
}

// Calls visit(token, slot, key) for every `stride`th key of each block that the tile's tokens
// chose, as far as they see it. `thread` is one of `threads` that share this work.
template <typename Visit>
DEVICE void for_choices(const SelectParams &p, const UnionTile &tile, int stride, unsigned thread,
                        unsigned threads, Visit visit) {
  const unsigned slots = (unsigned)p.indices.shape[3];
  const unsigned count = uniform(tile.tokens * slots);
#pragma unroll 1
  for (unsigned first = 0; first < count; first += threads) {
    const unsigned i = min(first + thread, count - 1);
    const int token = (int)(i / slots), position = tile.position + token;
    const int start =
        slot_start(&p, tile.batch, tile.first_token + token, tile.head, i % slots, position);
#pragma unroll 1
    for (int key = 0; key < (int)p.block; key += stride) {
      if (first + thread < count && start >= 0 && start + key <= position)
        visit(token, (int)(i % slots), start + key);
    }
  }
}

struct List {
  const uint32_t *elements;  // NULL for all visible KV tiles
  int steps;
};

// Bad offsets make tiles overlap, so a length may be another tile's.
DEVICE List list_of(const Unions &u, const UnionTile &tile) {
  const int visible = visible_kv_tiles(u, tile);
  if (!u.steps) return {nullptr, visible};
  const int64_t index = token_index(&u.p, tile.batch, tile.head, tile.first_token);
  return {u.lists + index * u.token_steps, (int)clamp64(min(u.steps[index], visible), LEFT_OUT,
                                                        (int64_t)tile.tokens * u.token_steps)};
}

DEVICE uint32_t list_element(const List &list, int step) {
  return list.elements ? list.elements[step] : step << WARPGROUP_BITS | ((1 << WARPGROUP_BITS) - 1);
}

// The first key of an element's KV tile, within its sequence.
DEVICE int step_start(const UnionTile &tile, uint32_t element, int step_keys) {
  return (int)min((element >> WARPGROUP_BITS) * step_keys, (uint32_t)tile.keys);
}

// How often each token chose each *cell* of a run of steps: [steps, tokens, cells]. A cell is a
// whole step, or 16 keys where blocks are smaller than steps.
template <typename Count, int SIZE>
struct Choices {
  __align__(4) Count times[SIZE];
};

DEVICE int cells_per_step(const Unions &u) {
  return u.p.block < u.step_keys ? u.step_keys / CELL_KEYS : 1;
}

DEVICE int counts_per_step(const Unions &u) { return u.warpgroups * u.tokens * cells_per_step(u); }

// The whole block of threads fills the table for as many steps from `first` on as it holds, and
// gets the step after them.
template <typename Count, int SIZE>
DEVICE int count_choices(const Unions &u, const UnionTile &tile, List list, int first,
                         Choices<Count, SIZE> &table) {
  constexpr unsigned PER_WORD = 4 / sizeof(Count);
  const int cells = cells_per_step(u), per_step = counts_per_step(u);
  const int end = min(first + SIZE / per_step, list.steps);
  uint32_t *words = (uint32_t *)table.times;
  if (first > 0) __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i * PER_WORD < (end - first) * per_step; i += blockDim.x) words[i] = 0;
  __syncthreads();
  const uint32_t lowest = list_element(list, first) >> WARPGROUP_BITS;
  const uint32_t highest = list_element(list, end - 1) >> WARPGROUP_BITS;
  const auto count = [&](int token, int, int key) {
    const uint32_t kv_tile = key >> u.step_keys_log2;
    if (kv_tile < lowest || kv_tile > highest) return;
    int step = min(first + (int)(kv_tile - lowest), end - 1);  // right if the list has no gaps
    for (int low = first; list.elements && low < step;) {
      const int middle = (low + step) / 2;
      list.elements[middle] >> WARPGROUP_BITS < kv_tile ? low = middle + 1 : step = middle;
    }
    if (list_element(list, step) >> WARPGROUP_BITS != kv_tile) return;
    const unsigned at = (step - first) * per_step + token * cells + (key / CELL_KEYS & (cells - 1));
    atomicAdd(words + at / PER_WORD, 1U << at % PER_WORD * 8 * sizeof(Count));
  };
  for_choices(u.p, tile, cells > 1 ? CELL_KEYS : u.step_keys, threadIdx.x, blockDim.x, count);
  __syncthreads();
  return end;
}

// The token, within the tile, of each of the lane's two rows. Spare rows repeat the last.
DEVICE void find_lane_tokens(const Unions &u, int warpgroup, int *tokens) {
#pragma unroll
  for (int r = 0; r < 2; r++)
    tokens[r] = warpgroup * u.tokens + min((product_row() + 8 * r) / u.heads, u.tokens - 1);
}

// The head of such a row within its group, or -1 for a row that is spare or another chunk's.
DEVICE int lane_head(const Unions &u, const UnionTile &tile, int warpgroup, int part, int r,
                     int token) {
  const int head = product_row() + 8 * r - (token - warpgroup * u.tokens) * u.heads;
  const bool used = token < tile.tokens && head < u.heads && part * u.heads + head < u.group;
  return used && place_in_chunk(u, tile, token) >= 0 ? part * u.heads + head : -1;
}

// What the lane's two rows chose of a step without cells.
struct RowChoices {
  float bias[2];  // -inf for a row that did not choose it
  bool repeated;
};

// `times` is the step's part of the table.
template <typename Count>
DEVICE RowChoices row_choices(const Count *times, const int *tokens, bool has_cells) {
  if (has_cells) return {};
  const Count upper = times[tokens[0]], lower = times[tokens[1]];
  return {{upper ? 0 : -INFINITY, lower ? 0 : -INFINITY}, (upper | lower) > 1};
}

// Turns a step's scores into weights, and rescales `sums`. `reach` is the last key of the step that
// the tile's first token sees. `scale` is positive.
template <typename T, int KEYS, typename Count, int COUNT>
DEVICE void weigh_step(const Count *times, const int *tokens, bool has_cells, RowChoices rows,
                       int reach, float scale, OnlineSoftmax *softmax, float (&s)[KEYS / 2],
                       float (&sums)[COUNT]) {
  const auto count_of = [&](int i) {
    const int token = tokens[fragment_half(i)];
    return times[has_cells ? token * (KEYS / CELL_KEYS) + i / 8 : token];
  };
  const int last_keys[2] = {reach + tokens[0], reach + tokens[1]};
  if (RARELY(reach < KEYS - 1)) hide_later_keys(s, last_keys);
  Count most = 0;
#pragma unroll
  for (int i = 0; has_cells && i < KEYS / 2; i++) {
    if (count_of(i) == 0) s[i] = -INFINITY;
    most |= count_of(i);
  }
  update_row_max<is_f32<T>, !is_f32<T>>(softmax, s, scale, rows.bias);
  exponentiate(softmax, s);
  if (RARELY(rows.repeated || most > 1)) {
#pragma unroll
    for (int i = 0; i < KEYS / 2; i++) {
      const float more = s[i] * ((float)count_of(i) - 1);
      s[i] += more, softmax->sum[fragment_half(i)] += more;
    }
  }
  if (__any_sync(ALL_LANES, softmax->rescale[0] != 1 || softmax->rescale[1] != 1))
    scale_rows(sums, softmax->rescale);
}

// Ends the softmax: adds the partials of the lane's rows, and gives every lane the whole row sum.
template <typename T, int COUNT>
DEVICE void merge_partials(const Unions &u, const UnionTile &tile, const int *tokens,
                           const int *heads, OnlineSoftmax *softmax, float (&sums)[COUNT]) {
#pragma unroll
  for (float &sum : softmax->sum) sum = warp_sum<4>(sum);
  if constexpr (!is_f32<T>) {
    const int words = u.stragglers ? slot_words(&u.p) : 0;
    for (int word = 0; word < words; word++) {
      uint32_t slots[2], first[2];
#pragma unroll
      for (int r = 0; r < 2; r++) {
        const int64_t token =
            token_index(&u.p, tile.batch, tile.head, tile.first_token + tokens[r]);
        slots[r] = heads[r] >= 0 ? u.stragglers[token * words + word] : 0;
        first[r] = place_in_chunk(u, tile, tokens[r]) * (uint32_t)u.p.indices.shape[3] + 32 * word;
      }
      while (__any_sync(ALL_LANES, slots[0] | slots[1])) {
        uint4 vectors[2][COUNT / 16] = {};
        float2 parts[2] = {{-FLT_MAX, 0}, {-FLT_MAX, 0}};
#pragma unroll
        for (int r = 0; r < 2; r++) {
          const uint32_t row = (first[r] + __ffs(slots[r]) - 1) * u.group;
          if (slots[r]) parts[r] = __ldcs(u.partials.max_and_sum + (row + heads[r]));
#pragma unroll
          for (int n = 0; n < COUNT / 16; n++) {
            const uint32_t place = row * u.partials.vectors + n * u.group + heads[r];
            if (slots[r] && n < u.partials.vectors)
              vectors[r][n] = __ldcs(lane_vector(u.partials, place));
          }
          slots[r] &= slots[r] - 1;
        }
        float factors[2];
        merge_softmax(softmax, parts, sums, factors);
#pragma unroll
        for (int i = 0; i < COUNT / 8; i++) {
          const int n = i / 2, r = i % 2;
          float x[8];
          unpack_vector<T>(vectors[r][n], x);
#pragma unroll
          for (int e = 0; e < 8; e++)
            sums[partial_element(n, r, e)] += factors[r] * parts[r].y * x[e];
        }
      }
    }
  }
}

// Sizes the tiles of `u` for a kernel.
static inline void shape_tiles(Unions *u, int warpgroups, int step_keys) {
  const SelectParams *p = &u->p;
  u->group = group_size(&p->q, &p->k);
  u->heads = (int)ceil_div(u->group, ceil_div(u->group, WARPGROUP_ROWS));
  u->warpgroups = warpgroups, u->tokens = WARPGROUP_ROWS / u->heads;
  const int64_t rows = p->q.shape[1], size = warpgroups * u->tokens;
  u->tiles =
      (int)(given(&p->cu_q) ? rows / size + sequence_count(&p->cu_q) + 1 : ceil_div(rows, size));
  u->step_keys = step_keys, u->step_keys_log2 = __builtin_ctz(step_keys);
  u->token_steps = (int)(p->indices.shape[3] * ceil_div(p->block, step_keys));
  u->end_tile = p->k.shape[0] * p->k.shape[2] * u->tiles;
  u->padded_tokens = (int)p->q.shape[1], u->places = (int)(head_row_count(p) / u->group);
}

Status find_unions(Unions *u, const Call *call);

// Of select_union_sm90.cu.
constexpr int MAX_HOPPER_STEPS = 1024, MAX_HOPPER_SLOTS = 255;
Status shape_union_sm90(Unions *u);
Status select_union_sm90(const Unions *u, const Call *call);
Status shape_union_sm80(Unions *u, const Call *call);
Status select_union_sm80(const Unions *u, const Call *call);

}  // namespace nsa
