"""A case's tensors and options, the check of a result, and the comparison.

A case has B, T, H and D, and may have:

    TQ, HQ, V   the queries' length and heads, and the size of v, if they differ
    dtype       bfloat16 unless given
    order       "heads" for tensors that are heads-first in memory
    causal      True unless given; a `mask` replaces it
    window      how many keys a row sees
    documents   "shortest-longest": T is packed from documents of random lengths
    mask        a name in MASKS
    softcap, dropout_p, alibi, sinks
"""

import functools
import random
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

import thinops
from benchmarks.harness import Bench, Case, Ceiling, ForwardBackward, relative_error
from benchmarks.timing import Call
from thinops.blocksparse import Layout
from thinops.reference import attention as reference

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

PASSES = ("forward", "forward+backward")
CHECKED_ROWS = 512
DROPOUT_SEED = 1


class Contender(NamedTuple):
    """Each gets the same memory, as views that are made beforehand from [B, T, H, D]."""

    attend: Attend
    view: Callable[[Tensor], Tensor] = Tensor.detach
    learned: Sequence[Tensor] = ()  # what else it differentiates


def heads_first(x: Tensor) -> Tensor:
    return x.transpose(1, 2)


def ours(**options: Any) -> Contender:
    learned = [x for x in options.values() if isinstance(x, Tensor) and x.requires_grad]
    return Contender(functools.partial(thinops.attention, **options), learned=learned)


def bias(q: Tensor, keys: int) -> Tensor:
    return q.new_empty(1, q.shape[2], q.shape[1], keys).normal_()


def padding(q: Tensor, keys: int) -> Tensor:
    """Bool [B, 1, 1, TK]. Sequences keep from all of their keys down to three quarters."""
    lengths = torch.linspace(keys, 0.75 * keys, len(q), device=q.device)
    return torch.arange(keys, device=q.device) < lengths.view(-1, 1, 1, 1)


def causal_floors(q: Tensor, kept: Tensor) -> Tensor:
    """A causal padding mask of 0 and finfo.min, as transformers builds it."""
    shown = kept.expand(-1, -1, q.shape[1], -1).tril(kept.shape[3] - q.shape[1])
    return q.new_zeros(shown.shape).masked_fill(~shown, torch.finfo(q.dtype).min)


MASKS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "causal": lambda q, keys: q.new_full((keys, keys), -torch.inf).triu(1),
    "padding": padding,
    "bias": bias,
    "learned-bias": lambda q, keys: bias(q, keys).requires_grad_(),
    "min-right": lambda q, keys: causal_floors(q, padding(q, keys)),
    "min-left": lambda q, keys: causal_floors(q, padding(q, keys).flip(3)),
}


def document_offsets(tokens: int, lengths: str) -> list[int]:
    draw, offsets = random.Random(0), [0]
    while offsets[-1] < tokens:
        offsets.append(min(offsets[-1] + draw.randint(*map(int, lengths.split("-"))), tokens))
    return offsets


