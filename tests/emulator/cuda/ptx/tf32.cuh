// Stands in for csrc/cuda/ptx/tf32.cuh.
#pragma once

#include "cuda/types.cuh"

DEVICE uint32_t to_tf32(float x) {
  return isfinite(x) ? (float_bits(x) + 0x1000) & ~0x1fffU : float_bits(x);
}

using emulator::mma_tf32;
