// The row of one head of one token: where it lies, and how a whole warp holds it in fp32.
#pragma once

#include "cuda/reduce.cuh"
#include "cuda/vector.cuh"
#include "nsa/nsa.h"

namespace nsa {

DEVICE int64_t offset_of(const Tensor &t, HeadRow row) {
  return offset_of(&t, row.batch, row.token, row.head);
}

// The checks keep the number of heads under 2^32.
DEVICE HeadRow head_row(const Tensor &t, int64_t number) {
  const uint32_t heads = (uint32_t)t.shape[2], tokens = (uint32_t)t.shape[1];
  const uint32_t token = (uint32_t)number / heads;
  return {(int)(token / tokens), (int)(token % tokens), (int)((uint32_t)number % heads)};
}

constexpr int SHARE = NSA_MAX_HEAD_SIZE / 32;

struct WarpRow {
  float x[SHARE];
};

// Calls visit(i, column) for this lane's elements of a row.
template <typename Visit>
DEVICE void for_share(int64_t width, Visit visit) {
#pragma unroll
  for (int i = 0; i < SHARE; i++) {
    const int column = 32 * i + threadIdx.x % 32;
    if (column < width) visit(i, column);
  }
}

DEVICE WarpRow load_warp_row(const Tensor &t, HeadRow row) {
  WarpRow values = {};
  const int64_t offset = offset_of(t, row);
  for_share(t.shape[3],
            [&](int i, int c) { values.x[i] = load_float(&t, offset + c * t.stride[3]); });
  return values;
}

DEVICE void store_warp_row(const Tensor &t, HeadRow row, const WarpRow &values) {
  const int64_t offset = offset_of(t, row);
  for_share(t.shape[3],
            [&](int i, int c) { store_float(&t, offset + c * t.stride[3], values.x[i]); });
}

DEVICE float dot(const WarpRow &a, const WarpRow &b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < SHARE; i++) sum += a.x[i] * b.x[i];
  return warp_sum(sum);
}

// to = keep * to + factor * from
DEVICE void mix(WarpRow &to, float keep, float factor, const WarpRow &from) {
#pragma unroll
  for (int i = 0; i < SHARE; i++) to.x[i] = keep * to.x[i] + factor * from.x[i];
}

}  // namespace nsa
