// The queue of work items, and the gathering of an item's queries.
//
// An item's rows are the heads of its first selection, then those of its second, and so on, so that
// any group size fills the tensor cores. Each of four warps gathers a quarter of a tile's rows.
#pragma once

#include "cuda/grid.h"
#include "nsa/tiles.cuh"
#include "nsa/workspace.cuh"

namespace nsa {

constexpr uint32_t NO_ROW = ~0U;

// Takes the chunk's next item for the whole block. Its first barrier frees shared memory for reuse.
DEVICE bool take_item(const Plan &plan, int *mailbox, WorkItem *item) {
  Queue *queue = &plan.queues[plan.chunk];
  __syncthreads();
  if (threadIdx.x == 0) *mailbox = atomicAdd(&queue->taken, 1);
  __syncthreads();
  const int number = *mailbox;
  if (number >= queue->items) return false;
  *item = plan.items[plan.chunk * plan.chunk_items + number];
  return true;
}

// The number, within the chunk, of a slab's first selection.
DEVICE uint32_t first_selection(const Plan &plan, int slab) {
  return (uint32_t)(slab - plan.chunk * plan.chunk_slabs) * plan.slab_selections;
}

// A lane follows the same row of each query tile. It reads one tile ahead, to hide the latency.
struct RowCursor {
  const int *entries;
  int row, rows;
  int start, count;  // it goes through the `count` entries from `start` on, and round to there
  int selection;     // of `row`, or -1 past the end
};

struct GatheredRow {
  int selection;    // within the slab, or -1
  int token, head;  // within the slab and the group
};

// The number of a row's selection in the chunk. Missing rows share a spare one, to save branches.
DEVICE uint32_t selection_in_chunk(const Plan &plan, const WorkItem &item, GatheredRow row) {
  return row.selection < 0 ? plan.chunk_slabs * plan.slab_selections
                           : first_selection(plan, item.slab) + row.selection;
}

// The row of a query tile that this lane looks up.
template <int ROWS>
DEVICE int own_row() {
  return threadIdx.x % TILE_THREADS / 32 * (ROWS / 4) + threadIdx.x % (ROWS / 4);
}

DEVICE void look_up(const Plan &plan, RowCursor &cursor) {
  int entry = cursor.start + divide(cursor.row, plan.by_group);
  if (cursor.start > 0 && entry >= cursor.count) entry -= cursor.count;
  cursor.selection = cursor.row < cursor.rows ? cursor.entries[entry] : -1;
}

DEVICE RowCursor start_rows(const Plan &plan, const WorkItem &item, int row, int start = 0) {
  RowCursor cursor = {plan.entries + (int64_t)item.slab * plan.slab_selections + item.first_entry,
                      row, item.entries * plan.group, start, item.entries};
  look_up(plan, cursor);
  return cursor;
}

// Warpgroups take the tiles in turn.
template <int ROWS>
DEVICE GatheredRow next_row(const Plan &plan, RowCursor &cursor, int warpgroups = 1) {
  const GatheredRow row = {cursor.selection,
                           divide(max(cursor.selection, 0), plan.by_token_selections),
                           cursor.row - divide(cursor.row, plan.by_group) * plan.group};
  cursor.row += ROWS * warpgroups;
  look_up(plan, cursor);
  return row;
}

// The first head of the slab's first token in q or dout.
DEVICE const uint4 *slab_start(const Plan &plan, const Tensor &t, QuerySlab slab) {
  return (const uint4 *)((const uint16_t *)t.data +
                         offset_of(&t, slab.batch, slab.first_token, slab.head * plan.group));
}

template <int ROWS, int WIDTH>
DEVICE void gather_rows(SharedTile<ROWS, WIDTH> tile, const Tensor &t, const uint4 *start,
                        GatheredRow row) {
  const uint32_t own = row.selection < 0 ? NO_ROW
                                         : row.token * (uint32_t)(t.stride[1] >> 3) +
                                               row.head * (uint32_t)(t.stride[2] >> 3);
  const auto copy_all = [&](auto copy) {
#pragma unroll
    for (int i = 0; i < ROWS / 16; i++) {
      const int in_warp = 4 * i + threadIdx.x % 32 / 8;
      const uint32_t offset = __shfl_sync(ALL_LANES, own, in_warp);
      const bool present = offset != NO_ROW;
      copy(threadIdx.x % TILE_THREADS / 32 * (ROWS / 4) + in_warp, start + (present ? offset : 0),
           present);
    }
  };
  if (t.shape[3] == WIDTH) {
    copy_all([&](int to, const uint4 *from, bool present) {
      copy_whole_row_async(tile, to, from, present);
    });
  } else {
    copy_all([&](int to, const uint4 *from, bool present) {
      copy_row_async(tile, to, from, present ? 2 * (int)t.shape[3] : 0);
    });
  }
}

// As gather_rows, by TMA. Missing rows read zeros, from outside the tensor.
template <typename Tile>
DEVICE void gather_boxes(const Plan &plan, Tile tile, uint64_t *barrier, QuerySlab slab,
                         GatheredRow row) {
  const uint32_t full = shared_address(barrier);
  const int warp = uniform_warp_index();
  const int token = row.selection < 0 ? -1 : slab.first_token + row.token;
  if (elect_one()) mbarrier_arrive_expect(full, 16 * Tile::WIDTH * 2);
#pragma unroll 1
  for (int first = 0; first < 16; first += plan.box_heads) {
    const HeadRow at = {slab.batch, __shfl_sync(ALL_LANES, token, first),
                        slab.head * plan.group + __shfl_sync(ALL_LANES, row.head, first)};
    if (elect_one()) load_rows(from_row(tile, 16 * warp + first), &plan.q_map, full, at);
  }
}

// Where a row's first 16 weights lie, in units of 32 bytes. The next 16 lie `group` units on.
DEVICE uint32_t weight_place(const Plan &plan, uint32_t selection, int head) {
  return selection * plan.group * (plan.tile_keys >> 4) + head;
}

DEVICE uint2 *lane_weights(const Plan &plan, uint32_t place) {
  return (uint2 *)plan.weights + (place * 4 + threadIdx.x % 4);
}

// As many blocks as fit on the device at once.
static inline Grid queue_grid(const Plan *plan, const Call *call, int shared_bytes,
                              int warpgroups = 1) {
  const int64_t resident = max64(resident_blocks(call, shared_bytes), 1);
  return {min64(resident * call->multiprocessors, plan->chunk_items), warpgroups * TILE_THREADS,
          shared_bytes};
}

}  // namespace nsa
