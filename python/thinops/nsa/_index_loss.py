"""The indexer's loss. Its forward forms the gradients too, and its backward scales them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinops._checks import Offsets, offset_pair
from thinops._dispatch import Gradients, Op, tensor_count
from thinops._extension import C
from thinops.ops.attention import attend


class _Inputs(NamedTuple):
    """Members of IndexLossParams, tensors first."""

    q_index: Tensor
    k_index: Tensor
    q: Tensor
    k: Tensor
    lse: Tensor
    index_lse: Tensor | None
    indices: Tensor | None
    cu_q: Tensor | None
    cu_k: Tensor | None
    block: int
    scale: float
    index_scale: float


_TENSORS = tensor_count(_Inputs)


def _new_float(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.new_empty(shape, dtype=torch.float32)


def _new_outputs(x: _Inputs, with_dq: bool, with_dk: bool) -> tuple[Any, ...]:
    dq = _new_float(x.q, x.q_index.shape) if with_dq else None
    dk = _new_float(x.q, x.k_index.shape) if with_dk else None
    return _new_float(x.q, ()), dq, dk


def _run(x: _Inputs, with_dq: bool, with_dk: bool) -> tuple[Any, ...]:
    total, dq, dk = outputs = _new_outputs(x, with_dq, with_dk)
    divergence = _new_float(x.q, x.q_index.shape[:3])
    deterministic = torch.are_deterministic_algorithms_enabled()
    C.nsa_index_loss(x, deterministic=deterministic, divergence=divergence, dq=dq, dk=dk)
    torch.sum(divergence.view(-1), 0, out=total)
    return outputs


_forward = Op(
    "index_loss({group}, bool with_dq, bool with_dk) -> (Tensor, Tensor?, Tensor?)",
    run=_run,
    fake=_new_outputs,
    group=_Inputs,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    gradients = output[1:]
    ctx.mark_non_differentiable(*(x for x in gradients if x is not None))
    # A call that was traced with inputs that needed no gradient runs again in backward.
    lacking = any(x.requires_grad and d is None for x, d in zip(inputs, gradients, strict=False))
    ctx.save_for_backward(*gradients, *inputs[: _TENSORS if lacking else 2])
    ctx.numbers = inputs[_TENSORS:-2]


def _differentiate(ctx: Any, saved: tuple[Any, ...], dtotal: Tensor, *_: Any) -> Gradients:
    gradients, tensors = saved[:2], saved[2:]
    if len(tensors) == _TENSORS:
        gradients = _forward(*tensors, *ctx.numbers, *ctx.needs_input_grad[:2])[1:]
    return tuple(None if d is None else (d * dtotal).to(tensors[0].dtype) for d in gradients)


_forward.differentiate(_save, _differentiate)


def summed_index_loss(
    q: Tensor,
    k: Tensor,
    lse: Tensor,
    q_index: Tensor,
    k_index: Tensor,
    indices: Tensor | None,
    block_size: int,
    scale: float,
    index_scale: float,
    cu_seqlens: Offsets | None,
) -> Tensor:
    """The float32 sum over tokens and KV heads. `lse` is that of attention to the same keys: those
    of the blocks in `indices`, or with None all that are visible.
    """
    index_lse = None
    if indices is None:
        keys = k_index.detach()
        index_lse = attend(q_index.detach(), keys, keys, index_scale, cu_seqlens, True)[1]
    dtype = torch.promote_types(q.dtype, q_index.dtype)
    operands = [x.to(dtype) for x in (q_index, k_index, q.detach(), k.detach())]
    wanted = [torch.is_grad_enabled() and x.requires_grad for x in (q_index, k_index)]
    total: Tensor = _forward(
        *operands, lse.detach(), index_lse, indices, *offset_pair(cu_seqlens),
        block_size, scale, index_scale, *wanted,
    )[0]  # fmt: skip
    return total
