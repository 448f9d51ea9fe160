#include "core/floats.h"

// Separate loops for a step of 1 let the compiler use whole vectors there.
#define FOR_EACH(statement)                                                 \
  if (step == 1) {                                                          \
    for (int64_t i = 0, at = offset; i < count; i++, at++) statement;       \
  } else {                                                                  \
    for (int64_t i = 0, at = offset; i < count; i++, at += step) statement; \
  }

VECTORISED static void widen(const Tensor *t, int64_t offset, int64_t step, int64_t count,
                             float *to) {
  const uint16_t *halves = t->data;
  const float *floats = t->data;
  if (t->dtype == F16) {
    FOR_EACH(to[i] = f16_to_float(halves[at]))
  } else if (t->dtype == BF16) {
    FOR_EACH(to[i] = bf16_to_float(halves[at]))
  } else {
    FOR_EACH(to[i] = floats[at])
  }
}

VECTORISED static void narrow(const Tensor *t, int64_t offset, int64_t step, int64_t count,
                              const float *from) {
  uint16_t *halves = t->data;
  float *floats = t->data;
  if (t->dtype == F16) {
    FOR_EACH(halves[at] = float_to_f16(from[i]))
  } else if (t->dtype == BF16) {
    FOR_EACH(halves[at] = float_to_bf16(from[i]))
  } else {
    FOR_EACH(floats[at] = from[i])
  }
}

void load_floats(const Tensor *t, int64_t offset, int64_t step, int64_t count, float *to) {
  widen(t, offset, step, count, to);
}

void store_floats(const Tensor *t, int64_t offset, int64_t step, int64_t count, const float *from) {
  narrow(t, offset, step, count, from);
}
