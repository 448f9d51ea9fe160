"""The selection branch. Its kernels also gate and add the other two, to save passes over o."""

from typing import Any

import torch
from torch import Tensor

from thinops._checks import (
    Offsets,
    check_block,
    check_heads,
    check_tensor,
    offset_pair,
    scale_or_default,
)
from thinops._dispatch import Gradients, Op, autocast, autocast_dtype
from thinops._extension import C

# g_slc, o_cmp, g_cmp, o_swa and g_swa
Mixture = tuple[Tensor | None, ...]

# What the forward and the backward both start with, in the order of csrc/binding/nsa.c.
_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? g_slc, Tensor? o_cmp, Tensor? g_cmp, Tensor? o_swa, "
    "Tensor? g_swa, Tensor indices, Tensor? counts, Tensor? cu_q, Tensor? cu_k, int block, "
    "float scale"
)
_DIFFERENTIABLE, _TENSOR_INPUTS = 8, 12
_UNMIXED: Mixture = (None,) * 5


def _new_outputs(*args: Any) -> tuple[Tensor, Tensor | None, Tensor]:
    q, v, keep_own = args[0], args[2], args[-1]
    shape = (*q.shape[:3], v.shape[3])
    own = q.new_empty(shape) if keep_own else None
    return q.new_empty(shape), own, q.new_empty(shape[:3], dtype=torch.float32)


def _run_forward(*args: Any) -> tuple[Tensor, Tensor | None, Tensor]:
    outputs = _new_outputs(*args)
    C.nsa_select_fwd(*args[:-1], *outputs)
    return outputs


def _new_gradients(*args: Any) -> Gradients:
    return tuple(
        x.new_empty(x.shape) if wanted else None
        for x, wanted in zip(args[:_DIFFERENTIABLE], args[-_DIFFERENTIABLE:], strict=True)
    )


def _run_backward(*args: Any) -> Gradients:
    gradients = _new_gradients(*args)
    deterministic = torch.are_deterministic_algorithms_enabled()
    C.nsa_select_bwd(*args[:-_DIFFERENTIABLE], deterministic, *gradients)
    return gradients


_forward = Op(
    f"nsa_select({_INPUTS}, bool keep_own) -> (Tensor, Tensor?, Tensor)",
    run=_run_forward,
    fake=_new_outputs,
)
_backward = Op(
    f"nsa_select_backward({_INPUTS}, Tensor own, Tensor lse, Tensor dout, "
    + ", ".join(f"bool wanted_{i}" for i in range(_DIFFERENTIABLE))
    + f") -> ({', '.join(['Tensor?'] * _DIFFERENTIABLE)})",
    run=_run_backward,
    fake=_new_gradients,
)


def _is_mixed(mixture: Mixture) -> bool:
    return any(x is not None for x in mixture)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    out, own, lse = output
    ctx.mark_non_differentiable(*(x for x in (own, lse) if x is not None))
    own = own if _is_mixed(inputs[3:_DIFFERENTIABLE]) else out
    ctx.save_for_backward(*inputs[:_TENSOR_INPUTS], own, lse)
    ctx.numbers = inputs[_TENSOR_INPUTS:-1]


def _differentiate(ctx: Any, saved: tuple[Any, ...], dout: Tensor, *_: Any) -> Any:
    *tensors, own, lse = saved
    inputs = (*tensors, *ctx.numbers)
    if own is None:  # the call was traced with inputs that needed no gradient
        own = _forward(*inputs, True)[1]
    return tuple(_backward(*inputs, own, lse, dout, *ctx.needs_input_grad[:_DIFFERENTIABLE]))


_forward.differentiate(_save, _differentiate)


def select_and_mix(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mixture: Mixture,
    indices: Tensor,
    counts: Tensor | None,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    block: int,
    scale: float,
) -> Any:
    check_tensor("block_indices", indices)
    keep_own = (
        _is_mixed(mixture)
        and torch.is_grad_enabled()
        and any(x is not None and x.requires_grad for x in (q, k, v, *mixture))
    )
    return _forward(q, k, v, *mixture, indices, counts, cu_q, cu_k, block, scale, keep_own)[0]


def select(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    *,
    block_counts: Tensor | None = None,
    block_size: int = 64,
    scale: float | None = None,
    cu_seqlens: Offsets | None = None,
) -> Any:
    """Causal attention to the listed blocks of keys, under one softmax.

    Args:
        q: [B, TQ, HQ, K], the last TQ positions.
        k, v: [B, TK, H, K] and [B, TK, H, V]. H divides HQ; K and V are at most 256.
        block_indices: int32 or int64 [B, TQ, H, S], in any order. Negative and future blocks are
            skipped, and a block listed n times counts n times.
        block_counts: integers [B, TQ, H]. Keeps each row's first n slots.
        block_size: 16, 32, 64 or 128.
        scale: defaults to K ** -0.5.
        cu_seqlens: the [N + 1] offsets of packed sequences, or a (query, key) pair. Needs B = 1.

    Returns:
        [B, TQ, HQ, V]. A row with no usable slot is 0.
    """
    check_heads(q, k, v)
    check_block("block_size", block_size)
    if block_counts is not None:
        check_tensor("block_counts", block_counts)
    dtype = autocast_dtype(q)
    q, k, v = autocast(q, dtype), autocast(k, dtype), autocast(v, dtype)
    cu_q, cu_k = offset_pair(cu_seqlens)
    scale = scale_or_default(scale, q)
    return select_and_mix(
        q, k, v, _UNMIXED, block_indices, block_counts, cu_q, cu_k, block_size, scale
    )
