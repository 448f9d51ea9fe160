"""The usual layouts of sparse attention.

`length` counts tokens and is rounded up to whole blocks; every other size counts blocks. With
`causal`, no block lies above the diagonal. Random blocks differ from head to head.
"""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from thinops._checks import check_tensor
from thinops.blocksparse import _patterns
from thinops.blocksparse._layout import Layout, as_block
from thinops.blocksparse._patterns import as_count

__all__ = ["bigbird", "causal", "fixed", "from_mask", "longformer", "sliding_window", "variable"]

_MAX_BLOCKS = 2**32  # the pattern takes a byte for each


def causal(length: int, block: int, *, heads: int = 1) -> Layout:
    """The blocks on and below the diagonal."""
    n = _side(length, block, heads)
    return _finish(_patterns.band(heads, n, n, 0), block)


def sliding_window(
    length: int, block: int, *, radius: int = 1, causal: bool = False, heads: int = 1
) -> Layout:
    """The blocks within `radius` of the diagonal."""
    return longformer(length, block, radius=radius, global_blocks=(), causal=causal, heads=heads)


def longformer(
    length: int,
    block: int,
    *,
    radius: int = 1,
    global_blocks: Sequence[int] = (0,),
    causal: bool = False,
    heads: int = 1,
) -> Layout:
    """A sliding window, and the rows and columns listed in `global_blocks`."""
    return bigbird(
        length,
        block,
        radius=radius,
        global_blocks=global_blocks,
        random_blocks=0,
        causal=causal,
        heads=heads,
    )


def bigbird(
    length: int,
    block: int,
    *,
    radius: int = 1,
    global_blocks: Sequence[int] = (0,),
    random_blocks: int = 1,
    causal: bool = False,
    heads: int = 1,
    generator: torch.Generator | None = None,
) -> Layout:
    """`longformer`, and `random_blocks` drawn in each row, which may fall on its blocks."""
    n = _side(length, block, heads)
    pattern = _patterns.band(heads, n, as_count("radius", radius), radius)
    _patterns.add_lines(pattern, _listed(global_blocks), rows=True)
    _patterns.add_random_blocks(pattern, random_blocks, causal, generator)
    return _finish(pattern, block, causal)


def fixed(
    length: int,
    block: int,
    *,
    window: int = 4,
    summary: int = 1,
    patterns: int = 1,
    global_rows: bool = False,
    causal: bool = False,
    heads: int = 1,
) -> Layout:
    """Disjoint windows, whose last `summary` blocks are columns that every row sees.

    With several `patterns`, head h has its summaries (h % patterns) * summary blocks earlier.
    `global_rows` also fills the summaries' rows.
    """
    n = _side(length, block, heads)
    needed = as_count("summary", summary, 1) * as_count("patterns", patterns, 1)
    if needed > as_count("window", window, 1):
        raise ValueError(f"window must be at least summary * patterns = {needed}, got {window}")
    pattern = _patterns.windows(heads, n, [window])
    for shift in range(min(patterns, heads)):
        spans = _patterns.summary_spans(n, window, summary, shift)
        _patterns.add_lines(pattern[shift::patterns], chain(*spans), rows=global_rows)
    return _finish(pattern, block, causal)


def variable(
    length: int,
    block: int,
    *,
    windows: Sequence[int] = (4,),
    global_blocks: Sequence[int] = (0,),
    global_rows: bool = False,
    random_blocks: int = 0,
    causal: bool = False,
    heads: int = 1,
    generator: torch.Generator | None = None,
) -> Layout:
    """Disjoint windows of the listed sizes, the last repeating; the columns in `global_blocks`, and
    those rows too with `global_rows`; and `random_blocks` drawn in each row."""
    n = _side(length, block, heads)
    pattern = _patterns.windows(heads, n, _listed(windows, "windows"))
    _patterns.add_lines(pattern, _listed(global_blocks), rows=global_rows)
    _patterns.add_random_blocks(pattern, random_blocks, causal, generator)
    return _finish(pattern, block, causal)


def from_mask(mask: Tensor, block: int) -> Layout:
    """The blocks in which a bool [H, M, N] or [M, N] mask has any True."""
    check_tensor("mask", mask)
    if mask.dtype != torch.bool:
        raise TypeError(f"mask must be bool, got {mask.dtype}")
    if mask.ndim not in (2, 3):
        raise ValueError(f"mask must have shape [H, M, N] or [M, N], got {tuple(mask.shape)}")
    return Layout(_patterns.occupied_blocks(mask, as_block(block)), block)


def _side(length: int, block: int, heads: int) -> int:
    n = -(-as_count("length", length) // as_block(block))
    if max(as_count("heads", heads), 1) * n * n >= _MAX_BLOCKS:
        raise ValueError(
            f"a layout must have fewer than 2^32 blocks, stored or not, got {heads} x {n} x {n}; "
            "use a larger block, or one pattern for all heads"
        )
    return n


def _listed(values: Sequence[int], name: str = "global_blocks") -> list[int]:
    try:
        return list(values.tolist() if isinstance(values, Tensor) else values)
    except TypeError:
        raise TypeError(f"{name} must be a sequence of integers, got {values!r}") from None


def _finish(pattern: Tensor, block: int, causal: bool = False) -> Layout:
    return Layout._owning((pattern.tril_() if causal else pattern).numpy(), as_block(block))
