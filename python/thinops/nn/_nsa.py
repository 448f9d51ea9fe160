"""The Native Sparse Attention layer."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from thinops._checks import check_block, check_count, check_tensor, offset_pair
from thinops._context_parallel.exchange import gather
from thinops._context_parallel.schedule import Piece, Tensors, check_ranks, over_ranks, uncompiled
from thinops.nn._compressor import Compressor, entry_tokens, take
from thinops.nn._rotary import Turns, check_per_token, rotate, turns_at, turns_from_tables
from thinops.nsa._branches import sum_branches
from thinops.nsa._cache import Cache, Keys
from thinops.nsa._compress import Compression, checked_compression
from thinops.nsa._parallel import parallel_nsa
from thinops.nsa._pool import pool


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


class _Joining:
    """`_Packing` for a batch with no padding, in which nothing has to move."""

    def __init__(self, x: Tensor) -> None:
        self.shape = x.shape[:2]
        self.offsets = torch.arange(x.shape[0] + 1, device=x.device) * x.shape[1]

    def pack(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1)[None]

    def unpack(self, x: Tensor) -> Tensor:
        return x.view(*self.shape, *x.shape[2:])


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


@uncompiled
def _positions_over_ranks(
    x: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, group: ProcessGroup
) -> tuple[Tensor, Tensor | None]:
    """Those of this rank's columns, and the mask of all ranks."""
    check_ranks(group, x, cu_seqlens)
    mask = None if mask is None else gather(mask, group)
    return _positions(x, mask, cu_seqlens, group.rank() * x.shape[1])[:, : x.shape[1]], mask


def _check_gate_bias(gate_bias: Any) -> None:
    if not isinstance(gate_bias, tuple | list) or not all(isinstance(b, Real) for b in gate_bias):
        raise TypeError(f"gate_bias must be a tuple of numbers, got {gate_bias!r}")
    if len(gate_bias) != 3 or not all(map(math.isfinite, gate_bias)):
        raise ValueError(
            "gate_bias must be three finite numbers, for compression, selection and the window, "
            f"got {gate_bias!r}"
        )


