// Selection's forward on CUDA: chooses the kernels, and launches them chunk by chunk.
#include "nsa/dispatch.cuh"

#include "nsa/decode.h"

using namespace nsa;

// Query rows per sequence. A few rows make too few tiles to fill the device.
constexpr int MIN_DENSE_ROWS = 32;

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
  if (suits_decoding(p)) {
    DecodeParams alone = {*p, {p->k}, {p->v}};
    return decode_cuda(&alone, call);
  }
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
