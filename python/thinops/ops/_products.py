"""The output layer's products on cuBLAS, and the chunks that they are taken in."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from thinops._dispatch import Gradients, Op
from thinops._extension import C

# cuBLAS needs rows that start on 16-byte boundaries, and is fastest on whole tiles.
_ALIGNED, _PADDED, _TILE_ROWS = 8, 64, 256
_CPU_STEP = 256
_switch_lock = threading.Lock()

# A mean's gradient of the logits would vanish in fp16, so there it is scaled up to this magnitude,
# which leaves room for the z-loss.
FP16_PEAK = 256.0


def pitch(classes: int) -> int:
    return classes if classes % _ALIGNED == 0 else -(-classes // _PADDED) * _PADDED


def rows_within(budget: int, classes: int, itemsize: int) -> int:
    """How many rows of logits fit `budget` bytes; at least one."""
    return max(budget // max(pitch(classes) * itemsize, 1), 1)


def chunk_size(count: int, limit: int, tile: int = _TILE_ROWS) -> int:
    """The size of the fewest, about equal chunks of at most `limit`."""
    if count <= limit:
        return count
    tile = tile if limit >= tile else 1
    tiles = -(-count // tile)
    chunks = -(-tiles // (limit // tile))
    return -(-tiles // chunks) * tile


def chunks(size: int, *tensors: Any) -> Iterator[Sequence[Any]]:
    """The tensors' first dimensions, cut alike. There is always a chunk, and None stays None."""
    count = tensors[0].shape[0]
    if size >= count:
        yield tensors
        return
    for start in range(0, count, size):
        yield [None if t is None else t[start : start + size] for t in tensors]


def new_logits(like: Tensor, rows: int, classes: int, dtype: torch.dtype | None = None) -> Tensor:
    padded = like.new_empty(rows, pitch(classes), dtype=dtype)
    return padded if classes % _ALIGNED == 0 else padded[:, :classes]


def first_rows(buffer: Tensor, like: Tensor) -> Tensor:
    return buffer if buffer.shape[0] == like.shape[0] else buffer[: like.shape[0]]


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
    if out.dtype == a.dtype and not add:
        torch.mm(a, b, out=out)
    elif out.dtype == a.dtype:
        torch.addmm(out, a, b, out=out)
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


def form_logits(logits: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if split := _whole_vectors(weight):
        for part in (slice(split), slice(split, None)):
            form_logits(logits[:, part], x, weight[part], None if bias is None else bias[part])
    elif bias is None:
        _product(logits, x, weight.T)
    elif logits.dtype == x.dtype and logits.is_contiguous():
        torch.addmm(bias, x, weight.T, out=logits)
    else:  # torch cannot fuse the bias here, and spreads it over padded rows far more slowly
        C.loss_scale_rows(x=bias.expand_as(logits), out=logits)
        _product(logits, x, weight.T, add=True)


def form_dx(dx: Tensor, dlogits: Tensor, weight: Tensor, *, add: bool = False) -> None:
    if split := _whole_vectors(weight):
        _product(dx, dlogits[:, :split], weight[:split], add=add)
        _product(dx, dlogits[:, split:], weight[split:], add=True)
    else:
        _product(dx, dlogits, weight, add=add)


def form_dweight(dweight: Tensor, dlogits: Tensor, x: Tensor, *, add: bool = False) -> None:
    if split := _whole_vectors(dweight):
        for part in (slice(split), slice(split, None)):
            _product(dweight[part], dlogits[:, part].T, x, add=add)
    else:
        _product(dweight, dlogits.T, x, add=add)


def fp16_unscale(peak: Tensor) -> Tensor:
    """What to divide a gradient of this magnitude by before it is rounded to fp16."""
    return peak.clamp(min=1e-30) / FP16_PEAK


def new_sums(x: Tensor, weight: Tensor, dx: bool, dweight: bool, dbias: bool) -> Gradients:
    """Where chunks of rows leave the gradients, until the incoming gradient is known."""
    dx_dtype = torch.float32 if x.dtype == torch.float16 else x.dtype
    return (
        x.new_empty(x.shape, dtype=dx_dtype) if dx else None,
        x.new_empty(weight.shape, dtype=torch.float32) if dweight else None,
        x.new_zeros(weight.shape[:1], dtype=torch.float32) if dbias else None,
    )


def new_gradients(x: Tensor, weight: Tensor, wanted: Sequence[bool]) -> Gradients:
    dx, dweight, dbias = wanted
    return (
        x.new_empty(size=x.shape) if dx else None,  # torch parses a named size faster
        x.new_empty(size=weight.shape) if dweight else None,
        x.new_empty(weight.shape[0]) if dbias else None,
    )


def _new_scaled(x: Tensor, factor: Tensor | None, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def scaled(x: Tensor, factor: Tensor | None, dtype: torch.dtype) -> Tensor:
    """factor * x, rounded once. `factor` is an fp32 scalar, or has an element for each row."""
    out = _new_scaled(x, factor, dtype)
    C.loss_scale_rows(x=torch.atleast_2d(x), factor=factor, out=torch.atleast_2d(out))
    return out


_SCALED = Op(
    "scale_gradient(Tensor x, Tensor? factor, ScalarType dtype) -> Tensor",
    run=scaled,
    fake=_new_scaled,
)


def finish_sums(
    sums: Sequence[Tensor | None], factor: Tensor | None, dtype: torch.dtype
) -> Gradients:
    return tuple(None if t is None else _SCALED(t, factor, dtype) for t in sums)
