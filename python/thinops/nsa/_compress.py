"""The compression branch, and the choice of blocks that its probabilities make."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinops._checks import (
    Offsets,
    check_block,
    check_count,
    check_heads,
    check_tensor,
    offset_pair,
    scale_or_default,
    surely,
)
from thinops._dispatch import Op, autocast, autocast_dtype
from thinops._extension import C
from thinops.nsa._pool import pooled_offsets
from thinops.ops.attention import pooled_attention

_FEW_SLOTS = 16  # so many are kept, since a traced graph then has no size that varies with them


class Blocks(NamedTuple):
    """How queries, tokens and pooled keys line up. The offsets are all None unless packed."""

    cu_q: Any
    cu_k: Any
    cu_cmp: Any
    tokens: int
    size: int


class _TopkInputs(NamedTuple):
    q: Tensor
    k: Tensor
    lse: Tensor
    cu_q: Tensor | None
    cu_k: Tensor | None
    cu_cmp: Tensor | None
    tokens: int
    block: int
    scale: float


def _new_indices(x: _TopkInputs, slots: int) -> Tensor:
    return x.q.new_empty((*x.q.shape[:2], x.k.shape[2], slots), dtype=torch.int32)


def _run_topk(x: _TopkInputs, slots: int) -> Tensor:
    indices = _new_indices(x, slots)
    C.nsa_topk(x, indices=indices)
    return indices


_topk = Op(
    "nsa_topk({group}, SymInt slots) -> Tensor", run=_run_topk, fake=_new_indices, group=_TopkInputs
)


def _check_pooled_rows(k: Tensor, tokens: int, block_size: int) -> None:
    if surely(k.shape[1] < tokens // block_size):
        raise ValueError(
            f"the pooled keys must have a row for each of the {tokens // block_size} complete "
            f"blocks in {tokens} tokens, got {k.shape[1]}"
        )


def _line_up(
    q: Tensor, k: Tensor, tokens: int | None, block_size: int, cu_seqlens: Offsets | None
) -> Blocks:
    check_block("block_size", block_size)
    cu_q, cu_k = offset_pair(cu_seqlens)
    if (
        tokens is None
        and cu_q is None
        and surely((k.shape[1] - 1) * block_size >= torch.sym_max(q.shape[1], 1))
    ):
        raise ValueError(
            f"k has {k.shape[1]} pooled rows, more than the {q.shape[1]} tokens of q make; pass "
            "tokens, the keys' length before pooling"
        )
    if tokens is None:
        tokens = q.shape[1] if cu_q is None else (k.shape[1] + 1) * block_size
    check_count("tokens", tokens)
    if cu_q is None:
        _check_pooled_rows(k, tokens, block_size)
    cu_cmp = pooled_offsets(cu_k, tokens, block_size)
    return Blocks(cu_q, cu_k, cu_cmp, tokens, block_size)


def compress_blocks(
    q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float | None, return_lse: bool
) -> Any:
    return pooled_attention(
        q, k, v, blocks.size, blocks.tokens, scale=scale, return_lse=return_lse,
        cu_seqlens=None if blocks.cu_q is None else (blocks.cu_q, blocks.cu_k),
        cu_cmp=blocks.cu_cmp,
    )  # fmt: skip


def choose_blocks(
    q: Tensor, k: Tensor, lse: Tensor, blocks: Blocks, scale: float, slots: Any
) -> Any:
    """There may be fewer than `slots`, if the rest could only hold -1."""
    if isinstance(slots, torch.SymInt) or slots > _FEW_SLOTS:
        slots = torch.sym_min(slots, torch.sym_max(blocks.tokens // blocks.size + 1, _FEW_SLOTS))
    return _topk(q.detach(), k.detach(), lse.detach(), *blocks, scale, slots)


def compress(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tokens: int | None = None,
    *,
    block_size: int = 64,
    scale: float | None = None,
    cu_seqlens: Offsets | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention to one key and value per block. A query sees the blocks that end at or before it.

    Args:
        q: [B, TQ, HQ, K], the last TQ positions.
        k, v: [B, blocks, H, K] and [B, blocks, H, V], laid out as `pool` returns them.
        tokens: the keys' length before pooling. Defaults to TQ, and is not needed when packed.
        cu_seqlens: offsets in tokens, or a (query, key) pair of them.
        return_lse: also returns the float32 [B, TQ, HQ] log-sum-exp, which `topk` can use.

    Returns:
        o, [B, TQ, HQ, V], or (o, lse). A row that sees no block has o = 0 and lse = -inf.
    """
    check_heads(q, k, v)
    blocks = _line_up(q, k, tokens, block_size, cu_seqlens)
    return compress_blocks(q, k, v, blocks, scale, return_lse)


def topk(
    q: Tensor,
    k: Tensor,
    tokens: int | None = None,
    lse: Tensor | None = None,
    *,
    block_counts: int = 16,
    block_size: int = 64,
    scale: float | None = None,
    cu_seqlens: Offsets | None = None,
) -> Any:
    """Chooses each token's blocks by their compression probabilities, summed over its group.

    The first block, the one before the token's own and its own come first. The others follow by
    falling score, ties going to the lower block. Spare slots hold -1.

    The arguments are those of `compress`. `lse` is computed if it is not given.

    Returns:
        int32 [B, TQ, H, block_counts].
    """
    check_heads(q, k)
    check_count("block_counts", block_counts)
    dtype = autocast_dtype(q)
    q, k = autocast(q.detach(), dtype), autocast(k.detach(), dtype)
    scale = scale_or_default(scale, q)
    blocks = _line_up(q, k, tokens, block_size, cu_seqlens)
    if lse is None:
        _, lse = compress_blocks(q, k, k, blocks, scale, True)
    check_tensor("lse", lse)
    chosen = choose_blocks(q, k, lse, blocks, scale, block_counts)
    if block_counts <= _FEW_SLOTS:
        return chosen
    spare = block_counts - chosen.shape[3]
    if not torch.compiler.is_compiling() and spare == 0:
        return chosen
    return torch.nn.functional.pad(chosen, (0, spare), value=-1)
