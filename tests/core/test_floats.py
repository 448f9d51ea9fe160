"""The CPU's conversions and exponential."""

import numpy as np
import pytest
import torch

HALVES = pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])


def every_value(half):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(half).view(256, 256)


def assert_same_bits(actual, expected):
    assert torch.equal(actual.isnan(), expected.isnan())
    actual, expected = (x[~x.isnan()].view(torch.int16) for x in (actual, expected))
    assert torch.equal(actual, expected)


@HALVES
@pytest.mark.parametrize("transposed", [False, True])
def test_widening_every_value(map_into, half, transposed):
    x = every_value(half).T if transposed else every_value(half)
    assert_same_bits(map_into(x, torch.empty(x.shape)), x.float())


@HALVES
def test_narrowing_at_and_beside_every_tie(map_into, half):
    values = every_value(half).flatten().double()
    ties = ((values[:-1] + values[1:]) / 2).float().view(torch.int32)
    overflow = torch.tensor([65520.0, -65520.0, 3.3961775e38]).view(torch.int32)
    anything = torch.randint(-(2**31), 2**31, (2**16,), dtype=torch.int32)
    bits = torch.cat([values.float().view(torch.int32), ties, overflow, anything])
    x = torch.stack([bits - 1, bits, bits + 1]).view(torch.float32)
    assert_same_bits(map_into(x, torch.empty(x.shape, dtype=half)), x.to(half))


def test_exp_is_within_two_ulp(map_into):
    x = torch.stack([torch.linspace(-86.5, 88.72, 2**19), torch.randn(2**19)])
    y = map_into(x, torch.empty_like(x), exponentiate=True).numpy()
    exact = np.exp(x.double().numpy())
    assert (np.abs(y - exact) / np.spacing(exact.astype(np.float32))).max() <= 2


def test_exp_at_the_ends(map_into):
    inf, nan = float("inf"), float("nan")
    x = torch.tensor([[-inf, -3e38, -87, 0, 88.725, 89, 3e38, inf, nan]])
    expected = torch.tensor([[0, 0, 0, 1, inf, inf, inf, inf, nan]])
    y = map_into(x, torch.empty_like(x), exponentiate=True)
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)
