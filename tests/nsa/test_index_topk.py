"""The indexer's top-k."""

from functools import partial
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.accuracy import restride
from tests.helpers import offsets, qkv
from thinops.nsa._index_topk import index_topk

BF16 = torch.bfloat16


def expected_blocks(q, k, count, block, scale):
    """For one sequence, in float64."""
    k = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
    scores = scale * torch.einsum("bthd,bshd->bths", q.double(), k.double())
    blocks = k.shape[1] // block + count + 1
    scores = torch.nn.functional.pad(scores, (0, blocks * block - k.shape[1]))
    scores = scores.unflatten(3, (blocks, block)).amax(4)
    own = (torch.arange(k.shape[1] - q.shape[1], k.shape[1]) // block)[:, None, None]
    number = torch.arange(blocks)
    scores = scores.masked_fill(number == own, torch.inf).masked_fill(number > own, -torch.inf)
    best, indices = scores.sort(dim=-1, descending=True, stable=True)
    return indices.masked_fill(best.isneginf(), -1)[..., :count].int()


def integers(*args, **options):
    """Every score is exact, and many tie."""
    return [(2 * x).round() for x in qkv(*args, **options)[:2]]


def check(q, k, count, block, scale=0.25):
    actual = index_topk(q, k, block_counts=count, block_size=block, scale=scale)
    assert torch.equal(actual.cpu(), expected_blocks(q.cpu(), k.cpu(), count, block, scale))


@pytest.mark.parametrize(("rows", "block"), [(1, 128), (150, 16), (70, 32), (9, 64), (70, 128)])
def test_blocks(device, dtype, rows, block):
    check(*integers(device, dtype, rows, 650, heads=2, batch=2, size=20), 4, block)


@pytest.mark.parametrize(("size", "kv_heads"), [(128, 4), (192, 2), (256, 1)])
def test_heads(device, size, kv_heads):
    q, k = integers(device, BF16, 9, 300, heads=4, kv_heads=kv_heads, size=size)
    check(restride(q, "stepped"), restride(k, "misaligned"), 6, 16)


@pytest.mark.parametrize("count", [0, 1, 2, 40, 130, 300])
def test_counts(device, count):
    check(*integers(device, BF16, 9, 3300, heads=1, size=8), count, 16)


@pytest.mark.parametrize("scale", [0.25, -0.25, 0.0])
def test_scores_of_any_sign(device, scale):
    q, k = integers(device, BF16, 9, 3300, heads=1, size=8)
    check(q.abs(), -k.abs() - 1, 6, 16, scale)


@settings(max_examples=10)
@given(
    lengths=st.lists(st.tuples(st.integers(0, 90), st.integers(0, 400)), min_size=1, max_size=4),
    block=st.sampled_from([16, 64]),
    dtype=st.sampled_from([BF16, torch.float32]),
)
def test_packed(device, lengths, block, dtype):
    torch.manual_seed(0)
    rows, tokens = zip(*lengths, strict=True)
    q, k = integers(device, dtype, sum(rows) + 2, sum(tokens) + 2, heads=2, size=16)
    pair = (offsets(rows, device), offsets(tokens, device))
    actual = index_topk(q, k, block_counts=4, block_size=block, scale=1.0, cu_seqlens=pair).cpu()
    for (a, b), (c, d) in zip(*(pairwise(x.tolist()) for x in pair), strict=True):
        expected = expected_blocks(q[:, a:b].cpu(), k[:, c:d].cpu(), 4, block, 1.0)
        assert torch.equal(actual[:, a:b], expected)
    assert (actual[:, sum(rows) :] == -1).all()


@pytest.mark.large
@pytest.mark.usefixtures("one_multiprocessor")
def test_in_several_chunks(device):
    check(*integers(device, BF16, 3000, 4000, heads=3, size=8), 16, 16)


def test_is_traced_whole(device):
    q, k = integers(device, BF16, 9, 100, heads=2, size=8)
    choose = partial(index_topk, block_counts=3, block_size=16, scale=0.5)
    assert torch.equal(torch.compile(choose, fullgraph=True, backend="eager")(q, k), choose(q, k))
