// Stands in for csrc/cuda/ptx/poll.cuh.
#pragma once

#include "cuda/ptx/barrier.cuh"

DEVICE void mbarrier_poll(uint32_t barrier, uint32_t parity) { mbarrier_wait(barrier, parity); }

DEVICE void mbarrier_arrive_for_warp(uint32_t barrier) {
  for (int lane = 0; lane < 32; lane++) mbarrier_arrive(barrier);
}

DEVICE void await_bit(const uint32_t *word, uint32_t bit) {
  emulator::wait_while(word, bit, 0, "another block");
}
