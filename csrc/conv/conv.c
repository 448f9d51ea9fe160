// The convolution's checks, and the choice of kernel.
#include "conv/conv.h"

#include "conv/checks.h"

static Status check_sequences(const ConvInputs *in, const Call *call) {
  TRY(check_dtype(&in->x, FLOAT_DTYPES));
  TRY(CHECK_SHAPE(&in->x, "[B, T, D]", ANY_SIZE, ANY_SIZE, ANY_SIZE));
  return check_offsets(call, &in->cu_seqlens, in->x.shape[0], in->x.shape[1]);
}

static Status check_state(const Tensor *state, const ConvInputs *in) {
  TRY(check_dtype(state, FLOAT_DTYPES));
  const char *axes = in->state_length < in->weight.shape[1] ? "[N, D, W - 1]" : "[N, D, W]";
  TRY(CHECK_SHAPE(state, axes, conv_sequence_count(in), in->x.shape[2], in->state_length));
  REQUIRE(!given(state) || !given(&in->seq_idx), "%s cannot be combined with seq_idx", state->name);
  return OK;
}

static Status check_inputs(const ConvInputs *in, const Call *call) {
  TRY(check_sequences(in, call));
  TRY(check_filter(&in->weight, &in->bias, in->x.shape[2], in->state_length));
  TRY(check_dtype(&in->seq_idx, INDEX_DTYPES));
  TRY(CHECK_SHAPE(&in->seq_idx, "[B, T]", in->x.shape[0], in->x.shape[1]));
  REQUIRE(!given(&in->seq_idx) || !given(&in->cu_seqlens),
          "seq_idx cannot be combined with cu_seqlens");
  return check_state(&in->initial_state, in);
}

static bool runs_along_time(const Tensor *t) { return !given(t) || t->stride[1] == 1; }

// The kernels for time-contiguous tensors take whole rows without states.
static bool suits_rows(const ConvInputs *in, const Tensor *output) {
  return runs_along_time(&in->x) && runs_along_time(output) && !given(&in->initial_state) &&
         !given(&in->cu_seqlens) && !given(&in->seq_idx);
}

Status conv_forward(ConvForward *p, const Call *call) {
  const ConvInputs *in = &p->in;
  TRY(check_inputs(in, call));
  TRY(check_residual(&p->residual, &in->x));
  TRY(check_output(&p->y, &in->x));
  TRY(check_state(&p->final_state, in));
  TRY(check_writable(&p->final_state));
  if (call->path == PATH_CPU) return conv_fwd_cpu(p);
  const bool mixed = given(&p->residual) && p->residual.dtype != in->x.dtype;
  if (in->weight.shape[1] > CONV_FAST_WIDTH || mixed)
    return ON_CUDA(conv_fwd_general_sm80(p, call));
  if (suits_rows(in, &p->y) && !given(&p->residual) && !given(&p->final_state))
    return ON_CUDA(conv_fwd_rows_sm80(p, call));
  return ON_CUDA(conv_fwd_strips_sm80(p, call));
}

Status conv_final_state(ConvForward *p, const Call *call) {
  TRY(check_sequences(&p->in, call));
  p->in.state_length = p->final_state.shape[2];
  TRY(check_state(&p->final_state, &p->in));
  TRY(check_writable(&p->final_state));
  return call->path == PATH_CPU ? conv_final_state_cpu(p) : ON_CUDA(conv_fwd_general_sm80(p, call));
}

Status conv_backward(ConvBackward *p, const Call *call) {
  const ConvInputs *in = &p->in;
  TRY(check_inputs(in, call));
  TRY(check_like(&p->dy, &in->x));
  TRY(check_state(&p->dfinal, in));
  TRY(check_output(&p->dx, &in->x));
  TRY(check_output(&p->dweight, &in->weight));
  TRY(check_output(&p->dbias, &in->bias));
  TRY(check_output(&p->dinitial, &in->initial_state));
  TRY(check_output(&p->dresidual, &in->x));
  if (call->path == PATH_CPU) return conv_bwd_cpu(p);
  if (in->weight.shape[1] > CONV_FAST_WIDTH) return ON_CUDA(conv_bwd_general_sm80(p, call));
  if (suits_rows(in, &p->dx) && !given(&p->dresidual) && !given(&p->dfinal))
    return ON_CUDA(conv_bwd_rows_sm80(p, call));
  return ON_CUDA(conv_bwd_strips_sm80(p, call));
}

typedef struct {
  const ConvSplit *split;
  const Call *call;
} SplitContext;

static Status inspect_lengths(const Tensor *lengths, const void *context) {
  const SplitContext *c = context;
  int64_t tokens = 0;
  for (int64_t r = 0; r < lengths->shape[0]; r++)
    tokens += load_index(lengths, r * lengths->stride[0]);
  return check_offsets(c->call, &c->split->cu_seqlens, c->split->batch, tokens);
}

Status conv_check_split(ConvSplit *p, const Call *call) {
  TRY(check_dtype(&p->lengths, INDEX_DTYPES));
  TRY(CHECK_SHAPE(&p->lengths, "[ranks]", ANY_SIZE));
  TRY(check_offsets(call, &p->cu_seqlens, p->batch, INT64_MAX));
  return check_values(call, &p->lengths, inspect_lengths, &(SplitContext){p, call});
}
