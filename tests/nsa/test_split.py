"""Selection for a few tokens, split over their blocks."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import thinops
from tests.accuracy import STRIDINGS, compare, restride
from tests.helpers import offsets, qkv
from tests.nsa.helpers import any_indices, check_select, gates, noise, same_indices
from thinops import nsa
from thinops.reference import nsa as reference

SPECIALIST = "split-selection"
BF16 = torch.bfloat16
pytestmark = pytest.mark.parametrize("path", ["sm80", "sm90"], indirect=True)


@pytest.mark.parametrize("dtype", [torch.float16, BF16], ids=["fp16", "bf16"])
@pytest.mark.parametrize(
    ("group", "k", "v"), [(16, 128, 128), (1, 1, 3), (5, 192, 128), (70, 60, 33), (20, 16, 256)]
)
def test_groups_and_head_sizes(device, uses, dtype, group, k, v):
    inputs = qkv(device, dtype, 2, 200, heads=2 * group, kv_heads=2, batch=2, size=k, v_size=v)
    check_select(*inputs, any_indices(*inputs[:2], 4, 64), noise(dtype))
    assert uses() == 1


@settings(max_examples=12)
@given(
    tokens=st.integers(1, 400),
    rows=st.integers(1, 4),
    slots=st.integers(1, 40),
    block_size=st.sampled_from([16, 32, 64, 128]),
    counted=st.booleans(),
)
def test_any_slots(device, uses, tokens, rows, slots, block_size, counted):
    before = uses()
    q, k, v = qkv(device, BF16, rows, tokens, heads=4, size=16)
    counts = torch.randint(slots + 1, (1, rows, 1)).to(device) if counted else None
    indices = any_indices(q, k, slots, block_size)
    check_select(q, k, v, indices, noise(BF16), block_size=block_size, block_counts=counts)
    assert uses() == before + 1


def test_rows_without_a_slot_are_zero(device, uses):
    q, k, v = qkv(device, BF16, 1, 100, heads=16)
    assert not nsa.select(q, k, v, same_indices(q, k, [-1, 2])).any()
    assert uses() == 1


def test_packed_caches_with_every_branch(device, uses):
    """One sequence has no query, one has no key, and the last row belongs to none."""
    q, k, v = qkv(device, BF16, 6, 400, heads=8, kv_heads=2)
    cu_seqlens = offsets([1, 0, 3, 1], device), offsets([170, 30, 140, 0], device)
    options = {"block_indices": any_indices(q, k, 5, 32), "block_size": 32, "window_size": 50}
    functions = (thinops.parallel_nsa, reference.parallel_nsa)
    compare(*(partial(f, cu_seqlens=cu_seqlens, **options) for f in functions), q, k, v, *gates(q))
    assert uses() == 1


def test_later_keys_are_not_read(device, uses):
    q, k, v = qkv(device, BF16, 2, 100, heads=16)
    indices = same_indices(q, k, [1, 0])
    expected = nsa.select(q, k, v, indices)
    k[:, -1] = v[:, -1] = torch.nan
    assert torch.equal(nsa.select(q, k, v, indices)[:, 0], expected[:, 0])
    assert uses() == 2


@pytest.mark.parametrize("striding", STRIDINGS[1:])
def test_strides(device, uses, striding):
    inputs = qkv(device, BF16, 3, 150, heads=6, kv_heads=2, batch=2)
    inputs.append(any_indices(*inputs[:2], 3, 64))
    assert torch.equal(nsa.select(*(restride(x, striding) for x in inputs)), nsa.select(*inputs))
    assert uses() == 2
