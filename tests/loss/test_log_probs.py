import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import thinops
from tests.accuracy import STRIDINGS, assert_accurate, restride
from tests.loss.helpers import budget_for, compare_log_probs, doubled, head, targets, trainable
from thinops.reference import loss as reference

SPECIALIST = "fused-logits"
pytestmark = pytest.mark.usefixtures("uses")

OPTIONS = {
    "plain": {},
    "all": {"logit_scale": -1.5, "logit_softcapping": 2.0, "shift": 2},
    "ignore a class": {"ignore_index": 0},
}


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("several", [(), (3,)], ids=["one", "several"])
def test_options(device, dtype, name, several):
    x, _, weight, bias = head((2, 7), 203, 24, dtype, device)
    target = targets((2, 7, *several), 203, device, ignored=0 if "ignore" in name else 0.4)
    compare_log_probs((x, target, weight, bias), OPTIONS[name])


@given(
    shape=st.lists(st.integers(3, 5), min_size=1, max_size=2),
    classes=st.integers(2, 500),
    width=st.sampled_from([5, 8, 72]),
    several=st.sampled_from([(), (1,), (4,)]),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
    options=st.fixed_dictionaries({}, optional={k: st.just(v) for k, v in OPTIONS["all"].items()}),
    striding=st.sampled_from(STRIDINGS),
    chunk=st.integers(4, 60),
    has_bias=st.booleans(),
    skip=st.booleans(),
)
def test_option_combinations(
    device, shape, classes, width, several, dtype, options, striding, chunk, has_bias, skip
):
    torch.manual_seed(classes)
    x, _, weight, bias = head(shape, classes, width, dtype, device)
    target = targets((*shape, *several), classes, device).to(torch.int32 if skip else torch.int64)
    x, target, weight, bias = (restride(t, striding) for t in (x, target, weight, bias))
    inputs = x, target, weight, bias if has_bias else None
    compare_log_probs(inputs, options, memory_budget=budget_for(chunk, weight), skip_ignored=skip)


