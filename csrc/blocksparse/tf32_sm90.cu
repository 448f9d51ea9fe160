// Large products in TF32 on Hopper: the portable kernel's tiles and copies, with wgmma.
//
// For TF32, wgmma neither rounds nor transposes what it reads from shared memory. So a first kernel
// makes a rounded, K-major copy of b, and a passes through registers. Each warp has 16 rows of a
// tile of 128 x N. One stage is multiplied while the next is read, and two more are on their way.
#include "blocksparse/epilogue_sm80.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace blocksparse {

constexpr int STAGES = 4, AHEAD = STAGES - 2, SIDE = 64;

struct RoundParams {
  Tensor to, from;  // [Z, H, N, K]; the rows of `to` are padded with zeros
  Divisor tile_columns, tile_rows, heads;
};

static __global__ void __launch_bounds__(WARPS * 32)
    round_operand(const __grid_constant__ RoundParams p) {
  constexpr int LINES = WARPS * 32 / SIDE;
  __shared__ uint32_t tile[SIDE][SIDE + 1];
  const int row = divide(blockIdx.x, p.tile_columns), plane = divide(row, p.tile_rows);
  const int z = divide(plane, p.heads), head = plane - z * p.heads.value;
  const int64_t first_n = (int64_t)(row - plane * p.tile_rows.value) * SIDE;
  const int64_t first_k = (int64_t)(blockIdx.x - row * p.tile_columns.value) * SIDE;
  const int rows = (int)min64(p.from.shape[2] - first_n, SIDE);
  const int columns = (int)min64(p.from.shape[3] - first_k, SIDE);
  const int line = threadIdx.x / SIDE, along = threadIdx.x % SIDE;
  const bool k_major = p.from.stride[3] == 1;
  const float *from = (const float *)p.from.data + offset_of(&p.from, z, head, first_n) +
                      first_k * p.from.stride[3];
#pragma unroll
  for (int i = 0; i < SIDE; i += LINES) {
    const int n = k_major ? line + i : along, k = k_major ? along : line + i;
    tile[n][k] = to_tf32(
        n < rows && k < columns ? __ldg(from + n * p.from.stride[2] + k * p.from.stride[3]) : 0);
  }
  __syncthreads();
  if (along >= (columns + 3) / 4 * 4) return;
  uint32_t *to =
      (uint32_t *)p.to.data + offset_of(&p.to, z, head, first_n + line) + first_k + along;
#pragma unroll
  for (int i = 0; i < SIDE; i += LINES) {
    if (line + i < rows) to[i * p.to.stride[2]] = tile[line + i][along];
  }
}

template <typename S>
static __global__ void __launch_bounds__(WARPS * 32, 1)
    tf32_kernel(const __grid_constant__ ProductParams p) {
  const OutputTile output = find_output(p, S::N);
  const int targets = find_target<S>(p, output);
  const uint32_t ring = shared_address(dynamic_shared());
  const Sweep sweep = begin_sweep<S>(p, output, AHEAD);
  const Gather<S> gather = begin_gather<S>(p, output);
  fill_ring(p, sweep, gather);
  const uint32_t offset = settled(fragment_offset<float, S::A_MN_MAJOR, true>(warp_row<S>()));
  float sums[S::N / 2] = {};
  uint32_t a[STEP_STAGES<S>][SLICES][1][4];
  hold_registers(sums);
#pragma unroll 1
  for (int first = 0; first < sweep.end; first += STEP_STAGES<S>) {
#pragma unroll
    for (int i = 0; i < STEP_STAGES<S>; i++) {
      const uint32_t stage = first + i, full = ring + stage % STAGES * S::STAGE_BYTES;
      copy_async_wait<AHEAD - 1>();
      fence_async_proxy();
      __syncthreads();
      const Reading read = read_plan(p, gather, stage + AHEAD);
#pragma unroll
      for (int slice = 0; slice < SLICES; slice++)
        load_fragments<float, S::A_MN_MAJOR, true>(a[i][slice], p.a, full + offset, slice);
#pragma unroll
      for (int slice = 0; slice < SLICES; slice++) round_to_tf32(a[i][slice]);
      wgmma_fence();
#pragma unroll
      for (int slice = 0; slice < SLICES; slice++)
        wgmma_tf32<S::N>(sums, a[i][slice][0], matrix_descriptor(full + A_BYTES + 32 * slice));
      wgmma_commit();
      copy_step<S>(p, sweep, stage + 2 * AHEAD);
#pragma unroll
      for (int tile = 0; tile < OPERAND_TILES<S>; tile++)
        copy_tile(p, sweep, gather, read, stage + AHEAD,
                  ring + (stage + AHEAD) % STAGES * S::STAGE_BYTES, tile);
      copy_async_commit();
      wgmma_wait<1>();
    }
  }
  wgmma_wait<0>();
  hold_registers(sums);
  store_sums<S, float>(p, output, targets, (const typename S::Sums &)sums);
  copy_async_wait<0>();
}

template <int N>
static Status launch_tiles(const Product *product, const Tensor &rounded, const Call *call) {
  ProductParams p;
  TRY(plan_tiles(product, N, &p));
  p.b = dense_matrix(rounded, false), p.stages = STAGES;
  const Grid grid = {count_tiles(product, N), WARPS * 32, shared_bytes(N, STAGES)};
  return WITH_BOOL(
      A_MN_MAJOR, is_left_mn_major(product),
      launch<tf32_kernel<Shape<float, BY_WGMMA, N, A_MN_MAJOR, false>>>(call, grid, p));
}

// The multiprocessors share the steps, but those without a tile in the last round lose the time of
// a shortest one. A step is bound by L2, so a narrow one saves less than its share.
static double estimated_time(const Product *p, const Call *call, int width) {
  constexpr double OVERHEAD = 2;  // steps, to start and to end a tile
  const int64_t tiles = count_tiles(p, width),
                idle = round_up(tiles, call->multiprocessors) - tiles;
  const double longest = (double)longest_sweep(p) + OVERHEAD;
  const double shortest = p->sampled ? longest : (double)p->outline.shortest + OVERHEAD;
  const double steps = (double)tiles * (mean_sweep(p) + OVERHEAD) + (double)idle * shortest;
  return fmax(steps / call->multiprocessors, longest) * (200 + width);
}

Status product_tf32_sm90(const Product *product, const Call *call) {
  if (count_tiles(product, 256) == 0) return OK;
  const Tensor b = transposed(product->b, 2, 3);
  const int64_t columns = ceil_div(b.shape[3], SIDE), rows = ceil_div(b.shape[2], SIDE);
  RoundParams round = {{}, b, make_divisor(columns), make_divisor(rows), make_divisor(b.shape[1])};
  TRY(scratch_tensor(call, F32, 4, b.shape, &round.to));
  TRY(launch<round_operand>(call, {b.shape[0] * b.shape[1] * rows * columns, WARPS * 32}, round));
  int width = 256;
  for (int other = 192; other >= 128; other -= 64) {
    if (estimated_time(product, call, other) < estimated_time(product, call, width)) width = other;
  }
  return (width == 256   ? launch_tiles<256>
          : width == 192 ? launch_tiles<192>
                         : launch_tiles<128>)(product, round.to, call);
}

}  // namespace blocksparse
