// Stands in for csrc/cuda/ptx/tma.cuh.
#pragma once

#include "cuda/ptx/barrier.cuh"

using emulator::bulk_add_floats;
using emulator::bulk_load;

DEVICE void prefetch_tensor_map(const TensorMap *) {}
DEVICE void tma_prefetch(const TensorMap *, int, int, int, int) {}

DEVICE void tma_load(uint32_t to, const TensorMap *map, uint32_t barrier, int i, int j, int k,
                     int l) {
  const int at[5] = {l, k, j, i};
  emulator::tma_load(to, map, barrier, at);
}

constexpr auto tma_load_evict_first = tma_load;

DEVICE void tma_load_multicast(uint32_t to, const TensorMap *map, uint32_t barrier, int i, int j,
                               int k, int l, uint16_t ranks) {
  for (uint32_t rank = 0; rank < 16; rank++) {
    if (ranks >> rank & 1)
      tma_load(cluster_address(to, rank), map, cluster_address(barrier, rank), i, j, k, l);
  }
}

DEVICE void tma_load_packed(uint32_t to, const TensorMap *map, uint32_t barrier, int i, int j,
                            int k, int l) {
  const int at[5] = {l, k, j, i, PACKED_ROWS};
  emulator::tma_load(to, map, barrier, at);
}

DEVICE void tma_store(const TensorMap *map, uint32_t from, int i, int j, int k, int l) {
  const int at[5] = {l, k, j, i};
  emulator::tma_store(map, from, at);
}

DEVICE void bulk_commit() { emulator::commit(emulator::STORES); }

template <int PENDING>
DEVICE void bulk_wait_read() {
  emulator::finish(emulator::STORES, PENDING);
}
