// The start of backward, in one pass over dout: each branch's d_gate = dout.o, its delta and, if
// wanted, d_o = gate * dout; and selection's row statistics. Eight lanes take one head of one
// token.
#include "cuda/launch.cuh"
#include "cuda/online_softmax.cuh"
#include "nsa/gated_sum.cuh"
#include "nsa/workspace.cuh"

namespace nsa {

constexpr int THREADS = 256, LANES = 8;

struct PreprocessParams {
  SelectParams p;
  RowStatistics *statistics;
  int64_t rows;
  bool vectors;
};

template <typename T>
static __global__ void __launch_bounds__(THREADS, 3)
    preprocess_rows(const __grid_constant__ PreprocessParams params) {
  constexpr int LENGTH = VECTOR_LENGTH<T>;
  const SelectParams &p = params.p;
  const int64_t number = ((int64_t)blockIdx.x * THREADS + threadIdx.x) / LANES;
  const bool present = number < params.rows;
  const HeadRow row = head_row(p.q, present ? number : 0);
  const bool padding = is_padding(&p.cu_q, row.token, p.q.shape[1]);
  const float *lse = (const float *)p.lse.data + offset_of(p.lse, row);
  const float row_max = lse[0], row_sum = lse[p.lse.stride[3]];
  float gates[BRANCHES], dots[BRANCHES] = {}, deltas[BRANCHES] = {};
#pragma unroll
  for (int b = 0; b < BRANCHES; b++) gates[b] = gate_of(p.branches[b], row);

#pragma unroll 1
  for (int column = threadIdx.x % LANES * LENGTH; present && column < p.dout.shape[3];
       column += LANES * LENGTH) {
    const uint4 packed_dout =
        load_packed_vector<T>(p.dout, offset_of(p.dout, row), column, params.vectors);
    uint4 packed_o[BRANCHES] = {};
#pragma unroll
    for (int b = 0; b < BRANCHES; b++) {
      const Branch &branch = p.branches[b];
      if (b == 0 || given(&branch.d_gate) || given(&branch.delta))
        packed_o[b] =
            load_packed_vector<T>(branch.o, offset_of(branch.o, row), column, params.vectors);
    }
    float dout[LENGTH], o[LENGTH], d_o[LENGTH];
    unpack_vector<T>(packed_dout, dout);
#pragma unroll
    for (int b = 0; b < BRANCHES; b++) {
      unpack_vector<T>(packed_o[b], o);
#pragma unroll
      for (int i = 0; i < LENGTH; i++) dots[b] += dout[i] * o[i];
      const Tensor &to = p.branches[b].d_o;
      if (b == 0 || !given(&to)) continue;
#pragma unroll
      for (int i = 0; i < LENGTH; i++) d_o[i] = padding ? 0 : gates[b] * dout[i];
      store_vector<T>(to, offset_of(to, row), column, params.vectors, d_o);
      unpack_vector<T>(pack_vector<T>(d_o), d_o);  // as rounded, so that delta cancels exactly
#pragma unroll
      for (int i = 0; i < LENGTH; i++) deltas[b] += d_o[i] * o[i];
    }
  }

#pragma unroll
  for (int b = 0; b < BRANCHES; b++) {
    dots[b] = warp_sum<LANES>(dots[b]);
    if (b > 0) deltas[b] = warp_sum<LANES>(deltas[b]);
  }
  if (!present || threadIdx.x % LANES != 0) return;
#pragma unroll
  for (int b = 0; b < BRANCHES; b++) {
    const Tensor &d_gate = p.branches[b].d_gate;
    if (given(&d_gate)) store_float(&d_gate, offset_of(d_gate, row), padding ? 0 : dots[b]);
    if (b > 0 && given(&p.branches[b].delta))
      ((float *)p.branches[b].delta.data)[number] = given(&p.branches[b].d_o) ? deltas[b] : dots[b];
  }
  const Tensor &dlse = p.branches[0].dlse;
  if (given(&dlse)) dots[0] -= ((const float *)dlse.data)[offset_of(dlse, row)];
  const QueryPosition place = query_position(&p, row.token);
  const float factor = gates[0] * fast_reciprocal(row_sum);
  const float scaled_max = fabsf(row_max) > MAX_FAST_LOGIT
                               ? 2 * row_max
                               : fmaf(row_max, LOG2_E, -fast_log2(fabsf(factor)));
  params.statistics[number] = {scaled_max, dots[0], factor, place.first_key + place.position};
}

Status bwd_preprocess(const Plan *plan, const Call *call) {
  const SelectParams &p = plan->p;
  const PreprocessParams params = {p, plan->statistics, head_row_count(&p),
                                   outputs_are_vectors(&p)};
  const Grid grid = {ceil_div(params.rows, THREADS / LANES), THREADS};
  return WITH_FLOAT_TYPE(p.q.dtype, launch<preprocess_rows<T>>(call, grid, params));
}

}  // namespace nsa
