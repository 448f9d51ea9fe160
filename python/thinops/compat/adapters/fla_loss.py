"""fla's cross entropy, linear cross entropy and l2warp."""

from typing import Any

from torch import Tensor

from thinops._checks import check_tensor
from thinops.nn._loss import ConfiguredLoss
from thinops.ops._criterion import ProcessGroup, Reduction, as_rows
from thinops.ops.cross_entropy import cross_entropy
from thinops.ops.linear_cross_entropy import linear_cross_entropy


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
        "FusedLinearCrossEntropyLoss": FusedLinearCrossEntropyLoss,
    },
    "fla.modules.fused_cross_entropy": _PLAIN,
    "fla.modules.fused_cross_entropy.ops": _PLAIN,
    "fla.modules.fused_linear_cross_entropy": _LINEAR,
    "fla.modules.fused_linear_cross_entropy.ops": _LINEAR,
    "fla.modules.l2warp": {"l2_warp": l2_warp},
}
