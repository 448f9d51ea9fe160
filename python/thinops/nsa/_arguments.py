"""What the NSA functions check and derive before they allocate anything."""

from torch import Tensor

from thinops._checks import check_constant, check_count, check_tensor

_BLOCK_SIZES = (16, 32, 64, 128)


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
    check_constant("scale", scale)
    return scale
