"""Small products in tiles of 64 x 32. Layouts of small blocks can end inside a tile."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.accuracy import STRIDINGS, restride
from tests.blocksparse.helpers import (
    BLOCKS,
    MODES,
    TRANSPOSES,
    assert_exact,
    check_matmul,
    flags_id,
    operands,
    random_pattern,
)
from thinops import blocksparse

SPECIALIST = "small-tiles"
pytestmark = pytest.mark.parametrize("path", ["sm90"], indirect=True)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("flags", TRANSPOSES, ids=flags_id)
@pytest.mark.parametrize("block", [16, 32, 128])
def test_operand_orders(device, uses, mode, flags, block):
    assert_exact(random_pattern(1, 144 // block, 304 // block), block, mode, flags, 1, 139, device)
    assert uses() == 1


@settings(max_examples=12)
@given(
    block=st.sampled_from(BLOCKS),
    mode=st.sampled_from(MODES),
    flags=st.sampled_from(TRANSPOSES),
    free=st.integers(1, 512),
)
def test_any_blocks_and_free_axis(device, uses, block, mode, flags, free):
    before = uses()
    pattern = random_pattern(2, 128 // block, 256 // block)
    assert_exact(pattern, block, mode, flags, 2, free, device)
    assert uses() == before + 1


@pytest.mark.parametrize("mode", MODES)
def test_gradients(device, uses, mode):
    pattern, flags = random_pattern(1, 5, 7), (False, False, False)
    check_matmul(
        pattern,
        32,
        mode,
        flags,
        *operands(pattern, 32, mode, flags, 1, 200, device, torch.bfloat16),
    )
    assert uses() == 3


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("striding", STRIDINGS[1:])
def test_strides(device, uses, mode, striding):
    pattern = random_pattern(1, 9, 13)
    op = blocksparse.matmul(pattern, 16, mode)
    inputs = operands(pattern, 16, mode, (False, False, False), 1, 150, device, torch.float16)
    expected = op(*inputs)
    out = restride(torch.zeros_like(expected), striding)
    assert torch.equal(op(*(restride(x, striding) for x in inputs), out=out), expected)
    assert uses() == 2


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("block", BLOCKS[:3])
@pytest.mark.parametrize("depth", [576, 1024])
def test_two_warpgroups_share_a_deep_axis(device, uses, mode, block, depth):
    pattern = random_pattern(2, 64 // block, (128 if mode == "sdd" else depth) // block)
    pattern = pattern.mT.contiguous() if mode == "dds" else pattern
    free = depth - 3 if mode == "sdd" else 40
    assert_exact(pattern, block, mode, (False, False, False), 1, free, device)
    assert uses() == 1
