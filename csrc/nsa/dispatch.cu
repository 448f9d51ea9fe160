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
  return suits_tma(&keys) && lines_aligned(&keys, 3) && 2 * keys.stride[1] < MAX_PACKED_ROW_BYTES;
}

static bool suits_union_sm90(const SelectParams *p, const Call *call) {
  return has_feature(call, HOPPER_FEATURES) && group_size(&p->q, &p->k) <= WARPGROUP_ROWS &&
         p->indices.shape[3] <= MAX_HOPPER_SLOTS && (float)p->scale > MIN_SCALE &&
         suits_tma(&p->q) && suits_union_sm90(p->k) && suits_union_sm90(p->v);
}

// How many stragglers cost as much as the steps that would serve them all. Costs are cycles of an
// H100's multiprocessor. A straggler's is that of writing and reading its partial.
static int choose_quorum(const Unions *u, const Call *call) {
  const SelectParams *p = &u->p;
  if (!on_tensor_cores(p) || partials_shared_bytes(p) > call->shared_bytes) return 1;
  const int64_t sequences = packed_sequences(p), rows = p->q.shape[1];
  if (!use_specialist(UNION_SELECTION, rows >= MIN_UNION_ROWS * sequences || rows == p->k.shape[1]))
    return INT32_MAX;
  const int64_t k = round_up(p->k.shape[3], 64), v = round_up(p->v.shape[3], 64);
  const int64_t step = ceil_div(u->group, u->heads) * (250 + 2 * (k + v)) *
                       max64(p->block, u->step_keys) / MAX_TILE_KEYS;
  const int64_t straggler = 20 + u->group * (k / 32 + v / 4);
  const int64_t quorum = TUNE("Q", ceil_div(step, straggler));
  // Where even random choices reach it, stragglers are too few to pay for their launches.
  const int64_t votes = u->tokens * p->indices.shape[3] * max64(p->block, u->step_keys);
  return p->k.shape[1] * quorum * TUNE("SH", 100) / 100 <= votes ? 1 : (int)quorum;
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

// The window's steps run beside the merging of partials, which leaves the tensor cores idle.
static bool takes_window(const SelectBwdParams *all, const Unions *u) {
  const DenseBranch &near = all->dense[DENSE_WINDOW];
  return all->window <= MAX_UNION_WINDOW && u->quorum < INT32_MAX && suits_union_sm90(near.k) &&
         suits_union_sm90(near.v) && TUNE("FW", 1);
}

Status select_fwd_cuda(SelectBwdParams *all, const Call *call) {
  SelectParams *p = &all->selection;
  TRY(align_inputs(p, call));
  const int64_t keys = p->k.shape[1];
  if (on_tensor_cores(p) && suits_decoding(p)) {
    TRY(window_fwd(all, call));
    DecodeParams alone = {*p, {p->k}, {p->v}};
    return decode_cuda(&alone, call);
  }
  Unions u = {*p};
  u.vectors = outputs_are_vectors(p);
  bool hopper = on_tensor_cores(p) && suits_union_sm90(p, call);
  if (hopper) {
    TRY(ON_SM90(shape_union_sm90(&u)));
    u.quorum = choose_quorum(&u, call);
    const int64_t chosen = (int64_t)u.warpgroups * u.tokens * u.token_steps / u.quorum;
    hopper = min64(chosen, ceil_div(keys, u.step_keys)) <= MAX_HOPPER_STEPS;
  }
  if (!hopper) {
    TRY(shape_union_sm80(&u));
    u.quorum = choose_quorum(&u, call);
  }
  if (all->window > 0 && hopper && takes_window(all, &u)) {
    u.window = (int)all->window, u.near = all->dense[DENSE_WINDOW];
  } else {
    TRY(window_fwd(all, call));
  }
  // Listing the unions takes a launch, which pays only where tiles can skip many keys.
  if (u.quorum > 1 || 10 * keys > TUNE("UF", 15) * p->indices.shape[3] * p->block ||
      keys > MAX_HOPPER_STEPS * u.step_keys)
    TRY(find_unions(&u, call));
  return u.stragglers ? run_chunks(&u, hopper, call) : run_unions(&u, hopper, call);
}
