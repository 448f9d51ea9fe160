// The passes by piece, on wgmma.
#include "nsa/key_gradients.cuh"
#include "nsa/scores.cuh"

Status select_scores_sm90(const Plan *plan, const Call *call) {
  return WITH_HALF_TYPE(plan->p.q.dtype, launch_scores<T, true>(plan, call));
}

Status select_key_gradients_sm90(const Plan *plan, const Call *call) {
  return WITH_HALF_TYPE(plan->p.q.dtype, launch_key_gradients<T, true>(plan, call));
}
