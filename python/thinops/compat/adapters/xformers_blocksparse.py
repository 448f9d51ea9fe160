"""xformers' sparsity configs, which are DeepSpeed's, and its attention patterns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from thinops.blocksparse import sparsify_tensor
from thinops.blocksparse._patterns import band, indices, occupied_blocks
from thinops.compat.adapters import deepspeed_blocksparse as deepspeed


class SparsityConfig(deepspeed.SparsityConfig):
    """xformers says `block_size` for DeepSpeed's `block`."""

    def __init__(self, num_heads: int, block_size: int = 16, *args: Any, **options: Any) -> None:
        super().__init__(num_heads, block_size, *args, **options)

    @property
    def block_size(self) -> int:
        return self.block

    @block_size.setter
    def block_size(self, size: int) -> None:
        self.block = size


class DenseSparsityConfig(SparsityConfig, deepspeed.DenseSparsityConfig):
    pass


class FixedSparsityConfig(SparsityConfig, deepspeed.FixedSparsityConfig):
    pass


class VariableSparsityConfig(SparsityConfig, deepspeed.VariableSparsityConfig):
    pass


class BigBirdSparsityConfig(SparsityConfig, deepspeed.BigBirdSparsityConfig):
    pass


class BSLongformerSparsityConfig(SparsityConfig, deepspeed.BSLongformerSparsityConfig):
    pass


def quick_fixed_layout(num_heads: int, block_size: int, seq_len: int) -> Tensor:
    return FixedSparsityConfig(num_heads, block_size).make_layout(seq_len)


def quick_variable_layout(num_heads: int, block_size: int, seq_len: int) -> Tensor:
    return VariableSparsityConfig(num_heads, block_size).make_layout(seq_len)


def quick_bigbird_layout(num_heads: int, block_size: int, seq_len: int) -> Tensor:
    return BigBirdSparsityConfig(num_heads, block_size).make_layout(seq_len)


def quick_bslongformer_layout(num_heads: int, block_size: int, seq_len: int) -> Tensor:
    return BSLongformerSparsityConfig(num_heads, block_size).make_layout(seq_len)


def pattern_to_layout(mask: Tensor, block_size: int) -> Tensor:
    if mask.ndim < 2 or mask.shape[-2] % block_size or mask.shape[-1] % block_size:
        raise ValueError(
            f"mask must be [..., M, N] in multiples of {block_size}, got {tuple(mask.shape)}"
        )
    return occupied_blocks(mask != 0, block_size).long()


def layout_to_pattern(layout: Tensor, block_size: int) -> Tensor:
    return layout.repeat_interleave(block_size, -2).repeat_interleave(block_size, -1).float()


def block_sparsify_tensor(x: Tensor, mask: Tensor, block_size: int) -> Tensor:
    return sparsify_tensor(x, mask, block_size)


def causal_1d_pattern(attn_size: int) -> Tensor:
    return band(1, attn_size, attn_size, 0)[0]


def local_1d_pattern(attn_size: int, window_size: int) -> Tensor:
    if window_size % 2 == 0:
        raise ValueError(f"window_size must be odd, got {window_size}")
    return band(1, attn_size, window_size // 2, window_size // 2)[0]


def random_pattern(attn_size: int, sparsity: float) -> Tensor:
    if not 0 < sparsity < 1:
        raise ValueError(f"sparsity must be between 0 and 1, got {sparsity}")
    return torch.rand(attn_size, attn_size).gt(sparsity)


def global_token_pattern(attention_query_mask: Tensor) -> Tensor:
    chosen = attention_query_mask
    if chosen.ndim != 1 or chosen.dtype != torch.bool:
        raise ValueError(
            f"attention_query_mask must be a bool vector, got {chosen.dtype} {tuple(chosen.shape)}"
        )
    return chosen | chosen[:, None]


def _pixels(height: int, width: int) -> Tensor:
    """[H * W, 2]: the row and column of each token."""
    return torch.cartesian_prod(indices(height), indices(width))


def _same(coordinates: Tensor) -> Tensor:
    """[H * W, H * W, 2]: whether two tokens agree on each axis."""
    return coordinates == coordinates[:, None]


def local_2d_pattern(H: int, W: int, distance: float, p: float = 2.0) -> Tensor:
    pixels = _pixels(H, W).float()
    return torch.cdist(pixels, pixels, p, "donot_use_mm_for_euclid_dist") < distance


def axial_2d_pattern(H: int, W: int) -> Tensor:
    return _same(_pixels(H, W)).any(2)


def dilated_2d_pattern(H: int, W: int, k: int = 2) -> Tensor:
    return _same(_pixels(H, W) % k).all(2)


def swin_attention_pattern(H: int, W: int, window_size: int, shift_size: int = 0) -> Tensor:
    if H % window_size or W % window_size or not 0 <= shift_size < window_size:
        raise ValueError(
            f"window_size must divide H ({H}) and W ({W}) and exceed shift_size ({shift_size}), "
            f"got {window_size}"
        )
    return _same((_pixels(H, W) - shift_size) // window_size).all(2)


def alibi_pattern(threshold: float, mask_shape: Sequence[int]) -> Tensor:
    """[heads, 1, length]: the keys whose position times the head's slope is under the threshold."""
    heads, length = mask_shape[:2]
    # The slopes for a power of two, then those that lie between them.
    power = 1 << (heads.bit_length() - 1)
    ranks = [*range(2, 2 * power + 1, 2), *range(1, 2 * (heads - power), 2)]
    slopes = torch.tensor([2 ** (-4 * rank / power) for rank in ranks], device="cpu")
    return slopes[:, None, None] * indices(length) < threshold


_CONFIGS: list[type] = [SparsityConfig, *SparsityConfig.__subclasses__()]
_PATTERNS = (
    quick_fixed_layout,
    quick_variable_layout,
    quick_bigbird_layout,
    quick_bslongformer_layout,
    pattern_to_layout,
    layout_to_pattern,
    block_sparsify_tensor,
    causal_1d_pattern,
    local_1d_pattern,
    random_pattern,
    global_token_pattern,
    local_2d_pattern,
    axial_2d_pattern,
    dilated_2d_pattern,
    swin_attention_pattern,
    alibi_pattern,
)
SERVES: dict[str, dict[str, object]] = {
    "xformers.components.attention.sparsity_config": {c.__name__: c for c in _CONFIGS},
    "xformers.components.attention.attention_patterns": {f.__name__: f for f in _PATTERNS},
}
