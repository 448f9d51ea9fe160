"""The pieces of the usual layouts: bool [heads, n, n] patterns, built in place."""

from collections.abc import Iterable, Sequence
from itertools import chain, repeat

import torch
from torch import Tensor

from thinops._checks import check_count

_SCORES_AT_ONCE = 1 << 20


def as_count(name: str, value: int, least: int = 0) -> int:
    check_count(name, value, least)
    return int(value)


def indices(n: int) -> Tensor:
    return torch.arange(n, device="cpu")


def band(heads: int, n: int, left: int, right: int) -> Tensor:
    pattern = torch.ones(heads, n, n, dtype=torch.bool, device="cpu")
    return pattern.tril_(min(right, n)).triu_(-min(left, n))


def windows(heads: int, n: int, sizes: Sequence[int]) -> Tensor:
    """Squares along the diagonal. The last size repeats."""
    if not sizes:
        raise ValueError("windows must hold at least one size, got none")
    sizes = [as_count("a window", size, 1) for size in sizes]
    pattern = torch.zeros(heads, n, n, dtype=torch.bool, device="cpu")
    cells, start = pattern.numpy(), 0
    for size in chain(sizes, repeat(sizes[-1])):
        if start >= n:
            break
        cells[:, start : start + size, start : start + size] = True
        start += size
    return pattern


def add_lines(pattern: Tensor, blocks: Iterable[int], *, rows: bool) -> None:
    """The listed columns, and the same rows if `rows`. Those past the edge are left out."""
    listed = [index for index in blocks if as_count("a global block", index) < pattern.shape[2]]
    pattern[:, :, listed] = True
    if rows:
        pattern[:, listed] = True


def summary_spans(n: int, window: int, count: int, shift: int) -> list[range]:
    """In each window, the `count` blocks that end `shift * count` before it does.

    A short last window has them at its own end, if they would not fit.
    """
    starts = (min(first + window - (shift + 1) * count, n - count) for first in range(0, n, window))
    return [range(max(start, 0), start + count) for start in starts]


def add_random_blocks(
    pattern: Tensor, count: int, causal: bool, generator: torch.Generator | None
) -> None:
    """`count` blocks in each row, or all that the row may have, if `causal` is applied later."""
    if as_count("random_blocks", count) == 0 or pattern.numel() == 0:
        return
    heads, n, _ = pattern.shape
    rows, columns = pattern.view(heads * n, n), indices(n)
    device = generator.device if generator else torch.device("cpu")
    # Only the CPU's generator gives the same numbers in several draws as in one.
    whole = (
        None if device.type == "cpu" else torch.rand(rows.shape, generator=generator, device=device)
    )
    step = max(_SCORES_AT_ONCE // n, 1)
    for start in range(0, heads * n, step):
        part = rows[start : start + step]
        if whole is None:
            scores = torch.rand(part.shape, generator=generator, device="cpu")
        else:
            scores = whole[start : start + step].cpu()
        if causal:
            own = torch.arange(start, start + len(part), device="cpu") % n
            scores.masked_fill_(columns > own[:, None], -1)
        part.scatter_(1, scores.topk(min(count, n)).indices, True)


def occupied_blocks(mask: Tensor, block: int) -> Tensor:
    """Whether each block of the last two axes holds a True. Those at the edges may be partial."""
    *leading, height, width = mask.shape
    padded = torch.nn.functional.pad(mask, (0, -width % block, 0, -height % block))
    rows, columns = (size // block for size in padded.shape[-2:])
    return padded.reshape(*leading, rows, block, columns, block).any(-1).any(-2)
