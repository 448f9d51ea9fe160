// Kernel launches. Every kernel takes one parameter struct by value.
#pragma once

#include <cuda_runtime.h>

#include "core/launch_log.h"
#include "cuda/device.h"
#include "cuda/grid.h"

// launch<kernel<T>>(call, {blocks, threads, shared_bytes}, params). An empty grid does nothing.
template <auto kernel, typename Params>
static Status launch(const Call *call, Grid grid, const Params &params) {
  if (grid.blocks == 0) return OK;
  REQUIRE(grid.blocks <= INT32_MAX, "the problem is too large: it needs %lld blocks of threads",
          (long long)grid.blocks);
  LOG_LAUNCH(grid);
  // The blocks take up what is hidden, so that no more of them fit than on the smaller GPU.
  if (call->hidden_bytes > 0 && grid.shared_bytes > 0) {
    const int64_t blocks = max64(resident_blocks(call, grid.shared_bytes), 1);
    grid.shared_bytes += (int)(call->hidden_bytes / blocks / 128 * 128);
  }
  static void *contexts[MAX_DEVICES];  // the last in which this kernel got all shared memory
  void **unlocked = &contexts[call->device];
  if (grid.shared_bytes > 32 * 1024 &&
      __atomic_load_n(unlocked, __ATOMIC_ACQUIRE) != call->context) {
    cudaFuncAttributes attributes;
    const int most = call->shared_bytes + call->hidden_bytes;
    TRY(cuda_status(cudaFuncGetAttributes(&attributes, (const void *)kernel)));
    TRY(cuda_status(cudaFuncSetAttribute((const void *)kernel,
                                         cudaFuncAttributeMaxDynamicSharedMemorySize,
                                         most - (int)attributes.sharedSizeBytes)));
    __atomic_store_n(unlocked, call->context, __ATOMIC_RELEASE);
  }

  cudaLaunchAttribute options[2];
  cudaLaunchConfig_t config = {dim3((unsigned)grid.blocks),
                               dim3(grid.threads),
                               (size_t)grid.shared_bytes,
                               (cudaStream_t)call->stream,
                               options,
                               0};
  if (grid.cluster > 1) {
    options[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    options[config.numAttrs++].val.clusterDim = {(unsigned)grid.cluster, 1, 1};
  }
  if (grid.overlap && has_feature(call, FEATURE_DEPENDENT_LAUNCH)) {
    options[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    options[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  void *arguments[] = {(void *)&params};
  return cuda_status(cudaLaunchKernelExC(&config, (const void *)kernel, arguments));
}
