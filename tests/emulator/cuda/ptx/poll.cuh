// Stands in for csrc/cuda/ptx/poll.cuh.
#pragma once

#include "cuda/ptx/barrier.cuh"

DEVICE void mbarrier_poll(uint32_t barrier, uint32_t parity) { mbarrier_wait(barrier, parity); }
