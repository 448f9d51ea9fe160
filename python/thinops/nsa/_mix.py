"""Selection and the gated sum of the branches as one operation, which saves passes over o.

Its derivative is that of all three branches, so that they share one dq and one pass over dout.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinops._checks import check_tensor
from thinops._dispatch import Gradients, Op
from thinops._extension import C
from thinops.nsa._compress import Blocks
from thinops.ops.attention import add_causal_gradients

Gates = tuple[Tensor | None, Tensor | None, Tensor | None]  # g_cmp, g_slc and g_swa
Pair = tuple[Any, Any]

ABSENT: Pair = (None, None)
_DIFFERENTIABLE, _TENSOR_INPUTS = 8, 17
_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? g_slc, Tensor? g_cmp, Tensor? g_swa, Tensor? k_cmp, "
    "Tensor? v_cmp, Tensor? o_cmp, Tensor? lse_cmp, Tensor? o_swa, Tensor? lse_swa, "
    "Tensor indices, Tensor? counts, Tensor? cu_q, Tensor? cu_k, Tensor? cu_pooled, int block, "
    "float scale, SymInt window"
)


class _Inputs(NamedTuple):
    """What the forward and the backward both start with."""

    q: Tensor
    k: Tensor
    v: Tensor
    g_slc: Any
    g_cmp: Any
    g_swa: Any
    k_cmp: Any
    v_cmp: Any
    o_cmp: Any
    lse_cmp: Any
    o_swa: Any
    lse_swa: Any
    indices: Tensor
    counts: Any
    cu_q: Any
    cu_k: Any
    cu_pooled: Any
    block: int
    scale: float
    window: int

    def of_selection(self) -> tuple[Any, ...]:
        """In the order of csrc/binding/nsa.c."""
        return (
            *self[:6], self.o_cmp, self.o_swa, self.indices, self.counts, self.cu_q, self.cu_k,
            self.block, self.scale,
        )  # fmt: skip


_INPUT_COUNT = len(_Inputs._fields)


def _new_outputs(*args: Any) -> tuple[Tensor, Tensor | None, Tensor]:
    q, v, keep_own = args[0], args[2], args[-1]
    shape = (*q.shape[:3], v.shape[3])
    own = q.new_empty(shape) if keep_own else None
    return q.new_empty(shape), own, q.new_empty((*shape[:3], 2), dtype=torch.float32)


def _run_forward(*args: Any) -> tuple[Tensor, Tensor | None, Tensor]:
    outputs = _new_outputs(*args)
    C.nsa_select_fwd(*_Inputs(*args[:-1]).of_selection(), *outputs)
    return outputs


def _new_gradients(*args: Any) -> Gradients:
    return tuple(
        x.new_empty(x.shape) if wanted else None
        for x, wanted in zip(args[:_DIFFERENTIABLE], args[-_DIFFERENTIABLE:], strict=True)
    )


def _new_dout_and_delta(o: Tensor | None, gradients: Gradients) -> Pair:
    if o is None or all(gradient is None for gradient in gradients):
        return ABSENT
    return o.new_empty(o.shape), o.new_empty(o.shape[:3], dtype=torch.float32)


def _run_backward(*args: Any) -> Gradients:
    x = _Inputs(*args[:_INPUT_COUNT])
    dq, dk, dv, *_, dk_cmp, dv_cmp = gradients = _new_gradients(*args)
    to_cmp = _new_dout_and_delta(x.o_cmp, (dq, dk_cmp, dv_cmp))
    to_swa = _new_dout_and_delta(x.o_swa, (dq, dk, dv))
    C.nsa_select_bwd(
        *x.of_selection(), *args[_INPUT_COUNT:-_DIFFERENTIABLE],
        torch.are_deterministic_algorithms_enabled(), *gradients[:6], *to_cmp, *to_swa,
    )  # fmt: skip
    if to_cmp is not ABSENT:
        for gradient in (dk_cmp, dv_cmp):
            if gradient is not None:
                gradient.zero_()
        add_causal_gradients(
            (x.q, x.k_cmp, x.v_cmp), (x.cu_q, x.cu_pooled, x.cu_k), x.scale,
            (x.o_cmp, x.lse_cmp, *to_cmp), (dq, dk_cmp, dv_cmp), pool=x.block, tokens=x.k.shape[1],
        )  # fmt: skip
    if to_swa is not ABSENT:
        add_causal_gradients(
            (x.q, x.k, x.v), (x.cu_q, x.cu_k, None), x.scale,
            (x.o_swa, x.lse_swa, *to_swa), (dq, dk, dv), left=x.window - 1,
        )  # fmt: skip
    return gradients


_forward = Op(
    f"nsa_select({_INPUTS}, bool keep_own) -> (Tensor, Tensor?, Tensor)",
    run=_run_forward,
    fake=_new_outputs,
)
_backward = Op(
    f"nsa_select_backward({_INPUTS}, Tensor own, Tensor lse, Tensor dout, "
    + ", ".join(f"bool wanted_{i}" for i in range(_DIFFERENTIABLE))
    + f") -> ({', '.join(['Tensor?'] * _DIFFERENTIABLE)})",
    run=_run_backward,
    fake=_new_gradients,
)


def _is_mixed(gates: tuple[Tensor | None, ...]) -> bool:
    return any(gate is not None for gate in gates)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    out, own, lse = output
    ctx.mark_non_differentiable(*(x for x in (own, lse) if x is not None))
    ctx.save_for_backward(*inputs[:_TENSOR_INPUTS], own if _is_mixed(inputs[3:6]) else out, lse)
    ctx.numbers = inputs[_TENSOR_INPUTS:-1]


def _differentiate(ctx: Any, saved: tuple[Any, ...], dout: Tensor, *_: Any) -> Any:
    *tensors, own, lse = saved
    inputs = (*tensors, *ctx.numbers)
    if own is None:  # the call was traced with inputs that needed no gradient
        own = _forward(*inputs, True)[1]
    return tuple(_backward(*inputs, own, lse, dout, *ctx.needs_input_grad[:_DIFFERENTIABLE]))


_forward.differentiate(_save, _differentiate)


def select_and_mix(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    counts: Tensor | None,
    blocks: Blocks,
    scale: float,
    *,
    gates: Gates = (None, None, None),
    pooled: Pair = ABSENT,
    compressed: Pair = ABSENT,
    windowed: Pair = ABSENT,
    window: int = 0,
) -> Any:
    """`compressed` and `windowed` are those branches' (o, lse), computed without gradients."""
    check_tensor("block_indices", indices)
    g_cmp, g_slc, g_swa = gates
    leaves = (q, k, v, g_slc, g_cmp, g_swa, *pooled)
    keep_own = (
        _is_mixed(gates)
        and torch.is_grad_enabled()
        and any(x is not None and x.requires_grad for x in leaves)
    )
    return _forward(
        *leaves, *compressed, *windowed, indices, counts, blocks.cu_q, blocks.cu_tokens,
        blocks.cu_pooled, blocks.size, scale, window, keep_own,
    )[0]  # fmt: skip
