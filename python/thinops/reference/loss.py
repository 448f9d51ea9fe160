"""Cross entropy, with every logit in memory."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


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

    z = logits * logit_scale
    if logit_softcapping is not None:
        z = logit_softcapping * torch.tanh(z / logit_softcapping)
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
