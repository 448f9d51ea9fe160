"""Selection's forward over the union of neighbouring tokens' blocks."""

from functools import partial

import pytest
import torch

from tests.helpers import offsets, qkv
from tests.nsa.helpers import any_indices, same_indices
from thinops import nsa
from thinops._extension import C
from thinops.reference import nsa as reference

SPECIALIST = "union-selection"
BF16 = torch.bfloat16
pytestmark = [
    pytest.mark.parametrize("path", ["sm80", "sm90"], indirect=True),
    pytest.mark.usefixtures("uses"),
]


def check_forward(q, k, v, indices, **options):
    """The backward does not depend on the forward's kernel, apart from the lse."""
    ours, theirs = (partial(m.select, return_lse=True, **options) for m in (nsa, reference))
    with torch.no_grad():
        actual, exact = ours(q, k, v, indices), theirs(*(x.double() for x in (q, k, v)), indices)
    step = 8 * torch.finfo(q.dtype).eps if q.dtype == torch.float32 else torch.finfo(q.dtype).eps
    torch.testing.assert_close(actual[0].double(), exact[0], rtol=step, atol=step)
    torch.testing.assert_close(actual[1].double(), exact[1], rtol=1e-5, atol=1e-5)
    return actual[0]


@pytest.mark.parametrize("group", [1, 2, 7, 16, 33, 64, 70])
def test_group_sizes(path, device, launches, group):
    q, k, v = qkv(device, BF16, 300 // group + 5, 200, heads=2 * group, kv_heads=2, size=16)
    check_forward(q, k, v, any_indices(q, k, 3, 64))
    assert f"select_union_{path if group <= 64 else 'sm80'}" in launches()


@pytest.mark.parametrize("block_size", [16, 32, 64, 128])
@pytest.mark.parametrize("tokens", [90, 1300], ids=["all-keys", "listed"])
def test_block_sizes_with_duplicates(device, dtype, launches, block_size, tokens):
    q, k, v = qkv(device, dtype, 40, tokens, heads=4, size=16)
    check_forward(
        q, k, v, any_indices(q, k, 3, block_size)[..., [0, 1, 2, 1]], block_size=block_size
    )
    assert ("find_unions" in launches()) == (tokens > 10 * block_size)


@pytest.mark.parametrize("sizes", [(3, 1), (60, 100), (192, 128), (65, 129), (256, 256)], ids=str)
def test_head_sizes(device, dtype, sizes):
    q, k, v = qkv(device, dtype, 21, 200, heads=16, size=sizes[0], v_size=sizes[1])
    check_forward(q, k, v, any_indices(q, k, 2, 64))


@pytest.mark.parametrize(("group", "block_size"), [(16, 64), (7, 64), (20, 128), (16, 16)])
@pytest.mark.parametrize("v_size", [16, 72])
def test_unions_beside_stragglers(path, device, launches, group, block_size, v_size):
    """A run of tokens that agree lies among tokens that choose at random."""
    q, k, v = qkv(device, BF16, 60, 3000, heads=group, size=16, v_size=v_size)
    indices = any_indices(q, k, 2, block_size)
    indices[:, 18:40] = indices[:, 17:18]
    check_forward(q, k, v, indices, block_size=block_size)
    names = launches()
    left_out = path == "sm90" and group == 16 and v_size > 64
    assert "select_union_kernel" in names
    assert ("select_qk_kernel" in names, "select_partials_kernel" in names) == (
        left_out,
        not left_out,
    )


def test_warpgroups_with_different_blocks(device):
    q, k, v = qkv(device, BF16, 48, 900, heads=16, size=16)
    indices = any_indices(q[:, :12], k, 4, 64).repeat_interleave(4, 1)
    indices[:, 8:12] = -1
    check_forward(q, k, v, indices)


@pytest.mark.parametrize("block_size", [64, 16])
def test_more_steps_than_the_table_holds(device, block_size):
    """With groups of 1 it holds at most 64, and here every token chooses 70."""
    q, k, v = qkv(device, BF16, 130, 4500, heads=1, kv_heads=1, size=16)
    indices = same_indices(q, k, list(range(0, 4480 // block_size, 64 // block_size)))
    check_forward(q, k, v, indices, block_size=block_size)


def test_more_blocks_than_are_counted_at_once(device):
    q, k, v = qkv(device, BF16, 3, 64 * 4200, size=8)
    check_forward(q, k, v, same_indices(q, k, [4199, 5, 4095, 4096]))


def test_a_block_listed_more_often_than_a_byte_counts(device):
    q, k, v = qkv(device, BF16, 5, 130, heads=4, size=16)
    for times in (254, 300):
        check_forward(q, k, v, same_indices(q, k, [0] + [1] * times))


def test_packed_documents_with_lists(device, dtype):
    q, k, v = qkv(device, dtype, 75, 1000, heads=8, size=16)
    pair = (offsets([30, 0, 5, 33], device), offsets([450, 10, 3, 530], device))
    indices = any_indices(q[:, :15], k[:, :530], 3, 64).repeat_interleave(5, 1)
    expected = check_forward(q, k, v, indices, cu_seqlens=pair)
    q[:, 68:] = k[:, 450:460] = v[:, 450:460] = k[:, 993:] = v[:, 993:] = torch.nan
    assert torch.equal(nsa.select(q, k, v, indices, cu_seqlens=pair), expected)


def test_several_chunks(device):
    """So many slots leave the scratch memory room for few tokens, so tiles lie in two chunks."""
    q, k, v = qkv(device, BF16, 50, 200, heads=14, kv_heads=2, size=8, v_size=256)
    indices = torch.full((1, 50, 2, 2**14), -1, device=device)
    indices[..., ::5000] = any_indices(q, k, 4, 64)
    C.force_specialist(SPECIALIST, False)
    for cu_seqlens in (None, (offsets([21, 0, 26], device), offsets([120, 10, 70], device))):
        actual = nsa.select(q, k, v, indices, cu_seqlens=cu_seqlens)
        assert torch.equal(actual, nsa.select(q, k, v, indices[..., ::5000], cu_seqlens=cu_seqlens))


def test_no_sequences(device, deterministic):
    q, k, v = qkv(device, BF16, 100, heads=16, size=16)
    assert not nsa.select(q, k, v, same_indices(q, k, [0]), cu_seqlens=offsets([], device)).any()


def test_spare_rows_do_not_read_what_an_earlier_call_left(device):
    q, k, v = qkv(device, BF16, 128, heads=7)
    function = partial(nsa.select, block_indices=same_indices(q, k, [0, 1]), return_lse=True)
    results = []
    for leftover in (0, 1e5):
        function(q.new_full((1, 128, 16, 64), leftover), k, v)
        results.append(function(q, k, v))
    torch.testing.assert_close(*results, rtol=0, atol=0)
