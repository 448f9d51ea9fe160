"""A lone query whose heads share one tile, which is on trial."""

import pytest
import torch

import thinops
from tests.accuracy import STRIDINGS, restride
from tests.attention.helpers import assert_close, check, check_pooled, qkv
from thinops.reference import attention as reference

TRIAL = "heads-as-rows"
BF16 = torch.bfloat16
pytestmark = pytest.mark.parametrize("path", ["sm80", "sm90"], indirect=True)


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(16, 1, 128), (6, 2, 65)])
def test_groups(device, trial, dtype, heads, kv_heads, size):
    inputs = qkv(device, dtype, 1, 150, size=size, heads=heads, kv_heads=kv_heads, batch=2)
    check(*inputs, causal=True, softcap=3.0, return_lse=True)
    assert trial() == 1


def test_a_group_of_several_tiles(device, trial):
    q, k, v = qkv(device, BF16, 1, 70, size=8, heads=130)
    expected = reference.attention(q.float(), k.float(), v.float()).to(BF16)
    assert_close([thinops.attention(q, k, v)], [expected])
    assert trial() == 1


@pytest.mark.parametrize("left", [0, 70, 500])
def test_windows(device, trial, left):
    check(*qkv(device, BF16, 1, 200, heads=4, kv_heads=2), window=(left, 0), return_lse=True)
    assert trial() == 1


@pytest.mark.parametrize(("tokens", "uses"), [(15, 0), (16, 1), (130, 1)])
def test_pooled_keys(device, trial, tokens, uses):
    check_pooled(*qkv(device, BF16, 1, 9), 16, tokens)
    assert trial() == uses


@pytest.mark.parametrize("striding", STRIDINGS[1:])
def test_strides(device, trial, striding):
    inputs = qkv(device, BF16, 1, 90, heads=4, kv_heads=2, batch=2)
    strided = thinops.attention(*(restride(x, striding) for x in inputs), window=(40, 0))
    assert_close([strided], [thinops.attention(*inputs, window=(40, 0))])
    assert trial() == 2


def test_options_that_tell_heads_apart_keep_them_apart(device, trial):
    inputs = qkv(device, BF16, 1, 90)
    check(*inputs, alibi_slopes=torch.rand(2).to(device))
    check(*inputs, mask=(torch.rand(2, 1, 90) < 0.5).to(device))
    assert trial() == 0
