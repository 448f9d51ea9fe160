// The indexer's loss on CUDA: its launches, and the small kernels around that of index_loss.cuh.
#include "cuda/device.h"
#include "cuda/fill.h"
#include "nsa/head_rows.cuh"
#include "nsa/index_loss.cuh"

using namespace nsa;

constexpr int THREADS = 256;
constexpr int64_t SLAB_BYTES = 12 << 20;  // of queries and dq, to stay in L2
constexpr int MIN_LIST_TOKENS = 256;      // on average, to fill the steps and repay the keys' loads
constexpr int MAX_ITEM_TOKENS = 512, MAX_SLAB_SELECTIONS = 1 << 28;
constexpr int BLOCKS_PER_MULTIPROCESSOR = 8;  // to even out the work

struct MergeParams {
  const float *parts;  // [rows, count]
  float *lse;
  int64_t rows;
  int count;
};

static __global__ void __launch_bounds__(THREADS) merge_lse(const __grid_constant__ MergeParams p) {
  const int64_t row = ((int64_t)blockIdx.x * THREADS + threadIdx.x) / 8;
  const float *parts = p.parts + min64(row, p.rows - 1) * p.count;
  float max = -FLT_MAX, sum = 0;
  for (int i = threadIdx.x % 8; i < p.count; i += 8) max = fmaxf(max, parts[i]);
  max = warp_max<8>(max);
  for (int i = threadIdx.x % 8; i < p.count; i += 8) sum += expf(parts[i] - max);
  sum = warp_sum<8>(sum);
  if (row < p.rows && threadIdx.x % 8 == 0) p.lse[row] = max + logf(sum);
}

struct LargestParams {
  Tensor t, offsets;
  int64_t rows;
  float *largest;
};

// A warp takes a row. Those past the last offset may hold anything.
static __global__ void __launch_bounds__(THREADS)
    find_largest(const __grid_constant__ LargestParams p) {
  const int64_t number = ((int64_t)blockIdx.x * THREADS + threadIdx.x) / 32;
  if (number >= p.rows) return;
  const HeadRow at = head_row(p.t, number);
  if (is_padding(&p.offsets, at.token, p.t.shape[1])) return;
  float largest = 0;
  for (int column = lane_index(); column < p.t.shape[3]; column += 32) {
    const float size = fabsf(load_float(&p.t, offset_of(p.t, at) + column * p.t.stride[3]));
    largest = size <= FLT_MAX ? fmaxf(largest, size) : largest;
  }
  largest = warp_max(largest);
  if (lane_index() == 0) atomicMax((int *)p.largest, __float_as_int(largest));
}

struct NarrowParams {
  const double *from;
  float *to;
  int64_t count;
  int width, exact_width;
};

static __global__ void __launch_bounds__(THREADS) narrow(const __grid_constant__ NarrowParams p) {
  const int64_t i = (int64_t)blockIdx.x * THREADS + threadIdx.x, row = i / p.width;
  if (i < p.count) p.to[i] = (float)p.from[row * p.exact_width + exact_place(i - row * p.width)];
}

static Status measure(const Call *call, const Tensor *t, const Tensor *offsets, float *largest) {
  const LargestParams p = {*t, *offsets, element_count(t) / t->shape[3], largest};
  return launch<find_largest>(call, {ceil_div(32 * p.rows, THREADS), THREADS}, p);
}

static Status zeroed_scratch(const Call *call, int64_t bytes, void **memory) {
  TRY(scratch(call, bytes, memory));
  return cuda_zero(call, *memory, bytes);
}

static Status start_gradient(const Call *call, const Tensor *t, bool exact, double **sums) {
  if (element_count(t) == 0) return OK;
  if (!exact) return cuda_zero(call, t->data, 4 * element_count(t));
  return zeroed_scratch(call, 8 * element_count(t) / t->shape[3] * exact_width(*t), (void **)sums);
}

static Status finish_sums(const Call *call, const Tensor *t, const double *sums) {
  if (!sums) return OK;
  NarrowParams p = {sums, (float *)t->data, element_count(t), 1, 1};
  if (t->ndim == 4) p.width = (int)t->shape[3], p.exact_width = exact_width(*t);
  return launch<narrow>(call, {ceil_div(p.count, THREADS), THREADS}, p);
}

static bool on_wgmma(const SelectParams *p, const Call *call) {
  return has_feature(call, FEATURE_WGMMA) && p->q.dtype != F32;
}

// The portable tiles keep the widest heads within 99 KB of shared memory.
static int tile_keys(const SelectParams *p, const Call *call) {
  if (p->q.dtype == F32) return 32;
  return on_wgmma(p, call) && (!given(&p->indices) || p->block == 128) ? 128 : 64;
}

static Status run(const LossPlan *plan, const Call *call, int64_t blocks) {
  const SelectParams *p = &plan->lists.p;
  if (on_wgmma(p, call)) return ON_SM90(index_loss_sm90(plan, call, blocks, tile_keys(p, call)));
  return WITH_FLOAT_TYPE(p->q.dtype,
                         launch_index_loss<T, false, (is_f32<T> ? 32 : 64)>(plan, call, blocks));
}

static Status run_dense(LossPlan *plan, const Call *call) {
  const SelectParams *p = &plan->lists.p;
  plan->lists.kv_tiles = (int)tile_count(&p->cu_k, p->k.shape[1], tile_keys(p, call));
  const int64_t tiles = p->k.shape[0] * p->k.shape[2] * plan->lists.kv_tiles, rows = p->q.shape[1];
  const int64_t sequences = given(&p->cu_q) ? max64(sequence_count(&p->cu_q), 1) : 1;
  const int64_t wanted =
      max64(ceil_div(rows, sequences * MAX_ITEM_TOKENS),
            ceil_div(BLOCKS_PER_MULTIPROCESSOR * call->multiprocessors, max64(tiles, 1)));
  plan->splits = (int)min64(wanted, ceil_div(rows, TOKENS));
  return run(plan, call, tiles * plan->splits);
}

