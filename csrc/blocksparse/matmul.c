// Checks a product, and brings it into the kernels' form.
#include "blocksparse/matmul.h"

// `axes` names the shape without and with `flip`.
static Status check_dense(const MatmulParams *p, const Tensor *t, bool flip,
                          const char *const axes[2], int64_t rows, int64_t columns) {
  return CHECK_SHAPE(t, axes[flip], p->a.shape[0], p->layout.heads, flip ? columns : rows,
                     flip ? rows : columns);
}

static Status check_shapes(const MatmulParams *p) {
  static const char *const a_axes[] = {"[Z, H, M, K]", "[Z, H, K, M]"};
  static const char *const b_axes[] = {"[Z, H, K, N]", "[Z, H, N, K]"};
  static const char *const c_axes[] = {"[Z, H, M, N]", "[Z, H, N, M]"};
  const int64_t sides[] = {p->layout.rows * p->layout.block, p->layout.columns * p->layout.block};
  const int64_t batch = p->a.shape[0];
  // The layout fixes two of the sizes, and a dense operand the third.
  int64_t m = p->a.shape[2 + p->trans_a], k = p->a.shape[3 - p->trans_a];
  int64_t n = p->b.shape[3 - p->trans_b];
  if (p->mode == MODE_SDD) m = sides[p->trans_c], n = sides[!p->trans_c];
  if (p->mode == MODE_DSD) m = sides[p->trans_a], k = sides[!p->trans_a];
  if (p->mode == MODE_DDS) k = sides[p->trans_b], n = sides[!p->trans_b];
  TRY(p->mode == MODE_DSD ? check_packed(&p->a, batch, &p->layout)
                          : check_dense(p, &p->a, p->trans_a, a_axes, m, k));
  TRY(p->mode == MODE_DDS ? check_packed(&p->b, batch, &p->layout)
                          : check_dense(p, &p->b, p->trans_b, b_axes, k, n));
  return p->mode == MODE_SDD ? check_packed(&p->c, batch, &p->layout)
                             : check_dense(p, &p->c, p->trans_c, c_axes, m, n);
}

static Status check_plan(const MatmulParams *p) {
  const int64_t gather_width = p->outline.gather_width;
  REQUIRE(gather_width == STEP_COLUMNS || gather_width == min64(p->layout.block, STEP_COLUMNS),
          "the plan's gather width does not suit the block size");
  TRY(check_table(&p->panels, ANY_SIZE, PANEL_FIELDS));
  TRY(check_table(&p->steps, ANY_SIZE, step_fields(p->layout.block)));
  TRY(check_table(&p->numbers, p->layout.heads * p->layout.rows, p->layout.columns));
  REQUIRE(!given(&p->numbers) || p->layout.nnz <= element_count(&p->numbers),
          "numbers is too small");
  for (int i = 0; i < TILE_WIDTHS; i++) {
    TRY(check_table(&p->tiles[i], p->panels.shape[0] ? ANY_SIZE : 0, TILE_FIELDS));
  }
  const bool whole = p->panels.shape[0] % max64(p->layout.heads, 1) == 0;
  REQUIRE(whole && (p->layout.heads > 0 || p->panels.shape[0] == 0),
          "the plan's panels do not suit the heads");
  return OK;
}

static Status check_arguments(const MatmulParams *p) {
  REQUIRE(p->mode >= MODE_SDD && p->mode <= MODE_DDS, "mode must be 0, 1 or 2");
  TRY(check_layout_sizes(&p->layout));
  TRY(check_dtype(&p->a, FLOAT_DTYPES));
  TRY(check_same_dtype(&p->b, &p->a));
  TRY(check_same_dtype(&p->c, &p->a));
  TRY(check_shapes(p));
  TRY(check_writable(&p->c));
  return check_plan(p);
}

static Plan plan_of(const MatmulParams *p, bool transposed) {
  const LayoutSizes *layout = &p->layout;
  const int64_t cells = layout->block / CELL;
  return (Plan){
      .panels = p->panels.data,
      .steps = p->steps.data,
      .panel_count = (int)p->panels.shape[0],
      .panels_per_head = (int)(p->panels.shape[0] / layout->heads),
      .step_count = (int)p->steps.shape[0],
      .row_cells = (int)((transposed ? layout->columns : layout->rows) * cells),
      .column_cells = (int)((transposed ? layout->rows : layout->columns) * cells),
      .block = (int)layout->block,
      .last_cell = (int)((layout->nnz * layout->block - (CELL - 1)) * cells - 1),
      .transposed = transposed,
  };
}

// Uses (AB)' = B'A' to put a packed operand on the left, and to leave a packed result as it is.
static Product product_of(const MatmulParams *p) {
  const bool sampled = p->mode == MODE_SDD;
  const bool swap = sampled ? p->trans_c : p->mode == MODE_DDS;
  const bool flip_left = swap ? !p->trans_b : p->trans_a;
  Product product = {
      .a = flipped_if(swap ? &p->b : &p->a, sampled && flip_left),
      .b = flipped_if(swap ? &p->a : &p->b, swap ? !p->trans_a : p->trans_b),
      .c = flipped_if(&p->c, swap != p->trans_c),
      .plan = plan_of(p, !sampled && flip_left),
      .outline = p->outline,
      .numbers = p->numbers.data,
      .sampled = sampled,
      .allow_tf32 = p->allow_tf32,
  };
  for (int i = 0; i < TILE_WIDTHS; i++) {
    product.tiles[i] = p->tiles[i].data;
    product.tile_counts[i] = (int)p->tiles[i].shape[0];
  }
  return product;
}

Status blocksparse_matmul(MatmulParams *p, const Call *call) {
  TRY(check_arguments(p));
  if (element_count(&p->c) == 0 || p->panels.shape[0] == 0) return OK;
  Product product = product_of(p);
  return call->path == PATH_CPU ? product_cpu(&product) : ON_CUDA(product_cuda(&product, call));
}
