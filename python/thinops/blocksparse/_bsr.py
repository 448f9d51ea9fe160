"""Between packed tensors and torch's BSR tensors, which keep their blocks in the same order."""

import math

import torch
from torch import Tensor

from thinops._checks import BLOCK_SIZES
from thinops.blocksparse._layout import Layout, PatternLike, as_layout
from thinops.blocksparse._packing import check_packed


def to_bsr(x: Tensor, layout: Layout | PatternLike, block: int | None = None) -> Tensor:
    """A packed tensor as a [Z, H, M, N] BSR tensor. torch needs as many blocks in every head."""
    layout = as_layout(layout, block)
    check_packed(x, layout)
    pattern, batch, size = layout.pattern, len(x), layout.block
    heads, rows, columns = layout.shape
    counts = pattern.sum((1, 2)).tolist()
    if len(set(counts)) > 1:
        raise ValueError(f"BSR needs the same number of blocks in every head, got {counts}")
    count = max(counts, default=0)
    starts = torch.nn.functional.pad(pattern.sum(2).cumsum(1), (1, 0))
    indices = pattern.nonzero()[:, 2].view(heads, count)
    return torch.sparse_bsr_tensor(
        starts.to(x.device).repeat(batch, 1, 1),
        indices.to(x.device).repeat(batch, 1, 1),
        x.reshape(batch, heads, count, size, size),
        (batch, heads, rows * size, columns * size),
        check_invariants=False,
    )


def from_bsr(x: Tensor) -> tuple[Tensor, Layout]:
    """The packed tensor and layout of a BSR tensor that is [M, N], [H, M, N] or [Z, H, M, N].

    This reads the indices on the host.
    """
    if not isinstance(x, Tensor) or x.layout != torch.sparse_bsr:
        raise TypeError(f"x must be a BSR tensor, got {getattr(x, 'layout', type(x).__name__)}")
    if x.ndim > 4 or x.dense_dim():
        raise ValueError(f"x must be [M, N], [H, M, N] or [Z, H, M, N], got {tuple(x.shape)}")
    values = x.values()
    count, size, width = values.shape[-3:]
    if size != width or size not in BLOCK_SIZES:
        raise ValueError(f"x must have square blocks of 16, 32, 64 or 128, got {size} x {width}")
    batch, heads = (1, 1, *x.shape[:-2])[-2:]
    patterns = _patterns_of(x, size).view(batch, heads, x.shape[-2] // size, x.shape[-1] // size)
    if not patterns.eq(patterns[:1]).all():
        raise ValueError("x must have the same blocks in every batch entry")
    return values.reshape(batch, heads * count, size, size), Layout(patterns.any(0), size)


def _patterns_of(x: Tensor, size: int) -> Tensor:
    """A row for each matrix, with a bool for each of its blocks."""
    matrices, rows, columns = math.prod(x.shape[:-2]), x.shape[-2] // size, x.shape[-1] // size
    starts = x.crow_indices().cpu().long().reshape(matrices, rows + 1)
    indices = x.col_indices().cpu().long().reshape(matrices, x.col_indices().shape[-1])
    numbers = torch.arange(indices.shape[1], device="cpu").repeat(matrices, 1)
    row = torch.searchsorted(starts, numbers, right=True) - 1
    places = row * columns + indices
    inside = (row >= 0) & (row < rows) & (indices >= 0) & (indices < columns)
    if not (inside.all() and places.diff().gt(0).all()):
        raise ValueError("x must have indices that are in range, and ascending in each row")
    return torch.zeros(matrices, rows * columns, dtype=torch.bool, device="cpu").scatter(
        1, places, True
    )
