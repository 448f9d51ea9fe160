"""Products in which one of the three matrices is block-sparse."""

from collections import namedtuple
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thinops._checks import check_tensor
from thinops._dispatch import Gradients, Op
from thinops._extension import C
from thinops.blocksparse._layout import Layout, LayoutOperation, PatternLike
from thinops.blocksparse._plans import Pattern, Plan, Plans, lookup, lookup_for_tracing

_MODES = {"sdd": 0, "dsd": 1, "dds": 2}
_AXES = {"s": ("Z", "nnz", "block", "block"), "d": ("Z", "H", "rows", "columns")}
# Members of MatmulParams, in the order in which plan_product gives them.
_Plan = namedtuple(
    "_Plan",
    "panels steps tiles_0 tiles_1 tiles_2 tiles_3 tiles_4 tiles_5 gather_width shortest "
    "longest numbers",
)


class matmul(LayoutOperation):
    """`op(a, b)` is a @ b, after transposing the operands and before transposing the result as
    the flags say.

    The letters of `mode` ("sdd", "dsd" or "dds") stand for the result, a and b: `s` is packed,
    [Z, nnz, block, block], and `d` is dense, [Z, H, rows, columns]. The layout describes the packed
    tensor as it is stored. Naming a `device` makes the plans now instead of in the first call.
    """

    def __init__(
        self,
        layout: Layout | PatternLike,
        block: int | None = None,
        mode: str | None = None,
        device: torch.device | str | None = None,
        trans_a: bool = False,
        trans_b: bool = False,
        trans_c: bool = False,
    ) -> None:
        super().__init__(layout, block)
        if mode is None:
            raise TypeError("mode must be given: 'sdd', 'dsd' or 'dds'")
        if mode not in _MODES:
            raise NotImplementedError(f"mode must be 'sdd', 'dsd' or 'dds', got {mode!r}")
        self.mode = mode
        self.trans_a, self.trans_b, self.trans_c = bool(trans_a), bool(trans_b), bool(trans_c)
        self._layout._plans.prepare(device, _plan, _plan_transposed)

    def __call__(self, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        check_tensor("a", a, *_AXES[self.mode[1]])
        check_tensor("b", b, *_AXES[self.mode[2]])
        args = (a, b, self._layout._key, self.mode, self.trans_a, self.trans_b, self.trans_c)
        if out is None:
            result: Tensor = _product(*args)
            return result
        check_tensor("out", out)
        if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad or out.requires_grad):
            result = _product(*args)
            _check_out(out, result)
            out.detach().copy_(result.detach())
            result = _Written.apply(out, result)
            return result
        _product_into(*args, out)
        return out


