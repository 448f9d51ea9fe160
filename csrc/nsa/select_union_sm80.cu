// The forward over unions (see unions.cuh) on mma, for any dtype, strides, scale and group.
//
// Each warp holds 16 rows, and skips the steps that it did not choose. A step's values load under
// its scores, and the next step's keys under its P v. Of two warpgroups, the first copies the keys
// and the second the values.
#include "cuda/launch.cuh"
#include "nsa/gated_sum.cuh"
#include "nsa/unions.cuh"

namespace nsa {

template <typename T, int K, int V>
struct PortableMemory {
  static constexpr int KEY_BYTES = (K + V) * sizeof(T);
  static constexpr int KEYS = KEY_BYTES <= 640 ? 64 : KEY_BYTES <= 1024 ? 32 : 16;  // of a step
  T k[KEYS][K], v[KEYS][V];
  Choices<uint32_t, 768> choices;
  T q[2][WARPGROUP_ROWS][K];  // the second exists only with a second warpgroup
};

// Starts the copies of the tile's rows. offset(row) is negative for a row of zeros.
template <typename T, int ROWS, int WIDTH, typename Offset>
DEVICE void copy_rows(SharedTile<ROWS, WIDTH, sizeof(T)> to, const Tensor &from, Offset offset) {
#pragma unroll
  for (int row = threadIdx.x % TILE_THREADS / 8; row < ROWS; row += TILE_THREADS / 8) {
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

// fp32 keeps to the registers that let a multiprocessor hold three warpgroups.
template <typename T, int K, int V>
static __global__ void __launch_bounds__((is_f32<T> && V <= 128 ? 3 : 2) * TILE_THREADS)
    select_union_kernel(const __grid_constant__ Unions u) {
  constexpr int KEYS = PortableMemory<T, K, V>::KEYS;
  auto &memory = *(PortableMemory<T, K, V> *)dynamic_shared();
  const int warpgroup = uniform(own_warpgroup());
  const bool copies_k = warpgroup == 0, copies_v = warpgroup == u.warpgroups - 1;
  const SharedTile<WARPGROUP_ROWS, K, sizeof(T)> q = {shared_address(memory.q[warpgroup])};
  const SharedTile<KEYS, K, sizeof(T)> k = {shared_address(memory.k)};
  const SharedTile<KEYS, V, sizeof(T)> v = {shared_address(memory.v)};
  const SelectParams &p = u.p;
  const int parts = (u.group + u.heads - 1) / u.heads, part = blockIdx.x % parts;
  const UnionTile tile = chunk_tile(u, blockIdx.x / parts);
  if (tile.tokens <= 0) return;
  const List list = list_of(u, tile);
  const auto copy_keys = [&](auto to, const Tensor &from, int start) {
    const int64_t first = offset_of(&from, tile.batch, tile.first_key + start, tile.head);
    if (from.shape[3] == to.WIDTH) {
      const int own = threadIdx.x % TILE_THREADS / 8;
      const T *rows = (const T *)from.data + first + own * from.stride[1];
#pragma unroll
      for (int i = 0; i < KEYS; i += TILE_THREADS / 8, rows += TILE_THREADS / 8 * from.stride[1]) {
        copy_whole_row_async(to, i + own, rows, start + i + own < tile.keys);
      }
      return copy_async_commit();
    }
    copy_rows<T>(to, from, [&](int row) {
      return start + row < tile.keys ? first + row * from.stride[1] : -1;
    });
  };

  uint32_t next = 0;
  if (list.steps > 0) {
    copy_rows<T>(q, p.q, [&](int row) {
      const int token = warpgroup * u.tokens + row / u.heads, head = part * u.heads + row % u.heads;
      if (token >= tile.tokens || row >= u.tokens * u.heads || head >= u.group) return (int64_t)-1;
      return offset_of(&p.q, tile.batch, tile.first_token + token, tile.head * u.group + head);
    });
    next = list_element(list, 0);
    if (copies_k) copy_keys(k, p.k, step_start(tile, next, KEYS));
  }
  int tokens[2];
  find_lane_tokens(u, warpgroup, tokens);
  float sums[V / 2] = {};
  OnlineSoftmax softmax = begin_softmax();
  const float scale = (float)p.scale;
  const uint32_t *times = nullptr;
  for (int step = 0, end = 0; step < list.steps; step++, times += counts_per_step(u)) {
    if (step == end)
      end = count_choices(u, tile, list, step, memory.choices), times = memory.choices.times;
    const uint32_t element = next;
    const int start = step_start(tile, element, KEYS);
    next = list_element(list, min(step + 1, list.steps - 1));
    await_tiles<false>();
    if (copies_v) copy_keys(v, p.v, start);
    const bool wants = warp_wants<KEYS>(u, times, tokens) && element >> warpgroup & 1;
    Operand<T, KEYS> weights;
    if (wants) {
      float s[KEYS / 2] = {};
      gemm_nt<T>(s, q, warp_row(), k);
      const bool positive = scale > MIN_SCALE;
#pragma unroll
      for (int i = 0; !positive && i < KEYS / 2; i++) s[i] = __fmul_rn(s[i], scale);
      const bool has_cells = p.block < KEYS;
      weigh_step<T, KEYS>(times, tokens, has_cells, row_choices(times, tokens, has_cells),
                          tile.position - start, positive ? scale : 1, &softmax, s, sums);
      round_fragment(&weights, s);
    }
    await_tiles<false>();
    if (copies_k && step + 1 < list.steps) copy_keys(k, p.k, step_start(tile, next, KEYS));
    if (wants) gemm_nn<true>(sums, weights, v);
  }

  const int heads[2] = {lane_head(u, tile, warpgroup, part, 0, tokens[0]),
                        lane_head(u, tile, warpgroup, part, 1, tokens[1])};
  merge_partials<T>(u, tile, tokens, heads, &softmax, sums);
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const int head = heads[r];
    const HeadRow row = {tile.batch, tile.first_token + tokens[r], tile.head * u.group + head};
    const float row_sum = softmax.sum[r];
    if constexpr (is_f32<T>) {
      if (head >= 0) write_output<V>(p, row, softmax.max[r], row_sum, sums + 2 * r);
    } else {
      uint4 o[V / QUAD_COLUMNS];
      round_quad_row<T, COUNT_OF(o)>(sums + 2 * r, row_sum == 0 ? 0 : 1 / row_sum, o);
      if (head >= 0) write_output<T, COUNT_OF(o)>(p, row, 0, u.vectors, softmax.max[r], row_sum, o);
    }
  }
}

// Evaluates the expression with T as the dtype, and K and V as the padded head sizes.
#define WITH_KERNEL(p, ...) WITH_FLOAT_TYPE((p).q.dtype, WITH_HEAD_SIZES(p, __VA_ARGS__))

template <typename T, int K, int V>
constexpr int shared_bytes(int warpgroups) {
  return (int)(sizeof(PortableMemory<T, K, V>) - (2 - warpgroups) * sizeof(T[WARPGROUP_ROWS][K]));
}

template <typename T, int K, int V>
static Status shape_union(Unions *u, const Call *call) {
  const int common = shared_bytes<T, K, V>(0), each = shared_bytes<T, K, V>(1) - common;
  shape_tiles(u, count_warpgroups(call, common, each), PortableMemory<T, K, V>::KEYS);
  return OK;
}

Status shape_union_sm80(Unions *u, const Call *call) {
  return WITH_KERNEL(u->p, shape_union<T, K, V>(u, call));
}

template <typename T, int K, int V>
static Status launch_union(const Unions *u, const Call *call) {
  const Grid grid = {(u->end_tile - u->first_tile) * ceil_div(u->group, u->heads),
                     u->warpgroups * TILE_THREADS, shared_bytes<T, K, V>(u->warpgroups)};
  return launch<select_union_kernel<T, K, V>>(call, grid, *u);
}

Status select_union_sm80(const Unions *u, const Call *call) {
  return WITH_KERNEL(u->p, launch_union<T, K, V>(u, call));
}

}  // namespace nsa
