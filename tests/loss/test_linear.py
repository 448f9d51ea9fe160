from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import thinops
from tests.accuracy import STRIDINGS, assert_accurate, compare, restride
from tests.loss.helpers import (
    OPTIONS,
    budget_for,
    compare_linear,
    doubled,
    head,
    option_sets,
    trainable,
)
from thinops._extension import C
from thinops.ops import linear_cross_entropy
from thinops.reference import loss as reference


@pytest.fixture(params=[None, 4], ids=["whole", "chunks"])
def budget(request):
    """Gives the memory budget for a weight: all rows at once, or four at a time."""
    return lambda weight: request.param and budget_for(request.param, weight)


@pytest.mark.parametrize("name", OPTIONS)
def test_options(device, dtype, budget, name):
    inputs = head((2, 7), 203, 24, dtype, device)
    compare_linear(inputs, OPTIONS[name], memory_budget=budget(inputs[2]))


# Hopper's kernel takes 8192 to 262144 classes, and also forms dbias up to 131072.
@pytest.mark.parametrize("classes", [2, 8, 8192, 50257, 131072, 131073, 262144, 262145])
def test_vocabulary_sizes(path, device, dtype, launches, classes):
    inputs = head((3,), classes, 8, dtype, device)
    compare_linear(inputs, {"reduction": "sum"}, memory_budget=budget_for(2, inputs[2]))
    fused = path == "sm90" and dtype != torch.float32 and 8192 <= classes <= 262144
    assert ("fwd_bwd_sm90" in launches()) == fused


@pytest.mark.parametrize("path", ["sm90"], indirect=True)
@pytest.mark.parametrize("multiprocessors", [1, 2])
def test_a_device_without_room_for_a_cluster(device, launches, multiprocessors):
    """Only the emulator's device has no room, when it is cut to one multiprocessor."""
    C.limit_multiprocessors(multiprocessors)
    try:
        inputs = head((3,), 8192, 8, torch.bfloat16, device)
        compare_linear(inputs, {"reduction": "sum"}, memory_budget=budget_for(2, inputs[2]))
    finally:
        C.limit_multiprocessors(0)
    assert ("fwd_bwd_sm90.cu" in launches()) == (multiprocessors > 1 or device.type == "cuda")


