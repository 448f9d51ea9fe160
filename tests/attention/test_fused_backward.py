"""The backward in one pass. Lengths span several tiles and end inside one."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import thinops
from tests.attention.helpers import (
    assert_close,
    cached,
    check,
    check_dropout,
    check_pooled,
    offsets,
    qkv,
    random_layout,
    results,
    sinks_for,
)
from thinops.compat.adapters.flash_attn_attention import flash_attn_func

SPECIALIST = "fused-backward"
BF16 = torch.bfloat16
SIZES = pytest.mark.parametrize("size", [64, 128])
pytestmark = pytest.mark.parametrize("path", ["sm80", "sm90"], indirect=True)


@pytest.mark.parametrize("dtype", [torch.float16, BF16], ids=["fp16", "bf16"])
@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (6, 2)])
@pytest.mark.parametrize(("size", "v_size"), [(128, 128), (65, 100), (16, 72), (64, 64), (24, 24)])
def test_head_sizes_and_groups(device, uses, dtype, heads, kv_heads, size, v_size):
    inputs = qkv(device, dtype, 70, 150, size=size, v_size=v_size, heads=heads, kv_heads=kv_heads)
    check(*inputs, causal=True, return_lse=True)
    assert uses() == 1


@settings(max_examples=12)
@given(
    tq=st.integers(32, 330),
    tk=st.integers(1, 330),
    heads=st.integers(1, 2),
    window=st.tuples(*[st.none() | st.integers(0, 150)] * 2),
    softcap=st.sampled_from([None, 2.0]),
    masked=st.booleans(),
    size=st.sampled_from([64, 80]),
)
def test_any_lengths_and_masking(device, uses, tq, tk, heads, window, softcap, masked, size):
    before = uses()
    mask = (torch.rand(2, 1, tq, tk) < 0.7).to(device) if masked else None
    inputs = qkv(device, BF16, tq, tk, size=size, heads=heads, batch=2)
    check(*inputs, window=window, softcap=softcap, mask=mask, return_lse=True)
    assert uses() == before + 1


@SIZES
@pytest.mark.parametrize(("keys", "mask_dtype"), [(152, BF16), (150, BF16), (152, torch.float32)])
def test_biases(device, uses, size, keys, mask_dtype):
    bias = torch.randn(2, 140, keys).to(device, mask_dtype)
    bias[:, 64:, :70] = -torch.inf
    check(*qkv(device, BF16, 140, keys, size=size), learned_mask=bias, return_lse=True)
    assert uses() == 1


@SIZES
def test_dropout(device, uses, size):
    check_dropout(*qkv(device, BF16, 140, 150, size=size, batch=2), causal=True)
    pair = offsets([41, 0, 99], device), offsets([71, 3, 60], device)
    check_dropout(*qkv(device, BF16, 140, size=size), cu_seqlens=pair)
    assert uses() == 2


@SIZES
@pytest.mark.parametrize("kv_heads", [2, 8])
def test_sinks_and_key_lengths(device, uses, size, kv_heads):
    q, k, v = qkv(device, BF16, 40, 200, size=size, heads=8, kv_heads=kv_heads, batch=3)
    k, v, options = cached(k, v, [135, 0, 20])
    check(q, k, v, sinks=sinks_for(q, 100), causal=True, return_lse=True, **options)
    assert uses() == 1


@SIZES
@pytest.mark.parametrize("heads", [1, 3])
def test_packed_sequences(device, uses, heads, size):
    cu_seqlens = offsets([70, 0, 9, 130, 1], device), offsets([140, 5, 0, 130, 64], device)
    check(*qkv(device, BF16, 230, 350, size=size, heads=heads), causal=True, cu_seqlens=cu_seqlens)
    assert uses() == 1


def test_spare_keys_may_hold_anything(device, uses):
    q, k, v = qkv(device, BF16, 70, 90, size=128)
    k[:, 70:] = v[:, 70:] = torch.nan
    o, dq, dk, dv = results(
        q, k, v, cu_seqlens=(offsets([70, 0], device), offsets([70, 20], device))
    )
    assert o.isfinite().all() and dq.isfinite().all()
    assert not dk[:, 70:].any() and not dv[:, 70:].any()
    assert uses() == 1


def test_pooled_keys(device, uses):
    check_pooled(*qkv(device, BF16, 300, 150, size=128), 2, 300)
    assert uses() == 1


def test_very_low_scores_beside_missing_keys(device, uses):
    """The zeros that pad the last tile of keys then have weights beyond fp32's range."""
    q, k, v = qkv(device, BF16, 40, 30, size=128)
    q[..., 0], k[..., 0] = 48, -48
    fused = results(q, k, v)
    assert uses() == 1
    assert_close(fused, results(q, k, v, function=flash_attn_func, deterministic=True))
    assert uses() == 1


@pytest.mark.parametrize("unwanted", [1, 2])
def test_without_dk_or_dv(device, uses, unwanted):
    inputs = qkv(device, BF16, 70, size=128)
    dout = torch.randn_like(inputs[0])
    _, *expected = results(*inputs, dout)
    del expected[unwanted]
    leaves = [x.requires_grad_() for i, x in enumerate(inputs) if i != unwanted]
    assert_close(torch.autograd.grad(thinops.attention(*inputs), leaves, dout), expected)
    assert uses() == 2


@SIZES
@pytest.mark.parametrize("block", [16, 32, 64, 128])
@pytest.mark.parametrize("causal", [False, True])
def test_layouts(path, device, uses, size, block, causal):
    inputs = qkv(device, BF16, 300, 410, size=size, heads=4, kv_heads=2)
    check(*inputs, layout=random_layout(4, 300, 410, block), causal=causal, return_lse=True)
    assert uses() == (path == "sm90")


def test_short_queries_keep_two_passes(device, uses):
    check(*qkv(device, BF16, 31, 70, size=128))
    assert uses() == 0


def test_deterministic_mode_keeps_two_passes(device, uses, deterministic):
    check(*qkv(device, BF16, 70, size=128))
    assert uses() == 0


@pytest.mark.large
@SIZES
def test_many_blocks_add_to_each_sum(device, uses, size):
    check(*qkv(device, BF16, 2100, size=size, heads=8, kv_heads=2, batch=2), causal=True)
    assert uses() == 1
