"""`parallel_nsa` with a process group."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from thinops._checks import check_group, offset_pair
from thinops._context_parallel.exchange import gather
from thinops._context_parallel.schedule import (
    Piece,
    Tensors,
    check_operands,
    check_part,
    check_ranks,
    check_self_attention,
    over_ranks,
    uncompiled,
)
from thinops.nsa._compress import Blocks
from thinops.nsa._mix import Gates, Pair
from thinops.nsa._parallel import _checked_pair, _checked_pooled, parallel_nsa
from thinops.nsa._pool import pooled_rows


def _whole_pooled(pooled: Any, k: Tensor, v: Tensor, whole: Blocks, group: Any) -> Pair:
    """Where no entry crosses ranks, each may give its own."""
    size, stride = whole.entry
    pooled = _checked_pair("pooled", pooled, k)
    if (
        whole.cu_k is None
        and size == stride
        and all(x.shape[1] * size == k.shape[1] for x in pooled)
    ):
        pooled = [gather(x, group) for x in pooled]
    return _checked_pooled(pooled, k, v, whole)


@uncompiled
def nsa_over_ranks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gates: Gates,
    window_kv: Pair,
    block_indices: Tensor | None,
    block_counts: int | Tensor,
    cu_seqlens: Any,
    pooled: Any,
    group: dist.ProcessGroup,
    **options: Any,
) -> Tensor:
    check_group(group)
    check_operands(q, k, v)
    cu_q, cu_k = offset_pair(cu_seqlens)
    check_self_attention(q, k, cu_q, cu_k, "parallel_nsa")
    counts = block_counts if isinstance(block_counts, Tensor) else None
    check_part("block_indices", block_indices, (*k.shape[:3], None))
    check_part("block_counts", counts, k.shape[:3])
    check_ranks(group, q, cu_q)
    block_size, compression = options["block_size"], options["compression"]
    size, stride = compression or (block_size, 0)
    if pooled is not None:
        whole = Blocks(cu_q, cu_k, None, group.size() * k.shape[1], block_size, compression)
        pooled = _whole_pooled(pooled, k, v, whole, group)

    def compute(piece: Piece, queries: Tensors, keys: Tensors) -> tuple[Tensor]:
        q, indices, counts, *gates = queries
        k, v, k_swa, v_swa = keys
        entries = pooled_rows(len(piece.keys), size, cu_k, stride)
        o = parallel_nsa(
            q, k, v, *gates, block_indices=indices,
            block_counts=block_counts if counts is None else counts,
            cu_seqlens=piece.offsets(cu_q, cu_k),
            pooled=pooled and tuple(piece.heads_of(x[:, :entries], 2) for x in pooled),
            window_kv=None if k_swa is None else (k_swa, v_swa), **options,
        )  # fmt: skip
        return (o,)

    # Only compression and top-k cost more for later queries.
    queries, keys = (q, block_indices, counts, *gates), (k, v, *window_kv)
    return over_ranks(compute, queries, keys, group, balance=gates[0] is not None)[0]
