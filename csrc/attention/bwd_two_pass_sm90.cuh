// The backward on Hopper as separate passes for dq and for dk and dv, for head sizes up to 256.
// They repeat S and dP, and in return need no atomics and no fp32 copy of a gradient.
//
// A warpgroup starts S and dP, takes the exponentials under the latter, and then adds to its
// outputs. While it computes, the other warpgroup has the tensor cores.
#pragma once

#include "attention/mainloop_sm90.cuh"

namespace attention {

template <typename T, typename S>
DEVICE void backward_tile(const Params &p, Shared<S> &shared, const WorkTile &tile, Consumer *c) {
  constexpr Pass PASS = S::PASS;
  Statistics stats = begin_statistics<PASS>(p, tile, c->warp);
  float first[S::K / 2] = {}, second[S::V / 2] = {};  // the outputs
  const auto hold_outputs = [&] {
    if (S::NEEDS_DP) hold_registers(first);
    if (S::NEEDS_P) hold_registers(second);
  };

  await(shared.resident_pipeline, c->tiles);
  for (bool last = false; !last; c->steps++) {
    await(shared.step_pipeline, c->steps);
    const Step step = read_step(shared.steps[c->steps % S::STAGES]);
    await(shared.second_pipeline, c->steps);
    last = step.flags & LAST_STEP;
    if (step.flags & LIVE << c->warp / 4) {
      float s[S::COLUMNS / 2], dp[S::COLUMNS / 2];
      wgmma_fence();
      start_scores<T, 0>(s, shared, *c);
      if (S::NEEDS_DP) start_scores<T, 1>(dp, shared, *c);
      stats.columns = shared.statistics[c->steps % S::STAGES];
      differentiate_scores<T, S>(p, score_tile(shared, tile, step, c->warp), stats, s, dp);

      Operand<T, S::COLUMNS> ds, weights;
      if (S::NEEDS_DP) round_fragment(&ds, dp);
      round_fragment(&weights, s);
      hold_outputs();
      wgmma_fence();
      if (S::NEEDS_DP) start_gemm_nn(first, ds, streamed_tile<0>(shared, c->steps));
      if (S::NEEDS_P) start_gemm_nn(second, weights, streamed_tile<1>(shared, c->steps));
      wgmma_commit();
      if (!S::NEEDS_P) release_operand(shared.second_pipeline, c->steps);
      wgmma_wait<0>();
      hold_outputs();
    } else if (!S::NEEDS_P) {
      release_operand(shared.second_pipeline, c->steps);
    }
    release(shared.step_pipeline, c->steps);
    if (S::NEEDS_P) release_operand(shared.second_pipeline, c->steps);
  }

  leave_resident(shared, *c);
  if constexpr (S::NEEDS_DP) {
    finish_output(p, 0, first);
    store_output<T, PASS, S::K>(p, tile, c->warp, 0, 0, first, output_staging(shared, *c));
  }
  if constexpr (S::NEEDS_P) {
    finish_output(p, 1, second);
    store_output<T, PASS, S::V>(p, tile, c->warp, 1, 0, second, output_staging(shared, *c));
  }
}

template <typename T, typename S>
static __global__ void __launch_bounds__(S::THREADS, S::BLOCKS)
    two_pass_backward(const __grid_constant__ HopperParams params) {
  run_pipeline<S>(params, [&](Shared<S> &shared, const WorkTile &tile, Consumer *consumer) {
    backward_tile<T>(params.problem, shared, tile, consumer);
  });
}

template <Pass PASS, int... SHAPE>
static Status launch_pass(const Params &p, const Call *call) {
  using S = Shape<PASS, SHAPE...>;
  HopperParams params = {{}, {}, {}, p};
  Grid grid;
  TRY(plan_mainloop<S>(&params, call, &grid));
  return WITH_HALF_TYPE(p.a.q.dtype, launch<two_pass_backward<T, S>>(call, grid, params));
}

}  // namespace attention
