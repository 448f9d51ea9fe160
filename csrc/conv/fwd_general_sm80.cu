// The forward pass for any width and dtypes. A thread takes eight tokens of one channel (see
// wide.cuh). Further blocks of the same launch write the final states.
#include "conv/wide.cuh"

struct GeneralForward {
  ConvForward conv;
  int64_t window_blocks;
};

static __global__ void __launch_bounds__(THREADS, 3)
    conv_fwd_general(const __grid_constant__ GeneralForward params) {
  const ConvForward *p = &params.conv;
  if (blockIdx.x >= params.window_blocks) {
    int64_t n = thread_index(params.window_blocks);
    const int64_t d = split_off(&n, p->in.x.shape[2]);
    if (n >= conv_sequence_count(&p->in)) return;
    const Sequence s = conv_sequence(&p->in, n);
    return write_final_state(p, &s, d);
  }
  const Window w = locate_window(&p->in.x, thread_index());
  if (w.rows == 0) return;
  float pre[WINDOW];
  const uint32_t live = filter_window(&p->in, &w, pre);
#pragma unroll
  for (int i = 0; i < WINDOW; i++) {
    if (live >> i & 1) {
      write_output(p, w.batch, w.row + i, w.d, pre[i]);
    } else if (i < w.rows) {
      store_float(&p->y, window_offset(&p->y, &w, i), 0);
    }
  }
}

Status conv_fwd_general_sm80(const ConvForward *p, const Call *call) {
  const GeneralForward params = {*p, ceil_div(window_count(&p->y), THREADS)};
  const int64_t states = p->final_state.shape[0] * p->final_state.shape[1];
  return launch<conv_fwd_general>(call, {params.window_blocks + ceil_div(states, THREADS), THREADS},
                                  params);
}
