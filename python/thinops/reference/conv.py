"""Causal depthwise convolution, one sequence and one tap at a time."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor


def _filter(
    history: Tensor, length: int, weight: Tensor, bias: Tensor | None, activation: str | None
) -> Tensor:
    """The outputs for the last `length` rows of `history`, `[rows, D]`."""
    start = len(history) - length
    pre = torch.stack(
        [history[start - k :][:length] * weight[:, -1 - k] for k in range(weight.shape[1])]
    ).sum(0)
    if bias is not None:
        pre = pre + bias
    return F.silu(pre) if activation else pre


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
) -> tuple[Tensor, Tensor | None]:
    batch, length, channels = x.shape
    width = weight.shape[1]
    offsets = [b * length for b in range(batch + 1)] if cu_seqlens is None else cu_seqlens.tolist()
    tokens = x.flatten(0, 1)
    outputs, states = [], [x.new_zeros(0, channels, width)]
    for n, (start, end) in enumerate(itertools.pairwise(offsets)):
        before = x.new_zeros(width, channels) if initial_state is None else initial_state[n].T
        history = torch.cat([before, tokens[start:end]])
        y = _filter(history, end - start, weight, bias, activation)
        outputs.append(y if residual is None else y + residual.flatten(0, 1)[start:end])
        states.append(history[-width:].T[None])
    outputs.append(x.new_zeros(len(tokens) - offsets[-1], channels))
    y = torch.cat(outputs).view(x.shape).to(x.dtype)
    return y, torch.cat(states).to(x.dtype) if output_final_state else None


def causal_conv1d_by_ids(
    x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor, activation: str | None = None
) -> Tensor:
    """A tap counts where its token has the current token's id. A negative id gives 0."""
    length = x.shape[1]
    pre = x.new_zeros(()) if bias is None else bias
    for k in range(weight.shape[1]):
        same = F.pad(seq_idx, (k, 0), value=-1)[:, :length] == seq_idx
        earlier = F.pad(x, (0, 0, k, 0))[:, :length]
        pre = pre + torch.where(same[..., None], earlier, 0) * weight[:, -1 - k]
    return torch.where(seq_idx[..., None] >= 0, F.silu(pre) if activation else pre, 0).to(x.dtype)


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
    """x is `[N, L, D]`."""
    length, slots = x.shape[1], state.shape[2]
    y = torch.zeros_like(x)
    for n, row in enumerate(range(len(x)) if state_indices is None else state_indices.tolist()):
        if row < 0:
            continue
        oldest = 0 if positions is None else int(positions[n])
        history = torch.cat([state[row].roll(-oldest, 1).T, x[n]])
        output = _filter(history, length, weight, bias, activation)
        y[n] = output if residual is None else output + residual[n]
        newest = history[len(history) - slots :].T
        state[row] = newest if positions is None else newest.roll(oldest + length, 1)
    return y
