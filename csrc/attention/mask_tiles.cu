// Summarises the mask tensor as MaskTiles, so that the kernels skip what it hides and read a bit,
// not an element, where it holds no biases. A broadcast dimension has a single tile.
//
// A block takes one tile at a time, and each warp eight rows of it. Where one row may settle a
// tile, because it holds a bias or because the mask broadcasts over queries, a block takes eight
// tiles and each warp first reads a row of one.
//
// A *floor* is an entry at the bottom of the dtype's range, as masks made with finfo.min have. It
// is a bias, but its weight is 0 in any row that also sees an ordinary entry. So a tile's floors
// count as hidden if each of its rows has such an entry at its first key, its last or its own
// position.
#include "attention/params.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/memory.cuh"

namespace attention {

constexpr int THREADS = 256, WARPS = THREADS / 32, MIN_SAMPLED_TILES = 4096;
constexpr int SOME_FLOORS = 8;

struct MaskParams {
  AttentionParams a;
  MaskTiles tiles;
  Divisor counts[4];
  int count, block_tiles;
  float floor;  // the highest; -inf where floors stay biases
};

template <typename T>
DEVICE float as_bias(T x) {
  return to_float(x);
}
DEVICE float as_bias(bool shown) { return shown ? 0 : -INFINITY; }

DEVICE int4 tile_place(const MaskParams &p, int tile) {
  int where[4];
#pragma unroll
  for (int d = 3; d >= 0; d--) {
    where[d] = tile - divide(tile, p.counts[d]) * p.counts[d].value;
    tile = divide(tile, p.counts[d]);
  }
  return make_int4(where[0], where[1], where[2] * MASK_TILE, where[3] * MASK_TILE);
}

// Entries past an edge repeat the edge.
template <typename T>
DEVICE float entry_at(const Tensor *mask, int4 at, int query, int key) {
  const int64_t row = offset_of(mask, at.x, at.y, min(query, (int)mask->shape[2] - 1));
  return as_bias(
      ((const T *)mask->data)[row + min(key, (int)mask->shape[3] - 1) * mask->stride[3]]);
}

DEVICE int kind_of(float x, float floor) {
  if (x <= floor) return x == -INFINITY ? SOME_HIDDEN : SOME_FLOORS;
  return x == 0 ? SOME_SHOWN : SOME_SHOWN | SOME_BIASED;
}

// For the whole block. A mask that broadcasts over queries needs a key that all of them see.
template <typename T>
DEVICE bool floors_are_hidden(const MaskParams &p, int4 at) {
  const Sequence s = attention_sequence(&p.a, 0);
  const bool shared = p.a.mask.stride[2] == 0;
  const int query = min(at.z + (int)threadIdx.x % MASK_TILE, s.q_length - 1);
  const int first = visible_keys(&p.a, &s, shared ? s.q_length - 1 : query).begin;
  const int last = visible_keys(&p.a, &s, shared ? 0 : query).end - 1;
  const int keys[3] = {first, last, min(max(query + s.shift, first), last)};
  bool anchored = !shared && last < first;
#pragma unroll
  for (const int key : keys)
    anchored |= last >= first && entry_at<T>(&p.a.mask, at, query, key) > p.floor / 16;
  return __syncthreads_and(anchored);
}

template <typename T>
DEVICE void summarise_tile(const MaskParams &p, int64_t tile) {
  const int warp = threadIdx.x / 32, lane = lane_index();
  const int4 at = tile_place(p, (int)tile);
  float values[2][8];
#pragma unroll
  for (int i = 0; i < 16; i++) {
    values[i / 8][i % 8] = entry_at<T>(&p.a.mask, at, at.z + mask_position(8 * warp + i % 8),
                                       at.w + mask_position(i / 8 * 32 + lane));
  }
  int kinds = 0;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    int column_bits = 0;
#pragma unroll
    for (int r = 0; r < 8; r++) {
      const int kind = kind_of(values[half][r], p.floor), shown = kind & SOME_SHOWN;
      kinds |= kind, column_bits |= shown << r;
      const uint32_t row_bits = __ballot_sync(ALL_LANES, shown);
      if (lane == 0)
        ((uint32_t *)&p.tiles.by_query[tile * MASK_TILE + mask_position(8 * warp + r)])[half] =
            row_bits;
    }
    ((uint8_t *)&p.tiles.by_key[tile * MASK_TILE + mask_position(32 * half + lane)])[warp] =
        column_bits;
  }
  int all = 0;
  for (int kind = SOME_SHOWN; kind <= SOME_FLOORS; kind *= 2)
    all |= __syncthreads_or(kinds & kind) ? kind : 0;
  if (all & SOME_FLOORS)
    all |= floors_are_hidden<T>(p, at) ? SOME_HIDDEN : SOME_SHOWN | SOME_BIASED;
  if (threadIdx.x == 0) p.tiles.kinds[tile] = all & ~SOME_FLOORS;
}

