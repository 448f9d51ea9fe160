"""A linear head and its cross entropy in bounded memory. _head.py does the work."""

from typing import Any

import torch
from torch import Tensor

from thinops._checks import surely
from thinops._dispatch import Gradients, Op
from thinops.ops import _criterion, _head, _layer, _products
from thinops.ops._criterion import Options, ProcessGroup, Reduction
from thinops.ops._layer import Layer
from thinops.ops._products import finish_sums

_SWEEP = Op(
    "linear_cross_entropy(Tensor x, Tensor weight, Tensor? bias, Tensor? incoming, int budget, "
    "bool[] stores, bool with_z_loss, {group})"
    " -> (Tensor, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    run=_head.sweep,
    fake=_head.fake_sweep,
    group=Options,
)
_KEEP = Op(
    "linear_cross_entropy_keep(Tensor x, Tensor weight, Tensor? bias, bool with_dbias, "
    "bool with_z_loss, {group}) -> (Tensor, Tensor?, Tensor, Tensor, Tensor?)",
    run=_head.keep,
    fake=_head.fake_keep,
    group=Options,
    complete=_head.with_scales,
)
_FROM_KEPT = Op(
    "linear_cross_entropy_backward(Tensor dlogits, Tensor x, Tensor weight, Tensor factor, "
    "bool[] wanted, {group}) -> (Tensor?, Tensor?, Tensor?)",
    run=_head.gradients_from_kept,
    fake=_head.fake_from_kept,
    group=Options,
)
_SCAN = Op(
    "linear_cross_entropy_scan(Tensor x, Tensor weight, Tensor? bias, int budget, "
    "bool with_z_loss, {group}) -> (Tensor, Tensor?, Tensor)",
    run=_head.scan,
    fake=_head.fake_scan,
    group=Options,
)
_FROM_SCAN = Op(
    "linear_cross_entropy_scan_backward(Tensor x, Tensor weight, Tensor? bias, bool[] wanted, "
    "Tensor statistics, Tensor incoming, int budget, {group}) -> (Tensor?, Tensor?, Tensor?)",
    run=_head.gradients_from_scan,
    fake=_head.fake_from_scan,
    group=Options,
)

# Each chunk of rows reads and writes the fp32 dweight. Once that is out of the cache, it costs more
# than forming the logits again if the chunks have fewer rows than this.
_CACHED_ELEMENTS, _FEWEST_CHUNK_ROWS = 1 << 23, 1024
# In fp16, the backward copies the kept chunk, which for more rows costs more than an fp32 dweight.
_FP16_KEPT_ROWS = 4096


def _save(ctx: Any, inputs: tuple[Any, ...], output: _head.Outputs) -> None:
    x, weight, bias, _, ctx.budget, _, _, *options = inputs
    ctx.mark_non_differentiable(*(t for t in output[1:] if t is not None))
    _criterion.save(ctx, (x, weight, bias, *output[2:]), options)


def _where_counted(incoming: Tensor, options: Options) -> Tensor:
    """`incoming`, but 0 for ignored rows, where an Inf or NaN would spread to every class."""
    counted = options.target != options.ignore_index
    if isinstance(options.l2warp, Tensor) or options.l2warp != 0:  # ignored rows have a gradient
        counted = counted | (options.l2warp != 0)
    return incoming.where(counted if incoming.ndim else counted.any(), 0)


def _gradients(ctx: Any, saved: tuple[Any, ...], incoming: Tensor, *_: None) -> Gradients:
    (x, weight, bias, *formed, unscale), options = _criterion.restore(ctx, saved)
    incoming, wanted = _where_counted(incoming, options), list(ctx.needs_input_grad[:3])
    if not any(want and t is None for want, t in zip(wanted, formed, strict=True)):
        return finish_sums(formed, incoming if unscale is None else incoming * unscale, x.dtype)
    inputs = (x, weight, bias, incoming.expand(x.shape[0]), ctx.budget, wanted, False)
    *formed, unscale = _SWEEP(*inputs, *options)[2:]
    return finish_sums(formed, unscale, x.dtype)


