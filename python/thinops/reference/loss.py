"""The losses, with every logit in memory."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _transformed(logits: Tensor, scale: float, cap: float | None) -> Tensor:
    return logits * scale if cap is None else cap * torch.tanh(logits * scale / cap)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    logit_softcapping: float | None = None,
    lse_square_scale: float = 0.0,
    l2warp: float = 0.0,
    class_weight: Tensor | None = None,
    shift: int = 0,
    divisor: float | Tensor | None = None,
    return_z_loss: bool = False,
    empty_mean_is_zero: bool = False,
) -> Any:
    if shift:
        target = target.roll(-shift, -1)
        target[..., -shift:] = ignore_index
    counted = target != ignore_index
    classes = target.long().where(counted, 0)
    weights = (logits.new_ones(logits.shape[-1]) if class_weight is None else class_weight).to(
        logits
    )
    row_weights = weights[classes] * counted

    z = _transformed(logits, logit_scale, logit_softcapping)
    surprise = -z.log_softmax(-1)
    loss = (1 - label_smoothing) * row_weights * surprise.gather(-1, classes[..., None])[..., 0]
    if label_smoothing:
        loss = loss + label_smoothing * (weights * surprise).mean(-1) * counted
    z_loss = lse_square_scale * row_weights * z.logsumexp(-1).square()
    loss = loss + z_loss

    if reduction != "none":
        loss, z_loss = loss.sum(), z_loss.sum()
    if reduction == "mean":
        count = row_weights.sum() if divisor is None else divisor
        if not (empty_mean_is_zero and count == 0):
            loss, z_loss = loss / count, z_loss / count
    if l2warp:
        top = logits.gather(-1, logits.argmax(-1, keepdim=True))[..., 0]
        penalty = top.square() * (l2warp / 2 / (target.numel() if divisor is None else divisor))
        gradient_only = penalty - penalty.detach()
        loss = loss + (gradient_only if reduction == "none" else gradient_only.sum())
    return (loss, z_loss.detach()) if return_z_loss else loss


def linear_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any
) -> Any:
    return cross_entropy(F.linear(x, weight, bias), target, empty_mean_is_zero=True, **options)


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
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The targets' log-probabilities, and each row's entropy, log-sum-exp and argmax."""
    targets = target if target.ndim == x.ndim else target[..., None]
    if shift:
        targets = targets.roll(-shift, -2)
        targets[..., -shift:, :] = ignore_index
    counted = targets != ignore_index
    live = counted.any(-1) | (targets.shape[-1] == 0)
    z = _transformed(F.linear(x, weight, bias), logit_scale, logit_softcapping)
    log_p = z.log_softmax(-1)
    log_probs = log_p.gather(-1, targets.long().where(counted, 0)).where(counted, 0)
    entropy, lse, argmax = -_expectation(log_p, log_p), z.logsumexp(-1), z.argmax(-1)
    return log_probs.view(target.shape), entropy * live, lse * live, argmax * live


def _expectation(log_p: Tensor, values: Tensor) -> Tensor:
    return (log_p.exp() * values.where(log_p != -torch.inf, 0)).sum(-1)


def linear_divergence(
    x: Tensor,
    weight: Tensor,
    x_teacher: Tensor,
    weight_teacher: Tensor,
    *,
    bias: Tensor | None = None,
    bias_teacher: Tensor | None = None,
    beta: float = 0.0,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    divisor: float | Tensor | None = None,
) -> Tensor:
    log_p = (F.linear(x, weight, bias) / temperature).log_softmax(-1)
    log_t = (
        (F.linear(x_teacher, weight_teacher, bias_teacher) / temperature).log_softmax(-1).detach()
    )
    if beta == 0:
        loss = _expectation(log_t, log_t - log_p)
    elif beta == 1:
        loss = _expectation(log_p, log_p - log_t)
    else:
        log_m = torch.logaddexp(log_t + math.log(beta), log_p + math.log1p(-beta))
        loss = beta * _expectation(log_t, log_t - log_m)
        loss = loss + (1 - beta) * _expectation(log_p, log_p - log_m)
    mask = torch.ones_like(loss, dtype=torch.bool) if mask is None else mask
    loss = loss.where(mask, 0)
    if reduction == "mean":
        return loss.sum() / (mask.sum().clamp(min=1) if divisor is None else divisor)
    return loss.sum() if reduction == "sum" else loss
