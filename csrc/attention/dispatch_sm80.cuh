// The calls that fwd_sm80.cu and bwd_sm80.cu serve. The others take generic_sm80.cu.
#pragma once

#include "attention/params.cuh"

namespace attention {

// The shared memory of a multiprocessor: on every supported GPU, and on an A100 or a later card of
// its class. The system takes 1 KB of it for each block of threads.
enum Room { ANY_GPU = 100 * 1024, ROOMY = 164 * 1024 };

static inline bool is_roomy(const Call *call) { return call->shared_bytes + 1024 >= ROOMY; }

static inline bool has_shape_sm80(const Params &p, Pass pass) {
  if (p.a.q.dtype == F32 || has_large_head(p) || pass == BWD_DQ) return false;
  const Tensor *const strided[] = {&p.a.q, &p.a.k, &p.a.v, &p.a.dout, &p.a.lse};
  for (const Tensor *t : strided) {  // Source.stride has 32 bits
    if (given(t) && (uint64_t)(t->stride[1] * dtype_size(t->dtype)) > UINT32_MAX) return false;
  }
  return true;
}

Status fwd_sm80(const Params &p, const Call *call);
// BWD_DKDV, and with `queries` also BWD_DQ in the same pass.
Status bwd_sm80(const Params &keys, const Params *queries, const Call *call);

}  // namespace attention
