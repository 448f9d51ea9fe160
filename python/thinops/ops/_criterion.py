"""What the losses share: their options, and the steps of csrc/loss/loss.h."""

import math
from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from thinops._checks import check_constant, check_count, check_group, check_tensor
from thinops._dispatch import tensor_count
from thinops._extension import C

Reduction: TypeAlias = Literal["mean", "sum", "none"]
ProcessGroup: TypeAlias = "dist.ProcessGroup"
Losses: TypeAlias = tuple[Tensor, Tensor | None]  # the loss and the z-loss


class Options(NamedTuple):
    """What each registered op ends with, tensors first."""

    target: Tensor
    class_weight: Tensor | None
    divisor: Tensor | None
    reduction: str
    group: str | None
    ignore_index: int
    label_smoothing: float
    logit_scale: float
    logit_softcapping: float
    lse_square_scale: float
    l2warp: float


class Formula(NamedTuple):
    """What the kernels need for a row's loss, besides its target."""

    class_weight: Tensor | None
    first_class: int
    classes: int
    ignore_index: int
    label_smoothing: float
    logit_scale: float
    logit_softcapping: float
    lse_square_scale: float
    l2warp: float


class _Reduction(NamedTuple):
    divisor: Tensor | None
    mean: bool
    empty_mean_is_zero: bool


_TENSORS = tensor_count(Options)
STATISTICS_FLOATS = 9
MAX, SUM, TARGET, MOMENT, TOP_CLASS = 0, 1, 2, 5, 7  # columns of RowStatistics
_NUMBERS = ("label_smoothing", "logit_scale", "logit_softcapping", "lse_square_scale", "l2warp")


def check_reduction(reduction: object) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")


def check_ignore_index(ignore_index: object) -> None:
    """For the callers that use it before the C code has checked it."""
    check_count("ignore_index", ignore_index, -(2**63))
    if ignore_index >= 2**63:  # type: ignore[operator]
        raise TypeError(f"ignore_index must be a 64-bit integer, got {ignore_index}")


def _shifted(target: Tensor, shift: int, ignore_index: int) -> Tensor:
    """Not torch's `pad`, which rounds its value to a double."""
    if torch.compiler.is_exporting():  # a slice would rule out lengths near the shift
        length = target.shape[-1]
        later = torch.arange(length, device=target.device) + shift
        return target[..., later.clamp(max=length - 1)].masked_fill(later >= length, ignore_index)
    return torch.cat([target[..., shift:], torch.full_like(target[..., :shift], ignore_index)], -1)


def flat_target(
    target: Tensor, name: str, rows: Tensor, shift: int, ignore_index: int, several: bool = False
) -> Tensor:
    """The target of each row of `rows`, which is [..., width]: [N], or [N, n] for `several`."""
    check_tensor("target", target)
    shape = rows.shape
    if not shape:
        raise ValueError(f"{name} must have at least one dimension, got none")
    if (target.shape[:-1] if several else target.shape) != shape[:-1]:
        raise ValueError(
            f"target must have the shape of {name} without its last dimension, "
            f"{tuple(shape[:-1])}, got {tuple(target.shape)}"
        )
    if target.dtype == torch.int32:
        check_ignore_index(ignore_index)
        if not -(2**31) <= ignore_index < 2**31:  # torch would wrap it around to a class
            target = target.long()
    if shift != 0:
        check_count("shift", shift, 0)
        check_ignore_index(ignore_index)
        if len(shape) == 1:
            raise ValueError("shift needs a target with a dimension of positions, got a scalar")
        if several:
            target = _shifted(target.mT, shift, ignore_index).mT
        else:
            target = _shifted(target, shift, ignore_index)
    if several:
        return as_rows(target)
    return target if target.ndim == 1 else target.flatten()


def as_rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x[None] if x.ndim == 1 else x.flatten(0, -2)


