"""The backward of all three branches, which Hopper joins in bf16."""

from functools import partial

import pytest
import torch

import thinops
from tests.accuracy import compare
from tests.helpers import offsets, qkv
from tests.nsa.helpers import any_indices, gates, same_indices, with_gradients
from thinops.reference import nsa as reference

BF16 = torch.bfloat16


def check(q, k, v, indices, *window_kv, **options):
    def calling(function):
        def call(*x):
            return function(*x[:6], block_indices=indices, window_kv=x[6:] or None, **options)

        return call

    functions = calling(thinops.parallel_nsa), calling(reference.parallel_nsa)
    compare(*functions, q, k, v, *gates(q), *window_kv)


@pytest.mark.parametrize(
    ("group", "sizes", "block_size", "window"),
    [
        (16, (128, 128), 64, 130),
        (7, (72, 40), 128, 200),
        (1, (16, 24), 64, 64),
        (40, (8, 8), 32, 999),
    ],
    ids=str,
)
def test_blocks_inside_and_outside_the_window(
    path, device, launches, group, sizes, block_size, window
):
    q, k, v = qkv(
        device, BF16, 45, 280, heads=2 * group, kv_heads=2, size=sizes[0], v_size=sizes[1]
    )
    check(q, k, v, any_indices(q, k, 4, block_size), block_size=block_size, window_size=window)
    assert ("dense_bwd_sm90" in launches()) == (path == "sm90")


def test_a_window_of_more_blocks_than_can_be_merged(device):
    q, k, v = qkv(device, BF16, 3, 2300, heads=4, size=8)
    check(q, k, v, same_indices(q, k, [0, 2, 3, 4, 35]), window_size=2250)


@pytest.mark.parametrize("own_keys", [False, True])
def test_packed_documents_with_overlapping_entries(device, own_keys):
    q, k, v = qkv(device, BF16, 150, 400, heads=8, size=16)
    pair = offsets([70, 0, 5, 40, 33], device), offsets([70, 9, 0, 300, 20], device)
    window_kv = [torch.randn_like(x) for x in (k, v) if own_keys]
    options = {"cu_seqlens": pair, "window_size": 100, "compression": (4, 2)}
    check(q, k, v, any_indices(q, k[:, :300], 3, 64), *window_kv, **options)


def test_one_token_to_a_tile(device):
    q, k, v = qkv(device, BF16, 70, heads=130, batch=2, size=8)
    check(q, k, v, any_indices(q, k, 1, 64), window_size=8)


@pytest.mark.parametrize("size", [133120, -(2.0**60) * 1.25])
def test_huge_tied_scores_share_the_weight_in_each_branch(device, size):
    """The row sees 128 keys in the window, 64 of them in selection, and two entries."""
    q, k, v = qkv(device, BF16, 1, 128, heads=4)
    q, k = q.fill_(size), k.fill_(abs(size))
    g = [q.new_full(q.shape[:3], x) for x in (1, -2, 8)]
    function = partial(thinops.parallel_nsa, block_indices=same_indices(q, k, [1]), window_size=128)
    _, dq, _, dv, *_ = with_gradients(function, q, k, v, *g, incoming=torch.ones_like(q))
    expected = 4 * (1 / 128 + 8 / 128 - 2 / 64 * (torch.arange(128, device=device) >= 64))
    torch.testing.assert_close(dv[0, :, 0, 0], expected.to(dv))
    assert dq.isfinite().all()
