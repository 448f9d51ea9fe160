// Lists each token tile's steps, and marks its stragglers (see unions.cuh). A warp takes one tile,
// and counts each warpgroup's votes for each *span* of keys: a block, or a step if that is longer.
// Long sequences take several turns.
#include "cuda/launch.cuh"
#include "cuda/scan.cuh"
#include "nsa/unions.cuh"

namespace nsa {

constexpr int WARPS = 8, COUNTERS = 1024;

// Appends the steps of the spans from `first` to `end` that have a quorum. Gives the list's length.
DEVICE int append_steps(const Unions &u, const int *votes, int first, int end, int span_steps,
                        int visible, uint32_t *list, int steps, int *work) {
  for (int span = first + lane_index(); span - lane_index() < end; span += 32) {
    uint32_t wanting = 0;
    for (int w = 0; w < u.warpgroups && span < end; w++)
      wanting |= (votes[(span - first) * u.warpgroups + w] >= u.quorum) << w;
    if (!__any_sync(ALL_LANES, wanting)) continue;
    const int count = wanting ? min(span_steps, visible - span * span_steps) : 0;
    *work += count * __popc(wanting);
    const int through = warp_inclusive_sum(count);
    for (int i = 0; i < count; i++)
      list[steps + through - count + i] = (span * span_steps + i) << WARPGROUP_BITS | wanting;
    steps += __shfl_sync(ALL_LANES, through, 31);
  }
  return steps;
}

static __global__ void __launch_bounds__(32 * WARPS)
    find_unions_kernel(const __grid_constant__ Unions u) {
  const int64_t number = (int64_t)blockIdx.x * WARPS + threadIdx.x / 32;
  if (number >= u.end_tile) return;
  const UnionTile tile = find_union_tile(u, (unsigned)number);
  if (tile.tokens <= 0) return;
  int *votes = (int *)dynamic_shared() + threadIdx.x / 32 * COUNTERS;
  const int64_t index = token_index(&u.p, tile.batch, tile.head, tile.first_token);
  const int words = slot_words(&u.p);
  for (int i = lane_index(); u.stragglers && i < tile.tokens * words; i += 32)
    u.stragglers[index * words + i] = 0;

  const int span_steps = max((int)u.p.block >> u.step_keys_log2, 1);
  const int span_keys_log2 = u.step_keys_log2 + __ffs(span_steps) - 1;
  const int visible = visible_kv_tiles(u, tile), spans = (visible + span_steps - 1) / span_steps;
  int steps = 0, work = 0;
  for (int first = 0, end; first < spans; first = end) {
    end = min(first + COUNTERS / u.warpgroups, spans);
    const auto for_votes = [&](auto visit) {
      __syncwarp();
      for_choices(u.p, tile, (int)u.p.block, lane_index(), 32, [&](int token, int slot, int key) {
        const int span = key >> span_keys_log2;
        if (span >= first && span < end)
          visit(token, slot, &votes[(span - first) * u.warpgroups + token / u.tokens]);
      });
      __syncwarp();
    };
    for (int i = lane_index(); i < (end - first) * u.warpgroups; i += 32) votes[i] = 0;
    for_votes([](int, int, int *count) { atomicAdd(count, 1); });
    steps = append_steps(u, votes, first, end, span_steps, visible, u.lists + index * u.token_steps,
                         steps, &work);
    if (!u.stragglers) {
      __syncwarp();
      continue;
    }
    for_votes([&](int token, int slot, const int *count) {
      if (*count < u.quorum)
        atomicOr(&u.stragglers[(index + token) * words + slot / 32], 1U << slot % 32);
    });
  }
  work = __shfl_sync(ALL_LANES, warp_inclusive_sum(work), 31);
  if (u.most_work > 0 && tile.keys > u.short_keys && work > u.most_work) steps = LEFT_OUT;
  for (int token = lane_index(); token < tile.tokens; token += 32) u.steps[index + token] = steps;
}

Status find_unions(Unions *u, const Call *call) {
  const int64_t tokens = u->places, words = u->quorum > 1 ? slot_words(&u->p) : 0;
  TRY(scratch(call, 4 * tokens * (1 + u->token_steps + words), (void **)&u->steps));
  u->lists = (uint32_t *)u->steps + tokens;
  u->stragglers = words ? u->lists + tokens * u->token_steps : nullptr;
  const Grid grid = {ceil_div(u->end_tile, WARPS), 32 * WARPS, 4 * WARPS * COUNTERS};
  return launch<find_unions_kernel>(call, grid, *u);
}

}  // namespace nsa
