"""The pieces that the usual layouts are made of, as bool [n, n] patterns of blocks."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from thinops._checks import check_count


def as_count(name: str, value: int, least: int = 0) -> int:
    check_count(name, value, least)
    return int(value)


def indices(n: int) -> Tensor:
    return torch.arange(n, device="cpu")


def band(n: int, left: int, right: int) -> Tensor:
    ahead = indices(n) - indices(n)[:, None]
    return (ahead >= -left) & (ahead <= right)


def windows(n: int, sizes: Sequence[int]) -> Tensor:
    """Squares along the diagonal. The last size repeats."""
    if not sizes:
        raise ValueError("windows must hold at least one size, got none")
    ends = torch.tensor([as_count("a window", s, 1) for s in sizes], device="cpu").cumsum(0)
    repeats = (indices(n) - ends[-1]).clamp(min=0) // sizes[-1]
    window = torch.bucketize(indices(n), ends, right=True) + repeats
    return window == window[:, None]


def lines(n: int, blocks: Iterable[int], *, rows: bool) -> Tensor:
    """The listed columns, and the same rows if `rows`. Those past the edge are left out."""
    listed = torch.zeros(n, dtype=torch.bool, device="cpu")
    listed[[index for index in blocks if as_count("a global block", index) < n]] = True
    return listed | (listed & rows)[:, None]


def summary_spans(n: int, window: int, count: int, shift: int) -> list[range]:
    """In each window, the `count` blocks that end `shift * count` before it does.

    A short last window has them at its own end, if they would not fit.
    """
    starts = (min(first + window - (shift + 1) * count, n - count) for first in range(0, n, window))
    return [range(max(start, 0), start + count) for start in starts]


def random_blocks(
    heads: int, n: int, count: int, causal: bool, generator: torch.Generator | None
) -> Tensor:
    """[heads, n, n], with `count` blocks in each row, or all that the row may have."""
    pattern = torch.zeros(heads, n, n, dtype=torch.bool, device="cpu")
    if as_count("random_blocks", count) == 0:
        return pattern
    device = generator.device if generator else "cpu"
    scores = torch.rand(heads, n, n, generator=generator, device=device).cpu()
    allowed = band(n, n, 0 if causal else n)
    chosen = scores.masked_fill(~allowed, -1).topk(min(count, n)).indices
    return pattern.scatter(2, chosen, True) & allowed


def occupied_blocks(mask: Tensor, block: int) -> Tensor:
    """Whether each block of the last two axes holds a True. Those at the edges may be partial."""
    *leading, height, width = mask.shape
    padded = torch.nn.functional.pad(mask, (0, -width % block, 0, -height % block))
    rows, columns = (size // block for size in padded.shape[-2:])
    return padded.reshape(*leading, rows, block, columns, block).any(-1).any(-2)
