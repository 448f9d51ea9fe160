// Sparse = dense x dense on Hopper for scattered blocks of 16, multiplying stored blocks only.
//
// So few sums are needed that a block of threads can take a region of 256 x 512, and read half as
// much of a and b as the tiles of sdd_sm90.cu do. Its consumer warps share out the region's stored
// blocks, in further rounds if registers cannot hold them all, and multiply on mma. The producers
// fetch, 64 of K at a time, the boxes of a and b that some stored block needs.
#include "blocksparse/mainloop_sm90.cuh"
#include "cuda/fragment.cuh"
#include "cuda/scan.cuh"

namespace blocksparse {

constexpr int REGION_WARPS = 16, WARP_BLOCKS = 6;
constexpr int REGION_THREADS = 32 * (PRODUCER_WARPS + REGION_WARPS);
constexpr int LINE_BYTES = DEPTH * 2, STAGES_BYTES = 224 * 1024;

struct RegionMemory {
  char stages[STAGES_BYTES];
  Pipeline<MAX_STAGES> pipeline;
  uint32_t stored[REGION_ROWS / CELL];  // a bit for each block of a row
};

struct ScatteredParams {
  TensorMap a, b;
  uint16_t *c;
  int64_t batch_stride;
  const int32_t *numbers;
  uint32_t heads, region_rows, region_columns;
  int rows, columns, nnz;  // of the layout
  int stages;
};

struct Region {
  int z, head, row, column;  // the last two in blocks
  uint32_t stored;           // of row `lane`
  int before, count;         // stored blocks: in the rows before that one, and in all
  uint32_t a_boxes, b_boxes;
  int a_bytes, stage_bytes, stages;
};

// A box has rows of 128 bytes: a block's lines along K or, if MN-major, 64 lines for one k.
template <bool MN_MAJOR>
constexpr int BOX_LINES = MN_MAJOR ? 64 : CELL;

DEVICE RegionMemory &region_memory() { return *(RegionMemory *)dynamic_shared(); }
DEVICE int count_below(uint32_t bits, int bit) { return __popc(bits & ((1U << bit) - 1)); }

// The set bit that has `rank` others below it. The whole warp asks for the same one.
DEVICE int ranked_bit(uint32_t bits, int rank) {
  return __ffs(__ballot_sync(ALL_LANES,
                             bits >> lane_index() & 1 && count_below(bits, lane_index()) == rank)) -
         1;
}

DEVICE int block_number(const ScatteredParams &p, const Region &r, int row, int column) {
  row += r.row, column += r.column;
  if (row >= p.rows || column >= p.columns) return -1;
  const int number = __ldg(p.numbers + ((int64_t)r.head * p.rows + row) * p.columns + column);
  return number < p.nnz ? number : -1;
}

// The boxes that cover a set of blocks' lines.
template <bool MN_MAJOR>
DEVICE uint32_t boxes_of(uint32_t lines) {
  constexpr int SHARERS = BOX_LINES<MN_MAJOR> / CELL;
  const int first = lane_index() * SHARERS;
  return __ballot_sync(ALL_LANES, first < 32 && lines >> first % 32 & ((1 << SHARERS) - 1));
}

template <bool A_MN_MAJOR, bool B_MN_MAJOR>
DEVICE Region survey_region(const ScatteredParams &p, int warp) {
  constexpr int ROWS = REGION_ROWS / CELL, COLUMNS = REGION_COLUMNS / CELL;
  const uint32_t band = blockIdx.x / p.region_columns, plane = band / p.region_rows;
  const int lane = lane_index();
  Region r = {(int)(plane / p.heads), (int)(plane % p.heads), (int)(band % p.region_rows * ROWS),
              (int)(blockIdx.x % p.region_columns * COLUMNS)};
  if (warp < ROWS) {
    const uint32_t stored =
        __ballot_sync(ALL_LANES, lane < COLUMNS && block_number(p, r, warp, lane) >= 0);
    if (lane == 0) region_memory().stored[warp] = stored;
  }
  __syncthreads();
  r.stored = lane < ROWS ? region_memory().stored[lane] : 0;
  r.before = warp_inclusive_sum(__popc(r.stored)) - __popc(r.stored);
  r.count = __shfl_sync(ALL_LANES, r.before, ROWS);
  r.a_boxes = boxes_of<A_MN_MAJOR>(__ballot_sync(ALL_LANES, r.stored != 0));
  r.b_boxes = boxes_of<B_MN_MAJOR>(__reduce_or_sync(ALL_LANES, r.stored));
  r.a_bytes = __popc(r.a_boxes) * BOX_LINES<A_MN_MAJOR> * LINE_BYTES;
  r.stage_bytes = r.a_bytes + __popc(r.b_boxes) * BOX_LINES<B_MN_MAJOR> * LINE_BYTES;
  r.stages = min(STAGES_BYTES / max(r.stage_bytes, 1), MAX_STAGES);
  return r;
}

// Each box has a thread of its own: the first 32 stand for those of a, and the next for those of b.
template <bool A_MN_MAJOR, bool B_MN_MAJOR>
DEVICE void produce(const ScatteredParams &p, const Region &r, int warp, int rounds) {
  RegionMemory &memory = region_memory();
  const int index = lane_index() * PRODUCER_WARPS + warp, box = index % 32;
  const bool of_a = index < 32;
  const uint32_t boxes = of_a ? r.a_boxes : index < 64 ? r.b_boxes : 0;
  const int lines = of_a ? BOX_LINES<A_MN_MAJOR> : BOX_LINES<B_MN_MAJOR>;
  const uint32_t place = shared_address(memory.stages) + (of_a ? 0 : r.a_bytes) +
                         count_below(boxes, box) * lines * LINE_BYTES;
  const bool fetches = boxes >> box & 1;
  const int bytes = __reduce_add_sync(ALL_LANES, fetches ? lines * LINE_BYTES : 0);
  PipelineState turn = {};
  for (int round = 0; round < rounds; round++) {
#pragma unroll 1
    for (int s = 0; s < p.stages; s++, advance(turn, r.stages)) {
      const uint32_t full = producer_acquire(memory.pipeline, turn);
      fence_async_proxy();  // the consumers read the stage with ldmatrix
      __syncwarp();
      if (lane_index() == 0) mbarrier_arrive_expect(full, bytes);
      __syncwarp();
      if (!fetches) continue;
      load_box(place + turn.stage * r.stage_bytes, of_a ? &p.a : &p.b,
               of_a ? A_MN_MAJOR : B_MN_MAJOR, full, r.z, r.head,
               (of_a ? r.row : r.column) * CELL + box * lines, s * DEPTH);
    }
  }
}

// Where in a stage this lane finds the first cell of a line, as mma's A fragment.
template <bool MN_MAJOR>
DEVICE uint32_t lane_offset(uint32_t boxes, int line) {
  constexpr int LINES = BOX_LINES<MN_MAJOR>;
  const int lane = lane_index(), first = line * CELL;
  return count_below(boxes, first / LINES) * LINES * LINE_BYTES +
         (MN_MAJOR ? swizzled(lane / 16 * 8 + lane % 8, first % LINES / 8 + lane / 8 % 2)
                   : swizzled(lane % 16, lane / 16));
}

// The cell that lies `k` cells on along K.
template <bool MN_MAJOR>
DEVICE void load_cell(uint32_t *out, uint32_t address, int k) {
  load_matrices<MN_MAJOR>(out, MN_MAJOR ? address + k * CELL * LINE_BYTES : address ^ k * CELL * 2);
}

template <typename T, bool A_MN_MAJOR, bool B_MN_MAJOR>
DEVICE void multiply_block(float *sums, uint32_t a, uint32_t b) {
#pragma unroll
  for (int k = 0; k < DEPTH / CELL; k++) {
    uint32_t left[4], right[4];
    load_cell<A_MN_MAJOR>(left, a, k);
    load_cell<B_MN_MAJOR>(right, b, k);
    mma<T>(sums, left, right[0], right[2]);
    mma<T>(sums + 4, left, right[1], right[3]);
  }
}

// The row and column of the region's stored block number `rank`.
DEVICE int2 find_block(const Region &r, int rank) {
  const int row = __popc(__ballot_sync(ALL_LANES, r.before <= rank)) - 1;
  return make_int2(row, ranked_bit(__shfl_sync(ALL_LANES, r.stored, row),
                                   rank - __shfl_sync(ALL_LANES, r.before, row)));
}

template <typename T>
DEVICE void store_block(uint16_t *to, const float *sums) {
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    const int row = lane_index() / 4 + 8 * fragment_half(i);
    *(uint32_t *)(to + row * CELL + fragment_column(i)) = pack_pair<T>(sums[i], sums[i + 1]);
  }
}

