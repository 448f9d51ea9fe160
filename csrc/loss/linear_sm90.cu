// The output layer's product on Hopper, with the softmax in its epilogue.
//
// A persistent block has a producer and two consumer warpgroups, which take turns: while one
// multiplies a tile of 128 rows by 192 classes, the other runs the epilogue of its last tile. The
// two blocks of a cluster have the same classes, so each loads half of that weight for both.
// linear_schedule.cuh has the order of the tiles. The epilogue is one of these:
//
//   SCAN          merges the tile into its rows' statistics. A second kernel merges the workers'.
//   GRADIENT      writes the tile's gradient, from the rows' coefficients.
//   EXPONENTIALS  scans, and writes exp(z - shift). That is the gradient but for one factor a row,
//                 which can go onto x and dx, so no pass over the logits remains.
//
// A row's shift must be known beforehand, and only has to be within bf16's range of the row max.
// It comes from the first tile's maximum. If that misleads for any row, the product is repeated.
#include "cuda/gemm_sm90.cuh"
#include "cuda/launch.cuh"
#include "cuda/pipeline.cuh"
#include "loss/linear_epilogue.cuh"

namespace loss {

enum Epilogue { SCAN, GRADIENT, EXPONENTIALS };

constexpr int DEPTH = 64, STAGES = 5, CONSUMERS = 2, THREADS = 128 * (1 + CONSUMERS);
constexpr int GROUP_BYTES = 12 << 20;  // of x; each half of L2 keeps a copy
// A shift is SHIFT_MARGIN above the first tile's maximum, and at most MAX_EXCESS below the row's.
constexpr float SHIFT_MARGIN = 24, MAX_EXCESS = 32;

using XTile = SharedTile<BLOCK_ROWS, DEPTH>;
using WeightTile = SharedTile<TILE_CLASSES, DEPTH>;
constexpr int STAGE_BYTES = XTile::BYTES + WeightTile::BYTES, RANK_CLASSES = TILE_CLASSES / RANKS;

struct Shared {
  char stages[STAGES][STAGE_BYTES];
  char staging[4 * CONSUMERS][STAGING_BYTES];
  RowStatistics statistics[128 * CONSUMERS];  // each thread keeps those of one row
  Pipeline<STAGES> pipeline;
  uint64_t turns[CONSUMERS];
};

struct Partials {
  Schedule schedule;
  RowStatistics *data;
  int *misled;  // whether a shift was too low
};

struct ProductParams {
  TensorMap x, weight, dlogits;
  Linear linear;
  Partials partials;
  int steps;    // stages a tile
  bool repeat;  // runs only if misled
};

DEVICE XTile x_tile(Shared *shared, PipelineState at) {
  return {shared_address(shared->stages) + at.stage * STAGE_BYTES};
}

DEVICE WeightTile weight_tile(Shared *shared, PipelineState at) {
  return {x_tile(shared, at).address + XTile::BYTES};
}

DEVICE void produce(const ProductParams &p, Shared *shared) {
  const Schedule &s = p.partials.schedule;
  const int rank = cluster_rank();
  PipelineState at = {0, 0};
  int tile = blockIdx.x / RANKS;
  for (Group group = next_group(s); group.bands > 0; group = next_group(s, group)) {
    for (; tile < tile_count(s, group); tile += s.workers / CONSUMERS) {
      const int row = band_of(group, tile) * BAND_ROWS + rank * BLOCK_ROWS;
      const int first_class = first_class_of(group, tile) + rank * RANK_CLASSES;
#pragma unroll 1
      for (int step = 0; step < p.steps; step++, advance(at, STAGES)) {
        const uint32_t full = producer_acquire(shared->pipeline, at);
        mbarrier_arrive_expect(full, STAGE_BYTES);
        tma_load_tile(x_tile(shared, at), &p.x, full, 0, 0, row, step * DEPTH);
        tma_load_multicast(from_row(weight_tile(shared, at), rank * RANK_CLASSES).address,
                           &p.weight, full, 0, 0, first_class, step * DEPTH, (1 << RANKS) - 1);
      }
    }
    tile -= tile_count(s, group);
  }
}

// `first` counts the stages before the tile's. Once the last has begun, it is the other consumer's
// turn: warpgroup 1 is consumer 0, and warpgroup 2 is consumer 1.
template <typename T>
DEVICE void multiply(Shared *shared, uint32_t first, int steps, Fragment (&z)[2]) {
  PipelineState at = state_after<STAGES>(first), previous = at;
#pragma unroll 1
  for (int step = 0; step < steps; step++, previous = at, advance(at, STAGES)) {
    consumer_wait(shared->pipeline, at);
    wgmma_fence();
    start_gemm_nt<T>(z[0], x_tile(shared, at), weight_tile(shared, at), step > 0);
    start_gemm_nt<T>(z[1], from_row(x_tile(shared, at), 64), weight_tile(shared, at), step > 0);
    wgmma_commit();
    wgmma_wait<1>();
    if (step > 0) consumer_release_cluster<RANKS>(shared->pipeline, previous);
  }
  const uint32_t next_turn = shared_address(&shared->turns[uniform_warp_index() / 4 % 2]);
  if (elect_one()) mbarrier_arrive(next_turn);
  wgmma_wait<0>();
  hold_registers(z[0]), hold_registers(z[1]);
  consumer_release_cluster<RANKS>(shared->pipeline, previous);
}

// Four lanes share two rows of each fragment, and each of them keeps the statistics of one.
template <typename T, Epilogue EPILOGUE>
DEVICE void finish_tile(const ProductParams &params, Corner corner, Fragment (&z)[2], char *staging,
                        RowStatistics *kept) {
  const Linear &p = params.linear;
  if (given(&p.bias)) add_bias(z[0], (float *)staging), add_bias(z[1], (float *)staging);
#pragma unroll
  for (int part = 0; part < 2; part++) {
    const Corner at = {corner.row + 64 * part, corner.column};
    if (at.row >= p.rows) break;
    if (EPILOGUE == SCAN && given(&p.loss.logits)) store_logits(p, at, z[part]);
    transform_fragment(p.loss.formula, z[part]);
    if (EPILOGUE == GRADIENT) {
      store_gradient<T>(p, &params.dlogits, at, z[part], staging);
      continue;
    }
    pick_targets(p, at, z[part]);
    RowStatistics s[2] = {no_statistics(), no_statistics()};
    if (EPILOGUE == SCAN) scan_fragment(p, at, z[part], s);
    if (EPILOGUE == EXPONENTIALS)
      store_exponentials<T>(p, &params.dlogits, at, z[part], staging, s);
    s[0].sum = warp_sum<4>(s[0].sum), s[1].sum = warp_sum<4>(s[1].sum);
    if (lane_index() % 4 / 2 == part)
      *kept = merged(*kept, lane_index() % 2 ? RowStatistics(s[1]) : s[0]);
  }
}

template <typename T, Epilogue EPILOGUE>
DEVICE void consume(const ProductParams &p, Shared *shared, int warp) {
  const Schedule &s = p.partials.schedule;
  const int consumer = warp / 4, row_in_band = blockIdx.x % RANKS * BLOCK_ROWS + warp % 4 * 16;
  char *staging = shared->staging[warp];
  RowStatistics *kept = &shared->statistics[32 * warp + lane_index()];
  uint32_t stages_before = consumer * p.steps, turn = 1 - consumer;
  int tile = blockIdx.x / RANKS + consumer * s.workers / CONSUMERS;
  for (Group group = next_group(s); group.bands > 0; group = next_group(s, group)) {
    if (EPILOGUE != GRADIENT) *kept = no_statistics();
    for (; tile < tile_count(s, group); tile += s.workers) {
      if (given(&p.linear.bias))
        stage_bias<T>(p.linear, first_class_of(group, tile), (float *)staging);
      Fragment z[2];
      mbarrier_wait(shared_address(&shared->turns[consumer]), turn);
      multiply<T>(shared, stages_before, p.steps, z);
      turn ^= 1, stages_before = (stages_before + CONSUMERS * p.steps) % (2 * STAGES);
      const Corner corner = {band_of(group, tile) * BAND_ROWS + row_in_band,
                             first_class_of(group, tile)};
      finish_tile<T, EPILOGUE>(p, corner, z, staging, kept);
    }
    const int lane = lane_index(), row = row_in_band + lane / 4 + lane % 2 * 8 + lane % 4 / 2 * 64;
    if (EPILOGUE != GRADIENT) p.partials.data[partial_index(s, group, tile) + row] = *kept;
    tile -= tile_count(s, group);
  }
}

template <typename T, Epilogue EPILOGUE>
static __global__ void __launch_bounds__(THREADS, 1)
    product_kernel(const __grid_constant__ ProductParams p) {
  if (EPILOGUE == EXPONENTIALS && p.repeat && !*p.partials.misled) return;
  Shared *shared = (Shared *)dynamic_shared();
  const int warp = uniform_warp_index();
  if (threadIdx.x == 0) {
    prefetch_tensor_map(&p.x), prefetch_tensor_map(&p.weight);
    init_pipeline(shared->pipeline, 1, 4 * RANKS);
    for (uint64_t &turn : shared->turns) mbarrier_init(shared_address(&turn), 4);
    fence_mbarrier_init();
  }
  cluster_sync();
  if (warp < 4) {
    give_up_registers<24>();
    if (warp == 0 && elect_one()) produce(p, shared);
    __syncwarp();
    cluster_sync();  // the other block arrives at this one's barriers to the last
  } else {
    claim_registers<240>();
    consume<T, EPILOGUE>(p, shared, warp - 4);
    acquire_staging();
    cluster_sync();
  }
}

enum Shifts { NO_SHIFTS, GUESS_SHIFTS, CHECK_SHIFTS };

struct MergeParams {
  Linear linear;
  Partials partials;
  Shifts shifts;
};

constexpr int MERGE_ROWS = 32, MERGE_LAYERS = 8;

// A block takes MERGE_ROWS rows, and each of its warps a share of the workers.
static __global__ void __launch_bounds__(MERGE_ROWS *MERGE_LAYERS)
    merge_workers(const __grid_constant__ MergeParams params) {
  __shared__ RowStatistics layers[MERGE_LAYERS][MERGE_ROWS];
  const Linear &p = params.linear;
  const Schedule &schedule = params.partials.schedule;
  const int lane = lane_index(), layer = threadIdx.x / MERGE_ROWS;
  const int row = blockIdx.x * MERGE_ROWS + lane, band = row / BAND_ROWS;
  const Group group = group_of_band(schedule, band);
  RowStatistics s = no_statistics();
  for (int tile = band - group.first_band + layer * group.bands; tile < schedule.workers;
       tile += MERGE_LAYERS * group.bands) {
    s = merged(s, params.partials.data[partial_index(schedule, group, tile) + row % BAND_ROWS]);
  }
  layers[layer][lane] = s;
  __syncthreads();
  if (layer > 0 || row >= p.rows) return;
  for (int other = 1; other < MERGE_LAYERS; other++) s = merged(s, layers[other][lane]);

  RowStatistics *out = statistics_of(&p.loss, row);
  s.target = given(&p.loss.target) && target_column(&p, row, 0) >= 0 ? out->target : 0;
  s.shard_size = (int)p.width;
  *out = s;
  if (params.shifts == NO_SHIFTS) return;
  float *shift = float_at(&p.row_scales, row, 0);
  if (params.shifts == GUESS_SHIFTS) {
    *shift = is_live(&p.loss, target_of(&p.loss, row)) ? s.max + SHIFT_MARGIN : INFINITY;
    if (row == 0) *params.partials.misled = 0;
  } else if (s.max - *shift > MAX_EXCESS) {
    *shift = s.max;
    atomicMax(params.partials.misled, 1);
  }
}

static Status map_rows(TensorMap *map, const Tensor *t, int rows, int columns) {
  const Tensor whole = as_four_dimensions(t);
  const int box[4] = {1, 1, rows, columns};
  return make_tensor_map(map, &whole, box, 2 * columns);
}

static Status plan_product(const Linear *linear, const Call *call, ProductParams *p) {
  const int64_t depth = linear->x.shape[1];
  Schedule &s = p->partials.schedule;
  s.bands = (int)ceil_div(linear->rows, BAND_ROWS);
  s.tiles_per_band = (int)ceil_div(linear->width, TILE_CLASSES);
  const int64_t tiles = (int64_t)s.bands * s.tiles_per_band;
  s.workers = CONSUMERS * (int)clamp64(call->multiprocessors / RANKS, 1, tiles);
  s.max_group_bands = (int)clamp64(GROUP_BYTES / (BAND_ROWS * depth * 2), 2, s.workers);
  p->linear = *linear;
  p->steps = (int)ceil_div(depth, DEPTH);
  if (given(&linear->loss.dlogits))
    TRY(map_rows(&p->dlogits, &linear->loss.dlogits, 16, STORE_COLUMNS));
  TRY(map_rows(&p->x, &linear->x, BLOCK_ROWS, DEPTH));
  return map_rows(&p->weight, &linear->weight, RANK_CLASSES, DEPTH);
}

template <typename T, Epilogue EPILOGUE>
static Status launch_product(const ProductParams &p, const Call *call) {
  const int blocks = p.partials.schedule.workers / CONSUMERS * RANKS;
  return launch<product_kernel<T, EPILOGUE>>(call, {blocks, THREADS, sizeof(Shared), RANKS}, p);
}

template <typename T, Epilogue EPILOGUE>
static Status scan_and_merge(ProductParams *p, Shifts shifts, const Call *call) {
  const Schedule &s = p->partials.schedule;
  const int64_t count = partial_index(s, next_group(s, group_of_band(s, s.bands - 1)), 0);
  TRY(scratch(call, count * sizeof(RowStatistics), (void **)&p->partials.data));
  TRY((launch_product<T, EPILOGUE>(*p, call)));
  const Grid grid = {ceil_div(p->linear.rows, MERGE_ROWS), MERGE_ROWS * MERGE_LAYERS};
  return launch<merge_workers>(call, grid, MergeParams{p->linear, p->partials, shifts});
}

extern "C" Status linear_scan_sm90(const Linear *linear, const Call *call) {
  ProductParams p = {};
  TRY(plan_product(linear, call, &p));
  return WITH_HALF_TYPE(linear->x.dtype, scan_and_merge<T, SCAN>(&p, NO_SHIFTS, call));
}

extern "C" Status linear_gradient_sm90(const Linear *linear, const Call *call) {
  ProductParams p = {};
  TRY(plan_product(linear, call, &p));
  return WITH_HALF_TYPE(linear->x.dtype, launch_product<T, GRADIENT>(p, call));
}

extern "C" Status linear_exponentials_sm90(const Linear *linear, const Call *call) {
  ProductParams p = {};
  TRY(scratch(call, sizeof(int), (void **)&p.partials.misled));
  Linear first_tile = *linear;
  first_tile.width = min64(linear->width, TILE_CLASSES);
  TRY(plan_product(&first_tile, call, &p));
  TRY((scan_and_merge<bf16, SCAN>(&p, GUESS_SHIFTS, call)));
  TRY(plan_product(linear, call, &p));
  TRY((scan_and_merge<bf16, EXPONENTIALS>(&p, CHECK_SHIFTS, call)));
  p.repeat = true;
  return launch_product<bf16, EXPONENTIALS>(p, call);
}

}  // namespace loss
