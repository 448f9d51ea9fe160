// Forward for rows early in their sequence, which choose most of the blocks that they can see:
// dense causal attention in one pass, with log(times chosen) added to each block's logits.
//
// A block of threads has two warpgroups, each with the heads of 64 / group tokens as its rows, and
// takes the keys 64 at a time through two stages of k and two of v. Two blocks share a
// multiprocessor, so that products and softmax overlap. That leaves no registers for a producer
// warp: in place of `empty`, a counter finds the last warp to leave a stage, which refills it.
#include "cuda/launch.cuh"
#include "cuda/online_softmax.cuh"
#include "nsa/gated_sum.cuh"
#include "nsa/tiles.cuh"
#include "nsa/workspace.cuh"

namespace nsa {

constexpr int WARPGROUPS = 2, THREADS = WARPGROUPS * TILE_THREADS, KEYS = 64;
constexpr int MAX_TOKENS = WARPGROUPS * 64 / MIN_DENSE_HEADS;
enum { K_OPERAND, V_OPERAND };

struct DenseParams {
  TensorMap q_map, maps[2];
  SelectParams p;
  int group, tokens;  // of a warpgroup
  int tiles, limit;   // per KV head; for dense_positions
  bool vectors;
};

template <int WIDTH>
struct DenseMemory {
  uint16_t q[WARPGROUPS][64][WIDTH], stages[2][2][KEYS][WIDTH];  // [operand][step % 2]
  uint8_t times[MAX_TOKENS][MAX_DENSE_KEYS / KEYS];              // by token and block
  uint64_t q_full;
  Pipeline<2> pipelines[2];
  unsigned departures[2][2];
};

struct DenseTile {
  int batch, head, first_token, tokens;
  int first_key, first_position, steps;
};

DEVICE DenseTile find_tile(const DenseParams &params) {
  const SelectParams &p = params.p;
  const int size = WARPGROUPS * params.tokens, heads = (int)p.k.shape[2];
  const int batch_head = blockIdx.x / params.tiles,
            tile = params.tiles - 1 - blockIdx.x % params.tiles;
  const RowTile rows = find_rows(&p.cu_q, p.q.shape[1], size, tile);
  const Span q = sequence_span(&p.cu_q, rows.sequence, p.q.shape[1]);
  const Span k = sequence_span(&p.cu_k, rows.sequence, p.k.shape[1]);
  const int position = (int)(rows.first - q.start + k.length - q.length);
  const int tokens = min(rows.count, dense_positions(params.limit, k.length) - position);
  const int steps = max(position + tokens + KEYS - 1, 0) / KEYS;
  return {batch_head / heads, batch_head % heads, rows.first, tokens,
          (int)k.start,       position,           steps};
}

template <int WIDTH>
DEVICE void fill_stage(const DenseParams &params, DenseMemory<WIDTH> &memory, const DenseTile &tile,
                       int operand, int step) {
  if (step >= tile.steps) return;
  const uint32_t full = shared_address(&memory.pipelines[operand].full[step % 2]);
  mbarrier_arrive_expect(full, KEYS * WIDTH * 2);
  load_rows(as_tile(memory.stages[operand][step % 2]), &params.maps[operand], full,
            {tile.batch, tile.first_key + step * KEYS, tile.head});
}

template <int WIDTH>
DEVICE void leave_stage(const DenseParams &params, DenseMemory<WIDTH> &memory,
                        const DenseTile &tile, int operand, int step) {
  constexpr unsigned WARPS = THREADS / 32;
  if (elect_one() && atomicAdd(&memory.departures[operand][step % 2], 1) % WARPS == WARPS - 1)
    fill_stage(params, memory, tile, operand, step + 2);
  __syncwarp();
}

template <int WIDTH>
DEVICE void start_loads(const DenseParams &params, DenseMemory<WIDTH> &memory,
                        const DenseTile &tile) {
  mbarrier_init(shared_address(&memory.q_full), 1);
  for (Pipeline<2> &pipeline : memory.pipelines) init_pipeline(pipeline, 1, 1);
  for (int i = 0; i < 4; i++) memory.departures[i / 2][i % 2] = 0;
  fence_mbarrier_init();
  mbarrier_arrive_expect(shared_address(&memory.q_full),
                         WARPGROUPS * params.tokens * params.group * WIDTH * 2);
  for (int w = 0; w < WARPGROUPS; w++) {
    load_rows(as_tile(memory.q[w]), &params.q_map, shared_address(&memory.q_full),
              {tile.batch, tile.first_token + w * params.tokens, tile.head * params.group});
  }
  for (int i = 0; i < 4; i++) fill_stage(params, memory, tile, i % 2, i / 2);
}

template <int WIDTH>
DEVICE void count_choices(const SelectParams &p, DenseMemory<WIDTH> &memory,
                          const DenseTile &tile) {
  uint32_t *words = (uint32_t *)memory.times;
  for (unsigned i = threadIdx.x; i < sizeof memory.times / 4; i += THREADS) words[i] = 0;
  __syncthreads();
  const int slots = (int)p.indices.shape[3];
  for (int i = threadIdx.x; i < tile.tokens * slots; i += THREADS) {
    const int token = i / slots;
    const int start = slot_start(&p, tile.batch, tile.first_token + token, tile.head, i % slots,
                                 tile.first_position + token);
    const int byte = token * (int)sizeof memory.times[0] + start / KEYS;
    if (start >= 0) atomicAdd(words + byte / 4, (p.block == KEYS ? 1U : 0x101U) << byte % 4 * 8);
  }
  __syncthreads();
}

// The rows after the tile's last key may be another sequence's, and 0 * NaN would let them in.
template <int WIDTH>
DEVICE void clear_unseen_values(uint32_t stage, int seen) {
  for (int i = threadIdx.x; i < KEYS * WIDTH / 8; i += THREADS) {
    if (i / 8 % KEYS >= seen) store_shared(stage + 16 * i, make_uint4(0, 0, 0, 0));
  }
  fence_async_proxy();
  __syncthreads();
}

template <typename T, int WIDTH>
static __global__ void __launch_bounds__(THREADS, 2)
    select_dense_kernel(const __grid_constant__ DenseParams params) {
  auto &memory = *(DenseMemory<WIDTH> *)dynamic_shared();
  const SelectParams &p = params.p;
  const DenseTile tile = find_tile(params);
  if (tile.tokens <= 0) return;
  if (threadIdx.x == 0) start_loads(params, memory, tile);
  count_choices(p, memory, tile);

  const int warpgroup = __shfl_sync(ALL_LANES, (int)threadIdx.x / TILE_THREADS, 0);
  const int g = product_row();
  int token[2];
#pragma unroll
  for (int r = 0; r < 2; r++)
    token[r] = warpgroup * params.tokens + min((g + 8 * r) / params.group, params.tokens - 1);
  float sums[WIDTH / 2] = {};
  OnlineSoftmax softmax = begin_softmax();
  mbarrier_wait(shared_address(&memory.q_full), 0);
  for (int step = 0; step < tile.steps; step++) {
    const auto values = as_tile(memory.stages[V_OPERAND][step % 2]);
    const int reach = tile.first_position - step * KEYS;  // the first token's last key
    float s[32], bias[2];
    consumer_wait(memory.pipelines[K_OPERAND], state_after<2>(step));
    wgmma_fence();
    start_gemm_nt<T>(s, as_tile(memory.q[warpgroup]), as_tile(memory.stages[K_OPERAND][step % 2]));
    wgmma_commit();
#pragma unroll
    for (int r = 0; r < 2; r++) bias[r] = fast_log2(memory.times[token[r]][step]) * LN_2;
    await_products<true>(s);
    leave_stage(params, memory, tile, K_OPERAND, step);
    const int last_keys[2] = {reach + token[0], reach + token[1]};
    if (reach < KEYS - 1) hide_later_keys(s, last_keys);
    update_row_max<false, true>(&softmax, s, (float)p.scale, bias);
    exponentiate(&softmax, s);
    if (__any_sync(ALL_LANES, softmax.rescale[0] != 1 || softmax.rescale[1] != 1))
      scale_rows(sums, softmax.rescale);
    Operand<T, KEYS> weights;
    round_fragment(&weights, s);

    consumer_wait(memory.pipelines[V_OPERAND], state_after<2>(step));
    if (given(&p.cu_k) && reach + tile.tokens < KEYS)
      clear_unseen_values<WIDTH>(values.address, reach + tile.tokens);
    hold_registers(sums);
    wgmma_fence();
    start_gemm_nn(sums, weights, values);
    wgmma_commit();
    await_products<true>(sums);
    leave_stage(params, memory, tile, V_OPERAND, step);
  }

  uint4 o[2][WIDTH / 32];
  float row_sum[2];
#pragma unroll
  for (int r = 0; r < 2; r++) {
    row_sum[r] = warp_sum<4>(softmax.sum[r]);
    round_quad_row<T, WIDTH / 32>(sums + 2 * r, row_sum[r] == 0 ? 0 : 1 / row_sum[r], o[r]);
  }
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const int head = g + 8 * r - (token[r] - warpgroup * params.tokens) * params.group;
    if (token[r] >= tile.tokens || head >= params.group) continue;
    const HeadRow row = {tile.batch, tile.first_token + token[r], tile.head * params.group + head};
    write_output<T, WIDTH / 32>(p, row, 0, params.vectors, softmax.max[r], row_sum[r], o[r]);
  }
}

