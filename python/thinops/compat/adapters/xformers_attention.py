"""xformers' attention components, whose tensors are [B, H, S, D] or [B * H, S, D]."""

from typing import Any

import torch
from torch import Tensor, nn

from thinops._checks import check_tensor
from thinops._dispatch import autocast_dtype
from thinops.blocksparse import Layout
from thinops.ops.attention import attention, map_operands


class AttentionMask:
    """An additive [N or 1, Sq, Sk] mask, and whether it is the causal one."""

    def __init__(self, additive_mask: Tensor, is_causal: bool = False) -> None:
        check_tensor("additive_mask", additive_mask)
        if not additive_mask.is_floating_point():
            raise TypeError(f"additive_mask must be floating, got {additive_mask.dtype}")
        if additive_mask.requires_grad:
            raise ValueError("additive_mask must not require a gradient; pass a plain tensor")
        self.values = additive_mask[None] if additive_mask.ndim == 2 else additive_mask
        self.is_causal = is_causal
        self.seq_len, self.to_seq_len = self.values.shape[-2:]

    @classmethod
    def from_bool(cls, x: Tensor) -> "AttentionMask":
        if x.dtype != torch.bool:
            raise TypeError(f"x must be bool, got {x.dtype}")
        return cls(torch.zeros_like(x, dtype=torch.float32).masked_fill_(~x, -torch.inf))

    @classmethod
    def from_multiplicative(cls, x: Tensor) -> "AttentionMask":
        return cls.from_bool(x != 0)

    @classmethod
    def make_causal(
        cls,
        seq_len: int,
        to_seq_len: int | None = None,
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> "AttentionMask":
        shape = (seq_len, to_seq_len or seq_len)
        return cls(torch.full(shape, -torch.inf, device=device, dtype=dtype).triu_(1), True)

    def to_bool(self) -> Tensor:
        return ~self.values.isneginf()

    def make_crop(self, seq_len: int, to_seq_len: int | None = None) -> "AttentionMask":
        return AttentionMask(self.values[..., :seq_len, : to_seq_len or seq_len], self.is_causal)

    def to(
        self, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> "AttentionMask":
        values = self.values.to(device=device, dtype=dtype)
        return self if values is self.values else AttentionMask(values, self.is_causal)

    def __add__(self, other: "AttentionMask") -> "AttentionMask":
        return AttentionMask(self.values + other.values)

    def __repr__(self) -> str:
        return f"AttentionMask({self.values}, is_causal={self.is_causal})"

    device = property(lambda self: self.values.device)
    dtype = property(lambda self: self.values.dtype)
    shape = property(lambda self: self.values.shape)
    ndim = property(lambda self: self.values.ndim)
    is_sparse = False


def _dropout_rate(dropout: nn.Module | None) -> float:
    if dropout is None or isinstance(dropout, nn.Identity):
        return 0.0
    if isinstance(dropout, nn.Dropout):
        return dropout.p if dropout.training else 0.0
    raise NotImplementedError(f"dropout must be an nn.Dropout or None, got {dropout!r}")


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    """Attention on [B, H, S, D] tensors, with a contiguous result."""
    o: Tensor = attention(*map_operands(lambda x: x.transpose(1, 2), q, k, v), mask=mask, **options)
    return o.transpose(1, 2).contiguous()


def _attend_3d_or_4d(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any
) -> Tensor:
    if q.ndim == 4:
        return _attend(q, k, v, mask, **options)
    # A mask with n entries repeats along the first axis, which is to say that there are n heads.
    heads = mask.shape[0] if mask is not None and mask.ndim == 3 else 1
    if heads == 0 or q.shape[0] % heads:
        raise ValueError(f"att_mask's first axis must divide that of q ({q.shape[0]}), got {heads}")
    q, k, v = map_operands(lambda x: x.unflatten(0, (x.shape[0] // heads, heads)), q, k, v)
    return _attend(q, k, v, mask, **options).flatten(0, 1)


def _trusts_causal_flag(q: Tensor, k: Tensor, block_size: int) -> bool:
    """Where xformers takes its block-sparse route, which goes by the flag and keeps q's dtype."""
    half = q.dtype == torch.float16 or autocast_dtype(q) is not None
    return half and q.shape[-2] == k.shape[-2] and q.shape[-2] % block_size == 0


def scaled_dot_product_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    att_mask: AttentionMask | Tensor | None,
    dropout: nn.Module | None = None,
    block_size: int = 128,
) -> Tensor:
    axes = ("N", "S", "D") if getattr(q, "ndim", None) == 3 else ("B", "H", "S", "D")
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, x, *axes)
    if block_size < 1:
        raise ValueError(f"block_size must be positive, got {block_size}")
    rate = _dropout_rate(dropout)
    if isinstance(att_mask, AttentionMask):
        if att_mask.is_causal and _trusts_causal_flag(q, k, block_size):
            return _attend_3d_or_4d(q, k, v, None, causal=True, dropout_p=rate).to(q.dtype)
        att_mask = att_mask.values
    elif isinstance(att_mask, Tensor) and att_mask.is_sparse:
        with torch.autocast(q.device.type, enabled=False):
            dense = att_mask.to_dense()
            return _attend_3d_or_4d(q.float(), k.float(), v.float(), dense, dropout_p=rate)
    elif att_mask is not None:
        check_tensor("att_mask", att_mask)
    return _attend_3d_or_4d(q, k, v, att_mask, dropout_p=rate)


class BlockSparseAttention(nn.Module):
    requires_head_dimension = True
    requires_same_k_q_dimensions = True
    requires_input_projection = True
    requires_skip_multi_head = False
    supports_attention_mask = False
    supports_key_padding_mask = False

    def __init__(
        self,
        layout: Tensor,
        block_size: int = 16,
        dropout: float = 0.0,
        num_heads: int = 1,
        causal: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        check_tensor("layout", layout)
        self._layout = Layout(layout, block_size)
        self.layout = layout.expand(num_heads, -1, -1) if layout.ndim == 2 else layout
        self.block_size = block_size
        self.causal = causal
        self.attn_drop = nn.Dropout(dropout)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float = 1.0, *args: Any, **kwargs: Any
    ) -> Tensor:
        """`scale` multiplies on top of D ** -0.5."""
        for name in ("att_mask", "key_padding_mask"):
            if kwargs.get(name) is not None:
                raise NotImplementedError(f"{name} is not supported; thinops.attention takes one")
        for name, x in (("q", q), ("k", k), ("v", v)):
            check_tensor(name, x, "B", "H", "S", "D")
        scale = scale * (q.shape[3] or 1) ** -0.5
        options = {"causal": self.causal, "dropout_p": _dropout_rate(self.attn_drop)}
        return _attend(q, k, v, None, layout=self._layout, scale=scale, **options).to(q.dtype)


SERVES: dict[str, dict[str, object]] = {
    "xformers.components.attention": {
        "AttentionMask": AttentionMask,
        "BlockSparseAttention": BlockSparseAttention,
    },
    "xformers.components.attention.attention_mask": {"AttentionMask": AttentionMask},
    "xformers.components.attention.blocksparse": {"BlockSparseAttention": BlockSparseAttention},
    "xformers.components.attention.core": {
        "scaled_dot_product_attention": scaled_dot_product_attention
    },
}
