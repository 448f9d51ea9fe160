"""Each form of the kernels on its own, with small integers, so that results are exact.

Between them the forms use every swizzle and operand order of wgmma, TMA's loads and
stores, and both kinds of stmatrix. A wrong convention fails exactly the cases that name it.
"""

import pytest
import torch

from tests.blocksparse.helpers import assert_exact, flags_id
from tests.helpers import multiprocessors
from thinops._extension import C

pytestmark = pytest.mark.usefixtures("tiled")

# A block size, and the run that the plan should have.
PLANS = {f"block{b}-run{r}": (b, r) for b, r in [(16, 64), (32, 64), (64, 64), (32, 32), (16, 16)]}


def pattern_for(plan):
    block, run = PLANS[plan]
    pattern = torch.ones(1, 256 // block, 256 // block, dtype=torch.bool)
    if run == block:
        pattern[:, ::2] = pattern[:, :, ::2] = False
    return pattern


@pytest.fixture
def reached(path, launches):
    """Asserts that the products took this path's tiled kernel, and gives all that were launched."""

    def check(mode):
        names = launches()
        hopper = "blocksparse/sdd_sm90" if mode == "sdd" else "blocksparse/dsd_sm90"
        assert path == "cpu" or (hopper if path == "sm90" else "matmul_sm80") in names
        return names

    return check


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("transposed", [False, True])
def test_the_patterns_get_the_plans_that_they_stand_for(plan, transposed):
    block, run = PLANS[plan]
    _, outline = C.plan_product(pattern_for(plan).numpy(), block, transposed)
    assert outline[0] == run


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("mode", ["dsd", "sdd"])
@pytest.mark.parametrize(
    "flags",
    [(False, True, False), (False, False, False), (True, True, False), (True, False, True)],
    ids=flags_id,
)
def test_operand_orders(device, reached, plan, mode, flags):
    assert_exact(pattern_for(plan), PLANS[plan][0], mode, flags, 1, 128, device)
    reached(mode)


@pytest.mark.parametrize("mode", ["dsd", "sdd"])
def test_more_than_32_tiles_for_each_multiprocessor(device, reached, mode):
    pattern = torch.ones(1, 1, 1, dtype=torch.bool)
    assert_exact(pattern, 16, mode, (False, False, False), 35 * multiprocessors(device), 8, device)
    reached(mode)


@pytest.mark.parametrize(("mode", "trans_a"), [("sdd", False), ("sdd", True), ("dds", False)])
def test_operands_that_are_transposed_for_gathering(path, device, reached, mode, trans_a):
    """Scattered blocks of 16, whose lines are read often, with a ragged free axis."""
    # Every other line of the gathered operand is read 16 times or more: by panels, or by tiles.
    pattern = torch.zeros((1, 8, 256) if trans_a else (1, 128, 16), dtype=torch.bool)
    pattern[:, :, ::2] = True
    pattern = pattern if mode == "sdd" else pattern.mT.contiguous()
    assert_exact(pattern, 16, mode, (trans_a, trans_a, False), 1, 517 if trans_a else 261, device)
    assert ("transpose.cu" in reached(mode)) == (path == "sm90")


@pytest.mark.parametrize(
    ("mode", "width"),
    [("dsd", 64 * i) for i in range(1, 5)] + [("sdd", 64 * i) for i in range(1, 7)],
)
@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.parametrize("block", [16, 32, 64])
def test_tile_widths(device, reached, width, mode, trans_b, block):
    """A batch that fills every multiprocessor twice makes one tile of the whole width best."""
    columns = width if mode == "sdd" else 320
    pattern = torch.zeros(1, 128 // block, 2 * columns // block, dtype=torch.bool)
    pattern[:, :, ::2] = True
    free = 320 if mode == "sdd" else width
    assert_exact(
        pattern, block, mode, (False, trans_b, False), 2 * multiprocessors(device), free, device
    )
    reached(mode)


@pytest.mark.parametrize("mode", ["dsd", "sdd"])
def test_one_tile_with_a_long_inner_axis(path, device, launches, mode):
    pattern = torch.ones(1, 1, 70 if mode == "dsd" else 1, dtype=torch.bool)
    free = 40 if mode == "dsd" else 8200
    assert_exact(pattern, 64, mode, (False, False, False), 1, free, device)
    assert path == "cpu" or "matmul_sm80" in launches()
