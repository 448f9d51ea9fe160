"""Builds and loads the extension module with its CUDA kernels emulated. See README.md."""

import ctypes
import importlib.util
import os
import sys

from tools import extension, toolchain

SANITIZED = "-fsanitize=address" in os.environ.get("CXX", "")  # by tools/asan.py
FOLDER = extension.ROOT / "build" / ("emulator-asan" if SANITIZED else "emulator")
MODULE = FOLDER / "module/_C.abi3.so"
# In the order of devices.cpp. The small ones have 4 multiprocessors, and are the paths' defaults.
GPUS = ("H100", "A100", "RTX 3090", "small H100", "small RTX 3090")
DEFAULT_GPUS = {"sm80": "small RTX 3090", "sm90": "small H100"}
DEFINES = [
    *["-DTHINOPS_CUDA", "-DTHINOPS_SM90", "-DTHINOPS_EMULATOR"],
    *['-DTHINOPS_ARCHITECTURES="emulated"', '-DTHINOPS_TOOLKIT="none"'],
]
LIBRARIES = ["-lstdc++", "-lubsan"]


def compiler():
    return [
        *toolchain.from_environment("CXX", "g++"),
        *["-x", "c++", "-std=c++17", "-O1", "-fPIC", "-fvisibility=hidden", "-fno-exceptions"],
        *["-fno-strict-aliasing", "-fsanitize=alignment", "-fno-sanitize-recover"],
        *["-Itests/emulator", "-Icsrc", *DEFINES],
    ]


def build():
    cxx = compiler()
    commands = dict.fromkeys(extension.sources("csrc/**/*.c"), toolchain.c_command(DEFINES))
    commands |= dict.fromkeys(extension.sources("csrc/**/*.cu"), cxx)
    fast = [*cxx, "-O3", "-march=x86-64-v3", "-fno-sanitize=alignment"]
    commands |= dict.fromkeys(extension.sources("tests/emulator/*.cpp"), fast)
    extension.build_module(commands, LIBRARIES, FOLDER, MODULE)


def load(rebuild=True):
    """Must come before thinops is imported."""
    if rebuild:
        build()
    spec = importlib.util.spec_from_file_location("thinops._C", MODULE)
    sys.modules["thinops._C"] = importlib.util.module_from_spec(spec)


def use_gpu(name, seed=0):
    """The device of the calls that follow. `seed` sets the order in which its blocks run."""
    sys.modules["thinops._C"].emulate_device(GPUS.index(name))
    ctypes.CDLL(MODULE).emulator_seed(seed)
