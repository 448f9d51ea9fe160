// The queue of items, and the gathering of an item's queries.
//
// An item's rows are the heads of its first pair, then those of its second, and so on, so that any
// group size fills the tensor cores. Each of four warps gathers a quarter of a tile's rows.
#pragma once

#include "cuda/grid.h"
#include "nsa/plan.cuh"
#include "nsa/tiles.cuh"

constexpr uint32_t NO_ROW = ~0U;

// Takes the chunk's next item for the whole block. Its first barrier frees shared memory for reuse.
DEVICE bool take_item(const Plan &plan, int *mailbox, Item *item) {
  Queue *queue = &plan.queues[plan.chunk];
  __syncthreads();
  if (threadIdx.x == 0) *mailbox = atomicAdd(&queue->taken, 1);
  __syncthreads();
  const int number = *mailbox;
  if (number >= queue->items) return false;
  *item = plan.items[plan.chunk * plan.chunk_items + number];
  return true;
}

// The pair number of the window's first pair, among those of its chunk.
DEVICE uint32_t first_pair(const Plan &plan, int window) {
  return (uint32_t)(window - plan.chunk * plan.chunk_windows) * plan.window_pairs;
}

// A lane's walk over one row of each tile. It reads a tile ahead, to hide the list's latency.
struct RowCursor {
  const int *entries;
  int row, rows;
  int pair;  // of `row`, or -1 past the end
};

struct GatheredRow {
  int pair;         // within the window, or -1
  int token, head;  // within the window and the group
};

// The number of a row's pair in the chunk. Missing rows share a spare one, which saves branches.
DEVICE uint32_t pair_in_chunk(const Plan &plan, const Item &item, GatheredRow row) {
  return row.pair < 0 ? plan.chunk_windows * plan.window_pairs
                      : first_pair(plan, item.window) + row.pair;
}

template <int ROWS>
DEVICE int own_row() {
  return threadIdx.x / 32 * (ROWS / 4) + threadIdx.x % (ROWS / 4);
}

DEVICE void look_up(const Plan &plan, RowCursor &cursor) {
  cursor.pair = cursor.row < cursor.rows ? cursor.entries[divide(cursor.row, plan.by_group)] : -1;
}

DEVICE RowCursor start_rows(const Plan &plan, const Item &item, int row) {
  RowCursor cursor = {plan.entries + (int64_t)item.window * plan.window_pairs + item.first_entry,
                      row, item.entries * plan.group};
  look_up(plan, cursor);
  return cursor;
}

template <int ROWS>
DEVICE GatheredRow next_row(const Plan &plan, RowCursor &cursor) {
  const GatheredRow row = {cursor.pair, divide(max(cursor.pair, 0), plan.by_slots),
                           cursor.row - divide(cursor.row, plan.by_group) * plan.group};
  cursor.row += ROWS;
  look_up(plan, cursor);
  return row;
}

// The first head of the window's first token in q or dout.
DEVICE const uint4 *window_start(const Plan &plan, const Tensor &t, Window window) {
  return (const uint4 *)((const uint16_t *)t.data +
                         offset_of(&t, window.batch, window.first_token, window.head * plan.group));
}

template <int ROWS, int WIDTH>
DEVICE void gather_rows(uint32_t tile, const Tensor &t, const uint4 *start, GatheredRow row) {
  const uint32_t own = row.pair < 0 ? NO_ROW
                                    : row.token * (uint32_t)(t.stride[1] >> 3) +
                                          row.head * (uint32_t)(t.stride[2] >> 3);
#pragma unroll
  for (int i = 0; i < ROWS / 16; i++) {
    const int in_warp = 4 * i + threadIdx.x % 32 / 8;
    const uint32_t offset = __shfl_sync(ALL_LANES, own, in_warp);
    const bool present = offset != NO_ROW;
    copy_row<ROWS, WIDTH>(tile, threadIdx.x / 32 * (ROWS / 4) + in_warp,
                          start + (present ? offset : 0), present ? (int)t.shape[3] : 0);
  }
}

// Where a row's first 16 weights lie, in units of 32 bytes. The next 16 lie `group` units on.
DEVICE uint32_t weight_place(const Plan &plan, uint32_t pair, int head) {
  return pair * plan.group * (plan.piece >> 4) + head;
}

DEVICE uint2 *lane_weights(const Plan &plan, uint32_t place) {
  return (uint2 *)plan.weights + (place * 4 + threadIdx.x % 4);
}

// As many blocks as fit on the device at once.
static inline Grid queue_grid(const Plan *plan, const Call *call, int shared_bytes) {
  const int64_t resident = max64(call->shared_bytes / (shared_bytes + 1024), 1);
  return {min64(resident * call->multiprocessors, plan->chunk_items), TILE_THREADS, shared_bytes};
}
