// A kernel for each portable primitive. test_primitives.py says what each should give.
#include "cuda/epilogue.cuh"
#include "cuda/gemm_sm80.cuh"
#include "cuda/online_softmax.cuh"
#include "probe.cuh"

static __global__ void copy_tile(const Probe p) {
  const SharedTile<32, 128> tile = {shared_address(dynamic_shared())};
  copy_tile_async<128>(tile, as_tensor(p.a), 0, 2, 0, (int)p.number);
  copy_async_commit();
  copy_async_wait<0>();
  __syncthreads();
  exchange_tile(tile, p.out, false);
}
PROBE(cp_async_tile, 128, copy_tile)

template <int WIDTH>
static __global__ void multiply_nt(const Probe p) {
  const auto a = filled_tile<64, WIDTH>(p.a, 0);
  const auto b = filled_tile<32, WIDTH>(p.b, 1);
  __syncthreads();
  float d[16] = {};
  gemm_nt<bf16>(d, a, threadIdx.x / 32 * 16, b);
  write_fragment(p.out, d);
}
PROBE(sm80_nt_32, 128, multiply_nt<32>)
PROBE(sm80_nt_128, 128, multiply_nt<128>)

template <int WIDTH>
static __global__ void multiply_nn(const Probe p) {
  const auto b = filled_tile<32, WIDTH>(p.b, 0);
  __syncthreads();
  float d[WIDTH / 2] = {};
  gemm_nn(d, read_operand<32>(p.a), b);
  write_fragment(p.out, d);
}
PROBE(sm80_nn_32, 128, multiply_nn<32>)
PROBE(sm80_nn_128, 128, multiply_nn<128>)

// The softmax of three fragments of 16 columns, with a bias for each row of each in b. The output
// is the weights themselves. Columns 48 and 49 get the two parts of the lse.
template <bool EXACT, bool LAZY, bool MERGED>
static __global__ void softmax(const Probe p) {
  const int row = lane_index() / 4;
  OnlineSoftmax state = begin_softmax();
  float output[24] = {};
#pragma unroll
  for (int step = 0; step < 3; step++) {
    float s[8], factors[2] = {1, 1};
    const float bias[2] = {element<float>(p.b, row, step), element<float>(p.b, row + 8, step)};
    read_fragment(s, p.a, 16 * step);
    OnlineSoftmax alone = begin_softmax(), *own = MERGED ? &alone : &state;
    update_row_max<EXACT, LAZY>(own, s, (float)p.number, bias);
    exponentiate(own, s);
    if (MERGED) {
      const float2 parts[2] = {make_float2(alone.max[0], warp_sum<4>(alone.sum[0])),
                               make_float2(alone.max[1], warp_sum<4>(alone.sum[1]))};
      merge_softmax(&state, parts, output, factors);
    } else {
      scale_rows(output, state.rescale);
    }
#pragma unroll
    for (int i = 0; i < 8; i++) output[8 * step + i] = s[i] * factors[fragment_half(i)];
  }
  float inverse_sums[2];
#pragma unroll
  for (int h = 0; h < 2; h++) {
    const SoftmaxResult result =
        MERGED ? softmax_result(state.max[h], state.sum[h]) : finish_softmax(state, h);
    inverse_sums[h] = result.inverse_sum;
    element<float>(p.out, row + 8 * h, 48) = result.lse;
    element<float>(p.out, row + 8 * h, 49) = result.residual;
  }
  scale_rows(output, inverse_sums);
  write_fragment(p.out, output);
}
PROBE(softmax_fast, 32, softmax<false, false, false>)
PROBE(softmax_exact, 32, softmax<true, false, false>)
PROBE(softmax_lazy, 32, softmax<false, true, false>)
PROBE(softmax_merged, 32, softmax<true, false, true>)

DEVICE bool has_vectors(const Matrix &m) {
  return (uintptr_t)m.data % 16 == 0 && m.stride % 8 == 0 && m.columns % 8 == 0;
}

template <typename T>
static __global__ void store(const Probe p) {
  float x[48];
  read_fragment(x, p.a);
  const Destination to = {p.out.data,         p.out.stride,       (int)p.out.rows,
                          (int)p.out.columns, has_vectors(p.out), p.number != 0};
  if constexpr (is_f32<T>) {
    store_fragment_f32<96>(to, x);
  } else {
    store_fragment<T, 96>(to, x, dynamic_shared());
  }
}
PROBE(store_fp32, 32, store<float>)
PROBE(store_bf16, 32, store<bf16>)

// The upper 8 rows of out get the fragment a times `number`, and the lower 8 are copied from b.
static __global__ void move_quad_rows(const Probe p) {
  float x[32];
  uint4 upper[2], lower[2];
  const int row = lane_index() / 4;
  read_fragment(x, p.a);
  round_quad_row<bf16, 2>(x, (float)p.number, upper);
  load_quad_row<2>(as_tensor(p.b), row * p.b.stride, 0, has_vectors(p.b), lower);
  store_quad_row<2>(as_tensor(p.out), row * p.out.stride, 0, has_vectors(p.out), upper);
  store_quad_row<2>(as_tensor(p.out), (row + 8) * p.out.stride, 0, has_vectors(p.out), lower);
}
PROBE(quad_rows, 32, move_quad_rows)
