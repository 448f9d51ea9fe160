// Tiles of 16-bit elements in shared memory, and products of them by four warps.
//
// A tile of ROWS x WIDTH is WIDTH / 64 swizzled panels, one after another. The products run on
// wgmma if HOPPER and on mma otherwise; either way warp w holds rows 16w.. of the result.
#pragma once

#include "cuda/fragment.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "nsa/nsa.h"

constexpr int PANEL = 64, PANEL_ROW_BYTES = 128, TILE_THREADS = 128;

// Eight lanes copy one row, each a chunk of every panel. Columns from `width` on become zero.
template <int ROWS, int WIDTH>
DEVICE void copy_row(uint32_t tile, int row, const void *from, int width) {
  const int chunk = threadIdx.x % 8;
#pragma unroll
  for (int panel = 0; panel < WIDTH / PANEL; panel++) {
    const int column = panel * PANEL + chunk * 8;
    copy_async(tile + panel * ROWS * PANEL_ROW_BYTES + swizzled(row, chunk),
               (const uint16_t *)from + column, 2 * max(min(width - column, 8), 0));
  }
}

// Rows [first, first + count) of one head of `t`, then zeros up to 64 rows.
template <int WIDTH>
DEVICE void copy_keys(uint32_t tile, const Tensor &t, int batch, int head, int first, int count) {
#pragma unroll
  for (int row = threadIdx.x / 8; row < 64; row += TILE_THREADS / 8) {
    const bool present = row < count;
    const int64_t offset = offset_of(&t, batch, present ? first + row : 0, head);
    copy_row<64, WIDTH>(tile, row, (const uint16_t *)t.data + offset,
                        present ? (int)t.shape[3] : 0);
  }
}

// Loads a box of rows into every panel of a tile, from `row` on.
template <int ROWS, int WIDTH>
DEVICE void load_box(const void *tile, int row, const TensorMap *map, uint32_t barrier,
                     HeadRow at) {
#pragma unroll
  for (int panel = 0; panel < WIDTH / PANEL; panel++) {
    tma_load(shared_address(tile) + (panel * ROWS + row) * PANEL_ROW_BYTES, map, barrier, at.batch,
             at.token, at.head, panel * PANEL);
  }
}

// Waits for all but the last PENDING groups of every thread's copies.
template <bool HOPPER, int PENDING>
DEVICE void await_tiles() {
  copy_async_wait<PENDING>();
  if constexpr (HOPPER) fence_async_proxy();
  __syncthreads();
}

template <bool HOPPER>
DEVICE void begin_products() {
  if constexpr (HOPPER) wgmma_fence();
}

template <bool HOPPER>
DEVICE void commit_products() {
  if constexpr (HOPPER) wgmma_commit();
}

template <bool HOPPER, int PENDING = 0, typename... Results>
DEVICE void await_products(Results &...results) {
  if constexpr (HOPPER) {
    wgmma_wait<PENDING>();
    (hold_registers(results), ...);
  }
}

// d = a b^T, for tiles a of 64 x WIDTH and b of ROWS x WIDTH.
template <typename T, bool HOPPER, int ROWS, int WIDTH>
DEVICE void multiply_rows(float *d, uint32_t a, uint32_t b) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
#pragma unroll
  for (int step = 0; step < WIDTH / 16; step++) {
    const int a_panel = step / 4 * 64 * PANEL_ROW_BYTES,
              b_panel = step / 4 * ROWS * PANEL_ROW_BYTES;
    const int chunk = step % 4 * 2;
    if constexpr (HOPPER) {
      wgmma_shared<T, ROWS>(d, advance_descriptor(matrix_descriptor(a), a_panel + 16 * chunk),
                            advance_descriptor(matrix_descriptor(b), b_panel + 16 * chunk),
                            step > 0);
    } else {
      uint32_t left[4], right[4];
      load_matrices(left, a + a_panel + swizzled(16 * warp + lane % 16, chunk + lane / 16));
#pragma unroll
      for (int n = 0; n < ROWS; n += 16) {
        load_matrices(right, b + b_panel + n * PANEL_ROW_BYTES +
                                 swizzled(lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
#pragma unroll
        for (int i = 0; i < 8 && step == 0; i++) d[n / 2 + i] = 0;
        mma<T>(d + n / 2, left, right[0], right[1]);
        mma<T>(d + n / 2 + 4, left, right[2], right[3]);
      }
    }
  }
}

// One warp's d += a b, for a fragment a and the 16 rows of a panel that start at `rows`.
template <typename T>
DEVICE void add_panel_product(float *d, const uint32_t *a, uint32_t rows) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int n = 0; n < PANEL; n += 16) {
    uint32_t right[4];
    load_matrices<true>(right, rows + swizzled(lane % 16, n / 8 + lane / 16));
    mma<T>(d + n / 2, a, right[0], right[1]);
    mma<T>(d + n / 2 + 4, a, right[2], right[3]);
  }
}

// d += a b, for fragments a of 64 x ROWS and a tile b of ROWS x WIDTH.
template <typename T, bool HOPPER, int ROWS, int WIDTH>
DEVICE void add_product(float *d, const uint32_t *a, uint32_t b) {
  constexpr int PANEL_BYTES = ROWS * PANEL_ROW_BYTES;
#pragma unroll
  for (int row = 0; row < ROWS; row += 16) {
    if constexpr (HOPPER) {
      wgmma_registers<T, WIDTH, true>(
          d, a + row / 4,
          advance_descriptor(matrix_descriptor(b, PANEL_BYTES), row * PANEL_ROW_BYTES));
    } else {
#pragma unroll
      for (int panel = 0; panel < WIDTH / PANEL; panel++) {
        add_panel_product<T>(d + panel * PANEL / 2, a + row / 4,
                             b + panel * PANEL_BYTES + row * PANEL_ROW_BYTES);
      }
    }
  }
}
