// The kernels that complete a pass's outputs: they fill the rows that no tile covers, and add up
// the parts of a split.
#include "attention/params.cuh"
#include "cuda/launch.cuh"

namespace attention {

constexpr int THREADS = 256;

struct FillParams {
  Tensor t, offsets;
  float value;
};

static __global__ void __launch_bounds__(THREADS) fill_rows(const __grid_constant__ FillParams p) {
  const int64_t rows = p.t.shape[1], width = p.t.ndim == 4 ? p.t.shape[3] : 1;
  const int64_t begin = sequence_start(&p.offsets, 0, rows);
  const int64_t end = max64(sequence_start(&p.offsets, sequence_count(&p.offsets), rows), begin);
  for (int64_t n = blockIdx.x; n < rows - (end - begin); n += gridDim.x) {
    const int64_t row = n < begin ? n : n + end - begin;
    for (int64_t i = threadIdx.x; i < p.t.shape[2] * width; i += THREADS) {
      store_float(&p.t, offset_of(&p.t, 0, row, i / width) + i % width * p.t.stride[3], p.value);
    }
  }
}

// Fills the rows of a [1, T, heads] or [1, T, heads, D] tensor that belong to no sequence.
Status fill_unpacked_rows(const Tensor *t, const Tensor *offsets, float value, const Call *call) {
  if (!given(t) || !given(offsets)) return OK;
  return launch<fill_rows>(call, {min64(t->shape[1], 4 * call->multiprocessors), THREADS},
                           FillParams{*t, *offsets, value});
}

struct SumParams {
  Tensor to, parts;
  bool accumulate;
};

static __global__ void __launch_bounds__(THREADS) sum_parts(const __grid_constant__ SumParams p) {
  const int64_t batch = blockIdx.x / p.to.shape[1], row = blockIdx.x % p.to.shape[1];
  const int width = (int)p.to.shape[3], splits = (int)p.parts.shape[2] / (int)p.to.shape[2];
  for (int head = threadIdx.x / 64; head < p.to.shape[2]; head += THREADS / 64) {
    const float *first =
        (const float *)p.parts.data + offset_of(&p.parts, batch, row, head * splits);
    for (int column = threadIdx.x % 64; column < width; column += 64) {
      const int64_t place = offset_of(&p.to, batch, row, head) + column;
      float sum = p.accumulate ? load_float(&p.to, place) : 0;
      for (int i = 0; i < splits; i++) sum += first[i * p.parts.stride[2] + column];
      store_float(&p.to, place, sum);
    }
  }
}

// `parts` has several heads for each head of `to`.
Status sum_splits(const Tensor *to, const Tensor *parts, bool accumulate, const Call *call) {
  return launch<sum_parts>(call, {to->shape[0] * to->shape[1], THREADS},
                           SumParams{*to, *parts, accumulate});
}

}  // namespace attention
