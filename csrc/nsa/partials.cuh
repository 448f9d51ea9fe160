// What the forward's first pass leaves in scratch memory for its second (see unions.cuh).
#pragma once

#include "cuda/types.cuh"

namespace nsa {

// The rows are [tokens of the chunk, slots, group], and only the stragglers' are written. A lane
// keeps its part of a row as it lies in a fragment, in vectors of eight elements of q's dtype.
struct Partials {
  uint4 *outputs;       // [tokens, slots, vectors, group, 4 lanes], each divided by its row sum
  float2 *max_and_sum;  // [tokens, slots, group]
  int vectors;
};

// `place` counts the first four axes.
DEVICE uint4 *lane_vector(const Partials &partials, uint32_t place) {
  return partials.outputs + (place * 4 + lane_index() % 4);
}

// Where element i of vector n of the lane's row r lies in a fragment.
DEVICE int partial_element(int n, int r, int i) { return 16 * n + i / 2 * 4 + 2 * r + i % 2; }

}  // namespace nsa
