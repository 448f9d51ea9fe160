// Products on CUDA: chooses the kernel, and copies the operands whose strides do not suit it.
#include "blocksparse/kernels.cuh"
#include "core/specialists.h"
#include "cuda/tensor_map.h"

using namespace blocksparse;

// The portable kernel keeps the distance between lines in 32 bits.
static bool has_aligned_lines(const Tensor *t) {
  return (lines_aligned(t, 3) || lines_aligned(t, 2)) &&
         max64(t->stride[2], t->stride[3]) < 1 << 30;
}

// Replaces a dense matrix that lacks aligned lines by scratch memory that runs the same way.
// With `padded`, lines that end within a vector go on with zeros.
static Status realign(const Call *call, Tensor *t, bool copy, bool padded = false) {
  const auto needs_zeros = [&](const Tensor *x) {
    return padded && x->shape[is_column_major(x) ? 2 : 3] * dtype_size(x->dtype) % 16 != 0;
  };
  if (has_aligned_lines(t) && !needs_zeros(t)) return OK;
  const bool flip =
      t->shape[3] >= 1 << 29 || (t->stride[2] == 1 && t->stride[3] != 1 && t->shape[2] < 1 << 29);
  const Tensor original = flipped_if(t, flip);
  Tensor aligned;
  TRY(scratch_tensor(call, original.dtype, original.ndim, original.shape, &aligned));
  *t = flipped_if(&aligned, flip);
  if (needs_zeros(t)) {
    Tensor unused;
    TRY(cuda_zero(call, aligned.data, plan_tensor(aligned.dtype, 4, aligned.shape, &unused)));
  }
  return copy ? cuda_copy(call, &aligned, &original) : OK;
}

// Gathering 16 elements at a time from within rows makes TMA run at about half its speed.
// If the rows are read often enough, a copy that has them as columns pays for itself.
static Status transpose_for_gathering(const Call *call, Tensor *t, int gathered_axis,
                                      int64_t reads) {
  const bool flip = gathered_axis == 2;
  if (is_column_major(t) != flip || reads < 8 || element_count(t) < 1 << 16) return OK;
  const Tensor rows = flipped_if(t, flip), shape = transposed(rows, 2, 3);
  Tensor columns;
  TRY(scratch_tensor(call, t->dtype, t->ndim, shape.shape, &columns));
  *t = flipped_if(&columns, !flip);
  return cuda_transpose(call, &columns, &rows);
}

// How often the panels need a line of b, on average.
static int64_t reads_of_b(const Product *p) {
  return (int64_t)p->plan.step_count * STEP_CELLS / p->b.shape[1] / p->plan.column_cells;
}

