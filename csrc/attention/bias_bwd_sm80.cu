// The gradient of an additive mask: that of the logits, summed over the broadcast dimensions.
//
// A block owns 128 x 64 entries of the mask and visits, in a fixed order, every tile of scores that
// they reach. One entry may collect every score's gradient, so the sums are doubles.
#include "attention/chunks_sm80.cuh"
#include "cuda/launch.cuh"

namespace attention {

constexpr int BYTES = 128;
constexpr Pass PASS = BWD_DQ;

union Shared {
  struct {
    char resident[ROWS * BYTES], streamed[COLUMNS * BYTES];
  } chunks;
  float sums[ROWS][COLUMNS + 1];
};

// Batch entries, heads, query tiles and key tiles: of the mask, and of scores for each of those.
struct KernelParams {
  Params problem;
  int64_t counts[4], repeats[4];
};

template <typename T>
DEVICE void multiply(const Params &p, ScoreTile at, int operand, Shared *shared,
                     float (&x)[COLUMNS / 2]) {
  for (int index = 0; index < chunk_count<T, BYTES>(side_operand(p, true, operand)); index++) {
    fetch_resident<T, PASS, BYTES>(shared->chunks.resident, p, at.tile, operand, index);
    const Source source = find_streamed<T, PASS, BYTES>(p, at.tile, at.step, operand, index);
    fetch_streamed<BYTES>(shared->chunks.streamed, source, at.step);
    copy_async_commit();
    copy_async_wait<0>();
    __syncthreads();
    add_products<T, BYTES>(x, shared->chunks.resident, shared->chunks.streamed);
    __syncthreads();
  }
}

template <typename T>
DEVICE void add_tile(const Params &p, const int *where, Shared *shared,
                     double (&sums)[COLUMNS / 2]) {
  const WorkTile tile = {attention_sequence(&p.a, where[0]), where[0], where[1], where[2] * ROWS};
  const int start = min(where[3] * COLUMNS + lane_index() / 4 * CELL % COLUMNS, tile.s.k_length);
  const int warps = pattern_warps<PASS, ROWS>(p, tile, tile.head, min(start, tile.s.k_length - 1));
  const Step step = {start, warps, PARTIAL | SOME_BIASED, tile.head};
  const ScoreTile at = {tile, step, (int)threadIdx.x / 32};

  float s[COLUMNS / 2] = {}, dp[COLUMNS / 2] = {};
  multiply<T>(p, at, 0, shared, s);
  multiply<T>(p, at, 1, shared, dp);
  Statistics stats = begin_statistics<PASS>(p, tile, at.warp);
  stats.exact = true;
  apply_dropout(p, dp, find_kept<PASS>(p, at));
  finish_gradient<T, PASS>(p, at, find_visible<PASS, COLUMNS>(p, at), stats, s, dp, false);
#pragma unroll
  for (int i = 0; i < COLUMNS / 2; i++) {
    const int row = tile.row + 16 * at.warp + lane_index() / 4 + 8 * fragment_half(i);
    if (row < tile.s.q_length) sums[i] += dp[i];
  }
}

DEVICE void add_digits(int *where, int64_t number, const int64_t *bases) {
#pragma unroll
  for (int d = 3; d >= 0; d--) where[d] += (int)(number % bases[d]), number /= bases[d];
}

template <typename T>
static __global__ void __launch_bounds__(THREADS)
    bias_backward(const __grid_constant__ KernelParams params) {
  const Params &p = params.problem;
  Shared *shared = (Shared *)dynamic_shared();
  int corner[4] = {};
  add_digits(corner, blockIdx.x, params.counts);
  double sums[COLUMNS / 2] = {};
  const int64_t *repeats = params.repeats;
  for (int64_t n = 0; n < repeats[0] * repeats[1] * repeats[2] * repeats[3]; n++) {
    int where[4] = {corner[0], corner[1], corner[2], corner[3]};
    add_digits(where, n, repeats);
    add_tile<T>(p, where, shared, sums);
  }
#pragma unroll
  for (int i = 0; i < COLUMNS / 2; i++) {
    shared->sums[threadIdx.x / 32 * 16 + lane_index() / 4 + 8 * fragment_half(i)]
                [fragment_column(i)] = (float)sums[i];
  }
  __syncthreads();

  const Tensor *out = &p.a.dmask;
  const int rows = out->shape[2] == 1 ? ROWS : 1, columns = out->shape[3] == 1 ? COLUMNS : 1;
  for (int i = threadIdx.x; i < ROWS * COLUMNS; i += THREADS) {
    const int query = corner[2] * ROWS + i / COLUMNS, key = corner[3] * COLUMNS + i % COLUMNS;
    if (query >= out->shape[2] || key >= out->shape[3]) continue;
    double sum = 0;
    for (int r = 0; r < rows; r++) {
      for (int c = 0; c < columns; c++) sum += shared->sums[i / COLUMNS + r][i % COLUMNS + c];
    }
    ((float *)out->data)[offset_of(out, corner[0], corner[1], query) + key * out->stride[3]] =
        (float)sum;
  }
}

Status bias_bwd_sm80(const Params &p, const Call *call) {
  const int64_t scores[4] = {p.a.q.shape[0], p.a.q.shape[2], ceil_div(p.a.q.shape[1], ROWS),
                             ceil_div(p.a.k.shape[1], COLUMNS)};
  KernelParams params = {p};
  params.problem.mask_block = COLUMNS;
  Grid grid = {1, THREADS, sizeof(Shared)};
  for (int d = 0; d < 4; d++) {
    params.counts[d] = p.a.dmask.shape[d] == 1 ? 1 : scores[d];
    params.repeats[d] = scores[d] / params.counts[d];
    grid.blocks *= params.counts[d];
  }
  return WITH_FLOAT_TYPE(p.a.q.dtype, launch<bias_backward<T>>(call, grid, params));
}

}  // namespace attention
