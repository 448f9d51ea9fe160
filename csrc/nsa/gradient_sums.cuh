// The fp32 sums to which backward's work items add their parts of a gradient.
//
// Atomics are bound by their count of requests, so the sums are laid out as fragments hold them. A
// *line* of 128 bytes has 16 columns of two neighbouring rows: four floats from each of eight
// lanes. With WIDE a lane's floats lie together, for Hopper's vector atomics, and otherwise 8
// apart. round_sums.cu puts them in order.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/poll.cuh"
#include "nsa/workspace.cuh"

namespace nsa {

constexpr int LINE_COLUMNS = 16, LINE_FLOATS = 32, ITEM_WARPS = 4;

HOST_DEVICE int lines_across(int64_t width) {
  return ((int)width + LINE_COLUMNS - 1) / LINE_COLUMNS;
}

HOST_DEVICE int64_t bytes_of_sums(int64_t rows, int64_t width) {
  return ceil_div(rows, 2) * lines_across(width) * LINE_FLOATS * 4;
}

// Where a row's floats start, in its first line.
template <bool WIDE>
DEVICE int64_t row_start(int64_t row, int lines) {
  return (row >> 1) * lines * LINE_FLOATS + (row & 1) * (WIDE ? 16 : 4);
}

// Adds, or else stores, one of a fragment's two rows, which starts at `column`.
template <bool WIDE, int COUNT>
DEVICE void add_row(float *sums, int64_t row, int64_t width, int column, const float (&x)[COUNT],
                    int half, bool store = false) {
  const int lines = lines_across(width), first = column / LINE_COLUMNS;
  float *to =
      sums + row_start<WIDE>(row, lines) + first * LINE_FLOATS + threadIdx.x % 4 * (WIDE ? 4 : 1);
#pragma unroll
  for (int n = 0; n < COUNT / 8; n++, to += LINE_FLOATS) {
    if (first + n >= lines) break;
    const float *from = x + 8 * n + 2 * half, four[4] = {from[0], from[1], from[4], from[5]};
    if constexpr (WIDE) {
      if (store) __stcs((float4 *)to, make_float4(four[0], four[1], four[2], four[3]));
      if (!store) atomic_add_four((float4 *)to, four);
    } else {
#pragma unroll
      for (int i = 0; i < 4; i++)
        store ? (void)(to[8 * i] = four[i]) : (void)atomicAdd(to + 8 * i, four[i]);
    }
  }
}

// The row of key_sums for a key.
DEVICE int64_t key_row(const Plan &plan, QuerySlab slab, int key) {
  return (slab.batch * plan.p.k.shape[2] + slab.head) * plan.p.k.shape[1] + key;
}

// The row of dq_sums for a selection, numbered within the chunk, and a head of its group.
DEVICE uint32_t query_row(const Plan &plan, uint32_t selection, int head) {
  const uint32_t owner =
      plan.dq_parts > 1 ? selection : divide((int)selection, plan.by_token_selections);
  return owner * plan.group + head;
}

DEVICE uint32_t *finished_warps(const Plan &plan, int item) {
  return plan.finished + (plan.chunk * plan.chunk_items + item);
}

// Adds a warp's dk and dv. `key` is the first of this lane's two, within the KV tile. In
// deterministic mode the items of one list take turns, in the order of the queue. An item
// has WARPS warps.
template <bool WIDE, int WARPS = ITEM_WARPS, int K_COUNT, int V_COUNT>
DEVICE void add_key_gradients(const Plan &plan, const WorkItem &item, int key, int part,
                              const float (&dk)[K_COUNT], const float (&dv)[V_COUNT]) {
  if (plan.finished && item.previous >= 0) await_bit(finished_warps(plan, item.previous), WARPS);
  const int64_t row = key_row(plan, slab_of(&plan, item.slab), item.first_key + key);
#pragma unroll
  for (int half = 0; half < 2; half++) {
    if (key + 8 * half >= item.keys) continue;
    if (plan.key_sums.dk)
      add_row<WIDE>(plan.key_sums.dk, row + 8 * half, plan.p.k.shape[3], part * 2 * K_COUNT, dk,
                    half);
    if (plan.key_sums.dv)
      add_row<WIDE>(plan.key_sums.dv, row + 8 * half, plan.p.v.shape[3], part * 2 * V_COUNT, dv,
                    half);
  }
}

// Each warp calls this after its last sums of an item.
DEVICE void end_turn(const Plan &plan, const WorkItem &item) {
  if (!plan.finished) return;
  __threadfence();
  __syncwarp();
  if (lane_index() == 0) atomicAdd(finished_warps(plan, item.number), 1U);
}

}  // namespace nsa
