// Stands in for the CUDA runtime and the language's built-ins.
#pragma once

#include <cuda.h>
#include <math.h>
#include <string.h>

#include <type_traits>

#include "core/half.h"
#include "machine.h"

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __shared__       \
  emulator::keep_turn(); \
  static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define threadIdx emulator::position.thread
#define blockIdx emulator::position.block
#define blockDim emulator::position.threads
#define gridDim emulator::position.blocks

// clang-format off
#define VECTOR_TYPES(name, type) \
  struct __align__(8) name##2 { type x, y; }; \
  struct __align__(16) name##4 { type x, y, z, w; }; \
  inline name##2 make_##name##2(type x, type y) { return {x, y}; } \
  inline name##4 make_##name##4(type x, type y, type z, type w) { return {x, y, z, w}; }
VECTOR_TYPES(float, float)
VECTOR_TYPES(int, int)
VECTOR_TYPES(uint, unsigned)

template <typename A, typename B> auto min(A a, B b) { return a < b ? a : b; }
template <typename A, typename B> auto max(A a, B b) { return a > b ? a : b; }
template <typename T> T __ldg(const T *p) { return *p; }
template <typename T> T __ldcs(const T *p) { return *p; }
template <typename T> T __ldcg(const T *p) { return *p; }
template <typename T> void __stcs(T *p, T x) { *p = x; }
template <typename T> void __stcg(T *p, T x) { *p = x; }
template <typename T, typename U> T atomicAdd(T *p, U x) {
  if (std::is_integral_v<T>) emulator::offer_turn();
  const T old = *p; *p += x; return old;
}
template <typename T, typename U> T atomicOr(T *p, U x) { const T old = *p; *p |= x; return old; }
template <typename T> T atomicMax(T *p, T x) { const T old = *p; *p = max(old, x); return old; }
template <typename T> T atomicMin(T *p, T x) { const T old = *p; *p = min(old, x); return old; }
// clang-format on

