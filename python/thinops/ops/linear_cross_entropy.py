"""A linear head and its cross entropy in bounded memory. _head.py does the work."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from thinops._checks import check_count, check_tensor, surely
from thinops._dispatch import Gradients, Op, autocast, autocast_dtype
from thinops.ops import _criterion, _head
from thinops.ops._criterion import Options, ProcessGroup, Reduction

DEFAULT_MEMORY_BUDGET = 2 << 30

_SWEEP = Op(
    "linear_cross_entropy(Tensor x, Tensor weight, Tensor? bias, Tensor? incoming, int budget, "
    "bool[] stores, bool with_z_loss, {group})"
    " -> (Tensor, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    run=_head.sweep,
    fake=_head.fake_sweep,
    group=Options,
)
_FROM_KEPT = Op(
    "linear_cross_entropy_backward(Tensor dlogits, Tensor x, Tensor weight, Tensor incoming, "
    "bool[] wanted, {group}) -> (Tensor?, Tensor?, Tensor?)",
    run=_head.gradients_from_kept,
    fake=_head.new_gradients,
    group=Options,
)
_SCALED = Op(
    "scale_gradient(Tensor x, Tensor factor, ScalarType dtype) -> Tensor",
    run=_head.scaled,
    fake=_head.new_scaled,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: _head.Outputs) -> None:
    x, weight, bias, _, ctx.budget, _, _, *options = inputs
    ctx.mark_non_differentiable(*(t for t in output[1:] if t is not None))
    _criterion.save(ctx, (x, weight, bias, *output[2:]), options)


def _scaled(formed: Sequence[Tensor | None], factor: Tensor, dtype: torch.dtype) -> Gradients:
    return tuple(None if t is None else _SCALED(t, factor, dtype) for t in formed)


def _where_counted(incoming: Tensor, options: Options) -> Tensor:
    """`incoming`, but 0 for ignored rows, where an Inf or NaN would spread to all of dweight.

    Either way this runs a torch kernel, which gives autograd's thread the CUDA context that its
    first GEMM would otherwise warn about.
    """
    counted = options.target != options.ignore_index
    if isinstance(options.l2warp, Tensor) or options.l2warp != 0:  # ignored rows have a gradient
        counted = counted | (options.l2warp != 0)
    return incoming.where(counted if incoming.ndim else counted.any(), 0)


def _gradients(ctx: Any, saved: tuple[Any, ...], incoming: Tensor, *_: None) -> Gradients:
    (x, weight, bias, dlogits, *formed, unscale), options = _criterion.restore(ctx, saved)
    incoming = _where_counted(incoming, options)
    missing = [want and t is None for want, t in zip(ctx.needs_input_grad, formed, strict=False)]
    if not any(missing):
        return _scaled(formed, incoming if unscale is None else incoming * unscale, x.dtype)
    if dlogits is not None:
        rest = _FROM_KEPT(dlogits, x, weight, incoming, missing, *options)
        pairs = zip(_scaled(formed, incoming, x.dtype), rest, strict=True)
        return tuple(late if early is None else early for early, late in pairs)
    stores = [False, *ctx.needs_input_grad[:3]]
    inputs = (x, weight, bias, incoming.expand(x.shape[0]), ctx.budget, stores, False)
    *formed, unscale = _SWEEP(*inputs, *options)[3:]
    return _scaled(formed, incoming.new_ones(()) if unscale is None else unscale, x.dtype)


_SWEEP.differentiate(_save, _gradients)


def _stores(leaves: tuple[Tensor | None, ...], keepable: bool, reduction: str) -> list[bool]:
    """Which of dlogits, dx, dweight and dbias the forward leaves for the backward."""
    wanted = [t is not None and t.requires_grad and torch.is_grad_enabled() for t in leaves]
    # dweight and dbias mix the rows, so they wait for an incoming gradient that differs by row.
    dx, dweight, dbias = (want and reduction != "none" for want in wanted)
    keep = keepable and any(wanted)
    return [keep, dx and not keep, dweight and not keep, dbias]


def _check_head(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if x.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise TypeError(f"x must be float16, bfloat16 or float32, got {x.dtype}")
    check_tensor("weight", weight, "V", "H")
    if weight.shape[1] != x.shape[-1]:
        raise ValueError(
            f"weight must have shape [V, H] = (*, {x.shape[-1]}), got {tuple(weight.shape)}"
        )
    if bias is not None:
        check_tensor("bias", bias)
        if bias.shape != weight.shape[:1]:
            raise ValueError(
                f"bias must have shape [V] = ({weight.shape[0]},), got {tuple(bias.shape)}"
            )
    for name, t in (("weight", weight), ("bias", bias)):
        if t is not None and t.dtype != x.dtype:
            raise TypeError(f"{name} must have the dtype of x ({x.dtype}), got {t.dtype}")
        if t is not None and t.device != x.device:
            raise ValueError(f"{name} must be on the device of x ({x.device}), got {t.device}")


def _spread(loss: Tensor, places: Tensor, rows: int) -> Tensor:
    return loss if loss.ndim == 0 else loss.new_zeros(rows).index_copy(0, places, loss)


def linear_cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    logit_softcapping: float | None = None,
    lse_square_scale: float = 0.0,
    l2warp: float = 0.0,
    class_weight: Tensor | None = None,
    shift: int = 0,
    divisor: float | Tensor | None = None,
    return_z_loss: bool = False,
    memory_budget: int | None = None,
    skip_ignored: bool = False,
    process_group: "ProcessGroup | None" = None,
) -> Any:
    """`cross_entropy(x @ weight.T + bias, target)` for x [..., H], weight [V, H] and bias [V].

    The options not listed here are those of `thinops.cross_entropy`, except that a mean over no
    rows is 0.

    Args:
        memory_budget: The most bytes of logits that exist at once, 2 GiB if None. A chunk has at
            least one row.
        skip_ignored: Leaves ignored rows out of the matrix products. This waits for the device
            once, to count them, and excludes `l2warp`.
        process_group: `weight` and `bias` are this rank's equal share of the classes. Every rank
            passes the same `x` and `target`, and gets the whole loss and the whole gradient of `x`.
    """
    check_tensor("x", x)
    targets = _criterion.flat_target(target, "x", x, shift, ignore_index)
    if (dtype := autocast_dtype(x)) is not None:
        x, weight, bias = autocast(x, dtype), autocast(weight, dtype), autocast(bias, dtype)
    _check_head(x, weight, bias)
    budget = DEFAULT_MEMORY_BUDGET if memory_budget is None else memory_budget
    check_count("memory_budget", budget, 1)

    rows = _criterion.as_rows(x)
    count = total = rows.shape[0]
    if skip_ignored:
        if l2warp != 0:
            raise ValueError(f"skip_ignored needs l2warp=0, which acts on all rows, got {l2warp}")
        _criterion.check_ignore_index(ignore_index)
        places = (targets != ignore_index).nonzero().squeeze(1)
        rows, targets = rows.index_select(0, places.to(x.device)), targets[places]
        # A compiled graph cannot branch on the number of rows that are left.
        count = total if torch.compiler.is_compiling() else rows.shape[0]

    # In fp16, applying the incoming gradient to x and dx could overflow or underflow.
    keepable = x.dtype != torch.float16 and surely(count <= _head.rows_within(budget, weight))
    formula = (label_smoothing, logit_scale, logit_softcapping, lse_square_scale, l2warp)
    options = _criterion.pack(
        rows, targets, class_weight, divisor, reduction, process_group, ignore_index, formula
    )
    stores = _stores((rows, weight, bias), keepable, reduction)
    loss, z_loss, *_ = _SWEEP(rows, weight, bias, None, budget, stores, return_z_loss, *options)
    losses = [loss, z_loss] if return_z_loss else [loss]
    if skip_ignored:
        losses = [_spread(t, places, total) for t in losses]
    losses = [_criterion.shaped(t, target) for t in losses]
    return tuple(losses) if return_z_loss else losses[0]
