"""Attention, with every kind of masking in one function."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from thinops._checks import (
    Offsets,
    check_constant,
    check_heads,
    check_tensor,
    offset_pair,
    scale_or_default,
)
from thinops._dispatch import Gradients, Op, autocast, autocast_dtype, tensor_count
from thinops._extension import C
from thinops.blocksparse import Layout

Window = tuple[int | None, int | None]
Outputs = tuple[Tensor, Any, Any]  # o, and if asked for lse and its correction (see attention.h)

UNBOUNDED = -1


class Inputs(NamedTuple):
    """What the forward and the backward both take: members of AttentionParams, tensors first.

    A new one goes here, in csrc/binding/attention.c and in the call that ends `attend`.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    sinks: Tensor | None = None
    pattern: Tensor | None = None
    slopes: Tensor | None = None
    cu_q: Tensor | None = None
    cu_k: Tensor | None = None
    cu_cmp: Tensor | None = None
    key_lengths: Tensor | None = None
    page_table: Tensor | None = None
    seed: Tensor | None = None
    block: int = 0
    left: int = UNBOUNDED
    right: int = UNBOUNDED
    scale: float = 1.0
    softcap: float = 0.0
    dropout_p: float = 0.0
    pool: int = 1
    tokens: int = 0
    pattern_keys: int = 0


_TENSORS = tensor_count(Inputs)


def _new_like(x: Tensor, width: int) -> Tensor:
    """A [B, T, heads, width] tensor that is heads-first in memory if x is."""
    batch, rows, heads, _ = x.shape
    strides = x.stride()
    if strides[3] == 1 and strides[2] > strides[1] > 0:
        steps = (heads * rows * width, width, rows * width, 1)
        return x.new_empty_strided((batch, rows, heads, width), steps)
    return x.new_empty((batch, rows, heads, width))


def _new_outputs(x: Inputs, deterministic: bool, with_lse: bool) -> Outputs:
    o = _new_like(x.q, x.v.shape[3])
    if not with_lse:
        return o, None, None
    batch, rows, heads, _ = o.shape
    strides = (heads * rows, 1, rows)  # kernels read one head's rows at a time
    lse = o.new_empty_strided((batch, rows, heads), strides, dtype=torch.float32)
    return o, lse, torch.empty_like(lse, dtype=o.dtype)


def _run_forward(x: Inputs, deterministic: bool, with_lse: bool) -> Outputs:
    o, lse, correction = outputs = _new_outputs(x, deterministic, with_lse)
    C.attention_fwd(x, o=o, lse=lse, lse_correction=correction)
    return outputs


def _new_gradients(x: Inputs, wanted: Sequence[bool], *_: Any) -> Gradients:
    with_dq, with_dk, with_dv, with_dmask, with_dsinks = wanted
    return (
        _new_like(x.q, x.q.shape[3]) if with_dq else None,
        _new_like(x.k, x.k.shape[3]) if with_dk else None,
        _new_like(x.v, x.v.shape[3]) if with_dv else None,
        x.mask.new_empty(x.mask.shape) if with_dmask and x.mask is not None else None,
        x.sinks.new_empty(x.sinks.shape) if with_dsinks and x.sinks is not None else None,
    )


def _run_backward(
    x: Inputs,
    wanted: Sequence[bool],
    o: Tensor,
    lse: Tensor,
    correction: Tensor | None,
    dout: Tensor,
    dlse: Tensor | None,
    deterministic: bool,
) -> Gradients:
    dq, dk, dv, dmask, dsinks = gradients = _new_gradients(x, wanted)
    if x.pattern is not None:  # a saved-tensor hook may have changed its strides
        x = x._replace(pattern=x.pattern.contiguous())
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    C.attention_bwd(
        x, o=o, lse=lse, lse_correction=correction, dout=dout, dlse=dlse, accumulate=False,
        deterministic=deterministic, dq=dq, dk=dk, dv=dv, dmask=dmask, dsinks=dsinks,
    )  # fmt: skip
    return gradients


