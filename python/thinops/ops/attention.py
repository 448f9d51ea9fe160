"""Attention, with every kind of masking in one function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from thinops._checks import (
    Offsets,
    check_constant,
    check_heads,
    check_tensor,
    offset_pair,
    scale_or_default,
)
from thinops._dispatch import Gradients, Op, autocast, autocast_dtype
from thinops._extension import C
from thinops.blocksparse import Layout

Window = tuple[int | None, int | None]

# What the forward and the backward both start with, in the order of csrc/binding/attention.c.
_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? pattern, Tensor? slopes, Tensor? cu_q, "
    "Tensor? cu_k, Tensor? cu_tokens, Tensor? seed, int block, SymInt left, SymInt right, "
    "float scale, float softcap, float dropout_p, SymInt pool, SymInt tokens"
)
_TENSOR_INPUTS = 10
_UNBOUNDED = -1


def _new_like(x: Tensor, width: int) -> Tensor:
    """A [B, T, heads, width] tensor that is heads-first in memory if x is."""
    batch, rows, heads, _ = x.shape
    strides = x.stride()
    if strides[3] == 1 and strides[2] > strides[1] > 0:
        steps = (heads * rows * width, width, rows * width, 1)
        return x.new_empty_strided((batch, rows, heads, width), steps)
    return x.new_empty((batch, rows, heads, width))


def _new_outputs(*args: Any) -> tuple[Tensor, Tensor | None]:
    q, v, with_lse = args[0], args[2], args[-1]
    batch, rows, heads, _ = q.shape
    o = _new_like(q, v.shape[3])
    if not with_lse:
        return o, None
    strides = (heads * rows, 1, rows)  # kernels read one head's rows at a time
    return o, q.new_empty_strided((batch, rows, heads), strides, dtype=torch.float32)


def _run_forward(*args: Any) -> tuple[Tensor, Tensor | None]:
    outputs = _new_outputs(*args)
    C.attention_fwd(*args[:-2], *outputs)
    return outputs


def _new_gradients(*args: Any) -> Gradients:
    mask, wanted = args[3], args[-4:]
    dq, dk, dv = (_new_like(x, x.shape[3]) if wanted[i] else None for i, x in enumerate(args[:3]))
    return dq, dk, dv, mask.new_empty(mask.shape, dtype=torch.float32) if wanted[3] else None


def _run_backward(*args: Any) -> Gradients:
    gradients = _new_gradients(*args)
    deterministic = args[-5] or torch.are_deterministic_algorithms_enabled()
    C.attention_bwd(*args[:-5], deterministic, *gradients, None, False)
    return gradients


_forward = Op(
    f"attention({_INPUTS}, bool deterministic, bool with_lse) -> (Tensor, Tensor?)",
    run=_run_forward,
    fake=_new_outputs,
)
_backward = Op(
    f"attention_backward({_INPUTS}, Tensor o, Tensor lse, Tensor dout, Tensor? dlse, "
    "bool deterministic, bool with_dq, bool with_dk, bool with_dv, bool with_dmask) "
    "-> (Tensor?, Tensor?, Tensor?, Tensor?)",
    run=_run_backward,
    fake=_new_gradients,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor | None]) -> None:
    ctx.save_for_backward(*inputs[:_TENSOR_INPUTS], *output)
    ctx.numbers, ctx.deterministic = inputs[_TENSOR_INPUTS:-2], inputs[-2]


def _differentiate(
    ctx: Any, saved: tuple[Any, ...], dout: Tensor | None, dlse: Tensor | None
) -> Gradients:
    *tensors, o, lse = saved
    inputs = (*tensors, *ctx.numbers)
    if lse is None:  # the call was traced with inputs that needed no gradient
        _, lse = _forward(*inputs, ctx.deterministic, True)
    if dout is None:
        dout = o.new_zeros(()).expand_as(o)
    wanted = ctx.needs_input_grad[:4]
    dq, dk, dv, dmask = _backward(*inputs, o, lse, dout, dlse, ctx.deterministic, *wanted)
    return dq, dk, dv, None if dmask is None else dmask.to(tensors[3].dtype)


_forward.differentiate(_save, _differentiate)


def add_causal_gradients(
    operands: tuple[Tensor, Tensor, Tensor],
    offsets: tuple[Tensor | None, Tensor | None, Tensor | None],
    scale: float,
    rows: tuple[Tensor, ...],
    gradients: Gradients,
    *,
    left: int = _UNBOUNDED,
    pool: int = 1,
    tokens: int = 0,
) -> None:
    """For use inside a launcher: adds to dq, dk and dv.

    `offsets` are cu_q, cu_k and cu_tokens. `rows` are o, lse, dout and each row's sum of dout * o.
    """
    o, lse, dout, delta = rows
    C.attention_bwd(
        *operands, None, None, None, *offsets, None, 0, left, 0, scale, 0.0, 0.0, pool, tokens,
        o, lse, dout, None, torch.are_deterministic_algorithms_enabled(), *gradients, None,
        delta, True,
    )  # fmt: skip


def map_operands(
    function: Callable[[Tensor], Tensor], q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Applies `function` to each, and only once to a tensor that plays several parts."""
    new_q = function(q)
    new_k = new_q if k is q else function(k)
    return new_q, new_k, new_k if v is k else function(v)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    cu_seqlens: Offsets | None,
    return_lse: bool = False,
    causal: bool = True,
    window: Window | None = None,
    mask: Tensor | None = None,
    layout: Layout | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    pooling: tuple[int, int, Tensor | None] = (1, 0, None),
    deterministic: bool = False,
) -> Any:
    """`attention`, with the options that only NSA and the adapters need."""
    check_heads(q, k, v)
    left, right = (_UNBOUNDED, _UNBOUNDED) if window is None else _window_sides(window)
    if mask is not None:
        check_tensor("mask", mask)
    if layout is not None and not isinstance(layout, Layout):
        raise TypeError(f"layout must be a thinops.blocksparse.Layout, got {type(layout).__name__}")
    if alibi_slopes is not None:
        check_tensor("alibi_slopes", alibi_slopes)
        check_constant("alibi_slopes", alibi_slopes)
    if softcap is not None:
        check_constant("softcap", softcap)
    if (dtype := autocast_dtype(q)) is not None:
        q, k, v = map_operands(lambda x: autocast(x, dtype), q, k, v)
    scale = scale_or_default(scale, q)
    cu_q, cu_k = offset_pair(cu_seqlens)
    pattern, block = (None, 0) if layout is None else (layout._pattern_on(q.device), layout.block)
    seed = torch.randint(2**63 - 1, (1,), device=q.device) if dropout_p else None
    pool, tokens, cu_tokens = pooling
    with_lse = bool(return_lse) or (
        torch.is_grad_enabled()
        and (
            q.requires_grad
            or k.requires_grad
            or v.requires_grad
            or (mask is not None and mask.requires_grad)
        )
    )
    outputs = _forward(
        q, k, v, mask, pattern, alibi_slopes, cu_q, cu_k, cu_tokens, seed,
        block, left, 0 if causal else right, scale, 0.0 if softcap is None else softcap,
        dropout_p, pool, tokens, deterministic, with_lse,
    )  # fmt: skip
    return outputs if return_lse else outputs[0]


