// Block-sparse softmax on CUDA, forward and backward.
//
// A block of threads takes a few neighbouring rows, which are contiguous within each stored block:
// a segment. Threads read 16-byte vectors, segment after segment, so each keeps to one row and one
// place in it. They park them in slots of shared memory, which holds more than registers can, go
// over them once to sum and again to store. Rows too long for the slots go by in rounds, and all
// rounds but the last are read twice.
#include "blocksparse/softmax.cuh"
#include "core/specialists.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/vector.cuh"

namespace blocksparse {

constexpr int MAX_THREADS = 512, MAX_ROWS = 16, VECTORS_PER_THREAD = 12;
constexpr int MAX_SLOT_BYTES = 96 * 1024;

struct Softmax {
  SoftmaxParams p;
  float scale;
  int row_shift, segment_shift;  // log2 of the vectors in a block's row, and in a segment
  int part_shift;                // log2 of the segments in a block
  uint32_t parts_per_batch;
  int round_blocks;  // stored blocks in a round
};

// A thread's share of a row: one vector in every `stride`-th stored block from `first` on.
struct Share {
  int64_t z;
  int offset;      // of the vector in its block
  int head, m, n;  // n within a block
  int first, end, stride, rounds;
  int diagonal;  // the first block that the causal mask reaches
};

template <typename T>
DEVICE Share find_share(const Softmax &s) {
  const uint32_t index = blockIdx.x % s.parts_per_batch, block_row = index >> s.part_shift;
  const uint32_t part = index & ((1 << s.part_shift) - 1), rows = s.p.layout.rows;
  const int vector = (part << s.segment_shift) + (threadIdx.x & ((1 << s.segment_shift) - 1));
  const Range blocks = row_blocks(&s.p, block_row);
  return {blockIdx.x / s.parts_per_batch,
          vector * VECTOR_LENGTH<T>,
          (int)(block_row / rows),
          (int)(block_row % rows * s.p.layout.block) + (vector >> s.row_shift),
          (vector & ((1 << s.row_shift) - 1)) * VECTOR_LENGTH<T>,
          blocks.first + (int)(threadIdx.x >> s.segment_shift),
          blocks.first + blocks.count,
          (int)(blockDim.x >> s.segment_shift),
          blocks.count <= s.round_blocks ? 1 : (blocks.count - 1) / s.round_blocks + 1,
          s.p.causal ? row_at(&s.p, block_row)[ROW_DIAGONAL] : INT32_MAX};
}

template <typename T>
DEVICE uint4 *vector_at(const Tensor &t, const Share &share, int block) {
  T *first = (T *)t.data + share.z * t.stride[0] + share.offset;
  return (uint4 *)(first + (int64_t)block * (int)t.stride[1]);
}

// Calls visit(block, slot) for the thread's vectors in a round.
template <typename Visit>
DEVICE void for_each_slot(const Softmax &s, const Share &share, int round, Visit visit) {
  const int first = share.first + round * s.round_blocks;
  const int end = min(share.end, first + s.round_blocks);
  uint32_t slot = shared_address(dynamic_shared()) + threadIdx.x * 16;
#pragma unroll 2
  for (int block = first; block < end; block += share.stride, slot += blockDim.x * 16) {
    visit(block, slot);
  }
}

// Backward keeps y this far behind dy.
DEVICE uint32_t second_slots(const Softmax &s) { return s.round_blocks << (s.segment_shift + 4); }

template <typename T, bool BACKWARD>
DEVICE void load_round(const Softmax &s, const Share &share, int round) {
  for_each_slot(s, share, round, [&](int block, uint32_t slot) {
    copy_async(slot, vector_at<T>(s.p.in, share, block));
    if (BACKWARD) copy_async(slot + second_slots(s), vector_at<T>(s.p.y, share, block));
  });
  copy_async_commit();
  copy_async_wait<0>();
}

// A row max and the sum of exponentials below it; backward has a plain sum. A thread holds vectors
// of one row, not a fragment, so online_softmax.cuh does not apply.
struct RowSum {
  float max, sum;
};

DEVICE float sum_below(RowSum row, float max) {
  return row.sum * exp_of(row.max - finite_max(max));
}

// Merges the sums of the lanes that agree in the bits of `row_lanes`.
template <bool EXPONENTIAL>
DEVICE RowSum merge_lanes(RowSum own, int row_lanes) {
  RowSum row = own;
  if constexpr (EXPONENTIAL) {
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2) {
      row.max = fmaxf(row.max, __shfl_xor_sync(ALL_LANES, row.max, bit & ~row_lanes));
    }
    row.sum = sum_below(own, row.max);
  }
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) {
    const float other = __shfl_xor_sync(ALL_LANES, row.sum, bit);
    row.sum += bit & row_lanes ? 0 : other;
  }
  return row;
}

