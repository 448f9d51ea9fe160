// What the two Hopper products share: a persistent 128 x N x 64 GEMM.
//
// The first warpgroup fills a ring of stages, each a 128 x 64 tile of A and a 64 x N tile of B. The
// other two multiply 64 rows each, and every one of their warps then stores its row of cells
// through TMA, 64 columns at a time.
#pragma once

#include "blocksparse/operands_sm90.cuh"
#include "cuda/pipeline.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace blocksparse {

constexpr int THREADS = 384, PRODUCER_WARPS = 4, CONSUMER_WARPS = 8;
constexpr int A_BYTES = PANEL_ROWS * DEPTH * 2, CHUNK_BYTES = CELL * 64 * 2;

constexpr int RING_BYTES = 192 * 1024, MAX_STAGES = 8;
template <int N>
constexpr int STAGE_BYTES = A_BYTES + N *DEPTH * 2;
template <int N>
constexpr int STAGES = RING_BYTES / STAGE_BYTES<N>;

struct GemmMemory {
  char ring[RING_BYTES], chunks[2][CONSUMER_WARPS][CHUNK_BYTES];
  Pipeline<MAX_STAGES> pipeline;
  uint32_t masks[MAX_STAGES];  // for dsd, of each stage's step
};

DEVICE GemmMemory &gemm_memory() { return *(GemmMemory *)dynamic_shared(); }

// Where a cell lies in the map of a packed tensor.
DEVICE int packed_row(const Plan &plan, int cell) { return cell >> (__ffs(plan.block / CELL) - 1); }
DEVICE int packed_column(const Plan &plan, int cell) {
  return (cell & (plan.block / CELL - 1)) * CELL;
}

struct Gemm {
  Tiling a, b;
  uint32_t items;
  bool c_mn_major;  // chunks are stored transposed
  int c_row_bytes;  // of a box of the result; transposed, it spans the chunks of neighbouring warps
  bool copied;      // A is written by copy_async, not TMA
};

static inline Status plan_grid(const Call *call, int64_t tiles, Gemm *gemm, Grid *grid) {
  REQUIRE(tiles <= INT32_MAX, "the product is too large: it has %lld tiles", (long long)tiles);
  gemm->items = (uint32_t)tiles;
  *grid = {min64(tiles, call->multiprocessors), THREADS, sizeof(GemmMemory)};
  return OK;
}

DEVICE void open_pipeline(int producer_arrivals) {
  if (threadIdx.x == THREADS - 32) {
    init_pipeline(gemm_memory().pipeline, producer_arrivals, CONSUMER_WARPS);
    fence_mbarrier_init();
  }
  __syncthreads();
}

// Starts the products of columns [first, end) of a stage's cells. The tiles' layout follows the
// gather width, which is known only at run time, so gemm_sm90.cuh cannot describe them.
template <typename T, int N, bool A_MN_MAJOR, bool B_MN_MAJOR>
DEVICE void start_products(const Gemm &p, uint64_t a, uint64_t b, int first, int end,
                           float (&sums)[N / 2]) {
  constexpr int FIRST = N > 256 ? 192 : N;  // one wgmma has at most 256 columns
  wgmma_fence();
#pragma unroll
  for (int k = first; k < end; k++) {
    const uint64_t left = advance_descriptor(a, p.a.cell_offsets[k]);
    const uint64_t right = advance_descriptor(b, p.b.cell_offsets[k]);
    wgmma_shared<T, FIRST, A_MN_MAJOR, B_MN_MAJOR>(sums, left, right);
    if constexpr (N > FIRST) {
      wgmma_shared<T, N - FIRST, A_MN_MAJOR, B_MN_MAJOR>(
          sums + FIRST / 2, left, advance_descriptor(right, FIRST * DEPTH * 2));
    }
  }
  wgmma_commit();
}

