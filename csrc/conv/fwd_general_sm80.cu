// The forward pass for any width and dtypes, with a thread for each element of y. Further blocks of
// the same launch write the final states.
#include "conv/general.cuh"

constexpr int THREADS = 256;

struct GeneralForward {
  ConvForward conv;
  int64_t elements, element_blocks;
};

static __global__ void __launch_bounds__(THREADS)
    conv_fwd_general(const __grid_constant__ GeneralForward params) {
  const ConvForward *p = &params.conv;
  if (blockIdx.x >= params.element_blocks)
    return write_sequence_ends(p, 0, thread_index(params.element_blocks));
  if (thread_index() >= params.elements) return;
  const Element e = locate_element(&p->in, thread_index());
  store_float(&p->y, token_offset(&p->y, &e.sequence, e.t, e.d),
              e.live ? output_at(p, &e.sequence, e.t, e.d) : 0);
}

Status conv_fwd_general_sm80(const ConvForward *p, const Call *call) {
  const int64_t elements = element_count(&p->y);
  const GeneralForward params = {*p, elements, ceil_div(elements, THREADS)};
  const int64_t blocks = params.element_blocks + ceil_div(sequence_end_count(p, 0), THREADS);
  return launch<conv_fwd_general>(call, {blocks, THREADS}, params);
}
