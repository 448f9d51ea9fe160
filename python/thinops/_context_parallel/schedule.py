"""Which rank attends with which queries, and what travels meanwhile."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from thinops._checks import check_group, check_tensor
from thinops._context_parallel.exchange import Pending, fetch, gather
from thinops._extension import C

Function = TypeVar("Function", bound=Callable[..., Any])
Tensors = Sequence[Any]  # each [B, rows, heads, ...] or None


class Piece(NamedTuple):
    """One call of a kernel. Rows count from the start of the whole sequence."""

    queries: range
    keys: range
    kv_heads: range
    all_kv_heads: int

    def heads_of(self, x: Any, axis: int) -> Any:
        """Its share of a tensor whose `axis` has the query or KV heads, or one entry for all."""
        if x is None or x.shape[axis] == 1 or len(self.kv_heads) == self.all_kv_heads:
            return x
        each = x.shape[axis] // self.all_kv_heads
        return x.narrow(axis, self.kv_heads.start * each, len(self.kv_heads) * each)

    def offsets(self, cu_q: Any, cu_k: Any) -> Any:
        return None if cu_q is None else (within(cu_q, self.queries), within(cu_k, self.keys))


def within(offsets: Tensor, rows: range) -> Tensor:
    """The offsets of what lies in `rows` of each sequence."""
    return offsets.clamp(rows.start, rows.stop) - rows.start


def uncompiled(function: Function) -> Function:
    """torch.compile breaks its graph here: it cannot hold a collective that is under way."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        run = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return run(*args, **kwargs)

    return cast(Function, call)


def check_part(name: str, x: Any, shape: Sequence[int | None]) -> None:
    """The kernels check each piece, but could not see that cutting hid a wrong size."""
    if x is None:
        return
    check_tensor(name, x)
    if x.ndim != len(shape) or any(
        n is not None and n != size for n, size in zip(shape, x.shape, strict=True)
    ):
        needed = ", ".join("any" if n is None else str(n) for n in shape)
        raise ValueError(
            f"with a process_group, {name} must have shape [{needed}], got {tuple(x.shape)}"
        )


def check_operands(q: Tensor, k: Tensor, v: Tensor) -> None:
    check_part("k", k, (len(q), None, None, q.shape[3]))
    check_part("v", v, (*k.shape[:3], None))
    if q.shape[2] % k.shape[2] if k.shape[2] else q.shape[2]:
        raise ValueError(
            f"the heads of q must be a multiple of the heads of k, got {q.shape[2]} and "
            f"{k.shape[2]}"
        )


def check_self_attention(q: Tensor, k: Tensor, cu_q: Any, cu_k: Any, what: str) -> None:
    if q.shape[1] != k.shape[1] or cu_q is not cu_k:
        raise NotImplementedError(
            f"with a process_group, {what} needs the same tokens in q and k: equal lengths, and "
            "one cu_seqlens for both"
        )


def check_ranks(group: dist.ProcessGroup, x: Tensor, cu_seqlens: Tensor | None) -> None:
    """Every rank holds as many rows, and the offsets lie within all of them together.

    Collectives on unequal parts would hang or mix rows up. Only the CPU can raise without a wait.
    """
    check_group(group)
    own = torch.full((1, 1, 2), x.shape[1], device=x.device)
    own[..., 0].fill_(len(x))
    shapes = gather(own, group)[0]
    equal = (shapes == own[0]).all()
    message = "with a process_group, every rank must hold the same batch size and length"
    if x.is_cuda:
        torch._assert_async(equal, message)
    elif not equal:
        raise ValueError(f"{message}, got {[tuple(shape) for shape in shapes.tolist()]}")
    if cu_seqlens is not None:
        C.conv_check_split(lengths=shapes[:, 1], cu_seqlens=cu_seqlens, batch=len(x))


def _by_stage(x: Any, stages: Sequence[range]) -> Sequence[Any]:
    if x is None or len(stages) == 1 or x.shape[2] == 1:
        return [x] * len(stages)
    return x.split([len(heads) * x.shape[2] // stages[-1].stop for heads in stages], 2)


def _joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), axis)


def over_ranks(
    compute: Callable[[Piece, Tensors, Tensors], Sequence[Tensor]],
    queries: Tensors,
    keys: Tensors,
    group: dist.ProcessGroup,
    *,
    balance: bool,
    left: int | None = None,
    right: int | None = 0,
    granule: int = 1,
) -> list[Tensor]:
    """This rank's rows of `compute`'s results, which are [B, queries, heads, ...].

    Args:
        queries, keys: this rank's part of what belongs to each query and to each key, q and k
            first. One with a single head serves all heads.
        balance: rank r computes the second half of rank R - 1 - r's queries in place of its own, so
            that the positions of every rank's queries add up to the same.
        left, right: a piece gets so many keys on each side of its queries, or with None all.
        granule: the pieces begin and end at multiples of it.
    """
    me, ranks = group.rank(), group.size()
    rows, tokens, heads = queries[0].shape[1], ranks * keys[0].shape[1], keys[0].shape[2]
    lent = rows // (2 * granule) * granule if balance else 0

    def seen_by(start: int, stop: int) -> range:
        first = 0 if left is None else max(start - left, 0) // granule * granule
        last = tokens if right is None else min(-(-(stop + right) // granule) * granule, tokens)
        return range(first, last)

    wanted = [range(tokens) if lent else seen_by(r * rows, (r + 1) * rows) for r in range(ranks)]
    mirrored = [range(r * lent, (r + 1) * lent) for r in reversed(range(ranks))]
    own = range(me * rows, (me + 1) * rows - lent)
    borrowed = range((ranks - me) * rows - lent, (ranks - me) * rows)

    # The heads go in two stages, and each one's transfers run beside the other's kernels.
    stages = [range(heads // 2), range(heads // 2, heads)] if heads > 1 else [range(heads)]
    kept, away = queries, ()
    if lent:
        halves = [(None, None) if x is None else x.split([len(own), lent], 1) for x in queries]
        kept, away = zip(*halves, strict=True)
    staged_kept, staged_away, staged_keys = (
        [_by_stage(x, stages) for x in tensors] for tensors in (kept, away, keys)
    )
    under_way: dict[tuple[int, int], Pending] = {}

    def start(x: Tensor | None, spans: Sequence[range]) -> Any:
        name = id(x), id(spans)  # what serves all heads travels once
        if x is not None and name not in under_way:
            under_way[name] = fetch(x, spans, group)
        return under_way.get(name, lambda: None)

    def run(span: range, stage: range, own_queries: Tensors, held: Tensors) -> Sequence[Tensor]:
        seen, first = seen_by(span.start, span.stop), wanted[me].start
        if seen != wanted[me]:
            held = [x if x is None else x[:, seen.start - first : seen.stop - first] for x in held]
        return compute(Piece(span, seen, stage, heads), own_queries, held)

    incoming = [
        ([start(x[n], mirrored) for x in staged_away], [start(x[n], wanted) for x in staged_keys])
        for n in range(len(stages))
    ]
    early, late = [], []
    for n, stage in enumerate(stages):
        guests, held = ([finish() for finish in pending] for pending in incoming[n])
        if lent:
            late.append([fetch(y, mirrored, group) for y in run(borrowed, stage, guests, held)])
        early.append(run(own, stage, [x[n] for x in staged_kept], held))
    results = [[_joined(parts, 2)] for parts in zip(*early, strict=True)]
    for result, pending in zip(results, zip(*late, strict=True), strict=False):
        result.append(_joined([finish() for finish in pending], 2))
    return [_joined(result, 1) for result in results]
