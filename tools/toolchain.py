"""Which compilers build the extension, and with which flags."""

import ctypes
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import numpy

DEFAULT_ARCHITECTURES = "8.0+PTX;9.0a"
# torch's names. Where one starts with another, the longer comes first.
ARCHITECTURE_NAMES = {
    "Kepler+Tesla": "3.7",
    "Kepler": "3.5+PTX",
    "Maxwell+Tegra": "5.3",
    "Maxwell": "5.0;5.2+PTX",
    "Pascal": "6.0;6.1+PTX",
    "Volta+Tegra": "7.2",
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere+Tegra": "8.7",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell+Tegra": "11.0",
    "Blackwell": "10.0;10.3;12.0;12.1+PTX",
    "Rubin": "10.7+PTX",
}
HOPPER = "90a"


@dataclass(frozen=True, order=True)
class Architecture:
    capability: int
    suffix: str
    ptx: bool

    @property
    def name(self) -> str:
        return f"{self.capability}{self.suffix}"

    def __str__(self) -> str:
        return f"sm_{self.name}" + "+PTX" * self.ptx

    def flags(self) -> list[str]:
        # PTX is always of the plain architecture, which is the one that later GPUs can run.
        ptx = f"-gencode=arch=compute_{self.capability},code=compute_{self.capability}"
        return [f"-gencode=arch=compute_{self.name},code=sm_{self.name}"] + [ptx] * self.ptx


