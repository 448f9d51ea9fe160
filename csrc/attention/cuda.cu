// Attention on CUDA: prepares the operands, divides the work and picks each pass's kernel.
#include "attention/problem.cuh"
#include "cuda/device.h"
#include "cuda/tensor_map.h"

constexpr int64_t SECTION_BYTES = 4 << 20;  // of streamed operands, which should stay in L2

Status plan_schedule(Problem *p, Pass pass, int rows, int columns, const Call *call) {
  const AttentionParams &a = p->a;
  const bool keys = pass == KEY_GRADIENT;
  const int64_t length = side_operand(*p, keys, 0)->shape[1];
  const int64_t tiles = given(&a.cu_q) ? packed_tile_count(keys ? &a.cu_k : &a.cu_q, length, rows)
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

static bool suits_hopper(const Problem &p) {
  const Tensor *const operands[] = {&p.a.q, &p.a.k, &p.a.v, &p.a.dout};
  for (const Tensor *t : operands) {
    if (given(t) && (!can_map(t) || t->stride[1] * 2 >= MAX_PACKED_ROW_BYTES)) return false;
  }
  return p.a.q.dtype != F32 && !given(&p.a.seed);
}

static Status run_pass(Problem p, Pass pass, const Call *call) {
  for (int output = 0; output < 2; output++)
    p.output_vectors[output] = rows_are_vectors(pass_output(p, pass, output));
  if (call->path != PATH_SM90 || !suits_hopper(p)) return attention_sm80(p, pass, call);
  if (is_wide(p, pass)) {
    return ON_SM90(attention_wide_sm90(p, pass, call));
  }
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

Status attention_fwd_cuda(const AttentionParams *a, const Call *call) {
  Problem p;
  TRY(prepare(&p, a, call));

  TRY(fill_unpacked_rows(&a->o, &a->cu_q, 0, call));
  TRY(fill_unpacked_rows(&a->lse, &a->cu_q, -INFINITY, call));
  return run_pass(p, FORWARD, call);
}

// Few keys and large groups would leave most of the GPU idle, so the groups are then split.
static Status key_gradients(Problem p, const Call *call) {
  const int64_t tiles = p.a.k.shape[0] * p.a.k.shape[2] * ceil_div(p.a.k.shape[1], 128);
  const int group = (int)p.group.value;
  int splits = 1;
  while (splits < group && (tiles * splits < 2 * call->multiprocessors || group % splits)) splits++;
  p.splits = make_divisor(splits);
  p.split_heads = group / splits;
  const Tensor results[2] = {p.a.dk, p.a.dv};
  Tensor *const parts[2] = {&p.a.dk, &p.a.dv};
  for (int i = 0; i < 2; i++) {
    const int64_t *shape = results[i].shape;
    const int64_t split_shape[4] = {shape[0], shape[1], shape[2] * splits, shape[3]};
    if (splits > 1 && given(&results[i])) TRY(scratch_tensor(call, F32, 4, split_shape, parts[i]));
    TRY(fill_unpacked_rows(parts[i], &p.a.cu_k, 0, call));
  }
  TRY(run_pass(p, KEY_GRADIENT, call));
  for (int i = 0; i < 2; i++) {
    if (splits > 1 && given(&results[i])) TRY(sum_splits(&results[i], parts[i], call));
  }
  return OK;
}

Status attention_bwd_cuda(const AttentionParams *a, const Call *call) {
  Problem p;
  TRY(prepare(&p, a, call));
  const bool additive = given(&a->mask) && a->mask.dtype != BOOL;
  const int64_t queries = element_count(&a->lse);
  const int64_t floats = queries * (1 + additive);
  TRY(scratch(call, floats * sizeof(float) + 2 * sizeof(int), (void **)&p.delta));
  p.counters = (int *)(p.delta + floats);
  if (additive) p.correction = p.delta + queries;
  TRY(compute_delta(p, call));
  TRY(fill_unpacked_rows(&a->dq, &a->cu_q, 0, call));
  if (given(&a->dq) || additive) TRY(run_pass(p, QUERY_GRADIENT, call));
  p.independent = given(&a->dq) && !additive && !given(&a->cu_q);
  if (given(&a->dk) || given(&a->dv)) TRY(key_gradients(p, call));
  return given(&a->dmask) ? mask_gradient_sm80(p, call) : OK;
}
