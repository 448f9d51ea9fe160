// Stands in for csrc/cuda/ptx/wgmma.cuh.
#pragma once

#include "cuda/types.cuh"

DEVICE void wgmma_fence() {}
DEVICE void wgmma_commit() { emulator::wgmma({}); }

template <int PENDING>
DEVICE void wgmma_wait() {
  emulator::finish_products(PENDING);
}

template <int COUNT>
DEVICE void hold_registers(float (&)[COUNT]) {}
template <int COUNT>
DEVICE void give_up_registers() {}
template <int COUNT>
DEVICE void claim_registers() {}

template <typename T, int N, bool TRANS_A = false, bool TRANS_B = false>
DEVICE void wgmma_shared(float *d, uint64_t a, uint64_t b, bool accumulate = true) {
  emulator::wgmma({is_f16<T>, TRANS_A, TRANS_B, accumulate, N, d, nullptr, a, b});
}

template <typename T, int N, bool TRANS_B = false>
DEVICE void wgmma_registers(float *d, const uint32_t *a, uint64_t b, bool accumulate = true) {
  emulator::wgmma({is_f16<T>, false, TRANS_B, accumulate, N, d, a, 0, b});
}

template <int N>
DEVICE void wgmma_tf32(float *d, const uint32_t *a, uint64_t b) {
  emulator::wgmma({false, false, false, true, N, d, a, 0, b, true});
}
