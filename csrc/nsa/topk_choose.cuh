// A warp's choice of one row's blocks, from the ordinals of their scores.
//
// The scores fall into 128 classes by their number. The n-th largest of the classes' maxima is a
// bound that at least n scores reach, and few more. Those are listed in shared memory, and each
// finds its slot by counting the better ones.
#pragma once

#include "cuda/divisor.cuh"
#include "nsa/topk.h"

namespace nsa {

// Divides `x`, and returns the remainder.
DEVICE int take_digit(int &x, Divisor base) {
  const int whole = x;
  x = divide(x, base);
  return whole - x * (int)base.value;
}

constexpr int MAX_LISTED = 128, MAX_BOUNDED_SLOTS = 64;
constexpr int ROUND_VECTORS = 8;  // a lane's scores in a round have a bit each in one word

struct __align__(16) Shortlist {
  uint64_t keys[MAX_LISTED + 4];
};

// Calls visit(i, scores) for this lane's vectors from score `first` on, all loaded beforehand. The
// last may reach past `count`.
template <typename Visit>
DEVICE void for_round(const int *scores, int first, int count, Visit visit) {
  const int own = first + 4 * lane_index();
  const auto load = [&](int i) {
    return own + 128 * i < count ? *(const int4 *)(scores + own + 128 * i)
                                 : make_int4(INT32_MIN, INT32_MIN, INT32_MIN, INT32_MIN);
  };
  const auto visit_vectors = [&](auto &vectors) {
#pragma unroll
    for (int i = 0; i < COUNT_OF(vectors); i++) vectors[i] = load(i);
#pragma unroll
    for (int i = 0; i < COUNT_OF(vectors); i++) visit(i, vectors[i]);
  };
  int4 few[2], all[ROUND_VECTORS];
  if (count - first <= 128 * COUNT_OF(few)) {
    visit_vectors(few);
  } else {
    visit_vectors(all);
  }
}

DEVICE void order(int &high, int &low) {
  const int larger = max(high, low);
  low = min(high, low), high = larger;
}

// At least `wanted` of the scores reach it. The last 1 to 3 beyond whole vectors are left out.
DEVICE int lower_bound(const int *scores, int count, int wanted) {
  int4 top = make_int4(INT32_MIN, INT32_MIN, INT32_MIN, INT32_MIN);
  for (int first = 0; first < count / 4 * 4; first += 128 * ROUND_VECTORS) {
    for_round(scores, first, count / 4 * 4, [&](int, int4 x) {
      top = make_int4(max(top.x, x.x), max(top.y, x.y), max(top.z, x.z), max(top.w, x.w));
    });
  }
  order(top.x, top.y), order(top.z, top.w), order(top.x, top.z), order(top.y, top.w);
  order(top.y, top.z);
  int bound = 0;
  for (int n = 0; n < wanted; n++) {
    bound = __reduce_max_sync(ALL_LANES, top.x);
    if (top.x == bound) top = make_int4(top.y, top.z, top.w, INT32_MIN);
  }
  return max(bound, INT32_MIN + 1);
}

// Returns how many reach the bound, or gives up once the list is too short for them.
DEVICE int list_scores(const int *scores, int count, int bound, Shortlist *list) {
  int listed = 0;
  for (int first = 0; first < count; first += 128 * ROUND_VECTORS) {
    uint32_t hits = 0;
    for_round(scores, first, count, [&](int i, int4 x) {
      const int values[4] = {x.x, x.y, x.z, x.w};
#pragma unroll
      for (int e = 0; e < 4; e++) {
        if (values[e] >= bound) hits |= 1U << (4 * i + e);
      }
    });
    for (;; hits &= hits - 1) {
      const int bit = __ffs(hits) - 1, j = first + bit / 4 * 128 + 4 * lane_index() + bit % 4;
      const bool hit = hits != 0 && j < count;
      const uint32_t lanes = __ballot_sync(ALL_LANES, hit);
      if (lanes == 0) break;
      const int place = listed + __popc(lanes & ((1U << lane_index()) - 1));
      listed += __popc(lanes);
      if (listed > MAX_LISTED) return listed;
      if (hit) list->keys[place] = sort_key(scores[j], j);
    }
  }
  return listed;
}

DEVICE uint64_t warp_best(uint64_t value) {
  const uint32_t high = __reduce_max_sync(ALL_LANES, (uint32_t)(value >> 32));
  const uint32_t low = __reduce_max_sync(ALL_LANES, value >> 32 == high ? (uint32_t)value : 0U);
  return (uint64_t)high << 32 | low;
}

// For many slots or many ties. Each lane keeps the best two of its scores, and looks again when
// both are gone.
DEVICE void choose_in_turn(const int *scores, int count, int wanted, int first_block, int *out) {
  uint64_t previous = ~0ULL, best = 0, second = 0;
  bool spent = true;
  for (int slot = 0; slot < wanted; slot++) {
    if (__any_sync(ALL_LANES, spent)) {
      best = second = 0;
      for (int j = lane_index(); j < count; j += 32) {
        const uint64_t value = sort_key(scores[j], first_block + j);
        if (value >= previous && slot > 0) continue;
        second = max(second, min(best, value));
        best = max(best, value);
      }
    }
    previous = warp_best(best);
    spent = best == previous && second == 0;
    if (best == previous) out[slot] = block_of_sort_key(best), best = second, second = 0;
  }
}

// Writes all the slots at `out`. `scores` consists of whole, aligned vectors.
DEVICE void choose_row(const TopkParams &p, Candidates c, const int *scores, int count,
                       Shortlist *list, int *out) {
  const int lane = lane_index(), slots = (int)p.indices.shape[3];
  const int wanted = min(slots - c.forced, count);
  for (int slot = lane; slot < slots; slot += 32) {
    if (slot < c.forced || slot >= c.forced + wanted)
      out[slot] = slot < c.forced ? forced_block(&p, c, slot) : -1;
  }
  if (wanted <= 0) return;
  out += c.forced;
  int listed = MAX_LISTED + 1;
  if (wanted <= MAX_BOUNDED_SLOTS)
    listed = list_scores(scores, count, lower_bound(scores, count, wanted), list);
  if (RARELY(listed > MAX_LISTED))
    return choose_in_turn(scores, count, wanted, first_scored(&p), out);
  if (lane < 4) list->keys[listed + lane] = 0;
  __syncwarp();
  for (int i = lane; i < listed; i += 32) {
    const uint64_t own = list->keys[i];
    int better = 0;
#pragma unroll 1
    for (int j = 0; j < listed; j += 4) {
      const uint64_t *keys = (const uint64_t *)__builtin_assume_aligned(list->keys + j, 16);
#pragma unroll
      for (int e = 0; e < 4; e++) better += keys[e] > own;
    }
    if (better < wanted) out[better] = first_scored(&p) + block_of_sort_key(own);
  }
}

}  // namespace nsa
