// Selection's forward and backward without tensor cores: exact in fp32, and for any strides.
//
// A warp holds one row. For o and dq that is a query head, which goes over its keys. For dk and dv
// it is a key, which goes over the query rows of a work item.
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

struct Query {
  WarpRow q, dout;
  RowStatistics statistics;
  float row_max;
};

DEVICE Query load_query(const Plan &plan, HeadRow row) {
  return {load_warp_row(plan.p.q, row), load_warp_row(plan.p.dout, row), *statistics_of(&plan, row),
          load_float(&plan.p.lse, offset_of(plan.p.lse, row))};
}

// The gated probability, and the gradient of q.k.
DEVICE float2 differentiate(const Plan &plan, const Query &query, const WarpRow &k,
                            const WarpRow &v) {
  const float scale = (float)plan.p.scale;
  const float weight =
      query.statistics.factor * expf(fminf(score_of(plan.p, query.q, k) - query.row_max, MAX_LAG));
  return make_float2(weight, scale * weight * (dot(query.dout, v) - query.statistics.delta));
}

static __global__ void __launch_bounds__(THREADS) dq_kernel(const __grid_constant__ Plan plan) {
  const int64_t number = (int64_t)blockIdx.x * WARPS + threadIdx.x / 32;
  if (number >= head_row_count(&plan.p)) return;
  const HeadRow row = head_row(plan.p.q, number);
  const Query query = load_query(plan, row);
  WarpRow dq = {};
  for_keys(plan.p, row, [&](const WarpRow &k, const WarpRow &v) {
    mix(dq, 1, differentiate(plan, query, k, v).y, k);
  });
  store_warp_row(plan.p.dq, row, dq);
}

DEVICE void add_warp_row(float *sums, const Tensor &model, HeadRow key, const WarpRow &values) {
  if (!sums) return;
  sums += ((key.batch * model.shape[1] + key.token) * model.shape[2] + key.head) *
          summed_width(model.shape[3]);
  for_share(model.shape[3], [&](int i, int column) { atomicAdd(sums + column, values.x[i]); });
}

DEVICE void add_key_gradients(const Plan &plan, const WorkItem &item, int key) {
  const QuerySlab slab = slab_of(&plan, item.slab);
  const HeadRow at = {slab.batch, key, slab.head};
  const WarpRow k = load_warp_row(plan.p.k, at), v = load_warp_row(plan.p.v, at);
  const int *entries = plan.entries + (int64_t)item.slab * plan.slab_selections + item.first_entry;
  WarpRow dk = {}, dv = {};
  for (int entry = 0; entry < item.entries; entry++) {
    const int token = slab.first_token + divide(entries[entry], plan.by_token_selections);
    if (key > token + item.shift) continue;
    WarpRow selection_dk = {}, selection_dv = {};  // summing in two levels keeps long sums accurate
    for (int head = 0; head < plan.group; head++) {
      const Query query = load_query(plan, {slab.batch, token, slab.head * plan.group + head});
      const float2 factors = differentiate(plan, query, k, v);
      mix(selection_dv, 1, factors.x, query.dout);
      mix(selection_dk, 1, factors.y, query.q);
    }
    mix(dk, 1, 1, selection_dk), mix(dv, 1, 1, selection_dv);
  }
  add_warp_row(plan.dk_sums, plan.p.k, at, dk);
  add_warp_row(plan.dv_sums, plan.p.v, at, dv);
}

static __global__ void __launch_bounds__(THREADS) dkdv_kernel(const __grid_constant__ Plan plan) {
  const int64_t keys = (int64_t)plan.queues[plan.chunk].items * plan.tile_keys;
  for (int64_t i = blockIdx.x * WARPS + threadIdx.x / 32; i < keys; i += gridDim.x * WARPS) {
    const WorkItem item = plan.items[plan.chunk * plan.chunk_items + (i >> plan.tile_keys_log2)];
    const int key = (int)i & (plan.tile_keys - 1);
    if (key < item.keys) add_key_gradients(plan, item, item.first_key + key);
  }
}

static Grid warp_per_row(const SelectParams *p) {
  return {ceil_div(head_row_count(p), WARPS), THREADS};
}

Status select_fwd_fp32(const SelectParams *p, const Call *call) {
  return launch<fwd_kernel>(call, warp_per_row(p), *p);
}

Status select_bwd_fp32(const Plan *plan, const Call *call) {
  if (plan->chunk == 0 && given(&plan->p.dq))
    TRY(launch<dq_kernel>(call, warp_per_row(&plan->p), *plan));
  if (!plan->dk_sums && !plan->dv_sums) return OK;
  const int64_t blocks =
      min64(plan->chunk_items * plan->tile_keys / WARPS, 64 * call->multiprocessors);
  return launch<dkdv_kernel>(call, {blocks, THREADS}, *plan);
}

}  // namespace nsa
