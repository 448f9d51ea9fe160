"""Context parallelism for the convolution: the tokens before a rank's slice become its state.

Slices may have any lengths, even below the filter's width. Lengths and offsets stay on the device,
so nothing here synchronises with the host.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from thinops._checks import check_group, check_tensor
from thinops._extension import C


def _gather(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Every rank's `x`, joined along the first dimension."""
    joined = x.new_empty(dist.get_world_size(group) * x.shape[0], *x.shape[1:])
    dist.all_gather_into_tensor(joined, x, group=group)
    return joined


class _ShareTails(torch.autograd.Function):
    """Gives x and every rank's last `count` tokens, `[ranks * count, B, D]`, padded on the left.

    x passes through so that the tails' gradient can be added to the last rows of the convolution's
    own dx. Slicing x instead would cost two more passes over all of it.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, count: int, group: dist.ProcessGroup) -> tuple[Tensor, Tensor]:
        ctx.count, ctx.group = count, group
        held = min(count, x.shape[1])
        tail = x.new_zeros(count, x.shape[0], x.shape[2])
        tail[count - held :] = x[:, x.shape[1] - held :].transpose(0, 1)
        return x.view_as(x), _gather(tail, group)

    @staticmethod
    def backward(ctx: Any, dx: Tensor, dtails: Tensor) -> tuple[Tensor, None, None]:
        summed = dtails.detach().to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        dist.all_reduce(summed, group=ctx.group)
        if torch.is_grad_enabled():  # create_graph: dx has a history to keep
            dx = dx.clone()
        held = min(ctx.count, dx.shape[1])
        end = (dist.get_rank(ctx.group) + 1) * ctx.count
        dx[:, dx.shape[1] - held :] += summed[end - held : end].transpose(0, 1)
        return dx, None, None


def receive_boundary(
    x: Tensor, width: int, cu_seqlens: Tensor | None, group: dist.ProcessGroup
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Gives this rank's x, initial state and offsets, for a convolution of its slice alone."""
    check_group(group)
    lengths = _gather(torch.full((1,), x.shape[1], device=x.device), group)
    ends = lengths.cumsum(0)
    start = ends[dist.get_rank(group)] - x.shape[1]
    local_offsets = None
    if cu_seqlens is not None:
        check_tensor("cu_seqlens", cu_seqlens, "N + 1")
        if not torch.compiler.is_compiling():
            C.conv_check_split(lengths=lengths, cu_seqlens=cu_seqlens, batch=x.shape[0])
        local_offsets = (cu_seqlens.long() - start).clamp(0, x.shape[1])
    if width < 2:
        return x, None, local_offsets

    x, tails = _ShareTails.apply(x, width - 1, group)
    # Each slot's position on the whole axis, the rank that holds it, and its place in `tails`.
    slots = torch.arange(width, device=x.device)
    positions = start - width + slots
    owners = (positions[:, None] >= ends[:-1]).sum(1)
    rows = ((owners + 1) * (width - 1) + positions - ends[owners]).clamp(0, len(tails) - 1)
    first = 0 if cu_seqlens is None else cu_seqlens[:-1, None, None]
    counts = (positions >= first) & (slots > 0)
    return x, torch.where(counts, tails[rows].permute(1, 2, 0), 0), local_offsets
