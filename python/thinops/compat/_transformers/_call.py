"""What the patched model's forward knows about the call under way, for the parts further in."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

NAME = "thinops"  # in transformers' interfaces

# The arguments through which a caller says where documents start.
PACKING = ("position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")


@dataclass
class Call:
    packing: dict[str, Any] | None  # those that it gave; None if the forward may make its own
    cache_layers: Sequence[Any] = ()  # those that keep their blocks' means
    head: Any = None  # the output layer, if its logits are not wanted
    head_is_nested: bool = False  # whether FSDP may have put it in an enclosing module's group
    described: bool = False  # whether the model asked for a causal mask
    packed: bool = False  # whether a row turned out to hold several documents


def packing_in(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: arguments[name] for name in PACKING if arguments.get(name) is not None}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.call: Call | None = None


thread = _Thread()
