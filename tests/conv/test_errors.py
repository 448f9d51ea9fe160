"""Bad input gets an error that names the argument."""

import pytest
import torch

import thinops
from thinops._extension import C

Z = torch.zeros


def ints(*values):
    return torch.tensor(values, dtype=torch.int64)


def call(function, device, arguments):
    return function(**{k: v.to(device) if torch.is_tensor(v) else v for k, v in arguments.items()})


SHARED = [
    ({"x": None}, TypeError, "x must be a tensor"),
    ({"x": Z(1, 6, 8).double()}, TypeError, "x has dtype torch.float64"),
    ({"x": Z(1, 6, 8).int()}, TypeError, "x must be float16, bfloat16 or float32, got int32"),
    ({"x": Z(8)}, ValueError, "x must have shape"),
    ({"weight": None}, TypeError, "weight must be a tensor"),
    ({"weight": Z(8, 1, 4)}, ValueError, r"weight must have shape \[D, W\]"),
    ({"weight": Z(7, 4)}, ValueError, r"weight must have shape .* \(8, \*\), got \(7, 4\)"),
    ({"weight": Z(8, 0)}, ValueError, "weight must have a width W of at least 1"),
    ({"bias": Z(7)}, ValueError, "bias must have shape"),
    ({"bias": 1.0}, TypeError, "bias must be a tensor"),
    ({"residual": Z(1, 1, 8)}, ValueError, "residual must have shape"),
    ({"activation": "relu"}, ValueError, "activation must be None, 'silu' or 'swish', got 'relu'"),
]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        *SHARED,
        ({"initial_state": Z(1, 8, 3)}, ValueError, r"initial_state must .* \(1, 8, 4\)"),
        ({"initial_state": Z(1, 8, 4), "cu_seqlens": ints(0, 2, 6)}, ValueError, r"\(2, 8, 4\)"),
        ({"cu_seqlens": Z(2)}, TypeError, "cu_seqlens must be int32 or int64"),
        ({"cu_seqlens": [0, 6], "output_final_state": True}, TypeError, "cu_seqlens must be a t"),
        ({"cu_seqlens": ints(), "output_final_state": True}, ValueError, "at least one offset"),
        ({"cu_seqlens": ints(0, 3), "x": Z(2, 3, 8)}, ValueError, "needs a batch of 1"),
        ({"cu_seqlens": ints(0, 4, 2)}, ValueError, "cu_seqlens must not fall"),
        ({"cu_seqlens": ints(0, 7)}, ValueError, "cu_seqlens must stay within the 6 tokens"),
        ({"process_group": 1}, TypeError, "process_group must be a ProcessGroup"),
        ({"process_group": 1, "output_final_state": True}, ValueError, "cannot be combined"),
    ],
)
def test_convolution(device, value_checks, changes, error, message):
    with pytest.raises(error, match=message):
        call(thinops.causal_conv1d, device, {"x": Z(1, 6, 8), "weight": Z(8, 4)} | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        *SHARED,
        ({"state": None}, TypeError, "state must be a tensor"),
        ({"state": Z(3, 8, 4)}, ValueError, r"state must have shape .* \(2, 8, \*\)"),
        ({"state": Z(2, 8, 2)}, ValueError, "state must hold at least W - 1 = 3 tokens, got 2"),
        ({"positions": ints(0)}, ValueError, r"positions must have shape \[N\]"),
        ({"positions": Z(2)}, TypeError, "positions must be int32 or int64"),
        ({"positions": ints(0, -1)}, ValueError, "positions must not be negative"),
        ({"state_indices": ints(0, 2)}, ValueError, "state_indices must be below the state's 2"),
        ({"state_indices": ints(1, 1)}, ValueError, "state_indices must not repeat a row"),
    ],
)
def test_update(device, value_checks, changes, error, message):
    arguments = {"x": Z(2, 1, 8), "state": Z(2, 8, 4), "weight": Z(8, 4)} | changes
    with pytest.raises(error, match=message):
        call(thinops.causal_conv1d_update, device, arguments)


def test_update_refuses_an_expanded_state(device):
    x, state, weight = (Z(shape, device=device) for shape in [(2, 8), (8, 4), (8, 4)])
    with pytest.raises(ValueError, match="state is written to"):
        thinops.causal_conv1d_update(x, state.expand(2, 8, 4), weight)


@pytest.mark.gpu
def test_mixed_devices():
    with pytest.raises(ValueError, match="cu_seqlens must be on the device of x"):
        thinops.causal_conv1d(Z(1, 6, 8).cuda(), Z(8, 4).cuda(), cu_seqlens=ints(0, 6))


@pytest.mark.parametrize("width", [4, 9])
@pytest.mark.parametrize("offsets", [(0, 50, 10, 20), (-9, 3, 2**40, 7), (15, 18, 99, 99)])
def test_unchecked_offsets_stay_within_the_tensors(path, device, width, offsets):
    if path == "cpu":
        pytest.skip("the CPU always checks offsets")
    x = torch.full((1, 60, 8), torch.nan, device=device)[:, 20:40].fill_(1)
    y, dx = outputs = Z(2, 1, 60, 8, device=device)
    state, weight = Z(3, 8, width, device=device), Z(8, width, device=device) + 1
    inputs = {"x": x, "weight": weight, "initial_state": state, "state_length": width, "silu": True}
    inputs["cu_seqlens"] = ints(*offsets).to(device)
    C.conv_forward(**inputs, residual=x, y=y[:, 20:40], final_state=state.clone())
    gradients = {"dx": dx[:, 20:40], "dweight": weight.clone(), "dinitial": state.clone()}
    C.conv_backward(**inputs, dy=x, dfinal=state, **gradients)
    assert outputs.isfinite().all()
    assert not outputs[:, :, :20].any() and not outputs[:, :, 40:].any()
