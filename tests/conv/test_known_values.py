"""Small inputs that broke other libraries. Weights are ones; one channel is shown along time."""

import pytest
import torch

import thinops
from thinops.compat.adapters.causal_conv1d_conv import causal_conv1d_fn


def ones(*shape, device):
    return torch.ones(shape, device=device)


def line(values, device):
    return torch.tensor([[values]], dtype=torch.float32, device=device)


@pytest.mark.parametrize(
    ("tokens", "incoming", "final", "dx", "dstate"),
    [
        ([5], [0, 10, 20, 30], [2, 3, 4, 5], [30], [0, 0, 10, 20]),
        ([5, 6, 7, 8, 9], [1, 10, 20, 30], [6, 7, 8, 9], [0, 1, 10, 20, 30], [0, 0, 0, 0]),
        ([], [1, 10, 20, 30], [1, 2, 3, 4], [], [1, 10, 20, 30]),
    ],
)
def test_gradient_of_the_final_state(device, tokens, incoming, final, dx, dstate):
    x = line(tokens, device).mT.requires_grad_()
    state = line([1, 2, 3, 4], device).requires_grad_()
    _, result = thinops.causal_conv1d(
        x, ones(1, 4, device=device), initial_state=state, output_final_state=True
    )
    result.backward(line(incoming, device))
    assert result.flatten().tolist() == final
    assert x.grad.flatten().tolist() == dx
    assert state.grad.flatten().tolist() == dstate


def test_gradient_of_a_sum_reaches_the_state(device):
    x = ones(1, 4, 1, device=device).requires_grad_()
    state = line([0, 0, 0, 0], device).requires_grad_()
    thinops.causal_conv1d(x, ones(1, 4, device=device), initial_state=state)[0].sum().backward()
    assert x.grad.flatten().tolist() == [4, 3, 2, 1]
    assert state.grad.flatten().tolist() == [0, 1, 2, 3]


def test_seq_idx_restarts_the_filter(device):
    seq_idx = torch.tensor([[0, 0, 0, 1, 1]], dtype=torch.int32, device=device)
    y = causal_conv1d_fn(ones(1, 5, 8, device=device).mT, ones(8, 4, device=device), None, seq_idx)
    assert y[0].tolist() == [[1, 2, 3, 1, 2]] * 8


@pytest.mark.parametrize(("stored", "start", "end"), [(10, 0, 8), (7, 0, 7), (9, 1, 9)])
def test_awkward_channel_counts(device, stored, start, end):
    x = ones(1, 4, stored, device=device)[..., start:end]
    weight = ones(end - start, 4, device=device)
    for y in thinops.causal_conv1d(x, weight)[0].mT, causal_conv1d_fn(x.mT, weight):
        assert y[0].tolist() == [[1, 2, 3, 4]] * (end - start)


def test_width_five(device):
    y, _ = thinops.causal_conv1d(ones(1, 6, 8, device=device), ones(8, 5, device=device))
    assert y[0].T.tolist() == [[1, 2, 3, 4, 5, 5]] * 8


@pytest.mark.gpu
@pytest.mark.parametrize("time_contiguous", [False, True])
def test_more_than_four_billion_elements(time_contiguous):
    channels, length = 4096, 2**20 + 8
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of GPU memory")
    shape = (1, channels, length) if time_contiguous else (1, length, channels)
    x = torch.zeros(shape, dtype=torch.bfloat16, device="cuda")
    x = x if time_contiguous else x.mT
    x[..., -4:] = 1
    y = causal_conv1d_fn(x, ones(channels, 4, device="cuda"))
    assert y[0, :, -4:].tolist() == [[1, 2, 3, 4]] * channels
    assert not any(part.any() for part in y[..., :-4].split(2**16, -1))
    del y
    weight = ones(channels, 4, device="cuda").requires_grad_()
    causal_conv1d_fn(x, weight).backward(x)
    assert weight.grad.tolist() == [[1, 2, 3, 4]] * channels
    del x
    torch.cuda.empty_cache()


@pytest.mark.large
def test_rows_that_start_past_two_billion_elements(device):
    stride = 2**29 + 8
    x = torch.empty(4 * stride + 8, dtype=torch.bfloat16, device=device)
    x = x.as_strided((1, 5, 8), (0, stride, 1)).fill_(1).requires_grad_()
    weight = ones(8, 4, device=device).requires_grad_()
    y, _ = thinops.causal_conv1d(x, weight)
    assert y[0].T.tolist() == [[1, 2, 3, 4, 4]] * 8
    assert torch.autograd.grad(y, weight, x)[0].tolist() == [[2, 3, 4, 5]] * 8


@pytest.mark.large
@pytest.mark.parametrize(("width", "time_contiguous"), [(4, False), (4, True), (9, False)])
def test_filter_gradients_repeat_bit_for_bit(device, width, time_contiguous):
    x, dy = torch.randn(2, 4, 4096, 64, device=device).bfloat16().mT
    x = x.contiguous() if time_contiguous else x
    weight, bias = (torch.randn(s, device=device).requires_grad_() for s in [(64, width), 64])
    y = causal_conv1d_fn(x, weight, bias, activation="silu")
    first, *others = (
        torch.autograd.grad(y, (weight, bias), dy, retain_graph=True) for _ in range(20)
    )
    torch.testing.assert_close(others, [first] * 19, rtol=0, atol=0)
