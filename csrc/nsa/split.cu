// Forward for a few query tokens, as in decoding, which are too few to fill the device by token.
//
// Each pair gets a block of threads to itself, which attends from up to 64 of the group's heads to
// the pair's piece and leaves the fp32 sums in scratch. A warp for each head then merges its pairs.
#include "nsa/lines.cuh"
#include "nsa/scores.cuh"

constexpr int TILE_HEADS = 64, MERGE_WARPS = 4, MERGED_AT_ONCE = 8;

struct SplitParams {
  SelectParams p;
  int group, head_tiles, slots, piece;
  float *sums;    // [B, TQ, HQ, slots, summed_width(V)]
  float2 *peaks;  // [B, TQ, HQ, slots], as in scores.cuh
};

struct Piece {
  int first_key, keys;  // rows of k, those that the query sees
};

DEVICE Piece find_piece(const SplitParams &params, HeadRow row, int slot) {
  const SelectParams &p = params.p;
  const int halved = p.block > MAX_PIECE;
  const Place place = query_place(&p, row.token);
  const int start = slot_start(&p, row.batch, row.token, row.head, slot >> halved, place.position);
  const int first = start + (slot & halved) * MAX_PIECE;
  if (start < 0 || first > place.position) return {0, 0};
  return {place.first_key + first, min(place.position + 1 - first, params.piece)};
}

template <typename T, int WIDTH>
static __global__ void __launch_bounds__(TILE_THREADS)
    attend_to_piece(const __grid_constant__ SplitParams params) {
  constexpr int TILE_BYTES = 64 * WIDTH * 2;
  const SelectParams &p = params.p;
  const uint32_t pair = blockIdx.x / params.head_tiles, line = pair / params.slots;
  const int slot = pair % params.slots, first_head = blockIdx.x % params.head_tiles * TILE_HEADS;
  const int heads = min(params.group - first_head, TILE_HEADS);
  const HeadRow row = head_row(p.indices, line);
  const Piece piece = find_piece(params, row, slot);

  const uint32_t q = shared_address(dynamic_shared()), k = q + TILE_BYTES, v = k + TILE_BYTES;
  copy_keys<WIDTH>(k, p.k, row.batch, row.head, piece.first_key, piece.keys);
  copy_keys<WIDTH>(v, p.v, row.batch, row.head, piece.first_key, piece.keys);
  Tensor by_head = p.q;
  by_head.stride[1] = p.q.stride[2], by_head.stride[2] = p.q.stride[1];
  copy_keys<WIDTH>(q, by_head, row.batch, row.token, row.head * params.group + first_head, heads);
  copy_async_commit();
  await_tiles<false, 0>();
  const int first_row = threadIdx.x / 32 * 16;
  if (first_row >= heads) return;

  float s[32], sums[WIDTH / 2] = {};
  float2 peaks[2];
  const ScoreRow rows[2] = {{0, 0, piece.keys - 1}, {0, 0, piece.keys - 1}};
  multiply_rows<T, false, 64, WIDTH>(s, q, k);
  weigh(s, (float)p.scale * LOG2_E, rows, peaks);
  Operand<T, 64> weights;
  round_fragment(&weights, s);
  add_product<T, false, 64, WIDTH>(sums, weights.words, v);

  const int width = summed_width(p.v.shape[3]);
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int head = first_row + lane_index() / 4 + 8 * half;
    if (head >= heads) continue;
    const int64_t place = ((int64_t)line * params.group + first_head + head) * params.slots + slot;
    if (lane_index() % 4 == 0) params.peaks[place] = peaks[half];
    float *to = params.sums + place * width + fragment_column(0);
#pragma unroll
    for (int i = 2 * half; i < WIDTH / 2; i += 4) {
      if (i / 4 * 8 < width) *(float2 *)(to + i / 4 * 8) = make_float2(sums[i], sums[i + 1]);
    }
  }
}

static __global__ void __launch_bounds__(32 * MERGE_WARPS)
    merge_pieces(const __grid_constant__ SplitParams params) {
  const SelectParams &p = params.p;
  const int64_t number = (int64_t)blockIdx.x * MERGE_WARPS + threadIdx.x / 32;
  if (number >= head_row_count(&p)) return;
  const int width = summed_width(p.v.shape[3]);
  const float2 *peaks = params.peaks + number * params.slots;
  const float *sums = params.sums + number * params.slots * width;
  float peak = LOWEST_PEAK, total = 0;
  for (int slot = lane_index(); slot < params.slots; slot += 32) peak = fmaxf(peak, peaks[slot].x);
  peak = warp_max(peak);
  Line o = {};
  for (int first = 0; first < params.slots; first += MERGED_AT_ONCE) {
    // Every load comes before any use, so that their latencies overlap.
    Line parts[MERGED_AT_ONCE] = {};
    float2 own[MERGED_AT_ONCE];
#pragma unroll
    for (int n = 0; n < MERGED_AT_ONCE; n++) {
      const bool exists = first + n < params.slots;
      const float *part = sums + (int64_t)(first + n) * width;
      own[n] = exists ? peaks[first + n] : make_float2(LOWEST_PEAK, 0);
      for_share(exists ? width : 0, [&](int i, int column) { parts[n].x[i] = part[column]; });
    }
#pragma unroll
    for (int n = 0; n < MERGED_AT_ONCE; n++) {
      const float factor = fast_exp2(own[n].x - peak);
      total += factor * own[n].y;
      mix(o, 1, factor, parts[n]);
    }
  }
  write_line(p, head_row(p.q, number), o, peak, total);
}

template <typename T, int WIDTH>
static Status launch_pieces(const SplitParams &params, const Call *call) {
  const int64_t pairs = head_row_count(&params.p) / params.group * params.slots;
  const Grid grid = {pairs * params.head_tiles, TILE_THREADS, 3 * 64 * WIDTH * 2};
  return launch<attend_to_piece<T, WIDTH>>(call, grid, params);
}

static int piece_slots(const SelectParams *p) {
  return (int)(p->indices.shape[3] * ceil_div(p->block, MAX_PIECE));
}

double split_scratch_bytes(const SelectParams *p) {
  return 4.0 * (double)head_row_count(p) * piece_slots(p) * (summed_width(p->v.shape[3]) + 2);
}

Status select_split(const SelectParams *p, const Call *call) {
  const int group = group_size(&p->q, &p->k);
  SplitParams params = {*p, group, (int)ceil_div(group, TILE_HEADS), piece_slots(p),
                        (int)min64(p->block, MAX_PIECE)};
  const int64_t rows = head_row_count(p), width = max64(p->k.shape[3], p->v.shape[3]);
  TRY(scratch(call, (int64_t)split_scratch_bytes(p), (void **)&params.peaks));
  params.sums = (float *)(params.peaks + rows * params.slots);
  TRY(WITH_HALF_TYPE(p->q.dtype, width <= 64    ? launch_pieces<T, 64>(params, call)
                                 : width <= 128 ? launch_pieces<T, 128>(params, call)
                                                : launch_pieces<T, 256>(params, call)));
  return launch<merge_pieces>(call, {ceil_div(rows, MERGE_WARPS), 32 * MERGE_WARPS}, params);
}
