// Top-k in two kernels: one sums each entry's probabilities over the group, the other chooses.
//
// A *unit* is a tile of one KV head's tokens. The sums of as many units as fit in a bounded scratch
// are alive at a time. On tensor cores a tile has 64 tokens: a product takes one head of each and
// 64 pooled keys, so the sum over heads stays in registers. fp32 and packed decoding have tiles of
// one token.
#include "cuda/launch.cuh"
#include "nsa/head_rows.cuh"
#include "nsa/tiles.cuh"
#include "nsa/topk.h"

namespace nsa {

constexpr int64_t SCRATCH_BYTES = 128 << 20;
constexpr int TILE = 64, WARPS = TILE_THREADS / 32, BLOCKS_PER_MULTIPROCESSOR = 16;
constexpr int MIN_ROWS_FOR_TILES = 8;  // per packed sequence; fewer would waste the scratch

struct Choice {
  TopkParams p;
  int tile, tiles;  // tokens in a unit, and units per KV head
  int columns;      // of `scores`
  int splits;       // blocks of threads that share a unit's keys
  int64_t first_unit, units;
  float *scores;  // [units, tile, columns]
  bool vectors;
};

struct Unit {
  int batch, head, first_token, tokens;
};

DEVICE Unit unit_of(const Choice &choice, int64_t number) {
  const TopkParams &p = choice.p;
  const int64_t rows = p.q.shape[1], batch_head = (choice.first_unit + number) / choice.tiles;
  const int64_t tile = choice.first_unit + number - batch_head * choice.tiles;
  PackedTile found = {0, tile * choice.tile};
  Span span = {0, rows};
  if (given(&p.cu_q) && choice.tile > 1) {
    found = packed_tile(&p.cu_q, rows, choice.tile, tile);
    span = sequence_span(&p.cu_q, found.sequence, rows);
  }
  return {(int)(batch_head / p.k.shape[2]), (int)(batch_head % p.k.shape[2]),
          (int)(span.start + found.row), (int)clamp64(span.length - found.row, 0, choice.tile)};
}

DEVICE float lse_of(const TopkParams &p, HeadRow row) {
  return ((const float *)p.lse.data)[offset_of(p.lse, row)];
}

template <typename T, int WIDTH>
static __global__ void __launch_bounds__(TILE_THREADS)
    score_tiles(const __grid_constant__ Choice choice) {
  const TopkParams &p = choice.p;
  const int number = blockIdx.x / choice.splits, group = group_size(&p.q, &p.k);
  const Unit unit = unit_of(choice, number);
  if (unit.tokens == 0) return;
  const Candidates last = candidates_of(&p, unit.first_token + unit.tokens - 1);
  auto *queries = (uint16_t(*)[TILE][WIDTH])dynamic_shared() + 1;  // two stages, after the keys
  const auto keys = as_tile(queries[-1]);
  const int row = product_row();
  const float scale = (float)p.scale * LOG2_E;
  const auto copy_head = [&](int g) {
    if (g == group) return;
    copy_tile_async<TILE_THREADS>(as_tile(queries[g % 2]), p.q, unit.batch, unit.first_token,
                                  unit.head * group + g, unit.tokens);
    copy_async_commit();
  };

  for (int first = blockIdx.x % choice.splits * TILE; first < last.entries;
       first += choice.splits * TILE) {
    __syncthreads();
    copy_tile_async<TILE_THREADS>(keys, p.k, unit.batch, last.first_key + last.first_entry + first,
                                  unit.head, last.entries - first);
    copy_head(0);
    float sums[32] = {}, s[32], lse[2];
    for (int g = 0; g < group; g++) {
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const int token = unit.first_token + min(row + 8 * half, unit.tokens - 1);
        lse[half] = lse_of(p, {unit.batch, token, unit.head * group + g}) * LOG2_E;
      }
      await_tiles<false>();
      copy_head(g + 1);
      multiply_nt<T, false>(s, as_tile(queries[g % 2]), keys);
#pragma unroll
      for (int i = 0; i < 32; i++) sums[i] += fast_exp2(s[i] * scale - lse[fragment_half(i)]);
    }
    float *out = choice.scores + ((int64_t)number * TILE + row) * choice.columns + first;
#pragma unroll
    for (int i = 0; i < 32; i += 2) {
      *(float2 *)(out + fragment_half(i) * 8 * choice.columns + i / 4 * 8 + threadIdx.x % 4 * 2) =
          make_float2(sums[i], sums[i + 1]);
    }
  }
}

