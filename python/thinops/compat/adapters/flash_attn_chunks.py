"""FlashAttention-3's `attention_chunk` and `seqused_q`, as shorter sequences on the device."""

from typing import Any

import torch
from torch import Tensor

from thinops._checks import check_heads, check_tensor
from thinops.ops.attention import attend

SERVES: dict[str, dict[str, object]] = {}


def _check_lengths(cu_q: Tensor, cu_k: Tensor | None, **lengths: Tensor | None) -> None:
    check_tensor("cu_seqlens_q", cu_q, "N + 1")
    for name, x in {"cu_seqlens_k": cu_k, **lengths}.items():
        if x is not None:
            check_tensor(name, x, "N")
            if len(x) != (count := len(cu_q) - (name != "cu_seqlens_k")):
                raise ValueError(f"{name} must have {count} entries, got {len(x)}")


def _used(offsets: Tensor, lengths: Tensor | None) -> Tensor:
    return offsets.diff() if lengths is None else lengths.clamp(min=0).minimum(offsets.diff())


def without_unused_queries(
    cu_q: Tensor, cu_k: Tensor, used_q: Tensor, used_k: Tensor | None
) -> tuple[Any, Tensor]:
    """The offsets with which each sequence is followed by one of its unused queries and keys.

    Gives also the key lengths, which are 0 for those.
    """
    _check_lengths(cu_q, cu_k, seqused_q=used_q, seqused_k=used_k)
    used_q, used_k = _used(cu_q, used_q), _used(cu_k, used_k)
    offsets = [
        torch.cat([torch.stack([cu[:-1], cu[:-1] + used], 1).flatten(), cu[-1:]]).long()
        for cu, used in ((cu_q, used_q), (cu_k, used_k))
    ]
    return tuple(offsets), torch.stack([used_k, torch.zeros_like(used_k)], 1).flatten()


def _cut(cu_q: Tensor, lengths: Tensor, size: int, rows: int) -> tuple[Tensor, ...]:
    """Cuts each sequence in a first piece, which sees no key, and the chunks that hold its queries.

    Gives each piece's sequence, first query, first key in that sequence, and number of keys. Their
    count depends on shapes alone, and the spare ones are empty.
    """
    queries = cu_q.diff()
    skipped = (lengths - queries).clamp(min=0) // size
    counts = (lengths + size - 1) // size - skipped + 1
    ends = counts.cumsum(0)
    piece = torch.arange(rows // size + 3 * len(lengths), device=cu_q.device)
    sequence = torch.searchsorted(ends, piece, right=True).clamp(max=len(lengths) - 1)
    place = piece - (ends - counts)[sequence]
    length, queries = lengths[sequence], queries[sequence]
    key = ((skipped[sequence] + place - 1) * size).minimum(length)
    query = (key - length + queries).clamp(min=0).where(key < length, queries)
    kept = place > 0
    return (
        sequence,
        cu_q[sequence] + query * kept,
        key * kept,
        (length - key).clamp(max=size) * kept,
    )


def attend_in_chunks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    size: int,
    *,
    cu_seqlens: Any,
    key_lengths: Tensor | None = None,
    page_table: Tensor | None = None,
    **options: Any,
) -> Any:
    """`attend`, where a query sees only those keys that share its position's chunk of `size`."""
    check_heads(q, k, v)
    cu_q, cu_k = cu_seqlens if isinstance(cu_seqlens, tuple) else (cu_seqlens, None)
    count = len(q) if cu_q is None else len(cu_q) - 1
    if count == 0 or k.numel() == 0:
        paging: Any = {"key_lengths": key_lengths, "page_table": page_table}
        return attend(q, k, v, cu_seqlens=cu_seqlens, **paging, **options)
    steps = torch.arange(count + 1, device=q.device)
    if page_table is not None and size % k.shape[1]:  # chunks would start inside pages
        k, v = (x[page_table.clamp(0, len(x) - 1)].flatten(1, 2) for x in (k, v))
        page_table = None
    if cu_k is None and page_table is None and {len(k), len(v)} != {count}:
        raise ValueError(f"k and v must have q's batch of {count}, got {len(k)} and {len(v)}")
    cu_q = steps * q.shape[1] if cu_q is None else cu_q
    if cu_k is None:
        cu_k = steps * k.shape[1] * (1 if page_table is None else page_table.shape[1])
    _check_lengths(cu_q, cu_k, seqused_k=key_lengths)
    rows = q.flatten(0, 1)[None]
    sequence, query, key, lengths = _cut(cu_q, _used(cu_k, key_lengths), size, rows.shape[1])
    offsets: Any = torch.cat([query, cu_q[-1:]])
    if page_table is None:
        k, v = (x.flatten(0, 1)[None] for x in (k, v))
        offsets = offsets, torch.cat([cu_k[sequence] + key, cu_k[-1:]])
    else:
        last = page_table.shape[1] - 1
        pages = torch.arange(min(size // k.shape[1], last + 1), device=q.device)
        page_table = page_table[
            sequence[:, None], (key[:, None] // k.shape[1] + pages).clamp(0, last)
        ]
    result = attend(
        rows, k, v, cu_seqlens=offsets, key_lengths=lengths, page_table=page_table, **options
    )
    if isinstance(result, Tensor):
        return result[0].unflatten(0, q.shape[:2])
    return tuple(x[0].unflatten(0, q.shape[:2]) for x in result)