// One round: the warp takes every REGION_WARPS-th stored block from `first` on.
template <typename T, bool A_MN_MAJOR, bool B_MN_MAJOR>
DEVICE void consume(const ScatteredParams &p, const Region &r, int first, PipelineState &turn) {
  RegionMemory &memory = region_memory();
  float sums[WARP_BLOCKS][8] = {};
  uint32_t a[WARP_BLOCKS], b[WARP_BLOCKS];
  int own_number = 0;  // lane i keeps that of block i
#pragma unroll
  for (int i = 0; i < WARP_BLOCKS; i++) {
    const int2 at = find_block(r, min(first + i * REGION_WARPS, r.count - 1));
    a[i] = lane_offset<A_MN_MAJOR>(r.a_boxes, at.x);
    b[i] = lane_offset<B_MN_MAJOR>(r.b_boxes, at.y) + r.a_bytes;
    if (lane_index() == i) own_number = block_number(p, r, at.x, at.y);
  }
#pragma unroll 1
  for (int s = 0; s < p.stages; s++, advance(turn, r.stages)) {
    const uint32_t stage = shared_address(memory.stages) + turn.stage * r.stage_bytes;
    consumer_wait(memory.pipeline, turn);
#pragma unroll
    for (int i = 0; i < WARP_BLOCKS; i++) {
      if (first + i * REGION_WARPS >= r.count) break;
      multiply_block<T, A_MN_MAJOR, B_MN_MAJOR>(sums[i], stage + a[i], stage + b[i]);
    }
    consumer_release_warp(memory.pipeline, turn);
  }
#pragma unroll
  for (int i = 0; i < WARP_BLOCKS; i++) {
    if (first + i * REGION_WARPS >= r.count) break;
    const int64_t number = __shfl_sync(ALL_LANES, own_number, i);
    store_block<T>(p.c + r.z * p.batch_stride + number * CELL * CELL, sums[i]);
  }
}

