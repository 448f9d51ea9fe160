"""The keys and values that decoding keeps."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from thinops._checks import check_count, check_not_capturing, check_tensor
from thinops.nsa._compress import Blocks, Compression

Shapes = tuple[tuple[int, ...] | None, ...]


class Keys(NamedTuple):
    """What later tokens need of a token. Each is [B, T, heads, width], or None if unused."""

    k: Tensor
    v: Tensor
    k_swa: Any = None
    v_swa: Any = None
    k_cmp: Any = None  # before compression
    v_cmp: Any = None
    cos: Any = None  # for the entry that the token ends
    sin: Any = None


def _joined(parts: Sequence[Tensor | None]) -> Tensor:
    return torch.cat([x.flatten(2) for x in parts if x is not None], 2)


def _split(joined: Tensor, shapes: Shapes) -> list[Any]:
    parts = iter(joined.split([shape[0] * shape[1] for shape in shapes if shape], 2))
    return [shape and torch.unflatten(next(parts), 2, shape) for shape in shapes]


class Cache:
    """One layer's keys and values, and their compressed entries.

    It starts empty and grows as needed. With a `capacity`, in columns, its first step allocates
    all of it, and later steps can be captured in a CUDA graph.

    Padding is not stored: each sequence's tokens lie side by side at the start of its row.
    """

    def __init__(self, *, capacity: int | None = None) -> None:
        if capacity is not None:
            check_count("capacity", capacity, least=1)
        self._capacity = capacity
        self._tokens: Any = None  # [B, room, features]: the Keys, joined
        self._pooled: Any = None  # [B, room / stride, features]: the entries' keys and values
        self._lengths: Any = None  # [B]
        self._shapes: Shapes = ()  # of a token's Keys
        self._compression: Compression | None = None
        self._columns = 0  # given so far, padding included; a graph's replays go uncounted
        self._all_columns: Any = None  # with a capacity: on the device, so replays count
        self._padded = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also opens the stored form that has k and v alone, as [B, rows, 2H, D]."""
        vars(self).update(vars(Cache()) | state)
        if self._tokens is not None and self._tokens.ndim == 4:
            heads, width = self._tokens.shape[2:]
            self._shapes = ((heads // 2, width),) * 2 + (None,) * len(Keys._field_defaults)
            self._tokens, self._pooled = self._tokens.flatten(2), self._pooled.flatten(2)

    def __len__(self) -> int:
        """The columns given so far, padding included. With a capacity, it waits for the device."""
        return self._columns if self._all_columns is None else int(self._all_columns)

    def __bool__(self) -> bool:
        """True even while it is empty, so that `if cache:` does not skip the first call."""
        return True

    def reorder(self, rows: Tensor) -> None:
        """Keeps the sequences that `rows` lists, in that order, as beam search needs."""
        check_tensor("rows", rows, "B")
        if self._tokens is None:
            return
        held = self._tokens, self._pooled, self._lengths
        if self._capacity is None:
            check_not_capturing("reordering a cache", self._tokens)
            self._tokens, self._pooled, self._lengths = (x[rows] for x in held)
            return
        if len(rows) != len(self._tokens) or rows.dtype == torch.bool:
            raise ValueError(
                f"a cache with a capacity keeps its size: rows must be {len(self._tokens)} "
                f"indices, got {len(rows)} of {rows.dtype}"
            )
        for x in held:
            x.copy_(x[rows])

    def reset(self) -> None:
        """Empties it. With a capacity it keeps its memory, so captured graphs go on working."""
        self._columns, self._padded = 0, False
        if self._all_columns is None:
            self._tokens = self._pooled = self._lengths = None
            return
        for x in (self._tokens, self._pooled, self._lengths, self._all_columns):
            x.zero_()

    @property
    def _ragged(self) -> bool:
        """Whether only the device knows the sequences' lengths."""
        return self._padded or self._capacity is not None

    def _check_step(self, x: Tensor) -> None:
        if self._tokens is not None and len(self._tokens) != len(x):
            raise ValueError(f"the cache holds {len(self._tokens)} sequences, got {len(x)}")
        if self._capacity is None:
            if self._tokens is not None:
                check_not_capturing("a step that continues a cache without a capacity", x)
        elif self._tokens is None:
            check_not_capturing("the first step of a cache with a capacity", x)
        if self._capacity is None or _is_recorded(x):
            return
        room = self._capacity - x.shape[1]
        if self._columns > room and len(self) > room:
            raise ValueError(
                f"the cache holds {len(self)} columns and has a capacity of {self._capacity}, "
                f"so {x.shape[1]} more do not fit"
            )

    def _positions(self, new: Tensor) -> Any:
        """`new` counts from 0 along each row."""
        return new if self._lengths is None else new + self._lengths[:, None]

    def _reserve(self, keys: Keys, new: Tensor, block: int, compression: Any) -> None:
        """Leaves room for unfinished entries, and for a last column that takes the padding."""
        batch, columns, features = new.shape
        size, stride = compression or (block, block)
        shapes = tuple(None if x is None else tuple(x.shape[2:]) for x in keys)
        room = ((self._capacity or self._columns + columns) + size) // block * block + block
        if self._tokens is None:
            self._shapes, self._compression = shapes, compression
            widths = features, keys.k.shape[2] * (keys.k.shape[3] + keys.v.shape[3])
            if self._capacity is None:
                self._allocate(new, batch, 0, stride, widths)
            else:
                with torch.inference_mode(False):  # a graph's memory cannot be cloned later
                    self._allocate(new, batch, room, stride, widths)
                    self._all_columns = self._lengths.new_zeros(())
        eager = not torch.compiler.is_compiling()
        if eager and self._tokens.is_inference() and not torch.is_inference_mode_enabled():
            self._tokens, self._pooled = self._tokens.clone(), self._pooled.clone()
        held = self._tokens.shape[1]
        alike = shapes == self._shapes and compression == self._compression
        fits = held == self._pooled.shape[1] * stride and held % block == 0
        if not (alike and fits) or self._tokens.dtype != new.dtype:
            raise ValueError("the cache was filled with other heads, block_size or dtype")
        if self._capacity is None and room > held:
            added = room + room // block // 4 * block - held
            self._tokens = F.pad(self._tokens, (0, 0, 0, added))
            self._pooled = F.pad(self._pooled, (0, 0, 0, added // stride))

    def _allocate(
        self, model: Tensor, batch: int, room: int, stride: int, widths: tuple[int, int]
    ) -> None:
        self._tokens = model.new_zeros((batch, room, widths[0]))
        self._pooled = model.new_zeros((batch, room // stride, widths[1]))
        self._lengths = model.new_zeros(batch, dtype=torch.int64)

    def _append(
        self,
        keys: Keys,
        positions: Tensor,
        mask: Tensor | None,
        block: int,
        compression: Compression | None,
        compress: Callable[[Keys], tuple[Tensor, Tensor]],
    ) -> None:
        """Indices are clamped to the spare room, for a replay that runs past the capacity."""
        new = _without_gradient(_joined(keys))
        self._reserve(keys, new, block, compression)
        batch, columns = new.shape[:2]
        rows = torch.arange(batch, device=new.device)[:, None]
        last = self._tokens.shape[1] - 1
        places = positions if mask is None else positions.masked_fill(~mask, last)
        self._tokens[rows, places.clamp(max=last)] = new

        size, stride = compression or (block, block)
        count = (columns + stride - 1) // stride  # the most entries that this step can finish
        first = (self._lengths[:, None] - (size - stride)).clamp(min=0) // stride
        reach = torch.arange((count - 1) * stride + size, device=new.device)
        changed = self._tokens[rows, (first * stride + reach).clamp(max=last)]
        entries = _without_gradient(_joined(compress(Keys(*_split(changed, self._shapes)))))
        self._pooled[rows, (first + reach[:count]).clamp(max=last // stride)] = entries

        added = columns if mask is None else mask.sum(1)
        if self._capacity is None:
            self._lengths = self._lengths + added
            self._padded = self._padded or mask is not None
        else:
            self._lengths.add_(added).clamp_(max=self._capacity)
            self._all_columns.add_(columns)
        if self._capacity is None or not _is_recorded(new):
            self._columns += columns

    def _contents(self, cu_q: Tensor | None, block: int) -> tuple[Keys, list[Tensor], Blocks]:
        """The keys, the entries, and how they line up with the queries.

        Rows of unequal length are served in place, as one packed row in which each sequence is
        followed by another that holds its spare room and has no queries.
        """
        if cu_q is None:
            blocks = Blocks(None, None, None, self._columns, block, self._compression)
            tokens, pooled = self._tokens[:, : self._columns], blocks.trimmed(self._pooled)
        else:
            blocks = self._packed_blocks(cu_q, block)
            tokens, pooled = (x.flatten(0, 1)[None] for x in (self._tokens, self._pooled))
        return Keys(*_split(tokens, self._shapes)), _split(pooled, self._shapes[:2]), blocks

    def _packed_blocks(self, cu_q: Tensor, block: int) -> Blocks:
        batch, room = self._tokens.shape[:2]
        size, stride = self._compression or (block, block)
        number = torch.arange(2 * batch + 1, device=cu_q.device)
        following = (number + 1) // 2

        def offsets(lengths: Tensor) -> Tensor:
            starts = number // 2 * room
            starts[1::2] += lengths
            return starts

        shortened = None
        if size > stride:
            shortened = offsets((self._lengths - (size - stride)).clamp(min=0))
        return Blocks(
            cu_q[following], offsets(self._lengths), following * (room // stride), batch * room,
            block, self._compression, shortened,
        )  # fmt: skip

    def _marked(self, o: Tensor) -> Tensor:
        """NaN once a replay has run past the capacity, since no error can be raised there."""
        if self._capacity is None:
            return o
        return o.masked_fill(self._all_columns > self._capacity, torch.nan)


def _is_recorded(x: Tensor) -> bool:
    """Whether this step goes into a graph, which runs it any number of times."""
    return torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing())


def _without_gradient(x: Tensor) -> Tensor:
    if x.requires_grad:
        raise NotImplementedError("no gradient flows through a cache; use it under torch.no_grad()")
    return x
