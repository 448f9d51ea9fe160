// What the Hopper kernels' producers share. Blocks are persistent; in each, one warp claims
// tiles, walks them and feeds the warpgroups before it, of 64 rows each, by TMA.
#pragma once

#include "attention/softmax.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"

// The barriers of a ring of buffers. Uses are numbered; use n has buffer n % SIZE.
//
// Where a buffer holds ordinary data (NOTES), not only TMA's, every lane that writes or reads it
// arrives itself. One lane could speak for its warp, but racecheck would not follow that.
template <int SIZE, bool NOTES>
struct Ring {
  uint64_t full[SIZE], empty[SIZE];
};

constexpr int NOTE_WRITERS = 8;  // every fourth lane

// With `copies`, each producer lane also arrives through mbarrier_arrive_after_copies.
template <int SIZE, bool NOTES>
DEVICE void init_ring(Ring<SIZE, NOTES> &ring, int consumers, bool copies = false) {
  for (int i = 0; i < SIZE; i++) {
    mbarrier_init(shared_address(&ring.full[i]), 1 + NOTES * NOTE_WRITERS + copies * 32);
    mbarrier_init(shared_address(&ring.empty[i]), NOTES ? consumers : consumers / 32);
  }
}

// Waits until the buffer is free, and returns the barrier that will announce it full.
template <int SIZE, bool NOTES>
DEVICE uint32_t acquire(Ring<SIZE, NOTES> &ring, unsigned use) {
  mbarrier_wait(shared_address(&ring.empty[use % SIZE]), ~(use / SIZE) & 1);
  return shared_address(&ring.full[use % SIZE]);
}

// Publishes what the warp has written, once `bytes` more have come by TMA.
DEVICE void publish(uint32_t full, uint32_t bytes, bool notes = true) {
  __syncwarp();
  if (elect_one()) mbarrier_arrive_expect(full, bytes);
  if (notes && lane_index() % 4 == 0) mbarrier_arrive(full);
}

template <int SIZE, bool NOTES>
DEVICE void await(Ring<SIZE, NOTES> &ring, unsigned use) {
  mbarrier_wait(shared_address(&ring.full[use % SIZE]), use / SIZE & 1);
}

template <int SIZE, bool NOTES>
DEVICE void release(Ring<SIZE, NOTES> &ring, unsigned use) {
  __syncwarp();
  if (NOTES || elect_one()) mbarrier_arrive(shared_address(&ring.empty[use % SIZE]));
}

// A Step on its way from the producer to the consumers.
struct SharedStep {
  int4 cells[8];
};

DEVICE void write_step(SharedStep *to, const Step &step) {
  if (lane_index() % 4 == 0)
    to->cells[lane_index() / 4] = make_int4(step.start, step.warps, step.flags, step.head);
}

// The shuffle tells the compiler that branches on the flags keep the warp together.
DEVICE Step read_step(const SharedStep &from) {
  const int4 cell = from.cells[lane_index() / 4];
  return {cell.x, cell.y, __shfl_sync(ALL_LANES, cell.z, 0), cell.w};
}

struct HopperParams {
  TensorMap owned[2], streamed[2];
  Problem problem;
};

// Kernels start while the previous one drains. An independent one waits for it only at the end,
// so that whatever follows comes after both.
DEVICE void begin_kernel(const Problem &p) {
  if (!p.independent) await_previous_kernel();
  release_next_kernel();
}

DEVICE void end_kernel(const Problem &p) {
  if (p.independent && blockIdx.x == 0) await_previous_kernel();
}

constexpr int NO_TILE = -1;  // as Tile.row, tells the consumers to stop

