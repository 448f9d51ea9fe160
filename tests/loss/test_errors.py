import math

import pytest
import torch

import thinops
from tests.loss.helpers import head, trainable
from thinops._extension import C


def call(kind, device, **changes):
    x, target, weight, bias = head((4,), 10, 8, torch.float32, device)
    if kind == "logits":
        return thinops.cross_entropy(**{"logits": x @ weight.T, "target": target} | changes)
    arguments = {"x": x, "target": target, "weight": weight, "bias": bias}
    return thinops.linear_cross_entropy(**arguments | changes)


@pytest.fixture(params=["logits", "linear"])
def kind(request):
    return request.param


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"target": [0, 1, 2, 3]}, TypeError, "target must be a tensor"),
        ({"target": torch.zeros(4)}, TypeError, "target must be int32 or int64, got float32"),
        ({"target": torch.zeros(5).long()}, ValueError, r"target must .* \(4,\), got \(5,\)"),
        ({"reduction": "batchmean"}, ValueError, "reduction must be"),
        ({"ignore_index": None}, TypeError, "ignore_index must be"),
        ({"ignore_index": None, "shift": 1}, TypeError, "ignore_index must be"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be between 0 and 1"),
        ({"label_smoothing": "a"}, TypeError, "label_smoothing must be a number"),
        ({"logit_scale": math.nan}, ValueError, "logit_scale must be finite"),
        ({"logit_softcapping": 0}, ValueError, "logit_softcapping must be positive"),
        ({"logit_softcapping": -1}, ValueError, "logit_softcapping must be positive"),
        ({"logit_softcapping": math.inf}, ValueError, "logit_softcapping must be positive"),
        ({"lse_square_scale": math.inf}, ValueError, "lse_square_scale must be finite"),
        ({"l2warp": 1e39}, ValueError, "l2warp must be finite"),
        ({"l2warp": True}, TypeError, "l2warp must be a number, got a bool"),
        ({"logit_scale": torch.ones((), requires_grad=True)}, TypeError, "logit_scale must be a n"),
        ({"class_weight": torch.ones(9)}, ValueError, r"class_weight must .*\(10\), got \(9\)"),
        ({"class_weight": torch.ones(10).long()}, TypeError, "class_weight must be float16"),
        ({"class_weight": torch.ones(10).requires_grad_()}, NotImplementedError, "no gradient"),
        ({"shift": -1}, ValueError, "shift must be at least 0"),
        ({"shift": 0.5}, TypeError, "shift must be an int"),
        ({"divisor": -2}, ValueError, "divisor must be finite and not negative"),
        ({"divisor": "4"}, TypeError, "divisor must be a number or a tensor"),
        ({"divisor": torch.ones(2)}, ValueError, "divisor must have one element"),
        ({"divisor": 2, "reduction": "sum"}, ValueError, "divisor needs reduction='mean'"),
        ({"process_group": 0}, TypeError, "process_group must be"),
    ],
)
def test_bad_options(kind, changes, error, message):
    with pytest.raises(error, match=message):
        call(kind, "cpu", **changes)


@pytest.mark.parametrize(
    ("kind", "changes", "error", "message"),
    [
        ("logits", {"logits": None}, TypeError, "logits must be a tensor"),
        ("logits", {"logits": torch.zeros(())}, ValueError, "at least one dimension"),
        ("logits", {"logits": torch.zeros(4, 10).double()}, TypeError, "logits has dtype"),
        ("logits", {"logits": torch.zeros(4, 10).long()}, TypeError, "logits must be float16"),
        ("logits", {"logits": torch.zeros(4, 0)}, ValueError, r"class in \[0, 0\)"),
        ("linear", {"x": torch.zeros(4, 8).double()}, TypeError, "x must be float16"),
        ("linear", {"weight": torch.zeros(8, 10)}, ValueError, r"\(\*, 8\), got \(8, 10\)"),
        ("linear", {"weight": torch.zeros(10, 8).half()}, TypeError, "weight must have the dtype"),
        ("linear", {"weight": torch.zeros(10, 8, device="meta")}, ValueError, "on the device of x"),
        ("linear", {"bias": torch.zeros(1)}, ValueError, r"bias must have shape \[V\]"),
        ("linear", {"memory_budget": 0}, ValueError, "memory_budget must be at least 1"),
        ("linear", {"memory_budget": "1GB"}, TypeError, "memory_budget must be an int"),
        ("linear", {"skip_ignored": True, "ignore_index": None}, TypeError, "ignore_index must be"),
        ("linear", {"skip_ignored": True, "l2warp": 0.1}, ValueError, "needs l2warp=0"),
    ],
)
def test_bad_operands(kind, changes, error, message):
    with pytest.raises(error, match=message):
        call(kind, "cpu", **changes)


def test_modules_check_the_reduction_at_once():
    with pytest.raises(ValueError, match="reduction must be"):
        thinops.nn.FusedLinearCrossEntropyLoss(reduction="avg")


@pytest.mark.gpu
def test_target_on_another_device(kind):
    with pytest.raises(ValueError, match="target must be on the device of"):
        call(kind, "cuda", target=torch.zeros(4).long())


@pytest.mark.parametrize("bad", [-1, 10, 2**32 + 1])
def test_checked_target_outside_the_vocabulary(kind, device, value_checks, bad):
    with pytest.raises(ValueError, match=rf"target must be a class in \[0, 10\).* got {bad}"):
        call(kind, device, target=torch.tensor([0, 1, bad, -100], device=device))


@pytest.mark.parametrize("bad", [-1, 10, 2**32 + 1, -(2**63)])
def test_unchecked_target_outside_the_vocabulary_gives_nan(kind, path, device, bad):
    if path == "cpu":
        pytest.skip("the CPU always checks")
    options = {
        "target": torch.tensor([0, 1, bad, -100], device=device),
        "class_weight": torch.ones(10, device=device),
    }
    (rows,) = trainable(torch.randn(4, 10 if kind == "logits" else 8, device=device))
    options["logits" if kind == "logits" else "x"] = rows
    assert call(kind, device, **options).isnan()
    loss = call(kind, device, reduction="none", **options)
    loss.sum().backward()
    assert loss.isnan().tolist() == rows.grad.isnan().any(1).tolist() == [False, False, True, False]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("statistics", torch.zeros(3, 9)),
        ("statistics", torch.zeros(9, 4).T),
        ("incoming", torch.zeros(3)),
        ("factors", torch.zeros(1)),
        ("column_sums", torch.zeros(9)),
        ("dlogits", torch.zeros(4, 9)),
        ("dlogits", torch.zeros(10).expand(4, 10)),
    ],
)
def test_binding_checks_its_buffers(name, value):
    logits = torch.zeros(4, 10)
    buffers = {
        "statistics": torch.ones(4, 9),
        "dlogits": torch.empty_like(logits),
        "incoming": torch.ones(4),
        "factors": torch.ones(2),
        "column_sums": torch.zeros(10),
    } | {name: value}
    options = {"first_class": 0, "classes": 10, "ignore_index": -100, "logit_scale": 1.0}
    options |= dict.fromkeys(
        ["label_smoothing", "logit_softcapping", "lse_square_scale", "l2warp"], 0.0
    )
    with pytest.raises(ValueError, match=name):
        C.loss_gradient(logits=logits, target=torch.zeros(4).long(), **buffers, **options)
