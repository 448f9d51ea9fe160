// Selection on CUDA: chooses the kernels, and launches them chunk by chunk (see workspace.cuh).
#include "core/specialists.h"
#include "cuda/device.h"
#include "nsa/workspace.cuh"

using namespace nsa;

constexpr unsigned HOPPER_FEATURES = FEATURE_TMA | FEATURE_WGMMA;
constexpr int64_t MAX_DECODE_BYTES = 128 << 20;
// Query rows per sequence. A few rows make too few tiles to fill the device.
constexpr int MIN_DENSE_ROWS = 32, MAX_DECODE_ROWS = 4;

// The tensor-core kernels address a head's rows by 32-bit counts of 16 bytes.
static bool within_reach(const Tensor *t) {
  return t->shape[1] * t->stride[1] + t->shape[2] * t->stride[2] < 8LL * UINT32_MAX;
}

static bool on_tensor_cores(const SelectParams *p) {
  return p->q.dtype != F32 && p->indices.shape[3] > 0 && element_count(&p->k) > 0 &&
         within_reach(&p->q) && within_reach(&p->dout);
}

// Broadcast tensors go by cp.async.
static bool suits_tma(const Tensor *t) {
  for (int d = 0; d < t->ndim; d++) {
    if (t->shape[d] > 1 && t->stride[d] == 0) return false;
  }
  return tma_can_address(t);
}

static Status align_inputs(SelectParams *p, const Call *call) {
  Tensor *inputs[] = {&p->q, &p->k, &p->v, &p->dout};
  return p->q.dtype == F32 ? OK : cuda_align_all_rows(call, inputs, COUNT_OF(inputs));
}

// Lets TMA gather the queries, in boxes that lie within one group, if it can.
static Status map_queries(Plan *plan, const Call *call) {
  const SelectParams *p = &plan->p;
  const bool backward = given(&p->dout);
  if (!has_feature(call, HOPPER_FEATURES) || plan->group % 8 != 0 || !suits_tma(&p->q)) return OK;
  if (backward && (p->k.shape[3] > 192 || p->v.shape[3] > 128 || !suits_tma(&p->dout) ||
                   !suits_tma(&p->k) || !suits_tma(&p->v)))
    return OK;
  plan->box_heads = plan->group % MAX_BOX_HEADS ? 8 : MAX_BOX_HEADS;
  const int heads[4] = {1, 1, plan->box_heads, 64}, keys[4] = {1, MAX_TILE_KEYS, 1, 64};
  TRY(make_tensor_map(&plan->q_map, &p->q, heads, 128));
  if (!backward) return OK;
  TRY(make_tensor_map(&plan->dout_map, &p->dout, heads, 128));
  TRY(make_tensor_map(&plan->k_map, &p->k, keys, 128));
  return make_tensor_map(&plan->v_map, &p->v, keys, 128);
}

static Status run_pv(const Plan *plan, const Call *call, bool forward) {
  if (has_feature(call, FEATURE_TMA) && suits_tma(forward ? &plan->p.v : &plan->p.k))
    return ON_SM90(select_pv<true>(plan, call, forward));
  return select_pv<false>(plan, call, forward);
}

static int64_t packed_sequences(const SelectParams *p) {
  return given(&p->cu_q) ? sequence_count(&p->cu_q) : 1;
}

// The first position at which gathering is cheaper than dense attention, or 0 if the dense kernel
// cannot serve the call. The costs are cycles of an H100's multiprocessor.
static int dense_limit(const SelectParams *p, const Call *call) {
  const int64_t group = group_size(&p->q, &p->k), slots = p->indices.shape[3];
  const bool fits = group >= MIN_DENSE_HEADS && group <= 64 && slots <= MAX_DENSE_SLOTS &&
                    p->block >= MAX_TILE_KEYS && p->k.shape[3] <= 128 && p->v.shape[3] <= 128;
  if (!has_feature(call, HOPPER_FEATURES) || !fits || !((float)p->scale > 1e-30F) ||
      p->q.shape[1] < MIN_DENSE_ROWS * packed_sequences(p))
    return 0;
  if (!suits_tma(&p->q) || !suits_tma(&p->k) || !suits_tma(&p->v)) return 0;
  const int64_t selection_cost = 240 * ceil_div(group, 16) + 17 * group;
  const int64_t kv_tile_cost = 730 / (64 / group);  // per token
  return (int)min64(slots * p->block * selection_cost / kv_tile_cost, MAX_DENSE_KEYS);
}

Status select_fwd_cuda(SelectParams *p, const Call *call) {
  TRY(align_inputs(p, call));
  if (!on_tensor_cores(p)) return select_fwd_fp32(p, call);
  if (p->q.shape[1] <= MAX_DECODE_ROWS * packed_sequences(p) &&
      decode_scratch_bytes(p) <= MAX_DECODE_BYTES && use_specialist(SPLIT_SELECTION, true))
    return decode(p, call);
  Plan plan = {};
  plan.p = *p;
  plan.dense_limit = dense_limit(p, call);
  if (plan.dense_limit > 0) TRY(ON_SM90(select_fwd_dense_sm90(p, call, plan.dense_limit)));
  if (!given(&p->cu_q) && dense_positions(plan.dense_limit, p->k.shape[1]) >= p->k.shape[1])
    return OK;
  TRY(plan_workspace(&plan, call, true, true));
  TRY(map_queries(&plan, call));
  TRY(invert_indices(&plan, call));
  for (; plan.chunk < chunk_count(&plan); plan.chunk++) {
    TRY(has_feature(call, HOPPER_FEATURES) ? ON_SM90(select_qk<true>(&plan, call))
                                           : select_qk<false>(&plan, call));
    TRY(run_pv(&plan, call, true));
  }
  return OK;
}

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
