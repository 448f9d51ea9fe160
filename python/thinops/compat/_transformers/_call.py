"""What the patched model's forward knows about the call under way, for the parts further in."""

import threading
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass
class Call:
    positions: Tensor | None = None  # the caller's position_ids
    offsets: tuple[Any, Any] = (None, None)  # its cu_seq_lens_q and cu_seq_lens_k
    head: Any = None  # the output layer, if its logits are not wanted
    head_is_nested: bool = False  # whether FSDP may have put it in an enclosing module's group
    packed: bool = False  # whether a row turned out to hold several documents


class _Thread(threading.local):
    def __init__(self) -> None:
        self.call: Call | None = None


thread = _Thread()
