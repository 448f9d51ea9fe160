"""The losses as modules. Their options are attributes, which may be changed between calls."""

from typing import Any

from torch import Tensor, nn

from thinops.ops._criterion import ProcessGroup, Reduction, check_reduction
from thinops.ops.cross_entropy import cross_entropy
from thinops.ops.linear_cross_entropy import linear_cross_entropy


class ConfiguredLoss(nn.Module):
    """Keeps a constructor's `locals()` as attributes, and hands them back as keyword arguments."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__()
        check_reduction(arguments["reduction"])
        self._names = tuple(name for name in arguments if name not in ("self", "__class__"))
        for name in self._names:
            if name == "class_weight":
                self.register_buffer(name, arguments[name])
            else:
                setattr(self, name, arguments[name])

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._names}


class FusedCrossEntropyLoss(ConfiguredLoss):
    """`thinops.cross_entropy` with its options fixed."""

    def __init__(
        self,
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
        return_z_loss: bool = False,
        inplace_backward: bool = False,
        process_group: "ProcessGroup | None" = None,
    ) -> None:
        super().__init__(locals())

    def forward(
        self, logits: Tensor, target: Tensor, *, divisor: float | Tensor | None = None
    ) -> Any:
        return cross_entropy(logits, target, divisor=divisor, **self._options())


class FusedLinearCrossEntropyLoss(ConfiguredLoss):
    """`thinops.linear_cross_entropy` with its options fixed. It owns no parameters."""

    def __init__(
        self,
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
        return_z_loss: bool = False,
        memory_budget: int | None = None,
        skip_ignored: bool = False,
        process_group: "ProcessGroup | None" = None,
    ) -> None:
        super().__init__(locals())

    def forward(
        self,
        x: Tensor,
        target: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        divisor: float | Tensor | None = None,
    ) -> Any:
        return linear_cross_entropy(x, target, weight, bias, divisor=divisor, **self._options())
