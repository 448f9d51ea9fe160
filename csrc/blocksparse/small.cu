// Products so small that their time is the latency of dependent loads, in fp16 and bf16.
//
// A block of threads makes one cell of the result, and its warps share out the inner axis. There is
// no plan to follow: a table gives the number of every block, so dense operands are requested at
// once and a packed one after a single load.
#include "blocksparse/matmul.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/swizzle.cuh"
#include "cuda/vector.cuh"

constexpr int THREADS = CELL * CELL, WARPS = THREADS / 32, CELL_BYTES = CELL * CELL * 2;

// A matrix as [E, K], with E along M or N. Its aligned lines run along K or, if `across`, along E.
struct Operand {
  const uint16_t *data;
  int64_t batch_stride, head_stride, pitch;
  int extent;
  bool across;
};

struct SmallParams {
  Operand a, b;
  uint16_t *c;
  int64_t c_strides[4];
  const int32_t *numbers;
  uint32_t heads, row_cells, column_cells;     // of the result
  int depth, rows, columns, nnz, block_shift;  // rows and columns of the layout
  bool sampled;
};

// The offset in a packed tensor of the cell at (row, column), in elements, or -1.
DEVICE int find_cell(const SmallParams &p, int head, int row, int column) {
  const int shift = p.block_shift, within = (1 << shift) - 1;
  const int number =
      __ldg(p.numbers + (head * p.rows + (row >> shift)) * p.columns + (column >> shift));
  if ((unsigned)number >= (unsigned)p.nnz) return -1;
  return (((number << shift) + (row & within)) << shift) + (column & within);
}

// The warp copies a cell, of which `lines` lines of `length` elements exist.
DEVICE void copy_cell(uint32_t to, const uint16_t *from, int64_t pitch, int lines, int length) {
  const int line = threadIdx.x % 32 / 2, half = threadIdx.x % 2;
  copy_async(to + swizzled<32>(line, half), from + line * pitch + 8 * half,
             line < lines ? 2 * max(0, min(length - 8 * half, 8)) : 0);
}

DEVICE void copy_dense(uint32_t to, const Operand &x, int z, int head, int e, int k, int depth) {
  const uint16_t *from = x.data + z * x.batch_stride + head * x.head_stride +
                         (x.across ? k * x.pitch + e : e * x.pitch + k);
  const int extent = x.extent - e;
  copy_cell(to, from, x.pitch, x.across ? depth - k : extent, x.across ? extent : depth - k);
}

// A cell in the order of mma's A fragment.
DEVICE void load_cell(uint32_t *out, uint32_t cell, bool across) {
  const int lane = threadIdx.x % 32;
  if (across) {
    load_matrices<true>(out, cell + swizzled<32>(lane / 16 * 8 + lane % 8, lane / 8 % 2));
  } else {
    load_matrices<false>(out, cell + swizzled<32>(lane % 16, lane / 16));
  }
}

// Sums the warps' cells, and returns one element, counted row by row.
DEVICE float sum_warps(const float *sums, int element) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  // A warp's sums take the place of its first operands.
  float *parts = (float *)dynamic_shared(), total = 0;
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 8; i++) {
    parts[warp * THREADS + (lane / 4 + i % 4 / 2 * 8) * CELL + i / 4 * 8 + lane % 4 * 2 + i % 2] =
        sums[i];
  }
  __syncthreads();
#pragma unroll
  for (int w = 0; w < WARPS; w++) total += parts[w * THREADS + element];
  return total;
}

