// How a pass is cut into tiles, and the order in which blocks of threads take them. Schedule, in
// params.cuh, describes that order. Every choice rests on shapes alone, so a captured graph stays
// right when lengths change.
#pragma once

#include "attention/params.cuh"

namespace attention {

constexpr int CELL = 16;                    // columns
constexpr int64_t SECTION_BYTES = 4 << 20;  // of streamed operands, which should stay in L2
constexpr int MAX_KEY_SPLITS = 128;

// The mean length of a sequence's side, or its capacity with key_lengths.
static inline int64_t mean_length(const Params &p, bool keys) {
  const bool packed = given(&p.a.cu_q) && !(keys && given(&p.a.page_table));
  return ceil_div(side_rows(p, keys), packed ? attention_sequences(&p.a) : 1);
}

// How many keys the middle query of such a sequence sees.
static inline int64_t mean_visible_keys(const Params &p) {
  const int64_t keys = mean_length(p, true);
  const int64_t middle = max64(keys - mean_length(p, false) / 2 / p.a.pool, keys / 2);
  return min64(p.a.left, middle) + min64(p.a.right, keys - middle);
}

// The most heads that may share a tile of `rows`: a divisor of the group, and 1 where heads differ
// in which keys they visit.
static inline int packable_heads(const Params &p, int rows) {
  const AttentionParams &a = p.a;
  if (given(&a.pattern) || a.mask.stride[1] != 0 || given(&a.seed) || !p.output_vectors[1])
    return 1;
  int heads = (int)min64(p.group.value, rows);
  while (p.group.value % heads) heads--;
  return heads;
}

// In tiles of `tokens`, about how many the queries of a head make.
static inline int64_t query_tiles(const Params &p, int tokens) {
  const int64_t length = mean_length(p, false), sequences = attention_sequences(&p.a);
  if (!given(&p.a.cu_q) || length <= tokens / 2) return sequences * ceil_div(length, tokens);
  return side_rows(p, false) / tokens + (sequences + 1) / 2;
}

// Chooses packed GQA and split-KV for forward tiles of `rows`, steps of `columns` and `slots`
// blocks of threads at once. Costs are in steps, and starting and ending a tile counts as one and a
// half.
static inline Status divide_forward(Params *p, int rows, int columns, int slots, const Call *call) {
  const double steps = (double)mean_visible_keys(*p) / columns;
  const int edges = (p->a.left < UNBOUNDED) + (p->a.right < UNBOUNDED);
  const auto items = [&](int pack) {
    return query_tiles(*p, rows / pack) * p->a.q.shape[2] / pack;
  };
  const auto cost = [&](int pack) {
    const int64_t tokens = min64(rows / pack, mean_length(*p, false)) / p->a.pool;
    return (double)items(pack) *
           (steps + 1.5 + edges * 0.5 * (double)max64(tokens, columns) / columns);
  };
  const int most = packable_heads(*p, rows), pack = cost(most) < cost(1) ? most : 1;
  p->pack = make_divisor(pack);

  const int64_t tiles = items(pack), used_rows = min64(rows, mean_length(*p, false) * pack);
  if (2 * tiles > slots && (mean_length(*p, false) * pack > rows || tiles > 8 * slots)) return OK;
  const double per_split = 1.5 + 2.0 * (double)used_rows / columns, combining = 2;
  int splits = 1;
  double best = (double)ceil_div(tiles, slots) * (ceil(steps) + 1.5);
  for (int n = 2; n <= MAX_KEY_SPLITS && n <= steps; n++) {
    const double time =
        (double)ceil_div(tiles * n, slots) * (ceil(steps / n) + per_split) + combining;
    if (time < 0.97 * best) best = time, splits = n;
  }
  if (splits == 1) return OK;
  p->splits = make_divisor(splits), p->bare_rows = false;
  const int64_t *o = p->a.o.shape, shape[4] = {o[0] * splits, o[1], o[2], o[3]};
  const int64_t bytes = plan_tensor(F32, 4, shape, &p->partial_o);
  TRY(scratch(call, bytes + shape[0] * o[1] * o[2] * (int64_t)sizeof(float2), &p->partial_o.data));
  p->partial_rows = (float2 *)((char *)p->partial_o.data + bytes);
  return OK;
}

// Fills in the schedule and the mask block for tiles of `rows` and steps of `columns`.
static inline Status plan_schedule(Params *p, Pass pass, int rows, int columns, const Call *call) {
  const AttentionParams &a = p->a;
  const bool keys = pass == BWD_DKDV;
  const int64_t length = side_rows(*p, keys), tokens = rows / p->pack.value;
  const int64_t tiles =
      given(&a.cu_q) ? packed_tile_count(&a.cu_q, length, tokens) : ceil_div(length, tokens);
  const int64_t heads = (keys ? a.k.shape[2] : a.q.shape[2] / p->pack.value) * p->splits.value;
  const int64_t batch_heads = a.q.shape[0] * heads;
  REQUIRE(tiles * batch_heads <= INT32_MAX / 16, "q and k are too large: they make %lld tiles",
          (long long)(tiles * batch_heads));

  const int64_t head_bytes =
      (int64_t)side_rows(*p, !keys) * (a.k.shape[3] + a.v.shape[3]) * dtype_size(a.k.dtype);
  const int64_t heads_cached = max64(SECTION_BYTES / max64(head_bytes, 1), 1);
  // The batch's entries should read a large bias that they share at the same time.
  const double scores = (double)a.keys * (double)(a.q.shape[1] * a.q.shape[2]);
  const bool by_batch = is_likely_biased(*p) && a.mask.stride[0] == 0 && a.mask.stride[2] != 0 &&
                        a.q.shape[0] > 1 && scores > 2 * SECTION_BYTES;
  const int64_t sharing = keys || by_batch ? 1 : heads / a.k.shape[2];
  int64_t section = max64(heads_cached * sharing / (keys ? p->split_heads : 1), 1);
  if (by_batch) section = max64(section, min64(a.q.shape[0], 4));
  section = min64(section, batch_heads);
  // The last section needs enough tiles for the short ones to even out the long ones. Large heads
  // lose more to the cache than that gains.
  const int64_t last_items = (has_large_head(*p) ? 128 : 256) * call->multiprocessors / rows;
  const int64_t sections =
      max64(batch_heads - max64(ceil_div(last_items, tiles), section), 0) / section + 1;
  p->schedule = {(int)tiles,
                 (int)(tiles * batch_heads),
                 (int)sections,
                 make_divisor(tokens),
                 make_divisor(by_batch ? a.q.shape[0] : heads),
                 make_divisor(section * tiles),
                 make_divisor(section),
                 make_divisor(batch_heads - (sections - 1) * section),
                 by_batch,
                 nullptr};

  const auto common_power = [](int x, int y) { return (x | y) & -(x | y); };
  const bool paged = given(&a.page_table);
  p->mask_block = given(&a.pattern) ? common_power((int)a.block, columns) : columns;
  p->box_rows = paged ? common_power((int)p->page.value, p->mask_block) : p->mask_block;
  p->right_edge_only = a.left >= UNBOUNDED && a.pool == 1 && p->mask_block == columns;
  const bool anywhere = pass == FWD && !given(&a.pattern) && !given(&a.mask);
  p->alignment = !anywhere ? p->mask_block & -p->mask_block : paged ? p->box_rows : CELL;
  return OK;
}

// As packed_tile in sequences.h, by a whole warp, whose lanes try 32 sequences at a time.
DEVICE PackedTile find_packed_tile(const Tensor *offsets, int rows, Divisor tokens, int number) {
  const auto first_number = [&](int n) {
    return divide((int)sequence_start(offsets, n, rows), tokens) + n;
  };
  int low = 0;
  for (int count = (int)sequence_count(offsets); count > 1;) {
    const int stride = (count + 31) / 32, ahead = lane_index() * stride;
    const bool reached = ahead < count && first_number(low + ahead) <= number;
    const int skipped = max(__popc(__ballot_sync(ALL_LANES, reached)) - 1, 0) * stride;
    low += skipped, count = min(stride, count - skipped);
  }
  const int64_t index = number - first_number(low);
  return {low, index < 0 ? rows : min64(index * tokens.value, rows)};
}

// For a whole warp. False for an unused number of a packed batch, or a tile past key_lengths.
template <Pass PASS>
DEVICE bool find_tile(const Params &p, int item, WorkTile *tile) {
  const Schedule &order = p.schedule;
  const int section = min(divide(item, order.section_items), order.sections - 1);
  const Divisor batch_heads =
      section == order.sections - 1 ? order.last_batch_heads : order.section_batch_heads;
  const int rest = item - section * order.section_items.value, rank = divide(rest, batch_heads);
  const int batch_head =
      section * order.section_batch_heads.value + rest - rank * batch_heads.value;
  const int number = KEYS_RESIDENT ? rank : order.tiles - 1 - rank;
  const int outer = divide(batch_head, order.inner), inner = batch_head - outer * order.inner.value;
  const int batch = order.batch_is_inner ? inner : outer,
            head = order.batch_is_inner ? outer : inner;
  const int unsplit = PASS == FWD ? divide(head, p.splits) : head, queries = side_rows(p, false);
  *tile = {{batch, 0, queries, 0, side_rows(p, true), (int)p.a.tokens - queries},
           batch,
           PASS == FWD ? unsplit * (int)p.pack.value : head,
           number * (int)order.tile_tokens.value,
           PASS == FWD ? head - unsplit * (int)p.splits.value : 0};
  if (RARELY(given(&p.a.cu_q))) {
    const PackedTile found =
        find_packed_tile(KEYS_RESIDENT ? &p.a.cu_cmp : &p.a.cu_q, side_rows(p, KEYS_RESIDENT),
                         order.tile_tokens, number);
    tile->sequence = (int)found.sequence, tile->row = (int)found.row;
  }
  if (RARELY(p.ragged)) tile->s = attention_sequence(&p.a, tile->sequence);
  return tile->row < side_length(*tile, KEYS_RESIDENT);
}

constexpr int NO_TILE = -1;  // as WorkTile.row, tells the consumers to stop

// Claims the block's next tile. Without a counter, rounds run alternately forwards and backwards.
template <Pass PASS>
DEVICE WorkTile claim_tile(const Params &p, int *round) {
  WorkTile tile = {};
  for (;;) {
    int item = *round * gridDim.x + (*round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (p.schedule.claimed && *round > 0) {
      if (lane_index() == 0) item = gridDim.x + atomicAdd(p.schedule.claimed, 1);
      item = __shfl_sync(ALL_LANES, item, 0);
    }
    ++*round;
    if (item >= p.schedule.items) tile.row = NO_TILE;
    if (item >= p.schedule.items || find_tile<PASS>(p, item, &tile)) return tile;
  }
}

}  // namespace attention
