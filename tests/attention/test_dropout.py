"""Dropout. Its mask is read back with v as an identity matrix, and then given to the reference."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import thinops
from tests.accuracy import compare
from tests.attention.helpers import HEAD_SIZES, offsets, qkv, random_layout
from thinops.reference import attention as reference


def seeded(seed, *inputs, **options):
    with torch.random.fork_rng([inputs[0].device] if inputs[0].is_cuda else []):
        torch.manual_seed(seed)
        return thinops.attention(*inputs, **options)


def kept_entries(seed, q, k, dropout_p):
    """Bool [B, HQ, TQ, TK]. It depends on the seed and these sizes alone."""
    batch, keys, heads, _ = k.shape
    v = torch.eye(keys, dtype=q.dtype, device=q.device)[:, None].expand(batch, -1, heads, -1)
    blank = (torch.zeros_like(x[..., :8]) for x in (q, k))
    return seeded(seed, *blank, v, dropout_p=dropout_p).transpose(1, 2) != 0


def check_dropout(q, k, v, *mask, dropout_p=0.3, **options):
    factor = kept_entries(5, q, k, dropout_p).double() / (1 - dropout_p)

    def ours(q, k, v, mask=None):
        return seeded(5, q, k, v, mask=mask, dropout_p=dropout_p, return_lse=True, **options)

    def expected(q, k, v, mask=None):
        dropout = factor.to(torch.promote_types(q.dtype, torch.float32))
        return reference.attention(q, k, v, mask=mask, dropout=dropout, return_lse=True, **options)

    compare(ours, expected, q, k, v, *mask)


@pytest.mark.parametrize("size", HEAD_SIZES)
def test_backward_uses_the_forwards_mask(device, dtype, size):
    check_dropout(*qkv(device, dtype, 140, 150, size=size), causal=True)


def test_with_a_layout_and_a_learned_mask(device):
    inputs = qkv(device, torch.float16, 140, size=32, heads=4, kv_heads=2, batch=2)
    bias = torch.randn(140, 140).to(device)
    check_dropout(*inputs, bias, layout=random_layout(4, 140, 140, 32, density=0.7))


def test_packed(device):
    pair = offsets([40, 0, 100], device), offsets([70, 3, 60], device)
    check_dropout(*qkv(device, torch.float16, 140, size=32), cu_seqlens=pair)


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