inline float __uint_as_float(uint32_t x) { return bits_float(x); }
inline float __int_as_float(int x) { return bits_float(x); }
inline uint32_t __float_as_uint(float x) { return float_bits(x); }
inline int __float_as_int(float x) { return (int)float_bits(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __saturatef(float x) { return x > 0 ? fminf(x, 1) : 0; }
inline int __popc(uint32_t x) { return __builtin_popcount(x); }
inline int __popcll(uint64_t x) { return __builtin_popcountll(x); }
inline int __ffs(uint32_t x) { return __builtin_ffs((int)x); }
inline int __ffsll(uint64_t x) { return __builtin_ffsll((int64_t)x); }
inline int __clz(uint32_t x) { return x ? __builtin_clz(x) : 32; }
inline uint32_t __umulhi(uint32_t a, uint32_t b) { return (uint64_t)a * b >> 32; }
inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
  return ((uint64_t)high << 32 | low) >> shift % 32;
}
inline uint32_t __funnelshift_lc(uint32_t low, uint32_t high, uint32_t shift) {
  return ((uint64_t)high << 32 | low) << min(shift, 32U) >> 32;
}
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t out = 0;
  for (int i = 0; i < 4; i++)
    out |= (((uint64_t)high << 32 | low) >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return out;
}

inline void __threadfence() {}
inline void __syncthreads() { emulator::barrier(0, 0, true); }
inline int __syncthreads_count(bool vote) { return emulator::barrier(0, 0, true, vote); }
inline bool __syncthreads_or(bool vote) { return __syncthreads_count(vote) > 0; }
inline bool __syncthreads_and(bool vote) { return __syncthreads_count(!vote) == 0; }

// Warp-wide operations need the whole warp.
template <typename T>
const emulator::Offer *exchange_in_warp(unsigned lanes, T x) {
  if (lanes != ~0U) emulator::fault("a warp operation on lanes %#x only", lanes);
  return emulator::exchange(&x, sizeof x);
}

inline void __syncwarp() { exchange_in_warp(~0U, 0); }

template <typename T>
T __shfl_sync(unsigned lanes, T x, int source, int width = 32) {
  memcpy(&x, exchange_in_warp(lanes, x)[(threadIdx.x % 32 & -width) + (source & (width - 1))],
         sizeof x);
  return x;
}

template <typename T>
T __shfl_xor_sync(unsigned lanes, T x, int bits) {
  return __shfl_sync(lanes, x, (int)threadIdx.x ^ bits);
}

template <typename T>
T __shfl_up_sync(unsigned lanes, T x, int step, int width = 32) {
  const int lane = (int)threadIdx.x % width;
  return __shfl_sync(lanes, x, lane >= step ? lane - step : lane, width);
}

template <typename T>
T __shfl_down_sync(unsigned lanes, T x, int step, int width = 32) {
  const int lane = (int)threadIdx.x % width;
  return __shfl_sync(lanes, x, lane + step < width ? lane + step : lane, width);
}

#define WARP_FOLD(Result, name, Value, start, step)             \
  Result name(unsigned lanes, Value x) {                        \
    const emulator::Offer *offers = exchange_in_warp(lanes, x); \
    Result r = start;                                           \
    for (int lane = 0; lane < 32; lane++) {                     \
      const Value v = (Value)offers[lane][0];                   \
      r = step;                                                 \
    }                                                           \
    return r;                                                   \
  }
// clang-format off
inline WARP_FOLD(unsigned, __ballot_sync, int, 0, r | (unsigned)(v != 0) << lane)
inline WARP_FOLD(unsigned, __match_any_sync, unsigned, 0, r | (unsigned)(v == x) << lane)
inline WARP_FOLD(bool, __any_sync, int, false, r || v)
inline WARP_FOLD(bool, __all_sync, int, true, r && v)
inline WARP_FOLD(unsigned, __reduce_or_sync, unsigned, 0, r | v)
inline WARP_FOLD(unsigned, __reduce_and_sync, unsigned, ~0U, r & v)
template <typename T> WARP_FOLD(T, __reduce_add_sync, T, 0, r + v)
template <typename T> WARP_FOLD(T, __reduce_min_sync, T, x, min(r, v))
template <typename T> WARP_FOLD(T, __reduce_max_sync, T, x, max(r, v))

// The host side, for csrc/cuda/device.cu.
typedef void *cudaStream_t;
enum cudaError_t { cudaSuccess, cudaErrorInsufficientDriver, cudaErrorUnsupportedPtxVersion,
                   cudaErrorNoKernelImageForDevice };
// clang-format on
enum cudaDriverEntryPointQueryResult { cudaDriverEntryPointSuccess };
constexpr int cudaEnableDefault = 0, cudaMemcpyDeviceToHost = 0;
constexpr auto cudaDevAttrComputeCapabilityMajor = &emulator::Gpu::major,
               cudaDevAttrComputeCapabilityMinor = &emulator::Gpu::minor,
               cudaDevAttrMaxSharedMemoryPerBlockOptin = &emulator::Gpu::block_shared_bytes,
               cudaDevAttrMultiProcessorCount = &emulator::Gpu::multiprocessors;

inline int cudaGetLastError() { return cudaSuccess; }
inline const char *cudaGetErrorString(int) { return "emulated"; }
inline int cudaSetDevice(int) { return cudaSuccess; }
inline int cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
inline int cudaDeviceGetAttribute(int *value, int emulator::Gpu::*attribute, int device) {
  return *value = emulator::gpu(device).*attribute, cudaSuccess;
}
inline int cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t) {
  return memset(to, value, bytes), cudaSuccess;
}
inline int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int, cudaStream_t) {
  return memcpy(to, from, bytes), cudaSuccess;
}
inline int cudaGetDriverEntryPoint(const char *name, void **function, int,
                                   cudaDriverEntryPointQueryResult *found) {
  int (*context_function)(void *) = [](void *) { return 0; };
  *function = strstr(name, "cuCtx") ? (void *)context_function : (void *)cuTensorMapEncodeTiled;
  return *found = cudaDriverEntryPointSuccess, cudaSuccess;
}
