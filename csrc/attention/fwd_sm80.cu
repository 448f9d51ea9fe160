// The forward pass on any GPU, in fp16 or bf16, for head sizes up to 256.
//
// k and v have one buffer each: a step's v arrives while S is formed, and the next step's k during
// P v. Where the output leaves registers for it, a warp has 32 rows. Two or three blocks of four
// warps then share a multiprocessor, and one's softmax falls under another's products.
#include "attention/dispatch_sm80.cuh"
#include "attention/softmax_fwd.cuh"
#include "attention/tiles_sm80.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/barrier.cuh"

namespace attention {

template <int K_, int V_, int ROWS_, int COLUMNS_, int WARPS_, int BLOCKS_>
struct ForwardShape {
  static constexpr int K = K_, V = V_, ROWS = ROWS_, COLUMNS = COLUMNS_;
  static constexpr int WARPS = WARPS_, BLOCKS = BLOCKS_, FRAGMENTS = ROWS / 16 / WARPS;
  // The exponentials fall under P v, unless the registers are too few for that.
  static constexpr bool WEIGHS_EARLY = WARPS * BLOCKS * FRAGMENTS * (V + COLUMNS) > 2560;
  using Queries = SharedTile<ROWS, K>;
  using Keys = SharedTile<COLUMNS, K>;
  using Values = SharedTile<COLUMNS, V>;
  struct Shared {
    char q[Queries::BYTES], k[Keys::BYTES], v[Values::BYTES];
    Source sources[2];
    WorkTile tile;
    int end, rows;  // the iterator's and tile_rows, which would each take a register
  };
};

template <typename S>
DEVICE void fetch_queries(const Params &p, const WorkTile &t, typename S::Queries q, int first) {
  const Source source = source_of(p.a.q, t.s.batch, t.s.q_start, 0);
  copy_rows<16 * S::FRAGMENTS>(q, first, tile_rows<FWD>(p, t) - first, source.width, [&](int i) {
    return source.first + (uint64_t)row_token<FWD>(p, t, first + i) * source.stride +
           (unsigned)row_head(p, t, first + i) * (2 * p.a.q.stride[2]);
  });
}

// Starts the copy of a step's k or v.
template <typename S, typename Tile>
DEVICE void fetch_step(const Params &p, const typename S::Shared &shared, Tile to, int operand,
                       Step step, int warp) {
  constexpr int SHARE = S::COLUMNS / S::WARPS, RUN = SHARE < CELL ? SHARE : CELL;
#pragma unroll
  for (int n = 0; n < SHARE; n += RUN) {
    const unsigned row = warp * SHARE + n;
    Source source = shared.sources[operand];
    Step run = step;
    run.start = cell_start(step, row / CELL) + (int)(row % CELL);
    const int present = shared.tile.s.k_length - run.start;
    if (RARELY(given(&p.a.page_table))) {
      const PagedRow found = find_page(p, shared.tile, run);
      source.first += found.page * (2 * side_operand(p, true, operand)->stride[0]);
      run.start = found.row;
    }
    copy_run<RUN>(to, row, present, source, run.start);
  }
  copy_async_commit();
}

// Rounds the weights of a cell's scores, and adds them to the row sums, which are rescaled already.
template <typename T, int M, int COUNT>
DEVICE void weigh_cell(OnlineSoftmax (&softmax)[M], const float (&s)[M][COUNT], int cell,
                       uint32_t (&weights)[M][4]) {
#pragma unroll
  for (int m = 0; m < M; m++) {
    OnlineSoftmax &state = softmax[m];
    float x[8];
#pragma unroll
    for (int i = 0; i < 8; i++)
      x[i] = fast_exp2(fmaf(s[m][8 * cell + i], state.unit, state.offset[fragment_half(i)]));
#pragma unroll
    for (int h = 0; h < 2; h++)
      state.sum[h] += (x[2 * h] + x[2 * h + 1]) + (x[2 * h + 4] + x[2 * h + 5]);
#pragma unroll
    for (int i = 0; i < 4; i++) weights[m][i] = pack_pair<T>(x[2 * i], x[2 * i + 1]);
  }
}

// The weights that dropout takes still count in the row sum. This adds them, and hides their
// scores.
template <int COUNT>
DEVICE void drop_scores(Visible kept, OnlineSoftmax *state, float (&s)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    const int h = fragment_half(i);
    if (kept.halves[h] >> (i / 4 * 2 + i % 2) & 1) continue;
    state->sum[h] += fast_exp2(fmaf(s[i], state->unit, state->offset[h]));
    s[i] = -INFINITY;
  }
}

// Dropout for weights that are in the row sum already.
template <int CELLS, int M>
DEVICE void drop_weights(Visible kept, uint32_t (&weights)[CELLS][M][4], int m) {
#pragma unroll
  for (int i = 0; i < 4 * CELLS; i++) {
    const uint32_t bits = kept.halves[i % 2] >> i / 2 * 2;
    weights[i / 4][m][i % 4] &= (bits & 1 ? 0xffff : 0) | (bits & 2 ? 0xffff0000 : 0);
  }
}

