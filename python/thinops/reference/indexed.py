"""Attention steered by an indexer, with whole score matrices in memory."""

import torch
from torch import Tensor

from thinops._checks import Offsets
from thinops.reference.attention import _places, attention
from thinops.reference.nsa import _pair, _positions


def _scores(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    """[B, HQ, TQ, TK]"""
    k = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
    return torch.einsum("bthd,bjhd->bhtj", q, k) * (q.shape[3] ** -0.5 if scale is None else scale)


def _chosen(scores: Tensor, visible: Tensor, block: Tensor, own: Tensor, count: int) -> Tensor:
    """Whether each key lies in one of a row's best blocks, given the keys' and the rows' blocks."""
    block = block.expand_as(scores)
    best = torch.full_like(scores, -torch.inf)
    best.scatter_reduce_(3, block, scores.masked_fill(~visible, -torch.inf), "amax")
    best.masked_fill_(torch.arange(best.shape[3], device=own.device) == own[:, None], torch.inf)
    rank = best.argsort(dim=3, descending=True, stable=True).argsort(dim=3)
    return rank.gather(3, block) < count


def _log_softmax(scores: Tensor, kept: Tensor) -> Tensor:
    """Finite everywhere, so that no gradient is NaN. Only its kept entries mean anything."""
    hidden = ~kept & kept.any(-1, keepdim=True)
    return scores.masked_fill(hidden, -torch.inf).log_softmax(-1).masked_fill(~kept, 0)


def indexed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_index: Tensor,
    k_index: Tensor,
    *,
    block_counts: int = 16,
    block_size: int = 128,
    scale: float | None = None,
    index_scale: float | None = None,
    cu_seqlens: Offsets | None = None,
    dense: bool = False,
    loss: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """The blocks are chosen in float64, so that every dtype has the same ones."""
    heads, group = k.shape[2], q.shape[2] // k.shape[2]
    sequence, position = _positions(q, k.shape[1], cu_seqlens)
    owner, key = _places(_pair(cu_seqlens)[1], k)
    kept = (sequence[:, None] == owner) & (key <= position[:, None])
    if not dense:
        exact = _scores(q_index.detach().double(), k_index.detach().double(), index_scale)
        kept = kept & _chosen(exact, kept, key // block_size, position // block_size, block_counts)
    kept = kept.expand(len(q), heads, -1, -1)
    mask = kept.repeat_interleave(group, 1)
    o = attention(q, k, v, mask=mask, scale=scale)
    assert isinstance(o, Tensor)
    if not loss:
        return o, None

    weights = _log_softmax(_scores(q.detach(), k.detach(), scale), mask).exp() * mask
    target = weights.unflatten(1, (heads, group)).mean(2)
    log_probabilities = _log_softmax(_scores(q_index, k_index, index_scale), kept)
    terms = torch.xlogy(target, target) - target * log_probabilities
    total = terms.sum(dtype=torch.promote_types(terms.dtype, torch.float32))
    return o, total / max(len(q) * heads * int((sequence >= 0).sum()), 1)
