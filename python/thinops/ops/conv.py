"""Causal depthwise convolution, and its decoding step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from thinops._checks import check_tensor
from thinops._dispatch import Gradients, Op
from thinops._extension import C
from thinops.ops.conv_split import receive_boundary


def is_silu(activation: str | None) -> bool:
    if activation not in (None, "silu", "swish"):
        raise ValueError(f"activation must be None, 'silu' or 'swish', got {activation!r}")
    return activation is not None


def _empty_tokens(x: Tensor, time_contiguous: bool) -> Tensor:
    if time_contiguous:
        return x.new_empty(x.shape[0], x.shape[2], x.shape[1]).transpose(1, 2)
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _empty_states(x: Tensor, cu_seqlens: Tensor | None, slots: int, channel_last: bool) -> Tensor:
    count = x.shape[0] if cu_seqlens is None else max(cu_seqlens.numel() - 1, 0)
    if channel_last:
        return x.new_empty(count, slots, x.shape[2]).transpose(1, 2)
    return x.new_empty(count, x.shape[2], slots)


class _Inputs(NamedTuple):
    """What the forward and the backward both take: the members of ConvInputs."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    seq_idx: Tensor | None
    state_length: int
    silu: bool


def _allocate_forward(
    inputs: _Inputs, residual: Tensor | None, final_state: bool, time_contiguous: bool
) -> tuple[Tensor, Tensor | None]:
    y = _empty_tokens(inputs.x, time_contiguous)
    if not final_state:
        return y, None
    # States of W - 1 slots are the causal-conv1d package's, which keeps them channel-last.
    channel_last = inputs.state_length < inputs.weight.shape[1]
    return y, _empty_states(inputs.x, inputs.cu_seqlens, inputs.state_length, channel_last)


def _run_forward(
    inputs: _Inputs, residual: Tensor | None, final_state: bool, time_contiguous: bool
) -> tuple[Tensor, Tensor | None]:
    y, state = _allocate_forward(inputs, residual, final_state, time_contiguous)
    C.conv_forward(inputs, residual=residual, y=y, final_state=state)
    return y, state


def _allocate_backward(
    inputs: Any, wanted: Sequence[bool], time_contiguous: bool, *_: Any
) -> Gradients:
    x, weight, bias, initial_state = inputs[:4]
    wants_x, wants_weight, wants_bias, wants_state, wants_residual = wanted
    return (
        _empty_tokens(x, time_contiguous) if wants_x else None,
        weight.new_empty(weight.shape) if wants_weight else None,
        bias.new_empty(bias.shape) if wants_bias else None,
        initial_state.new_empty(initial_state.shape) if wants_state else None,
        x.new_empty(x.shape) if wants_residual else None,
    )


def _run_backward(
    inputs: _Inputs,
    wanted: Sequence[bool],
    time_contiguous: bool,
    dy: Tensor,
    dfinal: Tensor | None,
) -> Gradients:
    gradients = _allocate_backward(inputs, wanted, time_contiguous)
    dx, dweight, dbias, dinitial, dresidual = gradients
    C.conv_backward(
        inputs, dy=dy, dfinal=dfinal,
        dx=dx, dweight=dweight, dbias=dbias, dinitial=dinitial, dresidual=dresidual,
    )  # fmt: skip
    return gradients


forward_op = Op(
    "conv_forward({group}, Tensor? residual, bool final_state, bool time_contiguous)"
    " -> (Tensor, Tensor?)",
    run=_run_forward,
    fake=_allocate_forward,
    group=_Inputs,
)
backward_op = Op(
    "conv_backward({group}, bool[] wanted, bool time_contiguous, Tensor dy, Tensor? dfinal)"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    run=_run_backward,
    fake=_allocate_backward,
    group=_Inputs,
)
_RESIDUAL = 8


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor | None]) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.state_length, ctx.silu, _, _, ctx.time_contiguous = inputs[6:]


def _backward(
    ctx: Any, saved: tuple[Any, ...], dy: Tensor | None, dfinal: Tensor | None
) -> Gradients:
    x, _, _, _, cu_seqlens, seq_idx = saved
    if dy is None:
        dy = x.new_zeros(()).expand(x.shape)
    elif ctx.time_contiguous and dy.stride(1) > 1:
        dy = _empty_tokens(x, True).copy_(dy)
    wants = ctx.needs_input_grad[:4]
    # The residual's gradient is dy itself, unless there may be padding to zero.
    masked = ctx.needs_input_grad[_RESIDUAL] and (cu_seqlens is not None or seq_idx is not None)
    gradients: Gradients = (None,) * 5
    if any(wants) or masked:
        gradients = backward_op(
            *saved, ctx.state_length, ctx.silu, (*wants, masked), ctx.time_contiguous, dy, dfinal
        )
    dresidual = dy if ctx.needs_input_grad[_RESIDUAL] and not masked else gradients[4]
    return *gradients[:4], None, None, None, None, dresidual


