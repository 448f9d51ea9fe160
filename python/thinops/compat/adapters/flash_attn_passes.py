"""FlashAttention-2's forward and backward as separate calls, with no autograd.

Ring attention reads their parameters with `inspect` and passes each one, None if it has no default.
"""

from typing import Any

import torch
from torch import Tensor

from thinops._checks import check_heads, check_tensor, scale_or_default
from thinops.compat.adapters.flash_attn_attention import as_batch, in_flash_order, no_probabilities
from thinops.compat.adapters.flash_attn_cache import without_left_padding
from thinops.ops.attention import Inputs, forward_only, new_seed, write_gradients

Results = tuple[Tensor, Tensor, Tensor | None, Tensor]


def _inputs(
    qkv: tuple[Tensor, Tensor, Tensor],
    dropout_p: float,
    scale: float | None,
    causal: bool,
    left: int,
    right: int,
    softcap: float,
    slopes: Tensor | None,
) -> Inputs:
    check_heads(*qkv)
    return Inputs(
        *qkv, slopes=slopes, left=left, right=0 if causal else right, dropout_p=dropout_p,
        scale=scale_or_default(scale, qkv[0]), softcap=max(softcap, 0.0),
    )  # fmt: skip


@torch.no_grad()
def _forward(x: Inputs) -> Results:
    seed = new_seed(x.q) if x.dropout_p else None
    o, lse, _ = forward_only(x._replace(seed=seed))
    rng_state = o.new_empty(2, dtype=torch.int64) if seed is None else seed.repeat(2)
    return *in_flash_order(o, lse, x.cu_q is not None), no_probabilities(o, x.dropout_p), rng_state


@torch.no_grad()
def _backward(
    x: Inputs, tensors: dict[str, Any], deterministic: bool, rng_state: Tensor | None
) -> Tensor:
    """The weights are exp(score - lse) for the lse given, which may cover more keys than these."""
    if x.dropout_p:
        if rng_state is None:
            raise ValueError("with dropout, the backward needs the rng_state of its forward")
        x = x._replace(seed=rng_state[:1])
    for name in ("dout", "out", "softmax_lse"):
        check_tensor(name, tensors[name])
    packed = x.cu_q is not None
    dout, out, lse, *gradients = (
        t[None] if packed and t is not None else t for t in tensors.values()
    )
    if dout.shape != out.shape:
        raise ValueError(f"dout must have out's shape, {tuple(out.shape)}, got {tuple(dout.shape)}")
    delta = torch.mul(dout.float(), out).sum(-1)
    lse = lse.masked_fill(lse.isposinf(), -torch.inf)  # FlashAttention-2's own mark of an empty row
    write_gradients(x, out, lse.mT, dout, delta, tuple(gradients), bool(deterministic))
    return in_flash_order(out, delta, packed)[1]


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> Results:
    window = window_size_left, window_size_right
    x = _inputs((q, k, v), dropout_p, softmax_scale, causal, *window, softcap, alibi_slopes)
    return _forward(x)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> Results:
    check_tensor("cu_seqlens_q", cu_seqlens_q, "N + 1")
    check_tensor("cu_seqlens_k", cu_seqlens_k, "N + 1")
    cu_q, cu_k, lengths, slopes = cu_seqlens_q, cu_seqlens_k, seqused_k, alibi_slopes
    if lengths is None and (block_table is not None or leftpad_k is not None):
        lengths = cu_k.diff()
    if leftpad_k is not None:
        if block_table is not None:
            raise ValueError("leftpad_k cannot be combined with block_table")
        assert lengths is not None
        cu_q, cu_k, lengths, slopes = without_left_padding(cu_q, cu_k, lengths, slopes, leftpad_k)
    qkv, window = as_batch(q, k, v, block_table is not None), (window_size_left, window_size_right)
    x = _inputs(qkv, dropout_p, softmax_scale, causal, *window, softcap, slopes)
    return _forward(x._replace(cu_q=cu_q, cu_k=cu_k, key_lengths=lengths, page_table=block_table))


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    window = window_size_left, window_size_right
    x = _inputs((q, k, v), dropout_p, softmax_scale, causal, *window, softcap, alibi_slopes)
    tensors = {"dout": dout, "out": out, "softmax_lse": softmax_lse, "dq": dq, "dk": dk, "dv": dv}
    return _backward(x, tensors, deterministic, rng_state)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    check_tensor("cu_seqlens_q", cu_seqlens_q, "N + 1")
    window = window_size_left, window_size_right
    x = _inputs(as_batch(q, k, v), dropout_p, softmax_scale, causal, *window, softcap, alibi_slopes)
    x = x._replace(cu_q=cu_seqlens_q, cu_k=cu_seqlens_k)
    tensors = {"dout": dout, "out": out, "softmax_lse": softmax_lse, "dq": dq, "dk": dk, "dv": dv}
    return _backward(x, tensors, deterministic, rng_state)


_PASSES: dict[str, object] = {
    "_flash_attn_forward": _flash_attn_forward,
    "_flash_attn_varlen_forward": _flash_attn_varlen_forward,
    "_flash_attn_backward": _flash_attn_backward,
    "_flash_attn_varlen_backward": _flash_attn_varlen_backward,
}
SERVES = {
    "flash_attn.flash_attn_interface": _PASSES | {f"_wrapped{n}": f for n, f in _PASSES.items()}
}
