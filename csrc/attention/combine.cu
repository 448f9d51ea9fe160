// The kernels that complete a pass's outputs: they fill the rows that no tile covers, and add up
// the parts of a split.
#include "attention/softmax_fwd.cuh"
#include "cuda/launch.cuh"

namespace attention {

constexpr int THREADS = 256;

struct FillParams {
  Tensor offsets;
  Fill fills[3];
};

static __global__ void __launch_bounds__(THREADS) fill_rows(const __grid_constant__ FillParams p) {
  release_next_kernel();
  for (const Fill &fill : p.fills) {
    const Tensor *t = &fill.tensor;
    if (!given(t)) continue;
    const int64_t rows = t->shape[1], width = t->ndim == 4 ? t->shape[3] : 1;
    const int64_t begin = sequence_start(&p.offsets, 0, rows);
    const int64_t end = max64(sequence_start(&p.offsets, sequence_count(&p.offsets), rows), begin);
    for (int64_t n = blockIdx.x; n < rows - (end - begin); n += gridDim.x) {
      const int64_t row = n < begin ? n : n + end - begin;
      for (int64_t i = threadIdx.x; i < t->shape[2] * width; i += THREADS)
        store_float(t, offset_of(t, 0, row, i / width) + i % width * t->stride[3], fill.value);
    }
  }
}

// Fills the rows that belong to no sequence, in tensors of [1, T, heads] or [1, T, heads, D].
Status fill_unpacked_rows(const Tensor *offsets, const Fill (&fills)[3], const Call *call) {
  if (!given(offsets)) return OK;
  return launch<fill_rows>(call, {call->multiprocessors, THREADS},
                           FillParams{*offsets, {fills[0], fills[1], fills[2]}});
}

// A block takes one query and head. Its warps share out the splits, and a lane has four columns.
static __global__ void __launch_bounds__(THREADS) combine_splits(const __grid_constant__ Params p) {
  __shared__ float4 sums[THREADS / 32][32];
  const int64_t *shape = p.a.o.shape;
  const unsigned heads = (unsigned)shape[2], rows = (unsigned)shape[1];
  const int head = blockIdx.x % heads, token = blockIdx.x / heads % rows,
            batch = blockIdx.x / heads / rows;
  const int lane = lane_index(), warp = threadIdx.x / 32, warps = blockDim.x / 32,
            splits = p.splits.value;
  await_previous_kernel();
  release_next_kernel();
  const Tensor *cu_q = &p.a.cu_q;
  if (given(cu_q) && (token < sequence_start(cu_q, 0, rows) ||
                      token >= sequence_start(cu_q, sequence_count(cu_q), rows)))
    return;

  const float2 *parts = p.partial_rows + partial_row(p, batch, 0, token, head);
  float2 own[MAX_KEY_SPLITS / 32];
  float max = -FLT_MAX, sum = 0;
#pragma unroll
  for (int i = 0; i < COUNT_OF(own); i++) {
    own[i] = 32 * i + lane < splits ? parts[32 * i + lane] : make_float2(-FLT_MAX, 0);
    max = fmaxf(max, own[i].x);
  }
  max = warp_max(max);
#pragma unroll
  for (const float2 part : own) sum += part.y * fast_exp2((part.x - max) * LOG2_E);
  const float factor = finish_row(p, batch, token, head, max, warp_sum(sum), threadIdx.x == 0);

  const float *from = (const float *)p.partial_o.data +
                      offset_of(&p.partial_o, (int64_t)batch * splits, token, head);
  for (int first = 0; first < shape[3]; first += 128) {
    float4 total = {};
#pragma unroll 4
    for (int split = warp; split < splits && first + 4 * lane < shape[3]; split += warps) {
      const float4 x = *(const float4 *)(from + split * p.partial_o.stride[0] + first + 4 * lane);
      const float weight = fast_exp2((parts[split].x - max) * LOG2_E);
      total = make_float4(fmaf(weight, x.x, total.x), fmaf(weight, x.y, total.y),
                          fmaf(weight, x.z, total.z), fmaf(weight, x.w, total.w));
    }
    __syncthreads();
    sums[warp][lane] = total;
    __syncthreads();
    for (int column = threadIdx.x; column < 128 && first + column < shape[3];
         column += blockDim.x) {
      float x = 0;
      for (int w = 0; w < warps; w++) x += ((const float *)sums[w])[column];
      store_float(&p.a.o, offset_of(&p.a.o, batch, token, head) + first + column, x * factor);
    }
  }
}

Status combine_key_splits(const Params &p, const Call *call) {
  if (p.splits.value == 1) return OK;
  const int threads = (int)min64(32 * ceil_div(p.splits.value, 4), THREADS);
  const int64_t *o = p.a.o.shape;
  return launch<combine_splits>(call, {o[0] * o[1] * o[2], threads, 0, 0, true}, p);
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
