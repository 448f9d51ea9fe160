"""Inputs, and the comparison with the reference, for attention's tests."""

import math
from functools import partial

import torch
from torch.nn.functional import pad

import thinops
from tests.accuracy import compare
from tests.helpers import offsets, qkv  # noqa: F401
from thinops.blocksparse import Layout
from thinops.ops.attention import pooled_attention
from thinops.reference import attention as reference

# One size for each class of kernel whose options are tested together: a small head, the common
# one, and one too wide for a single tile.
HEAD_SIZES = (64, 128, 264)


def sinks_for(q, keys, dtype=torch.float32):
    """Each takes about half of a row of so many keys.

    Give q eight heads or more: the accuracy rule says little about a gradient of fewer numbers.
    """
    return (torch.randn(q.shape[2]) + math.log(keys)).to(q.device, dtype)


def cached(k, v, lengths, dtype=torch.int32):
    """A static cache with NaN past each length, as k, v and the options."""
    key_lengths = torch.tensor(lengths, dtype=dtype, device=k.device)
    spare = torch.arange(k.shape[1], device=k.device) >= key_lengths[:, None]
    k, v = (x.masked_fill(spare[..., None, None], torch.nan) for x in (k, v))
    return k, v, {"key_lengths": key_lengths}


def paged(k, v, lengths, page):
    """The same in shuffled pages. Unused pages hold NaN, and unused entries name no page."""
    k, v, options = cached(k, v, lengths)
    batch, pages = len(k), -(-k.shape[1] // page)
    table = torch.randperm(batch * pages + 2)[2:].view(batch, pages).to(k.device)

    def scattered(x):
        cache = x.new_full((batch * pages + 2, page, *x.shape[2:]), torch.nan)
        x = pad(x, (0, 0, 0, 0, 0, pages * page - x.shape[1]), value=torch.nan)
        cache[table] = x.unflatten(1, (pages, page))
        return cache

    k, v = scattered(k), scattered(v)
    unused = torch.arange(pages, device=k.device) * page >= options["key_lengths"][:, None]
    table = table.where(~unused, torch.where(table % 2 == 0, -1, 2**31 - 1))
    return k, v, options | {"page_table": table.int()}


def random_layout(heads, tq, tk, block, density=0.4):
    return Layout(torch.rand(heads, -(-tq // block), -(-tk // block)) < density, block)


def additive(allowed, dtype, hidden=-torch.inf):
    return torch.zeros_like(allowed, dtype=dtype).masked_fill(~allowed, hidden)


def cancellation_noise(q, v):
    """A row with one key has dq = dk = 0, as the difference of two fp32 sums of V products."""
    return 4 * torch.finfo(torch.float32).eps * v.shape[3] ** 0.5


def check(q, k, v, *, learned_mask=None, sinks=None, noise=None, **options):
    """Holds the results and gradients to the accuracy rule, and returns the results.

    `learned_mask` is an additive mask whose gradient is checked too, as that of `sinks` is. A paged
    call has no gradients.
    """
    learned = {"mask": learned_mask, "sinks": sinks}
    learned = {name: x for name, x in learned.items() if x is not None}

    def bind(function):
        @torch.set_grad_enabled(options.get("page_table") is None)
        def call(q, k, v, *others):
            return function(q, k, v, **dict(zip(learned, others, strict=True)), **options)

        return call

    noise = cancellation_noise(q, v) if noise is None else noise
    functions = bind(thinops.attention), bind(reference.attention)
    return compare(*functions, q, k, v, *learned.values(), noise=noise)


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


def seeded(seed, *inputs, **options):
    with torch.random.fork_rng([inputs[0].device] if inputs[0].is_cuda else []):
        torch.manual_seed(seed)
        return thinops.attention(*inputs, **options)


def kept_entries(seed, q, k, dropout_p):
    """Bool [B, HQ, TQ, TK]. It depends on the seed and these sizes alone."""
    batch, keys, heads, _ = k.shape
    v = torch.eye(keys, dtype=q.dtype, device=q.device)[:, None].expand(batch, -1, heads, -1)
    blank = (torch.zeros_like(x[..., :8]) for x in (q, k))
    return seeded(seed, *blank, v, dropout_p=dropout_p).transpose(1, 2) != 0


def check_dropout(q, k, v, *mask, dropout_p=0.3, **options):
    factor = kept_entries(5, q, k, dropout_p).double() / (1 - dropout_p)

    def ours(q, k, v, mask=None):
        return seeded(5, q, k, v, mask=mask, dropout_p=dropout_p, return_lse=True, **options)

    def expected(q, k, v, mask=None):
        dropout = factor.to(torch.promote_types(q.dtype, torch.float32))
        return reference.attention(q, k, v, mask=mask, dropout=dropout, return_lse=True, **options)

    compare(ours, expected, q, k, v, *mask)
