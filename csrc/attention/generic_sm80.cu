// All three passes (see params.cuh) for any GPU, dtype and head size, in under 99 KB.
//
// A block owns 128 rows and one chunk's width of the outputs; wider heads take several blocks, each
// of which recomputes the scores. A step is a run of phases, each of which uses one streamed chunk
// while the next is in flight: first the chunks that sum to S and dP, then one for each output.
// Resident chunks stay in their two buffers if there are no more than two, and otherwise stream
// too.
#include "attention/chunks_sm80.cuh"
#include "cuda/launch.cuh"

namespace attention {

template <int BYTES>
struct Shared {
  char streamed[2][COLUMNS * BYTES];
  float statistics[2][2 * COLUMNS];
  WorkTile tile;
  __align__(128) char resident[2][ROWS * BYTES];
};

struct KernelParams {
  Params problem;
  int slices;
};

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
  const int slice = blockIdx.x % params.slices, warp = threadIdx.x / 32;
  WorkTile found;
  if (!find_tile<PASS, ROWS>(p, blockIdx.x / params.slices, &found)) return;
  if (threadIdx.x == 0) shared.tile = found;
  __syncthreads();
  const WorkTile &tile = shared.tile;

  const int chunks[2] = {chunk_count<T, BYTES>(&p.a.k), chunk_count<T, BYTES>(&p.a.v)};
  const bool writes[2] = {writes_output(p, PASS, 0) && slice < chunks[0],
                          writes_output(p, PASS, 1) && slice < chunks[1]};
  const int score_phases = chunks[0] + (writes[0] ? chunks[1] : 0);
  const int phases = score_phases + writes[0] + writes[1];
  const bool stays = score_phases <= 2;

  Buffers filling = {1, 1, 1};
  // Waits for the phase in flight and starts this one.
  const auto fetch = [&](const Step &step, int phase, bool first_step) {
    const bool scoring = phase < score_phases;
    const int operand = scoring ? phase >= chunks[0] : phase > score_phases || !writes[0];
    const int index = scoring ? phase - operand * chunks[0] : slice;
    const Source source = find_streamed<T, PASS, BYTES>(p, tile, step, operand, index);
    copy_async_wait<0>();
    __syncthreads();
    filling.streamed ^= 1;
    fetch_streamed<BYTES>(shared.streamed[filling.streamed], source, step);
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

  BlockIterator blocks = begin_blocks<PASS, ROWS>(p, tile);
  Step step = next_step<PASS, ROWS, COLUMNS>(p, tile, &blocks);
  fetch(step, 0, true);
  float out[2][WIDTH / 2] = {};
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

    float s[COLUMNS / 2] = {}, dp[COLUMNS / 2] = {};
    while (phase < chunks[0]) {
      const Buffers ready = next_phase();
      add_products<T, BYTES>(s, shared.resident[ready.resident], shared.streamed[ready.streamed]);
    }
    while (PASS != FWD && phase < score_phases) {
      const Buffers ready = next_phase();
      add_products<T, BYTES>(dp, shared.resident[ready.resident], shared.streamed[ready.streamed]);
    }

    const ScoreTile at = {tile, step, warp};
    const Visible visible = find_visible<PASS, COLUMNS>(p, at);
    const uint32_t kept = find_kept<PASS>(p, at);
    if constexpr (PASS == FWD) {
      update_max<T>(p, at, visible, &softmax, s);
      exponentiate(&softmax, s);
      scale_rows(out[1], softmax.rescale);
    } else {
      apply_dropout(p, dp, kept);
      begin_gradient<PASS>(p, at, visible, &stats, s);
      finish_gradient<T, PASS>(p, at, visible, stats, s, dp);
    }
    apply_dropout(p, s, kept);

    Operand<T, COLUMNS> weights[2];
    round_fragment(&weights[0], dp);
    round_fragment(&weights[1], s);
    if (writes[0]) add_weighted(out[0], weights[0], shared.streamed[next_phase().streamed]);
    if (writes[1]) add_weighted(out[1], weights[1], shared.streamed[next_phase().streamed]);
    if (step.flags & LAST_STEP) break;
    step = following;
  }

  copy_async_wait<0>();
  __syncthreads();
  float factors[2] = {p.scale, p.scale};
  if constexpr (PASS == FWD) finish_rows(p, tile, warp, softmax, slice == 0, factors);
  scale_rows(out[PASS == FWD], factors);
  char *staging = shared.resident[0] + warp * 16 * 128;  // this warp's own rows
#pragma unroll
  for (int output = 0; output < 2; output++) {
    if (writes[output])
      store_output<T, PASS, WIDTH>(p, tile, warp, output, slice * WIDTH, out[output], staging);
  }
}

template <typename T, Pass PASS, int BYTES>
static Status launch_pass(const Params &p, const Call *call) {
  const int chunks[2] = {chunk_count<T, BYTES>(&p.a.k), chunk_count<T, BYTES>(&p.a.v)};
  int slices = 1;
  for (int output = 0; output < 2; output++) {
    if (writes_output(p, PASS, output) && chunks[output] > slices) slices = chunks[output];
  }
  const int unused_bytes = PASS == FWD && chunks[0] == 1 ? ROWS * BYTES : 0;
  const Grid grid = {(int64_t)p.schedule.items * slices, THREADS,
                     (int)sizeof(Shared<BYTES>) - unused_bytes};
  return launch<generic_pass<T, PASS, BYTES>>(call, grid, KernelParams{p, slices});
}

template <Pass PASS>
static Status launch_pass(const Params &p, const Call *call) {
  if (p.a.q.dtype != F32 && widest_head(p) <= 64) {
    return WITH_HALF_TYPE(p.a.q.dtype, launch_pass<T, PASS, 128>(p, call));
  }
  return WITH_FLOAT_TYPE(p.a.q.dtype, launch_pass<T, PASS, 256>(p, call));
}

Status generic_sm80(Params p, Pass pass, const Call *call) {
  TRY(plan_schedule(&p, pass, ROWS, COLUMNS, call));
  if (pass == FWD) return launch_pass<FWD>(p, call);
  return pass == BWD_DQ ? launch_pass<BWD_DQ>(p, call) : launch_pass<BWD_DKDV>(p, call);
}

}  // namespace attention
