"""A lone query whose heads share one tile."""

import pytest
import torch

import thinops
from tests.accuracy import STRIDINGS, restride
from tests.attention.helpers import assert_close, check, check_pooled, qkv
from thinops.reference import attention as reference

SPECIALIST = "heads-as-rows"
BF16 = torch.bfloat16
pytestmark = pytest.mark.parametrize("path", ["sm80", "sm90"], indirect=True)


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(16, 1, 128), (6, 2, 65)])
def test_groups(device, uses, dtype, heads, kv_heads, size):
    inputs = qkv(device, dtype, 1, 150, size=size, heads=heads, kv_heads=kv_heads, batch=2)
    check(*inputs, causal=True, softcap=3.0, return_lse=True)
    assert uses() == 1


def test_a_group_of_several_tiles(device, uses):
    q, k, v = qkv(device, BF16, 1, 70, size=8, heads=130)
    expected = reference.attention(q.float(), k.float(), v.float()).to(BF16)
    assert_close([thinops.attention(q, k, v)], [expected])
    assert uses() == 1


@pytest.mark.parametrize("left", [0, 70, 500])
def test_windows(device, uses, left):
    check(*qkv(device, BF16, 1, 200, heads=4, kv_heads=2), window=(left, 0), return_lse=True)
    assert uses() == 1


@pytest.mark.parametrize(("tokens", "calls"), [(15, 0), (16, 1), (130, 1)])
def test_pooled_keys(device, uses, tokens, calls):
    check_pooled(*qkv(device, BF16, 1, 9), 16, tokens)
    assert uses() == calls


@pytest.mark.parametrize("striding", STRIDINGS[1:])
def test_strides(device, uses, striding):
    inputs = qkv(device, BF16, 1, 90, heads=4, kv_heads=2, batch=2)
    strided = thinops.attention(*(restride(x, striding) for x in inputs), window=(40, 0))
    assert_close([strided], [thinops.attention(*inputs, window=(40, 0))])
    assert uses() == 2


def test_options_that_tell_heads_apart_keep_them_apart(device, uses):
    inputs = qkv(device, BF16, 1, 90)
    check(*inputs, alibi_slopes=torch.rand(2).to(device))
    check(*inputs, mask=(torch.rand(2, 1, 90) < 0.5).to(device))
    assert uses() == 0
