// Selection's forward without tensor cores: exact in fp32, and for any strides.
//
// A warp holds one query head, and goes over its keys.
#include "cuda/launch.cuh"
#include "cuda/online_softmax.cuh"
#include "nsa/gated_sum.cuh"
#include "nsa/workspace.cuh"

namespace nsa {

constexpr int WARPS = 8, THREADS = 32 * WARPS;

// Calls visit(k, v) for each key that a row sees.
template <typename Visit>
DEVICE void for_keys(const SelectParams &p, HeadRow row, Visit visit) {
  const QueryPosition place = query_position(&p, row.token);
  const int head = row.head / group_size(&p.q, &p.k);
  for (int slot = 0; slot < p.indices.shape[3]; slot++) {
    const int start = slot_start(&p, row.batch, row.token, head, slot, place.position);
    const int end = start < 0 ? start : min(start + (int)p.block, place.position + 1);
    for (int key = start; key < end; key++) {
      const HeadRow at = {row.batch, place.first_key + key, head};
      visit(load_warp_row(p.k, at), load_warp_row(p.v, at));
    }
  }
}

// Rounded alike in forward and backward.
DEVICE float score_of(const SelectParams &p, const WarpRow &q, const WarpRow &k) {
  return __fmul_rn(dot(q, k), (float)p.scale);
}

static __global__ void __launch_bounds__(THREADS)
    fwd_kernel(const __grid_constant__ SelectParams p) {
  const int64_t number = (int64_t)blockIdx.x * WARPS + threadIdx.x / 32;
  if (number >= head_row_count(&p)) return;
  const HeadRow row = head_row(p.q, number);
  const WarpRow q = load_warp_row(p.q, row);
  WarpRow o = {};
  float row_max = -FLT_MAX, row_sum = 0;
  for_keys(p, row, [&](const WarpRow &k, const WarpRow &v) {
    const float score = score_of(p, q, k), next = fmaxf(row_max, score);
    const float decay = expf(row_max - next), weight = expf(score - next);
    mix(o, decay, weight, v);
    row_sum = row_sum * decay + weight, row_max = next;
  });
  write_output(p, row, o, row_max, row_sum);
}

static Grid warp_per_row(const SelectParams *p) {
  return {ceil_div(head_row_count(p), WARPS), THREADS};
}

Status select_fwd_fp32(const SelectParams *p, const Call *call) {
  return launch<fwd_kernel>(call, warp_per_row(p), *p);
}

}  // namespace nsa
