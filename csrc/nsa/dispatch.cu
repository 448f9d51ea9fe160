// Selection's forward on CUDA: chooses the kernels, and launches them chunk by chunk.
#include "nsa/dispatch.cuh"

#include "core/specialists.h"
#include "nsa/decode.h"
#include "nsa/gated_sum.cuh"
#include "nsa/select_partials.cuh"

using namespace nsa;

extern template Status nsa::select_partials<true>(const Plan *, const Call *);
extern template Status nsa::select_partials<false>(const Plan *, const Call *);

// Query rows per sequence. A few rows make too few tiles to fill the device.
constexpr int MIN_UNION_ROWS = 32;

static int64_t packed_sequences(const SelectParams *p) {
  return given(&p->cu_q) ? sequence_count(&p->cu_q) : 1;
}

static bool suits_union_sm90(const Tensor &keys) {
  return suits_tma(&keys) && 2 * keys.stride[1] < MAX_PACKED_ROW_BYTES;
}

static bool suits_union_sm90(const SelectParams *p, const Call *call) {
  return has_feature(call, HOPPER_FEATURES) && group_size(&p->q, &p->k) <= WARPGROUP_ROWS &&
         p->indices.shape[3] <= MAX_HOPPER_SLOTS && (float)p->scale > MIN_SCALE &&
         suits_tma(&p->q) && suits_union_sm90(p->k) && suits_union_sm90(p->v);
}

// Of a warpgroup's step. Costs are cycles of an H100's multiprocessor.
static int64_t step_cost(const Unions *u) {
  const int64_t widths = round_up(u->p.k.shape[3], 64) + round_up(u->p.v.shape[3], 64);
  return ceil_div(u->group, u->heads) * (250 + 2 * widths) * u->step_keys / MAX_TILE_KEYS;
}

// How many stragglers cost as much as the steps that would serve them all. A straggler's is that of
// writing and reading its partial.
static int choose_quorum(const Unions *u, const Call *call) {
  const SelectParams *p = &u->p;
  if (!on_tensor_cores(p) || partials_shared_bytes(p) > call->shared_bytes) return 1;
  const int64_t sequences = packed_sequences(p), rows = p->q.shape[1];
  if (!use_specialist(UNION_SELECTION, rows >= MIN_UNION_ROWS * sequences || rows == p->k.shape[1]))
    return INT32_MAX;
  const int64_t k = round_up(p->k.shape[3], 64), v = round_up(p->v.shape[3], 64);
  const int64_t step = step_cost(u) * max64(p->block / u->step_keys, 1);
  const int64_t straggler = 20 + u->group * (k / 32 + v / 4);
  const int64_t quorum = ceil_div(step, straggler);
  // Where even random choices reach it in a sequence of the mean length, stragglers are too few to
  // pay for their launches.
  const int64_t votes = u->tokens * p->indices.shape[3] * max64(p->block, u->step_keys);
  return p->k.shape[1] * quorum <= votes * sequences ? 1 : (int)quorum;
}

// A chunk's first and last tiles may be found within these, whatever the offsets.
static void enter_chunk(Unions *u, const Plan *plan) {
  const int first = plan->chunk * plan->chunk_slabs;
  const int last = (int)min64(first + plan->chunk_slabs, plan->slabs) - 1;
  const int size = u->warpgroups * u->tokens;
  const auto tile_before = [&](int slab, int64_t token, int64_t more) {
    const int64_t index = min64((slab_of(plan, slab).first_token + token) / size + more, u->tiles);
    return (int64_t)(slab / plan->slabs_per_head) * u->tiles + index;
  };
  const int64_t spare = given(&u->p.cu_q) ? sequence_count(&u->p.cu_q) + 2 : 1;
  u->first_tile = tile_before(first, 0, 0);
  u->end_tile = tile_before(last, plan->slab_tokens - 1, spare);
  u->padded_tokens = plan->slabs_per_head * plan->slab_tokens;
  u->first_place = (int64_t)first * plan->slab_tokens;
  u->places = (last + 1 - first) * plan->slab_tokens;
}

static Status run_unions(const Unions *u, bool hopper, const Call *call) {
  return hopper ? ON_SM90(select_union_sm90(u, call)) : select_union_sm80(u, call);
}

