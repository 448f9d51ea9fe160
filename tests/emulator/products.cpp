// Tensor-core products and the matrix loads that feed them.
#include "core/half.h"
#include "deferred.h"

namespace emulator {

static const float *values_of(bool half) {
  static const auto table = [] {
    static float values[2][65536];
    for (int i = 0; i < 65536; i++) values[0][i] = bf16_to_float(i), values[1][i] = f16_to_float(i);
    return values;
  }();
  return table[half];
}

static int lane() { return position.thread.x % 32; }

// Sixteen values along K from the four lanes of `group`, whose words `low` and `high` hold them.
static void gather(const Offer *offers, int group, int low, int high, const float *values,
                   float *out) {
  for (int k = 0; k < 16; k += 2) {
    const uint32_t pair = offers[group * 4 + k % 8 / 2][k < 8 ? low : high];
    out[k] = values[pair & 0xffff], out[k + 1] = values[pair >> 16];
  }
}

static float dot16(const float *a, const float *b) {
  float sums[4] = {};
  for (int k = 0; k < 16; k++) sums[k % 4] += a[k] * b[k];
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

void mma(bool half, float *d, const uint32_t *a, uint32_t b0, uint32_t b1) {
  const uint32_t mine[6] = {a[0], a[1], a[2], a[3], b0, b1};
  const Offer *offers = exchange(mine, sizeof mine);
  float rows[2][16], columns[2][16];
  for (int i = 0; i < 2; i++) {
    gather(offers, lane() / 4, i, i + 2, values_of(half), rows[i]);
    gather(offers, lane() % 4 * 2 + i, 4, 5, values_of(half), columns[i]);
  }
  for (int i = 0; i < 4; i++) d[i] += dot16(rows[i / 2], columns[i % 2]);
}

// This lane's element `half` of matrix i, given each lane's row address.
static uint16_t *matrix_element(const Offer *addresses, int i, int half, bool transpose) {
  const int g = lane() / 4, c = lane() % 4 * 2 + half;
  return (uint16_t *)(shared_base() + addresses[8 * i + (transpose ? c : g)][0]) +
         (transpose ? g : c);
}

void load_matrices(uint32_t *out, uint32_t address, bool transpose) {
  shared_pointer(address, 16, 16);
  const Offer *addresses = exchange(&address, 4);
  for (int i = 0; i < 4; i++) {
    out[i] = *matrix_element(addresses, i, 0, transpose) |
             (uint32_t)*matrix_element(addresses, i, 1, transpose) << 16;
  }
  exchange(&address, 0);
}

void store_matrices(uint32_t address, const uint32_t *in, bool transpose) {
  shared_pointer(address, 16, 16);
  const Offer *addresses = exchange(&address, 4);
  for (int i = 0; i < 8; i++)
    *matrix_element(addresses, i / 2, i % 2, transpose) = in[i / 2] >> i % 2 * 16;
  exchange(&address, 0);
}

uint32_t transpose_matrix(uint32_t pair) {
  const Offer *offers = exchange(&pair, 4);
  const int g = lane() / 4, c = lane() % 4 * 2, shift = g % 2 * 16;
  return (offers[c * 4 + g / 2][0] >> shift & 0xffff) | (offers[c * 4 + 4 + g / 2][0] >> shift)
                                                            << 16;
}

// Sixteen values along K at position `index` of M or N.
static void read_operand(uint64_t descriptor, bool transposed, int index, const float *values,
                         float *out) {
  const uint32_t start = (descriptor & 0x3fff) << 4, next_tile = (descriptor >> 16 & 0x3fff) << 4;
  const uint32_t next_rows = (descriptor >> 32 & 0x3fff) << 4;
  const int row_bytes = 256 >> (descriptor >> 62), row_length = row_bytes / 2;
  const uint32_t line =
      start + (transposed ? index / row_length * next_tile + index % row_length * 2
                          : index / 8 * next_rows + index % 8 * row_bytes);
  const char *shared = shared_base();
  shared_pointer(line + (transposed ? next_rows + 7 * row_bytes : 30), 2, 2);
  for (int k = 0; k < 16; k++) {
    const uint32_t address = line + (transposed ? k / 8 * next_rows + k % 8 * row_bytes : 2 * k);
    out[k] = values[*(const uint16_t *)(shared + swizzle(address, row_bytes))];
  }
}

void wgmma(const Product &p) {
  defer(PRODUCTS, [p] {
    const float *values = values_of(p.half);
    float rows[2][16];
    const Offer *offers = p.a_registers ? exchange(p.a_registers, 16) : nullptr;
    for (int i = 0; i < 2; i++) {
      if (offers) {
        gather(offers, lane() / 4, i, i + 2, values, rows[i]);
      } else {
        read_operand(p.a, p.trans_a, position.thread.x % 128 / 32 * 16 + lane() / 4 + 8 * i, values,
                     rows[i]);
      }
    }
    // The lanes share out the reading of B, 32 columns at a time.
    for (int first = 0; first < p.n; first += 32) {
      float column[16] = {};
      if (first + lane() < p.n) read_operand(p.b, p.trans_b, first + lane(), values, column);
      const Offer *columns = exchange(column, sizeof column);
      for (int i = 0; i < 16 && first + i / 4 * 8 < p.n; i++) {
        float *d = p.d + first / 2 + i;
        *d = (p.accumulate ? *d : 0) +
             dot16(rows[i % 4 / 2], (const float *)columns[i / 4 * 8 + lane() % 4 * 2 + i % 2]);
      }
    }
  });
}

}  // namespace emulator
