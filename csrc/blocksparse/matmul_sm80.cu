// Block-sparse products for Ampere and newer, and for fp32 on every GPU.
//
// A block of threads makes a 128 x 128 part of the result: a panel by 128 columns for dsd, a tile
// of two steps for sdd. It gathers both operands into shared memory, with zeros for absent cells,
// three stages ahead, and each warp multiplies 64 rows by WARP_COLUMNS.
#include "blocksparse/kernels.cuh"
#include "blocksparse/warp_gemm_sm80.cuh"

namespace blocksparse {

constexpr int SIDE = 128, STAGES = 3, TILE_BYTES = SIDE * 128, TILE_STEPS = SIDE / STEP_COLUMNS;

template <typename T>
constexpr int WARPS_PER_ROW = SIDE / WARP_COLUMNS<T>;
template <typename T>
constexpr int THREADS = 2 * WARPS_PER_ROW<T> * 32;
template <typename T>
constexpr int CHUNKS = TILE_BYTES / 16 / THREADS<T>;  // of 16 bytes, that a thread copies to a tile

struct OutputTile {
  int64_t z, head, first_column;
  int panel;
  Range steps;
};

template <bool SAMPLED>
DEVICE OutputTile find_output(const Product &p) {
  OutputTile output;
  if constexpr (SAMPLED) {
    const uint32_t count = p.tile_counts[TILE_STEPS - 1];
    const int32_t *tile = p.tiles[TILE_STEPS - 1] + (int64_t)(blockIdx.x % count) * TILE_FIELDS;
    output = {blockIdx.x / count, 0, 0, tile_panel(&p.plan, tile), tile_steps(&p.plan, tile)};
  } else {
    const uint32_t strips = ceil_div(p.c.shape[3], SIDE), row = blockIdx.x / strips;
    const int panel = row % p.plan.panel_count;
    output = {row / p.plan.panel_count, 0, (int64_t)(blockIdx.x % strips) * SIDE, panel,
              panel_steps(&p.plan, panel)};
  }
  output.head = output.panel / p.plan.panels_per_head;
  return output;
}

// Where a thread's i-th 16 bytes lie in a tile.
struct Coordinates {
  uint32_t e, k;
};

template <typename T, bool MN_MAJOR>
DEVICE Coordinates coordinates_of(int i) {
  constexpr uint32_t PER_LINE = (MN_MAJOR ? SIDE : DEPTH<T>) / VECTOR_LENGTH<T>;
  const uint32_t line = threadIdx.x % THREADS<T> / PER_LINE + i * (THREADS<T> / PER_LINE);
  const uint32_t along = threadIdx.x % PER_LINE * VECTOR_LENGTH<T>;
  return MN_MAJOR ? Coordinates{along, line} : Coordinates{line, along};
}

// The part of a dense operand that a stage can reach: `lines` lines, `pitch` bytes apart and
// `length` elements long. Sizes that a tile cannot reach are cut short, so they fit 32 bits.
struct Lines {
  const char *data;
  int lines, length;
  uint32_t pitch;
};

// From `e` along M or N, which is the tensor's axis `e_axis`, and `k` along K.
template <typename T, bool MN_MAJOR>
DEVICE Lines lines_of(const Tensor &t, const OutputTile &output, int e_axis, int64_t e, int64_t k) {
  const int k_axis = 5 - e_axis;
  // A single line may have an odd stride, and even copies of no bytes must be aligned.
  const int64_t pitch = t.stride[MN_MAJOR ? k_axis : e_axis] & -VECTOR_LENGTH<T>;
  const int extent = min64(t.shape[e_axis] - e, INT32_MAX),
            depth = min64(t.shape[k_axis] - k, INT32_MAX);
  const T *data = (const T *)t.data + offset_of(&t, output.z, output.head, 0) +
                  (MN_MAJOR ? k * pitch + e : e * pitch + k);
  return {(const char *)data, MN_MAJOR ? depth : extent, MN_MAJOR ? extent : depth,
          (uint32_t)(pitch * sizeof(T))};
}

template <typename T, bool MN_MAJOR>
DEVICE void copy_dense(uint32_t tile, Coordinates at, const Lines &from, uint32_t e, uint32_t k) {
  const uint32_t line = MN_MAJOR ? k : e, along = MN_MAJOR ? e : k;
  const int bytes = max(0, min(from.length - (int)along, VECTOR_LENGTH<T>)) * sizeof(T);
  copy_async(tile + tile_offset<T, MN_MAJOR>(at.e, at.k),
             from.data + along * sizeof(T) + (uint64_t)line * from.pitch,
             line < (uint32_t)from.lines ? bytes : 0);
}

// For sdd: the row of a and the column of b of each of a thread's chunks.
template <typename T>
struct Lookups {
  int a[CHUNKS<T>], b[CHUNKS<T>];
};

template <typename T, bool A_MN_MAJOR, bool B_MN_MAJOR>
DEVICE Lookups<T> look_up_lines(const Plan &plan, const OutputTile &output) {
  Lookups<T> found;
#pragma unroll
  for (int i = 0; i < CHUNKS<T>; i++) {
    const uint32_t m = coordinates_of<T, A_MN_MAJOR>(i).e, n = coordinates_of<T, B_MN_MAJOR>(i).e;
    const int step = n / STEP_COLUMNS;
    found.a[i] = panel_row(&plan, output.panel, m / CELL) + m % CELL;
    found.b[i] =
        step < output.steps.count
            ? step_column(&plan, output.steps.first + step, n / CELL % STEP_CELLS) + n % CELL
            : plan.column_cells * CELL;
  }
  return found;
}

// Where the stage that begins at `k` lies in its step. fp32 takes two stages to a step.
template <typename T>
DEVICE uint32_t first_in_step(int64_t k) {
  return DEPTH<T> == STEP_COLUMNS ? 0 : (uint32_t)k % STEP_COLUMNS;
}

// For dsd, lane 4m + k reads the square of the step's cell (m, k), and the line of its column.
struct StepReading {
  int square, line;
};

DEVICE const int32_t *step_of_stage(const Plan &plan, const OutputTile &output, int64_t k) {
  return step_at(&plan, output.steps.first + (int)((uint64_t)k / STEP_COLUMNS));
}

DEVICE StepReading read_step(const Plan &plan, const int32_t *step) {
  const int m = threadIdx.x % 32 / STEP_CELLS, k = threadIdx.x % STEP_CELLS;
  return {__ldg(step + square_field(&plan, m, k)), __ldg(step + STEP_LINES + k)};
}

// These two start the copies for the stage that begins at `k` on the inner axis.
template <typename T, bool A_MN_MAJOR, bool B_MN_MAJOR>
DEVICE void load_sdd_stage(const Product &p, const OutputTile &output, const Lookups<T> &found,
                           int64_t k, uint32_t stage) {
  const Lines left = lines_of<T, A_MN_MAJOR>(p.a, output, 2, 0, k);
  const Lines right = lines_of<T, B_MN_MAJOR>(p.b, output, 3, 0, k);
#pragma unroll
  for (int i = 0; i < CHUNKS<T>; i++) {
    const Coordinates a = coordinates_of<T, A_MN_MAJOR>(i), b = coordinates_of<T, B_MN_MAJOR>(i);
    copy_dense<T, A_MN_MAJOR>(stage, a, left, found.a[i], a.k);
    copy_dense<T, B_MN_MAJOR>(stage + TILE_BYTES, b, right, found.b[i], b.k);
  }
}

template <typename T, bool A_MN_MAJOR, bool B_MN_MAJOR>
DEVICE void load_dsd_stage(const Product &p, const OutputTile &output, StepReading read, int64_t k,
                           uint32_t stage) {
  const Lines right = lines_of<T, B_MN_MAJOR>(p.b, output, 3, output.first_column, 0);
  const int cells =
      cell_in_square(&p.plan, read.square, threadIdx.x % 32 / STEP_CELLS, threadIdx.x % STEP_CELLS);
  const int starts = line_start(read.line, p.plan.column_cells), first = first_in_step<T>(k) / CELL;
#pragma unroll
  for (int i = 0; i < CHUNKS<T>; i++) {
    const Coordinates a = coordinates_of<T, A_MN_MAJOR>(i), b = coordinates_of<T, B_MN_MAJOR>(i);
    const int cell = __shfl_sync(ALL_LANES, cells, a.e / CELL * STEP_CELLS + first + a.k / CELL);
    const int inner =
        (A_MN_MAJOR ? a.k : a.e) % CELL * p.plan.block + (A_MN_MAJOR ? a.e : a.k) % CELL;
    const T *from = (const T *)p.a.data + output.z * p.a.stride[0] + inner;
    copy_async(stage + tile_offset<T, A_MN_MAJOR>(a.e, a.k), from + (int64_t)cell * CELL,
               cell < 0 ? 0 : 16);
    const int start = __shfl_sync(ALL_LANES, starts, first + b.k / CELL);
    copy_dense<T, B_MN_MAJOR>(stage + TILE_BYTES, b, right, b.e, start + b.k % CELL);
  }
}

// Bit i of `mask` says that the stage's i-th 16 columns matter to this warp.
template <typename T, bool A_MN_MAJOR, bool B_MN_MAJOR>
DEVICE void multiply_stage(const Product &p, Sums<T> &sums, const char *stage, uint32_t mask) {
  const uint32_t warp = threadIdx.x / 32;
#pragma unroll
  for (uint32_t k = 0; k < DEPTH<T>; k += CELL) {
    if (!(mask >> k / CELL & 1)) continue;
    const Corner at = {stage, stage + TILE_BYTES, warp / WARPS_PER_ROW<T> * 64,
                       warp % WARPS_PER_ROW<T> * WARP_COLUMNS<T>, k};
    if constexpr (!is_f32<T>) {
      multiply_halves<T, A_MN_MAJOR, B_MN_MAJOR>(sums, at);
    } else if (p.allow_tf32) {
      multiply_tf32<A_MN_MAJOR, B_MN_MAJOR>(sums, at);
    } else {
      multiply_floats<A_MN_MAJOR, B_MN_MAJOR>(sums, at);
    }
  }
}

// Stores the two neighbours in a row that a thread holds, as far as there is `room`.
template <typename T>
DEVICE void store_pair(T *to, int64_t stride, int64_t room, const float *pair) {
  if constexpr (!is_f32<T>) {
    if (stride == 1 && room >= 2 && (uintptr_t)to % 4 == 0) {
      *(uint32_t *)to = pack_pair<T>(pair[0], pair[1]);
      return;
    }
  }
  if (room >= 1) to[0] = from_float<T>(pair[0]);
  if (room >= 2) to[stride] = from_float<T>(pair[1]);
}

template <typename T, bool SAMPLED>
DEVICE void store_sums(const Product &p, const OutputTile &output, const Sums<T> &sums) {
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, c = threadIdx.x % 4 * 2;
#pragma unroll
  for (int index = 0; index < WARP_COLUMNS<T> / 2; index++) {
    const int i = index / (WARP_COLUMNS<T> / 8), j = index % (WARP_COLUMNS<T> / 8);
    const int m = warp / WARPS_PER_ROW<T> * 4 + i,
              n = warp % WARPS_PER_ROW<T> * WARP_COLUMNS<T> + j * 8 + c;
    int64_t offset, room = 2;
    if constexpr (SAMPLED) {
      const int step = n / STEP_COLUMNS;
      if (step >= output.steps.count) continue;
      const int cell = step_cell(&p.plan, output.steps.first + step, m, n / CELL % STEP_CELLS);
      if (cell < 0) continue;
      offset = offset_of(&p.c, output.z, 0, g) + (int64_t)cell * CELL + n % CELL;
    } else {
      const int row = panel_row(&p.plan, output.panel, m);
      if (row == p.c.shape[2]) continue;
      offset = offset_of(&p.c, output.z, output.head, row + g) +
               (output.first_column + n) * p.c.stride[3];
      room = p.c.shape[3] - output.first_column - n;
    }
    T *to = (T *)p.c.data + offset;
    store_pair(to, p.c.stride[3], room, sums[i][j]);
    store_pair(to + 8 * p.c.stride[2], p.c.stride[3], room, sums[i][j] + 2);
  }
}

template <typename T, bool SAMPLED, bool A_MN_MAJOR, bool B_MN_MAJOR>
static __global__ void __launch_bounds__(THREADS<T>, is_f32<T> ? 1 : 2)
    product_kernel(const __grid_constant__ Product p) {
  const OutputTile output = find_output<SAMPLED>(p);
  const int64_t depth = SAMPLED ? p.a.shape[3] : (int64_t)output.steps.count * STEP_COLUMNS;
  char *shared = dynamic_shared();
  Sums<T> sums = {};
  Lookups<T> found = {};
  if (SAMPLED) found = look_up_lines<T, A_MN_MAJOR, B_MN_MAJOR>(p.plan, output);
  StepReading read = {};
  if (!SAMPLED && depth > 0) read = read_step(p.plan, step_of_stage(p.plan, output, 0));

  constexpr int AHEAD = (STAGES - 1) * DEPTH<T>;
  int slot = 0;  // the stage being filled; the next one is multiplied
#pragma unroll 1
  for (int64_t k = -AHEAD; k < depth; k += DEPTH<T>) {
    uint32_t mask = k >= 0 ? ~0U : 0;
    if (!SAMPLED && k >= 0) {
      mask = __ldg(step_of_stage(p.plan, output, k) + STEP_MASK) >>
             (threadIdx.x / (THREADS<T> / 2) * STEP_CELLS + first_in_step<T>(k) / CELL);
    }
    copy_async_wait<STAGES - 2>();
    __syncthreads();
    if (k + AHEAD < depth) {
      const uint32_t to = shared_address(shared) + slot * 2 * TILE_BYTES;
      SAMPLED ? load_sdd_stage<T, A_MN_MAJOR, B_MN_MAJOR>(p, output, found, k + AHEAD, to)
              : load_dsd_stage<T, A_MN_MAJOR, B_MN_MAJOR>(p, output, read, k + AHEAD, to);
    }
    copy_async_commit();
    if (!SAMPLED && k + AHEAD + DEPTH<T> < depth) {
      read = read_step(p.plan, step_of_stage(p.plan, output, k + AHEAD + DEPTH<T>));
    }
    slot = slot == STAGES - 1 ? 0 : slot + 1;
    const char *stage = shared + slot * 2 * TILE_BYTES;
    if (!is_f32<T> && mask % 16 == 15) {  // without branches, loads run ahead of the products
      multiply_stage<T, A_MN_MAJOR, B_MN_MAJOR>(p, sums, stage, 15);
    } else if (!SAMPLED || is_f32<T>) {
      multiply_stage<T, A_MN_MAJOR, B_MN_MAJOR>(p, sums, stage, mask);
    }
  }
  store_sums<T, SAMPLED>(p, output, sums);
}

template <typename T, bool SAMPLED>
static Status launch_product(const Product *p, const Call *call) {
  const int64_t outputs = SAMPLED ? p->tile_counts[TILE_STEPS - 1]
                                  : p->plan.panel_count * ceil_div(p->c.shape[3], SIDE);
  const Grid grid = {p->c.shape[0] * outputs, THREADS<T>, STAGES * 2 * TILE_BYTES};
  const bool a_mn_major = SAMPLED ? is_column_major(&p->a) : p->plan.transposed;
  return WITH_MAJORS(a_mn_major, !is_column_major(&p->b),
                     launch<product_kernel<T, SAMPLED, A_MN_MAJOR, B_MN_MAJOR>>(call, grid, *p));
}

Status product_sm80(const Product *p, const Call *call) {
  return WITH_FLOAT_TYPE(p->c.dtype, WITH_BOOL(SDD, p->sampled, launch_product<T, SDD>(p, call)));
}

}  // namespace blocksparse
