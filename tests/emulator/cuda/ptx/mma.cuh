// Stands in for csrc/cuda/ptx/mma.cuh.
#pragma once

#include "cuda/types.cuh"

template <typename T>
DEVICE void mma(float *d, const uint32_t *a, uint32_t b0, uint32_t b1) {
  emulator::mma(is_f16<T>, d, a, b0, b1);
}

template <bool TRANSPOSE = false>
DEVICE void load_matrices(uint32_t *out, uint32_t address) {
  emulator::load_matrices(out, address, TRANSPOSE);
}

template <bool TRANSPOSE = false>
DEVICE void store_matrices(uint32_t address, const uint32_t *in) {
  emulator::store_matrices(address, in, TRANSPOSE);
}

using emulator::transpose_matrix;
