"""The flash-attn and xformers names."""

import importlib

import pytest
import torch
from torch import nn

import thinops
from tests.accuracy import compare
from tests.attention.helpers import additive, assert_close, offsets, qkv, results
from thinops.compat.adapters import flash_attn_attention as flash
from thinops.compat.adapters import xformers_attention as xformers
from thinops.compat.adapters.xformers_attention import (
    AttentionMask,
    BlockSparseAttention,
    scaled_dot_product_attention,
)
from thinops.reference import attention as reference


def test_names_are_served():
    thinops.compat.install()
    try:
        for module, names in (flash.SERVES | xformers.SERVES).items():
            for name, ours in names.items():
                assert getattr(importlib.import_module(module), name) is ours
    finally:
        thinops.compat.uninstall()


@pytest.mark.parametrize(
    ("positional", "options"),
    [
        ((), {}),
        ((0.0, 0.3, True), {"scale": 0.3, "causal": True}),
        ((0.0, None, False, (20, -1), 2.0), {"window": (20, None), "softcap": 2.0}),
        ((0.0, None, True, [9, 9], -1.0), {"window": (9, 0)}),
    ],
)
def test_flash_func_and_varlen(device, positional, options):
    inputs = qkv(device, torch.float16, 50, 70, size=16)
    compare(
        lambda *x: flash.flash_attn_func(*x, *positional),
        lambda *x: reference.attention(*x, **options),
        *inputs,
    )
    pair = offsets([20, 30], device), offsets([45, 25], device)
    compare(
        lambda *x: flash.flash_attn_varlen_func(*x, *pair, 30, 45, *positional),
        lambda *x: reference.attention(*(y[None] for y in x), cu_seqlens=pair, **options)[0],
        *(x[0] for x in inputs),
    )


def test_flash_packed_forms(device):
    packed = torch.randn(1, 50, 3, 2, 16).to(device, torch.bfloat16)
    cu = offsets([20, 30], device)
    slopes = torch.tensor([0.1, 0.3], device=device, requires_grad=True)
    options = {"causal": True, "alibi_slopes": slopes}
    whole = [
        lambda x: flash.flash_attn_qkvpacked_func(x, **options),
        lambda x: flash.flash_attn_kvpacked_func(x[:, :, 0], x[:, :, 1:], **options),
    ]
    varlen = [
        lambda x: flash.flash_attn_varlen_qkvpacked_func(x[0], cu, 30, **options)[None],
        lambda x: flash.flash_attn_varlen_kvpacked_func(
            x[0, :, 0], x[0, :, 1:], cu, cu, 30, 30, **options
        )[None],
    ]
    for functions, cu_seqlens in ((whole, None), (varlen, cu)):
        for function in functions:
            compare(
                function,
                lambda x, cu=cu_seqlens: reference.attention(
                    *x.unbind(2), cu_seqlens=cu, **options
                ),
                packed,
            )


def test_flash_dropout_is_ours(device):
    inputs = qkv(device, torch.float16, 50, size=16)
    torch.manual_seed(1)
    actual = flash.flash_attn_func(*inputs, 0.5)
    torch.manual_seed(1)
    assert torch.equal(actual, thinops.attention(*inputs, dropout_p=0.5))


