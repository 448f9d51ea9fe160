"""The linear loss's routes, each of which holds a bounded part of the logits.

`sweep` takes chunks of rows. Per chunk it forms the gradient of the logits, and two more GEMMs form
dx and add to an fp32 dweight. Backward only applies the incoming gradient. When all rows fit one
chunk, that chunk is kept instead and the two GEMMs wait for backward, where they write the final
dweight with no fp32 copy.

`scan` keeps only the rows' statistics, and its backward forms the logits again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from thinops._extension import C
from thinops.ops import _criterion, _layer, _products
from thinops.ops._criterion import Criterion, Options, sum_over_ranks
from thinops.ops._layer import Layer

_FP16_ROW_PEAK = 2.0**-4

# The loss and z-loss; dlogits, dx, dweight and dbias, where stored; a factor that is still to be
# applied: one for each row of dlogits if that is stored, and otherwise one for all in fp16.
Outputs = tuple[Tensor | None, ...]


def is_plain(options: Options) -> bool:
    """Whether csrc/loss/linear.h serves these options."""
    return options.l2warp == 0 and (options.class_weight is None or options.label_smoothing == 0)


def _counted_rows(
    x: Tensor, target: Tensor, options: Options, factor: Tensor | None, out: Tensor
) -> Tensor:
    """factor * x with zeros for the ignored rows, from which a NaN would reach all of dweight."""
    C.loss_counted_rows(
        x=x, factor=factor, out=out, ignore_index=options.ignore_index,
        target=target if options.l2warp == 0 else None,  # with it, every row has a gradient
    )  # fmt: skip
    return out


def _room_for(x: Tensor, free: Tensor | None) -> Tensor:
    """A tensor like x, in `free` if given: contiguous memory that is no smaller."""
    if free is None or x.numel() == 0:
        return x.new_empty(x.shape)
    return free.view(x.dtype).as_strided(x.shape, (x.shape[1], 1))


def _factors(criterion: Criterion, options: Options, x: Tensor, incoming: Tensor | None) -> Outputs:
    """The reduction's factors, and what they were divided by for the sake of fp16."""
    factors = criterion.factors(x)
    if x.dtype != torch.float16:
        return factors, None
    peak = factors[0].abs() * max(abs(options.logit_scale), 1.0)
    for t in (options.class_weight, incoming):
        if t is not None and t.numel():
            peak = peak * t.abs().max().float()
    unscale = _products.fp16_unscale(peak)
    return factors / unscale, unscale


def _new_stores(x: Tensor, weight: Tensor, keep: bool, *sums: bool) -> Outputs:
    kept = _products.new_logits(x, x.shape[0], weight.shape[0]) if keep else None
    return kept, *_products.new_sums(x, weight, *sums)


def fake_sweep(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    incoming: Tensor | None,
    budget: int,
    stores: Sequence[bool],
    with_z_loss: bool,
    options: Options,
) -> Outputs:
    losses = _criterion.new_losses(_criterion.new_statistics(x), options.reduction, with_z_loss)
    rescaled = stores[0] or (any(stores) and x.dtype == torch.float16)
    unscale = x.new_empty(x.shape[:1] if stores[0] else (), dtype=torch.float32)
    return *losses, *_new_stores(x, weight, *stores), unscale if rescaled else None


def _uses_exponentials(layer: Layer, criterion: Criterion, options: Options) -> bool:
    """Whether the first GEMM can leave the gradient of the logits, but for a factor a row."""
    plain = options.l2warp == 0 and options.label_smoothing == 0 and options.group is None
    return plain and layer.x.dtype == torch.bfloat16 and _layer.is_fused(layer, criterion.formula)


def _form_dx(dx: Tensor, dlogits: Tensor, weight: Tensor, scales: Tensor | None) -> None:
    unscaled = dx if scales is None else torch.empty_like(dx, dtype=torch.float32)
    _products.form_dx(unscaled, dlogits, weight)
    if scales is not None:
        C.loss_scale_rows(x=unscaled, factor=scales, out=dx)


def sweep(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    incoming: Tensor | None,
    budget: int,
    stores: Sequence[bool],
    with_z_loss: bool,
    options: Options,
) -> Outputs:
    """The loss and, for the gradient `incoming` or 1, those gradients that `stores` asks for."""
    layer, rows, classes = Layer(x, weight, bias), x.shape[0], weight.shape[0]
    criterion = Criterion(classes, options, empty_mean_is_zero=True)
    training = any(stores)
    if not training and is_plain(options) and _layer.is_fused(layer, criterion.formula):
        return *scan(x, weight, bias, budget, with_z_loss, options)[:2], *[None] * 5
    statistics = _criterion.new_statistics(x)
    kept, dx, dweight, dbias = _new_stores(x, weight, *stores)
    factors, unscale = _factors(criterion, options, x, incoming) if training else (None, None)
    exponentials = training and _uses_exponentials(layer, criterion, options)
    row_scales = statistics.new_empty(rows) if exponentials else None

    size, buffer = rows, kept
    if buffer is None:
        size = _products.chunk_size(rows, _products.rows_within(budget, classes, x.itemsize))
        buffer = _products.new_logits(x, size, classes)
    per_row = (x, options.target, statistics, incoming, dx, row_scales)
    for i, chunk in enumerate(_products.chunks(size, *per_row)):
        inputs, target, scanned, chunk_incoming, chunk_dx, scales = chunk
        logits = _products.first_rows(buffer, inputs)
        gradient = {"incoming": chunk_incoming, "factors": factors}
        if exponentials:
            C.linear_scan_gradient(
                Layer(inputs, weight, bias), criterion.formula,
                statistics=scanned, target=target, dlogits=logits, row_scales=scales, **gradient,
            )  # fmt: skip
            if dbias is not None:
                C.loss_sum_rows(x=logits, factor=scales, out=dbias)
        else:
            _products.form_logits(logits, inputs, weight, bias)
            if training:
                criterion.scan_gradient(logits, target, scanned, column_sums=dbias, **gradient)
            else:
                criterion.scan(logits, target, scanned)
        if dweight is not None:
            inputs = _counted_rows(inputs, target, options, scales, _room_for(inputs, chunk_dx))
            _products.form_dweight(dweight, logits, inputs, add=i > 0)
        if dx is not None:
            _form_dx(chunk_dx, logits, weight, scales)
    sum_over_ranks(dx, criterion.group)
    losses = _criterion.new_losses(statistics, options.reduction, with_z_loss)
    criterion.reduce(statistics, *losses)
    if kept is None:
        return *losses, kept, dx, dweight, dbias, unscale
    if unscale is not None:
        row_scales, dbias = unscale.repeat(rows), None if dbias is None else dbias.mul_(unscale)
    row_scales = statistics.new_ones(rows) if row_scales is None else row_scales
    return *losses, kept, dx, dweight, dbias, row_scales


