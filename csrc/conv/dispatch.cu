// The convolution on CUDA: chooses the kernel by the filter's width and the tensors' strides.
#include "conv/kernels.cuh"

using namespace conv;

static bool is_time_contiguous(const Tensor *t) { return !given(t) || t->stride[1] == 1; }

// The channel-first kernels take whole rows without states.
static bool suits_channel_first(const ConvInputs *in) {
  return is_time_contiguous(&in->x) && !given(&in->initial_state) && !given(&in->cu_seqlens) &&
         !given(&in->seq_idx);
}

static bool has_short_rows(const ConvInputs *in) { return in->x.shape[1] <= MAX_SHORT_ROW; }

Status conv_fwd_cuda(const ConvForward *p, const Call *call) {
  const bool mixed = given(&p->residual) && p->residual.dtype != p->in.x.dtype;
  if (p->in.weight.shape[1] > MAX_FAST_WIDTH || mixed) return any_width_fwd(p, call);
  if (suits_channel_first(&p->in) && !given(&p->residual) && !given(&p->final_state)) {
    if (is_time_contiguous(&p->y))
      return (has_short_rows(&p->in) ? short_rows_fwd : channel_first_fwd)(p, call);
    if (runs_along_time(&p->in.x) && rows_are_vectors(&p->y)) return transposing_fwd(p, call);
  }
  return channel_last_fwd(p, call);
}

Status conv_final_state_cuda(const ConvForward *p, const Call *call) {
  return any_width_fwd(p, call);
}

Status conv_bwd_cuda(const ConvBackward *p, const Call *call) {
  if (p->in.weight.shape[1] > MAX_FAST_WIDTH) return any_width_bwd(p, call);
  if (suits_channel_first(&p->in) && is_time_contiguous(&p->dx) && !given(&p->dresidual) &&
      !given(&p->dfinal))
    return (has_short_rows(&p->in) ? short_rows_bwd : channel_first_bwd)(p, call);
  return channel_last_bwd(p, call);
}