def divisor_tensor(divisor: float | Tensor, reduction: str, like: Tensor) -> Tensor:
    """An fp32 scalar on the device of `like`, made without waiting for that device."""
    if reduction != "mean":
        raise ValueError(f"divisor needs reduction='mean', got {reduction!r}")
    if isinstance(divisor, Tensor):
        check_tensor("divisor", divisor)
        check_constant("divisor", divisor)
        if divisor.numel() != 1:
            raise ValueError(f"divisor must have one element, got shape {tuple(divisor.shape)}")
        return divisor.reshape(()).to(like.device, torch.float32, non_blocking=divisor.is_cpu)
    if not isinstance(divisor, (Real, torch.SymInt, torch.SymFloat)):
        raise TypeError(f"divisor must be a number or a tensor, got {divisor!r}")
    if not 0 <= divisor < math.inf:
        raise ValueError(f"divisor must be finite and not negative, got {divisor}")
    if torch.compiler.is_compiling():  # new_full would make a constant of it
        return like.new_ones((), dtype=torch.float32) * divisor
    return like.new_full((), divisor, dtype=torch.float32)


def group_name(group: "ProcessGroup | None") -> str | None:
    """A registered op cannot take the group itself."""
    if group is None:
        return None
    check_group(group)
    return group.group_name


def find_group(name: Any) -> "ProcessGroup | None":
    return None if name is None else torch._C._distributed_c10d._resolve_process_group(name)


def sum_over_ranks(x: Tensor | None, group: "ProcessGroup | None") -> None:
    if x is not None and group is not None:
        dist.all_reduce(x, group=group)


def merge_ranks(statistics: Tensor, group: "ProcessGroup | None") -> None:
    """Turns the statistics of this rank's classes into those of all."""
    if group is not None:
        shards = statistics.new_empty((group.size(), *statistics.shape))
        dist.all_gather_into_tensor(shards.flatten(0, 1), statistics, group)
        C.loss_merge(shards=shards, statistics=statistics)


def _own_classes(width: int, group: "ProcessGroup | None") -> tuple[int, int]:
    """The first of this rank's `width` classes, and the number of all."""
    return (0, width) if group is None else (group.rank() * width, group.size() * width)


def softmax_formula(
    width: int, group: "ProcessGroup | None", scale: float, cap: float, ignore_index: int = -100
) -> Formula:
    return Formula(None, *_own_classes(width, group), ignore_index, 0.0, scale, cap, 0.0, 0.0)


def entropy_of(statistics: Tensor) -> Tensor:
    return statistics[:, SUM].log() - statistics[:, MOMENT] / statistics[:, SUM]


def check_number(name: str, number: object) -> None:
    """A tensor would lose its gradient, and l2warp=True would be a factor of 1."""
    if isinstance(number, (Tensor, bool)):
        raise TypeError(f"{name} must be a number, got a {type(number).__name__}")


def cap_or_zero(cap: float | None) -> float:
    if cap is None:
        return 0.0
    check_number("logit_softcapping", cap)
    if cap == 0:
        raise ValueError("logit_softcapping must be positive, or None for no cap, got 0")
    return cap


def pack(
    rows: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    divisor: float | Tensor | None,
    reduction: str,
    group: "ProcessGroup | None",
    ignore_index: int,
    formula: tuple[Any, ...],
) -> Options:
    """The public options as the ops take them. The C code checks their ranges."""
    check_reduction(reduction)
    if class_weight is not None:
        check_tensor("class_weight", class_weight)
        check_constant("class_weight", class_weight)
    smoothing, scale, cap, lse_square_scale, l2warp = formula
    numbers = (smoothing, scale, cap_or_zero(cap), lse_square_scale, l2warp)
    for name, number in zip(_NUMBERS, numbers, strict=True):
        if type(number) is not float:
            check_number(name, number)
    count = None if divisor is None else divisor_tensor(divisor, reduction, rows)
    return Options(
        target, class_weight, count, reduction, group_name(group), ignore_index, *numbers
    )


def save(ctx: Any, tensors: Sequence[Tensor | None], options: Sequence[Any]) -> None:
    ctx.save_for_backward(*tensors, *options[:_TENSORS])
    ctx.numbers = options[_TENSORS:]


