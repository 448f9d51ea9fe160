// Block-sparse softmax for layouts whose rows mostly fit a warp's registers, forward and backward.
//
// The plan gives each warp from 1 to 16 rows, as many as its lanes can hold. A longer row goes by
// in rounds, and all rounds but the last are read twice. Small calls are bound by the latencies of
// a cold start, so the code is one short loop, and the parameters are few.
#include "blocksparse/softmax.cuh"
#include "cuda/divisor.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/vector.cuh"

namespace blocksparse {

constexpr int WARPS = 4, OCTET = 8;

struct ShortRows {
  const int32_t *warps, *columns;
  const void *in, *y;
  void *out;
  int64_t in_stride, y_stride, out_stride;  // of the batch
  Divisor batch;
  uint32_t warp_count, early_elements;  // of a batch entry: all, or none
  int nnz, block_shift;
  float scale;
};

// A lane has every (1 << lanes_shift)-th octet of its row. A warp's rows lie in one block row.
struct Row {
  int first_block, diagonal;
  int m, octets, lanes_shift;
};

// `own` is one of the warp's fields in the plan, chosen by the lane's index.
DEVICE Row find_row(const ShortRows &p, int own) {
  const auto field = [&](int i) { return __shfl_sync(ALL_LANES, own, i); };
  const Range blocks = range_within(field(ROW_FIRST_BLOCK), field(ROW_BLOCK_COUNT), p.nnz);
  const int octets = blocks.count << (p.block_shift - 3), shift = row_lanes_shift(octets);
  return {blocks.first, field(ROW_DIAGONAL),
          (int)((uint32_t)field(WARP_FIRST_ROW) + (lane_index() >> shift)), octets, shift};
}

// The number in its row of a lane's i-th octet of a round.
DEVICE uint32_t octet_number(const Row &row, int round, int i) {
  return (round * OCTETS_PER_LANE + i) << row.lanes_shift |
         (lane_index() & ((1 << row.lanes_shift) - 1));
}

// Where a lane's octets of a round lie, in octets from the start of the batch entry.
constexpr uint32_t NO_OCTET = ~0U;

DEVICE void find_octets(const ShortRows &p, const Row &row, int round, uint32_t *octets) {
  const uint32_t shift = p.block_shift - 3, within = (1 << shift) - 1;
  const uint32_t first =
      (((uint32_t)row.first_block << p.block_shift) + (row.m & ((1 << p.block_shift) - 1)))
      << shift;
#pragma unroll
  for (int i = 0; i < OCTETS_PER_LANE; i++) {
    const uint32_t number = octet_number(row, round, i);
    octets[i] = number < (uint32_t)row.octets
                    ? first + ((number & ~within) << p.block_shift) + (number & within)
                    : NO_OCTET;
  }
}

template <bool MAX>
DEVICE float reduce_row(const Row &row, float x) {
#pragma unroll
  for (int shift = 0; shift < 5; shift++) {
    const float other = __shfl_xor_sync(ALL_LANES, x, 1 << shift);
    if (shift < row.lanes_shift) x = MAX ? fmaxf(x, other) : x + other;
  }
  return x;
}

// A round's elements as they lie in memory, with zeros past the row's end.
template <typename T>
struct Round {
  uint4 vectors[OCTETS_PER_LANE][OCTET / VECTOR_LENGTH<T>];
};

template <typename T>
DEVICE Round<T> load_round(const T *from, const uint32_t *octets) {
  Round<T> x = {};
#pragma unroll
  for (int i = 0; i < OCTETS_PER_LANE; i++) {
#pragma unroll
    for (int j = 0; j < COUNT_OF(x.vectors[i]); j++) {
      if (octets[i] != NO_OCTET)
        x.vectors[i][j] = __ldg((const uint4 *)(from + (uint64_t)octets[i] * OCTET) + j);
    }
  }
  return x;
}

// A long row's later rounds would each wait for DRAM in turn.
template <typename T>
DEVICE void prefetch_rounds(const ShortRows &p, const Row &row, const T *from, int rounds) {
#pragma unroll 1
  for (int round = 1; round < rounds; round++) {
    uint32_t octets[OCTETS_PER_LANE];
    find_octets(p, row, round, octets);
#pragma unroll
    for (uint32_t octet : octets) {
      if (octet != NO_OCTET) prefetch_l2(from + (uint64_t)octet * OCTET);
    }
  }
}

template <typename T>
DEVICE void unpack_octet(const Round<T> &x, int i, float *out) {
#pragma unroll
  for (int j = 0; j < COUNT_OF(x.vectors[i]); j++)
    unpack_vector<T>(x.vectors[i][j], out + j * VECTOR_LENGTH<T>);
}

template <typename T, bool CAUSAL>
DEVICE void load_logits(const ShortRows &p, const Row &row, const T *from, int round,
                        const uint32_t *octets, float *x) {
  const Round<T> a = load_round(from, octets);
  int last[OCTETS_PER_LANE];  // the last element of each that the row sees
#pragma unroll
  for (int i = 0; i < OCTETS_PER_LANE; i++) {
    const uint32_t n = octet_number(row, round, i) * OCTET;
    const int block = row.first_block + (n >> p.block_shift);
    last[i] = OCTET;
    if (CAUSAL && octets[i] != NO_OCTET && block >= row.diagonal) {
      last[i] = (uint32_t)row.m - ((uint32_t)__ldg(p.columns + block) << p.block_shift) -
                (n & ((1 << p.block_shift) - 1));
    }
  }
#pragma unroll
  for (int i = 0; i < OCTETS_PER_LANE; i++, x += OCTET) {
    const float hidden = octets[i] == NO_OCTET ? -INFINITY : 0;
    unpack_octet(a, i, x);
#pragma unroll
    for (int e = 0; e < OCTET; e++) x[e] = e > last[i] ? -INFINITY : fmaf(x[e], p.scale, hidden);
  }
}

// Turns go through the rounds and back again. Those up to 0 sum, and those from 0 on store.
template <typename T, bool CAUSAL>
DEVICE void forward(const ShortRows &p, const Row &row, const T *a, T *y, int rounds) {
  float max = -INFINITY, sum = 0;
#pragma unroll 1
  for (int turn = 1 - rounds; turn < rounds; turn++) {
    const int round = rounds - 1 - abs(turn);
    uint32_t octets[OCTETS_PER_LANE];
    float x[OCTETS_PER_LANE * OCTET];
    find_octets(p, row, round, octets);
    load_logits<T, CAUSAL>(p, row, a, round, octets, x);
    float parts[4] = {max, max, max, max};
#pragma unroll
    for (int i = 0; i < COUNT_OF(x); i++) parts[i % 4] = fmaxf(parts[i % 4], x[i]);
    const float before = max;
    max = reduce_row<true>(row, fmaxf(fmaxf(parts[0], parts[1]), fmaxf(parts[2], parts[3])));
#pragma unroll
    for (int i = 0; i < COUNT_OF(x); i++) {
      x[i] = exp_of(x[i] - finite_max(max));
      parts[i % 4] = i < 4 ? x[i] : parts[i % 4] + x[i];
    }
    const float part = reduce_row<false>(row, parts[0] + parts[1] + (parts[2] + parts[3]));
    if (turn <= 0) sum = sum * exp_of(before - finite_max(max)) + part;
    if (turn < 0) continue;
    const float factor = fast_reciprocal(sum);
#pragma unroll
    for (float &weight : x) weight *= factor;
#pragma unroll
    for (int i = 0; i < OCTETS_PER_LANE; i++) {
      if (octets[i] != NO_OCTET)
        store_vectors<OCTET>(y + (uint64_t)octets[i] * OCTET, x + OCTET * i);
    }
  }
}

template <typename T>
DEVICE void backward(const ShortRows &p, const Row &row, const T *all_dy, const T *all_y, T *da,
                     int rounds) {
  float mean = 0, dy[OCTET], y[OCTET];
#pragma unroll 1
  for (int turn = 1 - rounds; turn < rounds; turn++) {
    uint32_t octets[OCTETS_PER_LANE];
    find_octets(p, row, rounds - 1 - abs(turn), octets);
    const Round<T> own_dy = load_round(all_dy, octets), own_y = load_round(all_y, octets);
    if (turn <= 0) {
      float part = 0;
#pragma unroll
      for (int i = 0; i < OCTETS_PER_LANE; i++) {
        unpack_octet(own_dy, i, dy), unpack_octet(own_y, i, y);
#pragma unroll
        for (int e = 0; e < OCTET; e++) part += dy[e] * y[e];
      }
      mean += reduce_row<false>(row, part);
    }
    if (turn < 0) continue;
#pragma unroll
    for (int i = 0; i < OCTETS_PER_LANE; i++) {
      unpack_octet(own_dy, i, dy), unpack_octet(own_y, i, y);
#pragma unroll
      for (int e = 0; e < OCTET; e++) dy[e] = y[e] * (dy[e] - mean) * p.scale;
      if (octets[i] != NO_OCTET) store_vectors<OCTET>(da + (uint64_t)octets[i] * OCTET, dy);
    }
  }
}

// Rows are found through a table, which is a wait for DRAM of its own. Meanwhile the threads of a
// small call, which all run at once, bring the input to L2 in the order in which it lies.
template <typename T>
DEVICE void prefetch_entry(const ShortRows &p, const T *from, uint32_t thread) {
  constexpr int PIECE = 64 / sizeof(T);
#pragma unroll 1
  for (uint32_t i = thread * PIECE; i < p.early_elements; i += p.warp_count * 32 * PIECE)
    prefetch_l2(from + i);
}

// The batch is the inner axis of the grid, so that all its long rows start first.
template <typename T, bool BACKWARD, bool CAUSAL>
static __global__ void __launch_bounds__(WARPS * 32, BACKWARD &&is_f32<T> ? 5 : 8)
    softmax_short(const __grid_constant__ ShortRows p) {
  const int group = divide(blockIdx.x, p.batch), z = blockIdx.x - group * p.batch.value;
  const uint32_t warp = group * WARPS + uniform_warp_index();
  if (warp >= p.warp_count) return;
  const uint32_t thread = 32 * warp + lane_index();
  const T *in = (const T *)p.in + z * p.in_stride, *y = (const T *)p.y + z * p.y_stride;
  const int field = __ldg(p.warps + (int64_t)warp * WARP_FIELDS + lane_index() % WARP_FIELDS);
  prefetch_entry(p, in, thread);
  if (BACKWARD) prefetch_entry(p, y, thread);
  if (CAUSAL && p.early_elements && thread < (p.nnz + 7U) / 8) prefetch_l2(p.columns + 8 * thread);
  const Row row = find_row(p, field);
  const int rounds = (row.octets - 1) / (32 * OCTETS_PER_LANE) + 1;
  T *out = (T *)p.out + z * p.out_stride;
  prefetch_rounds(p, row, in, rounds);
  if constexpr (BACKWARD) {
    prefetch_rounds(p, row, y, rounds);
    backward(p, row, in, y, out, rounds);
  } else {
    forward<T, CAUSAL>(p, row, in, out, rounds);
  }
}

Status softmax_short_rows(const SoftmaxParams *p, const Call *call, bool backward) {
  const Grid grid = {p->in.shape[0] * ceil_div(p->warps.shape[0], WARPS), WARPS * 32};
  const int64_t elements = p->layout.nnz * p->layout.block * p->layout.block;
  const bool small = grid.blocks <= 5 * call->multiprocessors &&
                     p->in.shape[0] * elements <= 32 * WARP_ELEMENTS * call->multiprocessors;
  const ShortRows rows = {(const int32_t *)p->warps.data,
                          (const int32_t *)p->columns.data,
                          p->in.data,
                          p->y.data,
                          p->out.data,
                          p->in.stride[0],
                          p->y.stride[0],
                          p->out.stride[0],
                          make_divisor(min64(p->in.shape[0], INT32_MAX)),
                          (uint32_t)p->warps.shape[0],
                          small ? (uint32_t)elements : 0,
                          (int)p->layout.nnz,
                          __builtin_ctzll(p->layout.block),
                          (float)p->scale};
  return WITH_FLOAT_TYPE(
      p->in.dtype, backward ? launch<softmax_short<T, true, false>>(call, grid, rows)
                            : WITH_BOOL(CAUSAL, p->causal,
                                        launch<softmax_short<T, false, CAUSAL>>(call, grid, rows)));
}

}  // namespace blocksparse
