"""Pooling, compression and top-k."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.accuracy import STRIDINGS, compare, restride
from tests.helpers import offsets, qkv
from tests.nsa.helpers import both, check_topk, noise
from thinops import nsa

BF16 = torch.bfloat16


@pytest.mark.parametrize("shape", [(2, 70, 3, 24), (1, 32, 1, 5), (1, 0, 2, 8)], ids=str)
@pytest.mark.parametrize("block_size", [3, 16])
def test_pool(device, dtype, shape, block_size):
    compare(*both("pool", block_size=block_size), torch.randn(shape).to(device, dtype))


@pytest.mark.parametrize("striding", STRIDINGS[1:])
def test_pool_strides(device, striding):
    x = torch.randn(2, 150, 2, 16).to(device, BF16)
    compare(*both("pool", block_size=128), restride(x, striding))


@pytest.mark.parametrize("lengths", [[33, 0, 16, 1], [], [1] * 300], ids=["mixed", "none", "many"])
def test_packed_pool(device, dtype, deterministic, lengths):
    x = torch.randn(1, sum(lengths) + 3, 1, 8).to(device, dtype)
    (pooled,) = compare(*both("pool", block_size=16, cu_seqlens=offsets(lengths, device)), x)
    assert pooled.shape[1] == x.shape[1] // 16 + len(lengths)


def test_compression_with_wide_values(device):
    q, k, v = qkv(device, torch.float32, 48, 3, heads=16, size=16, v_size=256)
    compare(*both("compress", tokens=48, block_size=16, return_lse=True), q, k, v)


def test_packed_compression(device):
    q, k, v = qkv(device, BF16, 50, 120, size=16)
    pair = (offsets([40, 0, 9], device), offsets([40, 7, 70], device))
    k, v = (nsa.pool(x, block_size=16, cu_seqlens=pair[1]) for x in (k, v))
    _, theirs = both("compress", tokens=120, block_size=16, cu_seqlens=pair)
    compare(
        partial(nsa.compress, block_size=16, cu_seqlens=pair), theirs, q, k, v, noise=noise(BF16)
    )


@pytest.mark.parametrize("rows", [1, 70])
def test_topk(device, dtype, rows):
    q, k, _ = qkv(device, dtype, rows, 75, heads=6, kv_heads=2, batch=2, size=20)
    check_topk(q, k, 1190, 5, block_size=16, scale=0.4)


@pytest.mark.parametrize("size", [128, 192, 256])
def test_topk_head_sizes(device, size):
    q, k, _ = qkv(device, BF16, 9, 9, size=size)
    check_topk(restride(q, "stepped"), restride(k, "misaligned"), 1100, 6, block_size=128)


@pytest.mark.parametrize("count", [0, 1, 2, 90, 130])
def test_topk_counts(device, count):
    q, k, _ = qkv(device, BF16, 9, 100, size=16)
    check_topk(q, k, 1600, count, block_size=16)


@settings(max_examples=10)
@given(
    lengths=st.lists(st.tuples(st.integers(0, 70), st.integers(0, 200)), min_size=1, max_size=3),
    group=st.sampled_from([1, 5]),
    count=st.integers(1, 7),
    dtype=st.sampled_from([BF16, torch.float32]),
)
def test_packed_topk(device, deterministic, lengths, group, count, dtype):
    torch.manual_seed(0)
    rows, tokens = zip(*lengths, strict=True)
    q, k, _ = qkv(device, dtype, sum(rows) + 2, sum(tokens) + 2, heads=group, size=16)
    pair = (offsets(rows, device), offsets(tokens, device))
    pooled = nsa.pool(k, block_size=16, cu_seqlens=pair[1])
    check_topk(q, pooled, k.shape[1], count, block_size=16, cu_seqlens=pair)


def test_topk_for_packed_decoding(device, dtype):
    q, k, _ = qkv(device, dtype, 2, 300, heads=5, size=20)
    pair = (offsets([1, 0, 1], device), offsets([170, 20, 110], device))
    check_topk(
        q, nsa.pool(k, block_size=16, cu_seqlens=pair[1]), 300, 5, block_size=16, cu_seqlens=pair
    )


def test_topk_of_a_short_sequence(device):
    q, k, _ = qkv(device, BF16, 100, heads=16)
    expected = torch.full((1, 100, 1, 16), -1, dtype=torch.int32)
    expected[..., 0], expected[:, 64:, :, 1] = 0, 1
    assert torch.equal(nsa.topk(q, nsa.pool(k)).cpu(), expected)


@pytest.mark.parametrize("value", [0.0, float("nan")])
def test_ties_go_to_the_lower_block(device, dtype, value):
    q, k, _ = qkv(device, dtype, 10, 80, size=8)
    lse = q.new_zeros(q.shape[:3], dtype=torch.float32)
    indices = nsa.topk(q.fill_(value), k, 1280, lse, block_counts=6, block_size=16)
    assert (indices.cpu() == torch.tensor([0, 78, 79, 1, 2, 3])).all()


@pytest.mark.large
@pytest.mark.usefixtures("one_multiprocessor")
@pytest.mark.parametrize("path", ["sm80", "sm90"], indirect=True)
@pytest.mark.parametrize("options", [{"block_size": 16}, {"compression": (32, 16)}], ids=str)
def test_topk_in_several_chunks(device, options):
    q, k, _ = qkv(device, BF16, 900, 4096, heads=4, kv_heads=2, size=32)
    check_topk(q, k, 65536, 16, **options)
