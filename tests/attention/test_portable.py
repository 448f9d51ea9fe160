"""Each shape of the portable kernels, within an A100's shared memory and an RTX 3090's."""

import pytest
import torch

from tests import emulator
from tests.attention.helpers import check, check_dropout, offsets, paged, qkv, random_layout
from thinops._extension import C

SPECIALIST = "fused-backward"
BF16 = torch.bfloat16
pytestmark = [
    pytest.mark.parametrize("path", ["sm80"], indirect=True),
    pytest.mark.parametrize(
        ("size", "v_size"), [(64, 64), (96, 96), (128, 128), (192, 128), (256, 256)]
    ),
]


@pytest.fixture(params=[163, 99], autouse=True)
def kib(request, path):
    if request.config.getoption("--emulate"):
        emulator.use_gpu("A100" if request.param == 163 else "RTX 3090")
    elif torch.cuda.get_device_properties(0).shared_memory_per_block_optin < request.param * 1024:
        pytest.skip("the GPU has less shared memory")
    C.limit_shared_memory(request.param * 1024)
    C.limit_multiprocessors(1)  # so that neither keys nor groups are split
    yield request.param
    C.limit_shared_memory(0)
    C.limit_multiprocessors(0)


def test_causal_groups(device, uses, launches, kib, size, v_size):
    check(*qkv(device, BF16, 200, 270, size=size, v_size=v_size), causal=True, return_lse=True)
    names, fits = launches(), size < 256 or kib == 163
    assert "fwd_sm80" in names and ("generic_sm80" not in names) == fits and uses() == fits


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
