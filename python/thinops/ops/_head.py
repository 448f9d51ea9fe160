"""The linear loss's routes, each of which holds a bounded part of the logits.

`sweep` takes chunks of rows. Per chunk it forms the gradient of the logits, and two more GEMMs form
dx and add to an fp32 dweight. Backward only applies the incoming gradient.

`keep` is for rows that fit one chunk. The two GEMMs wait for backward, where they write the final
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


def _form_dlogits(
    dlogits: Tensor,
    layer: Layer,
    criterion: Criterion,
    target: Tensor,
    statistics: Tensor,
    incoming: Tensor | None,
    factors: Tensor | None,
    dbias: Tensor | None,
) -> Tensor | None:
    """Also scans, and adds to dbias. Returns a factor for each row, if dlogits still lacks one."""
    formula = criterion.formula
    plain = formula.l2warp == 0 and formula.label_smoothing == 0 and criterion.group is None
    if plain and dlogits.dtype == torch.bfloat16 and _layer.is_fused(layer, formula):
        scales = statistics.new_empty(dlogits.shape[0])
        C.linear_scan_gradient(
            layer, formula, statistics=statistics, target=target, incoming=incoming,
            factors=factors, dlogits=dlogits, row_scales=scales,
        )  # fmt: skip
        if dbias is not None:
            C.loss_sum_rows(x=dlogits, factor=scales, out=dbias)
        return scales
    _products.form_logits(dlogits, *layer)
    criterion.scan_gradient(dlogits, target, statistics, incoming, factors, dbias)
    return None


def _form_dx(dx: Tensor, dlogits: Tensor, weight: Tensor, scales: Tensor | None) -> None:
    unscaled = dx if scales is None else torch.empty_like(dx, dtype=torch.float32)
    _products.form_dx(unscaled, dlogits, weight)
    if scales is not None:
        C.loss_scale_rows(x=unscaled, factor=scales, out=dx)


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
    rescaled = any(stores) and x.dtype == torch.float16
    unscale = x.new_empty((), dtype=torch.float32) if rescaled else None
    return *losses, *_products.new_sums(x, weight, *stores), unscale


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
    """The loss and z-loss; dx, dweight and dbias where `stores` asks for them; their fp16 factor.

    The gradients are those for `incoming`, or for 1.
    """
    rows, classes = x.shape[0], weight.shape[0]
    criterion = Criterion(classes, options, empty_mean_is_zero=True)
    layer, training = Layer(x, weight, bias), any(stores)
    if not training and is_plain(options) and _layer.is_fused(layer, criterion.formula):
        return *scan(x, weight, bias, budget, with_z_loss, options)[:2], *[None] * 4
    statistics = _criterion.new_statistics(x)
    dx, dweight, dbias = _products.new_sums(x, weight, *stores)
    factors, unscale = _factors(criterion, options, x, incoming) if training else (None, None)

    size = _products.chunk_size(rows, _products.rows_within(budget, classes, x.itemsize))
    buffer = _products.new_logits(x, size, classes)
    for i, chunk in enumerate(_products.chunks(size, x, options.target, statistics, incoming, dx)):
        inputs, target, scanned, chunk_incoming, chunk_dx = chunk
        logits, layer = _products.first_rows(buffer, inputs), Layer(inputs, weight, bias)
        if not training:
            _products.form_logits(logits, *layer)
            criterion.scan(logits, target, scanned)
            continue
        scales = _form_dlogits(
            logits, layer, criterion, target, scanned, chunk_incoming, factors, dbias
        )
        if dweight is not None:
            inputs = _counted_rows(inputs, target, options, scales, _room_for(inputs, chunk_dx))
            _products.form_dweight(dweight, logits, inputs, add=i > 0)
        if dx is not None:
            _form_dx(chunk_dx, logits, weight, scales)
    sum_over_ranks(dx, criterion.group)
    losses = _criterion.new_losses(statistics, options.reduction, with_z_loss)
    criterion.reduce(statistics, *losses)
    return *losses, dx, dweight, dbias, unscale


def fake_keep(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    with_dbias: bool,
    with_z_loss: bool,
    options: Options,
) -> Outputs:
    statistics, rows, classes = _criterion.new_statistics(x), x.shape[0], weight.shape[0]
    return (
        *_criterion.new_losses(statistics, options.reduction, with_z_loss),
        _products.new_logits(x, rows, classes),
        statistics.new_empty(rows),
        statistics.new_empty(classes) if with_dbias else None,
    )


def keep(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    with_dbias: bool,
    with_z_loss: bool,
    options: Options,
) -> Outputs:
    """The loss and z-loss; dlogits, and any factor that each of its rows lacks; dbias."""
    rows, classes = x.shape[0], weight.shape[0]
    criterion = Criterion(classes, options, empty_mean_is_zero=True)
    statistics, dlogits = _criterion.new_statistics(x), _products.new_logits(x, rows, classes)
    dbias = statistics.new_zeros(classes) if with_dbias else None
    factors, unscale = _factors(criterion, options, x, None)
    scales = _form_dlogits(
        dlogits, Layer(x, weight, bias), criterion, options.target, statistics, None, factors, dbias
    )
    loss, z_loss = _criterion.new_losses(statistics, options.reduction, with_z_loss)
    criterion.reduce(statistics, loss, z_loss)
    if unscale is not None:
        scales, dbias = unscale.repeat(rows), None if dbias is None else dbias.mul_(unscale)
    return loss, z_loss, dlogits, scales, dbias


def with_scales(kept: Outputs) -> Outputs:
    """A graph cannot tell whether the kernels will need row factors, so it always gets them."""
    *losses, dlogits, scales, dbias = kept
    if dlogits is not None and scales is None:
        scales = dlogits.new_ones(dlogits.shape[0], dtype=torch.float32)
    return *losses, dlogits, scales, dbias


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
