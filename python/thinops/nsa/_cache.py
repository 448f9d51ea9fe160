"""The keys and values that decoding keeps."""

from typing import Any

import torch
from torch import Tensor

from thinops._checks import check_not_capturing, check_tensor
from thinops.nsa._compress import Blocks
from thinops.nsa._pool import pool


class Cache:
    """One layer's keys and values, and their pooled blocks. Starts empty, and grows as needed.

    Padding is not stored: each sequence's tokens lie side by side at the start of its row.
    """

    def __init__(self) -> None:
        self._tokens: Any = None  # [B, capacity, 2H, D]: the keys' heads, then the values'
        self._pooled: Any = None  # [B, capacity / block, 2H, D]
        self._lengths: Any = None  # [B]
        self._columns = 0  # given so far, padding included
        self._padded = False

    def __len__(self) -> int:
        """The number of columns given so far, padding included."""
        return self._columns

    def __bool__(self) -> bool:
        """True even while it is empty, so that `if cache:` does not skip the first call."""
        return True

    def reorder(self, rows: Tensor) -> None:
        """Keeps the sequences that `rows` lists, in that order, as beam search needs."""
        check_tensor("rows", rows, "B")
        if self._tokens is not None:
            check_not_capturing("reordering a cache", self._tokens)
            self._tokens, self._pooled = self._tokens[rows], self._pooled[rows]
            self._lengths = self._lengths[rows]

    def _check_step(self, x: Tensor) -> None:
        if self._tokens is None:
            return
        check_not_capturing("a step that continues a cache", x)
        if len(self._tokens) != len(x):
            raise ValueError(f"the cache holds {len(self._tokens)} sequences, got {len(x)}")

    def _positions(self, new: Tensor) -> Any:
        """`new` counts from 0 along each row."""
        return new if self._lengths is None else new + self._lengths[:, None]

    def _reserve(self, new: Tensor, block: int) -> None:
        """Leaves room for whole blocks, and for a last column that takes the padding."""
        batch, columns, *heads = new.shape
        if self._tokens is None:
            self._tokens = self._pooled = new.new_zeros((batch, 0, *heads))
            self._lengths = new.new_zeros(batch, dtype=torch.int64)
        eager = not torch.compiler.is_compiling()
        if eager and self._tokens.is_inference() and not torch.is_inference_mode_enabled():
            self._tokens, self._pooled = self._tokens.clone(), self._pooled.clone()
        held = self._pooled.shape[1]
        if self._tokens.shape[1:] != (held * block, *heads) or self._tokens.dtype != new.dtype:
            raise ValueError("the cache was filled with other heads, block_size or dtype")
        needed = (self._columns + columns) // block + 2
        if needed > held:
            added = needed + needed // 4 - held
            self._tokens = torch.nn.functional.pad(self._tokens, (0, 0, 0, 0, 0, added * block))
            self._pooled = torch.nn.functional.pad(self._pooled, (0, 0, 0, 0, 0, added))

    def _append(
        self, k: Tensor, v: Tensor, positions: Tensor, mask: Tensor | None, block: int
    ) -> None:
        new = torch.cat([k, v], 2)
        if new.requires_grad:
            raise NotImplementedError(
                "no gradient flows through a cache; use it under torch.no_grad()"
            )
        self._reserve(new, block)
        batch, columns = new.shape[:2]
        rows = torch.arange(batch, device=new.device)[:, None]
        self._tokens[rows, positions if mask is None else positions.masked_fill(~mask, -1)] = new

        reach = torch.arange((columns + block - 2) // block + 1, device=new.device)
        touched = self._lengths[:, None] // block + reach
        changed = self._tokens.unflatten(1, (-1, block))[rows, touched].flatten(1, 2)
        self._pooled[rows, touched] = pool(changed, block_size=block)
        self._lengths = self._lengths + (columns if mask is None else mask.sum(1))
        self._columns += columns
        self._padded = self._padded or mask is not None

    def _contents(self, cu_q: Tensor | None, block: int) -> tuple[Any, Any, Blocks]:
        """(k, v), their pooled forms, and how they line up with the queries.

        Rows of unequal length are served in place, as one packed row in which each sequence is
        followed by another that holds its spare room and has no queries.
        """
        if cu_q is None:
            blocks = Blocks(None, None, None, self._columns, block)
            return self._tokens[:, : self._columns].chunk(2, 2), self._pooled.chunk(2, 2), blocks
        batch, capacity = self._tokens.shape[:2]
        number = torch.arange(2 * batch + 1, device=cu_q.device)
        cu_k, following = number // 2 * capacity, (number + 1) // 2
        cu_k[1::2] += self._lengths
        cu_cmp = following * (capacity // block)
        tokens, pooled = (x.flatten(0, 1)[None].chunk(2, 2) for x in (self._tokens, self._pooled))
        return (
            tokens,
            pooled,
            Blocks(cu_q[following], cu_k, cu_cmp, batch * capacity, block),
        )
