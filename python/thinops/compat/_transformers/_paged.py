"""Continuous batching, as in `generate_batch`: the requests lie end to end, over a paged cache."""

import functools
from typing import Any

from torch import Tensor
from transformers.generation.continuous_batching import ContinuousBatchingManager

from thinops.compat._transformers._call import NAME
from thinops.compat._transformers._errors import refuse


def is_paged(arguments: dict[str, Any]) -> bool:
    return "write_index" in arguments


def read_pages(
    module: Any, k: Tensor, v: Tensor, extras: dict[str, Any]
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Each request's keys and values, end to end, and attention's options for them."""
    if "chunked_attention" in (getattr(module.config, "layer_types", None) or ()):
        refuse("chunked attention over a paged cache")
    size = extras.get("sliding_window") or getattr(module, "sliding_window", None)
    cu_q, cu_k = extras["cu_seq_lens_q"], extras["cu_seq_lens_k"]
    if isinstance(cu_k, dict):
        cu_k = cu_k["sliding_attention" if size else "full_attention"]
    if "cache" in extras:  # older layers leave the cache to their attention function
        places = extras["read_index"], extras["write_index"]
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        k, v = (x[None] for x in extras["cache"].update(k, v, module.layer_idx, *places))
    window = (size - 1, 0) if size else None
    return k, v, {"causal": True, "window": window, "cu_seqlens": (cu_q, cu_k)}


_switch = ContinuousBatchingManager.switch_to_cb_friendly_attn


@functools.wraps(_switch)
def _keep_ours(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """The manager has a fixed list of the implementations that it lets a model keep."""
    if model.config._attn_implementation != NAME:
        _switch(self, model, *args, **kwargs)


ContinuousBatchingManager.switch_to_cb_friendly_attn = _keep_ours
