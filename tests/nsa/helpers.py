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


def both(name, **options):
    return [partial(getattr(module, name), **options) for module in (nsa, reference)]


def check_topk(q, k, tokens, count, **options):
    """Rounding may swap near-ties, so this compares the scores of the chosen blocks."""
    doubles = (q.double(), k.double())
    scores = reference.block_scores(*doubles, tokens, **options)
    pooling = dict(options)
    if "compression" in options:
        pooling["block_size"], pooling["stride"] = pooling.pop("compression")
    _, lse = reference.compress(*doubles, doubles[1], tokens, return_lse=True, **pooling)
    actual = nsa.topk(q, k, tokens, lse.float(), block_counts=count, **options)
    expected = reference.topk(*doubles, tokens, block_counts=count, **options)
    assert actual.dtype == torch.int32
    assert torch.equal(actual[..., :3], expected[..., :3])
    assert torch.equal(actual < 0, expected < 0)
    ordered = actual.sort(-1).values
    assert ((ordered.diff(dim=-1) > 0) | (ordered[..., 1:] == -1)).all()
    scores = torch.nn.functional.pad(scores, (1, 0))
    chosen = [scores.gather(-1, x.long() + 1) for x in (actual, expected)]
    torch.testing.assert_close(*chosen, rtol=1e-4, atol=1e-9)


def check_select(q, k, v, indices, floor=0.0, **options):
    ours, theirs = (partial(module.select, **options) for module in (nsa, reference))
    return compare(ours, theirs, q, k, v, indices, noise=floor)[0]


def with_gradients(function, *inputs, incoming=None):
    leaves = [x.detach().requires_grad_() for x in inputs]
    o = function(*leaves)
    if incoming is None:
        incoming = torch.arange(o.numel(), device=o.device).view(o.shape).cos().to(o.dtype)
    return o.detach(), *torch.autograd.grad(o, leaves, incoming)
