// The two gradient passes on Hopper, for head sizes up to 160.
//
// A warpgroup starts S and dP, takes the exponentials under the latter, and then adds to its
// outputs. While it computes, the other warpgroup has the tensor cores.
#include "attention/mainloop_sm90.cuh"

namespace attention {

template <typename T, typename S>
DEVICE void backward_tile(const Params &p, Shared<S> &shared, const WorkTile &tile, Consumer *c) {
  constexpr Pass PASS = S::PASS;
  Statistics stats = begin_statistics<PASS>(p, tile, c->warp);
  float out[2][S::WIDTH / 2] = {};

  for (bool last = false; !last; c->steps++) {
    await(shared.step_pipeline, c->steps);
    const Step step = read_step(shared.steps[c->steps % S::STAGES]);
    await(shared.second_pipeline, c->steps);
    last = step.flags & LAST_STEP;
    if (step.flags & FIRST_HALF_LIVE << c->warp / 4) {
      float s[S::COLUMNS / 2], dp[S::COLUMNS / 2];
      wgmma_fence();
      start_products<T>(s, shared, *c, 0);
      wgmma_commit();
      start_products<T>(dp, shared, *c, 1);
      wgmma_commit();
      const ScoreTile at = {tile, step, c->warp};
      const Visible visible = find_visible<PASS, S::COLUMNS>(p, at);
      stats.columns = shared.statistics[c->steps % S::STAGES];
      wgmma_wait<1>();
      hold_registers(s);
      begin_gradient<PASS>(p, at, visible, &stats, s);
      wgmma_wait<0>();
      hold_registers(dp);
      finish_gradient<T, PASS>(p, at, visible, stats, s, dp);

      Operand<T, S::COLUMNS> weights[2];
      round_fragment(&weights[0], dp);
      round_fragment(&weights[1], s);
      hold_registers(out[0]);
      if (KEYS_RESIDENT) hold_registers(out[1]);
      wgmma_fence();
      start_gemm_nn(out[0], weights[0], streamed_tile(shared, c->steps, 0));
      if (KEYS_RESIDENT) start_gemm_nn(out[1], weights[1], streamed_tile(shared, c->steps, 1));
      wgmma_commit();
      wgmma_wait<0>();
      hold_registers(out[0]);
      if (KEYS_RESIDENT) hold_registers(out[1]);
    }
    release(shared.step_pipeline, c->steps);
    release_second(shared, c->steps);
  }

  const float factors[2] = {p.scale, p.scale};
  scale_rows(out[0], factors);
#pragma unroll
  for (int output = 0; output < 2; output++) {
    store_output<T, PASS, S::WIDTH>(p, tile, c->warp, output, 0, out[output],
                                    resident_rows(shared, *c, output, c->warp));
  }
}

template <typename T, typename S>
static __global__ void __launch_bounds__(S::THREADS, S::BLOCKS)
    two_pass_backward(const __grid_constant__ HopperParams params) {
  run_pipeline<S>(params, [&](Shared<S> &shared, const WorkTile &tile, Consumer *consumer) {
    backward_tile<T>(params.problem, shared, tile, consumer);
  });
}

template <Pass PASS, int WIDTH, int ROWS, int COLUMNS, int TILE_STAGES, int STAGES, int BLOCKS>
static Status launch_shape(const Params &p, const Call *call) {
  using S = Shape<PASS, WIDTH, ROWS, COLUMNS, TILE_STAGES, STAGES, BLOCKS>;
  return WITH_HALF_TYPE(p.a.q.dtype, launch_resident<two_pass_backward<T, S>, S>(p, call));
}

template <Pass PASS>
static Status launch_backward(const Params &p, const Call *call) {
  const int64_t width = widest_head(p);
  const bool short_tiles = wants_short_tiles(p);
  if (width <= 16) return launch_shape<PASS, 16, 64, 64, 4, 4, 3>(p, call);
  if (width <= 32) return launch_shape<PASS, 32, 64, 64, 2, 4, 3>(p, call);
  if (width <= 64 && short_tiles) return launch_shape<PASS, 64, 64, 64, 2, 4, 2>(p, call);
  if (width <= 64) return launch_shape<PASS, 64, 128, 64, 4, 4, 1>(p, call);
  if (width <= 128 && short_tiles) return launch_shape<PASS, 128, 64, 64, 1, 2, 2>(p, call);
  if (width <= 128) return launch_shape<PASS, 128, 128, 64, 2, 3, 1>(p, call);
  return launch_shape < PASS, 160, 128, KEYS_RESIDENT ? 32 : 64, 1, KEYS_RESIDENT ? 6 : 3,
         1 > (p, call);
}

Status bwd_two_pass_sm90(const Params &p, Pass pass, const Call *call) {
  return pass == BWD_DQ ? launch_backward<BWD_DQ>(p, call) : launch_backward<BWD_DKDV>(p, call);
}

}  // namespace attention
