// The shared tiles and products, for kernels that are written once for both instruction sets. Four
// warps multiply, on wgmma if HOPPER and on mma otherwise. Warp w holds rows 16w.. of the result.
#pragma once

#include "cuda/gemm_sm80.cuh"
#include "cuda/gemm_sm90.cuh"
#include "cuda/pipeline.cuh"
#include "nsa/nsa.h"

namespace nsa {

constexpr int PANEL = 64, PANEL_ROW_BYTES = 128, TILE_THREADS = 128;

template <int ROWS, int WIDTH>
DEVICE SharedTile<ROWS, WIDTH> as_tile(uint16_t (&memory)[ROWS][WIDTH]) {
  return {shared_address(memory)};
}

template <typename Tile>
DEVICE void load_rows(Tile tile, const TensorMap *map, uint32_t barrier, HeadRow first) {
  tma_load_tile(tile, map, barrier, first.batch, first.token, first.head);
}

// A block that would be alone on a multiprocessor gets a second warpgroup if that fits. The two
// share `common` bytes, which hold the keys.
static inline int count_warpgroups(const Call *call, int common, int each) {
  const bool alone = resident_blocks(call, common + each) < 2;
  return alone && common + 2 * each <= call->shared_bytes ? 2 : 1;
}

DEVICE int own_warpgroup() { return threadIdx.x / TILE_THREADS; }

// This warp's first row of a product.
DEVICE int warp_row() { return threadIdx.x % TILE_THREADS / 32 * 16; }

// The first of this lane's two rows of a product. The other lies 8 further on.
DEVICE int product_row() { return warp_row() + threadIdx.x % 32 / 4; }

// The causal mask of a fragment of keys, given the last one that each of the lane's rows sees.
template <int COUNT>
DEVICE void hide_later_keys(float (&s)[COUNT], const int *last_keys) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    if (i / 4 * 8 + i % 2 > last_keys[fragment_half(i)] - (int)threadIdx.x % 4 * 2)
      s[i] = -INFINITY;
  }
}

// Waits for every thread's cp.async.
template <bool HOPPER>
DEVICE void await_tiles() {
  copy_async_wait<0>();
  if constexpr (HOPPER) fence_async_proxy();
  __syncthreads();
}

// A barrier for the thread's own warpgroup. On Hopper that is the whole block.
template <bool HOPPER>
DEVICE void sync_warpgroup() {
  HOPPER ? __syncthreads() : named_barrier_sync(1 + own_warpgroup(), TILE_THREADS);
}

template <bool HOPPER>
DEVICE void begin_products() {
  if constexpr (HOPPER) wgmma_fence();
}

template <bool HOPPER>
DEVICE void commit_products() {
  if constexpr (HOPPER) wgmma_commit();
}

template <bool HOPPER, typename... Results>
DEVICE void await_products(Results &...results) {
  if constexpr (HOPPER) wgmma_wait<0>(), (hold_registers(results), ...);
}

// d = a b^T
template <typename T, bool HOPPER, typename A, typename B>
DEVICE void multiply_nt(float (&d)[B::ROWS / 2], A a, B b) {
  if constexpr (HOPPER) {
    start_gemm_nt<T>(d, a, b);
  } else {
    clear_fragment(d);
    gemm_nt<T>(d, a, warp_row(), b);
  }
}

// d += a b
template <bool HOPPER, typename A, typename B>
DEVICE void multiply_nn(float *d, const A &a, B b) {
  if constexpr (HOPPER) {
    start_gemm_nn(d, a, b);
  } else {
    gemm_nn(d, a, b);
  }
}

}  // namespace nsa
