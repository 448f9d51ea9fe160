// What the Hopper kernels' producers share. Blocks are persistent; in each, one warp claims tiles,
// runs their block iterators and feeds the consumer warpgroups, of 64 rows each, by TMA.
#pragma once

#include "attention/softmax_bwd.cuh"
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

// For a stage that holds a description.
template <int STAGES>
DEVICE void release(Pipeline<STAGES> &pipeline, unsigned use) {
  __syncwarp();
  consumer_release(pipeline, state_after<STAGES>(use));
}

// For a stage that only wgmma reads.
template <int STAGES>
DEVICE void release_operand(Pipeline<STAGES> &pipeline, unsigned use) {
  consumer_release_warp(pipeline, state_after<STAGES>(use));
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
  TensorMap bias;  // in boxes of a warp's loads in the forward, and of whole steps in the backward
  Params problem;
  int entry_rows[2];  // with key_lengths: how many rows apart the entries of k, and of v, start
  int extra_loaders;  // FWD: warps that share the loads of small pages with the producer
  bool prefetches_bias;
  bool gathers_bias;  // the mask may hold biases that are not staged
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

// A side whose sequences end before its tensors do has packed maps, which read zeros past each end.
HOST_DEVICE bool has_packed_maps(const Params &p, bool keys) {
  return keys ? p.ragged : given(&p.a.cu_q);
}

// Where a box starts in the maps of a side's two operands.
struct Corner {
  int outer[2], row;
};

DEVICE Corner packed_corner(const HopperParams &params, int entry, int start, int length, int row) {
  return {{entry * params.entry_rows[0] + start + length,
           entry * params.entry_rows[1] + start + length},
          PACKED_ROWS - length + row};
}

DEVICE Corner corner_of(const HopperParams &params, const WorkTile &t, bool keys, int row) {
  if (!has_packed_maps(params.problem, keys)) return {{t.s.batch, t.s.batch}, row};
  return packed_corner(params, keys ? t.s.batch : 0, side_start(t, keys), side_length(t, keys),
                       row);
}

// One thread starts the loads of a box of rows, in every panel.
template <bool PACKED, typename Tile>
DEVICE void load_box(Tile to, const TensorMap *map, uint32_t full, int outer, int row, int head,
                     int column, bool evict_first = false) {
#pragma unroll
  for (int panel = 0; panel < Tile::PANELS; panel++) {
    if (PACKED) {
      tma_load_packed(to.address, map, full, outer, row, head, column);
    } else if (evict_first) {
      tma_load_evict_first(to.address, map, full, outer, row, head, column);
    } else {
      tma_load(to.address, map, full, outer, row, head, column);
    }
    to.address += Tile::PANEL_BYTES, column += Tile::PANEL;
  }
}

// The rows that load_resident fills; packed GQA may leave a few over.
DEVICE uint32_t loaded_rows(const Params &p) { return p.schedule.tile_tokens.value * p.pack.value; }

template <Pass PASS, typename Tile>
DEVICE void load_resident(const HopperParams &params, const WorkTile &t, int operand, int column,
                          Tile to, uint32_t full, bool evict_first = false) {
  const Params &p = params.problem;
  const Corner corner = corner_of(params, t, KEYS_RESIDENT, t.row);
  const int outer = operand ? corner.outer[1] : corner.outer[0], head = resident_head<PASS>(p, t);
  if (!elect_one()) return;
  WITH_BOOL(PACKED, has_packed_maps(p, KEYS_RESIDENT),
            load_box<PACKED>(to, &params.resident[operand], full, outer, corner.row, head, column,
                             evict_first));
}

// That of the lane's cell. In a paged cache, each box is a sequence of its own to the map.
template <Pass PASS>
DEVICE Corner streamed_corner(const HopperParams &params, const WorkTile &t, const Step &step) {
  const Params &p = params.problem;
  if (PASS != FWD || !RARELY(given(&p.a.page_table)))
    return corner_of(params, t, !KEYS_RESIDENT, step.start);
  const PagedRow at = find_page(p, t, step);
  return packed_corner(params, at.page, at.row, min(max(t.s.k_length - step.start, 0), p.box_rows),
                       0);
}

constexpr HOST_DEVICE int boxes_at_once(int columns) { return columns % 32 ? 1 : 2; }

// Starts BOXES boxes from `first` on. Going round a loop for each small box would be slow.
template <int BOXES, bool PACKED, typename Tile>
DEVICE void load_boxes(Tile to, const TensorMap *map, uint32_t full, int outer, int row, int head,
                       int column, unsigned first, unsigned box_rows) {
  int outers[BOXES], rows[BOXES];
#pragma unroll
  for (int i = 0; i < BOXES; i++) {
    const int lane = (int)(first + i * box_rows) / (CELL / 4);
    outers[i] = PACKED ? __shfl_sync(ALL_LANES, outer, lane) : outer;
    rows[i] = __shfl_sync(ALL_LANES, row, lane);
  }
  if (!elect_one()) return;
#pragma unroll
  for (int i = 0; i < BOXES; i++) {
    load_box<PACKED>(from_row(to, first + i * box_rows), map, full, outers[i], rows[i], head,
                     column);
  }
}

// `head` is streamed_head's. Several loaders take turns at the boxes.
template <Pass PASS, typename Tile>
DEVICE void load_streamed(const HopperParams &params, Corner own, int head, int operand, int column,
                          Tile to, uint32_t full, int loader = 0) {
  const Params &p = params.problem;
  const TensorMap *map = &params.streamed[operand];
  const int outer = operand ? own.outer[1] : own.outer[0];
  const bool packed = has_packed_maps(p, !KEYS_RESIDENT);
  if (!RARELY(p.box_rows < Tile::ROWS)) {
    return WITH_BOOL(PACKED, packed,
                     load_boxes<1, PACKED>(to, map, full, outer, own.row, head, column, 0, 0));
  }
  if (PASS == FWD && packed && p.box_rows == CELL && params.extra_loaders == 0) {  // small pages
    constexpr int BOXES = Tile::ROWS % 64 ? Tile::ROWS / CELL : 4;
#pragma unroll
    for (int first = 0; first < Tile::ROWS; first += BOXES * CELL)
      load_boxes<BOXES, true>(to, map, full, outer, own.row, head, column, first, CELL);
    return;
  }
  constexpr int BOXES = boxes_at_once(Tile::ROWS);
  const unsigned rows = BOXES * p.box_rows,
                 stride = PASS == FWD ? (1 + params.extra_loaders) * rows : rows;
#pragma unroll 1
  for (unsigned first = loader * rows; first < Tile::ROWS; first += stride) {
    WITH_BOOL(
        PACKED, packed,
        load_boxes<BOXES, PACKED>(to, map, full, outer, own.row, head, column, first, p.box_rows));
  }
}

// The producer runs ahead, so the backward's fetch_bias finds the step's bias in L2.
template <Pass PASS>
DEVICE void prefetch_bias(const HopperParams &params, const WorkTile &t, const Step &step) {
  if (!RARELY(step.flags & SOME_BIASED) || !params.prefetches_bias) return;
  const int64_t *stride = params.problem.a.mask.stride;
  const int start = cell_start(step, 0);
  if (elect_one()) {
    tma_prefetch(&params.bias, stride[0] ? t.s.batch : 0, stride[1] ? step.head : 0,
                 KEYS_RESIDENT ? start : t.row, KEYS_RESIDENT ? t.row : start);
  }
}

static Status map_operand(HopperParams *params, TensorMap *map, bool keys, int operand, int rows,
                          int heads, int panel) {
  Tensor t = *side_operand(params->problem, keys, operand);
  const int box[4] = {1, rows, heads, panel};
  if (!has_packed_maps(params->problem, keys)) return make_tensor_map(map, &t, box, 2 * panel);
  if (t.shape[0] > 1) {  // view all entries as one run of rows
    params->entry_rows[operand] = (int)(t.stride[0] / t.stride[1]);
    t.shape[1] += (t.shape[0] - 1) * params->entry_rows[operand], t.shape[0] = 1;
  }
  return make_packed_tensor_map(map, &t, box, 2 * panel);
}

static inline Status plan_bias(HopperParams *params, Pass pass, int columns) {
  Params *p = &params->problem;
  Tensor mask = p->a.mask;
  for (int d = 0; d < 3; d++) mask.shape[d] = mask.stride[d] ? mask.shape[d] : 1;
  const bool mapped = p->stages_bias && tma_can_address(&mask), keys = pass == BWD_DKDV;
  if (pass == FWD) p->stages_bias = mapped;
  params->gathers_bias = given(&mask) && !mapped && (mask.dtype != BOOL || given(&p->a.cu_q));
  if (!mapped) return OK;
  params->prefetches_bias = mask.stride[2] != 0;
  const int tokens = (int)p->schedule.tile_tokens.value, panel = bias_panel(*p, columns);
  const int step_box[4] = {1, 1, keys ? columns : tokens, keys ? tokens : columns};
  const int warp_box[4] = {1, 1, CELL, panel};
  return pass == FWD ? make_tensor_map(&params->bias, &mask, warp_box, 2 * panel)
                     : make_tensor_map(&params->bias, &mask, step_box, 0);
}

// Fills in the maps and the schedule, and gives the number of blocks.
static Status plan_hopper(HopperParams *params, Pass pass, int rows, int columns, int panel,
                          int blocks_per_multiprocessor, const Call *call, int64_t *blocks) {
  Params *p = &params->problem;
  const bool keys = pass == BWD_DKDV;
  TRY(plan_schedule(p, pass, rows, columns, call));
  Schedule *order = &p->schedule;
  for (int operand = 0; operand < 2; operand++) {
    TRY(map_operand(params, &params->streamed[operand], !keys, operand, p->box_rows, 1, panel));
    if (pass == FWD && operand == 1) break;
    TRY(map_operand(params, &params->resident[operand], keys, operand, order->tile_tokens.value,
                    p->pack.value, panel));
  }

  *blocks = min64(order->items, call->multiprocessors * blocks_per_multiprocessor);
  if (order->items == *blocks || (order->tiles == 1 && !p->ragged)) return OK;
  if (p->counters) {
    order->claimed = p->counters;
    return OK;
  }
  // Clearing a counter takes a launch, which short, regular problems do not earn back.
  const bool regular = !p->ragged && !given(&p->a.pattern);
  if (regular && order->items <= 4 * *blocks) return OK;
  TRY(scratch(call, sizeof(int), (void **)&order->claimed));
  return cuda_zero(call, order->claimed, sizeof(int));
}

}  // namespace attention
