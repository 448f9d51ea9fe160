"""Compression with a stride, whose entries may overlap."""

from functools import partial

import pytest
import torch

import thinops
from tests.accuracy import compare, restride
from tests.helpers import offsets, qkv
from tests.nsa.helpers import both, check_topk, gates, noise, with_gradients
from thinops import nsa
from thinops.reference import nsa as reference

BF16 = torch.bfloat16
# For blocks of 16: the paper's overlap, entries over many blocks, no overlap, a stride of 1.
COMPRESSIONS = [(8, 4), (56, 8), (2, 2), (3, 1)]
compressions = pytest.mark.parametrize("compression", COMPRESSIONS, ids=str)
packings = pytest.mark.parametrize("packed", [False, True], ids=["batch", "packed"])


def problem(device, dtype, packed):
    """q, k, v, the keys' offsets and the pair of offsets."""
    if not packed:
        return *qkv(device, dtype, 10, 103, heads=4, kv_heads=2, batch=2, size=16), None, None
    pair = offsets([9, 0, 2, 30], device), offsets([99, 5, 2, 70], device)
    return *qkv(device, dtype, 43, 179, size=16), pair[1], pair


def pooled(x, compression, cu_k=None):
    return nsa.pool(x, block_size=compression[0], stride=compression[1], cu_seqlens=cu_k)


@compressions
@pytest.mark.parametrize("lengths", [None, [61, 0, 1, 8]], ids=["batch", "packed"])
def test_pool(device, dtype, deterministic, compression, lengths):
    size, stride = compression
    x = restride(torch.randn(1 if lengths else 2, 75, 2, 12).to(device, dtype), "padded")
    cu_seqlens = lengths and offsets(lengths, device)
    (means,) = compare(*both("pool", block_size=size, stride=stride, cu_seqlens=cu_seqlens), x)
    assert means.shape[1] == (75 // stride + 4 if lengths else (75 - size) // stride + 1)


@pytest.mark.parametrize("tokens", [0, 3, 31])
def test_a_sequence_shorter_than_an_entry(device, deterministic, tokens):
    q, k, v = qkv(device, BF16, tokens, size=16)
    assert pooled(k, (32, 16)).shape[1] == 0
    functions = (thinops.parallel_nsa, reference.parallel_nsa)
    compare(*(partial(f, compression=(32, 16)) for f in functions), q, k, v, gates(q)[0])


@compressions
@packings
def test_compress(device, compression, packed):
    q, k, v, cu_k, pair = problem(device, BF16, packed)
    options = {"block_size": compression[0], "stride": compression[1], "cu_seqlens": pair}
    functions = both("compress", tokens=k.shape[1], return_lse=True, **options)
    spare = partial(torch.nn.functional.pad, pad=(0, 0, 0, 0, 0, 2), value=3)
    entries = (spare(pooled(x, compression, cu_k)) for x in (k, v))
    compare(*functions, q, *entries, noise=noise(BF16))


@compressions
@packings
def test_topk(device, dtype, compression, packed):
    q, k, _, cu_k, pair = problem(device, dtype, packed)
    options = {"block_size": 16, "scale": 1.5, "cu_seqlens": pair, "compression": compression}
    check_topk(q, pooled(k, compression, cu_k), k.shape[1], 5, **options)


@pytest.mark.parametrize("scale", [0.3, 3000.0], ids=["fine lse", "coarse lse"])
def test_topk_over_many_tiles_of_entries(device, scale):
    q, k, _ = qkv(device, BF16, 3, 149, size=16)
    if scale > 1:  # one channel lifts every logit alike, and all products are exact
        q, k = (q * 4).round() / 2**16, (k * 4).round() / 4
        q[..., 0], k[..., 0], scale = 1, 2, 4096.0
    check_topk(q, k, 2400, 20, scale=scale, compression=(32, 16))


def test_the_papers_block_scores():
    q, k, _ = qkv("cpu", torch.float64, 1, 31, heads=3, size=8)
    p = (q[0, 0] @ k[0, :, 0].T * 8**-0.5).softmax(1).sum(0)
    expected = [p[4 * j - 1] + 2 * p[4 * j : 4 * j + 3].sum() + p[4 * j + 3] for j in range(1, 6)]
    scores = reference.block_scores(q, k, 512, compression=(32, 16))
    torch.testing.assert_close(scores[0, 0, 0, 1:6], torch.stack(expected))
    chosen = nsa.topk(q.float(), k.float(), 512, block_counts=8, compression=(32, 16))
    best = torch.stack(expected).argsort(descending=True) + 1
    assert chosen.flatten().tolist() == [0, 6, 7, *best.tolist()]


@compressions
@packings
def test_all_branches(device, compression, packed):
    q, k, v, cu_k, pair = problem(device, BF16, packed)
    options = {"block_size": 16, "block_counts": 4, "cu_seqlens": pair, "compression": compression}
    indices = nsa.topk(q, pooled(k, compression, cu_k), k.shape[1], **options)
    ours = partial(thinops.parallel_nsa, window_size=7, **options)
    theirs = partial(reference.parallel_nsa, window_size=7, block_indices=indices, **options)
    compare(ours, theirs, q, k, v, *gates(q))


def test_a_document_of_nans_leaves_its_neighbours_alone(device):
    q, k, v = qkv(device, BF16, 75, size=16)
    inputs, others = [q, k, v, *gates(q)], [*range(22), *range(45, 75)]
    options = {"block_size": 16, "compression": (8, 4), "cu_seqlens": offsets([22, 23, 30], device)}
    expected = with_gradients(partial(thinops.parallel_nsa, **options), *inputs[:5])
    k[:, 22:45], v[:, 22:45] = torch.nan, torch.nan
    actual = with_gradients(partial(thinops.parallel_nsa, **options), *inputs[:5])
    torch.testing.assert_close(*([x[:, others] for x in xs] for xs in (actual, expected)))


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["sm80", "sm90"], indirect=True)
def test_the_papers_sizes(device):
    q, k, v = qkv(device, BF16, 2100, heads=16, size=192, v_size=128)
    entries = pooled(k, (32, 16))
    check_topk(q, entries, 2100, 16, compression=(32, 16))
    options = {"window_size": 512, "compression": (32, 16)}
    indices = nsa.topk(q, entries, compression=(32, 16))
    ours = partial(thinops.parallel_nsa, **options)
    theirs = partial(reference.parallel_nsa, block_indices=indices, **options)
    compare(ours, theirs, q, k, v, *gates(q))


def test_errors():
    q, k, v = qkv("cpu", torch.float32, 70, size=16)
    call = partial(thinops.parallel_nsa, q, k, v, gates(q)[0])
    means = nsa.pool(k, block_size=16)
    for function, error, message in [
        (partial(call, compression=32), TypeError, r"a pair \(size, stride\)"),
        (partial(call, compression=(32, 0)), ValueError, "stride must be at least 1"),
        (partial(call, compression=(24, 16)), ValueError, "divide the size in compression = 24"),
        (partial(call, compression=(24, 12)), ValueError, "divide block_size = 64"),
        (partial(call, compression=(32, 16), pooled=(means, means)), ValueError, r"\(1, 3, 1, 16"),
        (partial(nsa.pool, k, stride=5), ValueError, "divide block_size = 64"),
        (partial(nsa.compress, q, means, means, stride=1), ValueError, "each of the 7 complete"),
    ]:
        with pytest.raises(error, match=message):
            function()
    with pytest.raises(ValueError, match="compression is for the compression branch"):
        thinops.parallel_nsa(q, k, v, block_indices=nsa.topk(q, nsa.pool(k)), compression=(32, 16))
