"""thinops.causal_conv1d against the float64 reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import thinops
from tests.accuracy import STRIDINGS
from tests.conv.helpers import check_convolution, random
from tests.helpers import offsets

DTYPES = st.sampled_from([torch.float16, torch.bfloat16, torch.float32])
EVERYTHING = {"residual": True, "initial": True, "final": True}


# 136 channels fill one strip and start another; 70 tokens need several runs.
@pytest.mark.parametrize("width", [1, 2, 3, 4, 5, 8, 9, 20])
@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])
def test_widths(device, dtype, width, options):
    check_convolution(device, dtype, (2, 70, 136), width, **options)


@pytest.mark.parametrize("width", [3, 4, 7, 11])
@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])
def test_packed_sequences_short_and_empty(device, dtype, width, options):
    lengths = [0, 1, 40, 0, 0, 2, 3, 4, 1, 1, 75, 8, 0]
    check_convolution(device, dtype, (1, 141, 24), width, lengths=lengths, **options)


def test_runs_longer_than_one_scan_of_the_offsets(device):
    check_convolution(device, torch.bfloat16, (1, 4000, 136), 4, lengths=[1, 999, 63, 2900, 2])


def test_more_sequences_than_two_rounds_of_the_search(device):
    lengths = [*[0] * 70, *torch.randint(0, 3, (1100,)).tolist()]
    check_convolution(device, torch.float32, (1, sum(lengths), 4), 4, lengths=lengths, **EVERYTHING)


@pytest.mark.parametrize("striding", STRIDINGS)
@pytest.mark.parametrize("channels", [7, 144])
def test_strides(device, dtype, striding, channels):
    check_convolution(device, dtype, (2, 21, channels), 4, striding=striding, **EVERYTHING)


# A tile of the transposing forward is 64 tokens by 64 or 128 channels.
@pytest.mark.parametrize("length", [3, 64, 139])
@pytest.mark.parametrize("width", [1, 4, 8, 40])
@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])
def test_time_contiguous(device, dtype, length, width, options):
    check_convolution(device, dtype, (2, length, 136), width, striding="transposed", **options)


@pytest.mark.parametrize("other", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("residual", [False, True])
def test_mixed_dtypes(device, dtype, other, residual):
    options = {"other_dtype": other, "residual": residual, "initial": True, "lengths": [9, 2, 15]}
    check_convolution(device, dtype, (1, 30, 16), 4, **options)


@given(
    data=st.data(),
    dtype=DTYPES,
    channels=st.sampled_from([1, 3, 8, 40, 128, 131]),
    width=st.integers(1, 10),
    lengths=st.lists(st.integers(0, 5) | st.integers(0, 90), min_size=1, max_size=5),
    packed=st.booleans(),
)
def test_any_combination(device, data, dtype, channels, width, lengths, packed):
    torch.manual_seed(0)
    spare = data.draw(st.sampled_from([0, 1, 11]))
    shape = (1, sum(lengths) + spare, channels) if packed else (len(lengths), lengths[0], channels)
    flags = {name: data.draw(st.booleans(), label=name) for name in ("bias", *EVERYTHING)}
    check_convolution(
        device,
        dtype,
        shape,
        width,
        lengths=lengths if packed else None,
        activation=data.draw(st.sampled_from([None, "swish"])),
        striding=data.draw(st.sampled_from(STRIDINGS)),
        **flags,
    )


@given(width=st.integers(1, 10), chunks=st.lists(st.integers(0, 20), min_size=1, max_size=5))
def test_chunks_joined_by_states_equal_the_whole(device, width, chunks):
    torch.manual_seed(0)
    shapes = (2, sum(chunks), 12), (12, width), (12,), (2, 12, width)
    x, weight, bias, first = leaves = [random(*s, device=device).requires_grad_() for s in shapes]
    incoming = torch.randn_like(x), torch.randn_like(first)

    def run(pieces):
        outputs, state = [], first
        for piece in pieces:
            y, state = thinops.causal_conv1d(
                piece, weight, bias, activation="silu", initial_state=state, output_final_state=True
            )
            outputs.append(y)
        results = torch.cat(outputs, 1), state
        return results, torch.autograd.grad(results, leaves, incoming)

    torch.testing.assert_close(run(x.split(chunks, 1)), run([x]), rtol=1e-5, atol=5e-5)


@pytest.mark.parametrize("shape", [(0, 5, 8), (2, 0, 8), (2, 5, 0)])
@pytest.mark.parametrize("width", [4, 9])
def test_empty_tensors(device, deterministic, shape, width):
    check_convolution(device, torch.float32, shape, width, **EVERYTHING)


@pytest.mark.parametrize("width", [4, 9])
@pytest.mark.parametrize("lengths", [[6], []])
def test_rows_past_the_last_offset_are_zero(device, deterministic, width, lengths):
    x, residual = (random(1, 8, 16, device=device) for _ in range(2))
    weight, bias, dy = random(16, width, device=device), random(16, device=device), x.cos()
    used = sum(lengths)
    x[:, used:] = residual[:, used:] = dy[:, used:] = float("nan")
    leaves = [t.requires_grad_() for t in (x, residual, weight, bias)]
    y, _ = thinops.causal_conv1d(
        x,
        weight,
        bias,
        residual=residual,
        activation="silu",
        cu_seqlens=offsets(lengths, device),
    )
    dx, dresidual, dweight, dbias = torch.autograd.grad(y, leaves, dy)
    assert all((t[:, used:] == 0).all() for t in (y, dx, dresidual))
    assert all(t.isfinite().all() for t in (y, dx, dresidual, dweight, dbias))


@pytest.mark.parametrize("width", [2, 4, 6, 9])
def test_a_nan_stays_within_its_taps_and_its_sequence(device, width):
    x = random(1, 60, 8, device=device)
    x[0, [10, 29]] = float("nan")
    weight, cu_seqlens = random(8, width, device=device), offsets([30, 30], device)
    y, _ = thinops.causal_conv1d(
        x.requires_grad_(), weight, activation="silu", cu_seqlens=cu_seqlens
    )
    assert y[0, :, 0].isnan().nonzero().flatten().tolist() == [*range(10, 10 + width), 29]
    assert torch.autograd.grad(y.sum(), x)[0][0, 30:].isfinite().all()


@pytest.mark.parametrize("wanted", range(5))
@pytest.mark.parametrize("width", [4, 9])
def test_one_gradient_alone(device, wanted, width):
    shapes = (1, 20, 8), (8, width), (8,), (1, 20, 8), (2, 8, width)
    inputs = [random(*shape, device=device) for shape in shapes]

    def gradient(needed):
        x, weight, bias, residual, state = leaves = [
            t.detach().requires_grad_(i in needed) for i, t in enumerate(inputs)
        ]
        options = {"activation": "silu", "cu_seqlens": offsets([7, 11], device)}
        y, _ = thinops.causal_conv1d(
            x, weight, bias, residual=residual, initial_state=state, **options
        )
        return torch.autograd.grad(y, leaves[wanted], inputs[0].cos())

    torch.testing.assert_close(gradient([wanted]), gradient(range(5)), rtol=0, atol=0)


def test_one_tensor_as_input_and_residual(device):
    x, weight = random(2, 9, 8, device=device), random(8, 4, device=device)
    y, _ = thinops.causal_conv1d(x, weight, residual=x)
    torch.testing.assert_close(y, thinops.causal_conv1d(x, weight)[0] + x)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 16384, 1024), (1, 65536, 256), (64, 300, 1000)])
@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])
def test_sizes_that_fill_the_gpu(shape, options):
    lengths = [1, 5000, 3, 0, shape[1] - 5004] if shape[0] == 1 else None
    check_convolution("cuda", torch.bfloat16, shape, 4, lengths=lengths, **options)


def test_more_rows_than_resident_warps(device):
    check_convolution(device, torch.float32, (70, 130, 4), 4, initial=True)
