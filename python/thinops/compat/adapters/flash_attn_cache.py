"""`flash_attn_with_kvcache`: turns and stores a step's keys, then attends to the cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from thinops._checks import check_tensor
from thinops.compat.adapters.flash_attn_attention import Window, in_flash_order, score_options
from thinops.compat.adapters.flash_attn_rotary import places, rotated
from thinops.ops.attention import attend


class Cache(NamedTuple):
    k: Tensor
    v: Tensor
    ends: Tensor | int | None  # cache_seqlens: where each sequence's keys end, padding included
    rows: Tensor | None  # cache_batch_idx
    leftpad: Tensor | None
    table: Tensor | None


class Step(NamedTuple):
    """The new tokens, as batches or packed by the offsets."""

    q: Tensor
    k: Tensor | None
    v: Tensor | None
    cu_q: Tensor | None = None
    cu_k: Tensor | None = None


class Rotary(NamedTuple):
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    starts: Tensor | None = None  # the first new token's position, if not the cache's end


def without_left_padding(
    cu_q: Tensor, cu_k: Tensor, ends: Tensor, slopes: Tensor | None, leftpad: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The offsets, key lengths and slopes with which packed keys start after their padding.

    Each padding becomes the unused tail of the sequence before, and an empty one is put first.
    """
    cu_k = pad(cu_k + pad(leftpad, (0, 1)), (1, 0))
    if slopes is not None and slopes.ndim == 2 and len(slopes) > 1:
        slopes = pad(slopes, (0, 0, 1, 0))
    return pad(cu_q, (1, 0)), cu_k, pad(ends - leftpad, (1, 0)), slopes


def _check(step: Step, cache: Cache, rotary: Rotary) -> int:
    """Gives the number of sequences."""
    for name, x, offsets in zip("qkv", step[:3], (step.cu_q, step.cu_k, step.cu_k), strict=True):
        if x is not None or name == "q":
            check_tensor(name, x, *(("B", "T") if offsets is None else ("tokens",)), "heads", "D")
    check_tensor("k_cache", cache.k, "B", "T", "heads", "D")
    check_tensor("v_cache", cache.v, "B", "T", "heads", "D")
    count = len(step.q) if step.cu_q is None else len(step.cu_q) - 1
    ends = None if isinstance(cache.ends, int) else cache.ends
    named = {"cache_seqlens": ends, "cache_batch_idx": cache.rows, "cache_leftpad": cache.leftpad}
    for name, x in named.items():
        if x is not None:
            check_tensor(name, x, "B")
            if len(x) != count:
                raise ValueError(f"{name} must have {count} entries, one a sequence, got {len(x)}")
    if cache.table is not None:
        check_tensor("the table of pages", cache.table, "B", "pages")
        if cache.leftpad is not None:
            raise ValueError("cache_leftpad cannot be combined with a table of pages")
    if (step.k is None) != (step.v is None) or (step.k is not None and cache.ends is None):
        raise ValueError("k and v must be given together, and with cache_seqlens")
    if (rotary.cos is None) != (rotary.sin is None) or (rotary.cos is not None and step.k is None):
        raise ValueError("rotary_cos and rotary_sin must be given together, and with k and v")
    for name, new, old in (("k", step.k, cache.k), ("v", step.v, cache.v)):
        if new is not None and step.k is not None:
            leading = (count, step.k.shape[1]) if step.cu_k is None else step.k.shape[:1]
            if new.shape != (needed := (*leading, *old.shape[2:])):
                raise ValueError(f"{name} must have shape {needed}, got {tuple(new.shape)}")
            if new.dtype != old.dtype:
                raise TypeError(f"{name} must have its cache's dtype {old.dtype}, got {new.dtype}")
    return count


