"""Layers that carry information along a row by other means than our attention."""

import sys
from typing import Any

import torch

_ATTENTION = ("full_attention", "sliding_attention", "chunked_attention", "attention")
_TOKENWISE = ("mlp", "moe")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_stateful(config_source: str) -> bool:
    """The mask interface is shown a config, and not its model."""
    source = sys.modules.get(config_source.replace(".configuration_", ".modeling_"))
    classes = [x for x in vars(source).values() if isinstance(x, type)] if source else []
    return any(getattr(x, "_is_stateful", False) for x in classes)


def leaking_layers(config: Any) -> str | None:
    """Names the layers that would not start afresh with each document."""
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    if others := sorted({kind for kind in kinds if kind not in _ATTENTION + _TOKENWISE}):
        return f"layers of type {', '.join(others)}"
    return "recurrent layers" if _is_stateful(type(config).__module__) else None
