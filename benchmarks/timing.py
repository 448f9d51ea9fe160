"""How one call's time and memory are measured."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

# Below this, a forward+backward mostly measures the CPU time of torch's autograd engine.
REPLAY_BELOW_MS = 2.0
FLUSH_BYTES = 256 << 20
FEWEST_RUNS, MOST_RUNS = 3, 200

Call = Callable[[], object]


@dataclass(frozen=True)
class Timing:
    ms: float
    peak_mib: float | None = None
    replayed: bool = False


def runs_within(budget_ms: float, run_ms: float) -> int:
    return max(FEWEST_RUNS, min(MOST_RUNS, int(budget_ms / max(run_ms, 1e-3))))


class CpuTimer:
    def __init__(self, budget_ms: float) -> None:
        self.budget_ms = budget_ms

    def measure(self, call: Call, *, replay: bool) -> Timing:
        runs = runs_within(self.budget_ms, self._once(call))
        return Timing(statistics.median(self._once(call) for _ in range(runs)))

    @staticmethod
    def _once(call: Call) -> float:
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) * 1e3


class CudaTimer:
    """Medians of CUDA events, with L2 overwritten before each run."""

    def __init__(self, budget_ms: float) -> None:
        self.budget_ms = budget_ms
        self.flush = torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")

    def measure(self, call: Call, *, replay: bool) -> Timing:
        """`call` must have run once already, so that it has compiled and tuned itself."""
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        (first_ms,) = self._times(call, 1)
        peak_mib = (torch.cuda.max_memory_allocated() - before) / 2**20
        ms = self._median(call, first_ms)
        if replay and ms < REPLAY_BELOW_MS and (graph := capture(call)):
            return Timing(self._median(graph.replay, ms), peak_mib, replayed=True)
        return Timing(ms, peak_mib)

    def _median(self, call: Call, estimate_ms: float) -> float:
        flush_ms = 0.1
        runs = runs_within(self.budget_ms, estimate_ms + flush_ms)
        return statistics.median(self._times(call, runs))

    def _times(self, call: Call, runs: int) -> list[float]:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(runs)]
        for start, end in events:
            self.flush.zero_()
            start.record()
            call()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in events]


def capture(call: Call) -> torch.cuda.CUDAGraph | None:
    """`call` as a graph on the current stream, or None if it waits for the device."""
    # A capture that fails leaves torch's allocator and generator unusable, so this asks first.
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError:
        return None
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        call()
    finally:
        graph.capture_end()
    return graph
