// Rows times a factor each, stored or summed. A thread takes an *octet* of eight neighbours in a
// row, as 16-byte vectors where the tensor allows it.
#include "cuda/launch.cuh"
#include "loss/rows.cuh"

namespace loss {

constexpr int SCALE_THREADS = 256;
// A block of sum_rows takes SUM_OCTETS octets of its part of the rows, SUM_ROWS rows at a time.
constexpr int SUM_OCTETS = 16, SUM_ROWS = 32, SUM_THREADS = SUM_OCTETS * SUM_ROWS;
// Where that gives too few blocks, the rows are cut into parts, which a second launch adds up.
constexpr int BLOCKS_PER_MULTIPROCESSOR = 16, MIN_PART_ROWS = 16 * SUM_ROWS;

struct ScaleParams {
  ScaleRows rows;
  int64_t octets_per_row;
  bool x_aligned, out_aligned;
  int parts;  // of sum_rows; if there are several, `out` has a row for each, and is overwritten
};

DEVICE void load_scaled(const ScaleParams *p, int64_t row, int64_t column, float *values) {
  const Tensor *x = &p->rows.x;
  const float factor = per_row_or_one(&p->rows.factor, row);
  load_eight(x, offset_of(x, row, column, 0), x->stride[1], x->shape[1] - column, p->x_aligned,
             values);
#pragma unroll
  for (int i = 0; i < OCTET; i++) values[i] *= factor;
}

static __global__ void __launch_bounds__(SCALE_THREADS)
    scale_rows(const __grid_constant__ ScaleParams p) {
  const Tensor *out = &p.rows.out;
  const int64_t octet = (int64_t)blockIdx.x * SCALE_THREADS + threadIdx.x;
  const int64_t row = octet / p.octets_per_row, column = (octet - row * p.octets_per_row) * OCTET;
  if (row >= out->shape[0]) return;
  float values[OCTET];
  load_scaled(&p, row, column, values);
  const bool ignored = is_ignored_row(&p.rows, row);
#pragma unroll
  for (int i = 0; i < OCTET; i++) values[i] = ignored ? 0 : values[i];
  store_eight(out, offset_of(out, row, column, 0), out->stride[1], out->shape[1] - column,
              p.out_aligned, values);
}

static __global__ void __launch_bounds__(SUM_THREADS, 2)
    sum_rows(const __grid_constant__ ScaleParams p) {
  __shared__ float partial[SUM_ROWS][SUM_OCTETS * OCTET];
  const int64_t strips = gridDim.x / p.parts, part = blockIdx.x / strips;
  const int64_t first = blockIdx.x % strips * SUM_OCTETS * OCTET;
  const int column = threadIdx.x % SUM_OCTETS * OCTET, layer = threadIdx.x / SUM_OCTETS;
  float sums[OCTET] = {};
  for (int64_t row = part * SUM_ROWS + layer; row < p.rows.x.shape[0]; row += p.parts * SUM_ROWS) {
    float values[OCTET];
    load_scaled(&p, row, first + column, values);
#pragma unroll
    for (int i = 0; i < OCTET; i++) sums[i] += values[i];
  }
#pragma unroll
  for (int i = 0; i < OCTET; i++) partial[layer][column + i] = sums[i];
  __syncthreads();
  if (threadIdx.x >= SUM_OCTETS * OCTET || first + threadIdx.x >= p.rows.x.shape[1]) return;
  float sum = 0;
  for (int i = 0; i < SUM_ROWS; i++) sum += partial[i][threadIdx.x];
  float *out = (float *)p.rows.out.data + part * p.rows.out.stride[0] + first + threadIdx.x;
  *out = p.parts > 1 ? sum : *out + sum;
}

static ScaleParams params_for(const ScaleRows *p) {
  return {*p, ceil_div(p->x.shape[1], OCTET), lines_aligned(&p->x, 1),
          lines_aligned(&p->out, p->out.ndim - 1), 1};
}

extern "C" Status loss_scale_rows_cuda(const ScaleRows *p, const Call *call) {
  const ScaleParams params = params_for(p);
  const int64_t octets = p->x.shape[0] * params.octets_per_row;
  return launch<scale_rows>(call, {ceil_div(octets, SCALE_THREADS), SCALE_THREADS}, params);
}

extern "C" Status loss_sum_rows_cuda(const ScaleRows *p, const Call *call) {
  ScaleParams params = params_for(p);
  const int64_t strips = ceil_div(params.octets_per_row, SUM_OCTETS);
  const int64_t wanted = BLOCKS_PER_MULTIPROCESSOR * call->multiprocessors / max64(strips, 1);
  const int64_t parts = min64(wanted, p->x.shape[0] / MIN_PART_ROWS);
  if (parts <= 1) return launch<sum_rows>(call, {strips, SUM_THREADS}, params);

  const int64_t shape[] = {parts, p->x.shape[1]};
  TRY(scratch_tensor(call, F32, 2, shape, &params.rows.out));
  params.parts = (int)parts;
  TRY(launch<sum_rows>(call, {strips * parts, SUM_THREADS}, params));
  const ScaleRows rest = {p->out, params.rows.out};
  return loss_sum_rows_cuda(&rest, call);
}

}  // namespace loss
