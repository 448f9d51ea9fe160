"""Mean pooling over blocks of tokens. The launchers take a stride of 0 for none."""

from typing import Any

import torch
from torch import Tensor

from thinops._checks import check_count, check_tensor
from thinops._dispatch import Gradients, Op
from thinops._extension import C


def _new_offsets(cu_k: Tensor, *_: Any) -> Tensor:
    return cu_k.new_empty(cu_k.shape, dtype=torch.int32)


def _run_offsets(cu_k: Tensor, tokens: int, block: int, stride: int) -> Tensor:
    cu_cmp = _new_offsets(cu_k)
    C.nsa_pool_offsets(cu_k=cu_k, tokens=tokens, block=block, stride=stride, cu_cmp=cu_cmp)
    return cu_cmp


def _new_rows(x: Tensor, rows: int, *_: Any) -> Tensor:
    return x.new_empty((x.shape[0], rows, x.shape[2], x.shape[3]))


def _run_forward(
    x: Tensor, rows: int, cu_k: Tensor | None, cu_cmp: Tensor | None, block: int, stride: int
) -> Tensor:
    pooled = _new_rows(x, rows)
    C.nsa_pool(
        tokens=x, pooled=pooled, cu_k=cu_k, cu_cmp=cu_cmp, block=block, stride=stride,
        backward=False,
    )  # fmt: skip
    return pooled


def _run_backward(
    d_pooled: Tensor, rows: int, cu_k: Tensor | None, cu_cmp: Tensor | None, block: int, stride: int
) -> Tensor:
    dx = _new_rows(d_pooled, rows)
    C.nsa_pool(
        tokens=dx, pooled=d_pooled, cu_k=cu_k, cu_cmp=cu_cmp, block=block, stride=stride,
        backward=True,
    )  # fmt: skip
    return dx


_SCHEMA = "(Tensor x, SymInt rows, Tensor? cu_k, Tensor? cu_cmp, int block, int stride) -> Tensor"
_forward = Op(f"nsa_pool{_SCHEMA}", run=_run_forward, fake=_new_rows)
_backward = Op(f"nsa_pool_backward{_SCHEMA}", run=_run_backward, fake=_new_rows)
_offsets = Op(
    "nsa_pool_offsets(Tensor cu_k, SymInt tokens, int block, int stride) -> Tensor",
    run=_run_offsets,
    fake=_new_offsets,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, _, cu_k, cu_cmp, *ctx.sizes = inputs
    ctx.tokens = x.shape[1]
    # Not with save_for_backward, so that backward may be repeated, as through torch's mean.
    ctx.offsets, ctx.version = (cu_k, cu_cmp), None if cu_k is None else cu_k._version


def _differentiate(ctx: Any, saved: tuple[Any, ...], d_pooled: Tensor) -> Gradients:
    cu_k, cu_cmp = ctx.offsets
    if cu_k is not None and cu_k._version != ctx.version:
        raise RuntimeError("cu_seqlens was modified by an inplace operation before backward")
    return (_backward(d_pooled, ctx.tokens, cu_k, cu_cmp, *ctx.sizes),)


_forward.differentiate(_save, _differentiate)


def check_stride(stride: int, name: str, size: int) -> None:
    check_count("stride", stride, least=1)
    if size % stride:
        raise ValueError(f"stride must divide {name} = {size}, got {stride}")


def pooled_offsets(cu_k: Tensor | None, tokens: int, block: int, stride: int = 0) -> Any:
    """Where each packed sequence starts after pooling, or None if there is no packing."""
    return None if cu_k is None else _offsets(cu_k, tokens, block, stride)


def complete_entries(tokens: int, size: int, stride: int) -> Any:
    return tokens // size if size == stride else torch.sym_max(tokens - size + stride, 0) // stride


def pooled_rows(tokens: int, block: int, cu_k: Tensor | None, stride: int = 0) -> Any:
    if cu_k is not None:
        return tokens // (stride or block) + cu_k.shape[0] - 1
    return complete_entries(tokens, block, stride) if stride else (tokens + block - 1) // block


def pool_at(
    x: Tensor, block: int, cu_k: Tensor | None, cu_cmp: Tensor | None, stride: int = 0
) -> Any:
    return _forward(x, pooled_rows(x.shape[1], block, cu_k, stride), cu_k, cu_cmp, block, stride)


def pool(
    x: Tensor, *, block_size: int = 64, cu_seqlens: Tensor | None = None, stride: int | None = None
) -> Any:
    """The mean of each block of tokens. A short last block divides by its own length.

    Args:
        x: [B, T, H, D].
        block_size: any positive number of tokens.
        cu_seqlens: the [N + 1] offsets of packed sequences, in each of which the blocks restart.
        stride: divides block_size. A block starts every so many tokens, and only complete ones
            have a row.

    Returns:
        [B, ceil(T / block_size), H, D], or with a stride (T - block_size) // stride + 1 rows. When
        packed, T // (stride or block_size) + N rows: each sequence's blocks in turn, then zeros.
    """
    check_tensor("x", x, "B", "T", "H", "D")
    check_count("block_size", block_size, least=1)
    if stride is not None:
        check_stride(stride, "block_size", block_size)
    if cu_seqlens is not None:
        check_tensor("cu_seqlens", cu_seqlens, "N + 1")
    cu_cmp = pooled_offsets(cu_seqlens, x.shape[1], block_size, stride or 0)
    return pool_at(x, block_size, cu_seqlens, cu_cmp, stride or 0)
