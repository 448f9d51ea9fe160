"""Ranks that each hold a slice of the time axis, in gloo processes on loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import thinops
from tests import integration
from tests.helpers import offsets
from tests.processes import run_python


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "where"), [(2, "cpu"), (3, "cpu"), pytest.param(2, "cuda", marks=pytest.mark.gpu)]
)
def test_slices_equal_the_whole(tmp_path, ranks, where):
    def run(rank):
        arguments = "-m", "tests.conv.split_ranks", rank, ranks, tmp_path / "store", where
        run_python(*arguments, cwd=Path(__file__).parents[2])

    with ThreadPoolExecutor(ranks) as pool:
        list(pool.map(run, range(ranks)))


@pytest.fixture
def single_rank(tmp_path):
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
