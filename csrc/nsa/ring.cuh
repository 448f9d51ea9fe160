// The ring through which blend.cuh's producer warp streams pieces of k or v to its consumers.
//
// Every consumer looks at every stage's tag, uses the stage if it wants that piece, and releases
// it. Consumers may thus drift a whole ring apart, which evens out their uneven shares of the work.
#pragma once

#include "cuda/ptx/poll.cuh"
#include "cuda/ptx/tma.cuh"
#include "nsa/tiles.cuh"

constexpr int CONSUMERS = 15, MOST_STAGES = 32;
// A tag is a piece's first row, with LAST_TAG added on the last of a round.
constexpr uint32_t LAST_TAG = 1U << 31, NO_PIECE = LAST_TAG - 1;

// The stages follow it.
struct __align__(1024) RingHeader {
  uint64_t full[MOST_STAGES], empty[MOST_STAGES];
  uint32_t tags[MOST_STAGES];
};

struct RingShape {
  int stages, stage_bytes;
  int piece;  // a stage is one or two panels of this many rows
};

// Up to two panels' columns of one head.
struct Slice {
  int batch, head, first_column, width;
};

struct RingCursor {
  int stage;
  uint32_t parity;
};

DEVICE RingHeader &ring_header() { return *(RingHeader *)dynamic_shared(); }

DEVICE uint32_t stage_address(RingShape shape, RingCursor at) {
  return shared_address(&ring_header() + 1) + at.stage * shape.stage_bytes;
}

DEVICE void advance(RingShape shape, RingCursor &at) {
  if (++at.stage == shape.stages) at.stage = 0, at.parity ^= 1;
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
  if (threadIdx.x < MOST_STAGES) {
    mbarrier_init(shared_address(&ring_header().full[threadIdx.x]), TMA ? 1 : 33);
    mbarrier_init(shared_address(&ring_header().empty[threadIdx.x]), CONSUMERS);
    if constexpr (TMA) fence_mbarrier_init();
  }
  __syncthreads();
}

DEVICE void copy_piece(RingShape shape, uint32_t stage, const Tensor &matrix, Slice slice,
                       int first) {
  const int rows = min(shape.piece, (int)matrix.shape[1] - first), group = threadIdx.x % 32 / 8;
  const uint16_t *from = (const uint16_t *)matrix.data + slice.first_column +
                         offset_of(&matrix, slice.batch, first + group, slice.head);
#pragma unroll 4
  for (int row = group; row < rows; row += 4, from += 4 * matrix.stride[1]) {
    copy_row<0, PANEL>(stage, row, from, slice.width);
    if (slice.width > PANEL)
      copy_row<0, PANEL>(stage + shape.piece * PANEL_ROW_BYTES, row, from + PANEL,
                         slice.width - PANEL);
  }
}

// The producer fills the next stage. Consumers never read rows past a query's last key, so it does
// not matter what those hold.
template <bool TMA>
DEVICE void send_piece(RingShape shape, RingCursor &at, const Tensor &matrix, const TensorMap *map,
                       Slice slice, uint32_t first, bool last) {
  RingHeader &header = ring_header();
  const uint32_t full = shared_address(&header.full[at.stage]), stage = stage_address(shape, at);
  const int panels = first == NO_PIECE ? 0 : slice.width > PANEL ? 2 : 1;
  await_phase<TMA>(&header.empty[at.stage], at.parity ^ 1);
  if constexpr (!TMA) {
    if (panels > 0) copy_piece(shape, stage, matrix, slice, (int)first);
    mbarrier_arrive_after_copies(full);
  }
  bool leads = threadIdx.x % 32 == 0;
 if constexpr (TMA) leads = elect_one();
 if (leads) {
 header.tags[at.stage] = first | (last ? LAST_TAG : 0);
    if constexpr (TMA) {
      const int panel_bytes = shape.piece * PANEL_ROW_BYTES;
      mbarrier_arrive_expect(full, panels * panel_bytes);
      #pragma unroll
 for (int panel = 0; panel < 2; panel++) {
 if (panel == panels) break;
 tma_load(stage + panel * panel_bytes, map, full, slice.batch, (int)first, slice.head,
                 slice.first_column + panel * PANEL);
      }
    } else {
      mbarrier_arrive(full);
    }
  }
  advance(shape, at);
}

template <bool TMA>
DEVICE uint32_t receive_tag(RingCursor at) {
  await_phase<TMA>(&ring_header().full[at.stage], at.parity);
  return ring_header().tags[at.stage];
}

DEVICE void release_stage(RingShape shape, RingCursor &at) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) mbarrier_arrive(shared_address(&ring_header().empty[at.stage]));
  advance(shape, at);
}
