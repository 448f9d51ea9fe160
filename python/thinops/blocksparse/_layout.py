"""Layout: which blocks of a matrix are stored."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thinops._checks import check_block, check_tensor
from thinops._dispatch import Op, _dispatch_modes
from thinops.blocksparse._plans import Pattern, lookup, lookup_for_tracing, plans_for

_PICKLE_FORMAT = 1

PatternLike = Tensor | NDArray[Any]


class Layout:
    """An immutable block pattern and the plans made from it.

    `pattern` is an [H, R, C] or [R, C] tensor or array, bool, integer or float, that is nonzero
    where a `block` x `block` block is stored. It is copied.
    """

    def __init__(self, pattern: PatternLike, block: int) -> None:
        block = as_block(block)
        self._adopt(_as_bools(pattern), block)

    @classmethod
    def _owning(cls, pattern: Pattern, block: int) -> "Layout":
        """Without a copy, from a contiguous [H, R, C] array that nobody else holds."""
        layout = cls.__new__(cls)
        layout._adopt(pattern, block)
        return layout

    def _adopt(self, pattern: Pattern, block: int) -> None:
        self._block = block
        self._plans = plans_for(pattern, block)
        self._key = self._plans.key
        heads, rows, columns = self._plans.pattern.shape
        self._shape, self._nnz = (heads, rows, columns), self._plans.nnz
        self._mean_row_length = self._nnz * block // max(heads * rows, 1)

    @property
    def block(self) -> int:
        return self._block

    @property
    def shape(self) -> tuple[int, int, int]:
        """(H, R, C), in blocks."""
        return self._shape

    @property
    def nnz(self) -> int:
        """The stored blocks of all heads."""
        return self._nnz

    @property
    def pattern(self) -> Tensor:
        """A bool [H, R, C] copy of the pattern, on the CPU."""
        return torch.from_numpy(self._plans.pattern.copy())

    def _pattern_on(self, device: torch.device) -> Tensor:
        """The contiguous bool [H, R, C] pattern, which the caller must not change."""
        if torch.compiler.is_compiling() or _dispatch_modes() or device.type == "meta":
            pattern: Tensor = _copy_pattern.registered(self._key, device)
        else:
            (pattern,) = self._plans.on(device, _pattern_itself)
        return pattern

    def __getstate__(self) -> dict[str, Any]:
        return {"format": _PICKLE_FORMAT, "pattern": self.pattern, "block": self.block}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] != _PICKLE_FORMAT:
            raise ValueError(f"this Layout has format {state['format']}; it needs a newer thinops")
        Layout.__init__(self, state["pattern"], state["block"])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"Layout(shape={self.shape}, block={self.block}, nnz={self.nnz})"


class LayoutOperation:
    """The attributes that matmul and softmax share. `layout` is what the constructor was given."""

    def __init__(self, layout: Layout | PatternLike, block: int | None) -> None:
        self._layout = as_layout(layout, block)
        self.layout = layout
        self.block = self._layout.block
        self.spdims = self._layout.shape


def as_block(block: int) -> int:
    check_block("block", block)
    return int(block)


def as_layout(layout: Layout | PatternLike, block: int | None) -> Layout:
    """What the functions that take `layout, block` do with them."""
    if not isinstance(layout, Layout):
        if block is None:
            raise TypeError("block must be given unless the layout is a Layout")
        return Layout(layout, block)
    if block is not None and block != layout.block:
        raise ValueError(f"block must be that of the Layout ({layout.block}), got {block}")
    return layout


def _as_bools(pattern: PatternLike) -> Pattern:
    if isinstance(pattern, Tensor):
        check_tensor("layout", pattern)
        pattern = pattern.float() if pattern.dtype == torch.bfloat16 else pattern
        pattern = pattern.numpy(force=True)
    if not isinstance(pattern, np.ndarray):
        raise TypeError(f"layout must be a tensor or a NumPy array, got {type(pattern).__name__}")
    if pattern.dtype.kind not in "biuf":
        raise TypeError(f"layout must be bool, integer or float, got {pattern.dtype}")
    if pattern.ndim not in (2, 3):
        raise ValueError(f"layout must have shape [H, R, C] or [R, C], got {pattern.shape}")
    # An additive mask of 0 and -inf would otherwise be read upside down.
    if pattern.dtype.kind in "if" and not pattern.min(initial=0) >= 0:
        raise ValueError("layout must hold 0 for absent and 1 for stored blocks, got NaN or < 0")
    bools: Pattern = np.not_equal(pattern, False, order="C")
    return bools if bools.ndim == 3 else bools[None]


def _pattern_itself(pattern: Pattern, block: int) -> tuple[Pattern]:
    return (pattern,)


def _fake_pattern(key: str, device: torch.device) -> Tensor:
    return torch.empty(lookup_for_tracing(key).pattern.shape, dtype=torch.bool, device=device)


# A copy, because a compiled graph may reuse the memory of what an op returns.
_copy_pattern = Op(
    "layout_pattern(str layout, Device device) -> Tensor",
    run=lambda key, device: lookup(key).on(device, _pattern_itself)[0].clone(),
    fake=_fake_pattern,
)

torch.serialization.add_safe_globals([Layout])
