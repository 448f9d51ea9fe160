"""The causal-conv1d package: tensors are `[B, D, T]`, and states hold W - 1 tokens."""

import torch
from torch import Tensor

from thinops._checks import check_tensor
from thinops.ops import conv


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
    check_tensor("weight", weight, "D", "W")
    silu = conv.is_silu(activation)
    plain = seq_idx is None and initial_states is None and not return_final_states
    time_contiguous = plain and (x.stride(1) != 1 or x.stride(2) == 1)
    if time_contiguous and x.stride(2) != 1:
        x = x.contiguous()
    inputs = x.transpose(1, 2), weight, bias, initial_states, None, seq_idx, weight.shape[1] - 1
    outputs: tuple[Tensor, Tensor] = conv.forward_op(
        *inputs, silu, None, bool(return_final_states), time_contiguous
    )
    y, states = outputs
    if not return_final_states:
        return y.transpose(1, 2)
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


_INTERFACE: dict[str, object] = {
    "causal_conv1d_fn": causal_conv1d_fn,
    "causal_conv1d_update": causal_conv1d_update,
}
SERVES: dict[str, dict[str, object]] = {
    "causal_conv1d": _INTERFACE,
    "causal_conv1d.causal_conv1d_interface": _INTERFACE,
    "causal_conv1d.causal_conv1d_varlen": {
        "causal_conv1d_varlen_states": causal_conv1d_varlen_states
    },
}