def _save_kept(ctx: Any, inputs: tuple[Any, ...], output: _head.Outputs) -> None:
    ctx.mark_non_differentiable(*[t for t in output[1:] if t is not None])
    _criterion.save(ctx, inputs[:2] + output[2:], inputs[5:])


def _kept_gradients(ctx: Any, saved: tuple[Any, ...], incoming: Tensor, *_: None) -> Gradients:
    (x, weight, dlogits, scales, dbias), options = _criterion.restore(ctx, saved)
    wanted = list(ctx.needs_input_grad[:3])
    if wanted[2]:
        incoming, wanted[2] = _where_counted(incoming, options), dbias is None
    factor = incoming if scales is None else incoming * scales
    gradients: Gradients = _FROM_KEPT(dlogits, x, weight, factor, wanted, *options)
    if dbias is None:
        return gradients
    return *gradients[:2], *finish_sums([dbias], incoming, x.dtype)


def _save_scan(ctx: Any, inputs: tuple[Any, ...], output: _head.Outputs) -> None:
    x, weight, bias, ctx.budget, _, *options = inputs
    ctx.mark_non_differentiable(*(t for t in output[1:] if t is not None))
    _criterion.save(ctx, (x, weight, bias, output[2]), options)


def _scan_gradients(ctx: Any, saved: tuple[Any, ...], incoming: Tensor, *_: None) -> Gradients:
    (*layer, statistics), options = _criterion.restore(ctx, saved)
    wanted = list(ctx.needs_input_grad[:3])
    gradients: Gradients = _FROM_SCAN(*layer, wanted, statistics, incoming, ctx.budget, *options)
    return gradients


_SWEEP.differentiate(_save, _gradients)
_KEEP.differentiate(_save_kept, _kept_gradients)
_SCAN.differentiate(_save_scan, _scan_gradients)


def _losses(layer: Layer, rows: int, budget: int, with_z_loss: bool, options: Options) -> Any:
    """Chooses what the forward leaves for the backward, given about `rows` rows."""
    x, weight, _ = layer
    wanted = _layer.wanted_gradients(layer)
    limit = _products.rows_within(budget, weight.shape[0], x.dtype.itemsize)
    kept_rows = min(limit // 2, _FP16_KEPT_ROWS) if x.dtype == torch.float16 else limit
    # dweight and dbias mix the rows, so they wait for an incoming gradient that differs by row.
    later = options.reduction == "none"
    if any(wanted) and surely(rows <= kept_rows):
        return _KEEP(*layer, wanted[2] and not later, with_z_loss, *options)
    cramped = wanted[1] and limit < _FEWEST_CHUNK_ROWS and weight.numel() > _CACHED_ELEMENTS
    if any(wanted) and (later or cramped) and _head.is_plain(options):
        return _SCAN(*layer, budget, with_z_loss, *options)
    stores = [want and not later for want in wanted]
    return _SWEEP(*layer, None, budget, stores, with_z_loss, *options)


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
            DTensors that are sharded over the classes bring their own group.
    """
    (x, weight, bias), group = _layer.checked(x, weight, bias, process_group)
    _layer.check_local("target", target)
    targets = _criterion.flat_target(target, "x", x, shift, ignore_index)
    budget = _layer.checked_budget(memory_budget)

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

    formula = (label_smoothing, logit_scale, logit_softcapping, lse_square_scale, l2warp)
    options = _criterion.pack(
        rows, targets, class_weight, divisor, reduction, group, ignore_index, formula
    )
    loss, z_loss, *_ = _losses(Layer(rows, weight, bias), count, budget, return_z_loss, options)
    losses = [loss, z_loss] if return_z_loss else [loss]
    if skip_ignored:
        losses = [_criterion.spread(t, places, total) for t in losses]
    losses = [_criterion.shaped(t, target) for t in losses]
    return tuple(losses) if return_z_loss else losses[0]
