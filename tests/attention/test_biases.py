"""Additive masks: biases, masks made with finfo.min, and masks over packed sequences."""

import pytest
import torch

from tests.attention.helpers import HEAD_SIZES, additive, check, offsets, qkv, random_layout

BF16, F32 = torch.bfloat16, torch.float32


@pytest.mark.parametrize(
    ("size", "v_size"), [(32, 32), (64, 64), (128, 128), (192, 128), (256, 256), (576, 512)]
)
@pytest.mark.parametrize("mask_dtype", [BF16, F32], ids=["bf16", "fp32"])
def test_a_bias_with_aligned_rows(device, mask_dtype, size, v_size):
    bias = torch.randn(2, 135, 200).to(device, mask_dtype)
    inputs = qkv(device, BF16, 135, 200, size=size, v_size=v_size, kv_heads=2)
    check(*inputs, learned_mask=bias, causal=size == 64, return_lse=True)


@pytest.mark.parametrize("shape", [(2, 1, 70), (1, 2, 1), (2, 1, 1), (1, 1, 70)], ids=str)
@pytest.mark.parametrize("size", [64, 128])
def test_aligned_rows_that_end_among_nans(device, size, shape):
    bias = torch.full((*shape, 160), torch.nan, dtype=torch.float16, device=device)[..., :139]
    bias.copy_(torch.randn(bias.shape))
    check(*qkv(device, torch.float16, 70, 139, size=size, batch=2), learned_mask=bias)


@pytest.mark.parametrize("size", [32, 64, 128])
@pytest.mark.parametrize("kind", ["unaligned", "transposed", "shared", "patchy", "layout"])
def test_the_ways_in_which_a_bias_is_staged(device, size, kind):
    """From a copy, for packed heads, between steps without one, and for gathered blocks."""
    keys = 523 if kind == "unaligned" else 520
    bias = torch.randn(1 if kind == "shared" else 3, 100, keys).to(device, BF16)
    if kind == "transposed":
        bias = bias.mT.contiguous().mT
    if kind == "patchy":
        bias[0, :, :128] = bias[1, :, 128:256] = bias[2, :, 256:] = 0
    options = {"layout": random_layout(3, 100, keys, 16, 0.15)} if kind == "layout" else {}
    inputs = qkv(device, BF16, 100, keys, size=size, heads=3, kv_heads=1)
    check(*inputs, mask=bias, **options)


KEPT = {"left": slice(150, None), "right": slice(None, 100), "both": slice(70, 190)}


@pytest.mark.parametrize("padding", KEPT)
@pytest.mark.parametrize("window", [(None, None), (None, 0), (40, 0)], ids=str)
@pytest.mark.parametrize("form", ["keys", "rows", "whole"])
def test_padding_by_the_dtypes_minimum(device, padding, window, form):
    """A row that sees only the minimum gets the mean of what it sees, so its tiles must be kept."""
    allowed = torch.zeros(2, 1, 1, 264, dtype=torch.bool, device=device)
    allowed[0, ..., KEPT[padding]] = allowed[1] = True
    if form != "keys":
        allowed = allowed.repeat(1, 1, 200, 1)
    if form == "whole":
        left, right = (264 if side is None else side for side in window)
        allowed, window = allowed.tril(64 + right).triu(64 - left), None
    inputs = qkv(device, BF16, 200, 264, size=32, heads=1, batch=2)
    check(*inputs, mask=additive(allowed, BF16, torch.finfo(BF16).min), window=window)


@pytest.mark.parametrize("size", HEAD_SIZES)
@pytest.mark.parametrize("mask_dtype", [torch.float16, F32], ids=["fp16", "fp32"])
def test_a_causal_mask_of_the_minimum_over_a_bias(device, size, mask_dtype):
    hidden = torch.ones(200, 200, dtype=torch.bool).triu(1)
    bias = torch.randn(200, 200, dtype=mask_dtype).masked_fill(hidden, torch.finfo(mask_dtype).min)
    inputs = qkv(device, torch.float16, 200, size=size, heads=1)
    check(*inputs, learned_mask=bias.to(device), return_lse=True)


@pytest.mark.parametrize("other", [-torch.inf, -3e38])
def test_the_minimum_beside_nothing_higher(device, other):
    """Entries just above the minimum take the whole row, and -inf leaves it to the minimum."""
    mask = torch.full((70, 200), torch.finfo(F32).min, device=device)
    mask[:, :64] = mask[:, 128:] = other
    check(*qkv(device, BF16, 70, 200, size=32, heads=1), mask=mask)


@pytest.mark.parametrize("size", HEAD_SIZES)
@pytest.mark.parametrize("kind", ["bool", "bias", "fp32 bias", "minimum"])
def test_packed_sequences(device, deterministic, size, kind):
    pair = offsets([5, 0, 140, 37, 3], device), offsets([67, 9, 150, 30, 0], device)
    allowed = torch.rand(190, 264) < 0.7
    allowed[64:128, 64:192], allowed[128:, 128:192] = False, True
    mask = {
        "bool": allowed,
        "bias": additive(allowed, BF16) + torch.randn(190, 264).to(BF16),
        "fp32 bias": torch.randn(2, 190, 264),
        "minimum": additive(allowed, BF16, torch.finfo(BF16).min),
    }[kind].to(device)
    options = {"learned_mask" if "bias" in kind else "mask": mask, "causal": kind == "fp32 bias"}
    check(*qkv(device, BF16, 190, 264, size=size), cu_seqlens=pair, **options)


@pytest.mark.parametrize("shape", [(150,), (150, 1), (2, 1, 150), ()], ids=str)
@pytest.mark.parametrize("dtype", [BF16, F32], ids=["bf16", "fp32"])
def test_a_broadcast_bias_over_packed_sequences(device, deterministic, dtype, shape):
    options = {"cu_seqlens": offsets([3, 70, 0, 9, 1, 60], device), "return_lse": True}
    bias = torch.randn(shape).to(device, dtype)
    check(*qkv(device, dtype, 150, size=16), learned_mask=bias, **options)


@pytest.mark.large
@pytest.mark.gpu
@pytest.mark.parametrize("path", ["sm80", "sm90"], indirect=True)
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("mask_dtype", [BF16, F32], ids=["bf16", "fp32"])
def test_a_bias_of_thousands_of_tiles(device, size, mask_dtype):
    """With a part that is zero, one at the minimum and one hidden."""
    bias = torch.randn(4, 2104, 2104, device=device).to(mask_dtype)
    bias[1], bias[2, :, 300:900] = 0, torch.finfo(mask_dtype).min
    bias[3, 500:, :1000] = -torch.inf
    check(*qkv(device, BF16, 2104, size=size, heads=4, kv_heads=2, batch=2), learned_mask=bias)
