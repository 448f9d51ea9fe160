// Selection without tensor cores: exact in fp32, and able to read any layout.
//
// A warp holds one line. For o and dq that is a query head, which walks its keys; for dk and dv it
// is a key, which walks the rows of an item.
#include "cuda/launch.cuh"
#include "nsa/lines.cuh"
#include "nsa/plan.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS;

// Calls visit(k, v) for each key that a row sees.
template <typename Visit>
DEVICE void for_keys(const SelectParams &p, HeadRow row, Visit visit) {
  const Place place = query_place(&p, row.token);
  const int head = row.head / group_size(&p.q, &p.k);
  for (int slot = 0; slot < p.indices.shape[3]; slot++) {
    const int start = slot_start(&p, row.batch, row.token, head, slot, place.position);
    const int end = start < 0 ? start : min(start + (int)p.block, place.position + 1);
    for (int key = start; key < end; key++) {
      const HeadRow at = {row.batch, place.first_key + key, head};
      visit(load_line(p.k, at), load_line(p.v, at));
    }
  }
}

// In base 2, and rounded alike in forward and backward.
DEVICE float score_of(const SelectParams &p, const Line &q, const Line &k) {
  return __fmul_rn(dot(q, k), (float)p.scale * LOG2_E);
}

static __global__ void __launch_bounds__(THREADS)
    attend_plainly(const __grid_constant__ SelectParams p) {
  const int64_t number = (int64_t)blockIdx.x * WARPS + threadIdx.x / 32;
  if (number >= head_row_count(&p)) return;
  const HeadRow row = head_row(p.q, number);
  const Line q = load_line(p.q, row);
  Line o = {};
  float peak = LOWEST_PEAK, total = 0;
  for_keys(p, row, [&](const Line &k, const Line &v) {
    const float score = score_of(p, q, k), next = fmaxf(peak, score);
    const float decay = exp2f(peak - next), weight = exp2f(score - next);
    mix(o, decay, weight, v);
    total = total * decay + weight, peak = next;
  });
  write_line(p, row, o, peak, total);
}

struct Query {
  Line q, dout;
  RowFacts facts;
};

DEVICE Query load_query(const Plan &plan, HeadRow row) {
  return {load_line(plan.p.q, row), load_line(plan.p.dout, row), *facts_of(&plan, row)};
}

// The gated probability, and the gradient of q.k.
DEVICE float2 differentiate(const Plan &plan, const Query &query, const Line &k, const Line &v) {
  const float scale = (float)plan.p.scale;
  const float weight = query.facts.factor *
                       exp2f(fminf(score_of(plan.p, query.q, k) - query.facts.row_max, MAX_LAG));
  return make_float2(weight, scale * weight * (dot(query.dout, v) - query.facts.delta));
}

static __global__ void __launch_bounds__(THREADS)
    find_query_gradients(const __grid_constant__ Plan plan) {
  const int64_t number = (int64_t)blockIdx.x * WARPS + threadIdx.x / 32;
  if (number >= head_row_count(&plan.p)) return;
  const HeadRow row = head_row(plan.p.q, number);
  const Query query = load_query(plan, row);
  Line dq = {};
  for_keys(plan.p, row, [&](const Line &k, const Line &v) {
    mix(dq, 1, differentiate(plan, query, k, v).y, k);
  });
  store_line(plan.p.dq, row, dq);
}

DEVICE void add_line(float *sums, const Tensor &model, HeadRow key, const Line &line) {
  if (!sums) return;
  sums += ((key.batch * model.shape[1] + key.token) * model.shape[2] + key.head) *
          summed_width(model.shape[3]);
  for_share(model.shape[3], [&](int i, int column) { atomicAdd(sums + column, line.x[i]); });
}

DEVICE void add_key_gradients(const Plan &plan, const Item &item, int key) {
  const Window window = window_of(&plan, item.window);
  const HeadRow at = {window.batch, key, window.head};
  const Line k = load_line(plan.p.k, at), v = load_line(plan.p.v, at);
  const int *entries = plan.entries + (int64_t)item.window * plan.window_pairs + item.first_entry;
  Line dk = {}, dv = {};
  for (int entry = 0; entry < item.entries; entry++) {
    const int token = window.first_token + divide(entries[entry], plan.by_slots);
    if (key > token + item.shift) continue;
    Line pair_dk = {}, pair_dv = {};  // summing in two levels keeps long sums accurate
    for (int head = 0; head < plan.group; head++) {
      const Query query = load_query(plan, {window.batch, token, window.head * plan.group + head});
      const float2 factors = differentiate(plan, query, k, v);
      mix(pair_dv, 1, factors.x, query.dout);
      mix(pair_dk, 1, factors.y, query.q);
    }
    mix(dk, 1, 1, pair_dk), mix(dv, 1, 1, pair_dv);
  }
  add_line(plan.dk_sums, plan.p.k, at, dk);
  add_line(plan.dv_sums, plan.p.v, at, dv);
}

static __global__ void __launch_bounds__(THREADS)
    find_key_gradients(const __grid_constant__ Plan plan) {
  const int64_t keys = (int64_t)plan.queues[plan.chunk].items * plan.piece;
  for (int64_t i = blockIdx.x * WARPS + threadIdx.x / 32; i < keys; i += gridDim.x * WARPS) {
    const Item item = plan.items[plan.chunk * plan.chunk_items + (i >> plan.piece_log2)];
    const int key = (int)i & (plan.piece - 1);
    if (key < item.keys) add_key_gradients(plan, item, item.first_key + key);
  }
}

static Grid warp_per_row(const SelectParams *p) {
  return {ceil_div(head_row_count(p), WARPS), THREADS};
}

Status select_plain_fwd(const SelectParams *p, const Call *call) {
  return launch<attend_plainly>(call, warp_per_row(p), *p);
}

Status select_plain_bwd(const Plan *plan, const Call *call) {
  if (plan->chunk == 0 && given(&plan->p.dq))
    TRY(launch<find_query_gradients>(call, warp_per_row(&plan->p), *plan));
  if (!plan->dk_sums && !plan->dv_sums) return OK;
  const int64_t blocks = min64(plan->chunk_items * plan->piece / WARPS, 64 * call->multiprocessors);
  return launch<find_key_gradients>(call, {blocks, THREADS}, *plan);
}
