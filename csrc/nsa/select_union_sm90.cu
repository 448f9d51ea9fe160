// The forward over unions (see unions.cuh) on Hopper.
//
// The keys pass 64 at a time through two stages of k and two of v. Four warpgroups share a
// multiprocessor, so that products and softmax overlap, and each skips the steps that it did not
// choose. That leaves no registers for a producer warp: in place of `empty`, a counter finds the
// last warp to leave a stage, which refills it.
#include "cuda/launch.cuh"
#include "nsa/gated_sum.cuh"
#include "nsa/unions.cuh"

namespace nsa {

constexpr int KEYS = 64, FEW_STEPS = 8;
enum { K_OPERAND, V_OPERAND };

struct UnionParams {
  TensorMap q_map, maps[2];
  Unions u;
};

template <int K_, int V_>
struct UnionMemory {
  static constexpr int K = K_, V = V_, WARPGROUPS = K == 192 ? 4 : 2;
  uint16_t q[WARPGROUPS][WARPGROUP_ROWS][K], k[2][KEYS][K], v[2][KEYS][V];
  uint32_t list[MAX_HOPPER_STEPS + 2];  // two more are read ahead
  Choices<uint8_t, 8192> choices;
  UnionTile tile;
  int steps;
  uint64_t q_full;
  Pipeline<2> pipelines[2];
  unsigned departures[2][2];
};

// Keys past the end of a packed sequence read as zeros: 0 * NaN would let the next sequence in.
template <typename Tile>
DEVICE void load_kv_tile(const UnionParams &params, const UnionTile &tile, const TensorMap *map,
                         Tile to, uint32_t full, uint32_t element) {
  const int first = step_start(tile, element, KEYS);
  mbarrier_arrive_expect(full, Tile::BYTES);
  if (!given(&params.u.p.cu_k)) return load_rows(to, map, full, {tile.batch, first, tile.head});
#pragma unroll
  for (int panel = 0; panel < Tile::PANELS; panel++) {
    tma_load_packed(to.address + panel * Tile::PANEL_BYTES, map, full, tile.first_key + tile.keys,
                    PACKED_ROWS - tile.keys + first, tile.head, panel * PANEL);
  }
}

template <int OPERAND, typename Memory>
DEVICE void fill_stage(const UnionParams &params, Memory &memory, const UnionTile &tile,
                       unsigned step, uint32_t element) {
  const uint32_t full = shared_address(&memory.pipelines[OPERAND].full[step % 2]);
  if constexpr (OPERAND == K_OPERAND) {
    load_kv_tile(params, tile, &params.maps[OPERAND], as_tile(memory.k[step % 2]), full, element);
  } else {
    load_kv_tile(params, tile, &params.maps[OPERAND], as_tile(memory.v[step % 2]), full, element);
  }
}

// `later` is the element two steps on.
template <int OPERAND, typename Memory>
DEVICE void leave_stage(const UnionParams &params, Memory &memory, const UnionTile &tile,
                        unsigned step, int steps, uint32_t later) {
  constexpr unsigned WARPS = 4 * Memory::WARPGROUPS;
  if ((int)step + 2 < steps && elect_one() &&
      RARELY(atomicAdd(&memory.departures[OPERAND][step % 2], 1) % WARPS == WARPS - 1))
    fill_stage<OPERAND>(params, memory, tile, step + 2, later);
  __syncwarp();
}

template <typename Memory>
DEVICE void start_loads(const UnionParams &params, Memory &memory, const UnionTile &tile,
                        uint32_t first, uint32_t second) {
  const Unions &u = params.u;
  mbarrier_init(shared_address(&memory.q_full), 1);
  for (Pipeline<2> &pipeline : memory.pipelines) init_pipeline(pipeline, 1, 1);
  for (int i = 0; i < 4; i++) memory.departures[i / 2][i % 2] = 0;
  fence_mbarrier_init();
  mbarrier_arrive_expect(shared_address(&memory.q_full),
                         Memory::WARPGROUPS * u.tokens * u.group * Memory::K * 2);
  for (int w = 0; w < Memory::WARPGROUPS; w++) {
    load_rows(as_tile(memory.q[w]), &params.q_map, shared_address(&memory.q_full),
              {tile.batch, tile.first_token + w * u.tokens, tile.head * u.group});
  }
#pragma unroll 1
  for (int step = 0; step < min(memory.steps, 2); step++) {
    fill_stage<K_OPERAND>(params, memory, tile, step, step ? second : first);
    fill_stage<V_OPERAND>(params, memory, tile, step, step ? second : first);
  }
}

template <int ROWS, int WIDTH>
DEVICE SharedTile<ROWS, WIDTH> uniform(SharedTile<ROWS, WIDTH> tile) {
  return {(uint32_t)uniform(tile.address)};
}

template <typename Tile>
DEVICE Tile in_stage(Tile first, unsigned step) {
  return {first.address + step % 2 * Tile::BYTES};
}

// The steps from `step` to `end`, whose choices are in the table. What they read from shared memory
// they read during a product.
template <typename T, bool CELLS, typename Memory>
DEVICE void run_steps(const UnionParams &params, Memory &memory, int step, int end, int steps,
                      int warpgroup, const int *tokens, OnlineSoftmax *softmax,
                      float (&sums)[Memory::V / 2]) {
  const Unions &u = params.u;
  const auto q = uniform(as_tile(memory.q[warpgroup]));
  const auto k = uniform(as_tile(memory.k[0]));
  const auto v = uniform(as_tile(memory.v[0]));
  UnionTile tile = {uniform(memory.tile.batch), uniform(memory.tile.head)};
  tile.first_key = uniform(memory.tile.first_key), tile.keys = uniform(memory.tile.keys);
  tile.position = uniform(memory.tile.position);
  const int per_step = Memory::WARPGROUPS * u.tokens * (CELLS ? KEYS / CELL_KEYS : 1);
  uint32_t element = uniform(memory.list[step]), next = uniform(memory.list[step + 1]), later;
  mbarrier_wait(shared_address(&memory.q_full), 0);
  for (const uint8_t *times = memory.choices.times; step < end;
       step++, times += per_step, element = next, next = later) {
    consumer_wait(memory.pipelines[K_OPERAND], state_after<2>(step));
    if (RARELY(!(element >> warpgroup & 1))) {
      later = uniform(memory.list[step + 2]);
      leave_stage<K_OPERAND>(params, memory, tile, step, steps, later);
      consumer_wait(memory.pipelines[V_OPERAND], state_after<2>(step));
      leave_stage<V_OPERAND>(params, memory, tile, step, steps, later);
      continue;
    }
    float s[KEYS / 2];
    wgmma_fence();
    start_gemm_nt<T>(s, q, in_stage(k, step));
    wgmma_commit();
    later = uniform(memory.list[step + 2]);
    const RowChoices rows = row_choices(times, tokens, CELLS);
    const int reach = tile.position - step_start(tile, element, KEYS);
    await_products<true>(s);
    leave_stage<K_OPERAND>(params, memory, tile, step, steps, later);
    weigh_step<T, KEYS>(times, tokens, CELLS, rows, reach, (float)u.p.scale, softmax, s, sums);
    Operand<T, KEYS> weights;
    round_fragment(&weights, s);

    consumer_wait(memory.pipelines[V_OPERAND], state_after<2>(step));
    hold_registers(sums);
    wgmma_fence();
    start_gemm_nn(sums, weights, in_stage(v, step));
    wgmma_commit();
    await_products<true>(sums);
    leave_stage<V_OPERAND>(params, memory, tile, step, steps, later);
  }
}

// TMA leaves these rows as they were, and their scores would sway how their warp rounds.
template <typename Memory>
DEVICE void clear_spare_rows(const Unions &u, Memory &memory) {
  const int used = u.tokens * u.group;
  if (used == WARPGROUP_ROWS) return;
#pragma unroll 1
  for (unsigned at = 16 * threadIdx.x; at < sizeof memory.q; at += 16 * blockDim.x) {
    if ((int)(at / PANEL_ROW_BYTES % WARPGROUP_ROWS) >= used)
      store_shared(shared_address(memory.q) + at, make_uint4(0, 0, 0, 0));
  }
  fence_async_proxy();
}

// A tile with few steps would spend much of its time waiting for these at its end. Two threads
// share a row.
DEVICE void prefetch_branches(const Unions &u, const UnionTile &tile) {
  const int row = threadIdx.x / 2, token = row / u.group;
  if (token >= tile.tokens) return;
  const HeadRow at = {tile.batch, tile.first_token + token, tile.head * u.group + row % u.group};
#pragma unroll
  for (int b = 1; b < BRANCHES; b++) {
    const Tensor &o = u.p.branches[b].o;
    if (!given(&o)) continue;
#pragma unroll 1
    for (int column = threadIdx.x % 2 * PANEL; column < o.shape[3]; column += 2 * PANEL)
      prefetch_l2((const uint16_t *)o.data + offset_of(o, at) + column * o.stride[3]);
  }
}

// Fills in the tile's list and starts its loads. Fails if the block has no tile.
template <typename Memory>
DEVICE bool open_tile(const UnionParams &params, Memory &memory) {
  const Unions &u = params.u;
  const UnionTile tile = chunk_tile(u, blockIdx.x);
  if (__all_sync(ALL_LANES, tile.tokens <= 0)) return false;
  const List list = list_of(u, tile);
  if (__all_sync(ALL_LANES, list.steps == LEFT_OUT)) return false;
  const int steps = min(list.steps, MAX_HOPPER_STEPS);
  if (uniform_warp_index() == 0 && elect_one()) {
    memory.tile = tile, memory.steps = steps;
    if (steps > 0)
      start_loads(params, memory, tile, list_element(list, 0),
                  list_element(list, min(steps - 1, 1)));
  }
#pragma unroll 1
  for (int step = threadIdx.x; step < steps; step += blockDim.x)
    memory.list[step] = list_element(list, step);
  if (steps <= FEW_STEPS) prefetch_branches(u, tile);
  clear_spare_rows(u, memory);
  __syncthreads();
  return true;
}

template <typename T, bool CELLS, typename Memory>
static __global__ void __launch_bounds__(Memory::WARPGROUPS *TILE_THREADS, Memory::K > 128 ? 1 : 2)
    select_union_kernel(const __grid_constant__ UnionParams params) {
  constexpr int VECTORS = Memory::V / QUAD_COLUMNS;
  Memory &memory = *(Memory *)dynamic_shared();
  const Unions &u = params.u;
  if (!open_tile(params, memory)) return;
  const int warpgroup = uniform_warp_index() / 4;
  int tokens[2];
  find_lane_tokens(u, warpgroup, tokens);
  const int steps = uniform(memory.steps);
  float sums[Memory::V / 2] = {};
  OnlineSoftmax softmax = begin_softmax();
  for (int step = 0, end; step < steps; step = end) {
    const List list = {u.steps ? memory.list : nullptr, steps};
    end = uniform(count_choices(u, memory.tile, list, step, memory.choices));
    run_steps<T, CELLS>(params, memory, step, end, steps, warpgroup, tokens, &softmax, sums);
  }

  const UnionTile &tile = memory.tile;
  const int heads[2] = {lane_head(u, tile, warpgroup, 0, 0, tokens[0]),
                        lane_head(u, tile, warpgroup, 0, 1, tokens[1])};
  merge_partials<T>(u, tile, tokens, heads, &softmax, sums);
  uint4 o[2][VECTORS];
#pragma unroll
  for (int r = 0; r < 2; r++)
    round_quad_row<T, VECTORS>(sums + 2 * r, softmax.sum[r] == 0 ? 0 : 1 / softmax.sum[r], o[r]);
#pragma unroll
  for (int r = 0; r < 2; r++) {
    if (heads[r] < 0) continue;
    const HeadRow row = {tile.batch, tile.first_token + tokens[r], tile.head * u.group + heads[r]};
    write_output<T, VECTORS>(u.p, row, 0, u.vectors, softmax.max[r], softmax.sum[r], o[r]);
  }
}

template <typename Memory>
static Status launch_union(const UnionParams &params, const Call *call) {
  const Unions &u = params.u;
  const Grid grid = {u.end_tile - u.first_tile, Memory::WARPGROUPS * TILE_THREADS, sizeof(Memory)};
  return WITH_HALF_TYPE(
      u.p.q.dtype, WITH_BOOL(CELLS, u.p.block < KEYS,
                             launch<select_union_kernel<T, CELLS, Memory>>(call, grid, params)));
}

Status shape_union_sm90(Unions *u) {
  shape_tiles(u, WITH_HEAD_SIZES(u->p, UnionMemory<K, V>::WARPGROUPS), KEYS);
  return OK;
}

Status select_union_sm90(const Unions *u, const Call *call) {
  const SelectParams &p = u->p;
  UnionParams params = {{}, {}, *u};
  const int q_box[4] = {1, u->tokens, u->group, PANEL}, key_box[4] = {1, KEYS, 1, PANEL};
  const auto map_keys = given(&p.cu_k) ? make_packed_tensor_map : make_tensor_map;
  TRY(make_tensor_map(&params.q_map, &p.q, q_box, PANEL_ROW_BYTES));
  TRY(map_keys(&params.maps[K_OPERAND], &p.k, key_box, PANEL_ROW_BYTES));
  TRY(map_keys(&params.maps[V_OPERAND], &p.v, key_box, PANEL_ROW_BYTES));
  return WITH_HEAD_SIZES(p, launch_union<UnionMemory<K, V>>(params, call));
}

}  // namespace nsa