_forward = Op(
    "attention({group}, bool deterministic, bool with_lse) -> (Tensor, Tensor?, Tensor?)",
    run=_run_forward,
    fake=_new_outputs,
    group=Inputs,
)
_backward = Op(
    "attention_backward({group}, bool[] wanted, Tensor o, Tensor lse, Tensor? correction, "
    "Tensor dout, Tensor? dlse, bool deterministic) "
    "-> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    run=_run_backward,
    fake=_new_gradients,
    group=Inputs,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
    if output[2] is not None:
        ctx.mark_non_differentiable(output[2])
    ctx.save_for_backward(*inputs[:_TENSORS], *output)
    *ctx.numbers, ctx.deterministic, _ = inputs[_TENSORS:]


def _differentiate(
    ctx: Any, saved: tuple[Any, ...], dout: Tensor | None, dlse: Tensor | None, _: Any
) -> Gradients:
    *tensors, o, lse, correction = saved
    inputs = (*tensors, *ctx.numbers)
    if lse is None:  # the call was traced with inputs that needed no gradient
        _, lse, correction = _forward(*inputs, ctx.deterministic, True)
    if dout is None:
        dout = o.new_zeros(()).expand_as(o)
    wanted = ctx.needs_input_grad[:5]
    return tuple(_backward(*inputs, wanted, o, lse, correction, dout, dlse, ctx.deterministic))


_forward.differentiate(_save, _differentiate)


def forward_only(x: Inputs) -> Outputs:
    """For an operation that takes the derivative itself, with `add_gradients`."""
    return _forward(x.q.detach(), x.k.detach(), x.v.detach(), *x[3:], False, True)


def add_gradients(
    x: Inputs,
    outputs: Outputs,
    dout: Tensor,
    gate: Tensor | None,
    delta: Tensor,
    gradients: Gradients,
) -> None:
    """For use inside a launcher: adds to dq, dk and dv.

    `dout` is the gradient of gate * o, and `delta` is each row's sum of dout * o.
    """
    (o, lse, correction), (dq, dk, dv) = outputs, gradients
    C.attention_bwd(
        x, o=o, lse=lse, lse_correction=correction, dout=dout, gate=gate,
        deterministic=torch.are_deterministic_algorithms_enabled(),
        dq=dq, dk=dk, dv=dv, delta=delta, accumulate=True,
    )  # fmt: skip


def write_gradients(
    x: Inputs,
    o: Tensor,
    lse: Tensor,
    dout: Tensor,
    delta: Tensor,
    gradients: Gradients,
    deterministic: bool,
) -> None:
    """The same, overwriting them. o and lse may be those of a larger set of keys than x's."""
    dq, dk, dv = gradients
    C.attention_bwd(
        x, o=o, lse=lse, dout=dout, dq=dq, dk=dk, dv=dv, delta=delta, accumulate=False,
        deterministic=deterministic or torch.are_deterministic_algorithms_enabled(),
    )  # fmt: skip


def new_seed(q: Tensor) -> Tensor:
    """For dropout, from torch's generator."""
    return torch.randint(2**63 - 1, (1,), device=q.device)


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
    sinks: Tensor | None = None,
    key_lengths: Tensor | None = None,
    page_table: Tensor | None = None,
    process_group: ProcessGroup | None = None,
) -> Any:
    """`attention`, with the options that only NSA and the adapters need."""
    check_heads(q, k, v)
    left, right = (UNBOUNDED, UNBOUNDED) if window is None else _window_sides(window)
    if mask is not None:
        check_tensor("mask", mask)
    if sinks is not None:
        check_tensor("sinks", sinks)
        sinks = sinks.float() if sinks.dtype == torch.float64 else sinks
    if key_lengths is not None:
        check_tensor("key_lengths", key_lengths)
    if page_table is not None:
        check_tensor("page_table", page_table)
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
    seed = new_seed(q) if dropout_p else None
    pool, tokens, cu_cmp = pooling
    with_lse = bool(return_lse) or (
        torch.is_grad_enabled()
        and (
            q.requires_grad
            or k.requires_grad
            or v.requires_grad
            or (mask is not None and mask.requires_grad)
            or (sinks is not None and sinks.requires_grad)
        )
    )
    inputs = (
        q, k, v, mask, sinks, pattern, alibi_slopes, cu_q, cu_k, cu_cmp,
        key_lengths, page_table, seed,
        block, left, 0 if causal else right, scale, 0.0 if softcap is None else softcap,
        dropout_p, pool, tokens, 0 if layout is None else layout._mean_row_length,
    )  # fmt: skip
    if process_group is not None:
        from thinops._context_parallel.attention import attend_over_ranks  # it imports this module

        return attend_over_ranks(Inputs(*inputs), with_lse, bool(return_lse), process_group)
    outputs = _forward(*inputs, deterministic, with_lse)
    return outputs[:2] if return_lse else outputs[0]


def _window_sides(window: Window) -> list[int]:
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"window must be a pair (left, right), got {window!r}")
    for side in window:
        if side is not None and not hasattr(type(side), "__index__"):
            raise TypeError(f"window must hold integers or None, got {window!r}")
        if side is not None and side < 0:
            raise ValueError(f"window must not be negative (None is unbounded), got {window!r}")
    return [UNBOUNDED if side is None else side for side in window]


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
    sinks: Tensor | None = None,
    key_lengths: Tensor | None = None,
    page_table: Tensor | None = None,
    process_group: ProcessGroup | None = None,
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
        sinks: floating [HQ]. One more logit in each head's softmax and its lse, with no value.
        key_lengths: integers [sequences], on q's device. Each has only its first so many keys,
            which take the place of TK in p.
        page_table: integers [sequences, pages]; needs key_lengths and has no backward. k and v are
            then [N, page, H, D], with page a multiple of 16, and key j of sequence n is
            k[page_table[n, j // page], j % page].
        process_group: its ranks hold equal, consecutive parts of q, k and v, and get their own rows
            of the result. cu_seqlens, layout and the columns of mask describe the whole sequence.

    Returns:
        o, [B, TQ, HQ, V], or (o, lse). It is heads-first in memory if q is, else contiguous.
    """
    return attend(
        q, k, v, scale, cu_seqlens, return_lse, causal, window,
        mask, layout, alibi_slopes, softcap, dropout_p,
        sinks=sinks, key_lengths=key_lengths, page_table=page_table, process_group=process_group,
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
    cu_cmp: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Causal attention to keys that each stand for `pool` tokens; a row sees complete ones only.

    `tokens` is the keys' length before pooling. When packed, `cu_seqlens` holds offsets in tokens,
    and `cu_cmp` those of the rows of k and v.
    """
    return attend(q, k, v, scale, cu_seqlens, return_lse, pooling=(pool, tokens, cu_cmp))
