"""What the binding accepts and refuses, through an entry point of the tests' own."""

import os
import subprocess
import sys
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests.accuracy import STRIDINGS, restride
from thinops._extension import C
from tools import extension, toolchain

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested tensors|quantize)")


def test_dlpack_declarations_match_torchs():
    include = os.path.join(os.path.dirname(torch.__file__), "include")
    command = toolchain.c_command(["-isystem", include, "-fsyntax-only"])
    subprocess.run([*command, "tests/core/dlpack_layout.c"], cwd=extension.ROOT, check=True)


@pytest.mark.parametrize("striding", STRIDINGS)
def test_strides(map_into, striding):
    x = torch.randn(5, 7)
    y = map_into(restride(x, striding), restride(torch.zeros(5, 7), striding), scale=2)
    assert torch.equal(y, 2 * x)


def inference_tensor():
    with torch.inference_mode():
        return torch.randn(2, 3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.Parameter(torch.randn(2, 3)),
        inference_tensor,
        lambda: torch.randn(1, 1).expand(2, 3),
        lambda: torch.randn(3).as_strided((1, 3), (77, 1)),
        lambda: torch.empty(0, 3),
        lambda: torch.empty(3, 0),
    ],
)
def test_unusual_tensors(map_into, make):
    x = make()
    assert torch.equal(map_into(x, torch.empty(x.shape)), x)


def freed():
    x = torch.ones(2, 3)
    x.untyped_storage().resize_(0)
    return x


def misaligned():
    return torch.frombuffer(bytearray(32), dtype=torch.float32, count=6, offset=1).view(2, 3)


REFUSED = {
    "none": (lambda: None, TypeError, "x must be a tensor, got .*NoneType"),
    "numpy": (lambda: torch.ones(2, 3).numpy(), TypeError, "x must be a tensor, got .*ndarray"),
    "sparse": (lambda: torch.ones(2, 3).to_sparse(), TypeError, "x must be a dense"),
    "nested": (lambda: torch.nested.nested_tensor([torch.ones(3)]), TypeError, "x must be a dense"),
    "meta": (lambda: torch.ones(2, 3, device="meta"), TypeError, "x must be a dense"),
    "fake": (lambda: FakeTensorMode().from_tensor(torch.ones(2, 3)), TypeError, "x must"),
    "freed": (freed, TypeError, "x must own memory"),
    "float64": (lambda: torch.ones(2, 3).double(), TypeError, "x has dtype torch.float64"),
    "complex": (lambda: torch.ones(2, 3).cfloat(), TypeError, "x has dtype torch.complex64"),
    "fp8": (lambda: torch.ones(2, 3).to(torch.float8_e5m2), TypeError, "x has dtype torch.float8"),
    "integer": (lambda: torch.ones(2, 3).int(), TypeError, "x must .*float32.* got int32"),
    "rank": (lambda: torch.ones(6), ValueError, r"x must have shape \[N, D\].* got \(6"),
    "five axes": (lambda: torch.ones(1, 1, 1, 2, 3), ValueError, "x must have at most 4"),
    "size": (lambda: torch.ones(2, 4), ValueError, r"y must have shape .*\(2, 4\), got \(2, 3\)"),
    "negated": (lambda: torch.ones(2, 3).cfloat().conj().imag, ValueError, "x is a lazily"),
    "misaligned": (misaligned, ValueError, "x must be aligned"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_refused_tensor_leaves_the_next_call_working(map_into, kind):
    make, error, message = REFUSED[kind]
    y = torch.zeros(2, 3)
    with pytest.raises(error, match=message):
        map_into(make(), y)
    assert not y.any()
    assert map_into(torch.ones(2, 3), y).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"scale": "1"}, TypeError, "scale must be a number, got '1'"),
        ({"scratch_bytes": 1.5}, TypeError, "scratch_bytes must be a 64-bit integer"),
        ({"scratch_bytes": 2**63}, TypeError, "scratch_bytes must be a 64-bit integer"),
        ({"scratch_bytes": 2**60}, RuntimeError, "allocate"),
        ({"exponentiate": torch.ones(2)}, TypeError, "exponentiate must be a bool"),
        ({"offsets": torch.tensor([0.0, 2.0])}, TypeError, "offsets must .*int32"),
        ({"offsets": torch.tensor([], dtype=torch.int64)}, ValueError, "offsets"),
        ({"offsets": torch.tensor([1, 2])}, ValueError, "offsets"),
        ({"offsets": torch.tensor([0, 2, 1])}, ValueError, "offsets"),
        ({"offsets": torch.tensor([0, 3])}, ValueError, "offsets"),
    ],
)
def test_refused_options(map_into, options, error, message):
    x = torch.ones(2, 3)
    with pytest.raises(error, match=message):
        map_into(x, x, **options)
    assert (
        map_into(x, x, offsets=torch.tensor([0, 0, 1, 1]), scratch_bytes=100, scale=3).eq(3).all()
    )


