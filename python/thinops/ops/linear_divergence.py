"""The divergence between two output layers, in bounded memory; see csrc/loss/divergence.h.

Like the linear loss, it takes chunks of rows and forms the gradients during the forward, or again
in the backward if each row has its own incoming gradient. Both layers' fp32 logits are four times
the size of their gradient, so they are taken in smaller parts still, in the room that the
gradient has not filled yet.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinops._checks import check_tensor
from thinops._dispatch import Gradients, Op
from thinops._extension import C
from thinops.ops import _criterion, _layer, _products
from thinops.ops._criterion import ProcessGroup, Reduction, sum_over_ranks
from thinops.ops._layer import Layer
from thinops.ops._products import chunk_size, chunks, rows_within

# The reverse KL's gradient grows with the gap between the logits, which fp16 needs room for.
_FP16_ROOM = 16

# The loss and the student's entropy; dx, dweight and dbias, where stored; their factor in fp16.
Outputs = tuple[Tensor | None, ...]


class _Options(NamedTuple):
    x_teacher: Tensor
    weight_teacher: Tensor
    bias_teacher: Tensor | None
    mask: Tensor | None
    divisor: Tensor | None
    reduction: str
    group: str | None
    budget: int
    beta: float
    student_logit_scale: float
    student_logit_softcapping: float
    teacher_logit_scale: float
    teacher_logit_softcapping: float


_TENSORS = 5


class _Workspace:
    """Holds a chunk's dlogits and, in the room that those have yet to fill, a part's logits."""

    def __init__(self, x: Tensor, classes: int, budget: int, with_gradient: bool) -> None:
        self.classes, self.pitch, self.size = classes, _products.pitch(classes), x.shape[0]
        self.stored = x.itemsize if with_gradient else 0  # bytes a class, like `room`
        if with_gradient:
            self.size = chunk_size(self.size, rows_within(budget * 2 // 3, classes, x.itemsize))
        least, most = self.size * self.stored + 8, self.size * (self.stored + 8)
        self.room = min(max(rows_within(budget, classes, 1), least), most)
        self.bytes = x.new_empty(self.room * self.pitch, dtype=torch.uint8)

    def matrix(self, start: int, rows: int, dtype: torch.dtype) -> Tensor:
        flat = self.bytes[start * self.pitch : (start + rows * dtype.itemsize) * self.pitch]
        return flat.view(dtype).view(rows, self.pitch)[:, : self.classes]

    def parts(self, rows: int) -> Iterator[tuple[slice, Sequence[Tensor]]]:
        """Runs of a chunk's rows, each with room for two sets of logits. There is always one."""
        start = 0
        while True:
            count = chunk_size(rows - start, (self.room - start * self.stored) // (self.stored + 8))
            logits = self.matrix((start + count) * self.stored, 2 * count, torch.float32)
            yield slice(start, start + count), logits.tensor_split(2)
            if (start := start + count) == rows:
                return


class _Pair:
    """Compares the two layers."""

    def __init__(self, student: Layer, options: _Options, with_entropy: bool) -> None:
        self.group, self.with_entropy = _criterion.find_group(options.group), with_entropy
        self.numbers = dict(zip(options._fields[-5:], options[-5:], strict=True))
        self.heads = student[1:], options[1:3]
        self.formulas = [
            _criterion.softmax_formula(student.weight.shape[0], self.group, *pair)
            for pair in (options[-4:-2], options[-2:])
        ]

    def _project(self, side: int, x: Tensor, logits: Tensor, statistics: Tensor) -> Tensor:
        layer, entropy = Layer(x, *self.heads[side]), self.with_entropy and side == 0
        _layer.project(layer, self.formulas[side], logits, statistics, entropy)
        _criterion.merge_ranks(statistics, self.group)
        return logits

    def compare(self, space: _Workspace, *per_row: Any) -> None:
        """Takes x, x_teacher and incoming, and fills statistics, sums and dlogits, if given."""
        for part, logits in space.parts(per_row[0].shape[0]):
            views: list[Any] = [None if t is None else t[part] for t in per_row]
            x, x_teacher, incoming, statistics, sums, dlogits = views
            of_teacher = torch.empty_like(statistics)
            sides = self.numbers | {
                "student_logits": self._project(0, x, logits[0], statistics),
                "teacher_logits": self._project(1, x_teacher, logits[1], of_teacher),
                "student_statistics": statistics,
                "teacher_statistics": of_teacher,
            }
            at_once = dlogits if self.numbers["beta"] == 0 or self.group is None else None
            C.divergence_rows(sums=sums, dlogits=at_once, incoming=incoming, **sides)
            sum_over_ranks(sums, self.group)
            if dlogits is not at_once:
                C.divergence_rows(pulls=sums[:, 1], dlogits=dlogits, incoming=incoming, **sides)


def _count(x: Tensor, options: _Options) -> Tensor:
    """What the sum over the rows is divided by."""
    if options.divisor is not None:
        return options.divisor
    if options.reduction == "mean" and options.mask is not None:
        return options.mask.sum(dtype=torch.float32)
    return x.new_full((), x.shape[0] if options.reduction == "mean" else 1, dtype=torch.float32)


def _masked(values: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return values.contiguous()
    return values.where(mask if values.ndim < 2 else mask[:, None], 0)


def _fake_sweep(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    incoming: Tensor | None,
    stores: Sequence[bool],
    with_entropy: bool,
    options: _Options,
) -> Outputs:
    rows, scalar = (x.new_empty(shape, dtype=torch.float32) for shape in (x.shape[:1], ()))
    return (
        torch.empty_like(rows if options.reduction == "none" else scalar),
        rows if with_entropy else None,
        *_products.new_sums(x, weight, *stores),
        scalar if any(stores) and x.dtype == torch.float16 else None,
    )


def _sweep(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    incoming: Tensor | None,
    stores: Sequence[bool],
    with_entropy: bool,
    options: _Options,
) -> Outputs:
    """The loss and, for the gradient `incoming` or 1, those gradients that `stores` asks for."""
    rows, classes, mask, count = x.shape[0], weight.shape[0], options.mask, _count(x, options)
    dx, dweight, dbias = _products.new_sums(x, weight, *stores)
    space, unscale = _Workspace(x, classes, options.budget, any(stores)), None
    if any(stores):
        incoming = 1 / count.where(count != 0, 1) if incoming is None else incoming
        incoming = _masked(incoming.expand(rows), mask)
        if x.dtype == torch.float16:
            peak = incoming.abs().nan_to_num(0, 0).max() if rows else count.new_ones(())
            unscale = _products.fp16_unscale(peak * abs(options.student_logit_scale) * _FP16_ROOM)
            incoming = incoming / unscale

    pair = _Pair(Layer(x, weight, bias), options, with_entropy)
    statistics, sums = _criterion.new_statistics(x), count.new_empty(rows, 2)
    per_row = (x, options.x_teacher, incoming, statistics, sums, mask, dx)
    for i, (inputs, *rest, chunk_mask, chunk_dx) in enumerate(chunks(space.size, *per_row)):
        if not any(stores):
            pair.compare(space, inputs, *rest, None)
            continue
        dlogits = space.matrix(0, inputs.shape[0], x.dtype)
        pair.compare(space, inputs, *rest, dlogits)
        if dx is not None:
            _products.form_dx(chunk_dx, dlogits, weight)
        if dweight is not None:
            _products.form_dweight(dweight, dlogits, _masked(inputs, chunk_mask), add=i > 0)
        if dbias is not None:
            C.loss_sum_rows(x=dlogits, out=dbias)
    sum_over_ranks(dx, pair.group)

    loss = _masked(sums[:, 0].clone(memory_format=torch.contiguous_format), mask)
    if options.reduction != "none":
        loss = loss.sum()
        loss = loss / count.where((count != 0) | (loss != 0), 1)
    entropy = _masked(_criterion.entropy_of(statistics), mask) if with_entropy else None
    return loss, entropy, dx, dweight, dbias, unscale


_SWEEP = Op(
    "linear_divergence(Tensor x, Tensor weight, Tensor? bias, Tensor? incoming, bool[] stores, "
    "bool with_entropy, {group}) -> (Tensor, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    run=_sweep,
    fake=_fake_sweep,
    group=_Options,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
    layer, options = inputs[:3], inputs[6:]
    ctx.mark_non_differentiable(*(t for t in output[1:] if t is not None))
    ctx.dtype, ctx.formed = layer[0].dtype, any(inputs[4])
    ctx.options = options[_TENSORS:]
    ctx.save_for_backward(*(output[2:] if ctx.formed else (*layer, *options[:_TENSORS])))


def _gradients(ctx: Any, saved: Sequence[Any], incoming: Tensor, *_: None) -> Gradients:
    if ctx.formed:
        *formed, unscale = saved
        factor = incoming if unscale is None else incoming * unscale
    else:
        stores = list(ctx.needs_input_grad[:3])
        *formed, factor = _SWEEP(*saved[:3], incoming, stores, False, *saved[3:], *ctx.options)[2:]
    return _products.finish_sums(formed, factor, ctx.dtype)


_SWEEP.differentiate(_save, _gradients)


def _check_pair(student: Layer, teacher: Layer, mask: Tensor | None) -> None:
    x, shape = student.x, student.x.shape[:-1]
    if teacher.x.shape[:-1] != shape:
        raise ValueError(
            f"x_teacher must have the rows of x, {tuple(shape)}, got {tuple(teacher.x.shape[:-1])}"
        )
    if teacher.weight.shape[0] != student.weight.shape[0]:
        raise ValueError(
            f"weight_teacher must have the {student.weight.shape[0]} classes of weight, "
            f"got {teacher.weight.shape[0]}"
        )
    if mask is not None:
        check_tensor("mask", mask)
        _layer.check_local("mask", mask)
        if mask.dtype != torch.bool:
            raise TypeError(f"mask must be bool, got {mask.dtype}")
        if mask.shape != shape:
            raise ValueError(f"mask must have shape {tuple(shape)}, got {tuple(mask.shape)}")
    for name, t in (("x_teacher", teacher.x), ("mask", mask)):
        if t is not None and t.device != x.device:
            raise ValueError(f"{name} must be on the device of x ({x.device}), got {t.device}")


def divergence_and_entropy(
    student: Layer,
    teacher: Layer,
    beta: float,
    transforms: tuple[float, float, float, float],
    *,
    mask: Tensor | None = None,
    reduction: Reduction = "mean",
    divisor: float | Tensor | None = None,
    memory_budget: int | None = None,
    group: "ProcessGroup | None" = None,
    with_entropy: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`transforms` are the student's scale and cap, then the teacher's. A cap of 0 is none."""
    student, group = _layer.checked(*student, group)
    with torch.no_grad():
        teacher, group = _layer.checked(*teacher, group, "_teacher")
    _check_pair(student, teacher, mask)
    _criterion.check_reduction(reduction)
    _criterion.check_number("beta", beta)
    shape, rows = student.x.shape[:-1], _criterion.as_rows(student.x)
    options = (
        _criterion.as_rows(teacher.x.detach()),
        *(None if t is None else t.detach() for t in teacher[1:]),
        None if mask is None else mask.flatten(),
        None if divisor is None else _criterion.divisor_tensor(divisor, reduction, rows),
        reduction,
        _criterion.group_name(group),
        _layer.checked_budget(memory_budget),
    )
    stores = [want and reduction != "none" for want in _layer.wanted_gradients(student)]
    inputs = (rows, *student[1:], None, stores, with_entropy)
    loss, entropy, *_ = _SWEEP(*inputs, *options, beta, *transforms)
    return loss.view(shape) if reduction == "none" else loss, entropy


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
    reduction: Reduction = "mean",
    divisor: float | Tensor | None = None,
    memory_budget: int | None = None,
    process_group: "ProcessGroup | None" = None,
) -> Tensor:
    """The fp32 divergence between a student's output layer and a teacher's, without their logits.

    x is [..., H] and weight [V, H]. The teacher has the same rows and classes, may have another H,
    and gets no gradient. The options not listed here are those of `thinops.linear_cross_entropy`.

    Args:
        beta: With p the student's distribution and t the teacher's, 0 is KL(t || p) and 1 is
            KL(p || t). Between them it is beta KL(t || m) + (1 - beta) KL(p || m), where
            m = beta t + (1 - beta) p.
        temperature: Divides both sets of logits. The result is not multiplied by its square.
        mask: Bool [...]. Rows where it is False have no loss and no gradient, and a mean does not
            count them.
    """
    _criterion.check_number("temperature", temperature)
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be positive and finite, got {temperature}")
    student, teacher = Layer(x, weight, bias), Layer(x_teacher, weight_teacher, bias_teacher)
    transforms = (1 / temperature, 0.0, 1 / temperature, 0.0)
    return divergence_and_entropy(
        student, teacher, beta, transforms,
        mask=mask, reduction=reduction, divisor=divisor, memory_budget=memory_budget,
        group=process_group,
    )[0]  # fmt: skip