class NativeSparseAttention(torch.nn.Module):
    """Projections, rotary positions and gates around `parallel_nsa`, with fla's parameter names.

    `num_kv_heads=None` means `num_heads`. `max_position_embeddings` and `layer_idx` are only kept,
    for the model's use: positions have no limit.

    Args:
        v_head_dim: the values' head size, if not `head_dim`.
        compression: (size, stride) of the compressed entries, as for `parallel_nsa`.
        learned_compressor: an MLP for keys and one for values, in place of means.
        separate_kv: compression and the window get key and value projections of their own.
        gate_bias: gives `g_proj` a bias, which starts at these three values in every head: for
            compression, selection and the window.
        qk_norm: an RMSNorm of each head of the queries and keys, with `norm_eps`, before rotation.
    """

    Cache = Cache

    # For pickled layers that lack these attributes.
    v_head_dim: int | None = None
    compression: Compression | None = None
    learned_compressor = separate_kv = qk_norm = False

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
        v_head_dim: int | None = None,
        compression: Compression | None = None,
        learned_compressor: bool = False,
        separate_kv: bool = False,
        gate_bias: tuple[float, float, float] | None = None,
        qk_norm: bool = False,
        norm_eps: float = 1e-6,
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
        v_head_dim = head_dim if v_head_dim is None else v_head_dim
        check_count("v_head_dim", v_head_dim, 1)
        if v_head_dim > 256:
            raise ValueError(f"v_head_dim must be from 1 to 256, got {v_head_dim}")
        compression = checked_compression(compression, block_size)
        if learned_compressor and compression is None:
            compression = (block_size, block_size)
        if gate_bias is not None:
            _check_gate_bias(gate_bias)
        if not norm_eps > 0:
            raise ValueError(f"norm_eps must be positive, got {norm_eps}")
        self.v_head_dim, self.compression = v_head_dim, compression
        self.learned_compressor, self.separate_kv = learned_compressor, separate_kv
        self.qk_norm = qk_norm
        self.hidden_size, self.head_dim = hidden_size, head_dim
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.block_size, self.block_counts, self.window_size = block_size, block_counts, window_size
        self.qkv_bias, self.rope_theta = qkv_bias, rope_theta
        self.max_position_embeddings, self.layer_idx = max_position_embeddings, layer_idx

        def linear(inputs: int, outputs: int, bias: bool) -> torch.nn.Linear:
            return torch.nn.Linear(inputs, outputs, bias, device, dtype)

        self.q_proj = linear(hidden_size, num_heads * head_dim, qkv_bias)
        self.k_proj = linear(hidden_size, num_kv_heads * head_dim, qkv_bias)
        self.v_proj = linear(hidden_size, num_kv_heads * v_head_dim, qkv_bias)
        self.g_proj = linear(hidden_size, num_heads * 3, gate_bias is not None)
        self.o_proj = linear(num_heads * v_head_dim, hidden_size, False)
        if gate_bias is not None:
            with torch.no_grad():
                for branch, bias in enumerate(gate_bias):
                    self.g_proj.bias[branch::3] = bias
        if separate_kv:
            self.k_cmp_proj = linear(hidden_size, num_kv_heads * head_dim, qkv_bias)
            self.v_cmp_proj = linear(hidden_size, num_kv_heads * v_head_dim, qkv_bias)
        if separate_kv and window_size > 0:
            self.k_swa_proj = linear(hidden_size, num_kv_heads * head_dim, qkv_bias)
            self.v_swa_proj = linear(hidden_size, num_kv_heads * v_head_dim, qkv_bias)
        if learned_compressor and compression:
            self.k_compressor = Compressor(compression[0], head_dim, device, dtype)
            self.v_compressor = Compressor(compression[0], v_head_dim, device, dtype)
        if qk_norm:
            self.q_norm = torch.nn.RMSNorm(head_dim, norm_eps, device=device, dtype=dtype)
            self.k_norm = torch.nn.RMSNorm(head_dim, norm_eps, device=device, dtype=dtype)

    def extra_repr(self) -> str:
        return (
            f"block_size={self.block_size}, block_counts={self.block_counts}, "
            f"window_size={self.window_size}"
        ) + (f", compression={self.compression}" if self.compression else "")

    def forward(
        self,
        hidden_states: Tensor,
        *,
        attention_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        cache: Any = None,
        position_ids: Tensor | None = None,
        position_embeddings: tuple[Tensor, Tensor] | None = None,
        process_group: ProcessGroup | None = None,
    ) -> Any:
        """Maps [B, T, hidden_size] to the same shape.

        Args:
            hidden_states: the new tokens.
            attention_mask: bool or integer [B, T], 0 for padding, whose outputs are 0. With a cache
                it may cover the earlier columns too, but only the new ones are read.
            cu_seqlens: the [N + 1] offsets of packed sequences. Not with a mask or a cache.
            cache: a `NativeSparseAttention.Cache` of this layer's own, which is updated in place.
                It takes no gradients.
            position_ids: [B or 1, T], the rotary positions. By default they count each sequence's
                tokens. They do not change which tokens a token sees.
            position_embeddings: the rotary tables (cos, sin) themselves, each [B or 1, T, R], as
                transformers makes them. They turn the first R channels. Not with position_ids.
            process_group: its ranks hold equal, consecutive parts of the tokens. cu_seqlens
                describes the whole, and the other arguments this rank's part. Not with a cache.
        """
        x = hidden_states
        check_tensor("hidden_states", x)
        if cache is not None and not isinstance(cache, Cache):
            raise TypeError(f"cache must be a NativeSparseAttention.Cache, got {type(cache)}")
        if isinstance(attention_mask, Tensor) and attention_mask.is_floating_point():
            raise TypeError(  # an additive mask would be read upside down
                f"attention_mask must be bool or integer, 0 for padding, got {attention_mask.dtype}"
            )
        past = 0
        if (
            cache is not None
            and isinstance(attention_mask, Tensor)
            and attention_mask.shape != x.shape[:2]
        ):
            past = len(cache)
        mask = self._checked_mask(x, attention_mask, cu_seqlens, cache is not None, (0, past))
        if mask is not None:
            mask = mask[:, mask.shape[1] - x.shape[1] :]
            x = without_padding(x, mask)
        if process_group is None:
            positions = _positions(x, mask, cu_seqlens)
        elif cache is None:
            positions, mask = _positions_over_ranks(x, mask, cu_seqlens, process_group)
        else:
            raise NotImplementedError("a cache cannot be combined with a process_group")
        if cache is not None:
            cache._check_step(x)
            positions = cache._positions(positions)
        turns = self._turns(x, positions, position_ids, position_embeddings)
        q, keys, gates = self._project(x, turns)
        if process_group is not None:
            o = self._attend_over_ranks(q, keys, gates, mask, cu_seqlens, process_group)
        elif cache is None:
            o = self._attend(q, keys, gates, mask, cu_seqlens)
        else:
            cache._append(keys, positions, mask, self.block_size, self.compression, self._compress)
            o = cache._marked(self._attend_to_cache(q, gates, mask, cache))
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

    def _turns(self, x: Tensor, counted: Tensor, ids: Any = None, tables: Any = None) -> Turns:
        if tables is not None and ids is not None:
            raise ValueError("give position_ids or position_embeddings, not both")
        if tables is not None:
            return turns_from_tables(tables, x, self.head_dim)
        if ids is not None:
            check_per_token("position_ids", ids, x)
        return turns_at(counted if ids is None else ids, self.head_dim, self.rope_theta)

    def _placed(self, y: Tensor, norm_name: str, cos: Tensor, sin: Tensor) -> Tensor:
        """Queries or keys, normalised and rotated."""
        if self.qk_norm:
            norm = getattr(self, norm_name)
            y = norm(y.to(norm.weight.dtype)).to(y.dtype)
        return rotate(y, cos, sin)

    def _project(self, x: Tensor, turns: Turns) -> tuple[Tensor, Keys, Tensor]:
        """The queries, the keys and values, and the gates as [B, T, HQ, 3].

        A learned compressor reads keys before rotation, so that it treats all positions alike.
        """

        def heads(projection: torch.nn.Module, width: int | None = None) -> Any:
            return projection(x).unflatten(2, (-1, width or self.head_dim))

        q, k, v = heads(self.q_proj), heads(self.k_proj), heads(self.v_proj, self.v_head_dim)
        cos, sin = (table.to(q.dtype) for table in turns)
        k_swa = v_swa = k_cmp = v_cmp = None
        if self.separate_kv:
            k_cmp, v_cmp = heads(self.k_cmp_proj), heads(self.v_cmp_proj, self.v_head_dim)
        if self.separate_kv and self.window_size > 0:
            k_swa = self._placed(heads(self.k_swa_proj), "k_norm", cos, sin)
            v_swa = heads(self.v_swa_proj, self.v_head_dim)
        kept: Any = (None, None)
        if self.learned_compressor:
            k_cmp = k if k_cmp is None else k_cmp
            kept = [table.expand(x.shape[0], -1, -1, -1) for table in (cos, sin)]
        elif k_cmp is not None:
            k_cmp = self._placed(k_cmp, "k_norm", cos, sin)
        keys = Keys(self._placed(k, "k_norm", cos, sin), v, k_swa, v_swa, k_cmp, v_cmp, *kept)
        gates = self.g_proj(x).sigmoid().unflatten(2, (-1, 3))
        return self._placed(q, "q_norm", cos, sin), keys, gates

    def _compress(self, keys: Keys, cu_k: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The entries. A learned key is rotated as its last token is."""
        k = keys.k if keys.k_cmp is None else keys.k_cmp
        v = keys.v if keys.v_cmp is None else keys.v_cmp
        size, stride = self.compression or (self.block_size, None)
        if not self.learned_compressor:
            k, v = (pool(y, block_size=size, cu_seqlens=cu_k, stride=stride) for y in (k, v))
            return k, v
        tokens = entry_tokens(k, size, stride or size, cu_k)
        cos, sin = take(keys.cos, tokens[:, -1]), take(keys.sin, tokens[:, -1])
        k, v = self.k_compressor(take(k, tokens)), self.v_compressor(take(v, tokens))
        return self._placed(k, "k_norm", cos, sin), v

    def _attend(
        self, q: Tensor, keys: Keys, gates: Tensor, mask: Tensor | None, cu_seqlens: Any
    ) -> Any:
        """`mask` is that of the keys, whose last columns are the queries'."""
        if mask is not None:
            tokens = queries = _Packing(mask)
            if q.shape[1] < mask.shape[1]:
                queries = _Packing(mask[:, mask.shape[1] - q.shape[1] :])
            parts: Any = [None if y is None else tokens.pack(y) for y in keys]
            packed = queries.pack(q), Keys(*parts), queries.pack(gates)
            return queries.unpack(self._attend(*packed, None, (queries.offsets, tokens.offsets)))
        return parallel_nsa(
            q, keys.k, keys.v, *gates.unbind(3), block_counts=self.block_counts,
            block_size=self.block_size, window_size=self.window_size, cu_seqlens=cu_seqlens,
            pooled=None if keys.k_cmp is None else self._compress(keys, offset_pair(cu_seqlens)[1]),
            compression=self.compression,
            window_kv=None if keys.k_swa is None else (keys.k_swa, keys.v_swa),
        )  # fmt: skip

    @uncompiled
    def _attend_over_ranks(
        self, q: Tensor, keys: Keys, gates: Tensor, mask: Any, cu_seqlens: Any, group: ProcessGroup
    ) -> Tensor:
        def compute(piece: Piece, queries: Tensors, keys: Tensors) -> tuple[Tensor]:
            seen = None if mask is None else mask[:, : piece.keys.stop]
            offsets = piece.offsets(cu_seqlens, cu_seqlens)
            return (self._attend(queries[0], Keys(*keys), queries[1], seen, offsets),)

        return over_ranks(compute, (q, gates), keys, group, balance=True)[0]

    def _attend_to_cache(self, q: Tensor, gates: Tensor, mask: Tensor | None, cache: Any) -> Any:
        packing = None
        if cache._ragged:
            packing = _Joining(q) if mask is None else _Packing(mask)
            q, gates = packing.pack(q), packing.pack(gates)
        keys, pooled, blocks = cache._contents(packing and packing.offsets, self.block_size)
        split: Any = gates.unbind(3)
        o = sum_branches(
            q, keys.k, keys.v, split, pooled, blocks, self.block_counts, self.window_size,
            self.head_dim**-0.5, window_kv=(keys.k_swa, keys.v_swa),
        )  # fmt: skip
        return packing.unpack(o) if packing else o
