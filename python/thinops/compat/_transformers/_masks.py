"""Our side of transformers' mask interface.

A model asks for each kind of layer's mask once in a forward pass. We answer with a description in
place of a [B, 1, TQ, TK] tensor, and the layers hand that to our attention.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.masking_utils import sdpa_mask

from thinops.compat._transformers import _documents
from thinops.compat._transformers._call import thread
from thinops.compat._transformers._deferred import Deferred
from thinops.compat._transformers._errors import refuse
from thinops.compat._transformers._recurrence import check_reset, other_layers

_RULES = ("causal_mask_function", "bidirectional_mask_function", "and_mask")


def can_wait(device: torch.device) -> bool:
    """Whether Python may look at a tensor's values."""
    if torch.compiler.is_compiling() or device.type == "meta":
        return False
    return not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


class Mask(Deferred):
    """Which keys each query sees.

    Not a dataclass: FSDP rebuilds those for each layer, which would lose what one layer found.
    """

    ndim = 4  # how transformers tells a finished mask from a padding mask

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device
        self.causal = True
        self.window: tuple[int, int] | None = None
        self.chunk: int | None = None
        self.keys: Tensor | None = None  # [B, TK], False for padding
        self.end: Any = None  # how many keys are in use, if not all; the last query's is the last
        self.allowed: Tensor | None = None  # the whole mask, where the fields above cannot say it
        self.starts: Tensor | None = None  # [B, TQ], True where a document or a chunk starts
        self.offsets: tuple[Tensor, Tensor] | None = None  # the same, as cu_seqlens
        self.others: tuple[str, str] | None = None  # layers through which documents may mix
        self.is_text = True
        self.settled = False  # whether the call's documents are known
        self.copies: dict[torch.device, Mask] = {}

    def size(self, dim: int | None = None) -> Any:
        return torch.Size(self.shape) if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def contiguous(self) -> "Mask":
        return self

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """A `device_map` moves each layer's arguments to that layer's device."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if target.dtype != self.dtype:
            return self.form().to(*args, **kwargs)
        if target.device == self.device:
            return self
        if target.device not in self.copies:
            moved = self.copies[target.device] = copy.copy(self)
            moved.device = target.device
            for name, x in vars(self).items():
                if isinstance(x, Tensor):
                    setattr(moved, name, x.to(target.device))
        return self.copies[target.device]

    def form(self) -> Tensor:
        """The additive mask of transformers' eager attention."""
        zero = torch.zeros((), dtype=self.dtype, device=self.device)
        return zero.where(self.visible(), torch.finfo(self.dtype).min).expand(self.shape)

    def visible(self) -> Tensor:
        """Bool, and broadcasts to `shape`."""
        _, _, rows, columns = self.shape
        cached = (columns if self.end is None else self.end) - rows
        key = torch.arange(columns, device=self.device)
        query = torch.arange(rows, device=self.device)[:, None] + cached
        seen = self.allowed
        if seen is None:
            seen = (key <= query if self.causal else key >= 0)[None, None].expand(1, 1, rows, -1)
            if self.window is not None:
                seen = seen & (key >= query - self.window[0]) & (key <= query + self.window[1])
            if self.keys is not None:
                seen = seen & self.keys[:, None, None]
        if self.starts is not None:
            document = F.pad(self.starts.cumsum(1), (1, 0))  # the cached keys' comes first
            of_keys = document[:, (key - cached + 1).clamp(0, rows)]
            seen = seen & (document[:, None, 1:, None] == of_keys[:, None, None])
        return seen

    def with_documents(self, packing: dict[str, Any]) -> "Mask":
        """Cuts the rows where the call's `cu_seq_lens` or else its `position_ids` say."""
        if self.settled:
            return self
        # A checkpointed layer in a compiled graph may not change what it was given.
        mask = self._copy() if torch.compiler.is_compiling() else self
        mask._settle(packing)
        return mask

    def _copy(self) -> "Mask":
        mask = Mask(self.shape, self.dtype, self.device)
        mask.causal, mask.window, mask.chunk = self.causal, self.window, self.chunk
        mask.keys, mask.end, mask.allowed = self.keys, self.end, self.allowed
        mask.starts, mask.others, mask.is_text = self.starts, self.others, self.is_text
        return mask

    def _settle(self, packing: dict[str, Any]) -> None:
        positions: Any = packing.get("position_ids")
        cu_q, cu_k = packing.get("cu_seq_lens_q"), packing.get("cu_seq_lens_k")
        batch, _, rows, columns = self.shape
        waits = can_wait(self.device)
        if waits and isinstance(self.end, Tensor):
            self.end = int(self.end)
        cached = (columns if self.end is None else self.end) - rows
        fresh = not isinstance(cached, Tensor) and cached == 0
        starts = None
        if (cu_q is None) != (cu_k is None):
            raise ValueError("cu_seq_lens_q and cu_seq_lens_k must be given together")
        if cu_q is not None and cu_k is not None and self.is_text and (self.causal or fresh):
            if self.keys is not None:
                refuse("cu_seq_lens_q together with padding")
            if not fresh and (self.allowed is not None or isinstance(cached, Tensor)):
                refuse("cu_seq_lens_q after cached tokens, with a static cache or a custom mask")
            self.offsets = cu_q.to(self.device), cu_k.to(self.device)
            starts = _documents.starts_at(self.offsets[0], batch, rows)
            self.starts = self.starts if self.chunk else None
        elif self.causal and _documents.fits(positions, batch, rows) and (waits or rows > 1):
            positions = positions.to(self.device).expand(batch, rows)
            starts = _documents.restarts(positions, self.keys, cached)
            if not fresh:
                what = "position_ids that restart after cached tokens"
                _documents.refuse_any(starts & (cached > 0), what)
                starts = None if waits else starts
        if starts is not None and self.others:
            check_reset(self.others, starts, packing)
        self._cut(starts, fresh, waits)
        self.settled = True

    def _cut(self, starts: Tensor | None, fresh: bool, waits: bool) -> None:
        """Adds the documents that the call asks for to the cuts that transformers made."""
        if starts is not None and self.chunk and self.starts is not None:
            keys = None if self.keys is None else self.keys[:, : self.shape[2]]
            own = _documents.chunk_starts(starts, keys, self.chunk)
            self.starts, self.offsets = own.where(starts.any(1, keepdim=True), self.starts), None
        elif starts is not None:
            self.starts = starts if self.starts is None else starts | self.starts
        if self.starts is not None and self.offsets is None and fresh:
            offsets = _documents.offsets_of(self.starts)
            if waits and len(offsets) == self.shape[0] + 1:
                self.starts = None
            else:
                self.offsets = offsets, offsets
        if waits and fresh and thread.call is not None and self.offsets and not self.chunk:
            thread.call.packed |= len(self.offsets[0]) > self.shape[0] + 1


