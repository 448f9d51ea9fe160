"""What the NSA functions check and derive before they allocate anything."""

import numpy as np
import torch
from torch import Tensor

from thinops._checks import check_tensor
from thinops.ops.attention import Offsets, _check_constant, _offsets

_BLOCK_SIZES = (16, 32, 64, 128)


def check_count(name: str, x: object, least: int = 0) -> None:
    if isinstance(x, bool) or not isinstance(x, (int, torch.SymInt, np.integer)):
        raise TypeError(f"{name} must be an integer, got {type(x).__name__}")
    if x < least:
        raise ValueError(f"{name} must be at least {least}, got {x}")


def check_block_size(block_size: int) -> None:
    check_count("block_size", block_size)
    if block_size not in _BLOCK_SIZES:
        raise ValueError(f"block_size must be 16, 32, 64 or 128, got {block_size}")


def check_heads(q: Tensor, k: Tensor, v: Tensor | None = None) -> None:
    check_tensor("q", q, "B", "TQ", "HQ", "K")
    check_tensor("k", k, "B", "TK", "H", "K")
    if v is not None:
        check_tensor("v", v, "B", "TK", "H", "V")


def scale_or_default(scale: float | None, q: Tensor) -> float:
    if scale is None:
        return float((q.shape[3] or 1) ** -0.5)
    _check_constant("scale", scale)
    return scale


def offset_pair(cu_seqlens: Offsets | None) -> tuple[Tensor, Tensor] | tuple[None, None]:
    return (None, None) if cu_seqlens is None else _offsets(cu_seqlens)
