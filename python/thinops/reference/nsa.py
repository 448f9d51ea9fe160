"""Native Sparse Attention with whole score matrices in memory."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from thinops._checks import Offsets
from thinops.reference.attention import _lengths, _places, attention


def _pair(cu_seqlens: Offsets | None) -> tuple[Any, Any]:
    return cu_seqlens if isinstance(cu_seqlens, tuple) else (cu_seqlens, cu_seqlens)


def _pooled_offsets(cu_k: Tensor | None, block_size: int) -> Tensor | None:
    if cu_k is None:
        return None
    blocks = (cu_k.diff() + block_size - 1) // block_size
    return torch.cat([blocks.new_zeros(1), blocks.cumsum(0)])


def pool(x: Tensor, *, block_size: int = 64, cu_seqlens: Tensor | None = None) -> Tensor:
    tokens = x.shape[1]
    offsets = [0, tokens] if cu_seqlens is None else cu_seqlens.tolist()
    means = [
        x[:, first : min(first + block_size, end)].mean(1, keepdim=True)
        for start, end in pairwise(offsets)
        for first in range(start, end, block_size)
    ]
    unused = 0 if cu_seqlens is None else tokens // block_size + len(offsets) - 1 - len(means)
    return torch.cat([x[:, :0], *means, x.new_zeros(x.shape[0], unused, *x.shape[2:])], 1)


def compress(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tokens: int,
    *,
    block_size: int = 64,
    scale: float | None = None,
    cu_seqlens: Offsets | None = None,
    return_lse: bool = False,
) -> Any:
    _, cu_k = _pair(cu_seqlens)
    return attention(
        q, k, v, causal=True, scale=scale, cu_seqlens=cu_seqlens, return_lse=return_lse,
        pool=block_size, tokens=tokens, cu_cmp=_pooled_offsets(cu_k, block_size),
    )  # fmt: skip


def block_scores(
    q: Tensor,
    k: Tensor,
    tokens: int,
    *,
    block_size: int = 64,
    scale: float | None = None,
    cu_seqlens: Offsets | None = None,
) -> Tensor:
    """What top-k ranks: [B, TQ, H, blocks], +inf where forced and -inf in the future."""
    cu_q, cu_k = _pair(cu_seqlens)
    blocks = (tokens + block_size - 1) // block_size
    _, key = _places(_pooled_offsets(cu_k, block_size), k)
    block = torch.arange(blocks, device=q.device)
    one_hot = (key[:, None, None] == block).to(q.dtype).expand(*k.shape[:3], blocks)
    weights: Tensor = compress(
        q, k, one_hot, tokens, block_size=block_size, scale=scale, cu_seqlens=cu_seqlens
    )
    scores = weights.unflatten(2, (k.shape[2], -1)).sum(3)

    sequence, row = _places(cu_q, q)
    shift = _lengths(cu_k, tokens, q.device) - _lengths(cu_q, q.shape[1], q.device)
    position = torch.where(sequence < 0, -1, row + shift[sequence])
    own = (position // block_size)[:, None, None]
    scores = scores.masked_fill((block == 0) | (block >= own - 1), torch.inf)
    return scores.masked_fill(block > own, -torch.inf)


def topk(q: Tensor, k: Tensor, tokens: int, *, block_counts: int = 16, **options: Any) -> Any:
    scores = block_scores(q, k, tokens, **options)
    scores = torch.nn.functional.pad(scores, (0, block_counts), value=-torch.inf)
    best, indices = scores.sort(dim=-1, descending=True, stable=True)
    return indices.masked_fill(best.isneginf(), -1)[..., :block_counts].int()


def select(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    *,
    block_counts: Tensor | None = None,
    block_size: int = 64,
    scale: float | None = None,
    cu_seqlens: Offsets | None = None,
) -> Any:
    """Listing a block n times is adding ln n to its logits."""
    _, key = _places(_pair(cu_seqlens)[1], k)
    listed = block_indices[..., None] == key // block_size
    if block_counts is not None:
        slot = torch.arange(block_indices.shape[3], device=q.device)
        listed = listed & (slot < block_counts[..., None])[..., None]
    mask = listed.sum(3).to(torch.promote_types(q.dtype, torch.float32)).log()
    mask = mask.transpose(1, 2).repeat_interleave(q.shape[2] // k.shape[2], 1)
    return attention(q, k, v, causal=True, mask=mask, scale=scale, cu_seqlens=cu_seqlens)


def parallel_nsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g_cmp: Tensor | None = None,
    g_slc: Tensor | None = None,
    g_swa: Tensor | None = None,
    *,
    block_indices: Any = None,
    block_counts: int | Tensor = 16,
    block_size: int = 64,
    window_size: int = 0,
    scale: float | None = None,
    cu_seqlens: Offsets | None = None,
) -> Any:
    options: Any = {"block_size": block_size, "scale": scale, "cu_seqlens": cu_seqlens}
    tokens, cu_k = k.shape[1], _pair(cu_seqlens)[1]
    k_pooled, v_pooled = (pool(x, block_size=block_size, cu_seqlens=cu_k) for x in (k, v))
    counts = block_counts if isinstance(block_counts, Tensor) else None
    if block_indices is None:
        slots = int(torch.as_tensor(block_counts).max())
        block_indices = topk(q, k_pooled, tokens, block_counts=slots, **options)
    o = select(q, k, v, block_indices, block_counts=counts, **options)
    if g_slc is not None:
        o = g_slc[..., None] * o
    if g_cmp is not None:
        o = o + g_cmp[..., None] * compress(q, k_pooled, v_pooled, tokens, **options)
    if g_swa is not None and window_size > 0:
        window = (window_size - 1, 0)
        near: Any = attention(q, k, v, window=window, scale=scale, cu_seqlens=cu_seqlens)
        o = o + g_swa[..., None] * near
    return o
