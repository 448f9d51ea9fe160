// Hopper's bulk copies. One thread issues each; loads report their bytes to an mbarrier.
// Boxes lie on 128-byte boundaries of shared memory, and (i, j, k, l) has the innermost index last.
#pragma once

#include "cuda/tensor_map.h"
#include "cuda/types.cuh"

DEVICE void prefetch_tensor_map(const TensorMap *map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

DEVICE void tma_load(uint32_t to, const TensorMap *map, uint32_t barrier, int i, int j, int k,
                     int l) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to),
      "l"(map), "r"(barrier), "r"(l), "r"(k), "r"(j), "r"(i)
      : "memory");
}

// The same for data that L2 should drop before any other.
DEVICE void tma_load_evict_first(uint32_t to, const TensorMap *map, uint32_t barrier, int i, int j,
                                 int k, int l) {
  asm volatile(
      "{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;\n"
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], policy;}" ::"r"(to),
      "l"(map), "r"(barrier), "r"(l), "r"(k), "r"(j), "r"(i)
      : "memory");
}

// That again, into each block of the cluster that has its bit in `ranks`. Each gets the box at `to`
// and the bytes at `barrier`, in its own shared memory.
DEVICE void tma_load_multicast(uint32_t to, const TensorMap *map, uint32_t barrier, int i, int j,
                               int k, int l, uint16_t ranks) {
  asm volatile(
      "{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;\n"
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%3, %4, %5, %6}], [%2], %7, policy;}" ::"r"(
          to),
      "l"(map), "r"(barrier), "r"(l), "r"(k), "r"(j), "r"(i), "h"(ranks)
      : "memory");
}

// For a map from make_packed_tensor_map.
DEVICE void tma_load_packed(uint32_t to, const TensorMap *map, uint32_t barrier, int i, int j,
                            int k, int l) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(to),
      "l"(map), "r"(barrier), "r"(l), "r"(k), "r"(j), "r"(i), "r"(PACKED_ROWS)
      : "memory");
}

// Asks for a box in L2.
DEVICE void tma_prefetch(const TensorMap *map, int i, int j, int k, int l) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(map),
               "r"(l), "r"(k), "r"(j), "r"(i)
               : "memory");
}

DEVICE void tma_store(const TensorMap *map, uint32_t from, int i, int j, int k, int l) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(
          map),
      "r"(from), "r"(l), "r"(k), "r"(j), "r"(i)
      : "memory");
}

// Contiguous copies. Addresses and sizes are multiples of 16 bytes.
DEVICE void bulk_load(uint32_t to, const void *from, uint32_t bytes, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

// Adds floats in shared memory to those in global memory, each atomically.
DEVICE void bulk_add_floats(void *to, uint32_t from, uint32_t bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
      "r"(from), "r"(bytes)
      : "memory");
}

DEVICE void bulk_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's committed groups still read shared memory.
template <int PENDING>
DEVICE void bulk_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}
