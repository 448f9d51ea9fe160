"""Selection and the gated sum of the branches as one operation, which saves passes over o.

Its derivative is that of all three branches, so that they share one dq and one pass over dout.
"""

from collections import namedtuple
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinops._checks import check_tensor
from thinops._dispatch import Gradients, Op, tensor_count
from thinops._extension import C
from thinops.nsa._compress import Blocks
from thinops.ops.attention import Inputs, Outputs, add_gradients

Gates = tuple[Tensor | None, Tensor | None, Tensor | None]  # g_cmp, g_slc and g_swa
Pair = tuple[Any, Any]

ABSENT: Pair = (None, None)
NO_BRANCH: Any = (None, None, None)
_DIFFERENTIABLE = 10  # the inputs from q to v_swa


class _Inputs(NamedTuple):
    """What the forward and the backward both take, tensors first."""

    q: Tensor
    k: Tensor
    v: Tensor
    g_slc: Tensor | None
    g_cmp: Tensor | None
    g_swa: Tensor | None
    k_cmp: Tensor | None
    v_cmp: Tensor | None
    k_swa: Tensor | None  # if the window has its own
    v_swa: Tensor | None
    o_cmp: Tensor | None
    lse_cmp: Tensor | None
    correction_cmp: Tensor | None
    o_swa: Tensor | None
    lse_swa: Tensor | None
    correction_swa: Tensor | None
    indices: Tensor
    counts: Tensor | None
    cu_q: Tensor | None
    cu_k: Tensor | None
    cu_cmp: Tensor | None
    cu_shortened: Tensor | None
    block: int
    size: int
    stride: int
    scale: float
    window: int


_TENSORS = tensor_count(_Inputs)
# Those that selection's kernels read.
_SELECTED = "q k v g_slc g_cmp g_swa o_cmp o_swa indices counts cu_q cu_k block scale"
_Selection = namedtuple("_Selection", _SELECTED)  # type: ignore[misc]
_selection_of = attrgetter(*_SELECTED.split())
_READ_BY_BACKWARD = [name for name in _Inputs._fields if name != "cu_shortened"]
_BackwardInputs = namedtuple("_BackwardInputs", _READ_BY_BACKWARD)  # type: ignore[misc]
_backward_inputs_of = attrgetter(*_READ_BY_BACKWARD)


def compression_inputs(q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float) -> Inputs:
    stride, tokens, cu_k = blocks.for_attention()
    return Inputs(
        q, k, v, cu_q=blocks.cu_q, cu_k=cu_k, cu_cmp=blocks.cu_cmp, right=0, scale=scale,
        pool=stride, tokens=tokens,
    )  # fmt: skip


def window_inputs(
    q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float, size: int
) -> Inputs:
    return Inputs(q, k, v, cu_q=blocks.cu_q, cu_k=blocks.cu_k, left=size - 1, right=0, scale=scale)


def _new_outputs(x: _Inputs, keep_own: bool, with_lse: bool) -> tuple[Any, ...]:
    """The sum, selection's own o, its row max and row sum, and its lse."""
    q = x.q
    shape = (*q.shape[:3], x.v.shape[3])
    own = q.new_empty(shape) if keep_own else None
    lse = q.new_empty(shape[:3], dtype=torch.float32) if with_lse else None
    return q.new_empty(shape), own, q.new_empty((*shape[:3], 2), dtype=torch.float32), lse


def _run_forward(x: _Inputs, keep_own: bool, with_lse: bool) -> tuple[Any, ...]:
    out, own, statistics, lse = outputs = _new_outputs(x, keep_own, with_lse)
    C.nsa_select_fwd(_Selection._make(_selection_of(x)), out=out, o_slc=own, lse=statistics)
    if with_lse:
        torch.log(statistics[..., 1], out=lse).add_(statistics[..., 0])
    return outputs


def _new_gradients(x: Any, wanted: Sequence[bool], *_: Any) -> Gradients:
    return tuple(t.new_empty(t.shape) if want else None for t, want in zip(x, wanted, strict=False))


def _new_dout_and_delta(o: Tensor | None, gradients: Gradients) -> Pair:
    """Attention gates its weights, except in fp16, where they would underflow: there it is dout."""
    if o is None or all(gradient is None for gradient in gradients):
        return ABSENT
    gated = o.new_empty(o.shape) if o.dtype == torch.float16 else None
    return gated, o.new_empty(o.shape[:3], dtype=torch.float32)


def _zero(*gradients: Tensor | None) -> None:
    for gradient in gradients:
        if gradient is not None:
            gradient.zero_()


