"""The one way in which rows move between ranks: asynchronously, and with a gradient.

A transfer is two autograd nodes, its start and its end. Backward passes them in the other order, so
the gradient travels during the backward of whatever ran between them.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from thinops._dispatch import Gradients, _once

Pending = Callable[[], Tensor]  # waits for a transfer, and gives its result


class _Route:
    """Which of its rows a rank sends to each other, and how many it gets from each."""

    def __init__(self, rows: int, wanted: Sequence[range], group: dist.ProcessGroup) -> None:
        def held(rank: int, span: range) -> range:
            start, stop = (min(max(n - rank * rows, 0), rows) for n in (span.start, span.stop))
            return range(start, stop)

        me = group.rank()
        self.rows, self.group = rows, group
        self.everything = all(len(span) == rows * len(wanted) for span in wanted)
        self.sent = [held(me, span) for span in wanted]
        self.sent_counts = [len(span) for span in self.sent]
        self.received_counts = [len(held(rank, wanted[me])) for rank in range(len(wanted))]
        self.work: Any = None
        self.returned: Any = None

    def send(self, x: Tensor) -> Tensor:
        received = x.new_empty(sum(self.received_counts), *x.shape[1:])
        # The collective keeps an alias, or the result's history would keep itself alive.
        if self.everything:
            self.work = dist.all_gather_into_tensor(
                received.detach(), x.contiguous(), self.group, async_op=True
            )
            return received
        parts = [x[span.start : span.stop] for span in self.sent if span] or [x[:0]]
        outgoing = (torch.cat(parts) if len(parts) > 1 else parts[0]).contiguous()
        self.work = dist.all_to_all_single(
            received.detach(), outgoing, self.received_counts, self.sent_counts, self.group, True
        )
        return received

    def send_back(self, gradient: Tensor) -> None:
        self.returned = gradient.new_empty(sum(self.sent_counts), *gradient.shape[1:])
        self.work = dist.all_to_all_single(
            self.returned, gradient.contiguous(), self.sent_counts, self.received_counts,
            self.group, True,
        )  # fmt: skip

    def wait(self) -> None:
        self.work.wait()
        self.work = None

    def summed(self) -> Tensor:
        """The gradients that came back. A reduce-scatter would round after every addition."""
        returned, self.returned = self.returned, None
        shape = (self.rows, *returned.shape[1:])
        if set(self.sent_counts) <= {0, self.rows}:
            copies = returned.view(sum(map(bool, self.sent_counts)), *shape)
            return copies[0] if len(copies) == 1 else copies.sum(0)
        total = returned.new_zeros(shape, dtype=torch.float32)
        for span, part in zip(self.sent, returned.split(self.sent_counts), strict=True):
            if span:
                total[span.start : span.stop] += part
        return total.to(returned.dtype)


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, route: _Route) -> Tensor:
        ctx.route, ctx.has_saved = route, False
        return route.send(x.detach())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        ctx.route.wait()
        return _once(lambda *_: (ctx.route.summed(), None), ctx, (gradient,))


class _End(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, received: Tensor, route: _Route) -> Tensor:
        ctx.route = route
        route.wait()
        return received.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.route.send_back(gradient.detach())
        return gradient, None


def fetch(x: Tensor, wanted: Sequence[range], group: dist.ProcessGroup) -> Pending:
    """Starts to bring rank r the rows `wanted[r]` of all ranks' x, [B, rows, ...], end to end."""
    route = _Route(x.shape[1], wanted, group)
    as_bool = x.dtype == torch.bool  # gloo has no such type
    received = _Start.apply((x.view(torch.uint8) if as_bool else x).transpose(0, 1), route)

    @cache
    def finish() -> Tensor:
        rows = _End.apply(received, route).transpose(0, 1)
        return rows.view(torch.bool) if as_bool else rows

    return finish


def gather(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Every rank's x, joined along the second dimension."""
    return fetch(x, [range(group.size() * x.shape[1])] * group.size(), group)()
