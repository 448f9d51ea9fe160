"""The indexer's choice of blocks, by their best token."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinops._checks import Offsets, check_block, check_count, check_tensor, offset_pair
from thinops._dispatch import Op
from thinops._extension import C


class _Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    cu_q: Tensor | None
    cu_k: Tensor | None
    block: int
    scale: float


def _new_indices(x: _Inputs, slots: int) -> Tensor:
    return x.q.new_empty((*x.q.shape[:3], slots), dtype=torch.int32)


def _run(x: _Inputs, slots: int) -> Tensor:
    indices = _new_indices(x, slots)
    C.nsa_index_topk(x, indices=indices)
    return indices


_index_topk = Op(
    "nsa_index_topk({group}, SymInt slots) -> Tensor", run=_run, fake=_new_indices, group=_Inputs
)


def index_topk(
    q_index: Tensor,
    k_index: Tensor,
    *,
    block_counts: int,
    block_size: int,
    scale: float,
    cu_seqlens: Offsets | None = None,
) -> Any:
    """A row's own block, then the earlier ones by their largest scale * q_index.k_index.

    Ties go to the lower block, and spare slots hold -1.

    Args:
        q_index: [B, TQ, H, DI], the last TQ positions.
        k_index: [B, TK, heads, DI], in the same dtype. Its heads divide H.

    Returns:
        int32 [B, TQ, H, block_counts].
    """
    check_tensor("q_index", q_index, "B", "TQ", "H", "DI")
    check_tensor("k_index", k_index, "B", "TK", "1 or H", "DI")
    check_count("block_counts", block_counts)
    check_block("block_size", block_size)
    cu_q, cu_k = offset_pair(cu_seqlens)
    return _index_topk(
        q_index.detach(), k_index.detach(), cu_q, cu_k, block_size, scale, block_counts
    )
