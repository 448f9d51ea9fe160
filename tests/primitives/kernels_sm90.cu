// A kernel for each of Hopper's primitives. test_primitives.py says what each should give.
#include "cuda/gemm_sm90.cuh"
#include "cuda/pipeline.cuh"
#include "probe.cuh"

constexpr int STAGES = 3, CONSUMER_WARPS = 4;

struct Ring {
  float stages[STAGES][32 * CONSUMER_WARPS];
  Pipeline<STAGES> pipeline;
};

// Each row of a passes through the ring. Warps take a stage's quarters in turn.
template <bool BY_WARP>
static __global__ void stream_rows(const Probe p) {
  Ring &ring = *(Ring *)dynamic_shared();
  if (threadIdx.x == 0) {
    init_pipeline(ring.pipeline, 1, CONSUMER_WARPS * (BY_WARP ? 1 : 32));
    fence_mbarrier_init();
  }
  __syncthreads();
  PipelineState at = {};
  for (int row = 0; row < p.a.rows; row++, advance(at, STAGES)) {
    if (threadIdx.x == 32 * CONSUMER_WARPS) {
      const uint32_t full = producer_acquire(ring.pipeline, at);
      mbarrier_arrive_expect(full, sizeof ring.stages[0]);
      bulk_load(shared_address(ring.stages[at.stage]), &element<float>(p.a, row, 0),
                sizeof ring.stages[0], full);
    } else if (threadIdx.x < 32 * CONSUMER_WARPS) {
      const PipelineState own = state_after<STAGES>(row);
      const int column = (threadIdx.x + 32 * row) % (32 * CONSUMER_WARPS);
      consumer_wait(ring.pipeline, own);
      element<float>(p.out, row, column) = ring.stages[own.stage][column];
      fence_async_proxy();
      BY_WARP ? consumer_release_warp(ring.pipeline, own) : consumer_release(ring.pipeline, own);
    }
  }
}
PROBE(pipeline_by_thread, 160, stream_rows<false>)
PROBE(pipeline_by_warp, 160, stream_rows<true>)

struct MappedProbe {
  TensorMap map;
  Matrix out;
};

template <typename Tile>
static __global__ void load_tile(const __grid_constant__ MappedProbe p) {
  const Tile tile = {shared_address(dynamic_shared())};
  const uint32_t barrier = tile.address + Tile::BYTES;
  if (threadIdx.x == 0) {
    mbarrier_init(barrier, 1);
    fence_mbarrier_init();
    mbarrier_arrive_expect(barrier, Tile::BYTES);
    tma_load_tile(tile, &p.map, barrier, 0, 2, 0);
  }
  __syncthreads();
  mbarrier_wait(barrier, 0);
  exchange_tile(tile, p.out, false);
}

template <typename Tile>
static Status launch_load(const Probe *p) {
  Call call = {};
  void *previous;
  TRY(cuda_enter(0, &call, &previous));
  TRY(cuda_zero(&call, p->out.data, 1));  // the driver needs a context for the map
  MappedProbe mapped = {{}, p->out};
  const Tensor a = as_tensor(p->a);
  const int box[4] = {1, Tile::ROWS, 1, Tile::PANEL};
  REQUIRE(tma_can_address(&a), "TMA cannot address the matrix");
  TRY(make_tensor_map(&mapped.map, &a, box, Tile::ROW_BYTES));
  return launch<load_tile<Tile>>(&call, {1, 128, Tile::BYTES + 8}, mapped);
}

extern "C" __attribute__((visibility("default"))) int tma_tile(const Probe *p) {
  if (p->out.columns == 48) return launch_load<SharedTile<32, 48>>(p);
  if (p->out.columns == 96) return launch_load<SharedTile<32, 96>>(p);
  return launch_load<SharedTile<32, 128>>(p);
}

template <int COUNT, typename Start>
DEVICE void multiply(const Matrix &out, Start start) {
  float d[COUNT] = {};
  fence_async_proxy();
  __syncthreads();
  hold_registers(d);
  wgmma_fence();
  start(d);
  wgmma_commit();
  wgmma_wait<0>();
  hold_registers(d);
  write_fragment(out, d);
}

template <int WIDTH>
static __global__ void multiply_nt(const Probe p) {
  const auto a = filled_tile<64, WIDTH>(p.a, 0);
  const auto b = filled_tile<32, WIDTH>(p.b, 1);
  multiply<16>(p.out, [&](float *d) { start_gemm_nt<bf16>(d, a, b); });
}
PROBE(sm90_nt_32, 128, multiply_nt<32>)
PROBE(sm90_nt_128, 128, multiply_nt<128>)

template <int WIDTH>
static __global__ void multiply_nn(const Probe p) {
  const auto a = read_operand<32>(p.a);
  const auto b = filled_tile<32, WIDTH>(p.b, 0);
  multiply<WIDTH / 2>(p.out, [&](float *d) { start_gemm_nn(d, a, b); });
}
PROBE(sm90_nn_32, 128, multiply_nn<32>)
PROBE(sm90_nn_128, 128, multiply_nn<128>)

static __global__ void multiply_tn(const Probe p) {
  const auto a = filled_tile<32, 64>(p.a, 0);
  const auto b = filled_tile<32, 128>(p.b, 1);
  multiply<64>(p.out, [&](float *d) { start_gemm_tn<bf16>(d, a, b); });
}
PROBE(sm90_tn, 128, multiply_tn)