def restore(ctx: Any, saved: Sequence[Any]) -> tuple[Sequence[Any], Options]:
    """The tensors and the options that `save` was given."""
    return saved[:-_TENSORS], Options._make((*saved[-_TENSORS:], *ctx.numbers))


def new_statistics(rows: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], STATISTICS_FLOATS, dtype=torch.float32)


def new_losses(statistics: Tensor, reduction: str, with_z_loss: bool) -> Losses:
    loss = statistics.new_empty(size=statistics.shape[:1] if reduction == "none" else ())
    return loss, torch.empty_like(loss) if with_z_loss else None


def spread(values: Tensor, places: Tensor, rows: int) -> Tensor:
    """Results for the rows at `places`, among zeros for those that were skipped."""
    if values.ndim == 0:
        return values
    return values.new_zeros(rows, *values.shape[1:]).index_copy(0, places, values)


def shaped(loss: Tensor, target: Tensor) -> Tensor:
    return loss if loss.ndim == 0 or target.ndim == 1 else loss.view(target.shape)


class Criterion:
    """The kernels for one criterion, on a rank that holds `width` classes.

    The methods that take a target work on any run of the rows.
    """

    def __init__(self, width: int, options: Options, empty_mean_is_zero: bool = False):
        self.target, class_weight, divisor, reduction, group, *numbers = options
        self.group = find_group(group)
        new = tuple.__new__  # a named tuple's own constructor is slower
        self._reduction = new(_Reduction, (divisor, reduction == "mean", empty_mean_is_zero))
        self.formula = new(Formula, (class_weight, *_own_classes(width, self.group), *numbers))

    def scan(self, logits: Tensor, target: Tensor, statistics: Tensor) -> None:
        C.loss_scan(
            self._reduction, self.formula, logits=logits, statistics=statistics, target=target
        )
        merge_ranks(statistics, self.group)

    def reduce(self, statistics: Tensor, loss: Tensor, z_loss: Tensor | None) -> None:
        C.loss_reduce(
            self._reduction, self.formula,
            statistics=statistics, loss=loss, z_loss=z_loss, target=self.target,
        )  # fmt: skip

    def scan_reduce(
        self, logits: Tensor, statistics: Tensor, loss: Tensor, z_loss: Tensor | None
    ) -> None:
        if self.group is None:
            C.loss_scan(
                self._reduction, self.formula,
                logits=logits, statistics=statistics, loss=loss, z_loss=z_loss, target=self.target,
            )  # fmt: skip
        else:
            self.scan(logits, self.target, statistics)
            self.reduce(statistics, loss, z_loss)

    def factors(self, like: Tensor) -> Tensor:
        """What the reduction multiplies each row's loss, and its l2warp term, by."""
        factors = like.new_empty(2, dtype=torch.float32)
        C.loss_factors(self._reduction, self.formula, factors=factors, target=self.target)
        return factors

    def gradient(self, logits: Tensor, statistics: Tensor, incoming: Tensor, out: Tensor) -> None:
        statistics = statistics.contiguous()  # a saved-tensor hook may have changed that
        C.loss_gradient(
            self.formula, logits=logits, statistics=statistics, dlogits=out,
            incoming=incoming, factors=self.factors(logits), target=self.target,
        )  # fmt: skip

    def scan_gradient(
        self,
        logits: Tensor,
        target: Tensor,
        statistics: Tensor,
        incoming: Tensor | None,
        factors: Tensor | None,
        column_sums: Tensor | None,
    ) -> None:
        """Scans the logits, and overwrites them with their gradient."""
        step = C.loss_scan_gradient
        if self.group is not None:
            self.scan(logits, target, statistics)
            step = partial(C.loss_gradient, dlogits=logits)
        step(
            self.formula, logits=logits, statistics=statistics,
            incoming=incoming, factors=factors, column_sums=column_sums, target=target,
        )  # fmt: skip
