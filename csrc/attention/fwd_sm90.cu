// The forward pass on Hopper, for head sizes up to 256.
//
// A warpgroup starts S for one step together with P v for the step before. While it runs the
// softmax, the others have the tensor cores. That softmax is a chain of latencies, so most steps
// take the short one of try_same_max, and small heads put three or four warpgroups on a
// multiprocessor.
#include "attention/mainloop_sm90.cuh"
#include "attention/softmax_fwd.cuh"

namespace attention {

// Warpgroups take turns to start their products, so that one's softmax falls under another's
// products (ping-pong). Named barrier 1 + w is the turn of warpgroup w.
template <typename S>
DEVICE void await_turn(int warp) {
  if (S::PING_PONG) named_barrier_sync(1 + warp / 4, 256);
}

template <typename S>
DEVICE void pass_turn(int warp) {
  if (S::PING_PONG) named_barrier_arrive(warp / 4 == S::ROWS / 64 - 1 ? 1 : 2 + warp / 4, 256);
}

template <typename T, typename S>
DEVICE void forward_tile(const Params &p, Shared<S> &shared, const WorkTile &tile, Consumer *c) {
  float out[S::V / 2] = {};
  Operand<T, S::COLUMNS> weights = {};
  OnlineSoftmax softmax = begin_softmax();
  if (c->tiles == 0 && c->warp / 4 == S::ROWS / 64 - 1) pass_turn<S>(c->warp);
  await(shared.resident_pipeline, c->tiles);

  for (bool first = true, steady = false;; first = false, c->steps++) {
    float s[S::COLUMNS / 2];
    await(shared.step_pipeline, c->steps);
    if (S::STAGES_BIAS && RARELY(p.stages_bias)) {
      const Step step = read_step(shared.steps[c->steps % S::STAGES]);
      fetch_bias<FWD, S::COLUMNS>(p, score_tile(shared, tile, step, c->warp));
    }
    await_turn<S>(c->warp);
    hold_registers(out);
    wgmma_fence();
    start_scores<T, 0>(s, shared, *c);
    const Step step = read_step(shared.steps[c->steps % S::STAGES]);
    if (RARELY(first)) {
      wgmma_commit();
    } else {
      await(shared.second_pipeline, c->steps - 1);
      wgmma_fence();
      start_gemm_nn(out, weights, streamed_tile<1>(shared, c->steps - 1));
      wgmma_commit();
    }
    pass_turn<S>(c->warp);
    const ScoreTile at = score_tile(shared, tile, step, c->warp);
    Visible visible = {};
    if (step.flags & PARTIAL) visible = find_visible<FWD, S::COLUMNS>(p, at);
    wgmma_wait<1>();
    hold_registers(s);
    release(shared.step_pipeline, c->steps);
    const float scale = step.flags & SPECIAL ? prepare_scores<T>(p, at, visible, s) : p.scale;

    // The keys at a window's edge are a query's neighbours, and often its largest.
    const bool tries = steady && !(step.flags & EDGE);
    if (tries) {
      wgmma_wait<0>();
      hold_registers(out);
      release_operand(shared.second_pipeline, c->steps - 1);
    }
    if (!tries || !try_same_max(&softmax, s, scale, &weights)) {
      weigh_scores<T>(p, at, scale, &softmax, s);
      steady = is_steady(softmax) && !given(&p.a.seed);
      hold_registers(s);
      wgmma_wait<0>();
      hold_registers(out);
      if (!first && !tries) release_operand(shared.second_pipeline, c->steps - 1);
      round_fragment(&weights, s);
      scale_rows(out, softmax.rescale);
    }
    if (step.flags & LAST_STEP) break;
  }

  leave_resident(shared, *c);
  await(shared.second_pipeline, c->steps);
  hold_registers(out);
  wgmma_fence();
  start_gemm_nn(out, weights, streamed_tile<1>(shared, c->steps));
  wgmma_commit();
  float factors[2];
  finish_rows(p, tile, c->warp, softmax, true, factors);
  wgmma_wait<0>();
  hold_registers(out);
  release_operand(shared.second_pipeline, c->steps++);
  scale_rows(out, factors);
  store_output<T, FWD, S::V>(p, tile, c->warp, 1, 0, out, output_staging(shared, *c));
}

template <typename T, typename S>
static __global__ void __launch_bounds__(S::THREADS, S::BLOCKS)
    attention_forward(const __grid_constant__ HopperParams params) {
  run_pipeline<S>(params, [&](Shared<S> &shared, const WorkTile &tile, Consumer *consumer) {
    forward_tile<T>(params.problem, shared, tile, consumer);
  });
}

template <int... SHAPE>
static Status launch_shape(const Params &p, const Call *call) {
  using S = Shape<FWD, SHAPE...>;
  HopperParams params = {{}, {}, {}, p};
  Grid grid;
  TRY(divide_forward(&params.problem, S::ROWS, S::COLUMNS, S::BLOCKS * call->multiprocessors,
                     call));
  TRY(plan_mainloop<S>(&params, call, &grid));
  TRY(WITH_HALF_TYPE(p.a.q.dtype, launch<attention_forward<T, S>>(call, grid, params)));
  return combine_key_splits(params.problem, call);
}

Status fwd_sm90(const Params &p, const Call *call) {
  const int64_t width = widest_head(p);
  const bool short_tiles = wants_short_tiles(p, FWD);
  // K, V, rows, columns, resident stages, stages, blocks, staging
  if (width <= 16) return launch_shape<16, 16, 64, 64, 4, 4, 4, 2048>(p, call);
  if (width <= 32) return launch_shape<32, 32, 64, 64, 2, 4, 4, 2048>(p, call);
  if (width <= 64 && short_tiles) return launch_shape<64, 64, 64, 64, 2, 4, 2, 2048>(p, call);
  if (width <= 64) return launch_shape<64, 64, 192, 128, 2, 4, 1, 4096>(p, call);
  if (width <= 128 && short_tiles) return launch_shape<128, 128, 64, 64, 2, 2, 2, 2048>(p, call);
  if (width <= 128) return launch_shape<128, 128, 128, 128, 2, 2, 1, 4096>(p, call);
  if (width <= 160) return launch_shape<160, 160, 128, 64, 2, 3, 1, 2048>(p, call);
  if (width <= 192 && p.a.v.shape[3] <= 128)
    return launch_shape<192, 128, 128, 128, 1, 2, 1, 2048>(p, call);
  if (width <= 192) return launch_shape<192, 192, 128, 64, 2, 2, 1, 2048>(p, call);
  return launch_shape<256, 256, 128, 80, 1, 2, 1, 0>(p, call);
}

}  // namespace attention