def _run_backward(
    x: Any,
    wanted: Sequence[bool],
    own: Tensor,
    statistics: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
) -> Gradients:
    gradients = _new_gradients(x, wanted)
    dq, dk, dv, dg_slc, dg_cmp, dg_swa, dk_cmp, dv_cmp, dk_swa, dv_swa = gradients
    near = (dk, dv) if x.k_swa is None else (dk_swa, dv_swa)
    do_cmp, delta_cmp = _new_dout_and_delta(x.o_cmp, (dq, dk_cmp, dv_cmp))
    do_swa, delta_swa = _new_dout_and_delta(x.o_swa, (dq, *near))
    took_branches = C.nsa_select_bwd(
        _BackwardInputs._make(_backward_inputs_of(x)), o_slc=own, lse=statistics, dout=dout,
        dlse=dlse, deterministic=torch.are_deterministic_algorithms_enabled(),
        dq=dq, dk=dk, dv=dv, dg_slc=dg_slc, dg_cmp=dg_cmp, dg_swa=dg_swa,
        do_cmp=do_cmp, delta_cmp=delta_cmp, do_swa=do_swa, delta_swa=delta_swa,
        dk_cmp=dk_cmp, dv_cmp=dv_cmp, dk_swa=dk_swa, dv_swa=dv_swa,
    )  # fmt: skip
    if took_branches:
        return gradients
    _zero(dk_cmp, dv_cmp, dk_swa, dv_swa)
    incoming: tuple[Tensor, Tensor | None]
    compression = (x.size, x.stride)
    blocks = Blocks(x.cu_q, x.cu_k, x.cu_cmp, x.k.shape[1], x.block, compression, x.cu_shortened)
    if delta_cmp is not None:
        branch = compression_inputs(x.q, x.k_cmp, x.v_cmp, blocks, x.scale)
        outputs = (x.o_cmp, x.lse_cmp, x.correction_cmp)
        incoming = (dout, x.g_cmp) if do_cmp is None else (do_cmp, None)
        add_gradients(branch, outputs, *incoming, delta_cmp, (dq, dk_cmp, dv_cmp))
    if delta_swa is not None:
        k_swa, v_swa = (x.k, x.v) if x.k_swa is None else (x.k_swa, x.v_swa)
        branch = window_inputs(x.q, k_swa, v_swa, blocks, x.scale, x.window)
        outputs = (x.o_swa, x.lse_swa, x.correction_swa)
        incoming = (dout, x.g_swa) if do_swa is None else (do_swa, None)
        add_gradients(branch, outputs, *incoming, delta_swa, (dq, *near))
    return gradients


_forward = Op(
    "nsa_select({group}, bool keep_own, bool with_lse) -> (Tensor, Tensor?, Tensor, Tensor?)",
    run=_run_forward,
    fake=_new_outputs,
    group=_Inputs,
)
_backward = Op(
    "nsa_select_backward({group}, bool[] wanted, Tensor own, Tensor statistics, Tensor dout, "
    f"Tensor? dlse) -> ({', '.join(['Tensor?'] * _DIFFERENTIABLE)})",
    run=_run_backward,
    fake=_new_gradients,
    group=_Inputs,
)


def _is_mixed(gates: tuple[Tensor | None, ...]) -> bool:
    return any(gate is not None for gate in gates)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    out, own, statistics, _ = output
    ctx.mark_non_differentiable(*(x for x in (own, statistics) if x is not None))
    ctx.save_for_backward(*inputs[:_TENSORS], own if _is_mixed(inputs[3:6]) else out, statistics)
    ctx.numbers = inputs[_TENSORS:-2]


def _differentiate(ctx: Any, saved: tuple[Any, ...], *incoming: Tensor | None) -> Any:
    *tensors, own, statistics = saved
    inputs = (*tensors, *ctx.numbers)
    if own is None:  # the call was traced with inputs that needed no gradient
        own = _forward(*inputs, True, False)[1]
    dout, _, _, dlse = incoming
    if dout is None:
        dout = own.new_zeros(()).expand_as(own)
    wanted = ctx.needs_input_grad[:_DIFFERENTIABLE]
    return tuple(_backward(*inputs, wanted, own, statistics, dout, dlse))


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
    compressed: Outputs = NO_BRANCH,
    windowed: Outputs = NO_BRANCH,
    window: int = 0,
    window_kv: Pair = ABSENT,
    return_lse: bool = False,
) -> Any:
    """`compressed` and `windowed` are those branches' results of `forward_only`."""
    check_tensor("block_indices", indices)
    g_cmp, g_slc, g_swa = gates
    leaves = (q, k, v, g_slc, g_cmp, g_swa, *pooled, *window_kv)
    keep_own = (
        _is_mixed(gates)
        and torch.is_grad_enabled()
        and any(x is not None and x.requires_grad for x in leaves)
    )
    out, _, _, lse = _forward(
        *leaves, *compressed, *windowed, indices, counts, blocks.cu_q, blocks.cu_k,
        blocks.cu_cmp, blocks.cu_shortened, blocks.size, *blocks.entry, scale, window,
        keep_own, return_lse,
    )  # fmt: skip
    return (out, lse) if return_lse else out
