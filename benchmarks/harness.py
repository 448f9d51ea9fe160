"""Checks, times and compares calls. A family is a module of this package with a `run(bench)`:

    def run(bench: Bench) -> None:
        fla = bench.optional("fla.modules.convolution")  # None if absent or not asked for
        for case in bench.cases("packed", gpu=[{"T": 65536, "D": 4096}], cpu=[{"T": 64, "D": 32}]):
            x = torch.randn(1, case["T"], case["D"], device=bench.device, requires_grad=True)
            ...
            ours = lambda: thinops.causal_conv1d(x, w)[0]
            theirs = fla and (lambda: fla.causal_conv1d(x, w)[0])
            bench.compare(
                "forward",
                ours,
                check=lambda y: relative_error(y[:, :256], reference(x[:, :256], w)),
                peers={"fla": theirs},
                ceiling=Ceiling("copy", x.detach().clone),
            )
            bench.compare(
                "forward+backward",
                with_backward(ours, [x, w], dy),
                check=lambda results: relative_error(results, expected),  # (y, dx, dw)
                peers={"fla": with_backward(theirs, [x, w], dy)},
                ceiling=Ceiling("2.5 copies", x.detach().clone, times=2.5),
            )
        bench.summarise("packed", "forward")

A module whose name starts with an underscore is not a family.
Put a case's body in a function, so that its tensors are freed before the next case's are made.
Set a peer up inside its call (under functools.cache), so that a failure there is only reported.
"""

import contextlib
import gc
import importlib
import re
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from benchmarks.report import OURS, Row, describe
from benchmarks.timing import TURNS, Call, CpuTimer, CudaTimer

Case = Mapping[str, Any]
CEILING = "ceiling"


@dataclass(frozen=True)
class Ceiling:
    """The least time that the hardware allows: `times` runs of `call`."""

    name: str
    call: Call
    times: float = 1.0


@dataclass(frozen=True)
class ForwardBackward:
    forward: Callable[[], Tensor]
    inputs: Sequence[Tensor]
    grad: Tensor | None

    def __call__(self) -> tuple[Tensor, ...]:
        output = self.forward()
        return output.detach(), *torch.autograd.grad(output, self.inputs, self.grad)


def with_backward(
    forward: Callable[[], Tensor] | None, inputs: Sequence[Tensor], grad: Tensor | None = None
) -> ForwardBackward | None:
    """A call that returns (output, *gradients), timed by graph replay if it is short.

    An absent peer's None passes through.
    """
    return None if forward is None else ForwardBackward(forward, inputs, grad)


def relative_error(actual: Tensor | Sequence[Tensor], expected: Tensor | Sequence[Tensor]) -> float:
    """|actual - expected| / |expected| by norm; the worst of several tensors. NaN gives inf."""
    if not isinstance(actual, Tensor):
        return max(relative_error(*pair) for pair in zip(actual, expected, strict=True))
    assert isinstance(expected, Tensor)
    if actual.shape != expected.shape:
        raise ValueError(f"got shape {tuple(actual.shape)}, expected {tuple(expected.shape)}")
    exact = expected.detach().float()
    error = (actual.detach().float() - exact).norm() / exact.norm().clamp(min=1e-30)
    return float(error.nan_to_num(nan=float("inf"), posinf=float("inf")))


