// Top-k's scores on mma, for any dtype (see topk_scores.cuh). A block of threads takes one work
// item.
#include "cuda/gemm_sm80.cuh"
#include "cuda/launch.cuh"
#include "nsa/topk_scores.cuh"

namespace nsa {
namespace {

constexpr int THREADS = 128, WARPS = THREADS / 32, BLOCKS = 2;

// Starts the copy of `count` rows from t[batch, first, head, column] on. The rest becomes zero.
template <typename T, typename Tile>
DEVICE void copy_rows(Tile tile, const Tensor &t, int batch, int first, int head, int column,
                      int count) {
  const T *from = (const T *)t.data + offset_of(&t, batch, first, head) + column;
#pragma unroll 4
  for (int row = threadIdx.x / 8; row < Tile::ROWS; row += THREADS / 8) {
    copy_row_async(tile, row, from + (row < count ? row * t.stride[1] : 0),
                   row < count ? ((int)t.shape[3] - column) * (int)sizeof(T) : 0);
  }
}

// Heads that are wider than WIDTH pass through in parts, and their entries do not stay.
template <typename T, int WIDTH, bool INDEXER>
DEVICE void score_piece(const Scoring &s, const Piece &piece) {
  const TopkParams &p = s.p;
  const SharedTile<STEP_ENTRIES, WIDTH, sizeof(T)> keys = {shared_address(dynamic_shared())};
  const SharedTile<STEP_TOKENS, WIDTH, sizeof(T)> queries = {keys.address + keys.BYTES};
  const int width = (int)p.q.shape[3], end = piece.first_token + piece.tokens;
  int token = piece.first_token, g = 0;
  const auto copy = [&](int column, bool first) {
    __syncthreads();
    if (first || width > WIDTH)
      copy_rows<T>(keys, p.k, piece.batch, piece.first_key, piece.head / p.sharers, column,
                   piece.entries);
    copy_rows<T>(queries, p.q, piece.batch, token, piece.head * p.group + g, column, end - token);
    copy_async_commit();
  };
  Tally tally = begin_tally<INDEXER>(s, piece, 0);
  for (copy(0, true); token < end;) {
    float products[STEP_ENTRIES / 2] = {};
    float2 lse = {};
    if constexpr (!INDEXER) {
      const int head = piece.head * p.group + g;
      lse.x = *lse_of(p, piece.batch, min(token + step_row(), end - 1), head);
      lse.y = *lse_of(p, piece.batch, min(token + step_row() + 8, end - 1), head);
    }
    for (int column = WIDTH, more = true; more; column += WIDTH) {
      copy_async_wait<0>();
      __syncthreads();
      gemm_nt<T>(products, queries, threadIdx.x / 32 * 16, keys);
      more = column < width;
      if (!more && ++g == p.group) g = 0, token += STEP_TOKENS;
      if (token < end) copy(more ? column : 0, false);
    }
    if constexpr (!INDEXER) add_probabilities(s, &tally, products, lse);
    end_step<INDEXER>(s, &tally, products);
  }
}

template <typename T, int WIDTH, bool INDEXER>
__global__ void __launch_bounds__(THREADS, BLOCKS) score_tiles(const __grid_constant__ Scoring s) {
  for_pieces<STEP_ENTRIES>(s, blockIdx.x,
                           [&](const Piece &piece) { score_piece<T, WIDTH, INDEXER>(s, piece); });
}

template <typename T, int WIDTH>
Status launch_tiles(Scoring &s, const Call *call) {
  divide_scoring(&s, BLOCKS * call->multiprocessors, STEP_ENTRIES, 8);
  const Grid grid = {s.items, THREADS, (STEP_ENTRIES + STEP_TOKENS) * WIDTH * sizeof(T)};
  return WITH_BOOL(INDEXER, s.p.indexer, launch<score_tiles<T, WIDTH, INDEXER>>(call, grid, s));
}

// NSA's, for tokens too few to fill a step. A warp takes one entry at a time, and eight lanes a
// head.
template <typename T>
__global__ void __launch_bounds__(THREADS) score_tokens(const __grid_constant__ Scoring s) {
  constexpr int LENGTH = VECTOR_LENGTH<T>, LANES = 8;
  const TopkParams &p = s.p;
  int number = blockIdx.x;
  const int split = take_digit(number, s.splits), lane = lane_index();
  float *scores = s.scores + (int64_t)number * s.columns;
  const int head = take_digit(number, s.heads),
            token = s.first_token + take_digit(number, s.tokens);
  const int batch = number;
  const bool vectors = p.k.shape[3] % LENGTH == 0;
  const Candidates c = candidates_of(&p, token);
  for (int j = split * WARPS + threadIdx.x / 32; j < c.entries; j += s.splits.value * WARPS) {
    const int64_t key = offset_of(&p.k, batch, c.first_key + c.first_entry + j, head);
    float sum = 0;
    for (int g = lane / LANES; g - lane / LANES < p.group; g += 32 / LANES) {
      const int own = head * p.group + min(g, p.group - 1);
      float dot = 0, q[LENGTH], k[LENGTH];
      for (int column = lane % LANES * LENGTH; column < p.k.shape[3]; column += LANES * LENGTH) {
        load_vector<T>(p.q, offset_of(&p.q, batch, token, own), column, vectors, q);
        load_vector<T>(p.k, key, column, vectors, k);
#pragma unroll
        for (int i = 0; i < LENGTH; i++) dot += q[i] * k[i];
      }
      dot = warp_sum<LANES>(dot) * (float)p.scale * LOG2_E;
      if (g < p.group && lane % LANES == 0)
        sum += fast_exp2(dot - *lse_of(p, batch, token, own) * LOG2_E);
    }
    sum = warp_sum(sum);
    if (lane == 0) scores[j] = sum;
  }
}

}  // namespace

Status score_sm80(Scoring s, const Call *call) {
  const Tensor &q = s.p.q;
  if (!s.p.indexer && has_few_rows(s.p) && (q.dtype == F32 || given(&s.p.cu_q))) {
    const int64_t rows = q.shape[0] * s.tokens.value * s.heads.value;
    s.splits = make_divisor(min64(ceil_div(16 * call->multiprocessors, rows), s.columns / WARPS));
    return WITH_FLOAT_TYPE(q.dtype,
                           launch<score_tokens<T>>(call, {rows * s.splits.value, THREADS}, s));
  }
  if (q.dtype == F32) return launch_tiles<float, 64>(s, call);
  return WITH_HALF_TYPE(
      q.dtype, q.shape[3] <= 64 ? launch_tiles<T, 64>(s, call) : launch_tiles<T, 128>(s, call));
}

}  // namespace nsa
