"""The causal-conv1d package's names."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import thinops
from tests.accuracy import STRIDINGS, compare, restride
from tests.conv.helpers import random
from tests.helpers import offsets
from thinops.compat.adapters.causal_conv1d_conv import (
    causal_conv1d_bwd_function,
    causal_conv1d_fn,
    causal_conv1d_fwd_function,
    causal_conv1d_update,
    causal_conv1d_update_function,
    causal_conv1d_varlen_states,
)
from thinops.reference import conv as reference


def problem(batch, channels, length, width, device, dtype):
    x = random(batch, channels, length, device=device, dtype=dtype)
    return x, random(channels, width, device=device) / width**0.5, random(channels, device=device)


def channel_last(x):
    return x.mT.contiguous().mT


def check_plain(x, weight, bias, activation="silu"):
    (y,) = compare(
        lambda *inputs: causal_conv1d_fn(*inputs, activation=activation),
        lambda x, *rest: reference.causal_conv1d(x.mT, *rest, activation=activation)[0].mT,
        x,
        weight,
        bias,
    )
    return y


# A pass takes 240 tokens and a segment a few thousand; odd lengths shift each row off the vectors.
@pytest.mark.parametrize("length", [2, 240, 241, 1024, 5003])
@pytest.mark.parametrize("width", [2, 4, 8, 9])
def test_time_contiguous(device, dtype, length, width):
    assert check_plain(*problem(2, 5, length, width, device, dtype)).is_contiguous()


# A thread takes up to eight batch entries, and a row 1 to 32 lanes.
@pytest.mark.parametrize("length", [8, 32, 50, 247, 248, 249])
@pytest.mark.parametrize("width", [3, 8])
def test_many_short_rows(device, dtype, length, width):
    check_plain(*problem(11, 37, length, width, device, dtype))


@given(
    length=st.integers(0, 20) | st.integers(225, 500),
    width=st.integers(1, 8),
    striding=st.sampled_from(STRIDINGS),
    activation=st.sampled_from([None, "silu"]),
)
def test_any_length_and_strides(device, dtype, length, width, striding, activation):
    torch.manual_seed(0)
    x, weight, bias = problem(2, 4, length, width, device, dtype)
    check_plain(restride(x, striding), weight, bias if activation else None, activation)


def test_channel_last_stays_channel_last(device, dtype):
    x, weight, bias = problem(2, 16, 50, 4, device, dtype)
    assert check_plain(channel_last(x), weight, bias).mT.is_contiguous()


@pytest.mark.parametrize("incoming", [channel_last, lambda dy: dy[:1, :1, :1].expand(dy.shape)])
def test_incoming_gradient_in_another_layout(device, incoming):
    leaves = [t.requires_grad_() for t in problem(2, 6, 300, 4, device, torch.float32)]
    y = causal_conv1d_fn(*leaves, activation="silu")
    dy = incoming(torch.randn_like(y))
    torch.testing.assert_close(
        torch.autograd.grad(y, leaves, dy, retain_graph=True),
        torch.autograd.grad(y, leaves, dy.contiguous()),
    )


@pytest.mark.parametrize("width", [2, 4, 7, 10])
@pytest.mark.parametrize("ordered", [True, False])
def test_seq_idx_with_padding_and_returning_ids(device, dtype, width, ordered):
    x, weight, bias = problem(3, 16, 90, width, device, dtype)
    ids = torch.randint(-1, 12 if ordered else 2, (3, 90), dtype=torch.int32, device=device)
    ids = ids.sort().values if ordered else ids
    compare(
        lambda *inputs: causal_conv1d_fn(*inputs, seq_idx=ids, activation="silu"),
        lambda x, *rest: reference.causal_conv1d_by_ids(x.mT, *rest, ids, "silu").mT,
        channel_last(x),
        weight,
        bias,
    )


@pytest.mark.parametrize("length", [1, 2, 30])
@pytest.mark.parametrize("width", [2, 4, 10])
def test_states_are_one_slot_shorter(device, dtype, length, width):
    def expected(x, weight, bias, states):
        options = {"activation": "silu", "output_final_state": True}
        y, final = reference.causal_conv1d(
            x.mT, weight, bias, initial_state=F.pad(states, (1, 0)), **options
        )
        return y.mT, final[..., 1:]

    def ours(x, weight, bias, states):
        return causal_conv1d_fn(x, weight, bias, None, states, True, activation="silu")

    x, weight, bias = problem(2, 8, length, width, device, dtype)
    states = channel_last(random(2, 8, width - 1, device=device, dtype=dtype))
    _, final = compare(ours, expected, channel_last(x), weight, bias, states)
    assert final.stride(1) == 1


def test_final_states_out_is_filled_only_on_request(device):
    x, weight, _ = problem(2, 8, 5, 4, device, torch.float32)
    out = torch.zeros(2, 8, 3, device=device)
    assert causal_conv1d_fn(x, weight, final_states_out=out).shape == x.shape
    assert not out.any()
    assert causal_conv1d_fn(x, weight, return_final_states=True, final_states_out=out)[1] is out
    assert torch.equal(out, x[..., 2:])
    with pytest.raises(ValueError, match=r"final_states_out must have shape .* \(2, 8, 3\)"):
        causal_conv1d_fn(x, weight, return_final_states=True, final_states_out=out[None])


@pytest.mark.parametrize("length", [0, 2, 30])
def test_initial_states_precede_the_first_sequence_alone(device, length):
    ids = torch.tensor([[3] + [4] * 29, [0] * 20 + [-1] * 10], device=device)[:, :length]
    with_states = F.pad(ids, (3, 0))
    with_states[0, :3] = 3

    def expected(x, weight, bias, states):
        tokens = torch.cat([states, x], 2).mT
        return reference.causal_conv1d_by_ids(tokens, weight, bias, with_states, "silu")[:, 3:].mT

    def ours(x, weight, bias, states):
        return causal_conv1d_fn(x, weight, bias, ids, states, activation="silu")

    x, weight, bias = problem(2, 8, length, 4, device, torch.bfloat16)
    compare(ours, expected, channel_last(x), weight, bias, random(2, 8, 3, device=device).to(x))


@pytest.mark.parametrize("option", ["time-contiguous", "ids", "states", "ids and states"])
def test_cpp_functions_agree_with_autograd(device, option):
    x, weight, bias = problem(2, 8, 30, 4, device, torch.float32)
    x = x if option == "time-contiguous" else channel_last(x)
    ids = (torch.arange(30, device=device) // 7).expand(2, -1) if "ids" in option else None
    states = random(2, 8, 3, device=device) if "states" in option else None
    leaves = [t.requires_grad_() for t in (x, weight, bias, states) if t is not None]
    final, dfinal = random(2, 2, 8, 3, device=device) if option == "states" else (None, None)
    dy, dxz = torch.randn_like(x), torch.zeros(2, 16, 30, device=device)

    y = causal_conv1d_fwd_function(x, weight, bias, ids, states, final, True)
    gradients = causal_conv1d_bwd_function(
        x, weight, bias, dy, ids, states, dfinal, dxz[:, :8], states is not None, True
    )
    expected = causal_conv1d_fn(x, weight, bias, ids, states, final is not None, None, "silu")
    torch.testing.assert_close(y if final is None else (y, final), expected)
    incoming = dy if final is None else (dy, dfinal)
    expected = torch.autograd.grad(expected, leaves, incoming)
    torch.testing.assert_close([g for g in gradients if g is not None], expected)
    assert not y.requires_grad and torch.equal(dxz[:, :8], gradients[0])


def test_cpp_update_function(device):
    x, weight, bias = problem(2, 8, 5, 4, device, torch.float32)
    state = x[..., :4].clone()
    y = causal_conv1d_update_function(x[..., 4:], state, weight, bias, True, None, None)
    torch.testing.assert_close(y, causal_conv1d_fn(x, weight, bias, activation="silu")[..., 4:])
    assert torch.equal(state, x[..., 1:])


def test_seq_idx_excludes_final_states(device):
    x, weight, _ = problem(1, 8, 5, 4, device, torch.float32)
    ids = torch.zeros(1, 5, dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match="cannot be combined with seq_idx"):
        causal_conv1d_fn(x, weight, seq_idx=ids, return_final_states=True)
    with pytest.raises(ValueError, match=r"initial_states must have shape .* = \(1, 8, 3\)"):
        causal_conv1d_fn(x, weight, seq_idx=ids, initial_states=x)
    with pytest.raises(ValueError, match=r"seq_idx must have shape \[B, T\] = \(1, 5\)"):
        causal_conv1d_fn(x, weight, seq_idx=ids[:, :4])


def test_update_takes_channels_first(device):
    x, weight, bias = problem(2, 8, 9, 4, device, torch.float32)
    expected = causal_conv1d_fn(x, weight, bias, activation="silu")
    pool = torch.zeros(4, 8, 5, device=device)
    rows = torch.tensor([3, 1], dtype=torch.int32, device=device)
    for tokens, position in (slice(0, 7), 0), (7, 7), (slice(8, 9), 8):
        positions = torch.full_like(rows, position)
        y = causal_conv1d_update(x[..., tokens], pool, weight, bias, "silu", positions, rows)
        torch.testing.assert_close(y, expected[..., tokens])
    assert torch.equal(pool[rows], x[..., [5, 6, 7, 8, 4]])
    assert not pool[::2].any()


@pytest.mark.parametrize("slots", [1, 3, 12])
def test_varlen_states(device, dtype, slots):
    x = restride(random(30, 10, device=device, dtype=dtype), "stepped")
    cu_seqlens = offsets([2, 0, 20, 5], device)
    states = causal_conv1d_varlen_states(x, cu_seqlens, slots)
    _, expected = reference.causal_conv1d(
        x[None], x.new_ones(10, slots), output_final_state=True, cu_seqlens=cu_seqlens
    )
    assert torch.equal(states, expected)
    assert states.stride(1) == 1


def test_a_time_contiguous_view_gives_the_public_function_a_contiguous_result(device):
    x, weight, bias = problem(2, 8, 30, 4, device, torch.float32)
    y, _ = thinops.causal_conv1d(x.mT, weight, bias)
    assert y.is_contiguous()
    torch.testing.assert_close(y.mT, causal_conv1d_fn(x, weight, bias))
