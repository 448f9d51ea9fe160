// The pass by token, fed by TMA.
#include "nsa/blend.cuh"

Status select_blend_sm90(const Plan *plan, const Call *call, bool forward) {
  return launch_blend<true>(plan, call, forward);
}
