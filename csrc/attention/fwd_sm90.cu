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

template <typename S>
DEVICE void await_values(Shared<S> &shared, unsigned step) {
  if (!S::JOINT) await(shared.second_pipeline, step);
}

template <typename S>
DEVICE void release_values(Shared<S> &shared, unsigned step) {
  S::JOINT ? release(shared.step_pipeline, step) : release_operand(shared.second_pipeline, step);
}

// Starts the load of the warp's bias for a step.
template <typename S>
DEVICE void load_bias(const HopperParams &params, Shared<S> &shared, const WorkTile &tile,
                      const Step &step, Consumer *c) {
  const Params &p = problem_of<S>(params);
  const int64_t *stride = p.a.mask.stride;
  const int batch = stride[0] ? tile.s.batch : 0, head = stride[1] ? tile.head : 0;
  const int token = stride[2] ? tile.row + divide(16 * c->warp, p.pack) : 0;
  const uint32_t full = shared_address(&shared.bias_barriers[c->warp]);
  fence_async_proxy();
  publish(full, 2 * CELL * S::COLUMNS, false);
#pragma unroll 1
  for (int column = 0; column < S::COLUMNS; column += bias_panel(p, S::COLUMNS)) {
    const uint32_t to = shared_address(shared.staging[c->warp]) + 2 * CELL * column;
    const int key = cell_start(step, column / CELL) & -CELL;  // padding may start anywhere
    if (elect_one()) tma_load(to, &params.bias, full, batch, head, token, key);
  }
  c->biases++;
}

// make_logits, around which a staged bias is awaited and the next step's is asked for.
template <typename T, typename S>
DEVICE void make_fwd_logits(const HopperParams &params, Shared<S> &shared, ScoreTile at,
                            Consumer *c, float (&s)[S::COLUMNS / 2], const float4 *terms) {
  const Params &p = problem_of<S>(params);
  const bool staged = is_staged(p, at);
  if (staged) {
    if (c->biases % 2 == 0) load_bias(params, shared, at.tile, at.step, c);
    mbarrier_wait(shared_address(&shared.bias_barriers[c->warp]), c->biases++ / 2 % 2);
  }
  make_logits<T, FWD>(p, at, s, nullptr, terms);
  if (!staged || (at.step.flags & LAST_STEP)) return;
  await(shared.step_pipeline, c->steps + 1);
  const Step next = read_step(shared.steps[(c->steps + 1) % S::STAGES]);
  if (next.flags & SOME_BIASED) load_bias(params, shared, at.tile, next, c);
}