// prepare_scores for a whole step of a bias in T, whose entries it reads in pairs and all at once.
// False if the step is no such one.
template <typename T, int COUNT>
DEVICE bool try_paired_bias(const Params &p, ScoreTile at, float (&s)[COUNT]) {
  const Tensor *mask = &p.a.mask;
  if ((at.step.flags & (SOME_BIASED | PARTIAL)) != SOME_BIASED || mask->dtype != p.a.q.dtype ||
      mask->stride[3] != 1)
    return false;
  const Sequence &sequence = at.tile.s;
  const uint16_t *rows[2];
#pragma unroll
  for (int h = 0; h < 2; h++) {
    rows[h] =
        (const uint16_t *)mask->data + sequence.k_start + fragment_column(0) +
        offset_of(mask, sequence.batch, at.step.head, sequence.q_start + lane_token<FWD>(p, at, h));
  }
  if (__any_sync(ALL_LANES, ((uintptr_t)rows[0] | (uintptr_t)rows[1]) % 4)) return false;
  float4 terms[COUNT / 4];
#pragma unroll
  for (int n = 0; n < COUNT / 4; n++) {
    const int column = cell_start(at.step, n / 2) + n % 2 * 8;
    const float2 upper = unpack_pair<T>(*(const uint32_t *)(rows[0] + column));
    const float2 lower = unpack_pair<T>(*(const uint32_t *)(rows[1] + column));
    terms[n] = make_float4(upper.x, upper.y, lower.x, lower.y);
  }
  make_logits<T, FWD>(p, at, s, nullptr, terms);
  return true;
}

// Takes a step's products to where only weigh_cell is left. `fragment` numbers the warp's first.
template <typename T, int M, int COUNT, int OUTPUTS>
DEVICE void update_rows(const Params &p, const WorkTile &tile, const Step &step, int fragment,
                        OnlineSoftmax (&softmax)[M], float (&s)[M][COUNT],
                        float (&out)[M][OUTPUTS]) {
  float scale = p.scale;
  if (RARELY(step.flags & SPECIAL)) {
#pragma unroll
    for (int m = 0; m < M; m++) {
      const ScoreTile at = {tile, step, fragment + m};
      scale = M == 1 && try_paired_bias<T>(p, at, s[m])
                  ? 1
                  : prepare_scores<T>(p, at, find_visible<FWD, 2 * COUNT>(p, at), s[m]);
    }
  }
  bool risen = false;
#pragma unroll
  for (int m = 0; m < M; m++) {
    update_row_max<false, true>(&softmax[m], s[m], scale);
    risen |= (softmax[m].rescale[0] != 1) | (softmax[m].rescale[1] != 1);
  }
  if (RARELY(__any_sync(ALL_LANES, risen))) {
#pragma unroll
    for (int m = 0; m < M; m++) {
      scale_rows(out[m], softmax[m].rescale);
      softmax[m].sum[0] *= softmax[m].rescale[0], softmax[m].sum[1] *= softmax[m].rescale[1];
    }
  }
}

