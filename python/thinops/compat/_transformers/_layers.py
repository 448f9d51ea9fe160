"""Which of a model's layers the `sparse` argument makes sparse."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import nn

from thinops._checks import check_block, check_count

_KEYS = ("block_counts", "block_size", "layers")
_FORCED_BLOCKS = 3  # the first, a token's own and the one before
_FULL = ("full_attention", "attention", "hybrid")


class Sparsity(NamedTuple):
    """An attention module holds one as `_thinops_sparsity`, so pickled models name this class."""

    block_counts: int
    block_size: int


def _calls_the_interface(module: nn.Module) -> bool:
    forwards = [vars(kind).get("forward") for kind in type(module).__mro__]
    codes = [getattr(inspect.unwrap(f), "__code__", None) for f in forwards if f is not None]
    return any(code and "ALL_ATTENTION_FUNCTIONS" in code.co_names for code in codes)


def _is_full(config: Any, index: int) -> bool:
    kinds = getattr(config, "layer_types", None) or ()
    if index < len(kinds):
        return kinds[index] in _FULL
    window = getattr(config, "sliding_window", None)
    return not window or window >= getattr(config, "max_position_embeddings", window + 1)


def _full_attention(model: nn.Module, configs: list[Any]) -> dict[nn.Module, int]:
    """The causal self-attention modules that see all of the past, and their layers' numbers."""
    found = {}
    for module in model.modules():
        index, config = getattr(module, "layer_idx", None), getattr(module, "config", None)
        is_ours = any(config is x for x in configs) and _calls_the_interface(module)
        is_causal = getattr(module, "is_causal", True)
        if is_ours and is_causal and isinstance(index, int) and _is_full(config, index):
            found[module] = index
    return found


def choose(model: nn.Module, configs: list[Any], sparse: Any) -> dict[Any, Sparsity]:
    """Checks `sparse` and changes nothing. `configs` are those that get our attention."""
    if sparse is None:
        return {}
    if not isinstance(sparse, Mapping):
        raise TypeError(f"sparse must be a dict, got {type(sparse).__name__}")
    if "block_counts" not in sparse or not set(sparse) <= set(_KEYS):
        raise ValueError(
            f"sparse must have block_counts, and may have block_size and layers, got {list(sparse)}"
        )
    counts, size, layers = (
        sparse["block_counts"],
        sparse.get("block_size", 64),
        sparse.get("layers"),
    )
    check_count("block_counts", counts, least=_FORCED_BLOCKS)
    check_block("block_size", size)
    full = _full_attention(model, configs)
    if not full:
        raise ValueError(f"sparse needs causal full attention, and {type(model).__name__} has none")
    if layers is not None and not isinstance(layers, Iterable):
        raise TypeError(f"layers must list the layers' numbers, got {type(layers).__name__}")
    layers = list(full.values() if layers is None else layers)
    for index in layers:
        check_count("each of layers", index)
        if index not in full.values():
            raise ValueError(
                f"layers must be among those with full attention, {sorted(set(full.values()))}, "
                f"got {index}"
            )
    return {module: Sparsity(int(counts), int(size)) for module in full if full[module] in layers}


def mark(model: nn.Module, chosen: dict[Any, Sparsity]) -> None:
    """All the other layers become dense."""
    for module in model.modules():
        vars(module).pop("_thinops_sparsity", None)
    for module, sparsity in chosen.items():
        module._thinops_sparsity = sparsity