class _Unions(TorchFunctionMode):
    """Notices a rule that widens another, as for image spans. Only `or_masks` starts from zeros."""

    def __init__(self) -> None:
        super().__init__()
        self.seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ == "new_zeros":
            self.seen = True
        return func(*args, **(kwargs or {}))


def _cuts(rule: Any, mask: Mask) -> tuple[Tensor, bool]:
    """Where a token does not see the one before it, and whether the rule only ever narrows."""
    batch, _, rows, _ = mask.shape
    row = torch.arange(batch, device=mask.device)[:, None]
    query = torch.arange(rows, device=mask.device)[None]
    unions = _Unions()
    with unions:
        joined = rule(row, row[:1], query, (query - 1).clamp(min=0))
    return ~joined.expand(batch, rows), not unions.seen


def _padding(request: dict[str, Any], used: Any, mask: Mask) -> Tensor | None:
    padding, start, columns = request["attention_mask"], request["kv_offset"], request["kv_length"]
    if padding is None:
        return None
    least = 0 if isinstance(used, Tensor) or not mask.causal else start + used
    if padding.ndim != 2 or padding.shape[1] < least:
        raise ValueError(f"attention_mask must have shape [B, {least}], got {tuple(padding.shape)}")
    keys = padding[:, start : start + columns]
    if can_wait(mask.device) and (mask.causal or keys.shape[1] == columns) and keys.all():
        return None
    return F.pad(keys, (0, columns - keys.shape[1])).expand(request["batch_size"], -1)


def describe_mask(**request: Any) -> Any:
    request = {"attention_mask": None, "q_offset": 0, "kv_offset": 0, "device": "cpu", **request}
    if isinstance(request["attention_mask"], Mask):
        return request["attention_mask"]  # generate() made it ahead of the forward pass
    rule, config, size = request["mask_function"], request.get("config"), request.get("local_size")
    rows, columns = request["q_length"], request["kv_length"]
    shape = request["batch_size"], 1, rows, columns
    mask = Mask(shape, request.get("dtype", torch.float32), torch.device(request["device"]))
    name = getattr(rule, "__name__", None)
    mask.causal = "allow_is_bidirectional_skip" not in request and name != _RULES[1]
    mask.is_text = hasattr(config, "vocab_size")
    call = thread.call
    packing = None if call is None else call.packing
    positions = None if packing is None else packing.get("position_ids")

    used = request["q_offset"] + rows - request["kv_offset"] if mask.causal else columns
    if isinstance(used, Tensor) or used != columns:  # a static cache
        # A compiled step would take each new number for a new constant.
        counts = rows == 1 and not isinstance(used, Tensor)
        mask.end = torch.full((), used, device=mask.device) if counts else used
    mask.keys = _padding(request, used, mask)
    fresh = not isinstance(used, Tensor) and used == rows and request["kv_offset"] == 0

    described = not request.get("use_vmap") and name in _RULES
    if size is not None:
        mask.window = (size - 1, 0) if mask.causal else (size, size)
        if mask.causal and size == getattr(config, "attention_chunk_size", None):
            mask.chunk = size
    skips = request.get("allow_is_causal_skip") or request.get("allow_is_bidirectional_skip")
    if described and name == "and_mask" and (mask.chunk or not skips):
        if fresh:
            starts, described = _cuts(rule, mask)
            # A traced model looks for documents even in positions that it counted itself.
            own_positions = packing is not None and positions is None and not can_wait(mask.device)
            mask.starts = starts if described and (mask.chunk or not own_positions) else None
        else:
            described = rows == 1 and not mask.chunk
    if not described or (size is not None and not mask.causal and not fresh):
        exact = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        mask.allowed = sdpa_mask(**{**request, **exact})

    mask.others = other_layers(config) if mask.causal else None
    if call is not None:
        call.described = call.described or mask.causal
    if packing is not None and (positions is None or _documents.fits(positions, shape[0], rows)):
        mask._settle(packing)
    if mask.others and "compressed" in mask.others[0]:
        return mask.form()  # these layers add columns to their mask, but only to a tensor
    return mask
