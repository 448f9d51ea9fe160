// Products so small that their time is the latency of dependent loads: in fp16 and bf16, and sdd in
// fp32.
//
// A block of threads makes one cell of the result, and its warps share out the inner axis. There is
// no plan to follow: a table gives the number of every block, so dense operands are requested at
// once and a packed one after a single load.
#include "blocksparse/small.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/swizzle.cuh"
#include "cuda/vector.cuh"

namespace blocksparse {

constexpr int THREADS = CELL * CELL, WARPS = THREADS / 32, CELL_BYTES = CELL * CELL * 2;

// The warp copies a cell, of which `lines` lines of `length` elements exist.
DEVICE void copy_cell(uint32_t to, const uint16_t *from, int64_t pitch, int lines, int length) {
  const int line = threadIdx.x % 32 / 2, half = threadIdx.x % 2;
  copy_async(to + swizzled<32>(line, half), from + line * pitch + 8 * half,
             line < lines ? 2 * max(0, min(length - 8 * half, 8)) : 0);
}

DEVICE void copy_dense(uint32_t to, const Matrix &x, int z, int head, int e, int k, int depth) {
  const uint16_t *from = x.data + z * x.batch_stride + head * x.head_stride +
                         (x.mn_major ? k * x.pitch + e : e * x.pitch + k);
  const int extent = x.extent - e;
  copy_cell(to, from, x.pitch, x.mn_major ? depth - k : extent, x.mn_major ? extent : depth - k);
}

// A cell in the order of mma's A fragment.
DEVICE void load_cell(uint32_t *out, uint32_t cell, bool mn_major) {
  const int lane = threadIdx.x % 32;
  if (mn_major) {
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
  const uint32_t cell_row = blockIdx.x / p.column_cells, plane = cell_row / p.row_cells;
  const int z = plane / p.heads, head = plane % p.heads, warp = threadIdx.x / 32;
  const int m = cell_row % p.row_cells * CELL, n = blockIdx.x % p.column_cells * CELL;
  // For dsd, lane k finds the k-th cell of a. For sdd, every lane finds the result's.
  const int column = p.sampled ? n : min((int)threadIdx.x % 32 * CELL, p.depth - CELL);
  const bool flip = !p.sampled && p.a.mn_major;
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
    load_cell(a, shared + k * 2 * CELL_BYTES, p.a.mn_major);
    load_cell(b, shared + (k * 2 + 1) * CELL_BYTES, p.b.mn_major);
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

struct FloatParams {
  SmallParams small;
  Tensor a, b;  // [Z, H, E, K]
};

// A block makes SIDE x SIDE cells, and a thread one element of each, by FMA. `row_cells` and
// `column_cells` count such squares.
template <int SIDE>
static __global__ void __launch_bounds__(THREADS)
    small_sdd_f32(const __grid_constant__ FloatParams params) {
  const SmallParams &p = params.small;
  const uint32_t cell_row = blockIdx.x / p.column_cells, plane = cell_row / p.row_cells;
  const int z = plane / p.heads, head = plane % p.heads;
  const int corner[2] = {(int)(cell_row % p.row_cells * SIDE * CELL),
                         (int)(blockIdx.x % p.column_cells * SIDE * CELL)};
  int targets[SIDE * SIDE];
#pragma unroll
  for (int i = 0; i < SIDE * SIDE; i++)
    targets[i] = cell_or_none(p, head, corner[0] + i / SIDE * CELL, corner[1] + i % SIDE * CELL);
  const int outer = threadIdx.x / CELL, inner = threadIdx.x % CELL;
  // [K / 16][operand][k][e], with e counted through the cells first
  auto *cells = (float(*)[2][CELL][CELL + 1][SIDE]) dynamic_shared();
#pragma unroll
  for (int n = 0; n < 2 * SIDE; n++) {
    const int operand = n / SIDE, cell = n % SIDE;
    const Tensor &t = operand ? params.b : params.a;
    const int e = t.stride[3] == 1 ? outer : inner, k = t.stride[3] == 1 ? inner : outer;
    const int64_t line = min64(corner[operand] + cell * CELL + e, t.shape[2] - 1);
    const float *from = (const float *)t.data + offset_of(&t, z, head, line);
#pragma unroll 1
    for (int i = 0; i * CELL < p.depth; i++) {
      copy_async_word(shared_address(&cells[i][operand][k][e][cell]),
                      from + (i * CELL + k) * t.stride[3], i * CELL + k < p.depth);
    }
  }
  copy_async_commit();
  copy_async_wait<0>();
  __syncthreads();
  float totals[SIDE * SIDE] = {};
#pragma unroll 1
  for (int i = 0; i * CELL < p.depth; i++) {
    float parts[SIDE * SIDE] = {};
#pragma unroll
    for (int k = 0; k < CELL; k++) {
#pragma unroll
      for (int n = 0; n < SIDE * SIDE; n++)
        parts[n] += cells[i][0][k][outer][n / SIDE] * cells[i][1][k][inner][n % SIDE];
    }
#pragma unroll
    for (int n = 0; n < SIDE * SIDE; n++) totals[n] += parts[n];
  }
  float *to = (float *)p.c + z * p.c_strides[0] + outer * p.c_strides[2] + inner;
#pragma unroll
  for (int n = 0; n < SIDE * SIDE; n++) {
    if (targets[n] >= 0) to[targets[n]] = totals[n];
  }
}

template <int SIDE>
static Status launch_sdd_f32(const Product *product, SmallParams p, const Call *call) {
  p.row_cells = (uint32_t)ceil_div(p.row_cells, SIDE);
  p.column_cells = (uint32_t)ceil_div(p.column_cells, SIDE);
  const Grid grid = {product->c.shape[0] * p.heads * p.row_cells * p.column_cells, THREADS,
                     (int)(ceil_div(p.depth, CELL) * sizeof(float[2][CELL][CELL + 1][SIDE]))};
  return launch<small_sdd_f32<SIDE>>(call, grid,
                                     FloatParams{p, product->a, transposed(product->b, 2, 3)});
}

Status product_small_sm80(const Product *product, const Call *call) {
  const SmallParams p = small_params(product);
  const int64_t cells = product->c.shape[0] * p.heads * p.row_cells * p.column_cells;
  if (product->c.dtype == F32) {
    const bool squares = p.depth <= SHALLOW_DEPTH && cells > 2 * call->multiprocessors;
    return (squares ? launch_sdd_f32<2> : launch_sdd_f32<1>)(product, p, call);
  }
  const Grid grid = {cells, THREADS, (int)max64(ceil_div(p.depth, CELL), WARPS) * 2 * CELL_BYTES};
  return WITH_HALF_TYPE(product->c.dtype, launch<small_product<T>>(call, grid, p));
}

}  // namespace blocksparse
