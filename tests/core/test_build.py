"""The choice of architectures, and incremental rebuilds."""

import os
import sysconfig
from pathlib import Path

import pytest
import torch

from tools import extension, toolchain


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (toolchain.DEFAULT_ARCHITECTURES, "sm_80+PTX sm_90a"),
        ("9.0", "sm_90a"),
        ("9.0;9.0a+PTX", "sm_90a+PTX"),
        (" 12.0f, 8.6 ;10.0a; ", "sm_86 sm_100a sm_120f"),
        ("7.0 7.5 8.0+PTX", "sm_80+PTX"),
        ("Ampere;Hopper", "sm_80 sm_86+PTX sm_90a+PTX"),
        ("Turing;Ampere", "sm_80 sm_86+PTX"),
        ("Volta+Tegra Ampere+Tegra Blackwell+Tegra", "sm_87 sm_110"),
    ],
)
def test_architectures(text, expected):
    assert " ".join(map(str, toolchain.parse_architectures(text))) == expected


@pytest.mark.parametrize("text", ["90", "sm_90", "8.0+ptx", "7.5", ";"])
def test_bad_architectures(text):
    with pytest.raises(ValueError, match="TORCH_CUDA_ARCH_LIST needs"):
        toolchain.parse_architectures(text)


def test_native_architectures():
    found = sorted({torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())})
    listed = ";".join(f"{major}.{minor}" for major, minor in found) + "+PTX"
    expected = listed if found else toolchain.DEFAULT_ARCHITECTURES
    assert toolchain.parse_architectures("native") == toolchain.parse_architectures(expected)


def test_architectures_that_the_toolkit_does_not_know():
    wanted = toolchain.parse_architectures("8.6;Blackwell")
    built = toolchain.within_toolkit(wanted, [80, 86, 90, 100, 120])
    assert " ".join(map(str, built)) == "sm_86 sm_100+PTX sm_120+PTX"


def test_free_threaded_python_is_refused(monkeypatch, tmp_path):
    monkeypatch.setitem(sysconfig.get_config_vars(), "Py_GIL_DISABLED", 1)
    with pytest.raises(RuntimeError, match="cannot be built for free-threaded Python"):
        extension.build(tmp_path / "m.so")


def test_ptx_is_of_the_plain_architecture():
    (hopper,) = toolchain.parse_architectures("9.0+PTX")
    assert hopper.flags() == [
        "-gencode=arch=compute_90a,code=sm_90a",
        "-gencode=arch=compute_90,code=compute_90",
    ]


def nvcc_of_release(home, release):
    nvcc = home / "bin/nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.0'\n")
    nvcc.chmod(0o755)
    return str(nvcc)


def test_choice_of_nvcc(tmp_path, monkeypatch):
    nvcc = nvcc_of_release(tmp_path, "12.4")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.delenv("THINOPS_NO_CUDA", raising=False)
    assert toolchain.find_nvcc() == nvcc
    monkeypatch.setenv("THINOPS_NO_CUDA", "1")
    assert toolchain.find_nvcc() is None


def test_old_toolkit_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match=r"needs CUDA 12.* or newer"):
        toolchain.Cuda(nvcc_of_release(tmp_path, "11.8"))


def test_hopper_sources_are_built_for_hopper_alone(tmp_path, monkeypatch):
    nvcc = nvcc_of_release(tmp_path, "13.0")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;9.0")
    flags = toolchain.Cuda(nvcc).command(Path("fwd_sm90.cu"))
    assert [f for f in flags if "gencode" in f] == ["-gencode=arch=compute_90a,code=sm_90a"]
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    assert toolchain.Cuda(nvcc).command(Path("fwd_sm90.cu")) is None
    assert "-DTHINOPS_SM90" not in toolchain.Cuda(nvcc).defines()


def test_only_what_changed_is_rebuilt(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(extension, "ROOT", tmp_path)
    for name, text in {"a.h": "int a(void);", "a.c": '#include "a.h"', "b.c": "int b;"}.items():
        (tmp_path / name).write_text(text + "\n")

    def rebuilt(*flags):
        command = [*toolchain.from_environment("CC", "cc"), "-fPIC", *flags]
        commands = dict.fromkeys(extension.sources("*.c"), command)
        extension.build_module(commands, [], tmp_path / "build", tmp_path / "m.so")
        out = capsys.readouterr().out
        return {name for name in ("a.c.o", "b.c.o", "m.so") if name in out}

    assert rebuilt() == {"a.c.o", "b.c.o", "m.so"}
    assert rebuilt() == set()
    assert rebuilt("-O1") == {"a.c.o", "b.c.o", "m.so"}
    later = (tmp_path / "m.so").stat().st_mtime + 10
    os.utime(tmp_path / "a.h", (later, later))
    assert rebuilt("-O1") - {"m.so"} == {"a.c.o"}
    (tmp_path / "b.c").write_text("not C\n")
    with pytest.raises(RuntimeError, match=r"b\.c:1"):
        rebuilt()
