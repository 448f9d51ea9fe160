// Division by a number that the host knows, as a multiplication and a shift.
#pragma once

#include "cuda/types.cuh"

struct Divisor {
  uint32_t value, multiplier, shift;
};

#define BY_ONE (Divisor{1, 0, 0})

// 1 <= value < 2^31
static inline Divisor make_divisor(int64_t value) {
  uint32_t shift = 0;
  while (1LL << shift < value) shift++;
  return {(uint32_t)value, (uint32_t)((((1LL << shift) - value) << 32) / value + 1), shift};
}

// 0 <= x < 2^31
DEVICE int divide(int x, Divisor by) { return (int)((__umulhi(x, by.multiplier) + x) >> by.shift); }