class _Written(torch.autograd.Function):
    """`out`, which holds `result`. Both get the gradient, and `out` keeps its own history."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, result: Tensor) -> Tensor:
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, grad


def _check_out(out: Tensor, result: Tensor) -> None:
    if out.dtype != result.dtype:
        raise TypeError(f"out must have the dtype of a ({result.dtype}), got {out.dtype}")
    if out.shape != result.shape:
        raise ValueError(f"out must have shape {tuple(result.shape)}, got {tuple(out.shape)}")
    if out.device != result.device:
        raise ValueError(f"out must be on the device of a ({result.device}), got {out.device}")


def _plan(pattern: Pattern, block: int, transposed: bool = False) -> Plan:
    tables, outline = C.plan_product(pattern, block, transposed)
    # Only the kernels for small products and for scattered blocks look up a block by its place.
    scattered = block == 16 and not transposed and _is_thin(pattern)
    numbers = _number_blocks(pattern) if pattern.size <= 8192 or scattered else None
    return _Plan._make((*tables, *outline, numbers))


def _is_thin(pattern: Pattern) -> bool:
    return pattern.size / 32 <= int(np.count_nonzero(pattern)) <= pattern.size / 8


def _number_blocks(pattern: Pattern) -> NDArray[np.int32]:
    rows = pattern.reshape(pattern.shape[0] * pattern.shape[1], pattern.shape[2])
    numbers = np.full(rows.shape, -1, np.int32)
    numbers[rows] = np.arange(np.count_nonzero(rows), dtype=np.int32)
    return numbers


def _plan_transposed(pattern: Pattern, block: int) -> Plan:
    return _plan(pattern, block, True)


def _allocate(plans: Plans, a: Tensor, b: Tensor, mode: str, *flags: bool) -> Tensor:
    heads, rows, columns, block, nnz = plans.sizes
    if mode == "sdd":
        return a.new_empty((a.shape[0], nnz, block, block))
    trans_a, trans_b, trans_c = flags
    m = (columns if trans_a else rows) * block if mode == "dsd" else a.shape[3 if trans_a else 2]
    n = (rows if trans_b else columns) * block if mode == "dds" else b.shape[2 if trans_b else 3]
    return a.new_empty((a.shape[0], heads, n, m) if trans_c else (a.shape[0], heads, m, n))


def _launch(plans: Plans, a: Tensor, b: Tensor, c: Tensor, mode: str, *flags: bool) -> Tensor:
    trans_a, trans_b, trans_c = flags
    # The kernels have the packed operand on the left, where dds puts it by transposing everything.
    transposed = trans_a if mode == "dsd" else mode == "dds" and not trans_b
    plan = plans.on(a.device, _plan_transposed if transposed else _plan)
    tf32 = a.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    C.blocksparse_matmul(
        plans.sizes, plan, a=a, b=b, out=c, mode=_MODES[mode],
        trans_a=trans_a, trans_b=trans_b, trans_c=trans_c, allow_tf32=tf32,
    )  # fmt: skip
    return c


def _run(a: Tensor, b: Tensor, key: str, *options: Any) -> Tensor:
    plans = lookup(key)
    return _launch(plans, a, b, _allocate(plans, a, b, *options), *options)


def _run_into(a: Tensor, b: Tensor, key: str, *rest: Any) -> None:
    *options, out = rest
    if out.untyped_storage().data_ptr() in (x.untyped_storage().data_ptr() for x in (a, b)):
        result = _run(a, b, key, *options)
        _check_out(out, result)
        out.copy_(result)
    else:
        _launch(lookup(key), a, b, out, *options)


def _fake(a: Tensor, b: Tensor, key: str, *options: Any) -> Tensor:
    return _allocate(lookup_for_tracing(key), a, b, *options)


def _fake_into(a: Tensor, b: Tensor, key: str, *rest: Any) -> None:
    _check_out(rest[-1], _fake(a, b, key, *rest[:-1]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, key, *ctx.options = inputs
    ctx.plans = lookup(key)  # backward may come after the layout was dropped
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)


def _backward(ctx: Any, saved: tuple[Tensor, ...], dc: Tensor) -> Gradients:
    """With op for the transposes, op(da) = op(dc) op(b)' and op(db) = op(a)' op(dc)."""
    a, b = saved
    (of_c, of_a, of_b), trans_a, trans_b, trans_c = ctx.options
    da = db = None
    if ctx.needs_input_grad[0]:
        da = _product(dc, b, ctx.plans.key, of_a + of_c + of_b, trans_c, not trans_b, trans_a)
    if ctx.needs_input_grad[1]:
        db = _product(a, dc, ctx.plans.key, of_b + of_a + of_c, not trans_a, trans_c, trans_b)
    return da, db


# torch.compile cannot functionalise an op that has an argument called "mode".
_ARGUMENTS = "Tensor a, Tensor b, str layout, str form, bool trans_a, bool trans_b, bool trans_c"
_product = Op(f"blocksparse_matmul({_ARGUMENTS}) -> Tensor", run=_run, fake=_fake)
_product.differentiate(_save, _backward)
_product_into = Op(
    f"blocksparse_matmul_into({_ARGUMENTS}, Tensor(a!) out) -> ()", run=_run_into, fake=_fake_into
)
