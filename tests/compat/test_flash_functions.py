"""flash-attn's lse, separate passes, FlashAttention-3's names, padding, rotary and loss."""

import inspect

import pytest
import torch

import thinops
from tests.accuracy import compare
from tests.attention.helpers import assert_close, qkv, results
from tests.compat.test_flash_cache import turned
from tests.helpers import offsets
from thinops.compat.adapters import flash_attn_3, flash_attn_attention, flash_attn_loss
from thinops.compat.adapters import flash_attn_padding as padding
from thinops.compat.adapters import flash_attn_passes as passes
from thinops.compat.adapters import flash_attn_rotary as rotary
from thinops.reference import attention as reference

F16 = torch.float16


def test_every_parameter_has_its_name_under_inspect():
    for adapter in (flash_attn_attention, passes, flash_attn_3):
        for names in adapter.SERVES.values():
            for function in filter(callable, names.values()):
                spec = inspect.getfullargspec(function)
                assert not (spec.varargs or spec.varkw or spec.kwonlyargs), function


def test_the_lse_is_heads_first(device):
    q, k, v = qkv(device, F16, 30, 20, size=16)
    pair = offsets([20, 10], device), offsets([12, 8], device)
    options = {"causal": True, "return_attn_probs": True}
    for adapter in (flash_attn_attention, flash_attn_3):
        o, lse = thinops.attention(q, k, v, causal=True, return_lse=True)
        torch.testing.assert_close(adapter.flash_attn_func(q, k, v, **options)[:2], (o, lse.mT))
        o, lse = thinops.attention(q, k, v, causal=True, return_lse=True, cu_seqlens=pair)
        packed = adapter.flash_attn_varlen_func(q[0], k[0], v[0], *pair, 20, 12, **options)
        torch.testing.assert_close(packed[:2], (o[0], lse[0].T))
        assert packed[1].is_contiguous() and len(packed) == (2 if adapter is flash_attn_3 else 3)


@pytest.mark.parametrize("size", [64, 128, 256])
def test_the_backward_of_each_shard_of_keys_uses_the_whole_rows(device, size):
    q, k, v = qkv(device, F16, 70, 140, size=size, heads=4, kv_heads=2, batch=2)
    dout, options = torch.randn_like(q), (0.0, 0.1, False, -1, -1, 4.0, None)
    o, lse, _, _ = passes._flash_attn_forward(q, k, v, *options, False)
    dq, dk, dv = (torch.full_like(x, torch.nan) for x in (q.expand(2, *q.shape), k, v))
    for part, keys in zip(dq, (slice(0, 50), slice(50, 140)), strict=True):
        shard = k[:, keys], v[:, keys], o, lse, part, dk[:, keys], dv[:, keys]
        delta = passes._flash_attn_backward(dout, q, *shard, *options, False)
    assert_close((o, dq.sum(0), dk, dv), results(q, k, v, dout, scale=0.1, softcap=4.0))
    torch.testing.assert_close(delta, (dout.float() * o).sum(3).mT)


def test_packed_passes_with_dropout_and_empty_rows(device):
    q, k, v = (x[0] for x in qkv(device, F16, 70, 60, size=32))
    pair, dout = (offsets([50, 20], device), offsets([20, 40], device)), torch.randn_like(q)
    options = *pair, 50, 40, 0.3, None, True, 15, -1, 0.0, None
    torch.manual_seed(1)
    o, lse, _, rng_state = passes._flash_attn_varlen_forward(q, k, v, *options)
    gradients = [torch.empty_like(x) for x in (q, k, v)]
    arguments = dout, q, k, v, o, lse.nan_to_num(neginf=torch.inf), *gradients, *options, True
    passes._flash_attn_varlen_backward(*arguments, rng_state)
    torch.manual_seed(1)
    ours = {"cu_seqlens": pair, "dropout_p": 0.3, "window": (15, 0)}
    assert_close(
        [x[None] for x in (o, *gradients)], results(*(x[None] for x in (q, k, v, dout)), **ours)
    )
    with pytest.raises(ValueError, match="needs the rng_state"):
        passes._flash_attn_varlen_backward(*arguments)


def test_flash_attention_3(device):
    def expected(x):
        return reference.attention(*x.split([4, 2, 2], 2), scale=0.2, window=(9, 0), softcap=2.0)

    def ours(x):
        options = {"window_size": (9, -1), "softcap": 2.0, "num_heads_q": 4}
        return flash_attn_3.flash_attn_qkvpacked_func(x, 0.2, True, **options)

    compare(ours, expected, torch.randn(2, 30, 8, 16).to(device, F16))
    q, k, v = qkv(device, F16, 5, 20, size=16)
    halves = zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
    parts = zip(*(thinops.attention(q, *kv, return_lse=True) for kv in halves), strict=True)
    o, _ = flash_attn_3.flash_attn_combine(*map(torch.stack, parts))
    assert_close([o], [thinops.attention(q, k, v)])
    with pytest.raises(NotImplementedError, match="k_descale"):
        flash_attn_3.flash_attn_func(q, k, v, k_descale=q)


