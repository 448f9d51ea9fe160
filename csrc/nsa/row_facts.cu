// The start of backward, in one pass over dout: each branch's d_gate = dout.o and
// d_o = gate * dout, and what selection's kernels need to know of each row. Eight lanes take one
// head of one token.
#include "cuda/launch.cuh"
#include "cuda/reduce.cuh"
#include "nsa/plan.cuh"
#include "nsa/runs.cuh"

constexpr int THREADS = 256, LANES = 8;

struct FactParams {
  SelectParams p;
  RowFacts *facts;
  int64_t rows;
  bool vectors;
};

template <typename T>
static __global__ void __launch_bounds__(THREADS)
    find_row_facts(const __grid_constant__ FactParams params) {
  constexpr int RUN = VECTOR_LENGTH<T>;
  const SelectParams &p = params.p;
  const int64_t number = ((int64_t)blockIdx.x * THREADS + threadIdx.x) / LANES;
  const bool present = number < params.rows;
  const HeadRow row = head_row(p.q, present ? number : 0);
  const bool padding = is_padding(&p.cu_q, row.token, p.q.shape[1]);
  const float lse = ((const float *)p.lse.data)[offset_of(p.lse, row)] * LOG2_E;
  float gates[BRANCHES], dots[BRANCHES] = {};
#pragma unroll
  for (int b = 0; b < BRANCHES; b++) gates[b] = gate_of(p.branches[b], row);

#pragma unroll 2
  for (int column = threadIdx.x % LANES * RUN; present && column < p.dout.shape[3];
       column += LANES * RUN) {
    float dout[RUN], x[RUN];
    load_run<T>(p.dout, offset_of(p.dout, row), column, params.vectors, dout);
#pragma unroll
    for (int b = 0; b < BRANCHES; b++) {
      const Branch &branch = p.branches[b];
      if (b > 0 && !given(&branch.d_gate)) continue;
      load_run<T>(branch.o, offset_of(branch.o, row), column, params.vectors, x);
#pragma unroll
      for (int i = 0; i < RUN; i++) dots[b] += dout[i] * x[i];
    }
#pragma unroll
    for (int b = 1; b < BRANCHES; b++) {
      const Tensor &d_o = p.branches[b].d_o;
      if (!given(&d_o)) continue;
#pragma unroll
      for (int i = 0; i < RUN; i++) x[i] = padding ? 0 : gates[b] * dout[i];
      store_run<T>(d_o, offset_of(d_o, row), column, params.vectors, x);
    }
  }

#pragma unroll
  for (int b = 0; b < BRANCHES; b++) dots[b] = warp_sum<LANES>(dots[b]);
  if (!present || threadIdx.x % LANES != 0) return;
#pragma unroll
  for (int b = 0; b < BRANCHES; b++) {
    const Tensor &d_gate = p.branches[b].d_gate;
    if (given(&d_gate)) store_float(&d_gate, offset_of(d_gate, row), padding ? 0 : dots[b]);
  }
  const Place place = query_place(&p, row.token);
  params.facts[number] = {lse, dots[0], gates[0], place.first_key + place.position};
}

Status select_row_facts(const Plan *plan, const Call *call) {
  const SelectParams &p = plan->p;
  const FactParams params = {p, plan->facts, element_count(&p.lse), outputs_are_vectors(&p)};
  const Grid grid = {ceil_div(params.rows, THREADS / LANES), THREADS};
  return WITH_FLOAT_TYPE(p.q.dtype, launch<find_row_facts<T>>(call, grid, params));
}
