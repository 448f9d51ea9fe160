// The forward pass for any width and dtypes. A thread takes eight tokens of one channel (see
// any_width.cuh). Further blocks of the same launch write the final states.
#include "conv/any_width.cuh"

namespace conv {

struct AnyWidthForward {
  ConvForward conv;
  int64_t octet_blocks;
};

static __global__ void __launch_bounds__(THREADS, 3)
    any_width_fwd_kernel(const __grid_constant__ AnyWidthForward params) {
  const ConvForward *p = &params.conv;
  if (blockIdx.x >= params.octet_blocks) {
    int64_t n = thread_index(params.octet_blocks);
    const int64_t d = split_off(&n, p->in.x.shape[2]);
    if (n >= conv_sequence_count(&p->in)) return;
    const Sequence s = conv_sequence(&p->in, n);
    return write_final_state(p, &s, d);
  }
  const ChannelOctet w = locate_octet(&p->in.x, thread_index());
  if (w.rows == 0) return;
  float pre[OCTET];
  const uint32_t live = filter_octet(&p->in, &w, pre);
#pragma unroll
  for (int i = 0; i < OCTET; i++) {
    if (live >> i & 1) {
      write_output(p, w.batch, w.row + i, w.d, pre[i]);
    } else if (i < w.rows) {
      store_float(&p->y, octet_offset(&p->y, &w, i), 0);
    }
  }
}

Status any_width_fwd(const ConvForward *p, const Call *call) {
  const AnyWidthForward params = {*p, ceil_div(octet_count(&p->y), THREADS)};
  const int64_t states = p->final_state.shape[0] * p->final_state.shape[1];
  return launch<any_width_fwd_kernel>(
      call, {params.octet_blocks + ceil_div(states, THREADS), THREADS}, params);
}

}  // namespace conv
