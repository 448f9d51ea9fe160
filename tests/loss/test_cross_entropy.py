import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import thinops
from tests.accuracy import STRIDINGS, restride
from tests.loss.helpers import OPTIONS, compare_plain, option_sets, realise, targets
from thinops.reference import loss as reference


def random_logits(shape, dtype, device):
    return (3 * torch.randn(shape, device=device)).to(dtype)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_reference_is_torchs_loss(reduction):
    logits, target = torch.randn(9, 11, dtype=torch.float64), targets((9,), 11, "cpu")
    weight = torch.rand(11, dtype=torch.float64)
    options = {"reduction": reduction, "label_smoothing": 0.3}
    torch.testing.assert_close(
        reference.cross_entropy(logits, target, class_weight=weight, **options),
        F.cross_entropy(logits, target, weight, **options),
    )


@pytest.mark.parametrize("name", OPTIONS)
def test_options(device, dtype, name):
    logits = random_logits((2, 5, 1237), dtype, device)
    compare_plain(logits, targets((2, 5), 1237, device), OPTIONS[name])


@pytest.mark.parametrize("classes", [2, 7, 8, 9, 1024, 32000, 50257, 262144])
def test_vocabulary_sizes(device, dtype, classes):
    logits = random_logits((3, classes), dtype, device)
    compare_plain(logits, targets((3,), classes, device, ignored=0), {"reduction": "none"})


@pytest.mark.parametrize("name", ["plain", "l2warp", "all_none"])
def test_half_precision_logits_get_fp32_arithmetic(device, name):
    """Plain PyTorch in bf16 is too coarse a yardstick to show this."""
    logits, target = random_logits((6, 20011), torch.bfloat16, device), targets((6,), 20011, device)
    options = realise(OPTIONS[name], 20011, device) | {"return_z_loss": False}
    ours, exact = logits.clone().requires_grad_(), logits.double().requires_grad_()
    loss = thinops.cross_entropy(ours, target, **options)
    expected = reference.cross_entropy(exact, target, **options)
    torch.testing.assert_close(loss, expected.float())
    (loss.sum() + expected.sum()).backward()
    torch.testing.assert_close(ours.grad.double(), exact.grad, rtol=2**-8, atol=1e-9)


@given(
    shape=st.lists(st.integers(1, 4), min_size=1, max_size=4),
    classes=st.integers(2, 3000),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
    options=option_sets(),
    striding=st.sampled_from(STRIDINGS),
)
def test_option_combinations(device, shape, classes, dtype, options, striding):
    torch.manual_seed(classes)
    shape[-1] += options.get("shift", 0)
    logits = restride(random_logits((*shape, classes), dtype, device), striding)
    compare_plain(logits, targets(shape, classes, device), options, noise=1e-6)


@pytest.mark.parametrize("striding", STRIDINGS)
def test_strides(device, dtype, striding):
    logits = restride(random_logits((7, 333), dtype, device), striding)
    target = restride(targets((7,), 333, device).int(), striding)
    compare_plain(logits, target, OPTIONS["all_none"] | {"shift": 0})


def test_expanded_inputs_and_incoming_gradient(device):
    row = torch.randn(50, device=device, requires_grad=True)
    target = torch.tensor(3, device=device).expand(4)
    weight = torch.tensor(2.0, device=device).bfloat16().expand(50)
    options = {"reduction": "none", "class_weight": weight, "inplace_backward": True}
    thinops.cross_entropy(row.expand(4, 50), target, **options).sum().backward()
    torch.testing.assert_close(row.grad, 8 * (row.softmax(0) - F.one_hot(target[0], 50)))


def test_one_row_without_leading_dimensions(device):
    compare_plain(torch.randn(19, device=device), torch.tensor(4, device=device), OPTIONS["none"])


def test_many_rows_are_summed_by_several_blocks(device):
    logits = torch.randn(4200, 3, device=device)
    compare_plain(logits, targets((4200,), 3, device), OPTIONS["z_loss"] | OPTIONS["weights"])


def test_large_logits_keep_small_losses(device):
    logits = 64 * torch.randn(8, 500, device=device) + 1000
    compare_plain(logits, logits.argmax(1), {"reduction": "none"}, noise=2e-7)


def test_masked_logits(device, dtype):
    logits = random_logits((2, 140000), dtype, device)
    logits[0, :135000] = -math.inf
    logits[1, 100:] = torch.finfo(dtype).min
    ours, exact = logits.clone().requires_grad_(), logits.double().requires_grad_()
    target = torch.tensor([139999, 0], device=device)
    loss, expected = thinops.cross_entropy(ours, target), F.cross_entropy(exact, target)
    torch.testing.assert_close(loss, expected.float())
    (loss + expected).backward()
    torch.testing.assert_close(ours.grad, exact.grad.to(dtype))


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_non_finite_logit_spoils_its_row_unless_that_is_ignored(device, value):
    logits = torch.zeros(3, 40, device=device)
    logits[:2, 17] = value
    target = torch.tensor([0, -100, 0], device=device)
    loss = thinops.cross_entropy(logits.requires_grad_(), target, reduction="none")
    loss.sum().backward()
    expected = torch.tensor([math.nan, 0, math.log(40)], device=device)
    torch.testing.assert_close(loss, expected, equal_nan=True)
    assert logits.grad[0].isnan().all()
    assert not logits.grad[1].any()


