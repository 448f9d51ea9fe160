"""Runs the three branches: each by itself, or for decoding all in one kernel."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinops._checks import check_tensor
from thinops._dispatch import Op
from thinops._extension import C
from thinops.nsa._compress import Blocks, choose_blocks, useful_slots
from thinops.nsa._mix import (
    ABSENT,
    NO_BRANCH,
    Gates,
    Pair,
    compression_inputs,
    select_and_mix,
    window_inputs,
)
from thinops.ops.attention import forward_only

_MOST_DECODED_ROWS = 4  # for each sequence


class _Inputs(NamedTuple):
    """Those of a branch that does not run are None."""

    q: Tensor
    k: Tensor
    v: Tensor
    g_cmp: Tensor | None
    g_slc: Tensor | None
    g_swa: Tensor | None
    k_cmp: Tensor | None
    v_cmp: Tensor | None
    k_swa: Tensor | None
    v_swa: Tensor | None
    counts: Tensor | None
    cu_q: Tensor | None
    cu_k: Tensor | None
    cu_cmp: Tensor | None
    block: int
    size: int
    stride: int
    scale: float
    window: int


def _run_each(x: Any, indices: Any, cu_shortened: Tensor | None, slots: int) -> Any:
    blocks = Blocks(
        x.cu_q, x.cu_k, x.cu_cmp, x.k.shape[1], x.block, (x.size, x.stride), cu_shortened
    )
    compressed = windowed = NO_BRANCH
    if x.g_cmp is not None:
        compressed = forward_only(compression_inputs(x.q, x.k_cmp, x.v_cmp, blocks, x.scale))
        if indices is None:
            indices = choose_blocks(x.q, x.k_cmp, compressed[1], blocks, x.scale, slots)
    if x.window > 0:
        near = (x.k, x.v) if x.k_swa is None else (x.k_swa, x.v_swa)
        windowed = forward_only(window_inputs(x.q, *near, blocks, x.scale, x.window))
    return select_and_mix(
        x.q, x.k, x.v, indices, x.counts, blocks, x.scale, compressed=compressed, windowed=windowed,
        gates=(x.g_cmp, x.g_slc, x.g_swa), window=x.window, pooled=(x.k_cmp, x.v_cmp),
        window_kv=(x.k_swa, x.v_swa),
    )  # fmt: skip


def _new_output(x: _Inputs, *_: Any) -> Tensor:
    return x.q.new_empty((*x.q.shape[:3], x.v.shape[3]))


def _run_decoding(x: _Inputs, indices: Tensor | None, shortened: Tensor | None, slots: int) -> Any:
    out, listed = _new_output(x), indices
    if indices is None:
        shape = (*x.q.shape[:2], x.k.shape[2], useful_slots(slots, x.k.shape[1], x.block))
        listed = x.q.new_empty(shape, dtype=torch.int32)
    if C.nsa_decode(x, indices=listed, chooses=indices is None, out=out):
        return out
    return _run_each(x, indices, shortened, slots)


_decode = Op(
    "nsa_decode({group}, Tensor? indices, Tensor? cu_shortened, SymInt slots) -> Tensor",
    run=_run_decoding,
    fake=_new_output,
    group=_Inputs,
)


def _is_decoding(x: _Inputs) -> bool:
    """That operation has no derivative, which a saved graph may be asked for later."""
    # In torch 2.11 is_exporting is true under torch.compile too, unlike the flag behind it.
    exporting = torch.compiler.is_exporting() and getattr(
        torch.compiler, "_is_exporting_flag", True
    )
    if exporting or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        return False
    if torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in x):
        return False
    sequences = 1 if x.cu_q is None else x.cu_q.numel() - 1
    few = x.q.shape[1] <= _MOST_DECODED_ROWS * sequences
    if not torch.compiler.is_compiling():
        return few
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(few)


def sum_branches(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gates: Gates,
    pooled: Any,
    blocks: Blocks,
    slots: int,
    window: int,
    scale: float,
    indices: Any = None,
    counts: Tensor | None = None,
    window_kv: Pair = ABSENT,
) -> Any:
    """`pooled` holds the compression branch's keys and values, if it has a gate."""
    g_cmp, g_slc, g_swa = gates
    if indices is not None:
        check_tensor("block_indices", indices)
    k_cmp, v_cmp = ABSENT if g_cmp is None else pooled
    x = _Inputs(
        q, k, v, g_cmp, g_slc, g_swa if window > 0 else None, k_cmp, v_cmp, *window_kv, counts,
        blocks.cu_q, blocks.cu_k, blocks.cu_cmp, blocks.size, *blocks.entry, scale, window,
    )  # fmt: skip
    if _is_decoding(x):
        return _decode(*x, indices, blocks.cu_shortened, slots)
    return _run_each(x, indices, blocks.cu_shortened, slots)
