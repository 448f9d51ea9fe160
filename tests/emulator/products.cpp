// Tensor-core products and the matrix loads that feed them. The last lane to arrive does the work
// of its whole warp, through the pointers that the lanes offer.
#include <immintrin.h>

#include "core/half.h"
#include "deferred.h"

namespace emulator {

template <typename T>
static const T &offered(const Offer *offers, int lane) {
  static_assert(sizeof(T) <= sizeof(Offer));
  return *(const T *)offers[lane];
}

static __m256 widen(bool half, const void *eight) {
  const __m128i bits = _mm_loadu_si128((const __m128i *)eight);
  return half ? _mm256_cvtph_ps(bits) : (__m256)_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16);
}

// A's 16 x 16 values, as the upper and lower eight rows of each column.
struct Left {
  __m256 columns[16][2];

  Left(bool half, const uint16_t (&by_column)[16][16]) {
    for (int i = 0; i < 32; i++) columns[i / 2][i % 2] = widen(half, &by_column[i / 2][i % 2 * 8]);
  }
};

static void place_fragment(uint16_t (&by_column)[16][16], int lane, const uint32_t *a) {
  for (int i = 0; i < 8; i++)
    by_column[i / 4 * 8 + lane % 4 * 2 + i % 2][i / 2 % 2 * 8 + lane / 4] = a[i / 2] >> i % 2 * 16;
}

// Multiplies A by eight columns of B, given as b[k * k_step + n * n_step], into each lane's four
// accumulators from d[lane][first] on.
static void multiply(const Left &a, const float *b, int k_step, int n_step, float *const *d,
                     int first, bool accumulate) {
  for (int pair = 0; pair < 4; pair++) {
    __m256 sums[2][2] = {};  // by column, and by half of the rows
    for (int k = 0; k < 16; k++) {
      for (int i = 0; i < 4; i++) {
        const __m256 factor = _mm256_set1_ps(b[k * k_step + (2 * pair + i % 2) * n_step]);
        sums[i % 2][i / 2] = _mm256_fmadd_ps(a.columns[k][i / 2], factor, sums[i % 2][i / 2]);
      }
    }
    for (int row = 0; row < 8; row++) {
      float *to = d[row * 4 + pair] + first;
      const __m128 terms = {sums[0][0][row], sums[1][0][row], sums[0][1][row], sums[1][1][row]};
      _mm_storeu_ps(to, accumulate ? _mm_loadu_ps(to) + terms : terms);
    }
  }
}

struct Fragments {
  float *d;
  uint32_t a[4], b[2];
};

template <bool HALF>
static void mma_for_warp(const Offer *offers) {
  uint16_t a[16][16];
  uint32_t b_pairs[8][8];
  float *d[32];
  for (int lane = 0; lane < 32; lane++) {
    const Fragments &f = offered<Fragments>(offers, lane);
    place_fragment(a, lane, f.a);
    b_pairs[lane / 4][lane % 4] = f.b[0], b_pairs[lane / 4][4 + lane % 4] = f.b[1];
    d[lane] = f.d;
  }
  __m256 b[16];
  for (int i = 0; i < 16; i++) b[i] = widen(HALF, &b_pairs[i / 2][i % 2 * 4]);
  multiply(Left(HALF, a), (const float *)b, 1, 16, d, 0, true);
}

void mma(bool half, float *d, const uint32_t *a, uint32_t b0, uint32_t b1) {
  const Fragments mine = {d, {a[0], a[1], a[2], a[3]}, {b0, b1}};
  for_warp(half ? mma_for_warp<true> : mma_for_warp<false>, &mine, sizeof mine);
}

