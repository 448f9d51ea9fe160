"""The Native Sparse Attention layer."""

from typing import Any

import torch
from torch import Tensor

from thinops._checks import check_block, check_count, check_tensor
from thinops.nsa._cache import Cache
from thinops.nsa._parallel import parallel_nsa, sum_branches


class _Packing:
    """Moves a padded batch's tokens to the front of one row, and back, with no synchronisation."""

    def __init__(self, mask: Tensor) -> None:
        self.shape = mask.shape
        self.order = (~mask).flatten().argsort(stable=True)
        self.offsets = torch.nn.functional.pad(mask.sum(1).cumsum(0), (1, 0))

    def pack(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.order)[None]

    def unpack(self, x: Tensor) -> Tensor:
        return x[0].index_select(0, self.order.argsort()).view(*self.shape, *x.shape[2:])


def without_padding(x: Tensor, mask: Tensor) -> Tensor:
    """Zeros for the padding, where a NaN would reach the gradients of the weights."""
    return x.where(mask[..., None], 0)


def _positions(x: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, past: int = 0) -> Tensor:
    """Of x's columns, [B or 1, T]. `mask` covers the `past` columns before them too."""
    if mask is not None:
        return mask.cumsum(1)[:, past:] - 1
    columns = torch.arange(past, past + x.shape[1], device=x.device)
    if cu_seqlens is not None:
        starts = cu_seqlens.long().contiguous()
        columns = columns - starts[torch.searchsorted(starts, columns, right=True) - 1]
    return columns[None]


