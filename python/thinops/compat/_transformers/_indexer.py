"""MiniMax-M3's layers on `indexed_attention`.

Their indexer would score every pair of tokens to choose blocks. Under our attention it only
projects, and hands its queries and keys on in the place of its choice.
"""

import functools
import inspect
import sys
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from thinops.compat._transformers import _sparse
from thinops.compat._transformers._call import NAME
from thinops.compat._transformers._errors import refuse_sparse
from thinops.compat._transformers._hooks import AfterImport
from thinops.compat._transformers._masks import Mask, can_wait
from thinops.compat._transformers._paged import is_paged
from thinops.compat._transformers._tokens import Tokens
from thinops.nsa._index_topk import index_topk
from thinops.nsa._indexed import indexed_attention

_SOURCE = "transformers.models.minimax_m3_vl.modeling_minimax_m3_vl"
_BLOCK_SIZES = (16, 32, 64, 128)


class Index(NamedTuple):
    q: Tensor  # [B, TQ, H, DI]
    k: Tensor  # [B, TK, 1, DI]
    mask: Mask | None  # if the layer gives its attention none


def _check(indexer: Any) -> None:
    if indexer.local_blocks != 1:
        refuse_sparse("an index_local_blocks other than 1")
    if indexer.block_size not in _BLOCK_SIZES:
        refuse_sparse("an index_block_size other than 16, 32, 64 or 128")
    if indexer.num_heads != indexer.config.num_key_value_heads:
        refuse_sparse("an index_n_heads other than num_key_value_heads")


@torch.no_grad()  # the choice has no gradient
def _project(indexer: Any, x: Tensor, tables: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    _check(indexer)
    size = indexer.head_dim
    q = indexer.q_norm(indexer.q_proj(x).unflatten(2, (-1, size)))
    k = indexer.k_norm(indexer.k_proj(x).unflatten(2, (-1, size)))
    cos, sin = (table[..., :size] for table in tables)
    return sys.modules[_SOURCE].apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim=2)  # type: ignore[no-any-return]


def _described(counts: Tensor, x: Tensor) -> Mask:
    """`counts` is [B, TK + 1]: the tokens before each column, with a static cache's unused columns
    moved to the front as negative numbers.
    """
    waits = can_wait(counts.device)
    if waits and hasattr(counts, "_thinops_mask"):  # so that one layer waits for the device
        return counts._thinops_mask  # type: ignore[no-any-return]
    rows, columns = x.shape[1], counts.shape[1] - 1
    mask = Mask((len(x), 1, rows, columns), x.dtype, counts.device)
    mask.keys = counts.diff() > 0
    if rows < columns:
        places = torch.arange(columns, device=counts.device) - counts[0, 0]
        mask.keys, mask.end = mask.keys[:, places.clamp(max=columns - 1)], columns + counts[0, 0]
    if waits:
        mask.keys = None if mask.keys.all() else mask.keys
        counts._thinops_mask = mask  # type: ignore[attr-defined]
    return mask


def _given_positions(
    indexer: Any, x: Tensor, tables: Any, cache: Any, position_ids: Tensor
) -> Index:
    q, k = _project(indexer, x, tables)
    if cache is not None:
        k = cache.layers[indexer.layer_idx].update_index(k.transpose(1, 2)).transpose(1, 2)
    return Index(q, k, None)


def _given_counts(
    indexer: Any, x: Tensor, tables: Any, counts: Any, cache: Any, **extras: Any
) -> tuple[Index, None]:
    if is_paged(extras):
        refuse_sparse("an indexer over a paged cache")
    q, k = _project(indexer, x, tables)
    if cache is not None:
        slots = torch.arange(counts.shape[1], device=counts.device) + counts[:, :1]
        k = cache.update_compressed_states(k[:, :, 0], indexer.layer_idx, slots, x.shape[1])
        k = k[:, :, None]
    return Index(q, k, _described(counts, x)), None


# By the parameters of the indexer's forward, after its input and rotary tables.
_FORWARDS: dict[tuple[str, ...], Any] = {
    ("past_key_values", "position_ids"): _given_positions,
    ("attention_mask", "cache", "kwargs"): _given_counts,
}


def _wrap(source: Any) -> None:
    original = source.MiniMaxM3VLIndexer.forward
    ours = _FORWARDS.get(tuple(inspect.signature(original).parameters)[3:])
    if ours is None:  # our attention then refuses the indexer's own choice
        return

    @functools.wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = ours if self.config._attn_implementation == NAME else original
        return chosen(self, *args, **kwargs)

    source.MiniMaxM3VLIndexer.forward = forward


def rebind(model: nn.Module) -> None:
    """The hooks of a `device_map` hold the forward that the class had when they were added."""
    for module in model.modules():
        if type(module).__name__ == "MiniMaxM3VLIndexer" and "_old_forward" in vars(module):
            vars(module)["_old_forward"] = MethodType(type(module).forward, module)


def attend(
    indexer: Any, index: Index, mask: Mask, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
) -> Tensor:
    _sparse.check(q, v, options)
    tokens, scale = Tokens(mask), options["scale"]
    blocks = {"block_counts": indexer.topk_blocks, "block_size": indexer.block_size}

    def choose(q_index: Tensor, k_index: Tensor, offsets: Any) -> Any:
        return [index_topk(q_index, k_index, scale=1.0, cu_seqlens=offsets, **blocks)]

    def whole(q: Tensor, q_index: Tensor, k: Tensor, v: Tensor, k_index: Any, offsets: Any) -> Any:
        return indexed_attention(
            q, k, v, q_index, k_index, scale=scale, index_scale=1.0, cu_seqlens=offsets,
            loss=False, **blocks,
        )  # fmt: skip

    if tokens.is_ragged_step:
        (indices,) = tokens.apply(choose, [index.q], [index.k])
        return tokens.attend_step(q, k, v, indices, indexer.block_size, scale)[0].contiguous()
    return tokens.apply(whole, [q, index.q], [k, v, index.k])[0].contiguous()  # type: ignore[no-any-return]


AfterImport(_SOURCE, _wrap).attach()
