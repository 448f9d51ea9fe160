import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import thinops
from tests.accuracy import STRIDINGS, assert_accurate, restride
from tests.loss.helpers import budget_for, compare_divergence, doubled, pair, trainable
from thinops.reference import loss as reference

SPECIALIST = "fused-logits"
pytestmark = pytest.mark.usefixtures("uses")
BETAS = [0.0, 0.3, 1.0]


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_options(device, dtype, beta, reduction):
    student, teacher = pair((2, 7), 203, 24, dtype, device)
    mask = torch.rand(2, 7, device=device) < 0.7
    options = {"beta": beta, "reduction": reduction, "temperature": 0.8, "mask": mask}
    compare_divergence(student, teacher, options, memory_budget=budget_for(24, student[1]))


@given(
    shape=st.lists(st.integers(2, 3), max_size=2),
    classes=st.integers(16, 400),
    width=st.sampled_from([5, 8, 72]),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
    beta=st.sampled_from([0.0, 0.05, 0.5, 0.9, 1.0]),
    ending=st.sampled_from([{}, {"reduction": "sum"}, {"reduction": "none"}, {"divisor": 3}]),
    striding=st.sampled_from(STRIDINGS),
    chunk=st.integers(8, 100),
    has_bias=st.booleans(),
)
def test_option_combinations(
    device, shape, classes, width, dtype, beta, ending, striding, chunk, has_bias
):
    torch.manual_seed(classes)
    student, teacher = (
        [restride(t, striding) for t in side[: 2 + has_bias]]
        for side in pair(shape, classes, width, dtype, device)
    )
    budget = budget_for(chunk, student[1])
    compare_divergence(student, teacher, {"beta": beta, **ending}, memory_budget=budget)


@pytest.mark.parametrize(
    ("rows", "classes", "beta"),
    [(3, 5003, 0.5), (7, 16387, 0.3), (2, 57345, 1.0), (2, 229376, 0.5), (1, 229377, 0.5)],
)
def test_long_rows(device, rows, classes, beta):
    """On Hopper a cluster holds rows of 16384 to 229376 classes."""
    compare_divergence(*pair((rows,), classes, 8, torch.bfloat16, device), {"beta": beta})


