// Attention on CUDA: prepares the operands and picks each pass's kernel.
#include "attention/dispatch_sm80.cuh"
#include "attention/scheduler.cuh"
#include "core/specialists.h"
#include "cuda/device.h"
#include "cuda/fill.h"
#include "cuda/tensor_map.h"

using namespace attention;

constexpr int64_t MAX_COPIED_BIAS = 1 << 26;  // elements

// With key_lengths, TMA sees the entries of k or v as one run of rows.
static bool is_run_of_rows(const Tensor *t) {
  if (t->shape[0] == 1) return true;
  return t->stride[1] > 0 && t->stride[0] % t->stride[1] == 0 &&
         t->shape[0] * (t->stride[0] / t->stride[1]) + t->shape[1] <= PACKED_ROWS;
}

static bool uses_wgmma(const Params &p, const Call *call) {
  const Tensor *const operands[] = {&p.a.q, &p.a.k, &p.a.v, &p.a.dout};
  for (const Tensor *t : operands) {
    if (given(t) && (!tma_can_address(t) || t->stride[1] * 2 >= MAX_PACKED_ROW_BYTES)) return false;
  }
  if (p.ragged && !(is_run_of_rows(&p.a.k) && is_run_of_rows(&p.a.v))) return false;
  return has_feature(call, FEATURE_WGMMA) && p.a.q.dtype != F32;
}

static Status zero_gradient(const Tensor *t, const Call *call) {
  const Tensor heads_first = transposed(*t, 1, 2);
  if (!is_contiguous(t) && !is_contiguous(&heads_first)) return cuda_fill(call, t, 0);
  return cuda_zero(call, t->data, element_count(t) * dtype_size(t->dtype));
}

// Gives their values to the rows of the outputs that no tile covers.
static Status fill_spare_rows(const Params &p, Pass pass, const Call *call) {
  const AttentionParams &a = p.a;
  if (pass == FWD)
    return fill_unpacked_rows(&a.cu_q, {{a.o, 0}, {a.lse, -INFINITY}, {a.lse_correction, 1}}, call);
  if (pass == BWD_DQ) return fill_unpacked_rows(&a.cu_q, {{a.dq, 0}}, call);
  if (!given(&a.key_lengths)) return fill_unpacked_rows(&a.cu_cmp, {{a.dk, 0}, {a.dv, 0}}, call);
  TRY(zero_gradient(&a.dk, call));
  return zero_gradient(&a.dv, call);
}

// Takes the pass's scratch, and readies its outputs.
static Status prepare_pass(Params *p, Pass pass, const Call *call) {
  for (int output = 0; output < 2; output++)
    p->output_vectors[output] = rows_are_vectors(pass_output(*p, pass, output));
  if (!adds_output(*p, pass)) TRY(fill_spare_rows(*p, pass, call));
  return uses_wgmma(*p, call) && has_large_head(*p) ? ON_SM90(reserve_stash_sm90(p, pass, call))
                                                    : OK;
}

static Status run_pass(const Params &p, Pass pass, const Call *call) {
  if (!uses_wgmma(p, call)) {
    if (!has_shape_sm80(p, pass)) return generic_sm80(p, pass, call);
    return pass == FWD ? fwd_sm80(p, call) : bwd_sm80(p, nullptr, call);
  }
  if (has_large_head(p)) return ON_SM90(large_head_sm90(p, pass, call));
  return ON_SM90((pass == FWD ? fwd_sm90 : pass == BWD_DQ ? bwd_dq_sm90 : bwd_dkdv_sm90)(p, call));
}

// A bias whose rows are not aligned is read one element at a time. Unless it is large, a copy whose
// rows are repays itself.
static Status align_bias(Params *p, const Call *call) {
  Tensor own = p->a.mask;
  for (int d = 0; d < 3; d++) own.shape[d] = own.stride[d] ? own.shape[d] : 1;
  if (!is_likely_biased(*p) || own.stride[3] == 0 || element_count(&own) > MAX_COPIED_BIAS)
    return OK;
  TRY(cuda_align_rows(call, &own));
  p->a.mask.data = own.data;
  for (int d = 0; d < 4; d++) p->a.mask.stride[d] = p->a.mask.stride[d] ? own.stride[d] : 0;
  return OK;
}