static void mma_tf32_for_warp(const Offer *offers) {
  __m128 b[8][4];  // for each k and pair of columns, as a lane's accumulators need them
  for (int k = 0; k < 8; k++) {
    for (int pair = 0; pair < 4; pair++) {
      const int even = offered<Fragments>(offers, pair * 8 + k % 4).b[k / 4];
      const int odd = offered<Fragments>(offers, pair * 8 + 4 + k % 4).b[k / 4];
      b[k][pair] = (__m128)_mm_setr_epi32(even, odd, even, odd);
    }
  }
  for (int row = 0; row < 8; row++) {
    __m128 sums[4];
    for (int pair = 0; pair < 4; pair++)
      sums[pair] = _mm_loadu_ps(offered<Fragments>(offers, row * 4 + pair).d);
    for (int k = 0; k < 8; k++) {
      const uint32_t *a = offered<Fragments>(offers, row * 4 + k % 4).a + k / 4 * 2;
      const __m128 left = (__m128)_mm_setr_epi32(a[0], a[0], a[1], a[1]);
      for (int pair = 0; pair < 4; pair++) sums[pair] = _mm_fmadd_ps(left, b[k][pair], sums[pair]);
    }
    for (int pair = 0; pair < 4; pair++)
      _mm_storeu_ps(offered<Fragments>(offers, row * 4 + pair).d, sums[pair]);
  }
}

static Fragments tf32_fragments(float *d, const uint32_t *a, uint32_t b0, uint32_t b1) {
  constexpr uint32_t READ = ~0x1fffU;  // the bits that tensor cores read
  return {d, {a[0] & READ, a[1] & READ, a[2] & READ, a[3] & READ}, {b0 & READ, b1 & READ}};
}

void mma_tf32(float *d, const uint32_t *a, uint32_t b0, uint32_t b1) {
  const Fragments mine = tf32_fragments(d, a, b0, b1);
  for_warp(mma_tf32_for_warp, &mine, sizeof mine);
}

// A lane's row of one of four 8 x 8 matrices, and its own two elements of each.
struct MatrixRows {
  uint16_t *row, *elements;
};

template <bool STORE, bool TRANSPOSE>
static void move_matrices(const Offer *offers) {
  for (int lane = 0; lane < 32; lane++) {
    uint16_t *elements = offered<MatrixRows>(offers, lane).elements;
    for (int i = 0; i < 8; i++) {
      const int g = lane / 4, c = lane % 4 * 2 + i % 2;
      uint16_t *row = offered<MatrixRows>(offers, i / 2 * 8 + (TRANSPOSE ? c : g)).row;
      uint16_t &element = row[TRANSPOSE ? g : c];
      STORE ? element = elements[i] : elements[i] = element;
    }
  }
}

void load_matrices(uint32_t *out, uint32_t address, bool transpose) {
  const MatrixRows mine = {(uint16_t *)shared_pointer(address, 16, 16), (uint16_t *)out};
  for_warp(transpose ? move_matrices<false, true> : move_matrices<false, false>, &mine,
           sizeof mine);
}

void store_matrices(uint32_t address, const uint32_t *in, bool transpose) {
  const MatrixRows mine = {(uint16_t *)shared_pointer(address, 16, 16), (uint16_t *)in};
  for_warp(transpose ? move_matrices<true, true> : move_matrices<true, false>, &mine, sizeof mine);
}

uint32_t transpose_matrix(uint32_t pair) {
  const Offer *offers = exchange(&pair, 4);
  const int lane = position.thread.x % 32, g = lane / 4, c = lane % 4 * 2, shift = g % 2 * 16;
  const uint32_t low = offers[c * 4 + g / 2][0] >> shift,
                 high = offers[c * 4 + 4 + g / 2][0] >> shift;
  return (low & 0xffff) | high << 16;
}

