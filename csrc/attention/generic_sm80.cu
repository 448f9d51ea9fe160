// All three passes (see params.cuh) for any GPU, dtype and head size, in as little as 99 KB.
//
// A block owns 128 rows and a *slice* of up to 128 columns of the outputs; wider heads take
// several blocks, each of which recomputes the scores. A step is a run of phases, each of which
// uses one streamed chunk while the next is in flight: first the chunks that sum to S and dP, then
// those of the outputs. Up to two resident chunks stay in shared memory, or four on a GPU that has
// the room. More of them stream too, through two buffers.
#include "attention/chunks_sm80.cuh"
#include "attention/softmax_fwd.cuh"
#include "cuda/launch.cuh"

namespace attention {

template <int BYTES>
struct Shared {
  char streamed[2][COLUMNS * BYTES];
  float statistics[2][2 * COLUMNS];
  WorkTile tile;
  __align__(128) char resident[4][ROWS * BYTES];  // a launch has only those that it needs
};

template <typename T>
constexpr int SLICE_CHUNKS = is_f32<T> ? 2 : 1;

struct KernelParams {
  Params problem;
  int slices;
  bool stays;  // each resident chunk has a buffer
};

// How many chunks of an output a slice has.
template <typename T, Pass PASS, int BYTES>
HOST_DEVICE int output_chunks(const Params &p, int output, int slice) {
  const int left = chunk_count<T, BYTES>(side_operand(p, true, output)) - slice * SLICE_CHUNKS<T>;
  return !writes_output(p, PASS, output) || left < 0 ? 0
         : left < SLICE_CHUNKS<T>                    ? left
                                                     : SLICE_CHUNKS<T>;
}

// Which buffers the phase in flight fills.
struct Buffers {
  int streamed, resident, statistics;
};

template <typename T, Pass PASS, int BYTES>
static __global__ void __launch_bounds__(THREADS)
    generic_pass(const __grid_constant__ KernelParams params) {
  constexpr int WIDTH = BYTES / sizeof(T);
  const Params &p = params.problem;
  Shared<BYTES> &shared = *(Shared<BYTES> *)dynamic_shared();
  const int slice = blockIdx.x % params.slices, warp = uniform_warp_index();
  WorkTile found;
  if (!find_tile<PASS>(p, blockIdx.x / params.slices, &found)) return;
  if (threadIdx.x == 0) shared.tile = found;
  __syncthreads();
  const WorkTile &tile = shared.tile;

  const int chunks[2] = {chunk_count<T, BYTES>(&p.a.k), chunk_count<T, BYTES>(&p.a.v)};
  const int writes[2] = {output_chunks<T, PASS, BYTES>(p, 0, slice),
                         output_chunks<T, PASS, BYTES>(p, 1, slice)};
  const int score_phases = chunks[0] + (writes[0] ? chunks[1] : 0);
  const int phases = score_phases + writes[0] + writes[1];
  const bool stays = score_phases <= 2 || params.stays;

  Buffers filling = {1, 1, 1};
  // Waits for the phase in flight and starts this one.
  const auto fetch = [&](const Step &step, int phase, bool first_step) {
    const bool scoring = phase < score_phases;
    const int operand = phase >= (scoring ? chunks[0] : score_phases + writes[0]);
    const int index = scoring
                          ? phase - operand * chunks[0]
                          : slice * SLICE_CHUNKS<T> + phase - score_phases - operand * writes[0];
    const Source source = find_streamed<T, PASS, BYTES>(p, tile, step, operand, index);
    copy_async_wait<0>();
    __syncthreads();
    filling.streamed ^= 1;
    fetch_streamed<T, PASS, BYTES>(shared.streamed[filling.streamed], p, tile, source, step,
                                   operand);
    if (scoring) filling.resident = stays ? phase : filling.resident ^ 1;
    if (scoring && (first_step || !stays))
      fetch_resident<T, PASS, BYTES>(shared.resident[filling.resident], p, tile, operand, index);
    if (KEYS_RESIDENT && phase == 0) {
      filling.statistics ^= 1;
      if (warp == 0)
        fetch_statistics<COLUMNS>(p, tile, step, shared.statistics[filling.statistics]);
    }
    copy_async_commit();
  };

  BlockIterator blocks = begin_blocks<PASS, ROWS, COLUMNS>(p, tile);
  Step step = next_step<PASS, ROWS, COLUMNS>(p, tile, &blocks);
  fetch(step, 0, true);
  float out[2][SLICE_CHUNKS<T>][WIDTH / 2] = {};
  OnlineSoftmax softmax = begin_softmax();
  Statistics stats = begin_statistics<PASS>(p, tile, warp);

  for (bool first_step = true;; first_step = false) {
    const Step following = next_step<PASS, ROWS, COLUMNS>(p, tile, &blocks);
    int phase = 0;
    const auto next_phase = [&] {
      const Buffers ready = filling;
      Step wanted = step;
      if (++phase == phases) wanted = following;  // after the last step, all padding
      fetch(wanted, phase == phases ? 0 : phase, first_step && phase < phases);
      return ready;
    };
    stats.columns = shared.statistics[filling.statistics];

    // Loops that stay rolled keep an fp32 backward's scores and weights in local memory between
    // their uses. In registers they would leave the products too few to overlap their latencies.
    const bool live = step.flags & LIVE << warp / 4;
    __align__(16) float scores[2][COLUMNS / 2];
#pragma unroll(is_f32 <T> ? 1 : 2)
    for (int operand = 0; operand <= (PASS != FWD); operand++) {
      float x[COLUMNS / 2] = {};
      while (phase < (operand ? score_phases : chunks[0])) {
        const Buffers ready = next_phase();
        if (live)
          add_scores<T, BYTES>(x, shared.resident[ready.resident], shared.streamed[ready.streamed]);
      }
#pragma unroll
      for (int i = 0; i < COLUMNS / 2; i++) scores[operand][i] = x[i];
    }
    float s[COLUMNS / 2], dp[COLUMNS / 2];
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; i++)
      s[i] = scores[0][i], dp[i] = PASS == FWD ? 0 : scores[1][i];

    const ScoreTile at = {tile, step, warp};
    const Visible visible = find_visible<PASS, COLUMNS>(p, at);
    if constexpr (PASS == FWD) {
      weigh_scores<T>(p, at, prepare_scores<T>(p, at, visible, s), &softmax, s);
#pragma unroll
      for (auto &chunk : out[1]) scale_rows(chunk, softmax.rescale);
    } else {
      differentiate_step<T, PASS>(p, at, visible, stats, s, dp);
    }

    constexpr int DEPTH = is_f32<T> && PASS != FWD ? CELL : COLUMNS;
    __align__(16) Operand<T, DEPTH> weights[2][COLUMNS / DEPTH];
#pragma unroll
    for (int part = 0; part < COLUMNS / DEPTH; part++) {
      if (PASS != FWD) round_fragment(&weights[0][part], dp + part * DEPTH / 2);
      if (PASS != BWD_DQ) round_fragment(&weights[1][part], s + part * DEPTH / 2);
    }
#pragma unroll
    for (int n = 0; n < 2 * SLICE_CHUNKS<T>; n++) {
      const int output = n / SLICE_CHUNKS<T>, chunk = n % SLICE_CHUNKS<T>;
      if (chunk >= writes[output]) continue;
      const Chunk<T, COLUMNS, BYTES> rows = {
          shared_address(shared.streamed[next_phase().streamed])};
      if (!live) continue;
#pragma unroll 1
      for (int part = 0; part < COLUMNS / DEPTH; part++)
        gemm_nn(out[output][chunk], weights[output][part], from_row(rows, part * DEPTH));
    }
    if (step.flags & LAST_STEP) break;
    step = following;
  }

