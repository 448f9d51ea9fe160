// small.cu's method with a square of 32 x 32 to a block of threads, for products up to about 512 a
// side. That halves the bytes read, and reads them in lines of 64 bytes instead of 32.
#include "blocksparse/small.cuh"
#include "cuda/fragment.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/mma.cuh"

constexpr int SIDE = 2 * CELL, LINE_BYTES = 2 * SIDE, SQUARE_BYTES = SIDE * LINE_BYTES;
constexpr int WARPS = 8, THREADS = 32 * WARPS, SHARE = SIDE * SIDE / THREADS;

struct Corner {
  int z, head, m, n;
};

// A lane copies 16 bytes of every eighth line. source(line, first, &bytes) gives their address.
template <typename Source>
DEVICE void copy_square(uint32_t to, Source source) {
  const int chunk = lane_index() % 4;
  const uint16_t *from[SIDE / 8];
  int bytes[SIDE / 8];
#pragma unroll
  for (int i = 0; i < SIDE / 8; i++)
    from[i] = source(8 * i + lane_index() / 4, 8 * chunk, &bytes[i]);
#pragma unroll
  for (int i = 0; i < SIDE / 8; i++)
    copy_async(to + swizzled<LINE_BYTES>(8 * i + lane_index() / 4, chunk), from[i], bytes[i]);
}

DEVICE void copy_dense(uint32_t to, const Matrix &x, Corner at, int e, int k, int depth) {
  const uint16_t *plane = x.data + at.z * x.batch_stride + at.head * x.head_stride;
  copy_square(to, [&](int line, int first, int *bytes) {
    line += x.across ? k : e, first += x.across ? e : k;
    const int lines = x.across ? depth : x.extent, length = x.across ? x.extent : depth;
    *bytes = line < lines ? 2 * max(0, min(length - first, 8)) : 0;
    return *bytes ? plane + line * x.pitch + first : plane;
  });
}

// The offset in the packed tensor of an element of the layout's matrix, or -1.
DEVICE int find_element(const SmallParams &p, int head, int row, int column) {
  const int rows = p.rows << p.block_shift, columns = p.columns << p.block_shift;
  const int offset = find_cell(p, head, min(row, rows - 1), min(column, columns - 1));
  return row < rows && column < columns ? offset : -1;
}

DEVICE void copy_packed(uint32_t to, const SmallParams &p, Corner at, int k) {
  copy_square(to, [&](int line, int first, int *bytes) {
    const int offset =
        find_element(p, at.head, line + (p.a.across ? k : at.m), first + (p.a.across ? at.m : k));
    *bytes = offset < 0 ? 0 : 16;
    return p.a.data + at.z * p.a.batch_stride + max(offset, 0);
  });
}

// The cell at (e, k) of a square, in the order of mma's A fragment.
DEVICE void load_cell(uint32_t *out, uint32_t square, bool across, int e, int k) {
  const int lane = lane_index();
  if (across) {
    load_matrices<true>(
        out, square + swizzled<LINE_BYTES>(k + lane / 16 * 8 + lane % 8, e / 8 + lane / 8 % 2));
  } else {
    load_matrices<false>(out, square + swizzled<LINE_BYTES>(e + lane % 16, k / 8 + lane / 16));
  }
}

template <typename T>
DEVICE void multiply_squares(const SmallParams &p, uint32_t squares, float (&sums)[2][CELL]) {
#pragma unroll
  for (int k = 0; k < SIDE; k += CELL) {
    uint32_t a[2][4], b[2][4];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      load_cell(a[i], squares, p.a.across, i * CELL, k);
      load_cell(b[i], squares + SQUARE_BYTES, p.b.across, i * CELL, k);
    }
#pragma unroll
    for (int i = 0; i < 8; i++)
      mma<T>(sums[i / 4] + i % 4 * 4, a[i / 4], b[i / 2 % 2][i % 2], b[i / 2 % 2][i % 2 + 2]);
  }
}

// Where a warp's sum lies among its floats. Neither rows nor columns then fall in one bank.
DEVICE int sum_place(int row, int column) {
  return row * SIDE + (column ^ (row % 8 * 4 + row / 8));
}

template <typename T>
static __global__ void __launch_bounds__(THREADS)
    square_product(const __grid_constant__ SmallParams p) {
  const uint32_t rows = (p.row_cells + 1) / 2, columns = (p.column_cells + 1) / 2;
  const uint32_t line = blockIdx.x / columns, plane = line / rows;
  const Corner at = {(int)(plane / p.heads), (int)(plane % p.heads), (int)(line % rows * SIDE),
                     (int)(blockIdx.x % columns * SIDE)};
  const int warp = threadIdx.x / 32;
  const uint32_t shared = shared_address(dynamic_shared());
#pragma unroll 1
  for (int k = warp * SIDE; k < p.depth; k += WARPS * SIDE) {
    const uint32_t to = shared + k / SIDE * 2 * SQUARE_BYTES;
    copy_dense(to + SQUARE_BYTES, p.b, at, at.n, k, p.depth);
    p.sampled ? copy_dense(to, p.a, at, at.m, k, p.depth) : copy_packed(to, p, at, k);
  }
  copy_async_commit();

  // Neighbouring threads store neighbouring elements, whichever way the result runs.
  const bool by_column = p.c_strides[2] == 1;
  int64_t targets[SHARE];
#pragma unroll
  for (int i = 0; i < SHARE; i++) {
    const int row = at.m + (by_column ? lane_index() : warp + i * WARPS);
    const int column = at.n + (by_column ? warp + i * WARPS : lane_index());
    const bool inside = row < (int)p.row_cells * CELL && column < p.b.extent;
    targets[i] = p.sampled ? find_element(p, at.head, row, column)
                 : inside
                     ? at.head * p.c_strides[1] + row * p.c_strides[2] + column * p.c_strides[3]
                     : -1;
  }
  copy_async_wait<0>();
  __syncwarp();
  float sums[2][CELL] = {};
#pragma unroll 1
  for (int k = warp * SIDE; k < p.depth; k += WARPS * SIDE)
    multiply_squares<T>(p, shared + k / SIDE * 2 * SQUARE_BYTES, sums);

  // A warp's sums take the place of its first operands.
  float *parts = (float *)dynamic_shared();
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 2 * CELL; i++) {
    const int row = i / CELL * CELL + lane_index() / 4 + 8 * fragment_half(i);
    parts[warp * SIDE * SIDE + sum_place(row, fragment_column(i % CELL))] =
        sums[i / CELL][i % CELL];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < SHARE; i++) {
    const int place = by_column ? sum_place(lane_index(), warp + i * WARPS)
                                : sum_place(warp + i * WARPS, lane_index());
    float total = 0;
#pragma unroll
    for (int w = 0; w < WARPS; w++) total += parts[w * SIDE * SIDE + place];
    if (targets[i] >= 0) p.c[at.z * p.c_strides[0] + targets[i]] = from_float<T>(total).bits;
  }
}

Status product_squares(const Product *product, const Call *call) {
  const SmallParams p = small_params(product);
  const int64_t squares = ceil_div(p.row_cells, 2) * ceil_div(p.column_cells, 2);
  const Grid grid = {product->c.shape[0] * p.heads * squares, THREADS,
                     (int)max64(ceil_div(p.depth, SIDE), WARPS) * 2 * SQUARE_BYTES};
  return WITH_HALF_TYPE(product->c.dtype, launch<square_product<T>>(call, grid, p));
}
