// Which taps of each token count, as a bit mask: bit k for tap k, and no bits for a token that is
// padding or out of range. Sequence boundaries, seq_idx and widths below a kernel's own all become
// predicates on its multiply-adds, and cost nothing more.
// A warp works out 32 consecutive tokens at a time, one for each lane.
#pragma once

#include "conv/kernels.cuh"

namespace conv {

struct TapScanner {
  int64_t next;     // no offset before this one lies ahead
  int64_t end;      // the first token that belongs to no sequence
  uint32_t starts;  // which of the previous 32 tokens begin a sequence
};

DEVICE int64_t offset_or_infinity(const ConvInputs *in, int64_t n) {
  const Tensor *offsets = &in->cu_seqlens;
  return n < offsets->shape[0] ? sequence_start(offsets, n, in->x.shape[1]) : INT64_MAX;
}

// Searches 32 ways at a time, and leaves the last round to the scan.
DEVICE TapScanner open_scanner(const ConvInputs *in, int64_t first) {
  TapScanner scanner = {0, in->x.shape[1], 0};
  if (!given(&in->cu_seqlens)) return scanner;
  scanner.end = offset_or_infinity(in, sequence_count(&in->cu_seqlens));
  for (uint64_t span = in->cu_seqlens.shape[0]; span > 32;) {
    span = (span + 31) / 32;
    const bool behind = offset_or_infinity(in, scanner.next + lane_index() * span) < first;
    scanner.next += max(__popc(__ballot_sync(ALL_LANES, behind)) - 1, 0) * span;
  }
  return scanner;
}

DEVICE uint32_t scan_starts(const ConvInputs *in, TapScanner *scanner, int64_t first) {
  uint32_t starts = 0;
  for (int passed = 32; passed == 32; scanner->next += passed) {
    const int64_t offset = offset_or_infinity(in, scanner->next + lane_index());
    const bool reached = offset < first + 32;
    starts |= __reduce_or_sync(ALL_LANES, reached && offset >= first ? 1U << (offset - first) : 0);
    passed = __popc(__ballot_sync(ALL_LANES, reached));
  }
  return starts;
}

DEVICE uint32_t all_taps(const ConvInputs *in) { return (1U << (int)in->weight.shape[1]) - 1; }

template <int W>
DEVICE uint32_t taps_by_id(const ConvInputs *in, int64_t batch, int64_t t) {
  int64_t ids[W];
#pragma unroll
  for (int k = 0; k < W; k++) ids[k] = t >= k ? id_at(in, batch, t - k) : -1;
  uint32_t taps = 0;
#pragma unroll
  for (int k = 0; k < W; k++) taps |= (ids[k] == ids[0]) << k;
  return ids[0] < 0 ? 0 : taps;
}

// The mask of token first + lane. Successive calls take successive groups of 32. Taps that reach
// back before the first group may be set wrongly.
template <int W>
DEVICE uint32_t scan_taps(const ConvInputs *in, TapScanner *scanner, int64_t batch, int64_t first) {
  const uint32_t starts = given(&in->cu_seqlens) ? scan_starts(in, scanner, first) : 0;
  // The top bit is this lane's token, and lower bits are earlier ones.
  const uint32_t recent = ((uint64_t)starts << 32 | scanner->starts) >> (lane_index() + 1);
  scanner->starts = starts;
  const int64_t t = first + lane_index();
  if (t < 0 || t >= scanner->end) return 0;
  if (given(&in->seq_idx)) return taps_by_id<W>(in, batch, t) & all_taps(in);
  const int reach = min(__clz(recent), (int)min64(t, W));
  return ((2U << reach) - 1) & all_taps(in);
}

// Whether a token reads its sequence's initial state.
DEVICE bool reads_state(const ConvInputs *in, uint32_t taps) {
  return given(&in->initial_state) && taps != 0 && taps != all_taps(in);
}

}  // namespace conv