template <typename T, bool A_MN_MAJOR, bool B_MN_MAJOR>
static __global__ void __launch_bounds__(REGION_THREADS, 1)
    scattered_sdd(const __grid_constant__ ScatteredParams p) {
  constexpr int ROUND_BLOCKS = REGION_WARPS * WARP_BLOCKS;
  if (threadIdx.x == 0) {
    init_pipeline(region_memory().pipeline, PRODUCER_WARPS, REGION_WARPS);
    fence_mbarrier_init();
  }
  if (threadIdx.x == 32) prefetch_tensor_map(&p.a), prefetch_tensor_map(&p.b);
  const int warp = uniform_warp_index();
  const Region r = survey_region<A_MN_MAJOR, B_MN_MAJOR>(p, warp);
  const int rounds = (r.count + ROUND_BLOCKS - 1) / ROUND_BLOCKS;
  if (warp < PRODUCER_WARPS) return produce<A_MN_MAJOR, B_MN_MAJOR>(p, r, warp, rounds);
  PipelineState turn = {};
  for (int round = 0; round < rounds; round++)
    consume<T, A_MN_MAJOR, B_MN_MAJOR>(p, r, round * ROUND_BLOCKS + warp - PRODUCER_WARPS, turn);
}

template <bool A_MN_MAJOR, bool B_MN_MAJOR>
static Status launch_regions(const Product *product, const Call *call) {
  const Plan &plan = product->plan;
  const Tensor &c = product->c;
  ScatteredParams p = {{}, {}, (uint16_t *)c.data, c.stride[0], product->numbers};
  TRY(map_matrix(&p.a, &product->a, BOX_LINES<A_MN_MAJOR>, DEPTH));
  TRY(map_matrix(&p.b, &product->b, DEPTH, BOX_LINES<B_MN_MAJOR>));
  p.heads = (uint32_t)product->b.shape[1];
  p.region_rows = (uint32_t)ceil_div(plan.row_cells, REGION_ROWS / CELL);
  p.region_columns = (uint32_t)ceil_div(plan.column_cells, REGION_COLUMNS / CELL);
  p.rows = plan.row_cells, p.columns = plan.column_cells;
  p.nnz = (int)c.shape[1], p.stages = (int)ceil_div(product->a.shape[3], DEPTH);
  const Grid grid = {covering_tiles(product, REGION_ROWS, REGION_COLUMNS), REGION_THREADS,
                     sizeof(RegionMemory)};
  return WITH_HALF_TYPE(c.dtype, launch<scattered_sdd<T, A_MN_MAJOR, B_MN_MAJOR>>(call, grid, p));
}

Status sdd_scattered_sm90(const Product *p, const Call *call) {
  return WITH_MAJORS(is_column_major(&p->a), !is_column_major(&p->b),
                     launch_regions<A_MN_MAJOR, B_MN_MAJOR>(p, call));
}

}  // namespace blocksparse