@pytest.mark.parametrize(
    ("beta", "expected"),
    [(0, math.log(2)), (1, math.inf), (0.5, 1.5 * math.log(2) - 0.75 * math.log(3))],
)
def test_known_values_with_masked_classes(device, beta, expected):
    """The student is uniform over four classes, and the teacher over two of those."""
    x = torch.ones(1, 8, dtype=torch.bfloat16, device=device)
    weight = x.new_zeros(9, 8)
    bias, teacher = (
        weight[:, 0].masked_fill(torch.arange(9, device=device) >= n, -math.inf) for n in (4, 2)
    )
    options = {"bias": bias.requires_grad_(), "bias_teacher": teacher, "beta": beta}
    loss = thinops.linear_divergence(x, weight, x, weight, **options)
    loss.backward()
    assert loss.item() == pytest.approx(expected, rel=1e-5)
    assert beta == 1 or bias.grad.sign().tolist() == [-1, -1, 1, 1, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("beta", BETAS)
def test_far_apart_and_equal(device, beta):
    (x, weight, _), _ = pair((5,), 40, 16, torch.bfloat16, device)
    assert thinops.linear_divergence(x, weight, x, weight, beta=beta).abs() < 1e-6
    compare_divergence((200 * x, weight), (-200 * x, weight), {"beta": beta}, noise=1e-6)


@pytest.mark.parametrize(("reduction", "classes"), [("mean", 40), ("none", 40), ("mean", 16400)])
def test_masked_rows_may_hold_nan(device, dtype, reduction, classes):
    student, teacher = pair((9,), classes, 16, dtype, device)
    options = {"mask": torch.arange(9, device=device) != 3, "beta": 0.5, "reduction": reduction}
    results = []
    for value in (0.0, torch.nan):
        student[0][3] = teacher[0][3] = value
        leaves = trainable(*student[:2])
        loss = thinops.linear_divergence(*leaves, *teacher[:2], **options)
        results.append([loss, *torch.autograd.grad(loss.sum(), leaves)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("rows", [0, 9])
def test_no_row_counts(device, dtype, rows, deterministic):
    student, teacher = pair((rows,), 11, 8, dtype, device)
    x, weight, bias = trainable(*student)
    mask = torch.zeros(rows, dtype=torch.bool, device=device)
    loss = thinops.linear_divergence(x, weight, *teacher[:2], bias=bias, mask=mask)
    loss.backward()
    assert loss == 0
    assert all(torch.equal(t.grad, torch.zeros_like(t)) for t in (x, weight, bias))


def test_frozen_head_and_teacher_under_autocast(device):
    student, teacher = pair((9,), 40, 16, torch.float32, device)
    x, x_teacher, weight_teacher = trainable(student[0], *teacher[:2])
    inputs = x, student[1], x_teacher, weight_teacher
    with torch.autocast(device.type, torch.bfloat16):
        thinops.linear_divergence(*inputs).backward()
    halves = trainable(*(t.bfloat16() for t in inputs))
    thinops.linear_divergence(*halves).backward()
    assert torch.equal(x.grad, halves[0].grad.float())
    assert x_teacher.grad is None and weight_teacher.grad is None


def test_loss_scaling_keeps_tiny_fp16_gradients(device):
    student, teacher = pair((9,), 400, 16, torch.float16, device)
    ours, exact = trainable(*student[:2]), trainable(*doubled(student[:2]))
    loss = thinops.linear_divergence(*ours, *teacher[:2], divisor=2.0**30)
    loss = loss + reference.linear_divergence(*exact, *doubled(teacher[:2]), divisor=2.0**30)
    (loss * 2.0**30).backward()
    for got, wanted in zip(ours, exact, strict=True):
        assert_accurate("gradient", got.grad, wanted.grad, wanted.grad, noise=1e-4)


@pytest.mark.parametrize("beta", BETAS)
def test_subnormal_fp16_gradients_lose_only_their_last_rounding(device, beta):
    student, teacher = pair((9,), 400, 16, torch.float16, device)
    ours, exact = trainable(*student[:2]), trainable(*doubled(student[:2]))
    options = {"beta": beta, "divisor": 2.0**16}
    thinops.linear_divergence(*ours, *teacher[:2], **options).backward()
    reference.linear_divergence(*exact, *doubled(teacher[:2]), **options).backward()
    for got, wanted in zip(ours, exact, strict=True):
        least = (wanted.grad.half() - wanted.grad).norm()
        assert (got.grad - wanted.grad).norm() < 1.1 * least


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"beta": 1.5}, ValueError, "beta must be between 0 and 1"),
        ({"beta": torch.ones(())}, TypeError, "beta must be a number"),
        ({"temperature": 0}, ValueError, "temperature must be positive"),
        ({"reduction": "batchmean"}, ValueError, "reduction must be"),
        ({"reduction": "sum", "divisor": 2}, ValueError, "divisor needs reduction='mean'"),
        ({"mask": torch.ones(4)}, TypeError, "mask must be bool"),
        ({"mask": torch.ones(5).bool()}, ValueError, r"mask must have shape \(4,\)"),
        ({"x_teacher": torch.ones(5, 16)}, ValueError, "x_teacher must have the rows of x"),
        ({"weight_teacher": torch.ones(11, 16)}, ValueError, "the 10 classes of weight, got 11"),
        ({"weight_teacher": torch.ones(10, 8)}, ValueError, "weight_teacher must have shape"),
        ({"bias_teacher": torch.ones(10).half()}, TypeError, "bias_teacher must have the dtype"),
    ],
)
def test_errors(changes, error, message):
    student, teacher = pair((4,), 10, 8, torch.float32, "cpu")
    names = ("x", "weight", "x_teacher", "weight_teacher")
    arguments = dict(zip(names, (*student[:2], *teacher[:2]), strict=True))
    with pytest.raises(error, match=message):
        thinops.linear_divergence(**arguments | changes)
