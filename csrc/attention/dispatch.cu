// Attention on CUDA: prepares the operands, divides the work and picks each pass's kernel.
#include "attention/params.cuh"
#include "core/specialists.h"
#include "cuda/device.h"
#include "cuda/tensor_map.h"

using namespace attention;

constexpr int64_t FUSED_LENGTH = 4096;

static bool uses_wgmma(const Params &p, const Call *call) {
  const Tensor *const operands[] = {&p.a.q, &p.a.k, &p.a.v, &p.a.dout};
  for (const Tensor *t : operands) {
    if (given(t) && (!tma_can_address(t) || t->stride[1] * 2 >= MAX_PACKED_ROW_BYTES)) return false;
  }
  return has_feature(call, FEATURE_WGMMA) && p.a.q.dtype != F32 && !given(&p.a.seed);
}

// Takes the pass's scratch, and zeroes the rows of its outputs that belong to no sequence.
static Status prepare_pass(Params *p, Pass pass, const Call *call) {
  for (int output = 0; output < 2; output++) {
    if (!writes_output(*p, pass, output)) continue;
    const Tensor *t = pass_output(*p, pass, output);
    p->output_vectors[output] = rows_are_vectors(t);
    if (adds_output(*p, pass)) continue;
    TRY(fill_unpacked_rows(t, pass == BWD_DKDV ? &p->a.cu_cmp : &p->a.cu_q, 0, call));
  }
  return uses_wgmma(*p, call) && has_large_head(*p, pass)
             ? ON_SM90(reserve_stash_sm90(p, pass, call))
             : OK;
}

static Status run_pass(const Params &p, Pass pass, const Call *call) {
  if (!uses_wgmma(p, call)) return generic_sm80(p, pass, call);
  if (has_large_head(p, pass)) return ON_SM90(large_head_sm90(p, pass, call));
  return ON_SM90(pass == FWD ? fwd_sm90(p, call) : bwd_two_pass_sm90(p, pass, call));
}

static Status prepare(Params *p, const AttentionParams *a, const Call *call) {
  *p = {*a};
  p->scale = (float)a->scale;
  p->softcap = (float)a->softcap;
  p->pool = make_divisor(a->pool);
  p->group = make_divisor(a->q.shape[2] / a->k.shape[2]);
  p->splits = make_divisor(1);
  p->block_shift = a->block > 0 ? __builtin_ctzll(a->block) : 0;

  if (a->pool > 1) p->a.left = UNBOUNDED, p->a.right = 0;
  if (a->pool == 1) p->a.tokens = a->k.shape[1];
  p->plain = a->q.dtype != F32 && p->scale > 0 && p->softcap == 0 && !given(&a->slopes);
  Tensor *const operands[] = {&p->a.q, &p->a.k, &p->a.v, &p->a.dout};
  TRY(cuda_align_all_rows(call, operands, COUNT_OF(operands)));
  return summarise_mask(p, call);
}

// Views [B, 1, HQ, ...] as [B, group, H, ...].
static void lay_heads_along_rows(Tensor *t, int64_t heads) {
  if (!given(t)) return;
  const int64_t group = t->shape[2] / heads, step = t->stride[2];
  t->shape[1] = group, t->stride[1] = step;
  t->shape[2] = heads, t->stride[2] = heads > 1 ? group * step : 0;
}

static void keep_rows(Tensor *t, Range rows) {
  t->data = (char *)t->data + rows.begin * t->stride[1] * dtype_size(t->dtype);
  t->shape[1] = rows.end - rows.begin;
  if (t->shape[1] == 1) t->stride[1] = 0;
}

// The heads of a lone query all see the same keys. As the rows of one tile they share each load.
static AttentionParams with_heads_as_rows(AttentionParams a) {
  const int64_t heads = a.k.shape[2];
  if (a.q.shape[1] > 1 || a.q.shape[2] == heads || given(&a.cu_q) || given(&a.mask) ||
      given(&a.pattern) || given(&a.slopes) || given(&a.seed))
    return a;
  const Sequence sequence = attention_sequence(&a, 0);
  const Range keys = visible_keys(&a, &sequence, 0);
  if (keys.end <= keys.begin || !use_specialist(HEADS_AS_ROWS, true)) return a;
  keep_rows(&a.k, keys), keep_rows(&a.v, keys);
  Tensor *const by_head[] = {&a.q, &a.o, &a.lse, &a.lse_correction};
  for (Tensor *t : by_head) lay_heads_along_rows(t, heads);
  a.left = a.right = UNBOUNDED, a.pool = 1;
  return a;
}

