"""What CUDA does for few queries: a group's heads share a tile, and the keys are split."""

import pytest
import torch

from tests.accuracy import STRIDINGS, restride
from tests.attention.helpers import (
    HEAD_SIZES,
    assert_close,
    cached,
    check,
    check_pooled,
    offsets,
    paged,
    qkv,
    results,
    sinks_for,
)

BF16 = torch.bfloat16


@pytest.mark.parametrize(
    ("group", "tq"),
    [(2, 1), (2, 33), (2, 70), (3, 1), (3, 22), (3, 43), (7, 5), (7, 19), (16, 1), (16, 9)],
)
@pytest.mark.parametrize("size", HEAD_SIZES)
def test_groups(device, deterministic, size, group, tq):
    inputs = qkv(device, BF16, tq, 140, size=size, heads=2 * group, kv_heads=2)
    check(*inputs, causal=True, return_lse=True)


@pytest.mark.parametrize("tq", [1, 3])
def test_a_group_of_several_tiles(device, tq):
    check(*qkv(device, BF16, tq, 70, size=16, heads=130), causal=True, return_lse=True)


@pytest.mark.parametrize(("size", "v_size"), [(65, 65), (32, 32), (192, 128), (256, 256)])
def test_groups_in_each_dtype(device, dtype, size, v_size):
    inputs = qkv(device, dtype, 4, 90, size=size, v_size=v_size, heads=6, kv_heads=2, batch=2)
    check(*inputs, causal=True, return_lse=True)


def options_for(kind, q, keys):
    batch, rows, heads, _ = q.shape

    def random(*shape):
        return torch.randn(shape).to(q.device, q.dtype)

    return {
        "alibi": {"alibi_slopes": random(batch, heads).float().abs() / keys * 9, "softcap": 3.0},
        "sinks": {"sinks": sinks_for(q, keys), "causal": True},
        "window": {"window": (keys * 3 // 5, 2)},
        "own key": {"window": (0, 0)},
        "bool": {"mask": random(batch, 1, rows, keys) > 0},
        "padding": {"mask": torch.arange(keys, device=q.device) >= keys * 3 // 5},
        "bias": {"learned_mask": random(batch, 1, rows, keys)},
        "fp32 bias": {"mask": random(rows, keys).float(), "causal": True},
        "bias by head": {"learned_mask": random(heads, rows, keys)},
    }[kind]


KINDS = pytest.mark.parametrize(
    "kind",
    ["alibi", "sinks", "window", "own key", "bool", "padding", "bias", "fp32 bias", "bias by head"],
)


@KINDS
@pytest.mark.parametrize(("group", "tq", "size"), [(7, 1, 64), (7, 20, 128), (4, 70, 64)])
def test_groups_with_each_option(device, kind, group, tq, size):
    q, k, v = qkv(device, BF16, tq, 144, size=size, heads=2 * group, kv_heads=2)
    check(q, k, v, return_lse=True, **options_for(kind, q, 144))


@pytest.mark.parametrize(("tq", "tokens"), [(1, 15), (1, 16), (1, 1130), (40, 1130), (40, 40)])
def test_groups_with_pooled_keys(device, tq, tokens):
    check_pooled(*qkv(device, BF16, tq, -(-tokens // 16), heads=16), 16, tokens)


@pytest.mark.parametrize("size", HEAD_SIZES)
@pytest.mark.parametrize("group", [3, 16])
def test_groups_in_packed_sequences(device, deterministic, size, group):
    pair = offsets([1, 0, 23, 2, 1], device), offsets([70, 9, 30, 0, 1], device)
    inputs = qkv(device, BF16, 30, 120, size=size, heads=group)
    check(*inputs, cu_seqlens=pair, causal=True, return_lse=True)


@pytest.mark.parametrize("striding", [*STRIDINGS[1:], "heads first", "one head"])
@pytest.mark.parametrize("keys", [90, 900])
def test_strides(device, striding, keys):
    inputs = qkv(device, BF16, 5, keys, heads=6, kv_heads=2)
    if striding == "heads first":
        strided = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs]
    elif striding == "one head":
        strided = [x[:, :, :1].expand_as(x) for x in inputs]
    else:
        strided = [restride(x, striding) for x in inputs]
    check(*strided, causal=True, return_lse=True)


@pytest.mark.parametrize(
    ("size", "v_size"), [(20, 20), (64, 64), (128, 128), (192, 128), (256, 256), (576, 512)]
)
def test_split_kv(path, device, dtype, launches, size, v_size):
    inputs = qkv(device, dtype, 2, 1100, size=size, v_size=v_size)
    check(*inputs, causal=True, return_lse=True)
    assert ("combine_splits" in launches()) == (path != "cpu")


@KINDS
@pytest.mark.parametrize("size", [64, 128])
def test_split_kv_with_each_option(device, kind, size):
    q, k, v = qkv(device, BF16, 3, 1504, size=size, heads=8 if kind == "sinks" else 2)
    check(q, k, v, return_lse=True, **options_for(kind, q, 1504))


@pytest.mark.parametrize("lengths", [[1300, 3], [0, 130]], ids=str)
@pytest.mark.parametrize("page", [None, 48])
@pytest.mark.parametrize("size", HEAD_SIZES)
def test_split_kv_with_short_sequences_in_a_long_cache(device, deterministic, size, page, lengths):
    q, k, v = qkv(device, BF16, 4, 1400, size=size, heads=8, batch=2)
    k, v, options = paged(k, v, lengths, page) if page else cached(k, v, lengths)
    sinks = sinks_for(q, 100) if size != 128 else None
    check(q, k, v, sinks=sinks, causal=True, return_lse=True, **options)


def test_split_kv_in_packed_sequences(device, deterministic):
    pair = offsets([3, 1], device), offsets([2100, 9], device)
    q, k, v = qkv(device, BF16, 7, 2150, heads=8)
    check(q, k, v, sinks=sinks_for(q, 100), cu_seqlens=pair, causal=True, return_lse=True)


def test_split_kv_with_pooled_keys(device):
    check_pooled(*qkv(device, BF16, 5, 1100, heads=4), 4, 4398)


def test_split_kv_with_huge_tied_scores(device):
    """Each split's lse has no room for the log of its length, and the last split is shorter."""
    q, k, v = qkv(device, BF16, 1, 1100, heads=1)
    huge, zeros = (results(torch.full_like(q, x), torch.full_like(k, x), v) for x in (4096, 0))
    assert_close(huge[::3], zeros[::3])


@pytest.mark.large
@pytest.mark.gpu
@pytest.mark.parametrize("path", ["sm80", "sm90"], indirect=True)
@pytest.mark.parametrize(
    ("batch", "tq", "tk", "heads", "kv_heads", "size", "v_size"),
    [(1, 1, 40000, 8, 1, 128, 128), (2, 8, 9000, 32, 8, 128, 128), (3, 70, 5000, 14, 2, 64, 64),
     (1, 130, 9000, 8, 8, 192, 128), (1, 1, 9000, 8, 2, 256, 256), (2, 2, 3000, 32, 1, 576, 512),
     (50, 3, 300, 130, 1, 64, 64), (4, 900, 900, 28, 4, 128, 128)],
)  # fmt: skip
def test_many_tiles_and_splits(device, batch, tq, tk, heads, kv_heads, size, v_size):
    sizes = {"size": size, "v_size": v_size, "heads": heads, "kv_heads": kv_heads}
    q, k, v = qkv(device, BF16, tq, tk, batch=batch, **sizes)
    check(q, k, v, sinks=sinks_for(q, tk), causal=True, return_lse=True)
