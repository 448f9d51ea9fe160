"""The matrix products of the linear loss, over chunks of rows that fit a byte budget.

Per chunk, one GEMM makes the logits and one kernel turns them into their gradient, in place. Two
more GEMMs then form dx and add to an fp32 dweight. Backward only applies the incoming gradient.
When all rows fit one chunk, that chunk is kept instead and the two GEMMs wait for backward, where
they write the final dweight with no fp32 copy.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from thinops._extension import C
from thinops.ops import _criterion
from thinops.ops._criterion import Criterion, ProcessGroup

# cuBLAS needs rows that start on 16-byte boundaries, and is fastest on whole tiles of rows.
_ALIGNED, _PADDED, _TILE_ROWS = 8, 64, 256
# The largest magnitude of an fp16 gradient of the logits, leaving room for the z-loss.
_FP16_PEAK = 256.0
_CPU_STEP = 256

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


def _new_logits(rows: int, weight: Tensor) -> Tensor:
    classes = weight.shape[0]
    return weight.new_empty_strided((rows, classes), (max(_pitch(classes), 1), 1))


def _product(out: Tensor, a: Tensor, b: Tensor, *, add: bool = False) -> None:
    """out = a @ b, or out += a @ b. `out` has the operands' dtype, or is fp32."""
    if out.dtype == a.dtype:
        torch.addmm(out, a, b, beta=int(add), out=out)
    elif out.is_cuda and a.numel() and b.numel():
        torch.addmm(out, a, b, torch.float32, beta=int(add), out=out)
    else:  # torch has no mixed product on the CPU, and whole fp32 operands would break the budget
        if not add:
            out.zero_()
        for left, right in zip(a.split(_CPU_STEP, 1), b.split(_CPU_STEP), strict=True):
            out.addmm_(left.float(), right.float())


def _column_sums(out: Tensor, dlogits: Tensor, weights: Tensor, *, add: bool = False) -> None:
    _product(out.unsqueeze(0), weights.unsqueeze(0), dlogits, add=add)


def _sum_over_ranks(dx: Tensor | None, group: "ProcessGroup | None") -> None:
    if dx is not None and group is not None:
        dist.all_reduce(dx, group=group)


def new_scaled(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def scaled(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """factor * x, rounded once. `factor` is an fp32 scalar, or has an element for each row."""
    out = new_scaled(x, factor, dtype)
    C.loss_scale_rows(torch.atleast_2d(x), factor, torch.atleast_2d(out))
    return out


def _fp16_peak(criterion: Criterion, factors: Tensor, incoming: Tensor | None) -> Tensor:
    """About the largest magnitude that the gradient of the logits can have."""
    peak = factors[0].abs() * max(abs(criterion.logit_scale), 1.0)
    for x in (criterion.class_weight, incoming):
        if x is not None and x.numel():
            peak = peak * x.abs().max().float()
    return peak.clamp(min=1e-30)


def _new_stores(
    x: Tensor, weight: Tensor, keep: bool, form_dx: bool, form_dweight: bool, form_dbias: bool
) -> Outputs:
    dx_dtype = torch.float32 if x.dtype == torch.float16 else x.dtype
    return (
        _new_logits(x.shape[0], weight) if keep else None,
        x.new_empty(x.shape, dtype=dx_dtype) if form_dx else None,
        x.new_empty(weight.shape, dtype=torch.float32) if form_dweight else None,
        x.new_empty(weight.shape[:1], dtype=torch.float32) if form_dbias else None,
    )


def fake_sweep(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    incoming: Tensor | None,
    budget: int,
    stores: Sequence[bool],
    with_z_loss: bool,
    *arguments: Any,
) -> Outputs:
    losses = _criterion.new_losses(x, arguments[_criterion.CRITERION_TENSORS], with_z_loss)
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
    *arguments: Any,
) -> Outputs:
    """The loss and, for the gradient `incoming` or 1, those gradients that `stores` asks for."""
    criterion = Criterion(weight.shape[0], *arguments)
    rows = x.shape[0]
    statistics = _criterion.new_statistics(x)
    kept, dx, dweight, dbias = _new_stores(x, weight, *stores)
    factors = criterion.factors(x) if any(stores) else None
    unscale = None
    if factors is not None and x.dtype == torch.float16:
        # A mean's gradients would vanish in fp16, so they are formed at a safe scale instead.
        unscale = _fp16_peak(criterion, factors, incoming) / _FP16_PEAK
        factors = factors / unscale

    size = rows if kept is not None else _chunk_rows(rows, rows_within(budget, weight))
    buffer = _new_logits(size, weight) if kept is None else kept
    for start in range(0, max(rows, 1), max(size, 1)):
        run = slice(start, start + size)
        inputs, logits = x[run], buffer[: rows - start]
        if bias is None:
            torch.mm(inputs, weight.T, out=logits)
        else:
            torch.addmm(bias, inputs, weight.T, out=logits)
        chunk = (logits, criterion.target[run], statistics[run])
        if factors is None:
            criterion.scan(*chunk)
            continue
        criterion.scan_gradient(*chunk, None if incoming is None else incoming[run], factors)
        if dbias is not None:
            _column_sums(dbias, logits, logits.new_ones(len(logits)), add=start > 0)
        if dx is not None:
            _product(dx[run], logits, weight)
        if dweight is not None:
            _product(dweight, logits.T, inputs, add=start > 0)
    _sum_over_ranks(dx, criterion.group)
    losses = criterion.reduce(statistics, with_z_loss, empty_mean_is_zero=True)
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
    group: str | None,
) -> Outputs:
    """dx, dweight and dbias. `incoming` goes onto x and dx, which are far smaller than dlogits."""
    dx, dweight, dbias = new_gradients(dlogits, x, weight, incoming, wanted)
    if dx is not None:
        _product(dx, dlogits, weight)
        _sum_over_ranks(dx, _criterion.find_group(group))
        C.loss_scale_rows(dx, incoming, dx)
    if dweight is not None:
        _product(dweight, dlogits.T, scaled(x, incoming, x.dtype))
    if dbias is not None and incoming.ndim == 1:
        _column_sums(dbias, dlogits, incoming.to(x.dtype).contiguous())
    elif dbias is not None:
        sums = torch.empty_like(dbias, dtype=torch.float32)
        _column_sums(sums, dlogits, x.new_ones(len(x)))
        dbias = scaled(sums, incoming, x.dtype)
    return dx, dweight, dbias
