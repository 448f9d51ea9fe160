"""FlashAttention-3's `flash_attn_interface`.

The maximum lengths, `num_splits`, `pack_gqa`, `sm_margin` and `scheduler_metadata` are hints, which
thinops has no use for.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from thinops._checks import check_count, check_heads, check_tensor
from thinops.compat.adapters.flash_attn_attention import (
    Window,
    as_batch,
    in_flash_order,
    score_options,
    unpack,
)
from thinops.compat.adapters.flash_attn_cache import Cache, Rotary, Step, attend_to_cache
from thinops.compat.adapters.flash_attn_chunks import attend_in_chunks, without_unused_queries
from thinops.ops.attention import attend
from thinops.ops.merge_attention import merge_attention


def _check(q: Tensor, qv: Tensor | None, chunk: int, *descales: Tensor | None) -> None:
    for name, x in zip("qkv", descales, strict=True):
        if x is not None:
            raise NotImplementedError(f"{name}_descale is not supported")
    check_count("attention_chunk", chunk)
    if qv is not None:
        check_tensor("q", q)
        check_tensor("qv", qv)
        if qv.shape[:-1] != q.shape[:-1] or qv.dtype != q.dtype:
            raise ValueError(
                f"qv must be like q but for its head size, got {qv.dtype} {tuple(qv.shape)}"
            )


def _attend(qv: Tensor | None, chunk: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """With `qv` a logit is q.k + qv.v, and the default scale is that of the two head sizes' sum."""
    if qv is not None:
        check_heads(q, k, v)
        if qv.shape[-1] != v.shape[-1]:
            raise ValueError(f"qv must have v's head size {v.shape[-1]}, got {qv.shape[-1]}")
        q, k = torch.cat([q, qv.reshape(*q.shape[:3], v.shape[3])], 3), torch.cat([k, v], 3)
    return attend_in_chunks(q, k, v, chunk, **options) if chunk else attend(q, k, v, **options)


def _results(result: Any, packed: bool) -> Any:
    if isinstance(result, Tensor):
        return result.squeeze(0) if packed else result
    o, lse = result
    return in_flash_order(o, lse, packed)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    _check(q, qv, attention_chunk, q_descale, k_descale, v_descale)
    result = _attend(
        qv, attention_chunk, q, k, v, cu_seqlens=None,
        deterministic=bool(deterministic), return_lse=return_attn_probs,
        **score_options(softmax_scale, causal, window_size, softcap),
    )  # fmt: skip
    return _results(result, packed=False)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [B, T, 3, H, D], or [B, T, HQ + 2 H, D] with `num_heads_q`."""
    check_tensor("qkv", qkv)
    if qkv.ndim == 4 and num_heads_q is not None:
        q, k, v = qkv.tensor_split([num_heads_q, (qkv.shape[2] + num_heads_q) // 2], 2)
    else:
        q, k, v = unpack("qkv", qkv, "B", "T")
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size,
        attention_chunk, softcap, deterministic=deterministic, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    _check(q, qv, attention_chunk, q_descale, k_descale, v_descale)
    offsets = cu_seqlens_q, cu_seqlens_k
    if seqused_q is not None:
        offsets, seqused_k = without_unused_queries(*offsets, seqused_q, seqused_k)
    result = _attend(
        qv, attention_chunk, *as_batch(q, k, v), cu_seqlens=offsets, key_lengths=seqused_k,
        deterministic=bool(deterministic), return_lse=return_attn_probs,
        **score_options(softmax_scale, causal, window_size, softcap),
    )  # fmt: skip
    return _results(result, packed=True)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    _check(q, qv, attention_chunk, q_descale, k_descale, v_descale)
    return attend_to_cache(
        Step(q, k, v, cu_seqlens_q, cu_seqlens_k_new),
        Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, page_table),
        Rotary(rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens),
        score_options(softmax_scale, causal, window_size, softcap),
        return_softmax_lse,
        functools.partial(_attend, qv, attention_chunk),
    )


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """The parts are [splits, B, TQ, HQ, V] and [splits, B, TQ, HQ]."""
    o, lse = merge_attention(out_partial.unbind(), lse_partial.unbind())
    return o.to(out_dtype or o.dtype) if out is None else out.copy_(o), lse


SERVES: dict[str, dict[str, object]] = {
    "flash_attn_interface": {
        "flash_attn_combine": flash_attn_combine,
        "flash_attn_func": flash_attn_func,
        "flash_attn_qkvpacked_func": flash_attn_qkvpacked_func,
        "flash_attn_varlen_func": flash_attn_varlen_func,
        "flash_attn_with_kvcache": flash_attn_with_kvcache,
    }
}
