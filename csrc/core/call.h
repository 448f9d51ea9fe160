// The context of one call: its path, its stream and its scratch memory.
#pragma once

#include "core/status.h"
#include "core/tensor.h"

BEGIN_C

typedef enum { PATH_CPU, PATH_SM80, PATH_SM90 } Path;

// What a GPU offers beyond compute capability 8.0, where this build has kernels that use it.
typedef enum {
  FEATURE_TMA = 1,
  FEATURE_WGMMA = 2,
  FEATURE_CLUSTERS = 4,
  FEATURE_DEPENDENT_LAUNCH = 8,
} Feature;

typedef struct Call {
  Path path;
  bool check_values;  // THINOPS_CHECK=1: inspect index tensors on CUDA too
  int device;         // this and the next six are set on CUDA only
  unsigned features;  // of Feature; none under THINOPS_PATH=sm80
  int multiprocessors;
  int shared_bytes;  // the most shared memory that a block may have
  int hidden_bytes;  // what the device has beyond that, under a test's or a benchmark's limit
  void *context, *stream;
  Status (*allocate)(const struct Call *call, int64_t bytes, void **data);
} Call;

// Whether the call has all of `features`, as in has_feature(call, FEATURE_TMA | FEATURE_WGMMA).
static inline bool has_feature(const Call *call, unsigned features) {
  return (call->features & features) == features;
}

// How many blocks with so much shared memory fit on a multiprocessor. The system takes 1 KB of
// each.
static inline int resident_blocks(const Call *call, int shared_bytes) {
  return (call->shared_bytes + 1024) / (shared_bytes + 1024);
}

// Uninitialised memory from torch's allocator on the call's device, aligned to 64 bytes at least.
// It lasts until the call returns, and for work queued on the call's stream by then.
static inline Status scratch(const Call *call, int64_t bytes, void **data) {
  return call->allocate(call, bytes, data);
}

// Lays out a tensor whose rows start on 16-byte boundaries, padded if need be, and returns its size
// in bytes. It has no data yet.
int64_t plan_tensor(Dtype dtype, int ndim, const int64_t *shape, Tensor *out);
// Such a tensor in scratch memory.
Status scratch_tensor(const Call *call, Dtype dtype, int ndim, const int64_t *shape, Tensor *out);

// A launcher's call, or an error in a build that leaves that launcher out.
#ifdef THINOPS_CUDA
#define ON_CUDA(launch) (launch)
#else
#define ON_CUDA(launch) \
  ((void)sizeof(launch), fail(RUNTIME_FAILURE, "thinops was built without CUDA"))
#endif
#ifdef THINOPS_SM90
#define ON_SM90(launch) (launch)
#else
#define ON_SM90(launch) \
  ((void)sizeof(launch), fail(RUNTIME_FAILURE, "thinops was built without its Hopper kernels"))
#endif

END_C
