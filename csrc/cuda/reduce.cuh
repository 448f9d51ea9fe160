// Reductions in a fixed order. Every participant gets the result, except in a join.
#pragma once

#include "cuda/types.cuh"

// Over aligned groups of LANES lanes.
template <int LANES = 32>
DEVICE float warp_sum(float x) {
#pragma unroll
  for (int step = LANES / 2; step > 0; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
  return x;
}

template <int LANES = 32>
DEVICE float warp_max(float x) {
#pragma unroll
  for (int step = LANES / 2; step > 0; step /= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, step));
  return x;
}

// Over the block. `shared` holds a float per warp, and may be used again after the next barrier.
DEVICE float block_sum(float x, float *shared) {
  const unsigned lane = threadIdx.x % 32;
  x = warp_sum(x);
  if (lane == 0) shared[threadIdx.x / 32] = x;
  __syncthreads();
  return warp_sum(lane < blockDim.x / 32 ? shared[lane] : 0.0F);
}

DEVICE float block_max(float x, float *shared) {
  const unsigned lane = threadIdx.x % 32;
  x = warp_max(x);
  if (lane == 0) shared[threadIdx.x / 32] = x;
  __syncthreads();
  return warp_max(lane < blockDim.x / 32 ? shared[lane] : -INFINITY);
}

// In a block of two warpgroups, adds the second's sums to the first's. `shared` holds 128 * COUNT
// floats, and may be in use until the call.
template <int COUNT>
DEVICE void join_warpgroups(float (&sums)[COUNT], float *shared) {
  float *parts = shared + threadIdx.x % 128;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < COUNT && threadIdx.x >= 128; i++) parts[128 * i] = sums[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < COUNT && threadIdx.x < 128; i++) sums[i] += parts[128 * i];
}
