#include "core/check.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/device.h"

typedef struct {
  char text[128];
} Text;

static void append(Text *to, const char *piece) {
  const size_t used = strlen(to->text);
  (void)snprintf(to->text + used, sizeof to->text - used, "%s", piece);
}

static Text shape_text(int ndim, const int64_t *sizes) {
  Text out = {"("};
  for (int d = 0; d < ndim; d++) {
    char size[24] = "*";
    if (sizes[d] != ANY_SIZE) (void)snprintf(size, sizeof size, "%" PRId64, sizes[d]);
    append(&out, d ? ", " : "");
    append(&out, size);
  }
  append(&out, ")");
  return out;
}

const char *dtype_name(Dtype dtype) {
  static const char *const names[] = {"None",  "float16", "bfloat16", "float32",      "int32",
                                      "int64", "bool",    "uint8",    "another dtype"};
  return names[dtype];
}

Status check_given(const Tensor *t) {
  return given(t) ? OK : fail(BAD_TYPE, "%s must be a tensor, got None", t->name);
}

Status check_dtype(const Tensor *t, unsigned allowed) {
  if (!given(t) || (allowed & DTYPE_BIT(t->dtype))) return OK;
  Text needed = {""};
  for (Dtype dtype = F16; dtype < OTHER_DTYPE; dtype++) {
    if (!(allowed & DTYPE_BIT(dtype))) continue;
    allowed &= ~DTYPE_BIT(dtype);
    if (needed.text[0]) append(&needed, allowed ? ", " : " or ");
    append(&needed, dtype_name(dtype));
  }
  return fail(BAD_TYPE, "%s must be %s, got %s", t->name, needed.text, dtype_name(t->dtype));
}

Status check_same_dtype(const Tensor *t, const Tensor *model) {
  if (!given(t) || t->dtype == model->dtype) return OK;
  return fail(BAD_TYPE, "%s must have the dtype of %s (%s), got %s", t->name, model->name,
              dtype_name(model->dtype), dtype_name(t->dtype));
}

Status check_contiguous(const Tensor *t) {
  REQUIRE(is_contiguous(t), "%s must be contiguous, got strides %s", t->name,
          shape_text(t->ndim, t->stride).text);
  return OK;
}

Status check_writable(const Tensor *t) {
  for (int d = 0; d < t->ndim && element_count(t) > 0; d++) {
    REQUIRE(t->shape[d] == 1 || t->stride[d] != 0,
            "%s is written to, so its elements must not share memory, got strides %s", t->name,
            shape_text(t->ndim, t->stride).text);
  }
  return OK;
}

static bool has_shape(const Tensor *t, int ndim, const int64_t *sizes) {
  if (t->ndim != ndim) return false;
  for (int d = 0; d < ndim; d++) {
    if (sizes[d] != ANY_SIZE && sizes[d] != t->shape[d]) return false;
  }
  return true;
}

Status check_like(const Tensor *t, const Tensor *model) {
  REQUIRE(!given(t) || has_shape(t, model->ndim, model->shape),
          "%s must have the shape of %s, %s, got %s", t->name, model->name,
          shape_text(model->ndim, model->shape).text, shape_text(t->ndim, t->shape).text);
  return check_same_dtype(t, model);
}

Status check_shape(const Tensor *t, const char *axes, int ndim, const int64_t *sizes) {
  REQUIRE(!given(t) || has_shape(t, ndim, sizes), "%s must have shape %s = %s, got %s", t->name,
          axes, shape_text(ndim, sizes).text, shape_text(t->ndim, t->shape).text);
  return OK;
}

Status check_values(const Call *call, const Tensor *t, Inspector inspect, const void *context) {
  if (element_count(t) == 0) return OK;
  if (call->path == PATH_CPU) return inspect(t, context);
  if (!call->check_values) return OK;
  int64_t span = 1;
  for (int d = 0; d < t->ndim; d++) span += (t->shape[d] - 1) * t->stride[d];
  const int64_t bytes = span * dtype_size(t->dtype);
  Tensor host = *t;
  host.data = malloc((size_t)bytes);
  if (!host.data) return fail(NO_MEMORY, "no host memory for a copy of %s", t->name);
  Status status = ON_CUDA(cuda_copy_to_host(call, host.data, t->data, bytes));
  if (status == OK) status = inspect(&host, context);
  free(host.data);
  return status;
}

static Status inspect_offsets(const Tensor *offsets, const void *context) {
  const int64_t rows = *(const int64_t *)context;
  int64_t previous = load_index(offsets, 0);
  REQUIRE(previous == 0, "%s must start at 0, got %" PRId64, offsets->name, previous);
  for (int64_t n = 1; n < offsets->shape[0]; n++) {
    const int64_t offset = load_index(offsets, n * offsets->stride[0]);
    REQUIRE(offset >= previous, "%s must not fall, got %" PRId64 " after %" PRId64, offsets->name,
            offset, previous);
    REQUIRE(offset <= rows, "%s must stay within the %" PRId64 " tokens, got %" PRId64,
            offsets->name, rows, offset);
    previous = offset;
  }
  return OK;
}

Status check_offsets(const Call *call, const Tensor *offsets, int64_t batch, int64_t rows) {
  if (!given(offsets)) return OK;
  TRY(check_dtype(offsets, INDEX_DTYPES));
  TRY(CHECK_SHAPE(offsets, "[N + 1]", ANY_SIZE));
  REQUIRE(offsets->shape[0] >= 1, "%s must hold at least one offset, got none", offsets->name);
  REQUIRE(batch == 1, "%s needs a batch of 1, got %" PRId64, offsets->name, batch);
  return check_values(call, offsets, inspect_offsets, &rows);
}

Status check_scale(double scale) {
  REQUIRE(isfinite((float)scale), "scale must be finite in float32, got %g", scale);
  return OK;
}

Status check_block(const char *name, int64_t block) {
  REQUIRE(block == 16 || block == 32 || block == 64 || block == 128,
          "%s must be 16, 32, 64 or 128, got %" PRId64, name, block);
  return OK;
}
