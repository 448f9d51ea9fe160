"""FlashAttention-2's functions. The maximum lengths are hints that thinops does not need."""

from typing import Any

from torch import Tensor

from thinops._checks import check_tensor
from thinops.ops.attention import attend


def _options(
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    return_attn_probs: bool,
) -> dict[str, Any]:
    """The options whose conventions differ from ours."""
    if return_attn_probs:
        raise NotImplementedError(
            "return_attn_probs is not supported; thinops.attention(return_lse=True) gives the lse"
        )
    return {
        "window": tuple(None if side < 0 else side for side in window_size),
        "softcap": softcap if softcap > 0 else None,
        "alibi_slopes": alibi_slopes.detach() if isinstance(alibi_slopes, Tensor) else alibi_slopes,
    }


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = _options(window_size, softcap, alibi_slopes, return_attn_probs)
    return attend(
        q,
        k,
        v,
        softmax_scale,
        None,
        causal=causal,
        dropout_p=dropout_p,
        deterministic=bool(deterministic),
        **options,
    )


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
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    if block_table is not None:
        raise NotImplementedError("block_table (paged keys and values) is not supported")
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, x, "tokens", "heads", "D")
    return attend(
        q[None],
        k[None],
        v[None],
        cu_seqlens=(cu_seqlens_q, cu_seqlens_k),
        causal=causal,
        scale=softmax_scale,
        dropout_p=dropout_p,
        deterministic=bool(deterministic),
        **_options(window_size, softcap, alibi_slopes, return_attn_probs),
    ).squeeze(0)


def _unpack(name: str, x: Tensor, *leading: str) -> tuple[Any, ...]:
    """`name` has a letter for each tensor that `x` holds."""
    check_tensor(name, x, *leading, str(len(name)), "heads", "D")
    if x.shape[-3] != len(name):
        raise ValueError(f"{name} must have {len(name)} entries on axis -3, got {tuple(x.shape)}")
    return x.unbind(-3)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_func(*_unpack("qkv", qkv, "B", "T"), *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_func(q, *_unpack("kv", kv, "B", "T"), *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    q, k, v = _unpack("qkv", qkv, "tokens")
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs
    )


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_varlen_func(q, *_unpack("kv", kv, "tokens"), *args, **kwargs)


_FUNCTIONS: dict[str, object] = {
    "flash_attn_func": flash_attn_func,
    "flash_attn_qkvpacked_func": flash_attn_qkvpacked_func,
    "flash_attn_kvpacked_func": flash_attn_kvpacked_func,
    "flash_attn_varlen_func": flash_attn_varlen_func,
    "flash_attn_varlen_qkvpacked_func": flash_attn_varlen_qkvpacked_func,
    "flash_attn_varlen_kvpacked_func": flash_attn_varlen_kvpacked_func,
}

SERVES: dict[str, dict[str, object]] = {
    "flash_attn": _FUNCTIONS,
    "flash_attn.flash_attn_interface": _FUNCTIONS,
}
