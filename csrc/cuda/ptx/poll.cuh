// Waiting by polling: on global memory, and on mbarriers before Hopper, which alone can suspend a
// thread or let it arrive with a count.
#pragma once

#include "cuda/types.cuh"

// As mbarrier_wait.
DEVICE void mbarrier_poll(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{.reg .pred done;\n"
      "again: mbarrier.test_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done nanosleep.u32 40;\n"
      "@!done bra again;}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// One thread arrives as often as a whole warp would.
DEVICE void mbarrier_arrive_for_warp(uint32_t barrier) {
  asm volatile(
      "{.reg .b64 state;\n"
      "mbarrier.arrive.noComplete.shared::cta.b64 state, [%0], 31;\n"
      "mbarrier.arrive.shared::cta.b64 state, [%0];}" ::"r"(barrier)
      : "memory");
}

// Waits until another block sets `bit` in global memory, and then sees what that wrote before.
DEVICE void await_bit(const uint32_t *word, uint32_t bit) {
  for (uint32_t seen = 0; !(seen & bit);)
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(seen) : "l"(word) : "memory");
}
