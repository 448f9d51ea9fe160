// Summarises the mask tensor as MaskTiles, so that the kernels skip what it hides and read a bit,
// not an element, where it holds no biases. A block takes one tile and each warp eight rows of it.
// A broadcast dimension has a single tile.
#include "attention/params.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/memory.cuh"

namespace attention {

constexpr int THREADS = 256;

struct MaskParams {
  Tensor mask;
  MaskTiles tiles;
  Divisor counts[4];
};

template <typename T>
DEVICE float as_bias(T x) {
  return to_float(x);
}
DEVICE float as_bias(bool shown) { return shown ? 0 : -INFINITY; }

template <typename T>
static __global__ void __launch_bounds__(THREADS)
    summarise_tile(const __grid_constant__ MaskParams p) {
  release_next_kernel();
  const Tensor *mask = &p.mask;
  const int64_t tile = blockIdx.x;
  const int warp = threadIdx.x / 32, lane = lane_index();
  int where[4];
#pragma unroll
  for (int d = 3, rest = blockIdx.x; d >= 0; d--) {
    where[d] = rest - divide(rest, p.counts[d]) * p.counts[d].value;
    rest = divide(rest, p.counts[d]);
  }

  int64_t offsets[2][8];
#pragma unroll
  for (int i = 0; i < 16; i++) {  // entries past an edge repeat the edge
    const int row =
        min(where[2] * MASK_TILE + mask_position(8 * warp + i % 8), (int)mask->shape[2] - 1);
    const int column =
        min(where[3] * MASK_TILE + mask_position(i / 8 * 32 + lane), (int)mask->shape[3] - 1);
    offsets[i / 8][i % 8] = offset_of(mask, where[0], where[1], row) + column * mask->stride[3];
  }
  float values[2][8];
#pragma unroll
  for (int i = 0; i < 16; i++)
    values[i / 8][i % 8] = as_bias(((const T *)mask->data)[offsets[i / 8][i % 8]]);

  int kinds = 0;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    int column_bits = 0;
#pragma unroll
    for (int r = 0; r < 8; r++) {
      const bool shown = values[half][r] != -INFINITY;
      kinds |= !shown ? SOME_HIDDEN : values[half][r] == 0 ? SOME_SHOWN : SOME_SHOWN | SOME_BIASED;
      column_bits |= shown << r;
      const uint32_t row_bits = __ballot_sync(ALL_LANES, shown);
      if (lane == 0)
        ((uint32_t *)&p.tiles.by_query[tile * MASK_TILE + mask_position(8 * warp + r)])[half] =
            row_bits;
    }
    ((uint8_t *)&p.tiles.by_key[tile * MASK_TILE + mask_position(32 * half + lane)])[warp] =
        column_bits;
  }
  int all = 0;
  for (int kind = SOME_SHOWN; kind <= SOME_BIASED; kind *= 2)
    all |= __syncthreads_or(kinds & kind) ? kind : 0;
  if (threadIdx.x == 0) p.tiles.kinds[tile] = all;
}

Status summarise_mask(Params *problem, const Call *call) {
  if (!given(&problem->a.mask)) return OK;
  MaskParams p = {problem->a.mask};
  int64_t count = 1;
  for (int d = 3; d >= 0; d--) {
    p.counts[d] =
        make_divisor(p.mask.stride[d] == 0 ? 1 : ceil_div(p.mask.shape[d], d < 2 ? 1 : MASK_TILE));
    p.tiles.stride[d] = p.counts[d].value > 1 ? (int)count : 0;
    count *= p.counts[d].value;
    REQUIRE(count <= INT32_MAX, "mask is too large: it has over 2^31 tiles of 64 x 64");
  }
  TRY(scratch(call, count * (2 * MASK_TILE * sizeof(uint64_t) + 1), (void **)&p.tiles.by_query));
  p.tiles.by_key = p.tiles.by_query + count * MASK_TILE;
  p.tiles.kinds = (uint8_t *)(p.tiles.by_key + count * MASK_TILE);
  problem->mask = p.tiles;
  if (p.mask.dtype == BOOL) return launch<summarise_tile<bool>>(call, {count, THREADS}, p);
  return WITH_FLOAT_TYPE(p.mask.dtype, launch<summarise_tile<T>>(call, {count, THREADS}, p));
}

}  // namespace attention
