"""Attention to the blocks that a learned indexer chooses, as in MiniMax-M3."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from thinops._checks import (
    Offsets,
    check_block,
    check_constant,
    check_count,
    check_heads,
    check_tensor,
    offset_pair,
    scale_or_default,
)
from thinops._dispatch import autocast, autocast_dtype
from thinops.nsa._compress import useful_slots
from thinops.nsa._index_loss import summed_index_loss
from thinops.nsa._index_topk import index_topk
from thinops.nsa._select import select
from thinops.ops.attention import attend


def _check_indexer(q: Tensor, k: Tensor, q_index: Tensor, k_index: Tensor) -> None:
    """Here, because no kernel sees both the indexer and attention's operands without the loss."""
    check_tensor("q_index", q_index, "B", "TQ", "H", "DI")
    check_tensor("k_index", k_index, "B", "TK", "1 or H", "DI")
    heads, width = k.shape[2], q_index.shape[3]
    for name, x, axes, shape in (
        ("q_index", q_index, "B, TQ, H, DI", (*q.shape[:2], heads, width)),
        ("k_index", k_index, "B, TK, 1 or H, DI", (*k.shape[:2], heads, width)),
    ):
        shared = name == "k_index" and x.shape[2] == 1
        if x.shape != ((*shape[:2], 1, width) if shared else shape):
            raise ValueError(f"{name} must have shape [{axes}] = {shape}, got {tuple(x.shape)}")
        if x.dtype not in (torch.float16, torch.bfloat16, torch.float32):
            raise TypeError(f"{name} must be float16, bfloat16 or float32, got {x.dtype}")
        if x.device != q.device:
            raise ValueError(f"{name} must be on q's device, {q.device}, got {x.device}")
    if k_index.dtype != q_index.dtype:
        raise TypeError(f"k_index must have q_index's dtype, {q_index.dtype}, got {k_index.dtype}")


def _query_count(q_index: Tensor, cu_seqlens: Offsets | None) -> Any:
    """Tokens times KV heads, or 1 if there are none. Rows past the last offset are no tokens."""
    batch, rows, heads, _ = q_index.shape
    cu_q = offset_pair(cu_seqlens)[0]
    if cu_q is None:
        return torch.sym_max(batch * rows * heads, 1)
    return (cu_q[-1].clamp(max=rows) * heads).clamp(min=1)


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
    process_group: ProcessGroup | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Causal attention to the blocks of keys that an indexer chooses, and the loss that trains it.

    For each token and KV head, a block's score is the largest index_scale * q_index.k_index among
    its visible keys. The token's own block is chosen, and the best of the others.

    Args:
        q: [B, TQ, HQ, K], the last TQ positions.
        k, v: [B, TK, H, K] and [B, TK, H, V]. H divides HQ; K and V are at most 256.
        q_index, k_index: [B, TQ, H, DI] and [B, TK, 1 or H, DI], with DI at most 256. Their dtype
            may differ from q's.
        block_counts: how many blocks each token attends to, its own included.
        block_size: 16, 32, 64 or 128.
        scale: defaults to K ** -0.5.
        index_scale: defaults to DI ** -0.5.
        cu_seqlens: the [N + 1] offsets of packed sequences, or a (query, key) pair. Needs B = 1.
        dense: the warm-up, in which attention and the loss span every visible key.
        loss: whether to compute the loss.
        process_group: its ranks hold equal, consecutive parts of the tokens, and get their own rows
            of o. cu_seqlens and index_loss are those of the whole sequence.

    Returns:
        o, [B, TQ, HQ, V], which gives gradients to q, k and v alone.
        index_loss, a float32 scalar or None, which gives them to q_index and k_index alone. It is
        the mean over tokens and KV heads of KL(attention's weights, averaged over the group's
        heads || the softmax of the indexer's scores), both over the keys attended to.
    """
    check_heads(q, k, v)
    check_count("block_counts", block_counts, 1)
    check_block("block_size", block_size)
    check_constant("index_scale", index_scale)
    dtype = autocast_dtype(q)
    q, k, v, q_index, k_index = (autocast(x, dtype) for x in (q, k, v, q_index, k_index))
    _check_indexer(q, k, q_index, k_index)
    scale, index_scale = scale_or_default(scale, q), scale_or_default(index_scale, q_index)
    if process_group is not None:
        from thinops._context_parallel.indexed import indexed_over_ranks  # it imports this module

        return indexed_over_ranks(
            q, k, v, q_index, k_index, cu_seqlens, process_group, block_counts=block_counts,
            block_size=block_size, scale=scale, index_scale=index_scale, dense=dense, loss=loss,
        )  # fmt: skip

    if dense:
        indices, result = None, attend(q, k, v, scale, cu_seqlens, return_lse=loss)
    else:
        slots = useful_slots(block_counts, k.shape[1], block_size)
        indices = index_topk(
            q_index, k_index, block_counts=slots, block_size=block_size,
            scale=index_scale, cu_seqlens=cu_seqlens,
        )  # fmt: skip
        result = select(
            q, k, v, indices, block_size=block_size, scale=scale, cu_seqlens=cu_seqlens,
            return_lse=loss,
        )  # fmt: skip
    if not loss:
        return result, None
    o, lse = result
    total = summed_index_loss(
        q, k, lse, q_index, k_index, indices, block_size, scale, index_scale, cu_seqlens
    )
    return o, total / _query_count(q_index, cu_seqlens)