template <int WIDTH>
static Status launch_dense(const DenseParams &params, const Call *call) {
  const Tensor &k = params.p.k;
  const Grid grid = {k.shape[0] * k.shape[2] * params.tiles, THREADS, sizeof(DenseMemory<WIDTH>)};
  return WITH_HALF_TYPE(k.dtype, launch<select_dense_kernel<T, WIDTH>>(call, grid, params));
}

Status select_fwd_dense_sm90(const SelectParams *p, const Call *call, int limit) {
  DenseParams params = {{}, {}, *p, group_size(&p->q, &p->k)};
  params.tokens = 64 / params.group, params.limit = limit;
  params.vectors = outputs_are_vectors(p);
  const int64_t rows = p->q.shape[1], keys = p->k.shape[1], size = WARPGROUPS * params.tokens;
  params.tiles =
      (int)(given(&p->cu_q)
                ? packed_tile_count(&p->cu_q, rows, size)
                : ceil_div(clamp64(dense_positions(limit, keys) + rows - keys, 0, rows), size));
  const int q_box[4] = {1, params.tokens, params.group, PANEL}, key_box[4] = {1, KEYS, 1, PANEL};
  TRY(make_tensor_map(&params.q_map, &p->q, q_box, PANEL_ROW_BYTES));
  TRY(make_tensor_map(&params.maps[K_OPERAND], &p->k, key_box, PANEL_ROW_BYTES));
  TRY(make_tensor_map(&params.maps[V_OPERAND], &p->v, key_box, PANEL_ROW_BYTES));
  const bool narrow = p->k.shape[3] <= PANEL && p->v.shape[3] <= PANEL;
  return (narrow ? launch_dense<PANEL> : launch_dense<2 * PANEL>)(params, call);
}

}  // namespace nsa