forward_op.differentiate(_save, _backward)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    process_group: ProcessGroup | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Filters each channel along time: `y = activation(bias + weight * x) + residual`.

    Args:
        x: `[B, T, D]`, with any strides.
        weight: `[D, W]`. The last tap meets the current token.
        bias: `[D]`.
        residual: `[B, T, D]`, added after the activation.
        activation: None, or `"silu"` (also called `"swish"`).
        initial_state: `[N, D, W]`, the tokens before each sequence, oldest first. Zeros if None.
        output_final_state: also return each sequence's last W tokens, as the next state.
        cu_seqlens: `[N + 1]` offsets of sequences packed into a batch of 1. Without it N is B.
        process_group: its ranks hold consecutive slices of the time axis, and `cu_seqlens` covers
            the whole axis. Every rank must make the call, and its backward.

    Returns:
        y, contiguous and in x's dtype, and the final state or None.
    """
    check_tensor("x", x, "B", "T", "D")
    check_tensor("weight", weight, "D", "W")
    silu = is_silu(activation)
    width = weight.shape[1]
    if process_group is not None:
        if initial_state is not None or output_final_state:
            raise ValueError(
                "process_group cannot be combined with initial_state or output_final_state"
            )
        x, initial_state, cu_seqlens = receive_boundary(x, width, cu_seqlens, process_group)
    if output_final_state and cu_seqlens is not None:
        check_tensor("cu_seqlens", cu_seqlens, "N + 1")
    inputs = x, weight, bias, initial_state, cu_seqlens, None, width, silu
    outputs: tuple[Tensor, Tensor | None] = forward_op(
        *inputs, residual, bool(output_final_state), False
    )
    return outputs


def _allocate_last_tokens(x: Tensor, cu_seqlens: Tensor, count: int) -> Tensor:
    return _empty_states(x, cu_seqlens, count, channel_last=True)


def _run_last_tokens(x: Tensor, cu_seqlens: Tensor, count: int) -> Tensor:
    states = _allocate_last_tokens(x, cu_seqlens, count)
    C.conv_final_state(x=x, cu_seqlens=cu_seqlens, final_state=states)
    return states


last_tokens_op = Op(
    "conv_last_tokens(Tensor x, Tensor cu_seqlens, SymInt count) -> Tensor",
    run=_run_last_tokens,
    fake=_allocate_last_tokens,
)


def _allocate_update(x: Tensor, *rest: Any) -> Tensor:
    return torch.empty_like(x)


def _run_update(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    positions: Tensor | None,
    state_indices: Tensor | None,
    silu: bool,
) -> Tensor:
    y = torch.empty_like(x)
    C.conv_update(
        x=x, state=state, weight=weight, bias=bias, residual=residual,
        positions=positions, state_indices=state_indices, silu=silu, y=y,
    )  # fmt: skip
    return y


_update_op = Op(
    "conv_update(Tensor x, Tensor(a!) state, Tensor weight, Tensor? bias, Tensor? residual, "
    "Tensor? positions, Tensor? state_indices, bool silu) -> Tensor",
    run=_run_update,
    fake=_allocate_update,
)


def causal_conv1d_update(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    positions: Tensor | None = None,
    state_indices: Tensor | None = None,
) -> Tensor:
    """Continues `causal_conv1d` with new tokens, and updates `state` in place. Has no gradient.

    Args:
        x: `[N, D]`, or `[N, L, D]` for L tokens a sequence.
        state: `[N, D, S]` with S >= W - 1, oldest first. It must not overlap another argument.
        weight, bias, residual, activation: as in `causal_conv1d`.
        positions: `[N]` integers. Makes the state a ring buffer, in which the new tokens go to the
            slots from `positions % S` on. The caller advances the positions.
        state_indices: `[N]` distinct rows of a larger `state`. A negative one gives zeros and
            touches no state.

    Returns:
        y, with x's shape and dtype.
    """
    check_tensor("x", x)
    args = x, state, weight, bias, residual, positions, state_indices, is_silu(activation)
    # Entering no_grad takes longer than asking, and decoding usually runs under it already.
    if torch.is_grad_enabled():
        with torch.no_grad():
            return _update_op(*args)  # type: ignore[no-any-return]
    return _update_op(*args)  # type: ignore[no-any-return]
