// Attention on CUDA: prepares the operands, divides the work and picks each pass's kernel.
#include "attention/problem.cuh"
#include "core/specialists.h"
#include "cuda/device.h"
#include "cuda/tensor_map.h"

constexpr int64_t SECTION_BYTES = 4 << 20;  // of streamed operands, which should stay in L2
constexpr int64_t FUSED_LENGTH = 4096;

Status plan_schedule(Problem *p, Pass pass, int rows, int columns, const Call *call) {
  const AttentionParams &a = p->a;
  const bool keys = pass == KEY_GRADIENT;
  const int64_t length = side_operand(*p, keys, 0)->shape[1];
  const int64_t tiles = given(&a.cu_q) ? packed_tile_count(keys ? &a.cu_cmp : &a.cu_q, length, rows)
                                       : ceil_div(length, rows);
  const int64_t heads = keys ? a.k.shape[2] * p->splits.value : a.q.shape[2],
                lanes = a.q.shape[0] * heads;
  REQUIRE(tiles * lanes <= INT32_MAX / 16, "q and k are too large: they make %lld tiles",
          (long long)(tiles * lanes));

  const int64_t head_bytes =
      side_operand(*p, !keys, 0)->shape[1] * (a.k.shape[3] + a.v.shape[3]) * dtype_size(a.k.dtype);
  const int64_t heads_cached = max64(SECTION_BYTES / head_bytes, 1);
  const int64_t section =
      min64(keys ? max64(heads_cached / p->split_heads, 1) : heads_cached * p->group.value, lanes);
  // The last section needs enough tiles for the short ones to even out the long ones. Wide heads
  // lose more to the cache than that gains.
  const int64_t last_items = (is_wide(*p, pass) ? 128 : 256) * call->multiprocessors / rows;
  const int64_t sections =
      max64(lanes - max64(ceil_div(last_items, tiles), section), 0) / section + 1;
  p->schedule = {(int)tiles,
                 (int)(tiles * lanes),
                 (int)sections,
                 make_divisor(heads),
                 make_divisor(section * tiles),
                 make_divisor(section),
                 make_divisor(lanes - (sections - 1) * section),
                 nullptr};
  p->granule = given(&a.pattern) ? (int)min64(a.block, columns) : columns;
  return OK;
}

static bool on_hopper(const Problem &p, const Call *call) {
  const Tensor *const operands[] = {&p.a.q, &p.a.k, &p.a.v, &p.a.dout};
  for (const Tensor *t : operands) {
    if (given(t) && (!tma_can_address(t) || t->stride[1] * 2 >= MAX_PACKED_ROW_BYTES)) return false;
  }
  return call->path == PATH_SM90 && p.a.q.dtype != F32 && !given(&p.a.seed);
}

// Takes the pass's scratch, and zeroes the rows of its outputs that belong to no sequence.
static Status prepare_pass(Problem *p, Pass pass, const Call *call) {
  for (int output = 0; output < 2; output++) {
    if (!writes_output(*p, pass, output)) continue;
    const Tensor *t = pass_output(*p, pass, output);
    p->output_vectors[output] = rows_are_vectors(t);
    if (adds_output(*p, pass)) continue;
    TRY(fill_unpacked_rows(t, pass == KEY_GRADIENT ? &p->a.cu_cmp : &p->a.cu_q, 0, call));
  }
  return on_hopper(*p, call) && is_wide(*p, pass) ? ON_SM90(reserve_stash_sm90(p, pass, call)) : OK;
}

static Status run_pass(const Problem &p, Pass pass, const Call *call) {
  if (!on_hopper(p, call)) return attention_sm80(p, pass, call);
  if (is_wide(p, pass)) return ON_SM90(attention_wide_sm90(p, pass, call));
  return ON_SM90(pass == FORWARD ? attention_fwd_sm90(p, call) : attention_bwd_sm90(p, pass, call));
}

static Status prepare(Problem *p, const AttentionParams *a, const Call *call) {
  *p = {*a};
  p->scale = (float)a->scale;
  p->softcap = (float)a->softcap;
  p->pool = make_divisor(a->pool);
  p->group = make_divisor(a->q.shape[2] / a->k.shape[2]);
  p->splits = make_divisor(1);
  p->block_shift = a->block > 0 ? __builtin_ctzll(a->block) : 0;

  if (a->pool > 1) p->a.left = UNBOUNDED, p->a.right = 0;
  if (a->pool == 1) p->a.tokens = a->k.shape[1];
  p->plain = p->scale > 0 && p->softcap == 0 && !given(&a->slopes);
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
  Tensor *const by_head[] = {&a.q, &a.o, &a.lse};
  for (Tensor *t : by_head) lay_heads_along_rows(t, heads);
  a.left = a.right = UNBOUNDED, a.pool = 1;
  return a;
}

