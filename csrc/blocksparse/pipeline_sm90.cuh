// What the two Hopper products share: a persistent 128 x N x 64 GEMM.
//
// The first warpgroup fills a ring of stages, each a 128 x 64 tile of A and a 64 x N tile of B. The
// other two multiply 64 rows each, and every one of their warps then stores its row of cells
// through TMA, 64 columns at a time.
#pragma once

#include <string.h>

#include "blocksparse/operands_sm90.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/swizzle.cuh"

constexpr int THREADS = 384, PRODUCER_WARPS = 4, CONSUMER_WARPS = 8;
constexpr int A_BYTES = PANEL_ROWS * DEPTH * 2, CHUNK_BYTES = CELL * 64 * 2;

// Shared memory: the ring, two chunks per consumer warp, two barriers and a word per stage.
constexpr int RING_BYTES = 192 * 1024, MAX_STAGES = 8;
constexpr int FULL_BARRIERS = RING_BYTES + CONSUMER_WARPS * 2 * CHUNK_BYTES;
constexpr int EMPTY_BARRIERS = FULL_BARRIERS + 8 * MAX_STAGES;
constexpr int MASKS = EMPTY_BARRIERS + 8 * MAX_STAGES, SHARED_BYTES = MASKS + 4 * MAX_STAGES;

// Where a cell lies in the map of a packed tensor.
DEVICE int packed_row(const Plan &plan, int cell) { return cell >> (__ffs(plan.block / CELL) - 1); }
DEVICE int packed_column(const Plan &plan, int cell) {
  return (cell & (plan.block / CELL - 1)) * CELL;
}

struct Pipeline {
  Tiling a, b;
  uint32_t items;
  bool c_across;    // chunks are stored transposed
  int c_row_bytes;  // otherwise, as boxes this wide
  bool copied;      // A is written by copy_async, not TMA
};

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