static Status prepare_narrow_gathers(Product *p, const Call *call) {
  const Plan *plan = &p->plan;
  const int64_t a_reads = p->tile_counts[USUAL_WIDTH - 1] / plan->panel_count;
  if (p->sampled) TRY(transpose_for_gathering(call, &p->a, 2, a_reads));
  return transpose_for_gathering(call, &p->b, p->sampled ? 3 : 2, reads_of_b(p));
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
static bool is_small(const Product *p, double limit) {
  const int64_t depth = p->b.shape[2], planes = p->b.shape[0] * p->b.shape[1];
  // Summing over the warps costs as much as a depth of 128.
  const double products = (double)planes * p->plan.row_cells *
                          (double)ceil_div(p->b.shape[3], CELL) *
                          (double)ceil_div(max64(depth, 128), CELL);
  return p->numbers && depth >= 1 && depth <= SMALL_DEPTH && products <= limit;
}

// Only shallow ones can share their loads among four cells.
static bool is_small_in_fp32(const Product *p) {
  return is_small(p, p->b.shape[2] <= SHALLOW_DEPTH ? 8192 : 4096);
}

// TMA is slow to fetch a packed operand in blocks of 16.
static bool small_tiles_pay(const Product *p, const Call *call) {
  const int64_t depth = p->b.shape[2];
  // A deep one multiplies absent blocks too, so the plan is faster where all panels are short.
  if (depth > SMALL_DEPTH && !p->sampled && 2 * p->outline.longest * STEP_COLUMNS <= depth)
    return false;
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

// Whether its copy of b is repaid, and its tiles are wide and many enough.
static bool wgmma_tf32_pays(const Product *p, const Call *call) {
  const int64_t tiles =
      p->sampled ? p->c.shape[0] * p->tile_counts[1] : covering_tiles(p, PANEL_ROWS, 128);
  return reads_of_b(p) >= 4 && p->b.shape[3] > 128 && 2 * tiles >= call->multiprocessors;
}

// The portable kernel can split the inner axis.
static bool has_few_long_tiles(const Product *p, const Call *call) {
  const int64_t tiles =
      p->sampled ? p->c.shape[0] * p->tile_counts[0] : covering_tiles(p, PANEL_ROWS, 64);
  const int64_t steps = p->sampled ? p->a.shape[3] / STEP_COLUMNS : p->outline.longest;
  return 4 * tiles <= call->multiprocessors && steps >= (p->sampled ? 128 : 64);
}

enum Kernel { SMALL, SMALL_ON_HOPPER, PORTABLE, TF32_ON_HOPPER, HOPPER, SCATTERED };

static Kernel choose_kernel(const Product *p, const Call *call) {
  const bool hopper = has_feature(call, FEATURE_TMA | FEATURE_WGMMA) && within_tma_limits(&p->a) &&
                      within_tma_limits(&p->b) && within_tma_limits(&p->c);
  if (p->c.dtype == F32) {
    if (p->sampled && !p->allow_tf32 && is_small_in_fp32(p)) return SMALL;
    return hopper && p->allow_tf32 && use_specialist(WGMMA_TF32, wgmma_tf32_pays(p, call))
               ? TF32_ON_HOPPER
               : PORTABLE;
  }
  if (hopper && p->numbers && p->b.shape[2] <= SMALL_TILE_DEPTH &&
      use_specialist(SMALL_TILES, small_tiles_pay(p, call)))
    return SMALL_ON_HOPPER;
  if (is_small(p, 8192)) return SMALL;
  if (!hopper || has_few_long_tiles(p, call)) return PORTABLE;
  const bool scatters = p->sampled && p->numbers && p->plan.block == CELL;
  return scatters && use_specialist(SCATTERED_SDD, scattering_pays(p, call)) ? SCATTERED : HOPPER;
}

static Status launch_product(const Product *p, const Call *call, Kernel kernel) {
  if (kernel == SMALL) return product_small_sm80(p, call);
  if (kernel == SMALL_ON_HOPPER) return ON_SM90(product_small_sm90(p, call));
  if (kernel == PORTABLE) return product_sm80(p, call);
  if (kernel == TF32_ON_HOPPER) return ON_SM90(product_tf32_sm90(p, call));
  if (kernel == SCATTERED) return ON_SM90(sdd_scattered_sm90(p, call));
  return ON_SM90((p->sampled ? sdd_sm90 : dsd_sm90)(p, call));
}

Status product_cuda(Product *p, const Call *call) {
  const Tensor result = p->c;
  const Kernel kernel = choose_kernel(p, call);
  TRY(p->sampled ? realign(call, &p->a, true, kernel == PORTABLE || kernel == TF32_ON_HOPPER)
                 : make_compact(call, &p->a));
  TRY(realign(call, &p->b, true, kernel == PORTABLE));
  if (kernel == HOPPER && p->outline.gather_width == CELL) TRY(prepare_narrow_gathers(p, call));
  if (p->sampled && !is_compact(&result)) {
    TRY(scratch_tensor(call, result.dtype, result.ndim, result.shape, &p->c));
  }
  if (!p->sampled && kernel == HOPPER) TRY(realign(call, &p->c, false));
  TRY(launch_product(p, call, kernel));
  if (p->c.data == result.data) return OK;
  const bool flip = is_column_major(&p->c);
  const Tensor to = flipped_if(&result, flip), from = flipped_if(&p->c, flip);
  return cuda_copy(call, &to, &from);
}
