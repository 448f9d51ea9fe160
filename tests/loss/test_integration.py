import functools
import pickle

import pytest
import torch

import thinops
from tests import integration
from tests.loss.helpers import OPTIONS, budget_for, head, realise, targets, trainable

# Between them, these reach every registered op and every way of forming the gradients.
CALLS = ["logits", "logits_all", "inplace", "kept", "formed", "formed_fp16", "recomputed"]
CALLS += ["kept_fp16", "scanned", "log_probs", "log_probs_fp16", "divergence", "divergence_none"]


def call_log_probs(x, target, weight, bias):
    several = torch.stack([target, target.flip(1)], -1)
    result = thinops.linear_log_probs(x, several, weight, bias, logit_softcapping=3.0, shift=1)
    return result.log_probs.sum(-1) + result.entropy + result.lse + result.argmax


def call_divergence(x, target, weight, bias, **options):
    teacher = x.flip(0), weight.flip(0)
    return thinops.linear_divergence(x, weight, *teacher, bias=bias, mask=target >= 0, **options)


def make_call(name, device):
    options = OPTIONS["all_none" if name in ("logits_all", "recomputed") else "divisor"]
    options = realise(options, 45, device) | {"return_z_loss": False}
    if name.startswith("logits") or name == "inplace":
        options["inplace_backward"] = name == "inplace"
        inputs = torch.randn(2, 6, 45, device=device), targets((2, 6), 45, device)
        return lambda logits, target: thinops.cross_entropy(2 * logits, target, **options), inputs
    inputs = head((2, 6), 45, 16, torch.float16 if "fp16" in name else torch.float32, device)
    budget = None if name.startswith("kept") else budget_for(5, inputs[2])
    if name.startswith("log_probs"):
        return call_log_probs, inputs
    if name.startswith("divergence"):
        options = {"beta": 0.5, "reduction": "none"} if "none" in name else {"temperature": 2.0}
        return functools.partial(call_divergence, **options), inputs
    options = {"reduction": "none"} if name == "scanned" else options
    return functools.partial(thinops.linear_cross_entropy, memory_budget=budget, **options), inputs


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    """Tracing does not depend on the path."""
    return torch.device(request.param)


@pytest.mark.parametrize("name", CALLS)
def test_compiles(place, name):
    function, inputs = make_call(name, place)
    integration.assert_compiles(function, *inputs)


@pytest.mark.parametrize("name", ["logits_all", "kept", "formed", "log_probs", "divergence"])
def test_compiles_with_dynamic_shapes(name):
    function, inputs = make_call(name, "cpu")
    integration.assert_compiles(function, *inputs, dynamic=True)


def test_compiles_when_skipping_ignored_rows():
    function, inputs = make_call("kept", "cpu")
    integration.assert_compiles(functools.partial(function, skip_ignored=True), *inputs)
    integration.assert_compiles(
        lambda *inputs: thinops.linear_log_probs(*inputs, skip_ignored=True).log_probs, *inputs
    )


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(place, name):
    function, inputs = make_call(name, place)
    integration.assert_opcheck(function, *inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_replays_without_synchronising(name):
    function, inputs = make_call(name, "cuda")
    integration.assert_replays(function, *inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["kept", "scanned", "log_probs", "divergence"])
def test_replays_with_fused_logits(name):
    function, _ = make_call(name, "cuda")
    integration.assert_replays(function, *head((2, 150), 3000, 16, torch.bfloat16, "cuda"))


@pytest.mark.parametrize("name", CALLS)
def test_no_second_derivative(name):
    function, inputs = make_call(name, "cpu")
    integration.assert_no_second_derivative(function, *inputs)


@pytest.mark.parametrize("name", CALLS)
def test_repeats_bit_for_bit_and_leaves_inputs_alone(device, name, deterministic):
    function, inputs = make_call(name, device)
    results = []
    for _ in range(2):
        leaves = trainable(*inputs)
        loss = function(*leaves)
        loss.sum().backward()
        torch.testing.assert_close(leaves, list(inputs), rtol=0, atol=0)
        results.append([loss, *(x.grad for x in leaves)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_meta_tensors():
    x, target, weight, bias = trainable(
        *(t.to("meta") for t in head((2, 6), 45, 16, torch.float32, "cpu"))
    )
    loss = thinops.linear_cross_entropy(x, target, weight, bias, reduction="none")
    loss.sum().backward()
    assert (loss.shape, weight.grad.shape) == ((2, 6), (45, 16))


def test_modules_pass_on_their_options():
    x, target, weight, bias = head((2, 6), 45, 16, torch.float32, "cpu")
    options = realise(OPTIONS["all"], 45, "cpu")
    divisor = options.pop("divisor")
    for module, function, inputs in (
        (thinops.nn.FusedCrossEntropyLoss, thinops.cross_entropy, (x @ weight.T, target)),
        (
            thinops.nn.FusedLinearCrossEntropyLoss,
            thinops.linear_cross_entropy,
            (x, target, weight, bias),
        ),
    ):
        criterion = pickle.loads(pickle.dumps(module(**options)))
        expected = function(*inputs, divisor=divisor, **options)
        torch.testing.assert_close(criterion(*inputs, divisor=divisor), expected, rtol=0, atol=0)
        assert list(criterion.state_dict()) == ["class_weight"]
        assert not module().state_dict()


def test_module_compiles():
    _, inputs = make_call("kept", "cpu")
    integration.assert_compiles(thinops.nn.FusedLinearCrossEntropyLoss(shift=1), *inputs)
