// Stands in for csrc/cuda/launch.cuh.
#pragma once

#include <cuda_runtime.h>

#include "core/launch_log.h"
#include "cuda/device.h"

template <auto kernel, typename Params>
static Status launch(const Call *call, Grid grid, const Params &params) {
  static_assert(sizeof(Params) <= 4096, "too many parameters for a kernel");
  if (grid.cluster > 1 && !has_feature(call, FEATURE_CLUSTERS))
    return fail(RUNTIME_FAILURE, "emulator: this path has no clusters");
  if (grid.blocks > 0) LOG_LAUNCH(grid);
  return emulator::run(
      call->device, grid, [](const void *p) { kernel(*(const Params *)p); }, &params);
}
