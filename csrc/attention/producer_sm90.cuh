// What the Hopper kernels' producers share. Blocks are persistent; in each, one warp claims
// tiles, runs their block iterators and feeds the consumer warpgroups, of 64 rows each, by TMA.
#pragma once

#include "attention/softmax.cuh"
#include "cuda/gemm_sm90.cuh"
#include "cuda/launch.cuh"
#include "cuda/pipeline.cuh"

namespace attention {

// Every fourth lane of the producer writes a part of a step's description, and arrives for it.
constexpr int STEP_WRITERS = 8;

// Waits until the buffer of the producer's `use`th load is free, and returns its `full` barrier.
template <int STAGES>
DEVICE uint32_t acquire(Pipeline<STAGES> &pipeline, unsigned use) {
  return producer_acquire(pipeline, state_after<STAGES>(use));
}

// Publishes what the warp has written, once `bytes` more have come by TMA.
DEVICE void publish(uint32_t full, uint32_t bytes, bool described = true) {
  __syncwarp();
  if (elect_one()) mbarrier_arrive_expect(full, bytes);
  if (described && lane_index() % 4 == 0) mbarrier_arrive(full);
}

template <int STAGES>
DEVICE void await(Pipeline<STAGES> &pipeline, unsigned use) {
  consumer_wait(pipeline, state_after<STAGES>(use));
}

template <int STAGES>
DEVICE void release(Pipeline<STAGES> &pipeline, unsigned use) {
  __syncwarp();
  consumer_release(pipeline, state_after<STAGES>(use));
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
  TensorMap resident[2], streamed[2];
  Params problem;
};

// Kernels start while the previous one drains. An independent one waits for it only at the end,
// so that whatever follows comes after both.
DEVICE void begin_kernel(const Params &p) {
  if (!p.independent) await_previous_kernel();
  release_next_kernel();
}

DEVICE void end_kernel(const Params &p) {
  if (p.independent && blockIdx.x == 0) await_previous_kernel();
}

static Status map_operand(TensorMap *map, const Params &p, const Tensor *t, int rows, int panel) {
  const int box[4] = {1, rows, 1, panel};
  return (given(&p.a.cu_q) ? make_packed_tensor_map : make_tensor_map)(map, t, box, 2 * panel);
}

// The coordinates of a sequence's first row in its side's maps.
struct Origin {
  bool packed;
  int outer, row;
};

DEVICE Origin origin_of(const Params &p, const WorkTile &t, bool keys) {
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
DEVICE void load_resident(const HopperParams &params, const WorkTile &t, int operand, int column,
                          const char *to, uint32_t full, bool evict_first = false) {
  const Params &p = params.problem;
  load_panels<ROWS, PANEL, PANELS>(shared_address(to), &params.resident[operand], full,
                                   origin_of(p, t, KEYS_RESIDENT), t.row, resident_head<PASS>(p, t),
                                   column, evict_first);
}

template <Pass PASS, int COLUMNS, int PANEL, int PANELS>
DEVICE void load_streamed(const HopperParams &params, const WorkTile &t, const Step &step,
                          int operand, int column, const char *to, uint32_t full) {
  const Params &p = params.problem;
  const Origin origin = origin_of(p, t, !KEYS_RESIDENT);
  const int head = streamed_head<PASS>(p, step);
#pragma unroll 1
  for (unsigned row = 0; row < COLUMNS; row += p.mask_block) {
    load_panels<COLUMNS, PANEL, PANELS>(shared_address(to) + row * PANEL * 2,
                                        &params.streamed[operand], full, origin,
                                        cell_start(step, row / CELL), head, column, false);
  }
}

// Fills in the maps and the schedule, and gives the number of blocks.
static Status plan_hopper(HopperParams *params, Pass pass, int rows, int columns, int panel,
                          int blocks_per_multiprocessor, const Call *call, int64_t *blocks) {
  Params *p = &params->problem;
  const bool keys = pass == BWD_DKDV;
  TRY(plan_schedule(p, pass, rows, columns, call));
  for (int operand = 0; operand < 2; operand++) {
    TRY(map_operand(&params->streamed[operand], *p, side_operand(*p, !keys, operand), p->mask_block,
                    panel));
    if (pass == FWD && operand == 1) break;
    TRY(map_operand(&params->resident[operand], *p, side_operand(*p, keys, operand), rows, panel));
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

}  // namespace attention
