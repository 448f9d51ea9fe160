// What linear_sm90.cu does with a warp's 16 x 192 logits, which it has as a fragment.
#pragma once

#include "cuda/fragment.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/tma.cuh"
#include "loss/linear_formula.h"
#include "loss/linear_schedule.cuh"
#include "loss/rows.cuh"

namespace loss {

constexpr int FRAGMENT = TILE_CLASSES / 2, STORE_COLUMNS = 64,
              STAGING_BYTES = 16 * STORE_COLUMNS * 2;
typedef float Fragment[FRAGMENT];

// The fragment's first row and column.
struct Corner {
  int row, column;
};

DEVICE int own_row(Corner at, int half) { return at.row + lane_index() / 4 + 8 * half; }

DEVICE int nearest_row(const Linear &p, Corner at, int half) {
  return min(own_row(at, half), (int)p.rows - 1);
}

// fragment_column(i), less the lane's own part, is a constant.
DEVICE int lane_column() { return fragment_column(0); }
DEVICE int column_step(int i) { return i / 4 * 8 + i % 2; }

// A warp's staging holds a tile's bias until the epilogue has begun, and then what it stores.
DEVICE void acquire_staging() {
  bulk_wait_read<0>();
  __syncwarp();
}

template <typename T>
DEVICE void stage_bias(const Linear &p, int first, float *staging) {
  acquire_staging();
#pragma unroll
  for (int i = 0; i < TILE_CLASSES / 32; i++) {
    const int column = 32 * i + lane_index();
    const T *bias = (const T *)p.bias.data + (int64_t)(first + column) * p.bias.stride[0];
    staging[column] = first + column < p.width ? to_float(*bias) : 0;
  }
  __syncwarp();
}

DEVICE void add_bias(Fragment &z, const float *staging) {
#pragma unroll
  for (int i = 0; i < FRAGMENT; i += 4) {
    const float2 pair = *(const float2 *)(staging + lane_column() + column_step(i));
    z[i] += pair.x, z[i + 1] += pair.y, z[i + 2] += pair.x, z[i + 3] += pair.y;
  }
}

DEVICE void transform_fragment(const Formula &f, Fragment &z) {
  apply_scale<FRAGMENT>(&f, z);
  if (f.cap == 0) return;
  const float unit = 2 * LOG2_E * f.inverse_cap;
#pragma unroll
  for (int i = 0; i < FRAGMENT; i++)
    z[i] = f.cap - 2 * f.cap * fast_reciprocal(1 + fast_exp2(z[i] * unit));
}

DEVICE void store_logits(const Linear &p, Corner at, const Fragment &z) {
  const int columns = (int)p.width - at.column - lane_column();
#pragma unroll
  for (int half = 0; half < 2; half++) {
    if (own_row(at, half) >= p.rows) continue;
    float *to = row_of<float>(&p.loss.logits, own_row(at, half)) + at.column + lane_column();
#pragma unroll
    for (int i = 2 * half; i < FRAGMENT; i += 4) {
      if (column_step(i) + 1 < columns) {
        *(float2 *)(to + column_step(i)) = make_float2(z[i], z[i + 1]);
      } else if (column_step(i) < columns) {
        to[column_step(i)] = z[i];
      }
    }
  }
}

// Stores value(i) for each element through the warp's staging, and TMA drops what lies outside the
// tensor. The values are made as they go, because there are no registers for a second fragment.
template <typename T, typename Value>
DEVICE void store_dlogits(const TensorMap *map, Corner at, char *staging, const bool (&zero)[2],
                          Value value) {
  const uint32_t box = shared_address(staging), lane = lane_index();
#pragma unroll
  for (int first = 0; first < TILE_CLASSES; first += STORE_COLUMNS) {
    acquire_staging();
#pragma unroll
    for (int column = 0; column < STORE_COLUMNS; column += 16) {
      uint32_t pairs[4];
#pragma unroll
      for (int j = 0, i = (first + column) / 2; j < 4; j++, i += 2) {
        const float low = value(i), high = value(i + 1);
        pairs[j] = pack_pair<T>(low, high) & (zero[fragment_half(i)] ? 0 : ~0U);
      }
      store_matrices(box + swizzled(lane % 16, column / 8 + lane / 16), pairs);
    }
    fence_async_proxy();
    __syncwarp();
    if (lane == 0) tma_store(map, box, 0, 0, at.row, at.column + first), bulk_commit();
  }
}

// Few tiles hold a target, so it does not matter that finding one takes a look at every register.
DEVICE void pick_targets(const Linear &p, Corner at, const Fragment &z) {
#pragma unroll 1
  for (int index = 0; index < p.targets.shape[1]; index++) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int row = own_row(at, half);
      const int column = row < p.rows ? target_column(&p, row, index) : -1;
      const int step = column - at.column - lane_column();
      if (!RARELY((unsigned)step < TILE_CLASSES && step % 8 < 2)) continue;
      float picked = 0;
#pragma unroll
      for (int i = 0; i < FRAGMENT; i++) {
        if (fragment_half(i) == half) picked = step == column_step(i) ? z[i] : picked;
      }
      *float_at(&p.picked, row, index) = picked;
    }
  }
}

