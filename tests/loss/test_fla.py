"""fla's signatures, with every argument given by position as its contract orders them."""

import importlib

import pytest
import torch

import thinops
from tests.accuracy import compare
from tests.loss.helpers import head, pair, targets
from thinops.compat._install import uninstall
from thinops.reference import loss as reference

SHARED = {"ignore_index": 3, "label_smoothing": 0.1, "logit_scale": 0.5, "logit_softcapping": 2.0}


@pytest.fixture(scope="module")
def fla():
    thinops.compat.install()
    yield lambda name="": importlib.import_module(f"fla.modules{name}")
    uninstall()


def test_cross_entropy(fla):
    inputs = torch.randn(9, 7), torch.arange(9) % 7

    def expected(reduction):
        options = SHARED | {"lse_square_scale": 0.01, "return_z_loss": True}
        return lambda *inputs: reference.cross_entropy(*inputs, reduction=reduction, **options)

    function = fla(".fused_cross_entropy").cross_entropy_loss
    compare(lambda *x: function(*x, 0.1, 0.5, 0.01, 2.0, 3, False, None), expected("none"), *inputs)
    module = fla().FusedCrossEntropyLoss(3, "sum", 0.1, 0.5, 0.01, 2.0, False, None, True)
    compare(module, expected("sum"), *inputs)
    module.reduction = "mean"
    compare(module, expected("mean"), *inputs)


@pytest.mark.parametrize("use_l2warp", [False, True])
def test_linear_cross_entropy(fla, use_l2warp):
    x, _, weight, bias = head((2, 5), 7, 8, torch.float32, "cpu")
    inputs = x, torch.arange(10).view(2, 5) % 7, weight, bias
    arguments = (3, 0.1, 0.5, 2.0, 4, "sum", use_l2warp, 0.25, False, None)

    def expected(*inputs):
        l2warp = 0.25 * use_l2warp
        return reference.linear_cross_entropy(*inputs, reduction="sum", l2warp=l2warp, **SHARED)

    function = fla(".fused_linear_cross_entropy").fused_linear_cross_entropy_loss
    compare(lambda *inputs: function(*inputs, *arguments), expected, *inputs)
    compare(fla().FusedLinearCrossEntropyLoss(*arguments), expected, *inputs)


def test_linear_module_flattens_x_and_target_separately(fla):
    x, target, weight, _ = head((2, 5), 7, 8, torch.float32, "cpu")
    loss = fla().FusedLinearCrossEntropyLoss()(x, target.flatten(), weight)
    torch.testing.assert_close(loss, reference.linear_cross_entropy(x, target, weight))


def test_kl_divergence(fla):
    (x, weight, _), teacher = pair((9,), 7, 8, torch.float32, "cpu")

    def expected(x, weight):
        logits = x @ weight.T, teacher[0].to(x) @ teacher[1].to(x).T
        log_p, log_t = (z.log_softmax(-1) for z in logits)
        return torch.nn.functional.kl_div(log_p, log_t, reduction="batchmean", log_target=True)

    function, module = (
        fla(".fused_kl_div").fused_kl_div_loss,
        fla().FusedKLDivLoss("batchmean", False),
    )
    compare(
        lambda x, w: function(x, teacher[0], w, teacher[1], "batchmean", True), expected, x, weight
    )
    compare(lambda x, w: module(x, teacher[0], w, teacher[1]), expected, x, weight)
    with pytest.raises(NotImplementedError, match="target_x gets no gradient"):
        module(x, teacher[0].requires_grad_(), weight, teacher[1])
    with pytest.raises(ValueError, match="must be 'batchmean'"):
        fla().FusedKLDivLoss("sum")


def test_l2_warp(fla, dtype):
    l2_warp, criterion = fla(".l2warp").l2_warp, fla().FusedCrossEntropyLoss()
    compare(
        lambda logits, target: l2_warp(criterion(logits, target), logits, 0.5),
        lambda logits, target: reference.cross_entropy(logits, target, l2warp=0.5),
        torch.randn(2, 5, 7).to(dtype),
        targets((2, 5), 7, "cpu"),
    )