// A warp takes one entry at a time, and eight lanes take a head.
template <typename T>
static __global__ void __launch_bounds__(TILE_THREADS)
    score_tokens(const __grid_constant__ Choice choice) {
  constexpr int LENGTH = VECTOR_LENGTH<T>, LANES = 8;
  const TopkParams &p = choice.p;
  const int number = blockIdx.x / choice.splits, group = group_size(&p.q, &p.k);
  const int lane = threadIdx.x % 32;
  const Unit unit = unit_of(choice, number);
  const Candidates c = candidates_of(&p, unit.first_token);
  for (int j = blockIdx.x % choice.splits * WARPS + threadIdx.x / 32; j < c.entries;
       j += choice.splits * WARPS) {
    const int64_t key = offset_of(&p.k, unit.batch, c.first_key + c.first_entry + j, unit.head);
    float sum = 0;
    for (int g = lane / LANES; g - lane / LANES < group; g += 32 / LANES) {
      const HeadRow row = {unit.batch, unit.first_token, unit.head * group + min(g, group - 1)};
      float dot = 0, q[LENGTH], k[LENGTH];
      for (int column = lane % LANES * LENGTH; column < p.k.shape[3]; column += LANES * LENGTH) {
        load_vector<T>(p.q, offset_of(p.q, row), column, choice.vectors, q);
        load_vector<T>(p.k, key, column, choice.vectors, k);
#pragma unroll
        for (int i = 0; i < LENGTH; i++) dot += q[i] * k[i];
      }
      dot = warp_sum<LANES>(dot) * (float)p.scale * LOG2_E;
      if (g < group && lane % LANES == 0) sum += fast_exp2(dot - lse_of(p, row) * LOG2_E);
    }
    sum = warp_sum(sum);
    if (lane == 0) choice.scores[(int64_t)number * choice.columns + j] = sum;
  }
}

DEVICE float score_of(const TopkParams &p, HeadRow query, HeadRow key) {
  const int64_t q = offset_of(p.q, query), k = offset_of(p.k, key);
  float dot = 0;
#pragma unroll 1
  for (int c = 0; c < p.k.shape[3]; c++)
    dot =
        fmaf(load_float(&p.q, q + c * p.q.stride[3]), load_float(&p.k, k + c * p.k.stride[3]), dot);
  return __fmul_rn(dot, (float)p.scale);
}

// If a token has a coarse lse, its warp scores its entries again. `token.head` is its KV head.
DEVICE void rescore_if_coarse(const TopkParams &p, HeadRow token, Candidates c, float *scores) {
  const int lane = lane_index(), group = group_size(&p.q, &p.k);
  bool coarse = false;
#pragma unroll 1
  for (int g = lane; g < group; g += 32)
    coarse |= is_coarse(lse_of(p, {token.batch, token.token, token.head * group + g}));
  if (!RARELY(__any_sync(ALL_LANES, coarse))) return;
  for (int g = 0; g < group; g++) {
    const auto score = [&](int entry) {
      return score_of(p, {token.batch, token.token, token.head * group + g},
                      {token.batch, c.first_key + entry, token.head});
    };
    float own_max = -FLT_MAX, own_sum = 0;
    for (int entry = lane; entry < c.visible; entry += 32) {
      const float s = score(entry), next = fmaxf(own_max, s);
      own_sum = own_sum * expf(own_max - next) + expf(s - next), own_max = next;
    }
    const float row_max = warp_max(own_max), row_sum = warp_sum(own_sum * expf(own_max - row_max));
    for (int j = lane; j < c.entries; j += 32)
      scores[j] = (g > 0 ? scores[j] : 0) + expf(score(c.first_entry + j) - row_max) / row_sum;
  }
  __syncwarp();  // a block's score reads what other lanes wrote
}

DEVICE uint64_t warp_best(uint64_t value) {
  const uint32_t high = __reduce_max_sync(ALL_LANES, (uint32_t)(value >> 32));
  const uint32_t low = __reduce_max_sync(ALL_LANES, value >> 32 == high ? (uint32_t)value : 0U);
  return (uint64_t)high << 32 | low;
}

