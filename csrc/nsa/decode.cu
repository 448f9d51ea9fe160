// NSA's forward for a few query tokens, which are too few to fill the device: split-KV.
//
// A *unit* is one token and KV head. Its blocks of threads each take 16 of the group's heads and a
// split of the keys. Each warp streams tiles of 16 keys through a ring of its own, and a block
// leaves one fp32 *part* of each branch's softmax in scratch. A unit's blocks meet between the four
// phases: at a barrier if they are one block or one cluster, and otherwise at the end of a launch.
#include "cuda/divisor.cuh"
#include "cuda/gemm_sm80.cuh"
#include "cuda/launch.cuh"
#include "cuda/online_softmax.cuh"
#include "cuda/ptx/barrier.cuh"
#include "nsa/decode.h"
#include "nsa/gated_sum.cuh"
#include "nsa/topk_choose.cuh"

namespace nsa {
namespace {

enum {
  ATTEND,  // compression, which keeps its logits for top-k, and the window
  SCORE,   // each candidate block
  SELECT,  // every block of threads makes the choice for itself, and attends to its split of it
  MERGE,
};

constexpr int TILE = 16, STAGES = 2, MAX_WARPS = 8, MAX_CLUSTER = 8, MAX_SPLITS = 32;
constexpr int PARTS_AT_ONCE = 4;

struct Decoding {
  DecodeParams p;
  int first_phase, last_phase;
  int group, splits, branches;
  Divisor head_tiles, unit_blocks, heads, tokens;
  Divisor quads;  // in a part's row of sums
  int tile_bits;  // the logarithm of the tiles in a block of keys
  int head_pitch, entries, candidates;
  float2 *max_and_sum;  // [units, group, branches, splits]
  float4 *sums;         // [units, group, branches, splits, quads]
  float *logits;        // [units, entries, head_pitch]
  int *scores;          // [units, candidates], as ordinals
};

// What a block of threads works on.
struct Share {
  int unit, rank;  // among the unit's blocks
  HeadRow token;   // with its KV head
  QueryPosition place;
  Candidates c;
  int split, first_head, heads;  // within the group
};

// A warp's tiles of one branch: every `step`-th from `first` on.
struct Stream {
  int branch, first, step, tiles;
};

template <int K, int V>
struct WarpMemory {
  union {
    uint16_t stages[STAGES][TILE * (K + V)];
    struct {
      float sums[TILE][V + 8];
      float2 max_and_sum[TILE];
    } part;
  };
};

template <int K, int V>
DEVICE WarpMemory<K, V> &memory_of(int warp) {
  return ((WarpMemory<K, V> *)(dynamic_shared() + SharedTile<TILE, K>::BYTES))[warp];
}

DEVICE int64_t first_part(const Decoding &d, const Share &share, int head, int branch) {
  return (((int64_t)share.unit * d.group + head) * d.branches + branch) * d.splits;
}

DEVICE int window_keys(const Decoding &d, const Share &share) {
  return (int)clamp64(share.place.position + 1, 0, d.p.window);
}

// The rows of k and v in a tile.
DEVICE int2 find_tile(const Decoding &d, const Share &share, int branch, int tile) {
  const int end = share.place.position + 1;
  if (branch == COMPRESSION)
    return make_int2(share.c.first_key + tile * TILE, share.c.visible - tile * TILE);
  int first = end - window_keys(d, share) + tile * TILE;
  if (branch == SELECTION) {
    first = slot_start(&d.p.selection, share.token.batch, share.token.token, share.token.head,
                       tile >> d.tile_bits, share.place.position);
    first = first < 0 ? end : first + (tile & ((1 << d.tile_bits) - 1)) * TILE;
  }
  return make_int2(share.place.first_key + first, end - first);
}

template <typename Tile>
DEVICE void copy_rows(Tile tile, const uint16_t *from, int64_t pitch, int count, int width) {
  const int first = lane_index() / 8;
  if (count >= TILE && width == Tile::WIDTH) {
    from += first * pitch;
#pragma unroll
    for (int row = 0; row < TILE; row += 4, from += 4 * pitch)
      copy_row_async(tile, first + row, from, INT32_MAX);
    return;
  }
#pragma unroll 1
  for (int row = first; row < TILE; row += 4)
    copy_row_async(tile, row, from + (row < count ? row * pitch : 0), row < count ? 2 * width : 0);
}

DEVICE void store_logits(const Decoding &d, const Share &share, int tile, const float *logits) {
  float *out = d.logits + ((int64_t)share.unit * d.entries + tile * TILE) * d.head_pitch;
#pragma unroll
  for (int i = 0; i < TILE / 2; i++) {
    const int head = share.first_head + lane_index() / 4 + 8 * fragment_half(i);
    if (head < d.head_pitch) out[fragment_column(i) * d.head_pitch + head] = logits[i];
  }
}

// Leaves the warp's part in its memory.
template <typename T, int K, int V>
DEVICE void attend(const Decoding &d, const Share &share, Stream stream, int warp) {
  const SelectParams &p = d.p.selection;
  const Tensor &k = d.p.k[stream.branch], &v = d.p.v[stream.branch];
  const uint16_t *k_rows =
                     (uint16_t *)k.data + offset_of(&k, share.token.batch, 0, share.token.head),
                 *v_rows =
                     (uint16_t *)v.data + offset_of(&v, share.token.batch, 0, share.token.head);
  WarpMemory<K, V> &memory = memory_of<K, V>(warp);
  const SharedTile<TILE, K> q = {shared_address(dynamic_shared())};
  OnlineSoftmax softmax = begin_softmax();
  float sums[V / 2] = {};
  int keys = 0, next_keys = 0;  // in the tile in hand, and in the one after it
  static_assert(STAGES == 2, "each stage has a count");
#pragma unroll 1
  for (int n = -STAGES, tile = stream.first + n * stream.step; n < 0 || tile < stream.tiles;
       n++, tile += stream.step) {
    const SharedTile<TILE, K> k_tile = {shared_address(memory.stages[n & 1])};
    const SharedTile<TILE, V> v_tile = {k_tile.address + k_tile.BYTES};
    const int ahead = tile + STAGES * stream.step;
    const int2 rows =
        ahead < stream.tiles ? find_tile(d, share, stream.branch, ahead) : make_int2(0, 0);
    if (n >= 0) copy_async_wait<STAGES - 1>();
    __syncwarp();
    if (keys > 0) {
      float s[TILE / 2] = {};
      gemm_nt<T>(s, q, 0, k_tile);
#pragma unroll
      for (int i = 0; i < TILE / 2; i++)  // the scale comes first, as it may be negative
        s[i] = fragment_column(i) < keys ? __fmul_rn(s[i], (float)p.scale) : -INFINITY;
      if (stream.branch == COMPRESSION && d.p.chooses) store_logits(d, share, tile, s);
      update_row_max<true>(&softmax, s, 1);
      exponentiate(&softmax, s);
      scale_rows(sums, softmax.rescale);
      Operand<T, TILE> weights;
      round_fragment(&weights, s);
      gemm_nn(sums, weights, v_tile);
      __syncwarp();
    }
    keys = next_keys, next_keys = rows.y;
    if (rows.y > 0) {
      copy_rows(k_tile, k_rows + rows.x * k.stride[1], k.stride[1], rows.y, (int)k.shape[3]);
      copy_rows(v_tile, v_rows + rows.x * v.stride[1], v.stride[1], rows.y, (int)v.shape[3]);
    }
    copy_async_commit();
    if (n == -1) {  // for the queries
      copy_async_wait<STAGES>();
      __syncthreads();
    }
  }
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int head = lane_index() / 4 + 8 * half;
    const float sum = warp_sum<4>(softmax.sum[half]);
    if (lane_index() % 4 == 0) memory.part.max_and_sum[head] = make_float2(softmax.max[half], sum);
#pragma unroll
    for (int i = 2 * half; i < V / 2; i += 4)
      *(float2 *)&memory.part.sums[head][fragment_column(i)] = make_float2(sums[i], sums[i + 1]);
  }
}

// Four columns of a softmax over some of the keys, not yet divided by its sum.
struct Part {
  float2 max_and_sum;
  float4 sums;
};

DEVICE Part empty_part() { return {make_float2(-FLT_MAX, 0), make_float4(0, 0, 0, 0)}; }

DEVICE void absorb(Part &a, const Part &b) {
  const float max = fmaxf(a.max_and_sum.x, b.max_and_sum.x);
  const float x = fast_exp2((a.max_and_sum.x - max) * LOG2_E),
              y = fast_exp2((b.max_and_sum.x - max) * LOG2_E);
  a = {make_float2(max, x * a.max_and_sum.y + y * b.max_and_sum.y),
       make_float4(x * a.sums.x + y * b.sums.x, x * a.sums.y + y * b.sums.y,
                   x * a.sums.z + y * b.sums.z, x * a.sums.w + y * b.sums.w)};
}

// The block's part of a branch, from those of the warps [first, end).
template <int K, int V>
DEVICE void store_part(const Decoding &d, const Share &share, int branch, int first, int end) {
#pragma unroll 1
  for (int i = threadIdx.x; i < share.heads * (int)d.quads.value; i += blockDim.x) {
    int head = i;
    const int quad = take_digit(head, d.quads);
    Part part = empty_part();
#pragma unroll 2
    for (int warp = first; warp < end; warp++) {
      const auto &own = memory_of<K, V>(warp).part;
      absorb(part, {own.max_and_sum[head], ((const float4 *)own.sums[head])[quad]});
    }
    const int64_t number = first_part(d, share, share.first_head + head, branch) + share.split;
    if (quad == 0) d.max_and_sum[number] = part.max_and_sum;
    d.sums[number * d.quads.value + quad] = part.sums;
  }
}

// In the first phase the window gets its proportion of the warps, and compression the rest.
template <typename T, int K, int V>
DEVICE void attend_in_phase(const Decoding &d, const Share &share, int phase) {
  const SelectParams &p = d.p.selection;
  const int warp = uniform_warp_index(), warps = blockDim.x / 32;
  if (warp == warps - 1) {
    const HeadRow first = {share.token.batch, share.token.token,
                           share.token.head * d.group + share.first_head};
    copy_rows(SharedTile<TILE, K>{shared_address(dynamic_shared())},
              (const uint16_t *)p.q.data + offset_of(p.q, first), p.q.stride[2], share.heads,
              (int)p.q.shape[3]);
  }
  copy_async_commit();
  int branch = SELECTION, tiles = (int)p.indices.shape[3] << d.tile_bits, border = warps;
  if (phase == ATTEND) {
    const int far = (share.c.visible + TILE - 1) / TILE,
              near = (window_keys(d, share) + TILE - 1) / TILE;
    if (near > 0)
      border = min(max((int)(0.5F + warps * far * fast_reciprocal(far + near)), 1), warps - 1);
    branch = warp < border ? COMPRESSION : WINDOW, tiles = warp < border ? far : near;
  } else if (d.p.chooses) {
    if (warp == 0)
      choose_row(d.p.topk, share.c, d.scores + (int64_t)share.unit * d.candidates, share.c.scored,
                 (Shortlist *)&memory_of<K, V>(0),
                 (int *)p.indices.data + offset_of(p.indices, share.token));
    __syncthreads();
  }
  const int sharers = warp < border ? border : warps - border,
            own = warp < border ? warp : warp - border;
  attend<T, K, V>(d, share, {branch, own * d.splits + share.split, sharers * d.splits, tiles},
                  warp);
  __syncthreads();
#pragma unroll 1
  for (int b = phase == ATTEND ? WINDOW : SELECTION, left = phase == ATTEND ? 2 : 1; left--; b--)
    store_part<K, V>(d, share, b, b == WINDOW ? border : 0, b == WINDOW ? warps : border);
}

// A thread takes a candidate.
DEVICE void score_blocks(const Decoding &d, const Share &share) {
  const TopkParams &p = d.p.topk;
  float2 *statistics = (float2 *)dynamic_shared();  // each head's row max and 1 / row sum
#pragma unroll 1
  for (int i = threadIdx.x; i < 8 * d.head_pitch; i += blockDim.x) {
    const int head = i / 8;
    Part part = empty_part();
#pragma unroll 1

    for (int split = i % 8; split < d.splits && head < d.group; split += 8)
      absorb(part, {d.max_and_sum[first_part(d, share, head, COMPRESSION) + split]});
    const float max = warp_max<8>(part.max_and_sum.x);
    const float sum =
        warp_sum<8>(part.max_and_sum.y * fast_exp2((part.max_and_sum.x - max) * LOG2_E));
    if (i % 8 == 0) statistics[head] = make_float2(max, fast_reciprocal(sum));
  }
  __syncthreads();
  const float *logits = d.logits + (int64_t)share.unit * d.entries * d.head_pitch;
  const auto probability = [&](int entry) {
    float sum = 0;
#pragma unroll 1
    for (int first = 0; first < d.group; first += TILE) {
      float x[TILE] = {};
#pragma unroll
      for (int g = 0; g < TILE; g += 4) {
        if (first + g < d.group)
          load_vectors<4>(logits + (int64_t)entry * d.head_pitch + first + g, x + g);
      }
#pragma unroll
      for (int g = 0; g < TILE; g++) {
        const float2 row = statistics[first + g];
        if (first + g < d.group) sum += fast_exp2((x[g] - row.x) * LOG2_E) * row.y;
      }
    }
    return sum;
  };
#pragma unroll 1
  for (int j = share.rank * blockDim.x + threadIdx.x; j < share.c.scored;
       j += d.unit_blocks.value * blockDim.x) {
    float score = 0;
#pragma unroll 1
    for (int i = first_overlapping(&p, 1 + j); i < overlapping_end(&p, share.c, 1 + j); i++)
      score += shared_strides(&p, 1 + j, i) * probability(i);
    d.scores[(int64_t)share.unit * d.candidates + j] = ordinal(__float_as_uint(score));
  }
}

// A thread takes four columns of a head. Loads come before their uses, so that their latencies
// overlap.
template <typename T>
DEVICE void merge_parts(const Decoding &d, const Share &share) {
  const SelectParams &p = d.p.selection;
  const bool padding = is_padding(&p.cu_q, share.token.token, p.q.shape[1]);
  const int width = (int)p.v.shape[3];
#pragma unroll 1
  for (int i = share.rank * blockDim.x + threadIdx.x; i < d.group * (int)d.quads.value;
       i += d.unit_blocks.value * blockDim.x) {
    int head = i;
    const int quad = take_digit(head, d.quads);
    const HeadRow row = {share.token.batch, share.token.token, share.token.head * d.group + head};
    float gates[BRANCHES];
    Part merged[BRANCHES];
#pragma unroll
    for (int b = 0; b < BRANCHES; b++) {
      gates[b] = padding ? 0 : gate_of(p.branches[b], row), merged[b] = empty_part();
    }
#pragma unroll 1
    for (int first = 0; first < d.splits; first += PARTS_AT_ONCE) {
      Part parts[BRANCHES * PARTS_AT_ONCE];
#pragma unroll
      for (int n = 0; n < COUNT_OF(parts); n++) {
        const int b = n % BRANCHES, split = first + n / BRANCHES;
        const int64_t number = first_part(d, share, head, b) + split;
        parts[n] = empty_part();
        if (b < d.branches && split < d.splits)
          parts[n] = {d.max_and_sum[number], d.sums[number * d.quads.value + quad]};
      }
#pragma unroll
      for (int n = 0; n < COUNT_OF(parts); n++) absorb(merged[n % BRANCHES], parts[n]);
    }
    const float2 own = merged[SELECTION].max_and_sum;
    if (given(&p.lse) && quad == 0)
      write_lse(p, row, own.x, own.y, 0), write_lse(p, row, own.x, own.y, 1);
    float out[4] = {};
#pragma unroll
    for (int b = 0; b < BRANCHES; b++) {
      const Part &part = merged[b];
      const float inverse = part.max_and_sum.y == 0 ? 0 : fast_reciprocal(part.max_and_sum.y);
      float o[4] = {part.sums.x * inverse, part.sums.y * inverse, part.sums.z * inverse,
                    part.sums.w * inverse};
      const Tensor &kept = p.branches[b].o;
      if (given(&kept) && (b == SELECTION || !padding)) {
        T *at = (T *)kept.data + offset_of(kept, row);
#pragma unroll
        for (int e = 0, column = 4 * quad; e < 4; e++, column++) {
          if (column < width && b == SELECTION) at[column] = from_float<T>(o[e]);
          if (column < width && b != SELECTION) o[e] = to_float(at[column * kept.stride[3]]);
        }
      }
#pragma unroll
      for (int e = 0; e < 4; e++) out[e] += gates[b] * o[e];
    }
    T *at = (T *)p.out.data + offset_of(p.out, row) + 4 * quad;
#pragma unroll
    for (int e = 0; e < 4; e++) {
      if (4 * quad + e < width) at[e] = from_float<T>(out[e]);
    }
  }
}

// Or the merge would wait for memory once for each gate.
DEVICE void prefetch_gates(const Decoding &d, const Share &share) {
  const int branch = threadIdx.x / TILE, head = threadIdx.x % TILE;
  if (branch >= BRANCHES || head >= share.heads) return;
  const Tensor &gate = d.p.selection.branches[branch].gate;
  const HeadRow row = {share.token.batch, share.token.token,
                       share.token.head * d.group + share.first_head + head};
  if (given(&gate)) prefetch_l2((char *)gate.data + offset_of(gate, row) * dtype_size(gate.dtype));
}

DEVICE void meet(const Decoding &d) {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
  if (d.unit_blocks.value > 1) return cluster_sync();
#endif
  __syncthreads();
}

HOST_DEVICE int phase_after(const Decoding &d, int phase) {
  return phase == ATTEND && !d.p.chooses ? SELECT : phase + 1;
}

template <typename T, int K, int V>
__global__ void __launch_bounds__(32 * MAX_WARPS, 1)
    decode_kernel(const __grid_constant__ Decoding d) {
  release_next_kernel();
  await_previous_kernel();
  Share share = {(int)blockIdx.x};
  share.split = share.rank = take_digit(share.unit, d.unit_blocks);
  share.first_head = take_digit(share.split, d.head_tiles) * TILE;
  share.heads = min(d.group - share.first_head, TILE);
  share.token.batch = share.unit;
  share.token.head = take_digit(share.token.batch, d.heads);
  share.token.token = take_digit(share.token.batch, d.tokens);
  prefetch_gates(d, share);
  share.place = query_position(&d.p.selection, share.token.token);
  if (given(&d.p.k[COMPRESSION]))
    share.c = candidates_at(&d.p.topk, share.place.sequence, share.place.position);
#pragma unroll 1
  for (int phase = d.first_phase;; phase = phase_after(d, phase), meet(d)) {
    if (phase == SCORE) {
      score_blocks(d, share);
    } else if (phase == MERGE) {
      merge_parts<T>(d, share);
    } else {
      attend_in_phase<T, K, V>(d, share, phase);
    }
    if (phase == d.last_phase) break;
  }
}

// Splits the keys so that there is a block for each multiprocessor. Returns whether a unit's blocks
// can meet within a launch.
bool divide_keys(Decoding *d, const Call *call, int64_t units, int warp_bytes, int *warps) {
  constexpr int CLUSTER_TILES = 128;  // for each block; beyond that, more blocks repay the launches
  const SelectParams &p = d->p.selection;
  const int64_t head_tiles = d->head_tiles.value, blocks = units * head_tiles;
  const int64_t length = p.k.shape[1] / (given(&p.cu_q) ? p.q.shape[1] : 1);
  const int64_t entries = given(&d->p.k[COMPRESSION]) ? length / d->p.topk.stride : 0;
  const int64_t tiles =
      max64(p.indices.shape[3] << d->tile_bits, (entries + min64(d->p.window, length)) / TILE + 1);
  const int64_t most = min64(call->multiprocessors / blocks, ceil_div(tiles, MAX_WARPS));
  d->splits = (int)clamp64(most, 1, MAX_SPLITS);
  const int clustered = has_feature(call, FEATURE_CLUSTERS) ? MAX_CLUSTER / (int)head_tiles : 0;
  if (d->splits > clustered && tiles <= clustered * CLUSTER_TILES) d->splits = clustered;
  d->unit_blocks = make_divisor(head_tiles * d->splits);
  const bool together = d->unit_blocks.value == 1 || d->splits <= clustered;
  // Clusters of more than two leave some multiprocessors out, so the others must hold two blocks.
  const int usable = call->multiprocessors * (together && d->unit_blocks.value > 2 ? 3 : 4) / 4;
  const int fitting = call->shared_bytes / warp_bytes - 1;  // the rest holds the queries
  *warps = (int)min64(blocks * d->splits <= usable ? MAX_WARPS : MAX_WARPS / 2, fitting);
  return together;
}

Status allocate(Decoding *d, const Call *call, int64_t units) {
  if (d->p.chooses) {
    const TopkParams &p = d->p.topk;
    d->head_pitch = (int)round_up(d->group, 4);
    d->entries = (int)round_up(min64(p.tokens / p.stride, p.k.shape[1]), TILE);
    d->candidates = (int)round_up(p.tokens / p.block, 4);
  }
  const int64_t parts = units * d->group * d->branches * d->splits;
  const int64_t sums = parts * d->quads.value, logits = units * d->entries * d->head_pitch;
  const int64_t scores = units * d->candidates;
  TRY(scratch(call, 16 * sums + 4 * logits + 4 * scores + 8 * parts, (void **)&d->sums));
  d->logits = (float *)(d->sums + sums), d->scores = (int *)(d->logits + logits);
  d->max_and_sum = (float2 *)(d->scores + scores);
  return OK;
}

template <typename T, int K, int V>
Status launch_phases(Decoding &d, const Call *call) {
  const Tensor &q = d.p.selection.q;
  const int64_t units = q.shape[0] * q.shape[1] * d.heads.value;
  int warps;
  const bool together = divide_keys(&d, call, units, sizeof(WarpMemory<K, V>), &warps);
  TRY(allocate(&d, call, units));
  Grid grid = {units * d.unit_blocks.value, 32 * warps,
               SharedTile<TILE, K>::BYTES + warps * (int)sizeof(WarpMemory<K, V>),
               together ? (int)d.unit_blocks.value : 1};
  for (d.first_phase = d.branches > 1 ? ATTEND : SELECT; d.first_phase <= MERGE;
       d.first_phase = phase_after(d, d.last_phase), grid.overlap = true) {
    d.last_phase = together ? MERGE : d.first_phase;
    TRY((launch<decode_kernel<T, K, V>>(call, grid, d)));
  }
  return OK;
}

}  // namespace