class NativeSparseAttention(torch.nn.Module):
    """Projections, rotary positions and gates around `parallel_nsa`, with fla's parameter names.

    `num_kv_heads=None` means `num_heads`. `max_position_embeddings` and `layer_idx` are only kept,
    for the model's use: positions have no limit.
    """

    Cache = Cache

    def __init__(
        self,
        *,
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
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        check_count("hidden_size", hidden_size, 1)
        check_count("num_heads", num_heads)
        check_count("num_kv_heads", num_kv_heads)
        check_count("head_dim", head_dim)
        if min(num_heads, num_kv_heads) < 1 or num_heads % num_kv_heads:
            raise ValueError(
                f"num_heads must be a positive multiple of num_kv_heads, "
                f"got {num_heads} and {num_kv_heads}"
            )
        if head_dim % 2 or not 2 <= head_dim <= 256:
            raise ValueError(f"head_dim must be even and from 2 to 256, got {head_dim}")
        if not rope_theta > 0:
            raise ValueError(f"rope_theta must be positive, got {rope_theta}")
        check_block("block_size", block_size)
        check_count("block_counts", block_counts)
        check_count("window_size", window_size)
        self.hidden_size, self.head_dim = hidden_size, head_dim
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.block_size, self.block_counts, self.window_size = block_size, block_counts, window_size
        self.qkv_bias, self.rope_theta = qkv_bias, rope_theta
        self.max_position_embeddings, self.layer_idx = max_position_embeddings, layer_idx

        def linear(inputs: int, outputs: int, bias: bool) -> torch.nn.Linear:
            return torch.nn.Linear(inputs, outputs, bias, device, dtype)

        self.q_proj = linear(hidden_size, num_heads * head_dim, qkv_bias)
        self.k_proj = linear(hidden_size, num_kv_heads * head_dim, qkv_bias)
        self.v_proj = linear(hidden_size, num_kv_heads * head_dim, qkv_bias)
        self.g_proj = linear(hidden_size, num_heads * 3, False)
        self.o_proj = linear(num_heads * head_dim, hidden_size, False)

    def extra_repr(self) -> str:
        return (
            f"block_size={self.block_size}, block_counts={self.block_counts}, "
            f"window_size={self.window_size}"
        )

    def forward(
        self,
        hidden_states: Tensor,
        *,
        attention_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        cache: Any = None,
    ) -> Any:
        """Maps [B, T, hidden_size] to the same shape.

        Args:
            hidden_states: the new tokens.
            attention_mask: bool or integer [B, T], 0 for padding, whose outputs are 0. With a cache
                it may cover the earlier columns too, but only the new ones are read.
            cu_seqlens: the [N + 1] offsets of packed sequences. Not with a mask or a cache.
            cache: a `NativeSparseAttention.Cache` of this layer's own, which is updated in place.
                It takes no gradients.
        """
        x = hidden_states
        if cache is not None and not isinstance(cache, Cache):
            raise TypeError(f"cache must be a NativeSparseAttention.Cache, got {type(cache)}")
        if isinstance(attention_mask, Tensor) and attention_mask.is_floating_point():
            raise TypeError(  # an additive mask would be read upside down
                f"attention_mask must be bool or integer, 0 for padding, got {attention_mask.dtype}"
            )
        past = 0 if cache is None else len(cache)
        mask = self._checked_mask(x, attention_mask, cu_seqlens, cache is not None, (0, past))
        if mask is not None:
            mask = mask[:, mask.shape[1] - x.shape[1] :]
            x = without_padding(x, mask)
        positions = _positions(x, mask, cu_seqlens)
        if cache is None:
            o = self._attend(*self._project(x, positions), mask, cu_seqlens)
        else:
            cache._check_step(x)
            positions = cache._positions(positions)
            q, k, v, gates = self._project(x, positions)
            cache._append(k, v, positions, mask, self.block_size)
            o = self._attend_to_cache(q, gates, mask, cache)
        return self.o_proj(o.flatten(2))

    def _checked_mask(
        self,
        x: Tensor,
        mask: Tensor | None,
        cu_seqlens: Tensor | None,
        cached: bool,
        earlier_columns: tuple[int, ...],
    ) -> Tensor | None:
        check_tensor("hidden_states", x, "B", "T", "hidden_size")
        if x.shape[2] != self.hidden_size:
            raise ValueError(
                f"hidden_states must have {self.hidden_size} features, got {x.shape[2]}"
            )
        if cu_seqlens is not None:
            check_tensor("cu_seqlens", cu_seqlens, "N + 1")
            if cu_seqlens.shape[0] == 0:
                raise ValueError("cu_seqlens must hold at least one offset, got none")
            if mask is not None or cached:
                raise ValueError("cu_seqlens cannot be combined with attention_mask or a cache")
        if mask is None:
            return None
        check_tensor("attention_mask", mask, "B", "T")
        if mask.shape[0] != x.shape[0] or mask.shape[1] - x.shape[1] not in earlier_columns:
            needed = (x.shape[0], earlier_columns[-1] + x.shape[1])
            raise ValueError(f"attention_mask must have shape {needed}, got {tuple(mask.shape)}")
        return mask.bool()

    def _project(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Rotated q and k, v, and the gates as [B, T, HQ, 3]."""
        q, k, v = (
            projection(x).unflatten(2, (-1, self.head_dim))
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        half = self.head_dim // 2
        steps = torch.arange(half, device=x.device, dtype=torch.float32)
        angles = positions[..., None, None] * self.rope_theta ** (steps / -half)
        cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)
        cos, sin = torch.cat([cos, cos], 3), torch.cat([-sin, sin], 3)
        q, k = (y * cos + y.roll(half, 3) * sin for y in (q, k))
        return q, k, v, self.g_proj(x).sigmoid().unflatten(2, (-1, 3))

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, gates: Tensor, mask: Tensor | None, cu_seqlens: Any
    ) -> Any:
        """`mask` is that of the keys, whose last columns are the queries'."""
        if mask is not None:
            keys = queries = _Packing(mask)
            if q.shape[1] < k.shape[1]:
                queries = _Packing(mask[:, k.shape[1] - q.shape[1] :])
            packed = queries.pack(q), keys.pack(k), keys.pack(v), queries.pack(gates)
            return queries.unpack(self._attend(*packed, None, (queries.offsets, keys.offsets)))
        return parallel_nsa(
            q, k, v, *gates.unbind(3), block_counts=self.block_counts, block_size=self.block_size,
            window_size=self.window_size, cu_seqlens=cu_seqlens,
        )  # fmt: skip

    def _attend_to_cache(self, q: Tensor, gates: Tensor, mask: Tensor | None, cache: Any) -> Any:
        packing = None
        if cache._padded:
            packing = _Packing(q.new_ones(q.shape[:2], dtype=torch.bool) if mask is None else mask)
            q, gates = packing.pack(q), packing.pack(gates)
        (k, v), pooled, blocks = cache._contents(packing and packing.offsets, self.block_size)
        split: Any = gates.unbind(3)
        o = sum_branches(
            q, k, v, split, pooled, blocks, self.block_counts, self.window_size, self.head_dim**-0.5
        )
        return packing.unpack(o) if packing else o
