"""Cross entropy on logits: one read of them forward, one read and one write backward."""

from typing import Any

import torch
from torch import Tensor

from thinops._checks import check_tensor
from thinops._dispatch import Gradients, Op
from thinops.ops import _criterion
from thinops.ops._criterion import Criterion, Options, ProcessGroup, Reduction

Outputs = tuple[Tensor, Tensor | None, Tensor]  # loss, z-loss, statistics


def _fake_forward(logits: Tensor, with_z_loss: bool, inplace: bool, options: Options) -> Outputs:
    statistics = _criterion.new_statistics(logits)
    return *_criterion.new_losses(statistics, options.reduction, with_z_loss), statistics


def _forward(logits: Tensor, with_z_loss: bool, inplace: bool, options: Options) -> Outputs:
    criterion = Criterion(logits.shape[1], options)
    statistics = _criterion.new_statistics(logits)
    loss, z_loss = _criterion.new_losses(statistics, options.reduction, with_z_loss)
    criterion.scan_reduce(logits, statistics, loss, z_loss)
    return loss, z_loss, statistics


def _new_gradient(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _backward(logits: Tensor, statistics: Tensor, incoming: Tensor, options: Options) -> Tensor:
    dlogits = _new_gradient(logits)
    Criterion(logits.shape[1], options).gradient(logits, statistics, incoming, dlogits)
    return dlogits


def _backward_inplace(
    logits: Tensor, statistics: Tensor, incoming: Tensor, options: Options
) -> None:
    Criterion(logits.shape[1], options).gradient(logits, statistics, incoming, logits)


_FORWARD = Op(
    "cross_entropy(Tensor logits, bool with_z_loss, bool inplace_backward, {group})"
    " -> (Tensor, Tensor?, Tensor)",
    run=_forward,
    fake=_fake_forward,
    group=Options,
)
_BACKWARD = Op(
    "cross_entropy_backward(Tensor logits, Tensor statistics, Tensor incoming, {group}) -> Tensor",
    run=_backward,
    fake=_new_gradient,
    group=Options,
)
_BACKWARD_INPLACE = Op(
    "cross_entropy_backward_(Tensor(a!) logits, Tensor statistics, Tensor incoming, {group}) -> ()",
    run=_backward_inplace,
    fake=lambda *_: None,
    group=Options,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
    logits, _, ctx.inplace, *options = inputs
    ctx.mark_non_differentiable(*(x for x in output[1:] if x is not None))
    _criterion.save(ctx, (logits, output[2]), options)


def _gradients(ctx: Any, saved: tuple[Any, ...], incoming: Tensor, *_: None) -> Gradients:
    (logits, statistics), options = _criterion.restore(ctx, saved)
    if not (ctx.inplace and _may_overwrite(logits)):  # a saved-tensor hook may change strides
        return (_BACKWARD(logits, statistics, incoming, *options),)
    dlogits = logits.detach()
    _BACKWARD_INPLACE(dlogits, statistics, incoming, *options)
    return (dlogits,)


_FORWARD.differentiate(_save, _gradients)


def _may_overwrite(logits: Tensor) -> bool:
    """A compiled graph plans its own memory, and rows that overlap cannot hold a gradient."""
    if torch.compiler.is_compiling() or logits.is_neg():
        return False
    return logits.stride(1) == 1 and logits.stride(0) >= logits.shape[1]


def cross_entropy(
    logits: Tensor,
    target: Tensor,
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
    inplace_backward: bool = False,
    process_group: "ProcessGroup | None" = None,
) -> Any:
    """The fp32 cross entropy of `logits` [..., V] against the classes `target` [...].

    Args:
        ignore_index: The target of rows that have no loss and no gradient.
        reduction: "mean" divides by the other rows' count (or their class weights), and is NaN if
            there are none. "none" returns a loss per row, in the shape of `target`.
        label_smoothing: The share of each target that is spread evenly over all classes.
        logit_scale: Multiplies the logits.
        logit_softcapping: c in c * tanh(logits / c), which follows the scale.
        lse_square_scale: Adds this times logsumexp(logits) ** 2, the z-loss, to each row's loss.
        l2warp: Adds this times its value, over the number of rows, to the gradient of each row's
            largest logit. The loss is unchanged.
        class_weight: A weight for each class of the whole vocabulary, as in torch.
        shift: Position t of the last dimension of `target` is scored against position t + shift,
            and the last `shift` positions are ignored.
        divisor: Replaces the count in a mean, so that micro-batches add up to their whole batch.
        return_z_loss: Returns (loss, z_loss). The second is part of the first, and has no gradient.
        inplace_backward: Lets backward overwrite `logits` with their gradient.
        process_group: Rank r holds the classes from r * V on. Every rank passes the same `target`
            and gets the whole loss.
    """
    check_tensor("logits", logits)
    targets = _criterion.flat_target(target, "logits", logits, shift, ignore_index)
    rows = _criterion.as_rows(logits)
    formula = (label_smoothing, logit_scale, logit_softcapping, lse_square_scale, l2warp)
    options = _criterion.pack(
        rows, targets, class_weight, divisor, reduction, process_group, ignore_index, formula
    )
    inplace = inplace_backward and _may_overwrite(rows)
    loss, z_loss, _ = _FORWARD(rows, return_z_loss, inplace, *options)
    loss = _criterion.shaped(loss, target)
    return (loss, _criterion.shaped(z_loss, target)) if return_z_loss else loss