def test_flash_deterministic_needs_no_global_switch(device):
    inputs = qkv(device, torch.bfloat16, 2000 if device.type == "cuda" else 140)
    first, second = (
        results(*inputs, function=flash.flash_attn_func, deterministic=True) for _ in range(2)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_flash_refusals():
    q, k, v = qkv("cpu", torch.float16, 8)
    cu = offsets([8], "cpu")
    with pytest.raises(ValueError, match=r"q must have shape \[tokens, heads, D\]"):
        flash.flash_attn_varlen_func(q, k, v, cu, cu, 8, 8)
    with pytest.raises(ValueError, match="qkv must have 3 entries"):
        flash.flash_attn_qkvpacked_func(torch.zeros(1, 8, 2, 2, 16))


def plain(q, k, v, mask=None, scale=1.0):
    scores = q @ k.mT * (scale * q.shape[-1] ** -0.5)
    if mask is not None:
        scores = scores + (additive(mask, q.dtype) if mask.dtype == torch.bool else mask)
    return scores.softmax(-1).to(v.dtype) @ v


def heads_first(device, dtype, leading, rows, keys=None):
    shapes = (rows, 16), (keys or rows, 16), (keys or rows, 24)
    return [torch.randn(*leading, *shape).to(device, dtype) for shape in shapes]


@pytest.mark.parametrize(
    ("leading", "mask_shape"),
    [((6,), None), ((6,), (40, 50)), ((6,), (6, 40, 50)), ((6,), (1, 1, 50)), ((2, 3), None),
     ((2, 3), (1, 40, 50)), ((2, 3), (3, 40, 50)), ((2, 3), (2, 1, 1, 50))],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize("kind", ["bool", "additive", "object"])
def test_xformers_masks(device, kind, leading, mask_shape):
    values = mask_shape and torch.randn(mask_shape).to(device)
    if kind == "bool" and mask_shape:
        values = values > -0.5
    mask = AttentionMask(values) if kind == "object" and mask_shape else values
    (o,) = compare(
        lambda *x: scaled_dot_product_attention(*x, mask),
        lambda *x: plain(*x, values),
        *heads_first(device, torch.float16, leading, 40, 50),
    )
    assert o.is_contiguous()


def test_xformers_repeats_a_mask_along_the_first_axis(device):
    mask = torch.randn(2, 40, 40).to(device)
    inputs = heads_first(device, torch.float16, (6,), 40)
    compare(
        lambda *x: scaled_dot_product_attention(*x, mask),
        lambda *x: plain(*x, mask.repeat(3, 1, 1)),
        *inputs,
    )
    with pytest.raises(ValueError, match="must divide"):
        scaled_dot_product_attention(*inputs, mask.repeat(2, 1, 1))


@pytest.mark.parametrize(("rows", "keys"), [(64, 64), (50, 50), (32, 64)])
def test_xformers_causal_mask_is_anchored_top_left_for_every_head(device, dtype, rows, keys):
    mask = AttentionMask.make_causal(rows, keys, device=device, dtype=dtype)
    compare(
        lambda *x: scaled_dot_product_attention(*x, mask, block_size=32),
        lambda *x: plain(*x, torch.ones(rows, keys, device=device).tril().bool()),
        *heads_first(device, dtype, (2, 3), rows, keys),
        noise=1e-6,
    )


@pytest.mark.parametrize(
    ("rows", "flagged", "result"),
    [(64, True, torch.float32), (50, True, torch.float16), (64, False, torch.float16)],
)
def test_xformers_result_dtype_under_autocast(device, rows, flagged, result):
    x = torch.randn(2, 3, rows, 16).to(device, torch.float16)
    mask = AttentionMask.make_causal(rows, device=device)

    def ours(x):
        x = x.float()
        with torch.autocast(device.type, torch.float16):
            o = scaled_dot_product_attention(x, x, x, mask if flagged else mask.values[0], None, 32)
        assert o.dtype == result and torch.equal(o, o.half().to(result))
        return o.half()

    compare(ours, lambda x: plain(x, x, x, mask.values), x)


def test_xformers_sparse_mask_gives_fp32(device):
    inputs = heads_first(device, torch.float16, (3,), 40)
    mask = (torch.rand(40, 40) < 0.5).to(device)
    with torch.autocast(device.type, torch.float16):
        o = scaled_dot_product_attention(*inputs, mask.to_sparse())
    assert_close([o], [plain(*(x.float() for x in inputs), mask)])


def test_xformers_dropout_follows_its_module(device):
    inputs, dropout = heads_first(device, torch.float16, (3,), 40), nn.Dropout(0.5)
    kept = scaled_dot_product_attention(*inputs, None)
    assert not torch.equal(scaled_dot_product_attention(*inputs, None, dropout), kept)
    assert torch.equal(scaled_dot_product_attention(*inputs, None, dropout.eval()), kept)
    with pytest.raises(NotImplementedError, match="dropout must be"):
        scaled_dot_product_attention(*inputs, None, nn.AlphaDropout())


def test_attention_mask():
    allowed = torch.ones(3, 5).tril().bool()
    causal = AttentionMask.make_causal(3, 5)
    assert causal.is_causal and torch.equal(causal.to_bool(), allowed[None])
    assert (causal.shape, causal.ndim, causal.seq_len, causal.to_seq_len) == ((1, 3, 5), 3, 3, 5)
    for mask in (AttentionMask.from_bool(allowed), AttentionMask.from_multiplicative(allowed * 2)):
        assert not mask.is_causal and torch.equal(mask.values, causal.values)
    crop = causal.make_crop(2)
    assert crop.is_causal and crop.shape == (1, 2, 2)
    assert crop.values.data_ptr() == causal.values.data_ptr()
    half = causal.to(dtype=torch.float16)
    assert half.is_causal and half.dtype == torch.float16 and causal.to(causal.device) is causal
    total = causal + AttentionMask(torch.ones(3, 5))
    assert not total.is_causal and torch.equal(total.values, causal.values + 1)
    with pytest.raises(TypeError, match="floating"):
        AttentionMask(allowed)
    with pytest.raises(ValueError, match="gradient"):
        AttentionMask(torch.zeros(3, 5, requires_grad=True))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("heads", [(), (3,)])
def test_block_sparse_attention(device, heads, causal):
    layout = ((torch.rand(*heads, 4, 4) < 0.4) | torch.eye(4).bool()).long()
    module = BlockSparseAttention(layout, 32, 0.5, 3, causal, name="blocksparse").eval()
    assert module.layout.shape == (3, 4, 4) and not module.state_dict()
    mask = layout.bool().repeat_interleave(32, -1).repeat_interleave(32, -2).to(device)
    inputs = heads_first(device, torch.float16, (2, 3), 128)
    (o,) = compare(
        lambda *x: module(*x, scale=0.5),
        lambda *x: plain(*x, mask.tril() if causal else mask, 0.5),
        *inputs,
    )
    assert not torch.equal(module.train()(*inputs, scale=0.5), o)
    with torch.autocast(device.type, torch.float16):
        assert module(*(x.float() for x in inputs)).dtype == torch.float32
    with pytest.raises(NotImplementedError, match="att_mask"):
        module(*inputs, att_mask=mask)