static inline Status plan_grid(const Call *call, int64_t tiles, Pipeline *pipeline, Grid *grid) {
  REQUIRE(tiles <= INT32_MAX, "the product is too large: it has %lld tiles", (long long)tiles);
  pipeline->items = (uint32_t)tiles;
  *grid = {min64(tiles, call->multiprocessors), THREADS, SHARED_BYTES};
  return OK;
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

template <int N>
struct Ring {
  static constexpr int STAGE_BYTES = A_BYTES + N * DEPTH * 2, STAGES = RING_BYTES / STAGE_BYTES;
  uint32_t base, slot, parity;
};

template <int N>
DEVICE uint32_t stage_of(const Ring<N> &ring) {
  return ring.base + ring.slot * Ring<N>::STAGE_BYTES;
}

template <int N>
DEVICE uint32_t full_barrier(const Ring<N> &ring) {
  return ring.base + FULL_BARRIERS + 8 * ring.slot;
}

template <int N>
DEVICE uint32_t empty_barrier(const Ring<N> &ring) {
  return ring.base + EMPTY_BARRIERS + 8 * ring.slot;
}

template <int N>
DEVICE uint32_t *mask_of(const Ring<N> &ring) {
  return (uint32_t *)(dynamic_shared() + MASKS) + ring.slot;
}

template <int N>
DEVICE void advance(Ring<N> &ring) {
  if (++ring.slot == Ring<N>::STAGES) ring.slot = 0, ring.parity ^= 1;
}

template <int N>
DEVICE Ring<N> open_ring(int arrivals_to_fill) {
  const Ring<N> ring = {shared_address(dynamic_shared()), 0, 0};
  if (threadIdx.x < Ring<N>::STAGES) {
    const Ring<N> own = {ring.base, threadIdx.x, 0};
    mbarrier_init(full_barrier(own), arrivals_to_fill);
    mbarrier_init(empty_barrier(own), CONSUMER_WARPS);
    fence_mbarrier_init();
  }
  __syncthreads();
  return ring;
}

// Starts the products of columns [first, end) of a stage's cells.
template <typename T, int N, bool A_ACROSS, bool B_ACROSS>
DEVICE void start_products(const Pipeline &p, uint64_t a, uint64_t b, int first, int end,
                           float (&sums)[N / 2]) {
  constexpr int FIRST = N > 256 ? 192 : N;  // one wgmma has at most 256 columns
  wgmma_fence();
#pragma unroll
  for (int k = first; k < end; k++) {
    const uint64_t left = advance_descriptor(a, p.a.cell_offsets[k]);
    const uint64_t right = advance_descriptor(b, p.b.cell_offsets[k]);
    wgmma_shared<T, FIRST, A_ACROSS, B_ACROSS>(sums, left, right);
    if constexpr (N > FIRST) {
      wgmma_shared<T, N - FIRST, A_ACROSS, B_ACROSS>(sums + FIRST / 2, left,
                                                     advance_descriptor(right, FIRST * DEPTH * 2));
    }
  }
  wgmma_commit();
}

// Adds the products of the next `stages` stages. If MASKED, each comes with the mask of a step.
// While one warpgroup waits for its products, the other's keep the tensor cores busy.
template <typename T, int N, bool MASKED, bool A_ACROSS, bool B_ACROSS>
DEVICE void multiply_as(const Pipeline &p, Ring<N> &ring, int half, int stages,
                        float (&sums)[N / 2]) {
  constexpr uint32_t ALL = (1 << STEP_CELLS) - 1;
  const bool leads = threadIdx.x % 32 == 0;
  const uint64_t first_a =
      descriptor_of(p.a, ring.base + box_offset(p.a, half * PANEL_ROWS / 2, 0));
  const uint64_t first_b = descriptor_of(p.b, ring.base + A_BYTES);
#pragma unroll 1
  for (int s = 0; s < stages; s++, advance(ring)) {
    const uint64_t a = advance_descriptor(first_a, stage_of(ring) - ring.base);
    const uint64_t b = advance_descriptor(first_b, stage_of(ring) - ring.base);
    mbarrier_wait(full_barrier(ring), ring.parity);
    // Only the lane that releases the stage reads its mask.
    const uint32_t mask =
        MASKED ? __shfl_sync(ALL_LANES, leads ? *mask_of(ring) : 0, 0) >> half * STEP_CELLS & ALL
               : ALL;
    if (MASKED && p.copied) fence_async_proxy();
    if (mask == ALL) {
      start_products<T, N, A_ACROSS, B_ACROSS>(p, a, b, 0, STEP_CELLS, sums);
    } else {
#pragma unroll
      for (int k = 0; k < STEP_CELLS; k++) {
        if (mask >> k & 1) start_products<T, N, A_ACROSS, B_ACROSS>(p, a, b, k, k + 1, sums);
      }
    }
    wgmma_wait<0>();
    if (leads) mbarrier_arrive(empty_barrier(ring));
  }
  hold_registers(sums);
}

template <typename T, int N, bool MASKED>
DEVICE void multiply(const Pipeline &p, Ring<N> &ring, int half, int stages, float (&sums)[N / 2]) {
#pragma unroll
  for (int i = 0; i < N / 2; i++) sums[i] = 0;
  hold_registers(sums);
  if (p.a.across) {
    p.b.across ? multiply_as<T, N, MASKED, true, true>(p, ring, half, stages, sums)
               : multiply_as<T, N, MASKED, true, false>(p, ring, half, stages, sums);
  } else {
    p.b.across ? multiply_as<T, N, MASKED, false, true>(p, ring, half, stages, sums)
               : multiply_as<T, N, MASKED, false, false>(p, ring, half, stages, sums);
  }
}

// The offset in a chunk of this lane's row of cell `j`, for store_matrices.
DEVICE uint32_t chunk_offset(const Pipeline &p, uint32_t j) {
  const uint32_t lane = threadIdx.x % 32, row = lane % 16, vector = 2 * j + lane / 16;
  if (p.c_across) return swizzled<32>(CELL * j + lane / 16 * 8 + lane % 8, lane / 8 % 2);
  return p.c_row_bytes == 128  ? swizzled<128>(row, vector)
         : p.c_row_bytes == 64 ? swizzled<64>(vector / 4 * CELL + row, vector % 4)
                               : swizzled<32>(vector / 2 * CELL + row, vector % 2);
}

DEVICE uint32_t first_chunk(uint32_t base, int warp) {
  return base + RING_BYTES + warp * 2 * CHUNK_BYTES;
}

// Rounds 16 x 64 sums into whichever of the warp's two chunks was used longer ago, ready for TMA.
// Every lane must call bulk_commit before the next call.
template <typename T>
DEVICE void write_chunk(const Pipeline &p, uint32_t &chunk, const float *sums) {
  chunk += (chunk - shared_address(dynamic_shared())) & CHUNK_BYTES ? -CHUNK_BYTES : CHUNK_BYTES;
  bulk_wait_read<1>();
  __syncwarp();
#pragma unroll
  for (int j = 0; j < 4; j++) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
      pairs[i] = pack_pair<T>(sums[8 * j + 2 * i], sums[8 * j + 2 * i + 1]);
    const uint32_t to = chunk + chunk_offset(p, j);
    p.c_across ? store_matrices<true>(to, pairs) : store_matrices<false>(to, pairs);
  }
  fence_async_proxy();
  __syncwarp();
}
