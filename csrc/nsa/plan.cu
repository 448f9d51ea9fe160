// Sizes selection's work on CUDA, and launches its kernels chunk by chunk.
#include "nsa/plan.cuh"

#include "core/specialists.h"
#include "cuda/device.h"

constexpr int64_t SCRATCH_BYTES = 1 << 30;  // of weights
constexpr int64_t WINDOW_BYTES = 12 << 20;  // of queries, and in backward of dout too
constexpr int64_t SPLIT_BYTES = 128 << 20;
// Per sequence. Decoding has too few tiles to fill the device, and few pairs that share a piece.
constexpr int FEWEST_DENSE_ROWS = 32, MOST_SPLIT_ROWS = 4;
constexpr int FEWEST_ITEM_ROWS = 256, MOST_ITEM_ROWS = 4096, ITEMS_PER_MULTIPROCESSOR = 8;

// The tensor-core kernels address a head's rows by 32-bit counts of 16 bytes.
static bool within_reach(const Tensor *t) {
  return t->shape[1] * t->stride[1] + t->shape[2] * t->stride[2] < 8LL * UINT32_MAX;
}

static bool on_tensor_cores(const SelectParams *p) {
  return p->q.dtype != F32 && p->indices.shape[3] > 0 && element_count(&p->k) > 0 &&
         within_reach(&p->q) && within_reach(&p->dout);
}

static bool suits_tma(const Tensor *t) {
  for (int d = 0; d < t->ndim; d++) {
    if (t->shape[d] > 1 && t->stride[d] == 0) return false;
  }
  return tma_can_address(t);
}

static Status align_inputs(SelectParams *p, const Call *call) {
  Tensor *inputs[] = {&p->q, &p->k, &p->v, &p->dout};
  return p->q.dtype == F32 ? OK : cuda_align_all_rows(call, inputs, COUNT_OF(inputs));
}

static int64_t token_weight_bytes(const Plan *plan) {
  return 2LL * plan->slots * plan->group * plan->piece;
}

// Results repeat if each element of dk and dv has one writer per launch: that is, if lists are not
// cut, and a chunk never holds two windows of one head.
static void size_windows(Plan *plan, const Call *call) {
  const SelectParams *p = &plan->p;
  const int64_t rows = p->q.shape[1], lines = p->k.shape[0] * p->k.shape[2];
  const int64_t room = max64(SCRATCH_BYTES / token_weight_bytes(plan), 1);  // so under 2^25 pairs
  const int64_t token_bytes = 2LL * plan->group * (p->q.shape[3] + p->dout.shape[3]);
  // The second term keeps a window's counters from outnumbering its pairs.
  const int64_t cached = max64(WINDOW_BYTES / token_bytes, plan->pieces / plan->slots);
  const int64_t most = min64(p->deterministic ? rows : round_up(cached + 1, 32), room);
  plan->window_tokens = (int)min64(round_up(ceil_div(rows, ceil_div(rows, most)), 32), most);
  plan->window_tokens = (int)min64(plan->window_tokens, rows);
  plan->window_pairs = plan->window_tokens * plan->slots;
  plan->windows_per_head = (int)ceil_div(rows, plan->window_tokens);
  plan->windows = (int)(lines * plan->windows_per_head);
  const bool alone = p->deterministic && plan->windows_per_head > 1;
  const int64_t chunks = ceil_div(plan->windows, alone ? 1 : room / plan->window_tokens);
  plan->chunk_windows = (int)ceil_div(plan->windows, chunks);

  const int64_t chunk_rows = (int64_t)plan->chunk_windows * plan->window_pairs * plan->group;
  const int64_t share = chunk_rows / call->multiprocessors / ITEMS_PER_MULTIPROCESSOR;
  const int64_t item_rows = clamp64(share, FEWEST_ITEM_ROWS, MOST_ITEM_ROWS);
  plan->item_entries =
      p->deterministic ? plan->window_pairs : (int)ceil_div(item_rows, plan->group);
  plan->chunk_items = plan->chunk_windows * (min64(plan->pieces, plan->window_pairs) +
                                             plan->window_pairs / plan->item_entries);
}

static int chunk_count(const Plan *plan) {
  return (int)ceil_div(plan->windows, plan->chunk_windows);
}

template <typename Element>
static void carve(Element **part, char **next, int64_t bytes) {
  *part = (Element *)*next;
  *next += bytes;
}

