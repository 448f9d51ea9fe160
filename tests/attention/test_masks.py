"""Masks given as tensors, and block layouts."""

from itertools import product

import pytest
import torch

import thinops
from tests.accuracy import STRIDINGS, restride
from tests.attention.helpers import (
    HEAD_SIZES,
    additive,
    assert_close,
    check,
    qkv,
    random_layout,
    results,
)
from thinops.blocksparse import Layout
from thinops.reference import attention as reference

BLOCKS = [16, 32, 64, 128]
SIZE_CLASSES = [32, 64, 96, 128, 160, 192, 256, 264]


def patchwork(tq, tk, device):
    """Bools with whole tiles hidden, whole tiles shown, mixed tiles, and rows that see nothing."""
    allowed = torch.rand(tq, tk) < 0.6
    allowed[:128, :128] = False
    allowed[128:256, :128] = True
    allowed[128:256, 128:256] = False
    allowed[:128, 256:] = True
    allowed[5::97] = False
    return allowed.to(device)


@pytest.mark.parametrize("size", SIZE_CLASSES)
@pytest.mark.parametrize("kind", ["bool", "additive", "biased"])
def test_mask_at_each_head_size(device, kind, size):
    mask = patchwork(270, 300, device)
    if kind != "bool":
        mask = additive(mask, torch.float16) + torch.randn(270, 300).to(device).half() * (
            kind == "biased"
        )
    check(*qkv(device, torch.float16, 270, 300, size=size, heads=1), mask=mask, return_lse=True)


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float16, torch.bfloat16, torch.float32])
def test_mask_dtypes(device, dtype, mask_dtype):
    mask = patchwork(140, 270, device)
    if mask_dtype != torch.bool:
        mask = additive(mask, mask_dtype) + torch.randn(140, 270).to(device, mask_dtype)
    check(*qkv(device, dtype, 140, 270, size=32), mask=mask)


@pytest.mark.parametrize("size", [16, 65, *HEAD_SIZES])
@pytest.mark.parametrize("length", [128, 300])
def test_causal_mask_as_a_tensor(device, length, size):
    allowed = torch.ones(length, length, dtype=torch.bool, device=device).tril()
    inputs = qkv(device, torch.float16, length, size=size, heads=1)
    check(*inputs, mask=additive(allowed, torch.float16))


@pytest.mark.parametrize("hidden", [False, -torch.inf, -0.5])
@pytest.mark.parametrize("place", [(0, 0), (127, 127), (128, 191), (255, 256), (269, 299)], ids=str)
def test_one_entry_decides_its_tile(device, place, hidden):
    """One entry hidden or biased among visible ones, and then one visible among such entries."""
    q, k, v = qkv(device, torch.float16, 270, 300, size=16, heads=1)
    k[0, place[1]] = q[0, place[0]] * 1.5
    single = torch.zeros(270, 300, dtype=torch.bool, device=device)
    single[place] = True
    for allowed in (single, ~single):
        mask = allowed if hidden is False else additive(allowed, torch.float16, hidden)
        with torch.no_grad():
            actual = thinops.attention(q, k, v, mask=mask)
        assert_close(
            [actual], [reference.attention(q.float(), k.float(), v.float(), mask=mask).half()]
        )


@pytest.mark.parametrize("kept", list(product([False, True], repeat=4)), ids=str)
def test_broadcasting_and_the_masks_gradient(device, kept):
    shape = [size if keep else 1 for size, keep in zip((2, 4, 70, 135), kept, strict=True)]
    inputs = qkv(device, torch.float16, 70, 135, size=16, heads=4, kv_heads=2, batch=2)
    allowed = (torch.rand(shape) < 0.8).to(device)
    check(*inputs, mask=allowed)
    bias = additive(allowed, torch.float16) + torch.randn(shape).to(device, torch.float16)
    check(*inputs, learned_mask=bias, return_lse=True)


@pytest.mark.parametrize("shape", [(), (50,), (40, 50), (2, 40, 50)], ids=str)
def test_masks_of_fewer_dimensions(device, shape):
    inputs = qkv(device, torch.float32, 40, 50, size=8, batch=3)
    check(*inputs, learned_mask=torch.randn(shape).to(device), return_lse=True)


@pytest.mark.parametrize(
    ("batch", "rows", "shape"),
    [(3, 120, ()), (3, 120, (120, 1)), (3, 120, (50,)), (150, 1, (50,))],
    ids=str,
)
def test_a_broadcast_masks_gradient_is_summed_accurately(device, batch, rows, shape):
    """Equal weights round the same way again and again in a running sum."""
    q, k, v = qkv(device, torch.float32, rows, 50, size=8, heads=1, batch=batch)
    mask = torch.zeros(shape, device=device, requires_grad=True)
    _, lse = thinops.attention(0 * q, k, v, mask=mask, return_lse=True)
    (dmask,) = torch.autograd.grad(lse.sum(), mask)
    expected = torch.full_like(mask, lse.numel() / mask.numel())
    torch.testing.assert_close(dmask, expected, rtol=8 * torch.finfo(torch.float32).eps, atol=0)


