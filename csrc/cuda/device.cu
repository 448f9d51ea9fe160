#include "cuda/device.h"

#include <cuda_runtime.h>

Status cuda_status(int code) {
  const cudaError_t error = (cudaError_t)code;
  if (error == cudaSuccess) return OK;
  cudaGetLastError();  // so that the next call starts clean
  if (error == cudaErrorInsufficientDriver || error == cudaErrorUnsupportedPtxVersion) {
    return fail(RUNTIME_FAILURE,
                "the NVIDIA driver is missing or too old for CUDA %s, which built thinops. Update "
                "the driver, or reinstall thinops with an older toolkit's nvcc on PATH",
                THINOPS_TOOLKIT);
  }
  if (error == cudaErrorNoKernelImageForDevice) {
    return fail(RUNTIME_FAILURE,
                "thinops was built for %s, which this GPU cannot run. Reinstall it with the GPU's "
                "architecture in TORCH_CUDA_ARCH_LIST",
                THINOPS_ARCHITECTURES);
  }
  return fail(RUNTIME_FAILURE, "CUDA error: %s", cudaGetErrorString(error));
}

Status cuda_driver_function(const char *name, void **function) {
  cudaDriverEntryPointQueryResult found;
#if CUDART_VERSION >= 12050
  TRY(cuda_status(
      cudaGetDriverEntryPointByVersion(name, function, 12000, cudaEnableDefault, &found)));
#else
  TRY(cuda_status(cudaGetDriverEntryPoint(name, function, cudaEnableDefault, &found)));
#endif
  return found == cudaDriverEntryPointSuccess ? OK : cuda_status(cudaErrorInsufficientDriver);
}

// The caller holds the GIL, which guards the statics from here to cuda_leave.
Status cuda_describe(int device, Call *call) {
  static struct { int major, minor, shared_bytes, multiprocessors; } known[MAX_DEVICES];
  REQUIRE(device >= 0 && device < MAX_DEVICES, "device must be in 0..%d, got %d", MAX_DEVICES - 1,
          device);
  auto *d = &known[device];
  if (d->multiprocessors == 0) {
    TRY(cuda_status(cudaDeviceGetAttribute(&d->major, cudaDevAttrComputeCapabilityMajor, device)));
    TRY(cuda_status(cudaDeviceGetAttribute(&d->minor, cudaDevAttrComputeCapabilityMinor, device)));
    TRY(cuda_status(
        cudaDeviceGetAttribute(&d->shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device)));
    TRY(cuda_status(
        cudaDeviceGetAttribute(&d->multiprocessors, cudaDevAttrMultiProcessorCount, device)));
  }
  if (d->major < 8) {
    return fail(RUNTIME_FAILURE,
                "thinops needs a GPU of compute capability 8.0 or newer, got %d.%d", d->major,
                d->minor);
  }
  call->path = PATH_SM80;
  call->features = 0;
#ifdef THINOPS_SM90
  if (d->major == 9 && d->minor == 0) {
    call->path = PATH_SM90;
    call->features = FEATURE_TMA | FEATURE_WGMMA | FEATURE_CLUSTERS | FEATURE_DEPENDENT_LAUNCH;
  }
#endif
  call->device = device;
  call->multiprocessors = d->multiprocessors;
  call->shared_bytes = d->shared_bytes;
  return OK;
}

// Saving the driver's context, not the runtime's device number, keeps a thread that has no context
// yet from creating one on device 0 when it is restored.
static int (*get_context)(void **context);
static int (*get_context_device)(int *device);
static int (*set_context)(void *context);

Status cuda_enter(int device, Call *call, void **previous) {
  TRY(cuda_describe(device, call));
  if (!set_context) {
    TRY(cuda_driver_function("cuCtxGetCurrent", (void **)&get_context));
    TRY(cuda_driver_function("cuCtxGetDevice", (void **)&get_context_device));
    TRY(cuda_driver_function("cuCtxSetCurrent", (void **)&set_context));
  }
  *previous = NULL;
  get_context(previous);
  // A context on this device, such as a green one, is where torch has queued its own work.
  int current = -1;
  if (*previous) get_context_device(&current);
  if (current != device) TRY(cuda_status(cudaSetDevice(device)));
  get_context(&call->context);
  // A thread without a context is on device 0 already. Leaving it this one spares autograd's thread
  // a warning from its first GEMM.
  if (!*previous && device == 0) *previous = call->context;
  return OK;
}

void cuda_leave(void *previous) {
  void *current = NULL;
  get_context(&current);
  if (current != previous) set_context(previous);
}

Status cuda_zero(const Call *call, void *data, int64_t bytes) {
  return bytes == 0 ? OK : cuda_status(cudaMemsetAsync(data, 0, bytes, (cudaStream_t)call->stream));
}

Status cuda_copy_to_host(const Call *call, void *to, const void *from, int64_t bytes) {
  const cudaStream_t stream = (cudaStream_t)call->stream;
  TRY(cuda_status(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream)));
  return cuda_status(cudaStreamSynchronize(stream));
}
