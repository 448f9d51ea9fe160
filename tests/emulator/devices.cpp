// The GPUs that can be emulated, in the order of GPUS in __init__.py.
#include "machine.h"

namespace emulator {

constexpr int KIB = 1024, RESERVED_SHARED_BYTES = KIB;

const Gpu &gpu(int device) {
  static const Gpu gpus[] = {
      {9, 0, 132, 227 * KIB, 228 * KIB, 32, 2048},  // H100 SXM
      {8, 0, 108, 163 * KIB, 164 * KIB, 32, 2048},  // A100
      {8, 6, 82, 99 * KIB, 100 * KIB, 16, 1536},    // RTX 3090
      // With few multiprocessors, small problems give each block several tiles.
      {9, 0, 4, 227 * KIB, 228 * KIB, 32, 2048},
      {8, 6, 4, 99 * KIB, 100 * KIB, 16, 1536},
  };
  return gpus[device];
}

int resident_clusters(int device, Grid grid) {
  const Gpu &g = gpu(device);
  if (grid.shared_bytes > g.block_shared_bytes) return 0;
  const int64_t by_memory = g.shared_bytes / (grid.shared_bytes + RESERVED_SHARED_BYTES);
  const int64_t blocks =
      min64(min64(g.resident_blocks, g.resident_threads / grid.threads), by_memory);
  // The devices that are cut down would hold no cluster of 8, so each gets room for two.
  return (int)(grid.cluster > 1 ? max64(blocks * g.multiprocessors / grid.cluster, 2)
                                : blocks * g.multiprocessors);
}

}  // namespace emulator
