// Waiting on an mbarrier before Hopper, which alone can suspend a thread until the phase ends.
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
