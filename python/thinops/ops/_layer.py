"""An output layer whose logits are never rounded to 16 bits: the steps of csrc/loss/linear.h.

Hopper forms the logits in registers. Elsewhere cuBLAS writes them in fp32, a chunk at a time.
"""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinops._checks import check_count, check_tensor
from thinops._dispatch import Gradients, autocast, autocast_dtype
from thinops._extension import C
from thinops.ops import _products
from thinops.ops._criterion import Formula, ProcessGroup, sum_over_ranks
from thinops.ops._products import chunk_size, chunks, first_rows, new_logits

DEFAULT_MEMORY_BUDGET = 2 << 30

# A slice of the vocabulary gains nothing from more classes and more bytes than these. The width
# fills whole waves of tiles on 132 multiprocessors.
_SLICE_CLASSES, _SLICE_BYTES = 99 * 128, 384 << 20
_SLICE_TILE, _NARROWEST_SLICE = 128, 1024


class Layer(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None


class Derivative(NamedTuple):
    """What linear_gradient needs for each row."""

    coefficients: Tensor
    hits: Tensor
    picked: Tensor
    targets: Tensor


def is_dtensor(x: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and then none exists
    return module is not None and isinstance(x, module.DTensor)


def check_local(name: str, x: object) -> None:
    if is_dtensor(x):
        raise TypeError(
            f"{name} must be a plain tensor, the same on every rank that shares the vocabulary, "
            f"got a DTensor; pass {name}.full_tensor()"
        )


def _own_classes(
    name: str, x: Any, group: "ProcessGroup | None"
) -> tuple[Tensor, "ProcessGroup | None"]:
    """This rank's part of a DTensor, and the group that has the others."""
    mesh = x.device_mesh
    if mesh.ndim != 1 or not x.placements[0].is_shard(0):
        raise TypeError(
            f"{name} must be a plain tensor or a DTensor with placements (Shard(0),), got "
            f"{x.placements}; pass {name}.full_tensor(), or this rank's classes and process_group"
        )
    if x.shape[0] % mesh.size():
        raise ValueError(
            f"{name} must have equally many classes on each of its {mesh.size()} ranks, got "
            f"{x.shape[0]} in all; pad the vocabulary, or pass {name}.full_tensor()"
        )
    if group is not None and group.group_name != mesh.get_group().group_name:
        raise ValueError(f"{name} must be sharded over the same group as the other classes")
    return x.to_local(), mesh.get_group()


def checked(
    x: Tensor, weight: Tensor, bias: Tensor | None, group: "ProcessGroup | None", suffix: str = ""
) -> tuple[Layer, "ProcessGroup | None"]:
    """The arguments after autocast, as plain tensors, and the group that shares the classes."""
    x_name, weight_name, bias_name = "x" + suffix, "weight" + suffix, "bias" + suffix
    check_tensor(x_name, x)
    check_local(x_name, x)
    if x.ndim == 0:
        raise ValueError(f"{x_name} must have at least one dimension, got none")
    if bias is not None and is_dtensor(bias) != is_dtensor(weight):
        raise TypeError(f"{weight_name} and {bias_name} must both be DTensors, or neither")
    if is_dtensor(weight):
        weight, group = _own_classes(weight_name, weight, group)
        bias = None if bias is None else _own_classes(bias_name, bias, group)[0]
    if (dtype := autocast_dtype(x)) is not None:
        x, weight, bias = autocast(x, dtype), autocast(weight, dtype), autocast(bias, dtype)

    if x.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise TypeError(f"{x_name} must be float16, bfloat16 or float32, got {x.dtype}")
    check_tensor(weight_name, weight, "V", "H")
    if weight.shape[1] != x.shape[-1]:
        raise ValueError(
            f"{weight_name} must have shape [V, H] = (*, {x.shape[-1]}), got {tuple(weight.shape)}"
        )
    if bias is not None:
        check_tensor(bias_name, bias)
        if bias.shape != weight.shape[:1]:
            raise ValueError(
                f"{bias_name} must have shape [V] = ({weight.shape[0]},), got {tuple(bias.shape)}"
            )
    for name, t in ((weight_name, weight), (bias_name, bias)):
        if t is not None and t.dtype != x.dtype:
            raise TypeError(f"{name} must have the dtype of {x_name} ({x.dtype}), got {t.dtype}")
        if t is not None and t.device != x.device:
            raise ValueError(
                f"{name} must be on the device of {x_name} ({x.device}), got {t.device}"
            )
    return Layer(x, weight, bias), group


def checked_budget(memory_budget: int | None) -> int:
    if memory_budget is None:
        return DEFAULT_MEMORY_BUDGET
    check_count("memory_budget", memory_budget, 1)
    return memory_budget


def wanted_gradients(layer: Layer) -> list[bool]:
    return [t is not None and t.requires_grad and torch.is_grad_enabled() for t in layer]


def is_fused(layer: Layer, formula: Formula) -> bool:
    cap = formula.logit_softcapping
    return bool(C.linear_is_fused(x=layer.x, weight=layer.weight, logit_softcapping=cap))


def project(
    layer: Layer, formula: Formula, logits: Tensor, statistics: Tensor, entropy: bool
) -> None:
    """Fills the fp32 `logits` and their statistics."""
    if is_fused(layer, formula):
        C.linear_scan(layer, formula, logits=logits, statistics=statistics, entropy=entropy)
    else:
        _products.form_logits(logits, *layer)
        C.linear_scan(formula, logits=logits, statistics=statistics, entropy=entropy)


def scan(layer: Layer, formula: Formula, budget: int, entropy: bool, **per_row: Tensor) -> None:
    """Fills `statistics`, for a loss's `target` or with `picked` for several `targets`."""
    if is_fused(layer, formula):
        C.linear_scan(layer, formula, entropy=entropy, **per_row)
        return
    x, weight, bias = layer
    size = chunk_size(x.shape[0], _products.rows_within(budget, weight.shape[0], 4))
    buffer = new_logits(x, size, weight.shape[0], torch.float32)
    for rows, *parts in chunks(size, x, *per_row.values()):
        logits = first_rows(buffer, rows)
        _products.form_logits(logits, rows, weight, bias)
        C.linear_scan(
            formula, logits=logits, entropy=entropy, **dict(zip(per_row, parts, strict=True))
        )


def _slice_shape(layer: Layer, budget: int, itemsize: int) -> tuple[int, int]:
    """The rows and classes of a slice: all rows, unless that would make it too narrow."""
    (rows, width), classes = layer.x.shape, layer.weight.shape[0]
    room = max(budget // itemsize, _products.pitch(classes), 1)
    sums = 4 * width if layer.x.dtype == torch.float16 else 0
    useful = max(_SLICE_CLASSES, _SLICE_BYTES // max(rows * itemsize + sums, 1))
    limit = max(min(room // max(rows, 1), useful), _NARROWEST_SLICE)
    columns = chunk_size(classes, limit, _SLICE_TILE)
    return chunk_size(rows, max(room // max(_products.pitch(columns), 1), 1)), columns


def _at_fp16_scale(derivative: Derivative) -> tuple[Derivative, Tensor]:
    coefficients, hits, *rest = derivative
    factors = torch.cat([coefficients[:, 1:], hits], 1)
    unscale = _products.fp16_unscale(factors.abs().sum(1).nan_to_num(0, 0, 0).max())
    coefficients = torch.cat([coefficients[:, :1], coefficients[:, 1:] / unscale], 1)
    return Derivative(coefficients, hits / unscale, *rest), unscale


def _form_dlogits(
    dlogits: Tensor, logits: Tensor | None, layer: Layer, formula: Formula, derivative: Derivative
) -> None:
    """Fused if there is no buffer for `logits`."""
    if logits is None:
        C.linear_gradient(layer, formula, derivative, dlogits=dlogits)
    else:
        logits = logits[: dlogits.shape[0], : dlogits.shape[1]]
        _products.form_logits(logits, *layer)
        C.linear_gradient(formula, derivative, logits=logits, dlogits=dlogits)


def _sweep_slices(
    layer: Layer,
    formula: Formula,
    budget: int,
    derivative: Derivative,
    counted: Tensor | None,
    unscale: Tensor | None,
    sums: Gradients,
) -> None:
    """Leaves dweight final, and dx and dbias in fp32."""
    x, fused = layer.x, is_fused(layer, formula)
    dx, dweight, dbias = sums
    in_place = x.dtype == torch.float32
    size, columns = _slice_shape(layer, budget, 2 if fused else 4 if in_place else 6)
    logits = None if fused else new_logits(x, size, columns, torch.float32)
    buffer = logits if logits is not None and in_place else new_logits(x, size, columns)
    direct = dweight is None or in_place or (unscale is None and size == x.shape[0])
    partial = None if direct else x.new_empty(columns, x.shape[1], dtype=torch.float32)

    slices = chunks(columns, layer.weight, layer.bias, dweight, dbias)
    for i, (weight, bias, slice_dweight, slice_dbias) in enumerate(slices):
        part = formula._replace(first_class=formula.first_class + i * columns)
        summed = slice_dweight if partial is None else first_rows(partial, weight)
        for j, chunk in enumerate(chunks(size, x, counted, dx, *derivative)):
            rows, counted_rows, chunk_dx, *per_row = chunk
            dlogits = buffer[: rows.shape[0], : weight.shape[0]]
            _form_dlogits(dlogits, logits, Layer(rows, weight, bias), part, Derivative(*per_row))
            if dx is not None:
                _products.form_dx(chunk_dx, dlogits, weight, add=i > 0)
            if dweight is not None:
                _products.form_dweight(summed, dlogits, counted_rows, add=j > 0)
            if dbias is not None:
                C.loss_sum_rows(x=dlogits, out=slice_dbias)
        if partial is not None:
            C.loss_scale_rows(x=summed, factor=unscale, out=slice_dweight)


def gradients(
    layer: Layer,
    formula: Formula,
    group: "ProcessGroup | None",
    budget: int,
    derivative: Derivative,
    live: Tensor,
    wanted: Sequence[bool],
) -> Gradients:
    """dx, dweight and dbias, from logits that are formed again in slices of the vocabulary.

    A slice's dweight is final, so no fp32 tensor has the size of the weight. Rows that are not
    `live` stay out of it even if they hold NaN.
    """
    x, weight, _ = layer
    unscale = None
    if x.dtype == torch.float16 and x.shape[0] > 0:
        derivative, unscale = _at_fp16_scale(derivative)
    dx = x.new_empty(x.shape, dtype=torch.float32) if wanted[0] else None
    dweight = x.new_empty(weight.shape) if wanted[1] else None
    dbias = x.new_zeros(weight.shape[:1], dtype=torch.float32) if wanted[2] else None
    counted = x.where(live[:, None], 0) if wanted[1] else None
    _sweep_slices(layer, formula, budget, derivative, counted, unscale, (dx, dweight, dbias))
    sum_over_ranks(dx, group)
    dx, dbias = (None if t is None else _products.scaled(t, unscale, x.dtype) for t in (dx, dbias))
    return dx, dweight, dbias
