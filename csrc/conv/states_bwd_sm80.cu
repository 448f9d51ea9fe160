// What states add to the backward pass of a kernel that streams tokens, which leaves out each
// sequence's prefix (see initial_state.cuh) and the gradient of its final state. Their shares of dx
// are added to the stored values, so those few tokens are rounded twice. A thread takes one channel
// of every `parts`-th sequence, and writes one partial sum.
#include "conv/initial_state.cuh"

namespace conv {

constexpr int THREADS = 128;

struct StateBackward {
  ConvBackward conv;
  float *partials;
  int64_t parts;
};

// Hands position t its share of the prefix's gradient, and what it receives through the final
// state.
DEVICE void add_gradient(const ConvBackward *p, const Sequence *s, int64_t t, int64_t d,
                         float share) {
  const Tensor *to = t < 0 ? &p->dinitial : &p->dx;
  if (!given(to)) return;
  const int64_t offset =
      t < 0 ? offset_of(to, s->number, d, p->in.state_length + t) : token_offset(to, s, t, d);
  store_float(to, offset,
              (t < 0 ? 0 : load_float(to, offset)) + share + final_gradient(p, s, t, d));
}

// `sums` holds dweight by tap, then dbias.
template <int W>
DEVICE void backward_ends(const ConvBackward *p, const Sequence *s, int64_t d, float *sums) {
  Prefix<W> prefix;
  load_prefixes<W, 1>(&p->in, s, d, &prefix);
  float shares[2 * (W - 1)] = {};
#pragma unroll
  for (int t = 0; t < W - 1; t++) {
    if (t >= prefix.tokens) break;
    const float dy = load_float(&p->dy, token_offset(&p->dy, s, t, d));
    const float g = p->in.silu ? dy * silu_slope(prefix.pre[t]) : dy;
    sums[W] += g;
#pragma unroll
    for (int k = 0; k < W; k++) {
      if (k < prefix.width) shares[W - 1 + t - k] += prefix.weights[k] * g;
      sums[k] += prefix.inputs[W - 1 + t - k] * g;
    }
  }
  const int64_t slots = p->in.state_length;
  for (int64_t t = -slots; t < 1 - W; t++) add_gradient(p, s, t, d, 0);
#pragma unroll
  for (int t = 1 - W; t < W - 1; t++) {
    if (t >= -slots && t < prefix.tokens) add_gradient(p, s, t, d, shares[W - 1 + t]);
  }
  if (!given(&p->dfinal)) return;
  for (int64_t t = max64(s->length - slots, prefix.tokens); t < s->length; t++)
    add_gradient(p, s, t, d, 0);
}

template <int W>
static __global__ void __launch_bounds__(THREADS)
    states_bwd_kernel(const __grid_constant__ StateBackward params) {
  const ConvBackward *p = &params.conv;
  const int64_t width = p->in.weight.shape[1], channels = p->in.x.shape[2];
  int64_t part = thread_index();
  const int64_t d = split_off(&part, channels);
  if (part >= params.parts) return;
  float sums[W + 1] = {};
  for (int64_t n = part; n < conv_sequence_count(&p->in); n += params.parts) {
    const Sequence s = conv_sequence(&p->in, n);
    backward_ends<W>(p, &s, d, sums);
  }
  if (!params.partials) return;
  float *out = params.partials + part * (width + 1) * channels + d;
#pragma unroll
  for (int k = 0; k <= W; k++) {
    if (k < width || k == W) out[min64(k, width) * channels] = sums[k];
  }
}

Status states_bwd(const ConvBackward *p, const Call *call, int64_t parts, float *partials) {
  const StateBackward params = {*p, partials, parts};
  const Grid grid = {ceil_div(parts * p->in.x.shape[2], THREADS), THREADS};
  return p->in.weight.shape[1] <= 4 ? launch<states_bwd_kernel<4>>(call, grid, params)
                                    : launch<states_bwd_kernel<8>>(call, grid, params);
}

}  // namespace conv
