"""`attention` with a process group."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from thinops._checks import check_group
from thinops._context_parallel.schedule import (
    Piece,
    Tensors,
    check_operands,
    check_part,
    check_ranks,
    check_self_attention,
    over_ranks,
    uncompiled,
    within,
)
from thinops.ops.attention import UNBOUNDED, Inputs, _forward, new_seed
from thinops.ops.merge_attention import merge_attention


def _broadcast(name: str, x: Any, axes: str, sizes: tuple[int, ...]) -> Any:
    """x with a dimension for each of `sizes`."""
    if x is None:
        return None
    pairs = zip(reversed(x.shape), reversed(sizes), strict=False)
    if x.ndim > len(sizes) or any(n not in (1, size) for n, size in pairs):
        raise ValueError(
            f"with a process_group, {name} must broadcast to {axes} = {sizes}, got {tuple(x.shape)}"
        )
    return x[(None,) * (len(sizes) - x.ndim)]


def _check_layout(x: Inputs, ranks: int) -> None:
    if x.pattern is None:
        return
    if x.q.shape[1] % x.block or x.k.shape[1] % x.block:
        raise ValueError(
            f"with a process_group, a layout's block ({x.block}) must divide each rank's length, "
            f"got {x.q.shape[1]} queries and {x.k.shape[1]} keys"
        )
    needed = tuple(ranks * y.shape[1] // x.block for y in (x.q, x.k))
    if len(x.pattern) not in (1, x.q.shape[2]) or x.pattern.shape[1:] != needed:
        raise ValueError(
            f"with a process_group, layout must cover the whole sequence, with shape "
            f"{('1 or HQ', *needed)}, got {tuple(x.pattern.shape)}"
        )


def _with_keys(x: Inputs, start: int, stop: int) -> Inputs:
    """The call on some of its keys."""
    if (start, stop) == (0, x.k.shape[1]):
        return x
    mask, pattern = x.mask, x.pattern
    if mask is not None and mask.shape[3] > 1:
        mask = mask[..., start:stop]
    if pattern is not None:
        pattern = pattern[..., start // x.block : stop // x.block].contiguous()
    return x._replace(
        k=x.k[:, start:stop], v=x.v[:, start:stop], mask=mask, pattern=pattern,
        cu_k=None if x.cu_k is None else within(x.cu_k, range(start, stop)),
    )  # fmt: skip


def _attend(x: Inputs, piece: Piece, with_lse: bool) -> tuple[Tensor, Tensor]:
    if x.dropout_p:  # ranks that share a seed must not drop the same pattern
        x = x._replace(seed=new_seed(x.q) ^ (piece.queries.start << 32))
    return _forward(*x, False, with_lse)[:2]


def _attend_ahead(x: Inputs, piece: Piece) -> tuple[Tensor, Tensor]:
    """Attention to the keys after each query. x's first key is its first query's own.

    The kernels line the last query up with the last key, so this runs backward in time. Without
    each sequence's first key, a query then lines up with the key after its own.
    """

    def reverse(offsets: Tensor, rows: int) -> Tensor:
        return F.pad(rows - offsets.flip(0), (1, 0))  # sequence 0 takes the rows that are in none

    rows, keys = x.q.shape[1], x.k.shape[1]
    cu_q = cu_k = None
    slopes = row_slopes = x.slopes
    if x.cu_q is None or x.cu_k is None:
        lengths = torch.full((len(x.q),), max(keys - 1, 0), device=x.q.device)
        row_slopes = None if slopes is None else slopes[:, None]
    else:
        cu_q, cu_k = reverse(x.cu_q, rows), reverse(x.cu_k, keys)
        lengths = F.pad((x.cu_k.diff().flip(0) - 1).clamp(min=0), (1, 0))
        if slopes is not None and len(slopes) != 1:
            sequence = torch.searchsorted(x.cu_q[1:], torch.arange(rows, device=x.q.device) + 1)
            slopes = F.pad(slopes, (0, 0, 0, 1))
            slopes, row_slopes = slopes.flip(0), slopes[sequence]
    backward_in_time = x._replace(
        q=x.q.flip(1), k=x.k.flip(1), v=x.v.flip(1), sinks=None, slopes=slopes,
        mask=None if x.mask is None else x.mask.flip(2, 3),
        pattern=None if x.pattern is None else x.pattern.flip(1, 2),
        cu_q=cu_q, cu_k=cu_k, key_lengths=lengths,
        left=UNBOUNDED if x.right == UNBOUNDED else x.right - 1, right=0,
    )  # fmt: skip
    o, lse = (y.flip(1) for y in _attend(backward_in_time, piece, True))
    return o, lse if row_slopes is None else lse - row_slopes  # each distance was one short


@uncompiled
def attend_over_ranks(x: Inputs, with_lse: bool, return_lse: bool, group: dist.ProcessGroup) -> Any:
    check_group(group)
    if x.page_table is not None:
        raise NotImplementedError(
            "page_table cannot be combined with a process_group. Attend to each rank's own pages, "
            "and join the results with merge_attention"
        )
    check_operands(x.q, x.k, x.v)
    batch, rows, heads, _ = x.q.shape
    tokens = group.size() * x.k.shape[1]
    positional = (x.left, x.right) != (UNBOUNDED, UNBOUNDED) or x.slopes is not None
    if positional:
        check_self_attention(x.q, x.k, x.cu_q, x.cu_k, "causal, window or alibi_slopes")
    if positional and x.key_lengths is not None:
        raise NotImplementedError(
            "with a process_group, key_lengths cannot be combined with causal, window or "
            "alibi_slopes. Use cu_seqlens or a mask"
        )
    check_ranks(group, x.q, x.cu_q)
    if not positional:
        check_ranks(group, x.k, x.cu_k)
    check_part("sinks", x.sinks, (heads,))
    _check_layout(x, group.size())
    sequences = batch if x.cu_q is None else len(x.cu_q) - 1
    slopes = _broadcast("alibi_slopes", x.slopes, "[sequences, HQ]", (sequences, heads))
    mask = _broadcast("mask", x.mask, "[B, HQ, own TQ, whole TK]", (batch, heads, rows, tokens))
    mask_rows = mask.transpose(1, 2) if mask is not None and mask.shape[2] > 1 else None

    def compute(piece: Piece, queries: Tensors, keys: Tensors) -> tuple[Tensor, ...]:
        (q, own_mask), (k, v) = queries, keys
        own_mask = piece.heads_of(mask, 1) if own_mask is None else own_mask.transpose(1, 2)
        if own_mask is not None and own_mask.shape[3] > 1:
            own_mask = own_mask[..., piece.keys.start : piece.keys.stop]
        pattern = piece.heads_of(x.pattern, 0)
        if pattern is not None:
            down, across = (slice(s.start // x.block, s.stop // x.block) for s in piece[:2])
            pattern = pattern[:, down, across].contiguous()
        cu_q, cu_k = piece.offsets(x.cu_q, x.cu_k) or (None, None)
        part = x._replace(
            q=q, k=k, v=v, mask=own_mask, pattern=pattern, cu_q=cu_q, cu_k=cu_k,
            sinks=piece.heads_of(x.sinks, 0), slopes=piece.heads_of(slopes, 1),
        )  # fmt: skip
        if not positional or x.right == 0:
            return _attend(part, piece, with_lse)[: 1 + return_lse]
        start, stop = (n - piece.keys.start for n in (piece.queries.start, piece.queries.stop))
        behind = _attend(_with_keys(part, 0, stop)._replace(right=0), piece, True)
        ahead = _attend_ahead(_with_keys(part, start, len(piece.keys)), piece)
        return merge_attention(*zip(behind, ahead, strict=True))[: 1 + return_lse]

    left, right = (None if side == UNBOUNDED else int(side) for side in (x.left, x.right))
    far_left, far_right = (side is None or side >= tokens // 2 for side in (left, right))
    results = over_ranks(
        compute, (x.q, mask_rows), (x.k, x.v), group,
        balance=far_left != far_right, left=left, right=right, granule=x.block or 1,
    )  # fmt: skip
    return tuple(results) if return_lse else results[0]
