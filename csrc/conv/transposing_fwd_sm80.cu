// The forward from a channel-first x (see channel_first.cuh) to a channel-last y. A thread takes an
// octet of each channel in one vector of y, and so transposes in its registers. Eight lanes stand
// along time, and a block's other threads across the channels.
#include "conv/channel_first.cuh"

namespace conv {

constexpr int TIME_LANES = 8, TILE_TOKENS = TIME_LANES * OCTET;
constexpr int TILE_VECTORS = 32 * WARPS / TIME_LANES;

struct TransposingParams {
  ConvForward conv;
  unsigned token_tiles, channel_tiles;
};

template <typename T, int W>
static __global__ void __launch_bounds__(32 * WARPS)
    transposing_fwd_kernel(const __grid_constant__ TransposingParams params) {
  constexpr int CHANNELS = VECTOR_LENGTH<T>;
  const ConvForward *p = &params.conv;
  const Tensor *x = &p->in.x;
  const unsigned strip = blockIdx.x / params.token_tiles, lane = threadIdx.x % TIME_LANES;
  const int64_t batch = strip / params.channel_tiles;
  const int64_t first = (int64_t)(blockIdx.x % params.token_tiles) * TILE_TOKENS;
  const int64_t vector =
      (int64_t)(strip % params.channel_tiles) * TILE_VECTORS + threadIdx.x / TIME_LANES;
  const int64_t channel = min64(vector * CHANNELS, x->shape[2] - CHANNELS);
  const int t = lane * OCTET, end = (int)min64(x->shape[1] - first, TILE_TOKENS);
  const auto row = [&](int c) {
    return Row<T>{(T *)x->data + offset_of(x, batch, first, channel + c), 1, first ? -OCTET : 0,
                  end};
  };
  Octet<T> inputs[CHANNELS];
#pragma unroll
  for (int c = 0; c < CHANNELS; c++) inputs[c] = load_octet(row(c), t);
  // Each of the eight lanes fetches one channel's filter, and its tokens before the tile.
  const Octet<T> before = load_octet(row(lane % CHANNELS), -OCTET);
  const RowFilter<W> own = open_row_filter<W>(&p->in, channel + lane % CHANNELS);
  float halo[OCTET];
  load_vectors<OCTET>((const T *)&before, halo);

  float y[OCTET][CHANNELS];
#pragma unroll
  for (int c = 0; c < CHANNELS; c++) {
    const auto of_channel = [&](float value) {
      return __shfl_sync(ALL_LANES, value, lane_index() - lane + c);
    };
    RowFilter<W> filter = {{}, of_channel(own.bias), own.width};
#pragma unroll
    for (int k = 0; k < W; k++) filter.weights[k] = of_channel(own.weights[k]);
    float tokens[W - 1 + OCTET], pre[OCTET];
    load_vectors<OCTET>((const T *)&inputs[c], tokens + W - 1);
#pragma unroll
    for (int i = 0; i < W - 1; i++) {
      const float outside = of_channel(halo[OCTET - (W - 1) + i]);
      const float inside = __shfl_up_sync(ALL_LANES, tokens[OCTET + i], 1);
      tokens[i] = lane == 0 ? outside : inside;
    }
    filter_tokens(&filter, tokens, pre);
    activate_octet(&p->in, pre);
#pragma unroll
    for (int i = 0; i < OCTET; i++) y[i][c] = pre[i];
  }
  if (channel != vector * CHANNELS) return;
  T *to = (T *)p->y.data + offset_of(&p->y, batch, first + t, channel);
#pragma unroll
  for (int i = 0; i < OCTET; i++, to += p->y.stride[1]) {
    if (t + i < end) store_vectors<CHANNELS>(to, y[i]);
  }
}

Status transposing_fwd(const ConvForward *p, const Call *call) {
  const int64_t *shape = p->y.shape, tokens = ceil_div(shape[1], TILE_TOKENS);
  const int64_t channels = ceil_div(shape[2] * dtype_size(p->y.dtype), 16 * TILE_VECTORS);
  const TransposingParams params = {*p, (unsigned)tokens, (unsigned)channels};
  const Grid grid = {shape[0] * channels * tokens, 32 * WARPS};
  return WITH_FILTER(p->in, launch<transposing_fwd_kernel<T, W>>(call, grid, params));
}

}  // namespace conv
