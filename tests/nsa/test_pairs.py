"""Selection's dq, where two blocks of threads share their loads of the keys."""

import pytest
import torch

from tests.helpers import offsets, qkv
from tests.nsa.helpers import any_indices, check_select, noise

SPECIALIST = "paired-selection"
pytestmark = pytest.mark.parametrize("path", ["sm90"], indirect=True)


@pytest.mark.parametrize(
    ("group", "size", "block_size", "rows"), [(16, 128, 64, 50), (24, 192, 128, 9), (9, 40, 16, 31)]
)
def test_shapes(device, uses, group, size, block_size, rows):
    q, k, v = qkv(device, torch.bfloat16, rows, 20 * block_size, heads=group, size=size, v_size=8)
    check_select(q, k, v, any_indices(q, k, 3, block_size), block_size=block_size)
    assert uses() == 1


def test_one_block_of_the_pair_wants_nothing(device, uses):
    q, k, v = qkv(device, torch.float16, 70, 700, heads=16, size=16)
    indices = any_indices(q, k[:, :400], 4, 64)
    indices[:, :15] = indices[:, 45:60] = -1
    pair = (offsets([33, 37], device), offsets([400, 300], device))
    check_select(q, k, v, indices, noise(q.dtype), cu_seqlens=pair)
    assert uses() == 1
