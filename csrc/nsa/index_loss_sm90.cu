// The indexer's loss on wgmma.
#include "nsa/index_loss.cuh"

Status nsa::index_loss_sm90(const LossPlan *plan, const Call *call, int64_t blocks, int keys) {
  return WITH_HALF_TYPE(plan->x.q.dtype,
                        WITH_CONSTANT(KEYS, keys == 64, 64, 128,
                                      launch_index_loss<T, true, KEYS>(plan, call, blocks)));
}
