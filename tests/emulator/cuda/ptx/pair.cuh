// Stands in for csrc/cuda/ptx/pair.cuh.
#pragma once

#include "cuda/ptx/math.cuh"

template <typename T>
DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  const float2 x = unpack_pair<T>(a), y = unpack_pair<T>(b);
  return pack_pair<T>(x.x * y.x, x.y * y.y);
}

template <typename T>
DEVICE void add_to_vector(uint4 *to, uint4 x) {
  for (int i = 0; i < 4; i++) {
    const float2 a = unpack_pair<T>((&to->x)[i]), b = unpack_pair<T>((&x.x)[i]);
    (&to->x)[i] = pack_pair<T>(a.x + b.x, a.y + b.y);
  }
}
