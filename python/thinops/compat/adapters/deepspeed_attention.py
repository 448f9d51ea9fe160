"""DeepSpeed's SparseSelfAttention, whose tensors are [B, H, T, D]."""

from typing import Any

import torch
from torch import Tensor, distributed

from thinops._checks import check_tensor
from thinops.blocksparse import Layout
from thinops.ops.attention import attention, map_operands


def _check_mode(name: str, mode: str) -> None:
    if mode not in ("add", "mul"):
        raise ValueError(f"{name} must be 'add' or 'mul', got {mode!r}")


def _additive(mask: Tensor, mode: str, dtype: torch.dtype) -> Tensor:
    if mode == "add":
        return mask.to(dtype)
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask == 0, -torch.inf)


class SparseSelfAttention(torch.nn.Module):
    """A mask in mode "add" is added to the scores, and one in mode "mul" hides where it is 0."""

    master_layout: Tensor

    def __init__(
        self,
        sparsity_config: Any = None,
        key_padding_mask_mode: str = "add",
        attn_mask_mode: str = "mul",
        max_seq_length: int = 2048,
    ) -> None:
        super().__init__()
        if not hasattr(sparsity_config, "make_layout"):
            raise TypeError(f"sparsity_config must have make_layout, got {sparsity_config!r}")
        _check_mode("key_padding_mask_mode", key_padding_mask_mode)
        _check_mode("attn_mask_mode", attn_mask_mode)
        self.sparsity_config = sparsity_config
        self.key_padding_mask_mode, self.attn_mask_mode = key_padding_mask_mode, attn_mask_mode
        self.register_buffer("master_layout", sparsity_config.make_layout(max_seq_length))
        self._ranks_agree = False
        self._layouts: dict[int, Layout] = {}  # by length

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._layouts.clear()
        super()._load_from_state_dict(*args, **kwargs)

    def get_layout(self, L: int) -> Tensor:
        """Random blocks differ between processes, so the first call takes those of rank 0."""
        if not self._ranks_agree and distributed.is_available() and distributed.is_initialized():
            distributed.broadcast(self.master_layout, 0)
            self._ranks_agree = True
        block = self.sparsity_config.block
        most = block * self.master_layout.shape[-1]
        if L % block or most < L:
            raise ValueError(f"the length must be a multiple of {block} up to {most}, got {L}")
        return self.master_layout[..., : L // block, : L // block].cpu()

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rpe: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
    ) -> Tensor:
        """`rpe` is a bias that broadcasts to [B, H, T, T]. The masks are [B, T] and [T, T]."""
        for name, x in (("query", query), ("key", key), ("value", value)):
            check_tensor(name, x, "B", "H", "T", "D")
        length = query.shape[2]
        key = key if key.shape[2] == length else key.mT
        if length not in self._layouts:
            self._layouts[length] = Layout(self.get_layout(length), self.sparsity_config.block)
        terms = [] if rpe is None else [rpe]
        if key_padding_mask is not None:
            mask = key_padding_mask.flatten(1)[:, None, None]
            terms.append(_additive(mask, self.key_padding_mask_mode, query.dtype))
        if attn_mask is not None:
            terms.append(_additive(attn_mask, self.attn_mask_mode, query.dtype))
        qkv = map_operands(lambda x: x.transpose(1, 2), query, key, value)
        bias = sum(terms[1:], terms[0]) if terms else None
        o: Tensor = attention(*qkv, mask=bias, layout=self._layouts[length])
        return o.transpose(1, 2).contiguous()


_NAMES: dict[str, object] = {"SparseSelfAttention": SparseSelfAttention}
SERVES = {
    "deepspeed.ops.sparse_attention": _NAMES,
    "deepspeed.ops.sparse_attention.sparse_self_attention": _NAMES,
}