Status attention_fwd_cuda(const AttentionParams *params, const Call *call) {
  const AttentionParams viewed = with_heads_as_rows(*params), *a = &viewed;
  Params p;
  TRY(prepare(&p, a, call));

  TRY(prepare_pass(&p, FWD, call));
  TRY(fill_unpacked_rows(&a->lse_correction, &a->cu_q, 1, call));
  TRY(fill_unpacked_rows(&a->lse, &a->cu_q, -INFINITY, call));
  return run_pass(p, FWD, call);
}

// Few keys and large groups would leave most of the GPU idle. The groups are then split, and dk and
// dv become scratch with a head for each part.
static Status split_groups(Params *p, const Call *call) {
  const int64_t *k = p->a.k.shape, tiles = k[0] * k[2] * ceil_div(k[1], 128);
  const int group = (int)p->group.value;
  int splits = 1;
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

// Each sequence pads the sums of dq to a multiple of 64 rows, so very short ones are left out.
static bool can_fuse(const Params &p, const Call *call) {
  const int64_t width = widest_head(p),
                sequences = given(&p.a.cu_q) ? sequence_count(&p.a.cu_q) : 1;
  const bool additive = given(&p.a.mask) && p.a.mask.dtype != BOOL;
  return uses_wgmma(p, call) && !p.a.deterministic && !p.a.accumulate && !additive &&
         !given(&p.a.pattern) && width > MAX_FUSED_BWD / 2 && width <= MAX_FUSED_BWD &&
         p.a.q.shape[1] >= 32 * sequences;
}

// Whether the rows are long and many enough to repay the fused pass for its traffic in fp32 sums.
static bool has_long_rows(const Params &p) {
  const int64_t sequences = given(&p.a.cu_q) ? max64(sequence_count(&p.a.cu_q), 1) : 1;
  const int64_t queries = p.a.q.shape[1] / sequences, keys = p.a.k.shape[1] / sequences;
  const int64_t middle = max64(keys - queries / 2, keys / 2);
  const int64_t seen = min64(p.a.left, middle) + min64(p.a.right, keys - middle);
  return min64(queries, seen) >= FUSED_LENGTH;
}

static Status run_fused_pass(Params queries, const Call *call) {
  Params keys = queries;
  TRY(prepare_pass(&keys, BWD_DKDV, call));
  TRY(prepare_pass(&queries, BWD_DQ, call));
  TRY(compute_delta(queries, call));
  return ON_SM90(bwd_sm90(queries, keys, call));
}

Status attention_bwd_cuda(const AttentionParams *a, const Call *call) {
  Params p;
  TRY(prepare(&p, a, call));
  const bool query_pass = given(&a->dq), key_pass = given(&a->dk) || given(&a->dv);
  const int64_t rows = element_count(&a->lse);
  TRY(scratch(call, rows * sizeof(float) + 2 * sizeof(int), (void **)&p.delta));
  p.counters = (int *)(p.delta + rows);
  if (query_pass && key_pass && can_fuse(p, call) &&
      use_specialist(FUSED_BACKWARD, has_long_rows(p)))
    return run_fused_pass(p, call);

  // The allocator relies on stream order, which an independent kernel does not keep. So all scratch
  // is taken before the delta kernel, which does.
  Params keys = p;
  keys.independent = query_pass;
  if (key_pass) TRY(split_groups(&keys, call));
  if (key_pass) TRY(prepare_pass(&keys, BWD_DKDV, call));
  if (query_pass) TRY(prepare_pass(&p, BWD_DQ, call));
  TRY(compute_delta(p, call));
  if (query_pass) TRY(run_pass(p, BWD_DQ, call));
  if (key_pass) TRY(run_pass(keys, BWD_DKDV, call));
  if (keys.splits.value > 1 && given(&a->dk))
    TRY(sum_splits(&a->dk, &keys.a.dk, a->accumulate, call));
  if (keys.splits.value > 1 && given(&a->dv))
    TRY(sum_splits(&a->dv, &keys.a.dv, a->accumulate, call));
  return given(&a->dmask) ? bias_bwd_sm80(p, call) : OK;
}
