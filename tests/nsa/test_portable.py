"""Each shape of the portable kernels, within an A100's shared memory and an RTX 3090's."""

import pytest
import torch

from tests.helpers import offsets, qkv
from tests.nsa.helpers import any_indices, check_select, noise, same_indices, with_gradients
from tests.nsa.test_indexed import check_loss, problem
from thinops import nsa

BF16, FP32 = torch.bfloat16, torch.float32
pytestmark = [
    pytest.mark.parametrize("path", ["sm80"], indirect=True),
    pytest.mark.usefixtures("kib"),
]
head_sizes = pytest.mark.parametrize(
    ("size", "v_size"), [(64, 64), (128, 128), (192, 128), (256, 256)]
)


@head_sizes
@pytest.mark.parametrize("block_size", [64, 128])
def test_unions_and_stragglers(device, launches, kib, size, v_size, block_size):
    """Neighbouring warpgroups agree on different blocks, and some of their tokens on neither."""
    q, k, v = qkv(device, BF16, 26, 5000, heads=7, size=size, v_size=v_size)
    indices = any_indices(q, k, 2, block_size)
    indices[:, :8, :, 0], indices[:, 8:17, :, 0] = 3, 5
    check_select(q, k, v, indices, block_size=block_size)
    names = launches()
    assert names.under_eight_warps(kib) == []
    tiles = 128 * size + block_size * (size + v_size)  # of q, k and v
    assert ("select_partials_kernel" in names) == (2 * tiles < 1024 * kib)


@head_sizes
def test_a_long_list_of_stragglers(device, launches, size, v_size):
    """One token in four chooses, so every warp gathers rows more than once."""
    q, k, v = qkv(device, BF16, 75, 3000, heads=16, size=size, v_size=v_size)
    indices = same_indices(q, k, [2]).clone()
    indices[:, torch.arange(75) % 4 > 0] = -1
    check_select(q, k, v, indices)


@head_sizes
def test_fp32(device, launches, kib, size, v_size):
    q, k, v = qkv(device, FP32, 21, 200, heads=5, size=size, v_size=v_size)
    check_select(q, k, v, any_indices(q, k, 2, 64), noise(FP32))
    few = launches().under_eight_warps(kib)
    assert few == [] or (kib == 99 and size > 64)
    assert "select_union" not in "".join(few) or size > 128


@head_sizes
@pytest.mark.parametrize(("group", "block_size"), [(1, 16), (70, 32)])
def test_packed_with_small_blocks(device, size, v_size, group, block_size):
    lengths = [80, 0, 1, 30] if group == 1 else [2, 0, 3]
    q, k, v = qkv(device, BF16, sum(lengths), heads=group, size=size - 3, v_size=v_size - 8)
    options = {"block_size": block_size, "cu_seqlens": offsets(lengths, device)}
    check_select(q, k, v, any_indices(q, k, 3, block_size) % 2, noise(BF16), **options)


@head_sizes
def test_items_take_turns_in_deterministic_mode(device, deterministic, size, v_size):
    q, k, v = qkv(device, BF16, 37, 100, heads=16, size=size, v_size=v_size)
    indices = same_indices(q, k, [0])
    check_select(q, k, v, indices)
    results = [with_gradients(lambda *xs: nsa.select(*xs, indices), q, k, v) for _ in range(2)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("dense", [False, True], ids=["sparse", "dense"])
@pytest.mark.parametrize(
    ("dtype", "size", "index_size"), [(BF16, 128, 128), (BF16, 256, 256), (FP32, 128, 72)], ids=str
)
def test_the_indexer_s_loss(
    device, launches, one_multiprocessor, kib, dense, dtype, size, index_size
):
    """Some items leave the second warpgroup no tokens, and some give the first two steps."""
    inputs = problem(device, dtype, 200, heads=1, size=size, index_size=index_size)
    check_loss(inputs, block_counts=2, block_size=64, dense=dense)
    few = launches().under_eight_warps(kib)
    assert [name for name in few if "index_loss" in name] == [] or (size > 128 and kib == 99)
