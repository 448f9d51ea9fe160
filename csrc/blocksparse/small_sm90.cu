// Products on Hopper that have at most one tile of 64 x 32 for each multiprocessor.
//
// As in small_sm80.cu there is no plan to follow. A block requests the whole inner axis at once, by
// TMA, and multiplies each 64 of it as it arrives. Products into the same sums wait for each other,
// so along a deep axis two warpgroups take the stages in turn.
#include "blocksparse/operands_sm90.cuh"
#include "blocksparse/small.cuh"
#include "cuda/divisor.cuh"
#include "cuda/fragment.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/reduce.cuh"

namespace blocksparse {

constexpr int ROWS = SMALL_TILE_ROWS, COLUMNS = SMALL_TILE_COLUMNS, WARPGROUP = 128;
constexpr int STAGE_THREADS = 16;
static_assert(SMALL_TILE_DEPTH / DEPTH * STAGE_THREADS <= 2 * WARPGROUP, "a thread for each box");
constexpr int A_BYTES = ROWS * DEPTH * 2, STAGE_BYTES = A_BYTES + COLUMNS * DEPTH * 2;

struct SmallTileParams {
  TensorMap a, b;
  SmallParams small;
  Tiling a_tiling, b_tiling;
  Divisor tile_columns, tile_rows, heads;
  int stages;
  bool copied;  // a comes by copy_async
  bool pairs;   // the result is made of aligned pairs
};

struct TileCorner {
  int z, head, m, n;
};

DEVICE TileCorner find_corner(const SmallTileParams &p) {
  const int tile_row = divide(blockIdx.x, p.tile_columns), plane = divide(tile_row, p.tile_rows);
  const int z = divide(plane, p.heads);
  return {z, plane - z * (int)p.heads.value, (tile_row - plane * (int)p.tile_rows.value) * ROWS,
          ((int)blockIdx.x - tile_row * (int)p.tile_columns.value) * COLUMNS};
}

// TMA is slow to fetch blocks of 16, so the warp copies those that its lanes have found.
DEVICE void copy_blocks(const SmallParams &p, int z, bool fetches, int cells, uint32_t places) {
  const int lane = lane_index();
  const uint16_t *first = p.a.data + z * p.a.batch_stride + 8 * lane;
  const int count = __popc(__ballot_sync(ALL_LANES, fetches));
#pragma unroll 4
  for (int owner = 0; owner < count; owner++) {
    const int cell = __shfl_sync(ALL_LANES, cells, owner);
    const uint32_t place = __shfl_sync(ALL_LANES, places, owner);
    copy_async_vector(place + swizzled<32>(lane / 2, lane % 2), first + max(cell, 0), cell >= 0);
  }
  copy_async_commit();
}

// A stage has a thread for each of its boxes of a. A dense a has one, and a packed a its squares.
template <bool A_MN_MAJOR, bool B_MN_MAJOR>
DEVICE void request_operands(const SmallTileParams &p, TileCorner at, uint32_t barriers) {
  const SmallParams &s = p.small;
  const int stage = threadIdx.x / STAGE_THREADS, box = threadIdx.x % STAGE_THREADS;
  const int e = box / 4 * p.a_tiling.box_extent, k = box % 4 * p.a_tiling.box_depth;
  const int first = stage * DEPTH;
  const bool fetches = stage < p.stages && e < ROWS && k < DEPTH;
  const int cell = fetches && !s.sampled
                       ? cell_or_none(s, at.head, A_MN_MAJOR ? first + k : at.m + e,
                                      A_MN_MAJOR ? at.m + e : first + k)
                       : -1;
  const uint32_t to = shared_address(dynamic_shared()) + stage * STAGE_BYTES;
  const uint32_t full = barriers + 8 * stage;
  if (fetches && box == 0) {
    mbarrier_init(full, 1);
    fence_mbarrier_init();
  }
  __syncthreads();
  if (fetches && box == 0) {
    mbarrier_arrive_expect(full, STAGE_BYTES - p.copied * A_BYTES);
    load_box(to + A_BYTES, &p.b, B_MN_MAJOR, full, at.z, at.head, at.n, first);
    if (s.sampled) load_box(to, &p.a, A_MN_MAJOR, full, at.z, at.head, at.m, first);
  }
  if (p.copied) {
    copy_blocks(s, at.z, fetches, cell, to + box_offset(p.a_tiling, e, k));
  } else if (fetches && !s.sampled) {
    const int row = cell < 0 ? s.nnz << s.block_shift : cell >> s.block_shift;  // or zeros
    tma_load(to + box_offset(p.a_tiling, e, k), &p.a, full, at.z, 0, row,
             max(cell, 0) & ((1 << s.block_shift) - 1));
  }
  __syncwarp();
}

// Where each of the lane's sums goes, or NULL.
DEVICE void find_targets(const SmallParams &p, TileCorner at, uint16_t *(&targets)[COLUMNS / 2]) {
  const int m = at.m + threadIdx.x / 32 * CELL;
  const int64_t *strides = p.c_strides;
  uint16_t *first =
      p.c + at.z * strides[0] + lane_index() / 4 * strides[2] + fragment_column(0) * strides[3];
#pragma unroll
  for (int j = 0; j < COLUMNS / CELL; j++) {
    const int n = at.n + j * CELL;
    const int64_t cell = p.sampled ? cell_or_none(p, at.head, m, n)
                                   : at.head * strides[1] + m * strides[2] + n * strides[3];
    const int columns = cell >= 0 && m < (int)p.row_cells * CELL ? p.b.extent - n : 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int64_t within = 8 * fragment_half(i) * strides[2] + (i / 4 * 8 + i % 2) * strides[3];
      targets[8 * j + i] = fragment_column(i) < columns ? first + cell + within : nullptr;
    }
  }
}

