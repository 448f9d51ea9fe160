// The pass by token, fed by cp.async.
#include "nsa/blend.cuh"

Status select_blend_sm80(const Plan *plan, const Call *call, bool forward) {
  return launch_blend<false>(plan, call, forward);
}
