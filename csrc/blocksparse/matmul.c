// Checks a product, brings it into the kernels' form and chooses one.
#include "blocksparse/matmul.h"

#include <math.h>

#include "core/specialists.h"
#include "cuda/device.h"

static Tensor flipped_if(const Tensor *t, bool flip) { return flip ? transposed(*t, 2, 3) : *t; }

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
  const int64_t run = p->outline.run;
  REQUIRE(run == STEP_COLUMNS || run == min64(p->layout.block, STEP_COLUMNS),
          "the plan's runs do not suit the block size");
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

// The portable kernel keeps the distance between lines in 32 bits.
static bool has_aligned_lines(const Tensor *t) {
  return (lines_aligned(t, 3) || lines_aligned(t, 2)) &&
         max64(t->stride[2], t->stride[3]) < 1 << 30;
}

// Replaces a dense matrix that lacks aligned lines by scratch memory that runs the same way.
static Status realign(const Call *call, Tensor *t, bool copy) {
  if (has_aligned_lines(t)) return OK;
  const bool flip =
      t->shape[3] >= 1 << 29 || (t->stride[2] == 1 && t->stride[3] != 1 && t->shape[2] < 1 << 29);
  const Tensor original = flipped_if(t, flip);
  Tensor aligned;
  TRY(scratch_tensor(call, original.dtype, original.ndim, original.shape, &aligned));
  *t = flipped_if(&aligned, flip);
  return copy ? ON_CUDA(cuda_copy(call, &aligned, &original)) : OK;
}

// Gathering runs of 16 from within rows makes TMA move 32 bytes at a time, at about half its speed.
// If the rows are read often enough, a copy that has them as columns pays for itself.
static Status turn_for_gathering(const Call *call, Tensor *t, int gathered_axis, int64_t reads) {
  const bool flip = gathered_axis == 2;
  if (is_column_major(t) != flip || reads < 8 || element_count(t) < 1 << 16) return OK;
  const Tensor rows = flipped_if(t, flip), shape = transposed(rows, 2, 3);
  Tensor columns;
  TRY(scratch_tensor(call, t->dtype, t->ndim, shape.shape, &columns));
  *t = flipped_if(&columns, !flip);
  return ON_CUDA(transpose_cuda(&columns, &rows, call));
}

static Status prepare_short_runs(Product *p, const Call *call) {
  const Plan *plan = &p->plan;
  const int64_t b_reads =
      (int64_t)plan->step_count * STEP_CELLS / p->b.shape[1] / plan->column_cells;
  const int64_t a_reads = p->tile_counts[USUAL_WIDTH - 1] / plan->panel_count;
  if (p->sampled) TRY(turn_for_gathering(call, &p->a, 2, a_reads));
  return turn_for_gathering(call, &p->b, p->sampled ? 3 : 2, b_reads);
}

// Whether TMA can address the tensor, once it has aligned lines.
static bool within_tma_limits(const Tensor *t) {
  for (int d = 0; d < t->ndim; d++) {
    if (t->shape[d] == 0 || t->shape[d] > 1 << 30 || t->stride[d] >= 1LL << 39) return false;
  }
  return true;
}

// Whether the dense product would take at most that many products of cells, and so be bound by
// latency.
static bool is_small(const Product *p, double most) {
  const int64_t depth = p->b.shape[2], planes = p->b.shape[0] * p->b.shape[1];
  // Summing over the warps costs as much as a depth of 128.
  const double products = (double)planes * p->plan.row_cells *
                          (double)ceil_div(p->b.shape[3], CELL) *
                          (double)ceil_div(max64(depth, 128), CELL);
  return p->numbers && p->c.dtype != F32 && depth >= 1 && depth <= SMALL_DEPTH && products <= most;
}

// TMA is slow to fetch a packed operand in blocks of 16.
static bool small_tiles_pay(const Product *p, const Call *call) {
  return !is_small(p, p->sampled || p->plan.block > CELL ? 1024 : 8192) &&
         covering_tiles(p, SMALL_TILE_ROWS, SMALL_TILE_COLUMNS) <= call->multiprocessors;
}

// Whether sdd stores at most an eighth of the blocks, its steps still cover much of the result, and
// the regions keep the multiprocessors busy.
static bool scattering_pays(const Product *p, const Call *call) {
  const double cells = (double)p->b.shape[1] * p->plan.row_cells * p->plan.column_cells;
  const int64_t regions = covering_tiles(p, REGION_ROWS, REGION_COLUMNS);
  return (double)p->c.shape[1] <= cells / 8 &&
         (double)p->plan.step_count * PANEL_CELLS * STEP_CELLS >= cells * 3 / 8 &&
         p->a.shape[3] >= 512 &&
         (double)regions >= 0.85 * (double)round_up(regions, call->multiprocessors);
}

typedef enum { SMALL, SMALL_ON_HOPPER, PORTABLE, HOPPER, SCATTERED } Kernel;

static Kernel choose_kernel(const Product *p, const Call *call) {
  const bool hopper = call->path == PATH_SM90 && p->c.dtype != F32 && within_tma_limits(&p->a) &&
                      within_tma_limits(&p->b) && within_tma_limits(&p->c);
  if (hopper && is_small(p, INFINITY) && use_specialist(SMALL_TILES, small_tiles_pay(p, call)))
    return SMALL_ON_HOPPER;
  if (is_small(p, 8192)) return SMALL;
  if (!hopper) return PORTABLE;
  const bool scatters = p->sampled && p->numbers && p->plan.block == CELL;
  return scatters && use_specialist(SCATTERED_SDD, scattering_pays(p, call)) ? SCATTERED : HOPPER;
}

static Status launch_product(const Product *p, const Call *call, Kernel kernel) {
  if (kernel == SMALL) return ON_CUDA(product_small(p, call));
  if (kernel == SMALL_ON_HOPPER) return ON_SM90(product_small_sm90(p, call));
  if (kernel == PORTABLE) return ON_CUDA(product_sm80(p, call));
  if (kernel == SCATTERED) return ON_SM90(sdd_scattered_sm90(p, call));
  return ON_SM90((p->sampled ? sdd_sm90 : dsd_sm90)(p, call));
}

static Status product_cuda(Product *p, const Call *call) {
  const Tensor result = p->c;
  const Kernel kernel = choose_kernel(p, call);
  TRY(p->sampled ? realign(call, &p->a, true) : make_compact(call, &p->a));
  TRY(realign(call, &p->b, true));
  if (kernel == HOPPER && p->outline.run == CELL) TRY(prepare_short_runs(p, call));
  if (p->sampled && !is_compact(&result)) {
    TRY(scratch_tensor(call, result.dtype, result.ndim, result.shape, &p->c));
  }
  if (!p->sampled && kernel == HOPPER) TRY(realign(call, &p->c, false));
  TRY(launch_product(p, call, kernel));
  if (p->c.data == result.data) return OK;
  const bool flip = is_column_major(&p->c);
  return ON_CUDA(
      cuda_copy(call, (Tensor[]){flipped_if(&result, flip)}, (Tensor[]){flipped_if(&p->c, flip)}));
}

Status blocksparse_matmul(MatmulParams *p, const Call *call) {
  TRY(check_arguments(p));
  if (element_count(&p->c) == 0 || p->panels.shape[0] == 0) return OK;
  Product product = product_of(p);
  return call->path == PATH_CPU ? product_cpu(&product) : product_cuda(&product, call);
}
