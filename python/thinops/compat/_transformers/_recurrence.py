"""Layers that carry information along a row by other means than our attention."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor

from thinops.compat._transformers._documents import refuse_any

_ATTENTION = ("full_attention", "sliding_attention", "chunked_attention", "attention")
_TOKENWISE = ("mlp", "moe")


# For the families whose layers can start afresh: what the call must pass, and the functions that
# must be a library's kernels and not transformers' fallbacks, which read none of it.
_CONVOLUTION = ("seq_idx",), ("causal_conv1d_fn",)
_DELTA_RULE = ("seq_idx", "cu_seq_lens_q"), ("causal_conv1d_fn", "torch_chunk_gated_delta_rule")
_MAMBA2 = ("seq_idx",), ("causal_conv1d_fn", "mamba2_chunk_scan")
_RESETS = {
    **dict.fromkeys(("lfm2", "lfm2_moe"), _CONVOLUTION),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_next"), _DELTA_RULE),
    **dict.fromkeys(("bamba", "falcon_h1", "granitemoehybrid", "nemotron_h"), _MAMBA2),
}


def _modeling(config_source: str) -> dict[str, Any]:
    """The mask interface is shown a config, and not its model."""
    source = sys.modules.get(config_source.replace(".configuration_", ".modeling_"))
    return vars(source) if source else {}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_stateful(config_source: str) -> bool:
    classes = [x for x in _modeling(config_source).values() if isinstance(x, type)]
    return any(getattr(x, "_is_stateful", False) for x in classes)


def _is_kernel(function: Any) -> bool:
    """transformers records its choice in a closure, which `kernels` wraps in another."""
    function = getattr(function, "forward", function)
    if not inspect.isroutine(function):
        return False
    held = inspect.getclosurevars(function).nonlocals
    return bool(held.get("is_new_implementation")) or _is_kernel(held.get("func"))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _lacks(config_source: str, given: tuple[str, ...]) -> str | None:
    family = config_source.rpartition(".configuration_")[2]
    if family not in _RESETS:
        return ""
    arguments, functions = _RESETS[family]
    kernels = " and ".join(name.removeprefix("torch_") for name in functions)
    found = _modeling(config_source)
    if set(arguments) <= set(given) and all(_is_kernel(found.get(name)) for name in functions):
        return None
    needed = " and ".join(arguments)
    return f" (to start afresh they need {needed}, and installed kernels for {kernels})"


def other_layers(config: Any) -> tuple[str, str] | None:
    """Their name for a message, and the module that defines the config."""
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    source = type(config).__module__
    if source.endswith("configuration_minimax_m3_vl"):  # its indexer is ours too
        return None
    if others := sorted({kind for kind in kinds if kind not in _ATTENTION + _TOKENWISE}):
        return f"layers of type {', '.join(others)}", source
    if source.endswith("configuration_blt"):
        return "patches of bytes", source
    return ("recurrent layers", source) if _is_stateful(source) else None


def check_reset(layers: tuple[str, str], starts: Tensor, packing: dict[str, Any]) -> None:
    name, source = layers
    if (hint := _lacks(source, tuple(packing))) is not None:
        refuse_any(starts, f"packed documents, which would see each other through {name}{hint}")
