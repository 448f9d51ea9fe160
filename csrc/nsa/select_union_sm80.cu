// The forward over unions (see unions.cuh) on mma, for any dtype, strides, scale and group.
//
// Four warps hold 16 rows each, and skip the steps that they did not choose. A step's values load
// under its scores, and the next step's keys under its P v.
#include "cuda/launch.cuh"
#include "nsa/gated_sum.cuh"
#include "nsa/unions.cuh"

namespace nsa {

// A KV tile of k or of v takes at most 16 KiB.
template <typename T, int WIDTH>
constexpr int STEP_KEYS = WIDTH * sizeof(T) > 256 ? 16384 / (WIDTH * sizeof(T)) : 64;

template <typename T, int WIDTH>
struct PortableMemory {
  T q[WARPGROUP_ROWS][WIDTH], k[STEP_KEYS<T, WIDTH>][WIDTH], v[STEP_KEYS<T, WIDTH>][WIDTH];
  Choices<uint32_t, 768> choices;
};

// Starts the copies of the tile's rows. offset(row) is negative for a row of zeros.
template <typename T, int ROWS, int WIDTH, typename Offset>
DEVICE void copy_rows(SharedTile<ROWS, WIDTH, sizeof(T)> to, const Tensor &from, Offset offset) {
#pragma unroll
  for (int row = threadIdx.x / 8; row < ROWS; row += TILE_THREADS / 8) {
    const int64_t at = offset(row);
    copy_row_async(to, row, (const T *)from.data + max64(at, 0),
                   at < 0 ? 0 : (int)(from.shape[3] * sizeof(T)));
  }
  copy_async_commit();
}

// Whether any row of the warp chose any of the step.
template <int KEYS, typename Count>
DEVICE bool warp_wants(const Unions &u, const Count *times, const int *tokens) {
  constexpr int CELLS = KEYS / CELL_KEYS;
  const int cells = u.p.block < KEYS ? CELLS : 1, cell = lane_index() & (cells - 1);
  return __any_sync(ALL_LANES, times[tokens[0] * cells + cell] | times[tokens[1] * cells + cell]);
}

template <typename T, int WIDTH>
static __global__ void __launch_bounds__(TILE_THREADS)
    select_union_kernel(const __grid_constant__ Unions u) {
  constexpr int KEYS = STEP_KEYS<T, WIDTH>;
  auto &memory = *(PortableMemory<T, WIDTH> *)dynamic_shared();
  const SharedTile<WARPGROUP_ROWS, WIDTH, sizeof(T)> q = {shared_address(memory.q)};
  const SharedTile<KEYS, WIDTH, sizeof(T)> k = {shared_address(memory.k)},
                                           v = {shared_address(memory.v)};
  const SelectParams &p = u.p;
  const int parts = (u.group + u.heads - 1) / u.heads, part = blockIdx.x % parts;
  const UnionTile tile = chunk_tile(u, blockIdx.x / parts);
  if (tile.tokens <= 0) return;
  const List list = list_of(u, tile);
  const auto copy_keys = [&](auto to, const Tensor &from, int start) {
    const int64_t first = offset_of(&from, tile.batch, tile.first_key + start, tile.head);
    if (from.shape[3] == WIDTH) {
      const T *rows = (const T *)from.data + first + threadIdx.x / 8 * from.stride[1];
#pragma unroll
      for (int i = 0; i < KEYS; i += TILE_THREADS / 8, rows += TILE_THREADS / 8 * from.stride[1]) {
        const int row = i + threadIdx.x / 8;
        copy_whole_row_async(to, row, rows, start + row < tile.keys);
      }
      return copy_async_commit();
    }
    copy_rows<T>(to, from, [&](int row) {
      return start + row < tile.keys ? first + row * from.stride[1] : -1;
    });
  };

  int next = 0;
  if (list.steps > 0) {
    copy_rows<T>(q, p.q, [&](int row) {
      const int token = row / u.heads, head = part * u.heads + row % u.heads;
      if (token >= tile.tokens || head >= u.group) return (int64_t)-1;
      return offset_of(&p.q, tile.batch, tile.first_token + token, tile.head * u.group + head);
    });
    copy_keys(k, p.k, next = step_start(tile, list_element(list, 0), KEYS));
  }
  int tokens[2];
  find_lane_tokens(u, 0, tokens);
  float sums[WIDTH / 2] = {};
  OnlineSoftmax softmax = begin_softmax();
  const float scale = (float)p.scale;
  const uint32_t *times = nullptr;
  for (int step = 0, end = 0; step < list.steps; step++, times += counts_per_step(u)) {
    if (step == end)
      end = count_choices(u, tile, list, step, memory.choices), times = memory.choices.times;
    const int start = next;
    next = step_start(tile, list_element(list, min(step + 1, list.steps - 1)), KEYS);
    await_tiles<false>();
    copy_keys(v, p.v, start);
    const bool wants = warp_wants<KEYS>(u, times, tokens);
    Operand<T, KEYS> weights;
    if (wants) {
      float s[KEYS / 2] = {};
      gemm_nt<T>(s, q, threadIdx.x / 32 * 16, k);
      const bool positive = scale > MIN_SCALE;
#pragma unroll
      for (int i = 0; !positive && i < KEYS / 2; i++) s[i] = __fmul_rn(s[i], scale);
      const bool has_cells = p.block < KEYS;
      weigh_step<T, KEYS>(times, tokens, has_cells, row_choices(times, tokens, has_cells),
                          tile.position - start, positive ? scale : 1, &softmax, s, sums);
      round_fragment(&weights, s);
    }
    await_tiles<false>();
    if (step + 1 < list.steps) copy_keys(k, p.k, next);
    if (wants) gemm_nn<true>(sums, weights, v);
  }

  const int heads[2] = {lane_head(u, tile, 0, part, 0, tokens[0]),
                        lane_head(u, tile, 0, part, 1, tokens[1])};
  merge_partials<T>(u, tile, tokens, heads, &softmax, sums);
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const int head = heads[r];
    const HeadRow row = {tile.batch, tile.first_token + tokens[r], tile.head * u.group + head};
    const float row_sum = softmax.sum[r];
    if constexpr (is_f32<T>) {
      if (head >= 0) write_output<WIDTH>(p, row, softmax.max[r], row_sum, sums + 2 * r);
    } else {
      uint4 o[WIDTH / QUAD_COLUMNS];
      round_quad_row<T, COUNT_OF(o)>(sums + 2 * r, row_sum == 0 ? 0 : 1 / row_sum, o);
      if (head >= 0) write_output<T, COUNT_OF(o)>(p, row, 0, u.vectors, softmax.max[r], row_sum, o);
    }
  }
}

// Evaluates the expression with T as the dtype, and WIDEST as the padded head size.
#define WITH_KERNEL(p, ...)    \
  WITH_FLOAT_TYPE((p).q.dtype, \
                  WITH_WIDTH(WIDEST, max64((p).k.shape[3], (p).v.shape[3]), __VA_ARGS__))

constexpr int kernel_width(int widest) { return widest > 128 ? 256 : widest; }

Status shape_union_sm80(Unions *u) {
  shape_tiles(u, 1, WITH_KERNEL(u->p, STEP_KEYS<T, kernel_width(WIDEST)>));
  return OK;
}

template <typename T, int WIDTH>
static Status launch_union(const Unions *u, const Call *call) {
  const Grid grid = {(u->end_tile - u->first_tile) * ceil_div(u->group, u->heads), TILE_THREADS,
                     sizeof(PortableMemory<T, WIDTH>)};
  return launch<select_union_kernel<T, WIDTH>>(call, grid, *u);
}

Status select_union_sm80(const Unions *u, const Call *call) {
  return WITH_KERNEL(u->p, launch_union<T, kernel_width(WIDEST)>(u, call));
}

}  // namespace nsa
