// Stands in for csrc/cuda/ptx/cluster.cuh.
#pragma once

#include <memory>

#include "cuda/device.h"
#include "cuda/types.cuh"
#include "deferred.h"

DEVICE void send_to_cluster(uint32_t remote_address, float4 v, uint32_t remote_barrier) {
  const auto message = std::make_shared<float4>(v);
  emulator::bulk_load(remote_address, message.get(), sizeof v, remote_barrier);
  emulator::defer_to_device([message] {});  // keeps it alive until it is delivered
}

template <auto kernel>
static Status resident_clusters(const Call *call, Grid grid, int *count) {
  *count = call->multiprocessors > 1 ? emulator::resident_clusters(call->device, grid) : 0;
  return OK;
}
