"""Small products in squares of 32, which is on trial. Blocks of 16 can end inside a square."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.accuracy import STRIDINGS, restride
from tests.blocksparse.common import (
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

TRIAL = "small-squares"
pytestmark = pytest.mark.parametrize("path", ["sm90"], indirect=True)  # both paths share it


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("flags", TRANSPOSES, ids=flags_id)
def test_operand_orders(device, trial, mode, flags):
    assert_exact(random_pattern(1, 9, 19), 16, mode, flags, 1, 139, device)
    assert trial() == 1


@settings(max_examples=12)
@given(
    block=st.sampled_from(BLOCKS),
    mode=st.sampled_from(MODES),
    flags=st.sampled_from(TRANSPOSES),
    free=st.integers(40, 512),
)
def test_any_blocks_and_free_axis(device, trial, block, mode, flags, free):
    before = trial()
    pattern = random_pattern(2, 128 // block, 256 // block)
    assert_exact(pattern, block, mode, flags, 2, free, device)
    assert trial() == before + 1


@pytest.mark.parametrize("mode", MODES)
def test_gradients(device, trial, mode):
    pattern, flags = random_pattern(1, 5, 7), (False, False, False)
    check_matmul(
        pattern,
        32,
        mode,
        flags,
        *operands(pattern, 32, mode, flags, 1, 200, device, torch.bfloat16),
    )
    assert trial() == 3


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("striding", STRIDINGS[1:])
def test_strides(device, trial, mode, striding):
    pattern = random_pattern(1, 9, 13)
    op = blocksparse.matmul(pattern, 16, mode)
    inputs = operands(pattern, 16, mode, (False, False, False), 1, 150, device, torch.float16)
    expected = op(*inputs)
    out = restride(torch.zeros_like(expected), striding)
    assert torch.equal(op(*(restride(x, striding) for x in inputs), out=out), expected)
    assert trial() == 2
