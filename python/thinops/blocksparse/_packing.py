"""Between dense and packed tensors. These move values of any dtype and compute nothing."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from thinops._checks import check_tensor
from thinops._dispatch import Gradients, Op
from thinops.blocksparse._layout import Layout, PatternLike, as_layout
from thinops.blocksparse._plans import Pattern, Plan, lookup, lookup_for_tracing


def sparsify_tensor(x: Tensor, mask: Layout | PatternLike, block: int | None = None) -> Tensor:
    """The stored blocks of a dense [Z, H, M, N], packed as [Z, nnz, block, block].

    Rows and columns past the layout's edge are ignored.
    """
    layout = as_layout(mask, block)
    _check_dense(x, layout)
    packed: Tensor = _pack(x, layout._key)
    return packed


def densify_tensor(
    x: Tensor, layout: Layout | PatternLike, block: int | None = None, *, value: float = 0
) -> Tensor:
    """The dense [Z, H, M, N] form of a packed tensor, with `value` in the absent blocks."""
    layout = as_layout(layout, block)
    check_packed(x, layout)
    _, rows, columns = layout.shape
    dense: Tensor = _unpack(x, layout._key, rows * layout.block, columns * layout.block, value)
    return dense


def mask_tensor(
    x: Tensor, mask: Layout | PatternLike, block: int | None = None, value: float = 0
) -> Tensor:
    """A copy of a dense [Z, H, M, N] with `value` in the absent blocks."""
    layout = as_layout(mask, block)
    _check_dense(x, layout)
    (heads, rows, columns), size = layout.shape, layout.block
    absent = ~layout._pattern_on(x.device)[:, :, None, :, None].expand(-1, -1, size, -1, size)
    overhang = (0, x.shape[3] - columns * size, 0, x.shape[2] - rows * size)
    absent = torch.nn.functional.pad(absent.reshape(heads, rows * size, columns * size), overhang)
    return x.masked_fill(absent, value)


def _check_dense(x: Tensor, layout: Layout) -> None:
    check_tensor("x", x, "Z", "H", "M", "N")
    heads, rows, columns = layout.shape
    rows, columns = rows * layout.block, columns * layout.block
    if x.shape[1] != heads or x.shape[2] < rows or x.shape[3] < columns:
        raise ValueError(
            f"x must have shape [Z, H, M, N] = (*, {heads}, {rows} or more, {columns} or more), "
            f"got {tuple(x.shape)}"
        )


def check_packed(x: Tensor, layout: Layout) -> None:
    check_tensor("x", x, "Z", "nnz", "block", "block")
    if x.shape[1:] != (layout.nnz, layout.block, layout.block):
        raise ValueError(
            f"x must have shape [Z, nnz, block, block] = (*, {layout.nnz}, {layout.block}, "
            f"{layout.block}), got {tuple(x.shape)}"
        )


def _coordinates(pattern: Pattern, block: int) -> Plan:
    return tuple(np.ascontiguousarray(axis) for axis in pattern.nonzero())


def _stored_blocks(x: Tensor, key: str) -> tuple[Tensor, tuple[Any, ...]]:
    """A view of a dense tensor, and the index that picks the stored blocks from it."""
    plans = lookup(key)
    heads, rows, columns, size, _ = plans.sizes
    blocks = x[:, :, : rows * size, : columns * size].view(len(x), heads, rows, size, columns, size)
    return blocks.transpose(3, 4), (slice(None), *plans.on(x.device, _coordinates))


def _run_pack(x: Tensor, key: str) -> Tensor:
    blocks, stored = _stored_blocks(x, key)
    return blocks[stored].contiguous()


def _fake_pack(x: Tensor, key: str) -> Tensor:
    plans = lookup_for_tracing(key)
    return x.new_empty((x.shape[0], plans.nnz, plans.block, plans.block))


def _run_unpack(x: Tensor, key: str, height: int, width: int, value: float) -> Tensor:
    dense = x.new_full((x.shape[0], lookup(key).sizes[0], height, width), value)
    blocks, stored = _stored_blocks(dense, key)
    blocks[stored] = x
    return dense


def _fake_unpack(x: Tensor, key: str, height: int, width: int, value: float) -> Tensor:
    return x.new_empty((x.shape[0], lookup_for_tracing(key).sizes[0], height, width))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.plans = lookup(inputs[1])  # backward may come after the layout was dropped
    ctx.height, ctx.width = inputs[0].shape[2:]


def _pack_backward(ctx: Any, saved: tuple[Tensor, ...], grad: Tensor) -> Gradients:
    return (_unpack(grad, ctx.plans.key, ctx.height, ctx.width, 0),)


def _unpack_backward(ctx: Any, saved: tuple[Tensor, ...], grad: Tensor) -> Gradients:
    return (_pack(grad, ctx.plans.key),)


_pack = Op("blocksparse_pack(Tensor x, str layout) -> Tensor", run=_run_pack, fake=_fake_pack)
_unpack = Op(
    "blocksparse_unpack(Tensor x, str layout, SymInt height, SymInt width, Scalar value) -> Tensor",
    run=_run_unpack,
    fake=_fake_unpack,
)
_pack.differentiate(_save, _pack_backward)
_unpack.differentiate(_save, _unpack_backward)
