// The forward pass on Hopper, for head sizes up to 256.
//
// A warpgroup starts S for one step together with P v for the step before, and runs the softmax
// under the latter. Small heads are bound by the softmax's latencies, not by the products, so they
// take small tiles and put four warpgroups on a multiprocessor.
#include "attention/mainloop_sm90.cuh"

namespace attention {

template <typename T, typename S>
DEVICE void forward_tile(const Params &p, Shared<S> &shared, const WorkTile &tile, Consumer *c) {
  float s[S::COLUMNS / 2], out[S::WIDTH / 2];
  Operand<T, S::COLUMNS> weights;
  OnlineSoftmax softmax = begin_softmax();

  await(shared.step_pipeline, c->steps);
  wgmma_fence();
  start_products<T>(s, shared, *c, 0);
  wgmma_commit();
  Step step = read_step(shared.steps[c->steps % S::STAGES]);
  const ScoreTile at = {tile, step, c->warp};
  Visible visible = find_visible<FWD, S::COLUMNS>(p, at);
  wgmma_wait<0>();
  hold_registers(s);
  release(shared.step_pipeline, c->steps);
  update_max<T>(p, at, visible, &softmax, s);
  exponentiate(&softmax, s);
  round_fragment(&weights, s);
  clear_fragment(out);

  while (!(step.flags & LAST_STEP)) {
    const unsigned previous = c->steps++;
    await(shared.step_pipeline, c->steps);
    hold_registers(out);
    wgmma_fence();
    start_products<T>(s, shared, *c, 0);
    wgmma_commit();
    await(shared.second_pipeline, previous);
    start_gemm_nn(out, weights, streamed_tile(shared, previous, 1));
    wgmma_commit();
    step = read_step(shared.steps[c->steps % S::STAGES]);
    visible = find_visible<FWD, S::COLUMNS>(p, at);
    wgmma_wait<1>();
    hold_registers(s);
    release(shared.step_pipeline, c->steps);
    update_max<T>(p, at, visible, &softmax, s);
    exponentiate(&softmax, s);
    hold_registers(s);

    wgmma_wait<0>();
    hold_registers(out);
    release_second(shared, previous);
    round_fragment(&weights, s);
    if (S::WIDTH < 128 ||
        __any_sync(ALL_LANES, softmax.rescale[0] != 1 || softmax.rescale[1] != 1)) {
      scale_rows(out, softmax.rescale);
    }
  }

  await(shared.second_pipeline, c->steps);
  hold_registers(out);
  wgmma_fence();
  start_gemm_nn(out, weights, streamed_tile(shared, c->steps, 1));
  wgmma_commit();
  float factors[2];
  finish_rows(p, tile, c->warp, softmax, true, factors);
  wgmma_wait<0>();
  hold_registers(out);
  release_second(shared, c->steps++);
  scale_rows(out, factors);
  store_output<T, FWD, S::WIDTH>(p, tile, c->warp, 1, 0, out,
                                 resident_rows(shared, *c, 0, c->warp));
}

template <typename T, typename S>
static __global__ void __launch_bounds__(S::THREADS, S::BLOCKS)
    attention_forward(const __grid_constant__ HopperParams params) {
  run_pipeline<S>(params, [&](Shared<S> &shared, const WorkTile &tile, Consumer *consumer) {
    forward_tile<T>(params.problem, shared, tile, consumer);
  });
}

template <int WIDTH, int ROWS, int COLUMNS, int TILE_STAGES, int STAGES, int BLOCKS>
static Status launch_shape(const Params &p, const Call *call) {
  using S = Shape<FWD, WIDTH, ROWS, COLUMNS, TILE_STAGES, STAGES, BLOCKS>;
  return WITH_HALF_TYPE(p.a.q.dtype, launch_resident<attention_forward<T, S>, S>(p, call));
}

Status fwd_sm90(const Params &p, const Call *call) {
  const int64_t width = widest_head(p);
  const bool short_tiles = wants_short_tiles(p);
  if (width <= 16) return launch_shape<16, 64, 64, 4, 4, 4>(p, call);
  if (width <= 32) return launch_shape<32, 64, 64, 2, 4, 4>(p, call);
  if (width <= 64 && short_tiles) return launch_shape<64, 64, 64, 2, 4, 2>(p, call);
  if (width <= 64) return launch_shape<64, 128, 128, 4, 4, 1>(p, call);
  if (width <= 128 && short_tiles) return launch_shape<128, 64, 64, 2, 2, 2>(p, call);
  if (width <= 128) return launch_shape<128, 128, 128, 3, 2, 1>(p, call);
  if (width <= 160) return launch_shape<160, 128, 64, 2, 3, 1>(p, call);
  if (width <= 192) return launch_shape<192, 128, 64, 2, 2, 1>(p, call);
  return launch_shape<256, 128, 64, 1, 2, 1>(p, call);
}

}  // namespace attention