// Merges the sums of all threads that share this thread's row.
template <bool EXPONENTIAL>
DEVICE RowSum merge_row(const Softmax &s, RowSum row) {
  const int row_lanes = (1 << s.segment_shift) - (1 << s.row_shift), lane = threadIdx.x % 32;
  row = merge_lanes<EXPONENTIAL>(row, row_lanes);
  if (blockDim.x == 32) return row;
  const int warps = blockDim.x / 32, number = (lane & row_lanes) >> s.row_shift;
  RowSum *parts =
      (RowSum *)(dynamic_shared() + (EXPONENTIAL ? 1 : 2) * second_slots(s)) + number * warps;
  if ((lane & ~row_lanes) == 0) parts[threadIdx.x / 32] = row;
  __syncthreads();
  for (int w = 0; EXPONENTIAL && w < warps; w++) row.max = fmaxf(row.max, parts[w].max);
  row.sum = 0;
  for (int w = 0; w < warps; w++) {
    row.sum += EXPONENTIAL ? sum_below(parts[w], row.max) : parts[w].sum;
  }
  return row;
}

template <typename T, bool RELATIVE>
DEVICE void load_logits(const Softmax &s, const Share &share, int block, uint32_t slot, float *x) {
  unpack_vector<T>(load_shared(slot), x);
  // Rounded here, so that both passes see the same logits however the compiler fuses them.
#pragma unroll
  for (int e = 0; e < VECTOR_LENGTH<T>; e++) x[e] = fmaf(x[e], s.scale, 0.0F);
  if (!RELATIVE && block < share.diagonal) return;
  const int64_t n = first_column(&s.p, block) + share.n;
  const int visible = s.p.causal ? clamp64(share.m - n, -1, VECTOR_LENGTH<T>) : VECTOR_LENGTH<T>;
#pragma unroll
  for (int e = 0; e < VECTOR_LENGTH<T>; e++) {
    const int64_t at = RELATIVE ? relative_offset(&s.p, share.z, share.head, share.m, n + e) : -1;
    if (at >= 0) x[e] += to_float(((const T *)s.p.relative.data)[at]);
    if (e > visible) x[e] = -INFINITY;
  }
}

template <typename T, bool RELATIVE>
static __global__ void __launch_bounds__(MAX_THREADS, 2)
    softmax_fwd(const __grid_constant__ Softmax s) {
  const Share share = find_share<T>(s);
  float x[VECTOR_LENGTH<T>];
  RowSum row = {-INFINITY, 0};
  for (int round = 0; round < share.rounds; round++) {
    load_round<T, false>(s, share, round);
    for_each_slot(s, share, round, [&](int block, uint32_t slot) {
      load_logits<T, RELATIVE>(s, share, block, slot, x);
      float max = row.max;
#pragma unroll
      for (int e = 0; e < VECTOR_LENGTH<T>; e++) max = fmaxf(max, x[e]);
      row = {max, sum_below(row, max)};
#pragma unroll
      for (int e = 0; e < VECTOR_LENGTH<T>; e++) row.sum += exp_of(x[e] - finite_max(max));
    });
  }
  row = merge_row<true>(s, row);
  const float factor = fast_reciprocal(row.sum);
  for (int round = share.rounds - 1; round >= 0; round--) {
    if (round < share.rounds - 1) load_round<T, false>(s, share, round);
    for_each_slot(s, share, round, [&](int block, uint32_t slot) {
      load_logits<T, RELATIVE>(s, share, block, slot, x);
#pragma unroll
      for (int e = 0; e < VECTOR_LENGTH<T>; e++) x[e] = exp_of(x[e] - row.max) * factor;
      *vector_at<T>(s.p.out, share, block) = pack_vector<T>(x);
    });
  }
}

