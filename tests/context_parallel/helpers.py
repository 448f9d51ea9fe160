"""Makes a call over ranks look like one on the whole sequence, with all-reduces alone."""

import torch
import torch.distributed as dist


def total(x, group):
    summed = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    dist.all_reduce(summed, group=group)
    return summed.to(x.dtype)


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return total(gradient, ctx.group), None


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        return total(x, group)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class Ranks:
    def __init__(self, group, device):
        self.group, self.device = group, device
        self.count, self.rank = group.size(), group.rank()

    def shared(self, x):
        """Every rank passes it whole, and its gradient is the sum of theirs."""
        return _Shared.apply(x, self.group)

    def own(self, x, axis=1):
        rows = x.shape[axis] // self.count
        return self.shared(x).narrow(axis, self.rank * rows, rows)

    def whole(self, y):
        parts = [y if rank == self.rank else torch.zeros_like(y) for rank in range(self.count)]
        return _Summed.apply(torch.cat(parts, 1), self.group)

    def random(self, *shape, dtype=torch.float32):
        return torch.randn(*shape).to(self.device, dtype)
