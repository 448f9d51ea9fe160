// The checks of the convolution and of its decoding step.
#include "conv/conv.h"

#include <inttypes.h>
#include <stdlib.h>

#include "core/check.h"

static Status check_filter(const Tensor *weight, const Tensor *bias, int64_t channels,
                           int64_t state_length) {
  TRY(check_dtype(weight, FLOAT_DTYPES));
  TRY(CHECK_SHAPE(weight, "[D, W]", channels, ANY_SIZE));
  const int64_t width = weight->shape[1];
  REQUIRE(width >= 1, "weight must have a width W of at least 1, got 0");
  REQUIRE(state_length >= width - 1,
          "state must hold at least W - 1 = %" PRId64 " tokens, got %" PRId64, width - 1,
          state_length);
  TRY(check_dtype(bias, FLOAT_DTYPES));
  return CHECK_SHAPE(bias, "[D]", channels);
}

static Status check_residual(const Tensor *residual, const Tensor *x) {
  TRY(check_dtype(residual, FLOAT_DTYPES));
  return check_shape(residual, "x.shape", x->ndim, x->shape);
}

static Status check_output(const Tensor *output, const Tensor *model) {
  TRY(check_like(output, model));
  return check_writable(output);
}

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

Status conv_forward(ConvForward *p, const Call *call) {
  const ConvInputs *in = &p->in;
  TRY(check_inputs(in, call));
  TRY(check_residual(&p->residual, &in->x));
  TRY(check_output(&p->y, &in->x));
  TRY(check_state(&p->final_state, in));
  TRY(check_writable(&p->final_state));
  return call->path == PATH_CPU ? conv_fwd_cpu(p) : ON_CUDA(conv_fwd_cuda(p, call));
}

Status conv_final_state(ConvForward *p, const Call *call) {
  TRY(check_sequences(&p->in, call));
  p->in.state_length = p->final_state.shape[2];
  TRY(check_state(&p->final_state, &p->in));
  TRY(check_writable(&p->final_state));
  return call->path == PATH_CPU ? conv_final_state_cpu(p) : ON_CUDA(conv_final_state_cuda(p, call));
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
  return call->path == PATH_CPU ? conv_bwd_cpu(p) : ON_CUDA(conv_bwd_cuda(p, call));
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

static Status inspect_positions(const Tensor *positions, const void *context) {
  (void)context;
  for (int64_t n = 0; n < positions->shape[0]; n++) {
    const int64_t position = load_index(positions, n * positions->stride[0]);
    REQUIRE(position >= 0, "positions must not be negative, got %" PRId64, position);
  }
  return OK;
}

static Status mark_rows(const Tensor *indices, int64_t pool, bool *taken) {
  for (int64_t n = 0; n < indices->shape[0]; n++) {
    const int64_t row = load_index(indices, n * indices->stride[0]);
    if (row < 0) continue;
    REQUIRE(row < pool, "state_indices must be below the state's %" PRId64 " rows, got %" PRId64,
            pool, row);
    REQUIRE(!taken[row], "state_indices must not repeat a row, got %" PRId64 " twice", row);
    taken[row] = true;
  }
  return OK;
}

static Status inspect_state_indices(const Tensor *indices, const void *context) {
  const int64_t pool = *(const int64_t *)context;
  bool *taken = calloc((size_t)pool + 1, sizeof *taken);
  if (!taken) return fail(NO_MEMORY, "no memory to check state_indices");
  const Status status = mark_rows(indices, pool, taken);
  free(taken);
  return status;
}

static Status check_indices(const Call *call, const Tensor *indices, int64_t count,
                            Inspector inspect, const void *context) {
  TRY(check_dtype(indices, INDEX_DTYPES));
  TRY(CHECK_SHAPE(indices, "[N]", count));
  return check_values(call, indices, inspect, context);
}

// [N, D] as [N, 1, D].
static void add_time_axis(Tensor *t) {
  if (t->ndim != 2) return;
  t->ndim = 3;
  t->shape[2] = t->shape[1], t->stride[2] = t->stride[1];
  t->shape[1] = 1, t->stride[1] = 0;
}

Status conv_update(ConvUpdate *p, const Call *call) {
  TRY(check_dtype(&p->x, FLOAT_DTYPES));
  TRY(check_residual(&p->residual, &p->x));
  TRY(check_output(&p->y, &p->x));
  add_time_axis(&p->x), add_time_axis(&p->residual), add_time_axis(&p->y);
  TRY(CHECK_SHAPE(&p->x, "[N, D] or [N, L, D]", ANY_SIZE, ANY_SIZE, ANY_SIZE));
  const int64_t count = p->x.shape[0], channels = p->x.shape[2];
  TRY(check_dtype(&p->state, FLOAT_DTYPES));
  TRY(CHECK_SHAPE(&p->state, "[N, D, S]", given(&p->state_indices) ? ANY_SIZE : count, channels,
                  ANY_SIZE));
  TRY(check_writable(&p->state));
  TRY(check_filter(&p->weight, &p->bias, channels, p->state.shape[2]));
  TRY(check_indices(call, &p->positions, count, inspect_positions, NULL));
  TRY(check_indices(call, &p->state_indices, count, inspect_state_indices, &p->state.shape[0]));
  return call->path == PATH_CPU ? conv_update_cpu(p) : ON_CUDA(conv_update_cuda(p, call));
}
