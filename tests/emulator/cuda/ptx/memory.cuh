// Stands in for csrc/cuda/ptx/memory.cuh.
#pragma once

#include "cuda/types.cuh"

DEVICE char *dynamic_shared() { return emulator::shared_base(); }
DEVICE uint32_t shared_address(const void *pointer) {
  return (const char *)pointer - dynamic_shared();
}
DEVICE uint4 load_shared(uint32_t address) {
  return *(uint4 *)emulator::shared_pointer(address, 16, 16);
}
DEVICE uint32_t load_shared_word(uint32_t address) {
  return *(uint32_t *)emulator::shared_pointer(address, 4, 4);
}
DEVICE void store_shared(uint32_t address, uint4 v) {
  *(uint4 *)emulator::shared_pointer(address, 16, 16) = v;
}
DEVICE void copy_async(uint32_t to, const void *from, int bytes = 16) {
  emulator::copy_async(to, from, 16, bytes);
}
DEVICE void copy_async_vector(uint32_t to, const void *from, bool valid) {
  copy_async(to, from, valid ? 16 : 0);
}

DEVICE void copy_async_word(uint32_t to, const void *from, bool valid) {
  emulator::copy_async(to, from, 4, 4 * valid);
}
DEVICE void copy_async_commit() { emulator::commit(emulator::COPIES); }

template <int PENDING>
DEVICE void copy_async_wait() {
  emulator::finish(emulator::COPIES, PENDING);
}

DEVICE void prefetch_l2(const void *) {}
DEVICE void atomic_add_pair(float *to, float first, float second) {
  ((float2 *)to)->x += first, to[1] += second;
}
DEVICE void atomic_add_four(float4 *to, const float *x) {
  to->x += x[0], to->y += x[1], to->z += x[2], to->w += x[3];
}
DEVICE void await_previous_kernel() {}
DEVICE void release_next_kernel() {}