// Starts the statistics of the lane's two rows, as far as their maxima.
DEVICE void find_maxima(const Linear &p, Corner at, Fragment &z, RowStatistics (&s)[2]) {
  const int columns = (int)p.width - at.column;
  if (RARELY(columns < TILE_CLASSES)) {
#pragma unroll
    for (int i = 0; i < FRAGMENT; i++)
      z[i] = column_step(i) < columns - lane_column() ? z[i] : -INFINITY;
  }
  float largest[4] = {-FLT_MAX, -FLT_MAX, -FLT_MAX, -FLT_MAX};
#pragma unroll
  for (int i = 0; i < FRAGMENT; i++) largest[i % 4] = fmaxf(largest[i % 4], z[i]);
#pragma unroll
  for (int h = 0; h < 2; h++) s[h].max = warp_max<4>(fmaxf(largest[2 * h], largest[2 * h + 1]));
}

// For label smoothing. Past the last class, z is still 0.
DEVICE void sum_logits(const Linear &p, Corner at, const Fragment &z, RowStatistics (&s)[2]) {
#pragma unroll
  for (int i = 0; i < FRAGMENT; i++) s[fragment_half(i)].weighted += z[i];
#pragma unroll
  for (int h = 0; h < 2; h++) {
    s[h].weighted = warp_sum<4>(s[h].weighted);
    s[h].weights = (float)min((int)p.width - at.column, TILE_CLASSES);
  }
}

DEVICE void sum_with_entropy(const Linear &p, Corner at, const Fragment &z, RowStatistics (&s)[2]) {
  float first[2] = {-TILE_CLASSES, -TILE_CLASSES};  // of the columns with the maximum, negated
#pragma unroll
  for (int i = FRAGMENT - 1; i >= 0; i--) {
    RowStatistics &row = s[fragment_half(i)];
    const float gap = z[i] - row.max, weight = exponential(gap);
    row.sum += weight, row.moment += weight * finite_gap(gap);
    if (gap == 0) first[fragment_half(i)] = (float)-column_step(i);
  }
#pragma unroll
  for (int h = 0; h < 2; h++) {
    s[h].moment = warp_sum<4>(s[h].moment), s[h].top = s[h].max;
    const int column = -(int)warp_max<4>(first[h] - (float)lane_column());
    s[h].top_class = (int)p.loss.first_class + at.column + column;
  }
}

// This and the next leave each lane with its own part of the rows' sums.
DEVICE void scan_fragment(const Linear &p, Corner at, Fragment &z, RowStatistics (&s)[2]) {
  if (p.loss.formula.smoothing != 0) sum_logits(p, at, z, s);
  find_maxima(p, at, z, s);
  if (p.loss.entropy) return sum_with_entropy(p, at, z, s);
#pragma unroll
  for (int i = 0; i < FRAGMENT; i++)
    s[fragment_half(i)].sum += exp_below(z[i], s[fragment_half(i)].max);
}

// A row whose shift is infinite is stored as zeros, even if it is NaN.
template <typename T>
DEVICE void store_exponentials(const Linear &p, const TensorMap *map, Corner at, Fragment &z,
                               char *staging, RowStatistics (&s)[2]) {
  float factors[2];
#pragma unroll
  for (int h = 0; h < 2; h++) factors[h] = per_row(&p.row_scales, nearest_row(p, at, h));
  const bool zero[2] = {factors[0] == INFINITY, factors[1] == INFINITY};
  find_maxima(p, at, z, s);
#pragma unroll
  for (int h = 0; h < 2; h++) factors[h] = exp_below(s[h].max, factors[h]);
  const auto uncapped = [&](int i) {
    const float weight = exp_below(z[i], s[fragment_half(i)].max);
    s[fragment_half(i)].sum += weight;
    return weight * factors[fragment_half(i)];
  };
  if (p.loss.formula.cap == 0) return store_dlogits<T>(map, at, staging, zero, uncapped);
  store_dlogits<T>(map, at, staging, zero,
                   [&](int i) { return uncapped(i) * fmaxf(cap_slope(&p.loss.formula, z[i]), 0); });
}

template <typename T>
DEVICE void store_gradient(const Linear &p, const TensorMap *map, Corner at, const Fragment &z,
                           char *staging) {
  const Coefficients c[2] = {*coefficients_of(&p, nearest_row(p, at, 0)),
                             *coefficients_of(&p, nearest_row(p, at, 1))};
  const bool zero[2] = {vanishes(c[0]), vanishes(c[1])};
  if (p.loss.formula.cap == 0 && __all_sync(~0U, c[0].entropy == 0 && c[1].entropy == 0)) {
    return store_dlogits<T>(map, at, staging, zero, [&](int i) {
      const Coefficients &row = c[fragment_half(i)];
      return exp_below(z[i], row.max) * row.softmax - row.smooth;
    });
  }
  store_dlogits<T>(map, at, staging, zero, [&](int i) {
    return logit_gradient(&p.loss.formula, c[fragment_half(i)], z[i], 0);
  });
}

}  // namespace loss
