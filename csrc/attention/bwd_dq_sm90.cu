// The tile shapes of bwd_two_pass_sm90.cuh for dq.
#include "attention/bwd_two_pass_sm90.cuh"

namespace attention {

Status bwd_dq_sm90(const Params &p, const Call *call) {
  constexpr Pass PASS = BWD_DQ;
  const int64_t width = widest_head(p);
  const bool short_tiles = wants_short_tiles(p, PASS);
  // K, V, rows, columns, resident stages, stages, blocks, staging
  if (width <= 16) return launch_pass<PASS, 16, 16, 64, 64, 4, 4, 3, 2048>(p, call);
  if (width <= 32) return launch_pass<PASS, 32, 32, 64, 64, 2, 4, 3, 2048>(p, call);
  if (width <= 64 && short_tiles) return launch_pass<PASS, 64, 64, 64, 64, 2, 4, 2, 2048>(p, call);
  if (width <= 64) return launch_pass<PASS, 64, 64, 192, 64, 2, 4, 1, 2048>(p, call);
  if (width <= 128 && short_tiles)
    return launch_pass<PASS, 128, 128, 64, 64, 1, 2, 2, 2048>(p, call);
  if (width <= 128 && has_long_rows(p))
    return launch_pass<PASS, 128, 128, 192, 64, 1, 3, 1, 2048>(p, call);
  if (width <= 128) return launch_pass<PASS, 128, 128, 128, 64, 2, 3, 1, 0>(p, call);
  if (width <= 160) return launch_pass<PASS, 160, 160, 128, 64, 1, 3, 1, 2048>(p, call);
  if (width <= 192 && p.a.v.shape[3] <= 128)
    return launch_pass<PASS, 192, 128, 128, 64, 1, 3, 1, 2048>(p, call);
  return launch_pass<PASS, 256, 256, 128, 48, 1, 2, 1, 0>(p, call);
}

}  // namespace attention
