"""The convolution with the rest of torch."""

import pytest
import torch

import thinops
from tests import integration
from tests.conv.helpers import random
from tests.helpers import offsets
from thinops.compat.adapters.causal_conv1d_conv import causal_conv1d_fn


def packed(x, weight, bias, residual, state, cu_seqlens):
    y, final = thinops.causal_conv1d(
        x,
        weight,
        bias,
        residual=residual,
        activation="silu",
        initial_state=state,
        output_final_state=True,
        cu_seqlens=cu_seqlens,
    )
    return torch.cat([y.flatten(), final.flatten()])


def plain(x, weight):
    return thinops.causal_conv1d(x, weight)[0]


def channels_first(x, weight):
    return causal_conv1d_fn(x, weight, activation="silu")


def problem(function, device):
    shapes = {
        packed: [(1, 20, 8), (8, 4), (8,), (1, 20, 8), (2, 8, 4)],
        plain: [(2, 20, 8), (8, 3)],
        channels_first: [(2, 8, 20), (8, 4)],
    }[function]
    packing = [offsets([2, 15], device)] if function is packed else []
    return function, *(random(*shape, device=device) for shape in shapes), *packing


each_function = pytest.mark.parametrize("function", [packed, plain, channels_first])
each_device = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@each_device
@each_function
def test_compiles(where, function):
    integration.assert_compiles(*problem(function, where), dynamic=function is plain)


@each_device
@each_function
def test_opcheck(where, function):
    integration.assert_opcheck(*problem(function, where))


@pytest.mark.gpu
@each_function
def test_replays(function):
    integration.assert_replays(*problem(function, "cuda"))


def test_no_second_derivative():
    integration.assert_no_second_derivative(*problem(packed, "cpu"))


def test_autocast_keeps_the_dtype_of_x(device, dtype):
    x, weight = random(1, 9, 8, device=device, dtype=dtype), random(8, 4, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        y = plain(x, weight)
    torch.testing.assert_close(y, plain(x, weight), rtol=0, atol=0)


@pytest.mark.gpu
def test_a_packed_forward_with_states_is_one_launch():
    _, x, weight, _, _, state, cu_seqlens = problem(packed, "cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        thinops.causal_conv1d(
            x, weight, initial_state=state, output_final_state=True, cu_seqlens=cu_seqlens
        )
        torch.cuda.synchronize()
    assert sum(e.device_type == torch.autograd.DeviceType.CUDA for e in profile.events()) == 1