template <typename T, typename S>
static __global__ void __launch_bounds__(32 * S::WARPS, S::BLOCKS)
    portable_forward(const __grid_constant__ Params p) {
  constexpr int M = S::FRAGMENTS;
  auto &shared = *(typename S::Shared *)dynamic_shared();
  const typename S::Queries q = {shared_address(shared.q)};
  const typename S::Keys k = {shared_address(shared.k)};
  const typename S::Values v = {shared_address(shared.v)};
  const int warp = uniform(threadIdx.x / 32), first_row = 16 * M * warp;
  WorkTile found;
  if (!find_tile<FWD>(p, blockIdx.x, &found)) return;
  fetch_queries<S>(p, found, q, first_row);  // committed with the first k
  BlockIterator blocks = begin_blocks<FWD, S::ROWS, S::COLUMNS>(p, found);
  if (threadIdx.x == 0) {
    shared.tile = found, shared.end = blocks.end, shared.rows = tile_rows<FWD>(p, found);
#pragma unroll
    for (int operand = 0; operand < 2; operand++) {
      shared.sources[operand] =
          source_of(*side_operand(p, true, operand), given(&p.a.page_table) ? 0 : found.s.batch,
                    found.s.k_start, divide(found.head, p.group));
    }
  }
  const WorkTile &tile = shared.tile;

  float out[M][S::V / 2] = {};
  OnlineSoftmax softmax[M];
#pragma unroll
  for (OnlineSoftmax &state : softmax) state = begin_softmax();

  Step step = {};  // so the first turn only fetches a step
  for (bool last = false; !last;) {
    copy_async_wait<0>();
    __syncthreads();
    if (step.flags & ANY_LIVE) fetch_step<S>(p, shared, v, 1, step, warp);
    const auto advance = [&] {
      last = step.flags & LAST_STEP;
      blocks.end = shared.end, blocks.head = tile.head;
      if (!last) step = take_step<FWD, S::ROWS, S::COLUMNS>(p, tile, &blocks);
      copy_async_wait<0>();
      named_barrier_sync(1, 32 * S::WARPS);
      if (!last) fetch_step<S>(p, shared, k, 0, step, warp);
    };
    if (RARELY(!(step.flags & LIVE << first_row / 64) | (first_row >= shared.rows))) {
      advance();
      continue;
    }

    float s[M][S::COLUMNS / 2];
    multiply<T, ALONG, S::K>(s, Factor<typename S::Queries>{q, first_row},
                             Factor<typename S::Keys>{k});
    step.head = tile.head;
    update_rows<T>(p, tile, step, M * warp, softmax, s, out);
    uint32_t weights[S::COLUMNS / CELL][M][4];
#pragma unroll
    for (int cell = 0; S::WEIGHS_EARLY && cell < S::COLUMNS / CELL; cell++)
      weigh_cell<T>(softmax, s, cell, weights[cell]);
    if (RARELY(given(&p.a.seed))) {
#pragma unroll
      for (int m = 0; m < M; m++) {
        const Visible kept = find_kept<FWD, S::COLUMNS>(p, {tile, step, M * warp + m});
        S::WEIGHS_EARLY ? drop_weights(kept, weights, m) : drop_scores(kept, &softmax[m], s[m]);
      }
    }
    advance();
#pragma unroll
    for (int cell = 0; cell < S::COLUMNS / CELL; cell++) {
      if (!S::WEIGHS_EARLY) weigh_cell<T>(softmax, s, cell, weights[cell]);
      multiply_slice<T, DOWN>(out, weights[cell], Factor<typename S::Values>{v}, CELL * cell);
    }
  }

  char *staging = shared.q + first_row * S::Queries::ROW_BYTES;  // the warp's own rows
#pragma unroll 1
  for (int m = 0; m < M; m++) {
    float factors[2];
    finish_rows(p, tile, M * warp + m, softmax[0], true, factors);
    scale_rows(out[0], factors);
    store_output<T, FWD, S::V>(p, tile, M * warp + m, 1, 0, out[0], staging);
    rotate_fragments(out);
    softmax[0] = softmax[M - 1];
  }
}

template <Room ROOM, int... SHAPE>
static Status launch_shape(Params p, const Call *call) {
  using S = ForwardShape<SHAPE...>;
  static_assert(
      S::BLOCKS * (sizeof(typename S::Shared) + 1024) <= ROOM && S::BLOCKS * S::WARPS >= 8,
      "a multiprocessor must hold eight warps");
  TRY(divide_forward(&p, S::ROWS, S::COLUMNS, S::BLOCKS * call->multiprocessors, call));
  TRY(plan_schedule(&p, FWD, S::ROWS, S::COLUMNS, call));
  const Grid grid = {p.schedule.items, 32 * S::WARPS, sizeof(typename S::Shared)};
  TRY(WITH_HALF_TYPE(p.a.q.dtype, launch<portable_forward<T, S>>(call, grid, p)));
  return combine_key_splits(p, call);
}

// Scattered small blocks, and few queries, fill a tile of 64 rows far better than a larger one. It
// also has the registers to read a bias.
static bool prefers_short_tiles(const Params &p) {
  if (is_likely_biased(p)) return true;
  if (given(&p.a.pattern)) return p.a.block < 128;
  return mean_length(p, false) * packable_heads(p, 64) <= 64;
}

Status fwd_sm80(const Params &p, const Call *call) {
  const int64_t width = widest_head(p);
  const bool roomy = is_roomy(call), short_tiles = prefers_short_tiles(p);
  // K, V, rows, columns, warps, blocks
  if (width <= 64 && short_tiles) return launch_shape<ANY_GPU, 64, 64, 64, 64, 4, 3>(p, call);
  if (width <= 64) return launch_shape<ANY_GPU, 64, 64, 128, 64, 4, 3>(p, call);
  if (width <= 128 && short_tiles) return launch_shape<ANY_GPU, 128, 128, 64, 64, 4, 2>(p, call);
  if (width <= 96) return launch_shape<ANY_GPU, 96, 96, 128, 64, 4, 2>(p, call);
  if (width <= 128 && roomy) return launch_shape<ROOMY, 128, 128, 128, 64, 4, 2>(p, call);
  if (width <= 128) return launch_shape<ANY_GPU, 128, 128, 128, 32, 4, 2>(p, call);
  if (width <= 192 && p.a.v.shape[3] <= 128)
    return launch_shape<ANY_GPU, 192, 128, 128, 64, 8, 1>(p, call);
  if (roomy) return launch_shape<ROOMY, 256, 256, 128, 64, 8, 1>(p, call);
  return launch_shape<ANY_GPU, 256, 256, 128, 32, 8, 1>(p, call);
}

}  // namespace attention
