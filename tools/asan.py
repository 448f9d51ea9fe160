"""Runs pytest under AddressSanitizer and UBSan: `python -m tools.asan [ARGS]`.

The build goes into a copy of the package, which comes first on the path. With --emulate, the
CUDA kernels' accesses to global memory are checked too. Needs gcc.
"""

import os
import shutil
import subprocess
import sys

from tools import extension, toolchain

FOLDER = extension.ROOT / "build/asan"
FLAGS = "-O1 -g -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"


def build() -> None:
    package = FOLDER / "python/thinops"
    shutil.rmtree(package, ignore_errors=True)
    shutil.copytree(
        extension.IN_PLACE.parent, package, ignore=shutil.ignore_patterns("*.so", "__pycache__")
    )
    commands = dict.fromkeys(extension.sources("csrc/**/*.c"), toolchain.c_command([]))
    extension.build_module(commands, [], FOLDER, package / extension.IN_PLACE.name)


def library(name: str) -> str:
    command = [*toolchain.from_environment("CC", "cc"), f"-print-file-name={name}"]
    return subprocess.check_output(command, text=True).strip()


def unsanitized(variable: str, default: str) -> str:
    """The compilers that the tests start would be much slower on ASan's allocator."""
    return f"env -u LD_PRELOAD {os.environ.get(variable, default)}"


if __name__ == "__main__":
    os.environ |= {"CFLAGS": FLAGS, "LDFLAGS": FLAGS}
    build()
    os.environ |= {
        "CC": unsanitized("CC", "cc"),
        # ASan cannot follow the emulator's switches of stack.
        "CXX": unsanitized("CXX", "g++") + " -g1 -fsanitize=address --param=asan-stack=0",
        "PYTHONPATH": str(FOLDER / "python"),
        "CUDA_VISIBLE_DEVICES": "",
        # ASan must find the C++ runtime as it starts, or torch's first exception aborts.
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        # Python and torch keep memory until exit, and the tests ask for impossible sizes.
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:malloc_context_size=0",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }
    # pytest's usual capture and fault handler would hide the sanitizers' reports.
    pytest = [sys.executable, "-m", "pytest", "--capture=sys", "-p", "no:faulthandler"]
    os.execv(sys.executable, [*pytest, *sys.argv[1:]])
