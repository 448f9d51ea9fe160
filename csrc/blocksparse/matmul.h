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
Status product_cuda(Product *p, const Call *call);

static inline Tensor flipped_if(const Tensor *t, bool flip) {
  return flip ? transposed(*t, 2, 3) : *t;
}

END_C
