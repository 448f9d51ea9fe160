"""fla's cross entropy, linear cross entropy, KL divergence and l2warp."""

from typing import Any

from torch import Tensor, nn

from thinops._checks import check_constant, check_tensor
from thinops.nn._loss import ConfiguredLoss
from thinops.ops._criterion import ProcessGroup, Reduction, as_rows
from thinops.ops.cross_entropy import cross_entropy
from thinops.ops.linear_cross_entropy import linear_cross_entropy
from thinops.ops.linear_divergence import linear_divergence


def cross_entropy_loss(
    logits: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    logit_softcapping: float | None = None,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: "ProcessGroup | None" = None,
) -> Any:
    """The losses and z-losses of the rows."""
    return cross_entropy(
        logits,
        target,
        reduction="none",
        return_z_loss=True,
        label_smoothing=label_smoothing,
        logit_scale=logit_scale,
        lse_square_scale=lse_square_scale,
        logit_softcapping=logit_softcapping,
        ignore_index=ignore_index,
        inplace_backward=inplace_backward,
        process_group=process_group,
    )


def fused_linear_cross_entropy_loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    logit_softcapping: float | None = None,
    num_chunks: int = 8,
    reduction: Reduction = "mean",
    use_l2warp: bool = False,
    l2_penalty_factor: float = 1e-4,
    accumulate_grad_in_fp32: bool = True,
    process_group: "ProcessGroup | None" = None,
) -> Any:
    """`num_chunks` and `accumulate_grad_in_fp32` are hints, which thinops has no use for."""
    check_tensor("x", x)
    check_tensor("target", target)
    return linear_cross_entropy(
        as_rows(x),
        target.flatten(),
        weight,
        bias,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        logit_scale=logit_scale,
        logit_softcapping=logit_softcapping,
        reduction=reduction,
        l2warp=l2_penalty_factor if use_l2warp else 0.0,
        process_group=process_group,
    )


def _check_batchmean(reduction: str) -> None:
    if reduction != "batchmean":
        raise ValueError(f"reduction must be 'batchmean', got {reduction!r}")


def fused_kl_div_loss(
    x: Tensor,
    target_x: Tensor,
    weight: Tensor,
    target_weight: Tensor,
    reduction: str = "batchmean",
    accumulate_grad_in_fp32: bool = True,
) -> Tensor:
    """KL(teacher || student), as a mean over the rows."""
    _check_batchmean(reduction)
    check_constant("target_x", target_x)
    check_constant("target_weight", target_weight)
    return linear_divergence(x, weight, target_x, target_weight)


def l2_warp(loss: Tensor, logits: Tensor, l2_penalty_factor: float = 1e-4) -> Tensor:
    """`loss`, with an extra gradient that pulls each row's largest logit toward 0."""
    top = logits.max(-1).values.float()
    penalty = ((top - top.detach()) * top.detach()).sum() * (
        l2_penalty_factor / max(top.numel(), 1)
    )
    return loss + penalty.to(loss.dtype)


class FusedCrossEntropyLoss(ConfiguredLoss):
    def __init__(
        self,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        lse_square_scale: float = 0.0,
        logit_softcapping: float | None = None,
        inplace_backward: bool = False,
        process_group: "ProcessGroup | None" = None,
        return_z_loss: bool = False,
    ) -> None:
        super().__init__(locals())

    def forward(self, input: Tensor, target: Tensor) -> Any:
        return cross_entropy(input, target, **self._options())


class FusedLinearCrossEntropyLoss(ConfiguredLoss):
    def __init__(
        self,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        logit_softcapping: float | None = None,
        num_chunks: int = 8,
        reduction: Reduction = "mean",
        use_l2warp: bool = False,
        l2_penalty_factor: float = 1e-4,
        accumulate_grad_in_fp32: bool = True,
        process_group: "ProcessGroup | None" = None,
    ) -> None:
        super().__init__(locals())

    def forward(self, x: Tensor, target: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        return fused_linear_cross_entropy_loss(x, target, weight, bias, **self._options())


class FusedKLDivLoss(nn.Module):
    def __init__(self, reduction: str = "batchmean", accumulate_grad_in_fp32: bool = True) -> None:
        super().__init__()
        _check_batchmean(reduction)
        self.reduction, self.accumulate_grad_in_fp32 = reduction, accumulate_grad_in_fp32

    def forward(self, x: Tensor, target_x: Tensor, weight: Tensor, target_weight: Tensor) -> Tensor:
        return fused_kl_div_loss(x, target_x, weight, target_weight, self.reduction)


_KL: dict[str, object] = {"FusedKLDivLoss": FusedKLDivLoss, "fused_kl_div_loss": fused_kl_div_loss}
_PLAIN: dict[str, object] = {
    "FusedCrossEntropyLoss": FusedCrossEntropyLoss,
    "cross_entropy_loss": cross_entropy_loss,
}
_LINEAR: dict[str, object] = {
    "FusedLinearCrossEntropyLoss": FusedLinearCrossEntropyLoss,
    "fused_linear_cross_entropy_loss": fused_linear_cross_entropy_loss,
}
SERVES: dict[str, dict[str, object]] = {
    "fla.modules": {
        "FusedCrossEntropyLoss": FusedCrossEntropyLoss,
        "FusedKLDivLoss": FusedKLDivLoss,
        "FusedLinearCrossEntropyLoss": FusedLinearCrossEntropyLoss,
    },
    "fla.modules.fused_cross_entropy": _PLAIN,
    "fla.modules.fused_cross_entropy.ops": _PLAIN,
    "fla.modules.fused_kl_div": _KL,
    "fla.modules.fused_kl_div.ops": _KL,
    "fla.modules.fused_linear_cross_entropy": _LINEAR,
    "fla.modules.fused_linear_cross_entropy.ops": _LINEAR,
    "fla.modules.l2warp": {"l2_warp": l2_warp},
}
