"""thinops.causal_conv1d_update."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import thinops
from tests.accuracy import STRIDINGS, assert_accurate, restride
from tests.conv.helpers import random
from tests.helpers import multiprocessors
from thinops.reference import conv as reference


def check_update(x, state, weight, bias, residual, **options):
    def run(function, convert):
        tensors = [t if t is None else convert(t) for t in (x, state, weight, bias, residual)]
        return function(*tensors[:4], residual=tensors[4], **options), tensors[1]

    exact, _ = run(reference.causal_conv1d_update, lambda t: t.double())
    plain, expected_state = run(reference.causal_conv1d_update, torch.clone)
    y, _ = run(thinops.causal_conv1d_update, lambda t: t)
    assert y.dtype == x.dtype
    assert_accurate("y", y, exact, plain)
    assert torch.equal(state, expected_state)


@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("rows", [None, [4, -1, 0]])
def test_one_token_with_the_usual_state(device, dtype, weight_dtype, rows):
    x, residual = random(2, 3, 1, 200, device=device, dtype=dtype)
    check_update(
        x,
        random(3 if rows is None else 5, 200, 4, device=device, dtype=dtype),
        random(200, 4, device=device, dtype=weight_dtype),
        random(200, device=device, dtype=weight_dtype),
        residual,
        activation="silu",
        state_indices=rows and torch.tensor(rows, device=device),
    )


@pytest.mark.parametrize(("width", "slots"), [(4, 3), (3, 2), (2, 4), (1, 0)])
@pytest.mark.parametrize("rows", [None, [4, -1, 0]])
@pytest.mark.parametrize("striding", ["contiguous", "reversed"])
def test_one_token_with_other_short_states(device, dtype, width, slots, rows, striding):
    state = random(3 if rows is None else 5, 200, slots, device=device, dtype=dtype)
    check_update(
        random(3, 1, 200, device=device, dtype=dtype),
        restride(state, striding),
        random(200, width, device=device),
        random(200, device=device),
        None,
        state_indices=rows and torch.tensor(rows, device=device),
    )


@pytest.mark.parametrize(("width", "slots"), [(4, 3), (4, 4), (3, 2), (2, 3), (2, 1)])
@pytest.mark.parametrize("pooled", [False, True])
def test_one_token_for_many_sequences(path, device, dtype, launches, width, slots, pooled):
    count = 17 * multiprocessors(device) + 1
    rows = torch.randperm(count + 5, device=device)[:count] - 3  # those below 0 have no state
    x, residual = random(2, count, 1, 136, device=device, dtype=dtype)
    check_update(
        x,
        random(count + 2 * pooled, 136, slots, device=device, dtype=dtype),
        random(136, width, device=device, dtype=torch.float32 if pooled else dtype),
        random(136, device=device),
        residual if pooled else None,
        activation="silu",
        state_indices=rows if pooled else None,
    )
    assert path == "cpu" or "conv_update_batch" in launches()


@given(
    data=st.data(),
    width=st.integers(1, 10),
    spare=st.sampled_from([-1, 0, 1, 6]),
    length=st.integers(0, 12),
    ring=st.booleans(),
    pool=st.booleans(),
    striding=st.sampled_from(STRIDINGS),
)
def test_any_combination(device, dtype, data, width, spare, length, ring, pool, striding):
    torch.manual_seed(0)
    state_dtype = data.draw(st.sampled_from([dtype, torch.float32]))
    x, residual = random(2, 3, length, 10, device=device, dtype=dtype)
    state = random(6 if pool else 3, 10, width + spare, device=device, dtype=state_dtype)
    weight, bias = random(10, width, device=device), random(10, device=device)
    tensors = [restride(t, striding) for t in (x, state, weight, bias, residual)]
    check_update(
        *tensors[:3],
        *(t if data.draw(st.booleans()) else None for t in tensors[3:]),
        activation=data.draw(st.sampled_from([None, "silu"])),
        positions=torch.randint(40, (3,), dtype=torch.int32, device=device) if ring else None,
        state_indices=torch.randperm(8, device=device)[:3] - 2 if pool else None,
    )


@pytest.mark.parametrize("ring", [False, True])
def test_decoding_continues_a_prefill(device, ring):
    x, weight = random(2, 12, 16, device=device), random(16, 4, device=device)
    expected, _ = thinops.causal_conv1d(x, weight, activation="silu")
    _, state = thinops.causal_conv1d(x[:, :2], weight, output_final_state=True)
    for t in range(2, 12):
        positions = torch.full((2,), t - 2, device=device) if ring else None
        y = thinops.causal_conv1d_update(
            x[:, t], state, weight, activation="silu", positions=positions
        )
        torch.testing.assert_close(y, expected[:, t])


def test_autograd_sees_the_write_and_records_no_history(device):
    weight = random(8, 4, device=device).requires_grad_()
    state = random(2, 8, 4, device=device)
    product = (state * weight).sum()
    y = thinops.causal_conv1d_update(random(2, 8, device=device), state, weight)
    assert not y.requires_grad
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def decode(x, state, weight, positions, rows):
    y = thinops.causal_conv1d_update(
        x, state, weight, activation="silu", positions=positions, state_indices=rows
    )
    if positions is not None:
        positions += 1
    return y


def decoding_inputs(device, ring):
    torch.manual_seed(0)
    tensors = [random(*shape, device=device) for shape in [(2, 8), (3, 8, 4), (8, 4)]]
    positions = torch.tensor([0, 7], device=device) if ring else None
    return *tensors, positions, torch.tensor([2, 0], device=device)


def test_compiles_and_passes_opcheck(device):
    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    ours, eager = decoding_inputs(device, True), decoding_inputs(device, True)
    y = torch.compile(decode, fullgraph=True, backend=backend)(*ours)
    torch.testing.assert_close((y, ours), (decode(*eager), eager))
    torch.library.opcheck(torch.ops.thinops.conv_update, (*ours[:3], None, None, *ours[3:], True))


@pytest.mark.gpu
@pytest.mark.parametrize("ring", [False, True])
def test_replays_as_a_cuda_graph(ring):
    captured, eager = decoding_inputs("cuda", ring), decoding_inputs("cuda", ring)
    decode(*decoding_inputs("cuda", ring))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = decode(*captured)
    for step in range(6):
        eager[0].copy_(captured[0].normal_())
        eager[4][1] = captured[4][1] = step % 3 - 1
        graph.replay()
        torch.testing.assert_close((y, captured), (decode(*eager), eager), rtol=0, atol=0)
