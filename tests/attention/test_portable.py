"""Each shape of the portable kernels, within an A100's shared memory and an RTX 3090's."""

import pytest
import torch

from tests.attention.helpers import check, check_dropout, offsets, paged, qkv, random_layout

SPECIALIST = "fused-backward"
BF16 = torch.bfloat16
pytestmark = [
    pytest.mark.parametrize("path", ["sm80"], indirect=True),
    pytest.mark.usefixtures("kib", "one_multiprocessor"),  # so neither keys nor groups are split
    pytest.mark.parametrize(
        ("size", "v_size"), [(64, 64), (96, 96), (128, 128), (192, 128), (256, 256)]
    ),
]


def test_causal_groups(device, uses, launches, kib, size, v_size):
    check(*qkv(device, BF16, 200, 270, size=size, v_size=v_size), causal=True, return_lse=True)
    names = launches()
    assert "fwd_sm80" in names and "generic_sm80" not in names and uses() == 1
    assert names.under_eight_warps(kib) == []


def test_packed_window_with_dropout(device, size, v_size):
    q, k, v = qkv(device, BF16, 150, size=size - 3, v_size=v_size - 8, heads=1)
    check_dropout(q, k, v, window=(70, 5), softcap=3.0, cu_seqlens=offsets([9, 0, 140], device))


@pytest.mark.parametrize("block", [16, 128])
def test_layout_and_mask(device, size, v_size, block):
    layout, mask = random_layout(1, 70, 200, block, 0.7), torch.rand(70, 200, device=device) < 0.8
    check(*qkv(device, BF16, 70, 200, size=size, v_size=v_size, heads=1), layout=layout, mask=mask)


@pytest.mark.parametrize("keys", [150, 151])
def test_bias_with_and_without_aligned_pairs(device, size, v_size, keys):
    bias = torch.randn(2, 40, keys).to(device, BF16)
    check(*qkv(device, BF16, 40, keys, size=size, v_size=v_size), mask=bias)


@pytest.mark.parametrize("queries", [1, 40])
def test_pages(device, size, v_size, queries):
    q, k, v = qkv(device, BF16, queries, 150, size=size, v_size=v_size)
    k, v, options = paged(k, v, [135], 16)
    check(q, k, v, causal=True, **options)


def test_groups_that_outgrow_the_cache_are_split(device, launches, kib, size, v_size):
    """Only the last queries see a key, which keeps this quick."""
    q, k, v = qkv(device, BF16, 3100, 130, size=size, v_size=v_size, heads=4)
    check(q, k, v, causal=True)
    assert ("sum_parts" in launches()) == (size == 256 and kib == 163)