// One warp reads a row of the tile, and says whether that was enough.
template <typename T>
DEVICE bool settle_from_one_row(const MaskParams &p, int64_t tile) {
  const int4 at = tile_place(p, (int)tile);
  const int lane = lane_index();
  int kinds[2];
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int key = at.w + mask_position(32 * half + lane);
    kinds[half] = kind_of(entry_at<T>(&p.a.mask, at, at.z + MASK_TILE - 1, key), p.floor);
  }
  const int all = (int)__reduce_or_sync(ALL_LANES, kinds[0] | kinds[1]);
  if (!(all & SOME_BIASED) && (p.a.mask.stride[2] != 0 || (all & SOME_FLOORS))) return false;
  if (lane == 0) p.tiles.kinds[tile] = all & ~SOME_FLOORS;
  if (all & SOME_BIASED) return true;
  const uint64_t low = __ballot_sync(ALL_LANES, kinds[0] & SOME_SHOWN);
  const uint64_t high = __ballot_sync(ALL_LANES, kinds[1] & SOME_SHOWN);
#pragma unroll
  for (int half = 0; half < 2; half++) {
    p.tiles.by_query[tile * MASK_TILE + 32 * half + lane] = low | high << 32;
    p.tiles.by_key[tile * MASK_TILE + mask_position(32 * half + lane)] =
        kinds[half] & SOME_SHOWN ? ~0ULL : 0;
  }
  return true;
}

template <typename T>
static __global__ void __launch_bounds__(THREADS)
    summarise_tiles(const __grid_constant__ MaskParams p) {
  __shared__ bool settled[WARPS];
  release_next_kernel();
  const int first = blockIdx.x * p.block_tiles, count = min(p.block_tiles, p.count - first);
  if (p.block_tiles > 1) {
    const int warp = threadIdx.x / 32;
    const bool done = warp >= count || settle_from_one_row<T>(p, first + warp);
    if (lane_index() == 0) settled[warp] = done;
    __syncthreads();
  }
#pragma unroll 1
  for (int i = 0; i < count; i++) {
    if (p.block_tiles == 1 || !settled[i]) summarise_tile<T>(p, first + i);
  }
}

Status summarise_mask(Params *problem, const Call *call) {
  const Tensor *mask = &problem->a.mask;
  if (!given(mask)) return OK;
  MaskParams p = {problem->a};
  int64_t count = 1;
  for (int d = 3; d >= 0; d--) {
    p.counts[d] =
        make_divisor(mask->stride[d] == 0 ? 1 : ceil_div(mask->shape[d], d < 2 ? 1 : MASK_TILE));
    p.tiles.stride[d] = p.counts[d].value > 1 ? (int)count : 0;
    count *= p.counts[d].value;
    REQUIRE(count <= INT32_MAX, "mask is too large: it has over 2^31 tiles of 64 x 64");
  }
  TRY(scratch(call, count * (2 * MASK_TILE * sizeof(uint64_t) + 1), (void **)&p.tiles.by_query));
  p.tiles.by_key = p.tiles.by_query + count * MASK_TILE;
  p.tiles.kinds = (uint8_t *)(p.tiles.by_key + count * MASK_TILE);
  problem->mask = p.tiles;
  const bool samples = mask->stride[2] == 0 || (count >= MIN_SAMPLED_TILES && mask->dtype != BOOL);
  p.count = (int)count, p.block_tiles = samples ? WARPS : 1;
  const bool finds_anchors = !problem->ragged && !given(&p.a.pattern);
  p.floor = !finds_anchors ? -INFINITY : mask->dtype == F16 ? -65504 : -1e38F;
  const Grid grid = {ceil_div(count, p.block_tiles), THREADS};
  if (mask->dtype == BOOL) return launch<summarise_tiles<bool>>(call, grid, p);
  return WITH_FLOAT_TYPE(mask->dtype, launch<summarise_tiles<T>>(call, grid, p));
}

}  // namespace attention
