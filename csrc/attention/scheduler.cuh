// The order in which blocks of threads take tiles. Schedule, in params.cuh, describes it.
#pragma once

#include "attention/params.cuh"

namespace attention {

constexpr int64_t SECTION_BYTES = 4 << 20;  // of streamed operands, which should stay in L2

// Fills in the schedule and the mask block for tiles of `rows` and steps of `columns`.
static inline Status plan_schedule(Params *p, Pass pass, int rows, int columns, const Call *call) {
  const AttentionParams &a = p->a;
  const bool keys = pass == BWD_DKDV;
  const int64_t length = side_operand(*p, keys, 0)->shape[1];
  const int64_t tiles = given(&a.cu_q) ? packed_tile_count(keys ? &a.cu_cmp : &a.cu_q, length, rows)
                                       : ceil_div(length, rows);
  const int64_t heads = keys ? a.k.shape[2] * p->splits.value : a.q.shape[2],
                batch_heads = a.q.shape[0] * heads;
  REQUIRE(tiles * batch_heads <= INT32_MAX / 16, "q and k are too large: they make %lld tiles",
          (long long)(tiles * batch_heads));

  const int64_t head_bytes =
      side_operand(*p, !keys, 0)->shape[1] * (a.k.shape[3] + a.v.shape[3]) * dtype_size(a.k.dtype);
  const int64_t heads_cached = max64(SECTION_BYTES / head_bytes, 1);
  const int64_t section = min64(
      keys ? max64(heads_cached / p->split_heads, 1) : heads_cached * p->group.value, batch_heads);
  // The last section needs enough tiles for the short ones to even out the long ones. Large heads
  // lose more to the cache than that gains.
  const int64_t last_items = (has_large_head(*p, pass) ? 128 : 256) * call->multiprocessors / rows;
  const int64_t sections =
      max64(batch_heads - max64(ceil_div(last_items, tiles), section), 0) / section + 1;
  p->schedule = {(int)tiles,
                 (int)(tiles * batch_heads),
                 (int)sections,
                 make_divisor(heads),
                 make_divisor(section * tiles),
                 make_divisor(section),
                 make_divisor(batch_heads - (sections - 1) * section),
                 nullptr};
  p->mask_block = given(&a.pattern) ? (int)min64(a.block, columns) : columns;
  return OK;
}

// False for the unused numbers of a packed batch.
template <Pass PASS, int ROWS>
DEVICE bool find_tile(const Params &p, int item, WorkTile *tile) {
  const Schedule &order = p.schedule;
  const int section = min(divide(item, order.section_items), order.sections - 1);
  const Divisor batch_heads =
      section == order.sections - 1 ? order.last_batch_heads : order.section_batch_heads;
  const int rest = item - section * order.section_items.value, rank = divide(rest, batch_heads);
  const int batch_head =
      section * order.section_batch_heads.value + rest - rank * batch_heads.value;
  const int number = KEYS_RESIDENT ? rank : order.tiles - 1 - rank,
            batch = divide(batch_head, order.heads);
  const int queries = (int)p.a.q.shape[1];
  *tile = {{batch, 0, queries, 0, (int)p.a.k.shape[1], (int)p.a.tokens - queries},
           batch,
           batch_head - batch * (int)order.heads.value,
           number * ROWS};
  if (RARELY(given(&p.a.cu_q))) {
    const PackedTile found = packed_tile(KEYS_RESIDENT ? &p.a.cu_cmp : &p.a.cu_q,
                                         side_operand(p, KEYS_RESIDENT, 0)->shape[1], ROWS, number);
    *tile = {attention_sequence(&p.a, found.sequence), (int)found.sequence, tile->head,
             (int)found.row};
  }

  return tile->row < side_length(*tile, KEYS_RESIDENT);
}

constexpr int NO_TILE = -1;  // as WorkTile.row, tells the consumers to stop

// Claims the block's next tile. Without a counter, rounds run alternately forwards and backwards.
template <Pass PASS, int ROWS>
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
    if (item >= p.schedule.items || find_tile<PASS, ROWS>(p, item, &tile)) return tile;
  }
}

}  // namespace attention
