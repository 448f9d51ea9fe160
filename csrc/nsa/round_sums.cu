// The end of backward: scales the fp32 sums of gradient_sums.cuh, and rounds them to the gradients.
// A thread takes one row's 16 columns of a line.
#include "cuda/launch.cuh"
#include "nsa/gradient_sums.cuh"
#include "nsa/head_rows.cuh"

namespace nsa {

constexpr int THREADS = 256;

struct RoundingParams {
  Plan plan;
  Tensor gradient;
  const float *sums;
  int64_t rows;
  Divisor by_lines;
  int block_rows;
  float factor;
  bool vectors;
};

struct Share {
  int64_t row;  // or -1
  int line;
};

DEVICE Share own_share(const RoundingParams &params) {
  const int pair = divide(threadIdx.x / 2, params.by_lines), row = 2 * pair + threadIdx.x % 2;
  const int64_t number = (int64_t)blockIdx.x * params.block_rows + row;
  return {row < params.block_rows && number < params.rows ? number : -1,
          (int)(threadIdx.x / 2 - pair * params.by_lines.value)};
}

template <bool WIDE>
DEVICE void add_columns(const RoundingParams &params, int64_t row, int line, float *x) {
  const float *from =
      params.sums + row_start<WIDE>(row, (int)params.by_lines.value) + line * LINE_FLOATS;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    float four[4];
    load_vectors<4>(from + i * (WIDE ? 4 : 8), four);
#pragma unroll
    for (int j = 0; j < 4; j++) {
      const int lane = WIDE ? i : j, element = WIDE ? j : i;
      x[element / 2 * 8 + 2 * lane + element % 2] += four[j];
    }
  }
}

DEVICE void write_columns(const RoundingParams &params, HeadRow row, int line, float *x) {
  const Tensor &to = params.gradient;
#pragma unroll
  for (int i = 0; i < LINE_COLUMNS; i++) x[i] *= params.factor;
#pragma unroll
  for (int i = 0; i < LINE_COLUMNS; i += 8) {
    const int column = line * LINE_COLUMNS + i;
    store_eight(&to, offset_of(to, row) + column, 1, to.shape[3] - column, params.vectors, x + i);
  }
}

template <bool WIDE>
static __global__ void __launch_bounds__(THREADS)
    round_key_rows(const __grid_constant__ RoundingParams params) {
  const Share share = own_share(params);
  if (share.row < 0) return;
  float x[LINE_COLUMNS] = {};
  add_columns<WIDE>(params, share.row, share.line, x);
  const uint32_t keys = (uint32_t)params.gradient.shape[1],
                 heads = (uint32_t)params.gradient.shape[2];
  const uint32_t batch_head = (uint32_t)share.row / keys, key = (uint32_t)share.row % keys;
  write_columns(params, {(int)(batch_head / heads), (int)key, (int)(batch_head % heads)},
                share.line, x);
}

template <bool WIDE>
static __global__ void __launch_bounds__(THREADS)
    round_query_rows(const __grid_constant__ RoundingParams params) {
  const Plan &plan = params.plan;
  const Share share = own_share(params);
  if (share.row < 0) return;
  const int token = divide((int)share.row, plan.by_group),
            head = (int)share.row - token * plan.group;
  const int first_slab = plan.chunk * plan.chunk_slabs, in_slab = token % plan.slab_tokens;
  const QuerySlab slab = slab_of(&plan, first_slab + token / plan.slab_tokens);
  if (in_slab >= slab.tokens) return;
  const int *chosen = plan.chosen + (int64_t)first_slab * plan.slab_selections;
  float x[LINE_COLUMNS] = {};
#pragma unroll 2
  for (int part = token * plan.dq_parts; part < (token + 1) * plan.dq_parts; part++) {
    if (plan.dq_parts == 1 || chosen[part] >= 0)
      add_columns<WIDE>(params, (int64_t)part * plan.group + head, share.line, x);
  }
  write_columns(params, {slab.batch, slab.first_token + in_slab, slab.head * plan.group + head},
                share.line, x);
}

template <auto kernel>
static Status launch_rounding(const Plan *plan, const Call *call, const Tensor *gradient,
                              const float *sums, int64_t rows, double factor) {
  if (!sums) return OK;
  const int lines = lines_across(gradient->shape[3]), block_rows = THREADS / 2 / lines * 2;
  const RoundingParams params = {*plan,
                                 *gradient,
                                 sums,
                                 rows,
                                 make_divisor(lines),
                                 block_rows,
                                 (float)factor,
                                 rows_are_vectors(gradient)};
  return launch<kernel>(call, {ceil_div(rows, block_rows), THREADS}, params);
}

Status round_key_sums(const Plan *plan, const Call *call, KeySums sums, const Tensor *dk,
                      const Tensor *dv) {
  const Tensor *any = given(dk) ? dk : dv;
  const int64_t rows = any->shape[0] * any->shape[1] * any->shape[2];
  const auto round = plan->wide_sums ? launch_rounding<round_key_rows<true>>
                                     : launch_rounding<round_key_rows<false>>;
  TRY(round(plan, call, dk, sums.dk, rows, plan->p.scale));
  return round(plan, call, dv, sums.dv, rows, 1);
}

Status round_query_sums(const Plan *plan, const Call *call) {
  const int64_t slabs = min64(plan->chunk_slabs, plan->slabs - plan->chunk * plan->chunk_slabs);
  const auto round = plan->wide_sums ? launch_rounding<round_query_rows<true>>
                                     : launch_rounding<round_query_rows<false>>;
  return round(plan, call, &plan->p.dq, plan->dq_sums, slabs * plan->slab_tokens * plan->group,
               plan->p.scale);
}

}  // namespace nsa
