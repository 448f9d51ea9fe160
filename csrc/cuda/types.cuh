// The element types of kernels.
#pragma once

#include <cuda_runtime.h>
#include <math.h>

#include "core/tensor.h"

struct f16 {
  uint16_t bits;
};
struct bf16 {
  uint16_t bits;
};

template <typename T>
constexpr bool is_f16 = false;
template <>
inline constexpr bool is_f16<f16> = true;
template <typename T>
constexpr bool is_f32 = sizeof(T) == 4;

// Evaluates the expression with T as the element type that `dtype` names.
#define WITH_HALF_TYPE(dtype, ...) \
  ((dtype) == F16 ? [&] { using T = f16; return __VA_ARGS__; }() \
                  : [&] { using T = bf16; return __VA_ARGS__; }())
#define WITH_FLOAT_TYPE(dtype, ...) \
  ((dtype) == F32 ? [&] { using T = float; return __VA_ARGS__; }() : WITH_HALF_TYPE(dtype, __VA_ARGS__))

// Keeps a branch out of the way of the instruction cache.
#define RARELY(...) __builtin_expect(!!(__VA_ARGS__), 0)

// Evaluates the expression with NAME as a constant: `yes` if the condition holds, and else `no`.
#define WITH_CONSTANT(NAME, condition, yes, no, ...) \
  ((condition) ? [&] { constexpr auto NAME = yes; return __VA_ARGS__; }() \
               : [&] { constexpr auto NAME = no; return __VA_ARGS__; }())
#define WITH_BOOL(NAME, condition, ...) WITH_CONSTANT(NAME, condition, true, false, __VA_ARGS__)
// The same with NAME as `width` rounded up to 64, 128, 192 or 256.
#define WITH_WIDTH(NAME, width, ...)                                         \
  ((width) <= 128 ? WITH_CONSTANT(NAME, (width) <= 64, 64, 128, __VA_ARGS__) \
                  : WITH_CONSTANT(NAME, (width) <= 192, 192, 256, __VA_ARGS__))

constexpr unsigned ALL_LANES = 0xffffffffU;
constexpr float LOG2_E = 1.4426950408889634F;
constexpr float LN_2 = 0.6931471805599453F;

DEVICE int lane_index() { return threadIdx.x % 32; }

// The block's warp, in a form that the compiler knows to be the same in all lanes.
DEVICE int uniform_warp_index() { return __shfl_sync(ALL_LANES, (int)threadIdx.x / 32, 0); }
