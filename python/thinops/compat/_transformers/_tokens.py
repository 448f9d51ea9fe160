"""Where a batch's tokens lie among its columns, for attention that counts blocks of tokens.

Blocks start at each document's first token and hold no padding. So a document gets the same blocks
whether it is alone, padded or packed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from thinops.compat._transformers._documents import refuse_any
from thinops.compat._transformers._errors import refuse_sparse
from thinops.compat._transformers._masks import Mask
from thinops.ops.attention import attention


def checked_causal(mask: Any, columns: int) -> Mask:
    if not isinstance(mask, Mask):
        refuse_sparse("a 4-D attention_mask" if mask is not None else "bidirectional attention")
    if not mask.causal:
        refuse_sparse("bidirectional attention")
    if mask.allowed is not None:
        refuse_sparse("image spans or a custom mask rule")
    if mask.chunk or (mask.window is not None and mask.window[0] + 1 < columns):
        refuse_sparse("a sliding window or chunks")
    if columns != mask.shape[3]:
        refuse_sparse(f"{columns} keys under a mask that was made for {mask.shape[3]}")
    if mask.starts is not None and mask.offsets is None:
        refuse_any(mask.starts, "packed documents in a compiled, sparse call with a static cache")
    return mask


class Tokens:
    def __init__(self, mask: Mask) -> None:
        self.batch, _, self.rows, self.columns = mask.shape
        self.device, self.offsets = mask.device, mask.offsets
        self.end = self.columns if mask.end is None else mask.end
        self.present: Any = mask.keys  # [B, columns], or None if all up to `end` are
        if isinstance(self.end, Tensor):
            used = (self._range(self.columns) < self.end).expand(self.batch, -1)
            self.present = used if mask.keys is None else used & mask.keys
        else:
            self.columns = self.end
            self.present = None if mask.keys is None else mask.keys[:, : self.end]
        # [B, columns]: the tokens up to each column.
        self.counts: Any = None if self.present is None else self.present.cumsum(1)

    def _range(self, size: int) -> Tensor:
        return torch.arange(size, device=self.device)

    @property
    def is_ragged_step(self) -> bool:
        """One new token a row, in rows whose lengths only the device knows."""
        return self.present is not None and self.rows == 1 and self.offsets is None

    def take(self, x: Tensor, places: Tensor) -> Tensor:
        """x is [B, columns, H, D]. Gives each row's tokens at `places`, [B, 1 or H, n], likewise.

        Places past a row's end give its last token.
        """
        wanted = torch.minimum(places + 1, self.counts[:, -1, None, None])
        columns = torch.searchsorted(self.counts, wanted.flatten(1)).view_as(wanted)
        rows, heads = self._range(self.batch)[:, None, None], self._range(x.shape[2])[:, None]
        return x[rows, columns, heads].transpose(1, 2)

    def attend_step(
        self, q: Tensor, k: Tensor, v: Tensor, indices: Tensor, block_size: int, scale: float | None
    ) -> tuple[Tensor, Tensor]:
        """`nsa.select` with its lse, for a ragged step. It reads the chosen blocks alone."""
        places = (indices[:, 0, :, :, None].long() * block_size + self._range(block_size)).flatten(
            2
        )
        seen = (places >= 0) & (places < self.counts[:, -1, None, None])
        seen = seen.repeat_interleave(q.shape[2] // k.shape[2], 1)[:, :, None]
        k, v = self.take(k, places.clamp(min=0)), self.take(v, places.clamp(min=0))
        return attention(q, k, v, mask=seen, scale=scale, return_lse=True)  # type: ignore[no-any-return]

    def apply(
        self, function: Callable[..., Any], queries: Sequence[Tensor], keys: Sequence[Tensor]
    ) -> list[Any]:
        """Calls function(*queries, *keys, cu_seqlens) on the tokens alone. Its results that have
        a row for each query go back to their columns, with those for no sequence in the padding.
        """
        keys = [x[:, : self.columns] for x in keys]
        if self.present is None and self.offsets is None:
            return list(function(*queries, *keys, None))
        queries, keys = ([x.flatten(0, 1)[None] for x in part] for part in (queries, keys))
        starts = self._range(self.batch + 1)
        offsets = self.offsets or (starts * self.rows, starts * self.columns)
        cu_q, cu_k = (x.to(self.device) for x in offsets)
        places = None
        if self.present is not None:
            new = self.present[:, self._range(self.rows) + (self.end - self.rows)]
            queries, cu_q, places = _without_padding(queries, cu_q, new)
            keys, cu_k, _ = _without_padding(keys, cu_k, self.present)

        def restored(x: Any) -> Any:
            if x is None or x.ndim == 0:
                return x
            x = x[0] if places is None else x[0].index_select(0, places)
            return x.unflatten(0, (self.batch, self.rows))

        return [restored(x) for x in function(*queries, *keys, (cu_q, cu_k))]


def _without_padding(
    tensors: Sequence[Tensor], offsets: Tensor, present: Tensor
) -> tuple[list[Tensor], Tensor, Tensor]:
    """Moves the padding past the last offset, so no shape depends on the mask.

    Returns the tensors, their offsets and each column's new place.
    """
    present = present.flatten()
    columns = torch.arange(len(present), device=present.device)
    before = F.pad(present.cumsum(0), (1, 0))
    places = before[:-1].where(present, before[-1] + columns - before[:-1])
    order = columns.scatter(0, places, columns)
    return [x.index_select(1, order) for x in tensors], before[offsets], places