@pytest.mark.parametrize("name", [*OPTIONS, "all_on_hopper"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_options_on_long_rows(device, name, has_bias):
    """Enough rows that each cluster goes round its ring of them, on the hardware too."""
    rows = 2000 if device.type == "cuda" else 17
    x, target, weight, bias = head((rows,), 8203, 8, torch.float16, device)
    options = dict(OPTIONS.get(name, OPTIONS["all_none"]))
    if name == "all_on_hopper":
        del options["logit_softcapping"], options["class_weight"]
    if name != "l2warp":
        options.pop("l2warp", None)
    compare_linear((x, target, weight, bias if has_bias else None), options)


def test_long_rows_with_masked_classes_and_spoilt_rows(device):
    x, target, weight, bias = head((9,), 9000, 8, torch.bfloat16, device)
    bias[1:8000] = -torch.inf
    target[:] = torch.tensor([0, 8999, -100] * 3)
    compare_linear((x, target, weight, bias), {"reduction": "none"})
    x[1:3] = torch.nan
    loss = thinops.linear_cross_entropy(x.requires_grad_(), target, weight, reduction="none")
    loss.sum().backward()
    assert loss.isnan().tolist() == x.grad.isnan().any(1).tolist() == [i == 1 for i in range(9)]


@given(
    shape=st.lists(st.integers(2, 4), min_size=1, max_size=3),
    classes=st.integers(16, 700),
    width=st.integers(8, 70),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
    options=option_sets(),
    striding=st.sampled_from(STRIDINGS),
    chunk=st.integers(1, 20),
    has_bias=st.booleans(),
    skip=st.booleans(),
)
def test_option_combinations(
    device, shape, classes, width, dtype, options, striding, chunk, has_bias, skip
):
    torch.manual_seed(classes)
    shape[-1] += options.get("shift", 0)
    x, target, weight, bias = (
        restride(t, striding) for t in head(shape, classes, width, dtype, device)
    )
    if dtype != torch.float32:
        options.pop("l2warp", None)  # two roundings of the logits may choose different maxima
    compare_linear(
        (x, target, weight, bias if has_bias else None),
        options,
        memory_budget=budget_for(chunk, weight),
        skip_ignored=skip and "l2warp" not in options,
    )


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("chunk", [300, 1100])
def test_many_rows(device, reduction, chunk):
    inputs = head((1100,), 24, 16, torch.bfloat16, device)
    compare_linear(inputs, {"reduction": reduction}, memory_budget=budget_for(chunk, inputs[2]))


@pytest.mark.parametrize("name", ["plain", "smoothing", "cap", "z_loss", "weights", "none"])
def test_small_budget_beside_a_large_weight(device, dtype, name, launches, monkeypatch):
    """The logits are formed again in slices of the vocabulary."""
    monkeypatch.setattr(linear_cross_entropy, "_CACHED_ELEMENTS", 0)
    inputs = head((5,), 1203, 8, dtype, device)
    compare_linear(inputs, OPTIONS[name], memory_budget=budget_for(4, inputs[2]))
    launched = launches()
    assert not launched or "linear_bwd_kernel" in launched


@pytest.mark.parametrize("scale", [2.0**-12, 2.0**12])
def test_kept_fp16_rows_take_any_incoming_gradient(device, scale):
    """In fp16, x times this incoming gradient would underflow or overflow."""
    x, target, weight, _ = head((9,), 40, 16, torch.float16, device)
    inputs = x * 64, target, weight / 64
    ours, exact = trainable(*inputs), trainable(*doubled(inputs))
    loss = thinops.linear_cross_entropy(*ours) + reference.linear_cross_entropy(*exact)
    (loss * scale / 8).backward()
    assert_accurate("dweight", ours[2].grad, exact[2].grad, exact[2].grad, noise=1e-2 * scale)


@pytest.mark.large
@pytest.mark.parametrize("classes", [32000, 50257])
@pytest.mark.parametrize("chunk", [512, 2048])
def test_model_sized(device, dtype, classes, chunk):
    if device.type == "cpu":
        pytest.skip("too slow on the CPU")
    inputs = head((2, 700), classes, 512, dtype, device)
    compare_linear(inputs, {"reduction": "sum"}, memory_budget=budget_for(chunk, inputs[2]))


def constant(values, dtype, device):
    return torch.tensor(values, dtype=dtype, device=device, requires_grad=True)


def test_small_gradient_of_a_confident_row(device):
    x, weight, bias = (constant(v, torch.bfloat16, device) for v in ([[1]], [[8], [0]], [0, 0]))
    loss = thinops.linear_cross_entropy(x, torch.tensor([0], device=device), weight, bias)
    loss.backward()
    assert loss.item() == pytest.approx(3.354e-4, rel=1e-3)
    assert bias.grad.tolist() == pytest.approx([-3.354e-4, 3.354e-4], rel=2**-8)


@pytest.mark.parametrize("memory_budget", [1, None])
def test_incoming_gradient_per_row(device, dtype, memory_budget):
    x, weight = constant([[1], [1]], dtype, device), constant([[0], [0]], dtype, device)
    target = torch.tensor([0, 1], device=device)
    options = {"reduction": "none", "memory_budget": memory_budget}
    thinops.linear_cross_entropy(x, target, weight, **options).backward(target.float())
    assert weight.grad.flatten().tolist() == [0.5, -0.5]


def test_dweight_is_summed_in_fp32(device):
    x = torch.ones(1024, 1, dtype=torch.bfloat16, device=device)
    weight, bias = (constant(v, torch.bfloat16, device) for v in ([[0], [0]], [0, 0]))
    target = torch.zeros(1024, dtype=torch.int64, device=device)
    thinops.linear_cross_entropy(
        x, target, weight, bias, reduction="sum", memory_budget=1
    ).backward()
    assert weight.grad.flatten().tolist() == bias.grad.tolist() == [-512, 512]


@pytest.mark.parametrize("rows", [0, 9])
@pytest.mark.parametrize("skip", [False, True])
def test_no_row_counts(device, dtype, budget, rows, skip, deterministic):
    x, target, weight, bias = trainable(*head((rows,), 11, 8, dtype, device))
    options = {"memory_budget": budget(weight), "skip_ignored": skip}
    loss = thinops.linear_cross_entropy(x, target.fill_(-100), weight, bias, **options)
    loss.backward()
    assert loss == 0
    assert all(torch.equal(t.grad, torch.zeros_like(t)) for t in (x, weight, bias))


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_ignored_rows_drop_a_non_finite_incoming_gradient(device, dtype, budget, reduction):
    x, target, weight, bias = trainable(*head((9,), 11, 8, dtype, device))
    target[3 if reduction == "none" else 0 :] = -100
    options = {"reduction": reduction, "memory_budget": budget(weight)}
    loss = thinops.linear_cross_entropy(x, target, weight, bias, **options)
    clean, spoilt = (
        torch.autograd.grad(loss, (x, weight, bias), torch.where(loss == 0, value, 1.0), True)
        for value in (0.0, torch.inf)
    )
    torch.testing.assert_close(spoilt, clean, rtol=0, atol=0)


def test_no_features(device, dtype, budget):
    inputs = head((9,), 11, 0, dtype, device)
    compare_linear(inputs, {}, memory_budget=budget(inputs[2]))


@pytest.mark.parametrize("name", ["plain", "none", "all"])
def test_skip_ignored(device, budget, name):
    inputs = head((3, 8), 50, 16, torch.float32, device)
    options = OPTIONS[name] | {"l2warp": 0.0}
    compare_linear(inputs, options, memory_budget=budget(inputs[2]), skip_ignored=True)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("wanted", [0, 2, 3], ids=["x", "weight", "bias"])
def test_one_gradient_alone(device, dtype, budget, reduction, wanted):
    inputs = head((9,), 40, 16, dtype, device)
    options = {"reduction": reduction, "memory_budget": budget(inputs[2])}
    every, one = trainable(*inputs), list(inputs)
    one[wanted].requires_grad_()
    for leaves in (every, one):
        thinops.linear_cross_entropy(*leaves, **options).sum().backward()
    assert torch.equal(one[wanted].grad, every[wanted].grad)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_repeated_backward(device, dtype, budget, reduction):
    x, target, weight, bias = trainable(*head((9,), 40, 16, dtype, device))
    options = {"reduction": reduction, "memory_budget": budget(weight)}
    loss = thinops.linear_cross_entropy(x, target, weight, bias, **options).sum()
    first, tripled, again = (
        torch.autograd.grad(factor * loss, (x, weight, bias), retain_graph=True)
        for factor in (1, 3, 1)
    )
    torch.testing.assert_close(again, first, rtol=0, atol=0)
    torch.testing.assert_close(tripled, [3 * g for g in first], rtol=0.03, atol=0.05)


def test_tied_weights(device, budget):
    tokens, target, table, _ = head((12,), 30, 16, torch.float32, device)
    tokens = torch.randint_like(target, 30)
    options = {"memory_budget": budget(table)}
    compare(
        lambda table: thinops.linear_cross_entropy(table[tokens], target, table, **options),
        lambda table: reference.linear_cross_entropy(table[tokens], target, table),
        table,
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, budget, reentrant):
    inputs = head((9,), 40, 16, torch.float32, device)

    def loss(*inputs):
        return thinops.linear_cross_entropy(*inputs, memory_budget=budget(inputs[2]))

    direct, recomputed = trainable(*inputs), trainable(*inputs)
    loss(*direct).backward()
    checkpoint(loss, *recomputed, use_reentrant=reentrant).backward()
    torch.testing.assert_close([t.grad for t in recomputed], [t.grad for t in direct])


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_autocast_with_fp32_weights(device, budget, half, reduction):
    inputs = head((9,), 40, 16, torch.float32, device)
    options = {"reduction": reduction, "memory_budget": budget(inputs[2].to(half))}
    masters = trainable(*inputs)
    halves = trainable(*(t.to(half) if t.is_floating_point() else t for t in inputs))
    with torch.autocast(device.type, half):
        loss = thinops.linear_cross_entropy(*masters, **options)
    expected = thinops.linear_cross_entropy(*halves, **options)
    (loss.sum() + expected.sum()).backward()
    assert torch.equal(loss, expected)
    assert all(torch.equal(masters[i].grad, halves[i].grad.float()) for i in (0, 2, 3))


@pytest.mark.parametrize("class_weight", [1e-3, 1.0, 1e3])
def test_loss_scaling_keeps_tiny_fp16_gradients(device, budget, class_weight):
    """Unscaled, every gradient here is below the smallest fp16 number."""
    inputs = head((9,), 400, 16, torch.float16, device)
    options = {
        "divisor": 2.0**30 * class_weight,
        "class_weight": torch.full((400,), class_weight, device=device),
    }
    ours = trainable(*inputs)
    exact = trainable(*(t.double() if t.is_floating_point() else t for t in inputs))
    loss = thinops.linear_cross_entropy(*ours, memory_budget=budget(ours[2]), **options)
    ((loss + reference.linear_cross_entropy(*exact, **options)) * 2.0**30).backward()
    for i in (0, 2, 3):
        assert_accurate(f"gradient {i}", ours[i].grad, exact[i].grad, exact[i].grad, noise=1e-3)


def test_grad_scaler_backs_off_and_then_trains(device, budget):
    x, target, weight, _ = head((16,), 20, 16, torch.float32, device)
    optimiser = torch.optim.SGD([weight.requires_grad_()], lr=1.0)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**22)
    before = F.cross_entropy(x @ weight.T, target)
    for _ in range(16):
        with torch.autocast(device.type, torch.float16):
            loss = thinops.linear_cross_entropy(
                x, target, weight, memory_budget=budget(weight.half())
            )
        optimiser.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
    assert 2.0**14 < scaler.get_scale() < 2.0**22
    assert F.cross_entropy(x @ weight.T, target) < before / 2


def gradients(x, target, weight, bias, **options):
    leaves = trainable(x, weight, bias)
    loss = thinops.linear_cross_entropy(leaves[0], target, *leaves[1:], **options)
    return loss, *torch.autograd.grad(loss.sum(), leaves)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("classes", [203, 8192])
def test_ignored_rows_may_hold_anything(device, dtype, budget, classes, reduction):
    x, target, weight, bias = head((6,), classes, 12, dtype, device)
    target[1] = target[4] = -100
    options = {"memory_budget": budget(weight), "reduction": reduction}
    expected = gradients(x, target, weight, bias, **options)
    x[1], x[4, 3] = torch.nan, torch.inf
    torch.testing.assert_close(gradients(x, target, weight, bias, **options), expected)
    x[0, 0] = torch.nan
    assert gradients(x, target, weight, bias, **options)[2].isnan().any()


@pytest.mark.parametrize("options", [{}, {"shift": 1}, {"skip_ignored": True}], ids=str)
@pytest.mark.parametrize("ignore_index", [2**32, -(2**32), 2**53 + 1, 2**63 - 1])
def test_an_ignore_index_that_no_target_can_hold(device, budget, ignore_index, options):
    x, _, weight, bias = head((6,), 11, 8, torch.float32, device)
    target = torch.zeros(6, dtype=torch.int32, device=device)
    options = options | {"memory_budget": budget(weight)}
    torch.testing.assert_close(
        gradients(x, target, weight, bias, ignore_index=ignore_index, **options),
        gradients(x, target.long(), weight, bias, **options),
    )


def test_fp16_accumulation_may_be_allowed(device, budget, request):
    switch = partial(setattr, torch.backends.cuda.matmul, "allow_fp16_accumulation")
    switch(True)
    request.addfinalizer(lambda: switch(False))
    inputs = head((14,), 203, 24, torch.float16, device)
    compare_linear(inputs, {}, memory_budget=budget(inputs[2]))
    assert torch.backends.cuda.matmul.allow_fp16_accumulation
