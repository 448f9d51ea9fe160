"""Sinks: one more logit in each head's softmax."""

import math

import pytest
import torch

import thinops
from tests.accuracy import assert_accurate, compare, restride
from tests.attention.helpers import (
    HEAD_SIZES,
    assert_close,
    check,
    offsets,
    qkv,
    random_layout,
    results,
    sinks_for,
)
from thinops.reference import attention as reference

BF16 = torch.bfloat16


@pytest.mark.parametrize("size", HEAD_SIZES)
def test_with_rows_that_see_no_key(device, dtype, size):
    q, k, v = qkv(device, dtype, 70, 50, size=size, heads=8, kv_heads=2)
    check(q, k, v, sinks=sinks_for(q, 20, dtype), causal=True, return_lse=True)


def test_a_sink_takes_its_share_unscaled(device):
    """Three keys of logit 0 and a sink of log 5 make eight equal parts."""
    q = torch.zeros(1, 3, 1, 8, device=device)
    sinks = torch.tensor([math.log(5)], dtype=torch.float64, device=device, requires_grad=True)
    o, lse = thinops.attention(q, q, q + 1, sinks=sinks, scale=0.1, softcap=1.0, return_lse=True)
    torch.testing.assert_close(o, torch.full_like(o, 3 / 8))
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(8)))
    for y, each in ((o, -15 / 64), (lse, 5 / 8)):
        (gradient,) = torch.autograd.grad(y.sum(), sinks, retain_graph=True)
        assert gradient.item() == pytest.approx(each * y.numel(), rel=1e-6)


def test_with_every_other_option(device):
    q, k, v = qkv(device, BF16, 70, 140, size=32, heads=8, kv_heads=4, batch=2)
    options = {"window": (60, 9), "softcap": 5.0, "scale": -0.2, "return_lse": True}
    options |= {"alibi_slopes": torch.rand(8).to(device) / 9}
    options |= {"layout": random_layout(8, 70, 140, 16, density=0.7)}
    sinks = restride(sinks_for(q, 5, torch.float16), "stepped")
    check(q, k, v, sinks=sinks, learned_mask=torch.randn(70, 140).to(device), **options)


def test_rows_past_the_last_offset_have_no_sink(device, deterministic):
    q, k, v = qkv(device, BF16, 90, 100, heads=8, kv_heads=2)
    sinks, pair = sinks_for(q, 30), (offsets([67, 0, 9], device), offsets([80, 9, 0], device))
    _, lse = check(q, k, v, sinks=sinks, cu_seqlens=pair, causal=True, return_lse=True)
    torch.testing.assert_close(lse[0, 67:76], sinks.expand(9, -1))
    assert lse[:, 76:].isneginf().all()


@pytest.mark.parametrize("size", HEAD_SIZES)
@pytest.mark.parametrize(("tq", "tk"), [(5, 0), (0, 5)])
def test_no_keys_or_no_queries(device, dtype, deterministic, size, tq, tk):
    q, k, v = qkv(device, dtype, tq, tk, size=size, heads=8, kv_heads=2, batch=2)
    check(q, k, v, sinks=sinks_for(q, 1), return_lse=True)


@pytest.mark.parametrize("size", HEAD_SIZES)
def test_sinks_far_from_the_scores(device, size):
    """One that is off or very low changes nothing, and a very high one takes everything."""
    q, k, v = qkv(device, BF16, 40, 30, size=size, heads=4, kv_heads=4)
    sinks = torch.tensor([-torch.inf, -3e38, 200, 1e30], device=device, requires_grad=True)
    with_sinks, without = results(q, k, v, causal=True, sinks=sinks), results(q, k, v, causal=True)
    assert_close([x[:, :, :2] for x in with_sinks], [x[:, :, :2] for x in without])
    assert all(x[:, :, 2:].abs().max() < 1e-30 for x in with_sinks)
    _, lse = thinops.attention(q, k, v, causal=True, sinks=sinks, return_lse=True)
    torch.testing.assert_close(lse[0, :10], sinks.expand(10, -1))
    (gradient,) = torch.autograd.grad(lse, sinks, torch.ones_like(lse))
    torch.testing.assert_close(gradient.cpu(), torch.tensor([0.0, 10, 40, 40]))


@pytest.mark.parametrize("size", HEAD_SIZES)
@pytest.mark.parametrize(
    ("tq", "tk", "window"), [(40, 30, None), (300, 300, None), (300, 280, (20, 0))]
)
def test_inference(device, dtype, size, tq, tk, window):
    """Without lse, rows end by another route. Some see no key, and some sinks are far off."""
    q, k, v = qkv(device, dtype, tq, tk, size=size, heads=8, kv_heads=2)
    sinks = torch.tensor([-torch.inf, -3e38, 200, 1e30, -2, 0, 3, 6], device=device)
    options = {"causal": True, "window": window, "sinks": sinks}
    with torch.no_grad():
        o = thinops.attention(q, k, v, **options)
        exact = reference.attention(q.double(), k.double(), v.double(), **options)
        assert_accurate("o", o, exact, reference.attention(q, k, v, **options))
    assert not o[:, : tq - tk].any()


def test_the_sinks_gradient_alone(device, deterministic):
    q, k, v = qkv(device, BF16, 70, size=32, heads=8, batch=2)

    def of_sinks(function):
        return lambda sinks: function(*(x.to(sinks.dtype) for x in (q, k, v)), sinks=sinks)

    compare(of_sinks(thinops.attention), of_sinks(reference.attention), sinks_for(q, 70, BF16))


@pytest.mark.large
@pytest.mark.gpu
@pytest.mark.parametrize("path", ["sm80", "sm90"], indirect=True)
@pytest.mark.parametrize("window", [None, (127, 0)])
def test_gpt_oss(device, window):
    q, k, v = qkv(device, BF16, 2100, heads=16, kv_heads=2, batch=2)
    check(q, k, v, sinks=sinks_for(q, 100, BF16), causal=True, window=window, return_lse=True)