Status attention_fwd_cuda(const AttentionParams *params, const Call *call) {
  const AttentionParams viewed = with_heads_as_rows(*params), *a = &viewed;
  Problem p;
  TRY(prepare(&p, a, call));

  TRY(prepare_pass(&p, FORWARD, call));
  TRY(fill_unpacked_rows(&a->lse, &a->cu_q, -INFINITY, call));
  return run_pass(p, FORWARD, call);
}

// Few keys and large groups would leave most of the GPU idle. The groups are then split, and dk and
// dv become scratch with a head for each part.
static Status split_groups(Problem *p, const Call *call) {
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
static bool can_fuse(const Problem &p, const Call *call) {
  const int64_t width = widest_head(p),
                sequences = given(&p.a.cu_q) ? sequence_count(&p.a.cu_q) : 1;
  return on_hopper(p, call) && !p.a.deterministic && !p.a.accumulate && !p.correction &&
         !given(&p.a.pattern) && width > MAX_FUSED_BWD / 2 && width <= MAX_FUSED_BWD &&
         p.a.q.shape[1] >= 32 * sequences;
}

// Whether the rows are long and many enough to repay the fused pass for its traffic in fp32 sums.
static bool has_long_rows(const Problem &p) {
  const int64_t sequences = given(&p.a.cu_q) ? max64(sequence_count(&p.a.cu_q), 1) : 1;
  const int64_t queries = p.a.q.shape[1] / sequences, keys = p.a.k.shape[1] / sequences;
  const int64_t middle = max64(keys - queries / 2, keys / 2);
  const int64_t seen = min64(p.a.left, middle) + min64(p.a.right, keys - middle);
  return min64(queries, seen) >= FUSED_LENGTH;
}

static Status run_fused_pass(Problem queries, const Call *call) {
  Problem keys = queries;
  TRY(prepare_pass(&keys, KEY_GRADIENT, call));
  TRY(prepare_pass(&queries, QUERY_GRADIENT, call));
  TRY(compute_delta(queries, call));
  return ON_SM90(attention_fused_sm90(queries, keys, call));
}

Status attention_bwd_cuda(const AttentionParams *a, const Call *call) {
  Problem p;
  TRY(prepare(&p, a, call));
  const bool additive = given(&a->mask) && a->mask.dtype != BOOL;
  const bool query_pass = given(&a->dq) || additive, key_pass = given(&a->dk) || given(&a->dv);
  const int64_t queries = element_count(&a->lse), floats = queries * (1 + additive);
  TRY(scratch(call, floats * sizeof(float) + 2 * sizeof(int), (void **)&p.delta));
  p.counters = (int *)(p.delta + floats);
  if (additive) p.correction = p.delta + queries;
  if (query_pass && key_pass && can_fuse(p, call) &&
      use_specialist(FUSED_BACKWARD, has_long_rows(p)))
    return run_fused_pass(p, call);

  // The allocator relies on stream order, which an independent kernel does not keep. So all scratch
  // is taken before the delta kernel, which does.
  Problem keys = p;
  keys.independent = query_pass && !additive;
  if (key_pass) TRY(split_groups(&keys, call));
  if (key_pass) TRY(prepare_pass(&keys, KEY_GRADIENT, call));
  if (query_pass) TRY(prepare_pass(&p, QUERY_GRADIENT, call));
  TRY(compute_delta(p, call));
  if (query_pass) TRY(run_pass(p, QUERY_GRADIENT, call));
  if (key_pass) TRY(run_pass(keys, KEY_GRADIENT, call));
  if (keys.splits.value > 1 && given(&a->dk))
    TRY(sum_splits(&a->dk, &keys.a.dk, a->accumulate, call));
  if (keys.splits.value > 1 && given(&a->dv))
    TRY(sum_splits(&a->dv, &keys.a.dv, a->accumulate, call));
  return given(&a->dmask) ? mask_gradient_sm80(p, call) : OK;
}
