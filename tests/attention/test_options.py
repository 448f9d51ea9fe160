"""Windows, scales, caps, ALiBi, the log-sum-exp, and which gradients are made."""

from itertools import product

import pytest
import torch

import thinops
from tests.accuracy import compare, restride
from tests.attention.helpers import HEAD_SIZES, assert_close, check, qkv, results
from thinops.reference import attention as reference

WINDOWS = [(0, 0), (1, 0), (63, 0), (128, 0), (40, 70), (None, 17), (150, None), (0, None)]


@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize(("tq", "tk"), [(390, 390), (140, 330), (330, 140)])
def test_window(device, tq, tk, window):
    check(*qkv(device, torch.float16, tq, tk, heads=1), window=window, return_lse=True)


@pytest.mark.parametrize("size", [32, 96, 128, 160, 192, 256, 264])
def test_causal_window_at_each_head_size(device, size):
    check(*qkv(device, torch.bfloat16, 333, size=size, heads=1), causal=True, window=(90, 50))


def test_window_in_fp32(device):
    check(*qkv(device, torch.float32, 200, 170, size=24), window=(70, 9), return_lse=True)


def test_window_wider_than_any_sequence(device):
    inputs = qkv(device, torch.float16, 70, 90)
    assert_close(results(*inputs, window=(2**40, 2**31)), results(*inputs))


@pytest.mark.parametrize("scale", [0.02, 1.0, 0.0, -0.2])
def test_scale(device, dtype, scale):
    check(*qkv(device, dtype, 140, size=32), scale=scale, causal=True, return_lse=True)


@pytest.mark.parametrize("size", HEAD_SIZES)
def test_logits_that_grow_along_the_row(device, size):
    q, k, v = qkv(device, torch.float16, 70, 400, size=size, heads=1)
    q[..., 0], k[0, :, 0, 0] = 8, torch.linspace(-20, 20, 400)
    check(q, k, v, scale=0.125, return_lse=True)


@pytest.mark.parametrize("sign", [1, -1])
def test_logits_past_the_range_of_exp(device, dtype, sign):
    q, k, v = qkv(device, dtype, 70, 150, heads=1)
    q[..., 0], k[..., 0] = 32, 32 * sign
    check(q, k, v, causal=True, return_lse=True)


@pytest.mark.parametrize("size", HEAD_SIZES)
@pytest.mark.parametrize("softcap", [0.7, 50.0])
def test_softcap(device, dtype, softcap, size):
    inputs = qkv(device, dtype, 140, size=size, heads=1)
    check(*inputs, softcap=softcap, causal=True, return_lse=True)


@pytest.mark.parametrize("shape", [(4,), (2, 4)])
@pytest.mark.parametrize("causal", [False, True])
def test_alibi(device, dtype, causal, shape):
    inputs = qkv(device, dtype, 70, 150, size=32, heads=4, kv_heads=2, batch=2)
    slopes = restride(torch.rand(shape, device=device) * 0.3, "stepped")
    check(*inputs, alibi_slopes=slopes, causal=causal, return_lse=True)


@pytest.mark.parametrize("size", HEAD_SIZES)
def test_cap_comes_before_alibi_and_the_mask(device, size):
    inputs = qkv(device, torch.float16, 140, 100, size=size)
    slopes = torch.tensor([0.25, 0.01], device=device)
    mask = torch.randn(140, 100, device=device) * 2
    check(*inputs, softcap=1.5, alibi_slopes=slopes, learned_mask=mask, window=(80, 20))


@pytest.mark.parametrize("size", HEAD_SIZES)
def test_gradient_through_lse_alone(device, size):
    def lse_of(function):
        return lambda *inputs: function(*inputs, causal=True, return_lse=True)[1]

    inputs = qkv(device, torch.bfloat16, 140, size=size)
    (lse,) = compare(lse_of(thinops.attention), lse_of(reference.attention), *inputs)
    assert lse.dtype == torch.float32


@pytest.mark.parametrize("size", HEAD_SIZES)
def test_gradient_sent_into_an_empty_rows_lse_is_dropped(device, size):
    leaves = [x.requires_grad_() for x in qkv(device, torch.float16, 150, 70, size=size)]
    o, lse = thinops.attention(*leaves, causal=True, return_lse=True)
    assert lse[:, :80].isneginf().all() and not o[:, :80].any()
    dout, dlse = torch.randn_like(o), torch.randn_like(lse)
    expected = torch.autograd.grad((o, lse), leaves, (dout, dlse), retain_graph=True)
    dlse[:, :80] = torch.nan  # what logaddexp sends back when both of its inputs are -inf
    assert_close(torch.autograd.grad((o, lse), leaves, (dout, restride(dlse, "stepped"))), expected)
    assert not expected[0][:, :80].any()


@pytest.mark.parametrize("size", HEAD_SIZES)
@pytest.mark.parametrize("with_mask", [False, True])
def test_each_subset_of_gradients(device, deterministic, with_mask, size):
    inputs = qkv(device, torch.bfloat16, 70, 135, size=size)
    inputs += [torch.randn(70, 135).to(device, torch.bfloat16)] * with_mask
    dout = torch.randn_like(inputs[0])

    def gradients(wanted):
        leaves = [x.detach().requires_grad_(w) for x, w in zip(inputs, wanted, strict=True)]
        mask = leaves[3] if with_mask else None
        thinops.attention(*leaves[:3], mask=mask, causal=True).backward(dout)
        return [x.grad for x in leaves if x.requires_grad]

    every = gradients([True] * len(inputs))
    for wanted in product([False, True], repeat=len(inputs)):
        if any(wanted):
            assert_close(gradients(wanted), [g for g, w in zip(every, wanted, strict=True) if w])


@pytest.mark.parametrize("size", [32, *HEAD_SIZES])
def test_results_repeat_bit_for_bit(device, deterministic, size):
    length, runs = (1500, 5) if device.type == "cuda" else (200, 1)
    inputs = qkv(device, torch.bfloat16, length, size=size)
    first = results(*inputs, causal=True)
    for _ in range(runs):
        torch.testing.assert_close(results(*inputs, causal=True), first, rtol=0, atol=0)


def test_cpu_results_do_not_depend_on_the_thread_count():
    inputs, before = qkv("cpu", torch.float32, 300, heads=4), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = results(*inputs, causal=True)
        torch.set_num_threads(3)
        torch.testing.assert_close(results(*inputs, causal=True), alone, rtol=0, atol=0)
    finally:
        torch.set_num_threads(before)


def test_inputs_are_left_as_they_were(device):
    inputs = qkv(device, torch.float16, 70)
    inputs.append(torch.randn_like(inputs[0]))
    copies = [x.clone() for x in inputs]
    results(*inputs, causal=True)
    torch.testing.assert_close(inputs, copies, rtol=0, atol=0)


@pytest.mark.parametrize("softcap", [1e3, 1e6, 1e9])
def test_a_cap_far_above_the_scores(device, softcap):
    check(*qkv(device, torch.bfloat16, 128, size=16, heads=1), softcap=softcap)