def fake_from_kept(
    dlogits: Tensor, x: Tensor, weight: Tensor, factor: Tensor, wanted: Sequence[bool], *_: Any
) -> Outputs:
    return _products.new_gradients(x, weight, wanted)


def _form_fp16_dweight(dweight: Tensor, dlogits: Tensor, rows: Tensor) -> None:
    """From fp32 `rows`. If they are too small for fp16, a factor moves to a copy of dlogits.

    What underflows there would add less to dweight than the smallest fp16 number.
    """
    peak = rows.abs().max() if rows.numel() else rows.new_ones(())
    factor = (peak / _FP16_ROW_PEAK).clamp(1e-30, 1)
    smaller = _products.new_logits(dlogits, *dlogits.shape)
    C.loss_scale_rows(x=dlogits, factor=factor, out=smaller)
    _products.form_dweight(dweight, smaller, _products.scaled(rows, 1 / factor, torch.float16))


def gradients_from_kept(
    dlogits: Tensor,
    x: Tensor,
    weight: Tensor,
    factor: Tensor,
    wanted: Sequence[bool],
    options: Options,
) -> Outputs:
    """dx, dweight and dbias. Each row's `factor` goes onto x and dx, which are small."""
    dx, dweight, dbias = _products.new_gradients(x, weight, wanted)
    wide = x.new_empty(x.shape, dtype=torch.float32) if x.dtype == torch.float16 else None
    if dweight is not None and wide is not None:
        _form_fp16_dweight(
            dweight, dlogits, _counted_rows(x, options.target, options, factor, wide)
        )
    elif dweight is not None:
        room = x.new_empty(x.shape) if dx is None else dx
        _products.form_dweight(
            dweight, dlogits, _counted_rows(x, options.target, options, factor, room)
        )
    if dx is not None:
        unscaled = dx if wide is None else wide
        _products.form_dx(unscaled, dlogits, weight)
        sum_over_ranks(unscaled, _criterion.find_group(options.group))
        _counted_rows(unscaled, options.target, options, factor, dx)
    if dbias is not None:
        sums = torch.zeros_like(dbias, dtype=torch.float32)
        C.loss_sum_rows(x=dlogits, factor=factor, out=sums)
        dbias.copy_(sums)
    return dx, dweight, dbias


def fake_scan(
    x: Tensor, weight: Tensor, bias: Tensor | None, budget: int, with_z_loss: bool, options: Options
) -> tuple[Tensor, Tensor | None, Tensor]:
    statistics = _criterion.new_statistics(x)
    return *_criterion.new_losses(statistics, options.reduction, with_z_loss), statistics


def scan(
    x: Tensor, weight: Tensor, bias: Tensor | None, budget: int, with_z_loss: bool, options: Options
) -> Outputs:
    """The loss, the z-loss and the rows' statistics."""
    criterion = Criterion(weight.shape[0], options, empty_mean_is_zero=True)
    loss, z_loss, statistics = fake_scan(x, weight, bias, budget, with_z_loss, options)
    per_row = {"statistics": statistics, "target": options.target}
    _layer.scan(Layer(x, weight, bias), criterion.formula, budget, False, **per_row)
    _criterion.merge_ranks(statistics, criterion.group)
    criterion.reduce(statistics, loss, z_loss)
    return loss, z_loss, statistics


def fake_from_scan(
    x: Tensor, weight: Tensor, bias: Tensor | None, wanted: Sequence[bool], *_: Any
) -> Outputs:
    return _products.new_gradients(x, weight, wanted)


def gradients_from_scan(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    wanted: Sequence[bool],
    statistics: Tensor,
    incoming: Tensor,
    budget: int,
    options: Options,
) -> Outputs:
    criterion, target = Criterion(weight.shape[0], options), options.target
    statistics = statistics.contiguous()  # a saved-tensor hook may have changed that
    coefficients, hits = (statistics.new_empty(x.shape[0], width) for width in (4, 1))
    C.linear_coefficients(
        criterion.formula, statistics=statistics, target=target, incoming=incoming,
        factors=criterion.factors(x), coefficients=coefficients, hits=hits,
    )  # fmt: skip
    picked = statistics[:, _criterion.TARGET, None]
    derivative = _layer.Derivative(coefficients, hits, picked, target[:, None])
    layer, live = Layer(x, weight, bias), target != options.ignore_index
    return _layer.gradients(
        layer, criterion.formula, criterion.group, budget, derivative, live, wanted
    )
