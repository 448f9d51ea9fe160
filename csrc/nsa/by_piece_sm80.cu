// The passes by piece, on mma.
#include "nsa/key_gradients.cuh"
#include "nsa/scores.cuh"

Status select_scores_sm80(const Plan *plan, const Call *call) {
  return WITH_HALF_TYPE(plan->p.q.dtype, launch_scores<T, false>(plan, call));
}

Status select_key_gradients_sm80(const Plan *plan, const Call *call) {
  return WITH_HALF_TYPE(plan->p.q.dtype, launch_key_gradients<T, false>(plan, call));
}
