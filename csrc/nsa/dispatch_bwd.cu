// Selection's backward on CUDA: chooses the kernels, and launches them chunk by chunk.
#include "nsa/dispatch.cuh"

using namespace nsa;

// Zeroed fp32 memory in which `gradient` is summed.
static Status start_sums(const Call *call, const Tensor *gradient, float **sums) {
  if (element_count(gradient) == 0) return OK;
  const int64_t width = gradient->shape[3];
  const int64_t bytes = 4 * element_count(gradient) / width * summed_width(width);
  void *memory = gradient->data;
  if (gradient->dtype != F32 || summed_width(width) > width) TRY(scratch(call, bytes, &memory));
  *sums = (float *)memory;
  return cuda_zero(call, memory, bytes);
}

static Status finish_sums(const Call *call, const Tensor *gradient, float *sums) {
  if (!sums || sums == gradient->data) return OK;
  Tensor from = *gradient;
  from.dtype = F32, from.data = sums;
  for (int d = 0; d < 3; d++)
    from.stride[d] = from.stride[d] / from.shape[3] * summed_width(from.shape[3]);
  return cuda_copy(call, gradient, &from);
}

static Status run_dkdv(const Plan *plan, const Call *call) {
  if (!has_feature(call, HOPPER_FEATURES)) return select_dkdv<false>(plan, call);
  return ON_SM90((plan->box_heads ? select_dkdv_sm90 : select_dkdv<true>)(plan, call));
}

static Status run_backward_chunks(Plan *plan, const Call *call) {
  const bool fast = on_tensor_cores(&plan->p), second_pass = fast && given(&plan->p.dq);
  TRY(plan_workspace(plan, call, second_pass, false));
  if (fast) TRY(map_queries(plan, call));
  TRY(invert_indices(plan, call));
  for (; plan->chunk < chunk_count(plan); plan->chunk++) {
    TRY(fast ? run_dkdv(plan, call) : select_bwd_fp32(plan, call));
    if (second_pass) TRY(run_pv(plan, call, false));
  }
  return OK;
}

Status select_bwd_cuda(SelectParams *p, const Call *call) {
  TRY(align_inputs(p, call));
  Plan plan = {};
  plan.p = *p;
  void *statistics;
  TRY(scratch(call, head_row_count(p) * (int64_t)sizeof(RowStatistics), &statistics));
  plan.statistics = (RowStatistics *)statistics;
  TRY(bwd_preprocess(&plan, call));
  TRY(start_sums(call, &p->dk, &plan.dk_sums));
  TRY(start_sums(call, &p->dv, &plan.dv_sums));
  if (element_count(&p->indices) == 0 || element_count(&p->k) == 0) {
    TRY(cuda_zero(call, p->dq.data, element_count(&p->dq) * dtype_size(p->dq.dtype)));
  } else if (given(&p->dq) || plan.dk_sums || plan.dv_sums) {
    TRY(run_backward_chunks(&plan, call));
  }
  TRY(finish_sums(call, &p->dk, plan.dk_sums));
  return finish_sums(call, &p->dv, plan.dv_sums);
}
