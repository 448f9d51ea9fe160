"""An output layer's log-probabilities, entropy, log-sum-exp and argmax, in bounded memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinops._checks import check_tensor
from thinops._dispatch import Gradients, Op
from thinops.ops import _criterion, _layer, _products
from thinops.ops._criterion import MAX, MOMENT, SUM, TOP_CLASS, Formula, ProcessGroup
from thinops.ops._layer import Layer


class LogProbs(NamedTuple):
    log_probs: Tensor
    entropy: Tensor
    lse: Tensor
    argmax: Tensor


class _Options(NamedTuple):
    targets: Tensor  # [N, n]
    group: str | None
    budget: int
    ignore_index: int
    logit_scale: float
    logit_softcapping: float


def _formula(weight: Tensor, options: _Options, group: "ProcessGroup | None") -> Formula:
    numbers = options.logit_scale, options.logit_softcapping, options.ignore_index
    return _criterion.softmax_formula(weight.shape[0], group, *numbers)


def _live_rows(counted: Tensor) -> Tensor:
    """Those with a target that is not ignored, or all if there are no targets."""
    return counted.any(1) if counted.shape[1] else counted.new_ones(counted.shape[0])


def _fake_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, options: _Options
) -> tuple[Tensor, ...]:
    statistics, rows = _criterion.new_statistics(x), x.shape[0]
    log_probs, picked = (statistics.new_empty(options.targets.shape) for _ in range(2))
    entropy, lse = (statistics.new_empty(rows) for _ in range(2))
    return log_probs, entropy, lse, x.new_empty(rows, dtype=torch.int64), statistics, picked


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, options: _Options
) -> tuple[Tensor, ...]:
    targets, group = options.targets.contiguous(), _criterion.find_group(options.group)
    formula = _formula(weight, options, group)
    statistics = _criterion.new_statistics(x)
    picked = statistics.new_zeros(targets.shape)
    per_row = {"statistics": statistics, "targets": targets, "picked": picked}
    _layer.scan(Layer(x, weight, bias), formula, options.budget, True, **per_row)
    _criterion.merge_ranks(statistics, group)
    _criterion.sum_over_ranks(picked, group)

    counted = targets != options.ignore_index
    picked.masked_fill_(counted & ((targets < 0) | (targets >= formula.classes)), torch.nan)
    top, log_sum = statistics[:, MAX], statistics[:, SUM].log()
    log_probs = (picked - top[:, None] - log_sum[:, None]).where(counted, 0)
    # A row of NaN has no largest logit, but its argmax must still be a class.
    argmax = statistics.view(torch.int32)[:, TOP_CLASS].long().clamp_(max=formula.classes - 1)
    live = _live_rows(counted)
    results = (t.where(live, 0) for t in (_criterion.entropy_of(statistics), top + log_sum, argmax))
    return log_probs, *results, statistics, picked


def _fake_backward(
    x: Tensor, weight: Tensor, bias: Tensor | None, wanted: Sequence[bool], *_: Any
) -> Gradients:
    return _products.new_gradients(x, weight, wanted)


def _backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    wanted: Sequence[bool],
    statistics: Tensor,
    picked: Tensor,
    dlog_probs: Tensor | None,
    dentropy: Tensor | None,
    dlse: Tensor | None,
    options: _Options,
) -> Gradients:
    """With d = z - max, the entropy's derivative is -softmax(z) (d - the expectation of d)."""
    targets, scale, total = options.targets, options.logit_scale, statistics[:, SUM]
    counted, zeros = targets != options.ignore_index, torch.zeros_like(total)
    hits = torch.zeros_like(picked) if dlog_probs is None else dlog_probs * -scale
    hits = hits.masked_fill(picked.isnan(), torch.nan).where(counted, 0)
    softmax, entropy = hits.sum(1), zeros
    if dlse is not None:
        softmax = softmax + dlse * scale
    if dentropy is not None:
        entropy = dentropy * -scale / total
        softmax = softmax - entropy * statistics[:, MOMENT]
    live = _live_rows(counted)
    coefficients = torch.stack([statistics[:, MAX], softmax / total, entropy, zeros], 1)
    derivative = _layer.Derivative(coefficients.where(live[:, None], 0), hits, picked, targets)
    group = _criterion.find_group(options.group)
    layer, formula = Layer(x, weight, bias), _formula(weight, options, group)
    return _layer.gradients(layer, formula, group, options.budget, derivative, live, wanted)


_FORWARD = Op(
    "linear_log_probs(Tensor x, Tensor weight, Tensor? bias, {group})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    run=_forward,
    fake=_fake_forward,
    group=_Options,
)
_BACKWARD = Op(
    "linear_log_probs_backward(Tensor x, Tensor weight, Tensor? bias, bool[] wanted, "
    "Tensor statistics, Tensor picked, Tensor? dlog_probs, Tensor? dentropy, Tensor? dlse, {group})"
    " -> (Tensor?, Tensor?, Tensor?)",
    run=_backward,
    fake=_fake_backward,
    group=_Options,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, bias, targets, *ctx.options = inputs
    ctx.mark_non_differentiable(*output[3:])
    ctx.save_for_backward(x, weight, bias, *output[4:], targets)


def _gradients(ctx: Any, saved: tuple[Any, ...], *incoming: Tensor | None) -> Gradients:
    *layer, statistics, picked, targets = saved
    inputs = (*layer, list(ctx.needs_input_grad[:3]), statistics, picked, *incoming[:3])
    gradients: Gradients = _BACKWARD(*inputs, targets, *ctx.options)
    return gradients


_FORWARD.differentiate(_save, _gradients)


def linear_log_probs(
    x: Tensor,
    target: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    logit_softcapping: float | None = None,
    shift: int = 0,
    memory_budget: int | None = None,
    skip_ignored: bool = False,
    process_group: "ProcessGroup | None" = None,
) -> LogProbs:
    """What RL and preference losses need of the logits `x @ weight.T + bias`, without them.

    x is [..., H], weight [V, H] and bias [V]. `target` is [...] or, for several classes a row,
    [..., n]. The options are those of `thinops.linear_cross_entropy`.

    Returns:
        The targets' log-probabilities, in the shape of `target`, and each row's entropy,
        log-sum-exp and most likely class. The first three are fp32 and differentiable. An ignored
        target gives 0, and so do the other results of a row whose targets are all ignored.
    """
    (x, weight, bias), group = _layer.checked(x, weight, bias, process_group)
    check_tensor("target", target)
    _layer.check_local("target", target)
    _criterion.check_ignore_index(ignore_index)
    _criterion.check_number("logit_scale", logit_scale)
    several = target.ndim == x.ndim
    targets = _criterion.flat_target(target, "x", x, shift, ignore_index, several)
    targets = targets if several else targets[:, None]
    numbers = (ignore_index, logit_scale, _criterion.cap_or_zero(logit_softcapping))
    options = (_criterion.group_name(group), _layer.checked_budget(memory_budget), *numbers)

    rows = _criterion.as_rows(x)
    total = rows.shape[0]
    if skip_ignored:
        places = _live_rows(targets != ignore_index).nonzero().squeeze(1)
        rows, targets = rows.index_select(0, places.to(x.device)), targets[places]
    results = _FORWARD(rows, weight, bias, targets, *options)[:4]
    if skip_ignored:
        results = [_criterion.spread(t, places, total) for t in results]
    return LogProbs(results[0].view(target.shape), *(t.view(x.shape[:-1]) for t in results[1:]))
