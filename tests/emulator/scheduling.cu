// Kernels that show how the emulator schedules blocks, for test_scheduling.py.
#include <cuda_runtime.h>

static int *out;
static int counter;

// Notes the block that takes each of 64 items.
static void share_a_queue(const void *) {
  for (;;) {
    const int item = __shfl_sync(~0U, threadIdx.x == 0 ? atomicAdd(&counter, 1) : 0, 0);
    if (item >= 64) return;
    out[item] = (int)blockIdx.x;
  }
}

// Each block waits for the one before it, and then notes its number.
static void form_a_chain(const void *) {
  if (threadIdx.x > 0) return;
  if (blockIdx.x > 0) emulator::wait_while((uint32_t *)&out[blockIdx.x - 1], ~0U, ~0U, "a block");
  out[blockIdx.x] = (int)blockIdx.x;
}

extern "C" __attribute__((visibility("default"))) int schedule(bool chain, int device, int blocks,
                                                               int shared_bytes, int *results) {
  out = results, counter = 0;
  return emulator::run(device, {blocks, 32, shared_bytes}, chain ? form_a_chain : share_a_queue,
                       nullptr);
}
