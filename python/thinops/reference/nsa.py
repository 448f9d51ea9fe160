"""Native Sparse Attention with whole score matrices in memory."""

from typing import Any

import torch
from torch import Tensor

from thinops._checks import Offsets
from thinops.reference.attention import _lengths, _places, attention


def _pair(cu_seqlens: Offsets | None) -> tuple[Any, Any]:
    return cu_seqlens if isinstance(cu_seqlens, tuple) else (cu_seqlens, cu_seqlens)


def _entries(
    cu_k: Tensor | None, tokens: int, size: int, stride: int | None
) -> list[tuple[int, int, int]]:
    """The sequence of each pooled row, and its first token and end within that sequence."""
    lengths = [tokens] if cu_k is None else cu_k.diff().tolist()
    return [
        (n, first, min(first + size, length))
        for n, length in enumerate(lengths)
        for first in (range(0, length - size + 1, stride) if stride else range(0, length, size))
    ]


def pool(
    x: Tensor, *, block_size: int = 64, cu_seqlens: Tensor | None = None, stride: int | None = None
) -> Tensor:
    tokens = x.shape[1]
    starts = [0] if cu_seqlens is None else cu_seqlens[:-1].tolist()
    means = [
        x[:, starts[n] + first : starts[n] + end].mean(1, keepdim=True)
        for n, first, end in _entries(cu_seqlens, tokens, block_size, stride)
    ]
    unused = (
        0 if cu_seqlens is None else tokens // (stride or block_size) + len(starts) - len(means)
    )
    return torch.cat([x[:, :0], *means, x.new_zeros(x.shape[0], unused, *x.shape[2:])], 1)


def _positions(q: Tensor, tokens: int, cu_seqlens: Offsets | None) -> tuple[Tensor, Tensor]:
    """Each query's sequence and position, which are -1 past the last offset."""
    cu_q, cu_k = _pair(cu_seqlens)
    sequence, row = _places(cu_q, q)
    shift = _lengths(cu_k, tokens, q.device) - _lengths(cu_q, q.shape[1], q.device)
    return sequence, torch.where(sequence < 0, -1, row + shift[sequence])


def _entry_places(
    k: Tensor, tokens: int, size: int, stride: int | None, cu_seqlens: Offsets | None
) -> tuple[Tensor, Tensor]:
    """The sequence and first token of each row of k. A row that is no entry is in no sequence."""
    entries = _entries(_pair(cu_seqlens)[1], tokens, size, stride)
    places = torch.tensor([*entries, *[(-1, 0, 0)] * (k.shape[1] + 1)], device=k.device)
    return places[: k.shape[1], 0], places[: k.shape[1], 1]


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
    stride: int | None = None,
) -> Any:
    sequence, position = _positions(q, tokens, cu_seqlens)
    owner, first = _entry_places(k, tokens, block_size, stride, cu_seqlens)
    seen = (sequence[:, None] == owner) & (first + block_size - 1 <= position[:, None])
    return attention(q, k, v, mask=seen, scale=scale, return_lse=return_lse)


def block_scores(
    q: Tensor,
    k: Tensor,
    tokens: int,
    *,
    block_size: int = 64,
    scale: float | None = None,
    cu_seqlens: Offsets | None = None,
    compression: tuple[int, int] | None = None,
) -> Tensor:
    """What top-k ranks: [B, TQ, H, blocks], +inf where forced and -inf in the future."""
    size, stride = compression or (block_size, None)
    block = torch.arange((tokens + block_size - 1) // block_size, device=q.device)
    first = _entry_places(k, tokens, size, stride, cu_seqlens)[1][:, None, None]
    common = (first + size).minimum((block + 1) * block_size) - first.maximum(block * block_size)
    shares = (common.clamp(min=0) // (stride or size)).to(q.dtype).expand(*k.shape[:3], -1)
    weights: Tensor = compress(
        q, k, shares, tokens, block_size=size, scale=scale, cu_seqlens=cu_seqlens, stride=stride
    )
    scores = weights.unflatten(2, (k.shape[2], -1)).sum(3)

    own = (_positions(q, tokens, cu_seqlens)[1] // block_size)[:, None, None]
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
    return_lse: bool = False,
) -> Any:
    """Listing a block n times is adding ln n to its logits."""
    _, key = _places(_pair(cu_seqlens)[1], k)
    listed = block_indices[..., None] == key // block_size
    if block_counts is not None:
        slot = torch.arange(block_indices.shape[3], device=q.device)
        listed = listed & (slot < block_counts[..., None])[..., None]
    mask = listed.sum(3).to(torch.promote_types(q.dtype, torch.float32)).log()
    mask = mask.transpose(1, 2).repeat_interleave(q.shape[2] // k.shape[2], 1)
    return attention(
        q, k, v, causal=True, mask=mask, scale=scale, cu_seqlens=cu_seqlens, return_lse=return_lse
    )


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
    pooled: Any = None,
    compression: tuple[int, int] | None = None,
    window_kv: tuple[Tensor, Tensor] | None = None,
) -> Any:
    options: Any = {"block_size": block_size, "scale": scale, "cu_seqlens": cu_seqlens}
    tokens, cu_k = k.shape[1], _pair(cu_seqlens)[1]
    size, stride = compression or (block_size, None)
    pooling: Any = {"block_size": size, "stride": stride}
    k_pooled, v_pooled = pooled or (pool(x, cu_seqlens=cu_k, **pooling) for x in (k, v))
    counts = block_counts if isinstance(block_counts, Tensor) else None
    if block_indices is None:
        slots = int(torch.as_tensor(block_counts).max())
        block_indices = topk(
            q, k_pooled, tokens, block_counts=slots, compression=compression, **options
        )
    o = select(q, k, v, block_indices, block_counts=counts, **options)
    if g_slc is not None:
        o = g_slc[..., None] * o
    if g_cmp is not None:
        o = o + g_cmp[..., None] * compress(q, k_pooled, v_pooled, tokens, **options | pooling)
    if g_swa is not None and window_size > 0:
        window = (window_size - 1, 0)
        k, v = window_kv or (k, v)
        near: Any = attention(q, k, v, window=window, scale=scale, cu_seqlens=cu_seqlens)
        o = o + g_swa[..., None] * near
    return o
