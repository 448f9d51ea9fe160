"""The accuracy rule, and inputs that are awkward to read.

Against float64, an output's error may be twice that of plain PyTorch in the same dtype, and a
gradient's three times, plus a rounding-sized floor; by largest element and by norm.
"""

import torch

STRIDINGS = ("contiguous", "padded", "misaligned", "stepped", "reversed")


def restride(x, striding):
    """The same values with other strides, among NaNs that show any stray read."""
    if striding == "contiguous" or x.ndim == 0:
        return x.contiguous()
    if striding == "transposed":
        return x.mT.contiguous().mT if x.ndim > 1 else x
    if striding == "reversed":
        order = list(reversed(range(x.ndim)))
        return x.permute(order).contiguous().permute(order)
    start, step = {"padded": (8, 1), "misaligned": (1, 1), "stepped": (0, 2)}[striding]
    end = start + x.shape[-1] * step
    filler = float("nan") if x.is_floating_point() else 1
    view = x.new_full((*x.shape[:-1], end + 8), filler)[..., start:end:step]
    return view.copy_(x)


def assert_accurate(name, actual, exact, plain, factor=2, noise=0.0):
    """`exact` is the float64 result and `plain` is PyTorch's in the dtype under test.

    `noise` is an absolute floor, for results that cancel to zero in exact arithmetic.
    """
    assert actual.shape == exact.shape, f"{name}: shape {actual.shape}, expected {exact.shape}"
    limits = torch.finfo(actual.dtype)
    actual, exact, plain = (x.detach().to(exact.device).double() for x in (actual, exact, plain))
    finite = exact.isfinite()
    torch.testing.assert_close(
        actual[~finite], exact[~finite], equal_nan=True, msg=f"{name}: Inf or NaN is missing"
    )
    actual, exact, plain = actual[finite], exact[finite], plain[finite]
    if exact.numel() == 0:
        return
    plain = torch.where(plain.isfinite(), plain, exact)
    # fp32 results pass through long sums and approximate exponentials: a few more roundings.
    rounding = limits.eps * (8 if limits.bits == 32 else 1)
    absolute = torch.full_like(exact, noise + limits.smallest_normal * limits.eps)
    for measure, size in (("largest", lambda x: x.abs().max()), ("norm", torch.norm)):
        error = size(actual - exact)
        bound = factor * size(plain - exact) + rounding * size(exact) + size(absolute)
        assert error <= bound, f"{name}: {measure} error {error:.3e} exceeds {bound:.3e}"


def _evaluate(function, inputs, incoming):
    leaves = [
        x.detach().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x
        for x in inputs
    ]
    result = function(*leaves)
    outputs = [y for y in (result if isinstance(result, tuple) else (result,)) if y is not None]
    if not incoming:
        incoming.extend(torch.randn_like(y) for y in outputs)
    sources = {i: x for i, x in enumerate(leaves) if torch.is_tensor(x) and x.requires_grad}
    pairs = [(y, g.to(y.dtype)) for y, g in zip(outputs, incoming, strict=True) if y.requires_grad]
    grads = [None] * len(sources)
    if pairs:
        ys, gs = zip(*pairs, strict=True)
        grads = torch.autograd.grad(ys, list(sources.values()), gs, allow_unused=True)
    return outputs, {
        i: torch.zeros_like(x) if g is None else g
        for (i, x), g in zip(sources.items(), grads, strict=True)
    }


def compare(function, reference, *inputs, noise=0.0, gradient_factor=3):
    """Holds `function(*inputs)`, and its gradient for every floating input, to the rule.

    The result is a tensor or a tuple, whose None entries are skipped. Returns the outputs.
    """
    incoming = []
    doubles = [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs]
    outputs, grads = _evaluate(function, inputs, incoming)
    exact_outputs, exact_grads = _evaluate(reference, doubles, incoming)
    plain_outputs, plain_grads = _evaluate(reference, inputs, incoming)
    for i, results in enumerate(zip(outputs, exact_outputs, plain_outputs, strict=True)):
        assert_accurate(f"output {i}", *results, noise=noise)
    for i, grad in grads.items():
        assert grad.dtype == inputs[i].dtype
        assert_accurate(
            f"gradient {i}", grad, exact_grads[i], plain_grads[i], gradient_factor, noise
        )
    return outputs
