"""The checks that must come before outputs are allocated. The C code makes all the others."""

import operator
from numbers import Integral

import torch
from torch import Tensor

Offsets = Tensor | tuple[Tensor, Tensor]
BLOCK_SIZES = (16, 32, 64, 128)


def surely(condition: bool) -> bool:
    """A condition on sizes. An exported graph serves all sizes, so there it must hold for all."""
    if not torch.compiler.is_exporting():
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(condition)


def check_tensor(name: str, x: object, *axes: str) -> None:
    """`x` is a dense tensor and, if `axes` are named, has one dimension for each."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")
    if axes and x.ndim != len(axes):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}], got {tuple(x.shape)}")


def check_count(name: str, x: object, least: int = 0) -> None:
    if isinstance(x, bool) or not isinstance(x, (Integral, torch.SymInt)):
        raise TypeError(f"{name} must be an integer, got {type(x).__name__}")
    if x < least:
        raise ValueError(f"{name} must be at least {least}, got {x}")


def check_block(name: str, block: object) -> None:
    check_count(name, block)
    if block not in BLOCK_SIZES:
        raise ValueError(f"{name} must be 16, 32, 64 or 128, got {block}")


def check_constant(name: str, x: object) -> None:
    """Refuses a tensor whose gradient would be lost in silence."""
    if isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(
            f"{name} gets no gradient, but requires one; pass {name}.detach()"
        )


def offset_pair(cu_seqlens: Offsets | None) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """The offsets of the queries and of the keys."""
    if cu_seqlens is None:
        return None, None
    pair = cu_seqlens if isinstance(cu_seqlens, tuple | list) else (cu_seqlens, cu_seqlens)
    if len(pair) != 2:
        raise ValueError(f"cu_seqlens must be a tensor or a pair of them, got {len(pair)} items")
    for offsets in pair:
        check_tensor("cu_seqlens", offsets, "N + 1")
    return pair


def check_heads(q: Tensor, k: Tensor, v: Tensor | None = None) -> None:
    check_tensor("q", q, "B", "TQ", "HQ", "K")
    check_tensor("k", k, "B", "TK", "H", "K")
    if v is not None:
        check_tensor("v", v, "B", "TK", "H", "V")


def scale_or_default(scale: float | None, q: Tensor) -> float:
    if scale is None:
        return float((operator.index(q.shape[3]) or 1) ** -0.5)  # a constant, even when traced
    check_constant("scale", scale)
    return scale


def check_not_capturing(what: str, x: Tensor) -> None:
    """For a step whose sizes live on the host, where a replay would not advance them."""
    if x.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"{what} cannot be captured in a CUDA graph, because its size changes")


def check_group(group: object) -> None:
    if not isinstance(group, torch.distributed.ProcessGroup):
        raise TypeError(f"process_group must be a ProcessGroup, got {type(group).__name__}")
