"""`indexed_attention` with a process group."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from thinops._checks import check_group, offset_pair
from thinops._context_parallel.exchange import gather
from thinops._context_parallel.schedule import (
    Piece,
    Tensors,
    check_operands,
    check_ranks,
    check_self_attention,
    over_ranks,
    uncompiled,
)
from thinops.nsa._indexed import _query_count, indexed_attention


@uncompiled
def indexed_over_ranks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_index: Tensor,
    k_index: Tensor,
    cu_seqlens: Any,
    group: dist.ProcessGroup,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    check_group(group)
    check_operands(q, k, v)
    cu_q, cu_k = offset_pair(cu_seqlens)
    check_self_attention(q, k, cu_q, cu_k, "indexed_attention")
    check_ranks(group, q, cu_q)
    totals = []

    def compute(piece: Piece, queries: Tensors, keys: Tensors) -> tuple[Tensor]:
        (q, q_index), (k, v, k_index) = queries, keys
        offsets = piece.offsets(cu_q, cu_k)
        o, loss = indexed_attention(q, k, v, q_index, k_index, cu_seqlens=offsets, **options)
        if loss is not None:
            totals.append(loss * _query_count(q_index, offsets))
        return (o,)

    o = over_ranks(compute, (q, q_index), (k, v, k_index), group, balance=True)[0]
    if not totals:
        return o, None
    own = torch.stack(totals).sum()
    # The value is that of all ranks. Each passes the gradient on to the pieces that it computed.
    total = gather(own.detach().view(1, 1), group).sum() + (own - own.detach())
    whole = q_index.new_empty(len(q), group.size() * q.shape[1], k.shape[2], 0)
    return o, total / _query_count(whole, cu_q)
