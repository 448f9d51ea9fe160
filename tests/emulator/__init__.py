"""Builds and loads the extension module with its CUDA kernels emulated. See README.md."""

import importlib.util
import sys

from tools import extension, toolchain

FOLDER = extension.ROOT / "build/emulator"
MODULE = FOLDER / "module/_C.abi3.so"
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
    fast = [*cxx, "-O3", "-fno-sanitize=alignment"]
    commands |= dict.fromkeys(extension.sources("tests/emulator/*.cpp"), fast)
    extension.build_module(commands, LIBRARIES, FOLDER, MODULE)


def load(rebuild=True):
    """Must come before thinops is imported."""
    if rebuild:
        build()
    spec = importlib.util.spec_from_file_location("thinops._C", MODULE)
    sys.modules["thinops._C"] = importlib.util.module_from_spec(spec)