template <typename T>
static __global__ void __launch_bounds__(THREADS)
    small_product(const __grid_constant__ SmallParams p) {
  const uint32_t line = blockIdx.x / p.column_cells, plane = line / p.row_cells;
  const int z = plane / p.heads, head = plane % p.heads, warp = threadIdx.x / 32;
  const int m = line % p.row_cells * CELL, n = blockIdx.x % p.column_cells * CELL;
  // For dsd, lane k finds the k-th cell of a. For sdd, every lane finds the result's.
  const int column = p.sampled ? n : min((int)threadIdx.x % 32 * CELL, p.depth - CELL);
  const bool flip = !p.sampled && p.a.across;
  const int cell = find_cell(p, head, flip ? column : m, flip ? m : column);

  const uint32_t shared = shared_address(dynamic_shared());
#pragma unroll 1
  for (int k = warp; k * CELL < p.depth; k += WARPS) {
    const uint32_t to = shared + k * 2 * CELL_BYTES;
    copy_dense(to + CELL_BYTES, p.b, z, head, n, k * CELL, p.depth);
    if (p.sampled) {
      copy_dense(to, p.a, z, head, m, k * CELL, p.depth);
    } else {
      const int offset = __shfl_sync(ALL_LANES, cell, k);
      copy_cell(to, p.a.data + z * p.a.batch_stride + max(offset, 0), p.a.pitch,
                offset < 0 ? 0 : CELL, CELL);
    }
  }
  copy_async_commit();
  copy_async_wait<0>();
  __syncwarp();

  float sums[8] = {};
#pragma unroll 1
  for (int k = warp; k * CELL < p.depth; k += WARPS) {
    uint32_t a[4], b[4];
    load_cell(a, shared + k * 2 * CELL_BYTES, p.a.across);
    load_cell(b, shared + (k * 2 + 1) * CELL_BYTES, p.b.across);
    mma<T>(sums, a, b[0], b[2]);
    mma<T>(sums + 4, a, b[1], b[3]);
  }
  // Neighbouring threads store neighbouring elements, whichever way the result runs.
  const int outer = threadIdx.x / CELL, inner = threadIdx.x % CELL;
  const int i = p.c_strides[2] == 1 ? inner : outer, j = p.c_strides[2] == 1 ? outer : inner;
  const float total = sum_warps(sums, i * CELL + j);
  if (p.sampled ? cell < 0 : n + j >= p.b.extent) return;
  const int64_t corner =
      p.sampled ? cell : head * p.c_strides[1] + m * p.c_strides[2] + n * p.c_strides[3];
  p.c[z * p.c_strides[0] + corner + i * p.c_strides[2] + j * p.c_strides[3]] =
      from_float<T>(total).bits;
}

// `t` is [Z, H, E, K].
static Operand operand_of(const Tensor *t, bool across) {
  return {(const uint16_t *)t->data,      t->stride[0],     t->stride[1],
          t->stride[across ? 3 : 2] & -8, (int)t->shape[2], across};
}

Status product_small(const Product *product, const Call *call) {
  const Plan &plan = product->plan;
  const Tensor b = transposed(product->b, 2, 3);
  const Tensor &c = product->c, &packed = product->sampled ? c : product->a;
  const int cells = plan.block / CELL;
  SmallParams p = {operand_of(&product->a, product->sampled && is_column_major(&product->a)),
                   operand_of(&b, !is_column_major(&product->b)),
                   (uint16_t *)c.data,
                   {c.stride[0], c.stride[1], c.stride[2], c.stride[3]},
                   product->numbers};
  p.a.across |= plan.transposed;
  p.heads = (uint32_t)b.shape[1];
  p.row_cells = plan.row_cells, p.column_cells = (uint32_t)ceil_div(b.shape[2], CELL);
  p.depth = (int)b.shape[3];
  p.rows = (plan.transposed ? plan.column_cells : plan.row_cells) / cells;
  p.columns = (plan.transposed ? plan.row_cells : plan.column_cells) / cells;
  p.nnz = (int)packed.shape[1], p.block_shift = __builtin_ctz(plan.block);
  p.sampled = product->sampled;
  const Grid grid = {c.shape[0] * p.heads * p.row_cells * p.column_cells, THREADS,
                     (int)max64(ceil_div(p.depth, CELL), WARPS) * 2 * CELL_BYTES};
  return WITH_HALF_TYPE(c.dtype, launch<small_product<T>>(call, grid, p));
}