def native_architectures() -> str:
    """Those of the visible GPUs, the newest with its PTX, or the default if there is none."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return DEFAULT_ARCHITECTURES
    count, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or not count.value:
        return DEFAULT_ARCHITECTURES
    found = set()
    for device in range(count.value):
        driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), device)
        found.add((major.value, minor.value))
    return ";".join("{}.{}".format(*capability) for capability in sorted(found)) + "+PTX"


def parse_architectures(text: str) -> list[Architecture]:
    """Reads TORCH_CUDA_ARCH_LIST. 9.0 means 9.0a, and entries before 8.0 are dropped."""
    entries = native_architectures() if text.strip() == "native" else text
    for name, meaning in ARCHITECTURE_NAMES.items():
        entries = entries.replace(name, meaning)
    wants_ptx: dict[tuple[int, str], bool] = {}
    for entry in re.split(r"[;,\s]+", entries.strip("; ,")):
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry)
        if not match:
            raise ValueError(f"TORCH_CUDA_ARCH_LIST needs entries like 8.0+PTX, got {entry!r}")
        capability = int(match[1] + match[2])
        key = (capability, "a" if capability == 90 else match[3])
        if capability >= 80:
            wants_ptx[key] = wants_ptx.get(key, False) or bool(match[4])
    if not wants_ptx:
        raise ValueError(f"TORCH_CUDA_ARCH_LIST needs an entry of 8.0 or newer, got {text!r}")
    return sorted(Architecture(*key, ptx) for key, ptx in wants_ptx.items())


def within_toolkit(architectures: list[Architecture], known: list[int]) -> list[Architecture]:
    """Replaces those that nvcc does not know by the newest before them, with its PTX."""
    entries = []
    for a in architectures:
        older = max((number for number in known if number <= a.capability), default=a.capability)
        suffix = a.suffix + "+PTX" * a.ptx if older == a.capability else "+PTX"
        entries.append(f"{older // 10}.{older % 10}{suffix}")
    return parse_architectures(";".join(entries))


def check_python() -> None:
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise RuntimeError(
            "thinops cannot be built for free-threaded Python, which lacks the stable ABI that it "
            "uses. Use a Python with the GIL"
        )


def find_nvcc() -> str | None:
    """nvcc under CUDA_HOME if that is set, else on PATH or in the usual place."""
    if os.environ.get("THINOPS_NO_CUDA") == "1":
        return None
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    at_home = shutil.which("nvcc", path=f"{home}/bin") if home else None
    return at_home or shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def from_environment(variable: str, default: str = "") -> list[str]:
    return shlex.split(os.environ.get(variable, default))


def strict() -> bool:
    return os.environ.get("THINOPS_WERROR") == "1"


def c_command(defines: list[str]) -> list[str]:
    return [
        *from_environment("CC", "cc"),
        *["-std=c11", "-O3", "-fPIC", "-fvisibility=hidden", "-fopenmp-simd"],
        *["-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off"],
        *["-Wall", "-Wextra", "-Wshadow", "-Wno-missing-field-initializers"],
        *["-Werror"] * strict(),
        *["-Icsrc", "-isystem", sysconfig.get_paths()["include"], "-DPy_LIMITED_API=0x030A0000"],
        *["-isystem", numpy.get_include()],
        *defines,
        *from_environment("CFLAGS"),
    ]


def link_command() -> list[str]:
    dynamic = ["-undefined", "dynamic_lookup"] if sysconfig.get_platform()[:3] == "mac" else []
    return [*from_environment("CC", "cc"), "-shared", *dynamic, *from_environment("LDFLAGS")]


class Cuda:
    """An nvcc, and the architectures asked of it."""

    def __init__(self, nvcc: str) -> None:
        self.nvcc = nvcc
        wanted = parse_architectures(
            os.environ.get("TORCH_CUDA_ARCH_LIST") or DEFAULT_ARCHITECTURES
        )
        known = re.findall(r"compute_(\d+)", self._ask("--list-gpu-arch"))
        self.architectures = within_toolkit(wanted, list(map(int, known)))
        self.hopper = [Architecture(90, "a", False)] * any(
            a.name == HOPPER for a in self.architectures
        )
        release = re.search(r"release (\d+)\.(\d+)", self._ask("--version"))
        if not release or (int(release[1]), int(release[2])) < (12, 1):
            raise RuntimeError(
                f"thinops needs CUDA 12.1 or newer, and {nvcc} is older. Set CUDA_HOME to a newer "
                "toolkit, or THINOPS_NO_CUDA=1 to build the CPU kernels alone"
            )
        self.version = (int(release[1]), int(release[2]))

    def _ask(self, *arguments: str) -> str:
        done = subprocess.run([self.nvcc, *arguments], capture_output=True, text=True, check=False)
        return done.stdout + done.stderr

    def defines(self) -> list[str]:
        return [
            "-DTHINOPS_CUDA",
            *["-DTHINOPS_SM90"] * bool(self.hopper),
            f'-DTHINOPS_ARCHITECTURES="{" ".join(map(str, self.architectures))}"',
            '-DTHINOPS_TOOLKIT="{}.{}"'.format(*self.version),
        ]

    def command(self, source: Path) -> list[str] | None:
        """None for a Hopper source in a build without Hopper."""
        targets = self.hopper if source.stem.endswith("_sm90") else self.architectures
        if not targets:
            return None
        host = "-fPIC,-fvisibility=hidden,-fno-exceptions,-fno-threadsafe-statics,-Wall"
        return [
            *from_environment("THINOPS_NVCC_LAUNCHER"),
            *[self.nvcc, "-std=c++17", "-O3", "-Icsrc", "-Xfatbin=-compress-all"],
            f"-Xcompiler={host}" + ",-Werror" * strict(),
            "-Xptxas=-v",
            *["-Werror=all-warnings"] * strict(),
            *[flag for target in targets for flag in target.flags()],
            *self.defines(),
        ]

    def libraries(self) -> list[str]:
        # nvcc may be a wrapper script, so it is asked where its libraries are.
        folders = re.findall(r'"?(-L[^"\s]+)', self._ask("--dryrun", "-o", "unused", "unused.o"))
        return [*dict.fromkeys(folders), "-lcudart_static", "-lrt", "-Wl,--exclude-libs,ALL"]
