// How select_pv.cuh's producer warp streams KV tiles of k or v to its consumers.
//
// This is a Pipeline in which each stage has only some of the consumers. The producer posts the
// stage's number to those that want it, and releases it on behalf of the others. Consumers may
// drift a whole ring apart, which evens out their shares of the work. Without TMA it must also run
// on GPUs that lack mbarrier_wait, so it does its own waiting.
#pragma once

#include "cuda/ptx/poll.cuh"
#include "nsa/tiles.cuh"

namespace nsa {

constexpr int CONSUMERS = 15, MAX_STAGES = 16;
constexpr uint32_t NO_KV_TILE = INT32_MAX;  // any other is named by its first row

// The stages follow it. A consumer never has more unread posts than there are stages.
struct __align__(1024) RingHeader {
  Pipeline<MAX_STAGES> pipeline;
  uint64_t posted[MAX_STAGES][CONSUMERS];
  uint8_t posts[MAX_STAGES][CONSUMERS];  // 2 * stage + phase
};

struct RingShape {
  int stages, stage_bytes;
  int tile_keys;  // a stage is one or two panels of this many rows
};

// Up to two panels' columns of one head.
struct Slice {
  int batch, head, first_column, width;
};

struct Producer : PipelineState {
  uint32_t posts;  // so far, to the consumer that this lane stands for
};

DEVICE RingHeader &ring_header() { return *(RingHeader *)dynamic_shared(); }

DEVICE uint32_t stage_address(RingShape shape, int stage) {
  return shared_address(&ring_header() + 1) + stage * shape.stage_bytes;
}

template <bool TMA>
DEVICE void await_phase(const uint64_t *barrier, uint32_t parity) {
  if constexpr (TMA) {
    mbarrier_wait(shared_address(barrier), parity);
  } else {
    mbarrier_poll(shared_address(barrier), parity);
  }
}

template <bool TMA>
DEVICE void open_ring() {
  RingHeader &header = ring_header();
  const unsigned stage = threadIdx.x % MAX_STAGES, consumer = threadIdx.x / MAX_STAGES;
  if (consumer < CONSUMERS) mbarrier_init(shared_address(&header.posted[stage][consumer]), 1);
  if (threadIdx.x == 0) init_pipeline(header.pipeline, TMA ? 1 : 32, CONSUMERS * (TMA ? 1 : 32));
  if constexpr (TMA) fence_mbarrier_init();
  __syncthreads();
}

DEVICE void copy_kv_tile(RingShape shape, uint32_t stage, const Tensor &matrix, Slice slice,
                         int first) {
  using Panel = SharedTile<64, PANEL>;
  const int rows = min(shape.tile_keys, (int)matrix.shape[1] - first), group = threadIdx.x % 32 / 8;
  const uint16_t *from = (const uint16_t *)matrix.data + slice.first_column +
                         offset_of(&matrix, slice.batch, first + group, slice.head);
  // One warp feeds all the others, so a whole tile costs it little besides the copies themselves.
  if (rows == MAX_TILE_KEYS && (slice.width == PANEL || slice.width >= 2 * PANEL)) {
    const uint32_t vector = threadIdx.x % 8, to = stage + swizzled(group, vector);
    const int64_t step = 4 * matrix.stride[1];
    from += 8 * vector;
#pragma unroll
    for (int i = 0; i < MAX_TILE_KEYS / 4; i++, from += step) {
      const uint32_t place = (to ^ i % 2 * 64) + 4 * i * PANEL_ROW_BYTES;
      copy_async(place, from);
      if (slice.width > PANEL) copy_async(place + Panel::BYTES, from + PANEL);
    }
    return;
  }
#pragma unroll 1
  for (int row = group; row < rows; row += 4, from += 4 * matrix.stride[1]) {
    copy_row_async(Panel{stage}, row, from, 2 * slice.width);
    if (slice.width > PANEL)
      copy_row_async(Panel{stage + shape.tile_keys * PANEL_ROW_BYTES}, row, from + PANEL,
                     2 * (slice.width - PANEL));
  }
}

// Fills the next stage. Lane c stands for consumer c, and says whether it `wants` the KV tile.
// Consumers never read rows past a query's last key, so it does not matter what those hold.
template <bool TMA>
DEVICE void send_kv_tile(RingShape shape, Producer &at, const Tensor &matrix, const TensorMap *map,
                         Slice slice, int first, bool wants) {
  RingHeader &header = ring_header();
  const uint32_t full = shared_address(&header.pipeline.full[at.stage]);
  const uint32_t stage = stage_address(shape, at.stage), consumer = threadIdx.x % 32;
  await_phase<TMA>(&header.pipeline.empty[at.stage], at.phase ^ 1);
  if constexpr (!TMA) {
    __syncwarp();
    copy_kv_tile(shape, stage, matrix, slice, first);
    mbarrier_arrive_after_copies(full);
  } else if (elect_one()) {
    const int panel_bytes = shape.tile_keys * PANEL_ROW_BYTES;
    mbarrier_arrive_expect(full, slice.width > PANEL ? 2 * panel_bytes : panel_bytes);
    tma_load(stage, map, full, slice.batch, first, slice.head, slice.first_column);
    if (slice.width > PANEL)
      tma_load(stage + panel_bytes, map, full, slice.batch, first, slice.head,
               slice.first_column + PANEL);
  }
  if (consumer < CONSUMERS) {
    const uint32_t box = at.posts % MAX_STAGES;
    if (wants) header.posts[box][consumer] = (uint8_t)(2 * at.stage + at.phase);
    const uint32_t barrier =
        shared_address(wants ? &header.posted[box][consumer] : &header.pipeline.empty[at.stage]);
    TMA || wants ? mbarrier_arrive(barrier) : mbarrier_arrive_for_warp(barrier);
    at.posts += wants;
  }
  advance(at, shape.stages);
}

// Waits for a consumer's next KV tile, and gives its stage. `posts` counts those that it has read.
template <bool TMA>
DEVICE int receive_kv_tile(int consumer, uint32_t &posts) {
  RingHeader &header = ring_header();
  await_phase<TMA>(&header.posted[posts % MAX_STAGES][consumer], posts / MAX_STAGES % 2);
  // Only a lane that releases the stage reads the post, so that racecheck sees them in order.
  const uint8_t *box = &header.posts[posts++ % MAX_STAGES][consumer];
  const int post = (int)__reduce_or_sync(ALL_LANES, threadIdx.x % 32 == 0 ? *box : 0U);
  await_phase<TMA>(&header.pipeline.full[post / 2], post % 2);
  return post / 2;
}

// racecheck follows what copy_async wrote, and needs each lane that has read it to arrive itself.
template <bool TMA>
DEVICE void release_stage(int stage) {
  if constexpr (TMA) fence_async_proxy();
  __syncwarp();
  if (!TMA || threadIdx.x % 32 == 0)
    mbarrier_arrive(shared_address(&ring_header().pipeline.empty[stage]));
}

}  // namespace nsa
