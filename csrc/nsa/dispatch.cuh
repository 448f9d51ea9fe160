// What selection's forward and backward share in choosing their kernels.
#pragma once

#include "cuda/device.h"
#include "nsa/workspace.cuh"

namespace nsa {

constexpr unsigned HOPPER_FEATURES = FEATURE_TMA | FEATURE_WGMMA;

// The tensor-core kernels address a head's rows by 32-bit counts of 16 bytes.
static inline bool within_reach(const Tensor *t) {
  return t->shape[1] * t->stride[1] + t->shape[2] * t->stride[2] < 8LL * UINT32_MAX;
}

static inline bool on_tensor_cores(const SelectParams *p) {
  return p->q.dtype != F32 && p->indices.shape[3] > 0 && element_count(&p->k) > 0 &&
         within_reach(&p->q) && within_reach(&p->dout);
}

// Broadcast tensors go by cp.async.
static inline bool suits_tma(const Tensor *t) {
  for (int d = 0; d < t->ndim; d++) {
    if (t->shape[d] > 1 && t->stride[d] == 0) return false;
  }
  return tma_can_address(t);
}

static inline Status align_inputs(SelectParams *p, const Call *call) {
  Tensor *inputs[] = {&p->q, &p->k, &p->v, &p->dout};
  return cuda_align_all_rows(call, inputs, COUNT_OF(inputs));
}

// Lets TMA gather the queries, in boxes that lie within one group, if it can.
static inline Status map_queries(Plan *plan, const Call *call) {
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

}  // namespace nsa
