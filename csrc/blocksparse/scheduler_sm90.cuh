// How wide the tiles of the two persistent Hopper products are, and which block takes which.
#pragma once

#include <string.h>

#include "blocksparse/kernels.cuh"
#include "cuda/ptx/memory.cuh"

namespace blocksparse {

// Nanoseconds on an H100 for a tile that is `width` steps wide: for one stage, and for storing it.
static inline double stage_time(int width) {
  return width == 1 ? 370 : width == 2 ? 460 : width == 3 ? 570 : 110 + 152 * width;
}
static inline double store_time(int width) { return 200 + 300 * width; }

// The width up to `widest` that `estimate` finds fastest.
static inline int choose_width(const Product *p, const Call *call, int widest,
                               double (*estimate)(const Product *, int width,
                                                  int multiprocessors)) {
  int best = widest;
  for (int width = widest - 1; width >= 1; width--) {
    if (estimate(p, width, call->multiprocessors) < estimate(p, best, call->multiprocessors))
      best = width;
  }
  return best;
}

// The block's item in a round. Rounds go back and forth, which evens out falling lengths.
DEVICE uint32_t item_in_round(uint32_t round) {
  return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

// The steps are found through another table. Asking for the first of them now spares the early
// tiles a second wait for DRAM.
DEVICE void prefetch_steps(const Plan &plan) {
  constexpr int LINES = 64, LINE_FIELDS = 16;
  const int64_t field = (blockIdx.x * LINES + threadIdx.x) * LINE_FIELDS;
  if (threadIdx.x < LINES && field < (int64_t)plan.step_count * step_fields(plan.block)) {
    prefetch_l2(plan.steps + field);
  }
}

// Finding a tile takes divisions and loads, so each lane of a warp finds that of one in 32 rounds,
// and they hand them out in turn. A Tile is made of ints, and has a find_tile(params, round).
template <typename Tile>
struct Schedule {
  Tile own;
  uint32_t round;
};

template <typename Tile, typename Params>
DEVICE Tile next_tile(const Params &p, Schedule<Tile> &schedule) {
  int fields[sizeof(Tile) / sizeof(int)];
  memcpy(fields, &schedule.own, sizeof fields);
#pragma unroll
  for (int &field : fields) field = __shfl_sync(ALL_LANES, field, schedule.round % 32);
  if (++schedule.round % 32 == 0) schedule.own = find_tile(p, schedule.round + threadIdx.x % 32);
  Tile tile;
  memcpy(&tile, fields, sizeof fields);
  return tile;
}

}  // namespace blocksparse
