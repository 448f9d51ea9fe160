"""Which compilers build the extension, and with which flags."""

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
ARCHITECTURE_NAMES = {
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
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


def parse_architectures(text: str) -> list[Architecture]:
    """Reads TORCH_CUDA_ARCH_LIST. 9.0 means 9.0a, and entries before 8.0 are dropped."""
    entries = text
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
        self.architectures = parse_architectures(
            os.environ.get("TORCH_CUDA_ARCH_LIST") or DEFAULT_ARCHITECTURES
        )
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
