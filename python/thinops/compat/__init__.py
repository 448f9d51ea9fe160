"""Runs code written for fla, flash-attn, causal-conv1d, xformers and old Triton on thinops."""

from thinops.compat._install import install, uninstall
from thinops.compat._transformers import patch_transformers
from thinops.compat._trl import patch_trl

__all__ = ["install", "patch_transformers", "patch_trl", "uninstall"]
