"""install() and uninstall(), on a small library written for the purpose and on the real tables."""

import importlib
import importlib.util
import inspect
import sys
from importlib import metadata

import pytest

from tests.processes import run_code
from thinops import compat
from thinops.compat import _install
from thinops.compat._imports import loaded_modules
from thinops.compat.adapters import flash_attn_padding

LIBRARY = {
    "__init__.py": "from peer import layers\n__version__ = '1'",
    "ops/__init__.py": "from peer.ops.scan import scan, other\ndevice = 'theirs'",
    "ops/scan.py": "def scan(): return 'theirs'\ndef other(): return 'theirs'",
    "layers.py": "from peer.ops import scan as kernel\ndef layer(): return kernel()",
    "late.py": "from peer.ops import scan",
}


def our_scan():
    return "ours"


def forget_peer():
    for name in loaded_modules("peer"):
        del sys.modules[name]


@pytest.fixture(autouse=True)
def _uninstall():
    yield
    compat.uninstall()


@pytest.fixture
def serving_peer(monkeypatch):
    table = {
        "peer.ops": {"scan": our_scan, "device": "ours"},
        "peer.ops.scan": {"scan": our_scan},
        "peer.removed.long_ago": {"scan": our_scan},
    }
    monkeypatch.setattr(_install, "served_names", lambda: {"peer": table})
    yield
    compat.uninstall()
    forget_peer()


@pytest.fixture
def peer_folder(serving_peer, tmp_path, monkeypatch):
    for name, text in LIBRARY.items():
        (tmp_path / "peer" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "peer" / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path / "peer"


def test_absent_library_gets_a_stand_in(serving_peer):
    finders = list(sys.meta_path)
    compat.install()
    import peer
    from peer.ops.scan import scan

    assert scan is peer.ops.scan is peer.removed.long_ago.scan is our_scan
    assert peer.ops.device == "ours"
    assert importlib.util.find_spec("peer.ops") is peer.ops.__spec__
    assert importlib.util.find_spec("peer.unserved") is None
    assert not hasattr(peer, "__version__") and not hasattr(peer, "__file__")
    compat.uninstall()
    assert importlib.util.find_spec("peer") is None
    assert not loaded_modules("peer")
    assert sys.meta_path == finders


@pytest.mark.parametrize("imported_first", [False, True])
def test_real_library_loses_only_the_served_names_and_gets_them_back(peer_folder, imported_first):
    if imported_first:
        importlib.import_module("peer")
    compat.install()
    compat.install()
    assert ("peer" in sys.modules) == imported_first
    import peer.late
    from peer.removed.long_ago import scan

    assert scan() == peer.layers.layer() == peer.late.scan() == "ours"
    assert peer.ops.other() == peer.ops.device == "theirs"
    assert "__version__" in inspect.getsource(peer)
    compat.uninstall()
    assert peer.ops.scan() == peer.layers.layer() == peer.late.scan() == "theirs"
    assert not hasattr(peer, "removed")
    assert "peer.removed" not in sys.modules


@pytest.mark.parametrize("broken", ["__init__.py", "removed.py"])
def test_broken_library_gets_a_warning_and_a_stand_in(peer_folder, broken):
    (peer_folder / broken).write_text("import peer.ops\nraise ImportError('undefined symbol')")
    compat.install()
    with pytest.warns(RuntimeWarning, match="undefined symbol"):
        from peer.removed.long_ago import scan
    assert scan is sys.modules["peer"].ops.scan is our_scan


def test_folder_with_the_name_is_not_the_library(peer_folder):
    (peer_folder / "__init__.py").unlink()
    compat.install()
    assert importlib.import_module("peer.ops").device == "ours"


def test_a_partial_stand_in_is_absent_to_checks(serving_peer):
    compat.install()
    assert importlib.util.find_spec("peer") is None
    with pytest.raises(metadata.PackageNotFoundError):
        metadata.version("peer")
    assert importlib.import_module("peer.ops").scan is our_scan


def test_trl_finds_no_deepspeed():
    checks = pytest.importorskip("trl.import_utils")
    installed = checks.is_deepspeed_available()
    compat.install()
    assert checks.is_deepspeed_available() == installed


def serve(monkeypatch, table):
    monkeypatch.setattr(_install, "served_names", lambda: {"peer": table})
    compat.install()


def test_a_stand_in_with_a_version_has_a_distribution(serving_peer, monkeypatch):
    serve(monkeypatch, {"peer": {"__version__": "2.5"}})
    assert importlib.util.find_spec("peer") is not None
    assert metadata.version("Peer") == importlib.import_module("peer").__version__ == "2.5"
    assert [d.version for d in metadata.distributions() if d.name == "peer"] == ["2.5"]
    compat.uninstall()
    assert not list(metadata.distributions(name="peer"))


def test_a_real_library_keeps_its_version(peer_folder, monkeypatch):
    serve(monkeypatch, {"peer": {"__version__": "2.5"}})
    assert importlib.import_module("peer").__version__ == "1"
    assert not list(metadata.distributions(name="peer"))


def test_another_distributions_part_of_the_package_still_imports(peer_folder, monkeypatch):
    (peer_folder / "__init__.py").unlink()
    monkeypatch.setattr(metadata, "packages_distributions", lambda: {"peer": ["peer", "peer-4"]})
    serve(monkeypatch, {"peer": {"scan": our_scan, "__version__": "2.5"}})
    assert importlib.import_module("peer.layers").layer() == "theirs"
    assert sys.modules["peer"].scan is our_scan


def test_an_adapter_that_only_fills_in(peer_folder, monkeypatch):
    ours = flash_attn_padding.pad_input
    serve(monkeypatch, {"peer.ops": {"scan": ours, "missing": ours}})
    ops = importlib.import_module("peer.ops")
    assert ops.scan() == "theirs" and ops.missing is ours


@pytest.mark.parametrize("real", ["peer", ["peer"]])
def test_library_left_real(peer_folder, real):
    compat.install(real=real)
    assert importlib.import_module("peer").layers.layer() == "theirs"


def test_unknown_package_is_refused():
    with pytest.raises(ValueError, match=r"among \[.*'fla'.*\], got \['flash-attn'\]"):
        compat.install(real=["flash-attn"])


def test_every_served_name_imports():
    compat.install()
    for table in _install.served_names().values():
        for module, names in table.items():
            for name, ours in names.items():
                found = getattr(importlib.import_module(module), name)
                assert found is ours or not callable(ours), f"{module}.{name}"


def test_adapters_agree_on_shared_names():
    _install.served_names()
    seen = {}
    for adapter in loaded_modules("thinops.compat.adapters").values():
        for module, names in getattr(adapter, "SERVES", {}).items():
            for name, ours in names.items():
                assert seen.setdefault((module, name), ours) is ours, f"{module}.{name}"
    assert seen


HIDE_TRITON = """
import sys
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name == "triton" else find(name, *rest)
"""
COMPILE = """
import thinops, torch
thinops.compat.install()
import triton, flash_attn, xformers, fla, causal_conv1d
assert callable(triton.ops.blocksparse.matmul) and callable(triton.testing.sparsify_tensor)
x = torch.ones(4, 4, requires_grad=True)
torch.compile(lambda x: x @ x, fullgraph=True)(x).backward(x)
assert x.grad.eq(8).all()
"""


@pytest.mark.slow
@pytest.mark.parametrize("prelude", ["", HIDE_TRITON], ids=["as installed", "without triton"])
def test_torch_compile_still_works(prelude):
    run_code(prelude + COMPILE)