def test_output_that_overlaps_itself(map_into):
    with pytest.raises(ValueError, match=r"^y "):
        map_into(torch.ones(2, 3), torch.ones(1, 3).expand(2, 3))


Options = namedtuple("Options", "exponentiate scale scratch_bytes")


def test_arguments_go_by_name_in_any_order(probe):
    x, y = torch.ones(2, 3), torch.zeros(2, 3)
    probe.map(Options(False, 2, 0), y=y, x=x)
    assert y.eq(2).all()
    not_interned = "".join(["sca", "le"])
    probe.map(**{not_interned: 3}, exponentiate=False, scratch_bytes=0, offsets=None, x=x, y=y)
    assert y.eq(3).all()


@pytest.mark.parametrize(
    ("groups", "keywords", "message"),
    [
        ([], {}, "map needs the argument 'scratch_bytes'"),
        ([Options(False, 2, 0)], {"z": 1}, "map got the unknown argument 'z'"),
        ([Options(False, 2, 0)], {"scale": 1}, "map got two values for 'scale'"),
        ([(False, 2, 0)], {}, "map takes keywords and named tuples only"),
        ([None], {}, "map takes keywords and named tuples only"),
    ],
)
def test_wrong_names(probe, groups, keywords, message):
    with pytest.raises(TypeError, match=message):
        probe.map(*groups, x=torch.ones(2, 3), y=torch.ones(2, 3), **keywords)


def test_returning_none_takes_a_reference_whatever_the_headers():
    """Python 3.12's macro takes none, and the wheel also runs on 3.10."""
    source = '#include "binding/binding.h"\nEXPANDS Py_RETURN_NONE'
    command = [*toolchain.c_command(["-E"]), "-"]
    text = subprocess.check_output(command, input=source, text=True, cwd=extension.ROOT)
    assert "Py_NewRef" in text.rpartition("EXPANDS")[2]


def test_unknown_path():
    with pytest.raises(ValueError, match="THINOPS_PATH must be sm80 or sm90, got 'sm70'"):
        C.configure("sm70", False)


def test_unknown_specialist():
    with pytest.raises(ValueError, match="no specialist is named 'faster'"):
        C.force_specialist("faster", True)


def test_calls_leak_no_objects(map_into):
    x = torch.ones(2, 3)

    def calls():
        for _ in range(500):
            map_into(x, x, scratch_bytes=64)
            for options in ({"scale": "1"}, {"offsets": x}):
                try:  # noqa: SIM105
                    map_into(x, x, **options)
                except TypeError:
                    pass
        return sys.getrefcount(x), sys.getallocatedblocks()

    (references, blocks), (references_later, blocks_later) = calls(), calls()
    assert references_later == references
    assert blocks_later - blocks < 100


def test_threads_keep_their_own_results_and_errors(map_into):
    def work(width):
        x = torch.randn(300, width)
        for _ in range(20):
            assert torch.equal(map_into(x, torch.empty_like(x), scratch_bytes=64), x)
            with pytest.raises(ValueError, match=rf"\(300, {width}\)"):
                map_into(x, x[1:])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(300, 308)))


@pytest.mark.gpu
def test_mixed_devices(map_into):
    with pytest.raises(ValueError, match=r"y must be on the device of x \(cpu\), got cuda:0"):
        map_into(torch.ones(2, 3), torch.ones(2, 3, device="cuda"))


@pytest.mark.gpu
def test_cuda_tensor_in_a_build_without_nvcc(map_into):
    x = torch.ones(2, 3, device="cuda")
    with pytest.raises(RuntimeError, match=r"x is a CUDA tensor.*put nvcc on PATH"):
        map_into(x, x)


@pytest.mark.gpu
def test_pinned_memory_counts_as_the_cpus(map_into):
    assert map_into(torch.ones(2, 3).pin_memory(), torch.zeros(2, 3)).all()


@pytest.mark.skipif(os.path.exists("/proc/driver/nvidia"), reason="there is a driver")
def test_missing_driver_names_the_fix():
    if C.build_info()[1] in ("", "none") or torch.cuda.is_available():
        pytest.skip("needs the CUDA kernels and no driver")
    with pytest.raises(RuntimeError, match=r"driver is missing or too old.*Update the driver"):
        C.cuda_path(0)
