// Prefix sums.
#pragma once

#include "cuda/types.cuh"

template <typename Number>
DEVICE Number warp_inclusive_sum(Number x) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const Number below = __shfl_up_sync(ALL_LANES, x, step);
    if ((int)threadIdx.x % 32 >= step) x += below;
  }
  return x;
}

// The sum over the threads before this one. `shared` holds a number per warp, and may be used again
// after the next barrier.
template <typename Number>
DEVICE Number block_exclusive_sum(Number x, Number *shared, Number *total) {
  const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const Number in_warp = warp_inclusive_sum(x);
  if (lane == 31) shared[warp] = in_warp;
  __syncthreads();
  const Number of_warp = lane < blockDim.x / 32 ? shared[lane] : 0;
  const Number warps = warp_inclusive_sum(of_warp);
  *total = __shfl_sync(ALL_LANES, warps, 31);
  return __shfl_sync(ALL_LANES, warps - of_warp, (int)warp) + in_warp - x;
}