def test_padding_round_trip():
    x = torch.randn(2, 4, 3, requires_grad=True)
    mask, unused = torch.tensor([[0, 1, 1, 0], [1, 1, 1, 0]]), torch.tensor([[0, 0, 0, 1], [0] * 4])
    tokens, indices, cu_seqlens, longest, used = padding.unpad_input(x, mask)
    assert (indices.tolist(), cu_seqlens.tolist(), longest) == ([1, 2, 4, 5, 6], [0, 2, 5], 3)
    assert cu_seqlens.dtype == used.dtype == torch.int32
    padded = padding.pad_input(tokens, indices, 2, 4)
    assert torch.equal(padded, x * mask[..., None])
    assert torch.equal(torch.autograd.grad(padded, x, x)[0], padded)
    _, _, cu_seqlens, _, used = padding.unpad_input(x, mask, unused)
    assert (cu_seqlens.tolist(), used.tolist()) == ([0, 3, 6], [2, 3])
    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    _, indices, cu_seqlens, longest = padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), cu_seqlens.tolist(), longest) == (
        [0, 1, 2, 4, 5, 6, 7],
        [0, 1, 3, 7],
        4,
    )


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_functions(interleaved):
    x, angles, starts = (
        torch.randn(2, 5, 3, 12),
        torch.rand(9, 4).double() * 6,
        torch.tensor([4, 1]),
    )
    tables = angles.cos().float(), angles.sin().float()
    expected = torch.stack(
        [turned(x[b], torch.arange(5) + starts[b], angles, interleaved) for b in range(2)]
    )
    leaf, copy = x.clone().requires_grad_(), x.clone()
    y = rotary.apply_rotary_emb(leaf, *tables, interleaved, True, starts)
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(torch.autograd.grad(y, leaf, expected)[0], x)  # it turns back
    assert rotary.apply_rotary_emb(copy, *tables, interleaved, True, starts) is copy
    torch.testing.assert_close(copy, expected)
    packed = expected.flatten(0, 1), *tables, starts, offsets([5, 5], "cpu"), 5, interleaved
    torch.testing.assert_close(rotary.apply_rotary(*packed, conjugate=True), x.flatten(0, 1))
    with pytest.raises(ValueError, match="cos must cover 10 positions, got 9"):
        rotary.apply_rotary_emb(x, *tables, seqlen_offsets=5)


@pytest.mark.parametrize("scale_base", [None, 16])
@pytest.mark.parametrize("with_gradients", [False, True])
def test_rotary_embedding(scale_base, with_gradients):
    layer, qkv = rotary.RotaryEmbedding(8, 100.0, scale_base=scale_base), torch.randn(1, 5, 3, 2, 8)
    positions, fractions = torch.arange(3, 8), torch.arange(4) / 4
    angles = torch.arange(8.0).double()[:, None] / 100**fractions
    decay = ((fractions + 0.4) / 1.4).repeat(2) ** ((positions - 4) / (scale_base or torch.inf))[
        :, None, None
    ]
    q, k = (turned(qkv[0, :, i], positions, angles, False) for i in range(2))
    expected = torch.stack([q * decay, k / decay, qkv[0, :, 2]], 1)[None]

    def fresh():
        return qkv.clone().requires_grad_(with_gradients)

    with torch.inference_mode():
        layer(qkv.clone(), seqlen_offset=3)
    torch.testing.assert_close(layer(fresh(), seqlen_offset=3), expected)
    by_heads = layer(fresh().flatten(2, 3), seqlen_offset=torch.tensor([3]), num_heads_q=2)
    torch.testing.assert_close(by_heads, expected.flatten(2, 3))
    apart = layer(fresh()[:, :, 0], fresh()[:, :, 1:], 3)
    torch.testing.assert_close(apart, (expected[:, :, 0], expected[:, :, 1:]))
    assert not layer.state_dict()


def test_cross_entropy(device):
    logits, target = torch.randn(4, 30).to(device), torch.tensor([3, -1, 29, 0], device=device)
    rows = torch.nn.functional.cross_entropy(
        2 * logits, target, ignore_index=-1, reduction="none", label_smoothing=0.1
    )
    z = 0.01 * (2 * logits).logsumexp(1).square() * (target >= 0)
    losses = flash_attn_loss.cross_entropy_loss(logits, target, None, 0.1, 2.0, 0.01, -1)
    torch.testing.assert_close(losses, (rows + z, z))
    criterion = flash_attn_loss.CrossEntropyLoss(-1, "mean", 0.1, 2.0, 0.01, return_z_loss=True)
    torch.testing.assert_close(criterion(logits, target), ((rows + z).sum() / 3, z.sum() / 3))
