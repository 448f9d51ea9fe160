// Stands in for csrc/cuda/ptx/barrier.cuh.
#pragma once

#include "cuda/types.cuh"

using emulator::mbarrier_arrive_after_copies;
using emulator::mbarrier_init;
using emulator::mbarrier_wait;

DEVICE void fence_mbarrier_init() {}
DEVICE void fence_async_proxy() {}
DEVICE void mbarrier_arrive(uint32_t barrier) { emulator::mbarrier_arrive(barrier, 0); }
constexpr auto mbarrier_arrive_cluster = mbarrier_arrive;
DEVICE void mbarrier_arrive_expect(uint32_t barrier, uint32_t bytes) {
  emulator::mbarrier_arrive(barrier, bytes);
}
DEVICE void named_barrier_sync(int id, int threads) { emulator::barrier(id, threads, true); }
DEVICE void named_barrier_arrive(int id, int threads) { emulator::barrier(id, threads, false); }
DEVICE bool elect_one() { return __shfl_sync(ALL_LANES, threadIdx.x, 0) == threadIdx.x; }
DEVICE uint32_t cluster_rank() { return emulator::position.rank; }
DEVICE void cluster_sync() { emulator::cluster_barrier(); }
DEVICE uint32_t cluster_address(uint32_t address, uint32_t rank) {
  return address | (rank + 1) << 24;
}
