"""Attention to the blocks that `nsa.topk` chooses from the means of a layer's own keys."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from thinops import nsa
from thinops.compat._transformers._call import thread
from thinops.compat._transformers._errors import refuse_sparse
from thinops.compat._transformers._layers import Sparsity
from thinops.compat._transformers._masks import Mask
from thinops.compat._transformers._tokens import Tokens

_WIDEST_HEAD = 256


def check(q: Tensor, v: Tensor, options: dict[str, Any]) -> None:
    if options["softcap"]:
        refuse_sparse("a soft cap on the attention's logits")
    if options["dropout_p"]:
        refuse_sparse("attention dropout")
    if max(q.shape[3], v.shape[3]) > _WIDEST_HEAD:
        refuse_sparse(f"heads wider than {_WIDEST_HEAD}")


def _select(
    sparsity: Sparsity,
    options: dict[str, Any],
    means: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Any,
) -> tuple[Tensor, Any]:
    """o, and its lse if the sinks need it."""
    counts, size = sparsity
    if means is None or cu_seqlens is not None:
        means = nsa.pool(k.detach(), block_size=size, cu_seqlens=cu_seqlens and cu_seqlens[1])
    shared = {"block_size": size, "scale": options["scale"], "cu_seqlens": cu_seqlens}
    indices = nsa.topk(q, means, k.shape[1], block_counts=counts, **shared)
    if options["sinks"] is None:
        return nsa.select(q, k, v, indices, **shared), None
    return nsa.select(q, k, v, indices, return_lse=True, **shared)  # type: ignore[no-any-return]


def _choose_for_step(
    sparsity: Sparsity, scale: float | None, q: Tensor, means: Tensor, lengths: Tensor
) -> Any:
    """The rows of `means` serve as one packed row: after each sequence comes another, without a
    query, that takes up its spare blocks.
    """
    counts, size = sparsity
    spare = (means.shape[1] - (lengths + size - 1) // size) * size
    cu_k = F.pad(torch.stack([lengths, spare], 1).flatten().cumsum(0), (1, 0))
    cu_q = torch.arange(1, 2 * len(q) + 2, device=q.device) // 2
    return nsa.topk(
        q.transpose(0, 1), means.flatten(0, 1)[None], block_counts=counts, block_size=size,
        scale=scale, cu_seqlens=(cu_q, cu_k),
    ).transpose(0, 1)  # fmt: skip


def _with_sinks(o: Tensor, lse: Any, sinks: Tensor | None) -> Tensor:
    return o if sinks is None else (o * (lse - sinks).sigmoid()[..., None]).to(o.dtype)


def attend_packed(
    sparsity: Sparsity, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Any, options: dict[str, Any]
) -> Tensor:
    return _with_sinks(*_select(sparsity, options, None, q, k, v, cu_seqlens), options["sinks"])


def _cache_layer(key: Tensor) -> Any:
    """Some models compute their keys from what they cache, and so have none."""
    for layer in () if thread.call is None else thread.call.cache_layers:
        if layer.keys is key:
            return layer
    return None


def attend(
    sparsity: Sparsity, mask: Mask, q: Tensor, key: Tensor, v: Tensor, options: dict[str, Any]
) -> Tensor | None:
    """`key` is heads-first, as the cache gave it. Returns None if every row has all its blocks."""
    counts, size = sparsity
    k, tokens, layer = key.transpose(1, 2), Tokens(mask), _cache_layer(key)
    means = None if layer is None else layer.updated_means(k, tokens, size)
    if tokens.columns <= counts * size:
        return None
    if means is not None and tokens.is_ragged_step:
        indices = _choose_for_step(sparsity, options["scale"], q, means, tokens.counts[:, -1])
        o, lse = tokens.attend_step(q, k, v, indices, size, options["scale"])
    else:
        o, lse = tokens.apply(functools.partial(_select, sparsity, options, means), [q], [k, v])
    return _with_sinks(o, lse, options["sinks"])