template <typename T, int WARPGROUPS, bool A_MN_MAJOR, bool B_MN_MAJOR>
static __global__ void __launch_bounds__(128 * WARPGROUPS)
    small_tile(const __grid_constant__ SmallTileParams p) {
  if (threadIdx.x == 0) prefetch_tensor_map(&p.a), prefetch_tensor_map(&p.b);
  const TileCorner at = find_corner(p);
  const uint32_t shared = shared_address(dynamic_shared());
  const uint32_t barriers = shared + p.stages * STAGE_BYTES;
  request_operands<A_MN_MAJOR, B_MN_MAJOR>(p, at, barriers);
  uint16_t *targets[COLUMNS / 2];
  find_targets(p.small, at, targets);  // while the operands are on their way
  if (p.copied) {
    copy_async_wait<0>();
    fence_async_proxy();
    __syncthreads();
  }

  float sums[COLUMNS / 2] = {};
  const uint64_t a = descriptor_of(p.a_tiling, shared);
  const uint64_t b = descriptor_of(p.b_tiling, shared + A_BYTES);
  hold_registers(sums);
#pragma unroll 1
  for (int stage = WARPGROUPS > 1 ? uniform_warp_index() / 4 : 0; stage < p.stages;
       stage += WARPGROUPS) {
    mbarrier_wait(barriers + 8 * stage, 0);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < STEP_CELLS; k++) {
      wgmma_shared<T, COLUMNS, A_MN_MAJOR, B_MN_MAJOR>(
          sums, advance_descriptor(a, stage * STAGE_BYTES + p.a_tiling.cell_offsets[k]),
          advance_descriptor(b, stage * STAGE_BYTES + p.b_tiling.cell_offsets[k]));
    }
    wgmma_commit();
  }
  wgmma_wait<0>();
  hold_registers(sums);
  if (WARPGROUPS > 1) join_warpgroups(sums, (float *)dynamic_shared());
  if (threadIdx.x >= WARPGROUP) return;

#pragma unroll
  for (int i = 0; i < COLUMNS / 2; i += 2) {
    const uint32_t pair = pack_pair<T>(sums[i], sums[i + 1]);
    if (p.pairs && targets[i]) *(uint32_t *)targets[i] = pair;
    if (!p.pairs && targets[i]) *targets[i] = (uint16_t)pair;
    if (!p.pairs && targets[i + 1]) *targets[i + 1] = (uint16_t)(pair >> 16);
  }
}

Status product_small_sm90(const Product *product, const Call *call) {
  SmallTileParams p = {{}, {}, small_params(product)};
  const SmallParams &s = p.small;
  const int side = s.sampled ? ROWS : min(product->plan.block, ROWS);
  p.a_tiling = tiling_of(s.a.mn_major, ROWS, side, side);
  p.b_tiling = tiling_of(s.b.mn_major, COLUMNS, COLUMNS, DEPTH);
  p.tile_columns = make_divisor(ceil_div(s.b.extent, COLUMNS));
  p.tile_rows = make_divisor(ceil_div(s.row_cells, ROWS / CELL));
  p.heads = make_divisor(s.heads);
  p.stages = (int)ceil_div(s.depth, DEPTH);
  TRY((s.sampled ? map_matrix : map_packed)(&p.a, &product->a, side, side));
  TRY(map_matrix(&p.b, &product->b, DEPTH, COLUMNS));
  const bool deep = p.stages * STAGE_THREADS > WARPGROUP;
  const Grid grid = {covering_tiles(product, ROWS, COLUMNS), (1 + deep) * WARPGROUP,
                     p.stages * (STAGE_BYTES + 8)};
  p.copied = side == CELL;
  p.pairs =
      s.c_strides[3] == 1 &&
      ((uintptr_t)s.c / 2 | s.c_strides[0] | s.c_strides[1] | s.c_strides[2] | s.b.extent) % 2 == 0;
  return WITH_HALF_TYPE(
      product->c.dtype,
      WITH_MAJORS(
          s.a.mn_major, s.b.mn_major,
          WITH_CONSTANT(WARPGROUPS, deep, 2, 1,
                        launch<small_tile<T, WARPGROUPS, A_MN_MAJOR, B_MN_MAJOR>>(call, grid, p))));
}

}  // namespace blocksparse