def store(cache: Cache, k: Tensor, v: Tensor, sequence: Tensor, position: Tensor) -> None:
    """Writes [tokens, H, D] rows. Those with no place, such as a padded batch's, are dropped."""
    entries, size = cache.k.shape[:2]
    entry, capacity = sequence if cache.rows is None else cache.rows[sequence], size
    if cache.table is not None:
        capacity *= cache.table.shape[1]
    if min(len(k), entries, capacity) == 0:
        return
    row = position.clamp(0, capacity - 1)
    placed = row == position
    if cache.table is not None:
        entry, row = cache.table[entry, row // size], row % size
    existing = entry.clamp(0, entries - 1)
    placed &= existing == entry
    # No shape may depend on values, so a dropped token repeats the write of one that has a place.
    any_placed, first = placed.max(0)
    source = torch.arange(len(k), device=k.device).where(placed, first)
    place = existing[source], row[source]
    for old, new in ((cache.k, k), (cache.v, v)):
        old[place] = new[source].where(any_placed, old[place])


def _attend(
    attend: Callable[..., Any],
    q: Tensor,
    cu_q: Tensor | None,
    cache: Cache,
    options: dict[str, Any],
) -> Any:
    """Gives o and lse as `attend` does, for a q that is packed only if it has offsets."""
    k, v, ends, rows, leftpad, table = cache
    assert isinstance(ends, Tensor)
    count, size = len(ends), k.shape[1]
    if table is not None:
        table = table if rows is None else table[rows]
    elif rows is not None and leftpad is None and size > 0 and size % 16 == 0:
        table = rows[:, None]  # each row of the cache is one page
    else:
        k, v = (x[:count] if rows is None else x[rows] for x in (k, v))
    if table is not None or (cu_q is None and leftpad is None):
        q = q if cu_q is None else q[None]
        return attend(q, k, v, cu_seqlens=cu_q, key_lengths=ends, page_table=table, **options)

    steps = torch.arange(count + 1, device=q.device)
    offsets, cu_k = steps * q.shape[1] if cu_q is None else cu_q, steps * size
    if leftpad is not None:
        offsets, cu_k, ends, options["alibi_slopes"] = without_left_padding(
            offsets, cu_k, ends, options["alibi_slopes"], leftpad
        )
    packed_q, k, v = (x.flatten(0, -3)[None] for x in (q, k, v))
    result = attend(packed_q, k, v, cu_seqlens=(offsets, cu_k), key_lengths=ends, **options)
    if cu_q is not None:
        return result
    if not options["return_lse"]:
        return result[0].unflatten(0, q.shape[:2])
    return tuple(x[0].unflatten(0, q.shape[:2]) for x in result)


@torch.no_grad()
def attend_to_cache(
    step: Step,
    cache: Cache,
    rotary: Rotary,
    options: dict[str, Any],
    return_lse: bool,
    attend: Callable[..., Any] = attend,
) -> Any:
    """`options` come from `score_options`."""
    count = _check(step, cache, rotary)
    q, k, v, cu_q, cu_k = step
    ends = cache.ends
    if ends is None:
        ends = cache.k.shape[1] * (1 if cache.table is None else cache.table.shape[1])
    if not isinstance(ends, Tensor):
        ends = torch.full((count,), ends, device=q.device)
    if k is not None and v is not None:
        sequence, index = places(k, cu_k)
        if rotary.cos is not None and rotary.sin is not None:
            starts = ends if rotary.starts is None else rotary.starts
            q_sequence, q_index = places(q, cu_q)
            ordered = options["causal"] or options["window"] != (None, None)
            tables = rotary.cos, rotary.sin, rotary.interleaved
            q = rotated(q, starts[q_sequence] + q_index * bool(ordered), *tables)
            k = rotated(k, starts[sequence] + index, *tables)
        position = ends[sequence] + index
        if cu_k is not None:  # rows past the last offset have no place
            position = position.where(index < cu_k.diff()[sequence], -1)
        sequence = sequence.expand_as(position).flatten()
        store(cache, k.flatten(0, -3), v.flatten(0, -3), sequence, position.flatten())
        ends = ends + (k.shape[1] if cu_k is None else cu_k.diff())
    result = _attend(
        attend, q, cu_q, cache._replace(ends=ends), options | {"return_lse": return_lse}
    )
    if return_lse:
        o, lse = result
        return in_flash_order(o, lse, packed=cu_q is not None)
    return result if cu_q is None else result.squeeze(0)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """`num_splits` is a hint, which thinops has no use for."""
    return attend_to_cache(
        Step(q, k, v),
        Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table),
        Rotary(rotary_cos, rotary_sin, rotary_interleaved),
        score_options(softmax_scale, causal, window_size, softcap, alibi_slopes),
        return_softmax_lse,
    )


_NAMES: dict[str, object] = {"flash_attn_with_kvcache": flash_attn_with_kvcache}
SERVES = {"flash_attn": _NAMES, "flash_attn.flash_attn_interface": _NAMES}
