"""The matrix products of the linear loss, over chunks of rows that fit a byte budget.

Per chunk, one GEMM makes the logits and one kernel turns them into their gradient, in place. Two
more GEMMs then form dx and add to an fp32 dweight. Backward only applies the incoming gradient.
When all rows fit one chunk, that chunk is kept instead and the two GEMMs wait for backward, where
they write the final dweight with no fp32 copy.
"""

import threading
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from thinops._extension import C
from thinops.ops import _criterion
from thinops.ops._criterion import Criterion, Options, ProcessGroup

# cuBLAS needs rows that start on 16-byte boundaries, and is fastest on whole tiles of rows.
_ALIGNED, _PADDED, _TILE_ROWS = 8, 64, 256
# The largest magnitude of an fp16 gradient of the logits, leaving room for the z-loss.
_FP16_PEAK = 256.0
_CPU_STEP = 256
_switch_lock = threading.Lock()

# The loss and z-loss; dlogits, dx, dweight and dbias, where stored; a factor that those still want.
Outputs = tuple[Tensor | None, ...]


def _pitch(classes: int) -> int:
    return classes if classes % _ALIGNED == 0 else -(-classes // _PADDED) * _PADDED


def rows_within(budget: int, weight: Tensor) -> int:
    """How many rows of logits fit `budget` bytes; at least one."""
    return max(budget // max(_pitch(weight.shape[0]) * weight.dtype.itemsize, 1), 1)


def _chunk_rows(rows: int, limit: int) -> int:
    """The size of the fewest, about equal chunks of at most `limit` rows."""
    if rows <= limit:
        return rows
    tile = _TILE_ROWS if limit >= _TILE_ROWS else 1
    tiles = -(-rows // tile)
    chunks = -(-tiles // (limit // tile))
    return -(-tiles // chunks) * tile


def _chunk(tensors: Sequence[Any], start: int, size: int) -> Sequence[Any]:
    if size == tensors[0].shape[0]:
        return tensors
    return [None if t is None else t[start : start + size] for t in tensors]


def _new_logits(rows: int, weight: Tensor) -> Tensor:
    classes = weight.shape[0]
    padded = weight.new_empty(rows, _pitch(classes))
    return padded if classes % _ALIGNED == 0 else padded[:, :classes]


def _mixed_product(out: Tensor, a: Tensor, b: Tensor, add: bool) -> None:
    """cuBLAS refuses an fp32 result while torch's process-wide switch asks for fp16 sums."""
    settings = torch.backends.cuda.matmul
    with _switch_lock:
        allowed = a.dtype == torch.float16 and settings.allow_fp16_accumulation
        if allowed:
            settings.allow_fp16_accumulation = False
        try:
            torch.addmm(out, a, b, torch.float32, beta=int(add), out=out)
        finally:
            if allowed:
                settings.allow_fp16_accumulation = True


def _product(out: Tensor, a: Tensor, b: Tensor, *, add: bool = False) -> None:
    """out = a @ b, or out += a @ b. `out` has the operands' dtype, or is fp32."""
    if out.dtype == a.dtype:
        torch.addmm(out, a, b, beta=int(add), out=out)
    elif out.is_cuda and a.numel() and b.numel():
        _mixed_product(out, a, b, add)
    else:  # torch has no mixed product on the CPU, and whole fp32 operands would break the budget
        if not add:
            out.zero_()
        for left, right in zip(a.split(_CPU_STEP, 1), b.split(_CPU_STEP), strict=True):
            out.addmm_(left.float(), right.float())


def _whole_vectors(weight: Tensor) -> int:
    """Where to split the classes, or 0. A product over all 50257 is six times slower."""
    classes = weight.shape[0]
    return classes - classes % _ALIGNED if classes % _ALIGNED else 0


def _form_logits(logits: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if split := _whole_vectors(weight):
        for part in (slice(split), slice(split, None)):
            _form_logits(logits[:, part], x, weight[part], None if bias is None else bias[part])
    elif bias is None:
        torch.mm(x, weight.T, out=logits)
    elif logits.is_contiguous():
        torch.addmm(bias, x, weight.T, out=logits)
    else:  # torch cannot fuse the bias here, and spreads it over padded rows far more slowly
        C.loss_scale_rows(x=bias.expand_as(logits), out=logits)
        _product(logits, x, weight.T, add=True)


def _form_dx(dx: Tensor, dlogits: Tensor, weight: Tensor) -> None:
    if split := _whole_vectors(weight):
        _product(dx, dlogits[:, :split], weight[:split])
        _product(dx, dlogits[:, split:], weight[split:], add=True)
    else:
        _product(dx, dlogits, weight)


def _form_dweight(dweight: Tensor, dlogits: Tensor, x: Tensor, *, add: bool = False) -> None:
    if split := _whole_vectors(dweight):
        for part in (slice(split), slice(split, None)):
            _product(dweight[part], dlogits[:, part].T, x, add=add)
    else:
        _product(dweight, dlogits.T, x, add=add)


def _sum_over_ranks(dx: Tensor | None, group: "ProcessGroup | None") -> None:
    if dx is not None and group is not None:
        dist.all_reduce(dx, group=group)


def new_scaled(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def scaled(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """factor * x, rounded once. `factor` is an fp32 scalar, or has an element for each row."""
    out = new_scaled(x, factor, dtype)
    C.loss_scale_rows(x=torch.atleast_2d(x), factor=factor, out=torch.atleast_2d(out))
    return out


def _counted_rows(
    x: Tensor,
    target: Tensor,
    options: Options,
    factor: Tensor | None = None,
    room: Tensor | None = None,
) -> Tensor:
    """factor * x with zeros for the ignored rows, from which a NaN would reach all of dweight.

    `room` is contiguous memory that is free for now, and no smaller than x.
    """
    if room is None or x.numel() == 0:
        out = x.new_empty(x.shape)
    else:
        out = room.view(x.dtype).as_strided(x.shape, (x.shape[1], 1))
    C.loss_counted_rows(
        x=x, factor=factor, out=out, ignore_index=options.ignore_index,
        target=target if options.l2warp == 0 else None,  # with it, every row has a gradient
    )  # fmt: skip
    return out


def _factors(criterion: Criterion, options: Options, x: Tensor, incoming: Tensor | None) -> Outputs:
    """The reduction's factors, and what they were divided by.

    A mean's gradients would vanish in fp16, so there they are formed at a safe scale instead.
    """
    factors = criterion.factors(x)
    if x.dtype != torch.float16:
        return factors, None
    peak = factors[0].abs() * max(abs(options.logit_scale), 1.0)
    for t in (options.class_weight, incoming):
        if t is not None and t.numel():
            peak = peak * t.abs().max().float()
    unscale = peak.clamp(min=1e-30) / _FP16_PEAK
    return factors / unscale, unscale


def _new_stores(
    x: Tensor, weight: Tensor, keep: bool, form_dx: bool, form_dweight: bool, form_dbias: bool
) -> Outputs:
    dx_dtype = torch.float32 if x.dtype == torch.float16 else x.dtype
    return (
        _new_logits(x.shape[0], weight) if keep else None,
        x.new_empty(x.shape, dtype=dx_dtype) if form_dx else None,
        x.new_empty(weight.shape, dtype=torch.float32) if form_dweight else None,
        x.new_zeros(weight.shape[:1], dtype=torch.float32) if form_dbias else None,
    )


def fake_sweep(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    incoming: Tensor | None,
    budget: int,
    stores: Sequence[bool],
    with_z_loss: bool,
    options: Options,
) -> Outputs:
    losses = _criterion.new_losses(_criterion.new_statistics(x), options.reduction, with_z_loss)
    rescaled = any(stores) and x.dtype == torch.float16
    unscale = x.new_empty((), dtype=torch.float32) if rescaled else None
    return *losses, *_new_stores(x, weight, *stores), unscale


def sweep(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    incoming: Tensor | None,
    budget: int,
    stores: Sequence[bool],
    with_z_loss: bool,
    options: Options,
) -> Outputs:
    """The loss and, for the gradient `incoming` or 1, those gradients that `stores` asks for."""
    criterion = Criterion(weight.shape[0], options, empty_mean_is_zero=True)
    rows = x.shape[0]
    statistics = _criterion.new_statistics(x)
    kept, dx, dweight, dbias = _new_stores(x, weight, *stores)
    factors, unscale = _factors(criterion, options, x, incoming) if any(stores) else (None, None)

    size = rows if kept is not None else _chunk_rows(rows, rows_within(budget, weight))
    buffer = _new_logits(size, weight) if kept is None else kept
    for start in range(0, max(rows, 1), max(size, 1)):
        per_row = (x, criterion.target, statistics, incoming, dx)
        inputs, target, scanned, chunk_incoming, chunk_dx = _chunk(per_row, start, size)
        logits = buffer if start + size <= rows else buffer[: rows - start]
        _form_logits(logits, inputs, weight, bias)
        if factors is None:
            criterion.scan(logits, target, scanned)
        else:
            criterion.scan_gradient(
                logits, target, scanned, incoming=chunk_incoming, factors=factors, column_sums=dbias
            )
        if dweight is not None:
            inputs = _counted_rows(inputs, target, options, room=chunk_dx)
            _form_dweight(dweight, logits, inputs, add=start > 0)
        if dx is not None:
            _form_dx(chunk_dx, logits, weight)
    _sum_over_ranks(dx, criterion.group)
    losses = _criterion.new_losses(statistics, options.reduction, with_z_loss)
    criterion.reduce(statistics, *losses)
    return *losses, kept, dx, dweight, dbias, unscale


def new_gradients(
    dlogits: Tensor, x: Tensor, weight: Tensor, incoming: Tensor, wanted: Sequence[bool], *_: Any
) -> Outputs:
    shapes = (x.shape, weight.shape, weight.shape[:1])
    return tuple(x.new_empty(s) if want else None for s, want in zip(shapes, wanted, strict=True))


def gradients_from_kept(
    dlogits: Tensor,
    x: Tensor,
    weight: Tensor,
    incoming: Tensor,
    wanted: Sequence[bool],
    options: Options,
) -> Outputs:
    """dx, dweight and dbias. `incoming` goes onto x and dx, which are far smaller than dlogits."""
    dx, dweight, dbias = new_gradients(dlogits, x, weight, incoming, wanted)
    if dx is not None:
        _form_dx(dx, dlogits, weight)
        _sum_over_ranks(dx, _criterion.find_group(options.group))
        C.loss_scale_rows(x=dx, factor=incoming, out=dx)
    if dweight is not None:
        _form_dweight(dweight, dlogits, _counted_rows(x, options.target, options, incoming))
    if dbias is not None:
        sums = torch.zeros_like(dbias, dtype=torch.float32)
        C.loss_sum_rows(x=dlogits, factor=incoming, out=sums)
        dbias.copy_(sums)
    return dx, dweight, dbias
