// Hopper's tensor-core products: four warps compute D (64 x N) += A (64 x 16) B (16 x N).
//
// Warp w holds rows 16w.. of D as N / 8 of mma.cuh's accumulators, one after another, and the same
// rows of A if that comes from registers. Operands in shared memory are descriptors from
// swizzle.cuh. The order of use is wgmma_fence, products, wgmma_commit, wgmma_wait, hold_registers.
#pragma once

#include "cuda/types.cuh"

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of an accumulator across this point.
template <int COUNT>
DEVICE void hold_registers(float (&d)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(d[i])::"memory");
}

// A warpgroup changes its registers per thread to COUNT.
template <int COUNT>
DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// clang-format off
#define WGMMA_D8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                    "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define WGMMA_D_N16 WGMMA_D8(0)
#define WGMMA_D_N32 WGMMA_D_N16, WGMMA_D8(8)
#define WGMMA_D_N48 WGMMA_D_N32, WGMMA_D8(16)
#define WGMMA_D_N64 WGMMA_D_N48, WGMMA_D8(24)
#define WGMMA_D_N80 WGMMA_D_N64, WGMMA_D8(32)
#define WGMMA_D_N96 WGMMA_D_N80, WGMMA_D8(40)
#define WGMMA_D_N128 WGMMA_D_N96, WGMMA_D8(48), WGMMA_D8(56)
#define WGMMA_D_N160 WGMMA_D_N128, WGMMA_D8(64), WGMMA_D8(72)
#define WGMMA_D_N192 WGMMA_D_N160, WGMMA_D8(80), WGMMA_D8(88)
#define WGMMA_D_N256 WGMMA_D_N192, WGMMA_D8(96), WGMMA_D8(104), WGMMA_D8(112), WGMMA_D8(120)
#define WGMMA_NAMES_N16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define WGMMA_NAMES_N32 WGMMA_NAMES_N16 \
  ",%8,%9,%10,%11,%12,%13,%14,%15"
#define WGMMA_NAMES_N48 WGMMA_NAMES_N32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define WGMMA_NAMES_N64 WGMMA_NAMES_N48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define WGMMA_NAMES_N80 WGMMA_NAMES_N64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define WGMMA_NAMES_N96 WGMMA_NAMES_N80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define WGMMA_NAMES_N128 WGMMA_NAMES_N96 \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA_NAMES_N160 WGMMA_NAMES_N128 \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define WGMMA_NAMES_N192 WGMMA_NAMES_N160 \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define WGMMA_NAMES_N256 WGMMA_NAMES_N192 \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

// Each shape, with the numbers of the operands that follow its accumulators.
#define WGMMA_SHAPES(X) \
  X(16, 8, 9, 10, 11, 12, 13, 14) \
  X(32, 16, 17, 18, 19, 20, 21, 22) \
  X(48, 24, 25, 26, 27, 28, 29, 30) \
  X(64, 32, 33, 34, 35, 36, 37, 38) \
  X(80, 40, 41, 42, 43, 44, 45, 46) \
  X(96, 48, 49, 50, 51, 52, 53, 54) \
  X(128, 64, 65, 66, 67, 68, 69, 70) \
  X(160, 80, 81, 82, 83, 84, 85, 86) \
  X(192, 96, 97, 98, 99, 100, 101, 102) \
  X(256, 128, 129, 130, 131, 132, 133, 134)

#define WGMMA_HEAD(n, type, flag) \
  "{.reg .pred keep; setp.ne.b32 keep, %" #flag ", 0;\n" \
  "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" WGMMA_NAMES_N##n "}, "

#define WGMMA_SHARED_AS(type, n, i0, i1, i2, i3, i4) \
  asm volatile(WGMMA_HEAD(n, type, i0) "%" #i1 ", %" #i2 ", keep, 1, 1, %" #i3 ", %" #i4 ";}" \
               : WGMMA_D_N##n \
               : "r"((int)accumulate), "l"(a), "l"(b), "n"((int)TRANS_A), "n"((int)TRANS_B))
#define WGMMA_SHARED(n, i0, i1, i2, i3, i4, i5, i6) \
  if constexpr (N == n && is_f16<T>) WGMMA_SHARED_AS("f16", n, i0, i1, i2, i3, i4); \
  if constexpr (N == n && !is_f16<T>) WGMMA_SHARED_AS("bf16", n, i0, i1, i2, i3, i4);

#define WGMMA_REGISTERS_AS(type, n, i0, i1, i2, i3, i4, i5, i6) \
  asm volatile(WGMMA_HEAD(n, type, i0) "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 \
               ", keep, 1, 1, %" #i6 ";}" \
               : WGMMA_D_N##n \
               : "r"((int)accumulate), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), \
                 "n"((int)TRANS_B))
#define WGMMA_REGISTERS(n, ...) \
  if constexpr (N == n && is_f16<T>) WGMMA_REGISTERS_AS("f16", n, __VA_ARGS__); \
  if constexpr (N == n && !is_f16<T>) WGMMA_REGISTERS_AS("bf16", n, __VA_ARGS__);

#define WGMMA_TF32_SHAPE(n, i0, i1, i2, i3, i4, i5, i6) \
  if constexpr (N == n) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k8.f32.tf32.tf32 {" WGMMA_NAMES_N##n \
                 "}, {%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 ", 1, 1, 1;" \
                 : WGMMA_D_N##n \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));

#define WGMMA_MATCHES(n, ...) N == n ||
// clang-format on

// TRANS_A and TRANS_B say that the operand's rows in shared memory run along K.
// Without `accumulate`, D is overwritten.
template <typename T, int N, bool TRANS_A = false, bool TRANS_B = false>
DEVICE void wgmma_shared(float *d, uint64_t a, uint64_t b, bool accumulate = true) {
  static_assert(WGMMA_SHAPES(WGMMA_MATCHES) false, "no such shape");
  WGMMA_SHAPES(WGMMA_SHARED)
}

// `a` must keep its values until the product has been waited for.
template <typename T, int N, bool TRANS_B = false>
DEVICE void wgmma_registers(float *d, const uint32_t *a, uint64_t b, bool accumulate = true) {
  static_assert(WGMMA_SHAPES(WGMMA_MATCHES) false, "no such shape");
  WGMMA_SHAPES(WGMMA_REGISTERS)
}

// The same for a depth of 8 in TF32, with `a` as in tf32.cuh. The rows of B run along N.
template <int N>
DEVICE void wgmma_tf32(float *d, const uint32_t *a, uint64_t b) {
  static_assert(WGMMA_SHAPES(WGMMA_MATCHES) false, "no such shape");
  WGMMA_SHAPES(WGMMA_TF32_SHAPE)
}
