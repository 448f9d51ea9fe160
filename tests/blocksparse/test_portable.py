"""The portable kernel's tile shapes and its split of the inner axis, with exact results."""

import re

import pytest
import torch

from tests.accuracy import STRIDINGS, restride
from tests.blocksparse.helpers import (
    BLOCKS,
    MODES,
    assert_exact,
    flags_id,
    operands,
    random_pattern,
)
from tests.helpers import multiprocessors
from thinops import blocksparse
from thinops._extension import C

PLAIN = (False, False, False)
ORDERS = [(False, True, False), PLAIN, (True, True, False), (True, False, True)]
pytestmark = [
    pytest.mark.parametrize("path", ["sm80"], indirect=True),
    pytest.mark.usefixtures("tiled"),
]


@pytest.fixture(params=["half", "tf32", "fp32"])
def arithmetic(request):
    """The operands' dtype, with torch's switch for TF32 set to match."""
    torch.set_float32_matmul_precision("high" if request.param == "tf32" else "highest")
    yield torch.half if request.param == "half" else torch.float
    torch.set_float32_matmul_precision("highest")


def widths(names):
    found = (re.search(r"Shape<[^,]*, [^,]*, (\d+)", name) for name in names)
    return [int(match[1]) for match in found if match]


@pytest.mark.usefixtures("one_multiprocessor")
@pytest.mark.parametrize("mode", ["dsd", "sdd"])
@pytest.mark.parametrize("flags", ORDERS, ids=flags_id)
@pytest.mark.parametrize("block", [16, 32, 128])
@pytest.mark.parametrize("wide", [False, True])
def test_tile_shapes(device, launches, arithmetic, mode, flags, block, wide):
    """Steps with and without gaps, and a free axis that ends within a vector."""
    heads, side = (2, 256 // block) if wide or mode == "dsd" else (2, max(64 // block, 1))
    pattern = torch.ones(heads, side, side, dtype=torch.bool)
    if side >= 8:
        pattern[0, : side // 2, 1] = pattern[1, 2, 3] = False
    free = 251 if wide or mode == "sdd" else 27
    assert_exact(pattern, block, mode, flags, 1, free, device, arithmetic)
    (width,) = widths(launches())
    assert (width >= 128) == wide or (mode, block) == ("sdd", 128)


@pytest.mark.parametrize("kilobytes", [99, 0])
def test_two_and_three_stages(device, one_multiprocessor, kilobytes):
    C.limit_shared_memory(kilobytes * 1024)
    try:
        for free in (64, 256):
            assert_exact(random_pattern(1, 8, 30), 32, "dsd", PLAIN, 1, free, device)
    finally:
        C.limit_shared_memory(0)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("block", BLOCKS[:3])
def test_few_tiles_split_the_inner_axis(device, launches, arithmetic, mode, block):
    """The second head's steps end before some parts begin."""
    pattern = torch.ones(2, 1, 1 if mode == "sdd" else 1280 // block, dtype=torch.bool)
    pattern[1, :, 3:] = False
    pattern = pattern.mT.contiguous() if mode == "dds" else pattern
    assert_exact(pattern, block, mode, PLAIN, 1, 1304 if mode == "sdd" else 24, device, arithmetic)
    assert "copy.cu" in launches()[-1]


@pytest.mark.parametrize("striding", STRIDINGS[1:])
@pytest.mark.parametrize("split", [False, True])
def test_a_strided_result(device, dtype, striding, split):
    pattern = torch.ones(1, 1, 16, dtype=torch.bool)
    op = blocksparse.matmul(pattern, 64, "dsd")
    inputs = operands(
        pattern, 64, "dsd", PLAIN, 1 if split else 2 * multiprocessors(device), 40, device, dtype
    )
    expected = op(*inputs)
    assert torch.equal(op(*inputs, out=restride(torch.zeros_like(expected), striding)), expected)


@pytest.mark.parametrize("trans_a", [False, True])
def test_what_follows_an_aligned_row_does_not_count(device, dtype, trans_a):
    wide = torch.full((1, 1, 48, 48), torch.nan, device=device, dtype=dtype)
    a = wide[..., :21, :32] if trans_a else wide[..., :32, :21]
    a.fill_(1)
    op = blocksparse.matmul(torch.ones(1, 2, 2), 16, "sdd", None, trans_a, not trans_a)
    assert (op(a, a) == 21).all()
