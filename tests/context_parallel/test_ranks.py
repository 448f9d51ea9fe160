"""Several processes against one. Each group of processes starts once, and runs every case."""

import traceback

import pytest
import torch
import torch.distributed as dist

from tests.context_parallel import attention_cases, indexed_cases, nsa_cases, schedule_cases
from tests.context_parallel.helpers import Ranks
from tests.processes import run_ranks

CASES = (*attention_cases.CASES, *nsa_cases.CASES, *schedule_cases.CASES)
REFUSALS = (attention_cases.refusals, nsa_cases.refusals, indexed_cases.refusals)


def run_cases(device):
    world = Ranks(dist.group.WORLD, device)
    runs = [(case, world) for case in CASES + REFUSALS * (world.count > 1)]
    runs += [(case, world) for case in indexed_cases.CASES]
    if world.count == 4:  # an odd number, and not the default group
        three = dist.new_group([1, 2, 3])
        few = attention_cases.half_precision, nsa_cases.own_entries, *schedule_cases.CASES
        runs += [(case, Ranks(three, device)) for case in few if world.rank > 0]
    failures = []
    for case, ranks in runs:
        torch.manual_seed(0)
        try:
            case(ranks)
        except AssertionError:  # the ranks compare the same results, and so stay in step
            failures.append(traceback.format_exc())
    assert not failures, "\n".join(failures)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gloo(place, ranks):
    run_ranks(ranks, run_cases, place)


@pytest.mark.slow
@pytest.mark.gpu
def test_one_nccl_rank():
    run_ranks(1, run_cases, "cuda", backend="nccl")
