// Block-sparse products for Ampere and newer, and for fp32 on every GPU.
//
// A block of eight warps makes a 128 x N part of the result: a panel by N columns for dsd, and by
// N / 64 steps for sdd. It gathers both operands into a ring of stages, with zeros for absent
// cells. Each warp loads the fragments of one slice while it multiplies those of the slice before,
// and skips the columns of cells in which its half of the panel is empty. Where tiles are few, the
// inner axis is split into parts, which a second kernel adds up.
#include "blocksparse/epilogue_sm80.cuh"

namespace blocksparse {

constexpr int MAX_STAGES = 3, MAX_PARTS = 64;

// Waits until the oldest stage in flight has arrived, and every warp has left the one before.
DEVICE void await_stage(int stages) {
  if (stages == 2) copy_async_wait<0>();
  copy_async_wait<MAX_STAGES - 2>();
  __syncthreads();
}

template <typename S>
DEVICE void multiply(const ProductParams &p, const OutputTile &output, typename S::Sums &sums) {
  constexpr int STAGE_BYTES = S::STAGE_BYTES, ALL = (1 << STAGE_CELLS<S>)-1;
  const uint32_t ring = shared_address(dynamic_shared());
  const Sweep sweep = begin_sweep<S>(p, output, p.stages - 1);
  const Gather<S> gather = begin_gather<S>(p, output);
  fill_ring(p, sweep, gather);

  const Offsets offsets = first_offsets<S>(p.a);
  const int first_bit = uniform_warp_index() / (WARPS / 2) * STEP_CELLS;
  Fragments<S> fragments[2];
  int next_mask = read_field<S>(p, sweep.first, STEP_MASK);
  bool pending = false;  // the last slice of a stage is multiplied in the next
  uint32_t full = 0, free = sweep.ahead * STAGE_BYTES;
#pragma unroll 1
  for (int stage = sweep.first; stage < sweep.end; stage++) {
    const int ahead = stage + sweep.ahead;
    const uint32_t mask = __shfl_sync(ALL_LANES, p.tiles ? ~0U : next_mask, 0) >>
                          (first_bit + (uint32_t)stage % STEP_STAGES<S> * STAGE_CELLS<S>);
    // A stage without gaps runs without branches, so that its loads spread among the products.
    const auto run_stage = [&](bool gaps) __attribute__((always_inline)) {
      await_stage(p.stages);
      const Reading read = read_plan(p, gather, ahead);
#pragma unroll
      for (int slice = 0; slice < SLICES; slice++) {
        if constexpr (!S::FMA) load_slice(fragments[slice % 2], p.a, ring + full, offsets, slice);
        if (slice < OPERAND_TILES<S> && (!gaps || ahead < sweep.end))
          copy_tile(p, sweep, gather, read, ahead, ring + free, slice);
        if constexpr (!S::FMA) {
          if (!gaps || pending) multiply_slice(sums, fragments[1 - slice % 2]);
          pending = !gaps || mask >> slice * STAGE_CELLS<S> / SLICES & 1;
        }
        if (!gaps) __syncwarp();  // or ptxas moves the loads of two slices together
      }
      next_mask = read_field<S>(p, stage + 1, STEP_MASK);
      copy_step<S>(p, sweep, ahead + sweep.ahead);
      copy_async_commit();
    };
    !S::FMA &&pending && (mask & ALL) == ALL ? run_stage(false) : run_stage(true);
    if constexpr (S::FMA) {
#pragma unroll 1
      for (int cell = 0; cell < STAGE_CELLS<S>; cell++) {
        if (mask >> cell & 1) multiply_floats<S>(sums, full, offsets, cell * CELL);
      }
    }
    free = full, full = full == (p.stages - 1U) * STAGE_BYTES ? 0 : full + STAGE_BYTES;
  }
  if constexpr (!S::FMA) {
    if (pending) multiply_slice(sums, fragments[1]);
  }
  copy_async_wait<0>();
}

template <typename S>
static __global__ void __launch_bounds__(WARPS * 32, S::N < 128 ? 2 : 1)
    product_kernel(const __grid_constant__ ProductParams p) {
  using T = typename S::T;
  const OutputTile output = find_output(p, S::N);
  const int targets = find_target<S>(p, output);
  typename S::Sums sums = {};
  multiply<S>(p, output, sums);
  if (!is_f32<T> && S::N < 128 && p.part_steps)
    return store_sums<S, float>(p, output, targets, sums);
  store_sums<S, T>(p, output, targets, sums);
}

// How many steps each part of the inner axis should take, or 0 for all. There should be
// `filling` blocks for each multiprocessor.
static int steps_per_part(const Product *p, const Call *call, int width, int filling) {
  const int64_t parts = min64(filling * call->multiprocessors / count_tiles(p, width), MAX_PARTS);
  const int64_t fewest = p->c.dtype == F32 ? 1 : 4, steps = longest_sweep(p);
  return parts < 2 || steps < 4 * fewest ? 0 : (int)max64(ceil_div(steps, parts), fewest);
}

template <typename T, Instruction BY, int N>
static Status launch_product(const Product *product, const Call *call) {
  constexpr int BLOCKS = N < 128 ? 2 : 1;
  const Tensor *c = &product->c;
  const int64_t tiles = count_tiles(product, N);
  if (tiles == 0) return OK;
  ProductParams p;
  TRY(plan_tiles(product, N, &p));
  p.part_steps = N < 128 ? steps_per_part(product, call, N, BY == BY_FMA ? 4 : 1) : 0;
  p.stages = MAX_STAGES;  // each block of threads costs another 1 KiB
  while (p.stages > 2 && resident_blocks(call, shared_bytes(N, p.stages)) < BLOCKS) p.stages--;
  const int parts = p.part_steps ? (int)ceil_div(longest_sweep(product), p.part_steps) : 1;
  if (p.part_steps) {
    const int64_t shape[4] = {parts * c->shape[0], c->shape[1], c->shape[2], c->shape[3]};
    TRY(scratch_tensor(call, F32, 4, shape, &p.c));
    p.lines_along = axis_of_lines(&p.c);
  }
  const Grid grid = {tiles * parts, WARPS * 32, shared_bytes(N, p.stages)};
  TRY(WITH_MAJORS(is_left_mn_major(product), !is_column_major(&product->b),
                  launch<product_kernel<Shape<T, BY, N, A_MN_MAJOR, B_MN_MAJOR>>>(call, grid, p)));
  return p.part_steps ? cuda_sum_parts(call, c, &p.c, parts) : OK;
}

// Narrow tiles read more shared memory for each product. But there are more of them, and two share
// a multiprocessor, so that one's start and end fall under the other's products.
template <typename T, Instruction BY, int WIDE, int NARROW>
static Status choose_width(const Product *p, const Call *call) {
  const double overhead = BY == BY_FMA ? 0.3 : 2;
  const bool wide = tiled_time(p, call, WIDE, overhead) <
                    (BY == BY_FMA ? 1.3 : 1.6) * tiled_time(p, call, NARROW, overhead);
  return wide ? launch_product<T, BY, WIDE>(p, call) : launch_product<T, BY, NARROW>(p, call);
}

Status product_sm80(const Product *p, const Call *call) {
  if (p->c.dtype == F32 && !p->allow_tf32) return choose_width<float, BY_FMA, 128, 32>(p, call);
  return WITH_FLOAT_TYPE(p->c.dtype, choose_width<T, BY_MMA, 256, 64>(p, call));
}

}  // namespace blocksparse
