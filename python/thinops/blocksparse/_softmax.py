"""Softmax over the stored entries of each row."""

from collections import namedtuple
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from thinops._checks import check_tensor
from thinops._dispatch import Gradients, Op
from thinops._extension import C
from thinops.blocksparse._layout import Layout, LayoutOperation, PatternLike
from thinops.blocksparse._plans import Pattern, Plan, lookup, lookup_for_tracing

_Plan = namedtuple("_Plan", "rows columns warps longest")  # in the order of plan_rows


class softmax(LayoutOperation):
    """`op(a)` normalises each row of a packed [Z, nnz, block, block] over its stored entries.

    The logit of row m and column n is `scale * a`, plus `rel_logits[z, h, m, E - 1 - m + n]` where
    that exists. `is_causal` leaves out the entries with n > m. Naming a `device` makes the plan now
    instead of in the first call. `is_dense` is a speed hint that these kernels do not need.
    """

    def __init__(
        self,
        layout: Layout | PatternLike,
        block: int | None = None,
        device: torch.device | str | None = None,
        is_dense: bool = False,
    ) -> None:
        super().__init__(layout, block)
        self.is_dense = is_dense
        self._layout._plans.prepare(device, _plan)

    def __call__(
        self,
        a: Tensor,
        *,
        scale: float | Tensor = 1.0,
        rel_logits: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        check_tensor("a", a, "Z", "nnz", "block", "block")
        if rel_logits is not None:
            check_tensor("rel_logits", rel_logits, "Z", "H", "M", "E")
        y: Tensor = _forward(a, rel_logits, self._layout._key, _as_number(scale), bool(is_causal))
        return y


def _as_number(scale: float | Tensor) -> float:
    if isinstance(scale, Tensor):
        if scale.numel() != 1 or not scale.is_cpu:
            raise ValueError(
                "scale must be a number or a CPU tensor of one element, got a tensor of shape "
                f"{tuple(scale.shape)} on {scale.device}"
            )
        return float(scale.detach())
    if not isinstance(scale, float | int | Real):
        raise TypeError(f"scale must be a number, got {type(scale).__name__}")
    return float(scale)


def _plan(pattern: Pattern, block: int) -> Plan:
    tables, outline = C.plan_rows(pattern, block)
    return _Plan._make((*tables, *outline))


def _run(a: Tensor, rel_logits: Tensor | None, key: str, scale: float, causal: bool) -> Tensor:
    plans = lookup(key)
    y = torch.empty_like(a, memory_format=torch.contiguous_format)
    plan = plans.on(a.device, _plan)
    C.blocksparse_softmax_fwd(
        plans.sizes, plan, a=a, rel_logits=rel_logits, y=y, scale=scale, causal=causal
    )
    return y


def _fake(a: Tensor, rel_logits: Tensor | None, key: str, scale: float, causal: bool) -> Tensor:
    lookup_for_tracing(key)
    return a.new_empty(a.shape)


def _allocate_gradients(
    dy: Tensor, y: Tensor, key: str, scale: float, wants_a: bool, extent: int | None
) -> tuple[Tensor | None, Tensor | None]:
    """`extent` is the E of rel_logits, if that needs a gradient."""
    heads, rows, _, block, _ = lookup(key).sizes
    drel = None if extent is None else y.new_zeros((y.shape[0], heads, rows * block, extent))
    return y.new_empty(y.shape) if wants_a else None, drel


def _run_backward(dy: Tensor, y: Tensor, key: str, scale: float, *wanted: Any) -> Gradients:
    plans = lookup(key)
    da, drel = _allocate_gradients(dy, y, key, scale, *wanted)
    plan = plans.on(y.device, _plan)
    C.blocksparse_softmax_bwd(plans.sizes, plan, dy=dy, y=y, da=da, drel_logits=drel, scale=scale)
    return da, drel


def _save(ctx: Any, inputs: tuple[Any, ...], y: Tensor) -> None:
    _, rel_logits, key, ctx.scale, _ = inputs
    ctx.plans = lookup(key)  # backward may come after the layout was dropped
    ctx.extent = None if rel_logits is None else rel_logits.shape[3]
    ctx.save_for_backward(y)


def _gradients(ctx: Any, saved: tuple[Tensor, ...], dy: Tensor) -> Gradients:
    wants_a, wants_rel = ctx.needs_input_grad[:2]
    extent = ctx.extent if wants_rel else None
    return tuple(_backward(dy, saved[0], ctx.plans.key, ctx.scale, wants_a, extent))


_forward = Op(
    "blocksparse_softmax(Tensor a, Tensor? rel_logits, str layout, float scale, bool causal)"
    " -> Tensor",
    run=_run,
    fake=_fake,
)
_backward = Op(
    "blocksparse_softmax_backward(Tensor dy, Tensor y, str layout, float scale, bool wants_a,"
    " SymInt? extent) -> (Tensor?, Tensor?)",
    run=_run_backward,
    fake=_allocate_gradients,
)
_forward.differentiate(_save, _gradients)
