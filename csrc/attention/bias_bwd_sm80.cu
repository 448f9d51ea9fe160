// The gradient of an additive mask: that of the logits, summed over the broadcast dimensions.
//
// A block owns 128 x 64 entries of the mask and visits, in a fixed order, every tile of scores that
// they reach. One entry may collect every score's gradient, so long sums are kept in doubles. When
// packed, those tiles are the parts of the sequences that lie within the block's entries.
#include "attention/chunks_sm80.cuh"
#include "cuda/launch.cuh"

namespace attention {

constexpr int BYTES = 128;
constexpr int MAX_FLOAT_TERMS = 1024;  // in a sum of 16-bit attention's gradients
constexpr Pass PASS = BWD_DQ;

union Shared {
  struct {
    char resident[2][ROWS * BYTES], streamed[2][COLUMNS * BYTES];
    char staging[ROWS / 16][16 * COLUMNS * 2];
  } chunks;
  float sums[ROWS][COLUMNS + 1];
};

// Batch entries, heads, query tiles and key tiles: of the mask, and of scores for each of those.
struct KernelParams {
  Params problem;
  int64_t counts[4], repeats[4];
};

template <typename T>
DEVICE void multiply(const Params &p, ScoreTile at, Shared *shared, float *s, float *dp) {
  const int chunks[2] = {chunk_count<T, BYTES>(&p.a.k), chunk_count<T, BYTES>(&p.a.v)};
  for (int index = 0; index < max(chunks[0], chunks[1]); index++) {
#pragma unroll
    for (int operand = 0; operand < 2; operand++) {
      fetch_resident<T, PASS, BYTES>(shared->chunks.resident[operand], p, at.tile, operand, index);
      const Source source = find_streamed<T, PASS, BYTES>(p, at.tile, at.step, operand, index);
      fetch_streamed<T, PASS, BYTES>(shared->chunks.streamed[operand], p, at.tile, source, at.step,
                                     operand);
    }
    copy_async_commit();
    copy_async_wait<0>();
    __syncthreads();
    add_scores<T, BYTES>(s, shared->chunks.resident[0], shared->chunks.streamed[0]);
    add_scores<T, BYTES>(dp, shared->chunks.resident[1], shared->chunks.streamed[1]);
    __syncthreads();
  }
}

// `where` is the batch entry, the head, and the tiles of q and k. The sequence may start within
// these, so its first rows and columns are negative.
template <typename T, typename Sum>
DEVICE void add_tile(const Params &p, const int *where, int sequence, Shared *shared,
                     Sum (&sums)[COLUMNS / 2]) {
  const Sequence s = attention_sequence(&p.a, sequence);
  const WorkTile tile = {s, sequence, where[1], where[2] * ROWS - s.q_start};
  const int first = where[3] * COLUMNS - s.k_start;
  if (tile.row >= s.q_length || s.q_length == 0 || first + COLUMNS <= 0 ||
      first >= visible_range<PASS>(p, tile, ROWS - 1).end ||
      first + COLUMNS <= visible_range<PASS>(p, tile, 0).begin || s.k_length == 0)
    return;
  const int start = first + lane_index() / 4 * CELL % COLUMNS, warp = threadIdx.x / 32;
  const int warps = pattern_warps<PASS, ROWS>(p, tile, tile.head, min(start, s.k_length - 1));
  const Step step = {start, warps, EDGE | GAPS | SOME_BIASED, tile.head};
  const ScoreTile at = {tile, step, warp, shared->chunks.staging[warp], true};

  float scores[COLUMNS / 2] = {}, dp[COLUMNS / 2] = {};
  fetch_bias<PASS, COLUMNS>(p, at);
  Statistics stats = begin_statistics<PASS>(p, tile, warp);
  multiply<T>(p, at, shared, scores, dp);
  const Visible visible = find_visible<PASS, COLUMNS>(p, at);
  differentiate_step<T, PASS>(p, at, visible, stats, scores, dp, false);
  fill_hidden(dp, visible, 0);
#pragma unroll
  for (int i = 0; i < COLUMNS / 2; i++) {
    if ((unsigned)(tile.row + lane_row(warp, fragment_half(i))) < (unsigned)s.q_length)
      sums[i] += dp[i];
  }
}

DEVICE void add_digits(int *where, int64_t number, const int64_t *bases) {
#pragma unroll
  for (int d = 3; d >= 0; d--) where[d] += (int)(number % bases[d]), number /= bases[d];
}

template <typename T, typename Sum>
static __global__ void __launch_bounds__(THREADS, sizeof(T) + sizeof(Sum) == 6 ? 2 : 1)
    bias_backward(const __grid_constant__ KernelParams params) {
  const Params &p = params.problem;
  Shared *shared = (Shared *)dynamic_shared();
  int corner[4] = {};
  add_digits(corner, blockIdx.x, params.counts);
  Sum sums[COLUMNS / 2] = {};
  const int64_t *repeats = params.repeats;
  for (int64_t n = 0; n < repeats[0] * repeats[1] * repeats[2] * repeats[3]; n++) {
    int where[4] = {corner[0], corner[1], corner[2], corner[3]};
    add_digits(where, n, repeats);
    int sequence = where[0], last = sequence;
    if (given(&p.a.cu_q)) {
      const int rows = side_rows(p, false);
      sequence = (int)sequence_of_row(&p.a.cu_q, where[2] * ROWS, rows);
      last = (int)min64(sequence_of_row(&p.a.cu_q, where[2] * ROWS + ROWS - 1, rows),
                        sequence_count(&p.a.cu_q) - 1);
    }
    for (; sequence <= last; sequence++) add_tile<T>(p, where, sequence, shared, sums);
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < COLUMNS / 2; i++) {
    shared->sums[threadIdx.x / 32 * 16 + lane_index() / 4 + 8 * fragment_half(i)]
                [fragment_column(i)] = (float)sums[i];
  }
  __syncthreads();

  const Tensor *out = &p.a.dmask;
  const int rows = out->shape[2] == 1 ? ROWS : 1, columns = out->shape[3] == 1 ? COLUMNS : 1;
  const int key = corner[3] * COLUMNS + threadIdx.x % COLUMNS;
  const int64_t first = offset_of(out, corner[0], corner[1], 0) + key * out->stride[3];
  for (int row = threadIdx.x / COLUMNS; row < ROWS && key < out->shape[3];
       row += THREADS / COLUMNS) {
    const int query = corner[2] * ROWS + row;
    if (query >= out->shape[2]) break;
    const float *own = &shared->sums[row][threadIdx.x % COLUMNS];
    Sum sum = *own;
    for (int i = 1; sizeof(Sum) == 8 && i < rows * columns; i++)
      sum += own[i / columns * (COLUMNS + 1) + i % columns];
    store_float(out, first + query * out->stride[2], (float)sum);
  }
}

Status bias_bwd_sm80(const Params &p, const Call *call) {
  const int64_t scores[4] = {p.a.q.shape[0], p.a.q.shape[2], ceil_div(p.a.q.shape[1], ROWS),
                             ceil_div(p.a.keys, COLUMNS)};
  KernelParams params = {p};
  params.problem.mask_block = COLUMNS;
  Grid grid = {1, THREADS, sizeof(Shared)};
  for (int d = 0; d < 4; d++) {
    params.counts[d] = p.a.dmask.shape[d] == 1 ? 1 : scores[d];
    params.repeats[d] = scores[d] / params.counts[d];
    grid.blocks *= params.counts[d];
  }
  const int64_t terms = element_count(&p.a.lse) * p.a.keys / element_count(&p.a.dmask);
  if (p.a.q.dtype != F32 && terms <= MAX_FLOAT_TERMS && p.a.dmask.shape[2] > 1 &&
      p.a.dmask.shape[3] > 1)
    return WITH_HALF_TYPE(p.a.q.dtype, launch<bias_backward<T, float>>(call, grid, params));
  return WITH_FLOAT_TYPE(p.a.q.dtype, launch<bias_backward<T, double>>(call, grid, params));
}

}  // namespace attention
