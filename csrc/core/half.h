// fp16 and bf16 on the host, without branches so that loops over them vectorise.
// Both round to nearest, ties to even.
#pragma once

#include <string.h>

#include "core/language.h"

static inline uint32_t float_bits(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

static inline float bits_float(uint32_t bits) {
  float x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

static inline float bf16_to_float(uint16_t h) { return bits_float((uint32_t)h << 16); }

static inline uint16_t float_to_bf16(float x) {
  const uint32_t bits = float_bits(x);
  const uint32_t rounded = (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16;
  return (uint16_t)((bits & 0x7fffffffU) > 0x7f800000U ? 0x7fc0U : rounded);
}

static inline float f16_to_float(uint16_t h) {
  const uint32_t magnitude = h & 0x7fffU;
  const uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7c00U ? 224U : 112U) << 23);
  const uint32_t subnormal = float_bits((float)(int32_t)magnitude * 0x1p-24F);
  return bits_float((magnitude < 0x400U ? subnormal : normal) | ((uint32_t)(h & 0x8000U) << 16));
}

static inline uint16_t float_to_f16(float x) {
  const uint32_t bits = float_bits(x), magnitude = bits & 0x7fffffffU;
  // At 0.5 a float's spacing is that of fp16's subnormals, so the addition does the rounding.
  const uint32_t subnormal = float_bits(bits_float(magnitude) + 0.5F) - float_bits(0.5F);
  const uint32_t normal = (magnitude - (112U << 23) + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
  const uint32_t special = magnitude > 0x7f800000U ? 0x7e00U : 0x7c00U;
  const uint32_t finite = magnitude < (113U << 23) ? subnormal : normal;
  return (uint16_t)((magnitude >= (143U << 23) ? special : finite) | ((bits >> 16) & 0x8000U));
}