// Adds the products of the next `stages` stages. If MASKED, those after the first `full` come with
// the mask of a step. While one warpgroup waits for its products, the other's keep the tensor cores
// busy. The narrowest are too short for that, so there the wait comes one stage late.
template <typename T, int N, bool MASKED, bool A_MN_MAJOR, bool B_MN_MAJOR>
DEVICE void multiply_as(const Gemm &p, PipelineState &at, int half, int stages, int full,
                        float (&sums)[N / 2]) {
  constexpr uint32_t ALL = (1 << STEP_CELLS) - 1;
  const bool leads = threadIdx.x % 32 == 0;
  GemmMemory &memory = gemm_memory();
  const uint32_t ring = shared_address(memory.ring);
  const uint64_t first_a = descriptor_of(p.a, ring + box_offset(p.a, half * PANEL_ROWS / 2, 0));
  const uint64_t first_b = descriptor_of(p.b, ring + A_BYTES);
  const auto start = [&](int first, int end) {
    start_products<T, N, A_MN_MAJOR, B_MN_MAJOR>(
        p, advance_descriptor(first_a, at.stage * STAGE_BYTES<N>),
        advance_descriptor(first_b, at.stage * STAGE_BYTES<N>), first, end, sums);
  };
  const auto await = [&] {
    consumer_wait(memory.pipeline, at);
    if (MASKED && p.copied) fence_async_proxy();
  };
  constexpr bool LATE = N == 64;
  int s = 0;
  PipelineState before = at;
#pragma unroll 1
  for (; s < min(full, stages); s++, before = at, advance(at, STAGES<N>)) {
    await();
    start(0, STEP_CELLS);
    LATE ? wgmma_wait<1>() : wgmma_wait<0>();
    if (leads && (!LATE || s > 0)) consumer_release(memory.pipeline, LATE ? before : at);
  }
  wgmma_wait<0>();
  if (LATE && leads && s > 0) consumer_release(memory.pipeline, before);
#pragma unroll 1
  for (; MASKED && s < stages; s++, advance(at, STAGES<N>)) {
    await();
    // Only the lane that releases the stage reads its mask.
    const uint32_t mask =
        __shfl_sync(ALL_LANES, leads ? memory.masks[at.stage] : 0, 0) >> half * STEP_CELLS & ALL;
    if (mask == ALL) {
      start(0, STEP_CELLS);
    } else {
#pragma unroll
      for (int k = 0; k < STEP_CELLS; k++) {
        if (mask >> k & 1) start(k, k + 1);
      }
    }
    wgmma_wait<0>();
    if (leads) consumer_release(memory.pipeline, at);
  }
  hold_registers(sums);
}

template <typename T, int N, bool MASKED>
DEVICE void multiply(const Gemm &p, PipelineState &at, int half, int stages, int full,
                     float (&sums)[N / 2]) {
#pragma unroll
  for (int i = 0; i < N / 2; i++) sums[i] = 0;
  hold_registers(sums);
  WITH_MAJORS(p.a.mn_major, p.b.mn_major,
              multiply_as<T, N, MASKED, A_MN_MAJOR, B_MN_MAJOR>(p, at, half, stages, full, sums));
}

// How many neighbouring warps' chunks make one box.
DEVICE uint32_t warps_per_box(const Gemm &p) { return p.c_mn_major ? p.c_row_bytes / 32 : 1; }

// The offset of this lane's row of cell `j` from the warp's chunk, for store_matrices.
DEVICE uint32_t chunk_offset(const Gemm &p, uint32_t j) {
  const uint32_t lane = threadIdx.x % 32;
  uint32_t row = lane % 16, vector = 2 * j + lane / 16, before = 0;
  if (p.c_mn_major) {
    before = threadIdx.x / 32 & (warps_per_box(p) - 1);
    row = CELL * j + lane / 16 * 8 + lane % 8, vector = 2 * before + lane / 8 % 2;
  }
  return (p.c_row_bytes == 128  ? swizzled<128>(row, vector)
          : p.c_row_bytes == 64 ? swizzled<64>(vector / 4 * CELL + row, vector % 4)
                                : swizzled<32>(vector / 2 * CELL + row, vector % 2)) -
         before * CHUNK_BYTES;
}

DEVICE void sync_box(const Gemm &p) {
  warps_per_box(p) > 1 ? named_barrier_sync(threadIdx.x / 128, 128) : __syncwarp();
}

// Rounds 16 x 64 sums into whichever of the warp's two chunks was used longer ago, ready for TMA.
// Every lane must call bulk_commit before the next call.
template <typename T>
DEVICE void write_chunk(const Gemm &p, uint32_t &chunk, const float *sums) {
  constexpr int APART = CONSUMER_WARPS * CHUNK_BYTES;
  chunk += (chunk - shared_address(dynamic_shared())) & APART ? -APART : APART;
  bulk_wait_read<1>();
  sync_box(p);
#pragma unroll
  for (int j = 0; j < 4; j++) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
      pairs[i] = pack_pair<T>(sums[8 * j + 2 * i], sums[8 * j + 2 * i + 1]);
    const uint32_t to = chunk + chunk_offset(p, j);
    p.c_mn_major ? store_matrices<true>(to, pairs) : store_matrices<false>(to, pairs);
  }
  fence_async_proxy();
  sync_box(p);
}

}  // namespace blocksparse
