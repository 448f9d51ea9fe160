// Runs of up to one 16-byte vector along the last dimension, moved whole where the layout allows.
#pragma once

#include "cuda/vector.cuh"
#include "nsa/nsa.h"

// `offset` is that of the row. Elements past its end read as zero.
template <typename T>
DEVICE void load_run(const Tensor &t, int64_t offset, int column, bool vectors, float *out) {
  const T *row = (const T *)t.data + offset;
  if (vectors) return unpack_vector<T>(*(const uint4 *)(row + column), out);
#pragma unroll
  for (int i = 0; i < VECTOR_LENGTH<T>; i++)
    out[i] = column + i < t.shape[3] ? to_float(row[(column + i) * t.stride[3]]) : 0;
}

template <typename T>
DEVICE void store_run(const Tensor &t, int64_t offset, int column, bool vectors, const float *in) {
  T *row = (T *)t.data + offset;
  if (vectors) {
    *(uint4 *)(row + column) = pack_vector<T>(in);
    return;
  }
#pragma unroll
  for (int i = 0; i < VECTOR_LENGTH<T>; i++) {
    if (column + i < t.shape[3]) row[(column + i) * t.stride[3]] = from_float<T>(in[i]);
  }
}

// One query head of one token.
struct HeadRow {
  int batch, token, head;
};

DEVICE int64_t offset_of(const Tensor &t, HeadRow row) {
  return offset_of(&t, row.batch, row.token, row.head);
}

DEVICE HeadRow head_row(const Tensor &t, int64_t number) {
  const int64_t token = number / t.shape[2], batch = token / t.shape[1];
  return {(int)batch, (int)(token - batch * t.shape[1]), (int)(number - token * t.shape[2])};
}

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

// Writes a run of selection's output `x`, and of the branches' gated sum.
template <typename T>
DEVICE void write_gated_sum(const SelectParams &p, HeadRow row, int column, bool padding,
                            bool vectors, float *x) {
  const Branch &own = p.branches[0];
  if (given(&own.o)) store_run<T>(own.o, offset_of(own.o, row), column, vectors, x);
  const float own_gate = gate_of(own, row);
#pragma unroll
  for (int i = 0; i < VECTOR_LENGTH<T>; i++) x[i] = padding ? 0 : x[i] * own_gate;
#pragma unroll
  for (int b = 1; b < BRANCHES; b++) {
    const Branch &branch = p.branches[b];
    if (!given(&branch.o) || padding) continue;
    float other[VECTOR_LENGTH<T>];
    const float gate = gate_of(branch, row);
    load_run<T>(branch.o, offset_of(branch.o, row), column, vectors, other);
#pragma unroll
    for (int i = 0; i < VECTOR_LENGTH<T>; i++) x[i] += gate * other[i];
  }
  store_run<T>(p.out, offset_of(p.out, row), column, vectors, x);
}
