"""fla's Native Sparse Attention names."""

import warnings
from typing import Any

import torch
from torch import Tensor

import thinops
from thinops import nn, nsa
from thinops._checks import Offsets, check_not_capturing
from thinops.nn._nsa import _positions, without_padding
from thinops.reference import nsa as reference


def _most(block_counts: int | Tensor) -> int:
    if not isinstance(block_counts, Tensor):
        return block_counts
    return max(int(block_counts.max()), 0) if block_counts.numel() else 0


def parallel_nsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g_cmp: Tensor | None = None,
    g_slc: Tensor | None = None,
    g_swa: Tensor | None = None,
    block_indices: Tensor | None = None,
    block_counts: int | Tensor = 16,
    block_size: int = 64,
    window_size: int = 0,
    scale: float | None = None,
    cu_seqlens: Offsets | None = None,
) -> Any:
    if g_cmp is not None and block_indices is not None:
        warnings.warn("block_indices is given, so top-k does not run", stacklevel=2)
    return thinops.parallel_nsa(
        q, k, v, g_cmp, g_slc, g_swa, block_indices=block_indices, block_counts=block_counts,
        block_size=block_size, window_size=window_size, scale=scale, cu_seqlens=cu_seqlens,
        max_block_count=_most(block_counts) if block_indices is None else None,
    )  # fmt: skip


def naive_nsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g_cmp: Tensor | None = None,
    g_slc: Tensor | None = None,
    g_swa: Tensor | None = None,
    block_indices: Tensor | None = None,
    block_counts: int | Tensor = 16,
    block_size: int = 64,
    window_size: int = 0,
    scale: float | None = None,
    cu_seqlens: Offsets | None = None,
    return_block_indices: bool = False,
) -> Any:
    """The reference, in float32."""
    if isinstance(cu_seqlens, list):
        cu_seqlens = tuple(cu_seqlens)
    options: Any = {"block_size": block_size, "scale": scale, "cu_seqlens": cu_seqlens}
    dtype, q, k, v = q.dtype, q.float(), k.float(), v.float()
    if block_indices is None:
        cu_k = cu_seqlens[1] if isinstance(cu_seqlens, tuple) else cu_seqlens
        pooled = reference.pool(k, block_size=block_size, cu_seqlens=cu_k)
        count = _most(block_counts)
        if not return_block_indices:
            count = min(count, k.shape[1] // block_size + 1)
        block_indices = reference.topk(q, pooled, k.shape[1], block_counts=count, **options).long()
    o = reference.parallel_nsa(
        q, k, v, g_cmp, g_slc, g_swa, block_indices=block_indices, block_counts=block_counts,
        window_size=window_size, **options,
    ).to(dtype)  # fmt: skip
    return (o, block_indices) if return_block_indices else o


def parallel_nsa_compression(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    TK: int,
    block_size: int = 64,
    scale: float | None = None,
    cu_seqlens: Offsets | None = None,
) -> tuple[Tensor, Tensor]:
    o, lse = nsa.compress(
        q, k, v, TK, block_size=block_size, scale=scale, cu_seqlens=cu_seqlens, return_lse=True
    )
    return o, lse.masked_fill(lse.isneginf(), 0).contiguous()


def parallel_nsa_topk(
    q: Tensor,
    k: Tensor,
    TK: int,
    lse: Tensor | None,
    block_counts: int | Tensor,
    block_size: int = 64,
    scale: float | None = None,
    cu_seqlens: Offsets | None = None,
) -> Any:
    return nsa.topk(
        q, k, TK, lse, block_counts=_most(block_counts), block_size=block_size, scale=scale,
        cu_seqlens=cu_seqlens,
    )  # fmt: skip


def mean_pooling(
    x: Tensor, chunk_size: int, cu_seqlens: Tensor | None = None, **kwargs: Any
) -> Any:
    if kwargs.get("head_first"):
        raise NotImplementedError("head_first is not supported; pass x as [B, T, H, D]")
    pooled = nsa.pool(x, block_size=chunk_size, cu_seqlens=cu_seqlens)
    if cu_seqlens is None:
        return pooled
    return pooled[:, : int(((cu_seqlens.long().diff() + chunk_size - 1) // chunk_size).sum())]


class NativeSparseAttention(nn.NativeSparseAttention):
    def __init__(
        self,
        hidden_size: int = 2048,
        num_heads: int = 64,
        num_kv_heads: int | None = 4,
        head_dim: int = 64,
        qkv_bias: bool = False,
        block_size: int = 64,
        block_counts: int = 16,
        window_size: int = 512,
        rope_theta: float = 10000.0,
        max_position_embeddings: int | None = None,
        layer_idx: int | None = None,
    ) -> None:
        super().__init__(
            hidden_size=hidden_size, num_heads=num_heads, num_kv_heads=num_kv_heads,
            head_dim=head_dim, qkv_bias=qkv_bias, block_size=block_size, block_counts=block_counts,
            window_size=window_size, rope_theta=rope_theta,
            max_position_embeddings=max_position_embeddings, layer_idx=layer_idx,
        )  # fmt: skip

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        output_attentions: bool = False,
        use_cache: bool = False,
        **kwargs: Any,
    ) -> tuple[Tensor, None, Any]:
        """fla's cache holds no pooled keys, so each step pools all of them again."""
        x, cache, cu_seqlens = hidden_states, past_key_values, kwargs.get("cu_seqlens")
        past = 0 if cache is None else cache.get_seq_length(self.layer_idx)
        if cu_seqlens is not None:  # as in fla, offsets win over a mask
            attention_mask = None
        mask = self._checked_mask(x, attention_mask, cu_seqlens, past > 0, (past,))
        if past > 0:
            check_not_capturing("a step that continues a cache", x)
        if mask is not None:
            x = without_padding(x, mask[:, past:])
        q, keys, gates = self._project(x, self._turns(x, _positions(x, mask, cu_seqlens, past)))
        if cache is not None:
            new = keys.k.flatten(2), keys.v.flatten(2)
            state = cache.update(attn_state=new, layer_idx=self.layer_idx, offset=x.shape[1])
            if past > 0:
                k, v = (torch.unflatten(y, 2, (-1, self.head_dim)) for y in state["attn_state"])
                keys = keys._replace(k=k, v=v)
        return self.o_proj(self._attend(q, keys, gates, mask, cu_seqlens).flatten(2)), None, cache


SERVES: dict[str, dict[str, object]] = {
    "fla.layers": {"NativeSparseAttention": NativeSparseAttention},
    "fla.layers.nsa": {"NativeSparseAttention": NativeSparseAttention},
    "fla.ops": {"parallel_nsa": parallel_nsa},
    "fla.ops.nsa": {"naive_nsa": naive_nsa, "parallel_nsa": parallel_nsa},
    "fla.ops.nsa.compression": {"parallel_nsa_compression": parallel_nsa_compression},
    "fla.ops.nsa.naive": {"naive_nsa": naive_nsa},
    "fla.ops.nsa.parallel": {"parallel_nsa": parallel_nsa, "parallel_nsa_topk": parallel_nsa_topk},
    "fla.ops.utils": {"mean_pooling": mean_pooling},
    "fla.ops.utils.pooling": {"mean_pooling": mean_pooling},
}