// Finds the 16 vectors of eight values that hold all of K for eight places of M or N from `index`
// on. They run along K, two for each place, or if `transposed` along M or N, one for each k.
static void find_vectors(uint64_t descriptor, bool transposed, int index, const char **vectors) {
  const uint32_t start = (descriptor & 0x3fff) << 4, next_tile = (descriptor >> 16 & 0x3fff) << 4;
  const uint32_t next_rows = (descriptor >> 32 & 0x3fff) << 4;
  const int row_bytes = 256 >> (descriptor >> 62), row_length = row_bytes / 2;
  const uint32_t first =
      start + (transposed ? index / row_length * next_tile + index % row_length * 2
                          : index / 8 * next_rows);
  const char *shared = shared_base();
  shared_pointer(first + 7 * row_bytes + (transposed ? next_rows : 16), 16, 16);
  for (int i = 0; i < 16; i++) {
    const uint32_t offset =
        transposed ? i / 8 * next_rows + i % 8 * row_bytes : i / 2 * row_bytes + i % 2 * 16;
    vectors[i] = shared + swizzle(first + offset, row_bytes);
  }
}

static void read_left(const Product &p, uint16_t (&by_column)[16][16]) {
  for (int first = 0; first < 16; first += 8) {
    const char *vectors[16];
    find_vectors(p.a, p.trans_a, position.thread.x % 128 / 32 * 16 + first, vectors);
    for (int i = 0; i < 16; i++) {
      const uint16_t *values = (const uint16_t *)vectors[i];
      for (int j = 0; j < 8; j++)
        (p.trans_a ? by_column[i][first + j] : by_column[i % 2 * 8 + j][first + i / 2]) = values[j];
    }
  }
}

// A lane's oldest products.
struct Due {
  const Product *products;
  int count;
};

static void wgmma_tf32_for_warp(const Offer *offers, int number, int column) {
  const char *vectors[16];
  find_vectors(offered<Due>(offers, 0).products[number].b, false, column, vectors);
  alignas(Fragments) Offer fragments[32];
  for (int lane = 0; lane < 32; lane++) {
    const Product &own = offered<Due>(offers, lane).products[number];
    const auto b = [&](int half) {
      return ((const uint32_t *)vectors[lane / 4 * 2 + half])[lane % 4];
    };
    *(Fragments *)fragments[lane] = tf32_fragments(own.d + column / 2, own.a_registers, b(0), b(1));
  }
  mma_tf32_for_warp(fragments);
}

static void wgmma_for_warp(const Offer *offers) {
  const Due &first = offered<Due>(offers, 0);
  for (int lane = 0; lane < 32; lane++) {
    if (offered<Due>(offers, lane).count != first.count) fault("lanes issued different wgmmas");
  }
  for (int number = 0; number < first.count; number++) {
    const Product &p = first.products[number];
    if (p.n == 0) continue;
    uint16_t by_column[16][16];
    float *d[32];
    for (int lane = 0; lane < 32; lane++) {
      const Product &own = offered<Due>(offers, lane).products[number];
      if (own.n != p.n || own.a != p.a || own.b != p.b || own.accumulate != p.accumulate)
        fault("lanes issued different wgmmas");
      if (p.a_registers) place_fragment(by_column, lane, own.a_registers);
      d[lane] = own.d;
    }
    if (!p.a_registers) read_left(p, by_column);
    const Left a(p.half, by_column);
    for (int column = 0; column < p.n; column += 8) {
      if (p.tf32) {
        wgmma_tf32_for_warp(offers, number, column);
        continue;
      }
      const char *vectors[16];
      __m256 b[16];
      find_vectors(p.b, p.trans_b, column, vectors);
      for (int i = 0; i < 16; i++) b[i] = widen(p.half, vectors[i]);
      multiply(a, (const float *)b, p.trans_b ? 8 : 1, p.trans_b ? 1 : 16, d, column / 2,
               p.accumulate);
    }
  }
}

void wgmma(const Product &product) { pending_products().push_back(product); }

void finish_products(int pending_groups) {
  std::vector<Product> &products = pending_products();
  int groups = 0;
  for (const Product &product : products) groups += product.n == 0;
  Due due = {products.data(), 0};
  while (groups > pending_groups) groups -= products[due.count++].n == 0;
  for_warp(wgmma_for_warp, &due, sizeof due);
  products.erase(products.begin(), products.begin() + due.count);
}

}  // namespace emulator
