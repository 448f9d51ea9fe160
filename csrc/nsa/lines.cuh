// Lines of up to 256 floats held by a warp, eight to a lane.
#pragma once

#include "cuda/reduce.cuh"
#include "nsa/runs.cuh"

constexpr int SHARE = NSA_MAX_HEAD_SIZE / 32;

struct Line {
  float x[SHARE];
};

// Calls visit(i, column) for this lane's elements of a line.
template <typename Visit>
DEVICE void for_share(int64_t width, Visit visit) {
#pragma unroll
  for (int i = 0; i < SHARE; i++) {
    const int column = 32 * i + threadIdx.x % 32;
    if (column < width) visit(i, column);
  }
}

DEVICE Line load_line(const Tensor &t, HeadRow row) {
  Line line = {};
  const int64_t offset = offset_of(t, row);
  for_share(t.shape[3],
            [&](int i, int c) { line.x[i] = load_float(&t, offset + c * t.stride[3]); });
  return line;
}

DEVICE void store_line(const Tensor &t, HeadRow row, const Line &line) {
  const int64_t offset = offset_of(t, row);
  for_share(t.shape[3],
            [&](int i, int c) { store_float(&t, offset + c * t.stride[3], line.x[i]); });
}

DEVICE float dot(const Line &a, const Line &b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < SHARE; i++) sum += a.x[i] * b.x[i];
  return warp_sum(sum);
}

// to = keep * to + factor * from
DEVICE void mix(Line &to, float keep, float factor, const Line &from) {
#pragma unroll
  for (int i = 0; i < SHARE; i++) to.x[i] = keep * to.x[i] + factor * from.x[i];
}

// Writes a row's lse, selection's output and the branches' gated sum. `o` is not yet divided by
// `total`.
DEVICE void write_line(const SelectParams &p, HeadRow row, Line &o, float peak, float total) {
  mix(o, total == 0 ? 0 : 1 / total, 0, {});
  write_lse(p, row, peak, total, lane_index());
  store_line(p.branches[0].o, row, o);
  if (!is_padding(&p.cu_q, row.token, p.q.shape[1])) {
    mix(o, gate_of(p.branches[0], row), 0, {});
    for (int b = 1; b < BRANCHES; b++) {
      const Branch &branch = p.branches[b];
      if (given(&branch.o)) mix(o, 1, gate_of(branch, row), load_line(branch.o, row));
    }
  }
  store_line(p.out, row, o);
}
