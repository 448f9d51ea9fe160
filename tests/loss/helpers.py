"""Inputs and option sets that the losses' tests share."""

from functools import partial

import torch
from hypothesis import strategies as st

import thinops
from tests.accuracy import compare
from thinops.reference import loss as reference

# Each option alone, then all of them together. "class_weight" stands for a random vector.
OPTIONS = {
    "plain": {},
    "sum": {"reduction": "sum"},
    "none": {"reduction": "none"},
    "smoothing": {"label_smoothing": 0.2},
    "scale": {"logit_scale": -1.5},
    "cap": {"logit_softcapping": 2.0},
    "z_loss": {"lse_square_scale": 0.05, "return_z_loss": True},
    "l2warp": {"l2warp": 0.5},
    "weights": {"class_weight": True},
    "shift": {"shift": 2},
    "divisor": {"divisor": 3},
}
OPTIONS["all"] = {k: v for o in OPTIONS.values() for k, v in o.items() if k != "reduction"}
OPTIONS["all_none"] = OPTIONS["all"] | {"divisor": None, "reduction": "none"}


@st.composite
def option_sets(draw):
    names = draw(st.sets(st.sampled_from([name for name in OPTIONS if "all" not in name])))
    options = {k: v for name in sorted(names) for k, v in OPTIONS[name].items()}
    if "reduction" in options:
        options.pop("divisor", None)
    return options


def realise(options, classes, device):
    if "class_weight" not in options:
        return options
    return options | {"class_weight": torch.rand(classes, device=device) + 0.25}


def targets(shape, classes, device, ignored=0.25):
    """The first and last rows count, and have the first and last class."""
    target = torch.randint(classes, shape, device=device)
    target[torch.rand(shape, device=device) < ignored] = -100
    target.view(-1)[:1] = 0
    target.view(-1)[-1:] = classes - 1
    return target


def head(shape, classes, width, dtype, device):
    """x, target, weight and bias, for logits of deviation about 1."""
    x = torch.randn(*shape, width, device=device).to(dtype)
    weight = (torch.randn(classes, width, device=device) / max(width, 1) ** 0.5).to(dtype)
    bias = (torch.randn(classes, device=device) / 2).to(dtype)
    return x, targets(shape, classes, device), weight, bias


def budget_for(rows, weight):
    """Bytes that hold this many rows of logits, padded or not, and fewer than twice as many."""
    classes = len(weight)
    return rows * (classes if classes % 8 == 0 else classes + -classes % 64) * weight.itemsize


def compare_plain(logits, target, options, noise=0.0, **ours):
    options = realise(options, logits.shape[-1], logits.device)
    return compare(
        lambda *inputs: thinops.cross_entropy(*inputs, **options, **ours),
        lambda *inputs: reference.cross_entropy(*inputs, **options),
        logits,
        target,
        noise=noise,
    )


def compare_linear(inputs, options, noise=0.0, **ours):
    x, _, weight, _ = inputs
    options = realise(options, len(weight), x.device)

    def rounded(*inputs):
        """The logits are rounded to x's dtype, so the fp32 loss is only held to that precision."""
        result = thinops.linear_cross_entropy(*inputs, **options, **ours)
        results = result if isinstance(result, tuple) else (result,)
        assert all(y.dtype == torch.float32 for y in results)
        return tuple(y.to(x.dtype) for y in results)

    exact = lambda *inputs: reference.linear_cross_entropy(*inputs, **options)  # noqa: E731
    return compare(rounded, exact, *inputs, noise=noise)


def doubled(tensors):
    return [t.double() if t is not None and t.is_floating_point() else t for t in tensors]


def assert_unrounded(actual, exact):
    """In every dtype, far closer to float64 than the 0.002 nats that are promised."""
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual, exact, rtol=2e-5, atol=1e-4, check_dtype=False)


def compare_log_probs(inputs, options, noise=0.0, **ours):
    with torch.no_grad():
        exact = reference.linear_log_probs(*doubled(inputs), **options)

    def rounded(*inputs):
        *results, argmax = thinops.linear_log_probs(*inputs, **options, **ours)
        for result, wanted in zip(results, exact, strict=False):
            assert_unrounded(result, wanted)
        assert argmax.dtype == torch.int64
        assert (argmax != exact[3]).sum() <= argmax.numel() // 1000  # rounding may swap near-ties
        return tuple(y.to(inputs[0].dtype) for y in results)

    plain = lambda *inputs: reference.linear_log_probs(*inputs, **options)[:3]  # noqa: E731
    compare(rounded, plain, *inputs, noise=noise)


def pair(shape, classes, width, dtype, device):
    """x, weight and bias of a student, and of a teacher that is twice as wide."""
    layers = (head(shape, classes, n, dtype, device) for n in (width, 2 * width))
    return [(x, weight, bias) for x, _, weight, bias in layers]


def compare_divergence(student, teacher, options, noise=0.0, **ours):
    def call(function, x, weight, bias=None, **more):
        x_teacher, weight_teacher, *rest = (t.to(x.dtype) for t in teacher)
        more |= {"bias": bias, "bias_teacher": rest[0] if rest else None}
        return function(x, weight, x_teacher, weight_teacher, **options, **more)

    def rounded(*inputs):
        loss = call(thinops.linear_divergence, *inputs, **ours)
        assert_unrounded(loss, call(reference.linear_divergence, *doubled(student)))
        return loss.to(inputs[0].dtype)

    compare(rounded, partial(call, reference.linear_divergence), *student, noise=noise)


def trainable(*tensors):
    return [x.detach().clone().requires_grad_(x.is_floating_point()) for x in tensors]
