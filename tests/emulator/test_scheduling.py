"""The emulator's own scheduler and device limits."""

import ctypes
from pathlib import Path

import pytest

from tests import emulator
from tools import extension

pytestmark = pytest.mark.parametrize("path", ["sm80"], indirect=True)


@pytest.fixture(scope="module")
def library(request, tmp_path_factory):
    if not request.config.getoption("--emulate"):
        pytest.skip("needs --emulate")
    built = [Path("csrc/core/status.c"), *extension.sources("tests/emulator/*.cpp")]
    objects = [str(emulator.FOLDER / f"{source}.o") for source in built]
    folder = tmp_path_factory.mktemp("scheduling")
    commands = {Path("tests/emulator/scheduling.cu"): emulator.compiler()}
    extension.build_module(commands, objects + emulator.LIBRARIES, folder, folder / "out/test.so")
    return ctypes.CDLL(str(folder / "out/test.so"))


@pytest.fixture
def schedule(library, path):
    def run(gpu, blocks, shared_kib=0, chain=False):
        """The blocks that the kernel notes, or None if the launch fails."""
        out = (ctypes.c_int * 64)(*[-1] * 64)
        failed = library.schedule(chain, emulator.GPUS.index(gpu), blocks, shared_kib * 1024, out)
        return None if failed else list(out)

    return run


def test_blocks_share_a_queue_in_changing_orders(schedule):
    first, second = schedule("H100", 4), schedule("H100", 4)
    assert set(first) == set(second) == {0, 1, 2, 3} and first != second


@pytest.mark.parametrize(("gpu", "kib"), [("H100", 227), ("A100", 163), ("RTX 3090", 99)])
def test_shared_memory_of_a_block(schedule, gpu, kib):
    assert schedule(gpu, 1, kib) == [0] * 64 and schedule(gpu, 1, kib + 1) is None


def test_blocks_may_wait_for_each_other_only_if_all_are_resident(schedule):
    assert schedule("small H100", 64, chain=True) == list(range(64))
    assert schedule("small H100", 64, shared_kib=200, chain=True) is None
