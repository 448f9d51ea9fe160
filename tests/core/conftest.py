import importlib.util
from pathlib import Path

import pytest

from tools import extension, toolchain

BINDING = [f"csrc/binding/{name}.c" for name in ("arguments", "invoke", "settings", "tensor")]


@pytest.fixture(scope="session")
def probe(tmp_path_factory):
    """probe.c, built without CUDA."""
    folder = tmp_path_factory.mktemp("probe")
    sources = [*extension.sources("csrc/core/*.c"), *map(Path, [*BINDING, "tests/core/probe.c"])]
    target = folder / "module/probe.abi3.so"
    extension.build_module(dict.fromkeys(sources, toolchain.c_command([])), [], folder, target)
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location("probe", target))


@pytest.fixture
def map_into(probe):
    def call(x, y, **options):
        probe.map(x=x, y=y, **{"scratch_bytes": 0, "scale": 1.0, "exponentiate": False} | options)
        return y

    return call
