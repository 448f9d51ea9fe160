"""How one call's time and memory are measured."""

import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

# Below this, the host's time to launch a call, and autograd's above all, shows in its figure.
REPLAY_BELOW_MS, RECHECK_BELOW_MS = 5.0, 50.0
FLUSH_BYTES, FLUSH_MS = 256 << 20, 0.1
TURNS, MOST_RUNS = 3, 200

Call = Callable[[], object]


@dataclass(frozen=True)
class Timing:
    ms: float
    peak_mib: float | None = None
    replayed: bool = False


@dataclass
class Trial:
    """A call that is ready to be timed, and its times so far."""

    call: Call
    estimate_ms: float
    peak_mib: float | None = None
    replayed: bool = False
    times: list[float] = field(default_factory=list)

    def runs_per_turn(self, budget_ms: float) -> int:
        return max(1, min(MOST_RUNS, int(budget_ms / max(self.estimate_ms, 1e-3))) // TURNS)

    def timing(self) -> Timing:
        return Timing(statistics.median(self.times), self.peak_mib, self.replayed)


class CpuTimer:
    def prepare(self, call: Call, *, replay: bool) -> Trial:
        return Trial(call, self._once(call))

    def times(self, call: Call, runs: int) -> list[float]:
        return [self._once(call) for _ in range(runs)]

    @staticmethod
    def _once(call: Call) -> float:
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) * 1e3


class CudaTimer:
    """Times by CUDA events, with L2 overwritten before each run."""

    def __init__(self) -> None:
        self.flush = torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")

    def prepare(self, call: Call, *, replay: bool) -> Trial:
        """`call` must have run once already, so that it has compiled and tuned itself."""
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        ms = min(self.times(call, 1))
        peak_mib = (torch.cuda.max_memory_allocated() - before) / 2**20
        if replay and ms < RECHECK_BELOW_MS:  # that run may have waited for the allocator
            ms = min(self.times(call, 2))
        if replay and ms < REPLAY_BELOW_MS and (graph := capture(call)):
            ms = min(self.times(graph.replay, 2))
            return Trial(graph.replay, ms + FLUSH_MS, peak_mib, replayed=True)
        return Trial(call, ms + FLUSH_MS, peak_mib)

    def times(self, call: Call, runs: int) -> list[float]:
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
    warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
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
