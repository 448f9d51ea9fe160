// The products' CUDA launchers, and what their kernels share.
#pragma once

#include "blocksparse/matmul.h"
#include "cuda/launch.cuh"
#include "cuda/types.cuh"

namespace blocksparse {

// They need compact packed tensors, and dense operands that have aligned lines along
// one of their last two dimensions. On Hopper that goes for a dense result too.
// The portable product also needs zeros after a line that ends within a vector.
Status product_sm80(const Product *p, const Call *call);
// With `numbers`, and an inner axis of 1 to SMALL_DEPTH or to SMALL_TILE_DEPTH. In fp32 there is
// only the first, for sdd.
enum { SHALLOW_DEPTH = 16 * CELL, SMALL_DEPTH = 32 * CELL, SMALL_TILE_DEPTH = 64 * CELL };
Status product_small_sm80(const Product *p, const Call *call);
Status product_small_sm90(const Product *p, const Call *call);
// For operands that TMA could address.
Status product_tf32_sm90(const Product *p, const Call *call);
Status dsd_sm90(const Product *p, const Call *call);
Status sdd_sm90(const Product *p, const Call *call);
// For blocks of 16, with `numbers`.
Status sdd_scattered_sm90(const Product *p, const Call *call);

enum { SMALL_TILE_ROWS = 64, SMALL_TILE_COLUMNS = 32, REGION_ROWS = 256, REGION_COLUMNS = 512 };

// How many tiles of that shape cover the dense result.
static inline int64_t covering_tiles(const Product *p, int rows, int columns) {
  return p->b.shape[0] * p->b.shape[1] * ceil_div(p->plan.row_cells, rows / CELL) *
         ceil_div(p->b.shape[3], columns);
}

// Whether the aligned lines of such a matrix are its columns.
static inline bool is_column_major(const Tensor *t) { return !lines_aligned(t, 3); }

// Evaluates the expression with constants that say whether each operand is MN-major: whether its
// contiguous axis is M or N, and not K.
#define WITH_MAJORS(a, b, ...) WITH_BOOL(A_MN_MAJOR, a, WITH_BOOL(B_MN_MAJOR, b, __VA_ARGS__))

}  // namespace blocksparse
