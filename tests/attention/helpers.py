"""Inputs, and the comparison with the reference, for attention's tests."""

from functools import partial

import torch

import thinops
from tests.accuracy import compare
from tests.helpers import offsets, qkv  # noqa: F401
from thinops.blocksparse import Layout
from thinops.ops.attention import pooled_attention
from thinops.reference import attention as reference

# One size for each class of kernel whose options are tested together: a small head, the common
# one, and one too wide for a single tile.
HEAD_SIZES = (64, 128, 264)


def random_layout(heads, tq, tk, block, density=0.4):
    return Layout(torch.rand(heads, -(-tq // block), -(-tk // block)) < density, block)


def additive(allowed, dtype, hidden=-torch.inf):
    return torch.zeros_like(allowed, dtype=dtype).masked_fill(~allowed, hidden)


def cancellation_noise(q, v):
    """A row with one key has dq = dk = 0, as the difference of two fp32 sums of V products."""
    return 4 * torch.finfo(torch.float32).eps * v.shape[3] ** 0.5


def check(q, k, v, *, learned_mask=None, noise=None, **options):
    """Holds the results and gradients to the accuracy rule, and returns the results.

    `learned_mask` is an additive mask whose gradient is checked too.
    """

    def bind(function):
        if learned_mask is None:
            return lambda q, k, v: function(q, k, v, **options)
        return lambda q, k, v, mask: function(q, k, v, mask=mask, **options)

    inputs = (q, k, v) if learned_mask is None else (q, k, v, learned_mask)
    noise = cancellation_noise(q, v) if noise is None else noise
    return compare(bind(thinops.attention), bind(reference.attention), *inputs, noise=noise)


def check_pooled(q, k, v, pool, tokens, **options):
    options |= {"pool": pool, "tokens": tokens, "return_lse": True}
    expected = partial(reference.attention, causal=True, **options)
    compare(partial(pooled_attention, **options), expected, q, k, v, noise=cancellation_noise(q, v))


def results(q, k, v, dout=None, function=thinops.attention, **options):
    """o, dq, dk and dv. `dout` defaults to a fixed pattern."""
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    o = function(*leaves, **options)
    if dout is None:
        dout = torch.arange(o.numel(), device=o.device).view(o.shape).cos().to(o.dtype)
    return o.detach(), *torch.autograd.grad(o, leaves, dout)


def assert_close(actual, expected):
    """For two routes to one result, which may round differently: a few units of the largest."""
    for a, e in zip(actual, expected, strict=True):
        unit = torch.finfo(e.dtype).eps * (16 if e.dtype == torch.float32 else 2)
        largest = e.abs().max().item() if e.numel() else 0
        torch.testing.assert_close(a, e, rtol=0, atol=unit * largest)
