// Transposes matrices of 16-bit elements, in tiles of 128 rows by 64 columns. A thread turns 8 x 8
// of them in its registers, and they pass through shared memory so that stores are whole lines too.
#include "cuda/launch.cuh"
#include "cuda/types.cuh"

constexpr int THREADS = 128, TILE_ROWS = 128, TILE_COLUMNS = 64;

struct TransposeParams {
  Tensor to, from;
  uint32_t tile_rows, tile_columns;
};

static __global__ void __launch_bounds__(THREADS)
    transpose(const __grid_constant__ TransposeParams p) {
  const uint32_t tile_row = blockIdx.x / p.tile_columns, plane = tile_row / p.tile_rows;
  const uint32_t heads = p.from.shape[1], z = plane / heads, head = plane % heads;
  const int64_t first_row = (int64_t)(tile_row % p.tile_rows) * TILE_ROWS;
  const int64_t first_column = (int64_t)(blockIdx.x % p.tile_columns) * TILE_COLUMNS;
  const int64_t row = first_row + threadIdx.x / 8 * 8, column = first_column + threadIdx.x % 8 * 8;
  const int64_t rows = p.from.shape[2], columns = p.from.shape[3];
  __shared__ uint4 turned[TILE_COLUMNS][TILE_ROWS / 8];

  uint32_t pairs[8][4];
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const uint16_t *from =
        (const uint16_t *)p.from.data + offset_of(&p.from, z, head, row + i) + column;
    const uint4 v =
        row + i < rows && column < columns ? __ldg((const uint4 *)from) : make_uint4(0, 0, 0, 0);
    pairs[i][0] = v.x, pairs[i][1] = v.y, pairs[i][2] = v.z, pairs[i][3] = v.w;
  }
#pragma unroll
  for (int j = 0; j < 8; j++) {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      words[i] = __byte_perm(pairs[2 * i][j / 2], pairs[2 * i + 1][j / 2], j % 2 ? 0x7632 : 0x5410);
    }
    turned[threadIdx.x % 8 * 8 + j][threadIdx.x / 8 ^ threadIdx.x % 8] =
        make_uint4(words[0], words[1], words[2], words[3]);
  }
  __syncthreads();
#pragma unroll
  for (int j = 0; j < 8; j++) {
    const int x = 8 * j + threadIdx.x / 16, vector = threadIdx.x % 16;
    if (first_column + x >= columns || first_row + 8 * vector >= rows) continue;
    uint16_t *to = (uint16_t *)p.to.data + offset_of(&p.to, z, head, first_column + x) + first_row;
    ((uint4 *)to)[vector] = turned[x][vector ^ j];
  }
}

Status cuda_transpose(const Call *call, const Tensor *to, const Tensor *from) {
  const int64_t rows = ceil_div(from->shape[2], TILE_ROWS);
  const int64_t columns = ceil_div(from->shape[3], TILE_COLUMNS);
  const TransposeParams p = {*to, *from, (uint32_t)rows, (uint32_t)columns};
  return launch<transpose>(call, {from->shape[0] * from->shape[1] * rows * columns, THREADS}, p);
}