@pytest.mark.parametrize("rows", [2, 40], ids=["chunks of slices", "slices"])
def test_slices_of_the_vocabulary(device, dtype, rows):
    x, _, weight, bias = head((12 if rows == 2 else 100,), 2507, 8, dtype, device)
    inputs = x, targets((len(x), 2), 2507, device), weight, bias
    compare_log_probs(inputs, {}, memory_budget=budget_for(rows, weight) * 3 // 2)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def test_large_logits_are_never_rounded(device, half):
    """Logits of up to 60, which bf16 would round by 0.125."""
    x, target, weight, bias = head((40,), 400, 256, half, device)
    inputs = 8 * x, target, weight, bias + 32
    ours, exact = thinops.linear_log_probs(*inputs), reference.linear_log_probs(*doubled(inputs))
    torch.testing.assert_close(ours, exact, rtol=0, atol=5e-4, check_dtype=False)
    assert (ours.log_probs <= 0).all()


def test_known_values(device):
    x = torch.ones(1, 8, dtype=torch.bfloat16, device=device)
    weight = x.new_zeros(400, 8)
    bias = torch.full_like(weight[:, 0], -torch.inf)
    bias[[5, 6, 250, 399]] = 3
    target = torch.tensor([[250, 7, -100]], device=device)
    result = thinops.linear_log_probs(x, target, weight, bias.requires_grad_())
    assert result.log_probs[0].tolist() == pytest.approx([-math.log(4), -math.inf, 0])
    assert [t.item() for t in result[1:]] == pytest.approx([math.log(4), 3 + math.log(4), 5])
    (result.log_probs[0, 0] + result.entropy).backward()
    assert bias.grad.nonzero().flatten().tolist() == [5, 6, 250, 399]
    assert bias.grad[[5, 250]].tolist() == [-0.25, 0.75]


def test_small_gradient_of_a_confident_row(device):
    x = torch.ones(1, 8, dtype=torch.bfloat16, device=device)
    weight, bias = trainable(torch.cat([x, 0 * x]), x.new_zeros(2))
    target = torch.zeros(1, dtype=torch.int64, device=device)
    thinops.linear_log_probs(x, target, weight, bias).log_probs.backward()
    assert bias.grad.tolist() == pytest.approx([3.354e-4, -3.354e-4], rel=2**-8)


@pytest.mark.parametrize("output", range(3))
@pytest.mark.parametrize("wanted", [0, 2, 3], ids=["x", "weight", "bias"])
def test_one_output_and_one_gradient(device, output, wanted):
    inputs = list(head((9,), 40, 16, torch.bfloat16, device))
    gradients = []
    for function, leaves in (
        (thinops.linear_log_probs, inputs),
        (reference.linear_log_probs, doubled(inputs)),
        (reference.linear_log_probs, inputs),
    ):
        total = function(*leaves[:wanted], leaves[wanted].requires_grad_(), *leaves[wanted + 1 :])
        gradients += torch.autograd.grad(total[output].sum(), leaves[wanted])
    assert_accurate("gradient", *gradients, 3)


def test_ignored_rows_may_hold_nan(device, dtype):
    x, target, weight, bias = head((9,), 40, 16, dtype, device)
    target[3] = -100
    results = []
    for value in (0.0, torch.nan):
        x[3] = value
        leaves = trainable(x, weight, bias)
        outputs = thinops.linear_log_probs(leaves[0], target, *leaves[1:])
        incoming = torch.where(target == -100, value, 1.0)
        results.append([*outputs, *torch.autograd.grad(outputs[:3], leaves, [incoming] * 3)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(("rows", "several"), [(0, ()), (0, (2,)), (3, (0,))])
def test_no_rows_or_no_targets(device, dtype, rows, several, deterministic):
    x, _, weight, bias = head((rows,), 11, 8, dtype, device)
    compare_log_probs((x, targets((rows, *several), 11, device), weight, bias), {})


def test_tiny_incoming_gradients_survive_fp16(device):
    """The gradient of the logits is below fp16's range, and those of large weights are not."""
    x, target, weight, _ = head((9,), 400, 16, torch.float16, device)
    inputs = x / 1024, target, weight * 1024
    ours, exact = trainable(*inputs), trainable(*doubled(inputs))
    total = thinops.linear_log_probs(*ours)[0].sum() + reference.linear_log_probs(*exact)[0].sum()
    (total * 2.0**-22).backward()
    assert_accurate("dx", ours[0].grad, exact[0].grad, exact[0].grad, noise=1e-7)


def test_autocast(device):
    inputs = head((9,), 40, 16, torch.float32, device)
    with torch.autocast(device.type, torch.bfloat16):
        result = thinops.linear_log_probs(*inputs)
    halves = (t.bfloat16() if t.is_floating_point() else t for t in inputs)
    torch.testing.assert_close(result, thinops.linear_log_probs(*halves), rtol=0, atol=0)


def test_bad_target(device, path):
    x, _, weight, _ = trainable(*head((3,), 10, 8, torch.bfloat16, device))
    target = torch.tensor([[0, 1], [2, 10], [-1, -100]], device=device)
    if path == "cpu":
        with pytest.raises(ValueError, match=r"target must be a class in \[0, 10\).*got 10"):
            thinops.linear_log_probs(x, target, weight)
        return
    log_probs = thinops.linear_log_probs(x, target, weight).log_probs
    log_probs.sum().backward()
    assert log_probs.isnan().tolist() == [[False, False], [False, True], [True, False]]
    assert x.grad.isnan().all(1).tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"target": torch.zeros(5, 2).long()}, ValueError, r"target must have the shape"),
        ({"target": torch.zeros(4)}, TypeError, "target must be int32 or int64"),
        ({"target": [1, 2, 3, 4]}, TypeError, "target must be a tensor"),
        ({"logit_scale": torch.ones(())}, TypeError, "logit_scale must be a number"),
        ({"logit_scale": math.inf}, ValueError, "logit_scale must be finite"),
        ({"logit_softcapping": 0}, ValueError, "logit_softcapping must be positive"),
        ({"memory_budget": 0}, ValueError, "memory_budget must be at least 1"),
        ({"ignore_index": None}, TypeError, "ignore_index must be an integer"),
    ],
)
def test_errors(changes, error, message):
    inputs = head((4,), 10, 8, torch.float32, "cpu")
    arguments = dict(zip(("x", "target", "weight", "bias"), inputs, strict=True))
    with pytest.raises(error, match=message):
        thinops.linear_log_probs(**arguments | changes)
