"""sdd on stored blocks alone, which is on trial. Layouts end inside a region of 256 x 512."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.blocksparse.common import TRANSPOSES, assert_exact, check_matmul, flags_id, operands

TRIAL = "scattered-sdd"
pytestmark = pytest.mark.parametrize("path", ["sm90"], indirect=True)


def scattered(block, heads=1, rows=608, columns=800):
    return torch.rand(heads, rows // block, columns // block) < 0.08


@pytest.mark.parametrize("block", [16, 32])
@pytest.mark.parametrize("flags", TRANSPOSES, ids=flags_id)
def test_operand_orders(device, trial, block, flags):
    assert_exact(scattered(block), block, "sdd", flags, 1, 200, device)
    assert trial() == 1


@pytest.mark.parametrize("block", [16, 32])
def test_full_and_empty_regions(device, trial, block):
    """The full one takes several rounds, and has room for only two stages."""
    pattern = scattered(block, rows=2048, columns=2048)
    pattern[:, : 256 // block] = False
    pattern[:, : 256 // block, : 512 // block] = True
    assert_exact(pattern, block, "sdd", (False, True, False), 1, 136, device)
    assert trial() == 1


@settings(max_examples=8)
@given(
    block=st.sampled_from([16, 32]),
    heads=st.integers(1, 2),
    batch=st.integers(1, 2),
    free=st.integers(1, 700),
    flags=st.sampled_from(TRANSPOSES),
)
def test_any_shapes(device, trial, block, heads, batch, free, flags):
    before = trial()
    torch.manual_seed(free)
    assert_exact(scattered(block, heads), block, "sdd", flags, batch, free, device)
    assert trial() == before + 1


@pytest.mark.parametrize("mode", ["dsd", "dds"])
def test_the_gradient_of_a_packed_operand(device, trial, mode):
    pattern, flags = scattered(32), (False, False, False)
    a, b = operands(pattern, 32, mode, flags, 1, 72, device, torch.bfloat16)
    check_matmul(pattern, 32, mode, flags, a, b)
    assert trial() == 1
