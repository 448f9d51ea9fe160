// Products so small that their time is the latency of dependent loads, in fp16 and bf16.
//
// A block of threads makes 32 x 32 of the result, and its warps share out the inner axis. There is
// no plan to follow: a table gives the number of every block, so dense operands are requested at
// once and a packed one after a single load.
#include "blocksparse/matmul.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/swizzle.cuh"
#include "cuda/vector.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32, SIDE = 2 * CELL, SQUARE_BYTES = SIDE * SIDE * 2;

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
  uint32_t heads, squares_down, squares_across;  // of the result
  int depth, rows, columns, nnz, block_shift;    // rows and columns of the layout
  bool sampled;
};

// The offset in a packed tensor of the cell at (row, column), in elements, or -1.
DEVICE int find_cell(const SmallParams &p, int head, int row, int column) {
  const int shift = p.block_shift, within = (1 << shift) - 1;
  if (row >> shift >= p.rows || column >> shift >= p.columns) return -1;
  const int number =
      __ldg(p.numbers + (head * p.rows + (row >> shift)) * p.columns + (column >> shift));
  if ((unsigned)number >= (unsigned)p.nnz) return -1;
  return (((number << shift) + (row & within)) << shift) + (column & within);
}

// A warp copies a square in four turns of eight lines, with four lanes to a line.
DEVICE void copy_dense(uint32_t to, const Operand &x, int z, int head, int e, int k, int depth) {
  const int line = threadIdx.x % 32 / 4, vector = threadIdx.x % 4;
  const int first_line = (x.across ? k : e) + line, along = (x.across ? e : k) + 8 * vector;
  const int lines = x.across ? depth : x.extent, length = x.across ? x.extent : depth;
  const uint16_t *from =
      x.data + z * x.batch_stride + head * x.head_stride + first_line * x.pitch + along;
  const int bytes = 2 * max(0, min(length - along, 8));
#pragma unroll
  for (int i = 0; i < SIDE; i += 8) {
    copy_async(to + swizzled<64>(line + i, vector), from + i * x.pitch,
               first_line + i < lines ? bytes : 0);
  }
}

// Lane j holds in cells[i] the offset of the cell in row i of the square and column j of a.
DEVICE void copy_packed(uint32_t to, const Operand &x, int z, const int (&cells)[2], int k) {
  const int line = threadIdx.x % 32 / 4, vector = threadIdx.x % 4;
  const uint16_t *from = x.data + z * x.batch_stride + line * x.pitch + vector % 2 * 8;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int column = k / CELL + (x.across ? half : vector / 2);
    const int upper = __shfl_sync(ALL_LANES, cells[0], column),
              lower = __shfl_sync(ALL_LANES, cells[1], column);
    const int cell = (x.across ? vector / 2 : half) ? lower : upper;
#pragma unroll
    for (int i = 0; i < CELL; i += 8) {
      copy_async(to + swizzled<64>(CELL * half + i + line, vector),
                 from + max(cell, 0) + i * x.pitch, cell < 0 ? 0 : 16);
    }
  }
}

// Cell (e, k) of a square, in the order of mma's A fragment.
DEVICE void load_cell(uint32_t *out, uint32_t square, bool across, int e, int k) {
  const int lane = threadIdx.x % 32;
  if (across) {
    load_matrices<true>(
        out, square + swizzled<64>(CELL * k + lane / 16 * 8 + lane % 8, 2 * e + lane / 8 % 2));
  } else {
    load_matrices<false>(out, square + swizzled<64>(CELL * e + lane % 16, 2 * k + lane / 16));
  }
}

template <typename T>
DEVICE void multiply_squares(const SmallParams &p, uint32_t squares, float (&sums)[2][4][4]) {
#pragma unroll 1
  for (int k = 0; k < 2; k++) {
    uint32_t a[2][4], b[2][4];
#pragma unroll
    for (int e = 0; e < 2; e++) {
      load_cell(a[e], squares, p.a.across, e, k);
      load_cell(b[e], squares + SQUARE_BYTES, p.b.across, e, k);
    }
#pragma unroll
    for (int i = 0; i < 8; i++)
      mma<T>(sums[i / 4][i % 4], a[i / 4], b[i % 4 / 2][i % 2], b[i % 4 / 2][i % 2 + 2]);
  }
}

