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
from thinops.nsa._pool import check_stride, complete_entries, pooled_offsets
from thinops.ops.attention import pooled_attention

_FEW_SLOTS = 16  # so many are kept, since a traced graph then has no size that varies with them


Compression = tuple[int, int]  # the size of an entry, and the stride


class Blocks(NamedTuple):
    """How queries, tokens and pooled keys line up. The offsets are all None unless packed.

    A row sees an entry size - stride tokens after the entry's first stride. So attention serves it
    as a key that pools one stride, in sequences that are so many tokens shorter.
    """

    cu_q: Any
    cu_k: Any
    cu_cmp: Any
    tokens: int
    size: int
    compression: Compression | None = None
    cu_shortened: Any = None  # the offsets of those shorter sequences, if there is an overlap

    @property
    def entry(self) -> Compression:
        return self.compression or (self.size, self.size)

    def for_attention(self) -> tuple[int, Any, Any]:
        """Its pool, tokens and cu_k."""
        size, stride = self.entry
        if size == stride:
            return stride, self.tokens, self.cu_k
        if self.cu_q is None:
            return stride, torch.sym_max(self.tokens - (size - stride), 0), None
        return stride, self.tokens, self.cu_shortened

    def trimmed(self, pooled: Tensor) -> Tensor:
        """With a stride of 1 attention does not pool, and counts tokens by the rows of k."""
        stride, tokens, _ = self.for_attention()
        return pooled[:, :tokens] if stride == 1 and self.cu_q is None else pooled


def checked_compression(compression: Any, block_size: int) -> Compression | None:
    if compression is None:
        return None
    if not isinstance(compression, tuple | list) or len(compression) != 2:
        raise TypeError(f"compression must be a pair (size, stride), got {compression!r}")
    size, stride = compression
    check_count("the size in compression", size, least=1)
    check_stride(stride, "the size in compression", size)
    check_stride(stride, "block_size", block_size)
    return size, stride


def blocks_of(
    cu_q: Any, cu_k: Any, tokens: int, block_size: int, compression: Compression | None
) -> Blocks:
    size, stride = compression or (block_size, 0)
    cu_cmp = pooled_offsets(cu_k, tokens, size, stride)
    shortened = pooled_offsets(cu_k, tokens, size - stride + 1, 1) if 0 < stride < size else None
    return Blocks(cu_q, cu_k, cu_cmp, tokens, block_size, compression, shortened)


class _TopkInputs(NamedTuple):
    q: Tensor
    k: Tensor
    lse: Tensor
    cu_q: Tensor | None
    cu_k: Tensor | None
    cu_cmp: Tensor | None
    tokens: int
    block: int
    size: int
    stride: int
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


def _line_up(
    q: Tensor,
    k: Tensor,
    tokens: int | None,
    block_size: int,
    cu_seqlens: Offsets | None,
    compression: Compression | None,
) -> Blocks:
    cu_q, cu_k = offset_pair(cu_seqlens)
    size, stride = compression or (block_size, block_size)
    if (
        tokens is None
        and cu_q is None
        and surely((k.shape[1] - 1) * stride >= torch.sym_max(q.shape[1], 1))
    ):
        raise ValueError(
            f"k has {k.shape[1]} pooled rows, more than the {q.shape[1]} tokens of q make; pass "
            "tokens, the keys' length before pooling"
        )
    if tokens is None:
        tokens = q.shape[1] if cu_q is None else (k.shape[1] + 1) * stride
    check_count("tokens", tokens)
    needed = complete_entries(tokens, size, stride)
    if cu_q is None and surely(k.shape[1] < needed):
        raise ValueError(
            f"the pooled keys must have a row for each of the {needed} complete "
            f"blocks in {tokens} tokens, got {k.shape[1]}"
        )
    return blocks_of(cu_q, cu_k, tokens, block_size, compression)


def compress_blocks(
    q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float | None, return_lse: bool
) -> Any:
    stride, tokens, cu_k = blocks.for_attention()
    return pooled_attention(
        q, blocks.trimmed(k), blocks.trimmed(v), stride, tokens, scale=scale, return_lse=return_lse,
        cu_seqlens=None if blocks.cu_q is None else (blocks.cu_q, cu_k), cu_cmp=blocks.cu_cmp,
    )  # fmt: skip


def useful_slots(slots: Any, tokens: int, block_size: int) -> Any:
    """`slots`, less most of those that so few tokens cannot fill."""
    if isinstance(slots, torch.SymInt) or slots > _FEW_SLOTS:
        return torch.sym_min(slots, torch.sym_max(tokens // block_size + 1, _FEW_SLOTS))
    return slots


def choose_blocks(
    q: Tensor, k: Tensor, lse: Tensor, blocks: Blocks, scale: float, slots: Any
) -> Any:
    """There may be fewer than `slots`, if the rest could only hold -1."""
    slots = useful_slots(slots, blocks.tokens, blocks.size)
    return _topk(q.detach(), k.detach(), lse.detach(), *blocks[:5], *blocks.entry, scale, slots)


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
    stride: int | None = None,
) -> Any:
    """Attention to one key and value per block. A query sees the blocks that end at or before it.

    Args:
        q: [B, TQ, HQ, K], the last TQ positions.
        k, v: [B, blocks, H, K] and [B, blocks, H, V], laid out as `pool` returns them.
        tokens: the keys' length before pooling. Defaults to TQ, and is not needed when packed.
        cu_seqlens: offsets in tokens, or a (query, key) pair of them.
        return_lse: also returns the float32 [B, TQ, HQ] log-sum-exp, which `topk` can use.
        stride: as for `pool`. With it, block_size may be any multiple of it.

    Returns:
        o, [B, TQ, HQ, V], or (o, lse). A row that sees no block has o = 0 and lse = -inf.
    """
    check_heads(q, k, v)
    if stride is None:
        check_block("block_size", block_size)
    else:
        check_count("block_size", block_size, least=1)
        check_stride(stride, "block_size", block_size)
    compression = None if stride is None else (block_size, stride)
    blocks = _line_up(q, k, tokens, block_size, cu_seqlens, compression)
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
    compression: Compression | None = None,
) -> Any:
    """Chooses each token's blocks by their compression probabilities, summed over its group.

    The first block, the one before the token's own and its own come first. The others follow by
    falling score, ties going to the lower block. Spare slots hold -1.

    The arguments are those of `compress`. `lse` is computed if it is not given. With
    `compression`, the (block_size, stride) that k was pooled with, each row of k counts toward a
    block once for each stride that they share.

    Returns:
        int32 [B, TQ, H, block_counts].
    """
    check_heads(q, k)
    check_count("block_counts", block_counts)
    dtype = autocast_dtype(q)
    q, k = autocast(q.detach(), dtype), autocast(k.detach(), dtype)
    scale = scale_or_default(scale, q)
    check_block("block_size", block_size)
    compression = checked_compression(compression, block_size)
    blocks = _line_up(q, k, tokens, block_size, cu_seqlens, compression)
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
