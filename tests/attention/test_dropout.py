"""Dropout. Its mask is read back with v as an identity matrix, and then given to the reference."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import thinops
from tests.attention.helpers import (
    HEAD_SIZES,
    assert_close,
    cached,
    check_dropout,
    kept_entries,
    offsets,
    paged,
    qkv,
    random_layout,
    seeded,
    sinks_for,
)


@pytest.mark.parametrize("size", HEAD_SIZES)
def test_backward_uses_the_forwards_mask(device, dtype, size):
    check_dropout(*qkv(device, dtype, 140, 150, size=size), causal=True)


def test_with_a_layout_and_a_learned_mask(device):
    inputs = qkv(device, torch.float16, 140, size=32, heads=4, kv_heads=2, batch=2)
    bias = torch.randn(140, 140).to(device)
    check_dropout(*inputs, bias, layout=random_layout(4, 140, 140, 32, density=0.7))


@pytest.mark.parametrize("size", [64, 128])
def test_with_sinks_and_key_lengths(device, size):
    q, k, v = qkv(device, torch.bfloat16, 40, 150, size=size, heads=4, kv_heads=2, batch=2)
    k, v, options = cached(k, v, [150, 71])
    check_dropout(q, k, v, sinks=sinks_for(q, 100), causal=True, **options)


@pytest.mark.parametrize("size", HEAD_SIZES)
def test_split_kv_drops_the_same_entries(device, size):
    q, k, v = qkv(device, torch.bfloat16, 3, 900, size=size)
    check_dropout(q, k, v, sinks=sinks_for(q, 900), causal=True)


def test_pages_drop_what_a_static_cache_drops(device):
    q, k, v = qkv(device, torch.float16, 5, 200, heads=4, kv_heads=2, batch=2)
    caches = cached(k, v, [200, 90]), paged(k, v, [200, 90], 16)
    static, in_pages = (seeded(5, q, k, v, dropout_p=0.3, **options) for k, v, options in caches)
    assert_close([in_pages], [static])


def test_packed(device):
    pair = offsets([40, 0, 100], device), offsets([70, 3, 60], device)
    check_dropout(*qkv(device, torch.float16, 140, size=32), cu_seqlens=pair)


@pytest.mark.large
@pytest.mark.gpu
@pytest.mark.parametrize("path", ["sm80", "sm90"], indirect=True)
@pytest.mark.parametrize("size", [64, 128, 256])
def test_many_tiles(device, size):
    check_dropout(*qkv(device, torch.bfloat16, 1000, size=size, heads=8, kv_heads=2, batch=3))


@pytest.mark.parametrize("dropout_p", [0.1, 0.5, 0.9])
def test_entries_are_dropped_independently_at_the_rate(device, dropout_p):
    q, k, _ = qkv(device, torch.float16, 128, batch=2)
    kept, other = (kept_entries(seed, q, k, dropout_p).double() for seed in (1, 2))
    centred = (kept - (1 - dropout_p)) / (dropout_p * (1 - dropout_p)) ** 0.5
    limit = 5 * (2 / kept.numel()) ** 0.5  # five standard deviations
    assert centred.mean().abs() < limit
    assert (centred * (other - other.mean()) / other.std()).mean().abs() < limit
    for axis in range(4):
        assert (centred * centred.roll(1, axis)).mean().abs() < limit


def test_torchs_generator_decides(device):
    inputs = qkv(device, torch.float16, 70)
    torch.manual_seed(3)
    first, second = (thinops.attention(*inputs, dropout_p=0.2) for _ in range(2))
    assert not torch.equal(first, second)
    assert torch.equal(first, seeded(3, *inputs, dropout_p=0.2))


def test_checkpointing_repeats_the_mask(device):
    leaves = [x.requires_grad_() for x in qkv(device, torch.float16, 70)]

    def gradients(call):
        torch.manual_seed(3)
        return torch.autograd.grad(call(*leaves, dropout_p=0.4).square().sum(), leaves)

    def checkpointed(*inputs, **options):
        return checkpoint(thinops.attention, *inputs, use_reentrant=False, **options)

    torch.testing.assert_close(gradients(checkpointed), gradients(thinops.attention))


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_a_new_mask():
    q = torch.zeros(1, 128, 1, 128, device="cuda", dtype=torch.float16)
    identity = torch.eye(128, device="cuda", dtype=torch.float16)[None, :, None]

    def step():
        v = identity.clone().requires_grad_()
        o = thinops.attention(q, q, v, dropout_p=0.5)
        return o.detach(), torch.autograd.grad(o, v, identity)[0]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o, dv = step()
    masks = []
    for _ in range(2):
        graph.replay()
        masks.append(o[0, :, 0] != 0)
        assert torch.equal(masks[-1], dv[0, :, 0].T != 0)
    assert not torch.equal(*masks)
