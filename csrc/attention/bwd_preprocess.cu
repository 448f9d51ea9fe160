// The start of the backward: delta = sum(do o) - dlse for each query and head, and from it
// the gradient of the sinks. A gate becomes part of lse.
#include "attention/params.cuh"
#include "cuda/launch.cuh"
#include "cuda/online_softmax.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/reduce.cuh"

namespace attention {

constexpr int THREADS = 256;

constexpr uint32_t LSE_MARK = 1;
constexpr float VANISHING_LOG = -128;  // stands for log 0, since its exp is 0 in fp32

struct GateParams {
  Tensor gate, lse, correction;
  Tensor gated_lse, gated_correction;  // head by head
  Divisor blocks_per_head, heads;
};

// The weights become gate * P, which gates every gradient without a pass over dout. The gate's size
// goes into lse. Its sign goes into lse_correction, which the usual route does not read, so the
// last bit of lse marks the rows that have one. Where lse_correction is read anyway, it takes all.
static __global__ void __launch_bounds__(THREADS) gate_rows(const __grid_constant__ GateParams p) {
  const int plane = divide(blockIdx.x, p.blocks_per_head), batch = divide(plane, p.heads);
  const int head = plane - batch * p.heads.value;
  const int row = (blockIdx.x - plane * p.blocks_per_head.value) * THREADS + threadIdx.x;
  if (row >= p.lse.shape[1]) return;
  const auto load = [&](const Tensor &t) {
    return load_float(&t, offset_of(&t, batch, row, head));
  };
  float factor = load(p.gate), lse = load(p.lse);
  if (p.gated_correction.dtype != F32 && fabsf(lse) <= MAX_FAST_LOGIT) {
    lse -= factor == 0 ? VANISHING_LOG : logf(fabsf(factor));
    lse = __uint_as_float((__float_as_uint(lse) & ~LSE_MARK) | (factor < 0 ? LSE_MARK : 0));
    factor = factor < 0 ? -1 : 1;
  } else if (given(&p.correction)) {
    factor *= load(p.correction);
  }
  const int64_t offset = offset_of(&p.gated_lse, batch, row, head);
  store_float(&p.gated_lse, offset, lse);
  store_float(&p.gated_correction, offset, factor);
}

Status fold_gates(Params *problem, const Call *call) {
  AttentionParams &a = problem->a;
  const int64_t *shape = a.lse.shape, rows = element_count(&a.lse);
  GateParams p = {a.gate, a.lse, a.lse_correction, a.lse};
  p.gated_lse.stride[0] = shape[1] * shape[2];
  p.gated_lse.stride[1] = 1, p.gated_lse.stride[2] = shape[1];
  TRY(scratch(call, rows * (4 + dtype_size(a.q.dtype)), &p.gated_lse.data));
  p.gated_correction = p.gated_lse;
  p.gated_correction.dtype = a.q.dtype, p.gated_correction.data = (float *)p.gated_lse.data + rows;
  p.blocks_per_head = make_divisor(ceil_div(shape[1], THREADS));
  p.heads = make_divisor(shape[2]);
  a.lse = p.gated_lse, a.lse_correction = p.gated_correction, problem->lse_mark = LSE_MARK;
  return launch<gate_rows>(call, {shape[0] * shape[2] * p.blocks_per_head.value, THREADS}, p);
}

struct DeltaParams {
  Tensor o, dout, lse, dlse, known;
  float *delta;
  int *counters;
  Divisor blocks_per_head, heads;
  int lanes_log2;  // per row
  bool vectors;
};

// A block takes neighbouring rows of one head. Clearing the passes'
// counters here saves two launches.
template <typename T>
static __global__ void __launch_bounds__(THREADS)
    delta_rows(const __grid_constant__ DeltaParams p) {
  constexpr int LENGTH = VECTOR_LENGTH<T>;
  release_next_kernel();
  if (blockIdx.x == 0 && threadIdx.x < BWD_COUNTERS) p.counters[threadIdx.x] = 0;
  const int plane = divide(blockIdx.x, p.blocks_per_head), batch = divide(plane, p.heads);
  const int head = plane - batch * p.heads.value,
            part = blockIdx.x - plane * p.blocks_per_head.value;
  const int wanted = part * (THREADS >> p.lanes_log2) + (threadIdx.x >> p.lanes_log2);
  const int row = min(wanted, (int)p.o.shape[1] - 1), width = (int)p.o.shape[3];
  const T *o = (const T *)p.o.data + offset_of(&p.o, batch, row, head);
  const T *dout = (const T *)p.dout.data + offset_of(&p.dout, batch, row, head);
  const int lanes = 1 << p.lanes_log2, lane = threadIdx.x & (lanes - 1);

  float sum = 0;
  if (given(&p.known)) {
    sum = load_float(&p.known, offset_of(&p.known, batch, row, head));
  } else if (p.vectors) {
#pragma unroll 2
    for (int column = lane * LENGTH; column < width; column += lanes * LENGTH) {
      float a[LENGTH], b[LENGTH];
      unpack_vector<T>(*(const uint4 *)(o + column), a);
      unpack_vector<T>(*(const uint4 *)(dout + column), b);
#pragma unroll
      for (int i = 0; i < LENGTH; i++) sum += a[i] * b[i];
    }
  } else {
#pragma unroll 4
    for (int column = lane; column < width; column += lanes) {
      sum += to_float(o[column * p.o.stride[3]]) * to_float(dout[column]);
    }
  }
  for (int step = lanes / 2; step > 0; step /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, step);
  if (lane != 0 || wanted != row) return;
  // What comes back for an empty row's lse of -inf is often NaN.
  if (given(&p.dlse) && load_float(&p.lse, offset_of(&p.lse, batch, row, head)) != -INFINITY) {
    sum -= load_float(&p.dlse, offset_of(&p.dlse, batch, row, head));
  }
  p.delta[plane * p.o.shape[1] + row] = sum;
}

Status compute_delta(const Params &problem, const Call *call) {
  const AttentionParams &a = problem.a;
  DeltaParams p = {a.o, a.dout, a.lse, a.dlse, a.delta, problem.delta, problem.counters};
  p.vectors = rows_are_vectors(&a.o);
  const int64_t row_bytes = given(&a.delta) ? 0 : a.o.shape[3] * dtype_size(a.o.dtype);
  while (p.lanes_log2 < 5 && 32 << p.lanes_log2 < row_bytes) p.lanes_log2++;
  p.blocks_per_head = make_divisor(ceil_div(a.o.shape[1], THREADS >> p.lanes_log2));
  p.heads = make_divisor(a.o.shape[2]);
  const Grid grid = {a.o.shape[0] * a.o.shape[2] * p.blocks_per_head.value, THREADS};
  return WITH_FLOAT_TYPE(a.o.dtype, launch<delta_rows<T>>(call, grid, p));
}

// dsink = -sum of exp(sink - lse) delta over the head's queries, by one block in a fixed order.
static __global__ void __launch_bounds__(1024) sum_sink_gradient(const __grid_constant__ Params p) {
  __shared__ float sums[32];
  const AttentionParams &a = p.a;
  const int head = blockIdx.x, rows = (int)a.q.shape[1];
  const float sink = load_float(&a.sinks, head * a.sinks.stride[0]);
  double sum = 0;
#pragma unroll 4
  for (int64_t i = threadIdx.x; i < a.q.shape[0] * rows; i += blockDim.x) {
    const int64_t batch = i <= UINT32_MAX ? (uint32_t)i / rows : i / rows, row = i - batch * rows;
    const float lse = ((const float *)a.lse.data)[offset_of(&a.lse, batch, row, head)];
    float term = expf(sink - lse) * p.delta[(batch * a.q.shape[2] + head) * rows + row];
    if (given(&a.lse_correction) && (a.q.dtype == F32 || fabsf(lse) > MAX_FAST_LOGIT))
      term *= load_float(&a.lse_correction, offset_of(&a.lse_correction, batch, row, head));
    sum -= lse == -INFINITY ? 0 : term;
  }
  const float total = block_sum((float)sum, sums);
  if (threadIdx.x == 0) store_float(&a.dsinks, head * a.dsinks.stride[0], total);
}

Status compute_sink_gradients(const Params &p, const Call *call) {
  return launch<sum_sink_gradient>(call, {given(&p.a.dsinks) ? p.a.q.shape[2] : 0, 1024}, p);
}

}  // namespace attention