// One allocation, since each costs a call into torch.
static Status allocate(Plan *plan, const Call *call, bool weights, bool peaks) {
  const int64_t counters = (int64_t)plan->pieces * plan->lists;
  const int64_t rows = ((int64_t)plan->chunk_windows * plan->window_pairs + 1) * plan->group;
  const int64_t pair_bytes = round_up(4LL * plan->windows * plan->window_pairs, 256);
  const int64_t weight_bytes = weights ? round_up(2 * rows * plan->piece, 256) : 0;
  const int64_t peak_bytes = peaks ? round_up(8 * rows, 256) : 0;
  const int64_t item_bytes = chunk_count(plan) * plan->chunk_items * (int64_t)sizeof(Item);
  const int64_t fact_bytes = MOST_BOX_HEADS * (int64_t)sizeof(RowFacts);
  const int64_t zero_bytes = fact_bytes + chunk_count(plan) * (int64_t)sizeof(Queue);
  const int64_t counter_bytes = counters > SHARED_COUNTERS ? 4 * counters * plan->windows : 0;
  void *memory;
  TRY(scratch(call,
              weight_bytes + peak_bytes + 3 * pair_bytes + item_bytes + zero_bytes + counter_bytes,
              &memory));
  char *next = (char *)memory;
  if (weights) carve(&plan->weights, &next, weight_bytes);
  if (peaks) carve(&plan->peaks, &next, peak_bytes);
  carve(&plan->chosen, &next, pair_bytes);
  carve(&plan->first_keys, &next, pair_bytes);
  carve(&plan->entries, &next, pair_bytes);
  carve(&plan->items, &next, item_bytes);
  carve(&plan->no_facts, &next, fact_bytes);
  carve(&plan->queues, &next, zero_bytes - fact_bytes);
  if (counter_bytes) carve(&plan->counters, &next, counter_bytes);
  return cuda_zero(call, plan->no_facts, zero_bytes);
}

static bool can_stream_gradients(const SelectParams *p) {
  return p->k.shape[3] <= 192 && p->v.shape[3] <= 128 && suits_tma(&p->dout) && suits_tma(&p->k) &&
         suits_tma(&p->v);
}

// A box lies within one group.
static Status map_queries(Plan *plan, const Call *call) {
  const SelectParams *p = &plan->p;
  const bool backward = given(&p->dout);
  if (call->path != PATH_SM90 || !on_tensor_cores(p) || plan->group % 8 != 0 || !suits_tma(&p->q))
    return OK;
  if (backward && !can_stream_gradients(p)) return OK;
  plan->box_heads = plan->group % MOST_BOX_HEADS ? 8 : MOST_BOX_HEADS;
  const int heads[4] = {1, 1, plan->box_heads, 64}, keys[4] = {1, MAX_PIECE, 1, 64};
  TRY(make_tensor_map(&plan->q_map, &p->q, heads, 128));
  if (!backward) return OK;
  TRY(make_tensor_map(&plan->dout_map, &p->dout, heads, 128));
  TRY(make_tensor_map(&plan->k_map, &p->k, keys, 128));
  return make_tensor_map(&plan->v_map, &p->v, keys, 128);
}

static Status index_pairs(Plan *plan, const Call *call, bool weights, bool peaks) {
  const SelectParams *p = &plan->p;
  plan->piece = (int)min64(p->block, MAX_PIECE);
  plan->piece_log2 = __builtin_ctz((unsigned)plan->piece);
  plan->pieces = (int)key_tile_count(p, plan->piece);
  plan->group = group_size(&p->q, &p->k);
  plan->slots = (int)(p->indices.shape[3] * p->block / plan->piece);
  plan->by_group = make_divisor(plan->group);
  plan->by_slots = make_divisor(plan->slots);
  plan->lists = p->deterministic ? INDEX_WARPS : 1;
  size_windows(plan, call);
  TRY(map_queries(plan, call));
  TRY(allocate(plan, call, weights, peaks));
  return select_index(plan, call);
}

static Status select_blend(const Plan *plan, const Call *call, bool forward) {
  if (call->path == PATH_SM90 && suits_tma(forward ? &plan->p.v : &plan->p.k))
    return ON_SM90(select_blend_sm90(plan, call, forward));
  return select_blend_sm80(plan, call, forward);
}

static int64_t packed_sequences(const SelectParams *p) {
  return given(&p->cu_q) ? sequence_count(&p->cu_q) : 1;
}

