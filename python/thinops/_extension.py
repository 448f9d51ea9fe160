"""Loads the extension module and applies the environment's switches."""

import os

from thinops import _C as C

C.configure(os.environ.get("THINOPS_PATH") or None, os.environ.get("THINOPS_CHECK") == "1")
TRIALS = os.environ.get("THINOPS_TRIALS", "").replace(",", " ").split()
for _name in TRIALS:
    C.switch_trial(_name, True)

__all__ = ["C"]
