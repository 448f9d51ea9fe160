// Elements and 16-byte vectors of them, widened to fp32 and narrowed again.
#pragma once

#include "cuda/ptx/math.cuh"

template <typename T>
constexpr int VECTOR_LENGTH = 16 / sizeof(T);

template <typename T>
DEVICE float to_float(T x) {
  if constexpr (is_f32<T>) {
    return x;
  } else {
    return unpack_pair<T>(x.bits).x;
  }
}

template <typename T>
DEVICE T from_float(float x) {
  if constexpr (is_f32<T>) {
    return x;
  } else {
    return T{(uint16_t)pack_pair<T>(x, 0.0F)};
  }
}

// `out` and `in` hold VECTOR_LENGTH<T> floats.
template <typename T>
DEVICE void unpack_vector(uint4 vector, float *out) {
  const uint32_t words[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (int i = 0; i < 4; i++) {
    if constexpr (is_f32<T>) {
      out[i] = __uint_as_float(words[i]);
    } else {
      const float2 pair = unpack_pair<T>(words[i]);
      out[2 * i] = pair.x, out[2 * i + 1] = pair.y;
    }
  }
}

template <typename T>
DEVICE uint4 pack_vector(const float *in) {
  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; i++) {
    if constexpr (is_f32<T>) {
      words[i] = __float_as_uint(in[i]);
    } else {
      words[i] = pack_pair<T>(in[2 * i], in[2 * i + 1]);
    }
  }
  return make_uint4(words[0], words[1], words[2], words[3]);
}

// COUNT aligned elements that make up whole vectors.
template <int COUNT, typename T>
DEVICE void load_vectors(const T *from, float *out) {
#pragma unroll
  for (int i = 0; i < COUNT; i += VECTOR_LENGTH<T>)
    unpack_vector<T>(*(const uint4 *)(from + i), out + i);
}

template <int COUNT, typename T>
DEVICE void store_vectors(T *to, const float *in) {
#pragma unroll
  for (int i = 0; i < COUNT; i += VECTOR_LENGTH<T>) *(uint4 *)(to + i) = pack_vector<T>(in + i);
}

// One element of a floating tensor whose dtype is known only at run time. Loading and converting
// are apart so that an unrolled loop has no branches and keeps its loads in flight together.
DEVICE uint32_t load_bits(const Tensor *t, int64_t offset) {
  return t->dtype == F32 ? ((const uint32_t *)t->data)[offset]
                         : ((const uint16_t *)t->data)[offset];
}

DEVICE float float_of(const Tensor *t, uint32_t bits) {
  const float half = unpack_pair<f16>(bits).x;
  return t->dtype == F16 ? half : __uint_as_float(bits << (t->dtype == BF16 ? 16 : 0));
}

DEVICE float load_float(const Tensor *t, int64_t offset) {
  return float_of(t, load_bits(t, offset));
}

DEVICE void store_float(const Tensor *t, int64_t offset, float x) {
  if (t->dtype == F32) {
    ((float *)t->data)[offset] = x;
  } else {
    ((uint16_t *)t->data)[offset] =
        t->dtype == F16 ? from_float<f16>(x).bits : from_float<bf16>(x).bits;
  }
}

// Eight such elements, `step` apart, of which `count` exist. They move as vectors if `aligned`.
DEVICE void load_eight(const Tensor *t, int64_t offset, int64_t step, int64_t count, bool aligned,
                       float *out) {
  if (aligned && count >= 8)
    return WITH_FLOAT_TYPE(t->dtype, load_vectors<8>((const T *)t->data + offset, out));
#pragma unroll
  for (int i = 0; i < 8; i++) out[i] = i < count ? load_float(t, offset + i * step) : 0;
}

DEVICE void store_eight(const Tensor *t, int64_t offset, int64_t step, int64_t count, bool aligned,
                        const float *in) {
  if (aligned && count >= 8)
    return WITH_FLOAT_TYPE(t->dtype, store_vectors<8>((T *)t->data + offset, in));
#pragma unroll
  for (int i = 0; i < 8; i++) {
    if (i < count) store_float(t, offset + i * step, in[i]);
  }
}

// One vector of a four-dimensional tensor: from `column` on, in the row at `offset`. Unless the
// rows consist of `vectors`, it moves element by element, and those past the row's end read as
// zero.
template <typename T>
DEVICE void load_vector(const Tensor &t, int64_t offset, int column, bool vectors, float *out) {
  const T *row = (const T *)t.data + offset;
  if (vectors) return unpack_vector<T>(*(const uint4 *)(row + column), out);
#pragma unroll
  for (int i = 0; i < VECTOR_LENGTH<T>; i++)
    out[i] = column + i < t.shape[3] ? to_float(row[(column + i) * t.stride[3]]) : 0;
}

// The same, not yet widened, so that several loads can be in flight.
template <typename T>
DEVICE uint4 load_packed_vector(const Tensor &t, int64_t offset, int column, bool vectors) {
  if (vectors) return *(const uint4 *)((const T *)t.data + offset + column);
  float values[VECTOR_LENGTH<T>];
  load_vector<T>(t, offset, column, false, values);
  return pack_vector<T>(values);
}

template <typename T>
DEVICE void store_vector(const Tensor &t, int64_t offset, int column, bool vectors,
                         const float *in) {
  T *row = (T *)t.data + offset;
  if (vectors) return store_vectors<VECTOR_LENGTH<T>>(row + column, in);
#pragma unroll
  for (int i = 0; i < VECTOR_LENGTH<T>; i++) {
    if (column + i < t.shape[3]) row[(column + i) * t.stride[3]] = from_float<T>(in[i]);
  }
}