static Status run_chunks(Unions *u, bool hopper, const Call *call) {
  Plan plan = {};
  plan.p = u->p, plan.stragglers = u->stragglers;
  plan.partials.vectors = (int)ceil_div(u->p.v.shape[3], QUAD_COLUMNS);
  TRY(plan_workspace(&plan, call, false, true));
  TRY(map_queries(&plan, call));
  TRY(invert_indices(&plan, call));
  u->partials = plan.partials;
  for (; plan.chunk < chunk_count(&plan); plan.chunk++) {
    TRY(has_feature(call, HOPPER_FEATURES) ? ON_SM90(select_partials<true>(&plan, call))
                                           : select_partials<false>(&plan, call));
    enter_chunk(u, &plan);
    TRY(run_unions(u, hopper, call));
  }
  return OK;
}

constexpr int MAX_PARTIAL_GROUP = 10;

// A partial is as wide as v, and P as a KV tile. For a wide group that outweighs the loads of v.
static bool prefers_two_passes(const Unions *u) {
  return u->group > MAX_PARTIAL_GROUP && u->p.block <= MAX_TILE_KEYS &&
         u->p.v.shape[3] > MAX_TILE_KEYS;
}

// Leaves out the tiles whose steps would cost more than the two passes, in the same cycles.
static void limit_unions(Unions *u) {
  const int64_t selection = 240 * ceil_div(u->group, 16) + 17 * u->group;
  const int64_t even = u->tokens * u->p.indices.shape[3] * selection / step_cost(u);
  const int steps = (int)min64(even, MAX_HOPPER_STEPS / u->warpgroups);
  u->most_work = (int)max64(u->warpgroups * steps * 7 / 8, 1);
  u->short_keys = (int)min64(even * 3 / 2, MAX_HOPPER_STEPS) * u->step_keys;
}

static Status run_two_passes(const SelectParams *p, const int *union_steps, const Call *call) {
  Plan plan = {};
  plan.p = *p, plan.union_steps = union_steps;
  TRY(plan_workspace(&plan, call, true, true));
  TRY(map_queries(&plan, call));
  TRY(invert_indices(&plan, call));
  for (; plan.chunk < chunk_count(&plan); plan.chunk++) {
    TRY(ON_SM90(select_qk_sm90(&plan, call)));
    TRY(ON_SM90(select_pv<true>(&plan, call, true)));
  }
  return OK;
}

// Listing the unions takes a launch, which pays only where tiles can skip many keys.
static bool needs_lists(const Unions *u) {
  const int64_t keys = u->p.k.shape[1];
  return u->quorum > 1 || (u->most_work > 0 && keys > u->short_keys) ||
         keys > MAX_HOPPER_STEPS * u->step_keys ||
         2 * keys > 5 * u->p.indices.shape[3] * u->p.block;
}

Status select_fwd_cuda(SelectParams *p, const Call *call) {
  TRY(align_inputs(p, call));
  if (on_tensor_cores(p) && suits_decoding(p)) {
    DecodeParams alone = {*p, {p->k}, {p->v}};
    return decode_cuda(&alone, call);
  }
  Unions u = {*p};
  u.vectors = outputs_are_vectors(p);
  bool hopper = on_tensor_cores(p) && suits_union_sm90(p, call);
  if (hopper) {
    TRY(ON_SM90(shape_union_sm90(&u)));
    u.quorum = choose_quorum(&u, call);
    if (use_specialist(TWO_PASS_SELECTION, prefers_two_passes(&u))) {
      if (u.quorum == INT32_MAX) return run_two_passes(p, nullptr, call);
      u.quorum = 1;
      limit_unions(&u);
    } else {
      const int64_t chosen = (int64_t)u.warpgroups * u.tokens * u.token_steps / u.quorum;
      hopper = min64(chosen, ceil_div(p->k.shape[1], u.step_keys)) <= MAX_HOPPER_STEPS;
    }
  }
  if (!hopper) {
    TRY(shape_union_sm80(&u, call));
    u.quorum = choose_quorum(&u, call);
  }
  if (needs_lists(&u)) TRY(find_unions(&u, call));
  if (u.stragglers) return run_chunks(&u, hopper, call);
  TRY(run_unions(&u, hopper, call));
  return u.most_work > 0 && p->k.shape[1] > u.short_keys ? run_two_passes(p, u.steps, call) : OK;
}
