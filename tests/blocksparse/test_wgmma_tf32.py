"""Products in TF32 on Hopper."""

import pytest
import torch

from tests.accuracy import STRIDINGS, restride
from tests.blocksparse.helpers import (
    MODES,
    TRANSPOSES,
    assert_exact,
    flags_id,
    operands,
    random_pattern,
)
from thinops import blocksparse
from thinops.reference import blocksparse as reference

SPECIALIST = "wgmma-tf32"
PLAIN = (False, False, False)
pytestmark = pytest.mark.parametrize("path", ["sm90"], indirect=True)


@pytest.fixture(autouse=True)
def _tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("flags", TRANSPOSES, ids=flags_id)
@pytest.mark.parametrize("block", [16, 64])
def test_operand_orders(device, uses, mode, flags, block):
    pattern = random_pattern(2, 144 // block, 336 // block)
    assert_exact(pattern, block, mode, flags, 1, 267, device, torch.float)
    assert uses() == 1


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("free", [1, 6, 64])
@pytest.mark.parametrize("block", [32, 128])
def test_short_free_axes(device, uses, mode, free, block):
    assert_exact(random_pattern(1, 3, 3), block, mode, PLAIN, 2, free, device, torch.float)
    assert uses() == 1


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("striding", STRIDINGS)
def test_both_operands_are_rounded_to_nearest(device, uses, mode, striding):
    """Cutting off the last bits of positive operands would leave an error of 3e-4 or more."""
    pattern = random_pattern(1, 4, 9)
    a, b = (x.abs() for x in operands(pattern, 32, mode, PLAIN, 1, 100, device, torch.float))
    exact = reference.matmul(a.double(), b.double(), pattern, 32, mode)
    result = blocksparse.matmul(pattern, 32, mode)(restride(a, striding), restride(b, striding))
    assert 1e-5 < (result - exact).norm() / exact.norm() < 1e-4
    assert uses() == 1


def test_it_needs_the_switch(device, uses):
    torch.set_float32_matmul_precision("highest")
    assert_exact(random_pattern(1, 3, 3), 32, "dsd", PLAIN, 1, 40, device, torch.float)
    assert uses() == 0


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("width", [128, 192, 256])
def test_each_width(device, uses, launches, one_multiprocessor, mode, width):
    pattern = torch.ones(1, 2, width // 64 if mode == "sdd" else 2, dtype=torch.bool)
    assert_exact(pattern, 64, mode, PLAIN, 1, width - 5, device, torch.float)
    assert any("tf32_kernel" in name and f", {width}," in name for name in launches())