static Status prepare(Params *p, const AttentionParams *a, const Call *call) {
  *p = {*a};
  p->scale = (float)a->scale;
  p->softcap = (float)a->softcap;
  p->drop_below = dropout_threshold(a);
  p->keep_factor = (float)(1 / (1 - a->dropout_p));
  p->pool = make_divisor(a->pool);
  p->group = make_divisor(a->q.shape[2] / a->k.shape[2]);
  p->page = make_divisor(max64(a->k.shape[1], 1));
  p->pack = p->splits = make_divisor(1);
  p->split_heads = (int)p->group.value;
  p->block_shift = a->block > 0 ? __builtin_ctzll(a->block) : 0;

  if (a->pool > 1) p->a.left = UNBOUNDED, p->a.right = 0;
  if (a->pool == 1) p->a.tokens = a->keys;
  if (a->keys == 0) p->a.mask = {};
  p->ragged = given(&a->cu_q) || given(&a->key_lengths);
  p->plain = a->q.dtype != F32 && p->scale > 0 && p->softcap == 0 && !given(&a->slopes);
  p->bare_rows = !given(&a->lse) && !given(&a->lse_correction) && !given(&a->seed);
  Tensor *const operands[] = {&p->a.q, &p->a.k, &p->a.v, &p->a.dout};
  TRY(cuda_align_all_rows(call, operands, COUNT_OF(operands)));
  const Tensor *mask = &p->a.mask;
  if (mask->dtype == a->q.dtype && !given(&a->cu_q) && uses_wgmma(*p, call) &&
      !has_large_head(*p)) {
    TRY(align_bias(p, call));
    p->stages_bias =
        mask->stride[3] == 1 && mask->stride[2] == (int)mask->stride[2] && lines_aligned(mask, 3);
  }
  return summarise_mask(p, call);
}

Status attention_fwd_cuda(const AttentionParams *a, const Call *call) {
  Params p;
  TRY(prepare(&p, a, call));
  TRY(prepare_pass(&p, FWD, call));
  return run_pass(p, FWD, call);
}

// Causal tiles of keys differ in length, and so drift apart from one head of the group to the next.
// The portable single pass then loses q, do and the sums of dq from L2, unless a tile has few
// heads. Cards with less shared memory than an A100 multiply too slowly for that to matter.
static int splits_for_cache(const Params &p, const Call *call) {
  constexpr int64_t CACHED_BYTES = 24 << 20, SCRATCH_BYTES = 1 << 30;
  const int64_t *k = p.a.k.shape, v = p.a.v.shape[3], rows = mean_length(p, false);
  if (!is_roomy(call) || p.a.right >= UNBOUNDED || p.a.left < rows || p.a.pool > 1) return 1;
  const int64_t wanted = ceil_div(p.group.value * rows * (6 * k[3] + 2 * v), CACHED_BYTES);
  const int64_t split_bytes = max64(k[0] * k[1] * k[2] * (k[3] + v) * 4, 1);
  int splits = 1;
  for (int n = 2; n <= (int)p.group.value && splits < wanted; n++) {
    if (p.group.value % n == 0 && n * split_bytes <= SCRATCH_BYTES) splits = n;
  }
  return splits;
}

// Splits the groups into at least `splits` parts, and more where few keys would leave most of the
// GPU idle. dk and dv then become scratch with a head for each part.
static Status split_groups(Params *p, const Call *call, int splits = 1) {
  const int64_t *k = p->a.k.shape, tiles = k[0] * k[2] * ceil_div(k[1], 128);
  const int group = (int)p->group.value;
  while (splits < group && (tiles * splits < 2 * call->multiprocessors || group % splits)) splits++;
  p->splits = make_divisor(splits);
  p->split_heads = group / splits;
  Tensor *const outputs[] = {&p->a.dk, &p->a.dv};
  for (Tensor *t : outputs) {
    const int64_t shape[4] = {k[0], k[1], k[2] * splits, t->shape[3]};
    if (splits > 1 && given(t)) TRY(scratch_tensor(call, F32, 4, shape, t));
  }
  return OK;
}