  copy_async_wait<0>();
  __syncthreads();
  float factors[2];
  if constexpr (PASS == FWD) finish_rows(p, tile, warp, softmax, slice == 0, factors);
  char *staging = shared.resident[0] + warp * 16 * 128;  // this warp's own rows
#pragma unroll
  for (int n = 0; n < 2 * SLICE_CHUNKS<T>; n++) {
    const int output = n / SLICE_CHUNKS<T>, chunk = n % SLICE_CHUNKS<T>;
    if (chunk >= writes[output]) continue;
    PASS == FWD ? scale_rows(out[output][chunk], factors)
                : finish_output(p, output, out[output][chunk]);
    store_output<T, PASS, WIDTH>(p, tile, warp, output, (slice * SLICE_CHUNKS<T> + chunk) * WIDTH,
                                 out[output][chunk], staging);
  }
}

template <typename T, Pass PASS, int BYTES>
static Status launch_pass(const Params &p, const Call *call) {
  int slices = 1;
  while (output_chunks<T, PASS, BYTES>(p, 0, slices) || output_chunks<T, PASS, BYTES>(p, 1, slices))
    slices++;
  const auto bytes = [](int buffers) {
    return (int)sizeof(Shared<BYTES>) - (4 - buffers) * ROWS * BYTES;
  };
  const int chunks =
      chunk_count<T, BYTES>(&p.a.k) + (PASS == FWD ? 0 : chunk_count<T, BYTES>(&p.a.v));
  const bool stays = chunks <= 4 && bytes(chunks) <= call->shared_bytes;
  const Grid grid = {(int64_t)p.schedule.items * slices, THREADS, bytes(stays ? chunks : 2)};
  return launch<generic_pass<T, PASS, BYTES>>(call, grid, KernelParams{p, slices, stays});
}

template <Pass PASS>
static Status launch_pass(const Params &p, const Call *call) {
  if constexpr (PASS == BWD_DQ) {  // small heads have other kernels for the rest
    if (p.a.q.dtype != F32 && widest_head(p) <= 64)
      return WITH_HALF_TYPE(p.a.q.dtype, launch_pass<T, PASS, 128>(p, call));
  }
  return WITH_FLOAT_TYPE(p.a.q.dtype, launch_pass<T, PASS, 256>(p, call));
}

Status generic_sm80(Params p, Pass pass, const Call *call) {
  if (pass == FWD) TRY(divide_forward(&p, ROWS, COLUMNS, call->multiprocessors, call));
  TRY(plan_schedule(&p, pass, ROWS, COLUMNS, call));
  if (pass == FWD) {
    TRY(launch_pass<FWD>(p, call));
    return combine_key_splits(p, call);
  }
  return pass == BWD_DQ ? launch_pass<BWD_DQ>(p, call) : launch_pass<BWD_DKDV>(p, call);
}

}  // namespace attention
