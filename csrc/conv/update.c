// The decoding step's checks.
#include <stdlib.h>

#include "conv/checks.h"
#include "conv/conv.h"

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
  return call->path == PATH_CPU ? conv_update_cpu(p) : ON_CUDA(conv_update_sm80(p, call));
}