// Claims the block's next tile. Without a counter, rounds run alternately forwards and backwards.
template <Pass PASS, int ROWS>
DEVICE Tile claim_tile(const Problem &p, int *round) {
  Tile tile = {};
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

static Status map_operand(TensorMap *map, const Problem &p, const Tensor *t, int rows, int panel) {
  const int box[4] = {1, rows, 1, panel};
  return (given(&p.a.cu_q) ? make_packed_tensor_map : make_tensor_map)(map, t, box, 2 * panel);
}

// The coordinates of a sequence's first row in its side's maps.
struct Origin {
  bool packed;
  int outer, row;
};

DEVICE Origin origin_of(const Problem &p, const Tile &t, bool keys) {
  const int length = side_length(t, keys);
  return given(&p.a.cu_q) ? Origin{true, side_start(t, keys) + length, PACKED_ROWS - length}
                          : Origin{false, t.s.batch, 0};
}

// Operands lie in shared memory as swizzled panels, each PANEL elements of every row.
template <int ROWS, int PANEL, int PANELS>
DEVICE void load_panels(uint32_t to, const TensorMap *map, uint32_t full, Origin origin, int row,
                        int head, int column, bool evict_first) {
  if (!elect_one()) return;
#pragma unroll
  for (int panel = 0; panel < PANELS; panel++, to += ROWS * PANEL * 2, column += PANEL) {
    if (origin.packed) {
      tma_load_packed(to, map, full, origin.outer, origin.row + row, head, column);
    } else if (evict_first) {
      tma_load_evict_first(to, map, full, origin.outer, row, head, column);
    } else {
      tma_load(to, map, full, origin.outer, row, head, column);
    }
  }
}

template <Pass PASS, int ROWS, int PANEL, int PANELS>
DEVICE void load_owned(const HopperParams &params, const Tile &t, int operand, int column,
                       const char *to, uint32_t full, bool evict_first = false) {
  const Problem &p = params.problem;
  load_panels<ROWS, PANEL, PANELS>(shared_address(to), &params.owned[operand], full,
                                   origin_of(p, t, KEYS_OWN), t.row, own_head<PASS>(p, t), column,
                                   evict_first);
}

template <Pass PASS, int COLUMNS, int PANEL, int PANELS>
DEVICE void load_streamed(const HopperParams &params, const Tile &t, const Step &step, int operand,
                          int column, const char *to, uint32_t full) {
  const Problem &p = params.problem;
  const Origin origin = origin_of(p, t, !KEYS_OWN);
  const int head = streamed_head<PASS>(p, step);
#pragma unroll 1
  for (unsigned row = 0; row < COLUMNS; row += p.granule) {
    load_panels<COLUMNS, PANEL, PANELS>(shared_address(to) + row * PANEL * 2,
                                        &params.streamed[operand], full, origin,
                                        cell_start(step, row / CELL), head, column, false);
  }
}

// Fills in the maps and the schedule, and gives the number of blocks.
static Status plan_hopper(HopperParams *params, Pass pass, int rows, int columns, int panel,
                          int blocks_per_multiprocessor, const Call *call, int64_t *blocks) {
  Problem *p = &params->problem;
  const bool keys = pass == KEY_GRADIENT;
  TRY(plan_schedule(p, pass, rows, columns, call));
  for (int operand = 0; operand < 2; operand++) {
    TRY(map_operand(&params->streamed[operand], *p, side_operand(*p, !keys, operand), p->granule,
                    panel));
    if (pass == FORWARD && operand == 1) break;
    TRY(map_operand(&params->owned[operand], *p, side_operand(*p, keys, operand), rows, panel));
  }

  Schedule *order = &p->schedule;
  *blocks = min64(order->items, call->multiprocessors * blocks_per_multiprocessor);
  if (order->items == *blocks || order->tiles == 1) return OK;
  if (p->counters) {
    order->claimed = p->counters + keys;
    return OK;
  }
  // Clearing a counter takes a launch, which short, regular problems do not earn back.
  if (!given(&p->a.cu_q) && !given(&p->a.pattern) && order->items <= 4 * *blocks) return OK;
  TRY(scratch(call, sizeof(int), (void **)&order->claimed));
  return cuda_zero(call, order->claimed, sizeof(int));
}
