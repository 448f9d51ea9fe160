// Top-k's scores on Hopper (see topk_scores.cuh).
//
// A block of threads takes work items from a queue. One warp loads each piece's 256 entries, and
// streams its queries and their lse through a ring. Two warpgroups take 128 of the entries each. At
// a head size of 128 a step's exponentials take as long as its product, so a warpgroup starts the
// next product before it turns to them.
#include "cuda/gemm_sm90.cuh"
#include "cuda/launch.cuh"
#include "cuda/pipeline.cuh"
#include "nsa/topk_scores.cuh"

namespace nsa {
namespace {

constexpr int CONSUMERS = 256, THREADS = CONSUMERS + 128, PIECE_ENTRIES = 2 * STEP_ENTRIES;

struct HopperScoring {
  TensorMap q_map, k_map;
  Scoring s;
};

template <int WIDTH>
struct Memory {
  static constexpr int PIECES = WIDTH <= 128 ? 2 : 1;
  static constexpr int STEPS = WIDTH == 64 ? 12 : WIDTH == 128 ? 6 : WIDTH == 192 ? 5 : 3;
  using Keys = SharedTile<STEP_ENTRIES, WIDTH>;
  using Queries = SharedTile<STEP_TOKENS, WIDTH>;
  char keys[PIECES][2][Keys::BYTES], queries[STEPS][Queries::BYTES];
  float lse[STEPS][STEP_TOKENS];
  Piece pieces[PIECES];  // the last has no tokens
  Pipeline<PIECES> piece_ring;
  Pipeline<STEPS> step_ring;
};

template <int WIDTH, bool INDEXER>
DEVICE void produce(const HopperScoring &params, Memory<WIDTH> &memory) {
  using M = Memory<WIDTH>;
  const Scoring &s = params.s;
  PipelineState piece_at = {}, at = {};
  const auto load_piece = [&](const Piece &piece) {
    const uint32_t keys_full = producer_acquire(memory.piece_ring, piece_at);
    if (elect_one()) {
      const int halves = piece.entries > STEP_ENTRIES ? 2 : piece.entries > 0;
      memory.pieces[piece_at.stage] = piece;
      mbarrier_arrive_expect(keys_full, halves * M::Keys::BYTES);
      for (int half = 0; half < halves; half++) {
        tma_load_tile(typename M::Keys{shared_address(memory.keys[piece_at.stage][half])},
                      &params.k_map, keys_full, piece.batch, piece.first_key + half * STEP_ENTRIES,
                      piece.head / s.p.sharers);
      }
    }
    advance(piece_at, M::PIECES);
    const int end = piece.first_token + piece.tokens;
    for (int token = piece.first_token; token < end; token += STEP_TOKENS) {
      for (int head = piece.head * s.p.group; head < (piece.head + 1) * s.p.group; head++) {
        const uint32_t full = producer_acquire(memory.step_ring, at);
        if (elect_one()) {
          mbarrier_arrive_expect(full, M::Queries::BYTES);
          tma_load_tile(typename M::Queries{shared_address(memory.queries[at.stage])},
                        &params.q_map, full, piece.batch, token, head);
        }
        if constexpr (!INDEXER) {
#pragma unroll
          for (int row = lane_index(), i = 0; i < STEP_TOKENS / 32; row += 32, i++) {
            copy_async_word(shared_address(&memory.lse[at.stage][row]),
                            lse_of(s.p, piece.batch, min(token + row, end - 1), head), true);
          }
          mbarrier_arrive_after_copies(full);
        }
        advance(at, M::STEPS);
      }
    }
  };
  for (int item = blockIdx.x; item < s.items;) {
    for_pieces<PIECE_ENTRIES>(s, item, load_piece);
    if (s.items <= (int)gridDim.x) break;
    if (lane_index() == 0) item = gridDim.x + atomicAdd(s.taken, 1);
    item = __shfl_sync(ALL_LANES, item, 0);
  }
  load_piece({});
}

template <typename T, int WIDTH, bool INDEXER>
DEVICE void consume(const Scoring &s, Memory<WIDTH> &memory, int half) {
  using M = Memory<WIDTH>;
  PipelineState at = {};
  for (PipelineState piece_at = {};; advance(piece_at, M::PIECES)) {
    consumer_wait(memory.piece_ring, piece_at);
    const Piece piece = memory.pieces[piece_at.stage];
    if (piece.tokens == 0) return;
    const typename M::Keys keys = {shared_address(memory.keys[piece_at.stage][half])};
    Tally tally = begin_tally<INDEXER>(s, piece, half * STEP_ENTRIES);
    int steps = (piece.tokens + STEP_TOKENS - 1) / STEP_TOKENS * s.p.group;
    const auto release_step = [&] {
      if constexpr (INDEXER) {
        consumer_release_warp(memory.step_ring, at);
      } else {
        consumer_release(memory.step_ring, at);
      }
      advance(at, M::STEPS);
    };
    if (tally.entries <= 0) {
      consumer_release(memory.piece_ring, piece_at);
      for (; steps > 0; steps--) {
        consumer_wait(memory.step_ring, at);
        release_step();
      }
      continue;
    }

    float even[STEP_ENTRIES / 2], odd[STEP_ENTRIES / 2];
    float2 lse = {};
    const auto start = [&](float *products) {
      consumer_wait(memory.step_ring, at);
      wgmma_fence();
      start_gemm_nt<T>(products, typename M::Queries{shared_address(memory.queries[at.stage])},
                       keys);
      wgmma_commit();
    };
    const auto finish = [&](float(&products)[STEP_ENTRIES / 2]) {
      if constexpr (!INDEXER) {
        hold_registers(tally.sums);
        lse = make_float2(memory.lse[at.stage][step_row()], memory.lse[at.stage][step_row() + 8]);
      }
      wgmma_wait<0>();
      hold_registers(products);
      release_step();
      if (--steps == 0) consumer_release(memory.piece_ring, piece_at);
    };
    const auto absorb = [&](const float *products) {
      if constexpr (!INDEXER) add_probabilities(s, &tally, products, lse);
      end_step<INDEXER>(s, &tally, products);
    };
    for (start(even), finish(even);;) {
      if (steps == 0) {
        absorb(even);
        break;
      }
      start(odd), absorb(even), finish(odd);
      if (steps == 0) {
        absorb(odd);
        break;
      }
      start(even), absorb(odd), finish(even);
    }
  }
}

template <typename T, int WIDTH, bool INDEXER>
__global__ void __launch_bounds__(THREADS, 1)
    score_pieces(const __grid_constant__ HopperScoring params) {
  auto &memory = *(Memory<WIDTH> *)dynamic_shared();
  if (threadIdx.x == 0) {
    init_pipeline(memory.piece_ring, 1, CONSUMERS);
    init_pipeline(memory.step_ring, INDEXER ? 1 : 1 + 32, INDEXER ? CONSUMERS / 32 : CONSUMERS);
    fence_mbarrier_init();
  }
  __syncthreads();
  const int warp = uniform_warp_index();
  if (warp < CONSUMERS / 32) {
    claim_registers<232>();
    consume<T, WIDTH, INDEXER>(params.s, memory, warp / 4);
  } else {
    give_up_registers<40>();
    if (warp == CONSUMERS / 32) produce<WIDTH, INDEXER>(params, memory);
  }
}

template <int WIDTH>
Status launch_width(const Scoring &s, const Call *call) {
  HopperScoring params = {{}, {}, s};
  const int queries[4] = {1, STEP_TOKENS, 1, 64}, keys[4] = {1, STEP_ENTRIES, 1, 64};
  TRY(make_tensor_map(&params.q_map, &s.p.q, queries, 128));
  TRY(make_tensor_map(&params.k_map, &s.p.k, keys, 128));
  // Where the next piece's entries cannot load meanwhile, pieces are longer.
  const int steps = 32 / Memory<WIDTH>::PIECES;
  divide_scoring(&params.s, call->multiprocessors, PIECE_ENTRIES, steps);
  const Grid grid = {min64(params.s.items, call->multiprocessors), THREADS, sizeof(Memory<WIDTH>)};
  return WITH_HALF_TYPE(
      s.p.q.dtype,
      WITH_BOOL(INDEXER, s.p.indexer, launch<score_pieces<T, WIDTH, INDEXER>>(call, grid, params)));
}

}  // namespace

Status score_sm90(Scoring s, const Call *call) {
  return WITH_WIDTH(WIDTH, s.p.k.shape[3], launch_width<WIDTH>(s, call));
}

}  // namespace nsa
