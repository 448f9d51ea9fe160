"""flash-attn's `bert_padding`: between padded batches and packed tokens."""

from typing import Any

import torch
from torch import Tensor

REPLACES = False  # no kernel of ours is behind these


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    rows = values.new_zeros(first_axis_dim, *values.shape[1:])
    return rows.index_copy_(0, indices.long(), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return rows.view(batch, seqlen, *rows.shape[1:])


def _packed(x: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero()[:, 0]
    offsets = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return (
        index_first_axis(x.flatten(0, 1), indices),
        indices,
        offsets,
        max(lengths.tolist(), default=0),
    )


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Any, ...]:
    """The tokens, their indices, offsets and longest length, and how many each sequence uses."""
    used = attention_mask != 0
    kept = used if unused_mask is None else used | (unused_mask != 0)
    return *_packed(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Each row of the mask lists the lengths of its documents, among zeros."""
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _packed(hidden_states, kept, lengths[lengths != 0])


def rearrange(tensor: Any, pattern: str, **axes_lengths: int) -> Any:
    """einops' function, which clients import through this module."""
    import einops

    return einops.rearrange(tensor, pattern, **axes_lengths)


SERVES: dict[str, dict[str, object]] = {
    "flash_attn.bert_padding": {
        "index_first_axis": index_first_axis,
        "index_first_axis_residual": index_first_axis_residual,
        "index_put_first_axis": index_put_first_axis,
        "pad_input": pad_input,
        "rearrange": rearrange,
        "unpad_input": unpad_input,
        "unpad_input_for_concatenated_sequences": unpad_input_for_concatenated_sequences,
    }
}