// The first position at which gathering is cheaper than dense attention, or 0 if the dense kernel
// cannot serve the call. The costs are cycles of an H100's multiprocessor.
static int dense_limit(const SelectParams *p, const Call *call) {
  const int64_t group = group_size(&p->q, &p->k), slots = p->indices.shape[3];
  const bool fits = group >= FEWEST_DENSE_HEADS && group <= 64 && slots <= MOST_DENSE_SLOTS &&
                    p->block >= MAX_PIECE && p->k.shape[3] <= 128 && p->v.shape[3] <= 128;
  if (call->path != PATH_SM90 || !fits || !((float)p->scale > 1e-30F) ||
      p->q.shape[1] < FEWEST_DENSE_ROWS * packed_sequences(p))
    return 0;
  if (!suits_tma(&p->q) || !suits_tma(&p->k) || !suits_tma(&p->v)) return 0;
  const int64_t pair_cost = 240 * ceil_div(group, 16) + 17 * group;
  const int64_t piece_cost = 730 / (64 / group);  // per token
  return (int)min64(slots * p->block * pair_cost / piece_cost, MOST_DENSE_KEYS);
}

Status select_fwd_cuda(SelectParams *p, const Call *call) {
  TRY(align_inputs(p, call));
  if (!on_tensor_cores(p)) return select_plain_fwd(p, call);
  if (p->q.shape[1] <= MOST_SPLIT_ROWS * packed_sequences(p) &&
      split_scratch_bytes(p) <= SPLIT_BYTES && use_specialist(SPLIT_SELECTION, true))
    return select_split(p, call);
  Plan plan = {};
  plan.p = *p;
  plan.dense_limit = dense_limit(p, call);
  if (plan.dense_limit > 0) TRY(ON_SM90(select_dense_sm90(p, call, plan.dense_limit)));
  if (!given(&p->cu_q) && dense_positions(plan.dense_limit, p->k.shape[1]) >= p->k.shape[1])
    return OK;
  TRY(index_pairs(&plan, call, true, true));
  for (; plan.chunk < chunk_count(&plan); plan.chunk++) {
    TRY(call->path == PATH_SM90 ? ON_SM90(select_scores_sm90(&plan, call))
                                : select_scores_sm80(&plan, call));
    TRY(select_blend(&plan, call, true));
  }
  return OK;
}

// Zeroed fp32 memory in which `gradient` is summed.
static Status start_sums(const Call *call, const Tensor *gradient, float **sums) {
  if (element_count(gradient) == 0) return OK;
  const int64_t width = gradient->shape[3];
  const int64_t bytes = 4 * element_count(gradient) / width * summed_width(width);
  void *memory = gradient->data;
  if (gradient->dtype != F32 || summed_width(width) > width) TRY(scratch(call, bytes, &memory));
  *sums = (float *)memory;
  return cuda_zero(call, memory, bytes);
}

static Status finish_sums(const Call *call, const Tensor *gradient, float *sums) {
  if (!sums || sums == gradient->data) return OK;
  Tensor from = *gradient;
  from.dtype = F32, from.data = sums;
  for (int d = 0; d < 3; d++)
    from.stride[d] = from.stride[d] / from.shape[3] * summed_width(from.shape[3]);
  return cuda_copy(call, gradient, &from);
}

static Status select_key_gradients(const Plan *plan, const Call *call) {
  if (call->path != PATH_SM90) return select_key_gradients_sm80(plan, call);
  return ON_SM90(plan->box_heads ? select_streamed_key_gradients_sm90(plan, call)
                                 : select_key_gradients_sm90(plan, call));
}

static Status run_backward_chunks(Plan *plan, const Call *call) {
  const bool fast = on_tensor_cores(&plan->p), wants_dq = given(&plan->p.dq);
  TRY(index_pairs(plan, call, fast && wants_dq, false));
  for (; plan->chunk < chunk_count(plan); plan->chunk++) {
    if (!fast) {
      TRY(select_plain_bwd(plan, call));
      continue;
    }
    TRY(select_key_gradients(plan, call));
    if (wants_dq) TRY(select_blend(plan, call, false));
  }
  return OK;
}

Status select_bwd_cuda(SelectParams *p, const Call *call) {
  TRY(align_inputs(p, call));
  Plan plan = {};
  plan.p = *p;
  void *facts;
  TRY(scratch(call, head_row_count(p) * (int64_t)sizeof(RowFacts), &facts));
  plan.facts = (RowFacts *)facts;
  TRY(select_row_facts(&plan, call));
  TRY(start_sums(call, &p->dk, &plan.dk_sums));
  TRY(start_sums(call, &p->dv, &plan.dv_sums));
  if (element_count(&p->indices) == 0 || element_count(&p->k) == 0) {
    TRY(cuda_zero(call, p->dq.data, element_count(&p->dq) * dtype_size(p->dq.dtype)));
  } else if (given(&p->dq) || plan.dk_sums || plan.dv_sums) {
    TRY(run_backward_chunks(&plan, call));
  }
  TRY(finish_sums(call, &p->dk, plan.dk_sums));
  return finish_sums(call, &p->dv, plan.dv_sums);
}