// A warp per token. Each lane keeps the best two of its blocks, and looks again when both are gone.
template <bool ENTRY_IS_BLOCK>
static __global__ void __launch_bounds__(TILE_THREADS, ENTRY_IS_BLOCK ? 12 : 8)
    choose_blocks(const __grid_constant__ Choice choice) {
  const TopkParams &p = choice.p;
  const int64_t row = (int64_t)blockIdx.x * WARPS + threadIdx.x / 32;
  if (row >= choice.units * choice.tile) return;
  const Unit unit = unit_of(choice, row / choice.tile);
  const int lane = threadIdx.x % 32, token = (int)(row % choice.tile);
  if (token >= unit.tokens) return;
  const Candidates c = candidates_of(&p, unit.first_token + token);
  float *scores = choice.scores + row * choice.columns;
  if (c.entries > 0)
    rescore_if_coarse(p, {unit.batch, unit.first_token + token, unit.head}, c, scores);
  const int scored = ENTRY_IS_BLOCK ? c.entries : c.scored;
  const int slots = (int)p.indices.shape[3], filled = min(slots, c.forced + scored);
  int *out = (int *)p.indices.data +
             offset_of(&p.indices, unit.batch, unit.first_token + token, unit.head);
  for (int slot = lane; slot < slots; slot += 32) {
    if (slot < c.forced || slot >= filled)
      out[slot] = slot < c.forced ? forced_block(&p, c, slot) : -1;
  }
  uint64_t previous = ~0ULL, best = 0, second = 0;
  bool spent = true;
  for (int slot = c.forced; slot < filled; slot++) {
    if (__any_sync(ALL_LANES, spent)) {
      best = second = 0;
      for (int j = lane; j < scored; j += 32) {
        const float score = ENTRY_IS_BLOCK ? scores[j] : block_score(&p, c, scores, j + 1);
        const uint64_t value = sort_key(__float_as_int(score), j + 1);
        if (value >= previous) continue;
        second = max(second, min(best, value));
        best = max(best, value);
      }
    }
    previous = warp_best(best);
    spent = best == previous && second == 0;
    if (best == previous) out[slot] = block_of_sort_key(best), best = second, second = 0;
  }
}

static Status score_units(const Choice &choice, const Call *call) {
  const Tensor &k = choice.p.k;
  Grid grid = {choice.units * choice.splits, TILE_THREADS};
  if (choice.tile == 1)
    return WITH_FLOAT_TYPE(k.dtype, launch<score_tokens<T>>(call, grid, choice));
  grid.shared_bytes = 3 * TILE * (int)round_up(k.shape[3], PANEL) * 2;
  return WITH_HALF_TYPE(k.dtype,
                        WITH_WIDTH(K, k.shape[3], launch<score_tiles<T, K>>(call, grid, choice)));
}

extern "C" Status topk_cuda(TopkParams *p, const Call *call) {
  if (p->indexer) return fail(RUNTIME_FAILURE, "the indexer's top-k has no CUDA kernel");
  const bool packed = given(&p->cu_q);
  const int64_t rows = p->q.shape[1], sequences = packed ? sequence_count(&p->cu_q) : 0;
  const bool tiled = p->q.dtype != F32 && rows >= MIN_ROWS_FOR_TILES * sequences;
  if (tiled) {
    TRY(cuda_align_rows(call, &p->q));
    TRY(cuda_align_rows(call, &p->k));
  }
  if (tiled && packed)  // no tile covers the rows past the last offset
    TRY(cuda_status(cudaMemsetAsync(p->indices.data, 0xff, 4 * element_count(&p->indices),
                                    (cudaStream_t)call->stream)));
  Choice choice = {*p, tiled ? TILE : 1};
  choice.tiles = (int)(tiled && packed ? packed_tile_count(&p->cu_q, rows, TILE)
                                       : ceil_div(rows, choice.tile));
  choice.columns = (int)round_up(max64(min64(p->tokens / p->stride, p->k.shape[1]), 1), TILE);
  choice.vectors = rows_are_vectors(&p->q) && rows_are_vectors(&p->k);
  const int64_t units = p->k.shape[0] * p->k.shape[2] * choice.tiles;
  if (units == 0) return OK;
  const int64_t unit_bytes = 4LL * choice.tile * choice.columns;
  const int64_t chunk = ceil_div(units, ceil_div(units, max64(SCRATCH_BYTES / unit_bytes, 1)));
  TRY(scratch(call, chunk * unit_bytes, (void **)&choice.scores));
  choice.splits = (int)min64(ceil_div(BLOCKS_PER_MULTIPROCESSOR * call->multiprocessors, chunk),
                             choice.columns / (tiled ? TILE : WARPS));
  for (; choice.first_unit < units; choice.first_unit += chunk) {
    choice.units = min64(chunk, units - choice.first_unit);
    TRY(score_units(choice, call));
    const Grid grid = {ceil_div(choice.units * choice.tile, WARPS), TILE_THREADS};
    TRY(p->size == p->block && p->stride == p->block
            ? launch<choose_blocks<true>>(call, grid, choice)
            : launch<choose_blocks<false>>(call, grid, choice));
  }
  return OK;
}

}  // namespace nsa
