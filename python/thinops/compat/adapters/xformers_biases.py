"""The causal and block-diagonal biases of `xformers.ops.memory_efficient_attention`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from thinops._checks import check_count

REPLACES = False  # an installed xformers needs its own classes, and our attention reads those too


def _triangle(rows: int, keys: int, shift: int, window: int | None, device: Any) -> Tensor:
    """Row t sees key t + shift, and with a window only the window - 1 keys before it."""
    shown = torch.ones(rows, keys, dtype=torch.bool, device=device).tril(shift)
    return shown if window is None else shown.triu(shift + 1 - window)


class AttentionBias:
    _window_size: int | None = None

    def _shown(self, rows: int, keys: int, device: Any) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define materialize")

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu"
    ) -> Tensor:
        shown = self._shown(shape[-2], shape[-1], device)
        return torch.zeros_like(shown, dtype=dtype).masked_fill_(~shown, -torch.inf).expand(shape)

    def to(self, device: Any) -> Any:
        return self


class LowerTriangularMask(AttentionBias):
    """The first query lines up with the first key."""

    def __init__(self, device: Any = None) -> None:
        super().__init__()

    def _shown(self, rows: int, keys: int, device: Any) -> Tensor:
        return _triangle(rows, keys, 0, None, device)

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu"
    ) -> Tensor:
        total = super().materialize(shape[-2:], dtype, device) + self._bias
        return total.expand(torch.broadcast_shapes(total.shape, tuple(shape)))

    def to(self, device: Any) -> Any:
        return type(self)(self._bias.to(device))


class LowerTriangularFromBottomRightMask(AttentionBias):
    def _shown(self, rows: int, keys: int, device: Any) -> Tensor:
        return _triangle(rows, keys, keys - rows, self._window_size, device)

    def make_local_attention(self, window_size: int) -> AttentionBias:
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    def __init__(self, _window_size: int) -> None:
        check_count("window_size", _window_size, 1)
        self._window_size = _window_size


@dataclass
class _SeqLenInfo:
    seqstart: Tensor
    max_seqlen: int
    min_seqlen: int
    seqstart_py: list[int]

    @classmethod
    def from_seqlens(cls, seqlens: Iterable[int], *, device: Any = None) -> "_SeqLenInfo":
        lengths = list(seqlens)
        for length in lengths:
            check_count("a sequence's length", length)
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        starts = [0, *accumulate(lengths)]
        offsets = torch.tensor(starts, dtype=torch.int32, device=device)
        return cls(offsets, max(lengths, default=0), min(lengths, default=0), starts)

    def to(self, device: Any) -> "_SeqLenInfo":
        return replace(self, seqstart=self.seqstart.to(device))

    def intervals(self) -> Iterator[tuple[int, int]]:
        return pairwise(self.seqstart_py)

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        """Undoes the packing of tensors that held `batch_sizes` sequences each."""
        if x.shape[:2] != (needed := (1, self.seqstart_py[-1])):
            raise ValueError(f"the tensor's shape must start with {needed}, got {tuple(x.shape)}")
        counts = batch_sizes or [1] * (len(self.seqstart_py) - 1)
        cuts = [self.seqstart_py[n] for n in accumulate(counts[:-1])]
        parts = zip(x[0].tensor_split(cuts), counts, strict=True)
        return [part.unflatten(0, (count, len(part) // count)) for part, count in parts]


def _packed(tensors: Sequence[Tensor]) -> tuple[list[int], Tensor]:
    lengths = [x.shape[1] for x in tensors for _ in range(len(x))]
    return lengths, torch.cat([x.flatten(0, 1) for x in tensors])[None]


@dataclass
class BlockDiagonalMask(AttentionBias):
    q_seqinfo: _SeqLenInfo
    k_seqinfo: _SeqLenInfo
    _batch_sizes: Sequence[int] | None = None
    _window_size: int | None = None

    def __post_init__(self) -> None:
        if len(self.q_seqinfo.seqstart_py) != len(self.k_seqinfo.seqstart_py):
            raise ValueError("the queries and the keys must have as many sequences as each other")
        if self._window_size is not None:
            check_count("window_size", self._window_size, 1)

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Any = None
    ) -> Any:
        queries = _SeqLenInfo.from_seqlens(q_seqlen, device=device)
        if kv_seqlen is None:
            return cls(queries, queries)
        return cls(queries, _SeqLenInfo.from_seqlens(kv_seqlen, device=device))

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[Any, Tensor]:
        lengths, x = _packed(tensors)
        bias = cls.from_seqlens(lengths, device=x.device)
        return replace(bias, _batch_sizes=[len(x) for x in tensors]), x

    @classmethod
    def from_tensor_lists_qkv(
        cls,
        tensors_q: Sequence[Tensor],
        tensors_k: Sequence[Tensor],
        tensors_v: Sequence[Tensor] | None = None,
    ) -> tuple[Any, Tensor, Tensor, Tensor | None]:
        (bias, q), (lengths, k) = cls.from_tensor_list(tensors_q), _packed(tensors_k)
        bias = replace(bias, k_seqinfo=_SeqLenInfo.from_seqlens(lengths, device=k.device))
        return bias, q, k, None if tensors_v is None else _packed(tensors_v)[1]

    def _block(self, rows: int, keys: int, device: Any) -> Tensor | bool:
        return True

    def _shown(self, rows: int, keys: int, device: Any) -> Tensor:
        if (rows, keys) != (
            needed := (self.q_seqinfo.seqstart_py[-1], self.k_seqinfo.seqstart_py[-1])
        ):
            raise ValueError(f"the bias covers {needed} queries and keys, got {(rows, keys)}")
        shown = torch.zeros(rows, keys, dtype=torch.bool, device=device)
        for q, k in zip(self.q_seqinfo.intervals(), self.k_seqinfo.intervals(), strict=True):
            shown[slice(*q), slice(*k)] = self._block(q[1] - q[0], k[1] - k[0], device)
        return shown

    def to(self, device: Any) -> Any:
        return replace(
            self, q_seqinfo=self.q_seqinfo.to(device), k_seqinfo=self.k_seqinfo.to(device)
        )

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    split = split_queries

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    def _as(self, kind: type["BlockDiagonalMask"], window: int | None = None) -> Any:
        return kind(self.q_seqinfo, self.k_seqinfo, self._batch_sizes, window)

    def make_causal(self) -> Any:
        return self._as(BlockDiagonalCausalMask)

    def make_causal_from_bottomright(self) -> Any:
        return self._as(BlockDiagonalCausalFromBottomRightMask)

    def make_local_attention(self, window_size: int) -> Any:
        return self._as(BlockDiagonalCausalLocalAttentionMask, window_size)

    def make_local_attention_from_bottomright(self, window_size: int) -> Any:
        return self._as(BlockDiagonalCausalLocalAttentionFromBottomRightMask, window_size)


class BlockDiagonalCausalMask(BlockDiagonalMask):
    def _block(self, rows: int, keys: int, device: Any) -> Tensor:
        return _triangle(rows, keys, 0, self._window_size, device)


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    def _block(self, rows: int, keys: int, device: Any) -> Tensor:
        return _triangle(rows, keys, keys - rows, self._window_size, device)


class BlockDiagonalCausalLocalAttentionMask(BlockDiagonalCausalMask):
    pass


class BlockDiagonalCausalLocalAttentionFromBottomRightMask(BlockDiagonalCausalFromBottomRightMask):
    pass


def unbind(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    """Models import this beside `memory_efficient_attention`, to take q, k and v apart."""
    return x.unbind(dim)


BIASES: dict[str, object] = {
    name: kind
    for name, kind in list(globals().items())
    if isinstance(kind, type) and issubclass(kind, AttentionBias)
}
SERVES: dict[str, dict[str, object]] = {
    "xformers.ops": {
        "AttentionBias": AttentionBias,
        "LowerTriangularMask": LowerTriangularMask,
        "unbind": unbind,
    },
    "xformers.ops.fmha": BIASES,
    "xformers.ops.fmha.attn_bias": BIASES,
}
