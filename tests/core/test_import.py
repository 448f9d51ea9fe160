import shutil
import subprocess

import pytest

from tests.processes import run_code
from thinops._extension import C

IMPORT = """
import sys
import numpy, torch

finders, modules = list(sys.meta_path), set(sys.modules)
import thinops

added = set(sys.modules) - modules
packages = {name.partition(".")[0] for name in added} - set(sys.stdlib_module_names)
assert packages <= {"thinops", "torch", "numpy"}, packages
for unwanted in ("thinops.compat.adapters", "thinops.reference", "torch._dynamo"):
    assert unwanted not in added, unwanted
assert sys.meta_path == finders
assert not torch.cuda.is_initialized()

thinops.compat.install()
if "libcuda.so" in open("/proc/self/maps").read():
    import ctypes
    NOT_INITIALISED = 3
    count = ctypes.byref(ctypes.c_int())
    assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(count) == NOT_INITIALISED
"""


@pytest.mark.slow
def test_import_patches_nothing_and_leaves_cuda_unstarted():
    run_code(IMPORT)


@pytest.mark.skipif(not shutil.which("readelf"), reason="needs readelf")
def test_module_links_neither_torch_nor_cuda():
    text = subprocess.check_output(["readelf", "--dynamic", C.__file__], text=True)
    needed = "\n".join(line for line in text.splitlines() if "NEEDED" in line)
    assert "libc." in needed
    assert not any(name in needed for name in ("libtorch", "libc10", "libcu", "libpython"))