template <typename T, bool RELATIVE>
static __global__ void __launch_bounds__(MAX_THREADS, 2)
    softmax_bwd(const __grid_constant__ Softmax s) {
  const Share share = find_share<T>(s);
  float dy[VECTOR_LENGTH<T>], y[VECTOR_LENGTH<T>], mean = 0;
  const auto unpack = [&](uint32_t slot) {
    unpack_vector<T>(load_shared(slot), dy);
    unpack_vector<T>(load_shared(slot + second_slots(s)), y);
  };
  for (int round = 0; round < share.rounds; round++) {
    load_round<T, true>(s, share, round);
    for_each_slot(s, share, round, [&](int, uint32_t slot) {
      unpack(slot);
#pragma unroll
      for (int e = 0; e < VECTOR_LENGTH<T>; e++) mean += dy[e] * y[e];
    });
  }
  mean = merge_row<false>(s, {0, mean}).sum;
  for (int round = share.rounds - 1; round >= 0; round--) {
    if (round < share.rounds - 1) load_round<T, true>(s, share, round);
    for_each_slot(s, share, round, [&](int block, uint32_t slot) {
      unpack(slot);
      const int64_t n = RELATIVE ? first_column(&s.p, block) + share.n : 0;
#pragma unroll
      for (int e = 0; e < VECTOR_LENGTH<T>; e++) {
        const float gradient = y[e] * (dy[e] - mean);
        const int64_t at =
            RELATIVE ? relative_offset(&s.p, share.z, share.head, share.m, n + e) : -1;
        if (at >= 0) ((T *)s.p.relative.data)[at] = from_float<T>(gradient);
        dy[e] = gradient * s.scale;
      }
      if (given(&s.p.out)) *vector_at<T>(s.p.out, share, block) = pack_vector<T>(dy);
    });
  }
}

static int log2_of(int64_t power) { return __builtin_ctzll(power); }

// `tensors` are read: one forward, two backward.
static Grid divide_work(const SoftmaxParams *p, int tensors, const Call *call, Softmax *s) {
  const LayoutSizes &layout = p->layout;
  const int64_t block_rows = layout.heads * layout.rows, longest = max64(p->longest, 1);
  const int64_t row_vectors = layout.block * dtype_size(p->in.dtype) / 16;
  // A few very long rows go in rounds rather than have all rows take their room.
  const int64_t blocks =
      clamp64(2 * ceil_div(layout.nnz, block_rows), ceil_div(longest, 4), longest);
  // A segment is 128 bytes at least, and more if rows are so short that a warp would lack work.
  int64_t segment = max64(row_vectors, 8);
  while (segment < 32 && tensors * blocks * segment <= 256) segment *= 2;
  // Small problems are bound by each thread's chain of latencies, so they get more threads.
  const int64_t vectors = tensors * p->in.shape[0] * layout.nnz * layout.block * row_vectors;
  const int64_t share =
      clamp64(ceil_div(vectors, MAX_THREADS * call->multiprocessors), 2, VECTORS_PER_THREAD);
  const int64_t threads =
      min64(round_up(ceil_div(tensors * blocks * segment, share), 32), MAX_THREADS);
  const int64_t slots =
      min64(ceil_div(blocks * segment, threads), MAX_SLOT_BYTES / (tensors * threads * 16));
  const int part_shift = log2_of(layout.block * row_vectors / segment);
  *s = {*p,
        (float)p->scale,
        log2_of(row_vectors),
        log2_of(segment),
        part_shift,
        (uint32_t)(block_rows << part_shift),
        (int)(slots * threads / segment)};
  const int64_t bytes = tensors * slots * threads * 16 + threads / 32 * MAX_ROWS * sizeof(RowSum);
  return {p->in.shape[0] * (block_rows << part_shift), (int)threads, (int)bytes};
}

// The general kernel streams large, even layouts faster. But it starts more slowly, and gives every
// row room for a good part of the longest.
static bool short_rows_pay(const SoftmaxParams *p, const Call *call) {
  return element_count(&p->in) <= 64 * WARP_ELEMENTS * call->multiprocessors ||
         p->longest > 6 * ceil_div(p->layout.nnz, p->layout.heads * p->layout.rows);
}

extern "C" Status softmax_cuda(const SoftmaxParams *p, const Call *call, bool backward) {
  if (p->warps.shape[0] > 0 && !given(&p->relative) && given(&p->out) &&
      use_specialist(SHORT_ROWS, short_rows_pay(p, call)))
    return softmax_short_rows(p, call, backward);
  Softmax s;
  const Grid grid = divide_work(p, backward ? 2 : 1, call, &s);
  return WITH_FLOAT_TYPE(p->in.dtype,
                         WITH_BOOL(RELATIVE, given(&p->relative),
                                   backward ? launch<softmax_bwd<T, RELATIVE>>(call, grid, s)
                                            : launch<softmax_fwd<T, RELATIVE>>(call, grid, s)));
}

}  // namespace blocksparse
