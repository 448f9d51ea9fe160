"""The harness reports what happened, and every family's benchmark passes its own checks."""

import csv
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from benchmarks import __main__ as command_line
from benchmarks.harness import Bench, Ceiling, relative_error, with_backward
from benchmarks.report import OURS, Row
from benchmarks.timing import Timing


@pytest.fixture
def run_toy(tmp_path, monkeypatch):
    """Runs `body(bench, x)` as a family's only section. Gives the exit status and the CSV."""

    def run(body, *arguments, device="cpu"):
        def family(bench):
            for case in bench.cases("double", gpu=[{"N": 2**20}], cpu=[{"N": 8}, {"N": 16}]):
                body(bench, torch.randn(case["N"], device=bench.device, requires_grad=True))

        monkeypatch.setitem(sys.modules, "benchmarks.toy", SimpleNamespace(run=family))
        monkeypatch.setattr(command_line, "families", lambda: ["toy"])
        common = ["--budget", "1", "--device", device, "--save", str(tmp_path)]
        status = command_line.main([*common, *arguments])
        path = tmp_path / "toy.csv"
        return status, list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []

    return run


def out_of_memory():
    raise torch.OutOfMemoryError


def doubling(bench, x):
    peers = {"add": lambda: x + x, "broken": lambda: 1 / 0, "big": out_of_memory, "absent": None}
    bench.compare(
        "forward",
        lambda: 2 * x,
        check=lambda y: relative_error(y, x + x),
        peers=peers,
        ceiling=Ceiling("copy", x.clone),
    )


def test_failing_peers_are_reported_and_not_fatal(run_toy):
    status, lines = run_toy(doubling, "--only", "double N=16")
    assert status == 0 and {line["case"] for line in lines} == {"N=16"}
    assert {line["contender"]: (bool(line["ms"]), line["failure"]) for line in lines} == {
        OURS: (True, ""),
        "add": (True, ""),
        "broken": (False, "ZeroDivisionError: division by zero"),
        "big": (False, "out of memory"),
    }


@pytest.mark.parametrize("factor", [3, float("nan")])
def test_wrong_result_is_not_timed(run_toy, factor):
    def body(bench, x):
        bench.compare("forward", lambda: (x, factor * x), check=lambda y: relative_error(y, (x, x)))

    status, lines = run_toy(body)
    assert status == 1 and len(lines) == 2
    assert all("wrong result" in line["failure"] and not line.get("ms") for line in lines)


def test_contenders_take_turns():
    calls = []
    ours, peer, ceiling = (partial(calls.append, name) for name in "opc")
    options = {"peers": {"peer": peer}, "ceiling": Ceiling("copy", ceiling)}
    row = Bench("cpu", budget_ms=0).compare("forward", ours, check=lambda _: 0, **options)
    assert "".join(calls).endswith("opc" * 3)
    assert list(row.timings) == [OURS, "peer"] and row.ceiling_ms is not None


def test_a_case_that_cannot_be_set_up_costs_no_other():
    bench = Bench("cpu", budget_ms=0)

    def body(bench, case):
        doubling(bench, torch.ones(8 // case["N"]))

    bench.run_cases("double", body, gpu=[], cpu=[{"N": 0}, {"N": 1}])
    assert [(row.case, OURS in row.failures) for row in bench.rows] == [
        ("N=0", True),
        ("N=1", False),
    ]


def test_selection(run_toy):
    assert run_toy(doubling, "--passes", "backward") == (1, [])
    assert {line["contender"] for line in run_toy(doubling, "--peers", "none")[1]} == {OURS}


def test_plots(run_toy, tmp_path):
    pytest.importorskip("matplotlib")
    run_toy(doubling, "--plots")
    assert (tmp_path / "toy-double-forward.png").read_bytes().startswith(b"\x89PNG")


def test_ratios_are_speeds():
    timings = {OURS: Timing(2.0), "slow": Timing(9.0), "fast": Timing(3.0)}
    row = Row("", "", "", "", timings, ceiling_ms=1.0)
    assert (row.best_peer, row.speedup, row.of_ceiling) == ("fast", 1.5, 0.5)


@pytest.mark.gpu
def test_short_backward_is_replayed_unless_it_synchronises(run_toy, monkeypatch):
    monkeypatch.setattr("benchmarks.timing.REPLAY_BELOW_MS", float("inf"))  # the GPU may be busy

    def body(bench, x):
        dy = torch.ones_like(x)
        bench.compare(
            "forward+backward",
            with_backward(lambda: 2 * x, [x], dy),
            check=lambda results: relative_error(results, (x + x, dy + dy)),
            peers={"waits": with_backward(lambda: x * dy[0].item(), [x], dy)},
        )

    status, (ours, waits) = run_toy(body, device="cuda")
    assert (status, ours["replayed"], waits["replayed"]) == (0, "True", "False")
    assert float(ours["peak_mib"]) == 8


@pytest.mark.slow
@pytest.mark.parametrize("family", command_line.families())
def test_family(family):
    assert command_line.main([family, "--device", "cpu", "--budget", "0"]) == 0