// Unlike selection, this keeps no weights, so one chunk holds every slab.
static void size_lists(LossPlan *plan, const Call *call) {
  Plan *lists = &plan->lists;
  const SelectParams *p = &lists->p;
  lists->tile_keys = (int)min64(p->block, tile_keys(p, call));
  lists->tile_keys_log2 = __builtin_ctz((unsigned)lists->tile_keys);
  lists->kv_tiles = (int)tile_count(&p->cu_k, p->k.shape[1], lists->tile_keys);
  const int selections = (int)(p->indices.shape[3] * p->block / lists->tile_keys);
  lists->token_selections = selections;
  lists->by_token_selections = make_divisor(selections);
  lists->lists = p->deterministic ? INDEX_WARPS : 1;

  const int64_t rows = p->q.shape[1], batch_heads = p->k.shape[0] * p->k.shape[2];
  const int64_t token_bytes = (int64_t)lists->group * row_bytes(p->q) + 6 * plan->x.q.shape[3];
  const int64_t seen_tiles = lists->kv_tiles / (given(&p->cu_k) ? sequence_count(&p->cu_k) + 1 : 2);
  // With kv_tiles selections or more, a slab's counters do not outnumber them.
  const int64_t least = max64(MIN_LIST_TOKENS * seen_tiles, lists->kv_tiles);
  const int64_t most = min64(max64(SLAB_BYTES / token_bytes, least / selections) + 1,
                             MAX_SLAB_SELECTIONS / selections);
  lists->slab_tokens = (int)ceil_div(rows, ceil_div(rows, most));
  lists->slab_selections = lists->slab_tokens * selections;
  lists->slabs_per_head = (int)ceil_div(rows, lists->slab_tokens);
  lists->chunk_slabs = lists->slabs = (int)(batch_heads * lists->slabs_per_head);

  const int64_t share =
      batch_heads * rows * selections / (BLOCKS_PER_MULTIPROCESSOR * call->multiprocessors);
  lists->item_entries = (int)min64(round_up(share + 1, TOKENS), MAX_ITEM_TOKENS);
  lists->chunk_items = lists->slabs * (min64(lists->kv_tiles, lists->slab_selections) +
                                       lists->slab_selections / lists->item_entries);
}

static Status run_listed(LossPlan *plan, const Call *call) {
  Plan *lists = &plan->lists;
  size_lists(plan, call);
  TRY(allocate_workspace(lists, call, false, false));
  TRY(invert_indices(lists, call));

  Tensor parts;
  const int64_t rows = element_count(&plan->x.divergence);
  const int count = lists->token_selections;
  const int64_t size = rows * count;
  TRY(scratch_tensor(call, F32, 1, &size, &parts));
  TRY(cuda_fill(call, &parts, -INFINITY));
  plan->x.lse = plan->x.divergence;  // which is written last
  plan->lse_parts = (float *)parts.data;
  TRY(run(plan, call, lists->chunk_items));
  const MergeParams merge = {plan->lse_parts, (float *)plan->x.lse.data, rows, count};
  TRY(launch<merge_lse>(call, {ceil_div(8 * rows, THREADS), THREADS}, merge));
  plan->lse_parts = nullptr;
  return run(plan, call, lists->chunk_items);
}

Status index_loss_cuda(IndexLossParams *params, const Call *call) {
  SelectParams *p = &params->attention;
  Indexer *x = &params->indexer;
  Tensor *inputs[] = {&p->q, &p->k, &x->q, &x->k};
  TRY(cuda_align_all_rows(call, inputs, COUNT_OF(inputs)));
  LossPlan plan = {};
  plan.lists.p = *p, plan.lists.group = group_size(&p->q, &p->k), plan.x = *x;
  plan.slices = (int)ceil_div(row_bytes(p->q), SLICE_BYTES);
  plan.index_slices = (int)ceil_div(row_bytes(x->q), SLICE_BYTES);
  plan.to_next_head = p->q.stride[2] * dtype_size(p->q.dtype) - (plan.slices - 1) * SLICE_BYTES;
  // The atomics in fp32 add whole vectors.
  const bool exact = p->deterministic || !rows_are_vectors(&x->dq) || !rows_are_vectors(&x->dk);
  const int64_t rows = element_count(&x->divergence);
  if (rows > 0) TRY(zeroed_scratch(call, 8 * rows, (void **)&plan.divergence));
  TRY(start_gradient(call, &x->dq, exact, &plan.dq));
  TRY(start_gradient(call, &x->dk, exact, &plan.dk));
  if (plan.dq || plan.dk) {
    TRY(zeroed_scratch(call, 2 * sizeof(float), (void **)&plan.largest));
    TRY(measure(call, &x->q, &p->cu_q, plan.largest));
    TRY(measure(call, &x->k, &p->cu_k, plan.largest + 1));
  }
  if (element_count(&p->q) > 0 && element_count(&p->k) > 0) {
    if (!given(&p->indices)) TRY(run_dense(&plan, call));
    if (element_count(&p->indices) > 0) TRY(run_listed(&plan, call));
  }
  TRY(finish_sums(call, &x->dq, plan.dq));
  TRY(finish_sums(call, &x->dk, plan.dk));
  return finish_sums(call, &x->divergence, plan.divergence);
}
