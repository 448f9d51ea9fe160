"""Builds the test kernels as a small library, for the emulator or the GPU."""

import ctypes
from pathlib import Path

import pytest

from tests import emulator
from tools import extension, toolchain


class Matrix(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("rows", "columns", "stride")),
    )


class Probe(ctypes.Structure):
    _fields_ = (("out", Matrix), ("a", Matrix), ("b", Matrix), ("number", ctypes.c_double))


def recipe(emulated):
    """The sources with their commands, and what else to link."""
    kernels, core = extension.sources("tests/primitives/*.cu"), extension.sources("csrc/core/*.c")
    runtime = [Path("csrc/cuda/device.cu"), Path("csrc/cuda/tensor_map.cu")]
    if emulated:
        built = [*core, *runtime, *extension.sources("tests/emulator/*.cpp")]
        objects = [str(emulator.FOLDER / f"{source}.o") for source in built]
        return dict.fromkeys(kernels, emulator.compiler()), [*objects, *emulator.LIBRARIES]
    nvcc = toolchain.find_nvcc()
    if not nvcc:
        pytest.skip("no nvcc")
    cuda = toolchain.Cuda(nvcc)
    commands = {source: line for source in kernels + runtime if (line := cuda.command(source))}
    return commands | dict.fromkeys(core, toolchain.c_command(cuda.defines())), cuda.libraries()


@pytest.fixture(scope="session")
def library(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("primitives")
    target = folder / "library/primitives.so"
    extension.build_module(*recipe(request.config.getoption("--emulate")), folder, target)
    return ctypes.CDLL(str(target))


@pytest.fixture
def probe(path, request):
    """probe(name, out, a, b, number) runs a kernel and returns `out`."""
    kernels = request.getfixturevalue("library")  # only now, since `path` may skip the test

    def run(name, out, a, b=None, number=0):
        matrices = [
            Matrix(x.data_ptr(), *x.shape, x.stride(0)) for x in (out, a, b if b is not None else a)
        ]
        assert getattr(kernels, name)(ctypes.byref(Probe(*matrices, number))) == 0
        return out

    return run
