// What lets one header serve both the C11 host code and the CUDA kernels.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define BEGIN_C extern "C" {
#define END_C }
#else
#define BEGIN_C
#define END_C
#endif

#ifdef __CUDACC__
#define HOST_DEVICE static __host__ __device__ __forceinline__
#define DEVICE static __device__ __forceinline__
#else
#define HOST_DEVICE static inline
#define DEVICE static inline
#endif

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))

HOST_DEVICE int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
HOST_DEVICE int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
HOST_DEVICE int64_t clamp64(int64_t x, int64_t low, int64_t high) {
  return min64(max64(x, low), high);
}
HOST_DEVICE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
HOST_DEVICE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
