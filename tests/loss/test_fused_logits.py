"""Hopper's product with the softmax in its epilogue: its tiles, and the linear loss's routes."""

import pytest
import torch

import thinops
from tests.loss.helpers import (
    OPTIONS,
    budget_for,
    compare_linear,
    compare_log_probs,
    doubled,
    head,
    realise,
    trainable,
)
from thinops._extension import C
from thinops.reference import loss as reference

SPECIALIST = "fused-logits"
pytestmark = pytest.mark.parametrize("path", ["sm90"], indirect=True)
HALVES = pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
SCAN, GRADIENT, EXPONENTIALS = (f"loss::{name}>" for name in ("SCAN", "GRADIENT", "EXPONENTIALS"))


@pytest.fixture(autouse=True)
def _served(path, uses):
    yield
    assert uses() > 0


@pytest.mark.parametrize(
    ("rows", "classes", "width", "multiprocessors"),
    [(1, 1, 8, 0), (129, 193, 392, 2), (700, 385, 72, 4), (257, 960, 8, 2)],
    ids=["least", "round the ring", "groups of two sizes", "many turns"],
)
def test_shapes(device, rows, classes, width, multiprocessors):
    C.limit_multiprocessors(multiprocessors)
    try:
        inputs = head((rows,), classes, width, torch.bfloat16, device)
        compare_log_probs(inputs, {}, noise=1e-6)
        compare_linear(inputs, {"reduction": "sum"}, noise=1e-6)
    finally:
        C.limit_multiprocessors(0)


@pytest.mark.large
@HALVES
@pytest.mark.parametrize(("rows", "classes", "width"), [(3333, 50257, 512), (6000, 9000, 4096)])
def test_model_sized(device, half, rows, classes, width):
    inputs = head((rows,), classes, width, half, device)
    compare_log_probs(inputs, {"logit_softcapping": 30.0})
    for budget in (None, budget_for(2048, inputs[2]), budget_for(512, inputs[2])):
        compare_linear(inputs, {"reduction": "sum"}, memory_budget=budget)


@HALVES
@pytest.mark.parametrize(
    "name", [name for name in OPTIONS if "all" not in name and name != "l2warp"]
)
def test_loss_without_gradients(device, launches, half, name):
    inputs = head((2, 7), 203, 24, half, device)
    options = realise(OPTIONS[name], 203, device)
    ours = thinops.linear_cross_entropy(*inputs, **options)
    exact = reference.linear_cross_entropy(*doubled(inputs), **options)
    torch.testing.assert_close(ours, exact, rtol=1e-5, atol=1e-5, check_dtype=False)
    assert SCAN in launches()


@pytest.mark.parametrize("chunk", [14, 8], ids=["kept", "chunks"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("rare", [False, True])
def test_loss_with_gradients(device, launches, chunk, reduction, rare):
    inputs = head((2, 7), 203, 24, torch.bfloat16, device)
    names = ["scale", "cap", "z_loss", "weights", "shift"] if rare else []
    options = {k: v for name in names for k, v in OPTIONS[name].items()} | {"reduction": reduction}
    compare_linear(inputs, options, memory_budget=budget_for(chunk, inputs[2]))
    assert (GRADIENT if (chunk, reduction) == (8, "none") else EXPONENTIALS) in launches()


@pytest.mark.parametrize("first_tile", [-torch.inf, -200, -50, 200])
def test_misleading_first_tile(device, first_tile):
    x, target, weight, bias = head((9,), 400, 16, torch.bfloat16, device)
    bias[:192] += first_tile
    target = target % 200 + 200
    compare_linear((x, target, weight, bias), {"reduction": "sum"}, noise=1e-30)


@pytest.mark.parametrize("chunk", [9, 5])
def test_ignored_rows_may_hold_nan(device, chunk):
    x, target, weight, bias = head((9,), 400, 16, torch.bfloat16, device)
    target[3] = -100
    results = []
    for value in (0.0, torch.nan):
        x[3] = value
        leaves = trainable(x, weight, bias)
        budget = budget_for(chunk, weight)
        loss = thinops.linear_cross_entropy(leaves[0], target, *leaves[1:], memory_budget=budget)
        results.append([loss, *torch.autograd.grad(loss, leaves)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_bad_target_spoils_its_row_alone(device):
    x, _, weight, _ = trainable(*head((3,), 200, 8, torch.bfloat16, device))
    target = torch.tensor([199, 200, -100], device=device)
    loss = thinops.linear_cross_entropy(x, target, weight, reduction="none")
    loss.sum().backward()
    assert loss.isnan().tolist() == x.grad.isnan().any(1).tolist() == [False, True, False]
