"""The selection branch as a function of its own."""

from typing import Any

from torch import Tensor

from thinops._checks import (
    Offsets,
    check_block,
    check_heads,
    check_tensor,
    offset_pair,
    scale_or_default,
)
from thinops._dispatch import autocast, autocast_dtype
from thinops.nsa._compress import Blocks
from thinops.nsa._mix import select_and_mix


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
    """Causal attention to the listed blocks of keys, under one softmax.

    Args:
        q: [B, TQ, HQ, K], the last TQ positions.
        k, v: [B, TK, H, K] and [B, TK, H, V]. H divides HQ; K and V are at most 256.
        block_indices: int32 or int64 [B, TQ, H, S], in any order. Negative and future blocks are
            skipped, and a block listed n times counts n times.
        block_counts: integers [B, TQ, H]. Keeps each row's first n slots.
        block_size: 16, 32, 64 or 128.
        scale: defaults to K ** -0.5.
        cu_seqlens: the [N + 1] offsets of packed sequences, or a (query, key) pair. Needs B = 1.
        return_lse: also returns the float32 [B, TQ, HQ] log-sum-exp, which is differentiable.

    Returns:
        o, [B, TQ, HQ, V], or (o, lse). A row with no usable slot has o = 0 and lse = -inf.
    """
    check_heads(q, k, v)
    check_block("block_size", block_size)
    if block_counts is not None:
        check_tensor("block_counts", block_counts)
    dtype = autocast_dtype(q)
    q, k, v = autocast(q, dtype), autocast(k, dtype), autocast(v, dtype)
    cu_q, cu_k = offset_pair(cu_seqlens)
    blocks = Blocks(cu_q, cu_k, None, k.shape[1], block_size)
    scale = scale_or_default(scale, q)
    return select_and_mix(
        q, k, v, block_indices, block_counts, blocks, scale, return_lse=bool(return_lse)
    )
