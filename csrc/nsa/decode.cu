// Selection's forward for a few query tokens, which are too few to fill the device: split-KV.
//
// Each selection gets a block of threads to itself, which attends from up to 64 of the group's
// heads to its KV tile and leaves the fp32 sums in scratch. A warp for each head then combines
// them.
#include "nsa/gated_sum.cuh"
#include "nsa/select_qk.cuh"

namespace nsa {

constexpr int TILE_HEADS = 64, COMBINE_WARPS = 4, PARTS_AT_ONCE = 8;

struct DecodeParams {
  SelectParams p;
  int group, head_tiles, token_selections, tile_keys;
  float *sums;          // [B, TQ, HQ, slots, summed_width(V)]
  float2 *max_and_sum;  // [B, TQ, HQ, slots], row max and row sum
};

template <typename T, int WIDTH>
static __global__ void __launch_bounds__(TILE_THREADS)
    decode_kernel(const __grid_constant__ DecodeParams params) {
  const SelectParams &p = params.p;
  const uint32_t selection = blockIdx.x / params.head_tiles,
                 token = selection / params.token_selections;
  const int index = selection % params.token_selections,
            first_head = blockIdx.x % params.head_tiles * TILE_HEADS;
  const int heads = min(params.group - first_head, TILE_HEADS);
  const HeadRow row = head_row(p.indices, token);
  const QueryPosition place = query_position(&p, row.token);
  const int first = selection_start(p, row, index, place.position),
            first_key = place.first_key + first;
  const int keys = first < 0 ? 0 : min(place.position + 1 - first, params.tile_keys);

  auto *tiles = (uint16_t(*)[64][WIDTH])dynamic_shared();
  const auto q = as_tile(tiles[0]), k = as_tile(tiles[1]), v = as_tile(tiles[2]);
  copy_tile_async<TILE_THREADS>(k, p.k, row.batch, first_key, row.head, keys);
  copy_tile_async<TILE_THREADS>(v, p.v, row.batch, first_key, row.head, keys);
  Tensor by_head = p.q;
  by_head.stride[1] = p.q.stride[2], by_head.stride[2] = p.q.stride[1];
  copy_tile_async<TILE_THREADS>(q, by_head, row.batch, row.head * params.group + first_head,
                                row.token, heads);
  copy_async_commit();
  await_tiles<false>();
  const int first_row = threadIdx.x / 32 * 16;
  if (first_row >= heads) return;

  float s[32], sums[WIDTH / 2] = {};
  float2 max_and_sum[2];
  const int last_keys[2] = {keys - 1, keys - 1};
  multiply_nt<T, false>(s, q, k);
  tile_softmax(s, (float)p.scale, last_keys, max_and_sum);
  Operand<T, 64> weights;
  round_fragment(&weights, s);
  gemm_nn(sums, weights, v);

  const int width = summed_width(p.v.shape[3]);
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int head = first_row + lane_index() / 4 + 8 * half;
    if (head >= heads) continue;
    const int64_t part =
        ((int64_t)token * params.group + first_head + head) * params.token_selections + index;
    if (lane_index() % 4 == 0) params.max_and_sum[part] = max_and_sum[half];
    float *to = params.sums + part * width + fragment_column(0);
#pragma unroll
    for (int i = 2 * half; i < WIDTH / 2; i += 4) {
      if (i / 4 * 8 < width) *(float2 *)(to + i / 4 * 8) = make_float2(sums[i], sums[i + 1]);
    }
  }
}

static __global__ void __launch_bounds__(32 * COMBINE_WARPS)
    combine_kernel(const __grid_constant__ DecodeParams params) {
  const SelectParams &p = params.p;
  const int64_t number = (int64_t)blockIdx.x * COMBINE_WARPS + threadIdx.x / 32;
  if (number >= head_row_count(&p)) return;
  const int width = summed_width(p.v.shape[3]);
  const float2 *max_and_sum = params.max_and_sum + number * params.token_selections;
  const float *sums = params.sums + number * params.token_selections * width;
  float row_max = -FLT_MAX, row_sum = 0;
  for (int index = lane_index(); index < params.token_selections; index += 32)
    row_max = fmaxf(row_max, max_and_sum[index].x);
  row_max = warp_max(row_max);
  WarpRow o = {};
  for (int first = 0; first < params.token_selections; first += PARTS_AT_ONCE) {
    // Every load comes before any use, so that their latencies overlap.
    WarpRow parts[PARTS_AT_ONCE] = {};
    float2 own[PARTS_AT_ONCE];
#pragma unroll
    for (int n = 0; n < PARTS_AT_ONCE; n++) {
      const bool exists = first + n < params.token_selections;
      const float *part = sums + (int64_t)(first + n) * width;
      own[n] = exists ? max_and_sum[first + n] : make_float2(-FLT_MAX, 0);
      for_share(exists ? width : 0, [&](int i, int column) { parts[n].x[i] = part[column]; });
    }
#pragma unroll
    for (int n = 0; n < PARTS_AT_ONCE; n++) {
      const float factor = fast_exp2((own[n].x - row_max) * LOG2_E);
      row_sum += factor * own[n].y;
      mix(o, 1, factor, parts[n]);
    }
  }
  write_output(p, head_row(p.q, number), o, row_max, row_sum);
}

template <typename T, int WIDTH>
static Status launch_decode(const DecodeParams &params, const Call *call) {
  const int64_t selections = head_row_count(&params.p) / params.group * params.token_selections;
  const Grid grid = {selections * params.head_tiles, TILE_THREADS, 3 * 64 * WIDTH * 2};
  return launch<decode_kernel<T, WIDTH>>(call, grid, params);
}

double decode_scratch_bytes(const SelectParams *p) {
  return 4.0 * (double)head_row_count(p) * selections_per_token(p) *
         (summed_width(p->v.shape[3]) + 2);
}

Status decode(const SelectParams *p, const Call *call) {
  const int group = group_size(&p->q, &p->k);
  DecodeParams params = {*p, group, (int)ceil_div(group, TILE_HEADS), selections_per_token(p),
                         (int)min64(p->block, MAX_TILE_KEYS)};
  const int64_t rows = head_row_count(p), width = max64(p->k.shape[3], p->v.shape[3]);
  TRY(scratch(call, (int64_t)decode_scratch_bytes(p), (void **)&params.max_and_sum));
  params.sums = (float *)(params.max_and_sum + rows * params.token_selections);
  TRY(WITH_HALF_TYPE(p->q.dtype, width <= 64    ? launch_decode<T, 64>(params, call)
                                 : width <= 128 ? launch_decode<T, 128>(params, call)
                                                : launch_decode<T, 256>(params, call)));
  return launch<combine_kernel>(call, {ceil_div(rows, COMBINE_WARPS), 32 * COMBINE_WARPS}, params);
}

}  // namespace nsa
