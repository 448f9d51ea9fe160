// How a warp stores its cells of a tile from sweep_sm80.cuh.
#pragma once

#include "blocksparse/sweep_sm80.cuh"
#include "cuda/fragment.cuh"

namespace blocksparse {

// Neighbouring lanes swap pairs, so that each line of the cell is stored as a whole sector.
template <typename T>
DEVICE void store_cell_by_lines(const ProductParams &p, T *corner, const float *x) {
  const int lane = lane_index();
  uint32_t pairs[2][2];
#pragma unroll
  for (int i = 0; i < 4; i++) pairs[i % 2][i / 2] = pack_pair<T>(x[2 * i], x[2 * i + 1]);
  if (p.lines_along == 2) {
    const uint32_t right = transpose_matrix(pairs[0][1]);
    pairs[0][0] = transpose_matrix(pairs[0][0]), pairs[0][1] = transpose_matrix(pairs[1][0]);
    pairs[1][0] = right, pairs[1][1] = transpose_matrix(pairs[1][1]);
  }
  const int64_t pitch = p.lines_along == 2 ? p.c.stride[3] : p.c.stride[2];
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const uint32_t *own = pairs[half];
    const uint32_t other = __shfl_xor_sync(ALL_LANES, lane % 2 ? own[0] : own[1], 1);
    *(uint2 *)(corner + (lane / 4 + 8 * half) * pitch + lane % 2 * 8 + lane / 2 % 2 * 4) =
        lane % 2 ? make_uint2(other, own[1]) : make_uint2(own[0], other);
  }
}

template <typename T>
DEVICE void store_cell(const ProductParams &p, T *corner, int columns, const float *x) {
  T *first = corner + lane_index() / 4 * p.c.stride[2] + fragment_column(0) * p.c.stride[3];
  if constexpr (!is_f32<T>) {
    if (p.lines_along && columns >= CELL) return store_cell_by_lines(p, corner, x);
  } else if (p.lines_along == 3 && columns >= CELL) {
#pragma unroll
    for (int i = 0; i < 8; i += 2)
      *(float2 *)(first + 8 * fragment_half(i) * p.c.stride[2] + i / 4 * 8) = {x[i], x[i + 1]};
    return;
  }
#pragma unroll
  for (int i = 0; i < 8; i++) {
    if (fragment_column(i) >= columns) continue;
    first[8 * fragment_half(i) * p.c.stride[2] + (i / 4 * 8 + i % 2) * p.c.stride[3]] =
        from_float<T>(x[i]);
  }
}

// Each lane looks after one of the warp's cells, counted row by row: its index for sdd, its row for
// dsd, or -1.
template <typename S>
DEVICE int find_target(const ProductParams &p, const OutputTile &output) {
  constexpr int ACROSS = S::COLUMNS / CELL;
  const int m = (warp_row<S>() / CELL + lane_index() / ACROSS) % PANEL_CELLS;
  if (!p.tiles) {
    const int row = panel_row(&p.plan, output.panel, m);
    return row < p.c.shape[2] ? row : -1;
  }
  const int n = ((uint32_t)output.first_column + warp_column<S>()) / CELL + lane_index() % ACROSS;
  if (n / STEP_CELLS >= output.steps.count) return -1;
  return step_cell(&p.plan, output.steps.first + n / STEP_CELLS, m, n % STEP_CELLS);
}

template <typename S, typename T>
DEVICE void store_sums(const ProductParams &p, const OutputTile &output, int targets,
                       const typename S::Sums &sums) {
  const int64_t column = p.tiles ? 0 : output.first_column + warp_column<S>();
  const int columns = p.tiles ? S::COLUMNS : (int)min64(p.c.shape[3] - column, S::COLUMNS);
  T *first = (T *)p.c.data + offset_of(&p.c, output.entry, p.tiles ? 0 : output.head, 0) +
             column * p.c.stride[3];
  const int64_t target_stride = p.tiles ? CELL : p.c.stride[2];
  const int64_t cell_stride = p.tiles ? 0 : CELL * p.c.stride[3];
#pragma unroll
  for (int i = 0; i < S::ROWS / CELL; i++) {
#pragma unroll
    for (int j = 0; j < S::COLUMNS / CELL; j++) {
      const int target = __shfl_sync(ALL_LANES, targets, S::COLUMNS / CELL * i + j);
      if (target < 0) continue;
      store_cell(p, first + target * target_stride + j * cell_stride, columns - CELL * j,
                 sums[i][j]);
    }
  }
}

}  // namespace blocksparse
