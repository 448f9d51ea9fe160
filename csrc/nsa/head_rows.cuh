// Where the row of one head of one token lies.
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

}  // namespace nsa
