"""Runs code written for fla, flash-attn, causal-conv1d, xformers and old Triton on thinops."""

from thinops.compat._install import install, uninstall

__all__ = ["install", "uninstall"]
