"""flash-attn's cross entropy. `precomputed_lse` is a hint, which thinops has no use for."""

from typing import Any

from torch import Tensor

from thinops.nn._loss import ConfiguredLoss
from thinops.ops._criterion import ProcessGroup, Reduction
from thinops.ops.cross_entropy import cross_entropy


def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: "ProcessGroup | None" = None,
) -> Any:
    """The losses and z-losses of the rows."""
    return cross_entropy(
        logits, labels, reduction="none", return_z_loss=True, label_smoothing=label_smoothing,
        logit_scale=logit_scale, lse_square_scale=lse_square_scale, ignore_index=ignore_index,
        inplace_backward=inplace_backward, process_group=process_group,
    )  # fmt: skip


class CrossEntropyLoss(ConfiguredLoss):
    def __init__(
        self,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        lse_square_scale: float = 0.0,
        inplace_backward: bool = False,
        process_group: "ProcessGroup | None" = None,
        return_z_loss: bool = False,
    ) -> None:
        super().__init__(locals())

    def forward(self, input: Tensor, target: Tensor, precomputed_lse: Tensor | None = None) -> Any:
        return cross_entropy(input, target, **self._options())


SERVES: dict[str, dict[str, object]] = {
    "flash_attn.losses.cross_entropy": {"CrossEntropyLoss": CrossEntropyLoss},
    "flash_attn.ops.triton.cross_entropy": {"cross_entropy_loss": cross_entropy_loss},
}