def _window_sides(window: Window) -> list[int]:
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"window must be a pair (left, right), got {window!r}")
    for side in window:
        if side is not None and not hasattr(type(side), "__index__"):
            raise TypeError(f"window must hold integers or None, got {window!r}")
        if side is not None and side < 0:
            raise ValueError(f"window must not be negative (None is unbounded), got {window!r}")
    return [_UNBOUNDED if side is None else side for side in window]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    mask: Tensor | None = None,
    layout: Layout | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0.0,
    cu_seqlens: Offsets | None = None,
    return_lse: bool = False,
) -> Any:
    """softmax(scale * q k^T) v, over the keys that every given restriction allows.

    Query row t has position p = t + TK - TQ, so the last query lines up with the last key.
    A row that sees no key gives 0 and has no gradients.

    Args:
        q: [B, TQ, HQ, K], in float16, bfloat16 or float32, with any strides.
        k: [B, TK, H, K]. H divides HQ, and query head h uses head h // (HQ / H).
        v: [B, TK, H, V]. K and V are from 1 to 1024.
        causal: hides the keys after p.
        window: (left, right) keeps keys p - left to p + right. None leaves a side unbounded.
        mask: broadcasts to [B, HQ, TQ, TK]. Bool (True attends), or added to the logits.
        layout: the blocks of scores to keep, for all query heads or for each.
        scale: defaults to K ** -0.5.
        softcap: maps a scaled score s to softcap * tanh(s / softcap).
        alibi_slopes: float32 [HQ] or [sequences, HQ]. Adds -slope * |p - j| for key j.
        dropout_p: the share of weights to drop, drawn from torch's generator.
        cu_seqlens: the [N + 1] offsets of packed sequences, or a (query, key) pair. Needs B = 1.
        return_lse: also returns the float32 [B, TQ, HQ] log-sum-exp, which is differentiable.

    Returns:
        o, [B, TQ, HQ, V], or (o, lse). It is heads-first in memory if q is, else contiguous.
    """
    return attend(
        q, k, v, scale, cu_seqlens, return_lse, causal, window,
        mask, layout, alibi_slopes, softcap, dropout_p,
    )  # fmt: skip


def pooled_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pool: int,
    tokens: int,
    *,
    scale: float | None = None,
    cu_seqlens: Offsets | None = None,
    cu_tokens: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Causal attention to keys that each stand for `pool` tokens; a row sees complete ones only.

    `tokens` is the keys' length before pooling. When packed, `cu_seqlens` holds the offsets of the
    queries and of the pooled keys, and `cu_tokens` those of the keys before pooling.
    """
    return attend(q, k, v, scale, cu_seqlens, return_lse, pooling=(pool, tokens, cu_tokens))
