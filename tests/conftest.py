"""Runs one test body on every path.

A test that takes `device` runs on the cpu, sm80 and sm90 paths. The last two need a GPU, or
--emulate, which runs the CUDA kernels on CPU tensors (see emulator/README.md).
"""

import collections
import os
import random
import re

import hypothesis
import pytest
import torch

from tests import emulator

hypothesis.settings.register_profile(
    "thinops",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("thinops")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail where there is no GPU")
    parser.addoption("--emulate", action="store_true", help="run CUDA kernels in the emulator")
    parser.addoption("--fuzz-seconds", type=float, default=4, help="for test_model_like.py")
    parser.addoption("--fuzz-seed", type=int, default=0, help="the first seed that it draws from")
    parser.addoption("--one-in", type=int, default=1, help="run this share of each test's cases")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Every test keeps a case on each of its paths."""
    cases = collections.defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0], "sm80" in item.name, "sm90" in item.name].append(item)
    kept = set()
    for group in cases.values():
        count = -(-len(group) // config.getoption("--one-in"))
        kept.update(random.Random(0).sample(group, count))
    items[:] = [item for item in items if item in kept]


def pytest_configure(config):
    if config.getoption("--emulate"):
        emulator.load(rebuild="PYTEST_XDIST_WORKER" not in os.environ)
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(2)


def need_gpu(config):
    if torch.cuda.is_available() and not config.getoption("--emulate"):
        return
    if config.getoption("--require-gpu"):
        pytest.fail("no CUDA device")
    pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def _prepare(request):
    if request.node.get_closest_marker("gpu"):
        need_gpu(request.config)
    torch.manual_seed(0)
    yield
    if torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()  # other workers share the GPU


@pytest.fixture(params=["cpu", "sm80", "sm90"])
def path(request):
    """The name of the path under test, which is forced for the test's duration."""
    from thinops._extension import C

    name = request.param
    C.configure(None, False)
    if name != "cpu" and request.config.getoption("--emulate"):
        if request.node.get_closest_marker("large"):
            pytest.skip("too big for the emulator")
        emulator.use_gpu(emulator.DEFAULT_GPUS[name])
    elif name != "cpu":
        need_gpu(request.config)
        if name == "sm90" and C.cuda_path(0) != name:
            pytest.skip("no Hopper GPU")
    C.configure(None if name == "cpu" else name, False)
    yield name
    C.configure(None, False)


@pytest.fixture
def device(path, request):
    return torch.device("cpu" if path == "cpu" or request.config.getoption("--emulate") else "cuda")


@pytest.fixture(params=[torch.float16, torch.bfloat16, torch.float32], ids=["fp16", "bf16", "fp32"])
def dtype(request):
    return request.param


@pytest.fixture
def one_multiprocessor():
    """Work and scratch memory are sized as for so small a device."""
    from thinops._extension import C

    C.limit_multiprocessors(1)
    yield
    C.limit_multiprocessors(0)


@pytest.fixture(params=[163, 99])
def kib(request, path):
    """The shared memory of an A100, or of an RTX 3090, for a test on the sm80 path."""
    from thinops._extension import C

    if request.config.getoption("--emulate"):
        emulator.use_gpu("A100" if request.param == 163 else "RTX 3090")
    elif torch.cuda.get_device_properties(0).shared_memory_per_block_optin < request.param * 1024:
        pytest.skip("the GPU has less shared memory")
    C.limit_shared_memory(request.param * 1024)
    yield request.param
    C.limit_shared_memory(0)


@pytest.fixture
def value_checks(path):
    """THINOPS_CHECK=1 for the test's duration."""
    from thinops._extension import C

    C.configure(None if path == "cpu" else path, True)


@pytest.fixture
def uses(request):
    """Forces the module's SPECIALIST on. Gives a function that counts the calls that it serves."""
    from thinops._extension import C

    name = request.module.SPECIALIST
    before = C.specialist_uses(name)
    C.force_specialist(name, True)
    yield lambda: C.specialist_uses(name) - before
    C.force_specialist(name, None)


class Launches(list):
    """Names such as "attention/fwd_sm90.cu: forward<Bf16, 64>". `in` looks for a part of one."""

    def __init__(self, logged):
        super().__init__(
            f"{file.removeprefix('csrc/')}: {re.search('kernel = &?([^;]*)', signature)[1]}"
            for file, signature, *_ in logged
        )
        self.blocks = [(threads, shared_bytes) for *_, threads, shared_bytes in logged]

    def __contains__(self, part):
        return any(part in name for name in self)

    def under_eight_warps(self, kib):
        """Those that `kib` of shared memory keep from having eight warps on a multiprocessor.

        The system takes 1 KiB for each block. Registers always allow eight warps.
        """
        return [
            name
            for name, (threads, shared_bytes) in zip(self, self.blocks, strict=True)
            if (kib + 1) * 1024 // (shared_bytes + 1024) * threads < 8 * 32
        ]


@pytest.fixture
def launches():
    """Gives a function that lists the CUDA kernels launched since its last call."""
    from thinops._extension import C

    def take():
        logged = C.logged_launches()
        C.log_launches(True)
        return Launches(logged)

    C.log_launches(True)
    yield take
    C.log_launches(False)


@pytest.fixture
def deterministic():
    """torch's deterministic mode, which also fills new tensors with NaN."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