def test_cap_sees_no_padding(device, dtype):
    logits, target = torch.zeros(1, 3, dtype=dtype, device=device), torch.tensor([0], device=device)
    loss = thinops.cross_entropy(logits, target, logit_softcapping=1)
    assert loss.item() == pytest.approx(math.log(3))


@pytest.mark.parametrize("rows", [0, 5])
@pytest.mark.parametrize(("reduction", "expected"), [("mean", math.nan), ("sum", 0)])
def test_no_row_counts(device, rows, reduction, expected):
    logits = torch.randn(rows, 9, device=device, requires_grad=True)
    target = torch.full((rows,), -100, device=device)
    loss = thinops.cross_entropy(logits, target, reduction=reduction)
    loss.backward()
    assert loss.item() == pytest.approx(expected, nan_ok=True)
    assert torch.equal(logits.grad, torch.zeros_like(logits))


def test_ignore_index_may_be_a_class(device):
    compare_plain(
        torch.randn(6, 3, device=device), torch.arange(6, device=device) % 3, {"ignore_index": 1}
    )


@pytest.mark.parametrize("tied", [(0, 1), (3, 2500), (2990, 3000)])
def test_l2warp_takes_the_first_of_tied_maxima(device, tied):
    logits = restride(torch.zeros(2, 3001, device=device), "misaligned")
    logits[:, list(tied)] = 4
    target = torch.full((2,), -100, device=device)
    thinops.cross_entropy(logits.requires_grad_(), target, reduction="sum", l2warp=0.25).backward()
    expected = torch.zeros_like(logits)
    expected[:, tied[0]] = 0.5
    assert torch.equal(logits.grad, expected)


@pytest.mark.parametrize("shift", [1, 3, 9])
def test_shift_scores_later_targets(device, shift):
    logits, target = torch.randn(2, 6, 10, device=device), targets((2, 6), 10, device)
    loss = thinops.cross_entropy(logits, target, shift=shift, reduction="none")
    sliced = thinops.cross_entropy(logits[:, :-shift], target[:, shift:], reduction="none")
    torch.testing.assert_close(loss[:, :-shift], sliced)
    assert not loss[:, -shift:].any()


@pytest.mark.parametrize("kind", [int, lambda count: count, torch.Tensor.cpu])
def test_micro_batches_add_up(device, kind):
    logits, target = (
        torch.randn(12, 30, device=device, requires_grad=True),
        targets((12,), 30, device),
    )
    divisor = kind((target != -100).sum())
    parts = zip(logits.split(5), target.split(5), strict=True)
    loss = sum(thinops.cross_entropy(*part, divisor=divisor) for part in parts)
    whole = F.cross_entropy(logits, target)
    torch.testing.assert_close(loss, whole)
    torch.testing.assert_close(*(torch.autograd.grad(y, logits) for y in (loss, whole)))


@pytest.mark.parametrize("striding", ["contiguous", "misaligned"])
def test_inplace_backward(device, dtype, striding):
    logits = restride(random_logits((5, 9001), dtype, device), striding).requires_grad_()
    target = targets((5,), 9001, device)
    before = logits.detach().clone()
    (expected,) = torch.autograd.grad(thinops.cross_entropy(logits, target), logits)
    assert torch.equal(logits, before)
    loss = thinops.cross_entropy(logits, target, inplace_backward=True)
    (gradient,) = torch.autograd.grad(loss, logits, retain_graph=True)
    assert gradient.data_ptr() == logits.data_ptr()
    assert torch.equal(gradient, expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_lazily_negated_logits(device):
    logits = torch.randn(4, 9, dtype=torch.complex64, device=device).conj().imag
    compare_plain(logits, targets((4,), 9, device), {}, inplace_backward=True)


@pytest.mark.gpu
def test_more_than_2_to_the_32_logits():
    logits = torch.zeros(35793, 120000, dtype=torch.bfloat16, device="cuda")
    target = torch.full((35793,), 119999, device="cuda")
    logits[-1, -1] = 100
    options = {"reduction": "none", "inplace_backward": True}
    loss = thinops.cross_entropy(logits.requires_grad_(), target, **options)
    torch.testing.assert_close(loss[:-1], torch.full_like(loss[:-1], 11.695247))
    assert loss[-1] == 0
    (gradient,) = torch.autograd.grad(loss.sum(), logits)
    assert torch.equal(gradient[-2], gradient[0])
    assert gradient[0, 0].item() == pytest.approx(1 / 120000, rel=1e-2)
    assert gradient[-1].abs().max() < 1e-30
    del logits, gradient, loss
    torch.cuda.empty_cache()
