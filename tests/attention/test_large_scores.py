"""Finite scores give finite, right results at any magnitude."""

import pytest
import torch

import thinops
from tests.attention.helpers import check, qkv, results
from thinops.reference import attention as reference


@pytest.mark.parametrize("size", [64, 128, 264])
def test_a_lone_huge_token_is_its_own_value(device, size):
    x = torch.full((1, 1, 1, size), 133120, dtype=torch.bfloat16, device=device)
    dout = torch.ones_like(x)
    o, dq, dk, dv = results(x, x, x, dout)
    assert torch.equal(o, x) and torch.equal(dv, dout)
    assert dq.isfinite().all() and dk.isfinite().all()


@pytest.mark.parametrize("magnitude", [64, -64, 4096])
def test_tied_scores_share_their_row(device, dtype, magnitude):
    """Beside the largest of these, fp32's lse has no room for the log of the row's length."""
    _, k, v = qkv(device, dtype, 150, heads=1)
    q, k = torch.full_like(k, magnitude), torch.full_like(k, abs(magnitude))
    dout = torch.randn_like(v)
    o, _, _, dv = results(q, k, v, dout, causal=True)
    zeros = torch.zeros_like(q).double()
    expected = results(zeros, zeros, v.double(), dout.double(), reference.attention, causal=True)
    limit = 16 * torch.finfo(dtype).eps if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
    for actual, exact in ((o, expected[0]), (dv, expected[3])):
        assert (actual - exact).abs().max() <= limit * exact.abs().max()


def test_saturated_rows_in_fp32(device):
    q, k, v = qkv(device, torch.float32, 64, heads=1)
    dout = torch.randn_like(v)
    inputs = 300 * q, 300 * k, v, dout
    o, _, _, dv = results(*inputs, causal=True)
    exact = results(*(x.double() for x in inputs), reference.attention, causal=True)
    assert (o - exact[0]).abs().max() < 0.005 and (dv - exact[3]).abs().max() < 0.005


def test_ordinary_rows_beside_large_ones(device):
    q, k, v = qkv(device, torch.bfloat16, 140)
    q[:, ::7] *= 512
    check(q, k, v, causal=True, return_lse=True, noise=1e-3)


def test_every_branch_of_nsa(device):
    _, k, v = qkv(device, torch.bfloat16, 70, heads=1)
    gates = torch.ones(3, 1, 70, 1, dtype=v.dtype, device=device)

    def nsa(q, k, v):
        return thinops.parallel_nsa(q, k, v, *gates, block_size=16, window_size=20)

    huge, zeros = torch.full_like(k, 4096), torch.zeros_like(k)
    (o, *_, dv), (even_o, *_, even_dv) = (results(x, x, v, function=nsa) for x in (huge, zeros))
    torch.testing.assert_close((o, dv), (even_o, even_dv), rtol=0, atol=0.05)
