// Stands in for csrc/cuda/ptx/tf32.cuh.
#pragma once

#include "cuda/types.cuh"

DEVICE uint32_t to_tf32(float x) {
  return isfinite(x) ? (float_bits(x) + 0x1000) & ~0x1fffU : float_bits(x);
}

DEVICE void mma_tf32(float *d, const uint32_t *a, uint32_t b0, uint32_t b1) {
  const uint32_t mine[6] = {a[0], a[1], a[2], a[3], b0, b1};
  const emulator::Offer *offers = emulator::exchange(mine, sizeof mine);
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; i++) {
    const int column = lane % 4 * 2 + i % 2;
    for (int k = 0; k < 8; k++) {
      d[i] += bits_float(offers[lane / 4 * 4 + k % 4][i / 2 + k / 4 * 2]) *
              bits_float(offers[column * 4 + k % 4][4 + k / 4]);
    }
  }
}
