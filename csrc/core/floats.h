// What CPU kernels are made of: they widen lines of a tensor to fp32, work on those, and narrow
// the results.
#pragma once

#include <math.h>

#include "core/half.h"
#include "core/tensor.h"

// Marks a function with hot loops: it is compiled a second time for AVX2 and chosen at load time.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

// `count` elements of an fp16, bf16 or fp32 tensor, from `offset` on and `step` apart.
void load_floats(const Tensor *t, int64_t offset, int64_t step, int64_t count, float *to);
void store_floats(const Tensor *t, int64_t offset, int64_t step, int64_t count, const float *from);

static inline float load_float(const Tensor *t, int64_t offset) {
  if (t->dtype == F32) return ((const float *)t->data)[offset];
  const uint16_t bits = ((const uint16_t *)t->data)[offset];
  return t->dtype == F16 ? f16_to_float(bits) : bf16_to_float(bits);
}

static inline void store_float(const Tensor *t, int64_t offset, float x) {
  store_floats(t, offset, 1, 1, &x);
}

static inline void fill_floats(float *to, int64_t count, float x) {
  for (int64_t i = 0; i < count; i++) to[i] = x;
}

static inline void scale_floats(float *x, int64_t count, float factor) {
  for (int64_t i = 0; i < count; i++) x[i] *= factor;
}

static inline float dot(const float *a, const float *b, int64_t count) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; i++) sum += a[i] * b[i];
  return sum;
}

// to += factor * from
static inline void add_scaled(float *to, float factor, const float *from, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; i++) to[i] += factor * from[i];
}

// expf to 2 ulp in a form that vectorises. Results under 2^-125 become 0; NaN stays NaN.
static inline float vector_exp(float x) {
  const float shifted = x * 1.44269504F + 0x1.8p23F;  // the low bits now hold round(x / ln 2)
  const float n = shifted - 0x1.8p23F;
  const float r = (x - n * 0.693359375F) + n * 2.12194440e-4F;
  float series = 1.0F / 5040;
  series = series * r + 1.0F / 720;
  series = series * r + 1.0F / 120;
  series = series * r + 1.0F / 24;
  series = series * r + 1.0F / 6;
  series = series * r + 0.5F;
  series = (series * r + 1.0F) * r + 1.0F;
  const float result = 2 * series * bits_float((float_bits(shifted) + 126U) << 23);
  return x < -86.5F ? 0.0F : (x > 88.73F ? INFINITY : result);
}
