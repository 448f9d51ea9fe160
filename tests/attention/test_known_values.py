"""Small inputs that broke other libraries, with the right results."""

import pytest
import torch

import thinops
from tests.attention.helpers import HEAD_SIZES, assert_close, check, offsets, qkv, results
from thinops.blocksparse import Layout


def mean_of_indices(device, length, size, heads=1, **options):
    """With q = k = 0 and v[i] = i, a row is the mean of the indices that it sees."""
    q = torch.zeros(1, length, heads, size, device=device, dtype=torch.bfloat16)
    v = q + torch.arange(length, device=device).view(1, -1, 1, 1)
    return thinops.attention(q, q, v, **options).float().cpu()


def assert_rows(o, values):
    torch.testing.assert_close(o, values.view(1, -1, 1, 1).expand_as(o), rtol=2**-7, atol=0)


def test_causal_with_a_head_of_512(device):
    assert_rows(mean_of_indices(device, 128, 512, causal=True), torch.arange(128) / 2)


def test_layout_with_a_padding_mask(device):
    mask = torch.arange(32, device=device) < 20
    o = mean_of_indices(device, 32, 64, layout=Layout(torch.ones(2, 2), 16), mask=mask)
    assert (o == 9.5).all()


def test_one_layout_serves_every_head(device):
    o = mean_of_indices(device, 32, 64, heads=2, layout=Layout(torch.eye(2), 16))
    assert (o[:, :16] == 7.5).all() and (o[:, 16:] == 23.5).all()


def test_documents_equal_their_runs_alone(device):
    inputs = qkv(device, torch.bfloat16, 64, heads=16)
    inputs.append(torch.randn_like(inputs[0]))
    packed = results(*inputs, causal=True, cu_seqlens=offsets([33, 31], device))
    for span in (slice(0, 33), slice(33, 64)):
        alone = results(*(x[:, span] for x in inputs), causal=True)
        assert_close([x[:, span] for x in packed], alone)


def test_one_query_is_the_last_row(device):
    q, k, v = qkv(device, torch.bfloat16, 130, heads=16)
    last = thinops.attention(q[:, -1:], k, v, causal=True)
    assert_close([last], [thinops.attention(q, k, v, causal=True)[:, -1:]])


@pytest.mark.parametrize("heads", [2, 8, 14, 40])
def test_any_group_size(device, heads):
    check(*qkv(device, torch.bfloat16, 128, heads=heads, kv_heads=2), causal=True)


@pytest.mark.parametrize("size", HEAD_SIZES)
@pytest.mark.parametrize("last", [0, 100, 200])
def test_later_keys_leave_earlier_rows_bits_alone(device, last, size):
    q, k, v = qkv(device, torch.bfloat16, 270, size=size)
    before = thinops.attention(q, k, v, causal=True)
    k[:, last + 1 :] *= -30
    v[:, last + 1 :] += 1000
    after = thinops.attention(q, k, v, causal=True)
    assert torch.equal(after[:, : last + 1], before[:, : last + 1])
    assert not torch.equal(after[:, last + 1], before[:, last + 1])


def test_keys_without_queries(device, deterministic):
    inputs = qkv(device, torch.bfloat16, 2, 10, heads=9, kv_heads=3)
    pair = offsets([0, 1, 0, 1], device), offsets([0, 3, 2, 5], device)
    check(*inputs, causal=True, cu_seqlens=pair)
    o, _, dk, dv = results(*inputs, causal=True, cu_seqlens=pair)
    assert o.shape[1] == 2 and not dk[:, 3:5].any() and not dv[:, 3:5].any()


def test_rows_past_the_last_offset_are_zero(device, deterministic):
    for x in results(*qkv(device, torch.bfloat16, 8, heads=16), cu_seqlens=offsets([6], device)):
        assert x[:, :6].isfinite().all() and not x[:, 6:].any()


@pytest.mark.large
@pytest.mark.parametrize("axis", range(3))
def test_offsets_past_2_to_the_31(device, axis):
    inputs = qkv(device, torch.bfloat16, 3, heads=3, kv_heads=3, batch=3)
    inputs.append(torch.randn_like(inputs[0]))
    strides = list(inputs[0].stride())
    strides[axis] = 2**30 + 4096
    memory = inputs[0].new_empty(2**31 + 2**15)  # on the CPU, only the pages in use take room
    views = [memory.as_strided(x.shape, strides, 4096 * n).copy_(x) for n, x in enumerate(inputs)]
    assert_close(results(*views, causal=True), results(*inputs, causal=True))
