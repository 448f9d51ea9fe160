"""Selection's log-sum-exp, and its gradient."""

from functools import partial

import pytest
import torch

import thinops
from tests import integration
from tests.accuracy import compare
from tests.helpers import offsets, qkv
from tests.nsa.helpers import any_indices, both, noise, same_indices
from thinops import nsa
from thinops.reference import nsa as reference

BF16 = torch.bfloat16


@pytest.mark.parametrize(
    ("rows", "heads", "block"), [(1, 4, 16), (40, 2, 16), (33, 8, 64)], ids=["step", "few", "dense"]
)
def test_lse(device, dtype, rows, heads, block):
    q, k, v = qkv(device, dtype, rows, 70, heads=heads, size=16, v_size=24)
    indices = any_indices(q, k, 2, block)
    indices[:, -1, :, 0], indices[:, 1:2] = 0, -1
    compare(*both("select", block_size=block, return_lse=True), q, k, v, indices)


def test_packed_lse_alone(device):
    q, k, v = qkv(device, BF16, 40, size=16)
    options = {"block_size": 16, "return_lse": True, "cu_seqlens": offsets([20, 0, 17], device)}

    def lse_of(function):
        return lambda *inputs: function(*inputs, any_blocks)[1]

    any_blocks = any_indices(q, k, 3, 16)
    (lse,) = compare(*map(lse_of, both("select", **options)), q, k, v)
    assert lse.dtype == torch.float32 and lse[:, 37:].isneginf().all()


def test_two_selections_merge_into_one(device):
    q, k, v = qkv(device, torch.float32, 40, size=16)

    def merged(q, k, v):
        select = partial(nsa.select, q, k, v, block_size=16, return_lse=True)
        parts = [select(same_indices(q, k, blocks)) for blocks in ([0], [2, 1])]
        return thinops.merge_attention(*zip(*parts, strict=True))[0]

    whole = partial(reference.select, block_indices=same_indices(q, k, [0, 1, 2]), block_size=16)
    compare(merged, whole, q, k, v, noise=noise(torch.float32))


@pytest.mark.parametrize("path", ["cpu"], indirect=True)
def test_lse_under_opcheck(device):
    q, k, v = qkv(device, torch.float32, 20, size=8)
    indices = same_indices(q, k, [0, 1])

    def function(q, k, v):
        o, lse = nsa.select(q, k, v, indices, block_size=16, return_lse=True)
        return o + lse[..., None]

    integration.assert_opcheck(function, q, k, v)


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["sm80", "sm90"], indirect=True)
def test_lse_at_a_models_size(device):
    q, k, v = qkv(device, BF16, 1500, heads=16, size=128)
    compare(*both("select", return_lse=True), q, k, v, any_indices(q, k, 4, 64))