def describe_failure(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return "out of memory"
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


@contextlib.contextmanager
def _recording_failure(row: Row, contender: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        row.failures[contender] = describe_failure(error)


class Bench:
    """Runs the comparisons that the command line selects, and keeps their rows."""

    def __init__(
        self, device: str, *, budget_ms: float, only: str = "", passes: str = "", peers: str = ""
    ) -> None:
        self.device = torch.device(device)
        self.on_gpu = self.device.type == "cuda"
        self.rows: list[Row] = []
        self.family = ""
        self._only, self._passes, self._peers = only, passes, peers
        self._budget_ms = budget_ms
        self._timer = CudaTimer() if self.on_gpu else CpuTimer()
        self._section = self._case = ""

    def wants_peer(self, name: str) -> bool:
        return self._peers != "none" and bool(re.search(self._peers, name, re.IGNORECASE))

    def optional(self, module: str) -> ModuleType | None:
        """Another library's GPU kernels, or None if they cannot run here."""
        if not self.on_gpu or self._peers == "none":
            return None
        try:
            return importlib.import_module(module)
        except Exception as error:
            print(f"no {module}: {describe_failure(error)}", flush=True)
            return None

    def cases(self, section: str, *, gpu: Sequence[Case], cpu: Sequence[Case]) -> Iterator[Case]:
        """The selected cases for this device. Comparisons belong to the one last yielded."""
        named = {
            " ".join(f"{key}={value}" for key, value in case.items()).replace("torch.", ""): case
            for case in (gpu if self.on_gpu else cpu)
        }
        chosen = [n for n in named if re.search(self._only, f"{self.family} {section} {n}")]
        for number, name in enumerate(chosen, 1):
            print(f"[{self.family} {section} {number}/{len(chosen)}] {name}", flush=True)
            self._section, self._case = section, name
            torch.manual_seed(0)
            yield named[name]

    def run_cases(
        self,
        section: str,
        body: Callable[["Bench", Case], object],
        *,
        gpu: Sequence[Case],
        cpu: Sequence[Case],
    ) -> None:
        """Calls `body` for each selected case. One that raises is recorded, and the rest run."""
        for case in self.cases(section, gpu=gpu, cpu=cpu):
            row = Row(self.family, section, self._case, "set-up")
            with _recording_failure(row, OURS):
                body(self, case)
            if row.failures:
                print(f"  {row.label}: {describe(row)}", flush=True)
                self.rows.append(row)

    def compare(
        self,
        label: str,
        ours: Call | None,
        *,
        check: Callable[[Any], float],
        tolerance: float = 2e-2,
        peers: Mapping[str, Call | None] | None = None,
        ceiling: Ceiling | None = None,
        flops: float | None = None,
        moved_bytes: float | None = None,
        extra: Mapping[str, float] | None = None,
        replay: bool = False,
    ) -> Row | None:
        """Times the peers, in turns with `ours` if the error `check(ours())` is within `tolerance`.

        With `replay`, every short call is timed as a graph, as a short `with_backward` always is.
        `flops` and `moved_bytes` add rates to the `extra` columns, which are read after the check,
        so that it can fill them. Returns None if the pass is not selected.
        """
        assert ours is not None
        if not re.search(self._passes, label):
            return None
        print(f"  {label}: ", end="", flush=True)
        row = Row(self.family, self._section, self._case, label)
        with _recording_failure(row, OURS):
            row.error = float(check(ours()))
            if not row.error <= tolerance:
                raise ArithmeticError(f"wrong result, error above {tolerance:g}")
        calls = {} if row.failures else {OURS: ours}
        calls |= {name: f for name, f in (peers or {}).items() if f and self.wants_peer(name)}
        self._take_turns(row, calls | ({CEILING: ceiling.call} if ceiling else {}), replay)
        if ceiling and (timing := row.timings.pop(CEILING, None)):
            row.ceiling_name, row.ceiling_ms = ceiling.name, timing.ms * ceiling.times
        if row.ms and flops:
            row.extra["TFLOP/s"] = flops / row.ms / 1e9
        if row.ms and moved_bytes:
            row.extra["TB/s"] = moved_bytes / row.ms / 1e9
        row.extra |= extra or {}
        print(describe(row), flush=True)
        self.rows.append(row)
        return row

    def time(self, call: Call) -> float:
        """The median milliseconds of a call that is not a contender."""
        call()
        trial = self._timer.prepare(call, replay=isinstance(call, ForwardBackward))
        runs = TURNS * trial.runs_per_turn(self._budget_ms)
        return statistics.median(self._timer.times(trial.call, runs))

    def summarise(self, section: str, label: str) -> None:
        """Prints the geometric mean and the range of a section's speed-ups over the best peer."""
        key = (self.family, section, label)
        ratios = [
            r.speedup for r in self.rows if (r.family, r.section, r.label) == key and r.speedup
        ]
        if ratios:
            self.note(
                f"{section}, {label}: {statistics.geometric_mean(ratios):.2f}x the best peer "
                f"(geometric mean of {len(ratios)}, {min(ratios):.2f}x to {max(ratios):.2f}x)"
            )

    def list_worst_first(self, section: str) -> None:
        rows = [r for r in self.rows if (r.family, r.section) == (self.family, section)]
        timed = [(r.speedup, r.best_peer, r.ms, r.label, r.case) for r in rows if r.speedup]
        for speedup, peer, ms, label, case in sorted(timed):
            self.note(f"{section}: {speedup:.2f}x {peer}, {ms:.3g} ms, {label}, {case}")

    def note(self, text: str) -> None:
        print(f"== {self.family} {text}", flush=True)

    def _take_turns(self, row: Row, calls: Mapping[str, Call], replay: bool) -> None:
        """Turns give each call its share of the card's changing clock. One that fails drops out."""
        trials = {}
        for name, call in calls.items():
            with _recording_failure(row, name):
                call()
                as_graph = replay or isinstance(call, ForwardBackward)
                trials[name] = self._timer.prepare(call, replay=as_graph)
            if name in row.failures:
                gc.collect()  # its traceback holds its tensors, which the others may need
        for _, (name, trial) in product(range(TURNS), trials.items()):
            with _recording_failure(row, name):
                trial.times += self._timer.times(trial.call, trial.runs_per_turn(self._budget_ms))
        row.timings |= {name: t.timing() for name, t in trials.items() if name not in row.failures}