// A warp's sum for (row, column). They take the place of its first operands, and are shuffled
// along the row to spread over the banks.
DEVICE float *part_at(int warp, int row, int column) {
  return (float *)dynamic_shared() + (warp * SIDE + row) * SIDE + (column ^ row % 4 * 8);
}

DEVICE void publish_sums(const float (&sums)[2][4][4]) {
  const int lane = threadIdx.x % 32;
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 16; i++) {
    const float *pair = sums[i / 8][i % 4] + i / 4 % 2 * 2;
    *(float2 *)part_at(threadIdx.x / 32, i / 4 * 8 + lane / 4, i % 4 * 8 + lane % 4 * 2) =
        make_float2(pair[0], pair[1]);
  }
  __syncthreads();
}

template <typename T>
static __global__ void __launch_bounds__(THREADS)
    small_product(const __grid_constant__ SmallParams p) {
  const uint32_t line = blockIdx.x / p.squares_across, plane = line / p.squares_down;
  const int z = plane / p.heads, head = plane % p.heads, warp = threadIdx.x / 32,
            lane = threadIdx.x % 32;
  const int m = line % p.squares_down * SIDE, n = blockIdx.x % p.squares_across * SIDE;
  // For dsd, lane j finds the cells of a in column j. For sdd, it finds those that it will store
  // to.
  const int column = p.sampled ? n + lane / CELL * CELL : lane * CELL;
  const bool flip = !p.sampled && p.a.across;
  int cells[2];
#pragma unroll
  for (int i = 0; i < 2; i++)
    cells[i] = find_cell(p, head, flip ? column : m + CELL * i, flip ? m + CELL * i : column);

  const uint32_t shared = shared_address(dynamic_shared());
#pragma unroll 1
  for (int k = warp * SIDE; k < p.depth; k += WARPS * SIDE) {
    const uint32_t to = shared + k / SIDE * 2 * SQUARE_BYTES;
    copy_dense(to + SQUARE_BYTES, p.b, z, head, n, k, p.depth);
    p.sampled ? copy_dense(to, p.a, z, head, m, k, p.depth) : copy_packed(to, p.a, z, cells, k);
  }
  copy_async_commit();
  copy_async_wait<0>();
  __syncwarp();
  float sums[2][4][4] = {};
#pragma unroll 1
  for (int k = warp * SIDE; k < p.depth; k += WARPS * SIDE) {
    multiply_squares<T>(p, shared + k / SIDE * 2 * SQUARE_BYTES, sums);
  }
  publish_sums(sums);

#pragma unroll
  for (int i = 0; i < SIDE; i += WARPS) {
    const int row = i + warp, cell = cells[i / CELL];
    float total = 0;
#pragma unroll
    for (int w = 0; w < WARPS; w++) total += *part_at(w, row, lane);
    if (p.sampled ? cell < 0 : m + row >= p.a.extent || n + lane >= p.b.extent) continue;
    const int64_t offset = p.sampled ? cell + row % CELL * p.c_strides[2] + lane % CELL
                                     : head * p.c_strides[1] + (m + row) * p.c_strides[2] +
                                           (n + lane) * p.c_strides[3];
    p.c[z * p.c_strides[0] + offset] = from_float<T>(total).bits;
  }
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
  p.a.extent = plan.row_cells * CELL;
  p.squares_down = (uint32_t)ceil_div(p.a.extent, SIDE);
  p.squares_across = (uint32_t)ceil_div(p.b.extent, SIDE);
  p.depth = (int)b.shape[3];
  p.rows = (plan.transposed ? plan.column_cells : plan.row_cells) / cells;
  p.columns = (plan.transposed ? plan.row_cells : plan.column_cells) / cells;
  p.nnz = (int)packed.shape[1], p.block_shift = __builtin_ctz(plan.block);
  p.sampled = product->sampled;
  const Grid grid = {c.shape[0] * p.heads * p.squares_down * p.squares_across, THREADS,
                     (int)max64(ceil_div(p.depth, SIDE), WARPS) * 2 * SQUARE_BYTES};
  return WITH_HALF_TYPE(c.dtype, launch<small_product<T>>(call, grid, p));
}
