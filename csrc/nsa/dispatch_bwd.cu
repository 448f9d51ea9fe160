// Selection's backward on CUDA: chooses the kernels, and launches them chunk by chunk.
#include "nsa/dispatch.cuh"
#include "nsa/gradient_sums.cuh"

using namespace nsa;

static Status make_compact(Tensor *t, const Call *call) {
  const Tensor old = *t;
  TRY(scratch_tensor(call, old.dtype, old.ndim, old.shape, t));
  return cuda_copy(call, t, &old);
}

// Aligns the rows, and brings a group's heads within reach of each other. For dense_bwd_sm90 every
// operand must also suit TMA.
static Status prepare_inputs(SelectBwdParams *all, const Call *call) {
  SelectParams *p = &all->selection;
  DenseBranch *dense = all->dense;
  Tensor *inputs[] = {&p->q,       &p->dout,    &p->k,       &p->v,
                      &dense[0].k, &dense[0].v, &dense[1].k, &dense[1].v};
  const int count = all->took_branches ? COUNT_OF(inputs) : 4;
  for (int i = 0; i < count; i += MAX_COPIES)
    TRY(cuda_align_all_rows(call, inputs + i, MAX_COPIES));
  for (int i = 0; i < count; i++) {
    const Tensor *t = inputs[i];
    if (!given(t) || element_count(t) == 0) continue;
    const bool far = i < 2 && (group_size(&p->q, &p->k) - 1) * t->stride[2] >= GATHER_REACH;
    const bool mappable = suits_tma(t) && 2 * t->stride[1] < MAX_PACKED_ROW_BYTES;
    if (far || (all->took_branches && !mappable)) TRY(make_compact(inputs[i], call));
  }
  return OK;
}

constexpr int MAX_ONE_PASS_HEADS = 7;  // of a group, with KV tiles of 64

// The pass by token costs as much for a selection of one head as of 16. Adding to dq in the pass by
// KV tile costs by the head, and twice that when each selection's part is kept apart.
static bool takes_one_pass(const SelectParams *p, const Call *call) {
  if (p->q.dtype == F32) return true;
  const int64_t heads = group_size(&p->q, &p->k) * (p->deterministic ? 2 : 1);
  return has_feature(call, HOPPER_FEATURES) && max64(p->k.shape[3], p->v.shape[3]) <= 128 &&
         heads * MAX_TILE_KEYS <= MAX_ONE_PASS_HEADS * min64(p->block, MAX_TILE_KEYS);
}

static Status start_key_sums(const Call *call, const Tensor *dk, const Tensor *dv, KeySums *sums) {
  const auto bytes = [](const Tensor *t) {
    return given(t) ? bytes_of_sums(t->shape[0] * t->shape[1] * t->shape[2], t->shape[3]) : 0;
  };
  const int64_t dk_bytes = bytes(dk), dv_bytes = bytes(dv);
  if (dk_bytes + dv_bytes == 0) return OK;
  char *memory;
  TRY(scratch(call, dk_bytes + dv_bytes, (void **)&memory));
  *sums = {dk_bytes ? (float *)memory : nullptr, dv_bytes ? (float *)(memory + dk_bytes) : nullptr};
  return cuda_zero(call, memory, dk_bytes + dv_bytes);
}

static Status run_dkdv(const Plan *plan, const Call *call) {
  if (plan->p.q.dtype == F32) return select_bwd_fp32(plan, call);
  if (!has_feature(call, HOPPER_FEATURES)) return select_dkdv<false>(plan, call);
  return ON_SM90((plan->box_heads ? select_dkdv_sm90 : select_dkdv<true>)(plan, call));
}

static Status run_dq(const Plan *plan, const Call *call) {
  if (has_feature(call, FEATURE_TMA) && suits_tma(&plan->p.k))
    return ON_SM90(select_pv<true>(plan, call, false));
  return select_pv<false>(plan, call, false);
}