@pytest.mark.parametrize("size", HEAD_SIZES)
def test_masks_gradient_is_zero_where_keys_are_hidden(device, dtype, deterministic, size):
    bias = torch.randn(200, 270).to(device, dtype)
    check(*qkv(device, dtype, 200, 270, size=size), learned_mask=bias, window=(40, 3))


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("striding", [*STRIDINGS[1:], "expanded"])
def test_mask_strides(device, striding, mask_dtype):
    inputs = qkv(device, torch.bfloat16, 140, 272, size=16)
    mask = patchwork(140, 272, device)
    mask = mask if mask_dtype == torch.bool else additive(mask, mask_dtype)
    strided = mask.expand(1, 2, -1, -1) if striding == "expanded" else restride(mask, striding)
    assert_close(results(*inputs, mask=strided), results(*inputs, mask=mask))


@pytest.mark.parametrize("size", HEAD_SIZES)
def test_padding_mask_with_causal(device, size):
    inputs = qkv(device, torch.bfloat16, 270, size=size, heads=1, batch=2)
    keys = torch.arange(270, device=device)
    mask = torch.stack([keys >= 140, keys < 100])[:, None, None]
    check(*inputs, mask=mask, causal=True, return_lse=True)


@pytest.mark.parametrize("size", HEAD_SIZES)
def test_mask_of_the_dtypes_minimum(device, dtype, size):
    """The first tiles of some rows hold nothing else, but every row has an ordinary entry."""
    allowed = patchwork(140, 270, device)
    allowed[:, -1] = True
    mask = additive(allowed, dtype, torch.finfo(dtype).min)
    check(*qkv(device, dtype, 140, 270, size=size, heads=1), mask=mask, return_lse=True)


@pytest.mark.parametrize("size", HEAD_SIZES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
def test_row_of_the_dtypes_minimum_is_the_mean(device, dtype, size):
    """The minimum absorbs the scores, as it does in PyTorch and in float64."""
    q, k, v = qkv(device, dtype, 140, size=size, heads=1)
    allowed = torch.ones(140, 140, dtype=torch.bool, device=device).tril()
    allowed[:, :30] = False
    (o,) = check(q, k, v, mask=additive(allowed, dtype, torch.finfo(dtype).min))
    assert_close([o[:, :30]], [v.mean(1, keepdim=True).expand(-1, 30, -1, -1)])


@pytest.mark.parametrize("size", HEAD_SIZES)
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float16])
def test_mask_that_hides_everything(device, deterministic, mask_dtype, size):
    mask = torch.zeros(140, 140, dtype=torch.bool, device=device)
    mask = mask if mask_dtype == torch.bool else additive(mask, mask_dtype)
    for result in results(*qkv(device, torch.float16, 140, size=size), mask=mask):
        assert not result.any()


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("size", HEAD_SIZES)
def test_layout_for_each_head(device, size, causal, block):
    layout = random_layout(2, 270, 333, block)
    inputs = qkv(device, torch.bfloat16, 270, 333, size=size)
    check(*inputs, layout=layout, causal=causal, return_lse=True)


@pytest.mark.parametrize("size", [21, 32, 96, 160, 192, 256])
@pytest.mark.parametrize("block", [32, 128])
def test_layout_at_each_head_size(device, block, size):
    layout = random_layout(1, 270, 270, block, density=0.5)
    check(*qkv(device, torch.float16, 270, size=size, heads=1), layout=layout)


@pytest.mark.parametrize("block", BLOCKS)
def test_one_layout_for_every_head_with_a_padding_mask(device, dtype, block):
    inputs = qkv(device, dtype, 200, size=32, heads=2, kv_heads=2, batch=2)
    mask = (torch.arange(200) < torch.tensor([[170], [45]]))[:, None, None].to(device)
    check(*inputs, layout=random_layout(1, 200, 200, block, density=0.7), mask=mask)


@pytest.mark.parametrize("block", BLOCKS)
def test_layout_with_a_window_and_a_learned_mask(device, block):
    bias = torch.randn(2, 200, 150).to(device, torch.float16)
    layout = random_layout(2, 200, 150, block, density=0.7)
    inputs = qkv(device, torch.float16, 200, 150, size=32)
    check(*inputs, layout=layout, learned_mask=bias, window=(70, 30), softcap=5.0)


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("density", [0, 0.1, 1])
def test_empty_sparse_and_full_layouts(device, deterministic, density, block):
    layout = random_layout(1, 512, 384, block, density)
    check(*qkv(device, torch.bfloat16, 512, 384, heads=1), layout=layout, return_lse=True)


@pytest.mark.large
@pytest.mark.parametrize("block", BLOCKS)
def test_long_sparse_layout(device, block):
    length = 4096 if device.type == "cuda" else 1024
    count = length // block
    layout = Layout((torch.rand(2, count, count) < 0.1) | torch.eye(count).bool(), block)
    check(*qkv(device, torch.bfloat16, length, size=128, kv_heads=2), layout=layout)


@pytest.mark.parametrize("bias", [-1e6, -1e7, -1e8, -1e9])
def test_a_bias_that_leaves_no_room_in_the_log_sum_exp(device, bias):
    q, k, v = qkv(device, torch.bfloat16, 128, size=16, heads=1)
    mask = torch.full((1, 128), bias, device=device)
    assert_close(results(q * 0, k, v, mask=mask), results(q * 0, k, v))
