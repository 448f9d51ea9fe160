"""Cache layers that let a sparse step read the blocks' means and the chosen blocks, and no more.

They hold what transformers' own would, so any model can go on from them. Pickled caches name them.
"""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicLayer, StaticLayer

from thinops.compat._transformers._tokens import Tokens
from thinops.nsa import pool

_SPARE_COLUMNS = 256  # and an eighth of those in use


def _is_writable(x: Tensor) -> bool:
    return (
        torch.compiler.is_compiling() or torch.is_inference_mode_enabled() or not x.is_inference()
    )


class WithMeans:
    """A block's mean is written by the step that completes it, so cropping needs no care."""

    keys: Any
    means: Any  # [B, blocks, H, K]; of use for the complete blocks alone

    def __init__(self, layer: Any) -> None:
        for name, value in vars(layer).items():
            setattr(self, name, value)
        self.means, self.block_size = None, 0
        self.unread = False  # whether the newest keys are missing from the means

    def _note_update(self) -> None:
        if self.unread:  # a dense layer made the last step
            self.means = None
        self.unread = True

    def _reorder_means(self, rows: Tensor) -> None:
        if self.means is not None:
            self.means = self.means.index_select(0, rows.to(self.means.device))

    def updated_means(self, k: Tensor, tokens: Tokens, size: int) -> Any:
        """k is this layer's keys, as [B, columns, H, K]."""
        known = self.means is not None and self.block_size == size and _is_writable(self.means)
        blocks = k.shape[1] // size + 1
        if not known:
            self.means, self.block_size = k.new_zeros((len(k), blocks, *k.shape[2:])), size
            if isinstance(self, StaticLayer) and not torch.compiler.is_compiling():
                torch._dynamo.mark_static_address(self.means)
        elif blocks > self.means.shape[1]:
            self.means = F.pad(self.means, (0, 0, 0, 0, 0, blocks))
        new = tokens.rows if known else tokens.columns
        if tokens.counts is None:
            first, last = (tokens.end - new) // size, tokens.end // size
            if first < last:
                self.means[:, first:last] = pool(k[:, first * size : last * size], block_size=size)
        else:
            count = (new + size - 1) // size  # the most blocks that so many tokens complete
            first = (tokens.counts[:, -1:] // size - count).clamp(min=0)
            steps = torch.arange(count * size, device=k.device)
            changed = pool(tokens.take(k, (first * size + steps)[:, None]), block_size=size)
            rows = torch.arange(len(k), device=k.device)[:, None]
            self.means[rows, first + steps[:count]] = changed
        self.unread = False
        return self.means


class SparseStaticLayer(WithMeans, StaticLayer):  # type: ignore[misc]
    def update(self, *args: Any, **kwargs: Any) -> Any:
        self._note_update()
        return super().update(*args, **kwargs)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        super().reorder_cache(beam_idx)
        self._reorder_means(beam_idx)


class SparseDynamicLayer(WithMeans, DynamicLayer):  # type: ignore[misc]
    """Grows in place, where `DynamicLayer` copies itself at each step."""

    values: Any

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self.room: Any = None  # the keys and values with their spare columns, if they have any
        self.last: Any = None  # the keys and values as this class left them

    def _forget_if_replaced(self) -> None:
        if self.last is None or self.last[0] is not self.keys or self.last[1] is not self.values:
            self.room = self.means = self.last = None

    def _show(self, columns: int) -> None:
        self.keys, self.values = self.last = tuple(x[:, :, :columns] for x in self.room)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._forget_if_replaced()
        self._note_update()
        used = self.get_seq_length()
        in_place = used > 0 and not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        if not in_place or not (_fits(key_states, self.keys) and _fits(value_states, self.values)):
            self.room, self.last = None, super().update(key_states, value_states, *args, **kwargs)
            return self.last
        end = used + key_states.shape[2]
        if self.room is None or end > self.room[0].shape[2] or not _is_writable(self.room[0]):
            added = end + end // 8 + _SPARE_COLUMNS - used
            self.room = [F.pad(x, (0, 0, 0, added)) for x in (self.keys, self.values)]
        self.room[0][:, :, used:end], self.room[1][:, :, used:end] = key_states, value_states
        self._show(end)
        return self.last

    def crop(self, *args: Any, **kwargs: Any) -> None:
        self._forget_if_replaced()
        super().crop(*args, **kwargs)
        self.last = self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._forget_if_replaced()
        self._reorder_means(beam_idx)
        if self.room is None:
            super().reorder_cache(beam_idx)
            self.last = self.keys, self.values
        else:
            self.room = [x.index_select(0, beam_idx.to(x.device)) for x in self.room]
            self._show(self.keys.shape[2])

    def reset(self) -> None:
        super().reset()
        self.room = self.means = self.last = None


def _fits(new: Tensor, held: Tensor) -> bool:
    """Assignment would broadcast or round what concatenation refuses or widens."""
    return new.dtype == held.dtype and new.shape[:2] == held.shape[:2]


def with_means(cache: Any, indices: Collection[int]) -> list[WithMeans]:
    """Puts ours in place of these layers, if they are plain ones, and lists those that it has."""
    cache = getattr(cache, "self_attention_cache", cache)
    if getattr(cache, "offloading", False):
        return []
    layers = getattr(cache, "layers", [])
    for i in indices:
        if i < len(layers) and type(layers[i]) is StaticLayer:
            layers[i] = SparseStaticLayer(layers[i])
        elif i < len(layers) and type(layers[i]) is DynamicLayer:
            layers[i] = SparseDynamicLayer(layers[i])
    return [layer for layer in layers if isinstance(layer, WithMeans)]
