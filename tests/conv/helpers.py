"""Random convolutions, and their comparison with the reference."""

import torch

import thinops
from tests.accuracy import compare, restride
from tests.helpers import offsets
from thinops.reference import conv as reference


def random(*shape, device, dtype=torch.float32):
    return torch.randn(shape, device=device).to(dtype)


def check_convolution(
    device,
    dtype,
    shape,
    width,
    *,
    lengths=None,
    activation="silu",
    bias=True,
    residual=False,
    initial=False,
    final=False,
    striding="contiguous",
    other_dtype=None,
):
    """Checks the outputs and every gradient. Everything but x has `other_dtype`, if given."""
    batch, _, channels = shape
    count = batch if lengths is None else len(lengths)
    cu_seqlens = None if lengths is None else offsets(lengths, device)
    other = {"device": device, "dtype": other_dtype or dtype}
    inputs = [
        random(*shape, device=device, dtype=dtype),
        random(channels, width, **other) / width**0.5,
        random(channels, **other) if bias else None,
        random(*shape, **other) if residual else None,
        random(count, channels, width, **other) if initial else None,
    ]

    def through(function):
        def call(x, weight, bias, residual, initial_state):
            outputs = function(
                x,
                weight,
                bias,
                residual=residual,
                activation=activation,
                initial_state=initial_state,
                output_final_state=final,
                cu_seqlens=cu_seqlens,
            )
            for output in outputs:
                if output is not None and output.requires_grad:
                    output.register_hook(lambda gradient: restride(gradient, striding))
            return outputs

        return call

    inputs = [x if x is None else restride(x, striding) for x in inputs]
    outputs = compare(through(thinops.causal_conv1d), through(reference.causal_conv1d), *inputs)
    assert all(y.is_contiguous() and y.dtype == dtype for y in outputs)
