// Stands in for csrc/cuda/launch.cuh.
#pragma once

#include <cuda_runtime.h>

#include "core/launch_log.h"
#include "cuda/device.h"

template <auto kernel, typename Params>
static Status launch(const Call *call, Grid grid, const Params &params) {
  static_assert(sizeof(Params) <= 4096, "too many parameters for a kernel");
  const bool hopper = call->path == PATH_SM90;
  if (grid.shared_bytes > (hopper ? 227 : 99) * 1024 || (grid.cluster > 1 && !hopper)) {
    return fail(RUNTIME_FAILURE, "emulator: not every GPU on this path can run the launch");
  }
  if (grid.blocks > 0) LOG_LAUNCH();
  return emulator::run(
      grid, [](const void *p) { kernel(*(const Params *)p); }, &params);
}
