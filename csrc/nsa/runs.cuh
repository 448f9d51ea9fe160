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

// The same, not yet widened, so that several loads can be in flight.
template <typename T>
DEVICE uint4 fetch_run(const Tensor &t, int64_t offset, int column, bool vectors) {
  if (vectors) return *(const uint4 *)((const T *)t.data + offset + column);
  float values[VECTOR_LENGTH<T>];
  load_run<T>(t, offset, column, false, values);
  return pack_vector<T>(values);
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

DEVICE int64_t offset_of(const Tensor &t, HeadRow row) {
  return offset_of(&t, row.batch, row.token, row.head);
}

// The checks keep the number of heads under 2^32.
DEVICE HeadRow head_row(const Tensor &t, int64_t number) {
  const uint32_t heads = (uint32_t)t.shape[2], tokens = (uint32_t)t.shape[1];
  const uint32_t token = (uint32_t)number / heads;
  return {(int)(token / tokens), (int)(token % tokens), (int)((uint32_t)number % heads)};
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

// The four lanes that share a row of a fragment hold it as runs of eight 16-bit elements, in turn.
constexpr int RUN_STEP = 32;

// Transposes a word of each of four lanes' four.
DEVICE uint4 gather_in_quad(uint32_t (&w)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = threadIdx.x & bit;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if (i & bit) continue;
      const uint32_t got = __shfl_xor_sync(ALL_LANES, upper ? w[i] : w[i + bit], bit);
      w[i] = upper ? got : w[i], w[i + bit] = upper ? w[i + bit] : got;
    }
  }
  return make_uint4(w[0], w[1], w[2], w[3]);
}

// `sums` starts at this lane's first element of the row.
template <typename T, int COUNT>
DEVICE void gather_runs(const float *sums, float factor, uint4 *runs) {
#pragma unroll
  for (int run = 0; run < COUNT; run++, sums += 16) {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
      words[i] = pack_pair<T>(sums[4 * i] * factor, sums[4 * i + 1] * factor);
    runs[run] = gather_in_quad(words);
  }
}

// A lane's runs of the columns from `column` on. Those past the row's end are skipped.
template <int COUNT>
DEVICE void load_runs(const Tensor &t, HeadRow row, int column, bool vectors, uint4 *runs) {
  const uint16_t *from = (const uint16_t *)t.data + offset_of(t, row);
  column += threadIdx.x % 4 * 8;
#pragma unroll
  for (int i = 0; i < COUNT; i++, column += RUN_STEP) {
    runs[i] = make_uint4(0, 0, 0, 0);
    if (vectors && column < t.shape[3]) runs[i] = __ldcs((const uint4 *)(from + column));
#pragma unroll 1
    for (int c = column + 7; !vectors && c >= column; c--) {
      const uint4 old = runs[i];
      const uint32_t bits = c < t.shape[3] ? from[c * t.stride[3]] : 0;
      runs[i] = make_uint4(old.x << 16 | bits, old.y << 16 | old.x >> 16, old.z << 16 | old.y >> 16,
                           old.w << 16 | old.z >> 16);
    }
  }
}

// `t` is contiguous.
template <int COUNT>
DEVICE void store_runs(const Tensor &t, HeadRow row, int column, bool vectors, const uint4 *runs) {
  uint16_t *to = (uint16_t *)t.data + offset_of(t, row);
  column += threadIdx.x % 4 * 8;
#pragma unroll
  for (int i = 0; i < COUNT; i++, column += RUN_STEP) {
    uint4 run = runs[i];
    if (vectors && column < t.shape[3]) __stcs((uint4 *)(to + column), run);
#pragma unroll 1
    for (int c = column; !vectors && c < min(column + 8, (int)t.shape[3]); c++) {
      to[c] = (uint16_t)run.x;
      run = make_uint4(run.x >> 16 | run.y << 16, run.y >> 16 | run.z << 16,
                       run.z >> 16 | run.w << 16, run.w >> 16);
    }
  }
}

// `sharer` numbers the lanes that hold the row.
DEVICE void write_lse(const SelectParams &p, HeadRow row, float peak, float total, int sharer) {
  if (sharer < 2) ((float *)p.lse.data)[offset_of(p.lse, row) + sharer] = sharer ? total : peak;
}

// Writes a row's lse, selection's output and the branches' gated sum.
template <typename T, int COUNT>
DEVICE void write_output(const SelectParams &p, HeadRow row, int column, bool vectors, float peak,
                         float total, uint4 *runs) {
  if (column == 0) write_lse(p, row, peak, total, threadIdx.x % 4);
  const Branch *branches = p.branches;
  const bool mixed = given(&branches[0].gate) || given(&branches[1].o) || given(&branches[2].o);
  if (given(&branches[0].o)) store_runs<COUNT>(branches[0].o, row, column, vectors, runs);
  if (mixed && !is_padding(&p.cu_q, row.token, p.q.shape[1])) {
    uint4 others[BRANCHES - 1][COUNT] = {};
    float gates[BRANCHES];
#pragma unroll
    for (int b = 0; b < BRANCHES; b++) {
      gates[b] = b == 0 || given(&branches[b].o) ? gate_of(branches[b], row) : 0;
      if (b > 0 && given(&branches[b].o))
        load_runs<COUNT>(branches[b].o, row, column, vectors, others[b - 1]);
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      float sum[8] = {}, x[8];
#pragma unroll
      for (int b = 0; b < BRANCHES; b++) {
        unpack_vector<T>(b == 0 ? runs[i] : others[b - 1][i], x);
#pragma unroll
        for (int e = 0; e < 8; e++) sum[e] += gates[b] * x[e];
      }
      runs[i] = pack_vector<T>(sum);
    }
  }
  store_runs<COUNT>(p.out, row, column, vectors, runs);
}