class Problem:
    """q, k, v and the incoming gradient as [B, T, H, D], and the options of `thinops.attention`."""

    def __init__(self, bench: Bench, case: Case) -> None:
        def tensor(rows: int, heads: int, size: int) -> Tensor:
            middle = (heads, rows) if case.get("order") else (rows, heads)
            dtype = case.get("dtype", torch.bfloat16)
            x = torch.randn(case["B"], *middle, size, device=bench.device, dtype=dtype)
            return heads_first(x) if case.get("order") else x

        self.bench = bench
        queries, keys = (
            (case.get("TQ", case["T"]), case.get("HQ", case["H"])),
            (case["T"], case["H"]),
        )
        sizes = case["D"], case.get("V", case["D"])
        self.q, self.dout = (tensor(*queries, size) for size in sizes)
        self.k, self.v = (tensor(*keys, size) for size in sizes)
        self.offsets = [0, case["T"]]
        if "documents" in case:
            self.offsets = document_offsets(case["T"], case["documents"])
        self.longest = max(end - start for start, end in pairwise(self.offsets))
        self.options = self._options(case)

    def _options(self, case: Case) -> dict[str, Any]:
        heads, device = self.q.shape[2], self.q.device
        options = {name: case[name] for name in ("softcap", "dropout_p") if name in case}
        options["causal"] = case.get("causal", "mask" not in case)
        if "window" in case:
            options["window"] = (case["window"] - 1, 0)
        if "documents" in case:
            options["cu_seqlens"] = torch.tensor(self.offsets, dtype=torch.int32, device=device)
        if "mask" in case:
            options["mask"] = MASKS[case["mask"]](self.q, case["T"])
        if "alibi" in case:
            options["alibi_slopes"] = 2 ** torch.linspace(-8 / heads, -8, heads, device=device)
        if "sinks" in case:
            options["sinks"] = self.q.new_empty(heads).normal_(3).requires_grad_()
        return options

    def scores(self) -> float:
        """About how many scores a head of one batch entry needs, ignoring any mask or layout."""
        rows, keys = self.q.shape[1], self.k.shape[1]
        if not self.options["causal"]:
            return rows * keys
        if "window" in self.options:
            return rows * min(self.options["window"][0] + 1, keys - rows / 2)
        if "cu_seqlens" in self.options:
            return sum((end - start) ** 2 / 2 for start, end in pairwise(self.offsets))
        return rows * (keys - rows / 2)

    def call(self, contender: Contender, label: str) -> Call:
        attend, view, learned = contender
        *inputs, dout = (view(x) for x in (self.q, self.k, self.v, self.dout))
        if label == "forward":
            return torch.no_grad()(lambda: attend(*inputs))
        leaves = [x.detach().requires_grad_() for x in inputs]
        return ForwardBackward(lambda: attend(*leaves), [*leaves, *learned], dout)

    def _dropout_factors(self, rows: int, group: int) -> Tensor:
        """The checked call's mask, read back with equal scores and parts of an identity for v."""
        dropout_p, parts = self.options["dropout_p"], []
        q, k = (torch.zeros_like(x[..., :16]) for x in (self.q, self.k))
        for columns in torch.eye(k.shape[1], dtype=k.dtype, device=k.device).split(256, 1):
            torch.manual_seed(DROPOUT_SEED)
            v = columns[:, None].expand(*k.shape[:3], -1)
            parts.append(thinops.attention(q, k, v, dropout_p=dropout_p)[-1:, -rows:, -group:] != 0)
        factors: Tensor = heads_first(torch.cat(parts, 3)) / (1 - dropout_p)
        return factors

    def _last_part(self, rows: int, group: int) -> tuple[int, dict[str, Any]]:
        """The first key that the last rows and heads of the last entry need, and their options."""
        options, first = dict(self.options), 0
        if options.pop("dropout_p", None):
            options["dropout"] = self._dropout_factors(rows, group)
        for name in options.keys() & {"sinks", "alibi_slopes"}:
            options[name] = options[name][-group:]
        if (mask := options.get("mask")) is not None:
            options["mask"] = mask[(None,) * (4 - mask.ndim)][-1:, -group:, -rows:]
        if layout := options.get("layout"):
            options["layout"] = Layout(layout.pattern[-1], layout.block)
        if "cu_seqlens" in options:
            first_row = self.offsets[-1] - rows
            document = bisect_right(self.offsets, first_row) - 1
            first, ends = self.offsets[document], options["cu_seqlens"][document:]
            options["cu_seqlens"] = (ends - first_row).clamp(min=0), ends - first
        return first, options

    def error(self, results: Tensor | tuple[Tensor, ...]) -> float:
        """Of o, dq, dk and dv, against the fp32 reference on the last entry's last group of heads.

        Causal attention is checked on its last rows and keys, which no earlier row sees.
        """
        group, rows, keys = self.q.shape[2] // self.k.shape[2], self.q.shape[1], self.k.shape[1]
        if self.options["causal"]:
            rows = keys = min(CHECKED_ROWS, (rows + 1) // 2)
        first, options = self._last_part(rows, group)

        def of_queries(x: Tensor) -> Tensor:
            return x[-1:, -rows:, -group:].float()

        inputs = [of_queries(self.q), *(x[-1:, first:, -1:].float() for x in (self.k, self.v))]
        leaves = [x.detach().requires_grad_() for x in inputs]
        o = reference.attention(*leaves, **options)
        assert isinstance(o, Tensor)
        if isinstance(results, Tensor):
            return relative_error(of_queries(results.view_as(self.dout)), o)
        dq, dk, dv = torch.autograd.grad(o, leaves, of_queries(self.dout))
        actual = [*map(of_queries, results[:2]), *(x[-1:, -keys:, -1:] for x in results[2:4])]
        return relative_error(actual, [o, dq, dk[:, -keys:], dv[:, -keys:]])

    def compare(
        self,
        peers: Mapping[str, Contender],
        *,
        contender: Contender | None = None,
        baseline: tuple[str, Contender] | None = None,
        density: float = 1.0,
    ) -> None:
        """Times our call with the options, or `contender`. `baseline` is another call of ours.

        Fewer queries than keys are inference, which has no backward and reports its bytes' rate.
        """
        batch, rows, heads, size = self.q.shape
        flops = 2 * batch * heads * (size + self.v.shape[3]) * self.scores() * density
        inference = rows < self.k.shape[1]
        for label in PASSES[:1] if inference else PASSES:
            torch.manual_seed(DROPOUT_SEED)
            self.bench.compare(
                label,
                self.call(contender or ours(**self.options), label),
                check=self.error,
                peers={name: self.call(peer, label) for name, peer in peers.items()},
                ceiling=baseline and Ceiling(baseline[0], self.call(baseline[1], label)),
                flops=flops if label == "forward" else 3.5 * flops,
                moved_bytes=self.k.nbytes + self.v.nbytes if inference else None,
                replay=True,
            )