// Each sequence pads the sums of dq to a multiple of 16 or 64 rows, so very short ones are left
// out.
static bool allows_single_pass(const Params &p, const Call *call) {
  const bool has_kernel = uses_wgmma(p, call) ? widest_head(p) <= MAX_SINGLE_PASS_HEAD
                                              : has_shape_sm80(p, BWD_DKDV) && !given(&p.a.pattern);
  return has_kernel && !p.a.deterministic && mean_length(p, false) >= 32;
}

// Whether the rows are long and many enough to repay Hopper's single pass for its fp32 sums.
static bool prefers_single_pass(const Params &p) {
  const int64_t keys =
      min64(mean_visible_keys(p), given(&p.a.pattern) ? p.a.pattern_keys : INT64_MAX);
  const int64_t width = widest_head(p), seen = min64(mean_length(p, false), keys);
  // Two passes do a score's other work twice.
  if (!p.plain || given(&p.a.seed) || is_likely_biased(p)) return width > 32 && seen >= 256;
  return width > 64 ? seen >= 3072 : width > 32 && seen >= 512 && mean_length(p, false) >= 1024;
}

// Undoes split_groups.
static Status join_groups(const AttentionParams &a, const Params &keys, const Call *call) {
  if (keys.splits.value == 1) return OK;
  if (given(&a.dk)) TRY(sum_splits(&a.dk, &keys.a.dk, a.accumulate, call));
  return given(&a.dv) ? sum_splits(&a.dv, &keys.a.dv, a.accumulate, call) : OK;
}

static Status run_single_pass(Params queries, const Call *call) {
  Params keys = queries;
  const bool hopper = uses_wgmma(keys, call);
  if (!hopper) TRY(split_groups(&keys, call, splits_for_cache(keys, call)));
  TRY(prepare_pass(&keys, BWD_DKDV, call));
  TRY(prepare_pass(&queries, BWD_DQ, call));
  if (hopper) return ON_SM90(bwd_sm90(queries, keys, call));
  TRY(compute_delta(queries, call));
  TRY(bwd_sm80(keys, &queries, call));
  return join_groups(queries.a, keys, call);
}

static Status run_two_passes(Params queries, bool query_pass, bool key_pass, const Call *call) {
  // The allocator relies on stream order, which an independent kernel does not keep. So all scratch
  // is taken before the delta kernel, which does.
  Params keys = queries;
  keys.independent = query_pass, keys.counters++;
  if (key_pass) TRY(split_groups(&keys, call));
  if (key_pass) TRY(prepare_pass(&keys, BWD_DKDV, call));
  if (query_pass) TRY(prepare_pass(&queries, BWD_DQ, call));
  TRY(compute_delta(queries, call));
  if (query_pass) TRY(run_pass(queries, BWD_DQ, call));
  if (key_pass) TRY(run_pass(keys, BWD_DKDV, call));
  return join_groups(queries.a, keys, call);
}

Status attention_bwd_cuda(const AttentionParams *a, const Call *call) {
  Params p;
  TRY(prepare(&p, a, call));
  const bool query_pass = given(&a->dq), key_pass = element_count(&a->dk) || element_count(&a->dv);
  const int64_t rows = element_count(&a->lse);
  TRY(scratch(call, rows * sizeof(float) + BWD_COUNTERS * sizeof(int), (void **)&p.delta));
  p.counters = (int *)(p.delta + rows);
  if (given(&a->gate)) TRY(fold_gates(&p, call));
  const bool single =
      query_pass && key_pass && allows_single_pass(p, call) &&
      use_specialist(FUSED_BACKWARD, !uses_wgmma(p, call) || prefers_single_pass(p));
  TRY(single ? run_single_pass(p, call) : run_two_passes(p, query_pass, key_pass, call));
  TRY(compute_sink_gradients(p, call));
  return element_count(&a->dmask) ? bias_bwd_sm80(p, call) : OK;
}
