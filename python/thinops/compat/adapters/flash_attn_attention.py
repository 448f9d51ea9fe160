"""FlashAttention-2's functions. The maximum lengths are hints that thinops does not need."""

from typing import Any

from torch import Tensor

from thinops._checks import check_tensor
from thinops.ops.attention import attend

Window = tuple[int, int]


def score_options(
    scale: float | None, causal: bool, window: Window, softcap: float, slopes: Tensor | None = None
) -> dict[str, Any]:
    """flash-attn's options, as `attend` takes them."""
    return {
        "scale": scale,
        "causal": causal,
        "window": tuple(None if side < 0 else side for side in window),
        "softcap": softcap if softcap > 0 else None,
        "alibi_slopes": slopes.detach() if isinstance(slopes, Tensor) else slopes,
    }


def as_batch(q: Tensor, k: Tensor, v: Tensor, paged: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """Gives packed tensors a batch of 1."""
    check_tensor("q", q, "tokens", "heads", "D")
    if paged:
        return q[None], k, v
    for name, x in (("k", k), ("v", v)):
        check_tensor(name, x, "tokens", "heads", "D")
    return q[None], k[None], v[None]


def in_flash_order(o: Tensor, lse: Tensor, packed: bool) -> tuple[Tensor, Tensor]:
    """lse becomes [B, HQ, TQ] and has no gradient. Packed results lose their batch."""
    lse = lse.detach().transpose(1, 2).contiguous()
    return (o.squeeze(0), lse.squeeze(0)) if packed else (o, lse)


def no_probabilities(o: Tensor, dropout_p: float) -> Tensor | None:
    """flash-attn's S_dmask is empty without dropout. With it, it is an aid to its own tests."""
    return None if dropout_p else o.new_empty(0)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    result = attend(
        q, k, v, cu_seqlens=None, dropout_p=dropout_p,
        deterministic=bool(deterministic), return_lse=return_attn_probs,
        **score_options(softmax_scale, causal, window_size, softcap, alibi_slopes),
    )  # fmt: skip
    if not return_attn_probs:
        return result
    o, lse = result
    return *in_flash_order(o, lse, packed=False), no_probabilities(o, dropout_p)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    check_tensor("cu_seqlens_k", cu_seqlens_k, "N + 1")
    paged = block_table is not None
    result = attend(
        *as_batch(q, k, v, paged), cu_seqlens=(cu_seqlens_q, cu_seqlens_k), dropout_p=dropout_p,
        key_lengths=cu_seqlens_k.diff() if paged else None, page_table=block_table,
        deterministic=bool(deterministic), return_lse=return_attn_probs,
        **score_options(softmax_scale, causal, window_size, softcap, alibi_slopes),
    )  # fmt: skip
    if not return_attn_probs:
        return result.squeeze(0)
    o, lse = result
    return *in_flash_order(o, lse, packed=True), no_probabilities(o, dropout_p)


def unpack(name: str, x: Tensor, *leading: str) -> tuple[Any, ...]:
    """`name` has a letter for each tensor that `x` holds."""
    check_tensor(name, x, *leading, str(len(name)), "heads", "D")
    if x.shape[-3] != len(name):
        raise ValueError(f"{name} must have {len(name)} entries on axis -3, got {tuple(x.shape)}")
    return x.unbind(-3)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    q, k, v = unpack("qkv", qkv, "B", "T")
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    k, v = unpack("kv", kv, "B", "T")
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    q, k, v = unpack("qkv", qkv, "tokens")
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout_p, softmax_scale, causal,
        window_size, softcap, alibi_slopes, deterministic, return_attn_probs, block_table,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    k, v = unpack("kv", kv, "tokens")
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale,
        causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs, block_table,
    )  # fmt: skip


_FUNCTIONS: dict[str, object] = {
    "flash_attn_func": flash_attn_func,
    "flash_attn_qkvpacked_func": flash_attn_qkvpacked_func,
    "flash_attn_kvpacked_func": flash_attn_kvpacked_func,
    "flash_attn_varlen_func": flash_attn_varlen_func,
    "flash_attn_varlen_qkvpacked_func": flash_attn_varlen_qkvpacked_func,
    "flash_attn_varlen_kvpacked_func": flash_attn_varlen_kvpacked_func,
}

SERVES: dict[str, dict[str, object]] = {
    "flash_attn": _FUNCTIONS | {"__version__": "2.8.3"},
    "flash_attn.flash_attn_interface": _FUNCTIONS,
}
