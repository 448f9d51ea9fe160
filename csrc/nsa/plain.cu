// Selection without tensor cores: exact in fp32, and able to read any layout.
//
// A warp holds one line of up to 256 elements, eight to a lane. For o and dq that is a query head,
// which walks its keys; for dk and dv it is a key, which walks the rows of an item.
#include "cuda/launch.cuh"
#include "cuda/reduce.cuh"
#include "nsa/plan.cuh"
#include "nsa/runs.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS, SHARE = NSA_MAX_HEAD_SIZE / 32;

struct Line {
  float x[SHARE];
};

// Calls visit(i, column) for this lane's elements of a line.
template <typename Visit>
DEVICE void for_share(int64_t width, Visit visit) {
#pragma unroll
  for (int i = 0; i < SHARE; i++) {
    const int column = 32 * i + threadIdx.x % 32;
    if (column < width) visit(i, column);
  }
}

DEVICE Line load_line(const Tensor &t, HeadRow row) {
  Line line = {};
  const int64_t offset = offset_of(t, row);
  for_share(t.shape[3],
            [&](int i, int c) { line.x[i] = load_float(&t, offset + c * t.stride[3]); });
  return line;
}

DEVICE void store_line(const Tensor &t, HeadRow row, const Line &line) {
  const int64_t offset = offset_of(t, row);
  for_share(t.shape[3],
            [&](int i, int c) { store_float(&t, offset + c * t.stride[3], line.x[i]); });
}

DEVICE float dot(const Line &a, const Line &b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < SHARE; i++) sum += a.x[i] * b.x[i];
  return warp_sum(sum);
}

// to = keep * to + factor * from
DEVICE void mix(Line &to, float keep, float factor, const Line &from) {
#pragma unroll
  for (int i = 0; i < SHARE; i++) to.x[i] = keep * to.x[i] + factor * from.x[i];
}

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

static __global__ void __launch_bounds__(THREADS)
    attend_plainly(const __grid_constant__ SelectParams p) {
  const int64_t number = (int64_t)blockIdx.x * WARPS + threadIdx.x / 32;
  if (number >= element_count(&p.lse)) return;
  const HeadRow row = head_row(p.q, number);
  const Line q = load_line(p.q, row);
  Line o = {};
  float peak = LOWEST_PEAK, total = 0;
  for_keys(p, row, [&](const Line &k, const Line &v) {
    const float score = dot(q, k) * (float)p.scale, next = fmaxf(peak, score);
    const float decay = expf(peak - next), weight = expf(score - next);
    mix(o, decay, weight, v);
    total = total * decay + weight, peak = next;
  });
  mix(o, total == 0 ? 0 : 1 / total, 0, {});
  if (threadIdx.x % 32 == 0) store_float(&p.lse, offset_of(p.lse, row), peak + logf(total));
  store_line(p.branches[0].o, row, o);
  if (!is_padding(&p.cu_q, row.token, p.q.shape[1])) {
    mix(o, gate_of(p.branches[0], row), 0, {});
    for (int b = 1; b < BRANCHES; b++) {
      const Branch &branch = p.branches[b];
      if (given(&branch.o)) mix(o, 1, gate_of(branch, row), load_line(branch.o, row));
    }
  }
  store_line(p.out, row, o);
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
  const float weight = query.facts.gate * exp2f(dot(query.q, k) * scale * LOG2_E - query.facts.lse);
  return make_float2(weight, scale * weight * (dot(query.dout, v) - query.facts.delta));
}

static __global__ void __launch_bounds__(THREADS)
    find_query_gradients(const __grid_constant__ Plan plan) {
  const int64_t number = (int64_t)blockIdx.x * WARPS + threadIdx.x / 32;
  if (number >= element_count(&plan.p.lse)) return;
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
  return {ceil_div(element_count(&p->lse), WARPS), THREADS};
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
