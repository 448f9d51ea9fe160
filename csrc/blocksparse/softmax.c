// The softmax's checks.
#include "blocksparse/softmax.h"

static Status check_arguments(const SoftmaxParams *p) {
  const LayoutSizes *layout = &p->layout;
  TRY(check_layout_sizes(layout));
  TRY(check_dtype(&p->in, FLOAT_DTYPES));
  TRY(check_packed(&p->in, p->in.shape[0], layout));
  TRY(check_like(&p->y, &p->in));
  TRY(check_like(&p->out, &p->in));
  REQUIRE(element_count(&p->out) == 0 || (is_contiguous(&p->out) && is_compact(&p->out)),
          "%s must be contiguous and aligned to 16 bytes", p->out.name);
  // A ValueError, as in the library that this replaces.
  REQUIRE(!given(&p->relative) || p->relative.dtype == p->in.dtype,
          "%s must have the dtype of %s (%s), got %s", p->relative.name, p->in.name,
          dtype_name(p->in.dtype), dtype_name(p->relative.dtype));
  TRY(CHECK_SHAPE(&p->relative, "[Z, H, M, E]", p->in.shape[0], layout->heads,
                  layout->rows * layout->block, ANY_SIZE));
  REQUIRE(p->longest >= 0 && p->longest <= layout->columns, "the plan does not suit the layout");
  TRY(check_table(&p->rows, layout->heads * layout->rows, ROW_FIELDS));
  TRY(check_table(&p->warps, ANY_SIZE, WARP_FIELDS));
  return check_table(&p->columns, layout->nnz, 1);
}

static bool is_empty(const SoftmaxParams *p) {
  return element_count(&p->in) == 0 || p->layout.heads * p->layout.rows == 0;
}

Status blocksparse_softmax_fwd(SoftmaxParams *p, const Call *call) {
  TRY(check_arguments(p));
  if (is_empty(p)) return OK;
  if (call->path == PATH_CPU) return softmax_fwd_cpu(p);
  TRY(make_compact(call, &p->in));
  return ON_CUDA(softmax_cuda(p, call, false));
}

Status blocksparse_softmax_bwd(SoftmaxParams *p, const Call *call) {
  TRY(check_arguments(p));
  TRY(check_writable(&p->relative));
  if (is_empty(p)) return OK;
  if (call->path == PATH_CPU) return softmax_bwd_cpu(p);
  TRY(make_compact(call, &p->in));
  TRY(make_compact(call, &p->y));
  return ON_CUDA(softmax_cuda(p, call, true));
}
