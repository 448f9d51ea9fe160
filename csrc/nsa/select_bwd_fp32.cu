// Selection's whole backward in fp32, on three TF32 products each (see select_dkdv.cuh's formulas).
//
// A block of four warps takes work items from the queue, in steps of SIDE query rows by SIDE keys.
// Half of the warps form S and half dP, which meet in shared memory. Then each warp has 16 rows and
// some of the columns of dk, dv and dq. Several blocks on a multiprocessor hide each other's loads.
#include "cuda/launch.cuh"
#include "cuda/online_softmax.cuh"
#include "nsa/gradient_sums.cuh"
#include "nsa/head_rows.cuh"
#include "nsa/work_queue.cuh"

namespace nsa {

template <int WIDTH, int SIDE>
struct Fp32Memory {
  static constexpr int STRIPS = SIDE / 16, COLUMNS = WIDTH * STRIPS / ITEM_WARPS;  // of a warp
  float keys[2][SIDE][WIDTH], queries[2][SIDE][WIDTH];  // k and v; q and dout
  float scores[2][SIDE][SIDE + 4];                      // S and dP, then P and dS
  RowStatistics statistics[SIDE];                       // with the plain row max
  uint32_t places[SIDE];                                // in dq_sums, or NO_ROW
  int mailbox;
};

template <int ROWS, int WIDTH>
DEVICE SharedTile<ROWS, WIDTH, 4> as_tile(float (&memory)[ROWS][WIDTH]) {
  return {shared_address(memory)};
}

template <int COLUMNS, int ROWS, int WIDTH>
DEVICE SharedTile<ROWS, COLUMNS, 4> columns_of(float (&memory)[ROWS][WIDTH], int part) {
  return {shared_address(memory) + part * ROWS * COLUMNS * 4};
}

// Eight lanes start the copy of a row, or make it zero.
template <int ROWS, int WIDTH>
DEVICE void fetch_row(float (&to)[ROWS][WIDTH], int row, const Tensor &t, HeadRow at,
                      bool present) {
  copy_row_async(as_tile(to), row, (const float *)t.data + (present ? offset_of(t, at) : 0),
                 present ? 4 * (int)t.shape[3] : 0);
}

template <int WIDTH, int SIDE>
DEVICE void fetch_query(const Plan &plan, Fp32Memory<WIDTH, SIDE> &memory, const WorkItem &item,
                        QuerySlab slab, int own, GatheredRow row) {
  const SelectParams &p = plan.p;
  const HeadRow at = {slab.batch, slab.first_token + row.token, slab.head * plan.group + row.head};
  const bool present = row.selection >= 0;
  fetch_row(memory.queries[0], own, p.q, at, present);
  fetch_row(memory.queries[1], own, p.dout, at, present);
  if (threadIdx.x % 8 != 0) return;
  RowStatistics statistics = *statistics_of(&plan, at);
  statistics.scaled_max = ((const float *)p.lse.data)[offset_of(p.lse, at)];
  statistics.last_key = present ? min(statistics.last_key - item.first_key, item.keys - 1) : -1;
  memory.statistics[own] = statistics;
  memory.places[own] =
      present ? query_row(plan, selection_in_chunk(plan, item, row), row.head) : NO_ROW;
}

// S is q k^T, and not its transpose, so that it is rounded as in forward.
template <int WIDTH, int SIDE>
DEVICE void find_scores(Fp32Memory<WIDTH, SIDE> &memory, int product, int first_row) {
  float x[SIDE / 2] = {};
  gemm_nt<float>(x, as_tile(memory.queries[product]), first_row, as_tile(memory.keys[product]));
#pragma unroll
  for (int i = 0; i < SIDE / 2; i++) {
    const int row = first_row + lane_index() / 4 + 8 * fragment_half(i);
    memory.scores[product][row][fragment_column(i)] = x[i];
  }
}

template <int WIDTH, int SIDE>
DEVICE void differentiate(Fp32Memory<WIDTH, SIDE> &memory, int first_key, float scale) {
  const int key = threadIdx.x % SIDE;
#pragma unroll
  for (int i = 0; i < SIDE; i += TILE_THREADS / SIDE) {
    const int own = i + threadIdx.x / SIDE;
    const RowStatistics row = memory.statistics[own];
    float &s = memory.scores[0][own][key], &dp = memory.scores[1][own][key];
    const float weight = row.factor * expf(fminf(__fmul_rn(s, scale) - row.scaled_max, MAX_LAG));
    const bool seen = first_key + key <= row.last_key;
    s = seen ? weight : 0, dp = seen ? weight * (dp - row.delta) : 0;
  }
}

// 16 rows of `scores`, or of its transpose.
template <bool TRANSPOSE, int SIDE>
DEVICE Operand<float, SIDE> strip_of(const float (&scores)[SIDE][SIDE + 4], int first_row) {
  Operand<float, SIDE> strip;
#pragma unroll
  for (int i = 0; i < SIDE / 2; i++) {
    const int row = first_row + lane_index() / 4 + 8 * fragment_half(i),
              column = fragment_column(i);
    strip.words[i] = __float_as_uint(TRANSPOSE ? scores[column][row] : scores[row][column]);
  }
  return strip;
}

// For the item's SIDE keys from `first_key` on.
template <int WIDTH, int SIDE>
DEVICE void sweep_item(const Plan &plan, const WorkItem &item, int first_key) {
  using Memory = Fp32Memory<WIDTH, SIDE>;
  constexpr int STRIPS = Memory::STRIPS, COLUMNS = Memory::COLUMNS;
  Memory &memory = *(Memory *)dynamic_shared();
  const QuerySlab slab = slab_of(&plan, item.slab);
  const int warp = uniform_warp_index(), strip = warp % STRIPS * 16, part = warp / STRIPS;
  const int g = lane_index() / 4;
  RowCursor cursors[STRIPS];
#pragma unroll
  for (int i = 0; i < STRIPS; i++) {
    const int own = 16 * i + threadIdx.x / 8;
    const HeadRow at = {slab.batch, item.first_key + first_key + own, slab.head};
    fetch_row(memory.keys[0], own, plan.p.k, at, first_key + own < item.keys);
    fetch_row(memory.keys[1], own, plan.p.v, at, first_key + own < item.keys);
    cursors[i] = start_rows(plan, item, own);
  }
  float dk[COLUMNS / 2] = {}, dv[COLUMNS / 2] = {};
  for (int left = cursors[0].rows; left > 0; left -= SIDE) {
#pragma unroll
    for (int i = 0; i < STRIPS; i++)
      fetch_query(plan, memory, item, slab, 16 * i + threadIdx.x / 8,
                  next_row<SIDE>(plan, cursors[i]));
    copy_async_commit();
    await_tiles<false>();
    if (part < 2) find_scores(memory, part, strip);
    __syncthreads();
    differentiate(memory, first_key, (float)plan.p.scale);
    __syncthreads();
    gemm_nn(dv, strip_of<true>(memory.scores[0], strip),
            columns_of<COLUMNS>(memory.queries[1], part));
    gemm_nn(dk, strip_of<true>(memory.scores[1], strip),
            columns_of<COLUMNS>(memory.queries[0], part));
    if (plan.dq_sums) {
      float dq[COLUMNS / 2] = {};
      gemm_nn(dq, strip_of<false>(memory.scores[1], strip),
              columns_of<COLUMNS>(memory.keys[0], part));
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const uint32_t place = memory.places[strip + g + 8 * half];
        if (place == NO_ROW) continue;
        add_row<false>(plan.dq_sums, place, plan.p.k.shape[3], part * COLUMNS, dq, half,
                       plan.dq_parts > 1 && first_key == 0);
      }
    }
    __syncthreads();
  }
  add_key_gradients<false>(plan, item, first_key + strip + g, part, dk, dv);
}

template <int WIDTH, int SIDE>
static __global__ void __launch_bounds__(TILE_THREADS, 3)
    select_bwd_fp32_kernel(const __grid_constant__ Plan plan) {
  auto &memory = *(Fp32Memory<WIDTH, SIDE> *)dynamic_shared();
  for (WorkItem item; take_item(plan, &memory.mailbox, &item);) {
    for (int key = 0; key < item.keys; key += SIDE) sweep_item<WIDTH, SIDE>(plan, item, key);
    end_turn(plan, item);
  }
}

template <int WIDTH, int SIDE>
static Status launch_shape(const Plan *plan, const Call *call) {
  const Grid grid = queue_grid(plan, call, sizeof(Fp32Memory<WIDTH, SIDE>));
  return launch<select_bwd_fp32_kernel<WIDTH, SIDE>>(call, grid, *plan);
}

Status select_bwd_fp32(const Plan *plan, const Call *call) {
  const int64_t width = max64(plan->p.k.shape[3], plan->p.v.shape[3]);
  if (width <= 64) return launch_shape<64, 32>(plan, call);
  return (width <= 128 ? launch_shape<128, 32> : launch_shape<256, 16>)(plan, call);
}

}  // namespace nsa