extern "C" Status decode_cuda(DecodeParams *p, const Call *call) {
  Tensor *first[] = {&p->selection.q, &p->k[SELECTION], &p->v[SELECTION]},
         *others[] = {&p->k[COMPRESSION], &p->v[COMPRESSION], &p->k[WINDOW], &p->v[WINDOW]};
  TRY(cuda_align_all_rows(call, first, COUNT_OF(first)));
  TRY(cuda_align_all_rows(call, others, COUNT_OF(others)));
  const SelectParams &s = p->selection;
  const int64_t k = s.k.shape[3], v = s.v.shape[3];
  Decoding d = {*p};
  d.group = group_size(&s.q, &s.k);
  d.branches = given(&p->k[COMPRESSION]) || p->window > 0 ? BRANCHES : 1;
  d.head_tiles = make_divisor(ceil_div(d.group, TILE)), d.heads = make_divisor(s.k.shape[2]);
  d.tokens = make_divisor(s.q.shape[1]), d.quads = make_divisor(ceil_div(v, 4));
  d.tile_bits = __builtin_ctzll(s.block / TILE);
  return WITH_HALF_TYPE(s.q.dtype, k <= 64 && v <= 64     ? launch_phases<T, 64, 64>(d, call)
                                   : k <= 128 && v <= 128 ? launch_phases<T, 128, 128>(d, call)
                                   : k <= 192 && v <= 128 ? launch_phases<T, 192, 128>(d, call)
                                                          : launch_phases<T, 256, 256>(d, call));
}

}  // namespace nsa
