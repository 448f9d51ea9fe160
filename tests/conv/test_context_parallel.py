"""Ranks that each hold a slice of the time axis, in gloo processes on loopback."""

import pytest
import torch
import torch.distributed as dist

import thinops
from tests import integration
from tests.conv import split_ranks
from tests.helpers import offsets
from tests.processes import LOOPBACK, run_ranks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "where"), [(2, "cpu"), (3, "cpu"), pytest.param(2, "cuda", marks=pytest.mark.gpu)]
)
def test_slices_equal_the_whole(ranks, where):
    run_ranks(ranks, split_ranks.main, where)


@pytest.fixture
def single_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_compiles(single_rank):
    def convolve(x, weight, cu_seqlens):
        return thinops.causal_conv1d(x, weight, cu_seqlens=cu_seqlens, process_group=single_rank)[0]

    inputs = torch.randn(1, 9, 8), torch.randn(8, 4), offsets([4, 5], "cpu")
    integration.assert_compiles(convolve, *inputs)


def test_no_second_derivative(single_rank):
    def convolve(x, weight):
        return thinops.causal_conv1d(x, weight, process_group=single_rank)[0]

    integration.assert_no_second_derivative(convolve, torch.randn(1, 9, 8), torch.randn(8, 4))
