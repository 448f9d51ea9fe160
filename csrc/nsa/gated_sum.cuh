// The end of every forward kernel: selection's own o and lse, and out = the sum of gate * o over
// the three branches.
#pragma once

#include "cuda/epilogue.cuh"
#include "nsa/head_rows.cuh"

namespace nsa {

DEVICE float gate_of(const Branch &branch, HeadRow row) {
  return given(&branch.gate) ? load_float(&branch.gate, offset_of(branch.gate, row)) : 1;
}

// Whether every tensor of the output's shape consists of vectors.
static inline bool outputs_are_vectors(const SelectParams *p) {
  bool vectors = rows_are_vectors(&p->out) && rows_are_vectors(&p->dout);
  for (const Branch &branch : p->branches)
    vectors = vectors && rows_are_vectors(&branch.o) && rows_are_vectors(&branch.d_o);
  return vectors;
}

// `sharer` numbers the lanes that hold the row.
DEVICE void write_lse(const SelectParams &p, HeadRow row, float row_max, float row_sum,
                      int sharer) {
  if (sharer < 2)
    ((float *)p.lse.data)[offset_of(p.lse, row) + sharer] = sharer ? row_sum : row_max;
}

// For a quad's row, from `column` on (see epilogue.cuh).
template <typename T, int COUNT>
DEVICE void write_output(const SelectParams &p, HeadRow row, int column, bool vectors,
                         float row_max, float row_sum, uint4 *o) {
  if (column == 0) write_lse(p, row, row_max, row_sum, threadIdx.x % 4);
  const Branch *branches = p.branches;
  const bool mixed = given(&branches[0].gate) || given(&branches[1].o) || given(&branches[2].o);
  if (given(&branches[0].o))
    store_quad_row<COUNT>(branches[0].o, offset_of(branches[0].o, row), column, vectors, o);
  if (mixed && !is_padding(&p.cu_q, row.token, p.q.shape[1])) {
    uint4 others[BRANCHES - 1][COUNT] = {};
    float gates[BRANCHES];
#pragma unroll
    for (int b = 0; b < BRANCHES; b++) {
      gates[b] = b == 0 || given(&branches[b].o) ? gate_of(branches[b], row) : 0;
      if (b > 0 && given(&branches[b].o))
        load_quad_row<COUNT>(branches[b].o, offset_of(branches[b].o, row), column, vectors,
                             others[b - 1]);
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      float sum[8] = {}, x[8];
#pragma unroll
      for (int b = 0; b < BRANCHES; b++) {
        unpack_vector<T>(b == 0 ? o[i] : others[b - 1][i], x);
#pragma unroll
        for (int e = 0; e < 8; e++) sum[e] += gates[b] * x[e];
      }
      o[i] = pack_vector<T>(sum);
    }
  }
  store_quad_row<COUNT>(p.out, offset_of(p.out, row), column, vectors, o);
}

// For a quad's row in fp32. `sums` starts at this lane's first element of it in a fragment.
template <int WIDTH>
DEVICE void write_output(const SelectParams &p, HeadRow row, float row_max, float row_sum,
                         const float *sums) {
  const auto for_elements = [&](const Tensor &t, auto visit) {
    float *first = (float *)t.data + offset_of(t, row);
#pragma unroll
    for (int i = 0; i < WIDTH / 4; i++) {
      const int column = fragment_column(i / 2 * 4 + i % 2);
      if (column < t.shape[3]) visit(i, first[column * t.stride[3]]);
    }
  };
  write_lse(p, row, row_max, row_sum, threadIdx.x % 4);
  const bool padding = is_padding(&p.cu_q, row.token, p.q.shape[1]);
  const float inverse = row_sum == 0 ? 0 : 1 / row_sum;
  float o[WIDTH / 4];
#pragma unroll
  for (int i = 0; i < WIDTH / 4; i++) o[i] = sums[i / 2 * 4 + i % 2] * inverse;
  for_elements(p.branches[0].o, [&](int i, float &to) { to = o[i]; });
#pragma unroll 1
  for (int b = 0; b < BRANCHES && !padding; b++) {
    const float gate = gate_of(p.branches[b], row);
#pragma unroll
    for (int i = 0; b == 0 && i < WIDTH / 4; i++) o[i] *= gate;
    if (b > 0) for_elements(p.branches[b].o, [&](int i, float other) { o[i] += gate * other; });
  }
  for_elements(p.out, [&](int i, float &to) { to = o[i]; });
}

}  // namespace nsa
