"""fla's convolution names."""

import os
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor

from thinops import nn
from thinops._checks import check_tensor
from thinops.nn._conv import masked
from thinops.ops import conv


def _flattened(x: Any, first: int, last: int) -> Any:
    """Leaves anything that is not a tensor with those dimensions for the operation to refuse."""
    return x.flatten(first, last) if isinstance(x, Tensor) and x.ndim >= 3 else x


def _offsets_with_earlier_ranks(cp_context: Any, length: int) -> Tensor | None:
    """Turns the context's offsets, which are local to equal slices, into ones on the whole axis.

    Only the sequences that touch this rank matter here, so one stands for all those before them.
    """
    if cp_context.cu_seqlens is None:
        return None
    start = torch.distributed.get_rank(cp_context.group) * length
    offsets: Tensor = torch.nn.functional.pad(cp_context.cu_seqlens.long() + start, (1, 0))
    offsets[1:2] -= cp_context.pre_num_conv_tokens or 0
    return offsets


def _sequences(x: Tensor, cu_seqlens: Tensor | None, cp_context: Any) -> dict[str, Any]:
    if cp_context is None:
        return {"cu_seqlens": cu_seqlens}
    return {
        "cu_seqlens": _offsets_with_earlier_ranks(cp_context, x.shape[1]),
        "process_group": cp_context.group or torch.distributed.group.WORLD,
    }


def causal_conv1d(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    activation: str | None = None,
    backend: str = "triton",
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    if backend not in ("triton", "cuda", "mix"):
        raise ValueError(f"backend must be 'triton', 'cuda' or 'mix', got {backend!r}")
    check_tensor("x", x)
    check_tensor("weight", weight, "D", "W")
    assert weight is not None
    shape = x.shape
    if len(shape) > 3:
        x, residual = x.flatten(2), _flattened(residual, 2, -1)
    seq_idx = kwargs.get("seq_idx")
    if seq_idx is not None and cu_seqlens is None and cp_context is None:
        check_tensor("x", x, "B", "T", "D")
        inputs = x, weight, bias, initial_state, None, seq_idx, weight.shape[1]
        y, state = conv.forward_op(
            *inputs, conv.is_silu(activation), residual, bool(output_final_state), False
        )
    else:
        y, state = conv.causal_conv1d(
            x,
            weight,
            bias,
            residual=residual,
            activation=activation,
            initial_state=initial_state,
            output_final_state=output_final_state,
            **_sequences(x, cu_seqlens, cp_context),
        )
    return y.view(shape) if len(shape) > 3 else y, state


def causal_conv1d_update(
    x: Tensor,
    cache: Tensor,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    check_tensor("x", x)
    check_tensor("weight", weight, "D", "W")
    assert weight is not None
    y = conv.causal_conv1d_update(
        _flattened(_flattened(x, 2, -1), 0, 1),
        cache,
        weight,
        bias,
        residual=_flattened(_flattened(residual, 2, -1), 0, 1),
        activation=activation,
    )
    return y.reshape(x.shape), cache


class ShortConvolution(nn.ShortConvolution):
    def __init__(
        self,
        hidden_size: int,
        kernel_size: int,
        bias: bool = False,
        activation: str | None = "silu",
        backend: str = "triton",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(hidden_size, kernel_size, bias, activation, device=device, dtype=dtype)
        if "use_fast_conv1d" in kwargs:
            warnings.warn("use_fast_conv1d has no effect", stacklevel=2)
        self.backend = os.environ.get("FLA_CONV_BACKEND", backend)
        if self.backend not in ("triton", "cuda"):
            raise ValueError(f"backend must be 'triton' or 'cuda', got {self.backend!r}")

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Tensor | None = None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
        chunk_indices: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        if kwargs.get("seq_idx") is not None and cu_seqlens is None:
            return causal_conv1d(
                x if mask is None else masked(x, mask, None),
                self.weight.squeeze(1),
                self.bias,
                residual,
                cache,
                output_final_state,
                self.activation,
                **kwargs,
            )
        sequences = _sequences(x, cu_seqlens, kwargs.get("cp_context"))
        if mask is not None:  # fla's cache holds the padding, as zeros
            check_tensor("x", x, "B", "T", "D")
            x = masked(x, mask, sequences["cu_seqlens"])
        return super().forward(
            x,
            residual=residual,
            cache=cache,
            output_final_state=output_final_state,
            **sequences,
        )

    def step(
        self,
        x: Tensor,
        residual: Tensor | None,
        cache: Tensor | None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        return self.forward(x, residual, None, cache, output_final_state, cu_seqlens)


def _number_tokens(offsets: Tensor, device: torch.device) -> Tensor:
    if offsets.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"cu_seqlens must be int32 or int64, got {offsets.dtype}")
    lengths = offsets.cpu().long().diff()
    if (lengths < 0).any():
        raise ValueError(f"cu_seqlens must not fall, got {offsets.tolist()}")
    lengths = lengths[lengths > 0]
    return torch.repeat_interleave(lengths.to(device), output_size=int(lengths.sum()))


# The last few results: the offsets, the versions of the offsets and of the ids, and the ids.
_recent_ids: list[tuple[weakref.ref[Tensor], tuple[int, int], Tensor]] = []


def prepare_sequence_ids(cu_seqlens: Tensor, cu_seqlens_cpu: Tensor | None = None) -> Tensor:
    """Each token's sequence, not counting empty ones.

    The result's size is a value on the device, so a new `cu_seqlens` costs a synchronisation unless
    its copy on the CPU is given. Later calls with the same, unmodified tensor cost none.
    """
    check_tensor("cu_seqlens", cu_seqlens, "N + 1")
    for source, versions, ids in _recent_ids:
        if source() is cu_seqlens and versions == (cu_seqlens._version, ids._version):
            return ids
    with torch.inference_mode(False):  # inference tensors have no version
        offsets = cu_seqlens if cu_seqlens_cpu is None else cu_seqlens_cpu
        ids = _number_tokens(offsets, cu_seqlens.device)
    if not cu_seqlens.is_inference():
        entry = weakref.ref(cu_seqlens), (cu_seqlens._version, ids._version), ids
        _recent_ids[:] = [entry, *_recent_ids[:3]]
    return ids


_CONVOLUTION: dict[str, object] = {
    "ShortConvolution": ShortConvolution,
    "causal_conv1d": causal_conv1d,
    "causal_conv1d_update": causal_conv1d_update,
}
SERVES: dict[str, dict[str, object]] = {
    "fla.modules": {"ShortConvolution": ShortConvolution},
    "fla.modules.convolution": _CONVOLUTION,
    "fla.modules.causal_conv1d": _CONVOLUTION,  # their home from fla 0.6 on
    "fla.modules.causal_conv1d.ops": _CONVOLUTION,
    "fla.ops.utils": {"prepare_sequence_ids": prepare_sequence_ids},
    "fla.ops.utils.index": {"prepare_sequence_ids": prepare_sequence_ids},
}
