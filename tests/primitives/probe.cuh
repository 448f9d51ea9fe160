// What the test kernels share. Each runs as one block of threads, and uses one primitive.
#pragma once

#include "cuda/fragment.cuh"
#include "cuda/launch.cuh"
#include "cuda/tile.cuh"

// As in conftest.py. The matrices' elements are neighbours within a row.
struct Matrix {
  void *data;
  int64_t rows, columns, stride;
};

struct Probe {
  Matrix out, a, b;
  double number;
};

#define PROBE(name, threads, ...)                                              \
  extern "C" __attribute__((visibility("default"))) int name(const Probe *p) { \
    Call call = {};                                                            \
    void *previous;                                                            \
    TRY(cuda_enter(0, &call, &previous));                                      \
    return launch<__VA_ARGS__>(&call, {1, threads, 64 * 1024}, *p);            \
  }

template <typename T>
DEVICE T &element(const Matrix &m, int row, int column) {
  return ((T *)m.data)[row * m.stride + column];
}

// A bf16 matrix as [1, rows, 1, columns].
HOST_DEVICE Tensor as_tensor(const Matrix &m) {
  return {m.data, "matrix", {1, m.rows, 1, m.columns}, {0, m.stride, 0, 1}, BF16, 4};
}

// Calls visit(i, row, column) for each element of this warp's fragment.
template <int COUNT, typename Visit>
DEVICE void for_fragment(Visit visit) {
#pragma unroll
  for (int i = 0; i < COUNT; i++)
    visit(i, threadIdx.x / 32 * 16 + lane_index() / 4 + 8 * fragment_half(i), fragment_column(i));
}

template <int COUNT>
DEVICE void read_fragment(float (&x)[COUNT], const Matrix &m, int first_column = 0) {
  for_fragment<COUNT>([&](int i, int r, int c) { x[i] = element<float>(m, r, first_column + c); });
}

template <int COUNT>
DEVICE void write_fragment(const Matrix &m, const float (&x)[COUNT]) {
  for_fragment<COUNT>([&](int i, int r, int c) { element<float>(m, r, c) = x[i]; });
}

// Copies between a bf16 matrix and a tile, with ordinary loads and stores.
template <typename Tile>
DEVICE void exchange_tile(Tile tile, const Matrix &m, bool fill) {
  for (int i = threadIdx.x; i < Tile::BYTES / 16; i += blockDim.x) {
    const int row = i % Tile::ROWS, vector = i / Tile::ROWS;
    const uint32_t address = tile.address + vector_offset<Tile>(row, vector);
    uint4 &global = (uint4 &)element<bf16>(m, row, 8 * vector);
    if (fill) {
      store_shared(address, global);
    } else {
      global = load_shared(address);
    }
  }
}

// `slot` picks one of two places in shared memory.
template <int ROWS, int WIDTH>
DEVICE SharedTile<ROWS, WIDTH> filled_tile(const Matrix &m, int slot) {
  const SharedTile<ROWS, WIDTH> tile = {shared_address(dynamic_shared()) + slot * 32 * 1024};
  exchange_tile(tile, m, true);
  return tile;
}

// The fp32 matrix's fragment, rounded.
template <int DEPTH>
DEVICE Operand<bf16, DEPTH> read_operand(const Matrix &m) {
  float x[DEPTH / 2];
  read_fragment(x, m);
  Operand<bf16, DEPTH> operand;
  round_fragment(&operand, x);
  return operand;
}
