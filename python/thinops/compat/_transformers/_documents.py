"""Where the documents that are packed in a batch's rows start. `starts` is bool [B, T]."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from thinops._dispatch import Op
from thinops.compat._transformers._errors import refuse


def fits(positions: Any, batch: int, rows: int) -> bool:
    """Positions with more axes, as images have, do not tell where documents start."""
    if not isinstance(positions, Tensor) or positions.ndim != 2:
        return False
    return positions.shape[1] == rows and positions.shape[0] in (1, batch)


def restarts(positions: Tensor, keys: Tensor | None, cached: int | Tensor) -> Tensor:
    """A document starts where the position falls, or repeats the row's lowest.

    `keys` is False for padding, which starts nothing, and covers the `cached` tokens too.
    """
    places = torch.arange(positions.shape[1], device=positions.device)
    if keys is None:
        tokens, follows_cache = torch.ones_like(positions, dtype=torch.bool), cached > 0
    else:
        tokens = keys[:, places + cached]
        in_cache = torch.arange(keys.shape[1], device=keys.device) < cached
        follows_cache = (keys & in_cache).any(1, keepdim=True)
    before = F.pad(places.where(tokens, -1).cummax(1).values, (1, 0), value=-1)[:, :-1]
    previous = positions.gather(1, before.clamp(min=0))
    lowest = positions.where(tokens, positions.amax()).amin(1, keepdim=True)
    falls = (positions < previous) | ((positions == previous) & (positions == lowest))
    return tokens & falls.where(before >= 0, (positions == 0) & follows_cache)


def starts_at(offsets: Tensor, batch: int, length: int) -> Tensor:
    """`offsets` index the rows laid end to end."""
    flat = offsets.new_zeros(batch * length + 1, dtype=torch.bool)
    flat = flat.index_fill(0, offsets.long().clamp(0, batch * length), True)
    return F.pad(flat[:-1].view(batch, length)[:, 1:], (1, 0))


def chunk_starts(starts: Tensor, keys: Tensor | None, size: int) -> Tensor:
    """Cuts each document in chunks, from its first token on."""
    places = torch.arange(starts.shape[1], device=starts.device)
    if keys is not None:
        starts = starts | (keys & (keys.cumsum(1) == 1))
    return (places - places.where(starts, 0).cummax(1).values) % size == 0


def _offsets(starts: Tensor) -> Tensor:
    with_rows = F.pad(starts[:, 1:], (1, 0), value=True).flatten()
    return F.pad(with_rows, (0, 1), value=True).nonzero().flatten()


def _new_offsets(starts: Tensor) -> Tensor:
    return starts.new_empty(torch.library.get_ctx().new_dynamic_size(min=2), dtype=torch.int64)


def _none(starts: Tensor, what: str) -> Tensor:
    if starts.any():
        refuse(what)
    return torch.zeros_like(starts)


# These wait for the device. As operators they do so inside a compiled graph too.
offsets_of: Any = Op("document_offsets(Tensor starts) -> Tensor", run=_offsets, fake=_new_offsets)
refuse_any: Any = Op(
    "refuse_documents(Tensor starts, str what) -> Tensor",
    run=_none,
    fake=lambda starts, what: torch.zeros_like(starts),
)
torch.fx.node.has_side_effect(refuse_any.registered)
