// Stands in for csrc/cuda/ptx/pair.cuh.
#pragma once

#include "cuda/ptx/math.cuh"

template <typename T>
DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  const float2 x = unpack_pair<T>(a), y = unpack_pair<T>(b);
  return pack_pair<T>(x.x * y.x, x.y * y.y);
}
