import os

import pytest
import torch

import thinops
from tests.processes import run_python
from thinops import __main__ as command_line
from thinops.compat._script import with_old_results

TIMER = """
def do_bench(fn, warmup=25, rep=100, grad_to_none=None, quantiles=None, return_mode="mean"):
    return [10 * q for q in quantiles] if quantiles else return_mode
"""
SCRIPT = """
import sys
import torch, triton, neighbour
from fla.utils import device

assert __name__ == "__main__" and not torch.cuda.is_initialized()
print(sys.argv[1:], hasattr(triton, "ops"))
print(triton.testing.do_bench(None), neighbour.time())
sys.exit(3)
"""


@pytest.fixture
def script(tmp_path):
    """Beside a `triton` whose timer needs no GPU."""
    (tmp_path / "triton").mkdir()
    (tmp_path / "triton/__init__.py").write_text("from triton import testing")
    (tmp_path / "triton/testing.py").write_text(TIMER)
    (tmp_path / "neighbour.py").write_text(
        "from triton.testing import do_bench\ndef time(): return do_bench(None)"
    )
    (tmp_path / "script.py").write_text(SCRIPT)
    return tmp_path / "script.py"


@pytest.mark.slow
def test_run(script):
    done = run_python("-m", "thinops", "run", os.path.relpath(script), "--real", "x", status=3)
    assert done.stdout == "['--real', 'x'] True\n(5.0, 2.0, 8.0) mean\n"
    assert "flash_attn_func" in done.stderr


@pytest.mark.slow
def test_run_leaves_a_package_real(script):
    done = run_python("-m", "thinops", "run", "--real", "triton", script, status=3)
    assert done.stdout == "[] False\nmean mean\n"
    assert "triton: left real" in done.stderr


@pytest.mark.parametrize(
    ("args", "options", "expected"),
    [
        ((), {"warmup": 1, "fast_flush": True}, (5, 2, 8)),
        ((), {"percentiles": [0.1, 0.9]}, (1, 9)),
        ((), {"percentiles": None}, "mean"),
        ((), {"quantiles": [0.1, 0.9]}, [1, 9]),
        ((), {"quantiles": None}, "mean"),
        ((), {"return_mode": "min"}, "min"),
        ((1, 1, None, [0.1, 0.9]), {}, [1, 9]),
    ],
)
def test_old_do_bench(args, options, expected):
    timer = {}
    exec(TIMER, timer)
    here = test_old_do_bench.__code__.co_filename
    assert with_old_results(timer["do_bench"], here)(None, *args, **options) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "missing.py"], "no file missing.py"),
        (["run", "--real", "numpy", __file__], "invalid choice"),
        (["run"], "required: script\n"),
    ],
)
def test_bad_command(arguments, message, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["thinops", *arguments])
    with pytest.raises(SystemExit, match="2"):
        command_line.main()
    assert message in capsys.readouterr().err


def test_info(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["thinops", "info"])
    command_line.main()
    text = capsys.readouterr().out
    assert thinops.__version__ in text and torch.__version__ in text
    assert ("cuda:0" in text) == torch.cuda.is_available()


def test_info_names_the_fix_for_a_build_without_nvcc(monkeypatch):
    monkeypatch.setattr(command_line.C, "build_info", lambda: ("", ""))
    assert "put nvcc on PATH" in dict(command_line.information())["CUDA kernels"]


@pytest.mark.parametrize(
    ("built", "capability", "usable"),
    [
        ("sm_90a", (8, 0), False), ("sm_90a", (10, 0), False), ("sm_90a", (9, 0), True),
        ("sm_90a+PTX", (12, 0), True), ("sm_80", (8, 9), True), ("sm_86+PTX", (8, 0), False),
        ("sm_80", (9, 0), False), ("sm_100a", (10, 3), False), ("sm_100f", (10, 3), True),
    ],
)  # fmt: skip
def test_info_says_whether_the_build_runs_on_a_gpu(monkeypatch, built, capability, usable):
    monkeypatch.setattr(command_line.C, "build_info", lambda: (built, "13.0"))
    monkeypatch.setattr(command_line.C, "cuda_path", lambda _: "sm80")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A GPU")
    assert ("unusable" not in command_line.describe_gpu(0)) == usable
