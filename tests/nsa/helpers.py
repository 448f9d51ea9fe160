"""Random problems for the NSA tests."""

from functools import partial

import torch

from tests.accuracy import compare
from thinops import nsa
from thinops.reference import nsa as reference


def gates(q):
    return [torch.randn(q.shape[:3]).to(q) for _ in range(3)]


def any_indices(q, k, slots, block_size):
    """Unordered, with padding, duplicates and future blocks anywhere."""
    blocks = -(-k.shape[1] // block_size)
    return torch.randint(-1, blocks + 1, (*q.shape[:2], k.shape[2], slots)).to(q.device)


def same_indices(q, k, blocks):
    return torch.tensor(blocks, device=q.device).expand(*q.shape[:2], k.shape[2], len(blocks))


def noise(dtype):
    """A row with one key has no dq or dk, but kernels find that as a difference of roundings."""
    return 4 * torch.finfo(dtype).eps


def check_select(q, k, v, indices, floor=0.0, **options):
    ours, theirs = (partial(module.select, **options) for module in (nsa, reference))
    return compare(ours, theirs, q, k, v, indices, noise=floor)[0]


def with_gradients(function, *inputs, incoming=None):
    leaves = [x.detach().requires_grad_() for x in inputs]
    o = function(*leaves)
    if incoming is None:
        incoming = torch.arange(o.numel(), device=o.device).view(o.shape).cos().to(o.dtype)
    return o.detach(), *torch.autograd.grad(o, leaves, incoming)
