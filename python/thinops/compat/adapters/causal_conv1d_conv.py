"""The causal-conv1d package: tensors are `[B, D, T]`, and states hold W - 1 tokens."""

from typing import Any

import torch
from torch import Tensor

from thinops._checks import check_tensor
from thinops.ops import conv


def _inputs(
    x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None, states: Tensor | None
) -> tuple[tuple[Any, ...], int]:
    """The operation's leading arguments, and how many tokens were put before those of x.

    With `seq_idx` the states are such tokens, of the sequence that each row starts with.
    """
    check_tensor("x", x, "B", "D", "T")
    check_tensor("weight", weight, "D", "W")
    tokens, slots = x.transpose(1, 2), weight.shape[1] - 1
    if seq_idx is None or states is None:
        return (tokens, weight, bias, states, None, seq_idx, slots), 0
    for name, given, axes, needed in (
        ("initial_states", states, "[B, D, W - 1]", (*x.shape[:2], slots)),
        ("seq_idx", seq_idx, "[B, T]", tuple(tokens.shape[:2])),
    ):
        check_tensor(name, given)
        if given.shape != needed:
            raise ValueError(f"{name} must have shape {axes} = {needed}, got {tuple(given.shape)}")
    first = seq_idx[:, :1] if x.shape[2] else seq_idx.new_zeros(len(x), 1)
    seq_idx = torch.cat([first.expand(-1, slots), seq_idx], 1)
    tokens = torch.cat([states.transpose(1, 2).to(x.dtype), tokens], 1).contiguous()
    return (tokens, weight, bias, None, None, seq_idx, slots), slots


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    check_tensor("x", x, "B", "D", "T")
    silu = conv.is_silu(activation)
    plain = seq_idx is None and initial_states is None and not return_final_states
    time_contiguous = plain and (x.stride(1) != 1 or x.stride(2) == 1)
    if time_contiguous and x.stride(2) != 1:
        x = x.contiguous()
    inputs, before = _inputs(x, weight, bias, seq_idx, initial_states)
    outputs: tuple[Tensor, Tensor] = conv.forward_op(
        *inputs, silu, None, bool(return_final_states), time_contiguous
    )
    y, states = outputs
    if not return_final_states:
        return (y[:, before:] if before else y).transpose(1, 2)
    if final_states_out is not None:
        check_tensor("final_states_out", final_states_out)
        if final_states_out.shape != states.shape:
            raise ValueError(
                f"final_states_out must have shape [B, D, W - 1] = {tuple(states.shape)}, "
                f"got {tuple(final_states_out.shape)}"
            )
        states = final_states_out.copy_(states)
    return y.transpose(1, 2), states


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    check_tensor("x", x)
    several = x.ndim == 3
    y = conv.causal_conv1d_update(
        x.transpose(1, 2) if several else x,
        conv_state,
        weight,
        bias,
        activation=activation,
        positions=cache_seqlens,
        state_indices=conv_state_indices,
    )
    return y.transpose(1, 2) if several else y


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    check_tensor("x", x, "total", "D")
    check_tensor("cu_seqlens", cu_seqlens, "N + 1")
    if state_len < 0:
        raise ValueError(f"state_len must not be negative, got {state_len}")
    with torch.no_grad():
        states: Tensor = conv.last_tokens_op(x.unsqueeze(0), cu_seqlens, state_len)
    return states


@torch.no_grad()
def causal_conv1d_fwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    final_states_out: Tensor | None,
    silu_activation: bool,
) -> Any:
    """This and the next two have no autograd: Mamba calls them inside its own functions."""
    states, activation = final_states_out is not None, "silu" if silu_activation else None
    result = causal_conv1d_fn(
        x, weight, bias, seq_idx, initial_states, states, final_states_out, activation
    )
    return result[0] if states else result


@torch.no_grad()
def causal_conv1d_bwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    dx: Tensor | None,
    return_dinitial_states: bool,
    silu_activation: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Gives dx, in the tensor passed for it if there is one, dweight, dbias and dinitial_states."""
    if return_dinitial_states and initial_states is None:
        initial_states = x.new_zeros(*x.shape[:2], weight.shape[1] - 1)
    inputs, before = _inputs(x, weight, bias, seq_idx, initial_states)
    dy = dout.transpose(1, 2)
    dy = torch.nn.functional.pad(dy, (0, 0, before, 0)) if before else dy
    plain = seq_idx is None and initial_states is None and dfinal_states is None
    wanted = True, True, bias is not None, bool(return_dinitial_states) and seq_idx is None, False
    dtokens, dweight, dbias, dstates, _ = conv.backward_op(
        *inputs, bool(silu_activation), wanted, plain and x.stride(2) == 1, dy, dfinal_states
    )
    dtokens = dtokens.transpose(1, 2)
    if return_dinitial_states and seq_idx is not None:
        dstates = dtokens[:, :, :before].clone()
    dtokens = dtokens[:, :, before:]
    if dx is not None and dx.shape != x.shape:
        raise ValueError(f"dx must have the shape of x, {tuple(x.shape)}, got {tuple(dx.shape)}")
    return dtokens if dx is None else dx.copy_(dtokens), dweight, dbias, dstates


def causal_conv1d_update_function(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu_activation: bool,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
) -> Tensor:
    activation = "silu" if silu_activation else None
    return causal_conv1d_update(
        x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices
    )


_INTERFACE: dict[str, object] = {
    "causal_conv1d_fn": causal_conv1d_fn,
    "causal_conv1d_update": causal_conv1d_update,
}
SERVES: dict[str, dict[str, object]] = {
    "causal_conv1d": _INTERFACE | {"__version__": "1.7.0"},
    "causal_conv1d.cpp_functions": {
        "causal_conv1d_fwd_function": causal_conv1d_fwd_function,
        "causal_conv1d_bwd_function": causal_conv1d_bwd_function,
        "causal_conv1d_update_function": causal_conv1d_update_function,
    },
    "causal_conv1d.causal_conv1d_interface": _INTERFACE,
    "causal_conv1d.causal_conv1d_varlen": {
        "causal_conv1d_varlen_states": causal_conv1d_varlen_states
    },
}
