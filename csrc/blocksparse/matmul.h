// Products in which one of the three matrices is block-sparse.
#pragma once

#include "blocksparse/packed.h"

BEGIN_C

enum { MODE_SDD, MODE_DSD, MODE_DDS };

// c = op(a) op(b), transposed under trans_c. The mode's letters say which of c, a and b is packed.
typedef struct {
  Tensor a, b, c;
  int64_t mode;
  bool trans_a, trans_b, trans_c;
  bool allow_tf32;
  LayoutSizes layout;
  // The plan of the layout, or of its transpose for dsd with trans_a and dds without trans_b.
  Tensor panels, steps, tiles[TILE_WIDTHS];
  Outline outline;
  Tensor numbers;  // optional, [H * R, C]: each block's place in the packed tensor, or -1
} MatmulParams;

Status blocksparse_matmul(MatmulParams *p, const Call *call);

// What kernels see. Transposes are folded into the strides, and dds has become dsd, so this is
// c [M, N] = a [M, K] b [K, N] with either a or c packed, and the plan is that matrix's.
typedef struct {
  Tensor a, b, c;
  Plan plan;
  Outline outline;
  const int32_t *tiles[TILE_WIDTHS];
  int tile_counts[TILE_WIDTHS];
  const int32_t *numbers;
  bool sampled;  // c is the packed one
  bool allow_tf32;
} Product;

Status product_cpu(const Product *p);

// The CUDA kernels need compact packed tensors, and dense operands that have aligned lines along
// one of their last two dimensions. On Hopper that goes for a dense result too.
Status product_sm80(const Product *p, const Call *call);
// For 16-bit types, with `numbers` and an inner axis of 1 to SMALL_DEPTH.
enum { SMALL_DEPTH = 32 * CELL };
Status product_small(const Product *p, const Call *call);
Status product_small_sm90(const Product *p, const Call *call);
Status dsd_sm90(const Product *p, const Call *call);
Status sdd_sm90(const Product *p, const Call *call);
// For blocks of 16, with `numbers`.
Status sdd_scattered_sm90(const Product *p, const Call *call);

// Copies a 16-bit matrix with aligned rows, a multiple of 16 long, into one whose aligned rows are
// its columns. Those are written up to a multiple of 8.
Status transpose_cuda(const Tensor *to, const Tensor *from, const Call *call);

enum { SMALL_TILE_ROWS = 64, SMALL_TILE_COLUMNS = 32, REGION_ROWS = 256, REGION_COLUMNS = 512 };

// How many tiles of that shape cover the dense result.
static inline int64_t covering_tiles(const Product *p, int rows, int columns) {
  return p->b.shape[0] * p->b.shape[1] * ceil_div(p->plan.row_cells, rows / CELL) *
         ceil_div(p->b.shape[3], columns);
}

// Whether the aligned lines of such a matrix are its columns.
static inline bool is_column_major(const Tensor *t) { return !lines_aligned(t, 3); }

END_C
