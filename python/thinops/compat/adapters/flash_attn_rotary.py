"""flash-attn's rotary embedding, in plain torch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from thinops._checks import check_tensor

REPLACES = False  # an installed flash-attn has a kernel for these


def places(x: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's sequence and its index there. They broadcast to [B, T], or are [tokens]."""
    first = torch.arange(len(x), device=x.device)
    if cu_seqlens is None:
        return first[:, None], torch.arange(x.shape[1], device=x.device)
    sequence = torch.searchsorted(cu_seqlens[1:-1].long().contiguous(), first, right=True)
    return sequence, first - cu_seqlens[sequence]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair of channels by a right angle."""
    axis = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-second, first], axis).flatten(-2)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """x is [..., T, heads, D], and the tables hold each of its tokens' angles, [..., T, R / 2]."""
    width = 2 * cos.shape[-1]
    if width > x.shape[-1]:
        raise ValueError(
            f"cos must have at most D / 2 = {x.shape[-1] // 2} columns, got {width // 2}"
        )
    cos, sin = (
        torch.stack([t, t], -1 if interleaved else -2).flatten(-2)[..., None, :] for t in (cos, sin)
    )
    part = x[..., :width]
    turned = torch.addcmul(part * cos, rotate_half(part, interleaved), sin)
    return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], -1)


def rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """In float32, rounded once. As in flash-attn, a position outside the tables does not turn."""
    check_tensor("cos", cos, "positions", "R / 2")
    if sin.shape != cos.shape:
        raise ValueError(f"sin must have cos's shape, {tuple(cos.shape)}, got {tuple(sin.shape)}")
    rows = positions.clamp(0, len(cos) - 1)
    inside = (rows == positions)[..., None]
    cos, sin = (t.detach()[rows].float().where(inside, far) for t, far in ((cos, 1), (sin, 0)))
    return apply_rotary_emb_torch(x, cos, sin, interleaved).to(x.dtype)


def _turn(
    x: Tensor,
    parts: Sequence[tuple[Any, Tensor, Tensor]],
    interleaved: bool,
    inplace: bool,
    offsets: int | Tensor,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Turns x[index] for each (index, cos, sin). Never in place if x needs a gradient."""
    sequence, index = places(x, cu_seqlens)
    positions = index + (offsets[sequence] if isinstance(offsets, Tensor) else offsets)
    if cu_seqlens is None and not isinstance(offsets, Tensor):
        needed, got = x.shape[1] + offsets, min(len(cos) for _, cos, _ in parts)
        if got < needed:
            raise ValueError(f"cos must cover {needed} positions, got {got}")
    result = x if inplace and not (x.requires_grad and torch.is_grad_enabled()) else None
    for part, cos, sin in parts:
        turned = rotated(x[part], positions, cos, sin, interleaved)
        if result is None and part is ...:
            return turned
        result = x.clone() if result is None else result
        result[part] = turned
    assert result is not None
    return result


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    check_tensor("x", x, *(("B", "T") if cu_seqlens is None else ("tokens",)), "heads", "D")
    return _turn(x, [(..., cos, sin)], interleaved, inplace, seqlen_offsets, cu_seqlens)


@torch.no_grad()
def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """For callers that take the derivative themselves, with `conjugate`."""
    sin = -sin if conjugate else sin
    return apply_rotary_emb(x, cos, sin, interleaved, inplace, seqlen_offsets, cu_seqlens)


def _on_third_axis(index: int | slice) -> tuple[slice, slice, int | slice]:
    return slice(None), slice(None), index


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """qkv is [B, T, 3, H, D], or [B, T, HQ + 2 H, D] with `num_heads_q`."""
    q, k = _on_third_axis(0), _on_third_axis(1)
    if qkv.ndim == 4 and num_heads_q is not None:
        q = _on_third_axis(slice(num_heads_q))
        k = _on_third_axis(slice(num_heads_q, (qkv.shape[2] + num_heads_q) // 2))
    else:
        check_tensor("qkv", qkv, "B", "T", "3", "heads", "D")
    of_keys = k, cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    return _turn(qkv, [(q, cos, sin), of_keys], interleaved, True, seqlen_offsets)


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    check_tensor("kv", kv, "B", "T", "2", "heads", "D")
    return _turn(kv, [(_on_third_axis(0), cos, sin)], interleaved, True, seqlen_offsets)


class RotaryEmbedding(torch.nn.Module):
    """`scale_base` turns xPos on. Models read and override the private members, so they keep
    flash-attn's names."""

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        decay = None if scale_base is None else (self._fractions(device) + 0.4) / 1.4
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _fractions(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return torch.pow(self.base, self._fractions(device)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        held = self._cos_cached
        if (
            seqlen <= self._seq_len_cached
            and held is not None
            and (held.device, held.dtype) == (device, dtype)
        ):
            return
        # A model that was cast to 16 bits has rounded the buffer.
        exact = self.inv_freq.dtype == torch.float32
        frequencies = self.inv_freq.to(device) if exact else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, device=device, dtype=torch.float32)[:, None]
        angles = positions * frequencies
        tables = torch.stack([angles.cos(), angles.sin()])
        if self.scale is not None and self.scale_base is not None:
            decay = self.scale.to(angles) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (tables / decay).to(dtype)
            tables = tables * decay
        self._cos_cached, self._sin_cached = tables.to(dtype)
        self._seq_len_cached = seqlen

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """With `kv`, the first argument is q alone, and both are returned."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError(
                "a tensor as seqlen_offset needs max_seqlen, at least in the first call"
            )
        of_q = self._cos_cached, self._sin_cached
        of_k = of_q if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *of_q, *of_k, self.interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary_emb(qkv, *of_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *of_k, self.interleaved, seqlen_offset)


SERVES: dict[str, dict[str, object]] = {
    "flash_attn.layers.rotary": {
        "RotaryEmbedding": RotaryEmbedding,
        "apply_rotary": apply_rotary,
        "apply_rotary_emb": apply_rotary_emb,
        "apply_rotary_emb_func": apply_rotary_emb,
        "apply_rotary_emb_kv_": apply_rotary_emb_kv_,
        "apply_rotary_emb_qkv_": apply_rotary_emb_qkv_,
        "apply_rotary_emb_torch": apply_rotary_emb_torch,
        "rotate_half": rotate_half,
    },
    "flash_attn.ops.triton.rotary": {"apply_rotary": apply_rotary},
}