static Status run_chunks(Plan *plan, const Call *call) {
  const SelectParams *p = &plan->p;
  const bool one_pass = takes_one_pass(p, call);
  if (one_pass && given(&p->dq)) plan->dq_parts = p->deterministic ? selections_per_token(p) : 1;
  plan->wide_sums = p->q.dtype != F32 && has_feature(call, HOPPER_FEATURES);
  plan->sums_keys = true;
  TRY(start_key_sums(call, &p->dk, &p->dv, &plan->key_sums));
  TRY(plan_workspace(plan, call, !one_pass && given(&p->dq), false));
  const int64_t dq_rows = (int64_t)plan->chunk_slabs * plan->slab_tokens * plan->group;
  const int64_t dq_bytes = bytes_of_sums(dq_rows * plan->dq_parts, p->k.shape[3]);
  if (dq_bytes) TRY(scratch(call, dq_bytes, (void **)&plan->dq_sums));
  if (!one_pass) TRY(map_queries(plan, call));
  TRY(invert_indices(plan, call));
  for (; plan->chunk < chunk_count(plan); plan->chunk++) {
    if (plan->dq_parts == 1) TRY(cuda_zero(call, plan->dq_sums, dq_bytes));
    TRY(run_dkdv(plan, call));
    TRY(plan->weights ? run_dq(plan, call) : round_query_sums(plan, call));
  }
  return OK;
}

// Whether dense_bwd_sm90 serves the other branches. Not in fp16, where gated weights would
// underflow.
static bool takes_branches(const SelectParams *p, const Call *call) {
  const bool any = given(&p->branches[1].delta) || given(&p->branches[2].delta);
  const int64_t most_tiles = tile_count(&p->cu_q, p->q.shape[1], 1) * p->k.shape[2];
  return any && has_feature(call, HOPPER_FEATURES) && p->q.dtype == BF16 && !p->deterministic &&
         max64(p->k.shape[3], p->v.shape[3]) <= 128 && rows_are_vectors(&p->dq) &&
         group_size(&p->q, &p->k) <= DENSE_TILE_ROWS && most_tiles <= INT32_MAX;
}

static Status run_branches(const Plan *plan, SelectBwdParams *all, const Call *call) {
  DenseBranch *dense = all->dense;
  KeySums sums[DENSE_BRANCHES] = {};
  for (int b = 0; b < DENSE_BRANCHES; b++)
    TRY(start_key_sums(call, &dense[b].dk, &dense[b].dv, &sums[b]));
  const KeySums own[DENSE_BRANCHES] = {sums[DENSE_COMPRESSION], sums[DENSE_WINDOW]};
  if (!given(&dense[DENSE_WINDOW].k))
    dense[DENSE_WINDOW].k = plan->p.k, dense[DENSE_WINDOW].v = plan->p.v,
    sums[DENSE_WINDOW] = plan->key_sums;
  TRY(ON_SM90(dense_bwd_sm90(plan, all, sums, call)));
  for (int b = 0; b < DENSE_BRANCHES; b++)
    TRY(round_key_sums(plan, call, own[b], &dense[b].dk, &dense[b].dv));
  return OK;
}

static Status zero_gradients(const SelectParams *p, const Call *call) {
  const Tensor *gradients[] = {&p->dq, &p->dk, &p->dv};
  for (const Tensor *t : gradients)
    TRY(cuda_zero(call, t->data, element_count(t) * dtype_size(t->dtype)));
  return OK;
}

Status select_bwd_cuda(SelectBwdParams *all, const Call *call) {
  SelectParams *p = &all->selection;
  const bool wanted = given(&p->dq) || given(&p->dk) || given(&p->dv);
  const bool empty = element_count(&p->indices) == 0 || element_count(&p->k) == 0;
  all->took_branches = wanted && !empty && takes_branches(p, call);
  TRY(prepare_inputs(all, call));
  Plan plan = {};
  plan.p = *p;
  void *statistics;
  TRY(scratch(call, head_row_count(p) * (int64_t)sizeof(RowStatistics), &statistics));
  plan.statistics = (RowStatistics *)statistics;
  TRY(bwd_preprocess(&plan, call));
  if (!wanted || empty) return zero_gradients(p, call);
  const bool shares_keys = given(&p->branches[WINDOW].delta) && !given(&all->dense[DENSE_WINDOW].k);
  if (all->took_branches && shares_keys && p->block >= MAX_TILE_KEYS)
    plan.merging_window = (int)all->window;
  TRY(run_chunks(&plan, call));
  if (all->took_branches) TRY(run_branches(&plan, all, call));
  return round_key_sums(&plan, call, plan.key_sums, &p->dk, &p->dv);
}