template <typename T, typename S>
DEVICE void forward_tile(const HopperParams &params, Shared<S> &shared, const WorkTile &tile,
                         Consumer *c) {
  const Params &p = problem_of<S>(params);
  float out[S::V / 2] = {};
  Operand<T, S::COLUMNS> weights = {};
  OnlineSoftmax softmax = begin_softmax();
  if (c->tiles == 0 && c->warp / 4 == S::ROWS / 64 - 1) pass_turn<S>(c->warp);
  constexpr bool EARLY_SINKS =
      S::ROWS == 64 && S::BLOCKS == 2;  // short tiles, with spare registers
  uint32_t sinks[2] = {};
  await(shared.resident_pipeline, c->tiles);

  const unsigned first_step = c->steps;
  for (bool steady = false;; c->steps++) {
    const bool first = c->steps == first_step;
    float s[S::COLUMNS / 2];
    await(shared.step_pipeline, c->steps);
    float4 terms[S::COLUMNS / 8];
    if (RARELY(params.gathers_bias)) {  // now, while `s` takes no registers
      const Step step = read_step(shared.steps[c->steps % S::STAGES]);
      if (step.flags & SOME_BIASED)
        gather_bias<FWD>(p, score_tile(shared, tile, step, c->warp), terms);
    }
    await_turn<S>(c->warp);
    hold_registers(out);
    wgmma_fence();
    start_scores<T, 0>(s, shared, *c);
    const Step step = read_step(shared.steps[c->steps % S::STAGES]);
    if (RARELY(first)) {
      wgmma_commit();
      if (EARLY_SINKS && given(&p.a.sinks))
        sinks[0] = load_sink(p, tile, c->warp, 0), sinks[1] = load_sink(p, tile, c->warp, 1);
    } else {
      await_values(shared, c->steps - 1);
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
    if (!S::JOINT) release(shared.step_pipeline, c->steps);
    float scale = p.scale;
    if (step.flags & SPECIAL) {
      if (RARELY(!is_plain(p, step)))
        make_fwd_logits<T>(params, shared, at, c, s, terms), scale = 1;
      hide(s, step, visible, -INFINITY);
    }

    // The keys at a window's edge are a query's neighbours, and often its largest.
    const bool tries = steady && !(step.flags & EDGE);
    if (tries) {
      wgmma_wait<0>();
      hold_registers(out);
      release_values(shared, c->steps - 1);
    }
    if (!tries || !try_same_max(&softmax, s, scale, &weights)) {
      weigh_scores<T>(p, at, scale, &softmax, s);
      steady = is_steady(softmax) && !given(&p.a.seed);
      hold_registers(s);
      wgmma_wait<0>();
      hold_registers(out);
      if (!first && !tries) release_values(shared, c->steps - 1);
      round_fragment(&weights, s);
      scale_rows(out, softmax.rescale);
    }
    if (step.flags & LAST_STEP) break;
  }

  leave_resident(shared, *c);
  await_values(shared, c->steps);
  hold_registers(out);
  wgmma_fence();
  start_gemm_nn(out, weights, streamed_tile<1>(shared, c->steps));
  wgmma_commit();
  float factors[2];
  finish_rows(p, tile, c->warp, softmax, true, factors, EARLY_SINKS ? sinks : nullptr);
  wgmma_wait<0>();
  hold_registers(out);
  release_values(shared, c->steps++);
  scale_rows(out, factors);
  store_output<T, FWD, S::V>(p, tile, c->warp, 1, 0, out, output_staging(shared, *c));
}

template <typename T, typename S>
static __global__ void __launch_bounds__(S::THREADS, S::BLOCKS)
    attention_forward(const __grid_constant__ HopperParams params) {
  run_pipeline<S>(params, [&](Shared<S> &shared, const WorkTile &tile, Consumer *consumer) {
    forward_tile<T>(params, shared, tile, consumer);
  });
}

template <typename S>
static Status launch_divided(const Params &p, const Call *call) {
  HopperParams params = {{}, {}, {}, p};
  Grid grid;
  TRY(plan_mainloop<S>(&params, call, &grid));
  TRY(WITH_HALF_TYPE(p.a.q.dtype, launch<attention_forward<T, S>>(call, grid, params)));
  return combine_key_splits(p, call);
}

template <int... SHAPE>
static Status launch_shape(Params p, const Call *call) {
  using S = Shape<FWD, SHAPE...>;
  TRY(divide_forward(&p, S::ROWS, S::COLUMNS, S::BLOCKS * call->multiprocessors, call));
  if constexpr (S::K == 32) {
    using Narrow = Shape<FWD, 16, 16, S::ROWS, S::COLUMNS, 4, 4, S::BLOCKS, 2048>;
    if (is_basic(p))
      return (widest_head(p) <= 16 ? launch_divided<Basic<Narrow>>
                                   : launch_divided<Basic<S>>)(p, call);
  }
  if constexpr (S::K <= 128 && S::COLUMNS == 128) {
    if (given(&p.a.page_table) && p.a.k.shape[1] % S::COLUMNS != 0)
      return launch_divided<Paged<S>>(p, call);
  }
  return launch_divided<S>(p, call);
}

Status fwd_sm90(const Params &p, const Call *call) {
  const int64_t width = widest_head(p);
  const bool short_tiles = wants_short_tiles(p, FWD);
  // K, V, rows, columns, resident stages, stages, blocks, staging
  if (width <= 32) return launch_shape<32, 32, 64, 64, 2, 4, 4, 2048>(p, call);
  if (width <= 64 && short_tiles) return launch_shape<64, 64, 64, 64, 2, 4, 2, 2048>(p, call);
  if (width <= 64) return launch_shape<64, 64, 192, 128, 2, 4, 1, 4096>(p, call);
  if (width <= 128 && short_tiles) return launch_shape<128, 128, 64, 64, 2, 2, 2, 2048>(p, call);
  if (width <= 128) return launch_shape<128, 128, 128, 128, 2, 2, 1, 4096>(p, call);
  if (width <= 160) return launch_shape<160, 160, 128, 64, 2, 3, 1, 2048>(p, call);
  if (width <= 192 && p.a.v.shape[3] <= 128 && !is_likely_biased(p))
    return launch_shape<192, 128, 128, 128, 1, 2, 1, 2048>(p, call);
  if (width <= 192) return launch_shape<192, 192, 128, 64, 2, 2, 1, 2048>(p, call);
  if (is_likely_biased(p)) return launch_shape<256, 256, 128, 64, 1, 2, 1, 2048>(p, call);
  return launch_shape<256, 256, 128, 80, 1, 2, 1, 0>(p, call);
}

}  // namespace attention
