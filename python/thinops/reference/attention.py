"""Attention with the whole score matrix in memory."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from thinops._checks import Offsets
from thinops.blocksparse import Layout
from thinops.ops.attention import Window


def _places(offsets: Tensor | None, x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's sequence (-1 past the last offset) and its index in that sequence."""
    index = torch.arange(x.shape[1], device=x.device)
    if offsets is None:
        return torch.zeros_like(index), index
    sequence = torch.full_like(index, -1)
    for n, (start, end) in enumerate(pairwise(offsets.tolist())):
        sequence[start:end] = n
        index[start:end] -= start
    return sequence, index


def _lengths(offsets: Tensor | None, rows: int, device: torch.device) -> Tensor:
    """Each sequence's length, and a last 0 for the rows that are in none."""
    lengths = [rows] if offsets is None else offsets.diff().tolist()
    return torch.tensor([*lengths, 0], device=device)


def _unpaged(cache: Tensor, page_table: Tensor, packed: bool) -> Tensor:
    """Every sequence's pages in order. An entry that names no page gives some other."""
    rows = cache[page_table.long().clamp(0, len(cache) - 1)].flatten(1, 2)
    return rows.flatten(0, 1)[None] if packed else rows


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    mask: Tensor | None = None,
    layout: Layout | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    cu_seqlens: Offsets | None = None,
    return_lse: bool = False,
    sinks: Tensor | None = None,
    key_lengths: Tensor | None = None,
    page_table: Tensor | None = None,
    dropout: Tensor | None = None,
    pool: int = 1,
    tokens: int | None = None,
    cu_cmp: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`dropout` is a [B, HQ, TQ, TK] factor on the weights. With `pool`, `tokens` and `cu_cmp`,
    `causal=True` gives `pooled_attention`.
    """
    cu_q, cu_k = cu_seqlens if isinstance(cu_seqlens, tuple) else (cu_seqlens, cu_seqlens)
    if page_table is not None:
        k, v = (_unpaged(x, page_table, cu_q is not None) for x in (k, v))
    if page_table is not None and cu_q is not None:
        sequences = len(page_table)
        cu_k = torch.arange(sequences + 1) * (k.shape[1] // max(sequences, 1))
        if mask is not None and mask.shape[-1] > 1:
            mask = mask.tile(sequences)
    if tokens is None:
        tokens, cu_cmp = k.shape[1], cu_k
    q_sequence, row = _places(cu_q, q)
    k_sequence, key = _places(cu_cmp, k)
    # By batch entry and sequence.
    k_tokens, present = _lengths(cu_k, tokens, q.device)[None], k_sequence[None] >= 0
    if key_lengths is not None:
        lengths = pad(key_lengths[:, None] if cu_q is None else key_lengths[None], (0, 1))
        present = key < lengths[:, k_sequence]
        k, v = (x.masked_fill(~present[..., None, None], 0) for x in (k, v))
        k_tokens = lengths if pool == 1 else k_tokens
    shift = k_tokens - _lengths(cu_q, q.shape[1], q.device)
    ahead = (key + 1) * pool - 1 - (row + shift[:, q_sequence])[:, None, :, None]

    visible = (q_sequence[:, None] == k_sequence) & present[:, None, None]
    left, right = window or (None, None)
    if causal:
        visible = visible & (ahead <= 0)
    if left is not None:
        visible = visible & (ahead >= -left)
    if right is not None:
        visible = visible & (ahead <= right)
    if layout is not None:
        pattern = layout._pattern_on(q.device)
        visible = visible & pattern[:, row[:, None] // layout.block, key // layout.block]

    group = q.shape[2] // max(k.shape[2], 1)
    k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    logits = torch.einsum("bthd,bjhd->bhtj", q, k) * scale
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    if alibi_slopes is not None:
        slopes = torch.atleast_2d(alibi_slopes).to(torch.promote_types(q.dtype, torch.float32))
        by_row = slopes[:, :, None]
        if cu_q is not None and len(slopes) > 1:
            by_row = slopes[q_sequence].T
        logits = logits - (by_row[..., None] * ahead.abs()).to(q.dtype)
    if mask is not None and mask.dtype == torch.bool:
        visible = visible & mask
    elif mask is not None:
        logits = logits + mask

    logits = logits.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        column = sinks[:, None, None].expand(*logits.shape[:3], 1)
        column = column.masked_fill(q_sequence[:, None] < 0, -torch.inf)
        logits = torch.cat([logits, column.to(logits.dtype)], -1)
    empty = logits.isneginf().all(-1, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    weights = logits.softmax(-1).masked_fill(empty, 0)[..., : k.shape[1]]
    dropped = weights if dropout is None else weights * dropout
    o = torch.einsum("bhtj,bjhd->bthd", dropped.to(v.dtype), v)
    if not return_lse:
        return o
    return o, logits.logsumexp(-1).masked_fill(empty[..., 0], -torch.inf).transpose(1, 2)
