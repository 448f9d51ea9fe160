"""Continuous batching, as in `generate_batch`: the requests lie end to end, over a paged cache."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching import ContinuousBatchingManager, initialization

from thinops.compat._transformers._call import NAME
from thinops.compat._transformers._errors import refuse
from thinops.compat.adapters.flash_attn_cache import Cache, store

_PAGE_MULTIPLE = 16


def is_paged(arguments: dict[str, Any]) -> bool:
    return "write_index" in arguments


def _pages(module: Any, extras: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """The layer's keys and values, as [N, page, H, D], and its table, by transformers' version."""
    if "k_cache" in extras:
        return extras["k_cache"], extras["v_cache"], extras["block_table"]
    cache = extras["cache"]
    if hasattr(cache, "get_cache_for_block_table"):
        group, k, v = cache.get_cache_for_block_table(module.layer_idx)
    else:
        group, layer = cache.layer_index_to_group_indices[module.layer_idx]
        k, v = cache.key_cache[layer], cache.value_cache[layer]
        k, v = (x.unflatten(0, (-1, cache.block_size)) for x in (k, v))
    return k, v, extras["block_table"][group]


def _gathered(k: Tensor, v: Tensor, table: Tensor, cu_k: Tensor) -> tuple[Tensor, Tensor]:
    """The requests' keys and values end to end, with rubbish past the last offset."""
    page = k.shape[1]
    rows = torch.arange(table.numel() * page, device=k.device)
    request = (torch.searchsorted(cu_k, rows, right=True) - 1).clamp(max=len(table) - 1)
    position = (rows - cu_k[request]).clamp(max=table.shape[1] * page - 1)
    place = table[request, position // page], position % page
    return k[place][None], v[place][None]


def read_pages(
    module: Any, k: Tensor, v: Tensor, extras: dict[str, Any], gather: bool
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Stores the new keys and values. Gives all of them, and attention's options for them.

    They lie end to end with `gather`, and otherwise may be left in their pages.
    """
    if "chunked_attention" in (getattr(module.config, "layer_types", None) or ()):
        refuse("chunked attention over a paged cache")
    size = extras.get("sliding_window") or getattr(module, "sliding_window", None)
    cu_q, cu_k = extras["cu_seq_lens_q"], extras["cu_seq_lens_k"]
    if isinstance(cu_k, dict):
        cu_k = cu_k["sliding_attention" if size else "full_attention"]
    window = (size - 1, 0) if size else None
    options: dict[str, Any] = {"causal": True, "window": window, "cu_seqlens": (cu_q, cu_k)}
    if extras.get("block_table") is not None:  # one token for each request, and then padding
        k_pages, v_pages, table = _pages(module, extras)
        lengths, requests = cu_k.diff(), torch.arange(k.shape[1], device=k.device)
        cache = Cache(k_pages, v_pages, None, None, None, table)
        store(cache, k[0], v[0], requests, lengths[: len(requests)] - 1)
        if gather or k_pages.shape[1] % _PAGE_MULTIPLE:
            return *_gathered(k_pages, v_pages, table, cu_k), options
        options |= {"cu_seqlens": cu_q, "key_lengths": lengths, "page_table": table}
        return k_pages, v_pages, options
    if "cache" in extras:  # older layers leave the cache to their attention function
        places = extras["read_index"], extras["write_index"]
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        k, v = (x[None] for x in extras["cache"].update(k, v, module.layer_idx, *places))
    return k, v, options


def _skip_for_ours(owner: Any, name: str, config_in: Any) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> None:
        if config_in(*args)._attn_implementation != NAME:
            original(*args, **kwargs)

    setattr(owner, name, wrapper)


# transformers has fixed lists of the implementations that a model may keep, and that get a table.
_skip_for_ours(
    ContinuousBatchingManager, "switch_to_cb_friendly_attn", lambda _, model, *rest: model.config
)
for _name in ("ensure_block_table_is_available", "ensure_decode_fast_path_is_available"):
    if hasattr(initialization, _name):
        _skip_for_ours(initialization, _name, lambda config, *rest: config)
