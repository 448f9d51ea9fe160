"""sdd on stored blocks alone. Layouts end inside a region of 256 x 512."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.blocksparse.helpers import TRANSPOSES, assert_exact, check_matmul, flags_id, operands
from thinops._extension import C

SPECIALIST = "scattered-sdd"
BLOCK = 16
pytestmark = pytest.mark.parametrize("path", ["sm90"], indirect=True)


def scattered(heads=1, rows=608, columns=800):
    return torch.rand(heads, rows // BLOCK, columns // BLOCK) < 0.08


@pytest.mark.parametrize("flags", TRANSPOSES, ids=flags_id)
def test_operand_orders(device, uses, flags):
    assert_exact(scattered(), BLOCK, "sdd", flags, 1, 200, device)
    assert uses() == 1


def test_full_and_empty_regions(device, uses):
    """The full one takes several rounds, and has room for only two stages."""
    pattern = scattered(rows=2048, columns=2048)
    pattern[:, : 256 // BLOCK] = False
    pattern[:, : 256 // BLOCK, : 512 // BLOCK] = True
    assert_exact(pattern, BLOCK, "sdd", (False, True, False), 1, 136, device)
    assert uses() == 1


@settings(max_examples=8)
@given(
    heads=st.integers(1, 2),
    batch=st.integers(1, 2),
    free=st.integers(1, 700),
    flags=st.sampled_from(TRANSPOSES),
)
def test_any_shapes(device, uses, heads, batch, free, flags):
    before = uses()
    torch.manual_seed(free)
    assert_exact(scattered(heads), BLOCK, "sdd", flags, batch, free, device)
    assert uses() == before + 1


@pytest.mark.parametrize("mode", ["dsd", "dds"])
def test_the_gradient_of_a_packed_operand(device, uses, mode):
    pattern, flags = scattered(), (False, False, False)
    a, b = operands(pattern, BLOCK, mode, flags, 1, 72, device, torch.bfloat16)
    check_matmul(pattern, BLOCK, mode, flags, a, b)
    assert uses() == 1


@pytest.mark.large
def test_only_large_scattered_layouts_take_it_unasked(device, uses):
    C.force_specialist(SPECIALIST, None)
    C.limit_multiprocessors(32)
    flags = (False, True, False)
    try:
        assert_exact(scattered(), BLOCK, "sdd", flags, 1, 520, device)
        band = torch.ones(1, 128, 128, dtype=torch.bool).tril(5).triu(-5)
        assert_exact(band, BLOCK, "sdd", flags, 1, 520, device)
        assert uses() == 0
        assert_exact(torch.rand(1, 128, 128) < 0.11, BLOCK, "sdd", flags, 1, 520, device)
        assert uses() == 1
    finally:
        C.limit_multiprocessors(0)
