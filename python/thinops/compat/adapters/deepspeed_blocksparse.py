"""DeepSpeed's sparsity configs.

They give DeepSpeed's layouts block for block, so that trained models keep theirs: random blocks
come from Python's `random`, and some unidirectional layouts have blocks above the diagonal.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from thinops.blocksparse import Layout, layouts
from thinops.blocksparse._patterns import summary_spans


@dataclass(eq=False)
class SparsityConfig:
    num_heads: int
    block: int = 16
    different_layout_per_head: bool = False

    def __post_init__(self) -> None:
        self.num_layout_heads = self.num_heads if self.different_layout_per_head else 1

    def setup_layout(self, seq_len: int) -> Tensor:
        if seq_len % self.block:
            raise ValueError(f"seq_len must be a multiple of block ({self.block}), got {seq_len}")
        side = seq_len // self.block
        return torch.zeros(self.num_heads, side, side, dtype=torch.int64)

    def check_and_propagate_first_head_layout(self, layout: Tensor) -> Tensor:
        if not self.different_layout_per_head:
            layout[1:] = layout[:1]
        return layout

    def _start(self, seq_len: int, make: Callable[..., Layout], **options: Any) -> Tensor:
        """The pattern depends on the count of blocks alone, so any block size will do."""
        layout = self.setup_layout(seq_len)
        return layout.copy_(make(16 * layout.shape[1], 16, heads=self.num_heads, **options).pattern)

    def _add_random(self, layout: Tensor, count: int, causal: bool) -> Tensor:
        side = layout.shape[1]
        if count > side:
            raise ValueError(f"num_random_blocks must be at most {side}, got {count}")
        for head in range(self.num_layout_heads if count else 0):
            for row in range(side):
                limit = row + 1 if causal else side
                layout[head, row, random.sample(range(limit), min(count, limit))] = 1
        return self.check_and_propagate_first_head_layout(layout)


class DenseSparsityConfig(SparsityConfig):
    def make_layout(self, seq_len: int) -> Tensor:
        return self.setup_layout(seq_len).fill_(1)


@dataclass(eq=False)
class FixedSparsityConfig(SparsityConfig):
    num_local_blocks: int = 4
    num_global_blocks: int = 1
    attention: str = "bidirectional"
    horizontal_global_attention: bool = False
    num_different_global_patterns: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        _is_causal(self.attention, self.horizontal_global_attention)
        if self.num_global_blocks < 1 or self.num_local_blocks % self.num_global_blocks:
            raise ValueError(
                f"num_global_blocks must divide num_local_blocks ({self.num_local_blocks}), got "
                f"{self.num_global_blocks}"
            )
        most = self.num_local_blocks // self.num_global_blocks
        if self.num_different_global_patterns > (most if self.different_layout_per_head else 1):
            raise ValueError(
                f"num_different_global_patterns must be 1, or at most {most} with "
                f"different_layout_per_head, got {self.num_different_global_patterns}"
            )

    def make_layout(self, seq_len: int) -> Tensor:
        window, summary = self.num_local_blocks, self.num_global_blocks
        patterns = self.num_different_global_patterns
        layout = self._start(
            seq_len,
            layouts.fixed,
            window=window,
            summary=summary,
            patterns=patterns,
            global_rows=self.horizontal_global_attention,
            causal=_is_causal(self.attention),
        )
        for shift in range(patterns):
            _join(layout[shift::patterns], summary_spans(layout.shape[1], window, summary, shift))
        return layout


@dataclass(eq=False)
class VariableSparsityConfig(SparsityConfig):
    num_random_blocks: int = 0
    local_window_blocks: Sequence[int] = (4,)
    global_block_indices: Sequence[int] = (0,)
    global_block_end_indices: Sequence[int] | None = None
    attention: str = "bidirectional"
    horizontal_global_attention: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _is_causal(self.attention, self.horizontal_global_attention)
        _spans(self.global_block_indices, self.global_block_end_indices)

    def make_layout(self, seq_len: int) -> Tensor:
        spans = _spans(self.global_block_indices, self.global_block_end_indices)
        layout = self._start(
            seq_len,
            layouts.variable,
            windows=self.local_window_blocks,
            global_blocks=[index for span in spans for index in span],
            global_rows=self.horizontal_global_attention,
            causal=_is_causal(self.attention),
        )
        _join(layout, spans)
        return self._add_random(layout, self.num_random_blocks, causal=False)


@dataclass(eq=False)
class BigBirdSparsityConfig(SparsityConfig):
    num_random_blocks: int = 1
    num_sliding_window_blocks: int = 3
    num_global_blocks: int = 1
    attention: str = "bidirectional"

    def __post_init__(self) -> None:
        super().__post_init__()
        _is_causal(self.attention)

    def make_layout(self, seq_len: int) -> Tensor:
        causal = _is_causal(self.attention)
        layout = self._start(
            seq_len,
            layouts.longformer,
            radius=self.num_sliding_window_blocks // 2,
            global_blocks=range(self.num_global_blocks),
            causal=causal,
        )
        return self._add_random(layout, self.num_random_blocks, causal)


@dataclass(eq=False)
class BSLongformerSparsityConfig(SparsityConfig):
    num_sliding_window_blocks: int = 3
    global_block_indices: Sequence[int] = (0,)
    global_block_end_indices: Sequence[int] | None = None
    attention: str = "bidirectional"

    def __post_init__(self) -> None:
        super().__post_init__()
        _is_causal(self.attention)
        _spans(self.global_block_indices, self.global_block_end_indices)

    def make_layout(self, seq_len: int) -> Tensor:
        spans = _spans(self.global_block_indices, self.global_block_end_indices)
        return self._start(
            seq_len,
            layouts.longformer,
            radius=self.num_sliding_window_blocks // 2,
            global_blocks=[index for span in spans for index in span],
            causal=_is_causal(self.attention),
        )


class LocalSlidingWindowSparsityConfig(SparsityConfig):
    def __init__(
        self,
        num_heads: int,
        block: int = 16,
        num_sliding_window_blocks: int = 3,
        attention: str = "unidirectional",
    ) -> None:
        super().__init__(num_heads, block)
        _is_causal(attention)
        self.num_sliding_window_blocks = num_sliding_window_blocks
        self.attention = attention

    def make_layout(self, seq_len: int) -> Tensor:
        radius, causal = self.num_sliding_window_blocks // 2, _is_causal(self.attention)
        return self._start(seq_len, layouts.sliding_window, radius=radius, causal=causal)


def _is_causal(attention: str, global_rows: bool = False) -> bool:
    if attention not in ("unidirectional", "bidirectional"):
        raise NotImplementedError(
            f"attention must be 'unidirectional' or 'bidirectional', got {attention!r}"
        )
    if global_rows and attention == "unidirectional":
        raise ValueError("horizontal_global_attention needs attention='bidirectional'")
    return attention == "unidirectional"


def _spans(starts: Sequence[int], ends: Sequence[int] | None) -> list[range]:
    ends = [start + 1 for start in starts] if ends is None else ends
    spans = list(map(range, starts, ends))
    if len(starts) != len(ends) or not all(spans):
        raise ValueError(
            f"global_block_end_indices must hold a larger index for each of {list(starts)}, got "
            f"{list(ends)}"
        )
    return spans


def _join(layout: Tensor, spans: Sequence[range]) -> None:
    """The blocks of one global span see each other, even in a unidirectional layout."""
    for span in spans:
        layout[:, span.start : span.stop, span.start : span.stop] = 1


_CLASSES: list[type] = [SparsityConfig, *SparsityConfig.__subclasses__()]
_CONFIGS: dict[str, object] = {config.__name__: config for config in _CLASSES}
SERVES = {
    "deepspeed.ops.sparse_attention": _CONFIGS,
    "deepspeed.ops.sparse_attention.sparsity_config": _CONFIGS,
}
