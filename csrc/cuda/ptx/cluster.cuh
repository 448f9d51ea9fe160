// Messages between the blocks of a cluster, and how many clusters the device runs at once.
#pragma once

#include "cuda/device.h"
#include "cuda/grid.h"
#include "cuda/types.cuh"

// Stores 16 bytes in another block and reports them to that block's mbarrier. Unlike a cluster
// barrier, it does not wait for the thread's earlier stores to global memory.
DEVICE void send_to_cluster(uint32_t remote_address, float4 v, uint32_t remote_barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
      " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(remote_address),
      "r"(__float_as_uint(v.x)), "r"(__float_as_uint(v.y)), "r"(__float_as_uint(v.z)),
      "r"(__float_as_uint(v.w)), "r"(remote_barrier)
      : "memory");
}

// Clusters cannot span groups of multiprocessors, so only the driver knows. It may be 0.
template <auto kernel>
static Status resident_clusters(const Call *call, Grid grid, int *count) {
  TRY(cuda_status(cudaFuncSetAttribute(
      (const void *)kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, call->shared_bytes)));
  cudaLaunchAttribute cluster;
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {(unsigned)grid.cluster, 1, 1};
  const cudaLaunchConfig_t config = {
      dim3(grid.cluster), dim3(grid.threads), (size_t)grid.shared_bytes, NULL, &cluster, 1};
  return cuda_status(cudaOccupancyMaxActiveClusters(count, (const void *)kernel, &config));
}
