"""How many products the linear loss computes, and what it allocates."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import thinops
from tests.loss.helpers import budget_for, head, pair

ROWS, CLASSES, WIDTH = 64, 1000, 512


def profiled(*, train=(), chunk=16, **options):
    """The work in whole GEMMs and the largest allocation in bytes, forward and backward."""
    x, target, weight, _ = head((ROWS,), CLASSES, WIDTH, torch.float32, "cpu")
    target.clamp_(min=0)[::2] = -100
    x.requires_grad_("x" in train)
    weight.requires_grad_("weight" in train)
    with profile(
        activities=[ProfilerActivity.CPU], profile_memory=True, with_flops=True, acc_events=True
    ) as trace:
        budget = budget_for(chunk, weight)
        loss = thinops.linear_cross_entropy(x, target, weight, memory_budget=budget, **options)
        if loss.requires_grad:
            loss.sum().backward()
    events = trace.events()
    flops = sum(event.flops for event in events if event.name.endswith("mm"))
    largest = max(event.self_cpu_memory_usage for event in events)
    return flops / (2 * ROWS * CLASSES * WIDTH), largest


@pytest.mark.parametrize(
    ("options", "products"),
    [
        ({}, 1),
        ({"train": ["x"]}, 2),
        ({"train": ["x", "weight"]}, 3),
        ({"train": ["x", "weight"], "skip_ignored": True}, 1.5),
        ({"train": ["x", "weight"], "reduction": "none"}, 4),
        ({"train": ["x", "weight"], "reduction": "none", "chunk": ROWS}, 3),
    ],
)
def test_number_of_products(options, products):
    assert profiled(**options)[0] == products


def test_no_grad_holds_only_the_budget():
    with torch.no_grad():
        assert profiled(train=["x", "weight"]) == (1, 16 * CLASSES * 4)


def test_frozen_head_allocates_nothing_larger_than_dx():
    assert profiled(train=["x"])[1] == ROWS * WIDTH * 4


@pytest.mark.parametrize("train", [False, True])
def test_divergence_holds_only_the_budget(train):
    (x, weight, _), teacher = pair((ROWS,), CLASSES, 8, torch.float32, "cpu")
    budget = budget_for(40, weight)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as trace:
        x.requires_grad_(train)
        thinops.linear_divergence(x, weight, *teacher[:2], memory_budget=budget)
    sizes = [event.self_cpu_memory_usage for event in trace.events()]
    assert [size for size in sizes if size >= 4 * CLASSES] == [budget]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["no_grad", "frozen"])
def test_no_buffer_of_the_weights_size(mode):
    x = torch.randn(1024, 4096, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    weight = x.new_zeros(120000, 4096).requires_grad_(mode == "no_grad")
    target = torch.randint(120000, (1024,), device="cuda")
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with torch.set_grad_enabled(mode == "frozen"):
        loss = thinops.linear_cross_entropy(x, target, weight, memory_budget=64 << 20)
    if loss.requires_grad:
        loss.backward()
    assert torch.cuda.max_memory_allocated() - before < weight.nbytes / 4
