"""What each rank of the split test runs."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import thinops
from tests.conv.helpers import random
from tests.helpers import offsets
from thinops.compat.adapters import fla_conv
from thinops.reference import conv as reference

# By the number of ranks: equal slices, and ones that are empty or shorter than the filter.
SLICES = {2: [[15, 15], [1, 29], [28, 2]], 3: [[10, 10, 10], [1, 1, 28], [14, 0, 16], [27, 2, 1]]}


def check(slices, width, lengths, device, convolve=None):
    """`slices` are the ranks' numbers of tokens, and `lengths` those of the packed sequences."""
    torch.manual_seed(0)
    shape = (1 if lengths else 2, sum(slices), 8)
    x, residual, dy = random(3, *shape, device=device)
    weight, bias = random(8, width, device=device), random(8, device=device)
    options = {"activation": "silu", "cu_seqlens": lengths and offsets(lengths, device)}

    def run(function, part, **extra):
        leaves = [t.detach().requires_grad_() for t in (part(x), part(residual), weight, bias)]
        y, _ = function(leaves[0], *leaves[2:], residual=leaves[1], **options, **extra)
        return y, *torch.autograd.grad(y, leaves, part(dy))

    def own(tensor):
        return tensor.split(slices, 1)[dist.get_rank()]

    whole = run(reference.causal_conv1d, lambda tensor: tensor)
    split = run(convolve or thinops.causal_conv1d, own, process_group=dist.group.WORLD)
    for gradient in split[3:]:
        dist.all_reduce(gradient)
    torch.testing.assert_close(split, (*map(own, whole[:3]), *whole[3:]), rtol=1e-5, atol=3e-5)


def through_fla(x, weight, bias, *, cu_seqlens, process_group, **options):
    """The context that fla builds for sequences of 9, 12 and 9 tokens in slices of 10."""
    local, earlier = [([9, 1], 0), ([10], 1), ([1, 9], 11)][dist.get_rank()]
    context = SimpleNamespace(
        group=process_group, cu_seqlens=offsets(local, x.device), pre_num_conv_tokens=earlier
    )
    return fla_conv.causal_conv1d(x, weight, bias, cp_context=context, **options)


def main(device):
    ranks = dist.get_world_size()
    for width in 1, 4, 9:
        for slices in SLICES[ranks]:
            for lengths in None, [30], [9, 0, 1, 11, 7], [10, 4, 1, 15]:
                check(slices, width, lengths, device)
    if ranks == 3:
        check([10, 10, 10], 4, [9, 12, 9], device, through_fla)
    x, weight, overrun = torch.ones(1, 10, 8), torch.ones(8, 4), offsets([10 * ranks + 1], "cpu")
    with pytest.raises(ValueError, match=f"cu_seqlens must stay within the {10 * ranks} tokens"):
        thinops.causal_conv1d(x, weight, cu_seqlens=overrun, process_group=dist.group.WORLD)
