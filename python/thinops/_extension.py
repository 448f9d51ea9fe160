"""Loads the extension module and applies the environment's switches."""

import os

from thinops import _C as C

C.configure(os.environ.get("THINOPS_PATH") or None, os.environ.get("THINOPS_CHECK") == "1")

__all__ = ["C"]
